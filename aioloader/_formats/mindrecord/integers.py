"""Compressed integer arrays, a batch at a time, with no Python loop over elements.

An array is its element count, then one code byte for each four elements, then the elements.
Each two bits of a code byte, from the highest, say whether an element takes 1, 2, 4 or 8 bytes.
The unused codes of the last byte are zero. ``native/integers.c`` is the compiled twin of this file.
"""

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.native import gather_ranges
from aioloader._base.work import maybe_yield
from aioloader._formats.mindrecord.header import Malformed
from aioloader._formats.mindrecord.offsets import words

_COUNT = np.dtype(">u4")
_STEP = 8192
"""Code bytes expanded at a time, so that the temporary arrays stay in the processor's cache."""

_SLACK = 8
_CODE_SHIFTS = np.array([6, 4, 2, 0])
_WIDTHS = 1 << (np.arange(256)[:, None] >> _CODE_SHIFTS & 3)
_SIZES = _WIDTHS.sum(axis=1)
# For each code byte and each of its four elements: how many bytes of the four follow the element,
# and how many bits of a word that ends with the element belong to its neighbours.
_BEHIND = _SIZES[:, None] - _WIDTHS.cumsum(axis=1)
_SPARE_BITS = {size: (8 * (size - _WIDTHS)).astype(f"<i{size}") for size in (4, 8)}
_KEPT_BYTES = {
    size: (np.arange(size) < 1 << np.arange(4)[:, None]).view(f"u{size}").ravel() for size in (4, 8)
}

_DAMAGE = _NO_COUNT, _COUNT_TOO_LARGE, _WRONG_CODES, _BEYOND_INT32 = (
    "an integer array has no element count",
    "an integer array claims more elements than it has bytes",
    "the codes of an integer array do not match its size",
    "an integer array holds a value beyond int32",
)
"""In the order of the compiled core's statuses, from 1."""


def element_counts(data: Bytes, lengths: Indices) -> Indices:
    """Return the length of each array in ``data``, where they take ``lengths`` bytes in turn.

    No count exceeds its array's bytes, so memory may be allocated by them.
    """
    counts: Indices
    if native.compiled is not None:
        counts = np.empty(len(lengths), np.int64)
        _raise_for(native.compiled.count_integers(data, native.int64s(lengths), counts))
        return counts
    if np.count_nonzero(lengths < _COUNT.itemsize):
        raise Malformed(_NO_COUNT)
    stored: Array = words(data, _COUNT)[lengths.cumsum() - lengths]
    counts = stored.astype(np.int64)
    if np.count_nonzero(_COUNT.itemsize + ((counts + 3) >> 2) + counts > lengths):
        raise Malformed(_COUNT_TOO_LARGE)
    return counts


def expand(data: Bytes, lengths: Indices, counts: Indices, out: Array) -> None:
    """Fill the flat ``int32`` or ``int64`` array ``out`` with the elements of all the arrays.

    ``counts`` is what ``element_counts`` gave.
    """
    maybe_yield()
    if native.compiled is not None:
        wide = out.itemsize == 8
        _raise_for(native.compiled.expand_integers(data, native.int64s(lengths), out, wide))
        return
    unused = -counts & 3
    if not np.count_nonzero(unused):
        _expand_padded(data, lengths, counts, out)
        return
    slots = counts + unused
    padded = np.empty(slots.sum(), out.dtype)
    _expand_padded(data, lengths, counts, padded)
    if np.count_nonzero(counts != counts[0]):
        runs = np.column_stack([counts, unused]).ravel()
        out[:] = padded[np.tile([True, False], len(counts)).repeat(runs)]
    else:
        out.reshape(len(counts), -1)[:] = padded.reshape(len(counts), -1)[:, : counts[0]]


def _raise_for(status: int) -> None:
    if status:
        raise Malformed(_DAMAGE[status - 1])


