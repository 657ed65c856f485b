"""Remote objects, read a block at a time through the cache."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeAlias

import anyio
import numpy as np

from aioloader._base.arrays import Bytes, Indices, distinct
from aioloader._base.waiting import task_group
from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet
from aioloader._storage.errors import check_range
from aioloader._storage.protocol import Chunk, Spans, by_file, check_spans, outside, scatter, select
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.blocks import (
    Block,
    BlockMap,
    edges_of,
    fetch,
    hold_blocks,
    read_cached,
)
from aioloader._storage.remote.stores import ObjectVersion
from aioloader._storage.scheduler import Priority, current_scheduler, run_cancellable

_PEEK_BYTES = 256 << 10
"""A single read of up to this size, as of a header, downloads its pages and not a whole block."""
_PAGE_BYTES = 4096
_MAX_CHUNKS_AHEAD = 8

_Want: TypeAlias = tuple[Block, list[int], list[int], list[int]]
"""A block, and the number, start and length of each piece that is wanted from it."""


@dataclass(frozen=True)
class RemoteFile:
    """One version of an object. Its pickle holds the credentials, and its text never does."""

    address: Address
    served: ObjectVersion
    """The version as the server's replies show it."""
    version: str
    cache: Cache = field(repr=False, compare=False)
    edges: tuple[int, ...] | None = field(default=None, repr=False)
    """Offsets that no block crosses, as set by ``restricted``."""

    @classmethod
    def found(cls, address: Address, served: ObjectVersion, cache: Cache) -> Self:
        """Return the file for a version that a reply or a listing has shown."""
        if served.tag:
            version = f"{served.size}-{served.tag}"
        else:
            # With no way to tell whether it has changed, no earlier run's blocks may be trusted.
            version = f"{served.size}?{uuid.uuid4().hex}"
        return cls(address, served, version, cache)

    @classmethod
    async def at(cls, address: Address, cache: Cache) -> Self:
        with current_scheduler() as scheduler:
            async with scheduler.requests:
                return cls.found(address, await objects.describe(address), cache)

    @cached_property
    def key(self) -> str:
        """What its entries in the cache are named for. Most files of a listing never need it."""
        return entries.digest(self.address.identity, self.version)

    @property
    def name(self) -> str:
        return self.address.name

    @property
    def size(self) -> int:
        return self.served.size

    @property
    def remote(self) -> bool:
        return True

    def restricted(self, extents: Sequence[tuple[int, int]]) -> Self:
        return replace(self, edges=edges_of(extents, self.size))

    def read(self, start: int, length: int) -> bytes:
        return self._reader(start, length).read(_one_span(start, length))[0]

    async def aread(self, start: int, length: int) -> bytes:
        return (await self._reader(start, length).aread(_one_span(start, length)))[0]

    async def chunks(
        self, *, keep: bool = True, start: int = 0, sparing: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        blocks = (one for one in self._blocks.every_block() if one.start + one.length > start)
        most = 1 if sparing else _MAX_CHUNKS_AHEAD
        ahead: deque[asyncio.Task[Sequence[Chunk]]] = deque()
        with current_scheduler() as scheduler:
            scheduler.streams += 1
            try:
                await asyncio.sleep(0)  # Streams that start together must see each other.
                # Plain tasks, since a generator must not yield inside a task group.
                while True:
                    fair_share = scheduler.blocks_in_flight // scheduler.streams
                    depth = min(max(2, fair_share), most)
                    for block in itertools.islice(blocks, max(0, depth - len(ahead))):
                        # Keeping a block that is entered midway would download all of it.
                        skip = max(start - block.start, 0)
                        rest = [skip], [block.length - skip]
                        work = fetch(scheduler, self.cache, block, *rest, keep=keep and not skip)
                        ahead.append(asyncio.create_task(work))
                    if not ahead:
                        return
                    if not ahead[0].done():
                        most = min(most + 1, _MAX_CHUNKS_AHEAD)
                    await asyncio.wait([ahead[0]])
                    yield ahead.popleft().result()[0]
            finally:
                scheduler.streams -= 1
                await _cancel(ahead)

    async def sibling(self, name: str) -> RemoteFile:
        return await RemoteFile.at(self.address.beside(name), self.cache)

    def known_beside(self, path: str, size: int, version: str | None) -> RemoteFile:
        """Return an object in or under this one's folder, as ``Storage.known`` describes."""
        address, tag = self.address.beside(path), (version or "").partition("-")[2]
        if tag:
            return RemoteFile.found(address, ObjectVersion(size, tag), self.cache)
        # Its entries are trusted for as long as the file that records it is unchanged.
        version = version or f"{size}?{self.key}"
        return RemoteFile(address, ObjectVersion(size, ""), version, self.cache)

    def block(self, start: int, length: int) -> Block:
        return Block(f"{self.key}-{start:x}-{length:x}", self.address, self.served, start, length)

    @cached_property
    def _blocks(self) -> RemoteSet:
        return RemoteSet([replace(self)])  # A copy, or a cycle would keep the cache alive.

    def _reader(self, start: int, length: int) -> RemoteSet:
        """Return the blocks to read a range from. A header or footer gets a small one to itself."""
        check_range(self.name, self.size, start, length)
        if self.edges or length > _PEEK_BYTES or self.size <= 16 * _PAGE_BYTES:
            return self._blocks
        low, end = start - start % _PAGE_BYTES, start + length
        return self.restricted([(low, end + -end % _PAGE_BYTES - low)])._blocks


def _one_span(start: int, length: int) -> Spans:
    return Spans(np.zeros(1, np.int64), np.array([start], np.int64), np.array([length], np.int64))


async def _cancel(tasks: Sequence[asyncio.Task[Sequence[Chunk]]]) -> None:
    for task in tasks:
        task.cancel()
        # Taking the exception keeps asyncio from logging a failure that nobody waits for.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
    if tasks:
        with anyio.CancelScope(shield=True):
            await asyncio.wait(tasks)


class RemoteSet:
    """The ``FileSet`` of remote files that share a cache. A read downloads what no hold has."""

    def __init__(self, files: Sequence[RemoteFile]) -> None:
        self.files = tuple(files)
        self._cache = files[0].cache
        self._sizes = np.array([file.size for file in files], np.int64)
        self._block_map = BlockMap([file.edges or edges_of((), file.size) for file in files])

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.files,)

    def hold(self, spans: Spans) -> contextlib.AbstractAsyncContextManager[object]:
        return self._hold(spans, Priority.take())

    @contextlib.asynccontextmanager
    async def _hold(self, spans: Spans, priority: Priority) -> AsyncIterator[None]:
        # A range outside its file is left to the read, which can blame one sample for it.
        inside = np.flatnonzero(~outside(self._sizes, spans))
        pieces, _ = self._block_map.cut(select(spans, inside))
        blocks = self._describe(distinct(pieces.file))
        with (
            current_scheduler() as scheduler,
            scheduler.holding(priority),
            PinSet(self._cache) as pins,
        ):
            if blocks:
                await hold_blocks(scheduler, priority, pins, blocks)
            yield

    def read(self, spans: Spans) -> list[bytes]:
        wanted, parts, counts = self._plan(spans)
        missing = []
        for want in wanted:
            block, rows, starts, lengths = want
            found = read_cached(self._cache, block, starts, lengths)
            if found is None:
                missing.append(want)
            else:
                scatter(parts, rows, found)
        if missing:
            run_cancellable(self._fetch, missing, parts)
        return _stitch(parts, counts)

    async def aread(self, spans: Spans) -> list[bytes]:
        wanted, parts, counts = self._plan(spans)
        await self._fetch(wanted, parts)
        return _stitch(parts, counts)

    def join(self, spans: Spans) -> Bytes:
        return np.frombuffer(bytearray().join(self.read(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        parts = self.read(Spans(file, start, np.full(len(file), out.shape[1])))
        out[...] = np.frombuffer(b"".join(parts), np.uint8).reshape(out.shape)

    def every_block(self) -> Iterator[Block]:
        for first in range(0, len(self._block_map), 256):
            yield from self._describe(np.arange(first, min(first + 256, len(self._block_map))))

    def _describe(self, blocks: Indices) -> list[Block]:
        places = zip(*(column.tolist() for column in self._block_map.locate(blocks)), strict=True)
        return [self.files[file].block(start, length) for file, start, length in places]

    def _plan(self, spans: Spans) -> tuple[list[_Want], list[bytes], Indices]:
        """Return what each block must give, a place for every piece, and each range's count."""
        check_spans(self.files, self._sizes, spans)
        pieces, counts = self._block_map.cut(spans)
        groups = zip(self._describe(distinct(pieces.file)), by_file(pieces), strict=True)
        wanted = [(block, rows, starts, lengths) for block, (_, rows, starts, lengths) in groups]
        return wanted, [b""] * len(pieces.file), counts

    async def _fetch(self, wanted: list[_Want], parts: list[bytes]) -> None:
        async def work() -> None:
            for block, rows, starts, lengths in queue:
                found = await fetch(scheduler, self._cache, block, starts, lengths)
                scatter(parts, rows, map(bytes, found))

        queue = iter(wanted)
        with current_scheduler() as scheduler:
            async with task_group() as group:
                for _ in range(min(scheduler.concurrency, len(wanted))):
                    group.start_soon(work)


def _stitch(parts: list[bytes], counts: Indices) -> list[bytes]:
    """Join the pieces of each range that crossed the edge of a block."""
    if (counts == 1).all():
        return parts
    return [b"".join(parts[a:b]) for a, b in itertools.pairwise([0, *np.cumsum(counts).tolist()])]
