"""How one loader's tasks share the cache's room, the requests in flight and the decoders.

A loader makes its holds in the order in which its batches need them, and ``IOScheduler`` admits
them in that order. So a cache that is short of room delays read-ahead, and never the next batch.

Two things that also follow a loader's tasks through a context variable are kept here:
``ThreadCancelScope``, which stops the downloads of an abandoned thread, and ``Refetches``, which
notices an order that the cache is too small for.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import itertools
import os
import threading
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import anyio
from anyio import to_thread

from aioloader._base.context import io_context
from aioloader._base.layout import BLOCK_BYTES
from aioloader._base.waiting import run_blocking
from aioloader._base.work import busy_threads
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import ThreadCancelled

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
"""How long the first in line waits with no room given back, before it goes on without any."""

_FIRST_POLL_SECONDS = 0.05
_BLOCKS_IN_FLIGHT = 32
_DECODERS = 4
_DISK_THREADS = 2
"""More threads would only compete for the GIL, which each of their system calls releases."""

_BEARABLE_REFETCHES = 16
_MOST_WATCHED_ENTRIES = 100_000
"""This bounds the memory that the count takes. An order that thrashes shows it sooner."""

_numbers = itertools.count()
_OWNER: ContextVar[object] = ContextVar("aioloader.hold_owner", default=None)
_FILLING: ContextVar[bool] = ContextVar("aioloader.filling", default=False)
_CANCEL_SCOPE: ContextVar[ThreadCancelScope] = ContextVar("aioloader.thread_cancel_scope")
_REFETCHES: ContextVar[Refetches | None] = ContextVar("aioloader.refetches", default=None)


class Priority(NamedTuple):
    """A hold's place in the queue for room: a ticket's number, and whose ticket it is.

    The owner is the enclosing ``one_place_in_line``, or else the task that makes the hold. All the
    holds of one owner stand in line under that owner's lowest number.
    """

    number: int
    owner: object

    @classmethod
    def take(cls) -> Self:
        try:
            owner = _OWNER.get() or asyncio.current_task()
        except RuntimeError:
            owner = None
        return cls(next(_numbers), owner or object())


@contextlib.contextmanager
def one_place_in_line() -> Iterator[None]:
    """Take a place in the queue for room now, for all holds inside, whichever task makes them.

    Holds that end together need it. Otherwise one would wait for the room that another has.
    """
    token = _OWNER.set(object())
    try:
        with current_scheduler() as scheduler, scheduler.holding(Priority.take()):
            yield
    finally:
        _OWNER.reset(token)


@contextlib.contextmanager
def filling_an_entry() -> Iterator[None]:
    """Let the holds inside pass the queue for room, as they serve an entry that was admitted.

    Any hold in line may be waiting for that entry, or for the worker's turn that it has taken.
    Only a few entries are filled at a time, so these holds take little room.
    """
    token = _FILLING.set(True)
    try:
        yield
    finally:
        _FILLING.reset(token)


@dataclass(order=True)
class _Waiter:
    """A hold in the queue. ``place`` is its owner's lowest number, and ``number`` is its own."""

    place: int
    number: int
    wake: asyncio.Event = field(default_factory=lambda: asyncio.Event(), compare=False)


