"""Keeping datasets that are async context managers entered, on the caller's loop."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from aioloader._base.caller import Caller, post
from aioloader._base.deferred import asyncio
from aioloader._base.pulse import Pulse

logger = logging.getLogger("aioloader")


class Residence:
    """One task enters and leaves them all, as task groups inside them require."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._managers = [one for one in objects if hasattr(type(one), "__aenter__")]
        self._task: asyncio.Task[None] | None = None
        self._inside = self._leaving = False
        self._gone = True
        self._error: Exception | None = None
        self._changed = Pulse()

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return None if self._task is None or self._gone else self._task.get_loop()

    async def enter(self, caller: Caller) -> None:
        """Enter them, unless they still are. The end of the caller's loop leaves them."""
        if self._managers:
            await caller.run(self._enter)

    def leave(self) -> None:
        """Begin to leave, from any thread."""
        self._leaving = True
        self._changed.notify()
        if self._task is not None and not self._inside:
            post(self._task.get_loop(), self._task.cancel)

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

    async def _stay(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                for manager in self._managers:
                    await stack.enter_async_context(manager)
                self._inside = True
                self._changed.notify()
                await self._changed.until(lambda: self._leaving)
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
