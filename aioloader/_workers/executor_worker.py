"""The code that runs on the workers of a user's executor."""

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
from aioloader._base.work import Progress
from aioloader._workers.backend import JobResult, Program, StallTimer, WorkerLost, perform
from aioloader._workers.pickling import program_pickling, task_pickling
from aioloader._workers.pickling.result_pickling import SlotPacker
from aioloader._workers.thread import InPlace

_MOST_KEPT = 8
"""How many programs of other processes a worker keeps. It is not told when a loader closes."""
_NONCE = os.urandom(8).hex()


class ProgramId(NamedTuple):
    """Identifies one loader's program. ``owner`` names the loader's process."""

    owner: str
    serial: str


OWNED: dict[ProgramId, Program] = {}
"""The programs of this process's own open loaders."""
_received: OrderedDict[ProgramId, Program] = OrderedDict()
_receiving = threading.Lock()


class Job:
    """Some tasks of one program. They are pickled only if the job goes to another process."""

    def __init__(
        self,
        program_id: ProgramId,
        tasks: Sequence[Any] | bytes,
        timeout: float | None,
        concurrency: int,
    ) -> None:
        self.program_id = program_id
        self.timeout = timeout
        self.concurrency = concurrency
        self._tasks = tasks

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.program_id, self._pickled, self.timeout, self.concurrency)

    @property
    def tasks(self) -> Any:
        return task_pickling.loads(self._tasks) if isinstance(self._tasks, bytes) else self._tasks

    @functools.cached_property
    def _pickled(self) -> bytes:
        return self._tasks if isinstance(self._tasks, bytes) else task_pickling.dumps(self._tasks)


@dataclass
class ProgramPayload:
    """Goes with a job to a worker that has asked for the program."""

    image: bytes
    """The pickled program."""
    living: set[ProgramId]
    """Its owner's programs that are still in use."""


@dataclass
class ExecutorReply:
    """What comes back for a job, and which worker took it."""

    process: str
    thread: int
    outcome: JobResult | WorkerLost | None
    """``None`` asks for the program. Results from another process than its owner are packed."""


def this_process() -> str:
    """Name this process uniquely, across machines and forks."""
    return f"{_NONCE}-{os.getpid()}"


def build(job: Job, payload: ProgramPayload | None, nonce: str) -> ExecutorReply:
    """Run a job, if its program is here or in the payload. ``nonce`` makes each call unique."""
    process, thread = this_process(), threading.get_ident()
    is_owner = job.program_id.owner == process
    program = OWNED.get(job.program_id) if is_owner else _receive(job.program_id, payload)
    if program is None:
        return ExecutorReply(
            process, thread, WorkerLost("outlived its loader") if is_owner else None
        )
    progress = Progress()

    def run() -> JobResult:
        update_io_context(concurrency=job.concurrency)
        if is_owner:
            return perform(program, 1, job.tasks, InPlace(), progress)
        with contextlib.closing(SlotPacker(program.reducers)) as packer:
            return perform(program, 1, job.tasks, packer, progress)

    def work() -> JobResult:
        return contextvars.copy_context().run(run)

    outcome = work() if job.timeout is None else _with_timeout(work, progress, job.timeout)
    return ExecutorReply(process, thread, outcome)


def _receive(program_id: ProgramId, payload: ProgramPayload | None) -> Program | None:
    with _receiving:
        if program_id not in _received:
            if payload is None:
                return None
            _evict(program_id.owner, payload.living)
            program = program_pickling.loads(payload.image)
            program.prepare()
            _received[program_id] = program
        _received.move_to_end(program_id)
        return _received[program_id]


def _evict(owner: str, living: set[ProgramId]) -> None:
    closed = [
        program_id
        for program_id in _received
        if program_id.owner == owner and program_id not in living
    ]
    stale = [program_id for program_id in _received if program_id.owner != owner][:-_MOST_KEPT]
    for program_id in closed + stale:
        del _received[program_id]


def _with_timeout(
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
    stall = StallTimer(progress)
    while not futures.wait([result], limit / 8).done:
        if stall.stalled_for() >= limit:
            place = progress.place
            progress.abandon(sys.maxsize)
            return WorkerLost("was left behind", place, timed_out=True)
    return result.result()
