"""One rank's batches for what remains of an epoch: an order, sharded and grouped."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order.modes import Order, Shuffle, epoch_key, mode_order
from aioloader._order.samplers import Sampler, is_ours
from aioloader._order.sharding import ContiguousShard, FixedBatches, Shard, StridedShard
from aioloader._order.state import State

_KEYS_AT_A_TIME = 8192
"""Computing this many keys together hides the fixed cost of some sixty NumPy calls."""


class BatchIndices(NamedTuple):
    """The indices of one step's batch, on one rank."""

    keys: Indices
    padding: int
    """How many of the last keys are repeats that only even out the ranks."""
    draws: Indices | None
    """Where an index can repeat: each key's position in the epoch's global order, plus 1."""


def epoch_order(layout: Layout, state: State, sampler: Sampler[Any] | None) -> Order:
    """Return the global order of the epoch that ``state`` is in."""
    key = epoch_key(state.seed, state.epoch)
    if is_ours(sampler):
        return sampler._order(key)
    # Windows stay as the epoch's first ranks cut them, or rows already read would move.
    first_world_size = state.resizes[0][0] if state.resizes else state.world_size
    runs = first_world_size if state.shard_by == "block" else 1
    blocks = state.blocks_to_shuffle(layout)
    order = mode_order(Shuffle(state.order), blocks, key, runs=runs)
    if state.stored is None or (scattered := layout.scattered) is None:
        return order
    return order._replace(at=lambda positions: scattered.by_place[order.at(positions)])


def shard_of(size: int, state: State, rank: int) -> Shard:
    """Return a rank's share of what ``state`` leaves of an epoch of ``size`` positions."""
    if state.position > size and not state.done:
        raise StateError(f"The state is at sample {state.position} of an epoch that has {size}.")
    position, ranks = size if state.done else state.position, state.world_size
    if state.shard_by == "block":
        return ContiguousShard(size, position, state.resizes, rank=rank, world_size=ranks)
    return StridedShard(size, position, rank=rank, world_size=ranks)


class Schedule:
    """This rank's batches of a fixed size, from ``state`` to the end of its epoch.

    The state may come from any world size and batch size. Nothing here takes a time that grows
    with its position. A sampler's keys are passed on as they are, in range or not. With
    ``equal_batches``, short ranks are filled even if the data is not shuffled.
    """

    def __init__(
        self,
        layout: Layout,
        state: State,
        *,
        sampler: Sampler[Any] | None,
        batch_size: int,
        drop_last: bool,
        rank: int,
        world_size: int,
        equal_batches: bool = False,
    ) -> None:
        self._state = state = _with_sampler(state, sampler).resized(world_size)
        self._order = epoch_order(layout, state, sampler)
        self._shard = shard_of(self._order.size, state, rank)
        fills = equal_batches or not state.avoids_repeats
        self._batches = FixedBatches.over(self._shard, batch_size, drop_last=drop_last, fills=fills)
        self._ready = range(0)
        """The offsets in the rank's share whose keys have been computed ahead."""
        self._keys = self._positions = np.empty(0, np.int64)

    def __len__(self) -> int:
        """Return the steps left, which are the same on every rank."""
        return self._batches.steps

    def take(self, first: int, count: int) -> list[BatchIndices]:
        """Return ``count`` steps from step ``first`` on, or as many as there are."""
        stop = min(first + count, len(self))
        if stop <= first:
            return []
        keys, padding, draws = self.joined(first, stop)
        starts = self._batches.starts(first, stop)
        steps = [
            BatchIndices(keys[start:end], 0, None if draws is None else draws[start:end])
            for start, end in zip(starts, [*starts[1:], len(keys)], strict=True)
        ]
        steps[-1] = steps[-1]._replace(padding=padding)
        return steps

    def joined(self, first: int, stop: int) -> BatchIndices:
        """Return the steps from ``first`` up to ``stop`` end to end, as if they were one."""
        batches = self._batches
        start, end = batches.samples_before(first), batches.samples_before(stop)
        if start < self._ready.start or end > self._ready.stop:
            ahead = max(stop, first + _KEYS_AT_A_TIME // batches.batch_size)
            self._positions = self._shard.positions(batches.offsets(first, ahead))
            self._keys = self._order.at(self._positions)
            self._ready = range(start, start + len(self._keys))
        rows = slice(start - self._ready.start, end - self._ready.start)
        draws = self._positions[rows] + 1 if self._order.repeats else None
        # Shares differ by one row at most, so only the epoch's last step can have padding.
        return BatchIndices(self._keys[rows], batches.padding(stop - 1), draws)

    def state_after(self, steps: int) -> State:
        """Return the state once every rank has delivered this many of these steps."""
        state = self._state
        delivered = self._batches.samples_before(steps) * state.world_size
        position = min(state.position + delivered, self._order.size)
        return replace(state, position=position, done=steps >= len(self))


def _with_sampler(state: State, sampler: Sampler[Any] | None) -> State:
    """Name the sampler as it is now, since its weights or indices may change between epochs."""
    if not is_ours(sampler):
        return state
    current = replace(state, order=sampler._describe())
    if state.position and not state.done:
        state.check(current)
    return current
