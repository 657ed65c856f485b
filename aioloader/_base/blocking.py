"""Running a coroutine to its end from synchronous code."""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioloader._base.context import io_stats

T = TypeVar("T")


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


def wind_down(loop: "asyncio.AbstractEventLoop") -> None:
    """End what is left on a stopped loop, its threads included, and close it."""
    with contextlib.closing(loop):
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left))
        loop.run_until_complete(loop.shutdown_asyncgens())
        # At interpreter exit, the thread that does this cannot be started.
        with contextlib.suppress(RuntimeError):
            loop.run_until_complete(loop.shutdown_default_executor())
    for thread in threading.enumerate():
        if getattr(thread, "loop", None) is loop:  # anyio's, and already told to stop.
            thread.join(0.1)
