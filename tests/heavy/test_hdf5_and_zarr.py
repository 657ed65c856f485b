"""Real HDF5 and Zarr arrays, under every way of starting workers."""

import h5py
import numpy as np
import pytest
import zarr

import aioloader as al
from tests.promises.kit import epoch, flat

VALUES = np.arange(600 * 6, dtype=np.float32).reshape(600, 2, 3)
CHUNKS = (32, 1, 3)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("chunked", data=VALUES, chunks=CHUNKS, compression="gzip")
        file.create_dataset("contiguous", data=VALUES.astype(">f4"))
        file.create_dataset("names", data=["a", "bc", "def"], chunks=(2,))
    return tmp_path / "data.h5"


@pytest.fixture(params=["chunked", "contiguous", "writable", "zarr"])
def array(request, path):
    if request.param == "zarr":
        yield zarr.create_array(path.with_suffix(".zarr"), data=VALUES, chunks=CHUNKS)
    elif request.param == "writable":
        with h5py.File(path, "a") as file:
            yield file.create_dataset("unflushed", data=VALUES, chunks=CHUNKS, compression="gzip")
    else:
        with h5py.File(path) as file:
            yield file[request.param]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2, "start_method": "fork"}, {"num_workers": 1, "start_method": "spawn"}],
    ids=["thread", "fork", "spawn"],
)
def test_every_row_comes_once(array, options):
    rows = flat(epoch(array, 50, True, **options))
    assert sorted(rows) == VALUES.tolist() != rows


def test_an_array_dataset_works_after_the_script_has_closed_the_file(path):
    with h5py.File(path) as file:
        data = al.ArrayDataset(file["chunked"], np.arange(600))
    for row, index in flat(epoch(data, 50, True, num_workers=1)):
        assert row == VALUES[index].tolist()


def test_text_is_read_by_row(path):
    with h5py.File(path) as file, al.DataLoader(file["names"], 3, num_workers=0) as loader:
        assert list(loader) == [[b"a", b"bc", b"def"]]


@pytest.mark.falls_back("fileobj")
def test_workers_do_not_share_a_python_file_whose_position_they_would_race_for(path):
    with open(path, "rb") as opened, h5py.File(opened) as file:
        assert flat(epoch(file["chunked"], 50)) == VALUES.tolist()
        with pytest.raises(ValueError, match=r"h5py.File\(path\)"):
            epoch(file["contiguous"], 50, num_workers=2, start_method="fork", on_error="skip")


def total(row):
    return float(row.sum())


def test_a_cache_follows_a_change_in_the_array(path, tmp_path):
    def cached_totals():
        with h5py.File(path) as file:
            data = al.ConcatDataset([file["chunked"]]).map(total).cache(tmp_path / "cache")
            return flat(epoch(data, 100))

    assert cached_totals()[333] == VALUES[333].sum()
    with h5py.File(path, "a") as file:
        file["chunked"][333] = 0
    assert cached_totals()[333] == 0
