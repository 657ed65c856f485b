import asyncio
import gzip
import math
import random

import numpy as np
import pytest

import aioloader as al
from aioloader._base.errors import DataError
from aioloader._data.user import node_of
from aioloader._formats.tar.archive import TarStream
from aioloader._storage.cache.api import Cache
from tests.formats.shards import lines_of, opened, pack, read_all, stream_all, tar_samples, write
from tests.formats.test_parquet import parquet_of
from tests.support import leaks

SAMPLES = tar_samples(range(40), size=70_000)


def publish(server, compress=bytes):
    """Write two shards, and return their size."""
    shards = [compress(pack(SAMPLES[:20])), compress(pack(SAMPLES[20:]))]
    for number, data in enumerate(shards):
        write(server.root / f"a b{number}.tar", data)
    return server.url("a%20b{0..1}.tar"), sum(map(len, shards))


async def index(server, reader=al.read_tar):
    await node_of(reader(server.root / "*")).write_sidecars()


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 1)])
async def test_with_no_sidecar_a_set_warns_once_and_is_downloaded_once(server, tmp_path, compress):
    (url, size), cache = publish(server, compress), Cache(tmp_path / "cache", 64 << 20)
    with pytest.warns(UserWarning, match="`aioloader index`.*stream=True") as caught:
        assert await read_all(al.read_tar, url, cache=cache) == SAMPLES
    assert len(caught) == 1
    assert await read_all(al.read_tar, url, cache=cache) == SAMPLES
    assert server.bytes_sent == size


async def test_with_sidecars_opening_downloads_nothing_else(server):
    url, size = publish(server)
    await index(server)
    source = await opened(al.read_tar, url)
    bodies = [request.path for request in server.requests if request.length]
    assert sorted(bodies) == ["a b0.tar.aioidx", "a b1.tar.aioidx"]
    assert len(server.requests) == 2 * 2
    assert source.layout().costly
    assert source.read_rows(np.arange(40)) == SAMPLES
    assert size < server.bytes_sent < size + 1000


async def test_a_cache_keeps_the_sidecars_too(server, tmp_path):
    (url, _), cache = publish(server), Cache(tmp_path / "cache", 64 << 20)
    await index(server)
    assert await read_all(al.read_tar, url, cache=cache) == SAMPLES
    sent = server.bytes_sent
    assert await read_all(al.read_tar, url, cache=cache) == SAMPLES
    assert server.bytes_sent == sent


async def test_a_sidecar_larger_than_a_block_is_read_in_blocks(server):
    rows = 600_000
    write(server.root / "a.jsonl", b"{}\n" * rows)
    await index(server, al.read_jsonl)
    source = await opened(al.read_jsonl, server.url("a.jsonl"))
    assert len(source) == rows
    assert any(request.start and request.path.endswith("aioidx") for request in server.requests)


async def test_a_stale_remote_sidecar_never_gives_wrong_samples(server):
    samples = [{"text": "x" * n} for n in range(5)]
    path = write(server.root / "a.jsonl", lines_of(samples))
    await index(server, al.read_jsonl)
    path.write_bytes(lines_of(samples[::-1]))
    with pytest.raises(DataError, match=r"a\.jsonl.*run `aioloader index` again"):
        await read_all(al.read_jsonl, server.url("a.jsonl"))
    path.write_bytes(lines_of(samples[1:]))
    with pytest.warns(UserWarning, match="out of date"):
        assert await read_all(al.read_jsonl, server.url("a.jsonl")) == samples[1:]


async def test_samples_added_in_a_tar_s_padding_are_not_lost_silently(server):
    path = write(server.root / "a.tar", pack(tar_samples(range(2))))
    await index(server)
    path.write_bytes(pack(tar_samples(range(3))))
    with pytest.raises(DataError, match="more than one sample"):
        await read_all(al.read_tar, server.url("a.tar"))


async def test_a_stream_needs_no_index_and_downloads_once(server):
    url, size = publish(server)
    samples = await stream_all(TarStream, url)
    assert sorted(samples, key=lambda sample: sample["__key__"]) == SAMPLES
    assert server.bytes_sent == size


async def test_only_the_chosen_parquet_columns_are_downloaded(server, tmp_path):
    columns = {"image": [random.Random(n).randbytes(20_000) for n in range(100)], "id": range(100)}
    write(server.root / "a.parquet", parquet_of(columns, row_group_size=10))
    cache = Cache(tmp_path / "cache", 64 << 20)
    samples = await read_all(al.read_parquet, server.url("a.parquet"), ["id"], cache)
    assert samples == [{"id": n} for n in range(100)]
    assert (sent := server.bytes_sent) < 30_000
    assert await read_all(al.read_parquet, server.url("a.parquet"), ["id"], cache) == samples
    assert server.bytes_sent == sent


async def test_closing_a_loader_ends_the_download_of_a_row_group(server):
    write(server.root / "a.parquet", parquet_of({"b": [random.Random(0).randbytes(300_000)]}))
    data, before = al.read_parquet(server.url("a.parquet")), leaks.holdings()
    await data.open()
    server.requests.clear()
    server.gate.clear()
    async with al.DataLoader(data, num_workers=0) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.to_thread(server.wait_for, lambda: server.requests)
        first.cancel()
    leaks.assert_released(before)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("status", [400, 405, 416, 500])
async def test_no_reply_about_a_sidecar_breaks_an_open(server, tmp_path, status, cached):
    write(server.root / "a.jsonl", b"{}")
    server.inject(status, times=math.inf, path="a.jsonl.aioidx")
    cache = Cache(tmp_path / "cache", 64 << 20) if cached else None
    with pytest.warns(UserWarning, match="no sidecar"):
        assert await read_all(al.read_jsonl, server.url("a.jsonl"), cache=cache) == [{}]
