"""The stored form of a block of samples, which is all of an entry of version 1.

A block is 8 bytes of magic, the header's size as 8 more, the header in MessagePack, and then
sections that each start at a multiple of 8. Numbers are little-endian.

Each array or list of numbers at the top of a sample goes into a column, in the narrowest type
that holds it, so that packing cuts tokens without decoding samples. A column has a table of
``(start, length)`` for each row, with a length of -1 where the sample lacks it. The rest of a
sample is a MessagePack record that refers to the columns.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.errors import DataError
from aioloader._data.blocks import Skipped
from aioloader._data.caching import values

MAGIC = b"AIOBLK\0\1"
BARE = "input_ids"
"""The column of a sample that is nothing but an array or a list."""

_MOST_WIDE_COLUMNS = 16
"""Images of many shapes would each make a column, so further ones stay in the records."""
_NARROW = [np.iinfo(kind) for kind in ("u1", "i1", "u2", "i2", "u4", "i4")]


class Column(msgspec.Struct, array_like=True):
    """Describes the values of one name, type and shape. Places count from the header's end."""

    name: str
    dtype: str
    """The values' own type. A column of empty values has none."""
    shape: tuple[int, ...]
    """The shape of one token."""
    stored: str
    """The type in which they are stored, which may be narrower."""
    table_at: int
    values_at: int


class Header(msgspec.Struct, array_like=True):
    """Says where a block's columns and records are, and which samples failed."""

    rows: int
    columns: list[Column]
    failures: dict[int, Skipped]
    edges_at: int
    records_at: int


_HEADERS = msgspec.msgpack.Decoder(Header)


class BlockWriter:
    """Collects samples. With ``keeps``, it stores only the columns that this accepts."""

    def __init__(self, keeps: Callable[[str], bool] | None = None) -> None:
        self._keeps = keeps
        self._columns: dict[tuple[str, str, tuple[int, ...]], tuple[int, dict[int, Array]]] = {}
        self._records: list[bytes] = []
        self._failures: dict[int, Skipped] = {}

    def add(self, sample: Any) -> None:
        record = None
        if isinstance(sample, Skipped):
            reason = sample.reason.encode(errors="backslashreplace").decode()
            self._failures[len(self._records)] = sample._replace(reason=reason)
        elif isinstance(sample, Mapping):
            record = [values.DICT]
            for name, value in sample.items():
                record += self._encode(name), self._field(name, value)
            if not sample:
                self._field(BARE, [])
        else:
            record = self._field(BARE, sample)
        self._records.append(b"" if self._keeps else msgspec.msgpack.encode(record))

    def _encode(self, value: Any) -> Any:
        return None if self._keeps else values.encode(value)

    def _field(self, name: Any, value: Any) -> Any:
        """Put a value into its column if it has one, and return what the record says of it."""
        # An empty sample is stored as an empty bare one, whichever columns are kept.
        wanted = isinstance(name, str) and (not self._keeps or name == BARE or self._keeps(name))
        if (
            not wanted
            or not values.is_valid_text(name)
            or (numbers := values.as_numbers(value)) is None
        ):
            return self._encode(value)
        array, tag = numbers
        kind = (name, array.dtype.str, array.shape[1:]) if array.size else (name, "", ())
        if kind[2] and kind not in self._columns and len(self._columns) >= _MOST_WIDE_COLUMNS:
            return self._encode(value)
        number, arrays = self._columns.setdefault(kind, (len(self._columns), {}))
        arrays[len(self._records)] = array if array.size else np.empty(0, np.uint8)
        return (
            [values.COLUMN, number, tag] if array.size and tag is not None else self._encode(value)
        )

    def content(self) -> bytes:
        sections: list[bytes | memoryview] = []
        size = 0

        def place(data: Array | bytes) -> int:
            nonlocal size
            raw = data if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data
            start, size = size, size + len(raw) + -len(raw) % 8
            sections.extend([raw, bytes(-len(raw) % 8)])
            return start

        tables = [place(self._table(arrays)) for _, arrays in self._columns.values()]
        columns = []
        for (kind, (_, arrays)), table_at in zip(self._columns.items(), tables, strict=True):
            joined = _narrowed(np.concatenate(list(arrays.values())))
            columns.append(Column(*kind, joined.dtype.str, table_at, place(joined)))
        edges_at = place(np.cumsum([0, *map(len, self._records)], dtype="<i8"))
        records_at = place(b"".join(self._records))
        rows = len(self._records)
        header = msgspec.msgpack.encode(Header(rows, columns, self._failures, edges_at, records_at))
        start = MAGIC + len(header).to_bytes(8, "little") + header + bytes(-len(header) % 8)
        return b"".join([start, *sections])

    def _table(self, arrays: Mapping[int, Array]) -> Array:
        table = np.full((len(self._records), 2), -1, "<i8")
        lengths = np.fromiter(map(len, arrays.values()), np.int64, len(arrays))
        table[list(arrays)] = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        return table


