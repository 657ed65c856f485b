"""The backend for ``num_workers=0``: one thread of the caller's process."""

from __future__ import annotations

import collections
import contextvars
import itertools
import queue
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array
from aioloader._base.caller import post, settle
from aioloader._base.context import IOStats, io_context
from aioloader._base.deferred import asyncio
from aioloader._base.progress import PROGRESS, JobAbandoned, Progress
from aioloader._base.yielding import GilYielder
from aioloader._collate.tree import leaves
from aioloader._workers.backend import Failure, JobResult, Program, StallTimer, WorkerLost, perform

_GRACE_SECONDS = 0.3


def size_of(batch: Any, depth: int = 2) -> int:
    """Estimate the bytes that a batch holds, looking ``depth`` objects deep into other classes."""
    total = 0
    for leaf in leaves(batch):
        if isinstance(size := getattr(leaf, "nbytes", None), int):
            total += size
        elif isinstance(leaf, list | tuple):
            total += sum(map(sys.getsizeof, leaf))
        elif depth and isinstance(leaf, Mapping):
            total += size_of(dict(leaf), depth - 1)
        elif depth and type(fields := getattr(leaf, "__dict__", None)) is dict:
            total += size_of(fields, depth - 1)
        else:
            total += sys.getsizeof(leaf)
    return total


class InPlace:
    """A ``Packer`` for results that stay in this process."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def pack(self, result: Any) -> tuple[Any, int]:
        return result, size_of(result)


class _WorkerThread:
    """A thread that runs jobs. It cannot be killed, so a stuck one is left to end by itself."""

    def __init__(self, program: Program) -> None:
        self.progress = Progress()
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        run = contextvars.copy_context().run
        arguments = (self._serve, program, asyncio.get_running_loop())
        self.thread = threading.Thread(None, run, "aioloader-build", arguments, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.progress.abandon(sys.maxsize)
        self.jobs.put(None)

    def _serve(self, program: Program, loop: asyncio.AbstractEventLoop) -> None:
        PROGRESS.set(self.progress)
        for number, tasks, outcome in iter(self.jobs.get, None):
            try:
                post(
                    loop, settle, outcome, perform(program, number, tasks, InPlace(), self.progress)
                )
            except JobAbandoned:
                # Cancelling a job abandons the earlier ones too, and those may still be awaited.
                post(loop, settle, outcome, WorkerLost("dropped the job"))
            except BaseException as error:
                # Raised in a task, SystemExit would stop the loop and CancelledError would vanish.
                post(
                    loop, settle, outcome, JobResult([Failure(error)] * len(tasks), 0, 0, IOStats())
                )
            del tasks, outcome  # Or this thread would keep a batch alive while it waits.


class ThreadBackend:
    """A ``Backend`` of one thread, so that users' code need not be thread-safe."""

    size = 1
    elsewhere = False
    _program: Program

    def __init__(self, *, timeout: float | None) -> None:
        self.restarts = 0
        self._timeout = timeout
        self._worker: _WorkerThread | None = None
        self._numbers = itertools.count(1)
        self._yielders: dict[bool, GilYielder] = collections.defaultdict(GilYielder)
        """The worker's yielder, by whether the pass is under ``async for``."""
        self._pending: dict[int, asyncio.Future[Any]] = {}

    def warm(self) -> None:
        """Do nothing, since a thread starts at once."""

    async def load(self, program: Program) -> None:
        self._program = program
        self._worker = _WorkerThread(program)

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        worker, number = self._worker, next(self._numbers)
        assert worker is not None
        outcome = self._pending[number] = asyncio.get_running_loop().create_future()
        worker.progress.yielder = self._yielders[io_context().async_consumer]
        worker.jobs.put((number, tasks, outcome))
        try:
            if self._timeout is not None:
                await self._enforce_timeout(worker, outcome, self._timeout)
            result: JobResult | BaseException = await outcome
        except asyncio.CancelledError:
            worker.progress.abandon(number)
            raise
        finally:
            del self._pending[number]
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._worker.thread.join(_GRACE_SECONDS)

    async def _enforce_timeout(
        self, worker: _WorkerThread, outcome: asyncio.Future[Any], limit: float
    ) -> None:
        stall = StallTimer(worker.progress)
        while not outcome.done():
            await asyncio.wait([outcome], timeout=limit / 8)
            if stall.stalled_for() >= limit and worker is self._worker:
                self._replace(worker)

    def _replace(self, stuck: _WorkerThread) -> None:
        place = stuck.progress.place
        stuck.stop()
        self._worker = _WorkerThread(self._program)
        self.restarts += 1
        for number, outcome in self._pending.items():
            mine = place is not None and place.job == number
            settle(outcome, WorkerLost("was left behind", place if mine else None, timed_out=mine))
