import asyncio
import dataclasses
import itertools
import json
import logging
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import aioloader as al
from tests.support.server import Server


def numbers(rows):
    return al.Subset(range(rows), range(rows))


def slowly(value):
    time.sleep(0.01)
    return value


async def slowly_awaited(value):
    await asyncio.sleep(0.03)
    return value


def stats_of(loader, step=0.0):
    with loader:
        for _ in loader:
            time.sleep(step)
    return loader.stats()


def assert_blames(stats, culprit, setting):
    assert stats.bottleneck == culprit, stats
    assert setting in str(stats).splitlines()[-1]
    assert 0 <= stats.startup <= stats.waited <= stats.seconds + 1e-9


@pytest.fixture
def server(tmp_path):
    for shard in range(6):
        np.save(tmp_path / f"{shard}.npy", np.zeros((8, 16 << 10), np.uint8))
    with Server(tmp_path) as server:
        yield server


def shards(server):
    return al.read_npy(server.url("{0..5}.npy"))


def test_slow_storage_is_blamed(server):
    data = shards(server)
    assert len(data) == 48
    server.latency = 0.06
    stats = stats_of(al.DataLoader(data, 4, num_workers=0, concurrency=1))
    assert_blames(stats, "fetch", "concurrency")
    assert stats.bytes_fetched >= 48 * (16 << 10)


def test_slow_storage_is_blamed_though_workers_fill_a_cache_from_it(server):
    data = shards(server).map(np.copy).cache()
    assert len(data) == 48
    server.latency = 0.06
    stats = stats_of(al.DataLoader(data, 4, num_workers=0, concurrency=1))
    assert_blames(stats, "fetch", "Storage")


def test_storage_that_is_slow_to_open_is_blamed(server):
    server.latency = 0.1
    assert_blames(stats_of(al.DataLoader(shards(server), 4, num_workers=0)), "fetch", "Storage")


def test_slow_storage_behind_a_users_wrapper_is_blamed(server):
    class Wrapper:
        def __len__(self):
            return len(data)

        def __getitem__(self, index):
            return data[index]

    data = shards(server)
    assert len(data) == 48
    server.latency = 0.06
    assert_blames(stats_of(al.DataLoader(Wrapper(), 4, num_workers=0)), "fetch", "own down")


def test_an_executors_own_downloads_blame_storage(server):
    data = al.read_npy(server.url("0.npy"))
    assert len(data) == 8
    server.latency = 0.5
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        stats_of(al.DataLoader(numbers(20).map(slowly), executor=processes))  # Start both.
        stats = stats_of(al.DataLoader(data, 2, executor=processes))
    assert_blames(stats, "fetch", "Add workers")
    assert stats.stages["fetch"].busy > 0.2


async def test_a_quiet_service_is_told_to_change_nothing():
    async with al.DataLoader(slow_stream(), 8, max_wait=0.001) as loader:
        async for batch in loader:
            if batch[-1] > 3:
                break
    assert_blames(loader.stats(), "plan", "no setting")


