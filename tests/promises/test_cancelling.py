"""Cancelling loses nothing, and an iterator can be shared."""

import asyncio
import contextlib
import functools
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from tests.promises.datasets import Gated
from tests.promises.kit import batches, flat, local, plain


@pytest.mark.parametrize("taken", [0, 2])
async def test_after_a_cancelled_wait_the_next_gives_that_batch(taken):
    data = Gated(8, first=2 * taken)
    async with local(data, 2, concurrency=1) as loader:
        steps = aiter(loader)
        seen = [plain(await anext(steps)) for _ in range(taken)]
        waiting = asyncio.ensure_future(anext(steps))
        await data.reached.wait()
        await asyncio.sleep(0)
        waiting.cancel()
        with anyio.move_on_after(0.001):
            await anext(steps)
        assert waiting.cancelled()
        assert loader.state_dict()["position"] == 2 * taken
        data.opened.set()
        seen += [plain(batch) async for batch in steps]
    assert flat(seen) == list(range(8))


async def test_a_storm_of_cancellations_loses_nothing():
    seen, cancelled = [], 0
    async with local(range(600), prefetch_factor=1) as loader:
        steps = aiter(loader)
        with contextlib.suppress(StopAsyncIteration):
            while True:
                try:
                    async with asyncio.timeout(cancelled % 3 * 1e-4):
                        seen += plain(await anext(steps))
                except TimeoutError:
                    cancelled += 1
    assert cancelled
    assert seen == list(range(600))


async def test_tasks_share_an_iterator_and_each_batch_goes_to_one():
    async def consume(steps):
        return [await asyncio.sleep(0, plain(batch)) async for batch in steps]

    async with local(range(400), 2) as loader:
        steps = aiter(loader)
        shares = await asyncio.gather(*(consume(steps) for _ in range(4)))
    assert sorted(flat(flat(shares))) == list(range(400))
    assert sum(map(bool, shares)) > 1


def test_threads_share_an_iterator_and_each_batch_goes_to_one():
    with local(range(1000), 2) as loader, ThreadPoolExecutor(4) as threads:
        shares = list(threads.map(batches, [iter(loader)] * 4))
    assert sorted(flat(flat(shares))) == list(range(1000))


def test_a_newer_pass_closes_the_older_one():
    with local(range(10), 2) as loader:
        older, newer = iter(loader), iter(loader)
        next(older)
        first = plain(next(newer))
        with pytest.raises(RuntimeError, match="a newer pass"):
            next(older)
        assert flat([first, *batches(newer)]) == list(range(10))


@pytest.mark.slow
def test_a_stopped_pass_hands_over_no_batch_that_was_on_its_way(request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)  # The race lasts microseconds.
    with local(range(10_000), prefetch_factor=8) as loader:
        for attempt in range(70):
            steps = iter(loader)
            list(itertools.islice(steps, attempt % 7 + 1))
            state = loader.state_dict()
            steps.close()
            # The loader's thread gets its turns while this one keeps asking.
            assert [batch for _ in range(200) for batch in steps] == []
            assert loader.state_dict() == state


async def test_closing_the_loader_wakes_a_task_that_waits():
    data = Gated(4)
    async with local(data) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await data.reached.wait()
    with pytest.raises(RuntimeError, match="the loader was closed"):
        await waiting
