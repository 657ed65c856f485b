"""Damaged cache entries, and stopped processes that hold one."""

import asyncio
import gzip
import io
import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._storage.cache import entries, index, views
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.storage import Storage
from tests.storage.helpers import MIB, cached, put, python, size_of, spans

GOLDEN = Path(__file__).parents[1] / "golden" / "cache-v2"
CONTENT = np.random.default_rng(0).bytes(50_000)


@pytest.fixture
def cache(tmp_path):
    return al.Cache(tmp_path / "cache", 64 * MIB)


@pytest.fixture
async def origin(tmp_path):
    put(tmp_path, "origin", 100)
    return (await Storage().find(tmp_path / "origin"))[0]


def flip(path, position):
    """Change one bit, and leave no trace in the file's times."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@settings(max_examples=60)
@given(
    writes=st.lists(st.integers(0, 12_000), max_size=4),
    ranges=st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=5),
    place=st.floats(0, 1, exclude_max=True),
)
def test_a_read_gives_the_written_bytes_or_a_miss(tmp_path, writes, ranges, place):
    path, size = tmp_path / "entry", sum(writes)
    path.write_bytes(bytes(entries.stored_size(size)))
    with path.open("r+b") as file:
        writer, source = entries.EntryWriter(file.fileno()), io.BytesIO(CONTENT)
        for length in writes:
            writer.write(source.read(length))
        writer.finish(str(path))
    pairs = sorted((int(min(ends) * size), int(max(ends) * size)) for ends in ranges)
    wanted = [a for a, _ in pairs], [b - a for a, b in pairs]
    expected = [CONTENT[a:b] for a, b in pairs]
    assert entries.read_entry(str(path), *wanted) == expected
    flip(path, int(place * path.stat().st_size))
    assert entries.read_entry(str(path), *wanted) in (expected, None)
    assert entries.read_entry(str(path)) is None


@pytest.mark.parametrize(("harm", "workers"), [("bit", 0), ("bit", 1), ("cut", 0), ("swapped", 0)])
def test_damage_is_logged_and_mended_from_the_source(server, cache, caplog, harm, workers):
    def texts():
        data = al.read_jsonl(server.url("{a.jsonl.gz,b.jsonl}"), cache=cache)
        return [t for b in al.DataLoader(data, 500, num_workers=workers) for t in b["text"]]

    rows = [f"sample-{number}" for number in range(2000)]
    lines = "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()
    (server.root / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (server.root / "b.jsonl").write_bytes(lines)
    with pytest.warns(UserWarning, match="no sidecar"):
        assert texts() == rows * 2
    paths = cached(cache)
    contents = [path.read_bytes() for path in paths]
    for number, path in enumerate(paths):
        if harm == "bit":
            flip(path, len(contents[number]) // 2)
        else:
            path.write_bytes(contents[number][:-3] if harm == "cut" else contents[number - 1])
    with pytest.warns(UserWarning, match="no sidecar"):
        assert texts() == rows * 2
    assert all(f"{path} is damaged" in caplog.text for path in paths)
    server.requests.clear()
    assert texts() == rows * 2
    assert not server.bytes_sent


async def test_a_view_is_kept_until_its_entry_is_damaged(cache, origin, caplog, monkeypatch):
    monkeypatch.setattr(views, "_PATIENCE", 0)
    entry = Storage(cache).decoded_entry(origin, "tag", lambda output: output.write(CONTENT))
    first = entry.view()
    assert first is entry.view()
    assert not first.flags.writeable
    flip(*cached(cache), 30_000)
    async with entry.hold():
        assert entry.view().tobytes() == CONTENT
    assert "is damaged" in caplog.text
    os.truncate(*cached(cache), 5)
    assert entry.view().tobytes() == CONTENT
    assert not len(Storage(cache).decoded_entry(origin, "empty", lambda _: None).view())


def test_a_disk_that_always_damages_is_blamed(cache, origin, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, d, at: write(fd, bytes(d).replace(b"?", b"!"), at))
    entry = Storage(cache).decoded_entry(origin, "tag", lambda output: output.write(b"?" * 10))
    with pytest.raises(OSError, match="keeps losing or damaging"), entry.opened() as file:
        file.read([0], [10])


async def test_a_cache_of_the_second_format_still_serves(tmp_path):
    cache = al.Cache(shutil.copytree(GOLDEN, tmp_path / "cache"), MIB)
    address = Address.parse("http://127.0.0.1:1/golden", Options(None))
    file, storage = RemoteFile.found(address, ObjectVersion(12, "etag"), cache), Storage(cache)
    assert file.read(0, 12) == b"golden block"
    assert await storage.recall(file, "tag") == b"golden note"
    assert (
        storage.decoded_entry(file, "tag", pytest.fail).view().tobytes() == b"golden decoded" * 1000
    )


PRODUCER = """
import signal, time
from aioloader._storage.cache import index
index.STALL_SECONDS = 0.5
def produce(output):
    output.write(b"x" * 100_000)
    print("writing", flush=True)
    sys.stdin.readline()
    output.write(b"y" * 100_000)
