"""The rows of tables in memory, read a column at a time: pyarrow, pandas, polars, Hugging Face."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Array, Indices, arrow_dtype, distinct, edges_of, grouped
from aioloader._base.errors import logged_fallback
from aioloader._base.native import run_of
from aioloader._collate.tree import Ragged, Values, rows_of, split
from aioloader._data.keys import as_indices

Cells: TypeAlias = Array | Ragged | list[Any]
"""Some values of a column: numbers of one dtype, lists of Python's numbers, or anything else."""
Column: TypeAlias = tuple[Any, Cells]

_FEW_ROWS = 4
"""This many rows are read quicker cell by cell than by taking them from every column."""
_MOST_HUGGING_FACE_BYTES = 1 << 30
"""A larger dataset may well wait for the disk, which a pool's workers do side by side."""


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
        values = map(self._in_samples, columns.values())
        return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]

    def batches(self, rows: Any, edges: Sequence[int]) -> list[Any] | None:
        """Return the gathered rows between each two edges, without making a sample of any."""
        columns = {
            name: cells if _is_gathered(cells) else Values(rows_of(cells), is_final=False)
            for name, cells in self._by_name(rows).items()
        }
        return split(columns, edges)

    def batch(self, rows: Any) -> dict[Any, Any] | None:
        """Return the gathered rows, unless joining them with others might change a dtype."""
        columns = self._by_name(rows)
        return columns if columns and all(map(_is_gathered, columns.values())) else None

    def columns(self, rows: Indices) -> list[Column]:
        """Return each column's name, and its values in these rows."""
        raise NotImplementedError

    def _by_name(self, rows: Any) -> dict[Any, Cells]:
        named = self.columns(as_indices(rows, len(self)))
        columns = dict(named)
        if len(columns) < len(named):
            names = [name for name, _ in named]
            raise ValueError(f"A table's columns need distinct names, but they are {names}.")
        return columns

    def _in_samples(self, cells: Cells) -> Array | list[Any]:
        return [row.tolist() for row in cells.rows()] if isinstance(cells, Ragged) else cells


def _is_gathered(cells: Cells) -> bool:
    """Tell whether cells are a column of a gathered batch as they are."""
    return not isinstance(cells, list) or {str, bytes}.issuperset(map(type, cells))


class ArrowRows(TableRows):
    _can_take = True

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowRows, (self.table,)

    def columns(self, rows: Indices) -> list[Column]:
        cells = self._taken(rows) if len(rows) > _FEW_ROWS else None
        if cells is None:
            places = rows.tolist()
            cells = [
                self._typed([column[row].as_py() for row in places], dtype)
                for column, dtype in zip(self.table.columns, self._dtypes, strict=True)
            ]
        return list(zip(self.table.column_names, cells, strict=True))

    @functools.cached_property
    def _dtypes(self) -> list[np.dtype[Any] | None]:
        return [_number_dtype(kind) for kind in self.table.schema.types]

    @functools.cached_property
    def _chunks(self) -> tuple[list[Any], Indices]:
        is_chunked = is_instance(self.table, "pyarrow", "Table")
        chunks = self.table.to_batches() if is_chunked else [self.table]
        return chunks, edges_of([len(chunk) for chunk in chunks])

    def _taken(self, rows: Indices) -> list[Cells] | None:
        if self._can_take:
            with logged_fallback("pyarrow cannot take rows of a column.", NotImplementedError):
                return list(map(self._cells, self._take(rows).columns, self._dtypes))
            self._can_take = False
        return None

    def _take(self, rows: Indices) -> Any:
        """Take rows a chunk at a time. ``Table.take`` would first join all the chunks."""
        chunks, edges = self._chunks
        if len(chunks) == 1:
            return chunks[0].take(_arrow_indices(rows))
        table, numbers = sys.modules["pyarrow"].Table, run_of(edges, rows)
        inner = rows - edges[numbers]
        if len(distinct(numbers)) * _FEW_ROWS > len(rows):
            places = zip(numbers.tolist(), inner.tolist(), strict=True)
            singles = [chunks[at].slice(row, 1) for at, row in places]
            return table.from_batches(singles).combine_chunks()
        groups = grouped(numbers)
        taken = [chunks[at].take(_arrow_indices(inner[own])) for at, own in groups]
        order = np.empty_like(rows)
        order[np.concatenate([own for _, own in groups])] = np.arange(len(rows))
        return table.from_batches(taken).take(_arrow_indices(order))

    def _cells(self, column: Any, dtype: np.dtype[Any] | None) -> Cells:
        if getattr(column, "num_chunks", 0) == 1:
            column = column.chunk(0)
        if not (column.null_count or hasattr(column, "chunks")):
            cells = _ragged(column) if dtype is None else self._numbers(column, dtype)
            if cells is not None:
                return cells
        return self._typed(column.to_pylist(), dtype)

    def _numbers(self, column: Any, dtype: np.dtype[Any]) -> Array | None:
        return _viewed(column, dtype).copy()

    def _typed(self, values: list[Any], dtype: np.dtype[Any] | None) -> list[Any]:
        """Give numbers their column's dtype, so that a batch has it too. A null float is NaN."""
        if dtype is None:
            return values
        null = dtype.type("nan") if dtype.kind == "f" else None
        return [null if value is None else dtype.type(value) for value in values]


