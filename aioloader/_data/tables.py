"""Reading tables in memory by row, though their own ``[]`` gives a column."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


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
        from aioloader._formats.parquet.arrow import dtype_of

        # Table.take would join a column's chunks, all of them, for each batch.
        return [
            (name, _typed([column[row].as_py() for row in rows], dtype_of(column.type)))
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
