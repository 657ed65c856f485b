"""Each sample comes once an epoch, or an error names it."""

import asyncio
import itertools
import os

import numpy as np
import pytest

import aioloader as al
from tests.promises.datasets import Trapped, fail
from tests.promises.kit import batches, epoch, flat, local, plain, told


@pytest.mark.parametrize("shuffle", al.Shuffle)
@pytest.mark.parametrize("size", [0, 1, 7, 2500])
def test_each_sample_comes_once(shuffle, size):
    assert sorted(flat(epoch(range(size), 7, shuffle))) == list(range(size))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_comes_after_the_batches_before_it(workers):
    seen = []
    with pytest.raises(KeyError, match="no such label") as caught:
        seen.extend(map(plain, local(Trapped(20, {7}, fail), 2, num_workers=workers)))
    assert seen == [[0, 1], [2, 3], [4, 5]]
    assert "sample 7" in told(caught.value)
    assert ("in fail" in told(caught.value)) == bool(workers)  # The worker's traceback.


def test_an_error_names_the_shard_and_the_row(tmp_path):
    for shard in range(2):
        np.save(tmp_path / f"part{shard}.npy", np.arange(5) + 5 * shard)
    data = al.read_npy(tmp_path / "part*.npy").map(lambda row: fail() if row == 7 else row)
    with pytest.raises(KeyError) as caught:
        epoch(data, 4, True)
    assert "sample 7 (row 2 of" in told(caught.value)
    assert "part1.npy" in told(caught.value)


@pytest.mark.falls_back("no such label")
def test_an_error_in_a_bulk_read_names_one_sample():
    class Bulk(Trapped):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(KeyError) as caught:
        epoch(Bulk(20, {7}, fail), 10)
    assert "sample 7" in told(caught.value)
    assert len(flat(epoch(Bulk(20, {7}, fail), 10, on_error="skip"))) == 19


def test_a_pass_that_failed_never_looks_finished():
    steps = iter(local(Trapped(4, {0}, fail)))
    with pytest.raises(KeyError):
        next(steps)
    with pytest.raises(RuntimeError, match="raised an error"):
        next(steps)


def test_a_failed_pass_goes_on_from_its_state():
    data = Trapped(10, {5}, fail)
    with local(data, 2) as loader:
        with pytest.raises(KeyError):
            batches(loader)
        data.at = ()
        loader.load_state_dict(loader.state_dict())
        assert batches(loader) == [[4, 5], [6, 7], [8, 9]]


@pytest.mark.parametrize("place", ["dataset", "map", "collate_fn"])
@pytest.mark.parametrize("kind", [StopIteration, StopAsyncIteration])
async def test_a_stray_stop_does_not_end_the_epoch(place, kind):
    def stop(*_):
        raise kind

    loader = {
        "dataset": local(Trapped(4, {2}, stop)),
        "map": local(al.ArrayDataset(range(4)).map(stop)),
        "collate_fn": local(range(4), collate_fn=stop),
    }[place]
    with pytest.raises(RuntimeError, match=kind.__name__):
        [batch async for batch in loader]


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_what_is_not_an_exception_still_reaches_the_caller(kind):
    def leave():
        raise kind("from the dataset")

    with pytest.raises(kind, match="from the dataset"):
        epoch(Trapped(100, {2}, leave), on_error="skip")


def test_skipping_shortens_a_batch_and_removes_no_step():
    with local(Trapped(8, {1, 6}, fail), 2, on_error="skip") as loader:
        assert batches(loader) == [[0], [2, 3], [4, 5], [7]]
        assert loader.stats().skipped == [1, 6]
        assert loader.stats().skip_reasons == ["KeyError: 'no such label'"] * 2


def test_a_failing_collate_fn_is_never_skipped():
    with pytest.raises(KeyError) as caught:
        epoch(range(8), 2, on_error="skip", collate_fn=lambda samples: fail())
    assert "collate_fn, on the batch that starts with sample 0" in told(caught.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_cut_short_in_mid_epoch_is_named(tmp_path, workers):
    path = tmp_path / "rows.npy"
    np.save(path, np.ones((64, 4096), np.uint8))
    with local(al.read_npy(path), 2, num_workers=workers, max_buffer_bytes=1) as loader:
        steps = iter(loader)
        next(steps)
        os.truncate(path, 20_000)
        with pytest.raises(al.DataError, match=r"rows\.npy"):
            list(steps)


def test_a_sampler_that_fails_does_not_end_the_epoch():
    seen = []
    keys = itertools.chain(range(4), map(lambda _: fail(), [0]))  # noqa: C417
    with pytest.raises(KeyError):
        seen.extend(map(plain, local(range(10), 2, sampler=keys)))
    assert seen == [[0, 1], [2, 3]]
