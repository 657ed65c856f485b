"""What ``shuffle=True`` means for each kind of data, and the modes of a stream."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._base.layout import SMALL_BYTES, Layout
from aioloader._order.modes import resolve
from aioloader._storage.cache import api
from tests.promises.kit import epoch, flat, local
from tests.support.fixtures import server  # noqa: F401

ROWS = 120


def id_of(row):
    return row["id"]


@pytest.fixture
def folder(server):  # noqa: F811
    """Sorted rows of 2 kB, as Parquet in twelve row groups and as four files of JSON lines."""
    rows = [{"id": row, "text": f"{row:04}" * 500} for row in range(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), server.root / "a.parquet", row_group_size=10)
    for shard in range(4):
        text = "".join(json.dumps(row) + "\n" for row in rows[30 * shard : 30 * shard + 30])
        (server.root / f"{shard}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return server.root


def modes(data, **options):
    state = local(data, 10, options.pop("shuffle", True), **options).state_dict()
    return state["order"], state["shard_by"]


@pytest.mark.parametrize(
    "step",
    [
        lambda data: data,
        lambda data: data.cache(),
        lambda data: al.Subset(data, np.arange(ROWS)[::-1]).cache().map(lambda row: ROWS - 1 - row),
        lambda data: data[:50] + data[50:].cache(),
    ],
)
@pytest.mark.parametrize("files", ["a.parquet", "*.jsonl.gz"])
def test_small_local_data_is_shuffled_and_dealt_as_a_list_is(folder, files, step):
    read = al.read_parquet if files.endswith("parquet") else al.read_jsonl
    options = {"rank": 1, "world_size": 2}
    data = step(read(folder / files).map(id_of))
    assert epoch(data, 10, True, **options) == epoch(range(ROWS), 10, True, **options)


def test_the_limit_is_a_gibibyte_of_the_blocks_that_are_read():
    large = Layout(np.array([80]), np.full(8, 10), 2, costly=True, local_bytes=SMALL_BYTES + 8)
    small = replace(large, local_bytes=SMALL_BYTES)
    cases = [
        (small, "global"),
        (large, "partial"),
        (replace(small, local_bytes=None), "partial"),
        (large.picking(np.arange(70)), "global"),
        (large.picking(np.arange(70)[::-1]), "global"),
        (large.picking(np.arange(0, 80, 10)), "partial"),
        (large.picking(np.arange(0, 80, 10)[::-1]), "partial"),
        (large.joined([small, small]), "partial"),
    ]
    assert [resolve(al.Shuffle.ADAPTIVE, one) for one, _ in cases] == [mode for _, mode in cases]


def test_data_that_fits_one_window_is_dealt_by_row(folder, server):  # noqa: F811
    remote = al.read_parquet(server.url("a.parquet"))
    assert modes(remote) == modes(remote.cache()) == ("partial", "row")
    assert modes(remote, shuffle=False) == ("false", "row")
    assert modes(remote, shuffle_window=50_000) == ("partial", "block")
    assert modes(remote, shard_by="block") == ("partial", "block")


def test_a_cache_keeps_the_order_of_large_data_but_pack_reads_it_by_windows():
    large = al.Subset(range(300_000), np.arange(300_000)).map(lambda row: [row])
    assert modes(large) == modes(large.cache()) == ("global", "row")
    assert modes(large.pack(4)) == modes(large.cache().pack(4)) == ("partial", "row")
    assert modes(large[:1000].pack(4)) == ("global", "row")


def test_a_readers_cache_that_cannot_hold_the_data_is_filled_a_window_at_a_time(folder, tmp_path):
    def order_through(size):
        data = al.read_parquet(folder / "a.parquet", cache=al.Cache(tmp_path / "cache", size))
        return modes(data, shuffle_window=50_000)[0]

    assert [order_through(150_000), order_through(10**6)] == ["partial", "global"]


def logging_map(path, kind):
    """Return a map that adds each row's id to a file, from whichever process."""

    def plain(row):
        with open(path, "a") as log:
            print(row["id"], file=log)
        return {**row, "tokens": [row["id"]] * 500}

    async def awaited(row):
        return plain(row)

    return {"plain": plain, "awaited": awaited}[kind]


@pytest.mark.parametrize(("kind", "workers"), [("plain", 0), ("plain", 2), ("awaited", 2)])
def test_too_small_a_cache_of_samples_keeps_the_order_and_the_blocks_that_fit(
    folder, tmp_path, kind, workers
):
    mapped = al.read_parquet(folder / "a.parquet").map(logging_map(tmp_path / "log", kind))
    data = mapped.cache(al.Cache(tmp_path / "cache", 200_000), key="v1").map(id_of)
    with al.DataLoader(data, 10, True, num_workers=workers) as loader:
        assert [batch.tolist() for batch in loader] == epoch(range(ROWS), 10, True)
        (tmp_path / "log").write_text("")
        assert sorted(flat(batch.tolist() for batch in loader)) == list(range(ROWS))
    mapped_again = sorted(map(int, (tmp_path / "log").read_text().split()))
    assert ROWS / 4 < len(mapped_again) < ROWS
    assert mapped_again == list(range(ROWS - len(mapped_again), ROWS))


def test_a_temporary_cache_of_large_data_keeps_the_blocks_that_fit_its_disk(monkeypatch):
    monkeypatch.setattr(api, "_free_bytes", lambda path: 200_000)
    mapped = []
    data = al.Subset(range(300_000), range(300_000)).map(lambda row: mapped.append(row) or row)
    with local(data.cache(), 100, True) as loader:
        next(iter(loader))
    # Mapped by block, the half of one batch that lies up here would come to 50 * 256 rows.
    assert 0 < sum(row > 150_000 for row in mapped) < 25 * 256


@pytest.mark.parametrize("kind", ["plain", "awaited"])
def test_packed_data_that_its_cache_cannot_hold_is_read_by_windows(folder, tmp_path, kind):
    def order_through(size):
        data = al.read_parquet(folder / "a.parquet").map(logging_map(tmp_path / "log", kind))
        cached = data.cache(al.Cache(tmp_path / "cache", size), key="v1")
        return modes(cached.pack(500, columns=["tokens"]))[0]

    assert [order_through(200_000), order_through(10**7)] == ["partial", "global"]


def test_temporary_caches_grow_to_hold_small_data(folder, monkeypatch):
    monkeypatch.setattr(api, "DEFAULT_BYTES", 1)
    mapped = []
    data = al.read_parquet(folder / "a.parquet")
    packed = data.map(lambda row: mapped.append(row["id"]) or [row["id"]] * 500).pack(500)
    with local(packed, 10, True, shuffle_window=1) as loader:
        assert len(list(loader)) == 12
        assert len(list(loader)) == 12
    assert ROWS <= len(mapped) < 1.5 * ROWS  # A few samples are mapped again, to check them.


def test_a_stream_under_shuffle_files_keeps_each_file_whole(folder):
    data = al.read_jsonl(folder / "*.jsonl.gz", stream=True).map(id_of)
    with local(data, 30, al.Shuffle.FILES) as loader:
        first, second = ([batch.tolist() for batch in loader] for _ in range(2))
    assert sorted(first) == sorted(second) == np.arange(ROWS).reshape(4, 30).tolist()
    assert first != second


@pytest.mark.parametrize("mode", [al.Shuffle.GLOBAL, al.Shuffle.INFILE])
def test_a_stream_refuses_a_mode_that_needs_an_index(mode):
    with pytest.raises(ValueError, match=f"Shuffle.{mode.name} needs an index"):
        local(al.read_jsonl("*.jsonl", stream=True), 2, mode)
