"""One iteration over a ``DataLoader``: open the data, load the workers, and run an epoch."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from anyio import to_thread

from aioloader._base.context import update_io_context
from aioloader._base.coroutines import CallerLoop, CoroutineRunner
from aioloader._base.errors import StateError
from aioloader._base.settings import Settings
from aioloader._base.waiting import task_group
from aioloader._engine.block_jobs import BlockJobs
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.engine import ConsumerCalls, Engine, Pass
from aioloader._engine.planner import Planner
from aioloader._engine.stages import Stages
from aioloader._order import State
from aioloader._storage.remote.downloader import downloader_for
from aioloader._storage.scheduler import counting_refetches, current_scheduler


class EpochStart(NamedTuple):
    """Says where a pass begins."""

    epoch: int
    state: State | None
    """The state to go on from, or ``None`` for the fresh start of the epoch."""
    rolls_over: bool = False
    """Whether to go on with the next epoch if ``state`` has nothing left."""


class EpochPass(Pass):
    """A pass whose batches come from a planner. ``run`` is on the loader's loop.

    The consumer's thread reads ``state`` and ``complete``, and makes the ``calls``.
    """

    def __init__(
        self,
        start: EpochStart,
        planner: Planner,
        settings: Settings,
        dispatcher: Dispatcher,
        caller: CallerLoop,
        *,
        downloader: bool,
        only_counts: bool = False,
    ) -> None:
        super().__init__(dispatcher, caller)
        self.start = start
        self.calls = ConsumerCalls(self.output.arrivals)
        self._planner, self._settings, self._has_downloader = planner, settings, downloader
        self._only_counts = only_counts
        self.steps_counted = 0
        """The steps of the epoch, if the pass ``only_counts`` them and builds no batch."""
        self._asked_at = time.perf_counter()
        self._stages: Stages | None = None
        self._final: tuple[int, State] | None = None
        """The number of batches and the state after the last, once all are planned."""

    def needs_consumer(self) -> bool:
        return self.output.can_answer() or bool(self.calls.pending)

    @property
    def complete(self) -> bool:
        """Whether the consumer has taken every batch."""
        return self._final is not None and self.output.taken == self._final[0]

    def state(self) -> State | None:
        """Return the state after the batches taken so far, or ``None`` at a fresh start."""
        if self._final is not None and self.complete:
            return self._final[1]
        if (last := self.output.last_taken) is None:
            return self.start.state
        if not self._settings.in_order:
            return self._state_of_unordered()
        assert last.state_after is not None
        return last.state_after()

    def _state_of_unordered(self) -> State:
        """Return the state after the last batch, which may be taken before planning has ended."""
        stages = self._stages
        if stages and stages.planned == self.output.taken and (last := stages.last_planned):
            assert last.state_after is not None
            if (state := last.state_after()).done:
                return state
        raise StateError(
            "With in_order=False there is no position in mid-epoch. Save the state "
            "between epochs, or pass in_order=True."
        )

    async def run(self, engine: Engine) -> None:
        settings, stats = self._settings, self.dispatcher.stats
        timers = stats.serial, stats.coroutines
        runner = CoroutineRunner(self.caller, settings.concurrency, settings.timeout, *timers)
        update_io_context(
            loader=stats.io, stats=stats.io, concurrency=settings.concurrency, coroutines=runner
        )
        update_io_context(skips=settings.skips)
        stats.pass_begins(self._asked_at)
        await engine.enter_contexts(self.caller)
        async with contextlib.AsyncExitStack() as stack:
            # Connections stay open for the whole pass.
            scheduler = stack.enter_context(current_scheduler())
            if self._has_downloader:
                await stack.enter_async_context(downloader_for(scheduler))
            await self._planner.open()
            stats.data_opened()
            async with task_group() as group:
                group.start_soon(self.dispatcher.run)
                stages, final = await self._run_epoch(engine)
                if not stages.planned and not stages.error and self.start.rolls_over:
                    start = final.at_epoch(self.start.epoch + 1, settings.world_size)
                    start = dataclasses.replace(start, cursor=final.cursor)
                    self.start = EpochStart(start.epoch, start)
                    stages, final = await self._run_epoch(engine)
                if stages.error is None:
                    self._final = stages.planned, final
                self.dispatcher.close(stages.error)

    async def _run_epoch(self, engine: Engine) -> tuple[Stages, State]:
        planner, stats, (epoch, state, _) = self._planner, self.dispatcher.stats, self.start
        await self._begin_epoch(engine)
        await engine.load_program()
        blocks = BlockJobs(planner.node, engine.backend, self.dispatcher, self._settings, epoch)
        update_io_context(workers=blocks)
        async with task_group() as group, contextlib.AsyncExitStack() as stack:
            stack.callback(group.cancel_scope.cancel)
            # A later epoch would only say the same, and an endless one repeats its data by design.
            if not stats.batches and not planner.node.traits.is_endless:
                stack.enter_context(counting_refetches())
            if self._settings.rank == 0:
                group.start_soon(blocks.show_progress)
            plan = await stack.enter_async_context(planner.plan(state, epoch, stats))
            if self._only_counts:
                blocks.expect(plan.samples_to_measure)
                self.steps_counted = await plan.count()
            stats.ready_to_plan()
            holds = not engine.backend.elsewhere
            self._stages = Stages(plan, planner.node, self._settings, self.dispatcher, holds=holds)
            await self._stages.run()
            final = plan.final()
        return self._stages, final

    async def _begin_epoch(self, engine: Engine) -> None:
        """Tell the dataset its epoch and measure it, and then fork the workers if that is due.

        The consumer's thread forks, since the dataset may need the handles that are bound to it.
        No thread of this loader is at work yet, so none holds a lock that the fork would copy.
        """
        begin = functools.partial(self._planner.begin_epoch, self.start.epoch)
        fork = engine.backend.fork
        if fork is None:
            await to_thread.run_sync(begin, abandon_on_cancel=True)
            return
        calls: list[Callable[[], None]] = [begin]
        if self.caller.loop is not None:
            # A ``__len__`` may block the consumer's loop, so it gets that thread only if it fails
            # on another. An error that has some other cause is raised by the second call.
            with contextlib.suppress(Exception):
                await to_thread.run_sync(begin, abandon_on_cancel=True)
                calls.clear()
        if not engine.is_loaded:
            calls.append(lambda: fork(engine.make_program()))
        for call in calls:
            await self.calls.ask(call)
