"""The process pool, as the caller sees it.

``ProcessPoolExecutor`` fails every task when one worker dies, cannot stop a hung task, and
outlives a killed parent. Here a worker's death costs only the jobs that it held.

The pool decides which worker gets a job, and when a worker is killed, replaced or given up on. It
leaves the making of processes to a ``Launcher``, and the moving of bytes to a ``Transport``.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aioloader._base.errors import WorkerError, mark_unsendable
from aioloader._base.waiting import settle
from aioloader._base.work import Progress, WorkPosition
from aioloader._workers.backend import JobResult, Program, StallTimer, WorkerLost
from aioloader._workers.pickling.results import unpack
from aioloader._workers.pickling.tasks import dump_pieces
from aioloader._workers.processes.arena import Slot
from aioloader._workers.processes.output import deliver_log, deliver_output
from aioloader._workers.processes.worker import FINALIZE, HAS_FINALIZERS, LOG, OUTPUT, STARTED

logger = logging.getLogger("aioloader")

SAMPLE_SECONDS = 1.0
"""At a close, how long a worker may take to finish its sample, if anything depends on that."""
FINALIZER_SECONDS = 5.0
"""How long its finalizers may then take."""
_ABANDONED_SECONDS = 2.0
"""How long a sample that nobody wants any more may keep its worker."""
_MOST_STARTUP_FAILURES = 5
_POLL_SECONDS = 0.0005


class Connection(Protocol):
    """The pool's end of its link to one worker. No method waits for the worker."""

    progress: Progress
    """Shared with the worker, and still readable after its death."""

    def send(self, job: int, body: Sequence[bytes]) -> None: ...

    def poll(self) -> None:
        """Pass on the messages that have arrived, even while the loop is stopped."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Carries jobs to the workers, and their results back."""

    def connect(
        self, receive: Callable[[int, bytes], None], hung_up: Callable[[], None]
    ) -> Connection:
        """Make the link to a worker that is about to start."""

    def take(self, worker_id: int, spare: int) -> Slot | None:
        """Return shared memory for a job's results, or ``None`` if they travel in the reply."""

    def close(self) -> None: ...


class Launcher(Protocol):
    """Starts and ends worker processes, and gets the program to them.

    It reports each worker's end to the pool's ``on_*`` methods, on the loader's loop.
    """

    @property
    def fork(self) -> Callable[[Program], None] | None:
        """As ``Backend.fork``."""

    def warm(self) -> None:
        """Start whatever can be started without the program."""

    async def prepare(self, program: Program) -> None:
        """Take the snapshot of the program that every worker will run, replacements included."""

    def begin(self, pool: "ProcessPool") -> None:
        """Get ready to start workers: after ``prepare``, and again after ``on_all_lost``."""

    def start_worker(self, worker_id: int, size: int, connection: Any) -> None:
        """Start a worker at the far end of a connection from this launcher's kind of transport."""

    def kill(self, worker_id: int) -> None: ...

    def unload(self) -> None:
        """End every process, wait for that, and drop the snapshot. Another may be taken."""

    def close(self) -> None:
        """Refuse to start any more processes. It is called after ``unload``."""


def describe_exit(code: int) -> str:
    """Put a process's return code into words that follow its name."""
    if code >= 0:
        return f"exited with code {code}"
    names = {one.value: one.name for one in signal.Signals}
    name = names.get(-code, f"signal {-code}")
    if name == "SIGKILL":
        return "was killed by SIGKILL (out of memory?)"
    return f"was killed by {name}"


@dataclass
class _Job:
    slot: Slot | None
    outcome: asyncio.Future[JobResult | BaseException]

    def free_slot(self) -> None:
        if self.slot is not None:
            self.slot.arena.give_back(self.slot)


