"""The form in which a decoded row group is cached, so that any row can be read by itself.

Taking rows from Arrow's own tables costs three times the CPU.

Version 3, little-endian. A row group is written in segments of consecutive rows, each with its
own plan of the columns. A segment is its values of varying size, and then a table with one record
a row. A record holds the columns whose rows all have one shape and dtype. Then it holds spans,
which are pairs of 64-bit numbers: an offset in the entry and a length, or -1 for a null. There is
one span for each column of text or of ragged lists of numbers, and one for all the remaining
columns together, which are packed as a MessagePack array.

The entry ends with a JSON directory of the plans and segments, the directory's 32-bit length, and
the magic number with the version. Entries of other versions are not read, but made again.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Indices, arrow_dtype, edges_of
from aioloader._blocks.codec import pack_plain, plain_decimal, unpack_plain
from aioloader._formats.tables.columns import (
    ColumnType,
    arrow,
    column_of,
    describe,
    is_list,
    is_text,
    plain,
    tensor_shape,
)

VERSION = 3
_TRAILER = struct.Struct("<I6sH")
_MAGIC = b"AIOREC"

Buffer: TypeAlias = bytes | memoryview


class Column(NamedTuple):
    """How one column of a segment is stored."""

    name: str
    dtype: str | None = None
    """The dtype of a column that is in the table."""
    shape: tuple[int, ...] = ()
    """The shape of a row in the table, or of one item of a ragged list."""
    text: bool = False
    """Whether it holds nothing but strings, or nothing but bytes, and perhaps nulls."""
    span: str | None = None
    """For a column with a span of its own: ``string``, ``bytes``, or its numbers' dtype."""


class ValueSpans(NamedTuple):
    """Where each row of a column is in the entry. A null has the length -1."""

    starts: Indices
    lengths: Indices


class ColumnPlan:
    """How the columns of a segment are stored. Equal plans are mostly the same object."""

    def __init__(self, columns: tuple[Column, ...]) -> None:
        self.columns = columns
        self.has_packed = not all(column.dtype or column.span for column in columns)
        self.spans = sum(bool(column.span) for column in columns) + self.has_packed
        self.gathers = all(column.dtype or column.text for column in columns)
        """Whether rows become a batch without being collated."""
        fields = [(f"f{n}", c.dtype, c.shape) for n, c in enumerate(columns) if c.dtype]
        self.record = np.dtype([*fields, ("spans", "<i8", (self.spans, 2))])
        if not self.record.itemsize:  # NumPy cannot read records of no size, as of empty lists.
            self.record = np.dtype([*fields, ("filler", "u1", ())])

    def decode(self, table: Array, spans: list[list[Buffer | None]]) -> list[Array | list[Any]]:
        """Return each column of some rows, given their records and the bytes of each span.

        A column in the table is a view of it, and any other is a list.
        """
        own = iter(spans)
        # The packed columns share the last span, which is never null.
        packed_rows: list[Any] = spans[-1] if self.has_packed else []
        packed = zip(*map(unpack_plain, packed_rows), strict=True)
        columns: list[Array | list[Any]] = []
        for number, column in enumerate(self.columns):
            if column.dtype:
                columns.append(table[f"f{number}"])
            elif column.span:
                columns.append(_values(column, next(own)))
            else:
                columns.append(list(next(packed)))
        return columns


plan_of = functools.lru_cache(256)(ColumnPlan)


class Segment(NamedTuple):
    rows: int
    table: int
    """The offset of its first record."""
    plan: ColumnPlan


class RecordWriter:
    """Encodes one row group, a segment at a time. The caller takes the bytes as they come."""

    def __init__(self) -> None:
        self.size = 0
        self._pending: list[Buffer] = []
        self._plans: dict[tuple[Column, ...], int] = {}
        self._segments: list[tuple[int, int, int]] = []

    def append(self, data: Buffer | Array) -> int:
        """Write bytes that spans will point to, and return their offset."""
        start = self.size
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        self._pending.append(data)
        self.size += len(data)
        return start

    def take(self) -> list[Buffer]:
        """Return what has been written since the last call."""
        pending, self._pending = self._pending, []
        return pending

    def add_segment(self, rows: int, columns: dict[Column, Array | ValueSpans | list[Any]]) -> None:
        """Write rows. A column is an array for the table, its spans, or values to be packed."""
        plan = plan_of(tuple(columns))
        table = np.zeros(rows, plan.record)
        spans = [values for values in columns.values() if isinstance(values, ValueSpans)]
        for number, (column, values) in enumerate(columns.items()):
            if column.dtype:
                table[f"f{number}"] = values
        if plan.has_packed:
            packed = [values for values in columns.values() if isinstance(values, list)]
            encoded = list(map(pack_plain, zip(*packed, strict=True)))
            lengths = np.fromiter(map(len, encoded), np.int64, rows)
            first = self.append(b"".join(encoded))
            spans.append(ValueSpans(first + lengths.cumsum() - lengths, lengths))
        for number, (starts, lengths) in enumerate(spans):
            table["spans"][:, number, 0], table["spans"][:, number, 1] = starts, lengths
        number = self._plans.setdefault(plan.columns, len(self._plans))
        self._segments.append((rows, self.append(table), number))

    def finish(self) -> None:
        directory = msgspec.json.encode({"plans": list(self._plans), "segments": self._segments})
        self.append(directory + _TRAILER.pack(len(directory), _MAGIC, VERSION))


