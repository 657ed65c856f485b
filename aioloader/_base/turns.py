"""Long Python work, done in turns so that the caller's loop can run between them."""

import math
import os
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
_LOST_SECONDS = 0.002
_ABSTAIN_SECONDS = 0.1


class Turns:
    """One endless turn."""

    ends = math.inf

    def give_way(self) -> None:
        """Pause, and begin the next turn."""

    def give_way_if_due(self) -> None:
        if time.perf_counter() > self.ends:
            self.give_way()


class GilTurns(Turns):
    """For a thread of the caller, whose loop would wait 5 ms for the GIL after each system call."""

    def __init__(self) -> None:
        self.ends = time.perf_counter() + _TURN_SECONDS if ON_A_LOOP.get() else math.inf
        self._crowded = 0
        """How many of the latest pauses, in a row, ended only by force."""

    def give_way(self) -> None:
        paused = time.perf_counter()
        # It may run on the loader's loop, where tools that look for blocking calls refuse sleep.
        if sys.platform == "win32":
            time.sleep(0)
        else:
            select.select((), (), (), _PAUSE_SECONDS)
        now, forced_after = time.perf_counter(), sys.getswitchinterval()
        self._crowded = self._crowded + 1 if now - paused >= forced_after else 0
        # Beside a step that never lets go of the GIL, short turns would starve this work.
        self.ends = now + (forced_after if self._crowded > 2 else _TURN_SECONDS)


class CpuTurns(Turns):
    """For a worker: where every core is busy, a thread that wakes waits for the kernel's tick."""

    ends = 0.0

    def give_way(self) -> None:
        paused = time.perf_counter()
        os.sched_yield()
        now = time.perf_counter()
        # Other load keeps the CPU, and would get every turn.
        self.ends = now + (_ABSTAIN_SECONDS if now - paused > _LOST_SECONDS else _TURN_SECONDS)


def in_turns(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, letting go of the GIL between them."""
    give_way_if_due = GilTurns().give_way_if_due
    for item in items:
        give_way_if_due()
        yield item
