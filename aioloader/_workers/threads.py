"""The backend for ``num_workers=0`` and ``start_method="thread"``: threads of the caller."""

import asyncio
import collections
import contextvars
import itertools
import operator
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, rough_size
from aioloader._base.context import IOStats, io_context
from aioloader._base.current_device import on_current_device
from aioloader._base.mapping import libc
from aioloader._base.processes import delaying_exit
from aioloader._base.waiting import post, settle
from aioloader._base.work import PROGRESS, GilYielder, JobAbandoned, Progress
from aioloader._workers.backend import Failure, JobResult, Program, StallTimer, WorkerLost, perform

_KEPT_HEAP_BYTES = 30 << 20
_SIZED_EVERY = 64
"""Of the results that were built together, one in this many is measured."""
_GRACE_SECONDS = 0.3
_EXIT_SECONDS = 1.0
"""How long Python's exit waits for a sample that nobody wants any more."""


class InPlace:
    """A ``Packer`` for results that stay in this process."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def pack(self, result: Any) -> tuple[Any, int]:
        return result, rough_size(result)

    def pack_alike(self, results: list[Any]) -> tuple[list[Any], int]:
        return results, max(map(rough_size, results[::_SIZED_EVERY]))


class _WorkerThread:
    """A thread that runs jobs. It cannot be killed, so a stuck one is left to end by itself.

    ``place`` is its id and the number of workers, or ``None`` if it only stands in for the caller.
    ``run`` calls a function with the consumer's GPU as the current one.
    """

    def __init__(self, place: tuple[int, int] | None, run: Callable[..., None]) -> None:
        self.progress = Progress()
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.pending: dict[int, asyncio.Future[Any]] = {}
        self.yielders: dict[bool, GilYielder] = collections.defaultdict(GilYielder)
        """Its yielder, by whether the pass is under ``async for``."""
        self._place = place
        self._started: Program | None = None
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(run, self._serve, asyncio.get_running_loop()),
            name="aioloader-build",
            daemon=True,
        )
        self.thread.start()

    def stop(self) -> None:
        self.progress.abandon(sys.maxsize)
        self.jobs.put(None)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        PROGRESS.set(self.progress)
        for program, number, tasks, outcome in iter(self.jobs.get, None):
            with delaying_exit(_EXIT_SECONDS):
                post(loop, settle, outcome, self._perform(program, number, tasks))
            del tasks, outcome  # Or this thread would keep a batch alive while it waits.

    def _perform(self, program: Program, number: int, tasks: Sequence[Any]) -> object:
        try:
            if self._place is not None and program is not self._started:
                program.start(*self._place)
                self._started = program
            return perform(program, number, tasks, InPlace(), self.progress)
        except JobAbandoned:
            # Cancelling a job abandons the earlier ones too, and those may still be awaited.
            return WorkerLost("dropped the job")
        except BaseException as error:
            # Raised in a task, SystemExit would stop the loop and CancelledError would vanish.
            return JobResult([Failure(error)] * len(tasks), 0, 0, IOStats())


class ThreadBackend:
    """A ``Backend`` of ``size`` threads, which share the program. Make it on the consumer's thread.

    With no size it has one that is not a worker, so that users' code need not be thread-safe.
    The threads outlive a program, since the dataset may have handles that are bound to them.
    """

    elsewhere = False
    fork = None
    _program: Program

    def __init__(self, size: int | None = None, *, timeout: float | None) -> None:
        self.size = size or 1
        self.restarts = 0
        self._has_workers = size is not None
        self._timeout = timeout
        self._call_on_device = on_current_device(operator.call)
        self._workers: list[_WorkerThread] = []
        self._numbers = itertools.count(1)

    def warm(self) -> None:
        """Keep glibc from returning each job's memory, only to fault it in again for the next.

        Once it has freed a block this large, it serves smaller ones from a heap that it keeps.
        """
        if sys.platform == "linux":  # Through NumPy, tracemalloc would report the block as a peak.
            libc().free(libc().malloc(_KEPT_HEAP_BYTES))

    async def load(self, program: Program) -> None:
        self._program = program
        for worker_id in range(len(self._workers), self.size):
            self._workers.append(self._new_worker(worker_id))

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if worker_id is None:
            loads = [len(one.pending) for one in self._workers]
            worker_id = loads.index(min(loads))
        worker = self._workers[worker_id]
        number = next(self._numbers)
        outcome = asyncio.get_running_loop().create_future()
        worker.pending[number] = outcome
        worker.progress.yielder = worker.yielders[io_context().async_consumer]
        worker.jobs.put((self._program, number, tasks, outcome))
        try:
            if self._timeout is not None:
                await self._enforce_timeout(worker_id, outcome, self._timeout)
            result: JobResult | BaseException = await outcome
        except asyncio.CancelledError:
            worker.progress.abandon(number)
            raise
        finally:
            del worker.pending[number]
        if isinstance(result, BaseException):
            raise result
        return result._replace(worker_id=worker_id) if worker_id else result

    def unload(self) -> None:
        """Do nothing, since no thread has a copy of the program."""

    def close(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.thread.join(max(0, deadline - time.monotonic()))

    def _new_worker(self, worker_id: int) -> _WorkerThread:
        place = (worker_id, self.size) if self._has_workers else None
        return _WorkerThread(place, self._call_on_device)

    async def _enforce_timeout(
        self, worker_id: int, outcome: asyncio.Future[Any], limit: float
    ) -> None:
        worker = self._workers[worker_id]
        stall = StallTimer(worker.progress)
        while not outcome.done():
            await asyncio.wait([outcome], timeout=limit / 8)
            if stall.stalled_for() >= limit and worker is self._workers[worker_id]:
                self._replace(worker_id)

    def _replace(self, worker_id: int) -> None:
        """Leave a stuck thread behind, fail its jobs, and start another in its place."""
        stuck = self._workers[worker_id]
        place = stuck.progress.place
        stuck.stop()
        self._workers[worker_id] = self._new_worker(worker_id)
        self.restarts += 1
        for number, outcome in stuck.pending.items():
            if place is not None and place.job == number:
                settle(outcome, WorkerLost("was left behind", place, timed_out=True))
            else:
                settle(outcome, WorkerLost("was left behind"))
