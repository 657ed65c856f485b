"""Steps that call services: ``concurrency``, ``retries``, ``rate`` and slow calls."""

import asyncio
import collections
import itertools
import random
import threading
import time

import numpy as np
import pytest

import aioloader as al
from tests.service.datasets import until


def numbers(count):
    return al.dataset(list(range(count)))


class Counting:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def stream(count):
    return al.dataset(Counting(count))


def loaded(data, batch_size=4, **options):
    options = {"num_workers": 0, "collate_fn": list} | options
    with al.DataLoader(data, batch_size, **options) as loader:
        return [sample for batch in loader for sample in batch]


class Service:
    """Echoes what it is given, and lets no call end until ``together`` have been in flight."""

    def __init__(self, together=1):
        self.together, self.in_flight, self.most = together, 0, 0
        self._lock, self._full = threading.Lock(), threading.Event()

    def _count(self, change):
        with self._lock:
            self.in_flight += change
            self.most = max(self.most, self.in_flight)
            if self.most >= self.together:
                self._full.set()

    def blocking(self, value):
        self._count(1)
        assert self._full.wait(20)
        time.sleep(0.002)
        self._count(-1)
        return value

    async def awaited(self, value):
        self._count(1)
        await until(self._full.is_set)
        await asyncio.sleep(0.002)
        self._count(-1)
        return value


@pytest.mark.parametrize("kind", ["blocking", "awaited"])
@pytest.mark.parametrize("source", [numbers, stream])
@pytest.mark.parametrize("step", ["map", "map_many", "flat_map"])
def test_concurrency_is_the_calls_in_flight(step, source, kind):
    service = Service(together=5)
    data = source(400)
    if step == "flat_map":
        data = data.map(lambda number: [number])
    data = getattr(data, step)(getattr(service, kind), concurrency=5)
    assert loaded(data, concurrency=2) == list(range(400))
    assert service.most == 5


def test_each_step_has_places_of_its_own():
    wide, narrow = Service(together=100), Service(together=2)
    data = numbers(300).map(wide.awaited, concurrency=100).map(narrow.blocking, concurrency=2)
    assert loaded(data) == list(range(300))
    assert (wide.most, narrow.most) == (100, 2)


def test_the_threads_end_with_the_loader():
    threads = set()

    def call(number):
        threads.add(threading.current_thread())
        return number

    assert loaded(numbers(100).map(call, concurrency=8)) == list(range(100))
    assert 1 <= len(threads) <= 8
    assert not any(thread.is_alive() for thread in threads)


def test_a_call_that_hangs_on_its_thread_times_out_and_frees_its_place():
    gate, threads = threading.Event(), []

    def call(number):
        if number == 1:
            threads.append(threading.current_thread())
            gate.wait(30)
        return number

    assert loaded(numbers(4).map(call, concurrency=1), timeout=0.3, on_error="skip") == [0, 2, 3]
    gate.set()
    threads[0].join()


def test_a_plain_function_on_threads_is_still_indexed_without_await():
    data = numbers(10).map(lambda number: -number, concurrency=3)
    assert (data[4], list(data)[-1]) == (-4, -9)
    assert len(data.filter(lambda number: number < -5)) == 4


async def test_threads_go_on_while_the_consumer_blocks_its_loop():
    reached = threading.Event()

    def call(number):
        if number == 20:
            reached.set()
        time.sleep(0.002)
        return number

    async with al.DataLoader(numbers(40).map(call, concurrency=1), 4, num_workers=0) as loader:
        batches = aiter(loader)
        await anext(batches)
        deadline = time.monotonic() + 20
        while not reached.is_set():
            assert time.monotonic() < deadline


class Flaky:
    """Spoils its sample and fails, the first ``failures`` times for every fifth one."""

    def __init__(self, failures):
        self.failures, self.calls = failures, collections.Counter()

    def blocking(self, sample):
        number = sample.pop("number")
        self.calls[number] += 1
        if number % 5 == 0 and self.calls[number] <= self.failures:
            raise ConnectionError("try later")
        return {"input_ids": [number]}

    async def awaited(self, sample):
        return self.blocking(sample)


def records(count):
    return numbers(count).map(lambda number: {"number": number})


