"""The blocks of remote objects: where they lie, and downloading each into the cache once.

Blocks come in two ways. ``hold_blocks`` fetches a batch's ahead of time, and waits its turn for
room. ``fetch`` serves a reader that needs bytes now, and goes round the cache if that is full.
"""

import asyncio
import contextlib
import logging
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.context import io_stats
from aioloader._base.layout import BLOCK_BYTES
from aioloader._base.waiting import task_group
from aioloader._storage.cache import entries, index
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.protocol import Chunk, Spans
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.scheduler import IOScheduler, Priority, count_fetch

logger = logging.getLogger("aioloader")

_MOST_WAIT_SECONDS = 30.0
"""How long to wait for a download that another process is still busy with."""


class BlockMap:
    """Numbers the blocks of some files, in memory that does not grow with their sizes.

    Each file comes as the ascending edges of its regions, from zero to its size. A region is
    cut into blocks from its own start, so that no block crosses an edge. Its last block may
    be an eighth longer, since a short tail is not worth a request of its own.
    """

    def __init__(self, edges: Sequence[Sequence[int]]) -> None:
        counts = [len(file) - 1 for file in edges]
        sizes = np.array([file[-1] for file in edges], np.int64)
        self._bases = np.cumsum(sizes) - sizes
        self._files = np.repeat(np.arange(len(edges)), counts)
        starts = np.array([edge for file in edges for edge in file[:-1]], np.int64)
        # Places count through all the files, laid end to end.
        self._places = np.append(starts + self._bases[self._files], sizes.sum())
        lengths = np.diff(self._places)
        without_tails = lengths - BLOCK_BYTES // 8
        blocks = np.maximum(-(-without_tails // BLOCK_BYTES), lengths > 0)
        self._firsts = np.append(0, np.cumsum(blocks))
        """The number of each region's first block."""

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def cut(self, spans: Spans) -> tuple[Spans, Indices]:
        """Cut ranges at the edges of blocks. Return the pieces, and how many each range has.

        A piece's ``file`` is the number of its block, and its ``start`` is within that block.
        """
        begin = self._bases[spans.file] + spans.start
        end = begin + spans.length
        first = self._block_at(begin)
        counts = np.where(spans.length > 0, self._block_at(end - 1) - first + 1, 0)
        rows = np.repeat(np.arange(len(counts)), counts)
        blocks = np.arange(len(rows)) + (first - np.cumsum(counts) + counts)[rows]
        _, low, high = self._bounds(blocks)
        start = np.maximum(begin[rows], low)
        return Spans(blocks, start - low, np.minimum(end[rows], high) - start), counts

    def locate(self, blocks: Indices) -> Spans:
        """Return where these blocks are in their files."""
        regions, low, high = self._bounds(blocks)
        files = self._files[regions]
        return Spans(files, low - self._bases[files], high - low)

    def _block_at(self, places: Indices) -> Indices:
        regions = np.searchsorted(self._places, places, side="right") - 1
        blocks: Indices = self._firsts[regions] + (places - self._places[regions]) // BLOCK_BYTES
        np.minimum(blocks, self._firsts.take(regions + 1, mode="clip") - 1, out=blocks)
        return blocks

    def _bounds(self, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each block's region, and the places at which the block starts and ends."""
        regions = np.searchsorted(self._firsts, blocks, side="right") - 1
        low = self._places[regions] + (blocks - self._firsts[regions]) * BLOCK_BYTES
        last = blocks + 1 == self._firsts[regions + 1]
        return regions, low, np.where(last, self._places[regions + 1], low + BLOCK_BYTES)


def edges_of(extents: Sequence[tuple[int, int]], size: int) -> tuple[int, ...]:
    """Return the edges that part these (start, length) regions from the rest of a file."""
    ends = (int(end) for start, length in extents if length > 0 for end in (start, start + length))
    return tuple(sorted({0, size, *(end for end in ends if 0 < end < size)}))


class Block(NamedTuple):
    """A range of one version of an object, which is one request and one entry."""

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
    return entries.read_entry(f"{cache._folder()}/{block.name}", starts, lengths)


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
        if block.name not in pins:  # Its reader will download it, for this batch alone.
            count_fetch(pins.cache, block.name)
    # Every batch of a shuffle window wants the same blocks, so only the first starts a task for
    # each. The others wait, and take over what it has left undone.
    while missing := pins.missing():
        jobs = {pins.index.path(block.name): block for block in blocks if block.name in missing}
        free = {job: block for job, block in jobs.items() if not scheduler.is_busy_with(job)}
        if free:
            await _fill(scheduler, pins, free)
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
            parts = await scheduler.on_disk(look)
            if parts is not None:
                io_stats().cache_hits += 1
                return parts
            if block.name in pins:
                whole = await _make_whole(scheduler, pins, block)
                if whole is not None:
                    return _ranges_of(whole, 0, starts, lengths)
                parts = await scheduler.on_disk(read_cached, cache, block, starts, lengths)
                if parts is not None:
                    return parts
        # The block is not kept, so only the part that the ranges reach is downloaded.
        first, end = starts[0], max(map(operator.add, starts, lengths))
        data = await objects.download(
            block.address, block.version, block.start + first, end - first
        )
    return _ranges_of(data, first, starts, lengths)


def _ranges_of(data: memoryview, offset: int, starts: list[int], lengths: list[int]) -> list[Chunk]:
    """Return ranges of a block from bytes that begin at this offset in it."""
    return [data[a - offset : a - offset + n] for a, n in zip(starts, lengths, strict=True)]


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
    path = pins.index.path(block.name)
    with _showing_life(path):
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
                    block.address.name,
                    index.STALL_SECONDS,
                )
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)
    return True
