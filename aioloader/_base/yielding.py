"""Cutting long Python work into time slices, so that the caller's loop can run between them."""

import math
import os
import select
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from aioloader._base.context import io_context

T = TypeVar("T")

_SLICE_SECONDS = 0.0005
_PAUSE_SECONDS = 1e-6
"""The kernel rounds it up to about the time that a waiting thread takes to wake."""
_MOST_LONG_PAUSES = 2


class Yielder:
    """Pauses work whenever its time slice is over, which is at ``due``. This base never does.

    A rival that never yields would starve work that paused so often. So once a few pauses in a
    row have been long, the slices are long too.
    """

    due = long_pause = long_slice = math.inf
    _long_pauses = 0

    def pause(self) -> None:
        """Let whoever waits go first."""

    def yield_now(self) -> None:
        paused = time.perf_counter()
        self.pause()
        now = time.perf_counter()
        self._long_pauses = self._long_pauses + 1 if now - paused >= self.long_pause else 0
        self.due = now + (
            self.long_slice if self._long_pauses > _MOST_LONG_PAUSES else _SLICE_SECONDS
        )

    def maybe_yield(self) -> None:
        if time.perf_counter() > self.due:
            self.yield_now()


class GilYielder(Yielder):
    """Releases the GIL, for which the caller's loop would wait 5 ms after each system call."""

    def __init__(self) -> None:
        if io_context().async_consumer:
            self.due = time.perf_counter() + _SLICE_SECONDS
            self.long_pause = self.long_slice = sys.getswitchinterval()

    def pause(self) -> None:
        # It may run on the loader's loop, where tools that look for blocking calls refuse sleep.
        if sys.platform == "win32":
            time.sleep(0)
        else:
            select.select((), (), (), _PAUSE_SECONDS)


class CpuYielder(Yielder):
    """Yields a worker's core. With all of them busy, a woken thread would wait a kernel tick."""

    due, long_pause, long_slice = 0.0, 0.002, 0.1

    def pause(self) -> None:
        os.sched_yield()


def busy_threads(most: int) -> int:
    """Return how many threads to keep busy at once. Under ``async for``, the loop keeps a core."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(most, cpus - io_context().async_consumer))


def yielding(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, letting go of the GIL between them."""
    maybe_yield = GilYielder().maybe_yield
    for item in items:
        maybe_yield()
        yield item
