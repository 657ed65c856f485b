"""A warm cache spares the download of its source, and outlives that source's failure."""

import math

import numpy as np
import pytest

import aioloader as al
from tests.caching.kit import hidden, samples


def serve(server, width):
    """Serve three files of 20 rows, each row of which is its number ``width`` times."""
    for shard in range(3):
        rows = np.arange(20 * shard, 20 * shard + 20, dtype=np.uint8)
        np.save(server.root / f"{shard}.npy", np.repeat(rows[:, None], width, axis=1))


def first_value(row):
    return int(row[0]) + hidden("SHIFT") * (row[0] >= 40)


@pytest.mark.parametrize("workers", [0, 1])
def test_remote_blocks_are_checked_without_downloading_them(tmp_path, server, monkeypatch, workers):
    def run():
        rows = al.read_npy(server.url("{0..2}.npy"))
        data = (rows[:30] + rows[30:]).map(first_value).cache(tmp_path / "cache", key="v1")
        len(data)
        server.requests.clear()
        return samples(data, num_workers=workers)

    serve(server, 20_000)
    assert run() == list(range(60))
    assert server.requests
    assert (run(), server.requests) == (list(range(60)), [])
    monkeypatch.setenv("HIDDEN_SHIFT", "100")
    assert run() == [*range(40), *range(140, 160)]


@pytest.mark.parametrize("read", [samples, list])
def test_a_warm_cache_is_served_when_its_source_cannot_be_read(tmp_path, server, caplog, read):
    # These rows are too large to be kept beside what is made of them.
    serve(server, 100_000)
    first, second = (
        al.read_npy(server.url("{0..2}.npy")).map(first_value).cache(tmp_path / "cache")
        for _ in range(2)
    )
    samples(first)
    len(second)
    server.inject(403, times=math.inf)
    assert read(second) == list(range(60))
    assert "without computing any again" in caplog.text
