"""Reading files from start to end, several at once, with no index."""

import collections
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import ClassVar, TypeAlias

import anyio
from anyio import to_thread
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from aioloader._base.errors import DataError
from aioloader._base.waiting import task_group
from aioloader._base.work import GilYielder
from aioloader._data.files import Listing, Row
from aioloader._formats.decoding import Decoder, decode, threads
from aioloader._formats.finding import find_data_files
from aioloader._formats.manifest.stored import ShardList
from aioloader._formats.registry import manifest_among
from aioloader._formats.sequential.index import max_lines
from aioloader._formats.sequential.record_format import (
    HOW_TO_DEREFERENCE,
    BadRow,
    RecordFormat,
    RowParser,
)
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

# These five constants decide the order of a stream, so a saved position depends on them.
_SUBSTREAMS = 8
_RUN_ROWS = 64
_RUN_BYTES = 1 << 20
_WIDE_ROW_BYTES = 4096
_DEEPEST = 100
"""A row that is nested deeper stays unparsed, since it might not pickle."""

_SCALARS = frozenset({int, float, bool, type(None)})

RowChunk = list[Row]
_Limiters: TypeAlias = dict[bool, anyio.CapacityLimiter]
"""The threads for a file, by whether it is encoded."""


class SequentialStream:
    """A ``StreamSource`` over files of one ``RecordFormat``.

    The files are split between a few substreams, each of which reads its files in turn. The
    substreams take turns to give a run of rows.
    """

    record_format: ClassVar[type[RecordFormat]]
    names: Sequence[str]

    def __init__(self, files: Files, columns: Sequence[str] | None, storage: Storage) -> None:
        self._pattern, self._columns, self._storage = files, columns, storage
        self._shards: ShardList | None = None

    @classmethod
    def parser(cls, columns: Sequence[str] | None) -> RowParser:
        return RowParser(cls.record_format, columns)

    async def open(self) -> None:
        format = self.record_format.format
        manifest = manifest_among(self._pattern)
        if manifest is not None:
            self._shards = await ShardList.load(self._storage, manifest, format)
            self.names = await to_thread.run_sync(lambda shards: shards.names, self._shards)
        else:
            self._files = await find_data_files(self._storage, self._pattern, format)
            self.names = [file.name for file in self._files]

    def listing(self) -> Listing:
        return Listing.of(self._files) if self._shards is None else self._shards.listing()

    async def stream(
        self, files: Sequence[int], emit: Callable[[RowChunk], Awaitable[None]]
    ) -> None:
        # Only decompression lets go of the GIL, so more threads would just fight over it.
        limiters = {True: threads(), False: anyio.CapacityLimiter(1)}
        substreams: collections.deque[MemoryObjectReceiveStream[RowChunk | Exception]] = (
            collections.deque()
        )
        with contextlib.ExitStack() as streams:
            async with task_group() as group:
                for substream in range(min(_SUBSTREAMS, len(files))):
                    send, receive = anyio.create_memory_object_stream[RowChunk | Exception](4)
                    substreams.append(streams.enter_context(receive))
                    streams.enter_context(send)
                    group.start_soon(self._fill, files[substream::_SUBSTREAMS], send, limiters)
                while substreams:
                    run = await anext(substreams[0], None)
                    if isinstance(run, Exception):
                        raise run
                    if run is None:
                        substreams.popleft()
                    else:
                        substreams.rotate(-1)
                        await emit(run)

    async def _fill(
        self,
        files: Sequence[int],
        substream: MemoryObjectSendStream[RowChunk | Exception],
        limiters: _Limiters,
    ) -> None:
        with substream:
            try:
                for number in files:
                    file = await self._shards.find(number) if self._shards else self._files[number]
                    await self._read(file, substream.send, limiters)
            except Exception as error:
                # The error waits for its substream's turn, as the samples before it do.
                await substream.send(error)

    async def _read(
        self, file: File, send: Callable[[RowChunk], Awaitable[None]], limiters: _Limiters
    ) -> None:
        finder = self.record_format(file.name)
        cutter = _Cutter(finder, self._columns, max_lines(file.size))
        decoder = Decoder(file.name, file.size, text=self.record_format.text)

        async def off_loop(function: Callable[..., bool], *args: object) -> bool:
            try:
                more = await to_thread.run_sync(function, *args, limiter=limiters[decoder.encoded])
            except DataError:
                await flush()
                raise
            await flush()
            return more

        async def flush() -> None:
            while cutter.runs:
                await send(cutter.runs.popleft())

        async def step(pieces: Iterator[bytes]) -> None:
            while await off_loop(cutter.feed, pieces):
                pass

        await decode(file, decoder, step, keep=True)
        await off_loop(cutter.finish)


class _Cutter:
    """Turns one file's plain bytes into runs, which do not depend on how the bytes arrive."""

    def __init__(
        self, finder: RecordFormat, columns: Sequence[str] | None, most_blank: int
    ) -> None:
        self.runs: collections.deque[RowChunk] = collections.deque()
        self._finder, self._columns, self._most_blank = finder, columns, most_blank
        self._buffer = bytearray()
        self._offset = self._row = self._run_bytes = 0
        self._run: RowChunk = []
        self._yielder = GilYielder()

    def feed(self, pieces: Iterator[bytes]) -> bool:
        """Take the next piece, and return whether there was one."""
        piece = next(pieces, None)
        if piece is None:
            return False
        self._buffer += piece
        self._finder.feed(piece)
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
        return True

    def finish(self) -> bool:
        self._finder.finish()
        self._finder.starts.append(self._finder.position)
        self._cut()
        self._close_run()
        return False

    def _cut(self) -> None:
        """Cut out each row whose end is known: all but the last that has started."""
        starts, lines, offset = self._finder.starts, self._finder.lines, self._offset
        done = len(starts) - 1
        if done < 1:
            return
        name, numbers = self._finder.name, lines or itertools.count(self._row)
        data = bytes(memoryview(self._buffer)[: starts[-1] - offset])
        for (start, end), number in zip(itertools.pairwise(starts), numbers, strict=False):
            row = data[start - offset : end - offset], end - start, name, number
            self._run.append(self._narrowed(*row) if row[1] > _WIDE_ROW_BYTES else row)
            self._run_bytes += end - start
            if len(self._run) == _RUN_ROWS or self._run_bytes >= _RUN_BYTES:
                self._close_run()
                self._yielder.maybe_yield()
        self._offset, self._row = starts[-1], self._row + done
        del self._buffer[: len(data)], starts[:done], lines[:done]

    def _narrowed(self, data: bytes, size: int, name: str, number: int) -> Row:
        """Drop a wide row's unwanted columns now. A bad row is left for its batch to report."""
        if self._columns is not None:
            self._yielder.maybe_yield()
            with contextlib.suppress(BadRow, RecursionError):
                sample = self._finder.parse(data, self._columns)
                return sample, _weight(sample.values()), name, number
        return data, size, name, number

    def _close_run(self) -> None:
        if self._run:
            self.runs.append(self._run)
        self._run, self._run_bytes = [], 0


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
