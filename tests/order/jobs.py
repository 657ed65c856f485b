"""Whole jobs, played on all their ranks."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st

import aioloader as al
from tests.promises.kit import batches, epoch, flat, local, saved

quick = settings(max_examples=200)
"""For tests of pure functions."""
few = settings(max_examples=20)
"""For tests that run a loader on each rank."""

world_sizes = st.integers(1, 4)
batch_sizes = st.integers(1, 5)
strategies = st.sampled_from(["row", "block"])


def in_files(*counts):
    """Return the numbers from 0 as files of these lengths. Up to 1,024 rows make one block."""
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return al.ConcatDataset([range(*edge) for edge in edges])


def window_of(rows):
    """Return the ``shuffle_window`` that holds this many rows of a dataset in memory."""
    return 4096 * rows


def order_of(data, shuffle=None, *, epoch_number=0, **options):
    """Return an epoch as a single rank sees it."""
    with local(data, 1000, shuffle, **options) as loader:
        loader.set_epoch(epoch_number)
        return flat(batches(loader))


def shares_of(data, world_size, batch_size, state=None, **options):
    """Return each rank's batches, fill included."""
    return [
        epoch(data, batch_size, state=state, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def state_after(steps, data, world_size, batch_size, state=None, **options):
    with local(data, batch_size, rank=0, world_size=world_size, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        assert len(list(itertools.islice(loader, steps))) == steps
        return saved(loader)


def samplers(rows):
    data, counts = st.just(range(rows)), st.integers(1, 3 * rows)
    weights = st.lists(st.sampled_from([0.0, 0.5, 3.0]), min_size=rows, max_size=rows).filter(any)
    return st.one_of(
        st.builds(al.SequentialSampler, data),
        st.builds(al.RandomSampler, data, st.booleans(), st.none() | counts),
        st.builds(al.SubsetRandomSampler, st.lists(st.integers(0, rows - 1), max_size=40)),
        st.builds(al.WeightedRandomSampler, weights, counts),
        weights.map(lambda each: al.WeightedRandomSampler(each, len(each) - each.count(0), False)),
    )
