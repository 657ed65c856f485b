"""Thrift's compact protocol, in which a Parquet footer is written.

pyarrow can describe a column chunk too, but aborts the process if the description is damaged.
Reading damaged data here raises ``ValueError``, ``IndexError`` or ``RecursionError``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Indices

Struct: TypeAlias = dict[int, Any]
"""A struct's fields by their number. Booleans are left out, and doubles and bytes are ``None``."""

Parser: TypeAlias = Callable[[bytes, int], tuple[Any, int]]
"""Takes data and an offset, and returns the value there and the offset after it."""

Encoded: TypeAlias = tuple[int, bytes]
"""A value's type and its bytes."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_WIDTHS = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}
_LONG_LIST = 15


def read_struct(
    data: bytes, at: int = 0, parsers: Mapping[int, Parser] | None = None
) -> tuple[Struct, int]:
    """Return the struct at this offset, and its end. ``parsers`` read the fields they name."""
    fields: Struct = {}
    number = 0
    while data[at]:  # A zero byte ends the struct.
        # A field's first byte has the rise of its number in the high half, and its type in the low.
        head, at = data[at], at + 1
        kind = head & 15
        if head >> 4:
            number += head >> 4
        else:
            number, at = _read_value(data, at, _I16)
        if parsers and number in parsers:
            fields[number], at = parsers[number](data, at)
        elif kind not in (_TRUE, _FALSE):  # A field's type is all there is to a boolean.
            fields[number], at = _read_value(data, at, kind)
    return fields, at + 1


def read_list(data: bytes, at: int, parser: Parser | None = None) -> tuple[list[Any], int]:
    """Return the list at this offset, and its end. ``parser`` reads each item."""
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == _LONG_LIST:
        count, at = _read_varint(data, at)
    if count > len(data) - at:
        raise ValueError(f"a list claims {count:,} items")
    items = []
    for _ in range(count):
        item, at = parser(data, at) if parser else _read_value(data, at, kind)
        items.append(item)
    return items, at


def read_integers(data: bytes) -> Indices:
    """Return the integers that are encoded back to back in this data."""
    if not data:
        return np.zeros(0, np.int64)
    digits = np.frombuffer(data, np.uint8)
    lengths = np.diff(np.flatnonzero(digits < 128), prepend=-1)
    starts = lengths.cumsum() - lengths
    zigzag = np.zeros(len(starts), np.uint64)
    for place in range(int(lengths.max())):
        longer = np.flatnonzero(lengths > place)
        digit = (digits[starts[longer] + place] & 127).astype(np.uint64)
        zigzag[longer] |= digit << np.uint64(7 * place)
    return (zigzag >> np.uint64(1)).astype(np.int64) ^ -(zigzag.astype(np.int64) & 1)


def _read_value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        zigzag, at = _read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == _STRUCT:
        return read_struct(data, at)
    if kind == _BINARY:
        length, at = _read_varint(data, at)
        return data[at : at + length], at + length
    if kind in (_LIST, _SET):
        return read_list(data, at)
    if kind in _WIDTHS:
        return None, at + _WIDTHS[kind]
    raise ValueError(f"a field has the unknown type {kind}")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    byte = data[at]
    if byte < 128:
        return byte, at + 1
    number = byte & 127
    for shift in range(7, 70, 7):
        at += 1
        number |= (data[at] & 127) << shift
        if data[at] < 128:
            return number, at + 1
    raise ValueError("a number has no end")


def i32(value: int) -> Encoded:
    return _I32, i64(value)[1]


def i64(value: int) -> Encoded:
    return _I64, _varint(2 * value if value >= 0 else -2 * value - 1)


def padded_integers(table: Indices, width: int) -> list[list[bytes]]:
    """Encode each column of a table of numbers from 0 up, each number in this many bytes."""
    digits = ((2 * table.T[..., None] >> 7 * np.arange(width)) & 127).astype(np.uint8, order="C")
    digits[..., :-1] |= 128
    columns: list[list[bytes]] = digits.view(f"V{width}")[..., 0].tolist()
    return columns


def binary(value: bytes) -> Encoded:
    return _BINARY, _varint(len(value)) + value


def structs(items: Sequence[bytes]) -> Encoded:
    """Encode a list of structs that are already encoded."""
    head = bytes([min(len(items), _LONG_LIST) << 4 | _STRUCT])
    if len(items) >= _LONG_LIST:
        head += _varint(len(items))
    return _LIST, head + b"".join(items)


def struct(fields: Mapping[int, Encoded]) -> Encoded:
    """Encode a struct whose field numbers rise by less than 16 at a time."""
    data, last = bytearray(), 0
    for number, (kind, value) in fields.items():
        data.append((number - last) << 4 | kind)
        data += value
        last = number
    return _STRUCT, bytes(data) + b"\0"


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 128:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)
