"""Bytes that are decoded from a file once, into the cache, and then read at random."""

import asyncio
import contextlib
import operator
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import BinaryIO, Self, TypeAlias, TypeVar

from anyio import to_thread

from aioloader._base.arrays import Bytes
from aioloader._base.context import io_stats, update_io_context
from aioloader._base.processes import delaying_exit
from aioloader._storage.cache import entries, reading, views
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.losses import MOST_LOSSES
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.cache.producing import try_to_produce
from aioloader._storage.cache.refetches import count_fetch
from aioloader._storage.cancellation import ThreadCancelScope
from aioloader._storage.errors import StorageError, check_range
from aioloader._storage.protocol import File
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.scheduler import IOScheduler, Priority, current_scheduler, filling_an_entry

T = TypeVar("T")

_FIRST_GUESS_BYTES = 64 << 20
_MOST_REPAIRS = 3
_EXIT_SECONDS = 30.0
"""How long Python's exit waits for an abandoned decoder to reach its next write."""

Delegate: TypeAlias = Callable[[], Awaitable[bool]]


def identity_of(file: File) -> list[str]:
    """Return texts that tell this version of this file from every other."""
    return [file.key] if isinstance(file, RemoteFile) else [file.name, file.version]


def entry_name(origin: File, kind: str, tag: str) -> str:
    return f"{entries.digest(*identity_of(origin), tag)}-{kind}"


