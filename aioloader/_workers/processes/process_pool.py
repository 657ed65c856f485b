"""The process pool, as the parent sees it. Linux only.

``ProcessPoolExecutor`` fails every task when one worker dies, cannot stop a hung task, and
outlives a killed parent. Here a worker's death costs only the jobs that it held.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aioloader._base.errors import WorkerError
from aioloader._base.mapping import memfd_create
from aioloader._base.processes import Channel
from aioloader._base.waiting import settle
from aioloader._base.work import CELL_BYTES, Progress
from aioloader._workers import logs
from aioloader._workers.backend import JobResult, Program, WorkerLost
from aioloader._workers.pickling import task_pickling
from aioloader._workers.pickling.result_pickling import unpack
from aioloader._workers.processes import deadlock, forkserver, output
from aioloader._workers.processes.arena import Arena, Slot
from aioloader._workers.processes.launch import Handle, Launcher
from aioloader._workers.processes.worker import (
    FINALIZE,
    HAS_FINALIZERS,
    LOG,
    OUTPUT,
    STARTED,
    progress_in,
)
from aioloader._workers.supervision import (
    MOST_STARTUP_FAILURES,
    Supervisor,
    WorkerState,
    describe_exit,
)

_GRACE_SECONDS = 1.0


@dataclass
class _Job:
    slot: Slot
    outcome: asyncio.Future[JobResult | BaseException]


class _Worker(WorkerState):
    """One worker process, with its socket and the jobs that it has been sent."""

    def __init__(self, channel: Channel, progress: Progress, replaces: WorkerState | None) -> None:
        super().__init__(progress, replaces)
        self.channel = channel
        self.jobs: dict[int, _Job] = {}
        self.has_finalizers = False
        self.deadlocked = False


class Pool:
    """A ``Backend`` of processes that return their batches in shared memory.

    It owns the fork server, and through it the workers. An ``arena`` that is passed in stays the
    caller's to close.
    """

    elsewhere = False

    def __init__(
        self, size: int, launcher: Launcher, *, timeout: float | None, arena: Arena | None = None
    ) -> None:
        self.size = size
        self.starting = True
        """Whether nothing has been heard from the workers yet, good or bad."""
        self._launcher = launcher
        self._supervisor = Supervisor(timeout)
        self._arena = arena
        self._closing = contextlib.ExitStack()
        self._handle: Handle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count(1)
        self._most_in_flight = 0
        self._forkservers_lost = 0
        """How often the fork server has died since a job was last finished."""
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    def warm(self) -> None:
        if self._arena is None:
            self._arena = self._closing.enter_context(contextlib.closing(Arena()))
        self._handle = self._launcher.launch()

    async def load(self, program: Program) -> None:
        self._loop = asyncio.get_running_loop()
        await self._launcher.prepare(program)
        self._start_workers()

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._supervisor.error is not None:
            raise self._supervisor.error
        assert self._arena is not None
        loads = [len(self._workers[one].jobs) for one in range(self.size)]
        if worker_id is None:
            worker_id = loads.index(min(loads))
        self._most_in_flight = max(self._most_in_flight, sum(loads) + 1)
        worker = self._workers[worker_id]
        slot = self._arena.take(worker_id, self._most_in_flight + 2)
        try:
            message = tasks, slot.offset, slot.memory.size, retry
            body = task_pickling.dump_pieces(message, for_fork=self._launcher.forks)
        except Exception as error:
            self._arena.give_back(slot)
            error.add_note("Keys and samples must be picklable to reach the workers.")
            raise
        number, job = next(self._numbers), _Job(slot, asyncio.get_running_loop().create_future())
        worker.jobs[number] = job
        worker.channel.send(number, body)
        if self._supervisor.timeout is not None:
            self._arm_watchdog()
        try:
            outcome = await job.outcome
        except asyncio.CancelledError:
            worker.progress.abandon(number)
            self._arm_watchdog()
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def unload(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        with contextlib.closing(self._launcher):
            try:
                self._let_samples_finish()
                self._finalize()
            finally:
                self._stop_forkserver()
        for worker in self._workers.values():
            self._fail_jobs(worker, "was stopped")
        self._workers.clear()
        self._watchdog, self._supervisor.error, self.starting = None, None, True

    def close(self) -> None:
        with self._closing:
            self.unload()

    def _let_samples_finish(self) -> None:
        """Wait a little for busy workers, whose death could leave a shared lock held for ever."""
        if "multiprocessing.synchronize" not in sys.modules:
            return
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers.values():
            worker.progress.abandon(sys.maxsize)
        for worker in self._workers.values():
            while worker.progress.place is not None and time.monotonic() < deadline:
                time.sleep(0.0005)

    def _finalize(self) -> None:
        """Let the workers that have finalizers run them, within a bounded time."""
        for worker in self._workers.values():
            worker.channel.poll()
        waiting = [worker for worker in self._workers.values() if worker.has_finalizers]
        for worker in waiting:
            worker.progress.abandon(sys.maxsize)
            worker.channel.send(FINALIZE, [])
        began = time.monotonic()
        while waiting:
            time.sleep(0.0005)
            for worker in waiting:
                worker.channel.poll()
            waited = time.monotonic() - began
            waiting = [
                one for one in waiting if one.has_finalizers and one.may_still_finalize(waited)
            ]

    def _start_workers(self) -> None:
        assert self._handle is not None
        self._launcher.load(self._handle)
        asyncio.get_running_loop().add_reader(self._handle.control.fileno(), self._read_forkserver)
        for worker_id in range(self.size):
            self._fork(worker_id)

    def _stop_forkserver(self) -> int:
        handle, self._handle = self._handle, None
        if handle is None:
            return 0
        if self._loop is not None:
            self._loop.remove_reader(handle.control.fileno())
        return handle.stop(gently=bool(self._workers))

    def _fork(self, worker_id: int) -> None:
        assert self._handle is not None
        assert self._arena is not None
        ours, theirs = socket.socketpair()
        with theirs, open(memfd_create("aioloader-progress"), "wb") as cells:
            cells.truncate(CELL_BYTES)
            progress = progress_in(cells.fileno())
            fds = theirs.fileno(), self._arena.fileno(), cells.fileno()
            self._handle.send(forkserver.FORK, worker_id, self.size, *fds)

        def hung_up() -> None:
            self._workers[worker_id].has_finalizers = False

        channel = Channel(ours, lambda job, body: self._on_message(worker_id, job, body), hung_up)
        self._workers[worker_id] = _Worker(channel, progress, self._workers.get(worker_id))

    def _on_message(self, worker_id: int, number: int, body: bytes) -> None:
        job = self._workers[worker_id].jobs.get(number)
        try:
            self._accept(worker_id, number, body)
        except Exception as error:  # Such as a lack of memory. The loop would only log it.
            if job is not None:
                settle(job.outcome, error)
            self._give_up(error)

    def _accept(self, worker_id: int, number: int, body: bytes) -> None:
        assert self._arena is not None
        worker = self._workers[worker_id]
        if number == LOG:
            logs.deliver(body)
            return
        if number == OUTPUT:
            output.deliver(body)
            return
        if number in (HAS_FINALIZERS, FINALIZE):
            worker.has_finalizers = number == HAS_FINALIZERS
            return
        if number == STARTED:
            worker.started, self.starting = True, False
            if body:
                self._give_up(unpack(pickle.loads(body)).error)
            return
        job, self._forkservers_lost = worker.jobs.pop(number), 0
        message = pickle.loads(body) if body and not job.outcome.done() else None
        if not isinstance(message, tuple):
            self._arena.give_back(job.slot)
            settle(job.outcome, unpack(message).error if message else WorkerLost("dropped the job"))
            return
        packed, used = message
        self._arena.expect(packed.largest * len(packed.results))
        memory = self._arena.lend(job.slot, used)
        results = [unpack(one, memory) for one in packed.results]
        job.outcome.set_result(packed._replace(results=results, worker_id=worker_id))

    def _read_forkserver(self) -> None:
        assert self._handle is not None
        try:
            message = self._handle.control.recv(forkserver.MESSAGE.size + deadlock.MOST_STACK_BYTES)
        except ConnectionError:
            message = b""
        try:
            if message:
                self._hear_forkserver(message)
                return
            cause = f"lost its parent process, which {describe_exit(self._stop_forkserver())}"
            self._forkservers_lost += any(worker.jobs for worker in self._workers.values())
            if self._forkservers_lost >= MOST_STARTUP_FAILURES:
                self._give_up(
                    WorkerError(
                        f"The pool {cause}, {MOST_STARTUP_FAILURES} times in a row. Check the "
                        "memory limit, or run with num_workers=0 to debug it."
                    )
                )
            for worker_id in range(self.size):
                self._on_exit(worker_id, cause, blameless=True)
            if self._supervisor.error is None:
                self._handle = self._launcher.launch()
                self._start_workers()
        except OSError as error:
            self._give_up(WorkerError(f"Cannot start a worker process: {error}"))

    def _hear_forkserver(self, message: bytes) -> None:
        verb, worker_id, code = forkserver.MESSAGE.unpack_from(message)
        if verb == forkserver.DEADLOCKED:
            self._on_deadlock(worker_id, message[forkserver.MESSAGE.size :])
        elif verb == forkserver.EXITED:
            deadlocked = self._workers[worker_id].deadlocked
            if self._on_exit(worker_id, "was deadlocked" if deadlocked else describe_exit(code)):
                self._fork(worker_id)

    def _on_deadlock(self, worker_id: int, stack: bytes) -> None:
        """Fail the job at hand, since any new worker would be a copy with the same fault."""
        worker = self._workers[worker_id]
        worker.deadlocked = True
        error = WorkerError(
            f"Worker {worker_id} is deadlocked: it waits for a lock or a thread, and nothing in "
            "its process can end that wait. A fork has none of the script's other threads, so "
            "their locks stay held and their pools do no work. Make the lock or the pool in "
            'worker_init_fn, or pass start_method="spawn" or "thread".\n'
            + stack.decode(errors="replace")
        )
        if (place := worker.progress.place) is None:
            self._give_up(error)
        elif place.job in worker.jobs:
            settle(worker.jobs[place.job].outcome, error)

    def _on_exit(self, worker_id: int, cause: str, *, blameless: bool = False) -> bool:
        """Fail a dead worker's jobs, and tell whether to replace it."""
        worker, self.starting = self._workers[worker_id], False
        worker.channel.poll()  # Its last log records may tell why.
        replace = self._supervisor.should_replace(worker_id, worker, cause)
        if self._supervisor.error is not None:
            self._give_up(self._supervisor.error)
        if blameless:
            worker.progress.rest()
        self._fail_jobs(worker, cause)
        return replace

    def _fail_jobs(self, worker: _Worker, cause: str) -> None:
        assert self._arena is not None
        worker.channel.close()
        worker.has_finalizers = False
        while worker.jobs:
            number, job = worker.jobs.popitem()
            self._arena.give_back(job.slot)
            settle(job.outcome, worker.loss_of(number, cause))

    def _give_up(self, error: BaseException) -> None:
        self._supervisor.give_up(error)
        for worker in self._workers.values():
            for job in worker.jobs.values():
                settle(job.outcome, self._supervisor.error)

    def _arm_watchdog(self) -> None:
        if self._watchdog is None:
            interval = self._supervisor.check_interval
            self._watchdog = asyncio.get_running_loop().call_later(interval, self._check_workers)

    def _check_workers(self) -> None:
        self._watchdog = None
        for worker_id, worker in self._workers.items():
            abandoned = {number for number, job in worker.jobs.items() if job.outcome.cancelled()}
            if self._handle and self._supervisor.should_kill(worker, abandoned.__contains__):
                self._handle.send(forkserver.KILL, worker_id)
            if abandoned or (worker.jobs and self._supervisor.timeout):
                self._arm_watchdog()
