import itertools
import math
import pickle
from collections import Counter

import numpy as np
import pytest

from aioloader import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Shuffle,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tests.order.chance import fits
from tests.order.jobs import order_of, shares_of
from tests.promises.kit import local

DATA = range(5000)
RANDOM = [
    RandomSampler(range(5000)),
    RandomSampler(range(20), num_samples=50),
    RandomSampler(range(20), replacement=True),
    SubsetRandomSampler(range(10, 40)),
    WeightedRandomSampler(range(20), 30),
    WeightedRandomSampler(range(20), 15, replacement=False),
]


@pytest.mark.parametrize("sampler", [SequentialSampler(range(5000)), *RANDOM])
def test_alone_a_sampler_gives_the_first_epoch_of_seed_zero(sampler):
    keys = list(sampler)
    assert {type(key) for key in keys} == {int}
    assert len(keys) == len(sampler)
    assert keys == order_of(DATA, sampler=sampler) == list(pickle.loads(pickle.dumps(sampler)))


@pytest.mark.parametrize("sampler", RANDOM)
def test_a_sampler_follows_the_loaders_seed_and_epoch(sampler):
    keys = [(0, 0), (0, 1), (1, 0)]
    orders = [order_of(DATA, sampler=sampler, seed=seed, epoch_number=at) for seed, at in keys]
    assert len(set(map(tuple, orders))) == 3


def test_the_seed_and_epoch_reach_through_a_users_wrapper():
    class Wrapper:
        def __iter__(self):
            yield from sampler

    sampler, when = RandomSampler(range(50)), {"seed": 3, "epoch_number": 1}
    assert order_of(DATA, sampler=Wrapper(), **when) == order_of(DATA, sampler=sampler, **when)


def test_the_plain_samplers_match_the_plain_modes():
    assert list(SequentialSampler("abc")) == [0, 1, 2]
    assert list(RandomSampler(range(5000))) == order_of(DATA, Shuffle.GLOBAL)


def test_without_replacement_every_index_comes_before_any_comes_again():
    keys = list(RandomSampler(range(20), num_samples=50))
    assert sorted(keys[:20]) == sorted(keys[20:40]) == list(range(20))
    assert keys[:20] != keys[20:40]
    assert len(set(keys[40:])) == 10
    assert keys[:7] == list(RandomSampler(range(20), num_samples=7))


def test_with_replacement_draws_are_even_and_independent():
    keys = np.array(list(RandomSampler(range(7), True, 20_000)))
    assert fits(np.bincount(keys[::2] * 7 + keys[1::2], minlength=49))


@pytest.mark.parametrize("indices", [[], [5, 3, 3, -1], np.arange(9, dtype=np.uint8)])
def test_a_subset_gives_exactly_its_indices(indices):
    assert sorted(SubsetRandomSampler(indices)) == sorted(indices)


@pytest.mark.parametrize("scale", [1, 1e-320, 2.5e307])
def test_weighted_draws_follow_the_weights(scale):
    weights = np.array([0, 1, 0, 2, 7, 0]) * scale
    counts = np.bincount(list(WeightedRandomSampler(weights, 20_000)), minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    assert fits(counts[[1, 3, 4]], [1, 2, 7])


@pytest.mark.slow
def test_weighted_draws_without_replacement_follow_the_weights_that_are_left():
    weights = [1, 2, 5, 0]
    sampler = WeightedRandomSampler(weights, 2, replacement=False)
    with local(range(4), 2, sampler=sampler) as loader:
        seen = Counter(tuple(batch.tolist()) for _ in range(400) for batch in loader)
    pairs = list(itertools.permutations(range(3), 2))
    assert set(seen) == set(pairs)
    odds = [weights[first] * weights[second] / (8 - weights[first]) for first, second in pairs]
    assert fits([seen[pair] for pair in pairs], odds)


def test_a_tiny_weight_comes_last_and_a_zero_never():
    assert list(WeightedRandomSampler([0, 1e-300, 1e300], 2, replacement=False)) == [2, 1]


@pytest.mark.parametrize(
    ("keys", "drop_last", "batches"),
    [
        ("abcde", False, [["a", "b"], ["c", "d"], ["e"]]),
        ("abcde", True, [["a", "b"], ["c", "d"]]),
        ("ab", False, [["a", "b"]]),
        ("", False, []),
    ],
)
def test_a_batch_sampler_groups_any_keys(keys, drop_last, batches):
    sampler = BatchSampler(keys, 2, drop_last)
    assert (list(sampler), len(sampler)) == (batches, len(batches))


def test_a_sampler_that_iterates_its_own_way_is_the_users():
    class Named(RandomSampler):
        name = "mine"

    class Reversed(SequentialSampler):
        def __iter__(self):
            return reversed(range(len(self)))

    class Awaited(SequentialSampler):
        async def __aiter__(self):
            yield 0

    # Only ours can be split over ranks.
    assert sorted(shares_of(DATA, 2, 1, sampler=Named("ab"))) == [[[0]], [[1]]]
    for sampler in [Reversed("ab"), Awaited("ab"), Sampler[int](), [0, 1]]:
        with pytest.raises(ValueError, match="sampler of your own"):
            shares_of(DATA, 2, 1, sampler=sampler)


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "words"),
    [
        (RandomSampler, ("ab", 1), TypeError, "replacement should be a boolean"),
        (RandomSampler, ("",), ValueError, "num_samples=0"),
        (RandomSampler, ("ab", True, 1.5), ValueError, "num_samples=1.5"),
        (RandomSampler, ("", True, 3), ValueError, "empty data_source"),
        (RandomSampler, ("ab", False, None, object()), ValueError, "seed="),
        (SubsetRandomSampler, ([1], object()), ValueError, "seed="),
        (SubsetRandomSampler, (["a"],), TypeError, "integers"),
        (SubsetRandomSampler, ([True, False],), TypeError, "integers"),
        (SubsetRandomSampler, ([[1]],), TypeError, "1d"),
        (WeightedRandomSampler, ([1], 1, True, object()), ValueError, "seed="),
        (WeightedRandomSampler, ([1], True), ValueError, "num_samples=True"),
        (WeightedRandomSampler, ([1], 1, 0), ValueError, "replacement should be a boolean"),
        (WeightedRandomSampler, ([[1]], 1), ValueError, "1d"),
        (WeightedRandomSampler, ([1, -1], 1), ValueError, r"weights\[1\] is -1"),
        (WeightedRandomSampler, ([math.nan], 1), ValueError, "is nan"),
        (WeightedRandomSampler, ([math.inf], 1), ValueError, "is inf"),
        (WeightedRandomSampler, ([0, 0], 1), ValueError, "above 0"),
        (WeightedRandomSampler, ([1, 0], 2, False), ValueError, "replacement=True"),
        (BatchSampler, ("ab", 0, False), ValueError, "batch_size=0"),
        (BatchSampler, ("ab", 1, None), ValueError, "drop_last=None"),
        (Sampler, (), NotImplementedError, "__iter__"),
    ],
)
def test_bad_arguments_are_refused_by_name(kind, arguments, error, words):
    with pytest.raises(error, match=words):
        list(kind(*arguments))
