"""Reading ``stream=True`` files into a queue: this rank's files, through a shuffle buffer."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator

import numpy as np

from aioloader._base.errors import StateError
from aioloader._base.waiting import task_group
from aioloader._base.work import GilYielder
from aioloader._data.files import Row, StreamSource
from aioloader._engine.planning.input_queue import InputQueue
from aioloader._engine.settings import Settings
from aioloader._order import Shuffle, derive_seed, permute

# These three constants decide the order of a shuffled stream, so a saved position depends on them.
_BUFFER_SAMPLES = 10_000
_BUFFER_BYTES = 128 << 20
_FIRST_BYTES = 16 << 20
_DRAINED_TOGETHER = 64


def files_for_rank(count: int, settings: Settings, epoch: int, shuffle: bool) -> list[int]:
    """Return this rank's files. No two ranks share one, and none is left out."""
    if count < settings.world_size:
        raise ValueError(
            f"{count} files cannot feed {settings.world_size} ranks with stream=True. "
            "Write more shards, or drop stream=True to split by sample."
        )
    files = np.arange(count)
    order = permute(files, count, derive_seed(settings.seed, epoch)) if shuffle else files
    return [int(file) for file in order[settings.rank :: settings.world_size]]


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


class StreamFileReader:
    """Reads one epoch of this rank's files, once open. It reaches the queue's position by replay.

    ``shuffle`` is ``FALSE``, ``FILES``, or ``PARTIAL`` for the buffer.
    """

    def __init__(
        self,
        source: StreamSource,
        queue: InputQueue,
        settings: Settings,
        epoch: int,
        shuffle: Shuffle,
    ) -> None:
        self._source = source
        self._queue = queue
        self._settings = settings
        self._epoch = epoch
        self._shuffle = shuffle
        key = derive_seed(settings.seed, epoch, settings.rank)
        self._buffer = ShuffleBuffer(key) if shuffle is Shuffle.PARTIAL else None
        self._replay = queue.produced
        self._yielder = GilYielder()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        count, shuffle = len(self._source.names), self._shuffle is not Shuffle.FALSE
        files = files_for_rank(count, self._settings, self._epoch, shuffle)
        async with task_group() as group:
            group.start_soon(self._read, files)
            yield
            group.cancel_scope.cancel()

    async def _read(self, files: list[int]) -> None:
        buffer = self._buffer
        try:
            # Files that are streamed together take turns, but FILES keeps each one whole.
            for some in [[file] for file in files] if self._shuffle is Shuffle.FILES else [files]:
                await self._source.stream(
                    some, lambda run: self._put(buffer.exchange(run) if buffer else run)
                )
            for run in buffer.drain() if buffer else ():
                await self._put(run)
            # A rank with fewer samples than the one that saved the state has simply finished.
            if self._replay and self._settings.world_size == 1:
                raise StateError("The state was saved on files with more samples than these.")
        except Exception as error:
            self._queue.end(error=error)
        else:
            self._queue.end()

    async def _put(self, rows: list[Row]) -> None:
        self._yielder.maybe_yield()
        replayed = min(self._replay, len(rows))
        self._replay -= replayed
        if rows := rows[replayed:]:
            await self._queue.room.until(self._queue.has_room)
            self._queue.extend(rows)
