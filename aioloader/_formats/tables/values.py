"""Arrow's columns as NumPy's arrays and as the values of samples, and changes to their types.

Numbers and lists are read from their buffers. pyarrow's own ``to_numpy`` imports pandas wherever
that is installed, and its ``flatten`` imports ``pyarrow.compute``.
"""

import itertools
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices, arrow_dtype, edges_of
from aioloader._blocks.codec import plain_decimal
from aioloader._collate.tree import rows_of
from aioloader._formats.tables.columns import (
    ColumnType,
    arrow,
    column_of,
    describe,
    from_numbers,
    is_list,
    plain,
    tensor_shape,
)


def as_array(column: Any) -> Array | None:
    """Return the column as one array, if it has no null and its type gives each row one shape."""
    tensor, order = tensor_shape(column.type), getattr(column.type, "permutation", None)
    column = unwrap(column)
    kind = column.type
    if column.null_count:
        return None
    dtype = arrow_dtype(kind)
    if dtype is not None:
        return numbers_of(column, dtype)
    if not hasattr(kind, "list_size"):
        return None
    items = as_array(items_of(column)[1])
    if items is None:
        return None
    rows = items.reshape(len(column), *(tensor or (kind.list_size,)), *items.shape[1:])
    return rows.transpose(0, *(axis + 1 for axis in order)) if order else rows


def as_values(column: Any) -> list[Any]:
    """Return each row's value. A list of numbers is an array, unless one of them is null."""
    array = as_array(column)
    if array is not None:
        return rows_of(array)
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
        return [None if value is None else plain_decimal(value) for value in column.to_pylist()]
    values: list[Any] = _lists(column) if is_list(kind) else column.to_pylist()
    return values


def _is_converted(column: Any) -> bool:
    """Tell whether a column's values differ from those that pyarrow would give for it."""
    kind = unwrap(column).type
    return bool(kind.num_fields) or arrow_dtype(kind) is not None


def _lists(column: Any) -> list[Any]:
    lengths, items = items_of(column)
    bounds = itertools.pairwise(edges_of(lengths).tolist())
    array = as_array(items)
    if array is not None:
        return [array[start:end] for start, end in bounds]
    values = as_values(items)
    rows = [values[start:end] for start, end in bounds]
    dtype = arrow_dtype(items.type)
    if dtype is None:
        return rows
    return [row if any(item is None for item in row) else np.array(row, dtype) for row in rows]


def items_of(column: Any) -> tuple[Indices, Any]:
    """Return the length of each list, which is 0 for a null, and the items of them all."""
    kind, types = column.type, arrow().types
    if hasattr(kind, "list_size") and not column.null_count:
        size = kind.list_size
        items = column.values.slice(column.offset * size, len(column) * size)
        return np.full(len(column), size), items
    if types.is_list(kind) or types.is_large_list(kind):
        edges = edges_in(column, is_large=types.is_large_list(kind))
        lengths = np.diff(edges)
        # A writer may leave items behind a null.
        if not (column.null_count and lengths[nulls_of(column)].any()):
            return lengths, column.values.slice(edges[0], edges[-1] - edges[0])
    lengths = np.asarray(column.value_lengths().fill_null(0), np.int64)
    return lengths, column.flatten()


def edges_in(column: Any, *, is_large: bool) -> Indices:
    """Return where each row of a column of text or lists starts, and where the last one ends."""
    if not len(column):
        return np.zeros(1, np.int64)
    every = np.frombuffer(
        column.buffers()[1], "<i8" if is_large else "<i4", column.offset + len(column) + 1
    )
    return every[column.offset :].astype(np.int64)


def nulls_of(column: Any) -> Array:
    """Return which rows are null, in a column that has a null."""
    if column.null_count == len(column):
        return np.ones(len(column), bool)
    return ~_bits(column, column.buffers()[0])


