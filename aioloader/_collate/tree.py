"""Samples and batches as trees: containers, with arrays and other values as their leaves.

The containers are dicts, lists, tuples, named tuples, dataclasses and mutable mappings that can
be copied. A list or tuple of nothing but numbers and text is a column, and so a leaf.

The second half works on gathered batches, which a node builds without making each sample. Such a
batch is one column, or a dict or tuple of columns, and a column has one entry for each row. It is
an array or a list of text, or else ``Values`` or ``Ragged``, which the loader's collation finishes.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices

SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})

_DEEPEST = 16
"""Whatever lies deeper is a leaf, so that a container that holds itself ends."""


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's items by key, position or name, or ``None`` for a leaf."""
    kind = type(value)
    if kind is dict:
        return value  # type: ignore[no-any-return]
    if kind is list or kind is tuple:
        return None if SCALARS.issuperset(map(type, value)) else dict(enumerate(value))
    if kind in SCALARS:
        return None
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping) and hasattr(kind, "copy"):
        return value
    if dataclasses.is_dataclass(kind):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def with_fields(container: Any, fields: dict[Any, Any]) -> Any:
    """Return a new container of the same type that holds these items."""
    kind = type(container)
    if kind is dict:
        return fields
    if isinstance(container, list | tuple):
        make = getattr(kind, "_make", kind)  # A named tuple takes an iterable only through this.
        return make(fields.values())
    twin = copy.copy(container)  # A dataclass's __post_init__ must not run again.
    if isinstance(twin, MutableMapping):
        for key, item in fields.items():  # The outputs of transformers' models refuse update().
            twin[key] = item
    else:
        for name, item in fields.items():
            object.__setattr__(twin, name, item)
    return twin


