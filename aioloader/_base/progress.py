"""Where a worker is, kept in a few integers that its supervisor can read even after it dies."""

from contextvars import ContextVar
from typing import NamedTuple

from aioloader._base.yielding import Yielder

JOB, TASK, SAMPLE, ABANDONED = range(4)
CELL_BYTES = 64

WHOLE_BATCH = -1
"""The position of the sample while the work at hand is about no single one."""

_IDLE = 0
_NEVER_YIELDS = Yielder()


class JobAbandoned(BaseException):
    """Nobody wants the current job any more."""


class WorkPosition(NamedTuple):
    job: int
    task: int
    sample: int


class Progress:
    """Memory in which a worker writes the job, task and sample at hand. Jobs count from 1.

    The supervisor writes ``ABANDONED``: jobs up to that number are to be dropped.
    """

    __slots__ = ("cells", "yielder")

    def __init__(self, memory: memoryview | None = None) -> None:
        self.cells = (memory or memoryview(bytearray(CELL_BYTES))).cast("q")
        self.yielder = _NEVER_YIELDS
        """How the worker lets other threads or processes run between samples."""

    def begin(self, job: int, task: int) -> None:
        cells = self.cells
        cells[TASK], cells[SAMPLE], cells[JOB] = task, WHOLE_BATCH, job
        if cells[ABANDONED] >= job:
            raise JobAbandoned
        self.yielder.maybe_yield()

    def rest(self) -> None:
        self.cells[JOB] = _IDLE

    def abandon(self, job: int) -> None:
        self.cells[ABANDONED] = max(job, self.cells[ABANDONED])

    @property
    def place(self) -> WorkPosition | None:
        place = WorkPosition(*self.cells[:ABANDONED].tolist())
        return None if place.job == _IDLE else place


PROGRESS: ContextVar[Progress] = ContextVar("aioloader.progress")


def maybe_yield() -> None:
    """Mark a place in long work on a whole batch where the current worker may pause."""
    if (progress := PROGRESS.get(None)) is not None:
        progress.yielder.maybe_yield()