def encoded(samples: Sequence[Any], keeps: Callable[[str], bool] | None = None) -> bytes:
    """Return the block of these samples."""
    writer = BlockWriter(keeps)
    for sample in samples:
        writer.add(sample)
    return writer.content()


def _narrowed(array: Array) -> Array:
    if array.dtype.kind in "iu" and array.ndim == 1 and len(array):
        least, most = int(array.min()), int(array.max())
        for limits in _NARROW:
            if limits.min <= least and most <= limits.max and limits.bits < 8 * array.itemsize:
                return array.astype(limits.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array)


class SampleBlock:
    """A stored block. ``read(start, size)`` gives its bytes, and refuses any outside it."""

    def __init__(self, read: Callable[[int, int], Any], content: Bytes | None = None) -> None:
        self._read, self._content = read, content
        start = bytes(read(0, 16))
        if start[:8] != MAGIC:
            raise DataError("A cache entry is not a block of samples. Delete the cache's folder.")
        size = int.from_bytes(start[8:], "little")
        self.header = _HEADERS.decode(read(16, size))
        self._origin = 16 + size + -size % 8

    @classmethod
    def in_memory(cls, content: Bytes) -> Self:
        data = content.data
        return cls(lambda start, size: data[start : start + size], content)

    def table(self, column: Column) -> Indices:
        """Return the start and the length of each row's value in a column."""
        data = self._read(self._origin + column.table_at, 16 * self.header.rows)
        return np.frombuffer(data, "<i8").reshape(-1, 2)

    def sizes(self) -> Indices:
        """Return the bytes that each row takes."""
        edges = self._read(self._origin + self.header.edges_at, 8 * self.header.rows + 8)
        sizes = np.diff(np.frombuffer(edges, "<i8"))
        for column in self.header.columns:
            width = np.dtype(column.stored).itemsize * math.prod(column.shape)
            sizes += np.maximum(self.table(column)[:, 1], 0) * width
        return sizes

    def tokens(self, column: Column) -> Array:
        """Return a view that starts with a column's first token. The block must be in memory."""
        assert self._content is not None
        dtype, start = np.dtype(column.stored), self._origin + column.values_at
        count = (len(self._content) - start) // (dtype.itemsize * math.prod(column.shape))
        return np.ndarray((count, *column.shape), dtype, self._content, start)

    def read_tokens(self, column: Column, start: int, count: int) -> Array:
        """Read some of a column's tokens, in the type in which they are stored."""
        width = np.dtype(column.stored).itemsize * math.prod(column.shape)
        data = self._read(self._origin + column.values_at + start * width, count * width)
        return np.frombuffer(data, column.stored).reshape(count, *column.shape)

    def recorded_fields(self) -> Iterator[tuple[int, Any, Any]]:
        """Yield the row, name and value of each field that is in no column, once for equal rows."""
        header, origin = self.header, self._origin
        edges = np.frombuffer(self._read(origin + header.edges_at, 8 * header.rows + 8), "<i8")
        data = bytes(self._read(origin + header.records_at, int(edges[-1])))
        rows: dict[bytes, int] = {}
        for row, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
            rows.setdefault(data[start:stop], row)
        for encoded, row in rows.items():
            record = msgspec.msgpack.decode(encoded)
            if type(record) is list and record[0] == values.DICT:
                for name, value in zip(record[1::2], record[2::2], strict=True):
                    if type(value) is not list or value[0] != values.COLUMN:
                        yield row, name, values.decode(value, lambda _: np.empty(0))

    def samples(self, rows: Sequence[int]) -> list[Any]:
        """Return these samples, with a ``Skipped`` for each that failed."""
        header, origin = self.header, self._origin
        edges = np.frombuffer(self._read(origin + header.edges_at, 8 * header.rows + 8), "<i8")
        tables = [self.table(column) for column in header.columns]

        def sample(row: int) -> Any:
            def numbers(number: int) -> Array:
                column, (start, length) = header.columns[number], tables[number][row].tolist()
                return self.read_tokens(column, start, length).astype(column.dtype)

            start, stop = edges[row : row + 2].tolist()
            record = self._read(origin + header.records_at + start, stop - start)
            return values.decode(msgspec.msgpack.decode(record), numbers)

        return [header.failures.get(row) or sample(row) for row in rows]
