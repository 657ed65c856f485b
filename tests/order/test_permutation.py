import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader._order.permutation import derive_seed, permute
from tests.order.chance import fits
from tests.order.jobs import quick


def whole(size, key):
    return permute(np.arange(size), size, key)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4096, 4097, 8191, 8192, 8193, 65537, 100_003])
def test_every_index_comes_once(size):
    order = whole(size, key=size)
    assert order.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(size))


@quick
@given(st.integers(1, 2**63 - 1) | st.integers(1, 9000), st.integers(), st.data())
def test_a_position_gives_the_same_index_alone_or_in_company(size, key, data):
    positions = data.draw(st.lists(st.integers(0, size - 1), max_size=5, unique=True))
    together = permute(np.array(positions, dtype=np.int64), size, key).tolist()
    assert together == [permute(np.array([at]), size, key)[0] for at in positions]
    assert len(set(together)) == len(together)
    assert all(0 <= index < size for index in together)


def test_a_hundred_billion_samples_need_no_memory():
    size = 10**11
    tracemalloc.start()
    try:
        indices = permute(np.arange(size - 5000, size), size, key=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 << 20
    assert fits(np.bincount(indices * 50 // size, minlength=50))
    assert fits(np.bincount(indices % 64, minlength=64))


@pytest.mark.parametrize("position", [-1, 5000])
def test_a_position_out_of_range_is_refused(position):
    with pytest.raises(IndexError, match=r"range\(5000\)"):
        permute(np.array([0, position]), 5000, key=0)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_few_samples_is_equally_likely(size):
    seen = Counter(tuple(whole(size, key).tolist()) for key in range(3000))
    assert fits([seen[order] for order in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [7, 17, 100])
def test_each_sample_is_equally_likely_at_each_position(size):
    counts = np.zeros((size, size))
    for key in range(1000):
        counts[np.arange(size), whole(size, key)] += 1
    assert all(fits(counts[position]) for position in (0, 1, size // 2, size - 1))


@pytest.mark.parametrize("size", [4097, 8192, 10_007])
@pytest.mark.parametrize("lag", [1, 2, 64, 128])
def test_nearby_positions_get_unrelated_samples(size, lag):
    orders = np.stack([whole(size, key) for key in range(40)])
    gaps = (orders[:, lag:] - orders[:, :-lag]) % size
    assert fits(np.bincount(gaps.ravel(), minlength=size)[1:])


@pytest.mark.parametrize("size", [4097, 10_007])
def test_one_epoch_says_nothing_about_the_next(size):
    orders = np.stack(
        [np.arange(size), *(whole(size, derive_seed(0, epoch)) for epoch in range(40))]
    )
    assert fits(np.bincount((np.diff(orders, axis=0) % size).ravel(), minlength=size))


def test_keys_tell_all_integers_and_their_order_apart():
    numbers = [0, 1, -1, 2, 2**62, 2**63, -(2**63), 2**64, 2**64 + 1, 10**40, -(10**40)]
    tuples = [each for count in range(4) for each in itertools.product(numbers, repeat=count)]
    keys = {derive_seed(*each) for each in tuples}
    assert len(keys) == len(tuples)
    assert all(0 <= key < 2**64 for key in keys)
    assert derive_seed(np.int64(-3), np.uint8(200)) == derive_seed(-3, 200)
