"""Compressed integer arrays, a batch at a time, with no Python loop over elements.

An array is its element count, then one code byte for each four elements, then the elements.
Each two bits of a code byte say whether an element takes 1, 2, 4 or 8 bytes.
"""

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.progress import maybe_yield
from aioloader._formats.mindrecord.schema import Malformed
from aioloader._formats.mindrecord.walk import words

_COUNT = np.dtype(">u4")
_STEP = 8192
"""Code bytes expanded at a time, so that the temporary arrays stay in the processor's cache."""

_SLACK = 8
_CODE_SHIFTS = np.array([6, 4, 2, 0])
_WIDTHS = 1 << (np.arange(256)[:, None] >> _CODE_SHIFTS & 3)
_SIZES = _WIDTHS.sum(axis=1)
# How far before the end of its four each element ends, and the bits of a word that are not its.
_BEHIND = _SIZES[:, None] - _WIDTHS.cumsum(axis=1)
_SPARE_BITS = {size: (8 * (size - _WIDTHS)).astype(f"<i{size}") for size in (4, 8)}
_KEPT_BYTES = {
    size: (np.arange(size) < 1 << np.arange(4)[:, None]).view(f"u{size}").ravel() for size in (4, 8)
}


class Packed:
    """The compressed arrays of some rows, which lie back to back in ``data``.

    The constructor checks every count and code against the bytes that are really there.
    """

    def __init__(self, data: Bytes, lengths: Indices) -> None:
        if np.count_nonzero(lengths < _COUNT.itemsize):
            raise Malformed("an integer array has no element count")
        maybe_yield()
        ends = lengths.cumsum()
        starts = ends - lengths
        self.counts: Indices = words(data, _COUNT)[starts].astype(np.int64)
        code_bytes = (self.counts + 3) >> 2
        code_starts = starts + _COUNT.itemsize
        bodies = code_starts + code_bytes
        if np.count_nonzero(bodies + self.counts > ends):
            raise Malformed("an integer array claims more elements than it has bytes")
        firsts = code_bytes.cumsum() - code_bytes
        codes = _runs(data, code_starts, code_bytes, firsts)
        self.firsts: Indices = firsts * 4
        """Where each row starts in what ``expand`` gives."""
        self.slots = len(codes) * 4
        self._data = data
        self._word = np.dtype("<i8" if np.count_nonzero(codes & codes >> 1 & 0x55) else "<i4")
        self._codes = codes.astype(np.intp)
        # The spare codes of a row's last byte count as one-byte elements beyond the row's end.
        self._ends = _ends_of_fours(self._codes, firsts, bodies, ends + (-self.counts & 3))

    def expand(self, out: Array) -> None:
        """Fill the flat ``out`` of ``slots`` elements. Each row is padded to a multiple of four."""
        padded = np.zeros(len(self._data) + 2 * _SLACK, np.uint8)
        padded[_SLACK:-_SLACK] = self._data
        ending_at = words(padded[_SLACK - self._word.itemsize :], self._word)
        fours = out.reshape(-1, 4)
        for first in range(0, len(fours), _STEP):
            maybe_yield()
            step = slice(first, first + _STEP)
            target = fours[step]
            values = target if out.dtype == self._word else np.empty(target.shape, self._word)
            _expand(ending_at, self._codes[step], self._ends[step], values)
            if values is not target:
                target[:] = values
                if values.itemsize > out.itemsize and np.count_nonzero(target != values):
                    raise Malformed(f"an integer array holds a value beyond {out.dtype}")


def _ends_of_fours(codes: Indices, firsts: Indices, bodies: Indices, ends: Indices) -> Indices:
    """Return where the elements of each code byte end, given where each row's start and end."""
    lasts = np.append(firsts[1:], len(codes)) - 1
    if np.count_nonzero(empty := lasts < firsts):
        if np.count_nonzero(empty & (bodies != ends)):
            raise Malformed("an empty integer array has bytes to spare")
        firsts, lasts, bodies, ends = (column[~empty] for column in (firsts, lasts, bodies, ends))
    # One running sum serves all rows, once it leaps over each row's count and codes.
    leaps = bodies.copy()
    leaps[1:] -= ends[:-1]
    sums: Indices = _SIZES.take(codes)
    sums[firsts] += leaps
    sums.cumsum(out=sums)
    if np.count_nonzero(sums[lasts] != ends):
        raise Malformed("the codes of an integer array do not match its size")
    return sums


def _expand(ending_at: Array, codes: Indices, ends: Indices, out: Array) -> None:
    low = int(ends[0] - _SIZES[codes[0]])
    places = _BEHIND.take(codes, axis=0)
    # Transposed, NumPy's inner loop is the long one.
    np.subtract(ends - low, places.T, out=places.T, order="C")
    # The places are in range. In its default mode, take would buffer its output.
    ending_at[low : ends[-1] + 1].take(places, out=out, mode="wrap")
    # The word that ends with an element has it in the high bytes, so one shift both drops its
    # neighbours and extends its sign.
    out >>= _SPARE_BITS[out.itemsize].take(codes, axis=0)


def _runs(data: Bytes, starts: Indices, sizes: Indices, places: Indices) -> Bytes:
    """Join these runs of bytes. ``places`` is where each starts in the result."""
    size = int(sizes[0])
    if size and not np.count_nonzero(sizes != size):
        return words(data, np.dtype((np.void, size)))[starts].view(np.uint8)
    return data.take(np.repeat(starts - places, sizes) + np.arange(sizes.sum()))


def compress(values: Array) -> bytes:
    """Return a flat little-endian array's stored form, each element at its narrowest."""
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
