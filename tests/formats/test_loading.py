"""Every format through the whole loader."""

import gzip
import json
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest

import aioloader as al
from aioloader._base.layout import BLOCK_BYTES
from aioloader._data.user import node_of
from aioloader._storage.cache.decoded import DecodedEntry
from tests.formats.shards import lines_of, pack, tar_samples, write, zstd
from tests.formats.test_npy import saved
from tests.formats.test_parquet import parquet_of, table
from tests.support.server import Server

SHARDS = [range(27), range(27, 42), range(42, 48)]
ALL = list(range(48))
FORMATS = {
    "tar": (al.read_tar, lambda ids: pack(tar_samples(ids))),
    "tar.gz": (al.read_tar, lambda ids: gzip.compress(pack(tar_samples(ids)))),
    "jsonl": (al.read_jsonl, lambda ids: lines_of({"id": n} for n in ids)),
    "jsonl.zst": (al.read_jsonl, lambda ids: zstd.compress(lines_of({"id": n} for n in ids))),
    "parquet": (al.read_parquet, lambda ids: parquet_of(table(ids), row_group_size=5)),
    "npy": (al.read_npy, lambda ids: saved(np.array(ids))),
}


def dataset(folder, format, **options):
    read, encode = FORMATS[format]
    for number, ids in enumerate(SHARDS):
        write(folder / f"{number}.{format}", encode(ids))
    return read(folder / f"*.{format}", **options)


def ids_in(batch):
    if isinstance(batch, np.ndarray):
        return batch.reshape(len(batch), -1)[:, 0].tolist()
    return list(map(int, batch["id"] if "id" in batch else batch["cls"]))


async def epoch(data, batch_size=4, *, state=None, num_workers=0, **options):
    async with al.DataLoader(data, batch_size, num_workers=num_workers, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [n async for batch in loader for n in ids_in(batch)]


async def interrupted(data, batches, **options):
    seen = []
    async with al.DataLoader(data, 4, num_workers=0, **options) as loader:
        async for batch in loader:
            seen += ids_in(batch)
            if len(seen) == 4 * batches:
                return seen, json.loads(json.dumps(loader.state_dict()))
    raise AssertionError("The epoch was too short.")


@pytest.mark.parametrize("format", FORMATS)
async def test_a_shuffled_epoch_is_whole_and_the_same_with_workers(tmp_path, format):
    data = dataset(tmp_path, format)
    assert await epoch(data) == ALL
    ids = await epoch(data, shuffle=True)
    assert sorted(ids) == ALL != ids
    assert await epoch(dataset(tmp_path, format), shuffle=True, num_workers=2) == ids


@pytest.mark.parametrize("format", FORMATS)
async def test_two_ranks_resume_as_one(tmp_path, format):
    data, seen = dataset(tmp_path, format), []
    for rank in range(2):
        ids, state = await interrupted(data, 2, shuffle=True, rank=rank, world_size=2)
        seen += ids
    assert sorted(seen + await epoch(data, shuffle=True, state=state)) == ALL


@pytest.mark.parametrize("format", ["tar", "jsonl.zst"])
async def test_a_stream_is_shuffled_split_and_resumed(tmp_path, format):
    data = dataset(tmp_path, format, stream=True)
    ids = await epoch(data, shuffle=True)
    assert sorted(ids) == ALL != ids
    seen, state = await interrupted(data, 3, shuffle=True)
    assert seen + await epoch(data, shuffle=True, state=state) == ids
    shares = [await epoch(data, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == ALL


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cut_tar_ends_the_epoch_with_an_error(tmp_path, stream):
    path = write(tmp_path / "cut.tar", pack(tar_samples(range(9)))[: 5 * 2560])
    with pytest.raises(al.DataError, match=r"cut\.tar is cut short"):
        await epoch(al.read_tar(path, stream=stream))


@pytest.mark.falls_back("Cannot read line")
async def test_a_bad_line_can_be_skipped(tmp_path):
    path = write(tmp_path / "a.jsonl", b'{"id": 0}\n\n{"id": \n{"id": 2}\n')
    async with al.DataLoader(al.read_jsonl(path), 3, num_workers=0, on_error="skip") as loader:
        assert [ids_in(batch) async for batch in loader] == [[0, 2]]
        assert loader.stats().skipped == [1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Four tar shards and four .npy files, each of three blocks."""
    root = tmp_path_factory.mktemp("site")
    for number in range(4):
        ids = np.arange(120 * number, 120 * (number + 1))
        write(root / f"{number}.tar", pack(tar_samples(ids.tolist(), size=100_000)))
        np.save(root / f"{number}.npy", ids.repeat(12_500).reshape(120, -1))
    return root


@pytest.mark.parametrize("how", ["scan", "stream"])
async def test_a_remote_epoch_downloads_each_byte_once(site, tmp_path, how):
    (tmp_path / "a.tar").symlink_to(site / "0.tar")
    (tmp_path / "b.tar").symlink_to(site / "1.tar")
    warning = pytest.warns(UserWarning, match="sidecar") if how == "scan" else nullcontext()
    with Server(tmp_path) as server, warning:
        data = al.read_tar(server.url("{a,b}.tar"), stream=how == "stream")
        assert sorted(await epoch(data, 16, shuffle=True)) == list(range(240))
        assert server.bytes_sent == 2 * (site / "0.tar").stat().st_size


@pytest.mark.parametrize("format", ["tar", "npy"])
async def test_a_rank_downloads_its_share_and_two_blocks_at_most(site, format):
    await node_of(al.read_tar(site / "*.tar")).write_sidecars()
    share, seen = 4 * (site / f"0.{format}").stat().st_size / 3, []
    for rank in range(3):
        with Server(site) as server:
            data = FORMATS[format][0](server.url(f"{{0..3}}.{format}"))
            # Data that fits one window is dealt by row, so the window must be smaller than this.
            options = {"rank": rank, "world_size": 3, "shuffle_window": 4 * BLOCK_BYTES}
            seen += await epoch(data, 16, shuffle=True, **options)
            assert share * 0.99 < server.bytes_sent < share + 2 * BLOCK_BYTES
    assert sorted(seen) == list(range(480))


@pytest.mark.parametrize("format", ["tar.gz", "parquet"])
async def test_a_set_larger_than_the_cache_is_decoded_once_an_epoch(tmp_path, monkeypatch, format):
    decoded, fill = [], DecodedEntry._fill
    monkeypatch.setattr(DecodedEntry, "_fill", lambda *args: decoded.append(1) or fill(*args))
    for number in range(40):
        samples = tar_samples(range(2 * number, 2 * number + 2), size=10_000)
        data = gzip.compress(pack(samples), 1) if format == "tar.gz" else None
        write(tmp_path / f"{number}.bin", data or parquet_of(pa.Table.from_pylist(samples)))
    data = FORMATS[format][0](tmp_path / "*.bin", cache=al.Cache(tmp_path / "cache", 1 << 19))
    assert sorted(await epoch(data, 2, shuffle=True, shuffle_window=150_000)) == list(range(80))
    assert 40 <= len(decoded) < 44
