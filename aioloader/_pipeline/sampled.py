"""Planning indexed data in the order of a user's own sampler."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.deferred import to_thread
from aioloader._datasets import Dataset, unwrap, users_objects
from aioloader._datasets.awaiting import Awaiter
from aioloader._datasets.keys import Keys
from aioloader._order import State
from aioloader._pipeline.feed import Feed
from aioloader._pipeline.indexed import lookahead_for
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.plan import Lookahead, Plan, Step
from aioloader._pipeline.pump import Pump, is_stateful, snapshot
from aioloader._pipeline.recipe import Task, forward_epoch
from aioloader._pipeline.settings import Settings

_MOST_REMEMBERED = 1 << 32


class SampledPlanner:
    """``sampler`` yields keys or, if ``batched``, whole batches of them."""

    def __init__(self, dataset: Dataset, settings: Settings, sampler: Any, batched: bool) -> None:
        self.dataset = dataset
        self.residents = users_objects(dataset)
        self._settings = settings
        self._sampler = sampler
        self._batched = batched
        self._unit = 1 if batched else settings.rows

    def length(self) -> int:
        whole, rest = divmod(len(self._sampler), self._unit)
        return whole + (rest > 0 and not self._settings.drop_last)

    def start(self, epoch: int) -> State:
        return dataclasses.replace(self._start(epoch), source=snapshot(self._sampler))

    def _start(self, epoch: int) -> State:
        self.dataset._open_blocking()
        rows = len(self.dataset) if hasattr(type(unwrap(self.dataset)), "__len__") else None
        counts = "batches" if self._batched else "keys"
        return State(self._settings.seed, epoch, "sampler", "row", rows, counts, 1, 0)

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, awaiter: Awaiter, meter: Meter
    ) -> AsyncIterator[Plan]:
        def prepare() -> tuple[State, Lookahead]:
            forward_epoch(self.dataset, epoch)
            start = state or self._start(epoch)
            layout = None if start.rows is None else self.dataset._layout()
            return start, lookahead_for(self.dataset, self._settings, layout)

        await self.dataset._open()
        start, lookahead = await to_thread.run_sync(prepare, abandon_on_cancel=True)
        plan = _SampledPlan(start, self._settings, self._batched, lookahead)
        if start.done:
            plan.feed.end(start.source)
            yield plan
            return
        pump = Pump(self._sampler, plan.feed, start.seed, epoch, start.source, self._unit)
        pump.convert = _as_keys if self._batched else None
        if not self.dataset._gathers:
            plan.draws = _Draws(None if is_stateful(self._sampler) else start.rows)
            pump.replayed = plan.replayed
        async with pump.running(awaiter.caller):
            yield plan


class _Draws:
    """Tells a key's first draw of the epoch (0) from its repeats, for ``random_map``.

    Where that cannot be remembered, or rebuilt on resume, every draw counts as a repeat.
    """

    def __init__(self, rows: int | None) -> None:
        self._seen = np.zeros(rows if rows and rows < _MOST_REMEMBERED else 0, bool).data

    def of(self, keys: Keys, position: int) -> list[int]:
        seen, draws = self._seen, []
        for draw, key in enumerate(keys, position + 1):
            first = isinstance(key, int | np.integer) and 0 <= key < len(seen) and not seen[key]
            if first:
                seen[key] = True
            draws.append(0 if first else draw)
        return draws


class _SampledPlan:
    def __init__(self, start: State, settings: Settings, batched: bool, lookahead: Lookahead):
        self.lookahead = lookahead
        self.feed = Feed(start.position, timed=settings.max_wait is not None)
        self.draws: _Draws | None = None
        self._start = start
        self._settings = settings
        self._batched = batched

    def replayed(self, item: Any) -> None:
        if self.draws is not None:
            self.draws.of(item if self._batched else [item], 0)

    async def take(self, count: int) -> Sequence[Step]:
        unit, position = 1 if self._batched else self._settings.rows, self.feed.taken
        items = await self.feed.take(unit, count, self._settings.max_wait)
        if len(items) < unit and self._settings.drop_last:
            return []
        steps = []
        for first in range(0, len(items), unit):
            keys = items[first] if self._batched else items[first : first + unit]
            steps.append(self._step(keys, position, position + min(unit, len(items) - first)))
            position += unit
        return steps

    def final(self) -> State:
        return self._after(self.feed.taken, self.feed.last_bookmark, done=True)

    def _step(self, keys: Keys, start: int, end: int) -> Step:
        if len(keys) == 0:
            raise ValueError(f"The batch sampler gave an empty batch at step {start}.")
        position = start << 24 if self._batched else start
        draws = None if self.draws is None else self.draws.of(keys, position)
        task = Task(keys, self._start.epoch, start, draws=draws)
        if self.feed.exhausted and end == self.feed.taken:
            return Step(task, self.final)
        return Step(task, functools.partial(self._after, end, self.feed.bookmark_at(end)))

    def _after(self, position: int, bookmark: Any, done: bool = False) -> State:
        return dataclasses.replace(self._start, position=position, source=bookmark, done=done)


def _as_keys(batch: Any) -> Keys:
    """Copy a batch of keys, since a sampler may fill the same list again."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1 and batch.dtype.kind in "iu":
        return batch.astype(np.int64)
    return list(batch)
