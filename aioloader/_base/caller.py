"""Running coroutines and callbacks on the consumer's loop, from the loader's own."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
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
    if not future.done():
        future.set_result(result)


class CallerLoop:
    """Runs users' coroutines where their sessions and pools live.

    With no loop, as under plain ``for``, they run wherever they are awaited.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Future[Any]] = set()

    async def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await ``function(*args)`` on the caller's loop.

        Cancelling passes the cancellation on without waiting, since that loop may be blocked.
        """
        here, there = asyncio.get_running_loop(), self.loop
        if there is None or there is here:
            return await function(*args)
        finished: asyncio.Future[asyncio.Future[T]] = here.create_future()
        started: list[asyncio.Future[T]] = []

        async def call() -> T:
            return await function(*args)

        def start() -> None:
            task = there.create_task(call())
            started.append(task)
            self._tasks.add(task)
            task.add_done_callback(report)

        def report(task: asyncio.Future[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # Marks it as seen, in case nobody waits any more.
            post(here, settle, finished, task)

        there.call_soon_threadsafe(start)
        try:
            task = await finished
        except asyncio.CancelledError:
            post(there, lambda: started[0].cancel())
            raise
        if task.cancelled():
            raise RuntimeError("The dataset's coroutines were cancelled on the loop that ran them.")
        return task.result()

    async def drain(self) -> None:
        """On the caller's loop, wait until the coroutines that were cancelled have unwound."""
        if self._tasks and self.loop is running_loop():
            await asyncio.wait(self._tasks)
