import asyncio
import errno
import gc
import hashlib
import os
import pickle
import shutil
from pathlib import Path

import pytest

from aioloader._base.errors import StorageFailure
from aioloader._storage import scheduler
from aioloader._storage.cache import api
from aioloader._storage.cache.api import Cache
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.storage import Storage
from tests.storage.helpers import BLOCK, Holder, cached, disk_use, put, python, spans
from tests.support import leaks

GOLDEN = Path(__file__).parents[1] / "golden" / "cache"

READ_ALL = """
import hashlib
async def main():
    storage = Storage(Cache(sys.argv[2], int(sys.argv[3])))
    files = storage.fileset(await storage.find(sys.argv[1]))
    print("ready", flush=True)
    sys.stdin.readline()
    seen = hashlib.sha256()
    for start in range(0, files.files[0].size, 2 * BLOCK):
        async with files.hold(wanted := spans((0, start, 2 * BLOCK))):
            seen.update(files.join(wanted))
    print(seen.hexdigest())
asyncio.run(main())
"""


@pytest.fixture
def cache(tmp_path):
    """Room for three blocks."""
    return Cache(tmp_path / "cache", 3 * BLOCK + BLOCK // 2)


@pytest.fixture
def data(server):
    return put(server.root, "a", 10 * BLOCK)


@pytest.fixture
async def files(server, cache, data, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 1000)  # So that a deadlock stays one.
    storage = Storage(cache)
    return storage.fileset(await storage.find(server.url("a")))


def blocks(*numbers):
    return spans(*((0, number * BLOCK, BLOCK) for number in numbers))


def downloaded(server):
    return [request.start // BLOCK for request in server.requests if request.length]


async def test_the_least_recently_used_block_goes_first(server, files, cache):
    for number in (0, 1, 2, 0, 3, 0, 2, 1):
        files.read(blocks(number))
        assert disk_use(cache.path) <= cache.max_bytes
    assert downloaded(server) == [0, 1, 2, 3, 1]


@pytest.mark.slow
async def test_eviction_spares_pinned_blocks_and_files_of_the_users(server, files, cache):
    async with files.hold(blocks(0)):
        mine = [Path(cache.path, "notes.txt"), cached(cache)[0].with_name("notes.txt")]
        for path in mine:
            path.write_text("mine")
        with python(READ_ALL, server.url("a"), cache.path, cache.max_bytes) as other:
            await asyncio.to_thread(other.communicate, "\n")
        files.read(blocks(*range(1, 10)))
        files.read(blocks(0))
    assert downloaded(server).count(0) == 1
    assert [path.read_text() for path in mine] == ["mine", "mine"]


async def test_holds_get_room_in_order_of_need(server, files, cache, data):
    wanted = [blocks(0, 1), blocks(2, 3), blocks(0), blocks(4, 5, 6), blocks(7)]
    holders = [Holder(lambda w=w: files.hold(w)) for w in wanted]
    await holders[0].entered.wait()
    assert [holder.entered.is_set() for holder in holders] == [True] + [False] * 4
    for holder, some in zip(holders, wanted, strict=True):
        await holder.entered.wait()
        before = len(server.requests)
        assert files.read(some) == [data[start : start + BLOCK] for start in some.start]
        assert not {r.start for r in server.requests[before:]} & set(some.start.tolist())
        assert disk_use(cache.path) <= cache.max_bytes
        await holder.leave()


async def test_a_hold_larger_than_the_cache_still_reads(server, files, cache, data):
    async with files.hold(everything := blocks(*range(10))):
        assert files.join(everything).tobytes() == data
        assert disk_use(cache.path) <= cache.max_bytes
    assert server.bytes_sent == len(data)


async def test_the_holds_of_one_batch_never_wait_for_each_other(files):
    holds = [files.hold(blocks(0, 1)), files.hold(blocks(2, 3)), files.hold(blocks(4, 5))]
    holders = [Holder(lambda hold=hold: hold) for hold in holds]
    await holders[-1].entered.wait()
    async with asyncio.timeout(20):
        for holder in reversed(holders):
            await holder.leave()


async def test_a_paused_loader_that_pins_everything_stalls_no_other(files, data):
    async def other_loader():
        async with files.hold(blocks(5)):
            return files.read(blocks(5))

    async with files.hold(blocks(0, 1, 2)):
        assert await asyncio.to_thread(asyncio.run, other_loader()) == [data[5 * BLOCK : 6 * BLOCK]]


async def test_a_hold_that_came_late_is_not_starved(files, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 0.05)
    early = Holder(lambda: files.hold(blocks(0, 1, 2)))
    await early.entered.wait()
    async with asyncio.timeout(20), files.hold(blocks(3)):
        assert not early.task.done()
    await early.leave()


@pytest.mark.parametrize("max_bytes", [20 * BLOCK, 3 * BLOCK])
@pytest.mark.slow
def test_four_processes_share_one_cache(server, tmp_path, data, max_bytes):
    server.latency = 0.01
    children = [python(READ_ALL, server.url("a"), tmp_path / "c", max_bytes) for _ in range(4)]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    digests = [child.communicate()[0].strip() for child in children]
    assert digests == [hashlib.sha256(data).hexdigest()] * 4
    assert disk_use(tmp_path / "c") <= max_bytes
    if max_bytes > len(data):
        assert server.bytes_sent == len(data)


async def test_a_run_killed_in_mid_download_does_not_block_the_next(server, files, cache, data):
    server.gate.clear()
    with python(READ_ALL, server.url("a"), cache.path, cache.max_bytes) as child:
        print(file=child.stdin, flush=True)
        await asyncio.to_thread(server.wait_for, lambda: server.bytes_sent == 2 * BLOCK)
        child.kill()
    server.gate.set()
    assert len(cached(cache)) == 2
    async with asyncio.timeout(20):
        assert await files.files[0].aread(0, len(data)) == data
    assert disk_use(cache.path) <= cache.max_bytes


@pytest.mark.parametrize("harm", ["cut", "zeroed", "longer", "deleted"])
async def test_a_harmed_entry_is_downloaded_again(server, files, cache, data, harm):
    async with files.hold(blocks(0)):
        (path,) = cached(cache)
        if harm == "deleted":
            shutil.rmtree(cache.path)
        else:
            path.write_bytes(bytes(path.stat().st_size + {"cut": -9, "longer": 9}.get(harm, 0)))
        assert files.read(blocks(0)) == files.read(blocks(0)) == [data[:BLOCK]]
    assert downloaded(server) == [0, 0]


async def test_a_full_disk_is_a_clear_error_and_spoils_nothing(files, cache, data, monkeypatch):
    def refuse(fd, content, position):
        if len(content) > 8:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, content, position)

    write = os.pwrite
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", refuse)
        with pytest.raises(OSError, match="full disk") as caught:
            files.read(blocks(0))
    assert cache.path in str(caught.value)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), StorageFailure)
    assert files.read(blocks(0)) == [data[:BLOCK]]


