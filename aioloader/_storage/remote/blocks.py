"""A block of a remote object, and its way into the cache: once, whoever asks for it."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aioloader._base.context import io_stats
from aioloader._base.deferred import asyncio
from aioloader._base.tasks import task_group
from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.protocol import Chunk
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.scheduler import IOScheduler, Priority
from aioloader._storage.spans import read_sorted

_CLAIM_SECONDS = 30.0
"""How long to wait for another's download. It may be stopped, or be waiting for this thread."""


class Block(NamedTuple):
    name: str
    """Its entry in the cache."""
    address: Address
    stamp: ObjectVersion
    start: int
    length: int


def read_cached(
    cache: Cache, block: Block, starts: list[int], lengths: list[int]
) -> list[bytes] | None:
    """Return these ranges of a block, which are in order, or ``None`` for a miss. It blocks."""
    folder = cache._folder()
    try:  # A shuffled batch comes here dozens of times, and a context manager would show.
        if (entry := entries.open_entry(f"{folder}/{block.name}")) is None:
            return None
        try:
            return read_sorted(entry[0], starts, lengths, block.address.name)
        finally:
            os.close(entry[0])
    except OSError as error:
        raise entries.disk_error(error, folder) from None


async def hold_blocks(
    scheduler: IOScheduler, priority: Priority, lease: PinSet, blocks: Sequence[Block]
) -> None:
    """Wait for room, then download what is missing. What finds no room is left to the reader."""
    sizes = {block.name: block.length for block in blocks}

    async def attempt(last: bool) -> bool:
        if lease.share(sizes):
            return True
        return await scheduler.on_disk(lease.admit, sizes, "some" if last else "none")

    await scheduler.admit(priority, attempt)
    io_stats().cache_hits += len(lease) - len(lease.missing())
    # Every batch of a shuffle window wants the same blocks, so only the first starts a task for
    # each. The others wait, and take over what it has left undone.
    while missing := lease.missing():
        jobs = {lease.ledger.path(block.name): block for block in blocks if block.name in missing}
        if free := [job for job in jobs if not scheduler.is_at(job)]:
            await _fill(scheduler, lease, {job: jobs[job] for job in free})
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
        if parts is None and keep and lease.admit({block.name: block.length}):
            lease.claim(block.name)
        return parts

    # Claiming before a slot is free would keep others from a block that they need sooner.
    async with scheduler.request_for(block.length):
        with PinSet(cache) as lease:
            if (parts := await scheduler.on_disk(look)) is not None:
                io_stats().cache_hits += 1
                return parts
            data, first = None, 0
            if len(lease):
                data = await _make_whole(scheduler, lease, block)
            if data is None and len(lease):
                parts = await scheduler.on_disk(read_cached, cache, block, starts, lengths)
                if parts is not None:
                    return parts
        if data is None:
            first = starts[0]
            reach = max(map(sum, zip(starts, lengths, strict=True))) - first
            data = await objects.download(block.address, block.stamp, block.start + first, reach)
    return [data[a - first : a - first + n] for a, n in zip(starts, lengths, strict=True)]


async def _fill(scheduler: IOScheduler, lease: PinSet, jobs: Mapping[str, Block]) -> None:
    async def download(block: Block) -> None:
        async with scheduler.request_for(block.length):
            # Admission has just touched the entry, so this look costs less than a thread would.
            if lease.claim(block.name) == "whole":
                io_stats().cache_hits += 1
            else:
                await _make_whole(scheduler, lease, block)

    with scheduler.at(jobs):
        async with task_group() as group:
            for block in jobs.values():
                group.start_soon(download, block)


async def _make_whole(scheduler: IOScheduler, lease: PinSet, block: Block) -> memoryview | None:
    """Fill a pinned block. Return its bytes if they came through this process."""
    if not await _claim(scheduler, lease, block):
        return None
    source = block.address, block.stamp, block.start, block.length
    if await objects.download_into(lease.ledger.path(block.name), *source):
        lease.filled(block.name)
        return None
    data = await objects.download(*source)
    await scheduler.on_disk(lease.write, block.name, data)
    return data


async def _claim(scheduler: IOScheduler, lease: PinSet, block: Block) -> bool:
    """Wait for whoever is filling a pinned block, and return whether it is ours to fill."""
    deadline, pause = time.monotonic() + _CLAIM_SECONDS, 0.005
    while not lease.has_claim(block.name) and time.monotonic() < deadline:
        state = await scheduler.on_disk(lease.claim, block.name)
        if state == "whole":
            io_stats().cache_hits += 1
            return False
        if state == "busy":
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
    return True
