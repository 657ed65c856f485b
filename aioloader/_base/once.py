"""Opening something once, however many loops and threads ask."""

import os
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import Any

from aioloader._base.blocking import run_blocking
from aioloader._base.notifier import Notifier

_BLOCKED_THREAD: ContextVar[int | None] = ContextVar("aioloader.blocked_thread", default=None)


class Once:
    """Runs a coroutine to success once. After a failure or a cancellation, the next one tries."""

    def __init__(self, done: bool = False) -> None:
        self.done = done
        self._claims: dict[str, tuple[int, int, object]] = {}
        self._changed = Notifier()

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (self.done,)

    async def run(self, function: Callable[[], Awaitable[None]]) -> None:
        claim = (threading.get_ident(), os.getpid(), object())
        while not self.done:
            owner = self._claims.setdefault("owner", claim)
            # An owner would never finish on the thread that is blocked waiting for us, nor would
            # one that a fork has left behind.
            if owner is not claim and owner[0] != _BLOCKED_THREAD.get() and owner[1] == claim[1]:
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
