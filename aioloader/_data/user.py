"""The nodes that read users' own objects."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array, arrow_dtype
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import log_fallback
from aioloader._base.layout import Layout
from aioloader._base.work import READ
from aioloader._data.display import array_type, object_text
from aioloader._data.display import listed as listed_text
from aioloader._data.keys import Keys, SampleContext, as_indices, as_list, in_bulk
from aioloader._data.node import Identity, Node, Prefetched, Traits, Transform

_IN_MEMORY = (list, tuple, range, dict, np.ndarray)


def is_async(function: Any) -> bool:
    """Tell whether calling a function, or an object with ``__call__``, gives a coroutine."""
    call = type(function).__call__ if callable(function) else None
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def is_indexed(target: Any) -> bool:
    """Tell whether an object is read by key, and not as a stream."""
    kind = type(target)
    if not (hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")):
        return False
    # torch's IterableDataset inherits a __getitem__ that only raises.
    if any(base.__name__ == "IterableDataset" for base in kind.__mro__):
        return False
    streams = hasattr(kind, "__iter__") or hasattr(kind, "__aiter__")
    return hasattr(kind, "__len__") or not streams


def user_objects(node: Node) -> list[Any]:
    """Return the users' own datasets that a node reads, each once."""
    targets = (part.target for part in node.walk() if isinstance(part, UserDatasetAdapter))
    return list({id(target): target for target in targets}.values())


def length_is_users(node: Node) -> bool:
    """Tell whether ``len(node)`` may call the user's code."""
    return any(isinstance(part, UserDatasetAdapter | SubclassAdapter) for part in node.walk())


def forward_epoch(node: Node, epoch: int) -> bool:
    """Call ``set_epoch`` on the users' datasets that have one, and tell whether any does."""
    listeners = [one for one in user_objects(node) if hasattr(type(one), "set_epoch")]
    for listener in listeners:
        listener.set_epoch(epoch)
    for part in node.walk() if listeners else ():
        part.forget_lengths()
    return bool(listeners)


class UserDatasetAdapter(Node):
    """Reads any object that has ``__getitem__`` or ``__getitems__``, synchronous or not."""

    def __init__(self, target: Any, *, sized: bool, opens: bool) -> None:
        self.target = target = by_row(target)
        self._sized, self._opens = sized, opens
        many = getattr(type(target), "__getitems__", None)
        one = getattr(type(target), "__getitem__", None)
        bulk = many is not None and (is_async(many) or not is_async(one))
        awaits = is_async(many if bulk else one)
        self.traits = Traits(
            is_async=awaits,
            needs_workers=not (awaits or type(target) in _IN_MEMORY),
            runs_users_code=True,
            reads_in_bulk=bulk,
            maps_in_bulk=bulk,
            awaits_in_bulk=bulk and awaits,
        )

    def describe(self) -> str:
        return object_text(self.target)

    def identity(self) -> Identity:
        if type(self.target) in (list, tuple, range, np.ndarray):
            return Identity(contents=lambda keys: [self.target[key] for key in as_list(keys)])
        # Nothing says what such an object holds, so a cache reads it again to check its entries.
        return Identity()

    async def open(self) -> None:
        if self._opens:
            await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    @property
    def is_sized(self) -> bool:
        return self._sized

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        target, (batch, positions, salts) = self.target, context
        if not self.traits.reads_in_bulk:
            places = zip(as_list(keys), positions, salts, strict=True)
            for key, batch.position, batch.salt in places:
                yield target[key]
            return
        batch.position, batch.salt = positions[0], salts[0]
        with in_bulk(keys):
            samples = self._one_for_each_key(target.__getitems__(as_list(keys)), keys)
        yield from samples

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self.traits.is_async:
            return await super().prefetch(keys, context, runner)
        listed, bulk = as_list(keys), self.traits.reads_in_bulk

        async def read_many(row: int, count: int = len(listed)) -> list[Any]:
            context.enter_task(row)
            some = listed[row : row + count]
            return self._one_for_each_key(await self.target.__getitems__(some), some)

        async def read_one(row: int) -> Any:
            if bulk:
                return (await read_many(row, 1))[0]
            context.enter_task(row)
            return await self.target[listed[row]]

        if bulk and len(listed) > 1:
            (samples,) = await runner.run_each(read_many, 1, READ)
            if not isinstance(samples, FailedSample):
                return list(samples)
            log_fallback("__getitems__ failed, so each key is awaited by itself.", samples.error)
        return await runner.run_each(read_one, len(listed), READ)

    def worker_part(self) -> Node:
        return Prefetched.replacing(self) if self.traits.is_async else self

    def _one_for_each_key(self, samples: Any, keys: Keys) -> list[Any]:
        name = f"{type(self.target).__name__}.__getitems__"
        if isinstance(samples, dict):
            raise TypeError(f"{name} returned a dict. It must return a list of samples.")
        listed = list(samples)
        if len(listed) != len(keys):
            raise ValueError(f"{name} returned {len(listed)} samples for {len(keys)} keys.")
        return listed


