"""Waiting for another thread to change something."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable

from aioloader._base.caller import wake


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
            self._waiters.append(waiter := functools.partial(wake, woken))
            try:
                if not ready():
                    await woken
            finally:
                self._withdraw(waiter)

    def block_until(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        """Block this thread until ``ready()`` is true, or until ``timeout`` seconds are over."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not ready():
            left = -1 if deadline is None else min(deadline - time.monotonic(), 86_400)
            if deadline is not None and left <= 0:
                return
            woken = threading.Lock()
            woken.acquire()
            self._waiters.append(waiter := woken.release)
            try:
                if not ready():
                    woken.acquire(timeout=left)
            finally:
                self._withdraw(waiter)

    def _withdraw(self, waiter: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):  # ``notify`` has taken it already.
            self._waiters.remove(waiter)
