"""A decoded row group, laid out so that any row takes two small reads at most.

Version 1, little-endian. First come the loose values, as one MessagePack array a row. Then
comes a table with one record a row: each column whose rows all have one shape and dtype and, if
there are loose values, their offset and length. Last come the plan of the columns as JSON, its
32-bit length, and the magic number with the version.
"""

import decimal
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.errors import DataError
from aioloader._storage.cache.decoded import DecodedEntry

VERSION = 1

_TRAILER = struct.Struct("<I6sH")
_PLACE = struct.Struct("<qq")
_MAGIC = b"AIOREC"
_ARRAY, _DECIMAL = 1, 2


class Column(NamedTuple):
    name: str
    dtype: str | None
    """Set if the column is in the table."""
    shape: tuple[int, ...] = ()
    text: bool = False
    """Whether every row holds a string, or every row bytes."""


Plan = tuple[Column, ...]


@functools.lru_cache(64)
def _parse_plan(words: bytes) -> Plan:
    """Row groups with equal plans share one object, which compares at once."""
    return msgspec.json.decode(words, type=Plan)


@functools.lru_cache(64)
def record_dtype(plan: Plan) -> np.dtype[Any]:
    fields = [(f"f{n}", c.dtype, c.shape) for n, c in enumerate(plan) if c.dtype]
    loose = [("start", "<i8", ()), ("length", "<i8", ())] if len(fields) < len(plan) else []
    dtype = np.dtype([*fields, *loose])
    # NumPy cannot read records of no size, as those of empty lists would be.
    return dtype if dtype.itemsize else np.dtype([*fields, ("filler", "u1", ())])


def write_records(
    output: BinaryIO, plan: Plan, parts: Iterable[tuple[int, Sequence[Array | list[Any]]]]
) -> None:
    """Write parts of so many rows, each with an array or a list for each column of the plan."""
    encode = msgspec.msgpack.Encoder(enc_hook=_pack).encode
    tables, written = [], 0
    for rows, columns in parts:
        table = np.zeros(rows, record_dtype(plan))
        for number, column in enumerate(plan):
            if column.dtype:
                table[f"f{number}"] = columns[number]
        if loose := [values for c, values in zip(plan, columns, strict=True) if not c.dtype]:
            packed = list(map(encode, zip(*loose, strict=True)))
            table["length"] = lengths = np.fromiter(map(len, packed), np.int64, rows)
            table["start"] = written + lengths.cumsum() - lengths
            written += output.write(b"".join(packed))
        tables.append(table)
    output.writelines(table.tobytes() for table in tables)
    words = msgspec.json.encode(plan)
    output.write(words + _TRAILER.pack(len(words), _MAGIC, VERSION))


def pack_decimal(value: decimal.Decimal) -> object:
    """MessagePack has no decimals, and msgspec would make them strings."""
    return msgspec.msgpack.Ext(_DECIMAL, str(value).encode())


def _pack(value: Array | np.generic) -> object:
    return msgspec.msgpack.Ext(_ARRAY, _head(value.dtype, value.shape) + value.tobytes())


@functools.lru_cache(4096)
def _head(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    words = " ".join([dtype.str, *map(str, shape)]).encode()
    return bytes([len(words)]) + words


@functools.lru_cache(4096)
def _parse_head(words: bytes) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, *shape = words.decode().split()
    return np.dtype(dtype), tuple(map(int, shape))


def _unpack(code: int, data: memoryview) -> Any:
    if code == _DECIMAL:
        return decimal.Decimal(str(data, "ascii"))
    start = 1 + data[0]
    dtype, shape = _parse_head(bytes(data[1:start]))
    array = np.frombuffer(data[start:], dtype).reshape(shape)
    return array.copy() if shape else array[()]


_decode = msgspec.msgpack.Decoder(ext_hook=_unpack).decode


class Stored(NamedTuple):
    """Rows of one plan as they are stored. They may come from several row groups."""

    records: list[bytes]
    packed: list[bytes]

    def columns(self, plan: Plan) -> list[Array | Sequence[Any]]:
        """Return each column of these rows: a read-only array, or the loose values."""
        table = np.frombuffer(b"".join(self.records), record_dtype(plan))
        loose = zip(*map(_decode, self.packed), strict=True)
        return [table[f"f{n}"] if c.dtype else next(loose) for n, c in enumerate(plan)]


class Records:
    """Reads the rows of one decoded row group, blocking."""

    def __init__(self, data: DecodedEntry, rows: int, where: str) -> None:
        self._data = data
        with data.opened() as file:
            end = file.size - _TRAILER.size
            length, magic, version = _TRAILER.unpack(*file.read([end], [_TRAILER.size]))
            if (magic, version) != (_MAGIC, VERSION):
                raise DataError(f"The decoded copy of {where} is damaged. Empty the cache.")
            self.plan = _parse_plan(*file.read([end - length], [length]))
        self._width = record_dtype(self.plan).itemsize
        self._table = end - length - rows * self._width
        self._loose = not all(column.dtype for column in self.plan)

    def take(self, rows: list[int], into: Stored) -> None:
        """Add these rows, which are in ascending order."""
        table, width = self._table, self._width
        with self._data.opened() as file:
            records = file.read([table + row * width for row in rows], [width] * len(rows))
            into.records.extend(records)
            if self._loose:
                at = width - _PLACE.size
                starts, lengths = zip(*[_PLACE.unpack_from(r, at) for r in records], strict=True)
                into.packed.extend(file.read(list(starts), list(lengths)))
