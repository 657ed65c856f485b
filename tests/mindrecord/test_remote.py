"""Remote sets download their headers at open, and after that only bytes in use."""

import asyncio
import pickle

import numpy as np
import pytest

from aioloader._formats.mindrecord import MindRecordNode, MindRecordWriter
from aioloader._storage.cache.api import Cache
from aioloader._storage.storage import Storage
from tests.support.mindrecord import open_source, plain, read_all, set_path

SAMPLES = [{"id": row, "image": bytes([row]) * (5000 + row)} for row in range(100)]


@pytest.fixture
def url(server):
    """Two shards at the default sizes, so each is 48 MiB, nearly all of it padding."""
    with MindRecordWriter(server.root / "训练 set", shards=2) as writer:
        for sample in SAMPLES:
            writer.write(sample)
    return server.url("训练 set0")


async def opened(url, columns, folder, max_bytes=1 << 30):
    source = MindRecordNode(url, columns, Storage(Cache(folder / "cache", max_bytes)))
    await source.open()
    return source


@pytest.mark.parametrize("name", ["all_types", "many_calls", "shards_many_calls", "blob_only"])
def test_a_remote_set_reads_like_a_local_one(name, server):
    path = set_path(name, server.root)
    assert plain(read_all(server.url(path.rpartition("/")[2]))) == plain(read_all(path))


def test_an_encrypted_set_reads_remotely(server):
    path, key = set_path("encrypted", server.root), b"0123456789abcdef"
    remote = read_all(server.url("encrypted.mindrecord"), key=key)
    assert plain(remote) == plain(read_all(path, key=key))


def test_opening_reads_only_headers_and_gives_the_local_blocks(url, server):
    remote, local = open_source(url).layout(), open_source(server.root / "训练 set0").layout()
    assert server.bytes_sent < 20_000
    assert (remote.costly, local.costly) == (True, False)
    assert (remote.block_rows.tolist(), remote.window) == (local.block_rows.tolist(), local.window)


@pytest.mark.parametrize(("columns", "most"), [(["id", "image"], 530_000), (["id"], 22_000)])
async def test_held_rows_are_read_with_no_further_request(columns, most, url, server, tmp_path):
    source, rows = await opened(url, columns, tmp_path), np.arange(100)
    async with source.hold(rows):
        requests = len(server.requests)
        samples = await asyncio.to_thread(pickle.loads(pickle.dumps(source)).read_rows, rows)
        assert len(server.requests) == requests
    assert samples == [{name: s[name] for name in columns} for s in SAMPLES[::2] + SAMPLES[1::2]]
    assert server.bytes_sent < most
    assert not any(request.path.endswith(".db") for request in server.requests)


async def test_holding_one_groups_rows_downloads_no_other_group(url, server, tmp_path):
    source = await opened(url, None, tmp_path)
    server.requests.clear()
    async with source.hold(np.array([3, 9])):
        assert {request.path for request in server.requests} == {"训练 set0"}


def test_a_missing_remote_sibling_is_named(url, server):
    (server.root / "训练 set1").unlink()
    with pytest.raises(FileNotFoundError, match="'训练 set1' is missing"):
        open_source(url)
