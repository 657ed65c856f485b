import asyncio
import contextvars
import os
import time

import aiohttp
import numpy as np
import pytest
from aiohttp import web

import aioloader as al
from tests.service.datasets import Numbers, Requests, add_ten, double, until, values


async def test_coroutines_run_on_the_callers_loop_and_come_in_order():
    data = Numbers(50)
    async with al.DataLoader(data, 4, concurrency=6) as loader:
        assert await values(loader) == list(range(50))
    assert data.loops == {asyncio.get_running_loop()}
    assert data.peak <= 6


@pytest.mark.parametrize("batch_size", [1, 3, 8, 64])
async def test_concurrency_is_reached_within_and_across_batches(batch_size):
    barrier = asyncio.Barrier(8)

    class Gathering(Numbers):
        async def pause(self, index):
            await barrier.wait()

    data = Gathering(64)
    async with asyncio.timeout(20), al.DataLoader(data, batch_size, concurrency=8) as loader:
        assert await values(loader) == list(range(64))
    assert data.peak == 8


async def test_a_batch_does_not_wait_for_later_reads():
    async with asyncio.timeout(20), al.DataLoader(Numbers(9, stuck=[1])) as loader:
        assert (await anext(aiter(loader))).tolist() == [0]
    async with al.DataLoader(Numbers(9, stuck=[0]), in_order=False) as loader:
        batches = aiter(loader)
        async with asyncio.timeout(20):
            assert {(await anext(batches))[0] for _ in range(8)} == set(range(1, 9))


async def test_out_of_order_a_late_slow_read_holds_back_no_other():
    async with al.DataLoader(Numbers(600, stuck=[500]), in_order=False) as loader:
        batches = aiter(loader)
        async with asyncio.timeout(20):
            assert {(await anext(batches))[0] for _ in range(599)} == set(range(600)) - {500}


async def test_a_large_batch_makes_no_more_tasks_than_concurrency():
    counts = []

    class Counting(Numbers):
        async def pause(self, index):
            counts.append(len(asyncio.all_tasks()))

    async with al.DataLoader(Counting(1000), 500, concurrency=4) as loader:
        assert len(await values(loader)) == 1000
    assert max(counts) < 20


def test_plain_for_reads_async_data_on_one_loop():
    data = Numbers(10)
    with al.DataLoader(data.map(add_ten), 5) as loader:
        for _ in range(2):
            assert np.concatenate(list(loader)).tolist() == list(range(10, 20))
    assert len(data.loops) == 1


async def test_only_the_synchronous_rest_goes_to_the_workers():
    async def stamp(value):
        return value, os.getpid()

    data = Numbers(12).map(stamp).map(lambda sample: (*sample, os.getpid()))
    async with al.DataLoader(data, 12, num_workers=1) as loader:
        ((numbers, awaited_in, mapped_in),) = [batch async for batch in loader]
    assert numbers.tolist() == list(range(12))
    assert set(awaited_in) == {os.getpid()} != set(mapped_in)


async def is_even(value):
    return value % 2 == 0


COMBINED = {
    "subset": (lambda: al.Subset(Numbers(9), [7, 1, 1]), [7, 1, 1]),
    "two async": (lambda: Numbers(2) + Numbers(3, start=5), [0, 1, 5, 6, 7]),
    "async and sync": (lambda: Numbers(2).map(double) + range(7, 10), [0, 2, 7, 8, 9]),
    "filter": (lambda: Numbers(9).filter(lambda value: value > 5), [6, 7, 8]),
    "async filter": (lambda: Numbers(7).filter(is_even).map(add_ten), [10, 12, 14, 16]),
    "async filter on sync": (lambda: al.Subset(range(9), range(5)).filter(is_even), [0, 2, 4]),
    "maps in any order": (lambda: Numbers(3).map(double).map(add_ten).map(double), [20, 24, 28]),
    "map over a sum": (lambda: (Numbers(2) + range(5, 7)).map(add_ten), [10, 11, 15, 16]),
    "stream": (lambda: Requests(*range(5), None).map(add_ten).filter(is_even), [10, 12, 14]),
    "stream with maps": (lambda: Requests(1, 2, 3, None).map(add_ten).map(double), [22, 24, 26]),
}


