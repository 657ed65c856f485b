"""A user's own sampler or batch sampler, as the items of an ``IteratedPlanner``."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aioloader._data.keys import Keys
from aioloader._data.node import Node
from aioloader._data.user import user_objects
from aioloader._engine.planning.backlog import backlog_for
from aioloader._engine.planning.identifying import Identities
from aioloader._engine.planning.input_queue import InputQueue
from aioloader._engine.planning.protocol import Lookahead, lookahead_for
from aioloader._engine.planning.reader import IterableReader, is_stateful
from aioloader._engine.planning.sampler_check import SamplerRecord, accept_sampler
from aioloader._engine.planning.script_epochs import tell_datasets
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch, Task
from aioloader._order import State

_MOST_REMEMBERED = 1 << 32


class SamplerItems:
    """The ``Items`` of a sampler that yields keys or, if ``batched``, whole batches of them."""

    def __init__(self, node: Node, settings: Settings, sampler: Any, *, batched: bool) -> None:
        self.node, self.iterable = node, sampler
        self.backlog = backlog_for(sampler, _copy_keys if batched else None)
        self.user_objects: Sequence[object] = [*user_objects(node), self.backlog]
        self.per_batch = 1 if batched else settings.rows
        self.lookahead = Lookahead()
        self._settings, self._batched = settings, batched
        self._epoch: _SamplerEpoch | None = None
        self._identities = Identities()
        self._identity: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epoch": None}

    def count(self) -> int:
        return len(self.iterable)

    def fresh_state(self, epoch: int) -> State:
        self.node.open_blocking()
        rows = len(self.node) if self.node.is_sized else None
        counts = "batches" if self._batched else "keys"
        self._identity = self._identities.of(self.node)
        start = State(self._settings.seed, epoch, "sampler", "row", rows, counts, 1, 0)
        return dataclasses.replace(start, identity=self._identity)

    async def identified(self, start: State) -> State:
        return dataclasses.replace(start, identity=self._identity)

    def ranks_to_feed(self, start: State) -> int:
        return 0

    def accept(self, state: State) -> State:
        return accept_sampler(self.iterable, state)

    def carried_over(self, stopped_at: Callable[[], State | None]) -> None:
        """Carry nothing over, since a sampler's next pass is a new epoch."""

    def begin_epoch(self, epoch: int) -> None:
        tell_datasets(self.node, epoch)
        layout = self.node.layout() if self.node.is_sized else None
        self.lookahead = lookahead_for(self.node, self._settings, layout)

    def reading(
        self, start: State, queue: InputQueue, stats: StatsCollector
    ) -> contextlib.AbstractAsyncContextManager[object]:
        # A batch that is gathered runs no map, and so makes no random draw.
        remembered = None if is_stateful(self.iterable) else start.rows
        draws = None if self.node.traits.gathers else _Draws(remembered)
        record = SamplerRecord(self.iterable, start, batched=self._batched)
        self._epoch = epoch = _SamplerEpoch(start.epoch, self._batched, draws, record)
        reader = IterableReader(self.iterable, queue, start, self.per_batch, self.backlog)
        reader.convert = _copy_keys if self._batched else None
        reader.on_replayed, reader.on_positioned = epoch.replayed, record.verify_replay
        return reader.running()

    def batch(self, items: list[Any], position: int, after: Callable[[], State]) -> PlannedBatch:
        assert self._epoch is not None
        return self._epoch.batch(items[0] if self._batched else items, position, after)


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


@dataclasses.dataclass
class _SamplerEpoch:
    """What must be remembered of the keys that a sampler has given so far in one epoch."""

    number: int
    batched: bool
    draws: _Draws | None
    record: SamplerRecord

    def replayed(self, item: Any) -> None:
        keys = item if self.batched else [item]
        self.record.add(keys)
        if self.draws is not None:
            self.draws.of(keys, 0)

    def batch(self, keys: Keys, position: int, after: Callable[[], State]) -> PlannedBatch:
        if len(keys) == 0:
            raise ValueError(f"The batch sampler gave an empty batch at step {position}.")
        first_draw = position << 24 if self.batched else position
        draws = None if self.draws is None else self.draws.of(keys, first_draw)
        state_after = functools.partial(self.record.describe_in, after, self.record.add(keys))
        return PlannedBatch(Task(keys, self.number, position, draws=draws), state_after)


def _copy_keys(batch: Any) -> Keys:
    """Copy a batch of keys, since a sampler may fill the same list again."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1 and batch.dtype.kind in "iu":
        return batch.astype(np.int64)
    return list(batch)
