"""Finding scattered rows and copying them into one array, with the compiled core or with NumPy.

``source`` is flat and contiguous, and places are in bytes. A range outside ``source`` raises
``IndexError``. Only the bytes of the ranges are touched, so ``source`` may have unmapped gaps.
"""

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Bytes, Indices

_MISMATCH = "The sizes of the arrays do not match."
_SHORT_RANGE = 32
"""Below this mean length, NumPy indexes every byte faster than Python slices every range."""


def find_runs(ends: Indices, values: Indices) -> Indices:
    """Return the run that each value is in, given where the runs end, or else ``len(ends)``.

    On shuffled values NumPy's search mispredicts half its branches, and the core's has none.
    """
    if native.compiled is None:
        return ends.searchsorted(values, "right")
    runs = np.empty(np.shape(values), np.int64)
    native.compiled.find_runs(native.int64s(ends), native.int64s(values), runs)
    return runs


def gather_rows(source: Bytes, starts: Indices, out: Bytes) -> None:
    """Fill each row of the two-dimensional ``out`` with the bytes from its start on."""
    starts = native.int64s(starts)
    if len(out) != len(starts):
        raise ValueError(_MISMATCH)
    if native.compiled is not None and out.flags.c_contiguous:
        native.compiled.gather_rows(source, starts, out)
        return
    _check(source, starts, out.shape[1])
    if out.size:
        out[...] = _rows(source, starts, out.shape[1])


def gather_ranges(
    source: Bytes, starts: Indices, lengths: Indices, out: Bytes | None = None
) -> Bytes:
    """Return the ranges back to back: in ``out``, which they must fill, or in a new array."""
    starts, lengths = native.int64s(starts), native.int64s(lengths)
    if len(starts) != len(lengths):
        raise ValueError(_MISMATCH)
    _check(source, starts, lengths)  # Before anything is allocated for these lengths.
    size = int(np.add.reduce(lengths))
    if out is not None and len(out) != size:
        raise ValueError(_MISMATCH)
    if native.compiled is not None:
        out = np.empty(size, np.uint8) if out is None else out
        native.compiled.gather_ranges(source, starts, lengths, out)
        return out
    joined = _joined(source, starts, lengths, size)
    if out is None:
        return joined
    out[:] = joined
    return out


def _joined(source: Bytes, starts: Indices, lengths: Indices, size: int) -> Bytes:
    if size and not np.count_nonzero(lengths != lengths[0]):
        return _rows(source, starts, int(lengths[0])).reshape(-1)
    if size < _SHORT_RANGE * len(starts):
        places: Indices = np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(size)
        return source[places]
    view, ranges = source.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.frombuffer(bytearray().join([view[start:end] for start, end in ranges]), np.uint8)


def _rows(source: Bytes, starts: Indices, width: int) -> Bytes:
    windows = np.ndarray((len(source) - width + 1,), f"V{width}", source, strides=(1,))
    # np.take would first copy all the windows, to make them contiguous.
    return windows[starts].view(np.uint8).reshape(len(starts), width)


def _check(source: Bytes, starts: Indices, lengths: Indices | int) -> None:
    last = len(source) - lengths
    # One sign bit tells all four: a negative start or length, too long a range, too late a start.
    signs = starts | lengths | last | (last - starts)
    if len(signs) and signs[signs.argmin()] < 0:
        raise IndexError("A range lies outside its source.")