def numbers_of(column: Any, dtype: np.dtype[Any]) -> Array:
    """Return a column of numbers or times as an array, which may hold anything for a null."""
    if not len(column):
        return np.zeros(0, dtype)
    data = column.buffers()[1]
    if dtype.kind == "b":
        return _bits(column, data)
    if dtype.kind in "mM" and column.type.bit_width == 32:
        return np.frombuffer(data, np.int32, len(column), 4 * column.offset).astype(dtype)
    return np.frombuffer(data, dtype, len(column), dtype.itemsize * column.offset)


def _bits(column: Any, buffer: Any) -> Array:
    first_byte, skipped = divmod(column.offset, 8)
    count = skipped + len(column)
    packed = np.frombuffer(buffer, np.uint8, -(-count // 8), first_byte)
    return np.unpackbits(packed, count=count, bitorder="little")[skipped:].view(bool)


def unwrap(column: Any) -> Any:
    """Return the values behind an extension or a dictionary."""
    if hasattr(column, "storage"):
        return unwrap(column.storage)
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


# Changing a column before it is stored.


def widened(name: str, column: Any, kind: ColumnType) -> Any:
    """Return a file's column in the type that it has in the whole set."""
    try:
        return conform(column, kind.to_arrow())
    except ValueError as error:
        raise ValueError(
            f"other files make column {name!r} {kind.description}, which cannot hold its values "
            f"without rounding or overflow ({error}). Write it with one type, or leave it out of "
            "columns=."
        ) from None


def conform(column: Any, kind: Any) -> Any:
    """Return a column's values in a wider type, or raise ``ValueError`` if one would change."""
    pa = arrow()
    if column.type == kind or describe(column.type) == describe(kind):
        return column
    column = unwrap(column)
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    # pyarrow's own cast cannot reorder or add a struct's fields in all versions.
    if pa.types.is_struct(kind):
        present = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        absent = pa.nulls(len(column))
        fields = [conform(present.get(field.name, absent), field.type) for field in kind]
        names = [field.name for field in kind]
        return pa.StructArray.from_arrays(fields, names, mask=column.is_null())
    if is_list(kind) and not hasattr(kind, "list_size"):
        lengths, items = items_of(column)
        offsets, items = from_numbers(edges_of(lengths)), conform(items, kind.value_type)
        return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null())
    if _rounds_decimals(column.type, kind):
        raise ValueError("decimals would be rounded")
    if pa.types.is_integer(column.type) and pa.types.is_decimal(kind):
        # From integers pyarrow wants room for the type's largest value, not for those there are.
        column = column.cast(pa.decimal256(20, 0))
    return column.cast(kind, safe=True)


def _rounds_decimals(old: Any, new: Any) -> bool:
    """Tell whether a cast makes floats of decimals at any depth, which pyarrow calls safe."""
    types, old, new = arrow().types, plain(old), plain(new)
    if types.is_struct(old):
        return any(_rounds_decimals(field.type, new.field(field.name).type) for field in old)
    if types.is_map(old):
        pairs = (old.key_type, new.key_type), (old.item_type, new.item_type)
        return any(_rounds_decimals(*pair) for pair in pairs)
    if is_list(old):
        return _rounds_decimals(old.value_type, new.value_type)
    return bool(types.is_decimal(old) and types.is_floating(new))


def fill_nulls(column: Any, value: Any) -> Any:
    """Return a column with this value in place of its nulls."""
    if not column.null_count:
        return column
    pa, values = arrow(), unwrap(column)
    # Unlike fill_null, take works on every type in every version of pyarrow.
    is_valid = numbers_of(values.is_valid(), np.dtype(bool))
    places = np.where(is_valid, np.arange(len(values)), len(values))
    filled = pa.concat_arrays([values, column_of(value, column.type)]).take(from_numbers(places))
    if tensor_shape(column.type) is not None:
        return pa.ExtensionArray.from_storage(column.type, filled)
    return filled
