"""Turning Arrow columns into what records hold: arrays, spans, or values to be packed."""

import itertools
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices, edges_of
from aioloader._formats.parquet.arrow import (
    arrow,
    describe,
    dtype_of,
    is_list,
    is_text,
    tensor_shape,
)
from aioloader._formats.parquet.records import Column, RecordWriter, ValueSpans, pack_decimal

_OFFSETS = {"string": "<i4", "binary": "<i4", "large_string": "<i8", "large_binary": "<i8"}
"""The types of text that Arrow stores back to back, and the dtype of their offsets."""


def store(
    name: str, column: Any, writer: RecordWriter
) -> tuple[Column, Array | ValueSpans | list[Any]]:
    """Choose how to store one segment of a column, and write the bytes of its spans, if any."""
    if (array := as_array(column)) is not None:
        return Column(name, array.dtype.str, array.shape[1:]), array
    kind = column.type
    if str(kind) in _OFFSETS:
        return Column(name, text=True, span=describe(kind)), _store_text(column, writer)
    if is_list(kind) and not hasattr(kind, "list_size"):
        items = as_array(column.flatten(), by_type=True)
        if items is not None and items.size:
            lengths = list_lengths(column)
            sizes = np.maximum(lengths, 0) * (items.nbytes // len(items))
            spans = ValueSpans(
                writer.append(items) + edges_of(sizes)[:-1], np.where(lengths < 0, -1, sizes)
            )
            return Column(name, shape=items.shape[1:], span=items.dtype.str), spans
    return Column(name, text=is_text(kind)), as_values(column)


def store_categorical(
    name: str, column: Any, writer: RecordWriter
) -> tuple[Column, ValueSpans, Array]:
    """Write a dictionary's values once. Return their spans, and the one that each row has."""
    starts, lengths = _store_text(column.dictionary.cast(arrow().large_binary()), writer)
    codes = column.indices
    if codes.null_count:  # They take the span that is added last.
        codes = codes.cast(arrow().int32()).fill_null(-1)
    spans = ValueSpans(np.append(starts, 0), np.append(lengths, -1))
    return Column(name, text=True, span=describe(column.type)), spans, codes.to_numpy()


def _store_text(column: Any, writer: RecordWriter) -> ValueSpans:
    if not len(column):
        return ValueSpans(np.zeros(0, np.int64), np.zeros(0, np.int64))
    _, offsets, data = column.buffers()
    every = np.frombuffer(offsets, _OFFSETS[str(column.type)], column.offset + len(column) + 1)
    edges = every[column.offset :].astype(np.int64)
    start = writer.append(memoryview(data or b"").cast("B")[edges[0] : edges[-1]])
    lengths = np.diff(edges)
    if column.null_count:
        lengths[_nulls(column)] = -1
    return ValueSpans(start + edges[:-1] - edges[0], lengths)


def as_array(column: Any, *, by_type: bool = False) -> Array | None:
    """Return the column as one array, if it has no null and each row has the same shape.

    With ``by_type``, the type must promise that shape.
    """
    tensor, order = tensor_shape(column.type), getattr(column.type, "permutation", None)
    column = unwrap(column)
    kind = column.type
    if column.null_count:
        return None
    if (dtype := dtype_of(kind)) is not None:
        return _numbers(column, dtype)
    if not is_list(kind) or (by_type and not hasattr(kind, "list_size")):
        return None
    lengths = list_lengths(column)
    length = getattr(kind, "list_size", int(lengths.max(initial=0)))
    if (lengths != length).any() or (items := as_array(column.flatten(), by_type=True)) is None:
        return None
    rows = items.reshape(len(column), *(tensor or (length,)), *items.shape[1:])
    return rows.transpose(0, *(axis + 1 for axis in order)) if order else rows


def as_values(column: Any) -> list[Any]:
    """Return each row's value. A list of numbers is an array, unless one of them is null."""
    if (array := as_array(column, by_type=True)) is not None:
        return split(array)
    if column.null_count and _is_converted(column):
        present = iter(as_values(column.drop_null()))
        valid = column.is_valid().to_pylist()
        return [next(present) if is_valid else None for is_valid in valid]
    column = unwrap(column)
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


def _is_converted(column: Any) -> bool:
    """Tell whether a column's values differ from those that pyarrow would give for it."""
    kind = unwrap(column).type
    return bool(kind.num_fields) or dtype_of(kind) is not None


def _lists(column: Any) -> list[Any]:
    bounds = itertools.pairwise(edges_of(list_lengths(column)).tolist())
    items = column.flatten()
    if (array := as_array(items, by_type=True)) is not None:
        return [array[start:end] for start, end in bounds]
    values = as_values(items)
    rows = [values[start:end] for start, end in bounds]
    if (dtype := dtype_of(items.type)) is None:
        return rows
    return [row if any(item is None for item in row) else np.array(row, dtype) for row in rows]


def list_lengths(column: Any) -> Indices:
    """Return the length of each list, or -1 for a null."""
    lengths = column.value_lengths()
    return np.asarray(lengths.fill_null(-1) if lengths.null_count else lengths, np.int64)


def _nulls(column: Any) -> Array:
    """Return which rows are null, without the time that importing ``pyarrow.compute`` takes."""
    valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    nulls: Array = valid[column.offset : column.offset + len(column)] == 0
    return nulls


def _numbers(column: Any, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "mM":
        column = column.view(arrow().int32() if column.type.bit_width == 32 else arrow().int64())
    numbers: Array = column.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    return numbers


def unwrap(column: Any) -> Any:
    """Return the values behind an extension or a dictionary."""
    if hasattr(column, "storage"):
        return unwrap(column.storage)
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column
