"""Running a coroutine to its end from synchronous code."""

import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from aioloader._base.context import traffic
from aioloader._base.deferred import asyncio

T = TypeVar("T")


class Leash:
    """Leaving it cancels the ``run_blocking`` calls of the threads that were started inside it."""

    def __init__(self) -> None:
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] | None = weakref.WeakSet()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._token = _LEASH.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _LEASH.reset(self._token)
        with self._lock:
            tasks, self._tasks = self._tasks, None
        for task in tasks or ():
            _cancel(task)

    def attach(self, task: "asyncio.Task[Any]") -> None:
        with self._lock:
            if self._tasks is None:
                _cancel(task)
            else:
                self._tasks.add(task)


_LEASH: contextvars.ContextVar[Leash] = contextvars.ContextVar("aioloader.leash")


def _cancel(task: "asyncio.Task[Any]") -> None:
    with contextlib.suppress(RuntimeError):  # Its loop has just closed.
        task.get_loop().call_soon_threadsafe(task.cancel)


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
    if leash := _LEASH.get(None):
        leash.attach(task)
    thread = threading.Thread(target=run, name="aioloader-blocking", daemon=True)
    started = time.perf_counter()
    thread.start()
    try:
        thread.join()
    except BaseException:
        _cancel(task)
        raise
    traffic().blocked += time.perf_counter() - started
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
