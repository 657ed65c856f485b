"""The build and deliver stages: tasks go to the workers, and results come back in order.

The ``Dispatcher`` does both. The ``PrefetchTuner`` tells it how large a job may be and how far to
run ahead, and finished batches wait for the consumer in the ``OutputQueue``.
"""

import asyncio
import functools
import itertools
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from anyio import to_thread

from aioloader._base.arrays import rough_size
from aioloader._base.waiting import Notifier, task_group
from aioloader._data.keys import Keys
from aioloader._engine.recovery import Recovery, RetryPolicy
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import BuiltBatch, Dropped, PlannedBatch, PlannedRange, Task, tasks_of
from aioloader._storage.cache.decoded import LostEntryError, read_after_loss
from aioloader._workers import Backend, Failure, JobResult

Hold: TypeAlias = Callable[[Keys], AbstractAsyncContextManager[object]]

# A message costs the loader about 0.3 ms, so small batches travel together, up to these limits.
_JOB_SECONDS = 0.012
_JOB_BYTES = 4 << 20
_JOB_BATCHES = 64
"""A user's code may turn slow or its samples large, which shows only once a job is done."""
_HARMLESS_JOB_BATCHES = 512
_HARMLESS_JOB_SECONDS = 0.05
"""A thread's time includes its waits for the GIL, which smaller jobs would only multiply."""
_CONSUMER_SECONDS = 0.1
"""A job lasts the consumer no longer than this, so one with slow steps has little read ahead."""
_FIRST_JOB_BATCHES = 8
"""A pass starts with jobs no larger than this, so that no worker waits for a long plan."""
_HARMLESS_BYTES = 1 << 20
"""Jobs that only copy start at this size. Larger ones pay only once their memory is reused."""
_QUICK_STEP_SECONDS = 0.001
"""A consumer whose steps are shorter waits for each message, unless jobs soon grow large."""
_PEEKED_BATCHES = 4
_GUESSED_BYTES = 64 << 20
"""The size that a batch is taken to have before one has been seen."""


