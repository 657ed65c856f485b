"""Where a builder is, kept in a few integers that its supervisor can read even after it dies."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import NamedTuple

JOB, TASK, SAMPLE, ABANDONED = range(4)
CELL_BYTES = 64

WHOLE_BATCH = -1
"""In place of a sample's position: the work at hand is not about one sample."""

_IDLE = 0


class Abandoned(BaseException):
    """Nobody wants the current job any more."""


class Place(NamedTuple):
    job: int
    task: int
    sample: int


class Progress:
    """The builder writes the job, task and sample at hand. Jobs are numbered from 1.

    The supervisor writes ``ABANDONED``: jobs up to that number are to be dropped.
    """

    __slots__ = ("_pause", "_turn", "cells", "turn_ends")

    def __init__(self, memory: memoryview | None = None) -> None:
        self.cells = (memory or memoryview(bytearray(CELL_BYTES))).cast("q")
        self.take_turns(math.inf, lambda: None)

    def take_turns(self, seconds: float, pause: Callable[[], object]) -> None:
        """Between samples, call ``pause`` this often, to let the caller's loop run."""
        self._turn, self._pause = seconds, pause
        self.turn_ends = perf_counter() + seconds

    def give_way(self) -> None:
        """Call it once ``turn_ends`` has passed."""
        self._pause()
        self.turn_ends = perf_counter() + self._turn

    def begin(self, job: int, task: int) -> None:
        cells = self.cells
        cells[TASK], cells[SAMPLE], cells[JOB] = task, WHOLE_BATCH, job
        if cells[ABANDONED] >= job:
            raise Abandoned
        if perf_counter() > self.turn_ends:
            self.give_way()

    def rest(self) -> None:
        self.cells[JOB] = _IDLE

    def abandon(self, job: int) -> None:
        self.cells[ABANDONED] = max(job, self.cells[ABANDONED])

    @property
    def place(self) -> Place | None:
        place = Place(*self.cells[:ABANDONED].tolist())
        return None if place.job == _IDLE else place


PROGRESS: ContextVar[Progress] = ContextVar("aioloader.progress")


def give_way_if_due() -> None:
    """Mark a place in long work on a whole batch where the current builder may pause."""
    if (progress := PROGRESS.get(None)) is not None and perf_counter() > progress.turn_ends:
        progress.give_way()
