"""The form in which a decoded row group is cached, so that any row can be read by itself.

Version 2, little-endian. A row group is written in segments of consecutive rows, each with its
own plan of the columns. A segment is its values of varying size, and then a table with one record
a row. A record holds the columns whose rows all have one shape and dtype. Then it holds spans,
which are pairs of 64-bit numbers: an offset in the entry and a length, or -1 for a null. There is
one span for each column of text or of ragged lists of numbers, and one for all the remaining
columns together, which are packed as a MessagePack array.

The entry ends with a JSON directory of the plans and segments, the directory's 32-bit length, and
the magic number with the version.

Version 1 has one segment, whose table ends where the directory starts. Its directory is a bare
plan, in which no column has a span of its own.
"""

import decimal
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Indices

_VERSION = 2
_TRAILER = struct.Struct("<I6sH")
_MAGIC = b"AIOREC"
_ARRAY, _DECIMAL = 1, 2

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
        packed = zip(*map(_unpack_row, spans[-1] if self.has_packed else ()), strict=True)  # type: ignore[arg-type]
        columns: list[Array | list[Any]] = []
        for number, column in enumerate(self.columns):
            if column.dtype:
                columns.append(table[f"f{number}"])
            else:
                columns.append(_values(column, next(own)) if column.span else list(next(packed)))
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
            encoded = list(map(_pack_row, zip(*packed, strict=True)))
            lengths = np.fromiter(map(len, encoded), np.int64, rows)
            spans.append(
                ValueSpans(self.append(b"".join(encoded)) + lengths.cumsum() - lengths, lengths)
            )
        for number, (starts, lengths) in enumerate(spans):
            table["spans"][:, number, 0], table["spans"][:, number, 1] = starts, lengths
        number = self._plans.setdefault(plan.columns, len(self._plans))
        self._segments.append((rows, self.append(table), number))

    def finish(self) -> None:
        directory = msgspec.json.encode({"plans": list(self._plans), "segments": self._segments})
        self.append(directory + _TRAILER.pack(len(directory), _MAGIC, _VERSION))


class _Directory(msgspec.Struct):
    plans: list[msgspec.Raw]
    segments: list[tuple[int, int, int]]
    """The rows, the table's offset and the plan's number."""


def read_segments(read: Callable[[int, int], bytes], size: int, rows: int) -> list[Segment]:
    """Return the segments of an entry of this size, or raise ``ValueError`` if it is damaged.

    ``read`` takes an offset and a length.
    """
    end = size - _TRAILER.size
    length, magic, version = _TRAILER.unpack(read(end, _TRAILER.size)) if end > 0 else (0, b"", 0)
    if magic != _MAGIC or version not in (1, _VERSION) or length > end:
        raise ValueError("its trailer is unknown")
    end -= length
    if version == 1:
        plan = _parse_plan(read(end, length))
        segments = [Segment(rows, end - rows * plan.record.itemsize, plan)]
    else:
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


def pack_decimal(value: decimal.Decimal) -> object:
    """Wrap a decimal, which MessagePack lacks and msgspec would make a string."""
    return msgspec.msgpack.Ext(_DECIMAL, str(value).encode())


def _pack_array(value: Array | np.generic) -> object:
    return msgspec.msgpack.Ext(_ARRAY, _array_header(value.dtype, value.shape) + value.tobytes())


@functools.lru_cache(4096)
def _array_header(dtype: np.dtype[Any], shape: Sequence[int]) -> bytes:
    words = " ".join([dtype.str, *map(str, shape)]).encode()
    return bytes([len(words)]) + words


@functools.lru_cache(4096)
def _parse_array_header(words: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = words.decode().split()
    return np.dtype(dtype), tuple(map(int, shape))


def _unpack_extension(code: int, data: memoryview) -> Any:
    if code == _DECIMAL:
        return decimal.Decimal(str(data, "ascii"))
    start = 1 + data[0]
    dtype, shape = _parse_array_header(bytes(data[1:start]))
    array = np.frombuffer(data[start:], dtype).reshape(shape)
    return array.copy() if shape else array[()]


_pack_row = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode
_unpack_row = msgspec.msgpack.Decoder(ext_hook=_unpack_extension).decode