def test_slow_streamed_files_are_blamed(server, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": 1}\n' * 20)
    server.latency = 0.15
    data = al.read_jsonl(server.url("rows.jsonl"), stream=True)
    assert_blames(stats_of(al.DataLoader(data, 4, num_workers=0)), "plan", "concurrency")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_map_is_blamed_even_if_start_up_takes_longer(workers):
    data = numbers(48).map(lambda value: time.sleep(0.01) or value)
    stats = stats_of(al.DataLoader(data, 4, num_workers=workers))
    assert_blames(stats, "build", "num_workers")
    assert stats.stages["build"].busy >= 0.48
    assert stats.workers == workers


def test_one_slow_sample_among_idle_workers_blames_the_map():
    data = numbers(16).map(lambda value: time.sleep(0.5 * (value == 3)) or value)
    with ThreadPoolExecutor(4) as threads:
        assert_blames(stats_of(al.DataLoader(data, executor=threads)), "build", "the executor")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_consumer_is_blamed_even_if_start_up_takes_longer(workers):
    stats = stats_of(al.DataLoader(range(40), 4, num_workers=workers), step=0.03)
    assert_blames(stats, "consumer", "keeps up")
    assert stats.stages["deliver"].depth > 0 or stats.stages["build"].depth > 0


def test_start_up_is_not_blamed_on_the_storage_behind_a_cache():
    def start_slowly(_):
        time.sleep(1)

    loader = al.DataLoader(numbers(40).cache(), 4, num_workers=1, worker_init_fn=start_slowly)
    assert_blames(stats_of(loader, step=0.04), "consumer", "keeps up")


def test_a_slow_stream_is_blamed_though_a_map_follows_it():
    class Slow(al.IterableDataset):
        def __iter__(self):
            return map(slowly, range(40))

    data = Slow().map(lambda value: time.sleep(0.002) or value)
    assert_blames(stats_of(al.DataLoader(data, 4, num_workers=0)), "plan", "stream")


async def test_slow_coroutines_are_blamed_in_mid_pass_and_across_cancelled_waits():
    async with al.DataLoader(numbers(999).map(slowly_awaited), 4, concurrency=4) as loader:
        batches = aiter(loader)
        while loader.stats().batches < 10:
            try:
                await asyncio.wait_for(anext(batches), 0.004)
            except TimeoutError:
                continue
        assert_blames(loader.stats(), "fetch", "coroutines")


async def test_a_slow_step_before_a_coroutine_is_told_from_the_coroutine():
    async def at_once(value):
        return value

    async with al.DataLoader(numbers(60).map(slowly).map(at_once), 4) as loader:
        assert len([batch async for batch in loader]) == 15
    assert_blames(loader.stats(), "fetch", "map after it")


async def slow_stream():
    for value in range(99):
        yield await slowly_awaited(value)


@pytest.mark.parametrize("make", [slow_stream, lambda: numbers(99).map(slowly_awaited)])
async def test_a_blocking_step_is_not_blamed_on_the_coroutines_that_it_holds_up(make):
    async with al.DataLoader(make(), concurrency=1) as loader:
        async for _ in loader:
            time.sleep(0.15)
            if loader.stats().batches == 6:
                break
    assert_blames(loader.stats(), "consumer", "keeps up")


def test_figures_are_plain_data_that_add_up_over_passes():
    data = numbers(11).map(lambda value: 1 // (value - 3))
    ranks = {"rank": 1, "world_size": 2, "padded_sample": 0}
    loader = al.DataLoader(data, 3, num_workers=0, on_error="skip", **ranks)
    assert loader.stats().bottleneck is None
    assert "No batch" in str(loader.stats())
    stats_of(loader)
    stats = stats_of(loader)
    plain = json.loads(json.dumps(dataclasses.asdict(stats)))
    assert [plain[name] for name in ("batches", "samples", "padded")] == [4, 10, 2]
    assert plain["skipped"] == [3, 3]
    assert plain["skip_reasons"][0].startswith("ZeroDivisionError")
    assert list(plain["stages"]) == ["plan", "fetch", "build", "deliver"]
    assert stats.samples_per_second == pytest.approx(10 / stats.seconds)


def test_retries_and_cache_hits_are_counted_and_retries_logged(server, caplog):
    with al.DataLoader(shards(server), 8, num_workers=0) as loader:
        server.inject(503)
        cold, warm = stats_of(loader), stats_of(loader)
    assert (cold.retries, warm.bytes_fetched) == (1, cold.bytes_fetched)
    assert warm.cache_hits > cold.cache_hits
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("aioloader", logging.WARNING)
    assert "503" in message


def test_a_restart_is_counted_and_logged(caplog):
    data = numbers(20).map(lambda _: time.sleep(0.005) or os.getpid())
    with al.DataLoader(data, num_workers=1) as loader:
        batches = iter(loader)
        os.kill(int(next(batches)[0]), signal.SIGKILL)
        assert len(list(batches)) == 19
    assert loader.stats().restarts == 1
    assert "Starting another" in caplog.text


def test_the_trace_has_a_track_for_each_stage_and_worker(server, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        loader = al.DataLoader(shards(server).map(slowly), 2, executor=threads)
        stats = stats_of(loader)
    loader.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = {
        name: [(one["ts"], one["dur"]) for one in events if one["ph"] == "X" and one["tid"] == tid]
        for tid, name in names.items()
    }
    builders = {"build (worker 0)", "build (worker 1)"}
    assert set(tracks) == {"open", "plan", "fetch", "deliver", "consumer waiting", *builders}
    for spans in tracks.values():
        assert all(sum(one) <= after[0] for one, after in itertools.pairwise(spans))
    built = sum(length for name in builders for _, length in tracks[name]) / 1e6
    assert built == pytest.approx(stats.stages["build"].busy, rel=0.01)
