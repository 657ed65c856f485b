import asyncio
import threading

import pytest

from aioloader._base.errors import DataError, StorageFailure
from aioloader._storage import scheduler
from aioloader._storage.cache.api import Cache
from aioloader._storage.storage import Storage
from tests.storage.helpers import MIB, Holder, disk_use, put, python, size_of


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 4 * MIB)


@pytest.fixture
async def origin(tmp_path):
    put(tmp_path, "origin", 100)
    return (await Storage().find(tmp_path / "origin"))[0]


async def test_it_is_produced_once_and_read_at_random(cache, origin):
    def produce(output):
        calls.append(threading.current_thread())
        output.write(b"head")
        output.writelines([origin.read(0, 100)] * 20_000)

    calls, content = [], origin.read(0, 100)
    holders = [Holder(Storage(cache).decoded_entry(origin, "tag", produce).hold) for _ in range(5)]
    for holder in holders:
        await holder.leave()
    entry = Storage(cache).decoded_entry(origin, "tag", produce)
    with entry.opened() as file:
        assert file.size == 2_000_004
        assert file.read([0, 9, 1_999_904], [4, 0, 100]) == [b"head", b"", content]
        for start, length in [(2_000_000, 5), (0, 1 << 60)]:
            with pytest.raises(DataError, match="origin is cut short"):
                file.read([start], [length])
    assert len(calls) == 1
    assert calls[0] is not threading.current_thread()


@pytest.mark.slow
def test_processes_produce_it_once_between_them(cache, tmp_path):
    put(tmp_path, "origin", 100)
    script = """
import time
def produce(output):
    print("produced")
    time.sleep(0.2)
    output.write(b"content")
storage = Storage(Cache(sys.argv[2], MIB))
(origin,) = asyncio.run(storage.find(sys.argv[1]))
with storage.decoded_entry(origin, "tag", produce).opened() as file:
    print(file.read([0], [7])[0].decode())
"""
    children = [python(script, tmp_path / "origin", cache.path) for _ in range(3)]
    words = [word for child in children for word in child.communicate()[0].split()]
    assert sorted(words) == ["content"] * 3 + ["produced"]


async def test_ten_times_the_cache_passes_through_it(cache, origin, monkeypatch):
    def produce(output):
        output.write(bytes(MIB - 5000))
        uses.append(disk_use(cache.path))

    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 1000)
    storage, uses = Storage(cache), []
    parts = [storage.decoded_entry(origin, str(number), produce) for number in range(40)]
    for part, holder in [(part, Holder(part.hold)) for part in parts]:
        await holder.entered.wait()
        assert size_of(part) == MIB - 5000
        await holder.leave()
    assert len(uses) == 40
    assert max(uses) <= cache.max_bytes


async def test_a_failure_keeps_its_type_and_leaves_no_entry(cache, origin):
    def fail(output):
        output.write(bytes(100_000))
        raise OSError("not gzip")

    with pytest.raises(OSError, match="not gzip") as caught:
        size_of(Storage(cache).decoded_entry(origin, "tag", fail))
    assert not isinstance(caught.value, StorageFailure)
    assert (
        size_of(Storage(cache).decoded_entry(origin, "tag", lambda output: output.write(b"ok")))
        == 2
    )


async def test_one_larger_than_the_cache_is_refused_before_it_fills_the_disk(cache, origin):
    def endless(output):
        while True:
            output.write(bytes(100_000))

    with pytest.raises(ValueError, match=f"origin.*max_bytes is {cache.max_bytes}"):
        size_of(Storage(cache).decoded_entry(origin, "tag", endless))
    assert disk_use(cache.path) <= cache.max_bytes


async def test_cancelling_a_hold_stops_its_producer(cache, origin):
    def endless(output):
        started.set()
        try:
            while True:
                output.write(b"x")
                output.flush()
        finally:
            stopped.set()

    started, stopped = threading.Event(), threading.Event()
    holder = Holder(Storage(cache).decoded_entry(origin, "tag", endless).hold)
    assert await asyncio.to_thread(started.wait, 20)
    holder.task.cancel()
    assert await asyncio.to_thread(stopped.wait, 20)
    assert (
        size_of(Storage(cache).decoded_entry(origin, "tag", lambda output: output.write(b"ok")))
        == 2
    )
