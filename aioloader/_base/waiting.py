"""Waiting for tasks, threads and other event loops.

A loader has a loop of its own, its consumer may have another, and synchronous code has none. A
dataset may be opened from any of them. asyncio's locks and events belong to one loop, so they
cannot do that job.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from aioloader._base.context import io_stats

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Return this thread's running loop, if it has one."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Call back on a loop, from any thread. A closed loop has nobody left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def wake(future: asyncio.Future[None]) -> None:
    """Settle a future from any thread. On its own loop, that needs no system call."""
    if future.get_loop() is asyncio._get_running_loop():
        settle(future)
    else:
        post(future.get_loop(), settle, future)


def settle(future: asyncio.Future[Any], result: object = None) -> None:
    """Give a future its result, unless it has one or was cancelled."""
    if not future.done():
        future.set_result(result)


class Notifier:
    """Lets threads, and tasks on any loop, wait for a condition that others make true.

    Whoever changes the condition calls ``notify``, which costs next to nothing with no waiter.
    There is no lock, so it is safe in finalizers and after Ctrl-C.
    """

    def __init__(self) -> None:
        self._waiters: list[Callable[[], object]] = []

    def notify(self) -> None:
        while self._waiters:
            try:
                waiter = self._waiters.pop()
            except IndexError:  # Another thread has taken the last one.
                return
            waiter()

    async def until(self, ready: Callable[[], object]) -> None:
        """Wait until ``ready()`` is true. It is asked again after each ``notify``."""
        loop = asyncio.get_running_loop()
        while not ready():
            woken = loop.create_future()
            waiter = functools.partial(wake, woken)
            self._waiters.append(waiter)
            try:
                if not ready():  # It may have come true before the waiter was listed.
                    await woken
            finally:
                self._withdraw(waiter)

    def block_until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        """Block this thread until ``ready()`` is true, or until ``timeout`` seconds are over."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ready():
            left = None
            if deadline is not None:
                left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                if left <= 0:
                    return
            # Without the GIL, a lock spins before it sleeps, and misses a Ctrl-C meanwhile.
            woken: queue.SimpleQueue[None] = queue.SimpleQueue()
            waiter = functools.partial(woken.put, None)
            self._waiters.append(waiter)
            try:
                if not ready():
                    woken.get(timeout=left)
            except queue.Empty:
                return
            finally:
                self._withdraw(waiter)

    def _withdraw(self, waiter: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):  # ``notify`` has taken it already.
            self._waiters.remove(waiter)


def run_blocking(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Await ``function(*args)`` on a thread and a loop that end with it.

    It works where a loop is already running, and Ctrl-C cancels it. A call costs a fraction of
    a millisecond, so it is for opening and for cache misses.
    """

    async def call() -> T:
        return await function(*args)

    def run() -> None:
        loop.run_until_complete(asyncio.wait([task]))
        wind_down(loop)

    loop = asyncio.new_event_loop()
    task = loop.create_task(call(), context=contextvars.copy_context())
    thread = threading.Thread(target=run, name="aioloader-blocking", daemon=True)
    started = time.perf_counter()
    thread.start()
    try:
        thread.join()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        raise
    io_stats().blocked += time.perf_counter() - started
    return task.result()


def wind_down(loop: asyncio.AbstractEventLoop) -> None:
    """End what is left on a stopped loop, its threads included, and close it."""
    with contextlib.closing(loop):
        left = asyncio.all_tasks(loop)
        if left:
            for task in left:
                # A task of anyio's that is cancelled before its first step leaks its coroutine.
                loop.call_soon(task.cancel)
            loop.run_until_complete(asyncio.wait(left))
        loop.run_until_complete(loop.shutdown_asyncgens())
        # At interpreter exit, the thread that does this cannot be started.
        with contextlib.suppress(RuntimeError):
            loop.run_until_complete(loop.shutdown_default_executor())
    for thread in threading.enumerate():
        if getattr(thread, "loop", None) is loop:  # anyio's, and already told to stop.
            thread.join(0.1)


_BLOCKED_THREAD: ContextVar[int | None] = ContextVar("aioloader.blocked_thread", default=None)
"""The thread that waits in ``open_blocking`` for the current code."""


class _Claim(NamedTuple):
    """Says who is running the coroutine of a ``Once``."""

    thread: int
    process: int

    def can_finish(self) -> bool:
        """Return false if its thread is blocked waiting for us, or was left behind by a fork."""
        return self.thread != _BLOCKED_THREAD.get() and self.process == os.getpid()


class Once:
    """Runs a coroutine to success once, however many loops and threads ask.

    After a failure or a cancellation, the next caller tries.
    """

    def __init__(self, done: bool = False) -> None:
        self.done = done
        self._claims: dict[str, _Claim] = {}
        """It has one entry at most. ``setdefault`` tests and sets it in one step, with no lock."""
        self._changed = Notifier()

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (self.done,)

    async def run(self, function: Callable[[], Awaitable[None]]) -> None:
        claim = _Claim(threading.get_ident(), os.getpid())
        while not self.done:
            owner = self._claims.setdefault("owner", claim)
            if owner is not claim and owner.can_finish():
                await self._changed.until(lambda: not self._claims)
                continue
            try:
                if not self.done:
                    await function()
                    self.done = True
            finally:
                self._claims.clear()
                self._changed.notify()


def open_blocking(function: Callable[[], Awaitable[None]]) -> None:
    """Run a coroutine that uses ``Once`` from synchronous code."""
    context = copy_context()
    context.run(_BLOCKED_THREAD.set, threading.get_ident())
    context.run(run_blocking, function)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises its first error bare, so users catch it by its own type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
        return
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first  # Outside the handler, or the group would become its context.


@contextlib.asynccontextmanager
async def hold_all(holds: Sequence[AbstractAsyncContextManager[object]]) -> AsyncIterator[None]:
    """Enter these holds in one task, which gives them one place in the cache's queue."""
    async with contextlib.AsyncExitStack() as stack:
        for hold in holds:
            await stack.enter_async_context(hold)
        yield


@contextlib.asynccontextmanager
async def hold_together(
    holds: Sequence[AbstractAsyncContextManager[object]],
) -> AsyncIterator[None]:
    """Enter these holds at the same time, for when entering one has work to wait for."""
    holds = [hold for hold in holds if type(hold) is not contextlib.nullcontext]
    if len(holds) < 2:
        async with hold_all(holds):
            yield
        return
    waiting = len(holds)
    entered = anyio.Event()
    released = anyio.Event()

    async def keep(hold: AbstractAsyncContextManager[object]) -> None:
        nonlocal waiting
        async with hold:
            waiting -= 1
            if waiting == 0:
                entered.set()
            await released.wait()

    async with task_group() as group:
        for hold in holds:
            group.start_soon(keep, hold)
        await entered.wait()
        yield
        released.set()
