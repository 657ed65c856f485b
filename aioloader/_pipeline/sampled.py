"""Planning indexed data in the order of a user's own sampler."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.deferred import to_thread
from aioloader._base.errors import StateError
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
from aioloader._pipeline.sampler_check import checksum, describe_sampler, other_keys, sampler_change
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

    def accept(self, state: State) -> State:
        try:
            state.check(self._start(state.epoch))
        except StateError:
            if not forward_epoch(self.dataset, state.epoch):
                raise
            state.check(self._start(state.epoch))
        saved = _description_in(state)
        if saved is None or not sampler_change(saved, describe_sampler(self._sampler)):
            return state
        if state.position == saved.get("length"):
            return dataclasses.replace(state, done=True)
        if hasattr(self._sampler, "set_epoch"):  # Its length may depend on its epoch.
            self._sampler.set_epoch(state.epoch)
        if error := sampler_change(saved, describe_sampler(self._sampler)):
            raise error
        return state

    def carried_over(self, state: State | None, epoch: int) -> State | None:
        return None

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
        plan = _SampledPlan(self._sampler, start, self._settings, self._batched, lookahead)
        if start.done:
            plan.feed.end(start.source)
            yield plan
            return
        pump = Pump(self._sampler, plan.feed, start.seed, epoch, start.source, self._unit)
        pump.convert = _as_keys if self._batched else None
        if not self.dataset._gathers:
            plan.draws = _Draws(None if is_stateful(self._sampler) else start.rows)
        pump.replayed, pump.rewound = plan.replayed, plan.verify_replay
        async with pump.running(awaiter.caller):
            yield plan


def _description_in(state: State) -> dict[str, Any] | None:
    """Return what a state in mid-epoch says of its sampler. The first release wrote nothing."""
    described = state.source.get("sampler") if isinstance(state.source, dict) else None
    return described if isinstance(described, dict) and not state.done else None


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
    def __init__(
        self, sampler: Any, start: State, settings: Settings, batched: bool, lookahead: Lookahead
    ) -> None:
        self._sampler = sampler
        self._checksum = 0
        self._description: dict[str, Any] | None = None
        self.lookahead = lookahead
        self.feed = Feed(start.position, timed=settings.max_wait is not None)
        self.draws: _Draws | None = None
        self._start = start
        self._settings = settings
        self._batched = batched

    def replayed(self, item: Any) -> None:
        keys = item if self._batched else [item]
        self._add_to_checksum(keys)
        if self.draws is not None:
            self.draws.of(keys, 0)

    def verify_replay(self) -> None:
        saved = _description_in(self._start)
        if saved is None or "state" in self._start.source:
            return
        same_rank = saved.get("rank") == describe_sampler(self._sampler)["rank"]
        if same_rank and saved.get("checksum") != self._checksum:
            raise other_keys()

    def _add_to_checksum(self, keys: Keys) -> None:
        self._checksum = checksum(keys, self._checksum)
        if self._batched:
            self._checksum = checksum([len(keys)], self._checksum)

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
        position, source = self.feed.taken, self.feed.last_bookmark
        return dataclasses.replace(self._start, position=position, source=source, done=True)

    def _step(self, keys: Keys, start: int, end: int) -> Step:
        if len(keys) == 0:
            raise ValueError(f"The batch sampler gave an empty batch at step {start}.")
        position = start << 24 if self._batched else start
        draws = None if self.draws is None else self.draws.of(keys, position)
        task = Task(keys, self._start.epoch, start, draws=draws)
        if self.feed.exhausted and end == self.feed.taken:
            return Step(task, self.final)
        self._add_to_checksum(keys)
        bookmark = self.feed.bookmark_at(end)
        return Step(task, functools.partial(self._after, end, bookmark, self._checksum))

    def _after(self, position: int, bookmark: Any, keys_checksum: int) -> State:
        # len() may be costly, so only a program that saves states pays for it.
        if self._description is None:
            self._description = describe_sampler(self._sampler)
            if bookmark and (saved := _description_in(self._start)):
                # Once it has loaded a state, a sampler may count only what is left.
                self._description["length"] = saved.get("length")
        described = {**self._description, "checksum": None if bookmark else keys_checksum}
        source = {**(bookmark or {}), "sampler": described}
        return dataclasses.replace(self._start, position=position, source=source)


def _as_keys(batch: Any) -> Keys:
    """Copy a batch of keys, since a sampler may fill the same list again."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1 and batch.dtype.kind in "iu":
        return batch.astype(np.int64)
    return list(batch)
