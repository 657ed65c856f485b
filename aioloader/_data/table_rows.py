"""The rows of tables in memory, whose own ``[]`` gives a column: pyarrow, pandas and polars."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Array, Indices, arrow_dtype, edges_of, grouped
from aioloader._base.errors import logged_fallback
from aioloader._base.native import run_of
from aioloader._collate.collate import default_collate
from aioloader._data.keys import as_indices

Column: TypeAlias = tuple[Any, Array | list[Any]]
"""A column's name and some of its values. They are an array if each is a number of its dtype."""

_FEW_ROWS = 4
"""This many rows are read quicker cell by cell than by taking them from every column."""


def is_instance(target: Any, module: str, name: str) -> bool:
    """Tell whether an object is of a library's class, without importing the library."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(target, kind)


def by_row(target: Any) -> Any:
    """Return the rows of a pyarrow table or of a DataFrame as dicts, and anything else as it is."""
    for module, name, rows in (
        ("pyarrow", "Table", ArrowRows),
        ("pyarrow", "RecordBatch", ArrowRows),
        ("pandas", "DataFrame", PandasRows),
        ("polars", "DataFrame", PolarsRows),
    ):
        if is_instance(target, module, name):
            kind = getattr(sys.modules[module], name)
            return target if _reads_itself(target, kind) else rows(target)
    return target


def _reads_itself(target: Any, kind: Any) -> bool:
    """Tell whether a user's subclass of a table has made a dataset of it."""
    own = type(target)
    if own.__module__.startswith("geopandas"):  # Its own [] still gives a column.
        return False
    return own.__getitem__ is not kind.__getitem__ or hasattr(own, "__getitems__")


class TableRows:
    """A dataset of a table's rows, by position. A subclass reads some rows of each column."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitems__(self, rows: Sequence[int]) -> list[dict[Any, Any]]:
        columns = self._by_name(list(rows))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def batches(self, rows: Any, edges: Sequence[int]) -> list[dict[Any, Any]]:
        """Return the collated rows between each two edges, without making a sample of any."""
        spans = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        columns = self._by_name(rows)
        parts = [
            [values[span] for span in spans]
            if isinstance(values, np.ndarray)
            # In a tuple, a value that is a list is collated as a field of a sample is.
            else [default_collate(list(zip(values[span])))[0] for span in spans]
            for values in columns.values()
        ]
        return [dict(zip(columns, batch, strict=True)) for batch in zip(*parts, strict=True)]

    def batch(self, rows: Any) -> dict[Any, Any] | None:
        """Return the collated rows, unless a part of them might be collated in another way."""
        columns = self._by_name(rows)
        listed = [values for values in columns.values() if isinstance(values, list)]
        is_plain = all({str, bytes}.issuperset(map(type, values)) for values in listed)
        return columns if columns and is_plain else None

    def columns(self, rows: Indices) -> list[Column]:
        """Return each column's name, and its values in these rows."""
        raise NotImplementedError

    def _by_name(self, rows: Any) -> dict[Any, Array | list[Any]]:
        named = self.columns(as_indices(rows, len(self)))
        columns = dict(named)
        if len(columns) < len(named):
            names = [name for name, _ in named]
            raise ValueError(f"A table's columns need distinct names, but they are {names}.")
        return columns


class ArrowRows(TableRows):
    _chunks: tuple[list[Any], Indices] | None = None
    _can_take = True

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowRows, (self.table,)

    def columns(self, rows: Indices) -> list[Column]:
        names = self.table.column_names
        if len(rows) > _FEW_ROWS and self._can_take:
            with logged_fallback("pyarrow cannot take rows of a column.", NotImplementedError):
                return list(zip(names, map(_values_of, self._take(rows).columns), strict=True))
            self._can_take = False
        places = rows.tolist()
        return [
            (name, _typed([column[row].as_py() for row in places], arrow_dtype(column.type)))
            for name, column in zip(names, self.table.columns, strict=True)
        ]

    def _take(self, rows: Indices) -> Any:
        """Take rows a chunk at a time. ``Table.take`` would first join all the chunks."""
        table = sys.modules["pyarrow"].Table
        if self._chunks is None:
            chunks = self.table.to_batches() if isinstance(self.table, table) else [self.table]
            self._chunks = chunks, edges_of([len(chunk) for chunk in chunks])
        chunks, edges = self._chunks
        if len(chunks) == 1:
            return chunks[0].take(_arrow_indices(rows))
        groups = grouped(run_of(edges, rows))
        taken = [chunks[at].take(_arrow_indices(rows[own] - edges[at])) for at, own in groups]
        order = np.empty_like(rows)
        order[np.concatenate([own for _, own in groups])] = np.arange(len(rows))
        return table.from_batches(taken).take(_arrow_indices(order))


def _arrow_indices(rows: Indices) -> Any:
    """Wrap indices for pyarrow, whose own conversion would import pandas."""
    pyarrow = sys.modules["pyarrow"]
    buffers = [None, pyarrow.py_buffer(np.ascontiguousarray(rows))]
    return pyarrow.Array.from_buffers(pyarrow.int64(), len(rows), buffers)


def _values_of(column: Any) -> Array | list[Any]:
    dtype = arrow_dtype(column.type)
    if dtype is None or dtype.kind not in "iuf" or column.null_count:
        return _typed(column.to_pylist(), dtype)
    # ``to_numpy`` would import pandas, and give an array that cannot be written to.
    return np.concatenate(
        [
            np.frombuffer(chunk.buffers()[1], dtype, len(chunk), chunk.offset * dtype.itemsize)
            for chunk in getattr(column, "chunks", [column])
        ]
    )


class PandasRows(TableRows):
    def columns(self, rows: Indices) -> list[Column]:
        missing = sys.modules["pandas"].NA
        columns: list[Column] = []
        # A whole row, as iloc[row] gives it, would have one dtype for all its columns.
        for name, column in self.table.iloc[rows].items():
            dtype = column.dtype
            if isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.isnative:
                columns.append((name, column.to_numpy(copy=True)))
            else:
                columns.append((name, [None if one is missing else one for one in column.array]))
        return columns


class PolarsRows(TableRows):
    def columns(self, rows: Indices) -> list[Column]:
        # Single values are read without polars' thread pool, which does not survive a fork.
        return [
            (column.name, [_plain(column.item(row)) for row in rows.tolist()])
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
