"""Building on any ``concurrent.futures.Executor``: threads, processes or a cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from anyio import to_thread

from aioloader._base.context import io_context
from aioloader._base.waiting import post, settle
from aioloader._workers import executor_worker
from aioloader._workers.backend import JobResult, Program, WorkerLost
from aioloader._workers.pickling import program_pickling
from aioloader._workers.pickling.result_pickling import unpack
from aioloader._workers.platform import default_size


class ExecutorBackend:
    """A ``Backend`` on an executor. Each of its processes asks for the program when it lacks it."""

    _program: Program

    def __init__(self, executor: Executor, size: int | None, *, timeout: float | None) -> None:
        self.size = size or getattr(executor, "_max_workers", None) or default_size()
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
        self._worker_ids: dict[tuple[str, int], int] = {}

    def warm(self) -> None:
        """Let an executor that forks do so now, before our other threads hold any lock."""
        if _forks(self._executor):
            self._executor.submit(int)

    async def load(self, program: Program) -> None:
        self._program = executor_worker.OWNED[self._program_id] = program

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        job = executor_worker.Job(self._program_id, tasks, self._timeout, io_context().concurrency)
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
        self._program_id, self._image, self._served = _new_program_id(), None, set()

    def close(self) -> None:
        executor_worker.OWNED.pop(self._program_id, None)

    def _received(self, reply: executor_worker.ExecutorReply, job: JobResult) -> JobResult:
        known = self._worker_ids
        job = job._replace(worker_id=known.setdefault((reply.process, reply.thread), len(known)))
        if reply.process == self._program_id.owner:
            return job
        return job._replace(results=[unpack(one) for one in job.results])

    async def _deliver(
        self, job: executor_worker.Job, process: str
    ) -> executor_worker.ExecutorReply:
        """Submit a job with the program, unless another job is taking it to that worker.

        An executor cannot be told which worker to use, but the one that asked is idle.
        """
        if (earlier := self._deliveries.get(process)) is not None:
            await earlier.wait()
            return executor_worker.ExecutorReply(process, 0, None)
        done = self._deliveries[process] = asyncio.Event()
        try:
            reply = await self._submit(job, await self._payload())
            self._served.add(reply.process)
            return reply
        finally:
            del self._deliveries[process]
            done.set()

    async def _payload(self) -> executor_worker.ProgramPayload:
        async with self._pickling:
            if self._image is None:
                self._image = await to_thread.run_sync(program_pickling.dumps, self._program)
        return executor_worker.ProgramPayload(self._image, set(executor_worker.OWNED.copy()))

    async def _submit(
        self, job: executor_worker.Job, payload: executor_worker.ProgramPayload | None = None
    ) -> executor_worker.ExecutorReply:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        # Dask takes calls with equal arguments for one, and would repeat its first result.
        future = self._executor.submit(executor_worker.build, job, payload, os.urandom(16).hex())
        future.add_done_callback(lambda _: post(loop, settle, done))
        try:
            await done
        except BaseException:
            future.cancel()
            raise
        if future.cancelled():
            raise RuntimeError("The executor cancelled a batch. Was it shut down?")
        return future.result()


def _new_program_id() -> executor_worker.ProgramId:
    return executor_worker.ProgramId(executor_worker.this_process(), os.urandom(8).hex())


def _forks(executor: Executor) -> bool:
    """Tell whether the workers are forks of this process, and so on this machine."""
    context = getattr(executor, "_mp_context", None)
    return context is not None and context.get_start_method() == "fork"