class HuggingFaceRows(ArrowRows):
    """The rows of a ``datasets.Dataset``, with the values of Python that its own ``[]`` gives."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.data.table)
        self._dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFaceRows, (self._dataset,)  # It pickles as the names of its files.

    def __len__(self) -> int:
        return len(self._dataset)

    @staticmethod
    def can_read(target: Any) -> bool:
        """Tell whether an object is a dataset that only turns its table into Python's values."""
        if type(target) is not getattr(sys.modules.get("datasets"), "Dataset", None):
            return False
        features = [getattr(one, "feature", one) for one in target.features.values()]
        return (
            hasattr(target, "_indices")
            and {type(one).__name__ for one in features} <= {"Value", "ClassLabel"}
            and HuggingFaceRows(target).is_unformatted
            and target.data.table.get_total_buffer_size() <= _MOST_HUGGING_FACE_BYTES
        )

    @property
    def is_unformatted(self) -> bool:
        """Whether there is no format or transform, which a script may set at any time."""
        format = self._dataset.format
        return format["type"] is None and format["columns"] == self.table.column_names

    def columns(self, rows: Indices) -> list[Column]:
        return super().columns(rows if self._places is None else self._places[rows])

    @functools.cached_property
    def _places(self) -> Indices | None:
        """Where each row is in the table, after a ``shuffle``, a ``select`` or a ``filter``."""
        indices = self._dataset._indices
        if indices is None:
            return None
        chunks = [chunk for chunk in indices.column(0).chunks if len(chunk)]
        places = [_viewed(chunk, arrow_dtype(chunk.type)) for chunk in chunks]
        return np.concatenate(places, dtype=np.int64, casting="unsafe")

    def _numbers(self, column: Any, dtype: np.dtype[Any]) -> Array | None:
        return _as_python(column, dtype)

    def _typed(self, values: list[Any], dtype: np.dtype[Any] | None) -> list[Any]:
        return values

    def _in_samples(self, cells: Cells) -> Array | list[Any]:
        return rows_of(cells) if isinstance(cells, np.ndarray) else super()._in_samples(cells)


def _arrow_indices(rows: Indices) -> Any:
    """Wrap indices for pyarrow, whose own conversion would import pandas."""
    pyarrow = sys.modules["pyarrow"]
    buffers = [None, pyarrow.py_buffer(np.ascontiguousarray(rows))]
    return pyarrow.Array.from_buffers(pyarrow.int64(), len(rows), buffers)


def _number_dtype(kind: Any) -> np.dtype[Any] | None:
    dtype = arrow_dtype(kind)
    return dtype if dtype is not None and dtype.kind in "iuf" else None


def _viewed(column: Any, dtype: Any) -> Array:
    """Return a column of numbers as an array. pyarrow's ``to_numpy`` would import pandas."""
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def _as_python(column: Any, dtype: np.dtype[Any]) -> Array | None:
    """Return numbers as they collate once they are Python's, if their dtype alone decides that."""
    if dtype in (np.uint64, np.float16):
        return None
    return _viewed(column, dtype).astype(np.float64 if dtype.kind == "f" else np.int64)


def _ragged(column: Any) -> Ragged | None:
    """Return a column of lists of numbers, unless one is empty or has a null."""
    pyarrow = sys.modules["pyarrow"]
    if type(column) is pyarrow.FixedSizeListArray:
        edges = (column.offset + np.arange(len(column) + 1)) * column.type.list_size
    elif type(column) in (pyarrow.ListArray, pyarrow.LargeListArray):
        edges = _viewed(column.offsets, arrow_dtype(column.offsets.type)).astype(np.int64)
    else:
        return None
    values = column.values[edges[0] : edges[-1]]
    dtype = _number_dtype(values.type)
    if dtype is None or values.null_count or not np.diff(edges).all():
        return None
    items = _as_python(values, dtype)
    return None if items is None else Ragged(items, edges - edges[0])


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