class _Directory(msgspec.Struct):
    plans: list[msgspec.Raw]
    segments: list[tuple[int, int, int]]
    """The rows, the table's offset and the plan's number."""


def read_segments(read: Callable[[int, int], bytes], size: int, rows: int) -> list[Segment]:
    """Return the segments of an entry of this size, or raise ``ValueError`` if it is damaged.

    ``read`` takes an offset and a length.
    """
    end = size - _TRAILER.size
    if end <= 0:
        raise ValueError("it is too short")
    length, magic, version = _TRAILER.unpack(read(end, _TRAILER.size))
    if magic != _MAGIC or version != VERSION or length > end:
        raise ValueError("its trailer is unknown")
    end -= length
    directory = msgspec.json.decode(read(end, length), type=_Directory)
    plans = [_parse_plan(bytes(one)) for one in directory.plans]
    segments = [Segment(count, at, plans[number]) for count, at, number in directory.segments]
    inside = all(0 <= at <= at + n * plan.record.itemsize <= end for n, at, plan in segments)
    if not inside or sum(segment.rows for segment in segments) != rows:
        raise ValueError("its rows are not where it says")
    return segments


@functools.lru_cache(256)
def _parse_plan(encoded: bytes) -> ColumnPlan:
    return plan_of(msgspec.json.decode(encoded, type=tuple[Column, ...]))


def _values(column: Column, spans: list[Buffer | None]) -> list[Any]:
    """Return the rows of a column that has a span of its own."""
    if column.span == "string":
        return [None if data is None else str(data, "utf-8") for data in spans]
    if column.span == "bytes":
        return [None if data is None else bytes(data) for data in spans]
    present = [data for data in spans if data is not None]
    items = np.frombuffer(bytearray().join(present), column.span).reshape(-1, *column.shape)
    width = items.itemsize * math.prod(column.shape)
    edges = itertools.accumulate([len(data) // width for data in present], initial=0)
    rows = [items[start:end] for start, end in itertools.pairwise(edges)]
    if len(rows) == len(spans):
        return rows
    remaining = iter(rows)
    return [None if data is None else next(remaining) for data in spans]


# From Arrow's columns to what records hold: arrays, spans, or values to be packed.

_OFFSETS = {"string": "<i4", "binary": "<i4", "large_string": "<i8", "large_binary": "<i8"}
"""The types of text that Arrow stores back to back, and the dtype of their offsets."""


def store(
    name: str, column: Any, writer: RecordWriter
) -> tuple[Column, Array | ValueSpans | list[Any]]:
    """Choose how to store one segment of a column, and write the bytes of its spans, if any."""
    array = as_array(column)
    if array is not None:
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
    dtype = arrow_dtype(kind)
    if dtype is not None:
        return _numbers(column, dtype)
    if not is_list(kind) or (by_type and not hasattr(kind, "list_size")):
        return None
    lengths = list_lengths(column)
    length = getattr(kind, "list_size", int(lengths.max(initial=0)))
    if (lengths != length).any():
        return None
    items = as_array(column.flatten(), by_type=True)
    if items is None:
        return None
    rows = items.reshape(len(column), *(tensor or (length,)), *items.shape[1:])
    return rows.transpose(0, *(axis + 1 for axis in order)) if order else rows


def as_values(column: Any) -> list[Any]:
    """Return each row's value. A list of numbers is an array, unless one of them is null."""
    array = as_array(column, by_type=True)
    if array is not None:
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
        return [None if value is None else plain_decimal(value) for value in column.to_pylist()]
    values: list[Any] = _lists(column) if is_list(kind) else column.to_pylist()
    return values


def split(array: Array) -> list[Any]:
    """Return the rows. Numbers become Python's, but times keep NumPy's units."""
    rows: list[Any] = array.tolist() if array.ndim == 1 and array.dtype.kind in "biuf" else [*array]
    return rows


def _is_converted(column: Any) -> bool:
    """Tell whether a column's values differ from those that pyarrow would give for it."""
    kind = unwrap(column).type
    return bool(kind.num_fields) or arrow_dtype(kind) is not None


def _lists(column: Any) -> list[Any]:
    bounds = itertools.pairwise(edges_of(list_lengths(column)).tolist())
    items = column.flatten()
    array = as_array(items, by_type=True)
    if array is not None:
        return [array[start:end] for start, end in bounds]
    values = as_values(items)
    rows = [values[start:end] for start, end in bounds]
    dtype = arrow_dtype(items.type)
    if dtype is None:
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
    if describe(column.type) == describe(kind):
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
        offsets = pa.array(edges_of(np.maximum(list_lengths(column), 0)))
        items = conform(column.flatten(), kind.value_type)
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
    is_valid = values.is_valid().to_numpy(zero_copy_only=False)
    places = np.where(is_valid, np.arange(len(values)), len(values))
    filled = pa.concat_arrays([values, column_of(value, column.type)]).take(places)
    if tensor_shape(column.type) is not None:
        return pa.ExtensionArray.from_storage(column.type, filled)
    return filled
