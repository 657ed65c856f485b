"""Planning an order that is known only by iterating: a user's sampler, or a stream."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from aioloader._datasets.node import Node
from aioloader._order import State
from aioloader._pipeline.planning.input_queue import InputQueue
from aioloader._pipeline.planning.protocol import Lookahead, Plan, check_in_its_epoch
from aioloader._pipeline.planning.reader import source_state
from aioloader._pipeline.settings import Settings
from aioloader._pipeline.stats.collector import StatsCollector
from aioloader._pipeline.tasks import PlannedBatch


class Items(Protocol):
    """What an ``IteratedPlanner`` iterates: a sampler's keys or batches, or a stream's samples."""

    node: Node
    user_objects: Sequence[object]
    iterable: Any
    """The user's object, which may have a ``state_dict`` of its own."""
    per_batch: int
    """How many items make one step's batch, on all ranks together."""
    lookahead: Lookahead

    def count(self) -> int:
        """Return the number of items in an epoch, or raise ``TypeError``."""

    def fresh_state(self, epoch: int) -> State:
        """Return the start of an epoch, without the iterable's own state."""

    def accept(self, state: State) -> State:
        """Check what only this kind of items knows about a state that is being loaded."""

    def carried_over(self, stopped_at: Callable[[], State | None]) -> Any:
        """Return the ``State.source`` that an epoch starts from after a pass that was stopped."""

    def begin_epoch(self, epoch: int) -> None: ...

    def reading(
        self, start: State, queue: InputQueue, stats: StatsCollector
    ) -> contextlib.AbstractAsyncContextManager[object]:
        """Fill the queue with the items after ``start``, from entry until exit."""

    def batch(self, items: list[Any], position: int, after: Callable[[], State]) -> PlannedBatch:
        """Return the batch of the next items that were read, which start at ``position``."""


class IteratedPlanner:
    """The ``Planner`` that cuts batches from items as they arrive. A position counts items."""

    endless = False

    def __init__(self, items: Items, settings: Settings) -> None:
        self.node, self.user_objects = items.node, items.user_objects
        self._items, self._settings = items, settings

    def length(self) -> int:
        whole, rest = divmod(self._items.count(), self._items.per_batch)
        return whole + (rest > 0 and not self._settings.drop_last)

    def counter(self) -> None:
        """Return nothing, since ``length`` knows the steps."""

    def start(self, epoch: int) -> State:
        fresh = self._items.fresh_state(epoch)
        return dataclasses.replace(fresh, source=source_state(self._items.iterable))

    def accept(self, state: State) -> State:
        check_in_its_epoch(state, self)
        return self._items.accept(state)

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        if (source := self._items.carried_over(stopped_at)) is None:
            return None
        return dataclasses.replace(self._items.fresh_state(epoch), source=source)

    def begin_epoch(self, epoch: int) -> None:
        self._items.begin_epoch(epoch)
        self._fresh = self._items.fresh_state(epoch)

    def forget_length(self) -> None:
        """Do nothing, since no length is kept from one epoch to the next."""

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, stats: StatsCollector
    ) -> AsyncIterator[Plan]:
        start = dataclasses.replace(state or self._fresh, world_size=self._settings.world_size)
        queue = InputQueue(start.position, timed=self._settings.max_wait is not None)
        plan = _IteratedPlan(self._items, start, queue, self._settings)
        if start.done:
            queue.end(start.source)
            yield plan
        else:
            async with self._items.reading(start, queue, stats):
                yield plan


class _IteratedPlan:
    def __init__(self, items: Items, start: State, queue: InputQueue, settings: Settings) -> None:
        self.lookahead = items.lookahead
        self._items, self._start, self._queue, self._settings = items, start, queue, settings

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        size, first = self._items.per_batch, self._queue.taken
        items = await self._queue.take(size, count, self._settings.max_wait)
        if len(items) < size and self._settings.drop_last:
            return []
        return [self._batch(items[at : at + size], first + at) for at in range(0, len(items), size)]

    def final(self) -> State:
        return self._state(self._queue.taken, self._queue.final_source_state, done=True)

    def _batch(self, items: list[Any], position: int) -> PlannedBatch:
        queue, end = self._queue, position + len(items)
        if queue.exhausted and end == queue.taken:
            return self._items.batch(items, position, self.final)
        after = functools.partial(self._state, end, queue.source_state_at(end))
        return self._items.batch(items, position, after)

    def _state(self, position: int, source: Any, done: bool = False) -> State:
        return dataclasses.replace(self._start, position=position, source=source, done=done)
