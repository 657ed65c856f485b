"""The engine as a torch loader uses it: the consumer submits indices, and takes the results."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from aioloader._base.coroutines import CallerLoop
from aioloader._base.errors import WorkerError
from aioloader._engine.dispatcher import Dispatcher, PrefetchTuner
from aioloader._engine.engine import Engine, Pass
from aioloader._engine.recovery import RetryPolicy
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch, Task
from aioloader._workers import Backend, Program
from aioloader.torch._backend import WorkerDied
from aioloader.torch._program import WorkerResult


class WorkerQueue:
    """One set of workers behind a dispatcher, for all the epochs that those workers serve.

    It starts at once, and ends when its engine is closed or when it is dropped.
    """

    def __init__(
        self,
        program: Program,
        backend: Backend,
        prefetch_factor: int,
        *,
        in_order: bool,
        finish: Callable[[WorkerResult], WorkerResult] | None,
    ) -> None:
        stats = StatsCollector()
        # As in torch, only prefetch_factor bounds the batches that wait.
        tuner = PrefetchTuner(backend.size, prefetch_factor, sys.maxsize, stats)
        self._dispatcher = Dispatcher(
            backend, tuner, stats, RetryPolicy(), in_order=in_order, finish=finish
        )
        self._output, self._pass = self._dispatcher.output, Pass(self._dispatcher, CallerLoop())
        self.engine = Engine(backend, lambda: program)
        weakref.finalize(self, self.engine.begin_close).atexit = False
        stats.consumer_begins()
        self.engine.start(self._pass)

    @property
    def broken(self) -> bool:
        """Whether no further index would be built."""
        return self._output.ended or not self.engine.usable

    @property
    def failed(self) -> bool:
        """Whether ``take`` would raise."""
        return self._output.exhausted

    def submit(
        self, index: Any, epoch: int, number: int, worker_id: int | None, reuses: int = 0
    ) -> None:
        """Have a batch built from what the sampler gave: one key, or a list of them."""
        if type(index) is list:
            keys = index = index.copy()  # A sampler may fill the same list again.
        else:
            keys = [index]
        task = Task(keys, epoch, number, prefetched=(index, reuses))
        self._dispatcher.submit([PlannedBatch(task, worker_id=worker_id)])

    def wait(self, seconds: float) -> bool:
        """Block until ``take`` can answer, and tell whether that was in time. 0 is no limit."""
        self.engine.refuse_if_inherited()
        output = self._output
        if not output.ready:
            with self._dispatcher.stats.consumer_waiting():
                output.arrivals.block_until(output.can_answer, seconds or None)
        return output.can_answer()

    async def wait_async(self, seconds: float, or_until: Callable[[], object]) -> bool:
        """Like ``wait``, but it also ends once ``or_until()`` is true after a ``wake``."""
        self.engine.refuse_if_inherited()
        output = self._output
        if not output.ready:
            with self._dispatcher.stats.consumer_waiting(), contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds or None):
                    await output.arrivals.until(lambda: output.can_answer() or or_until())
        return output.can_answer()

    def wake(self) -> None:
        self._output.arrivals.notify()

    def take(self) -> WorkerResult:
        """Return the next result, or close the engine and raise what ended it."""
        while (taken := self._dispatcher.take()) is None:
            if self.failed:
                raise self._close_with_error()
            self.wait(0)
        result: WorkerResult = taken
        return result

    def _close_with_error(self) -> BaseException:
        why = self._pass.stopped
        error, self._output.error = self._output.error, None
        self.engine.close()
        if isinstance(error, WorkerError) and not isinstance(error, WorkerDied):
            return WorkerDied(f"A DataLoader worker exited unexpectedly. {error}")
        return error or RuntimeError(f"This pass is over, because {why}. Iterate the loader again.")
