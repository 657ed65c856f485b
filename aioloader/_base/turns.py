"""Long Python work in the caller's process, done in turns so that the caller's loop can run."""

import math
import select
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from aioloader._base.context import ON_A_LOOP

T = TypeVar("T")

_TURN_SECONDS = 0.0005
_PAUSE_SECONDS = 1e-6
"""The kernel rounds it up to about the time that a waiting thread takes to wake."""


class Turns:
    """Unless it is given the GIL, a loop waits 5 ms for it after each system call."""

    __slots__ = ("_crowded", "_ends")

    def __init__(self) -> None:
        self._ends = time.perf_counter() + _TURN_SECONDS if ON_A_LOOP.get() else math.inf
        self._crowded = 0
        """How many of the latest pauses, in a row, ended only by force."""

    def give_way_if_due(self) -> None:
        if (paused := time.perf_counter()) > self._ends:
            pause()
            now, forced_after = time.perf_counter(), sys.getswitchinterval()
            self._crowded = self._crowded + 1 if now - paused >= forced_after else 0
            # Beside a step that never lets go of the GIL, short turns would starve this work.
            self._ends = now + (forced_after if self._crowded > 2 else _TURN_SECONDS)


def in_turns(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, giving way between them."""
    give_way_if_due = Turns().give_way_if_due
    for item in items:
        give_way_if_due()
        yield item


def pause() -> None:
    """Let a thread that waits for the GIL have it."""
    # It may run on the loader's own loop, where tools that look for blocking calls refuse sleep.
    if sys.platform == "win32":
        time.sleep(0)
    else:
        select.select((), (), (), _PAUSE_SECONDS)
