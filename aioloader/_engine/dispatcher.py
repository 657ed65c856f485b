"""The build and deliver stages: tasks go to the workers, and results come back in order."""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeAlias

from anyio import to_thread

from aioloader._base.waiting import Notifier, task_group
from aioloader._data.keys import Keys
from aioloader._engine.queues import OutputQueue
from aioloader._engine.recovery import Recovery, RetryPolicy
from aioloader._engine.stats.collector import StatsCollector
from aioloader._engine.tasks import BuiltBatch, PlannedBatch, Task
from aioloader._engine.tuning import PrefetchTuner
from aioloader._storage.cache.decoded import LostEntryError, read_after_loss
from aioloader._workers import Backend, Failure, JobResult

Hold: TypeAlias = Callable[[Keys], AbstractAsyncContextManager[object]]


class _Submitted(NamedTuple):
    number: int
    planned: PlannedBatch
    on_built: Callable[[], object] | None
    hold: Hold | None


class Dispatcher:
    """Sends submitted batches to the workers, several to a job, and queues the results in order.

    One pass owns it. It accepts batches until ``close``, and ``run`` then ends with the last of
    them, or earlier with the first error that is due. ``run`` and ``run_block`` belong to the
    loader's loop. One thread at a time may call ``submit``, and any may call ``take``.

    ``submit`` never waits, so whoever calls it bounds how far it runs ahead. Building stays
    within the tuner's limit of the consumer. ``finish`` is applied to each result before it is
    delivered, on a thread, one result at a time.
    """

    def __init__(
        self,
        backend: Backend,
        tuner: PrefetchTuner,
        stats: StatsCollector,
        policy: RetryPolicy,
        *,
        in_order: bool = True,
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        self.output = OutputQueue()
        self.tuner, self.stats = tuner, stats
        self._backend, self._policy = backend, policy
        self._in_order, self._finish = in_order, finish
        self._waiting: deque[_Submitted] = deque()
        self._numbers = itertools.count()
        self._changed = Notifier()
        self._closed = False
        self._last_error: BaseException | None = None
        self._sent = self._delivered = 0
        self._early: dict[int, BuiltBatch] = {}
        self._finishing = asyncio.Lock()
        self._block_jobs = asyncio.Semaphore(backend.size)

    def submit(
        self,
        batches: Sequence[PlannedBatch],
        on_built: Callable[[], object] | None = None,
        hold: Hold | None = None,
    ) -> None:
        """Queue batches to be built. ``on_built`` is called on the loop as each one is.

        ``hold`` fetches a batch again, if a cache has lost something that no worker can make.
        """
        self._waiting += [_Submitted(next(self._numbers), one, on_built, hold) for one in batches]
        self._changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Say that no more batches come. ``error`` is raised after the last one is delivered."""
        self._last_error, self._closed = error, True
        self._changed.notify()

    def take(self) -> BuiltBatch | None:
        """Return the next result, or ``None`` if it is not ready. It never waits."""
        if (built := self.output.take()) is not None:
            self.stats.batch_taken()
        return built

    async def run(self) -> None:
        async with task_group() as group:
            while jobs := await self._next_jobs():
                for job in jobs:
                    await self._until_admitted(job)
                    group.start_soon(self._build, job)
        if self._last_error is not None:
            raise self._last_error

    async def run_block(self, task: Task, policy: RetryPolicy | None = None) -> Any:
        """Have a worker do ``task.block``, outside the order of the batches, and return the result.

        Each worker has one such job at a time on average, so batches never wait behind many.
        """
        async with self._block_jobs:
            self.stats.job_sent(0)
            recovery = Recovery([task], policy or self._policy)
            (result,) = await recovery.run(self._backend, None, self._count_block)
        if isinstance(result, Failure):
            raise result.error
        return result

    async def _next_jobs(self) -> list[list[_Submitted]]:
        """Wait for batches, and group the first few into jobs. Return none after ``close``."""
        waiting, fetch = self._waiting, self.stats.fetch
        if not waiting:
            fetching_before = fetch.busy
            await self._changed.until(lambda: waiting or self._closed)
            self.stats.fetch_stall += fetch.busy - fetching_before
        size = self.tuner.job_size(self._sent)
        # Batches that name their workers name them in turn, so this makes a job for each.
        pinned = bool(waiting) and waiting[0].planned.worker_id is not None
        count = min(len(waiting), size * self._backend.size if pinned else size)
        return _group_into_jobs([waiting.popleft() for _ in range(count)], size)

    async def _until_admitted(self, job: list[_Submitted]) -> None:
        # The job that has the next batch due is admitted whatever its size.
        due = job[0].number if self._in_order else self._sent
        sent = self._sent = self._sent + len(job)
        await self.output.until_taken(lambda: min(sent - self.tuner.build_ahead, due))

    async def _build(self, job: list[_Submitted]) -> None:
        first = job[0].planned
        self.stats.job_sent(len(job))
        if first.error is not None:
            results = [Failure(first.error)]
        else:
            recovery = Recovery([one.planned.task for one in job], self._policy)
            results = await recovery.run(self._backend, first.worker_id, self._learn)
            for at, result in enumerate(results if job[0].hold else ()):
                if isinstance(result, Failure) and isinstance(result.error, LostEntryError):
                    results[at] = await self._fetch_and_build_again(job[at])
        self.stats.build.queued -= len(job)
        for one in job:
            if one.on_built is not None:
                one.on_built()
        if self._finish is not None:
            async with self._finishing:
                with self.stats.deliver:
                    results = await to_thread.run_sync(_finish_all, self._finish, results)
        with self.stats.deliver:
            for one, result in zip(job, results, strict=True):
                self._deliver(one.number, BuiltBatch(one.planned, result))
        self.output.arrivals.notify()

    async def _fetch_and_build_again(self, batch: _Submitted) -> Any:
        async def build() -> Any:
            recovery = Recovery([task], self._policy)
            (result,) = await recovery.run(self._backend, batch.planned.worker_id, self._count)
            if isinstance(result, Failure) and isinstance(result.error, LostEntryError):
                raise result.error
            return result

        assert batch.hold is not None
        task = batch.planned.task
        try:
            return await read_after_loss(functools.partial(batch.hold, task.keys), build)
        except Exception as error:
            return Failure(error)

    def _deliver(self, number: int, built: BuiltBatch) -> None:
        self._early[number if self._in_order else self._delivered] = built
        while self._delivered in self._early:
            built = self._early.pop(self._delivered)
            if isinstance(built.result, Failure):
                self.output.failed = built.planned
                if isinstance(built.result.error, asyncio.CancelledError):
                    self.output.end(built.result.error)  # A task group would swallow it.
                raise built.result.error  # Its place stays empty, so no later batch passes it.
            self.output.ready.append(built)
            self._delivered += 1

    def _learn(self, job: JobResult) -> None:
        before = self.tuner.build_ahead
        self.tuner.observe(job)
        self._count(job)
        if self.tuner.build_ahead > before:
            self.output.room.notify()

    def _count(self, job: JobResult) -> None:
        self.stats.job_built(job, len(self.output.ready))

    def _count_block(self, job: JobResult) -> None:
        self.stats.block_built(job, len(self.output.ready))


def _group_into_jobs(batches: Sequence[_Submitted], size: int) -> list[list[_Submitted]]:
    """Return jobs of at most ``size`` batches for one worker each, ordered by their first."""
    jobs: list[list[_Submitted]] = []
    filling: dict[int | None, list[_Submitted]] = {}
    for one in batches:
        job = filling.get(one.planned.worker_id)
        if one.planned.error is not None:
            jobs.append([one])
        elif job is None or len(job) >= size:
            filling[one.planned.worker_id] = job = [one]
            jobs.append(job)
        else:
            job.append(one)
    return jobs


def _finish_all(finish: Callable[[Any], Any], results: list[Any]) -> list[Any]:
    finished = []
    for result in results:
        try:
            finished.append(result if isinstance(result, Failure) else finish(result))
        except Exception as error:
            finished.append(Failure(error))
    return finished
