"""Thrift's compact protocol, in which a Parquet footer is written.

pyarrow can describe a column chunk too, but aborts the process if the description is damaged.
"""

from typing import Any

Struct = dict[int, Any]
"""Fields by their number. Only integers, lists and structs keep their values."""

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_WIDTHS = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}


def read_struct(data: bytes, at: int = 0) -> tuple[Struct, int]:
    """Return the struct that starts at this offset, and where it ends.

    Damage raises ``ValueError``, ``IndexError`` or ``RecursionError``.
    """
    fields: Struct = {}
    number = 0
    while head := data[at]:
        kind, at = head & 15, at + 1
        if head >> 4:
            number += head >> 4
        else:
            number, at = _value(data, at, _I16)
        if kind not in (_TRUE, _FALSE):  # A field's type is all there is to a boolean.
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        zigzag, at = _varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == _STRUCT:
        return read_struct(data, at)
    if kind == _BINARY:
        length, at = _varint(data, at)
        return None, at + length
    if kind in (_LIST, _SET):
        return _list(data, at)
    if kind in _WIDTHS:
        return None, at + _WIDTHS[kind]
    raise ValueError(f"a field has the unknown type {kind}")


def _list(data: bytes, at: int) -> tuple[list[Any], int]:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _varint(data, at)
    if count > len(data) - at:
        raise ValueError(f"a list claims {count:,} items")
    items = []
    for _ in range(count):
        item, at = _value(data, at, kind)
        items.append(item)
    return items, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if (byte := data[at]) < 128:
        return byte, at + 1
    number = byte & 127
    for shift in range(7, 70, 7):
        at += 1
        number |= (data[at] & 127) << shift
        if data[at] < 128:
            return number, at + 1
    raise ValueError("a number has no end")
