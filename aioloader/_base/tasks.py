"""A task group that raises plain errors, and entering several async contexts as one."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from anyio.abc import TaskGroup


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises its first error bare, so users catch it by its own type."""
    try:
        async with anyio.create_task_group() as group:
            yield group
        return
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first


@contextlib.asynccontextmanager
async def hold_all(holds: Sequence[AbstractAsyncContextManager[object]]) -> AsyncIterator[None]:
    """Enter these holds in one task, which gives them one place in the cache's queue."""
    async with contextlib.AsyncExitStack() as stack:
        for hold in holds:
            await stack.enter_async_context(hold)
        yield


@contextlib.asynccontextmanager
async def hold_together(
    holds: Sequence[AbstractAsyncContextManager[object]],
) -> AsyncIterator[None]:
    """Enter these holds at the same time, for when entering one has work to wait for."""
    if len(holds) < 2:
        async with hold_all(holds):
            yield
        return
    waiting, entered, released = len(holds), anyio.Event(), anyio.Event()

    async def keep(hold: AbstractAsyncContextManager[object]) -> None:
        nonlocal waiting
        async with hold:
            if not (waiting := waiting - 1):
                entered.set()
            await released.wait()

    async with task_group() as group:
        for hold in holds:
            group.start_soon(keep, hold)
        await entered.wait()
        yield
        released.set()
