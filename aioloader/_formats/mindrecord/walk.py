"""Finding the rows of a group, which are a chain: each length leads to the next."""

import struct
from typing import Any

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Array, Bytes
from aioloader._base.errors import DataError
from aioloader._formats.mindrecord.header import PREFIX, Readable

# One step holds the GIL for about a millisecond.
_STEP_ROWS = 8192
_STEP_BYTES = 1 << 20

_SHORT_ROW = 96
"""Below this mean size, looking at every byte with NumPy beats following lengths in Python."""

_LONG_ROW = 32 << 10
"""From this mean size on, one read for each length beats reading the rows too."""

_LENGTH = struct.Struct("<Q")


def words(data: Bytes | bytes, dtype: np.dtype[Any]) -> Array:
    """View the number that starts at every byte."""
    return np.ndarray(max(len(data) - dtype.itemsize + 1, 0), dtype, data, strides=(1,))


def row_edges(file: Readable, start: int, size: int, rows: int) -> Array:
    """Return the offset in this region of each row's length, and then the region's size.

    The rows must fill the region exactly, so the result is safe to read by.
    """
    edges = np.empty(rows + 1, np.uint32)
    mean = size // rows
    sparse = mean >= _LONG_ROW and not file.remote
    step = PREFIX if sparse else min(_STEP_BYTES, _STEP_ROWS * mean)
    found = offset = 0
    while offset + PREFIX <= size:
        chunk = file.read(start + offset, min(step, size - offset))
        starts, end = _one(chunk) if sparse else _chain(chunk, mean)
        if found + len(starts) > rows:
            break
        edges[found : found + len(starts)] = starts + offset
        found += len(starts)
        offset += end
    if (found, offset) != (rows, size):
        raise DataError(
            f"{file.name} is damaged: the {size} bytes from byte {start} on are not the "
            f"{rows} rows that its header promises."
        )
    edges[rows] = size
    return edges


_FIRST = np.zeros(1, np.int64)


def _one(chunk: bytes) -> tuple[Array, int]:
    return _FIRST, PREFIX + _LENGTH.unpack(chunk)[0]


def _chain(chunk: bytes, mean: int) -> tuple[Array, int]:
    """Return the rows whose length is in this chunk, which starts at one, and where they end."""
    lengths = words(chunk, np.dtype("<u8"))
    first = int(lengths[0])
    stride = min(PREFIX + first, len(chunk))
    if (lengths[::stride] == lengths[0]).all():
        starts = np.arange(0, len(lengths), stride)
        return starts, int(starts[-1]) + PREFIX + first
    if native.compiled is not None:
        starts = np.empty(_STEP_ROWS, np.int64)  # The next chunk starts where these end.
        starts = starts[: native.compiled.find_rows(chunk, starts)]
        return starts, int(starts[-1]) + PREFIX + int(lengths[starts[-1]])
    return (_guess(lengths) if mean < _SHORT_ROW else None) or _follow(chunk)


def _guess(lengths: Array) -> tuple[Array, int] | None:
    """Take everything that looks like a short length, and keep it if it forms the chain."""
    starts = np.flatnonzero(lengths - np.uint64(1) < 255)
    ends = starts + PREFIX + lengths[starts].astype(np.int64)
    if len(starts) and starts[0] == 0 and (ends[:-1] == starts[1:]).all():
        return starts, int(ends[-1])
    return None


def _follow(chunk: bytes) -> tuple[Array, int]:
    starts, offset, last, length_at = [], 0, len(chunk) - PREFIX, _LENGTH.unpack_from
    while offset <= last:
        starts.append(offset)
        offset += length_at(chunk, offset)[0] + PREFIX
    return np.array(starts), offset
