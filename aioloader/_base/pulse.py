"""Waiting for another thread to change something."""

import threading
from collections.abc import Callable

from aioloader._base.caller import post, settle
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
                wake = self._waiters.pop()
            except IndexError:
                return
            wake()

    async def until(self, ready: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        while not ready():
            woken = loop.create_future()
            wake = self._enlist(lambda woken=woken: post(loop, settle, woken))  # type: ignore[misc]
            try:
                if not ready():
                    await woken
            finally:
                self._withdraw(wake)

    def block_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            woken = threading.Lock()
            woken.acquire()
            wake = self._enlist(woken.release)
            try:
                if not ready():
                    woken.acquire()
            finally:
                self._withdraw(wake)

    def _enlist(self, wake: Callable[[], object]) -> Callable[[], object]:
        self._waiters.append(wake)
        return wake

    def _withdraw(self, wake: Callable[[], object]) -> None:
        try:
            self._waiters.remove(wake)
        except ValueError:
            return
