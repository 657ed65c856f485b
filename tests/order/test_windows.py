"""The shuffle window in bytes, unsorted subsets, and orders that thrash the cache."""

import json
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import batches, epoch, flat, local, saved
from tests.support.fixtures import server  # noqa: F401

GOLDEN = Path(__file__).parent.parent / "golden"
PARTIAL = al.Shuffle.PARTIAL
UNSORTED = np.arange(300) * 7 % 300


@pytest.fixture
def data(tmp_path):
    """A hundred blocks of three rows."""
    for shard in range(100):
        np.save(tmp_path / f"{shard:03}.npy", np.arange(3 * shard, 3 * shard + 3))
    return al.read_npy(tmp_path / "*.npy")


def blocks_in(lists):
    return len({row // 3 for row in flat(lists)})


def test_the_window_is_in_bytes_however_small_the_blocks(data):
    assert blocks_in(epoch(data, 10, PARTIAL)[:9]) > 50
    narrow = epoch(data, 6, PARTIAL, shuffle_window=4 * 24)
    assert blocks_in(narrow[:2]) == 4
    assert sorted(flat(narrow)) == list(range(300))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["whole", "subset"])
def test_a_stored_state_goes_on_in_its_own_order_in_later_epochs_too(data, version, kind):
    golden = json.loads((GOLDEN / f"windows-v{version}.json").read_text())[kind]
    with local(data if kind == "whole" else al.Subset(data, UNSORTED), 10, PARTIAL) as loader:
        loader.load_state_dict(golden["state"])
        assert batches(loader) == golden["rest"]
        assert batches(loader) == golden["next"]


def test_a_new_window_takes_over_from_a_loaded_one_at_the_next_epoch(data):
    with local(data, 6, PARTIAL) as loader:
        running = iter(loader)
        next(running)
        state, rest = saved(loader), batches(running)
    with local(data, 6, PARTIAL, shuffle_window=4 * 24) as loader:
        loader.load_state_dict(state)
        assert batches(loader) == rest
        assert blocks_in(batches(loader)[:2]) == 4


@pytest.fixture
def remote(tmp_path, server):  # noqa: F811
    """Twelve blocks of 100 kB, behind a cache that holds half of them."""
    for shard in range(12):
        rows = np.arange(10 * shard, 10 * shard + 10)
        np.save(server.root / f"{shard}.npy", np.repeat(rows[:, None], 1250, axis=1))
    cache = al.Cache(tmp_path / "cache", 650_000)
    return al.read_npy(server.url("{0..11}.npy"), cache=cache).map(lambda row: row[0])


@pytest.mark.slow
def test_an_unsorted_subset_keeps_the_blocks_and_resumes(remote):
    chosen = np.random.default_rng(0).permutation(120)[:100]
    parts = al.Subset(remote, chosen[:70]) + al.Subset(al.Subset(remote, chosen), range(70, 100))
    for subset in (al.Subset(remote, chosen), parts):
        with local(subset, 1, True, shuffle_window=200_000) as loader:
            running = iter(loader)
            first = [next(running).item() for _ in range(5)]
            state, rest = saved(loader), batches(running)
        assert sorted(first + flat(rest)) == sorted(chosen)
        assert len({row // 10 for row in first}) <= 2
        assert epoch(subset, 1, True, state=state) == rest


@pytest.mark.slow
def test_an_order_that_thrashes_the_cache_warns_once(remote):
    with (
        local(
            remote, 1, sampler=[row * 11 % 120 for row in range(600)], shuffle_window=1
        ) as loader,
        pytest.warns(UserWarning, match="many times an epoch") as warned,
    ):
        assert batches(loader) == batches(loader)
    assert len(warned) == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_fetching_the_data_again_in_each_epoch_is_no_thrashing(remote, shuffle):
    with local(remote, 10, shuffle, shuffle_window=200_000) as loader:
        for _ in range(5):
            assert sorted(flat(batches(loader))) == list(range(120))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_cache_too_small_for_the_window_is_refused_before_any_block(remote, server, mixed):  # noqa: F811
    data = al.mix({"a": remote}, {"a": 1}) if mixed else remote
    with pytest.raises(ValueError, match=r"shuffle window of .*0\.npy.*max_bytes is 650000"):
        epoch(data, 1, True)
    assert server.bytes_sent < 100_000
