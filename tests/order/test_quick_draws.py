"""Draws that are made for many samples at once are those that each sample would get alone."""

import copy
import pickle

import numpy as np
import pytest

import aioloader as al
from aioloader._order import draws


def all_that_a_generator_offers(_, rng):
    first, second = rng.spawn(2)
    sequence = rng.bit_generator.seed_seq
    return (
        rng.random(),
        first.random(),
        second.spawn(1)[0].random(),
        pickle.loads(pickle.dumps(rng)).random(),
        copy.deepcopy(sequence).spawn(1)[0].spawn_key,
        sequence.generate_state(3).tolist(),
        sequence.entropy.tolist(),
        np.random.default_rng(sequence).random(),
        np.random.Philox(sequence).random_raw(),
        pickle.loads(pickle.dumps(sequence)).n_children_spawned,
        isinstance(sequence, np.random.SeedSequence),
        repr(sequence),
    )


class TwoViews:
    """It reads each index twice, at the depth of the map above it."""

    def __init__(self):
        self.data = al.dataset(range(40)).random_map(lambda _, rng: rng.random())

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.data[index], self.data[index]


def drawn(data, batch_size, **options):
    with al.DataLoader(data, batch_size, collate_fn=list, num_workers=0, **options) as loader:
        loader.set_epoch(3)
        return [sample for batch in loader for sample in batch]


@pytest.mark.parametrize("seed", [0, -7, (1 << 63) + 5])
@pytest.mark.parametrize("sampler", [None, [-1, 3, 3, 39] * 5, [*range(30), *range(10)]])
def test_a_samples_generator_is_the_same_in_a_batch_and_alone(seed, sampler):
    data = al.dataset(range(20)).random_map(all_that_a_generator_offers)
    data = (data + data).random_map(lambda sample, rng: (sample, rng.random()))
    options = {"seed": seed, "sampler": sampler}
    assert drawn(data, 20, **options) == drawn(data, 1, **options)


def test_an_index_that_is_drawn_for_again_gets_the_same_other_generator():
    data = al.dataset(TwoViews()).random_map(lambda views, rng: (*views, rng.random()))
    together = drawn(data, 40)
    assert together == drawn(data, 1)
    assert all(len(set(sample)) == 3 for sample in together)


def test_a_generator_that_is_kept_stays_its_samples_own():
    data = al.dataset(range(20)).random_map(lambda _, rng: rng)
    assert [rng.random() for rng in drawn(data, 20)] == [rng.random() for rng in drawn(data, 1)]


@pytest.mark.parametrize("lengths", [[100], [0, 60, 0, 40], [1, 2, 3, 4, 90], [100, 0]])
def test_a_split_cuts_the_order_of_a_stable_sort(lengths):
    order = np.argsort(np.random.PCG64(4).random_raw(100), kind="stable")
    expected = [sorted(part) for part in np.split(order, np.cumsum(lengths)[:-1])]
    assert [list(part.indices) for part in al.random_split(range(100), lengths, seed=4)] == expected


def test_of_equal_values_the_first_count_as_the_smallest():
    values = np.random.default_rng(0).integers(0, 4, 30)
    for count in range(31):
        expected = sorted(np.argsort(values, kind="stable")[:count])
        assert list(np.flatnonzero(draws.smallest(values, count))) == expected


def test_weights_too_small_to_tell_apart_are_drawn_last_and_in_order():
    weights = [1e300, *[1e-300] * 99]
    assert list(al.WeightedRandomSampler(weights, 60, replacement=False)) == list(range(60))
