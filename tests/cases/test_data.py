"""Ways in which loaders have lost, repeated or skewed samples, each with a small input."""

import itertools
import json

import numpy as np
import pytest

import aioloader as al
from tests.promises.datasets import Logged, Resumable, Trapped, fail, with_draw, with_global_draws
from tests.promises.kit import batches, epoch, flat, local, plain, saved, told


def shards(folder, *rows):
    """Write ids from 0 up into files of these lengths, and return them as one dataset."""
    for shard, edge in enumerate(itertools.pairwise(itertools.accumulate(rows, initial=0))):
        np.save(folder / f"part{shard}.npy", np.arange(*edge))
    return al.read_npy([folder / f"part{shard}.npy" for shard in range(len(rows))])


@pytest.mark.slow
def test_workers_do_not_repeat_one_random_stream():
    data = al.ConcatDataset([range(32)]).random_map(with_draw).map(with_global_draws)

    def two_epochs(workers):
        with local(data, num_workers=workers) as loader:
            return [(own, *others) for (_, own), *others in flat(batches(loader) + batches(loader))]

    draws = two_epochs(1)
    assert [len(set(one_kind)) for one_kind in zip(*draws, strict=True)] == [64] * 3
    assert two_epochs(3) == draws


def test_evening_out_ranks_skews_no_metric():
    shares = [epoch(range(10), 2, rank=rank, world_size=3, padded_sample=-1) for rank in range(3)]
    assert list(map(len, shares)) == [2] * 3
    assert sum(one for one in flat(flat(shares)) if one != -1) == 45


@pytest.mark.parametrize("shard_by", ["row", "block"])
@pytest.mark.parametrize(("rows", "ranks", "steps"), [((9, 5, 2), 2, 4), ((12,), 3, 2)])
def test_uneven_shards_give_every_rank_the_same_steps(tmp_path, shard_by, rows, ranks, steps):
    data = shards(tmp_path, *rows)
    for rank in range(ranks):
        with local(data, 2, True, rank=rank, world_size=ranks, shard_by=shard_by) as loader:
            assert len(batches(loader)) == len(loader) == steps


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_more_workers_drop_no_more_data(workers):
    expected = np.arange(20).reshape(5, 4).tolist()
    assert epoch(range(22), 4, drop_last=True, num_workers=workers) == expected


def test_one_bad_sample_is_named_or_skipped_on_record():
    with pytest.raises(KeyError) as caught:
        epoch(Trapped(20, {7}, fail), 4)
    assert "sample 7" in told(caught.value)
    with local(Trapped(20, {7}, fail), 4, on_error="skip", num_workers=2) as loader:
        assert flat(batches(loader)) == [*range(7), *range(8, 20)]
        assert loader.stats().skipped == [7]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_dataset_that_always_fails_gives_no_empty_epoch(on_error, batch_size):
    with pytest.raises(KeyError):
        epoch(Trapped(20, range(20), fail), batch_size, on_error=on_error)


@pytest.mark.parametrize("data", [Logged(20), Resumable(20)], ids=["indexed", "stream"])
def test_a_restored_loader_does_not_start_over(data):
    with local(data, 2) as loader:
        steps = iter(loader)
        list(itertools.islice(steps, 5))
        state, sixth = loader.state_dict(), plain(next(steps))
    assert epoch(data, 2, state=state)[0] == sixth == [10, 11]


@pytest.mark.parametrize("shuffle", al.Shuffle)
def test_a_state_survives_json_at_every_step(tmp_path, shuffle):
    data = shards(tmp_path, 9, 5, 2).random_map(with_draw)
    with local(data, 3, shuffle) as loader:
        states, whole = [saved(loader)], []
        for batch in loader:
            whole.append(plain(batch))
            states.append(json.loads(json.dumps(loader.state_dict())))
        following = batches(loader)
    remainders = [epoch(data, 3, shuffle, state=state) for state in states]
    assert remainders == [*(whole[step:] for step in range(6)), following]


@pytest.mark.parametrize("shard_by", ["row", "block"])
def test_resuming_on_more_ranks_loses_no_data(shard_by):
    state, seen = None, []
    for ranks, steps in [(2, 3), (3, 2), (1, None)]:
        for rank in range(ranks):
            place = {"rank": rank, "world_size": ranks, "shard_by": shard_by}
            with local(range(101), 12 // ranks, True, **place) as loader:
                if state is not None:
                    loader.load_state_dict(state)
                seen += flat(batches(itertools.islice(loader, steps)))
        state = saved(loader)
    assert sorted(seen) == list(range(101))


@pytest.mark.parametrize(
    ("rows", "seed", "difference"),
    [((9, 5), 1, "seed=0.*seed=1"), ((9, 6), 0, "14 rows.*15 rows"), ((5, 9), 0, "row counts")],
)
def test_a_state_from_other_data_is_refused(tmp_path, rows, seed, difference):
    state = saved(local(shards(tmp_path, 9, 5)))
    with pytest.raises(al.StateError, match=difference):
        local(shards(tmp_path, *rows), seed=seed).load_state_dict(state)


def test_resuming_reads_nothing_that_it_skips():
    with local(range(200), 2, True) as loader:
        earlier, state = flat(batches(itertools.islice(loader, 90))), saved(loader)
    data = Logged(200)
    assert flat(epoch(data, 2, True, state=state)) == data.reads
    assert sorted(earlier + data.reads) == list(range(200))


def test_a_stream_is_not_read_once_per_worker():
    assert flat(epoch(iter(range(21)), 2, num_workers=2)) == list(range(21))
