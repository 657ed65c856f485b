"""Waiting for another thread to change something."""

import functools
import threading
from collections.abc import Callable

from aioloader._base.caller import wake
from aioloader._base.deferred import asyncio


class Pulse:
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
            except IndexError:
                return
            waiter()

    async def until(self, ready: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        while not ready():
            woken = loop.create_future()
            waiter = self._enlist(functools.partial(wake, woken))
            try:
                if not ready():
                    await woken
            finally:
                self._withdraw(waiter)

    def block_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            woken = threading.Lock()
            woken.acquire()
            waiter = self._enlist(woken.release)
            try:
                if not ready():
                    woken.acquire()
            finally:
                self._withdraw(waiter)

    def _enlist(self, waiter: Callable[[], object]) -> Callable[[], object]:
        self._waiters.append(waiter)
        return waiter

    def _withdraw(self, waiter: Callable[[], object]) -> None:
        try:
            self._waiters.remove(waiter)
        except ValueError:
            return
