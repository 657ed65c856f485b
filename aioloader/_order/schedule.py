"""One rank's steps through what remains of an epoch."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order.modes import Order, Shuffle, epoch_key, mode_order
from aioloader._order.ranks import Runs, Turns
from aioloader._order.samplers import Sampler, is_ours
from aioloader._order.state import State

# Keys computed at a time: enough to hide the fixed cost of some sixty NumPy calls.
_AHEAD = 8192


class Deal(NamedTuple):
    """One step's batch, on one rank."""

    keys: Indices
    fill: int
    """How many of the last keys are repeats that only even out the ranks."""
    draws: Indices | None
    """Where an index can repeat: each key's position in the epoch's global order, plus 1."""


class Schedule:
    """This rank's part of what remains of ``state``'s epoch.

    The state may come from any world size and batch size. Nothing here takes a time that grows
    with its position. A sampler's keys are passed on as they are, in range or not.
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
    ) -> None:
        self._state = state = _with_sampler(state, sampler).resized(world_size)
        self._order = _order_of(layout, state, sampler)
        self._batch_size = batch_size
        size, position = self._order.size, state.position
        if position > size and not state.done:
            raise StateError(f"The state is at sample {position} of an epoch that has {size}.")
        self._share = (
            Runs(size, position, state.resizes, rank=rank, world_size=world_size)
            if state.shard_by == "block"
            else Turns(size, position, rank=rank, world_size=world_size)
        )
        share, extra = divmod(0 if state.done else size - position, world_size)
        self._real = share + (rank < extra)
        self._length = share - share % batch_size if drop_last else share + (extra > 0)
        self._ready_from = 0
        self._ready: list[Deal] = []

    def __len__(self) -> int:
        """Return the steps left, which are the same on every rank."""
        return -(-self._length // self._batch_size)

    def take(self, first: int, count: int) -> list[Deal]:
        """Return ``count`` steps from step ``first`` on, or as many as there are."""
        stop = min(first + count, len(self))
        if stop <= first:
            return []
        if first < self._ready_from or stop > self._ready_from + len(self._ready):
            self._ready = self._deal(first, max(stop, first + _AHEAD // self._batch_size))
            self._ready_from = first
        return self._ready[first - self._ready_from : stop - self._ready_from]

    def _deal(self, first: int, stop: int) -> list[Deal]:
        size = self._batch_size
        end = min(stop * size, self._length)
        positions = self._share.positions(np.arange(first * size, end, dtype=np.int64))
        keys = self._order.at(positions)
        draws = positions + 1 if self._order.repeats else None
        deals = [
            Deal(keys[at : at + size], 0, None if draws is None else draws[at : at + size])
            for at in range(0, len(keys), size)
        ]
        # Shares differ by one row at most, so only the epoch's last step can hold fill.
        if end > self._real:
            deals[-1] = deals[-1]._replace(fill=end - self._real)
        return deals

    def state_after(self, steps: int) -> State:
        """Return the state once every rank has delivered this many of these steps."""
        state = self._state
        delivered = min(steps * self._batch_size, self._length) * state.world_size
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


def _order_of(layout: Layout, state: State, sampler: Sampler[Any] | None) -> Order:
    key = epoch_key(state.seed, state.epoch)
    if is_ours(sampler):
        return sampler._order(key)
    # Windows stay as the epoch's first ranks cut them, or rows already read would move.
    first_world_size = state.resizes[0][0] if state.resizes else state.world_size
    runs = first_world_size if state.shard_by == "block" else 1
    return mode_order(Shuffle(state.order), layout, key, runs=runs)
