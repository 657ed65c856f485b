"""Downloads that block a thread, and that end when nobody waits for that thread any more."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from aioloader._base.waiting import run_blocking
from aioloader._storage.cache.pins import ThreadCancelled

T = TypeVar("T")

_CURRENT: ContextVar[ThreadCancelScope] = ContextVar("aioloader.thread_cancel_scope")


class ThreadCancelScope:
    """Leaving the scope cancels ``run_cancellable`` in the threads that were started inside it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._left = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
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
    if (scope := _CURRENT.get(None)) is None:
        return run_blocking(function, *args)
    return run_blocking(lambda: scope.run(function, *args))
