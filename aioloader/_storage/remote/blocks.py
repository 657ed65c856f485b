"""Downloading a block of a remote object into the cache, once, however many tasks want it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from aioloader._base.context import io_stats
from aioloader._base.waiting import task_group
from aioloader._storage.cache import entries, index, reading
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.cache.refetches import count_fetch
from aioloader._storage.protocol import Chunk
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.scheduler import IOScheduler, Priority

logger = logging.getLogger("aioloader")

_MOST_WAIT_SECONDS = 30.0
"""How long to wait for a download that another process is still busy with."""


class Block(NamedTuple):
    name: str
    """Its entry in the cache."""
    address: Address
    version: ObjectVersion
    start: int
    length: int


def read_cached(
    cache: Cache, block: Block, starts: list[int], lengths: list[int]
) -> list[bytes] | None:
    """Return these ranges of a block, which are in order, or ``None`` for a miss. It blocks."""
    return reading.read_entry(f"{cache._folder()}/{block.name}", starts, lengths)


async def hold_blocks(
    scheduler: IOScheduler, priority: Priority, pins: PinSet, blocks: Sequence[Block]
) -> None:
    """Wait for room, then download what is missing. What finds no room is left to the reader."""
    sizes = {block.name: block.length for block in blocks}

    async def attempt(last: bool) -> bool:
        if pins.share(sizes):
            return True
        return await scheduler.on_disk(pins.admit, sizes, "some" if last else "none")

    await scheduler.admit(priority, attempt)
    io_stats().cache_hits += len(pins) - len(pins.missing())
    for block in blocks:
        if block.name not in pins:
            count_fetch(pins.cache, block.name)
    # Every batch of a shuffle window wants the same blocks, so only the first starts a task for
    # each. The others wait, and take over what it has left undone.
    while missing := pins.missing():
        jobs = {pins.index.path(block.name): block for block in blocks if block.name in missing}
        if free := [job for job in jobs if not scheduler.is_busy_with(job)]:
            await _fill(scheduler, pins, {job: jobs[job] for job in free})
        else:
            await scheduler.finished(jobs)


async def fetch(
    scheduler: IOScheduler,
    cache: Cache,
    block: Block,
    starts: list[int],
    lengths: list[int],
    *,
    keep: bool = True,
) -> Sequence[Chunk]:
    """Return these ranges of a block, through the cache if it has room without waiting."""

    def look() -> list[bytes] | None:
        parts = read_cached(cache, block, starts, lengths)
        if parts is None and keep and pins.admit({block.name: block.length}):
            pins.claim(block.name)
        return parts

    # Claiming before a slot is free would keep others from a block that they need sooner.
    async with scheduler.request_for(block.length):
        with PinSet(cache) as pins:
            if (parts := await scheduler.on_disk(look)) is not None:
                io_stats().cache_hits += 1
                return parts
            data, first = None, 0
            if len(pins):
                data = await _make_whole(scheduler, pins, block)
            if data is None and len(pins):
                parts = await scheduler.on_disk(read_cached, cache, block, starts, lengths)
                if parts is not None:
                    return parts
        if data is None:
            first = starts[0]
            reach = max(map(sum, zip(starts, lengths, strict=True))) - first
            data = await objects.download(block.address, block.version, block.start + first, reach)
    return [data[a - first : a - first + n] for a, n in zip(starts, lengths, strict=True)]


async def _fill(scheduler: IOScheduler, pins: PinSet, jobs: Mapping[str, Block]) -> None:
    async def download(block: Block) -> None:
        async with scheduler.request_for(block.length):
            # Admission has just touched the entry, so this look costs less than a thread would.
            if pins.claim(block.name) == "whole":
                io_stats().cache_hits += 1
            else:
                await _make_whole(scheduler, pins, block)
                count_fetch(pins.cache, block.name)

    with scheduler.doing(jobs):
        async with task_group() as group:
            for block in jobs.values():
                group.start_soon(download, block)


async def _make_whole(scheduler: IOScheduler, pins: PinSet, block: Block) -> memoryview | None:
    """Fill a pinned block. Return its bytes if they came through this process."""
    if not await _claim(scheduler, pins, block):
        return None
    source = block.address, block.version, block.start, block.length
    with _showing_life(path := pins.index.path(block.name)):
        if await objects.download_into(path, *source):
            pins.filled(block.name)
            return None
        data = await objects.download(*source)
        await scheduler.on_disk(pins.write, block.name, data)
    return data


@contextlib.contextmanager
def _showing_life(path: str) -> Iterator[None]:
    """Keep touching a placeholder, so that a slow download is not taken for a stopped one."""
    loop, pause = asyncio.get_running_loop(), index.STALL_SECONDS / 5
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        entries.touch(path)
        timer = loop.call_later(pause, beat)

    timer = loop.call_later(pause, beat)
    try:
        yield
    finally:
        timer.cancel()


async def _claim(scheduler: IOScheduler, pins: PinSet, block: Block) -> bool:
    """Wait for whoever is filling a pinned block, and return whether it is ours to fill.

    The wait is bounded: the other may be stopped, or be waiting for this thread. Two writers of
    one block do no harm, since each has its own draft.
    """
    deadline, pause = time.monotonic() + _MOST_WAIT_SECONDS, 0.005
    while not pins.has_claim(block.name):
        state = await scheduler.on_disk(pins.claim, block.name)
        if state == "whole":
            io_stats().cache_hits += 1
            return False
        if state == "busy":
            if time.monotonic() > deadline or await scheduler.on_disk(pins.is_stalled, block.name):
                logger.warning(
                    "Another process has been downloading a block of %s for over %.0f s, and may "
                    "be stopped. This process downloads it too.",
                    *(block.address.name, index.STALL_SECONDS),
                )
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
    return True
