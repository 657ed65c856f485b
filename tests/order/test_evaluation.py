"""Unshuffled ranks take equal steps, and repeat a sample only where one would have nothing."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.order.jobs import batch_sizes, few, shares_of, state_after, strategies, world_sizes
from tests.packing.kit import documents
from tests.promises.datasets import Resumable
from tests.promises.kit import flat, local, saved


@few
@given(st.integers(0, 30), world_sizes, batch_sizes, strategies)
def test_only_a_rank_that_cannot_have_a_sample_for_each_step_is_filled(rows, ranks, size, shard_by):
    shares = shares_of(range(rows), ranks, size, shard_by=shard_by)
    steps = -(-rows // (ranks * size))
    assert set(flat(flat(shares))) == set(range(rows))
    for rank, share in enumerate(shares):
        assert len(share) == steps
        assert len(flat(share)) == max(steps, len(range(rank, rows, ranks)))
        assert all(len(batch) == size for batch in share[:-2])
        assert all(1 <= len(batch) <= size for batch in share)
    sampler = al.SequentialSampler(range(rows))
    assert shares_of(range(rows), ranks, size, shard_by=shard_by, sampler=sampler) == shares


@few
@given(st.integers(1, 40), world_sizes, batch_sizes, strategies, world_sizes)
@pytest.mark.slow
def test_a_state_between_the_short_batches_is_exact_and_elastic(rows, ranks, size, shard_by, later):
    data = range(rows)
    first = shares_of(data, ranks, size, shard_by=shard_by)
    state = state_after(len(first[0]) - 1, data, ranks, size, shard_by=shard_by)
    assert shares_of(data, ranks, size, state) == [share[-1:] for share in first]
    seen = flat(flat(share[:-1] for share in first))
    rest = flat(flat(shares_of(data, later, size, state, padded_sample=-1)))
    assert sorted(seen + [row for row in rest if row != -1]) == list(data)


def ids_of(batch):
    return (batch["input_ids"][:, 0] // 10**4 if isinstance(batch, dict) else batch).tolist()


def run(make, ranks, state=None):
    """Return each rank's batches, the states after each step, and how many samples were fill."""
    shares, states, fill = [], [], 0
    for rank in range(ranks):
        data, options = make()
        with local(data, rank=rank, world_size=ranks, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            steps = [(ids_of(batch), saved(loader)) for batch in loader]
            fill += loader.stats().padded
        shares.append([batch for batch, _ in steps])
        states.append([state for _, state in steps[:-1]])
    assert all(one == states[0] for one in states)
    return shares, states[0], fill


class Sifted(Resumable, al.IterableDataset):
    pass


KINDS = {
    "indexed": lambda rows: range(rows),
    "stream": lambda rows: dict.fromkeys(range(rows)).keys(),
    "generator": lambda rows: (row for row in range(rows)),
    "stream with a state": Resumable,
    "filtered stream": lambda rows: Sifted(2 * rows).filter(lambda row: row < rows),
    "pack": lambda rows: documents([4] * rows).pack(4),
    "whole pack": lambda rows: documents([4] * rows).pack(4, split=False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "sizes", "fill"),
    [
        (13, [[2, 1, 2], [2, 1, 1], [2, 1, 1]], 0),
        (10, [[2, 2], [2, 1], [2, 1]], 0),
        (2, [[1]] * 3, 1),
    ],
)
def test_every_kind_of_data_ends_with_short_batches_and_resumes_there(kind, rows, sizes, fill):
    def make():
        return KINDS[kind](rows), {"batch_size": 2}

    shares, states, filled = run(make, 3)
    assert ([list(map(len, share)) for share in shares], filled) == (sizes, fill)
    assert set(flat(flat(shares))) == set(range(rows))
    if states:
        assert run(make, 3, states[-1])[0] == [share[-1:] for share in shares]


@settings(max_examples=12)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=24), st.integers(2, 3))
def test_buckets_are_split_among_the_ranks_that_have_none(lengths, ranks):
    def make():
        return range(len(lengths)), {"batch_sampler": al.BucketSampler(lengths, 12, shuffle=False)}

    shares, states, fill = run(make, ranks)
    assert len({len(share) for share in shares}) == 1
    assert set(seen := flat(flat(shares))) == set(range(len(lengths)))
    assert len(seen) == len(lengths) + fill
    # Fill is left only where the last two steps have too few samples to share out.
    assert not fill or sum(len(batch) for share in shares for batch in share[-2:]) <= 3 * ranks
    if states:
        assert run(make, ranks, states[-1])[0] == [share[-1:] for share in shares]


def test_a_last_bucket_of_one_sample_takes_a_bucket_from_the_step_before():
    def make():
        return range(13), {"batch_sampler": al.BucketSampler([3] * 13, 12, shuffle=False)}

    shares, _, fill = run(make, 3)
    assert (sorted(flat(flat(shares))), fill) == (list(range(13)), 0)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_padded_sample_keeps_the_shapes_equal(kind):
    shares, _, _ = run(lambda: (KINDS[kind](7), {"batch_size": 2, "padded_sample": -1}), 3)
    assert shares == [[[0, 3], [6]], [[1, 4], [-1]], [[2, 5], [-1]]]


def test_a_streams_error_comes_after_the_whole_steps_before_it():
    def failing():
        yield from range(7)
        raise KeyError("late")

    with local(failing(), 2, rank=0, world_size=3) as loader:
        steps = iter(loader)
        assert list(map(ids_of, itertools.islice(steps, 1))) == [[0, 3]]
        with pytest.raises(KeyError, match="late"):
            next(steps)
