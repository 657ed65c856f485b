"""Doing one thing to many files or row groups, a bounded number at a time."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from aioloader._base.context import CONCURRENCY
from aioloader._base.deferred import from_thread, to_thread
from aioloader._base.tasks import task_group

T = TypeVar("T")
R = TypeVar("R")

# Enough to overlap waits for the disk. More would only take the GIL from the loop.
_THREADS = 4


async def in_tasks(function: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    """Await ``function`` on each item, and return the results in order."""
    pending, results = enumerate(items), {}

    async def work() -> None:
        for place, item in pending:
            results[place] = await function(item)

    async with task_group() as group:
        for _ in range(min(CONCURRENCY.get(), len(items))):
            group.start_soon(work)
    return [results[place] for place in range(len(items))]


async def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call ``function`` on each item off the loop, with one hop a thread, not one an item."""
    pending, results = enumerate(items), {}

    def work() -> None:
        for place, item in pending:
            from_thread.check_cancelled()
            results[place] = function(item)

    async with task_group() as group:
        for _ in range(min(_THREADS, len(items))):
            group.start_soon(to_thread.run_sync, work)
    return [results[place] for place in range(len(items))]