@pytest.mark.parametrize("name", COMBINED)
async def test_async_data_combines(name):
    make, expected = COMBINED[name]
    async with al.DataLoader(make(), 2, num_workers=0) as loader:
        assert await values(loader) == expected
    assert await asyncio.to_thread(plainly, make()) == expected


def plainly(data):
    with al.DataLoader(data, 2, num_workers=0) as loader:
        return np.concatenate(list(loader)).tolist()


async def test_async_and_sync_random_maps_draw_alike():
    def draw(value, rng):
        return rng.integers(1 << 60)

    async def draw_later(value, rng):
        await asyncio.sleep(0)
        return draw(value, rng)

    async def draws(data):
        async with al.DataLoader(data, 3, True, num_workers=0) as loader:
            return await values(loader)

    twice = al.Subset(range(4), [0, 1, 1, 2, 3])
    expected = await draws(twice.random_map(draw))
    assert len(set(expected)) == 5
    assert await draws(twice.random_map(draw_later)) == expected


@pytest.mark.parametrize("repeat", [lambda one: one + one, lambda one: al.Subset(one, [0, 1] * 2)])
async def test_a_sample_that_is_reached_twice_gets_two_async_draws(repeat):
    def draw(value, rng):
        return rng.integers(1 << 60)

    async def draw_later(value, rng):
        return draw(value, rng)

    found = []
    for fn in (draw, draw_later):
        async with al.DataLoader(repeat(Numbers(2).random_map(fn)), 4, num_workers=0) as loader:
            found.append(await values(loader))
    assert len(set(found[0])) == 4
    assert found[0] == found[1]


async def test_a_lambda_that_returns_a_coroutine_is_explained():
    def begin(value):
        coroutine = add_ten(value)
        coroutine.close()
        return coroutine

    with pytest.raises(TypeError, match="async def"):
        await values(al.DataLoader(Numbers(4).map(begin), 2, num_workers=0))


class Table:
    def __init__(self, bad=None):
        self.bad, self.queries = bad, []

    def __len__(self):
        return 8

    async def __getitems__(self, keys):
        self.queries.append(keys)
        if self.bad in keys:
            raise LookupError("no such row")
        return [key * key for key in keys]


async def test_getitems_is_one_query_a_batch():
    table = Table()
    async with al.DataLoader(table, 4) as loader:
        assert await values(loader) == [key * key for key in range(8)]
    assert table.queries == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.falls_back("__getitems__ failed")
async def test_a_failed_query_is_narrowed_to_its_sample():
    async with al.DataLoader(Table(bad=5), 4, on_error="skip") as loader:
        assert await values(loader) == [0, 1, 4, 9, 16, 36, 49]
    assert loader.stats().skipped == [5]


async def test_an_async_sampler_chooses_the_keys():
    async with al.DataLoader(Numbers(9), 2, sampler=Requests(8, 0, 3, None)) as loader:
        assert await values(loader) == [8, 0, 3]
    async with al.DataLoader(Numbers(9), batch_sampler=Requests([8, 0, 3], [1], None)) as loader:
        assert [batch.tolist() async for batch in loader] == [[8, 0, 3], [1]]


async def test_an_error_keeps_its_type_and_comes_after_the_earlier_batches():
    batches = aiter(al.DataLoader(Numbers(20, bad=[7]), 4))
    assert (await anext(batches)).tolist() == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="sample 7"):
        await anext(batches)


