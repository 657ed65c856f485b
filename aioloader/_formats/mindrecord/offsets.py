"""Where each row's raw or blob payload lies: computed, looked up, or found on demand."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.errors import DataError
from aioloader._formats.mindrecord.header import PREFIX, Readable, Shard
from aioloader._storage.bulk import map_in_threads
from aioloader._storage.protocol import File, Spans

_REMEMBERED_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Regions:
    """One part, raw or blob, of every row group of a source."""

    files: Sequence[File]
    first_row: Indices
    """Each group's first row, and then the number of rows."""
    spans: Spans

    @classmethod
    def of(cls, shards: Sequence[Shard[File]]) -> tuple[Self, Self]:
        """Return the raw and the blob regions of these shards."""
        files = [shard.file for shard in shards]
        file = np.repeat(np.arange(len(shards)), [len(shard.rows) for shard in shards])
        first_row = np.concatenate([[0], *(shard.rows for shard in shards)]).cumsum()
        raw = np.concatenate([shard.raw for shard in shards]).T.copy()
        blob = np.concatenate([shard.blob for shard in shards]).T.copy()
        return cls(files, first_row, Spans(file, *raw)), cls(files, first_row, Spans(file, *blob))

    def __len__(self) -> int:
        return len(self.first_row) - 1

    @property
    def rows(self) -> int:
        return int(self.first_row[-1])

    @property
    def mean_row_bytes(self) -> int:
        return int(self.spans.length.sum()) // max(self.rows, 1)

    def place(self, group: int) -> tuple[File, int]:
        """Return the file that holds a group, and where in it the group starts."""
        return self.files[self.spans.file[group]], int(self.spans.start[group])

    def walk(self, group: int) -> Array:
        """Read a group to find its rows, blocking. See ``row_edges``."""
        rows = int(self.first_row[group + 1] - self.first_row[group])
        return row_edges(*self.place(group), int(self.spans.length[group]), rows)

    def payloads(self, groups: Indices, starts: Array, ends: Array) -> Spans:
        """Turn the edges of rows inside their groups into ranges of files."""
        first = np.add(starts, PREFIX, dtype=np.int64)
        return Spans(self.spans.file[groups], self.spans.start[groups] + first, ends - first)


class Offsets(Protocol):
    """A way to find where each row's payload lies."""

    def payloads(self, rows: Indices, groups: Indices) -> Spans:
        """Return the payloads of these rows, which are in these groups. It may block."""


class Strided:
    """Computes the offsets of rows whose size follows from the schema, with no index or read."""

    def __init__(self, regions: Regions, size: int) -> None:
        self.size = size
        self._file = regions.spans.file
        self._origin = regions.spans.start - regions.first_row[:-1] * (PREFIX + size)

    @staticmethod
    def fits(regions: Regions, size: int) -> bool:
        return bool((np.diff(regions.first_row) * (PREFIX + size) == regions.spans.length).all())

    def starts(self, rows: Indices, groups: Indices) -> tuple[Indices, Indices]:
        """Return each row's file, and the offset of the length that the row starts with."""
        return self._file[groups], self._origin[groups] + rows * (PREFIX + self.size)

    def payloads(self, rows: Indices, groups: Indices) -> Spans:
        file, start = self.starts(rows, groups)
        return Spans(file, start + PREFIX, np.full(len(rows), self.size))


@dataclass(frozen=True, eq=False)
class Indexed:
    """Keeps the offsets of every row, found at open, in one array of four bytes a row."""

    regions: Regions
    edges: Array

    @classmethod
    async def build(cls, regions: Regions) -> Self:
        index = cls(regions, np.empty(regions.rows + len(regions), np.uint32))

        def fill(group: int) -> None:
            index.edges_of(group)[:] = regions.walk(group)

        await map_in_threads(fill, range(len(regions)))
        return index

    def edges_of(self, group: int) -> Array:
        first, end = self.regions.first_row[group : group + 2] + group
        return self.edges[first : end + 1]

    def payloads(self, rows: Indices, groups: Indices) -> Spans:
        places = rows + groups
        return self.regions.payloads(groups, self.edges[places], self.edges[1:][places])


class OnDemand:
    """Walks a group when this process first reads from it, and remembers the latest groups."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        # A small group is charged for its bookkeeping too.
        largest = 4 * int(np.diff(regions.first_row).max(initial=0)) + 512
        self._edges = functools.lru_cache(max(_REMEMBERED_BYTES // largest, 64))(regions.walk)

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDemand, (self._regions,)

    def payloads(self, rows: Indices, groups: Indices) -> Spans:
        within = rows - self._regions.first_row[groups]
        starts, ends = np.empty((2, len(rows)), np.int64)
        for group in set(groups.tolist()):
            chosen = np.flatnonzero(groups == group)
            edges, places = self._edges(group), within[chosen]
            starts[chosen], ends[chosen] = edges[places], edges[1:][places]
        return self._regions.payloads(groups, starts, ends)


# Finding the rows of a group, which are a chain: each length leads to the next.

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
