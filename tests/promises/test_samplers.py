"""Samplers and combinators behave as in torch, and a user's own sampler may be anything."""

import asyncio
import itertools

import numpy as np
import pytest

import aioloader as al
from tests.promises.datasets import Logged, Resumable, with_draw
from tests.promises.kit import batches, epoch, flat, local, plain, saved


class Awaited:
    def __init__(self, items):
        self.items = items

    async def __aiter__(self):
        for item in self.items:
            yield await asyncio.sleep(0, item)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [0], "shuffle": True},
        {"sampler": al.SequentialSampler([0]), "shuffle": al.Shuffle.FILES},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
    ],
    ids=" and ".join,
)
def test_conflicting_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match="mutually exclusive") as caught:
        local(range(4), **options)
    assert all(name in str(caught.value) for name in options)


@pytest.mark.parametrize("wrap", [list, Awaited])
def test_a_users_sampler_may_be_sync_or_async_with_keys_of_any_type(wrap):
    data = {"a": 1, ("b", 2): 2, None: 3, 1.5: 4, frozenset(): 5}
    assert epoch(data, 2, sampler=wrap(list(data))) == [[1, 2], [3, 4], [5]]
    assert epoch(data, 2, sampler=wrap(list(data)), drop_last=True) == [[1, 2], [3, 4]]
    assert epoch(data, batch_sampler=wrap([["a"], [None, 1.5, "a"]])) == [[1], [3, 4, 1]]


def test_keys_of_any_type_reach_the_workers():
    data = {"a": 1, ("b", 2): 2, None: 3}
    assert epoch(data, 2, sampler=list(data), num_workers=1) == [[1, 2], [3]]


def test_a_users_sampler_gives_the_length():
    assert len(local(range(9), 2, sampler=range(5))) == 3
    assert len(local(range(9), 2, sampler=range(5), drop_last=True)) == 2
    assert len(local(range(9), batch_sampler=[[0, 1], [2]])) == 2


def test_a_users_sampler_is_told_each_epoch():
    class Told:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    with local(range(9), sampler=Told()) as loader:
        assert batches(loader) + batches(loader) == [[0], [1]]


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_a_users_sampler_is_refused_on_several_ranks(name):
    with pytest.raises(ValueError, match="may already shard"):
        local(range(4), world_size=2, **{name: [[0]]})


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "sampler": [3, 3, 1, 3, 0, 1, 2]},
        {"batch_size": 2, "sampler": Awaited([3, 3, 1, 3, 0, 1])},
        {"batch_sampler": [[3, 3], [1], [3, 0, 1]]},
    ],
    ids=["sync", "async", "batches"],
)
def test_a_users_sampler_resumes_by_redrawing_and_reads_nothing_twice(options):
    source = Logged(4)
    data = al.ConcatDataset([source]).random_map(with_draw)
    with local(data, **options) as loader:
        first, states = zip(*((plain(batch), saved(loader)) for batch in loader), strict=True)
        second = batches(loader)
    for taken, state in enumerate(states, 1):
        source.reads.clear()
        rest = epoch(data, state=state, **options)
        assert rest == (list(first[taken:]) or second)
        assert source.reads == [index for index, _ in flat(rest)]


def test_a_users_sampler_resumes_by_its_own_state():
    with local(range(20), 3, sampler=Resumable(20)) as loader:
        list(itertools.islice(loader, 2))
        state = saved(loader)
    sampler = Resumable(20)
    assert flat(epoch(range(20), 3, sampler=sampler, state=state)) == list(range(6, 20))
    assert sampler.given == list(range(6, 20))


def test_our_samplers_take_their_seed_and_epoch_from_the_loader():
    sampler = al.RandomSampler(range(30))
    with local(range(30), 30, sampler=sampler) as loader:
        orders = batches(loader) + batches(loader) + epoch(range(30), 30, sampler=sampler, seed=1)
    assert len({tuple(order) for order in orders}) == 3
    assert epoch(range(30), 30, sampler=sampler) == orders[:1]


def test_our_batch_sampler_splits_over_ranks():
    sampler = al.BatchSampler(al.SequentialSampler(range(9)), 2, drop_last=True)
    assert epoch(range(9), batch_sampler=sampler, rank=1, world_size=2) == [[1, 3], [5, 7]]


def test_combinators_nest():
    rows = al.ArrayDataset(np.arange(5), np.arange(5) * 10)
    data = al.Subset(rows + al.Subset(rows, [4, 0]), [6, -2, 1])
    assert epoch(data, 2) == [[(0, 0), (4, 40)], [(1, 10)]]
    assert [data[at] for at in range(len(data))] == [(0, 0), (4, 40), (1, 10)]


@pytest.mark.parametrize("lengths", [[7, 3], [0.7, 0.3]])
def test_random_split_parts_the_samples_alike_on_every_rank(lengths):
    def split(seed):
        return [flat(epoch(part, 4)) for part in al.random_split(range(10), lengths, seed=seed)]

    assert list(map(len, split(0))) == [7, 3]
    assert sorted(flat(split(0))) == list(range(10))
    assert split(0) == split(0) != split(1)
