"""Data that needs none of the user's code is gathered in the loader's own process."""

import os
import sys

import numpy as np
import pytest

import aioloader as al
from aioloader._engine.plan import Plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs the pool.")

ROWS = np.arange(64 * 4096, dtype=np.int32).reshape(-1, 64)


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    return al.read_npy(tmp_path / "rows.npy")


def test_a_plain_reader_starts_no_worker_and_gives_the_batches_of_the_pool(rows):
    with al.DataLoader(rows, 7, True) as here, al.DataLoader(rows, 7, True, num_workers=1) as pool:
        for _ in range(2):
            np.testing.assert_equal(list(here), list(pool))
        assert (here.stats().workers, pool.stats().workers) == (0, 1)


@pytest.mark.parametrize("options", [{"timeout": 60}, {"start_method": "fork"}])
def test_options_that_need_a_process_get_one(rows, options):
    with al.DataLoader(rows, 128, **options) as loader:
        next(iter(loader))
        assert loader.stats().workers > 0


def test_a_users_function_never_runs_in_the_callers_process(rows):
    here = os.getpid()
    mapped = al.DataLoader(rows.map(lambda _: os.getpid()), None)
    collated = al.DataLoader(rows, 2, collate_fn=lambda _: os.getpid())
    with mapped, collated:
        assert here not in (next(iter(mapped)), next(iter(collated)))


@pytest.mark.falls_back("ChangedError|OSError")
def test_a_file_that_is_cut_short_between_epochs_is_a_data_error(rows, tmp_path):
    with al.DataLoader(rows, 16, True) as loader:
        list(loader)
        os.truncate(tmp_path / "rows.npy", 4096)
        with pytest.raises(al.DataError, match=r"rows\.npy"):
            list(loader)


@pytest.mark.falls_back("ChangedError|lost a page")
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("cut", range(3))
def test_one_of_many_files_that_is_cut_inside_a_page_gives_no_zeros(tmp_path, cut, num_workers):
    for number in range(40):
        np.save(tmp_path / f"{number:02}.npy", np.ones((4, 8), np.uint8))
    path = tmp_path / f"{cut * 13:02}.npy"
    with al.DataLoader(al.read_npy(tmp_path / "*.npy"), 160, num_workers=num_workers) as loader:
        list(loader)
        os.truncate(path, path.stat().st_size - 3)
        with pytest.raises(al.DataError, match=path.name):
            list(loader)


@pytest.mark.parametrize("kind", ["arrays", "list", "generator", "mix"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_steps_that_travel_as_a_range_have_the_batches_and_states_of_single_ones(
    kind, ranks, monkeypatch
):
    def run():
        arrays = al.ArrayDataset(np.arange(1801))
        data = {
            "arrays": arrays,
            "list": list(range(1801)),
            "generator": (n for n in range(1801)),
            "mix": al.mix({"a": arrays, "b": arrays}, {"a": 2, "b": 1}).take(1801),
        }[kind]
        seen = []
        options = {"rank": ranks - 1, "world_size": ranks}
        with al.DataLoader(data, 2, kind != "generator", **options) as loader:
            for step, batch in enumerate(loader):
                seen.append((np.asarray(batch).tolist(), loader.state_dict()))
                if step % 50 == 49:
                    seen.append(loader.explain())
                    loader.skip(7)
            stats = loader.stats()
        return seen, stats.samples, {name: one.rows for name, one in stats.sources.items()}

    in_ranges, batches = run(), Plan._batches
    monkeypatch.setattr(Plan, "_batches", lambda plan, run, stops: batches(plan, run, list(stops)))
    assert run() == in_ranges
