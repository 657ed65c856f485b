"""A cached row as bytes: a version, a CRC-32, and MessagePack that can hold only data."""

import zlib
from typing import Any

import msgspec
import numpy as np

from aioloader._base.errors import log_fallback
from aioloader.mindspore._cells import Row

_VERSION = b"\x01"
_SEQUENCES = {"list": list, "tuple": tuple}


def encode(row: Row) -> bytes:
    body = msgspec.msgpack.encode([_flatten(cell) for cell in row])
    return _VERSION + zlib.crc32(body).to_bytes(4, "little") + body


def decode(entry: bytes) -> Row | None:
    """Return the row, or ``None`` if the entry is damaged or of another version."""
    body = memoryview(entry)[5:]
    if entry[:5] != _VERSION + zlib.crc32(body).to_bytes(4, "little"):
        return None
    try:
        return [_rebuild(*cell) for cell in msgspec.msgpack.decode(body)]
    except (msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError):
        log_fallback("A cached row cannot be decoded, so it is computed again.")
        return None


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        array = np.asarray(value)
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return [tag, [array.dtype.str, array.shape, array.tobytes()]]
    if isinstance(value, dict):
        return ["dict", [_flatten(item) for item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_flatten(item) for item in value]]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return ["plain", value]
    raise RuntimeError(
        f"DatasetCache holds arrays and plain data, not {type(value).__name__}. "
        "Convert it in the map, or cache an earlier step."
    )


def _rebuild(tag: str, content: Any) -> Any:
    if tag == "plain":
        return content
    if tag in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, dtype).reshape(shape).copy()  # NumPy refuses object dtypes.
        return array if tag == "array" else array[()]
    items = (_rebuild(*item) for item in content)
    return dict(items) if tag == "dict" else _SEQUENCES[tag](items)
