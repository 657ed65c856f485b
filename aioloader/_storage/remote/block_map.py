"""How files are cut into blocks, and ranges into the pieces that lie in one block each."""

from collections.abc import Sequence

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.layout import BLOCK_BYTES
from aioloader._storage.protocol import Spans


class BlockMap:
    """Numbers the blocks of some files, in memory that does not grow with their sizes.

    Each file comes as the ascending edges of its regions, from zero to its size. A region is
    cut into blocks from its own start, so that no block crosses an edge. Its last block may
    be an eighth longer, since a short tail is not worth a request of its own.
    """

    def __init__(self, edges: Sequence[Sequence[int]]) -> None:
        counts = [len(file) - 1 for file in edges]
        sizes = np.array([file[-1] for file in edges], np.int64)
        self._bases = np.cumsum(sizes) - sizes
        self._files = np.repeat(np.arange(len(edges)), counts)
        starts = np.array([edge for file in edges for edge in file[:-1]], np.int64)
        # Places count through all the files, laid end to end.
        self._places = np.append(starts + self._bases[self._files], sizes.sum())
        lengths = np.diff(self._places)
        blocks = np.maximum(-((BLOCK_BYTES // 8 - lengths) // BLOCK_BYTES), lengths > 0)
        self._firsts = np.append(0, np.cumsum(blocks))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def cut(self, spans: Spans) -> tuple[Spans, Indices]:
        """Return the pieces, whose ``file`` is a block's number, and how many each range has."""
        begin = self._bases[spans.file] + spans.start
        end = begin + spans.length
        first = self._block_at(begin)
        counts = np.where(spans.length > 0, self._block_at(end - 1) - first + 1, 0)
        rows = np.repeat(np.arange(len(counts)), counts)
        blocks = np.arange(len(rows)) + (first - np.cumsum(counts) + counts)[rows]
        _, low, high = self._bounds(blocks)
        start = np.maximum(begin[rows], low)
        return Spans(blocks, start - low, np.minimum(end[rows], high) - start), counts

    def locate(self, blocks: Indices) -> Spans:
        """Return where these blocks are in their files."""
        regions, low, high = self._bounds(blocks)
        files = self._files[regions]
        return Spans(files, low - self._bases[files], high - low)

    def _block_at(self, places: Indices) -> Indices:
        regions = np.searchsorted(self._places, places, side="right") - 1
        blocks: Indices = self._firsts[regions] + (places - self._places[regions]) // BLOCK_BYTES
        np.minimum(blocks, self._firsts.take(regions + 1, mode="clip") - 1, out=blocks)
        return blocks

    def _bounds(self, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        regions = np.searchsorted(self._firsts, blocks, side="right") - 1
        low = self._places[regions] + (blocks - self._firsts[regions]) * BLOCK_BYTES
        last = blocks + 1 == self._firsts[regions + 1]
        return regions, low, np.where(last, self._places[regions + 1], low + BLOCK_BYTES)


def edges_of(extents: Sequence[tuple[int, int]], size: int) -> tuple[int, ...]:
    """Return the edges that part these (start, length) regions from the rest of a file."""
    ends = (int(end) for start, length in extents if length > 0 for end in (start, start + length))
    return tuple(sorted({0, size, *(end for end in ends if 0 < end < size)}))