@pytest.mark.parametrize(
    ("kind", "limits", "workers"),
    [("awaited", {}, 0), ("blocking", {"concurrency": 4}, 0), ("blocking", {}, 2)],
)
def test_a_retry_gets_the_sample_as_it_was_and_its_wait_is_no_timeout(kind, limits, workers):
    data = records(8).map(getattr(Flaky(3), kind), retries=3, **limits)
    with al.DataLoader(data, 4, num_workers=workers, timeout=0.4) as loader:
        assert [batch["input_ids"].ravel().tolist() for batch in loader] == [
            [0, 1, 2, 3],
            [4, 5, 6, 7],
        ]
    assert loader.stats().retries == 6


@pytest.mark.parametrize("kind", ["blocking", "awaited"])
def test_the_last_error_is_raised_with_its_sample(kind):
    service = Flaky(2)
    with pytest.raises(ConnectionError, match="try later") as caught:
        loaded(records(4).map(getattr(service, kind), retries=1))
    assert "Raised by sample 0." in caught.value.__notes__
    assert service.calls[0] == 2


def test_a_call_that_times_out_is_tried_again():
    calls = itertools.count()

    async def call(number):
        if next(calls) == 0:
            await asyncio.Event().wait()
        return number

    assert loaded(numbers(4).map(call, retries=1), timeout=0.1) == [0, 1, 2, 3]


def test_retries_leave_the_seeded_generators_alone():
    failed = set()

    def draw(number):
        if number == 1 and failed.isdisjoint({number}):
            failed.add(number)
            raise ConnectionError
        return random.random()

    retried = loaded(numbers(4).map(draw, retries=1), num_workers=1)
    failed.add(1)
    assert retried == loaded(numbers(4).map(draw), num_workers=1)


def test_a_whole_batch_is_retried_for_map_many():
    sizes = []

    def call(samples):
        sizes.append(len(samples))
        if len(sizes) == 1:
            samples.clear()
            raise ConnectionError
        return samples

    assert loaded(numbers(4).map_many(call, retries=1)) == [0, 1, 2, 3]
    assert sizes == [4, 4]


@pytest.mark.parametrize("kind", ["blocking", "awaited"])
def test_the_rate_counts_retries_and_holds_for_all_workers_and_loaders(kind):
    times, service = [], Flaky(1)

    def blocking(sample):
        times.append(time.monotonic())
        return service.blocking(sample)

    async def awaited(sample):
        return blocking(sample)

    data = records(10).map(locals()[kind], rate=40, retries=1)
    began = time.monotonic()
    assert len(loaded(data, num_workers=2, timeout=0.2) + loaded(data)) == 20
    assert len(times) == 22
    # Two calls may go together.
    assert all(at - began >= (number - 2) / 40 for number, at in enumerate(times))


