"""What a rank's share is like. ``tests/promises/test_ranks.py`` has the equal steps."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aioloader as al
from tests.order.jobs import (
    batch_sizes,
    few,
    in_files,
    order_of,
    samplers,
    shares_of,
    state_after,
    strategies,
    window_of,
    world_sizes,
)
from tests.promises.datasets import with_draw
from tests.promises.kit import flat

BLOCKS = in_files(*[10] * 60)
BY_BLOCK = {"shuffle": al.Shuffle.PARTIAL, "shard_by": "block", "shuffle_window": window_of(40)}


def most_open_at_once(blocks):
    return max(len(set(blocks[: at + 1]) & set(blocks[at:])) for at in range(len(blocks)))


@few
@given(samplers(11), world_sizes, batch_sizes, strategies)
def test_fill_only_evens_out_a_samplers_ranks(sampler, world_size, batch_size, shard_by):
    order = order_of(range(11), sampler=sampler)
    options = {"sampler": sampler, "shard_by": shard_by, "padded_sample": -1}
    shares = shares_of(range(11), world_size, batch_size, **options)
    assert len({tuple(map(len, share)) for share in shares}) == 1
    assert Counter(flat(flat(shares))) == Counter(order + [-1] * (-len(order) % world_size))
    assert -1 not in flat(flat(share)[:-1] for share in shares)


@pytest.mark.parametrize(
    ("rows", "shard_by", "positions"),
    [
        (10, "row", [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]),
        (10, "block", [[0, 1, 2, 3], [4, 5, 6, 4], [7, 8, 9, 7]]),
        (2, "row", [[0], [1], [0]]),
        (2, "block", [[0], [1], [0]]),
    ],
)
def test_short_shuffled_ranks_wrap_round(rows, shard_by, positions):
    order = order_of(range(rows), True)
    shares = shares_of(range(rows), 3, 4, shuffle=True, shard_by=shard_by)
    assert shares == [[[order[at] for at in share]] for share in positions]


@few
@given(st.integers(1, 9), st.integers())
@pytest.mark.slow
def test_under_block_a_rank_reads_its_share_a_window_at_a_time(world_size, seed):
    for share in shares_of(BLOCKS, world_size, 1000, seed=seed, **BY_BLOCK):
        # A short rank's fill repeats one of its own rows, and so needs no other block.
        blocks = [row // 10 for row in dict.fromkeys(flat(share))]
        assert sum(rows < 10 for rows in Counter(blocks).values()) <= 2
        assert most_open_at_once(blocks) <= 4


def test_after_a_resize_a_rank_still_needs_one_window_at_a_time():
    state = state_after(12, BLOCKS, 3, 5, **BY_BLOCK)
    for share in shares_of(BLOCKS, 2, 5, state, **BY_BLOCK):
        assert most_open_at_once([row // 10 for row in flat(share)]) == 4


def test_each_repeat_of_a_sample_has_its_own_draws_whatever_the_ranks():
    data, sampler = in_files(1).random_map(with_draw), al.RandomSampler(range(1), True, 6)
    alone = order_of(data, sampler=sampler)
    assert len(set(alone)) == 6
    shares = shares_of(data, 2, 2, sampler=sampler)
    assert [flat(share) for share in shares] == [alone[0::2], alone[1::2]]


@pytest.mark.parametrize("shuffle", [al.Shuffle.GLOBAL, al.Shuffle.PARTIAL])
def test_a_long_share_is_the_same_at_any_batch_size(shuffle):
    expected = order_of(range(40_000), shuffle)[1::2]
    for batch_size in (333, 9000):
        assert flat(shares_of(range(40_000), 2, batch_size, shuffle=shuffle)[1]) == expected
