"""What runs on a worker of somebody else's executor."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

from aioloader._base.context import update_io_context
from aioloader._base.progress import Progress
from aioloader._workers.backend import JobResult, Program, StallTimer, WorkerLost, perform
from aioloader._workers.pickling import program_pickling, task_pickling
from aioloader._workers.pickling.result_pickling import SlotPacker
from aioloader._workers.thread import InPlace

_MOST_KEPT = 8
"""Of other owners' programs, since nothing says when those are done with."""
_NONCE = os.urandom(8).hex()


class Name(NamedTuple):
    """Of one loader's program."""

    owner: str
    serial: str


OWNED: dict[Name, Program] = {}
"""The programs of this process's own open loaders."""
_received: OrderedDict[Name, Program] = OrderedDict()
_receiving = threading.Lock()


class Job:
    """Its tasks are pickled, our way, only if the executor sends it to another process."""

    def __init__(
        self, name: Name, tasks: Sequence[Any] | bytes, timeout: float | None, concurrency: int
    ) -> None:
        self.name = name
        self.timeout = timeout
        self.concurrency = concurrency
        self._tasks = tasks

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.name, self._pickled, self.timeout, self.concurrency)

    @property
    def tasks(self) -> Any:
        return task_pickling.loads(self._tasks) if isinstance(self._tasks, bytes) else self._tasks

    @functools.cached_property
    def _pickled(self) -> bytes:
        return self._tasks if isinstance(self._tasks, bytes) else task_pickling.dumps(self._tasks)


@dataclass
class ProgramPayload:
    image: bytes
    """The pickled program."""
    living: set[Name]
    """Its owner's programs that are still in use."""


@dataclass
class ExecutorReply:
    process: str
    thread: int
    outcome: JobResult | WorkerLost | None
    """``None`` asks for the program. Results from another process than its owner are packed."""


def this_process() -> str:
    """Name this process uniquely, across machines and forks."""
    return f"{_NONCE}-{os.getpid()}"


def build(job: Job, parcel: ProgramPayload | None, nonce: str) -> ExecutorReply:
    """Run a job, if its program is here or in the parcel."""
    process, thread = this_process(), threading.get_ident()
    at_home = job.name.owner == process
    program = OWNED.get(job.name) if at_home else _receive(job.name, parcel)
    if program is None:
        return ExecutorReply(
            process, thread, WorkerLost("outlived its loader") if at_home else None
        )
    progress = Progress()

    def run() -> JobResult:
        update_io_context(concurrency=job.concurrency)
        if at_home:
            return perform(program, 1, job.tasks, InPlace(), progress)
        with contextlib.closing(SlotPacker(program.reducers)) as packer:
            return perform(program, 1, job.tasks, packer, progress)

    def work() -> JobResult:
        return contextvars.copy_context().run(run)

    outcome = work() if job.timeout is None else _watched(work, progress, job.timeout)
    return ExecutorReply(process, thread, outcome)


def _receive(name: Name, parcel: ProgramPayload | None) -> Program | None:
    with _receiving:
        if name not in _received:
            if parcel is None:
                return None
            _make_room(name.owner, parcel.living)
            program = program_pickling.loads(parcel.image)
            program.prepare()
            _received[name] = program
        _received.move_to_end(name)
        return _received[name]


def _make_room(owner: str, living: set[Name]) -> None:
    closed = [name for name in _received if name.owner == owner and name not in living]
    stale = [name for name in _received if name.owner != owner][:-_MOST_KEPT]
    for name in closed + stale:
        del _received[name]


def _watched(
    work: Callable[[], JobResult], progress: Progress, limit: float
) -> JobResult | WorkerLost:
    """Time each sample where it is built, so that the executor's queue never counts.

    The worker is not ours to kill, so the work gets a thread that can be left behind.
    """
    result: futures.Future[JobResult] = futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="aioloader-build", daemon=True).start()
    watch = StallTimer(progress)
    while not futures.wait([result], limit / 8).done:
        if watch.stalled_for() >= limit:
            place = progress.place
            progress.abandon(sys.maxsize)
            return WorkerLost("was left behind", place, timed_out=True)
    return result.result()
