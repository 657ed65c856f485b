"""Whole jobs, on all their ranks, played from schedules."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from aioloader._base.layout import Layout
from aioloader._order import (
    BatchIndices,
    RandomSampler,
    Sampler,
    Schedule,
    SequentialSampler,
    Shuffle,
    State,
    SubsetRandomSampler,
    WeightedRandomSampler,
    start_state,
)

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)


def layout_of(files: Sequence[Sequence[int]], window: int = 2, costly: bool = False) -> Layout:
    """Describe files, each given as its blocks' row counts."""
    file_rows = np.array([sum(blocks) for blocks in files], dtype=np.int64)
    block_rows = np.array([rows for blocks in files for rows in blocks], dtype=np.int64)
    return Layout(file_rows, block_rows, window, costly)


@dataclass(frozen=True)
class Job:
    layout: Layout
    shuffle: Shuffle = Shuffle.FALSE
    sampler: Sampler[int] | None = None
    shard_by: str | None = "row"
    seed: int = 0
    epoch: int = 0
    fills: bool = True
    """Whether short ranks are filled under every order, as shuffled ones always are."""

    def start(self, world_size: int = 1) -> State:
        start = start_state(
            self.layout,
            shuffle=self.shuffle,
            sampler=self.sampler,
            shard_by=self.shard_by,
            seed=self.seed,
            epoch=self.epoch,
            world_size=world_size,
        )
        return replace(start, fills=self.fills)

    def ranks(
        self,
        world_size: int = 1,
        batch_size: int = 4,
        *,
        drop_last: bool = False,
        state: State | None = None,
    ) -> list[Schedule]:
        return [
            Schedule(
                self.layout,
                state or self.start(world_size),
                sampler=self.sampler,
                batch_size=batch_size,
                drop_last=drop_last,
                rank=rank,
                world_size=world_size,
            )
            for rank in range(world_size)
        ]

    def order(self) -> list[int]:
        """Return the epoch as a single rank sees it."""
        return real_keys(deals(self.ranks(batch_size=1000)[0]))


def deals(schedule: Schedule) -> list[BatchIndices]:
    return schedule.take(0, len(schedule))


def real_keys(steps: Sequence[BatchIndices]) -> list[int]:
    return [key for deal in steps for key in deal.keys[: len(deal.keys) - deal.padding].tolist()]


def through_json(state: State) -> State:
    return State.from_dict(json.loads(json.dumps(state.to_dict())))


layouts = st.builds(
    layout_of,
    st.lists(st.lists(st.integers(0, 12), max_size=6), max_size=5),
    window=st.integers(1, 4),
    costly=st.booleans(),
)


def samplers(rows: int) -> st.SearchStrategy[Sampler[int]]:
    data, counts = st.just(range(rows)), st.integers(1, 3 * rows)
    weights = st.lists(st.sampled_from([0.0, 0.5, 3.0]), min_size=rows, max_size=rows).filter(any)
    return st.one_of(
        st.builds(SequentialSampler, data),
        st.builds(RandomSampler, data, st.booleans(), st.none() | counts),
        st.builds(SubsetRandomSampler, st.lists(st.integers(0, rows - 1), max_size=40)),
        st.builds(WeightedRandomSampler, weights, counts),
        weights.map(lambda each: WeightedRandomSampler(each, np.count_nonzero(each), False)),
    )


@st.composite
def jobs(draw: st.DrawFn) -> Job:
    layout = draw(layouts)
    shuffle = draw(st.sampled_from([Shuffle.PARTIAL, None, *Shuffle, None]))
    sampler = draw(samplers(layout.rows)) if shuffle is None and layout.rows else None
    shard_by = draw(st.sampled_from(["block", "row"]))
    seed, epoch = draw(st.integers(-(2**70), 2**70)), draw(st.integers(0, 3))
    return Job(layout, shuffle or Shuffle.FALSE, sampler, shard_by, seed, epoch)


world_sizes = st.integers(1, 6)
batch_sizes = st.integers(1, 5)
