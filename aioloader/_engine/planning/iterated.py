"""Planning an order that is known only by iterating: a user's sampler, or a stream."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from aioloader._data.node import Node
from aioloader._engine.planning.backlog import Backlog
from aioloader._engine.planning.input_queue import InputQueue
from aioloader._engine.planning.protocol import Lookahead, Plan, check_in_its_epoch
from aioloader._engine.planning.reader import source_state, used_before
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch
from aioloader._order import State


class Items(Protocol):
    """What an ``IteratedPlanner`` iterates: a sampler's keys or batches, or a stream's samples."""

    node: Node
    user_objects: Sequence[object]
    iterable: Any
    """The user's object, which may have a ``state_dict`` of its own."""
    backlog: Backlog | None
    """What keeps the items that were read ahead, if the iterable gives each only once."""
    per_batch: int
    """How many items make one step's batch, on all ranks together."""
    lookahead: Lookahead

    def ranks_to_feed(self, start: State) -> int:
        """Return how many items the last step must have, by taking from the one before, or 0."""

    def count(self) -> int:
        """Return the number of items in an epoch, or raise ``TypeError``."""

    def fresh_state(self, epoch: int) -> State:
        """Return the start of an epoch, without the iterable's own state."""

    def accept(self, state: State) -> State:
        """Check what only this kind of items knows about a state that is being loaded."""

    def carried_over(self, stopped_at: Callable[[], State | None]) -> Any:
        """Return the ``State.source`` that an epoch starts from after a pass that was stopped."""

    def begin_epoch(self, epoch: int) -> None: ...

    async def identified(self, start: State) -> State:
        """Return a pass's start with its ``identity``, or raise if that is other data's."""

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
        self.epoch_holders = [*items.user_objects, items.iterable]
        self._items, self._settings = items, settings

    def length(self) -> int:
        whole, rest = divmod(self._items.count(), self._items.per_batch)
        return whole + (rest > 0 and not self._settings.drop_last)

    def counter(self) -> None:
        """Return nothing, since ``length`` knows the steps."""

    def start(self, epoch: int) -> State:
        fresh = self._items.fresh_state(epoch)
        source = self._backlog_state() or source_state(self._items.iterable)
        return dataclasses.replace(fresh, source=source)

    def accept(self, state: State) -> State:
        check_in_its_epoch(state, self)
        return self._items.accept(state)

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        if (source := self._backlog_state() or self._items.carried_over(stopped_at)) is None:
            return None
        return dataclasses.replace(self._items.fresh_state(epoch), source=source)

    def _backlog_state(self) -> dict[str, int] | None:
        """Say how many items earlier passes have used up, which a replay must pass over too."""
        backlog = self._items.backlog
        return None if backlog is None else {"before": backlog.used}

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
        start = await self._items.identified(start)
        if self._items.backlog is not None and not (start.position or start.done):
            source = {**(self._backlog_state() or {}), **(start.source or {})}
            start = dataclasses.replace(start, source=source)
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
        self._ranks = items.ranks_to_feed(start)
        self._before = used_before(start)
        self._planned_to = self._number_at(start.position, start.source)
        """In a backlog, the number of the first item that is in no batch yet."""

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        size, first = self._items.per_batch, self._queue.taken
        items = await self._queue.take(size, count, self._settings.max_wait, ranks=self._ranks)
        if not items or (len(items) < size and self._settings.drop_last):
            if self._items.backlog is not None and not self._start.done:
                self._items.backlog.drop_from(self._planned_to)
            return []
        return [self._batch(items[at : at + size], first + at) for at in range(0, len(items), size)]

    def final(self) -> State:
        return self._state(self._queue.taken, self._queue.final_source_state, done=True)

    def _batch(self, items: list[Any], position: int) -> PlannedBatch:
        queue, end = self._queue, position + len(items)
        source = queue.source_state_at(end)
        is_last = queue.exhausted and end == queue.taken
        after = self.final if is_last else functools.partial(self._state, end, source)
        batch = self._items.batch(items, position, after)
        if (backlog := self._items.backlog) is None:
            return batch
        first, self._planned_to = self._planned_to, self._number_at(end, source)
        release = functools.partial(backlog.release, first, self._planned_to)
        return batch._replace(on_delivered=release)

    def _number_at(self, position: int, source: Any) -> int:
        """Count the items that were read up to a position, those that filters dropped too."""
        return self._before + int((source or {}).get("read", position))

    def _state(self, position: int, source: Any, done: bool = False) -> State:
        if self._before and not done:
            source = {**(source or {}), "before": self._before}
        return dataclasses.replace(self._start, position=position, source=source, done=done)
