"""Planning an order that can be computed at any position: exact, elastic, and resumed at once."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from anyio import to_thread

from aioloader._base.layout import Layout
from aioloader._data.node import Node
from aioloader._data.user import user_objects
from aioloader._engine.adaptive import Shuffling
from aioloader._engine.planning.identifying import Identities
from aioloader._engine.planning.protocol import (
    Lookahead,
    Plan,
    check_in_its_epoch,
    lookahead_for,
    state_to_run,
    wants_equal_batches,
)
from aioloader._engine.planning.room import Window, check_room, window_blocks, window_rows
from aioloader._engine.planning.script_epochs import tell_datasets
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch, Task
from aioloader._order import BatchIndices, Sampler, Schedule, Shuffle, State, start_state


class ComputedPlanner:
    """The ``Planner`` of indexed data in a shuffle mode, or under one of our own samplers."""

    endless = False

    def __init__(
        self, node: Node, settings: Settings, shuffle: Shuffle, sampler: Sampler[Any] | None
    ) -> None:
        self.node = node
        self.user_objects = user_objects(node)
        self.epoch_holders = self.user_objects
        self._settings = settings
        self._shuffle = shuffle
        self._sampler = sampler
        self._identities = Identities()
        self._measured: Layout | None = None
        """The layout as the workers' copy of the dataset has it."""

    def length(self) -> int:
        layout = self._layout()
        return len(self._schedule(layout, self._start(layout, 0)))

    def counter(self) -> None:
        """Return nothing, since ``length`` knows the steps."""

    def start(self, epoch: int) -> State:
        return self._start(self._layout(), epoch)

    def accept(self, state: State) -> State:
        check_in_its_epoch(state, self)
        return state

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        return None

    def begin_epoch(self, epoch: int) -> None:
        if tell_datasets(self.node, epoch):
            self.forget_length()
        self._measured = self._layout()
        self._shuffling().prepare_caches()

    def forget_length(self) -> None:
        self._measured = None

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, stats: StatsCollector
    ) -> AsyncIterator[Plan]:
        def make() -> Plan:
            layout = self._layout()
            start = state_to_run(state, self._start(layout, epoch), layout, self._settings)
            rows = window_rows(layout, start) if self._sampler is None else 0
            blocks = window_blocks(layout, start, self._settings.shuffle_window)
            check_room([Window(self.node, rows, blocks)], shuffled=True)
            lookahead = lookahead_for(self.node, self._settings, start.blocks_to_shuffle(layout))
            return _ScheduledPlan(self._schedule(layout, start), epoch, self._settings, lookahead)

        yield await to_thread.run_sync(make, abandon_on_cancel=True)

    def _layout(self) -> Layout:
        if self._measured is not None:
            return self._measured
        self.node.open_blocking()
        return self.node.layout()

    def _start(self, layout: Layout, epoch: int) -> State:
        settings = self._settings
        return start_state(
            layout,
            shuffle=self._shuffling().mode_of(layout),
            sampler=self._sampler,
            shard_by=settings.shard_by,
            seed=settings.seed,
            epoch=epoch,
            world_size=settings.world_size,
            window_bytes=settings.shuffle_window,
            identity=self._identities.of(self.node),
        )

    def _shuffling(self) -> Shuffling:
        return Shuffling(self._shuffle, self.node)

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
            equal_batches=wants_equal_batches(settings),
        )


class _ScheduledPlan:
    """The ``Plan`` that turns the steps of a ``Schedule`` into tasks."""

    def __init__(
        self, schedule: Schedule, epoch: int, settings: Settings, lookahead: Lookahead
    ) -> None:
        self.lookahead = lookahead
        self._schedule = schedule
        self._steps = len(schedule)
        self._epoch = epoch
        self._has_padded_sample = settings.padded_sample is not None
        self._taken = 0

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        steps = self._schedule.take(self._taken, count)
        first, self._taken = self._taken, self._taken + len(steps)
        return [self._batch(step, indices) for step, indices in enumerate(steps, first)]

    def final(self) -> State:
        return self._schedule.state_after(self._steps)

    def _batch(self, step: int, indices: BatchIndices) -> PlannedBatch:
        keys, padding, draws = indices
        pads = padding if self._has_padded_sample else 0
        # Counted from the end, a batch keeps its number when the epoch is resumed.
        task = Task(keys[:-pads] if pads else keys, self._epoch, self._steps - step, pads, draws)
        return PlannedBatch(task, functools.partial(self._schedule.state_after, step + 1), padding)
