"""Long Python work, done in turns so that the caller's loop can run between them."""

import math
import os
import select
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from aioloader._base.context import io_context

T = TypeVar("T")

_TURN_SECONDS = 0.0005
_PAUSE_SECONDS = 1e-6
"""The kernel rounds it up to about the time that a waiting thread takes to wake."""
_MOST_LOST = 2


class Yielder:
    """Short turns with pauses between them. Unless a subclass sets ``ends``, none ever ends.

    A rival that keeps whatever it is given would starve work that paused so often. So once a few
    pauses in a row have been long, turns are long too.
    """

    due = long_pause = long_turn = math.inf
    _lost = 0

    def pause(self) -> None:
        """Let whoever waits go first."""

    def yield_now(self) -> None:
        paused = time.perf_counter()
        self.pause()
        now = time.perf_counter()
        self._lost = self._lost + 1 if now - paused >= self.long_pause else 0
        self.due = now + (self.long_turn if self._lost > _MOST_LOST else _TURN_SECONDS)

    def maybe_yield(self) -> None:
        if time.perf_counter() > self.due:
            self.yield_now()


class GilYielder(Yielder):
    """For a thread of the caller, whose loop would wait 5 ms for the GIL after each system call."""

    def __init__(self) -> None:
        if io_context().async_consumer:
            self.due = time.perf_counter() + _TURN_SECONDS
            self.long_pause = self.long_turn = sys.getswitchinterval()

    def pause(self) -> None:
        # It may run on the loader's loop, where tools that look for blocking calls refuse sleep.
        if sys.platform == "win32":
            time.sleep(0)
        else:
            select.select((), (), (), _PAUSE_SECONDS)


class CpuYielder(Yielder):
    """For a worker: where every core is busy, a thread that wakes waits for the kernel's tick."""

    due, long_pause, long_turn = 0.0, 0.002, 0.1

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
