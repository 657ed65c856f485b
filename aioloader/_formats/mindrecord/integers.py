"""Compressed integer arrays, a batch at a time, with no Python loop over elements.

An array is its element count, then one code byte for each four elements, then the elements.
Each two bits of a code byte say whether an element takes 1, 2, 4 or 8 bytes.
"""

from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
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


class Packed:
    """The compressed arrays of some rows, which lie back to back in ``data``.

    The constructor checks every count and code against the bytes that are really there.
    """

    def __init__(self, data: Bytes, lengths: Indices) -> None:
        if lengths.min() < _COUNT.itemsize:
            raise Malformed("an integer array has no element count")
        ends = lengths.cumsum()
        starts = ends - lengths
        self.counts: Indices = words(data, _COUNT)[starts].astype(np.int64)
        code_bytes = (self.counts + 3) >> 2
        if (self.counts + code_bytes + _COUNT.itemsize > lengths).any():
            raise Malformed("an integer array claims more elements than it has bytes")
        code_ends = code_bytes.cumsum()
        code_starts = code_ends - code_bytes
        self.firsts: Indices = code_starts * 4
        """Where each row starts in what ``expand`` gives."""
        self.slots = int(code_ends[-1]) * 4
        self._data = data
        codes = _runs(data, starts + _COUNT.itemsize, code_bytes, code_starts)
        self._wide = bool((codes & (codes >> 1) & 0x55).any())
        self._codes = codes.astype(np.intp)

        # The spare codes of a row's last byte count as one-byte elements beyond the row's end.
        reach = ends + (-self.counts & 3)
        steps = _SIZES.take(self._codes)
        bodies = starts + _COUNT.itemsize + code_bytes
        if not code_bytes.all():
            filled = code_bytes > 0
            if (bodies != ends)[~filled].any():
                raise Malformed("an empty integer array has bytes to spare")
            bodies, reach, code_starts, code_ends = (
                column[filled] for column in (bodies, reach, code_starts, code_ends)
            )
        bodies[1:] -= reach[:-1]
        steps[code_starts] += bodies
        self._ends = steps.cumsum(out=steps)
        if (self._ends[code_ends - 1] != reach).any():
            raise Malformed("the codes of an integer array do not match its size")

    def expand(self, out: Array) -> None:
        """Fill the flat ``out`` of ``slots`` elements. Each row is padded to a multiple of four."""
        word = np.dtype("<i8" if self._wide else "<i4")
        padded = np.zeros(len(self._data) + 2 * _SLACK, np.uint8)
        padded[_SLACK:-_SLACK] = self._data
        # Reading the word that ends with an element puts it in the high bytes, so that one
        # shift both drops its neighbours and extends its sign.
        ending_at = words(padded[_SLACK - word.itemsize :], word)
        fours = out.reshape(-1, 4)
        for first in range(0, len(fours), _STEP):
            step = slice(first, first + _STEP)
            codes, ends = self._codes[step], self._ends[step]
            low = int(ends[0] - _SIZES[codes[0]])
            places = _BEHIND.take(codes, axis=0)
            np.subtract((ends - low)[:, None], places, out=places)
            values = ending_at[low : ends[-1] + 1].take(places)
            values >>= _SPARE_BITS[word.itemsize].take(codes, axis=0)
            fours[step] = values
            if word.itemsize > out.itemsize and (fours[step] != values).any():
                raise Malformed(f"an integer array holds a value beyond {out.dtype}")


def _runs(data: Bytes, starts: Indices, sizes: Indices, places: Indices) -> Bytes:
    """Join these runs of bytes. ``places`` is where each starts in the result."""
    size = int(sizes[0])
    if size and (sizes == size).all():
        return words(data, np.dtype((np.void, size)))[starts].view(np.uint8)
    return data.take(np.repeat(starts - places, sizes) + np.arange(sizes.sum()))


def compress(values: np.ndarray[Any, Any]) -> bytes:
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


_KEPT_BYTES = {
    size: (np.arange(size) < 1 << np.arange(4)[:, None]).view(f"u{size}").ravel() for size in (4, 8)
}
