"""The process pool, as the parent sees it. Linux only.

``ProcessPoolExecutor`` fails every task when one worker dies, cannot stop a hung task, and
outlives a killed parent. Here a worker's death costs only the jobs that it held.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import pickle
import signal
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader._base.arrays import keep_freed_heap
from aioloader._base.caller import settle
from aioloader._base.channel import Channel
from aioloader._base.deferred import asyncio
from aioloader._base.errors import WorkerError
from aioloader._base.mapping import memfd_create
from aioloader._base.progress import CELL_BYTES, Progress, WorkPosition
from aioloader._workers import lifecycle, logs
from aioloader._workers.backend import JobResult, Program, StallTimer, WorkerLost
from aioloader._workers.pickling import task_pickling
from aioloader._workers.pickling.result_pickling import unpack
from aioloader._workers.pool import forkserver
from aioloader._workers.pool.arena import Arena, Slot
from aioloader._workers.pool.launch import Handle, Launcher
from aioloader._workers.pool.worker import FINALIZE, HAS_FINALIZERS, LOG, STARTED, progress_in

logger = logging.getLogger("aioloader")

_MOST_STARTUP_FAILURES = 5
_ABANDONED_SECONDS = 2.0
"""How long a sample that nobody wants any more may keep its worker."""


@dataclass
class _Job:
    slot: Slot
    outcome: asyncio.Future[JobResult | BaseException]


@dataclass
class _Worker:
    """One life of one member of the pool."""

    channel: Channel
    progress: Progress
    watch: StallTimer
    startup_failures: int
    jobs: dict[int, _Job] = field(default_factory=dict)
    started: bool = False
    has_finalizers: bool = False
    timed_out: WorkPosition | None = None
    """Where it was when it was killed for being stuck."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    return f"was killed by {name}" + (" (out of memory?)" if name == "SIGKILL" else "")


