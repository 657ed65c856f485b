import asyncio
import contextlib
import gc
import gzip
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from tests.formats import shards
from tests.service.datasets import Numbers, Requests, Resident, add_ten, double, until, values
from tests.support import leaks


async def test_a_short_batch_leaves_at_the_deadline_while_the_stream_is_silent():
    stream = Requests(1, 2)
    async with asyncio.timeout(20), al.DataLoader(stream, 8, max_wait=0.1) as loader:
        batches, started = aiter(loader), time.monotonic()
        assert (await anext(batches)).tolist() == [1, 2]
        assert time.monotonic() - started >= 0.09
        stream.put(3)
        assert (await anext(batches)).tolist() == [3]
    assert stream.closed


async def test_a_full_batch_does_not_wait_for_the_deadline():
    stream = Requests(*range(9))
    async with asyncio.timeout(20), al.DataLoader(stream, 4, max_wait=3600) as loader:
        batches = aiter(loader)
        assert [(await anext(batches)).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        stream.put(None)
        assert await values(batches) == [8]


async def test_silence_makes_no_empty_batch():
    stream = Requests()
    async with al.DataLoader(stream, 4, max_wait=0) as loader:
        batches = aiter(loader)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.05)
        stream.put(5, None)
        assert [batch.tolist() async for batch in batches] == [[5]]


async def test_the_deadline_holds_behind_filters_maps_and_samplers():
    stream = Requests(1, 2, 3).map(add_ten).filter(lambda value: value != 12).map(double)
    for loader, expected in (
        (al.DataLoader(stream, 8, max_wait=0.1, num_workers=0), [22, 26]),
        (al.DataLoader(Numbers(9), 8, sampler=Requests(4, 2), max_wait=0.1), [4, 2]),
    ):
        async with asyncio.timeout(20), loader:
            batches, found = aiter(loader), []
            while len(found) < 2:
                found += (await anext(batches)).tolist()
            assert found == expected


def test_the_deadline_holds_for_a_blocked_synchronous_stream():
    release = threading.Event()

    def requests():
        yield 1
        release.wait(20)
        yield 2

    with al.DataLoader(requests(), 4, max_wait=0.01) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [1]
        release.set()
        assert [batch.tolist() for batch in batches] == [[2]]


async def test_an_idle_consumer_leaves_requests_in_the_services_queue():
    stream = Requests(*range(1000))
    async with al.DataLoader(stream, 4, max_wait=0.001) as loader:
        batches = aiter(loader)
        await anext(batches)
        await asyncio.sleep(0.1)
        assert stream.queue.qsize() >= 1000 - 4 * 6


async def test_tasks_share_an_iterator_and_each_batch_goes_to_one():
    async def consume(batches):
        mine = []
        async for batch in batches:
            mine += batch.tolist()
            await asyncio.sleep(0.001)
        return mine

    async with al.DataLoader(Numbers(200), 2) as loader:
        batches = aiter(loader)
        shares = await asyncio.gather(*(consume(batches) for _ in range(4)))
    assert sorted(value for share in shares for value in share) == list(range(200))
    assert all(shares)


@pytest.mark.slow
async def test_many_loaders_run_at_once_and_leave_nothing():
    async def request(number):
        async with al.DataLoader(Numbers(12, start=number), 4) as loader:
            found = await values(loader)
            assert not leaks.children() - children
            return found

    children, descriptors = leaks.children(), len(leaks.descriptors())
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    found = await asyncio.gather(*map(request, range(24)))
    assert found == [list(range(number, number + 12)) for number in range(24)]
    assert asyncio.all_tasks() == tasks
    await until(lambda: set(threading.enumerate()) <= threads)
    assert len(leaks.descriptors()) <= descriptors


async def test_a_request_that_is_cancelled_at_any_moment_cleans_up():
    async def request(data):
        async with al.DataLoader(data, 2) as loader:
            await values(loader)

    tasks = asyncio.all_tasks()
    for delay in range(12):
        data = Resident(1000, stuck=[999])
        task = asyncio.create_task(request(data))
        await asyncio.sleep(delay / 1000)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        assert data.events in ([], ["enter", "exit"])
        assert asyncio.all_tasks() == tasks