class PrefetchTuner:
    """Sizes jobs and read-ahead from the build times, batch sizes and consumer steps seen so far.

    It changes the timing, and never a batch. A loader makes one with each engine and keeps it for
    all passes, so that each starts at the speed of the last. It is used on the loader's loop. Until
    the first job has finished, jobs are of one batch, whose size is guessed. From then on, running
    averages decide.
    """

    def __init__(
        self,
        workers: int,
        prefetch_factor: int,
        max_buffer_bytes: int,
        stats: StatsCollector,
        *,
        is_harmless: bool = False,
    ) -> None:
        """Jobs start large if reading ``is_harmless``: it only copies, and runs no user's code."""
        self._is_harmless = is_harmless
        self._jobs_ahead = workers * prefetch_factor
        self._max_bytes = max_buffer_bytes
        self._stats = stats
        self._batch_bytes: float | None = None
        self._build_seconds = self._step_seconds = 0.0
        self._taken, self._stepped = stats.batches, stats.seconds - stats.waited
        self._job_batches, self._built = 1, 0
        self._job_seconds = _HARMLESS_JOB_SECONDS if is_harmless else _JOB_SECONDS
        self.most_job_batches = _HARMLESS_JOB_BATCHES if is_harmless else _JOB_BATCHES

    def job_size(self, sent: int) -> int:
        """Return the most batches for one job, once ``sent`` batches of this pass are under way."""
        if self._is_harmless:
            return self._job_batches
        return min(self._job_batches, _FIRST_JOB_BATCHES + sent // 2)

    @property
    def build_ahead(self) -> int:
        """The most batches that may be built, or being built, and not yet taken."""
        return min(self._jobs_ahead * self._job_batches, self._batches_that_fit(_GUESSED_BYTES))

    def plan_ahead(self, fetch_ahead: int, *, in_memory: bool) -> int:
        """Return the most batches that may be planned and not yet taken.

        ``fetch_ahead`` more are fetched than are built. They count against the memory limit if
        fetching puts them ``in_memory``, as awaiting a coroutine does.
        """
        batches = self.build_ahead + fetch_ahead
        if in_memory:
            return min(batches, self._batches_that_fit(1))
        return batches

    def observe(self, job: JobResult) -> None:
        """Learn from a finished job, and from how long the consumer's own steps have taken."""
        # One large batch counts at once and is forgotten slowly, since memory is at stake.
        self._batch_bytes = max(job.largest, 0.98 * (self._batch_bytes or 0), 1)
        # A small job's time is mostly its fixed cost, so a larger job has more say.
        weight = max(len(job.results) / (self._built + len(job.results)), 1 / 4)
        self._built += len(job.results)
        self._build_seconds += (job.seconds / len(job.results) - self._build_seconds) * weight
        taken, stepped = self._stats.batches, self._stats.seconds - self._stats.waited
        if taken > self._taken:
            step = (stepped - self._stepped) / (taken - self._taken)
            self._step_seconds += (step - self._step_seconds) / 4
            self._taken, self._stepped = taken, stepped
        limits = (
            self._job_seconds / max(self._build_seconds, 1e-9),
            _CONSUMER_SECONDS / max(self._step_seconds, 1e-9),
            _JOB_BYTES / self._batch_bytes,
            self.most_job_batches,
            self._batches_that_fit(1) / self._jobs_ahead,
            self._size_earned(self._batch_bytes),
        )
        self._job_batches = max(1, int(min(limits)))

    def _size_earned(self, batch_bytes: float) -> float:
        """Return a job's size by the batches taken, so that a consumer of few has few more read."""
        if self._is_harmless:
            return max(self._taken / 8, _HARMLESS_BYTES / batch_bytes)
        if self._step_seconds < _QUICK_STEP_SECONDS:
            return self._taken - _PEEKED_BATCHES
        return self._taken / 8

    def _batches_that_fit(self, guessed_bytes: int) -> int:
        return max(1, int(self._max_bytes // (self._batch_bytes or guessed_bytes)))


_Ready: TypeAlias = tuple[PlannedBatch | PlannedRange, int, Any]
"""A result, after its batch or else the range that has its batch and the place in that range."""


class OutputQueue:
    """The last queue of one pass. The loader's loop fills it, and any thread may take from it.

    A batch leaves only in ``take``, which never waits, so a cancelled wait loses nothing. The
    consumer waits on ``arrivals``, and the stages wait in ``until_taken`` for room.
    """

    def __init__(self) -> None:
        self.ready: deque[_Ready] = deque()
        self.taken = 0
        self.skip_until = 0
        """The batches before this number are skipped, so ``take`` counts and drops them."""
        self._last: tuple[PlannedBatch | PlannedRange | None, int] = None, 0
        self.ended = False
        """Whether no more batches will come. Some may still be ready."""
        self.error: BaseException | None = None
        """What ended the pass early, to be raised after the batches that are ready."""
        self.failed: PlannedBatch | None = None
        """The batch that ``error`` is about, if it is about one."""
        self.arrivals, self.room = Notifier(), Notifier()
        self._wake_at = sys.maxsize
        self._taking = threading.Lock()

    def can_answer(self) -> bool:
        """Tell whether a consumer would get a batch, or learn that there is none, at once."""
        return bool(self.ready) or self.ended

    @property
    def passed(self) -> int:
        """How many batches the consumer has taken or skipped."""
        return max(self.taken, self.skip_until)

    @property
    def last_taken(self) -> PlannedBatch | None:
        planned, at = self._last
        return planned[at] if isinstance(planned, PlannedRange) else planned

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.ready

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
            self.arrivals.notify()

    def discard(self) -> None:
        """Drop the batches that wait, and all that still come, since they would follow a gap."""
        dropped, self.ready = self.ready, deque(maxlen=0)
        dropped.clear()

    def take(self) -> _Ready | None:
        """Return the next batch, or ``None`` if none is ready."""
        while True:
            with self._taking:
                try:
                    planned, at, _ = ready = self.ready.popleft()
                except IndexError:
                    return None
                self._last = planned, at
                self.taken = taken = self.taken + 1
                call: Any = planned.on_delivered
                if call is not None:
                    call = call[at] if type(planned) is PlannedRange else call
                    call()
            if taken >= self._wake_at:
                self._wake_at = sys.maxsize
                self.room.notify()
            if taken > self.skip_until:
                return ready

    def take_error(self) -> BaseException | None:
        """Return the error that ended the pass, once."""
        error, self.error = self.error, None
        if error is not None and self.failed and self.failed.on_delivered is not None:
            self.failed.on_delivered()
        return error

    async def until_taken(self, count: Callable[[], int]) -> None:
        """Wait until ``count()`` batches are taken. To save wake-ups, no earlier take notifies."""

        def reached() -> bool:
            needed = count()
            if self.passed < needed:
                self._wake_at = min(self._wake_at, needed)
            return self.passed >= needed

        await self.room.until(reached)


class Reviewer(Protocol):
    """Sees each result in its turn, where failing samples do not simply end the pass."""

    async def __call__(self, built: BuiltBatch) -> BuiltBatch:
        """Return what to deliver in place of a result."""

    def passes_whole(self, results: list[Any]) -> bool:
        """Take note of a range's results and return true, if no sample of them has failed."""

    def check_end(self) -> None:
        """Raise if the pass may not end as it has."""


class _Submitted(NamedTuple):
    """One batch or a range in the dispatcher's care, with what ``submit`` was given for it."""

    number: int
    """The place of its first batch in the order of delivery."""
    batches: Sequence[PlannedBatch]
    on_built: Callable[[int], object] | None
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
        self.review: Reviewer | None = None
        self._backend, self._policy = backend, policy
        self._in_order, self._finish = in_order, finish
        self._waiting: deque[_Submitted] = deque()
        self._changed, self._next_turn = Notifier(), Notifier()
        self._closed = False
        self._last_error: BaseException | None = None
        self._submitted = self._sent = self._delivered = 0
        self._early: dict[int, tuple[Sequence[PlannedBatch], list[Any]]] = {}
        """The results that wait for an earlier one, by their number."""
        self._finishing = asyncio.Lock()
        self._block_jobs = asyncio.Semaphore(backend.size)

    def submit(
        self,
        batches: Sequence[PlannedBatch],
        on_built: Callable[[int], object] | None = None,
        hold: Hold | None = None,
    ) -> None:
        """Queue batches to be built. ``on_built`` is told on the loop how many more have been.

        ``hold`` fetches a batch again, if a cache has lost something that no worker can make.
        """
        groups = [batches] if isinstance(batches, PlannedRange) else zip(batches)
        numbered = enumerate(groups, self._submitted)
        self._waiting += [_Submitted(number, one, on_built, hold) for number, one in numbered]
        self._submitted += len(batches)
        self._changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Say that no more batches come. ``error`` is raised after the last one is delivered."""
        self._last_error, self._closed = error, True
        self._changed.notify()

    def take(self) -> Any:
        """Return the next result, or ``None`` if it is not ready. It never waits.

        It counts that batch in the statistics, and the dropped steps before it.
        """
        stats = self.stats
        while (ready := self.output.take()) is not None:
            planned, at, result = ready
            if type(planned) is PlannedRange:
                size = planned.tasks.size
                stats.samples += size
                if planned.sources is not None:
                    rows = planned.sources[at * size : (at + 1) * size]
                    stats.source_rows.update(itertools.chain.from_iterable(rows))
            elif type(planned) is PlannedBatch:
                stats.count_samples(planned)
            if type(result) is not Dropped:
                stats.batch_taken()
                return result
        return None

    async def run(self) -> None:
        async with task_group() as group:
            while jobs := await self._next_jobs():
                for job in jobs:
                    await self._until_admitted(job)
                    group.start_soon(self._build, job)
        if self._last_error is not None:
            raise self._last_error
        if self.review is not None and not self.output.skip_until:
            self.review.check_end()

    async def build(self, task: Task, hold: Hold | None = None) -> Any:
        """Build one batch outside the order, and return its result or a ``Failure``."""

        async def run() -> Any:
            (result,) = await Recovery([task], self._policy).run(self._backend, None, self._count)
            if _lost_its_entry(result):
                raise result.error
            return result

        try:
            if hold is None:
                return await run()
            return await read_after_loss(functools.partial(hold, task.keys), run)
        except Exception as error:
            return Failure(error)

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
        if not waiting:
            return []
        size, first = self.tuner.job_size(self._sent), waiting[0]
        if isinstance(first.batches, PlannedRange):
            if len(first.batches) < 2 * size:  # A short rest is not worth a job of its own.
                return [[waiting.popleft()]]
            waiting[0] = first._replace(number=first.number + size, batches=first.batches[size:])
            return [[first._replace(batches=first.batches[:size])]]
        wanted = size
        if first.batches[0].worker_id is not None:
            # Batches that name their workers name them in turn, so this makes a job for each.
            wanted = size * self._backend.size
        singles: list[_Submitted] = []
        while waiting and len(singles) < wanted and type(waiting[0].batches) is not PlannedRange:
            singles.append(waiting.popleft())
        return _group_into_jobs(singles, size)

    async def _until_admitted(self, job: list[_Submitted]) -> None:
        # The job that has the next batch due is admitted whatever its size.
        due = job[0].number if self._in_order else self._sent
        self._sent += len(job) * len(job[0].batches)
        sent = self._sent
        await self.output.until_taken(lambda: min(sent - self.tuner.build_ahead, due))

    async def _build(self, job: list[_Submitted]) -> None:
        """Build and deliver a job, which is one range or some single batches."""
        batches = job[0].batches if len(job) == 1 else [one.batches[0] for one in job]
        self.stats.job_sent(len(batches))
        results = await self._results_of(job, batches)
        self.stats.build.queued -= len(batches)
        for one in job:
            if one.on_built is not None:
                one.on_built(len(one.batches))
        if self.review is None:
            await self._finish_and_deliver(job, results)
            return
        if isinstance(batches, PlannedRange):
            (whole,) = job
            await self._next_turn.until(functools.partial(self._is_due, whole))
            if not self._is_skipped(whole.number) and self.review.passes_whole(results):
                await self._finish_and_deliver(job, results)
                self._next_turn.notify()
                return
            job = [whole._replace(number=whole.number + at) for at in range(len(batches))]
        for one, planned, result in zip(job, batches, results, strict=True):
            await self._next_turn.until(functools.partial(self._is_due, one))
            if not self._is_skipped(one.number):
                planned, result = await self.review(BuiltBatch(planned, result))
            await self._finish_and_deliver([one._replace(batches=[planned])], [result])
            self._next_turn.notify()

    async def _results_of(
        self, job: list[_Submitted], batches: Sequence[PlannedBatch]
    ) -> list[Any]:
        if self._is_skipped(job[-1].number + len(job[-1].batches) - 1):
            return [Dropped()] * len(batches)
        first, tasks = batches[0], tasks_of(batches)
        if first.error is not None:
            return [first.failure()]
        recovery = Recovery(tasks, self._policy)
        # A stream's samples wait in their tasks, and may be far larger than their batch.
        carried = 0 if first.task.prefetched is None else rough_size(first.task.prefetched)
        learn = functools.partial(self._learn, carried)
        results = await recovery.run(self._backend, first.worker_id, learn)
        if job[0].hold is not None:
            for at in _failures_among(results):
                if _lost_its_entry(results[at]):
                    results[at] = await self.build(tasks[at], job[0].hold)
        return results

    def _is_skipped(self, number: int) -> bool:
        return self._in_order and number < self.output.skip_until

    def _is_due(self, batch: _Submitted) -> bool:
        return not self._in_order or batch.number == self._delivered

    async def _finish_and_deliver(self, job: list[_Submitted], results: list[Any]) -> None:
        if self._finish is not None:
            async with self._finishing:
                with self.stats.deliver:
                    results = await to_thread.run_sync(_finish_all, self._finish, results)
        with self.stats.deliver:
            for at, one in enumerate(job):
                number = one.number if self._in_order else self._delivered
                self._early[number] = one.batches, results[at : at + len(one.batches)]
                while self._delivered in self._early:
                    self._deliver(*self._early.pop(self._delivered))
        self.output.arrivals.notify()

    def _deliver(self, batches: Sequence[PlannedBatch], results: list[Any]) -> None:
        """Queue the results that are due, up to the first error, which is raised."""
        failed = [
            at for at in _failures_among(results) if not self._is_skipped(self._delivered + at)
        ]
        count = failed[0] if failed else len(results)
        planned = itertools.repeat(batches) if type(batches) is PlannedRange else batches
        # As a list they are queued in one step, during which no other thread takes or discards.
        self.output.ready.extend(list(zip(planned, range(count), results, strict=False)))
        self._delivered += count
        if failed:
            error, self.output.failed = results[count].error, batches[count]
            if isinstance(error, asyncio.CancelledError):
                self.output.end(error)  # A task group would swallow it.
            raise error  # Its place stays empty, so no later batch passes it.

    def _learn(self, carried: int, job: JobResult) -> None:
        before = self.tuner.build_ahead
        self.tuner.observe(job._replace(largest=max(job.largest, carried)))
        self._count(job)
        if self.tuner.build_ahead > before:
            self.output.room.notify()

    def _count(self, job: JobResult) -> None:
        self.stats.job_built(job, len(self.output.ready))

    def _count_block(self, job: JobResult) -> None:
        self.stats.block_built(job, len(self.output.ready))


def _failures_among(results: list[Any]) -> list[int]:
    if Failure not in map(type, results):
        return []
    return [at for at, result in enumerate(results) if type(result) is Failure]


def _lost_its_entry(result: Any) -> bool:
    """Tell whether a batch failed because a cache dropped what had been fetched for it."""
    return isinstance(result, Failure) and isinstance(result.error, LostEntryError)


def _group_into_jobs(batches: Sequence[_Submitted], size: int) -> list[list[_Submitted]]:
    """Return jobs of at most ``size`` batches for one worker each, ordered by their first."""
    jobs: list[list[_Submitted]] = []
    filling: dict[int | None, list[_Submitted]] = {}
    for one in batches:
        (planned,) = one.batches
        job = filling.get(planned.worker_id)
        if planned.error is not None:
            jobs.append([one])
        elif job is None or len(job) >= size:
            job = [one]
            filling[planned.worker_id] = job
            jobs.append(job)
        else:
            job.append(one)
    return jobs


def _finish_all(finish: Callable[[Any], Any], results: list[Any]) -> list[Any]:
    finished = []
    for result in results:
        if not isinstance(result, Failure | Dropped):
            try:
                result = finish(result)
            except Exception as error:
                result = Failure(error)
        finished.append(result)
    return finished
