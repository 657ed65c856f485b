"""Orders. The seeded ones written out here were recorded from MindSpore 2.10.0."""

import itertools
import tracemalloc

import numpy as np
import pytest

import aioloader.mindspore as ds
from aioloader.mindspore import Shuffle, _orders
from aioloader.mindspore._epochs import epochs as orders_of
from aioloader.mindspore._random import permutation
from tests.mindspore_door.sets import chain, epochs, ids
from tests.support.mindrecord import set_path

PADS = {"columns_list": ["id"], "padded_sample": {"id": -1}, "num_padded": 2}
SECOND_HALF = {"num_shards": 2, "shard_id": 1}


def digits(order):
    return " ".join("".join("P" if n < 0 else str(n) for n in epoch) for epoch in order)


@pytest.mark.parametrize(
    ("arguments", "recorded"),
    [
        ({}, "7953064182 9418306572 0915634278"),
        (PADS, "7953P6P18204 9P183P057264 P91543P27680"),
        ({"num_samples": 6}, "189710"),
        ({"shuffle": Shuffle.FILES}, "7890123456 4567890123"),
        ({"shuffle": Shuffle.INFILE}, "1203645978 2301564897 3201456789"),
        ({"shuffle": Shuffle.PARTIAL}, "4620731859 8345012976 2794318650"),
        ({"shuffle": Shuffle.PARTIAL, "num_samples": 4}, "8970 8097 8790"),
        (SECOND_HALF, "93612 68429 07493"),
        ({**SECOND_HALF, "shuffle": Shuffle.INFILE}, "23498 30498 03498"),
        ({**SECOND_HALF, "shuffle": Shuffle.PARTIAL, **PADS}, "02P486 0P2846 P82406"),
        (lambda: ds.DistributedSampler(3, 1, offset=1), "3064 8345 7641"),
        (lambda: ds.SubsetRandomSampler([1, 3, 5, 7, 9, 0], 4), "3517"),
        (lambda: ds.PKSampler(1, shuffle=True, class_column="id"), "7953064182 7953064182"),
        (lambda: chain(ds.SequentialSampler(1, 5), ds.RandomSampler()), "95306 69503 56930"),
        (lambda: chain(ds.RandomSampler(), ds.RandomSampler()), "1263740985 0461837925"),
        (lambda: chain(ds.DistributedSampler(2, 1), ds.RandomSampler()), "23495 48052 71023"),
    ],
)
def test_a_seed_gives_mindspores_own_order(ten, arguments, recorded):
    ds.config.set_seed(42)
    dataset = ds.MindDataset(
        ten, **({"sampler": arguments()} if callable(arguments) else arguments)
    )
    for _ in range(2):  # A new iterator starts again.
        assert digits(epochs(dataset, len(recorded.split()))) == recorded


@pytest.mark.parametrize(
    ("build", "recorded"),
    [
        (lambda d: d.shuffle(4), "2035148967 3204156978"),
        (lambda d: d.shuffle(100).repeat(2), "65248309715083624917"),
        (lambda d: d.split([6, 4])[0], "163950 639501"),
        (lambda d: d.map(lambda x: x).split([6, 4])[0], "652483 652483"),
        (lambda d: d.take(10).split([6, 4])[0], "652483 652483"),
    ],
)
def test_a_seed_gives_mindspores_own_buffers_and_splits(plain, build, recorded):
    ds.config.set_seed(42)
    assert digits(epochs(build(plain), len(recorded.split()))) == recorded


@pytest.mark.parametrize("size", [46_341, 200_000])
def test_a_long_shuffle_equals_swapping_one_at_a_time(size):
    items, state = list(range(size)), 43
    for item in range(1, size):
        scale = 2147483645 // (item + 1)
        while (state := state * 16807 % 2147483647) - 1 >= (item + 1) * scale:
            pass
        other = (state - 1) // scale
        items[item], items[other] = items[other], items[item]
    assert permutation(size, 43).tolist() == items


@pytest.mark.parametrize(
    ("by_block", "shares"), [("1", "048 159 260 371"), ("TRUE", "012 345 678 901")]
)
def test_both_sharding_strategies_wrap_round(ten, monkeypatch, by_block, shares):
    monkeypatch.setenv("MS_DEV_MINDRECORD_SHARD_BY_BLOCK", by_block)
    shards = [ds.MindDataset(ten, shuffle=False, num_shards=4, shard_id=n) for n in range(4)]
    assert digits(map(ids, shards)) == shares


@pytest.mark.parametrize("mode", list(Shuffle))
def test_with_no_seed_shards_still_cover_every_row_once(mode):
    path = set_path("shards_many_calls")
    shards = [
        epochs(ds.MindDataset(path, shuffle=mode, num_shards=4, shard_id=n), 3) for n in range(4)
    ]
    everything = sorted(ids(ds.MindDataset(path, shuffle=False)))
    for shares in zip(*shards, strict=True):
        assert sorted(itertools.chain(*shares)) == everything


