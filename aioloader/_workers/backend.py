"""What every backend offers, and the loop that each of its workers runs."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from aioloader._base.arrays import Allocate
from aioloader._base.context import IOStats, restore_io_context, update_io_context
from aioloader._base.work import (
    NAPS,
    STEP_TIMES,
    JobAbandoned,
    Progress,
    StepFigures,
    StepTimes,
    WorkPosition,
)


class Program(Protocol):
    """The code and data that turn a task into a result. Each worker has it from its start."""

    @property
    def reducers(self) -> Mapping[type, Callable[[Any], Any]]:
        """How to pickle results of these exact types, as in ``copyreg``."""

    @property
    def packs_late(self) -> bool:
        """Whether no task can change an earlier one's result, so that all may be packed at the end.

        One kind of work at a time keeps its code in the processor's caches.
        """

    def prepare(self) -> None:
        """Run once in a process that is not the caller's: a worker, or the one that forks them."""

    def start(self, worker: int, workers: int) -> None:
        """Run in each of our own workers, a process or a thread, before its first task."""

    def run_together(self, tasks: Sequence[Any], allocate: Allocate) -> list[Any]:
        """Run the first few tasks in one go where that is cheaper, or else none. Never raise."""

    def run(self, task: Any, allocate: Allocate, progress: Progress) -> Any:
        """Return a task's result. Arrays from ``allocate`` reach the caller without a copy."""


@dataclass(frozen=True)
class Failure:
    """Stands in place of the result of a task that raised ``error``."""

    error: BaseException
    detail: Any = None
    """Plain data that the program adds. It arrives whole, even where the error cannot."""


class JobResult(NamedTuple):
    """The results of a job's tasks, in order, and what it cost to get them."""

    results: list[Any]
    largest: int
    """The bytes of the largest result."""
    seconds: float
    io: IOStats
    worker_id: int = 0
    steps: tuple[StepFigures, ...] = ()


@dataclass
class WorkerLost(Exception):
    """A worker was lost before it had finished a job."""

    cause: str
    """Words that follow the worker's name, such as "was killed by SIGSEGV"."""
    place: WorkPosition | None = None
    """Where it was in this job, or ``None`` if the job is blameless."""
    timed_out: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerLost, (self.cause, self.place, self.timed_out)


class Backend(Protocol):
    """Runs jobs on workers. An engine calls ``warm``, ``load``, ``run`` many times, and ``close``.

    To give the workers another program, it calls ``unload``, and then starts again at ``warm``.
    These are called on the engine's thread. Those that block are called while its loop is stopped.
    """

    @property
    def size(self) -> int: ...

    @property
    def restarts(self) -> int: ...

    @property
    def elsewhere(self) -> bool:
        """Whether workers may be on other machines, so that each must fetch for itself."""

    @property
    def fork(self) -> Callable[[Program], None] | None:
        """What copies the caller for the workers, or ``None`` if they are not its forks.

        The consumer's thread calls it before ``load``, so that the workers have the handles that
        are bound to that thread. If nobody has, ``load`` forks the engine's thread.
        """

    def warm(self) -> None:
        """Begin to start the workers, while the data is still being opened."""

    async def load(self, program: Program) -> None:
        """Give the workers their program."""

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        """Run tasks in order on one worker, or raise ``WorkerLost``. Cancelling abandons them.

        With no ``worker_id``, the least busy worker gets them. A ``retry`` maps no files.
        """

    def unload(self) -> None:
        """End the workers that have a copy of the program, and wait for that."""

    def close(self) -> None:
        """End every worker, and wait for that."""


class Packer(Protocol):
    """Prepares a worker's results for their way to the caller."""

    @property
    def allocate(self) -> Allocate: ...

    def pack(self, result: Any) -> tuple[Any, int]:
        """Return the result as it travels, and its bytes."""

    def pack_alike(self, results: list[Any]) -> tuple[list[Any], int]:
        """Pack what ``run_together`` gave, and return the bytes of a large one among them."""


def perform(
    program: Program, job: int, tasks: Sequence[Any], packer: Packer, progress: Progress
) -> JobResult:
    """Run a job's tasks. One that fails does not stop the others."""
    started = time.perf_counter()
    io = IOStats()
    times = StepTimes()
    token = update_io_context(stats=io)
    times_token = STEP_TIMES.set(times)
    results: list[Any] = []
    largest = 0
    allocate = packer.allocate
    try:
        while len(results) < len(tasks):
            progress.begin(job, len(results))
            together = program.run_together(tasks[len(results) :], allocate)
            if not together:
                break
            packed, size = packer.pack_alike(together)
            results += packed
            largest = max(largest, size)
        finished = _run_each(program, job, tasks, len(results), allocate, progress)
        if program.packs_late:
            finished = list(finished)
        for result in finished:
            try:
                travelling, size = packer.pack(result)
            except Exception as error:
                travelling, size = packer.pack(Failure(error))
            results.append(travelling)
            largest = max(largest, size)
    except JobAbandoned:
        progress.rest()
        raise
    finally:
        STEP_TIMES.reset(times_token)
        restore_io_context(token)
    # Not in the finally: a worker that leaves by sys.exit must stay at the sample to blame.
    progress.rest()
    seconds = time.perf_counter() - started
    return JobResult(results, largest, seconds, io, 0, times.figures())


def _run_each(
    program: Program,
    job: int,
    tasks: Sequence[Any],
    first: int,
    allocate: Allocate,
    progress: Progress,
) -> Iterable[Any]:
    for number, task in enumerate(tasks[first:], first):
        progress.begin(job, number)
        try:
            result = program.run(task, allocate, progress)
        except Exception as error:
            result = Failure(error)
        yield result


class StallTimer:
    """Measures how long a worker has been at the same sample, since it last waited to retry."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._place: WorkPosition | None = None
        self._naps = 0
        self._since = 0.0

    def stalled_for(self) -> float:
        """Return the seconds since a call first saw the worker where it is now."""
        place, naps = self._progress.place, self._progress.cells[NAPS]
        now = time.monotonic()
        if place is None or place != self._place or naps != self._naps:
            self._place, self._naps, self._since = place, naps, now
        return now - self._since
