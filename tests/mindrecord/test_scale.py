"""The paths that only large rows, many rows or many files take."""

import pickle
import resource

import numpy as np
import psutil
import pytest

from aioloader._formats.mindrecord import SetWriter
from aioloader._formats.mindrecord.header import Malformed
from aioloader._formats.mindrecord.integers import compress, element_counts, expand
from tests.support.mindrecord import open_source, plain, read_all, set_path


def written(path, samples, **options):
    writer = SetWriter.create(path, index_fields=[], **options)
    for sample in samples:
        writer.write(sample)
    writer.commit()
    return writer.paths[0]


ROWS = {
    "one size": lambda row: {"n": row % 100},
    "short": lambda row: {"n": row * row, "x": row / 7},
    "short, with false lengths": lambda row: {
        "s": "\1\0\0\0\0\0\0\0" * (row % 3),
        "b": bytes(row % 5),
    },
}


@pytest.mark.parametrize("make", ROWS.values(), ids=ROWS)
def test_groups_of_many_rows_are_found_in_steps(make, tmp_path, monkeypatch):
    for module in ("offsets", "payloads"):
        monkeypatch.setattr(f"aioloader._formats.mindrecord.{module}._STEP_ROWS", 1024)
    samples = [make(row) for row in range(2500)]
    assert read_all(written(tmp_path / "set", samples)) == samples


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize("size", [3000, 20_000, 70_000])
def test_long_rows_are_read_whole(size, tmp_path):
    rng = np.random.default_rng(size)
    samples = [
        {"data": rng.bytes(size + row), "n": rng.integers(-(2**20), 2**20, size // 8, np.int32)}
        for row in range(60)
    ]
    source = open_source(written(tmp_path / "set", samples))
    assert plain(source.read_rows(np.arange(60))) == plain(samples)
    batch = source.gather(np.arange(60), np.empty)
    assert np.array_equal(batch["n"], [sample["n"] for sample in samples])


@pytest.mark.usefixtures("either_process")
@pytest.mark.parametrize("width", [3, 700, 9000])
def test_rows_of_a_fixed_size_land_in_the_memory_given(width, tmp_path):
    x, y = np.random.default_rng(0).random((2, 50, width))
    samples = [{"n": n, "x": x[n].astype("f4"), "y": y[n]} for n in range(50)]
    source = open_source(written(tmp_path / "set", samples, page_size=1 << 17))
    rows, given = np.array([49, 0, 7, 7]), []

    def allocate(shape, dtype):
        given.append(np.empty(shape, dtype))
        return given[-1]

    batch = source.gather(rows, allocate)
    assert plain(batch) == plain({"n": rows, "x": x[rows].astype("f4"), "y": y[rows]})
    assert {id(array) for array in batch.values()} == {id(array) for array in given}


@pytest.mark.parametrize("extra", [{}, {"m": 1}, {"m": 1, "k": 2}, {"s": "text"}])
def test_the_index_takes_at_most_24_bytes_a_row(extra, tmp_path):
    samples = [{"n": row, "b": bytes(row % 9), **extra} for row in range(5000)]
    source = open_source(written(tmp_path / "set", samples))
    assert len(pickle.dumps(source)) < 24 * len(samples)


@pytest.mark.usefixtures("either_process")
def test_more_files_than_descriptors_are_read():
    path, limits = set_path("blob_only"), resource.getrlimit(resource.RLIMIT_NOFILE)
    once = plain(read_all(path))
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        assert plain(read_all([path] * 400)) == once * 400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def expanded(stored, dtype):
    data, lengths = np.frombuffer(stored, np.uint8), np.array([len(stored)])
    counts = element_counts(data, lengths)
    out = np.empty(counts[0], dtype)
    expand(data, lengths, counts, out)
    return out.tolist()


def test_integers_are_stored_at_their_narrowest():
    values = [1, -200, 70000, 2**40, 5]
    stored = bytes.fromhex("00000005 1b00 01 38ff 70110100 0000000000010000 05")
    assert compress(np.array(values)) == stored
    assert expanded(stored, np.int64) == values


def test_an_int32_may_be_stored_wider_but_not_larger():
    head = bytes.fromhex("00000001 c0")
    assert expanded(head + (-7).to_bytes(8, "little", signed=True), np.int32) == [-7]
    with pytest.raises(Malformed, match="beyond int32"):
        expanded(head + (2**31).to_bytes(8, "little"), np.int32)
