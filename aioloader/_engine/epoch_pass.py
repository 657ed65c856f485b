"""One iteration over a ``DataLoader``: open the data, load the workers, and run an epoch."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from anyio import to_thread

from aioloader._base.context import update_io_context
from aioloader._base.coroutines import CallerLoop, CoroutineRunner
from aioloader._base.errors import StateError
from aioloader._base.settings import Settings
from aioloader._base.waiting import running_loop, task_group
from aioloader._data.keys import as_list
from aioloader._engine.block_jobs import BlockJobs
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.engine import ConsumerCalls, Engine, Pass
from aioloader._engine.plan import Plan
from aioloader._engine.planner import Planner
from aioloader._engine.stages import Stages
from aioloader._engine.steps import Steps
from aioloader._order import State
from aioloader._order.state import CursorState
from aioloader._storage.remote.downloader import downloader_for
from aioloader._storage.scheduler import counting_refetches, current_scheduler


class EpochStart(NamedTuple):
    """Says where a pass begins."""

    epoch: int
    state: State | None
    """The state to go on from, or ``None`` for the fresh start of the epoch."""
    rolls_over: bool = False
    """Whether to go on with the next epoch if ``state`` has nothing left."""
    skip: int = 0
    """How many steps to skip first."""


def cannot_wait() -> RuntimeError:
    return RuntimeError(
        "The next batch depends on coroutines that need this event loop, so explain() cannot wait "
        "for it here. Call `await asyncio.to_thread(loader.explain)`."
    )


def _ends_alike(final: State) -> bool:
    """Tell whether an epoch ends at one step on all ranks. If not, a skip stops at its end."""
    return final.rank is None or final.world_size == 1


class EpochPass(Pass):
    """A pass whose batches come from a planner. ``run`` is on the loader's loop.

    The consumer's thread reads its place, skips and explains its steps, and makes the ``calls``.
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
        is_held: bool = False,
    ) -> None:
        super().__init__(dispatcher, caller)
        self.start, self.rolls_over = start, start.rolls_over
        self.steps = Steps(self.output, start.skip, in_order=settings.in_order, is_held=is_held)
        self.successor: EpochPass | None = None
        """The pass that goes on in place of this one, after a batch that was skipped has failed."""
        self.cursor_at_end: CursorState | None = None
        self.calls = ConsumerCalls(self.output.arrivals)
        self._planner, self._settings, self._has_downloader = planner, settings, downloader
        self._only_counts, self._began_held = only_counts, is_held
        self.steps_counted = 0
        """The steps of the epoch, if the pass ``only_counts`` them and builds no batch."""
        self._asked_at = time.perf_counter()
        self._stages: Stages | None = None
        self._final: tuple[int, State] | None = None
        """The number of batches and the state after the last, once all are planned."""

    def needs_consumer(self) -> bool:
        return self.output.can_answer() or bool(self.calls.pending)

    def stop(self, why: str = "it was dropped") -> None:
        super().stop(why)
        self.steps.forget()
        if self.successor is not None:
            self.successor.stop(why)

    @property
    def complete(self) -> bool:
        """Whether the consumer has taken or skipped every batch."""
        return self._final is not None and self.output.passed == self._final[0]

    @property
    def can_go_on(self) -> bool:
        """Whether the pass was neither stopped nor has met an error."""
        return not (self.stopped or self.output.error or self.steps.error)

    @property
    def is_running(self) -> bool:
        """Whether the loop over this pass has more to get: a batch, or an error."""
        has_failed = self.output.exhausted and self.output.error is None
        return not (self.stopped or self.complete or has_failed)

    @property
    def failed_on_a_skipped_batch(self) -> bool:
        """Whether the error that ended the pass is about a batch that nobody wants any more."""
        output = self.output
        if output.error is None or output.failed is None or self.stopped:
            return False
        return self._settings.in_order and output.taken + len(output.ready) < output.skip_until

    def state(self) -> State | None:
        """Return the state after the batches so far, or ``None`` at a fresh start."""
        return self.place()[0]

    def place(self) -> tuple[State | None, int]:
        """Return the ``state``, and how many steps from there are still to be skipped."""
        final, start = self._final if self.complete else None, self.start
        last, to_skip = self.steps.place()
        if final is not None:
            return final[1], to_skip
        if last is None:
            return start.state, to_skip
        if self.output.taken and not self._settings.in_order:
            return self._state_of_unordered(), to_skip
        assert last.state_after is not None
        return last.state_after(), to_skip

    def wait_for(self, is_known: Callable[[], object]) -> bool:
        """Block until planning has come this far or has ended. If that would hang, return false."""

        def is_ready() -> bool:
            has_ended = self.output.ended or self._final or self.steps.error
            return bool(is_known() or has_ended)

        loop = self.caller.loop
        if loop is not None and loop is running_loop() and self._planner.awaits_to_plan:
            return is_ready()
        self.steps.is_watched = True
        try:
            while not is_ready():
                self.output.arrivals.block_until(lambda: is_ready() or self.calls.pending)
                self.calls.make()
        finally:
            self.steps.is_watched = False
        return True

    def finish_skipping(self) -> None:
        """Block until the place after the skipped steps is known, unless that would hang."""
        if self.steps.to_skip:
            self.wait_for(lambda: not self.steps.to_skip)

    def explain(self) -> list[list[dict[str, Any]]] | None:
        """Return what each row of the next batch is made of, or ``None`` if there is none."""
        if not self.wait_for(self.steps.upcoming):
            raise cannot_wait()
        step = self.steps.upcoming()
        if step is None:
            error = self.steps.error or self.output.error
            if error is not None and not self.failed_on_a_skipped_batch:
                raise error
            return None
        if self._settings.pad_last:
            step = step.padded_to(self._settings.rows)
        node, keys = self._planner.node, as_list(step.task.keys)
        traces = step.traces or [None] * len(keys)
        rows = [node.origins(key, trace) for key, trace in zip(keys, traces, strict=False)]
        return rows + [[] for _ in range(step.task.pads)]

    def _state_of_unordered(self) -> State:
        """Return the state after the last batch, which may be taken before planning has ended."""
        stages = self._stages
        if stages and stages.planned == self.output.passed and (last := stages.last_planned):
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
        # The consumer's loop is blocked while it looks ahead, and then planning needs no context.
        if self._began_held and not self._planner.awaits_to_plan:
            self.steps.on_release = functools.partial(engine.enter_contexts, self.caller)
        else:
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
                stages, final = await self._run_epochs(engine)
                if self.steps.passed_over and not stages.planned:
                    self.dispatcher.review = None  # It was not failures that left no batch.
                if stages.error is None:
                    self._final = stages.planned, final
                self.dispatcher.close(stages.error)

    async def _run_epochs(self, engine: Engine) -> tuple[Stages, State]:
        """Run the epoch, or if nothing is left of it and the pass rolls over, a later one."""
        is_first = True
        while True:
            passed_before = self.steps.passed_over
            stages, final = await self._run_epoch(engine)
            was_skipped = self.steps.passed_over > passed_before
            goes_on = _ends_alike(final) if was_skipped else is_first
            if stages.planned or stages.error or not (self.rolls_over and goes_on):
                return stages, final
            start = final.at_epoch(self.start.epoch + 1, self._settings.world_size)
            start = dataclasses.replace(start, cursor=final.cursor)
            self.start, is_first = EpochStart(start.epoch, start), False

    async def _run_epoch(self, engine: Engine) -> tuple[Stages, State]:
        planner, stats = self._planner, self.dispatcher.stats
        epoch, state = self.start.epoch, self.start.state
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
            plan = await stack.enter_async_context(planner.plan(state, epoch, stats, self.steps))
            if self._only_counts:
                blocks.expect(plan.samples_to_measure)
                self.steps_counted = await plan.count()
            stats.ready_to_plan()
            self.steps.on_end = functools.partial(self._note_the_end, plan)
            stack.callback(setattr, self.steps, "on_end", None)  # The plan holds samples.
            holds = not engine.backend.elsewhere
            self._stages = Stages(plan, planner.node, self._settings, self.dispatcher, holds=holds)
            await self._stages.run()
            final = plan.final()
        return self._stages, final

    def _note_the_end(self, plan: Plan, sent: int) -> None:
        final, self.cursor_at_end = plan.final(), plan.cursor_state()
        if not _ends_alike(final):
            self.steps.to_skip = 0
        if sent:  # Otherwise the pass may yet roll over.
            self._final = sent, final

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
