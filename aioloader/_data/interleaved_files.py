"""The order of streamed files in states from before version 4, which go on in that order.

Ranks get whole files, read up to eight of them in turns, and shuffle the rows through a buffer.
"""

import functools
import itertools
from collections.abc import Iterator

import msgspec
import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.work import GilYielder
from aioloader._data.cursor import KEY, Cursor, Entries, Run, Scope, new_table
from aioloader._data.iterables import InputQueue
from aioloader._data.stream_source import Row, StreamSource
from aioloader._order import Shuffle, State, derive_seed, permute
from aioloader._order.state import (
    STREAM_ORDERS,
    CursorState,
    StreamState,
    changed,
    identity_difference,
    stream_order,
)

# These three constants decide the order of a shuffled stream, so a saved position depends on them.
_BUFFER_SAMPLES = 10_000
_BUFFER_BYTES = 128 << 20
_FIRST_BYTES = 16 << 20
_DRAINED_TOGETHER = 64


class InterleavedCursor(Cursor):
    """Gives the rows of this rank's files, and resumes by replay."""

    is_share = True

    def __init__(
        self, source: StreamSource, identity: str | None, scope: Scope, saved: CursorState | None
    ) -> None:
        self._source, self._scope, settings = source, scope, scope.settings
        self._seed, self._rank, self._ranks = settings.seed, settings.rank, settings.world_size
        self._mode: Shuffle = (
            Shuffle.PARTIAL if scope.shuffle is Shuffle.ADAPTIVE else scope.shuffle
        )
        if scope.start is not None:
            self._mode = stream_order(scope.start)

        if saved is None:
            saved = StreamState(scope.epoch, order=self._mode)
        if not isinstance(saved, StreamState) or saved.order is None:
            raise changed("The state was not saved on a stream of files", scope.name)
        if difference := identity_difference(saved.identity, identity):
            raise changed(f"The state was saved {difference}", scope.name)
        self._begin(msgspec.structs.replace(saved, identity=identity))

    def _begin(self, start: StreamState) -> None:
        self._start, self.epoch, self.ended = start, start.epoch, False
        self._queue = InputQueue(start.position, timed=self._scope.max_wait is not None)
        self._is_reading = False

    def header(self) -> State:
        order = STREAM_ORDERS[self._mode]
        return self._scope.header("stream", f"files split {self._ranks} ways, {order}")

    def state(self) -> StreamState:
        return msgspec.structs.replace(self._start, position=self._queue.taken)

    async def take(self, count: int, least: int | None = None) -> Run:
        queue, start = self._queue, self._start
        if not self._is_reading:
            self._is_reading = True
            self._scope.background.start(functools.partial(self._read, queue, start))
        first = queue.taken
        rows = await queue.take(count, least or count, self._scope.max_wait)
        if self._scope.max_wait is None:
            await queue.until_more_or_ended()  # All ranks then see the end at one step.
        self.ended = queue.exhausted
        table = new_table(len(rows), self.epoch, first)

        def entries(places: Indices) -> Entries:
            picked = [rows[at] for at in places.tolist()]
            return Entries(table[places, KEY], picked, traces=[row[2] for row in picked])

        return Run.of(
            table, lambda taken: msgspec.structs.replace(start, position=first + taken), entries
        )

    def _files(self, start: StreamState) -> list[int]:
        """Return this rank's files. No two ranks share one, and none is left out."""
        count = len(self._source.names)
        if count < self._ranks:
            raise ValueError(
                f"{count} files cannot feed {self._ranks} ranks with stream=True. "
                "Write more shards, or drop stream=True to split by sample."
            )
        files = np.arange(count)
        if start.order is not Shuffle.FALSE:
            files = permute(files, count, derive_seed(self._seed, start.epoch))
        return [int(file) for file in files[self._rank :: self._ranks]]

    async def _read(self, queue: InputQueue, start: StreamState) -> None:
        buffer, yielder, to_replay = None, GilYielder(), start.position
        if start.order is Shuffle.PARTIAL:
            buffer = ShuffleBuffer(derive_seed(self._seed, start.epoch, self._rank))

        async def put(rows: list[Row]) -> None:
            nonlocal to_replay
            yielder.maybe_yield()
            replayed = min(to_replay, len(rows))
            to_replay -= replayed
            if replayed < len(rows):
                await queue.room.until(queue.has_room)
                queue.extend(rows[replayed:])

        async def emit(rows: list[Row]) -> None:
            if self._scope.on_rows is not None:
                rows = await self._scope.on_rows(rows)
            await put(rows if buffer is None else buffer.exchange(rows))

        try:
            files = self._files(start)
            # Files that are streamed together take turns, but FILES keeps each one whole.
            for some in [[file] for file in files] if start.order is Shuffle.FILES else [files]:
                await self._source.stream(some, emit)
            for rows in buffer.drain() if buffer else ():
                await put(rows)
            # A rank with fewer samples than the one that saved the state has simply finished.
            if to_replay and self._ranks == 1:
                raise StateError("The state was saved on files with more samples than these.")
        except Exception as error:
            queue.end(error=self._scope.noted(error))
        else:
            queue.end()


class ShuffleBuffer:
    """Holds rows back and lets a random one go, within a count and a size.

    So that the first batch need not wait for a full buffer, that size grows by half of what comes.
    """

    def __init__(self, key: int) -> None:
        self._held: list[Row] = []
        self._bytes = self._seen = 0
        # The raw stream is the same in every NumPy.
        source = np.random.PCG64(key)
        self._words = itertools.chain.from_iterable(
            source.random_raw(1024).tolist() for _ in itertools.count()
        )

    def exchange(self, rows: list[Row]) -> list[Row]:
        held, released = self._held, []
        for row in rows:
            held.append(row)
            self._bytes += row[1]
            self._seen += row[1]
            while len(held) > _BUFFER_SAMPLES or (self._bytes > _FIRST_BYTES and self._overfull()):
                released.append(self._release())
        return released

    def drain(self) -> Iterator[list[Row]]:
        while self._held:
            yield [self._release() for _ in range(min(len(self._held), _DRAINED_TOGETHER))]

    def _overfull(self) -> bool:
        return self._bytes > min(self._seen // 2, _BUFFER_BYTES)

    def _release(self) -> Row:
        held, at = self._held, next(self._words) % len(self._held)
        row: Row = held[at]
        held[at] = held[-1]
        held.pop()
        self._bytes -= row[1]
        return row
