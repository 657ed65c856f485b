"""Small asynchronous datasets that record how they are used."""

import asyncio
import threading

import aioloader as al


class Numbers(al.Dataset):
    """Sample ``i`` is ``start + i``. Its lock makes sure that nobody pickles it."""

    def __init__(self, rows, *, start=0, bad=(), stuck=()):
        self.rows, self.start, self.bad, self.stuck = rows, start, bad, stuck
        self.in_flight = self.peak = 0
        self.loops = set()
        self.lock = threading.Lock()

    def __len__(self):
        return self.rows

    async def __getitem__(self, index):
        self.loops.add(asyncio.get_running_loop())
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await self.pause(index)
        except asyncio.CancelledError:
            await asyncio.sleep(0.002)  # As giving a connection back would take.
            raise
        finally:
            self.in_flight -= 1
        if index in self.bad:
            raise KeyError(f"no row {index}")
        return self.start + index

    async def pause(self, index):
        await asyncio.sleep(3600 if index in self.stuck else -index % 3 / 1000)


class Resident(Numbers):
    """Readable only while it is entered."""

    def __init__(self, rows, **options):
        super().__init__(rows, **options)
        self.events = []

    async def __aenter__(self):
        await asyncio.sleep(0.001)
        self.task = asyncio.current_task()
        self.events.append("enter")
        return self

    async def __aexit__(self, *_):
        assert asyncio.current_task() is self.task
        assert not self.in_flight
        await asyncio.sleep(0.001)
        self.events.append("exit")

    async def pause(self, index):
        assert self.events[-1] == "enter"
        await super().pause(index)


class Requests(al.IterableDataset):
    """Yields what is put in its queue, until ``None``."""

    def __init__(self, *items):
        self.queue = asyncio.Queue()
        self.closed = False
        self.put(*items)

    def put(self, *items):
        for item in items:
            self.queue.put_nowait(item)

    async def __aiter__(self):
        try:
            while (item := await self.queue.get()) is not None:
                yield item
        finally:
            self.closed = True


async def values(loader):
    return [value async for batch in loader for value in batch.tolist()]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


async def add_ten(value):
    await asyncio.sleep(0)
    return value + 10


def double(value):
    return 2 * value
