from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader._base.layout import Layout
from aioloader._order import RandomSampler, Shuffle
from tests.order.jobs import (
    Job,
    batch_sizes,
    deals,
    jobs,
    layout_of,
    layouts,
    quick,
    real_keys,
    world_sizes,
)


@quick
@given(jobs(), world_sizes, batch_sizes, st.booleans())
def test_every_rank_takes_the_same_steps(job, world_size, batch_size, drop_last):
    size = len(job.order())
    if drop_last:
        lengths = [batch_size] * (size // (batch_size * world_size))
    else:
        share = range(-(-size // world_size))
        lengths = [len(share[at : at + batch_size]) for at in share[::batch_size]]
    for rank in job.ranks(world_size, batch_size, drop_last=drop_last):
        assert len(rank) == len(lengths)
        assert [len(deal.keys) for deal in deals(rank)] == lengths


@quick
@given(jobs(), world_sizes, batch_sizes)
def test_fill_only_evens_out_the_ranks(job, world_size, batch_size):
    order = job.order()
    ranks = [deals(rank) for rank in job.ranks(world_size, batch_size)]
    assert Counter(key for steps in ranks for key in real_keys(steps)) == Counter(order)
    assert sum(steps[-1].padding for steps in ranks if steps) == -len(order) % world_size
    assert not any(deal.padding for steps in ranks for deal in steps[:-1])
    assert all(steps[-1].keys[-1] in order for steps in ranks if steps)


@pytest.mark.parametrize(
    ("rows", "shard_by", "expected"),
    [
        (10, "row", [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]),
        (10, "block", [[0, 1, 2, 3], [4, 5, 6, 4], [7, 8, 9, 7]]),
        (2, "row", [[0], [1], [0]]),
        (2, "block", [[0], [1], [0]]),
    ],
)
def test_short_ranks_wrap_round(rows, shard_by, expected):
    ranks = Job(Layout.uniform(rows), shard_by=shard_by).ranks(3, 4)
    assert [deals(rank)[0].keys.tolist() for rank in ranks] == expected


@quick
@given(layouts, world_sizes, st.integers())
def test_under_block_a_rank_reads_its_share_a_window_at_a_time(layout, world_size, seed):
    job = Job(layout, Shuffle.PARTIAL, shard_by="block", seed=seed)
    block_of = np.repeat(np.arange(len(layout.block_rows)), layout.block_rows)
    for rank in job.ranks(world_size):
        steps = deals(rank)
        blocks = block_of[real_keys(steps)].tolist()
        shared = [each for each, rows in Counter(blocks).items() if rows < layout.block_rows[each]]
        assert len(shared) <= 2
        for at in range(len(blocks)):
            assert len(set(blocks[: at + 1]) & set(blocks[at:])) <= layout.window
        if blocks:
            assert block_of[steps[-1].keys[-1]] in blocks


def test_after_a_resize_a_rank_still_needs_one_window_at_a_time():
    job = Job(layout_of([[10] * 60], window=4), Shuffle.PARTIAL, shard_by="block")
    saved = job.ranks(3, 5)[0].state_after(11)
    for rank in job.ranks(2, 5, state=saved):
        blocks = [key // 10 for key in real_keys(deals(rank))]
        open_at = [len(set(blocks[: at + 1]) & set(blocks[at:])) for at in range(len(blocks))]
        assert max(open_at) == 4


@quick
@given(jobs(), world_sizes, batch_sizes)
def test_draws_tell_repeats_apart_whatever_the_ranks(job, world_size, batch_size):
    order = job.order()
    for deal in (deal for rank in job.ranks(world_size, batch_size) for deal in deals(rank)):
        if deal.draws is None:
            assert len(set(order)) == len(order)
        else:
            assert job.sampler is not None
            assert [order[draw - 1] for draw in deal.draws] == deal.keys.tolist()


def test_each_draw_has_its_own_number():
    job = Job(Layout.uniform(1), sampler=RandomSampler(range(1), True, 6))
    numbers = [[deal.draws.tolist() for deal in deals(rank)] for rank in job.ranks(2, 2)]
    assert numbers == [[[1, 3], [5]], [[2, 4], [6]]]


@pytest.mark.parametrize("batch_size", [3, 1000, 9000])
@pytest.mark.parametrize("shuffle", [Shuffle.GLOBAL, Shuffle.PARTIAL])
def test_steps_are_the_same_however_they_are_asked_for(shuffle, batch_size):
    job = Job(Layout.uniform(40_001), shuffle)
    expected = [(deal.keys.tolist(), deal.padding) for deal in deals(job.ranks(2, batch_size)[1])]
    schedule, steps = job.ranks(2, batch_size)[1], len(expected)
    requests = [(step, 1) for step in range(steps + 1)] + [(1, 7), (steps - 2, 9), (0, 0), (0, 2)]
    for first, count in requests:
        taken = [(deal.keys.tolist(), deal.padding) for deal in schedule.take(first, count)]
        assert taken == expected[first : first + count]