async def test_loading_goes_on_during_a_blocking_step():
    read_ahead = threading.Event()

    def note(value):
        if value == 2:
            read_ahead.set()
        return value

    async with al.DataLoader(al.Subset(range(9), range(9)).map(note), num_workers=0) as loader:
        async for _ in loader:
            assert read_ahead.wait(20)


def test_the_guard_catches_a_blocking_call(run_unblocked):
    async def main():
        time.sleep(0.001)

    with pytest.raises(Exception, match="Blocking call"):
        run_unblocked(main)


def test_async_data_never_blocks_the_callers_loop(run_unblocked):
    async def main():
        data = Resident(9).filter(lambda value: value < 4).map(add_ten)
        async with al.DataLoader(data, 2, True, timeout=30) as loader:
            assert sorted(await values(loader)) == [10, 11, 12, 13]
            loader.state_dict(), str(loader.stats())
        async with al.DataLoader(Requests(1, 2, None), 4, max_wait=0.01) as loader:
            assert await values(loader) == [1, 2]
        with pytest.raises(KeyError):
            await values(al.DataLoader(Numbers(4, bad=[1])))

    run_unblocked(main)


@pytest.mark.slow
def test_files_and_workers_never_block_the_callers_loop(run_unblocked, served):
    server, path = served

    async def main():
        data = al.read_npy(path) + al.read_npy(server.url(path.name))
        await data.open()
        async with al.DataLoader(data.map(double), 16, True) as loader:
            assert len(loader) == 8
            async for _ in loader:
                state = loader.state_dict()
                break
            loader.load_state_dict(state)
            assert len(await values(loader)) == 112
        del data, loader
        gc.collect()  # The temporary cache goes with its dataset.

    np.save(path, np.arange(64))
    run_unblocked(main)


def test_long_batches_never_block_either_loop(run_unblocked):
    async def main():
        data = al.ConcatDataset([range(256)]).map(lambda at: bytes([at]) * 200_000)
        async with al.DataLoader(data, 128, num_workers=1) as loader:
            return [blob[-1] async for batch in loader for blob in batch]

    assert run_unblocked(main) == list(range(256))


def test_no_format_blocks_the_callers_loop(run_unblocked, served):
    server, folder = served[0], served[1].parent
    samples = [{"id": number} for number in range(8)]
    with al.MindRecordWriter(folder / "a.mindrecord") as writer:
        for sample in samples:
            writer.write(sample)
    pq.write_table(pa.Table.from_pylist(samples), folder / "a.parquet")
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(shards.lines_of(samples)))
    (folder / "a.tar").write_bytes(shards.pack(shards.tar_samples(range(8))))
    datasets = [
        al.read_mindrecord(folder / "a.mindrecord"),
        al.read_mindrecord(server.url("a.mindrecord")),
        al.read_parquet(folder / "a.parquet"),
        al.read_parquet(server.url("a.parquet")),
        al.read_jsonl(folder / "a.jsonl.gz").filter(bool),
        al.read_tar(folder / "a.tar"),
    ]

    async def main():
        for data in datasets:
            await data.open()
        for data in (*datasets, al.read_tar(server.url("a.tar"), stream=True)):
            async with al.DataLoader(data, 4, num_workers=0) as loader:
                assert len([batch async for batch in loader]) == 2

    run_unblocked(main)


async def test_a_pass_over_a_generator_that_another_still_has_says_so():
    waiting = asyncio.Event()

    async def requests():
        yield 1
        waiting.set()
        await asyncio.Event().wait()

    source = requests()
    async with al.DataLoader(source) as first, al.DataLoader(source) as second:
        batches = aiter(first)
        await anext(batches)
        await waiting.wait()
        with pytest.raises(RuntimeError, match="still reading or closing"):
            await anext(aiter(second))
