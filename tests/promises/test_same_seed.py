"""The same seed gives the same batches, however they are built."""

import asyncio
import random

import numpy as np
import pytest

import aioloader as al
from tests.promises.datasets import with_draw, with_global_draws
from tests.promises.kit import batches, epoch, flat, local, plain


def indices(size):
    return al.Subset(range(size), range(size))


DRAWS = indices(60).random_map(with_draw)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 3}, {"prefetch_factor": 1}, {"prefetch_factor": 50}, {"max_buffer_bytes": 1}],
    ids=str,
)
def test_workers_and_buffers_change_nothing(options):
    assert epoch(DRAWS, 7, True, **options) == epoch(DRAWS, 7, True)


def test_async_for_gives_what_for_gives():
    async def collect():
        async with local(DRAWS, 7, True) as loader:
            return [plain(batch) async for batch in loader]

    assert asyncio.run(collect()) == epoch(DRAWS, 7, True)


def test_another_seed_gives_another_order_and_other_draws():
    first, second = (flat(epoch(DRAWS, 7, True, seed=seed)) for seed in (0, 1))
    assert [index for index, _ in first] != [index for index, _ in second]
    assert not set(first) & set(second)


def test_a_draw_follows_its_sample_to_any_batch_and_rank():
    shares = [flat(epoch(DRAWS, 4, True, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(flat(shares)) == flat(epoch(DRAWS, 9))


def test_two_random_maps_draw_apart():
    samples = flat(epoch(DRAWS.random_map(with_draw), 8))
    assert len({draw for (_, first), second in samples for draw in (first, second)}) == 120


@pytest.mark.parametrize(
    ("data", "sampler"),
    [
        (DRAWS, al.WeightedRandomSampler([0, 0, 1], 6)),
        (DRAWS, [2] * 6),
        (al.Subset(DRAWS, [2] * 6), None),
        (al.ConcatDataset([al.Subset(DRAWS, [2])] * 6), None),
    ],
    ids=["our sampler", "a user's sampler", "Subset", "ConcatDataset"],
)
def test_each_draw_of_one_index_gets_its_own_generator(data, sampler):
    samples = flat(epoch(data, 4, sampler=sampler))
    assert [index for index, _ in samples] == [2] * 6
    assert len(set(samples)) == 6
    assert samples == flat(epoch(data, 1, sampler=sampler))


def test_seed_and_epoch_reach_through_a_users_wrapper():
    class Wrapper:
        def __len__(self):
            return len(DRAWS)

        def __getitem__(self, index):
            return DRAWS[index]

    with local(Wrapper(), 8, seed=5) as wrapped, local(DRAWS, 8, seed=5) as bare:
        assert [batches(wrapped), batches(wrapped)] == [batches(bare), batches(bare)]


def test_global_generators_in_workers_are_seeded_by_batch_and_rank():
    data = indices(24).map(with_global_draws)
    with local(data, 3, num_workers=1, world_size=2) as loader:
        steps = iter(loader)
        first, state = plain(next(steps)), loader.state_dict()
        rest, next_epoch = batches(steps), batches(loader)
    assert epoch(data, 3, num_workers=3, world_size=2, state=state) == rest
    other_rank = epoch(data, 3, num_workers=1, rank=1, world_size=2)
    _, from_random, from_numpy = zip(*first, *flat(rest + next_epoch + other_rank), strict=True)
    assert len(set(from_random)) == len(set(from_numpy)) == 36


def test_the_callers_global_generators_are_left_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    epoch(DRAWS, 7, True)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