def test_a_cache_too_small_for_the_window_says_so(cache):
    Storage(cache).check_room(cache.max_bytes, "The window")
    Storage().check_room(1 << 40, "The window")
    with pytest.raises(ValueError, match=f"max_bytes is {cache.max_bytes}.* 99999999 bytes"):
        Storage(cache).check_room(99_999_999, "The window")


async def test_notes_are_kept_for_one_version_and_only_in_a_given_cache(tmp_path, cache):
    put(tmp_path, "local", 5)
    (file,) = await Storage().find(tmp_path / "local")
    for storage, expected in ((Storage(cache), b"second"), (Storage(), None)):
        await storage.remember(file, "index", b"first, and longer")
        await storage.remember(file, "index", b"second")
        assert await storage.recall(file, "index") == expected
    put(tmp_path, "local", 6)
    assert await Storage(cache).recall(file, "other") is None
    assert await Storage(cache).recall(await file.sibling("local"), "index") is None


async def test_the_unchecked_entries_of_the_first_format_are_made_again(server, tmp_path):
    """The stored entries say "golden", and their source does not, so a served one would show."""
    cache = Cache(shutil.copytree(GOLDEN, tmp_path / "cache"), BLOCK)
    names = {path.name for path in cached(cache)}
    # The server is the proxy, so that the URL can be the one that the entries are named for.
    server.route = lambda _: (200, {"ETag": '"etag"'}, b"source block")
    address = Address.parse("http://127.0.0.1:1/golden", Options({"proxy_url": server.url()}))
    file, storage = RemoteFile.found(address, ObjectVersion(12, "etag"), cache), Storage(cache)
    assert await file.aread(0, 12) == b"source block"
    assert await storage.recall(file, "tag") is None
    await storage.remember(file, "tag", b"new note")
    entry = storage.decoded_entry(file, "tag", lambda output: output.write(b"decoded anew"))
    assert entry.view().tobytes() == b"decoded anew"
    assert {path.name for path in cached(cache)} == names
    assert not any(b"golden" in path.read_bytes() for path in cached(cache))


