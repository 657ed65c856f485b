"""What running work knows and reports about itself.

Code that builds a batch can ask which worker it runs in. Between samples it lets others run,
writes down the sample that it has reached, and times its steps. All of this is found through
context variables, so that it passes through users' datasets and maps.
"""

import inspect
import itertools
import math
import os
import select
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from aioloader._base.context import io_context
from aioloader._base.errors import function_name


@dataclass(frozen=True)
class WorkerInfo:
    """Describes the worker in which the current code runs."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    """This worker's copy of the dataset, or ``None`` where samples are read in the parent."""


_of_process: WorkerInfo | None = None
_of_thread: ContextVar[WorkerInfo | None] = ContextVar("aioloader.worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Return the ``id``, ``num_workers``, ``seed`` and ``dataset`` of this worker.

    Outside the loader's own workers, return ``None``.
    """
    return _of_thread.get() or _of_process


def set_worker_info(info: WorkerInfo, *, whole_process: bool = True) -> None:
    """Set what ``get_worker_info`` returns, for a worker that is a process or only a thread."""
    global _of_process
    if whole_process:
        _of_process = info
    _of_thread.set(None if whole_process else info)


T = TypeVar("T")

_SLICE_SECONDS = 0.0005
_PAUSE_SECONDS = 1e-6
"""The kernel rounds it up to about the time that a waiting thread takes to wake."""
_MOST_LONG_PAUSES = 2


class Yielder:
    """Pauses long work between time slices, so that others can run. This base never pauses.

    A rival that never yields would starve work that paused so often. So once a few pauses in a
    row have been long, the slices are long too.
    """

    due = math.inf
    """When the present slice ends, by ``time.perf_counter``."""
    long_pause = math.inf
    """The seconds from which a pause counts as long."""
    long_slice = math.inf
    _long_pauses = 0

    def pause(self) -> None:
        """Let whoever waits go first."""

    def yield_now(self) -> None:
        paused = time.perf_counter()
        self.pause()
        now = time.perf_counter()
        if now - paused >= self.long_pause:
            self._long_pauses += 1
        else:
            self._long_pauses = 0
        if self._long_pauses > _MOST_LONG_PAUSES:
            self.due = now + self.long_slice
        else:
            self.due = now + _SLICE_SECONDS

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

    due = 0.0
    long_pause = 0.002
    long_slice = 0.1

    def pause(self) -> None:
        os.sched_yield()


def busy_threads(most: int) -> int:
    """Return how many threads to keep busy at once. Under ``async for``, the loop keeps a core."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if io_context().async_consumer:
        cpus -= 1
    return max(1, min(most, cpus))


def turn_seconds() -> float:
    """Return how long a coroutine that never truly waits may keep its loop from other tasks.

    The caller's loop must stay quick to answer. On the loader's own, longer turns make larger jobs.
    """
    return 0.001 if io_context().async_consumer else 0.005


def yielding(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, letting go of the GIL between them."""
    maybe_yield = GilYielder().maybe_yield
    for item in items:
        maybe_yield()
        yield item


def in_lists(items: Iterable[T], size: int = 512) -> Iterator[list[T]]:
    """Yield the items a list at a time, letting go of the GIL between the lists."""
    rest = iter(items)
    return yielding(iter(lambda: list(itertools.islice(rest, size)), []))


JOB, TASK, SAMPLE, ABANDONED, NAPS = range(5)
"""The places of the integers in ``Progress.cells``."""
CELL_BYTES = 64

WHOLE_BATCH = -1
"""The position of the sample while the work at hand is about no single one."""

_IDLE = 0
_NEVER_YIELDS = Yielder()


class JobAbandoned(BaseException):
    """Nobody wants the current job any more."""


class WorkPosition(NamedTuple):
    """Where a worker is: its job's number, the task in that job, and the sample in that task."""

    job: int
    task: int
    sample: int


class Progress:
    """Memory in which a worker writes the job, task and sample at hand. Jobs count from 1.

    The backend can read it even after the worker's death, which is how a crash or a hang gets the
    name of a sample. The backend writes only ``ABANDONED``: jobs up to that number are dropped.
    ``NAPS`` keeps rising while the worker waits on purpose, which is no hang.
    """

    __slots__ = ("cells", "yielder")

    def __init__(self, memory: memoryview | None = None) -> None:
        self.cells = (memory or memoryview(bytearray(CELL_BYTES))).cast("q")
        self.yielder = _NEVER_YIELDS
        """How the worker lets other threads or processes run between samples."""

    def begin(self, job: int, task: int) -> None:
        """Note the start of a task, or raise ``JobAbandoned``."""
        cells = self.cells
        cells[TASK] = task
        cells[SAMPLE] = WHOLE_BATCH
        cells[JOB] = job  # It comes last, so that a reader never pairs it with an older task.
        if cells[ABANDONED] >= job:
            raise JobAbandoned
        self.yielder.maybe_yield()

    def rest(self) -> None:
        """Note that the worker has no job at hand."""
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
    progress = PROGRESS.get(None)
    if progress is not None:
        progress.yielder.maybe_yield()


_NAP_SECONDS = 0.01


def pause(seconds: float) -> None:
    """Sleep outside the current worker's ``timeout``, and stop early if its job is abandoned."""
    cells = PROGRESS.get(Progress()).cells
    end = perf_counter() + seconds
    while perf_counter() < end:
        if cells[ABANDONED] >= (cells[JOB] or 1):
            raise JobAbandoned
        time.sleep(min(seconds, _NAP_SECONDS))
        cells[NAPS] += 1


READ, COLLATE, BATCH_MAP = "read", "collate", "batch_map"

StepFigures: TypeAlias = tuple[str, int, float]
"""A step's name, calls and seconds."""


@dataclass(slots=True)
class StepTotal:
    calls: int = 0
    seconds: float = 0.0


class StepTimes:
    """The calls and seconds of each step. One thread at a time writes them, and any may read.

    A step that is timed from ``begin`` to ``end`` is not charged for the steps timed inside it.
    """

    __slots__ = ("counted", "totals")

    def __init__(self) -> None:
        self.totals: defaultdict[str, StepTotal] = defaultdict(StepTotal)
        self.counted = 0.0
        """The seconds that have been charged to any step."""

    def begin(self) -> float:
        """Return the time by a clock that leaves out what has been charged to steps."""
        return perf_counter() - self.counted

    def end(self, name: str, began: float, calls: int = 1) -> None:
        """Charge a step with the time since ``begin`` returned ``began``."""
        seconds = perf_counter() - self.counted - began
        total = self.totals[name]
        total.calls += calls
        total.seconds += seconds
        self.counted += seconds

    def add(self, figures: Iterable[StepFigures]) -> None:
        """Add what was timed elsewhere, or what ran at the same time as other steps."""
        for name, calls, seconds in figures:
            total = self.totals[name]
            total.calls += calls
            total.seconds += seconds

    def figures(self) -> tuple[StepFigures, ...]:
        return tuple([(name, one.calls, one.seconds) for name, one in self.totals.copy().items()])


_OUTSIDE_A_LOADER = StepTimes()
STEP_TIMES: ContextVar[StepTimes] = ContextVar("aioloader.steps", default=_OUTSIDE_A_LOADER)
"""Where the current worker or thread counts its steps."""


def step_name(function: Callable[..., Any], earlier: Container[str]) -> str:
    """Return a name for a map that none of the ``earlier`` steps of its chain has."""
    first = function_name(function)
    if first == "<lambda>":
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is not None:
            first = f"<lambda> at line {code.co_firstlineno}"
    name = first
    number = 1
    while name in earlier or name in (READ, COLLATE, BATCH_MAP):
        number += 1
        name = f"{first} #{number}"
    return name