async def test_a_failed_read_is_skipped_before_the_maps():
    data = (Numbers(5, bad=[1]) + Numbers(3, start=5, bad=[2])).map(add_ten).map(double)
    async with al.DataLoader(data, 4, num_workers=0, on_error="skip") as loader:
        assert await values(loader) == [2 * (10 + value) for value in (0, 2, 3, 4, 5, 6)]
    assert loader.stats().skipped == [1, 7]


@pytest.mark.falls_back("Index 99")
async def test_a_key_outside_joined_async_data_is_named_or_skipped():
    data, keys = Numbers(4) + Numbers(4, start=4), [0, 1, 2, 99, 6, 7]
    async with al.DataLoader(data, 3, sampler=keys) as loader:
        with pytest.raises(IndexError) as raised:
            await values(loader)
    assert "Raised by sample 99." in raised.value.__notes__
    async with al.DataLoader(data, 3, sampler=keys, on_error="skip") as loader:
        assert await values(loader) == [0, 1, 2, 6, 7]
        assert loader.stats().skipped == [99]


async def test_a_batch_of_failed_reads_is_dropped():
    assert await values(al.DataLoader(Numbers(4, bad=[2, 3]), 2, on_error="skip")) == [0, 1]


async def test_a_stuck_read_times_out_by_name_or_is_skipped():
    with pytest.raises(TimeoutError, match="sample 5"):
        await values(al.DataLoader(Numbers(8, stuck=[5]), 4, timeout=0.2))
    data = Numbers(8, stuck=[5])
    async with al.DataLoader(data, 4, timeout=0.2, on_error="skip") as loader:
        assert await values(loader) == [0, 1, 2, 3, 4, 6, 7]
    assert not data.in_flight


async def test_a_blocking_step_does_not_count_towards_timeout():
    stepped = asyncio.Event()

    class Chatty(Numbers):
        async def pause(self, index):
            if index:
                await stepped.wait()
                await asyncio.sleep(0.001)

    data = Chatty(3)
    async with al.DataLoader(data, timeout=0.4) as loader:
        batches = aiter(loader)
        await anext(batches)
        await until(lambda: data.in_flight)
        time.sleep(0.5)
        stepped.set()
        assert await values(batches) == [1, 2]


async def test_closing_cancels_the_reads_in_flight_and_leaves_no_task():
    data, tasks = Numbers(100, stuck=range(2, 100)), asyncio.all_tasks()
    async with al.DataLoader(data, 2, concurrency=5) as loader:
        batches = aiter(loader)
        await anext(batches)
        await until(lambda: data.in_flight == 5)
    assert not data.in_flight
    assert asyncio.all_tasks() == tasks


async def test_reads_that_their_loop_has_cancelled_are_not_started_again():
    data, others = Numbers(8, stuck=range(8)), asyncio.all_tasks()
    async with al.DataLoader(data, 2, prefetch_factor=4) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await until(lambda: data.in_flight == 8)
        data.stuck = ()
        for task in asyncio.all_tasks() - others - {first}:  # As the end of asyncio.run does.
            task.cancel()
        with pytest.raises(RuntimeError, match="cancelled"):
            await first


async def test_coroutines_see_the_callers_context():
    tenant = contextvars.ContextVar("tenant")

    async def stamp(value):
        return tenant.get()

    tenant.set(7)
    async with al.DataLoader(Numbers(2).map(stamp), 2) as loader:
        assert await values(loader) == [7, 7]


async def test_the_callers_own_aiohttp_session_works():
    async def square(request):
        return web.json_response(int(request.match_info["n"]) ** 2)

    app = web.Application()
    app.router.add_get("/{n}", square)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as session:

            async def fetch(number):
                async with session.get(f"/{number}") as response:
                    return await response.json()

            data = al.Subset(range(40), range(40)).map(fetch).filter(is_even)
            async with al.DataLoader(data, 8, concurrency=8) as loader:
                assert await values(loader) == [n * n for n in range(0, 40, 2)]
    finally:
        await runner.cleanup()
