"""Entries that a function produces, such as a decompressed file, and that are read at random.

A downloaded block has a known size and can be read from its source at any time. These entries have
neither: they grow as they are written, and one that is lost must be produced again.
"""

import asyncio
import contextlib
import io
import logging
import operator
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, BinaryIO, Self, TypeAlias, TypeVar

from anyio import to_thread

from aioloader._base.arrays import Bytes
from aioloader._base.context import io_stats, update_io_context
from aioloader._base.processes import delaying_exit, publish_thread_name
from aioloader._storage.cache import entries, index, views
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.index import doubt_pinned_entries
from aioloader._storage.cache.pins import Draft, PinSet
from aioloader._storage.errors import StorageError, check_range
from aioloader._storage.protocol import File
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.scheduler import (
    IOScheduler,
    Priority,
    ThreadCancelScope,
    count_fetch,
    current_scheduler,
    filling_an_entry,
)

T = TypeVar("T")

logger = logging.getLogger("aioloader")

_FIRST_GUESS_BYTES = 64 << 20
_MOST_REPAIRS = 3
_MOST_LOSSES = 10
"""How often an entry is made for one read. Another machine may evict it as soon as it is made."""
_GROWTH_BYTES = 4 << 20
_SPARE_BYTES = 4096
_EXIT_SECONDS = 30.0
"""How long Python's exit waits for an abandoned decoder to reach its next write."""

Delegate: TypeAlias = Callable[[], Awaitable[bool]]
"""Has a worker call ``try_to_fill`` on its copy of an entry, and returns the result."""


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

    When pins leave no room for an entry that is needed now, the cache is overdrawn until the next
    eviction. A reader that finds it damaged produces it again. ``what`` names it in messages.
    ``remote`` says that ``produce`` downloads, and ``delegable`` that it can do so in a worker.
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

        It is produced by ``delegate`` if there is one, and otherwise on a thread.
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
        found = self._look(look)
        if found is not None:
            return found
        with PinSet(self._cache) as pins:
            for _ in range(_MOST_LOSSES):
                pins.admit({self._name: 0}, "overdraw")
                self._fill(pins)
                found = self._look(look)
                if found is not None:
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
        entry = self._look(entries.open_entry)
        if entry is None:
            return False
        with entry:
            self._guess.saw(entry.size)
        return True


class DecodedReader:
    """An open ``DecodedEntry``. A shuffled batch opens dozens, so it keeps to plain Python."""

    def __init__(self, decoded: DecodedEntry) -> None:
        self._decoded = decoded
        self._entry = decoded._get(entries.open_entry)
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
                    entries.discard(decoded._path, damage, self._entry)
            except OSError as error:
                raise entries.disk_error(error, decoded._cache.path) from None
            damaged, self._entry = self._entry, decoded._get(entries.open_entry)
            os.close(damaged.fd)
        raise decoded._keeps_failing()


def try_to_produce(
    cache: Cache, pins: PinSet, name: str, what: str, produce: Callable[[BinaryIO], None]
) -> bool:
    """Make a pinned entry whole, or return false if a running process is doing so.

    A stopped process keeps its claim, so its entry is produced without one.
    """
    state = pins.claim(name)
    if state == "whole":
        return True
    if state == "busy":
        if not pins.is_stalled(name):
            return False
        logger.warning(
            "Another process began to write %s into the cache in %s, and has been stopped "
            "for over %.0f s. This process writes it instead.",
            what,
            cache.path,
            index.STALL_SECONDS,
        )
    with pins.draft(name) as draft:
        file = _GrowingFile(cache, pins, draft, what)
        # Closing the raw file first keeps the buffer from writing after a failure.
        with _showing_life(draft), contextlib.closing(file):
            buffered = io.BufferedWriter(file)
            produce(buffered)
            if not buffered.closed:
                buffered.flush()
        draft.publish()
    pins.filled(name)
    return True


@contextlib.contextmanager
def _showing_life(draft: Draft) -> Iterator[None]:
    """Keep touching a draft, so that a slow producer is not taken for a stopped one."""

    def beat() -> None:
        publish_thread_name()  # The watch for deadlocks must not take this thread for work.
        while not done.wait(index.STALL_SECONDS / 10):
            draft.show_life()

    done = threading.Event()
    thread = threading.Thread(target=beat, name="aioloader-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _GrowingFile(io.RawIOBase):
    """A draft as a file, which asks for room in the cache before it grows."""

    def __init__(self, cache: Cache, pins: PinSet, draft: Draft, what: str) -> None:
        self._cache, self._pins, self._draft, self._what = cache, pins, draft, what

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pins.check_open()
        view = memoryview(data).cast("B")
        size = self._draft.writer.size + len(view)
        if entries.stored_size(size) > self._draft.room:
            self._grow(size)
        with entries.disk_errors(self._pins.index.folder):
            self._draft.writer.write(view)
        return len(view)

    def _grow(self, size: int) -> None:
        self._cache._require(size, self._what)
        limit = self._cache.max_bytes
        # Growing takes the folder's lock, so it is done in steps, but never past what can fit.
        room = size + min(max(_GROWTH_BYTES, size // 8), limit // 32)
        checksum_bytes = entries.stored_size(room) - room
        room = max(size, min(room, limit - _SPARE_BYTES - checksum_bytes))
        self._pins.resize(self._draft, room)


class LostEntryError(StorageError):
    """A held entry is missing, and its reader cannot make it, as with samples that were awaited.

    A pin is no guard against damage, a deleted folder, or a machine that does not see the pin.
    Only a new hold can make the entry again, which ``read_held`` does.
    """


async def read_held(
    hold: Callable[[], AbstractAsyncContextManager[object]], read: Callable[[], Awaitable[T]]
) -> T:
    """Return ``read()`` from inside a hold, which is made anew if an entry of it is lost."""
    try:
        async with hold():
            return await read()
    except LostEntryError:
        return await read_after_loss(hold, read)


async def read_after_loss(
    hold: Callable[[], AbstractAsyncContextManager[object]], read: Callable[[], Awaitable[T]]
) -> T:
    """Return ``read()`` from inside a new hold, which does not wait for room a second time."""
    losses = 1
    while True:
        doubt_pinned_entries()
        try:
            with filling_an_entry():
                async with hold():
                    return await read()
        except LostEntryError:
            losses += 1
            if losses == _MOST_LOSSES:
                raise
