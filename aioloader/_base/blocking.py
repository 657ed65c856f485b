"""Running a coroutine to its end from synchronous code."""

import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioloader._base.deferred import asyncio

T = TypeVar("T")


def run_blocking(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Await ``function(*args)`` on a thread and a loop that end with it.

    It works where a loop is already running, and Ctrl-C cancels it. A call costs a fraction of
    a millisecond, so it is for opening and for cache misses.
    """

    async def call() -> T:
        return await function(*args)

    def run() -> None:
        with contextlib.closing(loop):
            loop.run_until_complete(asyncio.wait([task]))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.run_until_complete(loop.shutdown_default_executor())

    loop = asyncio.new_event_loop()
    task = loop.create_task(call(), context=contextvars.copy_context())
    thread = threading.Thread(target=run, name="aioloader-blocking", daemon=True)
    thread.start()
    try:
        thread.join()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(task.cancel)
        raise
    return task.result()
