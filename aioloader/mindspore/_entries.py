"""A cached row as bytes: a version, a CRC-32, and MessagePack that can hold only data."""

import zlib
from typing import Any

import msgspec

from aioloader._base.errors import log_fallback
from aioloader._blocks import codec
from aioloader.mindspore._cells import Row

_VERSION = 2
_BODY_AT = 5
_TAGS_OF_VERSION_1 = {"array": codec.ARRAY, "scalar": codec.SCALAR}


def encode(row: Row) -> bytes:
    try:
        body = codec.pack(list(row))
    except codec.UnstorableError as error:
        raise RuntimeError(
            f"DatasetCache holds arrays and plain data, not {error}. "
            "Convert it in the map, or cache an earlier step."
        ) from None
    return bytes([_VERSION]) + _checksum(body) + body


def decode(entry: bytes) -> Row | None:
    """Return the row, or ``None`` if the entry is damaged or of a later version."""
    body = memoryview(entry)[_BODY_AT:]
    if entry[1:_BODY_AT] != _checksum(body) or entry[0] not in (1, _VERSION):
        return None
    try:
        if entry[0] == 1:
            return [_cell_of_version_1(*cell) for cell in msgspec.msgpack.decode(body)]
        return list(codec.unpack(body))
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RecursionError):
        log_fallback("A cached row cannot be decoded, so it is computed again.")
        return None


def _checksum(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")


def _cell_of_version_1(tag: str, content: Any) -> Any:
    """Read a value as version 1 stored it, with a word for its tag."""
    if tag == "plain":
        return content
    if tag in _TAGS_OF_VERSION_1:
        return codec.decode([_TAGS_OF_VERSION_1[tag], *content])
    container = {"list": list, "tuple": tuple, "dict": dict}[tag]
    return container(_cell_of_version_1(*item) for item in content)