@pytest.mark.parametrize(
    "option",
    [{"concurrency": 0}, {"concurrency": 1.5}, {"retries": -1}, {"rate": 0}, {"rate": "fast"}],
)
@pytest.mark.parametrize("step", ["map", "map_many", "flat_map"])
def test_a_limit_that_makes_no_sense_is_refused(step, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        getattr(numbers(4), step)(list, **option)


LATER_STEPS = {
    "nothing": lambda data, folder: data,
    "filter": lambda data, folder: data.filter(lambda sample: True),
    "flat_map": lambda data, folder: data.flat_map(lambda sample: [sample]),
    "pack": lambda data, folder: data.pack(1),
    "cache": lambda data, folder: data.cache(folder, key="test"),
}


def ids_in(samples):
    return [int(sample["input_ids"][0]) for sample in samples]


@pytest.mark.parametrize("later", LATER_STEPS)
@pytest.mark.parametrize(
    ("kind", "limits"), [("awaited", {}), ("blocking", {"concurrency": 3}), ("blocking", {})]
)
def test_retries_work_before_any_step(later, kind, limits, tmp_path):
    data = records(10).map(getattr(Flaky(1), kind), retries=1, **limits)
    assert ids_in(loaded(LATER_STEPS[later](data, tmp_path))) == list(range(10))


@pytest.mark.parametrize("later", [*LATER_STEPS, "cache and pack"])
@pytest.mark.parametrize("kind", ["blocking", "awaited"])
def test_a_dead_address_is_skipped_before_any_step_and_a_later_run_tries_it(later, kind, tmp_path):
    def steps(failures):
        data = records(10).map(getattr(Flaky(failures), kind))
        for name in later.split(" and "):
            data = LATER_STEPS[name](data, tmp_path)
        return data

    assert ids_in(loaded(steps(100), on_error="skip")) == [1, 2, 3, 4, 6, 7, 8, 9]
    assert ids_in(loaded(steps(0), on_error="skip")) == list(range(10))


@pytest.mark.parametrize("later", LATER_STEPS)
@pytest.mark.parametrize("source", [numbers, stream])
def test_a_slow_call_does_not_idle_the_others(source, later, tmp_path):
    done = set()

    async def call(number):
        if number == 100:
            await until(lambda: 2999 in done)
        done.add(number)
        return {"input_ids": [number]}

    data = LATER_STEPS[later](source(3000).map(call, concurrency=8), tmp_path)
    assert ids_in(loaded(data, 16)) == list(range(3000))


@pytest.mark.parametrize("later", ["nothing", "filter"])
async def test_reading_past_a_slow_call_stays_within_the_buffer(later):
    gate, begun = asyncio.Event(), []

    async def call(number):
        begun.append(number)
        if number == 0:
            await gate.wait()
        return np.zeros(100_000, np.uint8)

    data = LATER_STEPS[later](numbers(1000).map(call), None).map(len)
    options = {"concurrency": 4, "max_buffer_bytes": 20_000_000, "num_workers": 0}
    async with al.DataLoader(data, 4, **options) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await until(lambda: len(begun) > 100)
        await asyncio.sleep(0.3)
        assert len(begun) <= 220
        gate.set()
        await first


@pytest.mark.parametrize("later", ["nothing", "filter"])
async def test_a_slow_consumer_has_few_calls_made_ahead(later):
    begun = []

    async def call(number):
        begun.append(number)
        await asyncio.sleep(0.002)
        return number

    data = LATER_STEPS[later](numbers(100_000).map(call), None)
    async with al.DataLoader(data, 4, concurrency=16, num_workers=0) as loader:
        batches = aiter(loader)
        for _ in range(10):
            await anext(batches)
            await asyncio.sleep(0.02)
    assert len(begun) < 300


async def test_a_slow_predicate_has_few_calls_made_ahead():
    begun, gate = [], asyncio.Event()

    async def call(number):
        begun.append(number)
        return number

    async def keeps(number):
        return await gate.wait()

    data = numbers(100_000).map(call, concurrency=16).filter(keeps)
    async with al.DataLoader(data, 4, concurrency=16, num_workers=0) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await until(lambda: len(begun) >= 16)
        await asyncio.sleep(0.2)
        made_ahead = len(begun)
        gate.set()
        await first
    assert made_ahead < 150


def decode(message):
    if message == "bad":
        raise ValueError("cannot decode")
    return message


async def from_queue(queue):
    while True:
        yield await queue.get()


@pytest.mark.parametrize("later", ["nothing", "filter"])
async def test_one_bad_message_does_not_end_a_queues_consumer(later):
    queue = asyncio.Queue()
    data = LATER_STEPS[later](al.dataset(from_queue(queue)).map(decode), None)
    async with al.DataLoader(data, 8, max_wait=0.01, on_error="skip", num_workers=0) as loader:
        queue.put_nowait("bad")
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await until(lambda: loader.stats().skipped)
        queue.put_nowait("good")
        assert await waiting == ["good"]


@pytest.mark.parametrize("later", ["nothing", "filter"])
async def test_under_max_wait_few_batches_leave_the_queue_ahead(later):
    queue = asyncio.Queue()
    for number in range(20_000):
        queue.put_nowait(number)
    data = LATER_STEPS[later](al.dataset(from_queue(queue)), None)
    async with al.DataLoader(data, 32, max_wait=0.05, num_workers=2) as loader:
        batches = aiter(loader)
        delivered = sum([len(await anext(batches)) for _ in range(200)])
        await asyncio.sleep(0.2)
    assert 20_000 - delivered - queue.qsize() <= 10 * 32


@pytest.mark.parametrize(("step", "places"), [("map", 2), ("map", 300), ("map_many", 2)])
async def test_under_max_wait_a_steps_own_places_say_how_much_leaves_the_queue(step, places):
    taken, calls, all_busy = [], [], asyncio.Event()

    async def messages():
        while True:
            taken.append(len(taken))
            yield taken[-1]

    async def call(given):
        calls.append(given)
        if len(calls) == places:
            all_busy.set()
        await all_busy.wait()
        return given

    data = getattr(al.dataset(messages()), step)(call, concurrency=places)
    async with asyncio.timeout(20), al.DataLoader(data, 4, max_wait=5, num_workers=0) as loader:
        await anext(aiter(loader))
        await asyncio.sleep(0.1)
        assert len(taken) <= places + 10 * 4