class Pool:
    """A ``Backend`` of processes. An ``arena`` that is passed in stays the caller's to close."""

    elsewhere = False

    def __init__(
        self, size: int, launcher: Launcher, *, timeout: float | None, arena: Arena | None = None
    ) -> None:
        self.size = size
        self.restarts = 0
        self._launcher = launcher
        self._timeout = timeout
        self._arena = arena
        self._closing = contextlib.ExitStack()
        self._closing.callback(launcher.close)
        self._handle: Handle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._workers: dict[int, _Worker] = {}
        self._numbers = itertools.count(1)
        self._most_in_flight = 0
        self._templates_lost = 0
        """Since a job was last finished."""
        self._broken: BaseException | None = None
        self._watchdog: asyncio.TimerHandle | None = None

    def warm(self) -> None:
        if self._arena is None:
            self._arena = self._closing.enter_context(contextlib.closing(Arena()))
        self._handle = self._launcher.launch()
        keep_freed_heap()

    async def load(self, program: Program) -> None:
        self._loop = asyncio.get_running_loop()
        await self._launcher.prepare(program)
        self._populate()

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._broken is not None:
            raise self._broken
        assert self._arena is not None
        loads = [len(self._workers[one].jobs) for one in range(self.size)]
        if worker_id is None:
            worker_id = loads.index(min(loads))
        self._most_in_flight = max(self._most_in_flight, sum(loads) + 1)
        worker, slot = (
            self._workers[worker_id],
            self._arena.take(worker_id, self._most_in_flight + 2),
        )
        try:
            body = task_pickling.dump_pieces((tasks, slot.offset, slot.memory.size, retry))
        except Exception as error:
            self._arena.give_back(slot)
            error.add_note("Keys and samples must be picklable to reach the workers.")
            raise
        number, job = next(self._numbers), _Job(slot, asyncio.get_running_loop().create_future())
        worker.jobs[number] = job
        worker.channel.send(number, body)
        if self._timeout is not None:
            self._keep_watch()
        try:
            outcome = await job.outcome
        except asyncio.CancelledError:
            worker.progress.abandon(number)
            self._keep_watch()
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome.after_warning()

    def wait_until_idle(self, seconds: float) -> None:
        """Block, for this long at most, while a worker is in the middle of a task."""
        deadline = time.monotonic() + seconds
        for worker in self._workers.values():
            while worker.progress.place is not None and time.monotonic() < deadline:
                time.sleep(0.0005)

    def close(self) -> None:
        with self._closing:
            if self._watchdog is not None:
                self._watchdog.cancel()
            try:
                self._finalize()
            finally:
                self._stop_template()
            for worker in self._workers.values():
                self._fail_jobs(worker, "was stopped")
            self._workers.clear()

    def _finalize(self) -> None:
        """Let the workers that have finalizers run them, within a bounded time."""
        for worker in self._workers.values():
            worker.channel.poll()
        waiting = [worker for worker in self._workers.values() if worker.has_finalizers]
        for worker in waiting:
            worker.progress.abandon(sys.maxsize)
            worker.channel.send(FINALIZE, [])
        began = time.monotonic()
        while waiting and (waited := time.monotonic() - began) < lifecycle.FINALIZER_SECONDS:
            time.sleep(0.0005)
            for worker in waiting:
                worker.channel.poll()
            patient = waited < lifecycle.SAMPLE_SECONDS
            waiting = [
                one for one in waiting if one.has_finalizers and (patient or not one.progress.place)
            ]

    def _populate(self) -> None:
        assert self._handle is not None
        self._launcher.load(self._handle)
        asyncio.get_running_loop().add_reader(self._handle.control.fileno(), self._hear_template)
        for worker_id in range(self.size):
            self._fork(worker_id)

    def _stop_template(self) -> int:
        handle, self._handle = self._handle, None
        if handle is None:
            return 0
        if self._loop is not None:
            self._loop.remove_reader(handle.control.fileno())
        return handle.stop(gently=bool(self._workers))

    def _fork(self, worker_id: int) -> None:
        assert self._handle is not None
        assert self._arena is not None
        last = self._workers.get(worker_id)
        startup_failures = 0 if last is None or last.started else last.startup_failures + 1
        ours, theirs = socket.socketpair()
        with theirs, open(memfd_create("aioloader-progress"), "wb") as cells:
            cells.truncate(CELL_BYTES)
            progress = progress_in(cells.fileno())
            fds = theirs.fileno(), self._arena.fileno(), cells.fileno()
            self._handle.send(forkserver.FORK, worker_id, self.size, *fds)

        def hung_up() -> None:
            self._workers[worker_id].has_finalizers = False

        channel = Channel(ours, lambda job, body: self._hear_worker(worker_id, job, body), hung_up)
        self._workers[worker_id] = _Worker(
            channel, progress, StallTimer(progress), startup_failures
        )

    def _hear_worker(self, worker_id: int, number: int, body: bytes) -> None:
        job = self._workers[worker_id].jobs.get(number)
        try:
            self._accept(worker_id, number, body)
        except Exception as error:  # Such as a lack of memory. The loop would only log it.
            if job is not None:
                settle(job.outcome, error)
            self._break(error)

    def _accept(self, worker_id: int, number: int, body: bytes) -> None:
        assert self._arena is not None
        worker = self._workers[worker_id]
        if number == LOG:
            logs.deliver(body)
            return
        if number in (HAS_FINALIZERS, FINALIZE):
            worker.has_finalizers = number == HAS_FINALIZERS
            return
        if number == STARTED:
            worker.started = True
            if body:
                self._break(unpack(pickle.loads(body)).error)
            return
        job, self._templates_lost = worker.jobs.pop(number), 0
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

    def _hear_template(self) -> None:
        assert self._handle is not None
        try:
            message = self._handle.control.recv(forkserver.MESSAGE.size)
        except ConnectionError:
            message = b""
        try:
            if message:
                _, worker_id, code = forkserver.MESSAGE.unpack(message)
                self._on_exit(worker_id, describe_exit(code))
                if self._broken is None:
                    self._fork(worker_id)
                return
            cause = f"lost its parent process, which {describe_exit(self._stop_template())}"
            self._templates_lost += any(worker.jobs for worker in self._workers.values())
            if self._templates_lost >= _MOST_STARTUP_FAILURES:
                advice = "Check the memory limit, or run with num_workers=0 to debug it."
                self._break(
                    WorkerError(
                        f"The pool {cause}, {_MOST_STARTUP_FAILURES} times in a row. {advice}"
                    )
                )
            for worker_id in range(self.size):
                self._on_exit(worker_id, cause, blameless=True)
            if self._broken is None:
                self._handle = self._launcher.launch()
                self._populate()
        except OSError as error:
            self._break(WorkerError(f"Cannot start a worker process: {error}"))

    def _on_exit(self, worker_id: int, cause: str, *, blameless: bool = False) -> None:
        worker = self._workers[worker_id]
        worker.channel.poll()  # Its last log records may tell why.
        # The news of its death can overtake the news that it had started.
        worker.started |= worker.progress.place is not None
        if not worker.started and worker.startup_failures + 1 >= _MOST_STARTUP_FAILURES:
            self._break(
                WorkerError(
                    f"Worker {worker_id} {cause} while starting, {_MOST_STARTUP_FAILURES} times "
                    "in a row. Check worker_init_fn and the dataset's imports, or pass "
                    "num_workers=0."
                )
            )
        if blameless:
            worker.progress.rest()
        self._fail_jobs(worker, cause)
        if self._broken is None:
            self.restarts += 1
            logger.warning("Worker %d %s. Starting another.", worker_id, cause)

    def _fail_jobs(self, worker: _Worker, cause: str) -> None:
        assert self._arena is not None
        worker.channel.close()
        worker.has_finalizers = False
        place = worker.progress.place
        while worker.jobs:
            number, job = worker.jobs.popitem()
            self._arena.give_back(job.slot)
            mine = place is not None and place.job == number
            if worker.timed_out is None:
                settle(job.outcome, WorkerLost(cause, place if mine else None))
            else:
                stuck = mine and place == worker.timed_out
                settle(job.outcome, WorkerLost(cause, place if stuck else None, timed_out=stuck))

    def _break(self, error: BaseException) -> None:
        self._broken = self._broken or error
        for worker in self._workers.values():
            for job in worker.jobs.values():
                settle(job.outcome, self._broken)

    def _keep_watch(self) -> None:
        if self._watchdog is None:
            interval = min(self._timeout or _ABANDONED_SECONDS, _ABANDONED_SECONDS) / 8
            self._watchdog = asyncio.get_running_loop().call_later(interval, self._check_workers)

    def _check_workers(self) -> None:
        self._watchdog = None
        for worker_id, worker in self._workers.items():
            place, stalled = worker.progress.place, worker.watch.stalled_for()
            job = None if place is None else worker.jobs.get(place.job)
            limit = _ABANDONED_SECONDS if job and job.outcome.cancelled() else self._timeout
            if limit and stalled >= limit and self._handle and worker.timed_out is None:
                worker.timed_out = place
                self._handle.send(forkserver.KILL, worker_id)
            if any(self._timeout or one.outcome.cancelled() for one in worker.jobs.values()):
                self._keep_watch()
