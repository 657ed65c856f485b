"""Planning indexed data in our own order: exact, elastic, and resumed in no time."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aioloader._base.deferred import to_thread
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._datasets import Dataset, users_objects
from aioloader._datasets.awaiting import Awaiter
from aioloader._order import Deal, Sampler, Schedule, Shuffle, State, start_state
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.plan import Lookahead, Plan, Step
from aioloader._pipeline.recipe import Task, forward_epoch
from aioloader._pipeline.settings import Settings

_LONGEST_STRIDE = 256


def lookahead_for(dataset: Dataset, settings: Settings, layout: Layout | None = None) -> Lookahead:
    """Return the lookahead that keeps coroutines, or downloads, busy."""
    if dataset._awaits:
        in_bulk = any(part._awaits and part._reads_in_bulk for part in dataset._walk())
        steps = -(-settings.concurrency // (1 if in_bulk else settings.rows))
        # Steps that are fetched together wait for the slowest of them.
        return Lookahead(steps, 1 if in_bulk or not settings.in_order else None)
    if layout is None or not layout.costly:
        return Lookahead()
    # A window's first batch needs all of its blocks, so the next window has to be in sight.
    block = layout.rows / max(1, int((layout.block_rows > 0).sum())) / settings.rows
    window = layout.window * block
    return Lookahead(int(2 * window) + 1, int(min(max(1, block, window / 4), _LONGEST_STRIDE)))


class IndexedPlanner:
    def __init__(
        self, dataset: Dataset, settings: Settings, shuffle: Shuffle, sampler: Sampler[Any] | None
    ) -> None:
        self.dataset = dataset
        self.residents = users_objects(dataset)
        self._settings = settings
        self._shuffle = shuffle
        self._sampler = sampler
        self._pinned: Layout | None = None

    def length(self) -> int:
        layout = self._layout()
        return len(self._schedule(layout, self._start(layout, 0)))

    def start(self, epoch: int) -> State:
        return self._start(self._layout(), epoch)

    def accept(self, state: State) -> State:
        try:
            state.check(self.start(state.epoch))
        except StateError:
            # A dataset's length may depend on its epoch.
            if not forward_epoch(self.dataset, state.epoch):
                raise
            self.unpin()
            state.check(self.start(state.epoch))
        return state

    def carried_over(self, state: State | None, epoch: int) -> State | None:
        return None

    def unpin(self) -> None:
        """Measure the dataset again: it has a new epoch, or new workers will see it."""
        self._pinned = None

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, awaiter: Awaiter, meter: Meter
    ) -> AsyncIterator[Plan]:
        def prepare() -> Plan:
            if forward_epoch(self.dataset, epoch):
                self._pinned = None
            # Workers see the dataset as it was at the first batch, so its length stays too.
            layout = self._pinned = self._layout()
            fresh = self._start(layout, epoch)
            schedule = self._schedule(layout, _in_modes_of(state, fresh))
            lookahead = lookahead_for(self.dataset, self._settings, layout)
            return _IndexedPlan(schedule, epoch, self._settings, lookahead)

        await self.dataset._open()
        yield await to_thread.run_sync(prepare, abandon_on_cancel=True)

    def _layout(self) -> Layout:
        if self._pinned is not None:
            return self._pinned
        self.dataset._open_blocking()
        return self.dataset._layout()

    def _start(self, layout: Layout, epoch: int) -> State:
        settings = self._settings
        return start_state(
            layout,
            shuffle=self._shuffle,
            sampler=self._sampler,
            shard_by=settings.shard_by,
            seed=settings.seed,
            epoch=epoch,
            world_size=settings.world_size,
        )

    def _schedule(self, layout: Layout, state: State) -> Schedule:
        settings = self._settings
        return Schedule(
            layout,
            state,
            sampler=self._sampler,
            batch_size=settings.rows,
            drop_last=settings.drop_last,
            rank=settings.rank,
            world_size=settings.world_size,
        )


def _in_modes_of(state: State | None, fresh: State) -> State:
    """Return where to go on from. An epoch's start takes only its modes from ``state``."""
    if state is None:
        return fresh
    if state.position or state.done:
        state.check(fresh)
        return state
    order = state.order if state.order in set(Shuffle) else fresh.order
    return dataclasses.replace(fresh, order=order, shard_by=state.shard_by)


class _IndexedPlan:
    def __init__(
        self, schedule: Schedule, epoch: int, settings: Settings, lookahead: Lookahead
    ) -> None:
        self.lookahead = lookahead
        self._schedule = schedule
        self._steps = len(schedule)
        self._epoch = epoch
        self._pads = settings.padded_sample is not None
        self._taken = 0

    async def take(self, count: int) -> Sequence[Step]:
        deals = self._schedule.take(self._taken, count)
        first, self._taken = self._taken, self._taken + len(deals)
        return [self._step(number, deal) for number, deal in enumerate(deals, first)]

    def final(self) -> State:
        return self._schedule.state_after(self._steps)

    def _step(self, number: int, deal: Deal) -> Step:
        keys, fill, draws = deal
        pads = fill if self._pads else 0
        # Counted from the end, a batch keeps its number when the epoch is resumed.
        task = Task(keys[:-pads] if pads else keys, self._epoch, self._steps - number, pads, draws)
        return Step(task, functools.partial(self._schedule.state_after, number + 1), fill)
