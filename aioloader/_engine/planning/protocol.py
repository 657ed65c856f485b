"""What the plan stage asks of a planner."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._data.node import Node
from aioloader._engine.planning.script_epochs import tell_datasets
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch
from aioloader._order import State

_MOST_TOGETHER = 256


@dataclass(frozen=True)
class Lookahead:
    """Says how far fetching should run ahead of building."""

    batches: int = 0
    together: int | None = None
    """How many batches are fetched as a group, if not as many as go into one job."""


class Plan(Protocol):
    """The batches of one epoch, from where its pass starts."""

    @property
    def lookahead(self) -> Lookahead: ...

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        """Return at most ``count`` more batches, and none only at the end."""

    def final(self) -> State:
        """Return the state once every batch is delivered."""


class Planner(Protocol):
    """Knows a loader's order, and makes a ``Plan`` for each epoch. Its plain methods may block."""

    @property
    def node(self) -> Node:
        """The node that the tasks' keys refer to."""

    @property
    def user_objects(self) -> Sequence[object]:
        """The users' datasets or stream, whose ``__aenter__`` is to be honoured."""

    @property
    def epoch_holders(self) -> Sequence[object]:
        """The users' datasets, stream or sampler, which are told the epoch if they ask for it."""

    @property
    def endless(self) -> bool:
        """Whether there are no epochs, and each pass goes on where the last one stopped."""

    def counter(self) -> "StepCounter | None":
        """Return a planner whose pass counts an epoch's steps, or ``None`` if ``length`` does."""

    def length(self) -> int:
        """Return the number of batches in a whole epoch."""

    def start(self, epoch: int) -> State:
        """Return the state at the start of an epoch."""

    def accept(self, state: State) -> State:
        """Return the state to go on from once this one is loaded, or raise ``StateError``."""

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        """Return how an epoch starts after a pass that was stopped, if not afresh."""

    def begin_epoch(self, epoch: int) -> None:
        """Tell the open dataset its epoch and measure it, before workers take their copy."""

    def forget_length(self) -> None:
        """Measure the dataset again when next asked, since no worker has a copy of it."""

    def plan(
        self, state: State | None, epoch: int, stats: StatsCollector
    ) -> AbstractAsyncContextManager[Plan]:
        """Plan from ``state`` on, or else from the start of ``epoch``."""


class StepCounter(Planner, Protocol):
    """A planner whose pass has no batches, and only counts them."""

    steps_counted: int


def lookahead_for(node: Node, settings: Settings, layout: Layout | None = None) -> Lookahead:
    """Return the lookahead that keeps coroutines, or downloads, busy."""
    if node.traits.is_async:
        in_bulk = node.traits.awaits_in_bulk
        batches = -(-settings.concurrency // (1 if in_bulk else settings.rows))
        # Batches that are fetched together wait for the slowest of them.
        return Lookahead(batches, 1 if in_bulk or not settings.in_order else None)
    if layout is None or not layout.costly:
        return Lookahead()
    # A window's first batch needs all of its blocks, so the next window has to be in sight.
    block = layout.rows / max(1, layout.blocks) / settings.rows
    window = min(layout.window, max(layout.blocks, 32)) * block
    return Lookahead(int(2 * window) + 1, int(min(max(1, block, window / 4), _MOST_TOGETHER)))


def wants_equal_batches(settings: Settings) -> bool:
    """Tell whether the ranks' batches must have one size, even if the data is not shuffled."""
    return settings.fills_ranks or settings.padded_sample is not None


def state_to_run(state: State | None, fresh: State, layout: Layout, settings: Settings) -> State:
    """Return where to go on from. The start of an epoch takes only its modes from ``state``."""
    if state is None:
        return fresh
    if state.position or state.done:
        state.check(fresh)
        return replace(state, identity=fresh.identity)
    return fresh.in_modes_of(state, layout, settings.shuffle_window)


def check_in_its_epoch(state: State, planner: Planner) -> None:
    """Raise ``StateError`` unless a state fits the data, whose length may depend on the epoch."""
    try:
        state.check(planner.start(state.epoch))
    except StateError:
        if not tell_datasets(planner.node, state.epoch):
            raise
        planner.forget_length()
        state.check(planner.start(state.epoch))