class SubclassAdapter(Transform):
    """Reads a user's subclass of one of our datasets that overrides ``__len__`` or ``open``."""

    def __init__(self, target: Any, inner: Node) -> None:
        super().__init__(inner, runs_users_code=True)
        self.target = target

    def describe(self) -> str:
        return object_text(self.target)

    def identity(self) -> Identity:
        return Identity()

    async def open(self) -> None:
        await self.target.open()

    def __len__(self) -> int:
        return len(self.target)

    def layout(self) -> Layout:
        layout = self.inner.layout()
        return layout if layout.rows == len(self) else Layout.uniform(len(self))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Any:
        return self.inner.dtypes()

    def worker_part(self) -> Node:
        return self.inner.worker_part() if self.traits.is_async else self


class ArrayNode(Node):
    """The rows of arrays of one length, as tuples."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self.traits = Traits(gathers=all(one.dtype.kind in "biufc" for one in arrays))

    def describe(self) -> str:
        return f"ArrayDataset({listed_text(self.arrays, array_type)})"

    def identity(self) -> Identity:
        return Identity(contents=lambda keys: [array[keys] for array in self.arrays])

    def __len__(self) -> int:
        return len(self.arrays[0])

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        with in_bulk(keys):
            indices = as_indices(keys, len(self))
        # Indexing by array copies, so a map that works in place cannot change the dataset.
        yield from zip(*(one[indices] for one in self.arrays), strict=True)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        indices = as_indices(keys, len(self))
        columns = []
        for one in self.arrays:
            column = allocate((len(indices), *one.shape[1:]), _native(one.dtype))
            if one.flags.c_contiguous:
                np.take(one, indices, axis=0, out=column, mode="clip")
            else:  # np.take would first copy the whole array.
                column[...] = one[indices]
            columns.append(column)
        return tuple(columns)

    def dtypes(self) -> dict[int, np.dtype[Any]]:
        return {place: _native(one.dtype) for place, one in enumerate(self.arrays)}


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def by_row(target: Any) -> Any:
    """Return the rows of a pyarrow table or of a DataFrame as dicts, and anything else as it is."""
    for module, name, rows in (
        ("pyarrow", "Table", ArrowRows),
        ("pyarrow", "RecordBatch", ArrowRows),
        ("pandas", "DataFrame", PandasRows),
        ("polars", "DataFrame", PolarsRows),
    ):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and isinstance(target, kind) and not _reads_itself(target, kind):
            return rows(target)
    return target


def _reads_itself(target: Any, kind: Any) -> bool:
    """Tell whether a user's subclass of a table has made a dataset of it."""
    own = type(target)
    if own.__module__.startswith("geopandas"):  # Its own [] still gives a column.
        return False
    return own.__getitem__ is not kind.__getitem__ or hasattr(own, "__getitems__")


class _Rows:
    """A dataset of a table's rows, by position. A subclass reads some rows of each column."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitems__(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        named = self.columns(rows)
        columns = dict(named)
        if len(columns) < len(named):
            names = [name for name, _ in named]
            raise ValueError(f"A table's columns need distinct names, but they are {names}.")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def columns(self, rows: Sequence[int]) -> list[tuple[Any, list[Any]]]:
        """Return each column's name, and its values in these rows."""
        raise NotImplementedError


class ArrowRows(_Rows):
    def columns(self, rows: Sequence[int]) -> list[tuple[Any, list[Any]]]:
        # Table.take would join a column's chunks, all of them, for each batch.
        return [
            (name, _typed([column[row].as_py() for row in rows], arrow_dtype(column.type)))
            for name, column in zip(self.table.column_names, self.table.columns, strict=True)
        ]


class PandasRows(_Rows):
    def columns(self, rows: Sequence[int]) -> list[tuple[Any, list[Any]]]:
        missing = sys.modules["pandas"].NA
        # A whole row, as iloc[row] gives it, would have one dtype for all its columns.
        return [
            (name, [None if value is missing else value for value in column.array])
            for name, column in self.table.iloc[list(rows)].items()
        ]


class PolarsRows(_Rows):
    def columns(self, rows: Sequence[int]) -> list[tuple[Any, list[Any]]]:
        # Single values are read without polars' thread pool, which does not survive a fork.
        return [
            (column.name, [_plain(column.item(row)) for row in rows])
            for column in self.table.get_columns()
        ]


def _plain(value: Any) -> Any:
    return value.to_list() if hasattr(value, "to_list") else value


def _typed(values: list[Any], dtype: np.dtype[Any] | None) -> list[Any]:
    """Give numbers their column's dtype, so that a batch has it too. A null float becomes NaN."""
    if dtype is None or dtype.kind not in "iuf":
        return values
    null = dtype.type("nan") if dtype.kind == "f" else None
    return [null if value is None else dtype.type(value) for value in values]