@pytest.mark.slow
async def test_the_default_cache_is_bounded_and_goes_with_its_last_user(
    server, data, scratch, monkeypatch
):
    monkeypatch.setattr(api, "DEFAULT_BYTES", 3 * BLOCK)
    (file,) = await Storage().find(server.url("a"))
    assert await file.aread(0, len(data)) == data
    copy = pickle.loads(pickle.dumps(file))
    del file
    gc.collect()
    assert BLOCK < disk_use(scratch) <= 3 * BLOCK
    del copy
    gc.collect()
    leaks.wait_for(lambda: not os.listdir(scratch))


@pytest.mark.slow
def test_the_default_cache_goes_at_exit_and_a_killed_runs_is_swept(server, data, scratch):
    script = """
(file,) = asyncio.run(Storage().find(sys.argv[1]))
print(len(file.read(0, 5)), flush=True)
sys.stdin.read()
"""
    with python(script, server.url("a")) as killed:
        killed.stdout.readline()
        killed.kill()
    assert len(os.listdir(scratch)) == 1
    with python(script, server.url("a")) as later:
        assert later.communicate()[0] == "5\n"
    assert not os.listdir(scratch)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_worker_shares_the_default_cache_or_makes_its_own(server, data, scratch, elsewhere):
    (file,) = await Storage().find(server.url("a"))
    await file.aread(0, BLOCK)
    script = f"""
import pickle
from aioloader._storage.cache import index
if {elsewhere}:
    index.this_machine = lambda: "0" * 12
file = pickle.loads(bytes.fromhex(sys.argv[1]))
print(file.read(0, BLOCK)[:8].hex(), "obstore" in sys.modules)
"""
    with python(script, pickle.dumps(file).hex()) as worker:
        output, _ = await asyncio.to_thread(worker.communicate)
    assert output.split() == [data[:8].hex(), str(elsewhere)]
    assert len(os.listdir(scratch)) == 1


async def test_a_hold_takes_over_the_downloads_of_one_that_was_cancelled(server, files, data):
    server.gate.clear()
    first, second = (Holder(lambda: files.hold(blocks(0, 1))) for _ in range(2))
    await asyncio.to_thread(server.wait_for, lambda: len(downloaded(server)) == 2)
    first.task.cancel()
    await asyncio.wait([first.task])
    server.gate.set()
    await second.entered.wait()
    before = len(server.requests)
    assert files.join(blocks(0, 1)).tobytes() == data[: 2 * BLOCK]
    assert len(server.requests) == before
    await second.leave()
