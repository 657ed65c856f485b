"""Building on any ``concurrent.futures.Executor``: threads, processes or a cluster.

``ExecutorBackend`` runs in the loader's process, and ``build`` on the executor's workers. An
executor cannot be told which worker to use, nor to set one up. So a worker that lacks the program
answers a job by asking for it, and the job is sent again with the program attached.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyio import to_thread

from aioloader._base.context import io_context, update_io_context
from aioloader._base.waiting import post, settle
from aioloader._base.work import Progress
from aioloader._workers.backend import JobResult, Program, StallTimer, WorkerLost, perform
from aioloader._workers.pickling import programs
from aioloader._workers.pickling.results import SlotPacker, unpack
from aioloader._workers.pickling.tasks import dump_tasks, load_tasks
from aioloader._workers.threads import InPlace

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
        return load_tasks(self._tasks) if isinstance(self._tasks, bytes) else self._tasks

    @functools.cached_property
    def _pickled(self) -> bytes:
        return self._tasks if isinstance(self._tasks, bytes) else dump_tasks(self._tasks)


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
        refusal = WorkerLost("outlived its loader") if is_owner else None
        return ExecutorReply(process, thread, refusal)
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
            program = programs.loads(payload.image)
            program.prepare()
            _received[program_id] = program
        _received.move_to_end(program_id)
        return _received[program_id]


def _evict(owner: str, living: set[ProgramId]) -> None:
    """Drop the programs that ``owner`` has closed, and all but the latest of other owners."""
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


class ExecutorBackend:
    """A ``Backend`` on an executor. Each of its processes asks for the program when it lacks it."""

    fork = None
    _program: Program

    def __init__(self, executor: Executor, size: int, *, timeout: float | None) -> None:
        self.size = size
        self.restarts = 0
        self.elsewhere = not (isinstance(executor, ThreadPoolExecutor) or _forks(executor))
        self._executor = executor
        self._timeout = timeout
        self._program_id = _new_program_id()
        self._image: bytes | None = None
        self._pickling = asyncio.Lock()
        self._deliveries: dict[str, asyncio.Event] = {}
        """For each worker that has asked for the program, the delivery that is on its way."""
        self._served: set[str] = set()
        """The processes that have received the program."""
        self._worker_ids: dict[tuple[str, int], int] = {}

    def warm(self) -> None:
        """Let an executor that forks do so now, before our other threads hold any lock."""
        if _forks(self._executor):
            self._executor.submit(int)

    async def load(self, program: Program) -> None:
        self._program = program
        OWNED[self._program_id] = program

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        job = Job(self._program_id, tasks, self._timeout, io_context().concurrency)
        while True:
            served = set(self._served)
            reply = await self._submit(job)
            # A worker's request is out of date if the program has reached it in the meantime.
            if reply.outcome is None and reply.process not in self._served - served:
                reply = await self._deliver(job, reply.process)
            if isinstance(reply.outcome, WorkerLost):
                raise reply.outcome
            if reply.outcome is not None:
                return self._received(reply, reply.outcome)

    def unload(self) -> None:
        self.close()
        self._program_id = _new_program_id()
        self._image = None
        self._served = set()

    def close(self) -> None:
        OWNED.pop(self._program_id, None)

    def _received(self, reply: ExecutorReply, job: JobResult) -> JobResult:
        """Unpack a job's results, and number the workers in the order that they first reply."""
        worker = (reply.process, reply.thread)
        job = job._replace(worker_id=self._worker_ids.setdefault(worker, len(self._worker_ids)))
        if reply.process == self._program_id.owner:
            return job
        return job._replace(results=[unpack(one) for one in job.results])

    async def _deliver(self, job: Job, process: str) -> ExecutorReply:
        """Submit a job with the program, unless another job is taking it to that worker.

        An executor cannot be told which worker to use, but the one that asked is idle.
        """
        if process in self._deliveries:
            await self._deliveries[process].wait()
            return ExecutorReply(process, 0, None)
        done = self._deliveries[process] = asyncio.Event()
        try:
            reply = await self._submit(job, await self._payload())
            self._served.add(reply.process)
            return reply
        finally:
            del self._deliveries[process]
            done.set()

    async def _payload(self) -> ProgramPayload:
        async with self._pickling:
            if self._image is None:
                self._image = await to_thread.run_sync(programs.dumps, self._program)
        return ProgramPayload(self._image, set(OWNED.copy()))

    async def _submit(self, job: Job, payload: ProgramPayload | None = None) -> ExecutorReply:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        # Dask takes calls with equal arguments for one, and would repeat its first result.
        future = self._executor.submit(build, job, payload, os.urandom(16).hex())
        future.add_done_callback(lambda _: post(loop, settle, done))
        try:
            await done
        except BaseException:
            future.cancel()
            raise
        if future.cancelled():
            raise RuntimeError("The executor cancelled a batch. Was it shut down?")
        return future.result()


def _new_program_id() -> ProgramId:
    return ProgramId(this_process(), os.urandom(8).hex())


def _forks(executor: Executor) -> bool:
    """Return whether the workers are forks of this process, and so on this machine."""
    context = getattr(executor, "_mp_context", None)
    return context is not None and context.get_start_method() == "fork"