def leaves(tree: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield the leaves of a sample or a batch."""
    fields = fields_of(tree) if depth else None
    if fields is None:
        yield tree
        return
    for item in fields.values():
        yield from leaves(item, depth - 1)


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = _DEEPEST) -> Any:
    """Return a tree of new containers, with ``function(leaf)`` in place of each leaf."""
    fields = fields_of(tree) if depth else None
    if fields is None:
        return function(tree)
    items = {key: map_leaves(function, item, depth - 1) for key, item in fields.items()}
    return with_fields(tree, items)


def copied(tree: Any) -> Any:
    """Return a copy of a sample that shares none of its containers, lists or arrays with it."""
    return map_leaves(_copied_leaf, tree)


def _copied_leaf(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, list | np.ndarray) else leaf


# Gathered batches.


@dataclasses.dataclass(slots=True)
class Values:
    """A gathered column that is still the values of its samples."""

    values: list[Any]
    is_final: bool
    """Whether the column is this very list in any batch, as one of text is."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, run: slice) -> "Values":
        return Values(self.values[run], self.is_final)

    def rows(self) -> list[Any]:
        return self.values


@dataclasses.dataclass(slots=True)
class Ragged:
    """A gathered column of arrays that may differ in their first axis, or be null."""

    items: Array
    """The arrays, joined along that axis."""
    edges: Indices
    """Where each row starts among the items, and where the last ends. A null has none."""
    nulls: Array | None = None
    """Which rows are null, if any may be."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, run: slice) -> "Ragged":
        edges = self.edges[run.start : run.stop + 1]
        nulls = None if self.nulls is None else self.nulls[run]
        return Ragged(self.items[edges[0] : edges[-1]], edges - edges[0], nulls)

    @property
    def has_nulls(self) -> bool:
        return self.nulls is not None and bool(self.nulls.any())

    def stacked(self) -> Array | None:
        """Return the rows as one array, if they have one shape and none is null."""
        length = int(self.edges[1])
        if len(self.items) != length * len(self) or self.has_nulls:
            return None
        if len(self) > 2 and (np.diff(self.edges) != length).any():
            return None
        return self.items.reshape(len(self), length, *self.items.shape[1:])

    def rows(self) -> list[Any]:
        stacked, items = self.stacked(), self.items
        if stacked is not None:
            return list(stacked)
        rows: list[Any] = [items[a:b] for a, b in itertools.pairwise(self.edges.tolist())]
        if self.nulls is not None:
            for row in np.flatnonzero(self.nulls).tolist():
                rows[row] = None
        return rows


def rows_of(column: Array | list[Any] | Values | Ragged) -> list[Any]:
    """Return a column's value for each row. Numbers become Python's, and times keep their units."""
    if isinstance(column, Values | Ragged):
        return column.rows()
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf":
        return column.tolist()  # type: ignore[no-any-return]
    return list(column)


def interleave(batches: Sequence[Any], rows: Sequence[Indices], allocate: Allocate) -> Any | None:
    """Merge batches into one, in which ``batches[i]`` fills ``rows[i]``.

    Return ``None`` if they differ in structure, shape or dtype.
    """
    first = batches[0]
    if any(isinstance(batch, Values | Ragged) for batch in batches):
        return _interleave_unfinished(batches, rows)
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, np.ndarray):
        if any((one.shape[1:], one.dtype) != (first.shape[1:], first.dtype) for one in batches):
            return None
        merged = allocate((sum(map(len, rows)), *first.shape[1:]), first.dtype)
        for batch, places in zip(batches, rows, strict=True):
            merged[places] = batch
        return merged
    if isinstance(first, list):
        values = list(itertools.chain(*batches))
        if not all(isinstance(value, str | bytes) for value in values):
            return None  # Collating the rows together might have stacked them.
        return [values[at] for at in np.argsort(np.concatenate(rows)).tolist()]
    fields = [fields_of(batch) or {} for batch in batches]
    if not fields[0] or any(one.keys() != fields[0].keys() for one in fields):
        return None
    columns = {key: interleave([one[key] for one in fields], rows, allocate) for key in fields[0]}
    if any(column is None for column in columns.values()):
        return None
    return with_fields(first, columns)


def _interleave_unfinished(columns: Sequence[Any], rows: Sequence[Indices]) -> Any | None:
    kinds = set(map(type, columns))
    if not kinds <= {Values, Ragged, np.ndarray, list}:
        return None
    # An array no longer shows the types of its samples' values, nor which of them were None.
    arrays = (column for column in columns if type(column) is np.ndarray)
    if any(array.ndim == 1 and array.dtype.kind not in "biu" for array in arrays):
        return None
    lists = (column for column in columns if type(column) is list)
    if not all({str, bytes}.issuperset(map(type, column)) for column in lists):
        return None
    values = list(itertools.chain(*map(rows_of, columns)))
    order = np.argsort(np.concatenate(rows)).tolist()
    return Values([values[at] for at in order], is_final=False)


def cast_columns(batch: Any, dtypes: Mapping[Any, np.dtype[Any]]) -> Any:
    """Return a batch whose array columns have the dtypes that are given for them."""
    columns = fields_of(batch) if dtypes else None
    if columns is None:
        return batch
    cast = {
        key: column.astype(dtypes[key], copy=False)
        for key, column in columns.items()
        if isinstance(column, np.ndarray) and key in dtypes
    }
    return with_fields(batch, {**columns, **cast})


def split(batch: Any, edges: Sequence[int]) -> list[Any] | None:
    """Cut rows that were gathered together back into the batches between these edges.

    Return ``None`` if they might differ from those that gathering each by itself would give.
    """
    return _split(batch, list(map(slice, edges, edges[1:])), rows=edges[-1])


def _split(value: Any, runs: list[slice], rows: int) -> list[Any] | None:
    kind = type(value)
    # Any other list may be a list of fields, or a column that is an array in some batches.
    is_text = kind is list and set(map(type, value)) <= {str, bytes}
    if kind in (np.ndarray, Values, Ragged) or is_text:
        return [value[run] for run in runs] if len(value) == rows else None
    if kind not in (dict, tuple) or not value:
        return None
    fields = value.values() if kind is dict else value
    columns = []
    for field in fields:
        column = _split(field, runs, rows)
        if column is None:
            return None
        columns.append(column)
    batches = zip(*columns, strict=True)
    if kind is dict:
        return list(map(dict, map(zip, itertools.repeat(value), batches)))
    return list(batches)