class IOScheduler:
    """Limits the requests, decoders and pinned bytes of one loader's storage calls on one loop.

    Holds are admitted in order of priority. The earliest never waits, but makes do with the room
    that there is: the rest may be pinned by a rank or a loader that is waiting for this one.

    Use it only on its own loop. ``current_scheduler`` makes it for its first user, and drops it
    after its last.
    """

    def __init__(self) -> None:
        self.loader = io_context().loader
        self.users = 0
        self.online = False
        """Whether its loader has sent a request since it opened."""

        self.concurrency = io_context().concurrency
        self.requests = asyncio.Semaphore(self.concurrency)
        self._usual_blocks = max(min(self.concurrency, _BLOCKS_IN_FLIGHT), self.concurrency // 2)
        """The most full blocks in flight. More would delay the first shuffle window."""
        self._large_requests = asyncio.Semaphore(self._usual_blocks)
        self._scans = 0
        self.streams = 0
        """How many files are being read from start to end. They share the blocks in flight."""
        self.run_download: Callable[..., Awaitable[Any]] | None = None
        """Runs a job in the download process, while the loader has one."""

        decoders = min(_DECODERS, self.concurrency)
        self.remote_decoders = anyio.CapacityLimiter(decoders)
        """Threads that decode remote files, and so spend part of their time waiting."""
        self.local_decoders = anyio.CapacityLimiter(busy_threads(decoders))
        self._disk = anyio.CapacityLimiter(busy_threads(_DISK_THREADS))

        self._jobs: dict[str, asyncio.Event] = {}
        """The jobs that some task is doing, each with the event that marks its end."""
        self._priorities: dict[object, list[int]] = {}
        """The numbers of each owner's holds, whether they are waiting or admitted."""
        self._queue: list[_Waiter] = []
        self._moved = 0.0
        """When a hold last ended, or came to the head of the queue."""
        self._patience = PATIENCE_SECONDS

    @property
    def blocks_in_flight(self) -> int:
        return self.concurrency if self._scans else self._usual_blocks

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        """Lift the limit on large requests, for a scan that must end before any batch can come."""
        self._scans += 1
        try:
            yield
        finally:
            self._scans -= 1

    async def on_disk(self, function: Callable[..., T], *args: object) -> T:
        return await to_thread.run_sync(function, *args, limiter=self._disk)

    @contextlib.asynccontextmanager
    async def request_for(self, size: int) -> AsyncIterator[None]:
        """Wait for a turn to download this many bytes."""
        is_large = size > BLOCK_BYTES // 2 and not self._scans
        large = self._large_requests if is_large else contextlib.nullcontext()
        async with large, self.requests:
            yield

    @contextlib.contextmanager
    def holding(self, priority: Priority) -> Iterator[None]:
        """Count a hold as alive until exit, when the room that it had is offered to the next."""
        numbers = self._priorities.setdefault(priority.owner, [])
        numbers.append(priority.number)
        try:
            yield
        finally:
            numbers.remove(priority.number)
            if not numbers:
                del self._priorities[priority.owner]
            self._moved, self._patience = time.monotonic(), PATIENCE_SECONDS
            self.wake()

    async def admit(self, priority: Priority, attempt: Callable[[bool], Awaitable[bool]]) -> None:
        """Wait to be first in line, and then call ``attempt`` until it finds room.

        ``attempt(True)`` is the last call, and must make do with the room that there is.
        """
        if _FILLING.get():
            await attempt(True)
            return
        waiter = _Waiter(min(self._priorities[priority.owner]), priority.number)
        bisect.insort(self._queue, waiter)
        try:
            while self._queue[0] is not waiter or not await self._lead(waiter, attempt):
                waiter.wake.clear()
                await waiter.wake.wait()
        finally:
            self._queue.remove(waiter)
            self.wake()

    @contextlib.asynccontextmanager
    async def single_flight(self, job: str) -> AsyncIterator[None]:
        """Be the only task that does this job, such as filling an entry. Others wait in order."""
        await self.finished([job])
        with self.doing([job]):
            yield

    @contextlib.contextmanager
    def doing(self, jobs: Collection[str]) -> Iterator[None]:
        """Mark these jobs, which no other task is doing, as in progress until exit."""
        done = asyncio.Event()
        self._jobs |= dict.fromkeys(jobs, done)
        try:
            yield
        finally:
            for job in jobs:
                del self._jobs[job]
            done.set()

    def is_busy_with(self, job: str) -> bool:
        return job in self._jobs

    async def finished(self, jobs: Iterable[str]) -> None:
        """Wait for each of these jobs in turn, until no task is doing it."""
        for job in jobs:
            while (done := self._jobs.get(job)) is not None:
                await done.wait()

    def wake(self) -> None:
        """Tell the first in line that there may be room."""
        if self._queue:
            self._queue[0].wake.set()

    async def _lead(self, waiter: _Waiter, attempt: Callable[[bool], Awaitable[bool]]) -> bool:
        """Try for room while this waiter is first in line. Return false if another passes it."""
        self._moved, poll = time.monotonic(), _FIRST_POLL_SECONDS
        while self._queue[0] is waiter:
            waiter.wake.clear()
            # A loader makes its holds in the order of need. Where another caller does not, only a
            # limit on waiting ends the deadlock. It doubles, as a paused consumer looks the same.
            stuck = time.monotonic() - self._moved > self._patience
            earliest_hold = min(min(numbers) for numbers in self._priorities.values())
            last = stuck or waiter.place <= earliest_hold
            if await attempt(last) or last:
                if stuck:
                    self._patience *= 2
                return True
            with anyio.move_on_after(poll):  # Other processes give room back unannounced.
                await waiter.wake.wait()
            poll = min(2 * poll, 2.0)
        return False


_schedulers: dict[tuple[int, asyncio.AbstractEventLoop, int], IOScheduler] = {}
when_idle: list[Callable[[], None]] = []
"""Called whenever a scheduler closes and leaves none that is online."""


def go_online() -> None:
    """Keep connections open for as long as the current loader's schedulers are."""
    loader = io_context().loader
    for scheduler in _schedulers.copy().values():
        if scheduler.loader is loader:
            scheduler.online = True


@contextlib.contextmanager
def current_scheduler() -> Iterator[IOScheduler]:
    """Join the current loader's scheduler, which lasts for as long as anything uses it."""
    # The counters tell loaders apart, and a forked process must not use its parent's.
    key = os.getpid(), asyncio.get_running_loop(), id(io_context().stats)
    scheduler = _schedulers.get(key) or _schedulers.setdefault(key, IOScheduler())
    scheduler.users += 1
    try:
        yield scheduler
    finally:
        scheduler.users -= 1
        if not scheduler.users:
            del _schedulers[key]
            if not any(other.online for other in _schedulers.copy().values()):
                for callback in when_idle:
                    callback()


class ThreadCancelScope:
    """Ends the downloads of the threads that were started inside it, once nobody waits for them.

    A cancelled task can only abandon its thread. If that thread is in ``run_cancellable``, it runs
    a loop of its own, and leaving the scope cancels the task on that loop.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._left = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._token = _CANCEL_SCOPE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CANCEL_SCOPE.reset(self._token)
        with self._lock:
            self._left = True
            for task in self._tasks:
                with contextlib.suppress(RuntimeError):  # Its loop has just closed.
                    task.get_loop().call_soon_threadsafe(task.cancel)

    async def run(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        task = asyncio.current_task()
        assert task is not None
        with self._lock:
            if self._left:
                raise ThreadCancelled
            self._tasks.add(task)
        try:
            return await function(*args)
        finally:
            with self._lock:
                self._tasks.remove(task)


def run_cancellable(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Await ``function(*args)`` from a thread, within the scope that started it, if any."""
    scope = _CANCEL_SCOPE.get(None)
    if scope is None:
        return run_blocking(function, *args)
    return run_blocking(lambda: scope.run(function, *args))


class Refetches:
    """Counts the entries that were fetched, evicted and fetched again, and warns once."""

    def __init__(self) -> None:
        self._fetched: set[int] = set()
        self._refetches = 0
        self._warned = False

    def count(self, cache: Cache, name: str) -> None:
        if self._warned or len(self._fetched) >= _MOST_WATCHED_ENTRIES:
            return
        if hash(name) not in self._fetched:
            self._fetched.add(hash(name))
            return
        self._refetches += 1
        if self._refetches > max(_BEARABLE_REFETCHES, len(self._fetched) // 2):
            self._warned = True
            warnings.warn(
                f"This order comes back to blocks after the cache in {cache.path} has dropped "
                "them, so they are fetched or computed many times an epoch. Pass a Cache of more "
                f"than {cache.max_bytes:,} bytes, or use Shuffle.PARTIAL with a shuffle_window of "
                "under half of that.",
                stacklevel=1,
            )


@contextlib.contextmanager
def counting_refetches() -> Iterator[None]:
    """Count what the tasks that start inside fetch, all of which should be needed only once."""
    token = _REFETCHES.set(Refetches())
    try:
        yield
    finally:
        _REFETCHES.reset(token)


def count_fetch(cache: Cache, name: str) -> None:
    """Take note that an entry was missing, and has been downloaded or made."""
    refetches = _REFETCHES.get()
    if refetches is not None:
        refetches.count(cache, name)