class SizeGuess:
    """How much room to set aside for an entry whose size is known only once it is made."""

    def __init__(self) -> None:
        self.largest: int | None = None

    def within(self, cache: Cache) -> int:
        if self.largest is None:
            return min(_FIRST_GUESS_BYTES, cache.max_bytes // 4)
        return self.largest

    def saw(self, size: int) -> None:
        self.largest = max(size, self.largest or 0)


class DecodedEntry:
    """An entry that ``produce`` writes. Of all who share the cache, one does so at a time.

    Unlike a block, it cannot be read from anywhere else. So when pins leave no room for one
    that is needed now, the cache is overdrawn until the next eviction. A reader that finds it
    damaged produces it again. ``remote`` says that ``produce`` downloads, and ``delegable`` that
    it can do so in a worker.
    """

    def __init__(
        self,
        cache: Cache,
        guess: SizeGuess,
        name: str,
        what: str,
        produce: Callable[[BinaryIO], None],
        *,
        remote: bool = False,
        delegable: bool = True,
    ) -> None:
        self._cache, self._guess, self._produce = cache, guess, produce
        self._name, self._what, self._remote = name, what, remote
        self._delegable = delegable

    def hold(
        self, delegate: Delegate | None = None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        """Wait for room, produce the entry if it is absent, and pin it until exit.

        It is produced on a thread, or by ``delegate``, which has a worker call ``try_to_fill``
        on its own copy of this entry and returns that call's result.
        """
        return self._hold(Priority.take(), delegate if self._delegable else None)

    def exists(self) -> bool:
        """Return whether the entry is in the cache, blocking. It then counts as just used.

        A miss counts as a fetch, since the caller goes on to have the entry made.
        """
        if self._measure():
            return True
        count_fetch(self._cache, self._name)
        return False

    def try_to_fill(self) -> bool:
        """Produce the entry unless it exists. Return false at once if another is producing it."""
        with PinSet(self._cache) as pins:
            pins.admit({self._name: 0}, "overdraw")
            return self._try_to_fill(pins)

    @contextlib.asynccontextmanager
    async def _hold(self, priority: Priority, delegate: Delegate | None) -> AsyncIterator[None]:
        async def attempt(last: bool) -> bool:
            sizes = {self._name: self._guess.within(self._cache)}
            if pins.share(sizes):
                return True
            return await scheduler.on_disk(pins.admit, sizes, "overdraw" if last else "none")

        with (
            current_scheduler() as scheduler,
            scheduler.holding(priority),
            PinSet(self._cache) as pins,
        ):
            await scheduler.admit(priority, attempt)
            if pins.missing():
                async with scheduler.single_flight(pins.index.path(self._name)):
                    if pins.missing():
                        if delegate is None:
                            await self._fill_in_thread(scheduler, pins)
                        else:
                            await self._fill_elsewhere(scheduler, pins, delegate)
                        count_fetch(self._cache, self._name)
            else:
                io_stats().cache_hits += 1
            yield

    async def _fill_elsewhere(
        self, scheduler: IOScheduler, pins: PinSet, delegate: Delegate
    ) -> None:
        pause = 0.01
        with filling_an_entry():
            while not await delegate():
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.2)
        if await scheduler.on_disk(self._measure):
            pins.filled(self._name)
        scheduler.wake()

    async def _fill_in_thread(self, scheduler: IOScheduler, pins: PinSet) -> None:
        decoders = scheduler.remote_decoders if self._remote else scheduler.local_decoders

        def fill() -> None:
            # The thread downloads on a loop of its own, which this scheduler cannot limit.
            update_io_context(concurrency=scheduler.concurrency // int(decoders.total_tokens))
            self._fill(pins)

        # An abandoned thread stops at its next download or, once the pins are closed, write.
        with ThreadCancelScope():
            await to_thread.run_sync(fill, abandon_on_cancel=True, limiter=decoders)
        scheduler.wake()

    def opened(self) -> "DecodedReader":
        """Return a reader to close, blocking. The entry is produced first if it is absent."""
        return DecodedReader(self)

    def view(self) -> Bytes:
        """Return all the content as a read-only array over a memory map, blocking.

        Call it for each batch, and keep nothing that points into the array. While the entry is
        unchanged, a call costs one stat and returns the same array.
        """
        return self._get(views.view_of)

    @property
    def _path(self) -> str:
        return f"{self._cache._folder()}/{self._name}"

    def _get(self, look: Callable[[str], T | None]) -> T:
        """Return what ``look`` finds at the entry's path, producing the entry after a miss."""
        if (found := self._look(look)) is not None:
            return found
        with PinSet(self._cache) as pins:
            for _ in range(MOST_LOSSES):
                pins.admit({self._name: 0}, "overdraw")
                self._fill(pins)
                if (found := self._look(look)) is not None:
                    return found
        raise self._keeps_failing()

    def _look(self, look: Callable[[str], T | None]) -> T | None:
        try:
            return look(self._path)
        except OSError as error:
            raise entries.disk_error(error, self._cache.path) from None

    def _keeps_failing(self) -> StorageError:
        return StorageError(
            f"The cache in {self._cache.path} keeps losing or damaging {self._what}. Check its "
            "disk, and that no other program cleans the folder, or move the cache."
        )

    def _fill(self, pins: PinSet) -> None:
        pause = 0.002
        while not self._try_to_fill(pins):
            time.sleep(pause)
            pause = min(2 * pause, 0.05)

    def _try_to_fill(self, pins: PinSet) -> bool:
        with delaying_exit(_EXIT_SECONDS):
            done = try_to_produce(self._cache, pins, self._name, self._what, self._produce)
        if done:
            self._measure()
        return done

    def _measure(self) -> bool:
        """Return whether the entry is whole, and learn from its size."""
        if (entry := self._look(reading.open_entry)) is not None:
            with entry:
                self._guess.saw(entry.size)
        return entry is not None


class DecodedReader:
    """An open ``DecodedEntry``. A shuffled batch opens dozens, so it keeps to plain Python."""

    def __init__(self, decoded: DecodedEntry) -> None:
        self._decoded = decoded
        self._entry = decoded._get(reading.open_entry)
        self.size = self._entry.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._entry.fd)

    def read(self, starts: list[int], lengths: list[int]) -> list[bytes]:
        """Return these ranges, of which there must be one at least, in order of start."""
        decoded, end = self._decoded, max(map(operator.add, starts, lengths))
        for _ in range(_MOST_REPAIRS):
            check_range(decoded._what, self._entry.size, starts[0], end - starts[0])
            try:
                return self._entry.read(starts, lengths)
            except entries.DamagedEntry as damage:
                with entries.disk_errors(decoded._cache.path):
                    reading.discard(decoded._path, damage, self._entry)
            except OSError as error:
                raise entries.disk_error(error, decoded._cache.path) from None
            damaged, self._entry = self._entry, decoded._get(reading.open_entry)
            os.close(damaged.fd)
        raise decoded._keeps_failing()
