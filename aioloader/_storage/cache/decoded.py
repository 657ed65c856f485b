"""Bytes that are decoded from a file once, into the cache, and then read at random."""

import contextlib
import io
import operator
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, BinaryIO, Self, TypeAlias

from aioloader._base.context import io_stats, update_io_context
from aioloader._base.deferred import asyncio, to_thread
from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.cancellation import ThreadCancelScope
from aioloader._storage.errors import StorageError, check_range
from aioloader._storage.protocol import File
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.scheduler import IOScheduler, Priority, current_scheduler
from aioloader._storage.spans import read_sorted

_FIRST_GUESS_BYTES = 64 << 20
_GROWTH_BYTES = 4 << 20
_SPARE_BYTES = 4096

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
    that is needed now, the cache is overdrawn until the next eviction.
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
    ) -> None:
        self._cache, self._guess, self._produce = cache, guess, produce
        self._name, self._what, self._remote = name, what, remote

    def hold(
        self, delegate: Delegate | None = None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        """Wait for room, produce the entry if it is absent, and pin it until exit.

        It is produced on a thread, or by ``delegate``, which has a worker call ``try_to_fill``
        on its own copy of this entry and returns that call's result.
        """
        return self._hold(Priority.take(), delegate)

    def try_to_fill(self) -> bool:
        """Produce the entry unless it exists. Return false at once if another is producing it."""
        with PinSet(self._cache) as lease:
            lease.admit({self._name: 0}, "overdraw")
            return self._fill(lease, waits=False)

    @contextlib.asynccontextmanager
    async def _hold(self, priority: Priority, delegate: Delegate | None) -> AsyncIterator[None]:
        async def attempt(last: bool) -> bool:
            sizes = {self._name: self._guess.within(self._cache)}
            if lease.share(sizes):
                return True
            return await scheduler.on_disk(lease.admit, sizes, "overdraw" if last else "none")

        with (
            current_scheduler() as scheduler,
            scheduler.holding(priority),
            PinSet(self._cache) as lease,
        ):
            await scheduler.admit(priority, attempt)
            if lease.missing():
                async with scheduler.single_flight(lease.ledger.path(self._name)):
                    if lease.missing() and delegate is not None:
                        await self._fill_elsewhere(scheduler, lease, delegate)
                    elif lease.missing():
                        await self._fill_in_thread(scheduler, lease)
            else:
                io_stats().cache_hits += 1
            yield

    async def _fill_elsewhere(
        self, scheduler: IOScheduler, lease: PinSet, delegate: Delegate
    ) -> None:
        pause = 0.01
        while not await delegate():
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.2)
        if (entry := await scheduler.on_disk(self._open)) is not None:
            os.close(entry[0])
            self._guess.saw(entry[1])
            lease.filled(self._name)
        scheduler.wake()

    async def _fill_in_thread(self, scheduler: IOScheduler, lease: PinSet) -> None:
        decoders = scheduler.remote_decoders if self._remote else scheduler.local_decoders

        def fill() -> None:
            # What it downloads, it downloads on a loop of its own, out of this lane's sight.
            update_io_context(concurrency=scheduler.concurrency // int(decoders.total_tokens))
            self._fill(lease)

        # An abandoned thread stops at its next download or, once the lease is closed, write.
        with ThreadCancelScope():
            await to_thread.run_sync(fill, abandon_on_cancel=True, limiter=decoders)
        scheduler.wake()

    def opened(self) -> "Reader":
        """Return a reader to close, blocking. The entry is produced first if it is absent."""
        if (entry := self._open()) is None:
            with PinSet(self._cache) as lease:
                lease.admit({self._name: 0}, "overdraw")
                self._fill(lease)
                entry = self._open()
        if entry is None:
            raise StorageError(f"Something else deleted {self._what} from {self._cache.path}.")
        return Reader(*entry, self._what, self._cache.path)

    def _open(self) -> tuple[int, int] | None:
        folder = self._cache._folder()
        try:
            return entries.open_entry(f"{folder}/{self._name}")
        except OSError as error:
            raise entries.disk_error(error, folder) from None

    def _fill(self, lease: PinSet, *, waits: bool = True) -> bool:
        pause = 0.002
        while (state := lease.claim(self._name)) == "busy":
            if not waits:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        if state == "whole":
            return True
        with lease.draft(self._name) as fd:
            draft = _Draft(fd, lambda size: self._grow(lease, size), lease)
            # Closing the draft first keeps the buffer from writing after a failure.
            with contextlib.closing(draft):
                file = io.BufferedWriter(draft)
                self._produce(file)
                if not file.closed:
                    file.flush()
            lease.commit(self._name, fd, draft.size)
        self._guess.saw(draft.size)
        return True

    def _grow(self, lease: PinSet, size: int) -> int:
        self._cache._require(size, self._what)
        room = size + min(max(_GROWTH_BYTES, size // 8), self._cache.max_bytes // 32)
        room = max(size, min(room, self._cache.max_bytes - _SPARE_BYTES))
        lease.resize(self._name, room)
        return room


class Reader:
    """An open entry. A shuffled batch opens dozens, so it keeps to plain Python."""

    def __init__(self, fd: int, size: int, what: str, folder: str) -> None:
        self.size = size
        self._fd, self._what, self._folder = fd, what, folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def read(self, starts: list[int], lengths: list[int]) -> list[bytes]:
        """Return these ranges, of which there must be one at least, in order of start."""
        end = max(map(operator.add, starts, lengths))
        check_range(self._what, self.size, starts[0], end - starts[0])
        try:
            return read_sorted(self._fd, starts, lengths, self._what)
        except OSError as error:
            raise entries.disk_error(error, self._folder) from None


class _Draft(io.RawIOBase):
    """A file that asks for room in the cache before it grows."""

    def __init__(self, fd: int, grow: Callable[[int], int], lease: PinSet) -> None:
        self._fd, self._grow, self._lease = fd, grow, lease
        self._room = os.fstat(fd).st_size - entries.OVERHEAD
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._lease.check_open()
        view = memoryview(data).cast("B")
        end = self.size + len(view)
        if end > self._room:
            self._room = self._grow(end)
        with entries.disk_errors(self._lease.ledger.folder):
            entries.write_at(self._fd, view, self.size)
        self.size = end
        return len(view)