class _Worker:
    """What the pool knows of one worker process. Its replacement gets a new record."""

    def __init__(self, connection: Connection, replaces: "_Worker | None") -> None:
        self.connection = connection
        self.progress = connection.progress
        self.stall = StallTimer(self.progress)
        self.jobs: dict[int, _Job] = {}
        """The jobs that it was sent and has not answered, abandoned ones included."""
        self.started = False
        self.has_finalizers = False
        self.deadlocked = False
        self.killed_at: WorkPosition | None = None
        """Where it was when it was killed for being stuck."""
        self.attempt = 1
        """Counts the processes in a row that have tried to start under this worker's id."""
        if replaces is not None and not replaces.started:
            self.attempt = replaces.attempt + 1

    def loss_of(self, job: int, cause: str) -> WorkerLost:
        """Return what a job of this dead worker raises. Only the job at hand takes the blame."""
        place = self.progress.place
        if place is None or place.job != job:
            return WorkerLost(cause)
        if self.killed_at is None:
            return WorkerLost(cause, place)
        if self.killed_at != place:  # It moved on to an innocent sample just before the kill.
            return WorkerLost(cause)
        return WorkerLost(cause, place, timed_out=True)

    def is_still_finalizing(self, waited: float) -> bool:
        """Return whether a pool that began to close ``waited`` seconds ago should wait for it."""
        if self.progress.place is not None:
            return self.has_finalizers and waited < SAMPLE_SECONDS
        return self.has_finalizers and waited < FINALIZER_SECONDS


