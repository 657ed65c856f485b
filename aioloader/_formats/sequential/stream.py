"""Reading JSON Lines and tar files from start to end, with no index."""

import collections
import contextlib
import itertools
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Sequence
from typing import ClassVar, NamedTuple

import anyio
import numpy as np
from anyio import to_thread
from anyio.lowlevel import RunVar
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from aioloader._base.errors import DataError
from aioloader._base.waiting import task_group
from aioloader._base.work import GilYielder
from aioloader._data.stream_source import PIECE_BYTES, ROW_OVERHEAD_BYTES, Mark, Piece, Row
from aioloader._formats import decoding
from aioloader._formats.sequential.index import max_lines
from aioloader._formats.sequential.record_format import (
    HOW_TO_DEREFERENCE,
    BadRow,
    RecordFormat,
    RowParser,
)
from aioloader._formats.stream_files import StreamFiles
from aioloader._storage.protocol import Chunk, File


class _Limits(NamedTuple):
    """When a piece is full."""

    rows: int
    size: int
    row_overhead: int


class _Place(NamedTuple):
    """The numbers of a ``Mark`` after the file's size. States hold them in this order."""

    offset: int = 0
    """Where the piece starts in the decoded file."""
    rows: int = 0
    lines: int = 0
    """The rows and the lines before it."""
    stored_offset: int = 0
    """Where reading can begin: at the piece if the file is stored as it is, and otherwise at 0."""


_PIECES = _Limits(rows=sys.maxsize, size=PIECE_BYTES, row_overhead=ROW_OVERHEAD_BYTES)

# These four constants decide the order of `stream`, so a saved position depends on them.
_SUBSTREAMS = 8
_RUNS = _Limits(rows=64, size=1 << 20, row_overhead=0)
_WIDE_ROW_BYTES = 4096
_DEEPEST = 100
"""A row that is nested deeper stays unparsed, since it might not pickle."""

_ROWS_AT_ONCE = 2048
"""Cutting out this many rows holds the GIL for about half a millisecond."""

_SCALARS = frozenset({int, float, bool, type(None)})

_limiters = RunVar[dict[bool, anyio.CapacityLimiter]]("aioloader's threads for streams")


class SequentialStream(StreamFiles):
    """A ``StreamSource`` over files of one ``RecordFormat``."""

    record_format: ClassVar[type[RecordFormat]]

    def __init_subclass__(cls) -> None:
        cls.format = cls.record_format.format

    @classmethod
    def parser(cls, columns: Sequence[str] | None) -> RowParser:
        return RowParser(cls.record_format, columns)

    async def pieces(
        self, file: int, start: Mark, emit: Callable[[Piece], Awaitable[None]]
    ) -> None:
        found, place = await self.find(file, start), _Place(*start[1:])
        if found is None:
            await emit(Piece([], 0, None))
        else:
            chunks = found.chunks(start=place.stored_offset, sparing=True)
            await self._read(found, chunks, place, _PIECES, emit)

    async def stream(
        self, files: Sequence[int], emit: Callable[[list[Row]], Awaitable[None]]
    ) -> None:
        """Split the files between a few substreams, which take turns to give a run of rows."""
        substreams: collections.deque[MemoryObjectReceiveStream[Piece | Exception]] = (
            collections.deque()
        )
        with contextlib.ExitStack() as streams:
            async with task_group() as group:
                for substream in range(min(_SUBSTREAMS, len(files))):
                    send, receive = anyio.create_memory_object_stream[Piece | Exception](4)
                    substreams.append(streams.enter_context(receive))
                    streams.enter_context(send)
                    group.start_soon(self._fill, files[substream::_SUBSTREAMS], send)
                while substreams:
                    run = await anext(substreams[0], None)
                    if isinstance(run, Exception):
                        raise run
                    if run is None:
                        substreams.popleft()
                    elif run.rows:
                        substreams.rotate(-1)
                        await emit(run.rows)

    async def _fill(
        self, files: Sequence[int], substream: MemoryObjectSendStream[Piece | Exception]
    ) -> None:
        with substream:
            try:
                for number in files:
                    file = await self.find(number)
                    if file is not None:
                        await self._read(file, file.chunks(), _Place(), _RUNS, substream.send)
            except Exception as error:
                # The error waits for its substream's turn, as the samples before it do.
                await substream.send(error)

    async def _read(
        self,
        file: File,
        chunks: AsyncGenerator[Chunk, None],
        start: _Place,
        limits: _Limits,
        emit: Callable[[Piece], Awaitable[None]],
    ) -> None:
        cutter = _Cutter(self.record_format(file.name), file.size, self.columns, start, limits)

        async def run(steps: Iterator[bool]) -> None:
            more = True
            while more:
                limiter = _threads(decodes=cutter.decodes)
                try:
                    more = await to_thread.run_sync(next, steps, False, limiter=limiter)
                except DataError:
                    await flush()  # The pieces before the damage are sound.
                    raise
                await flush()

        async def flush() -> None:
            while cutter.pieces:
                await emit(cutter.pieces.popleft())

        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await run(cutter.feed(chunk))
        await run(cutter.finish())


def _threads(*, decodes: bool) -> anyio.CapacityLimiter:
    """Return the threads that all the streams on this loop share."""
    limiters = _limiters.get(None)
    if limiters is None:
        # Only decompression lets go of the GIL, so more threads would just fight over it.
        limiters = {True: decoding.threads(), False: anyio.CapacityLimiter(1)}
        _limiters.set(limiters)
    return limiters[decodes]


