"""Arrow columns as NumPy arrays, or as values that records can hold."""

import itertools
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._formats.common import edges_of
from aioloader._formats.parquet.arrow import arrow, dtype_of, is_list, tensor_shape
from aioloader._formats.parquet.records import pack_decimal


def as_array(column: Any, *, by_type: bool = False) -> Array | None:
    """Return the column as one array, if it has no null and each row has the same shape.

    With ``by_type``, the type must promise that shape.
    """
    tensor, order = tensor_shape(column.type), getattr(column.type, "permutation", None)
    column = _unwrap(column)
    kind = column.type
    if column.null_count:
        return None
    if (dtype := dtype_of(kind)) is not None:
        return _numbers(column, dtype)
    if not is_list(kind) or (by_type and not hasattr(kind, "list_size")):
        return None
    lengths = _lengths(column)
    length = getattr(kind, "list_size", int(lengths.max(initial=0)))
    if (lengths != length).any() or (items := as_array(column.flatten(), by_type=True)) is None:
        return None
    rows = items.reshape(len(column), *(tensor or (length,)), *items.shape[1:])
    return rows.transpose(0, *(axis + 1 for axis in order)) if order else rows


def as_values(column: Any) -> list[Any]:
    """Return each row's value. A list of numbers is an array, unless one of them is null."""
    if (array := as_array(column, by_type=True)) is not None:
        return split(array)
    if column.null_count and _needs_care(column):
        present = iter(as_values(column.drop_null()))
        valid = column.is_valid().to_pylist()
        return [next(present) if is_valid else None for is_valid in valid]
    column = _unwrap(column)
    kind, types = column.type, arrow().types
    if types.is_struct(kind):
        names = [field.name for field in kind]
        fields = zip(*map(as_values, column.flatten()), strict=True)
        return [dict(zip(names, values, strict=True)) for values in fields]
    if types.is_map(kind):
        pair = arrow().struct([kind.key_field, kind.item_field])
        maps = _lists(column.cast(arrow().list_(pair)))
        return [[list(entry.values()) for entry in entries] for entries in maps]
    if types.is_decimal(kind):
        return [None if value is None else pack_decimal(value) for value in column.to_pylist()]
    values: list[Any] = _lists(column) if is_list(kind) else column.to_pylist()
    return values


def split(array: Array) -> list[Any]:
    """Return the rows. Numbers become Python's, but times keep NumPy's units."""
    rows: list[Any] = array.tolist() if array.ndim == 1 and array.dtype.kind in "biuf" else [*array]
    return rows


def _needs_care(column: Any) -> bool:
    kind = _unwrap(column).type
    return bool(kind.num_fields) or dtype_of(kind) is not None


def _lists(column: Any) -> list[Any]:
    bounds = itertools.pairwise(edges_of(_lengths(column)).tolist())
    items = column.flatten()
    if (array := as_array(items, by_type=True)) is not None:
        return [array[start:end] for start, end in bounds]
    values = as_values(items)
    rows = [values[start:end] for start, end in bounds]
    if (dtype := dtype_of(items.type)) is None:
        return rows
    return [row if any(item is None for item in row) else np.array(row, dtype) for row in rows]


def _lengths(column: Any) -> Indices:
    return np.asarray(column.value_lengths(), np.int64)


def _numbers(column: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "mM":
        column = column.view(arrow().int32() if column.type.bit_width == 32 else arrow().int64())
    numbers: Array = column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    return numbers


def _unwrap(column: Any) -> Any:
    if hasattr(column, "storage"):
        return _unwrap(column.storage)
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column
