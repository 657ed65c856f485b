"""Keeping datasets that are async context managers entered, on the consumer's loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aioloader._base.coroutines import CallerLoop
from aioloader._base.waiting import Notifier, post

logger = logging.getLogger("aioloader")


class _SharedContext:
    """Keeps one object entered while ``refcount`` loaders use it.

    A single task both enters and exits it, as an object that holds a task group requires.
    """

    def __init__(self, manager: Any) -> None:
        self.refcount = 0
        self.entered = False
        self.changed = Notifier()
        self.task = asyncio.create_task(self._keep_entered(manager))
        self.task.add_done_callback(lambda _: self.changed.notify())

    async def exit(self) -> None:
        if not self.entered:
            self.task.cancel()
        self.changed.notify()
        await asyncio.wait([self.task])
        if self.entered and not self.task.cancelled():
            self.task.result()

    async def _keep_entered(self, manager: Any) -> None:
        async with manager:
            self.entered = True
            self.changed.notify()
            await self.changed.until(lambda: not self.refcount)


_shared: dict[tuple[int, asyncio.AbstractEventLoop], _SharedContext] = {}


@contextlib.asynccontextmanager
async def _sharing(manager: Any) -> AsyncIterator[None]:
    """Keep an object entered. The loaders on one loop share it, and the last to go exits it."""
    key = id(manager), asyncio.get_running_loop()
    while key in _shared and not _shared[key].refcount:  # It is being exited.
        await asyncio.wait([_shared[key].task])
    if key not in _shared:
        _shared[key] = _SharedContext(manager)
        _shared[key].task.add_done_callback(lambda _: _shared.pop(key))
    context = _shared[key]
    context.refcount += 1
    try:
        await context.changed.until(lambda: context.entered or context.task.done())
        if context.task.done():
            context.task.result()
        yield
    finally:
        context.refcount -= 1
        if not context.refcount:
            await context.exit()


class DatasetContexts:
    """Enters and exits, for one engine, those of the users' objects that have ``__aenter__``.

    It is idle, entering, entered or exiting. The work is done by one task on the consumer's
    loop. If that loop ends first, the objects are exited, and the next pass enters them again.
    """

    def __init__(self, managers: Sequence[Any]) -> None:
        self._managers = managers
        self._task: asyncio.Task[None] | None = None
        self._entered = self._exiting = False
        self._idle = True
        self._callers: weakref.WeakSet[CallerLoop] = weakref.WeakSet()
        self._error: Exception | None = None
        self._changed = Notifier()

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop on which the objects are entered, if they are."""
        return None if self._task is None or self._idle else self._task.get_loop()

    async def enter(self, caller: CallerLoop) -> None:
        """Enter the objects on the caller's loop, unless they are entered already."""
        self._callers.add(caller)
        await caller.run(self._enter)

    def begin_exit(self) -> None:
        """Start to exit the objects, from any thread, without waiting."""
        self._exiting = True
        self._changed.notify()
        if self._task is not None and not self._entered:
            post(self._task.get_loop(), self._cancel_entering)

    async def exited(self) -> None:
        """Wait until the objects are exited, and raise what ``__aexit__`` raised."""
        await self._changed.until(lambda: self._idle)
        self._raise_error()

    async def _enter(self) -> None:
        if self._idle and not self._exiting:
            self._idle = False
            self._task = asyncio.create_task(self._keep_entered())
            self._task.add_done_callback(self._on_task_done)
        await self._changed.until(lambda: self._entered or self._idle)
        self._raise_error()

    def _cancel_entering(self) -> None:
        if self._task is not None and not self._entered and not self._task.cancelling():
            self._task.cancel()

    async def _keep_entered(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                for manager in self._managers:
                    await stack.enter_async_context(_sharing(manager))
                self._entered = True
                self._changed.notify()
                await self._changed.until(lambda: self._exiting)
                for caller in list(self._callers):
                    await caller.drain()  # Cancelled reads may still need their connections.
        except Exception as error:
            if self._entered:
                logger.warning("The dataset's __aexit__ raised %r.", error)
            self._error = error

    def _on_task_done(self, task: object) -> None:
        self._entered, self._idle = False, True
        self._changed.notify()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
