"""Storage as a loader uses it, with worker processes."""

import gc
import json
import math
import os
import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
import pytest

import aioloader as al
from aioloader._base import layout
from tests.storage.helpers import MIB, QUICK, disk_use, ids_of, put, python, write_rows


class Wrapper:
    """Hides the blocks from the fetch stage, as a user's own class does."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


@pytest.mark.slow
async def test_a_set_ten_times_the_cache_streams_through_it(server, tmp_path):
    total = write_rows(server.root, files=40, rows=32)
    cache = al.Cache(tmp_path / "cache", total // 10)
    data, seen = al.read_npy(server.url("{00..39}.npy"), cache=cache), []
    window = total // 20
    async with al.DataLoader(data, 8, True, num_workers=2, shuffle_window=window) as loader:
        async for batch in loader:
            seen += ids_of(batch)
            assert disk_use(cache.path) <= cache.max_bytes
        fetched = loader.stats().bytes_fetched
    assert seen != sorted(seen) == list(range(40 * 32))
    assert 0.99 * total < fetched <= server.bytes_sent < 1.05 * total


def test_a_second_run_downloads_no_body(server, tmp_path):
    with tarfile.open(server.root / "a.tar", "w") as tar:
        for number in range(20):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = 100_000
            tar.addfile(member, BytesIO(bytes([number]) * member.size))

    def run(signature):
        cache = al.Cache(tmp_path / "cache", 20 * MIB)
        data = al.read_tar(server.url(f"a.tar?Signature={signature}"), cache=cache)
        with al.DataLoader(data, 5, num_workers=0) as loader:
            assert [row[0] for batch in loader for row in batch["bin"]] == list(range(20))
            assert signature not in json.dumps(loader.state_dict())
        return server.bytes_sent

    with pytest.warns(UserWarning, match="sidecar|index"):
        first = run("first-signature")
    assert run("second-signature") == first


@pytest.mark.parametrize("spell", [str, Path])
def test_a_folder_is_a_cache_that_keeps_everything(server, tmp_path, spell):
    total = write_rows(server.root, files=3, rows=16)
    for _ in range(2):
        data = al.read_npy(server.url("0{0..2}.npy"), cache=spell(tmp_path / "cache"))
        with al.DataLoader(data, 8, True, num_workers=0) as loader:
            assert sorted(n for batch in loader for n in ids_of(batch)) == list(range(48))
        assert total <= server.bytes_sent < 1.05 * total


@pytest.mark.parametrize("cache", [True, 100, b"folder"])
def test_a_cache_of_another_type_is_refused_alike_by_readers_and_steps(cache):
    for call in (lambda: al.read_npy("a.npy", cache=cache), lambda: al.read_npy("a").cache(cache)):
        with pytest.raises(TypeError, match=r"a folder or an aioloader\.Cache"):
            call()


async def test_a_tiny_cache_leaves_local_files_alone(server, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_WINDOW_BLOCKS", 2)
    write_rows(server.root, files=8, rows=16)
    local = (server.root / "00.npy").read_bytes()
    cache = al.Cache(server.root, 3 * MIB)
    data = al.read_npy([server.root / "00.npy", server.url("0{1..7}.npy")], cache=cache)
    async with al.DataLoader(data, 8, shuffle=True, num_workers=0) as loader:
        assert sorted([n async for b in loader for n in ids_of(b)]) == list(range(128))
    assert (server.root / "00.npy").read_bytes() == local


@pytest.mark.parametrize("fault", ["changed", 503])
async def test_a_storage_failure_in_mid_epoch_is_never_skipped(server, monkeypatch, fault):
    monkeypatch.setattr(layout, "_WINDOW_BLOCKS", 2)
    write_rows(server.root, files=1, rows=640)
    data = al.read_npy(server.url("00.npy"), storage_options=QUICK)
    async with al.DataLoader(data, 32, num_workers=0, on_error="skip") as loader:
        batches = aiter(loader)
        await anext(batches)
        if fault == "changed":
            os.utime(server.root / "00.npy", (1, 1))
        else:
            server.inject(fault, times=math.inf)
        with pytest.raises(al.DataError if fault == "changed" else OSError, match=r"/00\.npy"):
            [batch async for batch in batches]
        assert not loader.stats().skipped


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.slow
def test_workers_download_each_block_once_and_nothing_is_left(server, scratch, wrapped):
    total = write_rows(server.root, files=4, rows=32)
    data = al.read_npy(server.url("0{0..3}.npy"))
    with al.DataLoader(Wrapper(data) if wrapped else data, 8, True, num_workers=2) as loader:
        assert sorted(n for batch in loader for n in ids_of(batch)) == list(range(128))
    assert server.bytes_sent < 1.01 * total
    assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(scratch))]
    del data, loader
    gc.collect()
    assert not os.listdir(scratch)


@pytest.mark.slow
def test_exiting_while_a_thread_fills_it_leaves_no_temporary_cache(server, scratch):
    put(server.root, "a", 1)
    script = """
import itertools, threading
storage, started = Storage(), threading.Event()
(file,) = asyncio.run(storage.find(sys.argv[1]))
def fill():
    with contextlib.suppress(OSError):
        for tag in itertools.count():
            size_of(storage.decoded_entry(file, str(tag), lambda output: output.write(b"x")))
            if tag == 200:
                started.set()
threading.Thread(target=fill, daemon=True).start()
started.wait()
"""
    with python(script, server.url("a")) as child:
        assert child.wait() == 0
    assert not os.listdir(scratch)


@pytest.mark.slow
def test_more_presigned_urls_than_descriptors_are_opened(server):
    np.save(server.root / "a.npy", np.arange(2))
    script = """
import resource, aioloader
from aioloader._base.context import update_io_context
update_io_context(concurrency=4)
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
urls = [f"{sys.argv[1]}?Signature={number}" for number in range(32)]
print(len(aioloader.read_npy(urls, storage_options={"retry_config": {"max_retries": 0}})))
"""
    with python(script, server.url("a.npy")) as child:
        assert child.communicate()[0] == "64\n"


def test_connections_stay_open_for_a_whole_pass(server):
    write_rows(server.root, files=3, rows=8)
    data = al.read_npy(server.url("0{0..2}.npy"))
    with al.DataLoader(data, 4, num_workers=0, concurrency=1) as loader:
        assert [n for batch in loader for n in ids_of(batch)] == list(range(24))
    # Not exactly one: obstore dials a spare if the last is still on its way back to the pool.
    assert server.connections < len(server.requests)
    assert {request.hangups for request in server.requests} == {0}


def test_another_loaders_pass_keeps_no_connection_of_a_closed_one(server):
    write_rows(server.root, files=1, rows=8)
    never = {"client_options": {"pool_idle_timeout": 3600}}
    data = al.read_npy(server.url("00.npy"), storage_options=never)
    with al.DataLoader(range(10**6), num_workers=0) as local:
        batches = iter(local)
        next(batches)
        with al.DataLoader(data, 4, num_workers=0) as loader:
            assert len(list(loader)) == 2
        assert server.hung_up()


def test_connections_stay_open_between_the_misses_behind_a_wrapper(server):
    write_rows(server.root, files=3, rows=8)
    data = al.read_npy(server.url("0{0..2}.npy"))
    assert len(data) == 24
    assert server.hung_up()
    opening = len(server.requests)
    with al.DataLoader(Wrapper(data), 4, num_workers=0) as loader:
        assert len(list(loader)) == 6
    first, *later = server.requests[opening:]
    assert {request.hangups for request in later} == {first.hangups}
