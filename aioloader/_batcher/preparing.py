"""Running a batcher's ``prepare`` in the loader's workers, one request to a task."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader._base.arrays import Allocate
from aioloader._base.coroutines import CallerLoop
from aioloader._base.work import SAMPLE, Progress, WorkerInfo, set_worker_info
from aioloader._engine.dispatcher import Dispatcher, PrefetchTuner
from aioloader._engine.engine import Engine, Pass
from aioloader._engine.recovery import RetryPolicy
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import Task
from aioloader._workers.choice import StartMethod, choose_backend
from aioloader._workers.seeding import Generators

_POLICY = RetryPolicy(lambda _: "this request", advice="Run prepare on it by itself to see why.")


class Preparer:
    """An engine whose workers call one function on each request that they are sent.

    The requests are independent: each has its own result or error, as soon as that is known.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        workers: int | None,
        start_method: StartMethod | None = None,
    ) -> None:
        backend = choose_backend(workers, None, None, start_method=start_method)
        program, stats = _Program(function), StatsCollector()
        self._engine = Engine(backend, lambda: program)
        # Tasks bypass the order of batches, so the tuner's limits never apply.
        dispatcher = Dispatcher(backend, PrefetchTuner(backend.size, 1, 1, stats), stats, _POLICY)
        self._pass = _OpenPass(dispatcher, CallerLoop(asyncio.get_running_loop()))

    async def start(self) -> None:
        """Start the workers, and wait until one has loaded the function, or raise why not."""
        output = self._pass.output
        fork = getattr(self._engine.backend, "fork", None)
        if fork is not None:
            fork(self._engine.make_program())
        self._engine.start(self._pass)
        await output.arrivals.until(lambda: self._pass.engine_loop or output.ended)
        if output.error is not None:
            raise output.error
        await self._run(Task([], 0, 0))

    async def prepare(self, request: Any) -> Any:
        """Return the function's result for a request. Cancelling frees its worker."""
        return await self._run(Task([0], 0, 0, prefetched=[request]))

    async def aclose(self) -> None:
        await self._engine.aclose()

    async def _run(self, task: Task) -> Any:
        assert self._pass.engine_loop is not None
        return await self._pass.engine_loop.run(self._pass.dispatcher.run_block, task)


class _OpenPass(Pass):
    """A pass with no batches, which keeps the workers ready until the engine closes."""

    engine_loop: CallerLoop | None = None
    """Runs coroutines on the engine's loop. It is set once the workers have their program."""

    async def run(self, engine: Engine) -> None:
        await engine.load_program()
        self.engine_loop = CallerLoop(asyncio.get_running_loop())
        self.output.arrivals.notify()
        await self.dispatcher.run()


@dataclass
class _Program:
    function: Callable[[Any], Any]
    reducers: Mapping[type, Callable[[Any], Any]] = field(default_factory=dict)
    generators: Generators | None = None
    """The random generators of a process that is not the caller's."""
    packs_late = False

    def prepare(self) -> None:
        self.generators = Generators(self.function)

    def start(self, worker: int, workers: int) -> None:
        seed = int.from_bytes(os.urandom(4))
        # Workers are forks of one process, and would all draw the same numbers.
        if self.generators is not None:
            self.generators.seed(seed)
        info = WorkerInfo(worker, workers, seed, None)
        set_worker_info(info, whole_process=self.generators is not None)

    def run_together(self, tasks: Sequence[Task], allocate: Allocate) -> list[Any]:
        return []

    def run(self, task: Task, allocate: Allocate, progress: Progress) -> Any:
        if task.prefetched is None:
            return None
        progress.cells[SAMPLE] = 0  # If the worker dies now, the request is to blame.
        try:
            return self.function(task.prefetched[0])
        except (SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError) as error:
            # Raised again in a task, these would end the service or pass for its own cancellation.
            raise RuntimeError(f"prepare raised {error!r}.") from error
