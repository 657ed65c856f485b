import numpy as np
import pytest

import aioloader as al
from tests.promises import datasets
from tests.promises.kit import local, saved


class Count(al.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        yield from range(self.size)


class Resumable(datasets.Resumable, al.IterableDataset):
    """It gains ``map``, ``random_map`` and ``filter``."""


def lists(loader):
    return [np.asarray(batch).tolist() for batch in loader]


def loader_of(stream, batch_size=3, **options):
    return local(stream, batch_size, **options)


def sifted(stream):
    early = stream.random_map(lambda x, rng: (x, int(rng.integers(1000))))
    return early.filter(lambda x: x[0] % 3).random_map(lambda x, rng: (*x, int(rng.integers(1000))))


def test_a_filter_is_lazy_and_batches_stay_full():
    endless = Count(10**12).map(lambda x: x + 1).filter(lambda x: x % 2 == 0).map(lambda x: -x)
    with loader_of(endless) as loader:
        assert next(iter(loader)).tolist() == [-2, -4, -6]


def test_workers_change_nothing_of_a_stream():
    assert lists(loader_of(sifted(Count(20)), num_workers=2)) == lists(loader_of(sifted(Count(20))))


def test_a_stream_can_be_iterated_without_a_loader():
    assert list(Count(5).filter(lambda x: x % 2).map(str)) == ["1", "3"]


@pytest.mark.parametrize(
    ("options", "last"),
    [({"padded_sample": -1}, [[6], [-1], [-1]]), ({"drop_last": True}, [])],
)
def test_ranks_keep_their_rows_of_each_global_batch(options, last):
    ranks = [lists(loader_of(Count(7), 2, rank=r, world_size=3, **options)) for r in range(3)]
    assert [batches[0] for batches in ranks] == [[0, 3], [1, 4], [2, 5]]
    assert [batch for batches in ranks for batch in batches[1:]] == last


@pytest.mark.parametrize("kind", [Count, Resumable])
@pytest.mark.parametrize("operations", [lambda stream: stream, sifted])
@pytest.mark.parametrize("size", [9, 10])
def test_a_stream_resumes_at_every_step(kind, operations, size):
    loader = loader_of(operations(kind(size)))
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(np.asarray(batch).tolist())
        states.append(saved(loader))
    next_epoch = lists(loader)
    for step, state in enumerate(states):
        resumed = loader_of(operations(kind(size)))
        resumed.load_state_dict(state)
        assert lists(resumed) == (batches[step:] or next_epoch)


def test_a_stream_with_its_own_state_replays_nothing():
    with loader_of(Resumable(100), 10) as loader:
        batches = iter(loader)
        for _ in range(9):
            next(batches)
        state = loader.state_dict()
    resumed = loader_of(stream := Resumable(100), 10)
    resumed.load_state_dict(state)
    assert lists(resumed) == [stream.given] == [list(range(90, 100))]


def test_a_state_from_a_longer_stream_is_refused():
    with loader_of(Count(100)) as loader:
        next(iter(loader))
        shorter = loader_of(Count(2))
        shorter.load_state_dict(loader.state_dict())
    with pytest.raises(al.StateError, match="after 3 items, but there are only 2"):
        list(shorter)


def test_an_error_in_a_stream_comes_after_the_batches_before_it():
    def stream():
        yield from range(7)
        raise KeyError("gone")

    batches = iter(loader_of(stream()))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(KeyError, match="gone"):
        next(batches)


def test_a_failure_before_a_filter_can_be_skipped():
    loader = loader_of(Count(5).filter(lambda x: 1 / (x - 2)), on_error="skip")
    assert (lists(loader), loader.stats().skipped) == ([[0, 1, 3], [4]], [2])


def test_a_stream_has_no_length_and_takes_no_shuffle():
    with pytest.raises(TypeError, match="no len"):
        len(loader_of(Count(3)))
    with pytest.raises(ValueError, match="own order"):
        loader_of(Count(3), shuffle=True)