storage = Storage(Cache(sys.argv[2], 64 * MIB))
(origin,) = asyncio.run(storage.find(sys.argv[1]))
print(size_of(storage.decoded_entry(origin, "tag", produce)))
"""


@pytest.mark.parametrize("delegated", [False, True])
async def test_a_stopped_producer_is_overtaken(cache, origin, caplog, monkeypatch, delegated):
    monkeypatch.setattr(index, "STALL_SECONDS", 0.2)
    content = b"x" * 100_000 + b"y" * 100_000
    entry = Storage(cache).decoded_entry(origin, "tag", lambda output: output.write(content))
    with python(PRODUCER, origin.name, cache.path) as other:
        other.stdout.readline()
        other.send_signal(signal.SIGSTOP)
        try:
            delegate = (lambda: asyncio.to_thread(entry.try_to_fill)) if delegated else None
            async with asyncio.timeout(20), entry.hold(delegate):
                assert entry.view().tobytes() == content
        finally:
            other.send_signal(signal.SIGCONT)
        assert other.communicate("\n")[0] == "200000\n"
    assert "has been stopped" in caplog.text
    assert size_of(entry) == len(content)
    assert len(cached(cache)) == 1


def test_a_slow_producer_is_waited_for(cache, origin, monkeypatch):
    monkeypatch.setattr(index, "STALL_SECONDS", 1.0)
    entry = Storage(cache).decoded_entry(origin, "tag", pytest.fail)
    with python(PRODUCER, origin.name, cache.path) as other:
        other.stdout.readline()
        time.sleep(1.2)
        assert not entry.try_to_fill()
        other.communicate("\n")
    assert entry.try_to_fill()


async def test_a_stopped_download_and_a_held_lock_are_passed(server, cache, caplog, monkeypatch):
    monkeypatch.setattr(index, "STALL_SECONDS", 0.2)
    script = """
from aioloader._storage.cache.pins import PinSet
pins = PinSet(Cache(sys.argv[1], 64 * MIB))
pins.admit({sys.argv[2]: 100})
with pins.index.exclusive():
    print(pins.claim(sys.argv[2]), flush=True)
    sys.stdin.read()
"""
    data, storage = put(server.root, "a", 100), Storage(cache)
    (file,) = await storage.find(server.url("a"))
    with python(script, cache.path, file.block(0, 100).name) as other:
        assert other.stdout.readline() == "mine\n"
        async with asyncio.timeout(20), storage.fileset([file]).hold(spans((0, 0, 100))):
            assert file.read(0, 100) == data
    assert "has locked the cache" in caplog.text
    assert "downloads it too" in caplog.text


async def test_a_slow_download_shows_that_it_is_not_stopped(server, cache, monkeypatch):
    monkeypatch.setattr(index, "STALL_SECONDS", 0.05)
    put(server.root, "a", 100)
    (file,) = await (storage := Storage(cache)).find(server.url("a"))
    draft, times = Path(cache._folder(), file.block(0, 100).name), set()

    async def download():
        async with storage.fileset([file]).hold(spans((0, 0, 100))):
            pass

    server.gate.clear()
    async with asyncio.timeout(20), asyncio.TaskGroup() as group:
        group.create_task(download())
        while len(times) < 10:
            await asyncio.sleep(0.01)
            times.update([draft.stat().st_mtime_ns] if draft.exists() else [])
        server.gate.set()
