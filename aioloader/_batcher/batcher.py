"""The ``Batcher``, which queues requests, cuts batches and routes each answer back."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import anyio

from aioloader._base.errors import log_fallback
from aioloader._base.settings import whole_number
from aioloader._base.waiting import Notifier
from aioloader._batcher.answers import Answers
from aioloader._batcher.calling import BatchFunction
from aioloader._batcher.preparing import Preparer
from aioloader._batcher.stats import BatcherStats
from aioloader._engine.arguments import check_callables
from aioloader._workers.choice import StartMethod, check_start_method


class _Queued(NamedTuple):
    request: Any
    answer: asyncio.Future[Any]
    submitted_at: float


class Batcher:
    """Answers single requests in batches, each cut when ``fn`` is free to take it.

    Use it with ``async with``, on one event loop. Leaving refuses new requests, answers those that
    are pending, and ends its threads and workers.

    Args:
        fn: Maps a list of requests to as many answers. A plain function runs on a thread. If it
            raises, each request is tried by itself, so only the bad ones fail.
        batch_size: The most requests in a batch.
        max_wait: Seconds that a request may wait for its batch to fill while ``fn`` is free.
        concurrency: The most batches that ``fn`` has at once, as for a remote model. A plain
            function gets that many threads.
        prepare: Runs on each request in a worker process, and its result is what ``fn`` gets.
            A request on which it raises, or keeps killing workers, fails alone.
        max_pending: The most requests that are accepted and not yet answered.
        num_workers: Processes for ``prepare``. ``None`` fits the CPUs, and ``0`` uses a thread.
        start_method: How those start, as for a ``DataLoader``.
    """

    def __init__(
        self,
        fn: Callable[[list[Any]], Any],
        batch_size: int,
        *,
        max_wait: float = 0.0,
        concurrency: int = 1,
        prepare: Callable[[Any], Any] | None = None,
        max_pending: int = 1024,
        num_workers: int | None = None,
        start_method: StartMethod | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function of a list of requests, not {fn!r}.")
        check_callables(prepare=prepare)
        if not (isinstance(max_wait, int | float) and max_wait >= 0):
            raise ValueError(f"max_wait must be a number of seconds from 0 up, not {max_wait!r}.")
        self._fn, self._prepare, self._max_wait = fn, prepare, max_wait
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._concurrency = whole_number("concurrency", concurrency, 1)
        self._max_pending = whole_number("max_pending", max_pending, 1)
        self._workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        check_start_method(start_method, self._workers)
        self._start_method = start_method
        self._stats = BatcherStats()
        self._entered = self._accepting = False
        self._counts_by_request = False
        """Whether ``fn`` has shown that it returns an item for each request, not each output."""
        self._preparer: Preparer | None = None
        self._pending: set[asyncio.Future[Any]] = set()
        self._queue: OrderedDict[asyncio.Future[Any], _Queued] = OrderedDict()
        """The pending requests that are prepared and in no batch yet, by their answers."""
        self._arrived, self._departed = Notifier(), Notifier()

    async def submit(self, request: Any) -> Any:
        """Return this request's answer, or raise its error.

        Past ``max_pending`` it raises ``asyncio.QueueFull`` at once. Cancelling frees the
        request's place, and ``fn`` never sees it unless its batch has begun.
        """
        answer, submitted_at = self._admit(), time.monotonic()
        outcome = "failed"
        try:
            if self._preparer is not None:
                request = await self._preparer.prepare(request)
            self._queue[answer] = _Queued(request, answer, submitted_at)
            self._arrived.notify()
            result = await answer
            outcome = "answered"
            self._stats.latencies.append(time.monotonic() - submitted_at)
            return result
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            answer.cancel()  # If it holds an error that nobody awaited, asyncio must not log that.
            self._stats.counts[outcome] += 1
            self._queue.pop(answer, None)
            self._pending.remove(answer)
            self._departed.notify()

    def stats(self) -> dict[str, Any]:
        """Return the queue's depth, counts of requests, batch sizes and latencies, fit for JSON."""
        return {"pending": len(self._pending), "queued": len(self._queue), **self._stats.report()}

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("This Batcher is open already. Share it in place of entering it.")
        self._entered = True
        try:
            if self._prepare is not None:
                self._preparer = Preparer(self._prepare, self._workers, self._start_method)
                await self._preparer.start()
        except BaseException:  # Python calls no __aexit__ after this.
            await self._release_workers()
            raise
        self._loop, self._cutting = asyncio.get_running_loop(), asyncio.Lock()
        self._functions = [BatchFunction(self._fn) for _ in range(self._concurrency)]
        self._servers = [
            asyncio.create_task(self._serve(function), name="aioloader-batcher")
            for function in self._functions
        ]
        for server in self._servers:
            server.add_done_callback(self._fail_pending)
        self._accepting = True
        return self

    async def __aexit__(self, *_: object) -> None:
        drained = False
        # anyio would cancel every wait here. A further asyncio cancellation does end the drain.
        with anyio.CancelScope(shield=True):
            try:
                await asyncio.sleep(0)  # Tasks that were made to submit get their first turn.
                self._accepting = False
                self._arrived.notify()
                await self._departed.until(lambda: not self._pending)
                drained = True
            finally:
                self._accepting = False
                for server in self._servers:
                    server.cancel()
                try:
                    await asyncio.wait(self._servers)
                    for function in self._functions:
                        await function.aclose(wait=drained)
                finally:
                    await self._release_workers()

    async def _release_workers(self) -> None:
        preparer, self._preparer, self._entered = self._preparer, None, False
        if preparer is not None:
            await preparer.aclose()

    def _admit(self) -> asyncio.Future[Any]:
        """Count a request as pending and return the future of its answer, or refuse it."""
        if not self._accepting:
            raise RuntimeError("This Batcher is not open. Submit inside `async with batcher:`.")
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "This Batcher was entered on another event loop. Reach that one with "
                "asyncio.run_coroutine_threadsafe."
            )
        if len(self._pending) >= self._max_pending:
            self._stats.counts["refused"] += 1
            raise asyncio.QueueFull(f"{self._max_pending} requests are pending already.")
        answer = self._loop.create_future()
        self._pending.add(answer)
        return answer

    async def _serve(self, function: BatchFunction) -> None:
        """Answer one batch after another. There is a task of this for each batch in flight."""
        task = asyncio.current_task()
        while task is not None and not task.cancelling():  # fn may swallow a cancellation.
            async with self._cutting:  # A request then wakes one idle task, and not all.
                await self._until_due()
                batch = self._cut()
            if batch:
                self._stats.counts["batches"] += 1
                self._stats.batch_sizes.append(len(batch))
                await self._answer(function, batch)

    def _cut(self) -> list[_Queued]:
        batch: list[_Queued] = []
        while self._queue and len(batch) < self._batch_size:
            _, queued = self._queue.popitem(last=False)
            if not queued.answer.done():  # A cancelled task leaves the queue a turn later.
                batch.append(queued)
        return batch

    async def _until_due(self) -> None:
        """Wait until a batch is full, its oldest request has waited enough, or no more come."""

        def cannot_grow() -> bool:
            return len(self._queue) >= self._batch_size or not self._accepting

        # A function that never waits must not keep the answered tasks from running.
        await asyncio.sleep(0)
        while True:
            await self._arrived.until(lambda: self._queue)
            oldest = next(iter(self._queue.values()))
            left = oldest.submitted_at + self._max_wait - time.monotonic()
            if left <= 0 or cannot_grow():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, 86_400)):  # uvloop takes no endless delay.
                    await self._arrived.until(cannot_grow)

    async def _answer(self, function: BatchFunction, batch: Sequence[_Queued]) -> None:
        try:
            answers, asked = await self._call(function, [one.request for one in batch])
        except Exception as error:
            if len(batch) == 1:
                _fail(batch[0].answer, error)
                return
            log_fallback("A batch of requests failed, so each is tried by itself.")
        else:
            _route(answers, asked, batch)
            return
        self._stats.counts["failed_batches"] += 1
        for one in batch:
            if not one.answer.done():
                await self._answer(function, [one])

    async def _call(self, function: BatchFunction, requests: list[Any]) -> tuple[Answers, int]:
        """Return the answers, and how many requests they are for."""
        count = len(requests)
        first = requests[:1]  # fn may empty its list.
        answers = await function(requests)
        if answers.mismatch(count):
            return answers, count
        if not self._counts_by_request and answers.may_be_outputs():
            # A request by itself tells the two apart: a model still returns all its outputs.
            alone = await function(first)
            if alone.mismatch(1):
                return alone, 1
        self._counts_by_request = True
        return answers, count

    def _fail_pending(self, serving: asyncio.Task[None]) -> None:
        """Tell every caller that still waits that a task which runs ``fn`` has ended."""
        self._accepting = False
        cause = None if serving.cancelled() else serving.exception()
        for answer in self._pending:
            error = RuntimeError("The Batcher was stopped before it had answered this request.")
            error.__cause__ = cause
            _fail(answer, error)


def _route(answers: Answers, asked: int, batch: Sequence[_Queued]) -> None:
    """Give each request its answer. If they cannot be matched up, fail them all."""
    for place, one in enumerate(batch):
        error = answers.mismatch(asked)
        if error is not None:
            _fail(one.answer, error)
        elif not one.answer.done():
            assert answers.values is not None
            one.answer.set_result(answers.values[place])


def _fail(answer: asyncio.Future[Any], error: Exception) -> None:
    if not answer.done():
        answer.set_exception(error)
