"""What was read ahead from a generator or a queue comes in the next pass."""

import asyncio
import io
import itertools
import queue
import threading
import weakref

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import batches, epoch, flat, local, saved
from tests.support.leaks import wait_for


def some(loader, steps):
    return flat(batches(itertools.islice(loader, steps)))


def filled(items, kind=queue.Queue):
    feed = kind()
    for item in items:
        feed.put_nowait(item)
    return feed


class Wrapper(al.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


class Feed:
    def __init__(self, waiting):
        self.waiting = waiting

    def __iter__(self):
        while (item := self.waiting.get()) is not None:
            yield item


class FeedWithHelper:
    __slots__ = ("waiting",)

    def __init__(self, waiting):
        self.waiting = waiting

    def receive(self):
        return self.waiting.get()

    def __iter__(self):
        return iter(self.receive, None)


class AsyncFeed:
    def __init__(self, waiting):
        self.waiting = waiting

    async def __aiter__(self):
        while (item := await self.waiting.get()) is not None:
            yield item


async def from_queue(waiting):
    while (item := await waiting.get()) is not None:
        yield item


def counting(count):
    yield from range(count)


async def counting_async(count):
    for number in range(count):
        yield number


ITERATORS = {
    "generator": counting,
    "async generator": counting_async,
    "iterator": lambda count: iter(range(count)),
    "wrapped generator": lambda count: Wrapper(counting(count)),
    "wrapped iterator": lambda count: Wrapper(map(int, range(count))),
    "queue's iterator": lambda count: iter(filled([*range(count), None]).get, None),
    "filtered": lambda count: Wrapper(counting(3 * count)).filter(lambda n: n % 3 == 0).map(third),
}
QUEUES = {
    "queue": lambda count: Feed(filled([*range(count), None])),
    "queue in a method": lambda count: FeedWithHelper(filled([*range(count), None])),
    "async queue": lambda count: AsyncFeed(filled([*range(count), None], asyncio.Queue)),
}


def third(number):
    return number // 3


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("kind", ITERATORS | QUEUES)
def test_a_few_batches_at_a_time_lose_nothing(kind, in_order):
    with local((ITERATORS | QUEUES)[kind](50), 4, in_order=in_order) as loader:
        seen = flat(some(loader, 2) for _ in range(4)) + flat(batches(loader))
    assert (seen if in_order else sorted(seen)) == list(range(50))


@pytest.mark.parametrize("kind", ["generator", "async generator"])
def test_a_generator_outlives_the_workers_of_each_pass(kind):
    with local(ITERATORS[kind](200), 4, num_workers=1, collate_fn=np.array) as loader:
        assert some(loader, 2) + some(loader, 2) + flat(batches(loader)) == list(range(200))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", ITERATORS)
def test_a_second_epoch_is_an_error(kind, drop_last):
    with local(ITERATORS[kind](9), 4, drop_last=drop_last) as loader:
        assert flat(batches(loader)) == list(range(9 - drop_last))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="has ended"):
                batches(loader)


def test_a_generator_that_another_loader_used_up_is_an_error_and_an_empty_one_is_not():
    assert epoch(counting(0)) == []
    source = counting(2)
    assert epoch(source, 2) == [[0, 1]]
    with pytest.raises(RuntimeError, match="counting has ended"):
        epoch(source)


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_a_generator_of_keys_is_kept_too(name):
    keys = counting(9) if name == "sampler" else ([key] for key in range(9))
    with local(range(10, 19), **{name: keys}) as loader:
        assert some(loader, 2) + some(loader, 3) + flat(batches(loader)) == list(range(10, 19))
        with pytest.raises(RuntimeError, match="has ended"):
            batches(loader)


class Resets:
    def __init__(self):
        self.reset()

    def reset(self):
        self.items = counting(9)

    def __iter__(self):
        self.reset()
        return self.items


class Seeks:
    def __init__(self):
        self.file = io.StringIO("\n".join("012345678"))

    def __iter__(self):
        self.file.seek(0)
        yield from map(int, self.file)


class Reports:
    def __init__(self):
        self.passes, self.reports = itertools.count(), queue.Queue()

    def __iter__(self):
        self.reports.put(next(self.passes))
        yield from range(9)


@pytest.mark.parametrize("kind", [Resets, Seeks, Reports])
def test_a_stream_that_starts_again_does_so_whatever_it_holds(kind):
    with local(kind(), 4) as loader:
        assert some(loader, 1) == [0, 1, 2, 3]
        wait_for(lambda: "aioloader-read" not in [one.name for one in threading.enumerate()])
        assert flat(batches(loader)) == list(range(9))


