"""Operations that turn one row into one row, and so keep a dataset indexed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from aioloader._base.fingerprint import identity, keep_identity
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._cells import Row, kind, returned, stored
from aioloader.mindspore._draws import RowSeeds
from aioloader.mindspore._executor import as_value, is_native
from aioloader.mindspore._transforms import (
    any_random,
    are_mindspores,
    compile_operations,
    in_turn,
    label,
    numeric_cast,
)

Names: TypeAlias = tuple[str, ...]
RowFunction: TypeAlias = Callable[[Row, RowSeeds | None], Row]
Bound: TypeAlias = tuple[Names, RowFunction]
"""A step's output columns, and its function of a row."""


def places(wanted: Sequence[str], columns: Sequence[str]) -> list[int]:
    for name in wanted:
        if name not in columns:
            raise RuntimeError(f"There is no column {name!r}. The columns are {list(columns)}.")
    return [columns.index(name) for name in wanted]


def distinct(columns: Sequence[str], operation: str) -> Names:
    if repeated := sorted({name for name in columns if columns.count(name) > 1}):
        raise RuntimeError(f"{operation} would give two columns named {repeated[0]!r}.")
    return tuple(columns)


class Splice:
    """Puts a function's outputs into a row: where its inputs were, or first if more or fewer."""

    def __init__(self, columns: Names, inputs: Names, outputs: Names, what: str) -> None:
        self.inputs = places(inputs, columns)
        self._outputs, self._what = outputs or inputs, what
        self._others = [place for place in range(len(columns)) if place not in self.inputs]
        self.columns = distinct(self.merge(columns, self._outputs), what)

    def merge(self, row: Row, results: Row) -> Row:
        if len(results) != len(self._outputs):
            raise RuntimeError(
                f"{self._what} returned {len(results)} values for the columns "
                f"{list(self._outputs)}. Name each value in output_columns."
            )
        if len(results) != len(self.inputs):
            return [*results, *(row[place] for place in self._others)]
        merged = list(row)
        for place, result in zip(self.inputs, results, strict=True):
            merged[place] = result
        return merged


@dataclass(frozen=True)
class Project:
    columns: Names

    def bind(self, columns: Names) -> Bound:
        kept = places(self.columns, columns)
        return self.columns, lambda row, seeds: [row[place] for place in kept]

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Project", "columns": list(self.columns)}


@dataclass(frozen=True)
class Rename:
    inputs: Names
    outputs: Names

    def bind(self, columns: Names) -> Bound:
        renamed = Splice(columns, self.inputs, self.outputs, "rename").columns
        return renamed, lambda row, seeds: row

    def describe(self) -> dict[str, Any]:
        return {
            "op_type": "Rename",
            "input_columns": list(self.inputs),
            "output_columns": list(self.outputs),
        }


@dataclass(frozen=True)
class Map:
    operations: tuple[Callable[..., Any], ...]
    inputs: Names
    outputs: Names
    workers: int | None = None
    processes: bool = False
    cache: DatasetCache | None = None

    def bind(self, columns: Names) -> Bound:
        splice = Splice(columns, self.inputs or columns[:1], self.outputs, "map")
        operations = compile_operations(self.operations)

        def apply(row: Row, seeds: RowSeeds | None) -> Row:
            values = operations([row[place] for place in splice.inputs], seeds)
            return splice.merge(row, [as_value(v) if is_native(v) else returned(v) for v in values])

        return splice.columns, apply

    @property
    def runs_users_code(self) -> bool:
        return not are_mindspores(self.operations)

    @property
    def needs_seeds(self) -> bool:
        return any_random(self.operations)

    def describe(self) -> dict[str, Any]:
        return {
            "op_type": "Map",
            "operations": [{"tensor_op_name": label(each)} for each in self.operations],
            "input_columns": list(self.inputs),
            "output_columns": list(self.outputs or self.inputs),
        }


@dataclass(frozen=True)
class Cast:
    """A map that is only MindSpore's ``TypeCast``, which scripts apply to column after column.

    Calling it for each cell would cost more than reading the row. This converts whole columns too.
    """

    dtype: str
    inputs: Names
    outputs: Names

    def bind(self, columns: Names) -> Bound:
        splice = Splice(columns, self.inputs or columns[:1], self.outputs, "map")
        (place,) = splice.inputs

        def converted(cell: Any) -> Any:
            if isinstance(cell, list):
                return [converted(stored(value)) for value in cell]
            if isinstance(cell, dict) or cell.dtype.kind in "SU":
                raise RuntimeError(
                    f"TypeCast cannot convert column {columns[place]!r} from {kind(cell)} to "
                    f"{self.dtype}. Decode or parse it first."
                )
            return cell.astype(self.dtype, copy=False)

        return splice.columns, lambda row, seeds: splice.merge(row, [converted(row[place])])

    def describe(self) -> dict[str, Any]:
        return {
            "op_type": "Map",
            "operations": [{"tensor_op_name": "TypeCast", "data_type": self.dtype}],
            "input_columns": list(self.inputs),
            "output_columns": list(self.outputs or self.inputs),
        }


Step: TypeAlias = Project | Rename | Map | Cast


def simplified(step: Map) -> Map | Cast:
    """Return the ``Cast`` that does the same as this map, if there is one, or else the map."""
    dtype = numeric_cast(step.operations)
    if dtype is None or step.cache or max(len(step.inputs), len(step.outputs)) > 1:
        return step
    return Cast(dtype, step.inputs, step.outputs)


def bind_all(steps: Sequence[Step], columns: Names) -> Bound:
    functions = []
    for step in steps:
        columns, function = step.bind(columns)
        functions.append(function)

    return columns, functools.partial(in_turn, functions)


class StepsFingerprint:
    """Describes some steps as plain ``data``, which changes whenever their result may."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._maps = [(s.operations, identity(s.operations)) for s in steps if isinstance(s, Map)]
        self.data = [step.describe() for step in steps], [digest for _, digest in self._maps]

    def record_run(self) -> None:
        """Note that the maps have just run in this process.

        Changes that they made to their own state, such as counting calls, then cause no miss.
        """
        for operations, digest in self._maps:
            keep_identity(operations, digest)