class _Cutter:
    """Turns one file's stored bytes into pieces, which do not depend on how the bytes arrive.

    ``feed`` and ``finish`` block, so they work in steps. Each step takes a bounded amount of plain
    data, however well the file is compressed, and may add to ``pieces``.
    """

    def __init__(
        self,
        finder: RecordFormat,
        stored_bytes: int,
        columns: Sequence[str] | None,
        start: _Place,
        limits: _Limits,
    ) -> None:
        self.pieces: collections.deque[Piece] = collections.deque()
        self._finder, self._columns, self._limits = finder, columns, limits
        self._decoder = decoding.Decoder(finder.name, stored_bytes, text=finder.text)
        self._stored_bytes, self._most_blank = stored_bytes, max_lines(stored_bytes)
        self._is_entered = start.stored_offset > 0
        """Whether the bytes come from the middle of the file, which is then known to be plain."""
        self._to_skip = start.offset - start.stored_offset
        self._buffer = bytearray()
        """The plain bytes from ``_offset`` on, where row number ``_row`` starts."""
        self._offset, self._row = start.offset, start.rows
        self._piece: list[Row] = []
        self._piece_bytes = 0
        self._yielder = GilYielder()
        if start.offset:
            finder.enter(start.offset, start.rows, start.lines)

    @property
    def decodes(self) -> bool:
        return self._decoder.encoded

    def feed(self, chunk: Chunk) -> Iterator[bool]:
        for data in _slices(chunk) if self._is_entered else self._decoder.feed(chunk):
            self._take(data)
            yield True

    def finish(self) -> Iterator[bool]:
        for data in self._decoder.finish():
            self._take(data)
            yield True
        self._finder.finish()
        self._cut()
        if self._finder.starts:  # The last row reaches to the end of the file.
            self._add(bytes(self._buffer), [0, len(self._buffer)], 0)
        self._close(None)

    def _take(self, data: bytes) -> None:
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        data = data[skipped:]
        self._buffer += data
        self._finder.feed(data)
        if self._finder.has_links:
            raise DataError(
                f"{self._finder.name} has hard links, whose data a stream has already passed. "
                f"{HOW_TO_DEREFERENCE} Or leave out stream=True."
            )
        self._yielder.maybe_yield()
        self._cut()
        self._finder.check_length(len(self._buffer))
        # Rows wait for the consumer, but blank lines would keep it waiting for minutes.
        if self._finder.lines_seen - self._row > self._most_blank:
            raise DataError(
                f"{self._finder.name} expands to more than {self._most_blank:,} blank lines, which "
                "looks like a decompression bomb. If it is sound, remove them."
            )

    def _cut(self) -> None:
        """Cut out each row whose end is known: all but the last that has started."""
        starts, lines, offset = self._finder.starts, self._finder.lines, self._offset
        done = len(starts) - 1
        if done < 1:
            return
        data = bytes(memoryview(self._buffer)[: starts[-1] - offset])
        edges = np.array(starts, np.int64) - offset
        most_rows, most_bytes, row_overhead = self._limits
        totals = edges + row_overhead * np.arange(len(edges))
        at = 0
        while at < done:
            filling = int(totals.searchsorted(totals[at] + most_bytes - self._piece_bytes))
            stop = min(done, at + _ROWS_AT_ONCE, at + most_rows - len(self._piece), filling)
            self._add(data, edges[at : stop + 1].tolist(), at)
            at = stop
            if len(self._piece) == most_rows or self._piece_bytes >= most_bytes:
                end, lines_before = starts[at], lines[at] - 1 if lines else 0
                following = _Place(end, self._row, lines_before, 0 if self.decodes else end)
                self._close((self._stored_bytes, *following))
            self._yielder.maybe_yield()
        self._offset = starts[-1]
        del self._buffer[: len(data)], starts[:done], lines[:done]

    def _add(self, data: bytes, edges: list[int], first: int) -> None:
        """Add the rows between some edges, from this place on among those that the finder holds."""
        contents = [data[start:end] for start, end in itertools.pairwise(edges)]
        count, lines = len(contents), self._finder.lines
        numbers = lines[first : first + count] if lines else range(self._row, self._row + count)
        rows = zip(contents, map(len, contents), itertools.repeat(self._finder.name), numbers)
        if self._columns is not None and max(map(len, contents)) > _WIDE_ROW_BYTES:
            self._piece += itertools.starmap(self._narrowed, rows)
        else:
            self._piece += rows
        self._piece_bytes += edges[-1] - edges[0] + count * self._limits.row_overhead
        self._row += count

    def _narrowed(self, data: bytes, size: int, name: str, number: int) -> Row:
        """Drop a wide row's unwanted columns now. A bad row is left for its batch to report."""
        if size > _WIDE_ROW_BYTES:
            self._yielder.maybe_yield()
            with contextlib.suppress(BadRow, RecursionError):
                sample = self._finder.parse(data, self._columns)
                return sample, _weight(sample.values()), name, number
        return data, size, name, number

    def _close(self, following: Mark | None) -> None:
        self.pieces.append(Piece(self._piece, self._row - len(self._piece), following))
        self._piece, self._piece_bytes = [], 0


def _slices(chunk: Chunk) -> Iterator[bytes]:
    for start in range(0, len(chunk), decoding.PIECE_BYTES):
        yield bytes(chunk[start : start + decoding.PIECE_BYTES])


def _weight(values: Collection[object], depth: int = 0) -> int:
    """Estimate the values' bytes. An order depends on it, so it is the same in every Python."""
    if depth > _DEEPEST:
        raise RecursionError
    total = 8 * len(values)
    if not _SCALARS.issuperset(map(type, values)):
        for value in values:
            if isinstance(value, str | bytes):
                total += len(value)
            elif isinstance(value, dict):
                total += sum(map(len, value)) + _weight(value.values(), depth + 1)
            elif isinstance(value, list):
                total += _weight(value, depth + 1)
    return total