def test_an_iterator_that_starts_again_has_whole_epochs():
    class Cyclic:
        place = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.place = (self.place + 1) % 7
            if not self.place:
                raise StopIteration
            return self.place

    class Rewinding(Cyclic):
        def __iter__(self):
            self.place = 0
            return self

    with local(Cyclic(), 2) as loader:
        assert [some(loader, 3), some(loader, 9), some(loader, 9)] == [[1, 2, 3, 4, 5, 6]] * 3
    with local(Rewinding(), 6) as loader:
        assert [some(loader, 9), some(loader, 9)] == [[1, 2, 3, 4, 5, 6]] * 2


def test_an_item_that_reaches_a_stopped_pass_goes_to_the_next():
    waiting = filled(range(3))
    with local(Feed(waiting), 2) as loader:
        steps = iter(loader)
        assert next(steps).tolist() == [0, 1]
        wait_for(waiting.empty)
        steps.close()
        for item in (3, 4, None, 5, None):
            waiting.put(item)
        assert [batches(loader), batches(loader)] == [[[2, 3], [4]], [[5]]]


@pytest.mark.parametrize("kind", [from_queue, AsyncFeed])
async def test_a_break_while_an_async_source_waits_loses_nothing(kind):
    waiting = filled(range(3), asyncio.Queue)
    async with local(kind(waiting), 2) as loader:
        steps = aiter(loader)
        assert (await anext(steps)).tolist() == [0, 1]
        await steps.aclose()
        for item in (3, 4, None):
            waiting.put_nowait(item)
        assert [batch.tolist() async for batch in loader] == [[2, 3], [4]]


async def test_an_async_generator_ends_with_the_loader_and_a_later_pass_says_so():
    closed = asyncio.Event()

    async def endless():
        try:
            yield 0
            await asyncio.Event().wait()
        finally:
            closed.set()

    async with local(endless()) as loader:
        await anext(aiter(loader))
    assert closed.is_set()
    with pytest.raises(RuntimeError, match="closed with the loader"):
        await anext(aiter(loader))


def test_a_map_that_works_in_place_sees_each_sample_as_it_was_read():
    def add_ten(row):
        row += 10
        return row

    with local(Wrapper(np.array([n]) for n in range(8)).map(add_ten)) as loader:
        assert flat(flat(some(loader, 2) for _ in range(4))) == list(range(10, 18))


def test_only_the_batch_that_raised_is_given_up():
    with local(Wrapper(counting(8)).map(lambda n: n + 0 // (n - 3)), 2) as loader:
        assert some(loader, 1) == [0, 1]
        with pytest.raises(ZeroDivisionError):
            some(loader, 1)
        assert batches(loader) == [[4, 5], [6, 7]]


def test_an_error_that_was_read_ahead_is_not_taken_for_the_end():
    def failing():
        yield from range(4)
        failed.append(True)
        raise KeyError("late")

    failed = []
    with local(failing(), 2) as loader:
        steps = iter(loader)
        next(steps)
        wait_for(lambda: failed)
        with pytest.raises(KeyError, match="late"):
            batches(loader)


@pytest.mark.parametrize("kind", ["generator", "async generator", "filtered"])
def test_a_state_of_a_later_pass_counts_the_earlier_ones(kind):
    with local(ITERATORS[kind](20), 2) as loader:
        assert some(loader, 2) + some(loader, 3) == list(range(10))
        inside = saved(loader)
        loader.set_epoch(2)
        between = saved(loader)
    for state in (inside, between):
        assert flat(epoch(ITERATORS[kind](20), 2, state=state)) == list(range(10, 20))


def test_a_loader_hands_one_batch_back_and_refuses_to_go_further():
    with local(counting(20), 2) as loader:
        states = [saved(loader) for _ in itertools.islice(loader, 3)]
        loader.load_state_dict(states[1])
        assert some(loader, 2) == [4, 5, 6, 7]
        loader.load_state_dict(states[0])
        with pytest.raises(al.StateError, match="cannot go back"):
            some(loader, 1)


def test_delivered_and_filtered_samples_are_let_go():
    class Sample:
        def __init__(self, number):
            self.number = number
            alive.add(self)

    alive = weakref.WeakSet()
    data = Wrapper(Sample(n) for n in range(3000)).filter(lambda one: one.number % 1000 == 999)
    with local(data, None) as loader:
        assert max(len(alive) for _ in loader) < 500