class ProcessPool:
    """A ``Backend`` of ``size`` processes. Only ``fork`` may be called off the engine's thread.

    It has no workers until ``load``, and none again after ``unload``. In between, a worker that
    dies is replaced. If workers cannot start, the pool gives up, and every job raises the reason.

    It owns the launcher. It owns the transport too, unless the caller ``keeps_transport``.
    """

    elsewhere = False

    def __init__(
        self,
        size: int,
        launcher: Launcher,
        transport: Transport,
        *,
        timeout: float | None,
        keeps_transport: bool = False,
    ) -> None:
        self.size = size
        self.restarts = 0
        self.fork = launcher.fork
        self._launcher = launcher
        self._transport = transport
        self._keeps_transport = keeps_transport
        self._timeout = timeout
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count(1)
        self._most_in_flight = 0
        self._total_losses = 0
        """How often all workers have been lost at once since a job was last finished."""
        self._error: BaseException | None = None
        """Why the pool has given up."""
        self._watchdog: asyncio.TimerHandle | None = None

    def warm(self) -> None:
        self._launcher.warm()

    async def load(self, program: Program) -> None:
        await self._launcher.prepare(program)
        self._start_workers()

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._error is not None:
            raise self._error
        loads = [len(self._workers[one].jobs) for one in range(self.size)]
        if worker_id is None:
            worker_id = loads.index(min(loads))
        self._most_in_flight = max(self._most_in_flight, sum(loads) + 1)
        worker = self._workers[worker_id]
        slot = self._transport.take(worker_id, self._most_in_flight + 2)
        job = _Job(slot, asyncio.get_running_loop().create_future())
        try:
            span = None if slot is None else (slot.offset, slot.memory.size)
            body = dump_pieces((tasks, span, retry), for_fork=self.fork is not None)
        except Exception as error:
            job.free_slot()
            error.add_note("Keys and samples must be picklable to reach the workers.")
            mark_unsendable(error)
            raise
        number = next(self._numbers)
        worker.jobs[number] = job
        worker.connection.send(number, body)
        if self._timeout is not None:
            self._arm_watchdog()
        try:
            outcome = await job.outcome
        except asyncio.CancelledError:
            # The job stays on record, since the worker may write to its slot until it answers.
            worker.progress.abandon(number)
            self._arm_watchdog()
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def unload(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        try:
            self._let_samples_finish()
            self._let_finalizers_run()
        finally:
            self._launcher.unload()
        for worker in self._workers.values():
            self._fail_jobs(worker, "was stopped")
        self._workers.clear()
        self._watchdog = None
        self._error = None

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if not self._keeps_transport:
                stack.callback(self._transport.close)
            stack.callback(self._launcher.close)
            self.unload()

    # Starting and ending workers.

    def _start_workers(self) -> None:
        self._launcher.begin(self)
        for worker_id in range(self.size):
            self._start_worker(worker_id)

    def _start_worker(self, worker_id: int) -> None:
        def hung_up() -> None:
            worker.has_finalizers = False  # So a close does not wait for a dead worker's.

        receive = functools.partial(self._on_message, worker_id)
        connection = self._transport.connect(receive, hung_up)
        worker = _Worker(connection, replaces=self._workers.get(worker_id))
        self._workers[worker_id] = worker
        self._launcher.start_worker(worker_id, self.size, connection)

    def _let_samples_finish(self) -> None:
        """Wait a little for busy workers, whose death could leave a shared lock held for ever."""
        if "multiprocessing.synchronize" not in sys.modules:  # Then there is no such lock.
            return
        deadline = time.monotonic() + SAMPLE_SECONDS
        for worker in self._workers.values():
            worker.progress.abandon(sys.maxsize)
        for worker in self._workers.values():
            while worker.progress.place is not None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def _let_finalizers_run(self) -> None:
        """Let the workers that have finalizers run them, within a bounded time."""
        for worker in self._workers.values():
            worker.connection.poll()
        waiting = [worker for worker in self._workers.values() if worker.has_finalizers]
        for worker in waiting:
            worker.progress.abandon(sys.maxsize)
            worker.connection.send(FINALIZE, [])
        began = time.monotonic()
        while waiting:
            time.sleep(_POLL_SECONDS)
            for worker in waiting:
                worker.connection.poll()
            waited = time.monotonic() - began
            waiting = [worker for worker in waiting if worker.is_still_finalizing(waited)]

    # What workers send.

    def _on_message(self, worker_id: int, number: int, body: bytes) -> None:
        worker = self._workers[worker_id]
        job = worker.jobs.pop(number, None)
        try:
            if job is None:
                self._on_notice(worker, number, body)
            else:
                self._on_reply(worker_id, job, body)
        except Exception as error:  # Such as a lack of memory. The loop would only log it.
            if job is not None:
                settle(job.outcome, error)
            self._give_up(error)

    def _on_notice(self, worker: _Worker, kind: int, body: bytes) -> None:
        if kind == LOG:
            deliver_log(body)
        elif kind == OUTPUT:
            deliver_output(body)
        elif kind == HAS_FINALIZERS:
            worker.has_finalizers = True
        elif kind == FINALIZE:
            worker.has_finalizers = False
        elif kind == STARTED:
            worker.started = True
            if body:
                self._give_up(unpack(pickle.loads(body)).error)

    def _on_reply(self, worker_id: int, job: _Job, body: bytes) -> None:
        """Settle a job. ``worker.serve`` describes the three kinds of reply."""
        self._total_losses = 0
        if not body or job.outcome.done():
            job.free_slot()
            settle(job.outcome, WorkerLost("dropped the job"))
            return
        packed, used = pickle.loads(body)
        if not isinstance(packed, JobResult):
            job.free_slot()
            settle(job.outcome, unpack(packed).error)
            return
        memory = None
        if job.slot is not None:
            job.slot.arena.expect(packed.largest * len(packed.results))
            memory = job.slot.arena.lend(job.slot, used)
        results = [unpack(one, memory) for one in packed.results]
        job.outcome.set_result(packed._replace(results=results, worker_id=worker_id))

    # What the launcher reports.

    def on_exit(self, worker_id: int, code: int) -> None:
        """Fail the jobs of a worker that has ended, and start another."""
        deadlocked = self._workers[worker_id].deadlocked
        self._bury(worker_id, "was deadlocked" if deadlocked else describe_exit(code))
        if self._error is None:
            with self._giving_up_on_refusal():
                self._start_worker(worker_id)

    def on_all_lost(self, code: int) -> None:
        """Start all workers again, since the fork server has ended and taken them with it."""
        cause = f"lost its parent process, which {describe_exit(code)}"
        if any(worker.jobs for worker in self._workers.values()):
            self._total_losses += 1
        if self._total_losses >= _MOST_STARTUP_FAILURES:
            self._give_up(
                WorkerError(
                    f"The pool {cause}, {_MOST_STARTUP_FAILURES} times in a row. Check the "
                    "memory limit, or run with num_workers=0 to debug it."
                )
            )
        for worker_id in range(self.size):
            self._bury(worker_id, cause, blameless=True)
        if self._error is None:
            with self._giving_up_on_refusal():
                self._start_workers()

    def on_deadlock(self, worker_id: int, stack: str) -> None:
        """Fail the job at hand, since any new worker would be a copy with the same fault."""
        worker = self._workers[worker_id]
        worker.deadlocked = True
        error = WorkerError(
            f"Worker {worker_id} is deadlocked: it waits for a lock or a thread, and nothing in "
            "its process can end that wait. A fork has none of the script's other threads, so "
            "their locks stay held and their pools do no work. Make the lock or the pool in "
            f'worker_init_fn, or pass start_method="spawn" or "thread".\n{stack}'
        )
        place = worker.progress.place
        if place is None:  # It was still starting.
            self._give_up(error)
        elif place.job in worker.jobs:
            settle(worker.jobs[place.job].outcome, error)

    def _bury(self, worker_id: int, cause: str, *, blameless: bool = False) -> None:
        """Fail a dead worker's jobs, and give up if workers keep dying as they start."""
        worker = self._workers[worker_id]
        worker.connection.poll()  # Its last log records may tell why it died.
        if worker.progress.place is not None:
            worker.started = True  # The news of its death has overtaken that of its start.
        if not worker.started and worker.attempt >= _MOST_STARTUP_FAILURES:
            self._give_up(
                WorkerError(
                    f"Worker {worker_id} {cause} while starting, {worker.attempt} times in a row. "
                    "Check worker_init_fn and the dataset's imports, or pass num_workers=0."
                )
            )
        if self._error is None:
            self.restarts += 1
            logger.warning("Worker %d %s. Starting another.", worker_id, cause)
        if blameless:
            worker.progress.rest()
        self._fail_jobs(worker, cause)

    def _fail_jobs(self, worker: _Worker, cause: str) -> None:
        worker.connection.close()
        worker.has_finalizers = False
        while worker.jobs:
            number, job = worker.jobs.popitem()
            job.free_slot()
            settle(job.outcome, worker.loss_of(number, cause))

    @contextlib.contextmanager
    def _giving_up_on_refusal(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._give_up(WorkerError(f"Cannot start a worker process: {error}"))

    def _give_up(self, error: BaseException) -> None:
        """Fail every job, now and later, with the first error that was given."""
        if self._error is None:
            self._error = error
        for worker in self._workers.values():
            for job in worker.jobs.values():
                settle(job.outcome, self._error)

    # Killing workers that are stuck. The timer runs only while some job has a time limit.

    def _arm_watchdog(self) -> None:
        if self._watchdog is None:
            interval = min(self._timeout or _ABANDONED_SECONDS, _ABANDONED_SECONDS) / 8
            self._watchdog = asyncio.get_running_loop().call_later(interval, self._check_workers)

    def _check_workers(self) -> None:
        self._watchdog = None
        for worker_id, worker in self._workers.items():
            abandoned = {number for number, job in worker.jobs.items() if job.outcome.cancelled()}
            place = worker.progress.place
            stalled = worker.stall.stalled_for()
            if place is not None and worker.killed_at is None:
                limit = _ABANDONED_SECONDS if place.job in abandoned else self._timeout
                if limit and stalled >= limit:
                    worker.killed_at = place
                    self._launcher.kill(worker_id)
            if abandoned or (worker.jobs and self._timeout):
                self._arm_watchdog()
