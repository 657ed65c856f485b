"""Every rank takes the same number of steps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.promises.kit import batches, epoch, flat, local


@settings(max_examples=40)
@given(
    size=st.integers(0, 40),
    batch_size=st.integers(1, 5),
    world_size=st.integers(1, 5),
    shard_by=st.sampled_from(["row", "block"]),
    shuffle=st.booleans(),
    ending=st.sampled_from([{}, {"drop_last": True}, {"padded_sample": -1}]),
)
def test_ranks_take_equal_steps_and_share_the_samples(
    size, batch_size, world_size, shard_by, shuffle, ending
):
    shapes, real = set(), []
    for rank in range(world_size):
        place = {"rank": rank, "world_size": world_size, "shard_by": shard_by}
        with local(range(size), batch_size, shuffle, **place, **ending) as loader:
            mine, fill = batches(loader), loader.stats().padded
            assert len(mine) == len(loader)
        shapes.add(tuple(map(len, mine)) if shuffle or ending else len(mine))
        samples = flat(mine)
        assert samples.count(-1) == (fill if "padded_sample" in ending else 0)
        real += samples[: len(samples) - fill]
    dropped = size % (batch_size * world_size) if "drop_last" in ending else 0
    assert len(shapes) == 1
    assert len(real) == len(set(real) & set(range(size))) == size - dropped


def test_rows_are_dealt_in_turn_and_blocks_in_runs():
    assert epoch(range(8), 2, rank=1, world_size=2, shard_by="row") == [[1, 3], [5, 7]]
    assert epoch(range(8), 2, rank=1, world_size=2, shard_by="block") == [[4, 5], [6, 7]]
    assert epoch(range(8), 2, rank=1, world_size=2) == [[1, 3], [5, 7]]


def test_a_short_rank_wraps_round_only_if_it_is_shuffled():
    assert epoch(range(5), 2, rank=1, world_size=2) == [[1], [3]]
    order = flat(epoch(range(5), 2, True))
    assert epoch(range(5), 2, True, rank=1, world_size=2) == [order[1:4:2], order[:1]]


def test_padded_sample_bypasses_the_maps():
    data = al.ConcatDataset([range(3)]).map(lambda sample: sample + 100)
    assert epoch(data, 2, rank=1, world_size=2, padded_sample=-1) == [[101, -1]]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_padded_batch_has_the_dtypes_of_the_others(tmp_path, batch_size):
    with al.MindRecordWriter(tmp_path / "set", {"id": {"type": "int32"}}) as writer:
        for at in range(3):
            writer.write({"id": at})
    data = al.read_mindrecord(tmp_path / "set")
    with local(data, batch_size, rank=1, world_size=2, padded_sample={"id": -1}) as loader:
        *_, last = loader
    assert (last["id"][-1], last["id"].dtype) == (-1, np.int32)


def test_a_filter_runs_once_and_keeps_the_steps_equal():
    asked = []
    data = al.ConcatDataset([range(20)]).filter(lambda one: asked.append(one) or one % 4 == 0)
    shares = [epoch(data, 2, rank=rank, world_size=2, padded_sample=-1) for rank in range(2)]
    assert shares == [[[0, 8], [16]], [[4, 12], [-1]]]
    assert asked == list(range(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank=2 must be below world_size=2"),
        ({"rank": -1}, "rank must be at least 0"),
        ({"rank": "0"}, "rank must be an integer"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"shard_by": "file"}, "shard_by must be"),
    ],
)
def test_a_place_that_cannot_be_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        local(range(4), **options)