def _expand_padded(data: Bytes, lengths: Indices, counts: Indices, out: Array) -> None:
    """Expand with NumPy, giving each array four elements for each of its code bytes."""
    ends = lengths.cumsum()
    code_starts = ends - lengths + _COUNT.itemsize
    code_bytes, unused = (counts + 3) >> 2, -counts & 3
    firsts, bodies = code_bytes.cumsum() - code_bytes, code_starts + code_bytes
    if np.count_nonzero(data[bodies - 1] & (1 << 2 * unused) - 1):
        raise Malformed(_WRONG_CODES)
    stored_codes = gather_ranges(data, code_starts, code_bytes)
    any_wide = np.count_nonzero(stored_codes & stored_codes >> 1 & 0x55)
    word, codes = np.dtype("<i8" if any_wide else "<i4"), stored_codes.astype(np.intp)
    # The unused codes of an array's last byte count as one-byte elements beyond its end.
    four_ends = _ends_of_fours(codes, firsts, bodies, ends + unused)

    padded = np.zeros(len(data) + 2 * _SLACK, np.uint8)
    padded[_SLACK:-_SLACK] = data
    ending_at = words(padded[_SLACK - word.itemsize :], word)
    fours = out.reshape(-1, 4)
    for first in range(0, len(fours), _STEP):
        maybe_yield()
        step = slice(first, first + _STEP)
        target = fours[step]
        values = target if out.dtype == word else np.empty(target.shape, word)
        _expand_fours(ending_at, codes[step], four_ends[step], values)
        if values is not target:
            target[:] = values
            if values.itemsize > out.itemsize and np.count_nonzero(target != values):
                raise Malformed(_BEYOND_INT32)


def _ends_of_fours(codes: Indices, firsts: Indices, bodies: Indices, ends: Indices) -> Indices:
    """Return where the four elements of each code byte end, and check each array's size.

    An array's codes start at ``firsts`` in ``codes``. Its elements lie from ``bodies`` to ``ends``.
    """
    lasts = np.append(firsts[1:], len(codes)) - 1
    empty = lasts < firsts
    if np.count_nonzero(empty):
        if np.count_nonzero(empty & (bodies != ends)):
            raise Malformed(_WRONG_CODES)
        firsts, lasts, bodies, ends = (column[~empty] for column in (firsts, lasts, bodies, ends))
    # One running sum serves all rows, once it leaps over each row's count and codes.
    leaps = bodies.copy()
    leaps[1:] -= ends[:-1]
    sums: Indices = _SIZES.take(codes)
    sums[firsts] += leaps
    sums.cumsum(out=sums)
    if np.count_nonzero(sums[lasts] != ends):
        raise Malformed(_WRONG_CODES)
    return sums


def _expand_fours(ending_at: Array, codes: Indices, ends: Indices, out: Array) -> None:
    """Fill a row of ``out`` for each code byte. ``ending_at[i]`` is the word before byte ``i``."""
    low = int(ends[0] - _SIZES[codes[0]])
    places = _BEHIND.take(codes, axis=0)
    # Transposed, NumPy's inner loop is the long one.
    np.subtract(ends - low, places.T, out=places.T, order="C")
    # The places are in range. In its default mode, take would buffer its output.
    ending_at[low : ends[-1] + 1].take(places, out=out, mode="wrap")
    # The word that ends with an element has it in the high bytes, so one shift both drops its
    # neighbours and extends its sign.
    out >>= _SPARE_BITS[out.itemsize].take(codes, axis=0)


def compress(values: Array) -> bytes:
    """Return a contiguous little-endian array's stored form, each element at its narrowest."""
    if native.compiled is not None:
        out = np.empty(_COUNT.itemsize + (len(values) + 3) // 4 + values.nbytes, np.uint8)
        size = native.compiled.compress_integers(values, out, values.itemsize == 8)
        return out[:size].tobytes()
    magnitudes = values ^ (values >> (8 * values.itemsize - 1))
    codes = np.zeros(-(-len(values) // 4) * 4, np.uint8)
    used = codes[: len(values)]
    for bits in (7, 15, 31)[: values.itemsize // 4 + 1]:
        used += magnitudes >= 1 << bits
    # The multiplication moves four codes, a byte apart, next to each other in the top byte.
    packed = (codes.view("<u4") * np.uint32(0x40100401) >> np.uint32(24)).astype(np.uint8)
    kept = _KEPT_BYTES[values.itemsize].take(used).view(np.bool_)
    body = values.view(np.uint8).compress(kept)
    return b"".join((len(values).to_bytes(4, "big"), packed.data, body.data))
