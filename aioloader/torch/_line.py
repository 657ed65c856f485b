"""The engine as a torch loader uses it: the consumer pushes indices in, and takes results out.

One pass of the engine lasts as long as the workers do, over all the epochs that they serve.
"""

import contextlib
import math
import sys
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio

from aioloader._base.caller import Caller
from aioloader._base.errors import WorkerError
from aioloader._base.tasks import task_group
from aioloader._datasets import Dataset
from aioloader._datasets.awaiting import Awaiter
from aioloader._order import State
from aioloader._pipeline.engine import Engine, Pass
from aioloader._pipeline.feed import Feed
from aioloader._pipeline.iterator import Batches
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.plan import Lookahead, Plan, Step
from aioloader._pipeline.recipe import Task
from aioloader._pipeline.settings import Settings
from aioloader._workers import Crew, Program
from aioloader.torch._crews import WorkerDied

_TICK_SECONDS = 0.05


class _Pushed:
    """A ``Planner`` and its ``Plan``, whose steps are whatever arrives in the feed."""

    lookahead = Lookahead()
    residents = ()

    def __init__(self, workers: int, tick: Callable[[], None]) -> None:
        self.dataset: Dataset = Dataset()
        self.feed = Feed()
        self._workers = workers
        self._tick = tick

    def length(self) -> int:
        return self.feed.produced

    def start(self, epoch: int) -> State:
        return State(0, epoch, "sampler", "row", None, "batches", 1, self.feed.taken)

    def accept(self, state: State) -> State:
        return state

    def carried_over(self, state: State | None, epoch: int) -> State | None:
        return None

    def final(self) -> State:
        return self.start(0)

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, awaiter: Awaiter, meter: Meter
    ) -> AsyncIterator[Plan]:
        async with task_group() as group:
            group.start_soon(self._keep_time)
            yield self
            group.cancel_scope.cancel()

    async def take(self, count: int) -> Sequence[Step]:
        # Steps go to the workers in turn, so this makes a job of ``count`` for each.
        return await self.feed.take(1, count * self._workers)

    async def _keep_time(self) -> None:
        while True:
            await anyio.sleep(_TICK_SECONDS)
            self._tick()


class Line:
    """Starts at once, and ends when it is closed or dropped."""

    def __init__(self, program: Program, crew: Crew, prefetch_factor: int, in_order: bool) -> None:
        pass_ = Pass(0, None, Caller())
        self._outbox = pass_.outbox
        self._planner = _Pushed(crew.size, self._outbox.arrivals.notify)
        # As in torch, only prefetch_factor bounds the batches that wait.
        settings = Settings(
            prefetch_factor=prefetch_factor, in_order=in_order, max_buffer_bytes=sys.maxsize
        )
        engine = self.engine = Engine(self._planner, settings, Meter(), crew, lambda: program)
        weakref.finalize(self, engine.shut).atexit = False
        engine.submit(pass_)
        self._results = Batches(lambda _: (engine, pass_))

    @property
    def broken(self) -> bool:
        return self._outbox.ended or not self.engine.usable

    @property
    def failed(self) -> bool:
        """Whether ``take`` would raise."""
        return self._outbox.ended and not self._outbox.ready

    def push(self, index: Any, epoch: int, number: int, member: int | None) -> None:
        if type(index) is list:
            keys = index = index.copy()  # A sampler may fill the same list again.
        else:
            keys = [index]
        task = Task(keys, epoch, number, supplied=(index,))
        self._planner.feed.put(Step(task, self._planner.final, member=member))

    def wait(self, seconds: float) -> bool:
        """Wait until ``take`` will not, and tell whether that was in time. 0 is no limit."""
        self.engine.refuse_if_inherited()
        if not self._outbox.ready:
            with self._results._waiting():
                self._outbox.arrivals.block_until(self._news_within(seconds))
        return self._outbox.has_news()

    async def await_(self, seconds: float, or_until: Callable[[], object]) -> bool:
        self.engine.refuse_if_inherited()
        if not self._outbox.ready:
            news = self._news_within(seconds)
            with self._results._waiting():
                await self._outbox.arrivals.until(lambda: news() or or_until())
        return self._outbox.has_news()

    def wake(self) -> None:
        self._outbox.arrivals.notify()

    def take(self) -> Any:
        try:
            return next(self._results)
        except WorkerError as error:
            if isinstance(error, WorkerDied):
                raise
            raise WorkerDied(f"A DataLoader worker exited unexpectedly. {error}") from None

    def _news_within(self, seconds: float) -> Callable[[], bool]:
        outbox, deadline = self._outbox, time.monotonic() + (seconds or math.inf)
        return lambda: outbox.has_news() or time.monotonic() >= deadline