def test_with_no_seed_each_iterator_has_a_new_order():
    dataset = ds.MindDataset(set_path("many_calls"))
    assert ids(dataset) != ids(dataset)


def test_whole_files_are_shuffled_in_every_epoch(ten):
    ds.config.set_seed(42)
    files = [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    whole = [list(itertools.chain(*order)) for order in itertools.permutations(files)]
    assert all(order in whole for order in epochs(ds.MindDataset(ten, shuffle=Shuffle.FILES), 6))


@pytest.mark.parametrize("replacement", [False, True])
def test_later_epochs_draw_from_all_rows(ten, replacement):
    ds.config.set_seed(42)
    drawn = epochs(ds.MindDataset(ten, sampler=ds.RandomSampler(replacement, 4)), 20)
    assert set(itertools.chain(*drawn)) == set(range(10))


def test_a_random_subset_is_reshuffled(ten):
    ds.config.set_seed(42)
    one, two = epochs(ds.MindDataset(ten, sampler=ds.SubsetRandomSampler([1, 3, 5, 7, 9, 0])), 2)
    assert one != two
    assert sorted(one) == sorted(two) == [0, 1, 3, 5, 7, 9]


@pytest.mark.parametrize("index", [-1, 10, 2**70])
def test_an_index_out_of_range_is_refused(ten, index):
    with pytest.raises(RuntimeError, match=f"Index {index} is out of range"):
        ids(ds.MindDataset(ten, sampler=ds.SubsetSampler([0, index])))


@pytest.mark.parametrize("arguments", [(0, 0), (2, 2), (2, -1), (2, 0, True, None, 3)])
def test_a_distributed_sampler_checks_its_ranges(arguments):
    with pytest.raises(ValueError, match="must be from"):
        ds.DistributedSampler(*arguments)


def test_classes_come_in_the_order_of_their_text(ten):
    assert ids(ds.MindDataset(ten, sampler=ds.PKSampler(2)), "label") == [1, 1, 10, 10, 2, 2]


def test_adaptive_turns_partial_above_its_limit(ten, monkeypatch):
    ds.config.set_seed(42)
    monkeypatch.setattr(_orders, "PARTIAL_WINDOW", 4)
    monkeypatch.setattr(_orders, "ADAPTIVE_LIMIT", 10)
    assert ids(ds.MindDataset(ten)) == ids(ds.MindDataset(ten, shuffle=Shuffle.GLOBAL))
    monkeypatch.setattr(_orders, "ADAPTIVE_LIMIT", 9)
    order = ids(ds.MindDataset(ten))
    assert [set(order[n : n + 4]) for n in (0, 4, 8)] == [{7, 8, 9, 0}, {1, 2, 3, 4}, {5, 6}]


def test_billions_of_rows_are_ordered_a_window_at_a_time():
    context = _orders.SamplingContext(np.full(1000, 5_000_000), 0, 42, False, list)
    tracemalloc.start()
    order = next(orders_of([ds.RandomSampler(shuffle=Shuffle.ADAPTIVE)], context))
    rows = order.part(4_000_000_000, 4_000_001_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert 900_000 < np.ptp(rows) < 1_000_000
    assert len(set(rows)) == 1000


@pytest.mark.parametrize("between", [lambda d: d, lambda d: d.map(abs), lambda d: d.skip(0)])
def test_the_parts_of_a_split_never_overlap(ten, between):
    train, test = between(ds.MindDataset(ten)).split([0.75, 0.25])
    kept = epochs(train, 3)
    ds.config.set_seed(7)
    for one, other in zip(kept, epochs(test, 3), strict=True):
        assert sorted(one + other) == list(range(10))
    assert (len(train), len(test)) == (8, 2)


def test_a_part_can_be_sharded_but_a_shard_cannot_be_split(ten):
    _, part = ds.MindDataset(ten, ["id"], shuffle=False).split([4, 6], randomize=False)
    later = part.batch(2)
    part.use_sampler(ds.DistributedSampler(2, 1, shuffle=False))
    assert ids(later) == [[5, 7], [9]]
    with pytest.raises(RuntimeError, match="sharded"):
        part.split([1, 2])


def test_an_index_gives_the_row_after_sampling(ten):
    dataset = ds.MindDataset(ten, **PADS)
    assert sorted(dataset[n][0] for n in range(12)) == [-1, -1, *range(10)]
    dataset.use_sampler(ds.SequentialSampler(9))
    assert [dataset[0], dataset[1]] == [[9], [-1]]
    with pytest.raises(RuntimeError, match="out of range"):
        dataset[3]
    with pytest.raises(ValueError, match="index"):
        dataset[-1]


def test_indexing_follows_a_new_seed(ten):
    dataset = ds.MindDataset(ten, ["id"])
    for seed in (1, 7):
        ds.config.set_seed(seed)
        assert [dataset[index][0] for index in range(10)] == ids(dataset)
