"""Keeping datasets that are async context managers entered, on the caller's loop."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aioloader._base.caller import Caller, post
from aioloader._base.deferred import asyncio
from aioloader._base.pulse import Pulse

logger = logging.getLogger("aioloader")


class _Visit:
    """One object, entered for its guests. One task enters and leaves it, as task groups require."""

    def __init__(self, manager: Any) -> None:
        self.guests = 0
        self.inside = False
        self.changed = Pulse()
        self.task = asyncio.create_task(self._stay(manager))
        self.task.add_done_callback(lambda _: self.changed.notify())

    async def end(self) -> None:
        if not self.inside:
            self.task.cancel()
        self.changed.notify()
        await asyncio.wait([self.task])
        if self.inside and not self.task.cancelled():
            self.task.result()

    async def _stay(self, manager: Any) -> None:
        async with manager:
            self.inside = True
            self.changed.notify()
            await self.changed.until(lambda: not self.guests)


_visits: dict[tuple[int, asyncio.AbstractEventLoop], _Visit] = {}


@contextlib.asynccontextmanager
async def _sharing(manager: Any) -> AsyncIterator[None]:
    """Keep an object entered. The loaders on one loop share it, and the last to go leaves it."""
    key = id(manager), asyncio.get_running_loop()
    while (earlier := _visits.get(key)) is not None and not earlier.guests:
        await asyncio.wait([earlier.task])
    if key not in _visits:
        _visits[key] = _Visit(manager)
        _visits[key].task.add_done_callback(lambda _: _visits.pop(key))
    visit = _visits[key]
    visit.guests += 1
    try:
        await visit.changed.until(lambda: visit.inside or visit.task.done())
        if visit.task.done():
            visit.task.result()
        yield
    finally:
        visit.guests -= 1
        if not visit.guests:
            await visit.end()


class Residence:
    """One loader's hold on the users' objects that have ``__aenter__``."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._managers = [one for one in objects if hasattr(type(one), "__aenter__")]
        self._task: asyncio.Task[None] | None = None
        self._inside = self._leaving = False
        self._gone = True
        self._callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._error: Exception | None = None
        self._changed = Pulse()

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return None if self._task is None or self._gone else self._task.get_loop()

    async def enter(self, caller: Caller) -> None:
        """Enter them, unless they still are. The end of the caller's loop leaves them."""
        if self._managers:
            self._callers.add(caller)
            await caller.run(self._enter)

    def leave(self) -> None:
        """Begin to leave, from any thread."""
        self._leaving = True
        self._changed.notify()
        if self._task is not None and not self._inside:
            post(self._task.get_loop(), self._give_up_entering)

    async def left(self) -> None:
        """Wait until they are left, and raise what that raised."""
        await self._changed.until(lambda: self._gone)
        self._raise_error()

    async def _enter(self) -> None:
        if self._gone and not self._leaving:
            self._gone = False
            self._task = asyncio.create_task(self._stay())
            self._task.add_done_callback(self._depart)
        await self._changed.until(lambda: self._inside or self._gone)
        self._raise_error()

    def _give_up_entering(self) -> None:
        if self._task is not None and not self._inside and not self._task.cancelling():
            self._task.cancel()

    async def _stay(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                for manager in self._managers:
                    await stack.enter_async_context(_sharing(manager))
                self._inside = True
                self._changed.notify()
                await self._changed.until(lambda: self._leaving)
                for caller in list(self._callers):
                    await caller.drain()  # Cancelled reads may still need their connections.
        except Exception as error:
            if self._inside:
                logger.warning("The dataset's __aexit__ raised %r.", error)
            self._error = error

    def _depart(self, task: object) -> None:
        self._inside, self._gone = False, True
        self._changed.notify()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
