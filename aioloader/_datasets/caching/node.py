"""The node behind ``cache``, which ``pack`` also puts over maps that have none."""

import contextlib
import functools
import hashlib
import io
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.deferred import to_thread
from aioloader._base.errors import DataError
from aioloader._base.fallback import log_fallback
from aioloader._base.layout import Layout
from aioloader._base.once import Once
from aioloader._base.tasks import hold_together
from aioloader._datasets.blocks import (
    UNSTORED_BLOCK_ROWS,
    BlockOwner,
    Reading,
    RowBlocks,
    Skipped,
    read_block,
    with_skips,
)
from aioloader._datasets.caching import key as naming
from aioloader._datasets.caching.block import BlockWriter, SampleBlock
from aioloader._datasets.context import SampleContext
from aioloader._datasets.keys import Keys, as_indices, in_bulk
from aioloader._datasets.node import Node
from aioloader._datasets.reading import blame, is_final, mark_final, read_in_process
from aioloader._storage.cache.api import Cache, unbounded_cache
from aioloader._storage.cache.decoded import DecodedEntry, SizeGuess
from aioloader._storage.cache.losses import LostEntryError, read_held
from aioloader._storage.cache.temporary import TemporaryCache

_UNSTORED_WINDOW_BLOCKS = 128
_FIRST_GUESS_BYTES = 1 << 20


def cached(inner: Node, cache: Cache | str | os.PathLike[str] | None, key: str | None) -> Node:
    """Return the node behind ``Dataset.cache``."""
    if inner.traits.random_maps:
        raise ValueError("cache() would freeze the draws of the random_map before it. Swap them.")
    if not inner.is_sized:
        raise TypeError("cache() needs a dataset with __len__.")
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be text, not {key!r}.")
    if cache is not None:
        cache = cache if isinstance(cache, Cache) else unbounded_cache(cache)
        return CacheNode(inner, cache, key, shared=True)
    cache = TemporaryCache()
    cache.max_bytes = sys.maxsize  # It keeps to half of the free disk.
    return CacheNode(inner, cache, shared=False)


class CacheNode(BlockOwner):
    """The samples of the node below, computed once a block and then read from a cache entry.

    A block is computed by a worker when it is first held, or else by whoever reads it first.
    A sample that failed is stored as such only by a loader that skips, and is read from the node
    below whenever it is asked for, so no failure outlives its cause.

    With ``keeps``, the node serves ``pack`` alone, and stores only the columns that it accepts.
    If the samples are drawn anew each epoch, it ``varies``, and each ``Reading`` has its entries.
    """

    def __init__(
        self,
        inner: Node,
        cache: Cache,
        key: str | None = None,
        *,
        shared: bool,
        keeps: Callable[[str], bool] | None = None,
        varies: bool = False,
    ) -> None:
        traits = {"is_stored": True, "needs_workers": True, "reads_in_bulk": True}
        super().__init__(inner, gathers=False, is_cached=True, **traits)
        self.cache, self.key, self.shared, self.varies = cache, key, shared, varies
        self.keeps = keeps
        self.token = self._digest = os.urandom(16).hex()
        self.row_bytes: Sequence[int] = ()
        """The stored sizes of the samples that were computed at open."""
        self._awaited = inner.traits.is_async
        self._guess = SizeGuess()
        self._failing: set[int] = set()
        self._opened = Once()

    async def open(self) -> None:
        await self._opened.run(self._open)

    @property
    def is_open(self) -> bool:
        return self._opened.done

    def __len__(self) -> int:
        self.open_blocking()
        return self._layout.rows

    def layout(self) -> Layout:
        if (rows := len(self.inner)) != self._layout.rows:
            raise DataError(
                f"The dataset has {rows} samples, but had {self._layout.rows} when cache() or "
                "pack() first read it. Call that again whenever the samples change."
            )
        return self._layout

    async def _open(self) -> None:
        await self.inner.open()
        await to_thread.run_sync(self.cache._settle)  # Forked workers must agree on the folder.
        layout = await to_thread.run_sync(self.inner.layout)
        if not layout.block_bytes and len(layout.file_rows) == 1:
            blocks = Layout.uniform(layout.rows, UNSTORED_BLOCK_ROWS).block_rows
            layout = replace(layout, block_rows=blocks, window=_UNSTORED_WINDOW_BLOCKS)
        # The reader's cache sees each block once, so no order can thrash that one.
        self._layout = replace(layout, costly=True, cache_bytes=sys.maxsize)
        self.blocks = await to_thread.run_sync(RowBlocks, self._layout)
        if self.shared and layout.rows:
            self._digest = await self._identify() or self._digest
            await to_thread.run_sync(naming.log_if_missed, self.cache, self._digest)
        self._guess.saw(min(_FIRST_GUESS_BYTES, self.cache.max_bytes // 64))

    async def _identify(self) -> str | None:
        """Digest the files, the maps or the key, and a few samples as they come out today."""
        keys = self.blocks.keys(0)[: naming.SPOT_CHECKS]
        reading, runner = Reading(tolerance="any"), io_context().coroutines or CoroutineRunner()
        if self._awaited:
            values = await read_in_process(self.inner, keys, reading.context(len(keys)), runner)
            read = functools.partial(with_skips, values, self.inner, keys, reading)
        else:
            read = functools.partial(read_block, self.inner, keys, reading)
        identify = functools.partial(naming.identify, self.inner, self.key, read)
        names, samples = await runner.run_on_thread(identify)
        checked = [
            one for one in zip(keys, samples, strict=True) if not isinstance(one[1], Skipped)
        ]
        stored = [self._encoded(key, [one]) for key, one in checked]
        # What a second copy adds to a block is the sample's own size, without the header's.
        doubled = [self._encoded(key, [one, one]) for key, one in checked]
        self.row_bytes = [len(two) - len(one) for one, two in zip(stored, doubled, strict=True)]
        hasher = hashlib.sha256(repr(names).encode() + self.blocks.edges.tobytes())
        hasher.update(b"".join(stored))
        return None if names is None else hasher.hexdigest()[:32]

    def _encoded(self, key: int, copies: list[Any]) -> bytes:
        self._write(np.full(len(copies), key), copies, file := io.BytesIO())
        return file.getvalue()

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        reading = Reading(tolerance="any" if io_context().skips else "none")
        blocks = self.blocks.divide(as_indices(keys, len(self)))
        return hold_together([self.hold_block(block, reading) for block, _, _ in blocks])

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self._awaited:
            return await Node.prefetch(self, keys, context, runner)
        read = functools.partial(to_thread.run_sync, self._stored, as_indices(keys, len(self)))
        samples = await read_held(functools.partial(self.hold, keys), read)
        for at, sample in enumerate(samples):
            if isinstance(sample, Skipped):
                again = read_in_process(self.inner, keys[at : at + 1], context.pick([at]), runner)
                (samples[at],) = await again
        return samples

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        if self._awaited:
            assert context.batch.prefetched is not None
            yield from map(context.batch.prefetched.__getitem__, context.positions)
            return
        with in_bulk(keys):
            samples = self._stored(as_indices(keys, len(self)))
        for at, sample in enumerate(samples):
            if isinstance(sample, Skipped):
                sample = next(self.inner.read(keys[at : at + 1], context.pick([at])))
            yield sample

    def _stored(self, keys: Indices) -> list[Any]:
        samples: list[Any] = [Skipped("", False)] * len(keys)
        for block, places, rows in self.blocks.divide(keys):
            if block in self._failing:
                continue
            try:
                stored = SampleBlock.in_memory(self.entry(block, Reading()).view())
            except Exception as error:
                if is_final(error):
                    raise
                log_fallback("Computing a block failed, so its samples are read uncached.")
                self._failing.add(block)
                continue
            for place, sample in zip(places.tolist(), stored.samples(rows.tolist()), strict=True):
                samples[place] = sample
        return samples

    def entry(
        self,
        block: int,
        reading: Reading,
        read: Callable[[], list[Any]] | None = None,
        *,
        strict: bool = False,
    ) -> DecodedEntry:
        """Return a block's entry, which is made from ``read()`` if it is absent.

        The ``strict`` entry is for when the usual one records failures that this reading may
        not skip.
        """
        name = f"{self._digest}-{naming.KIND}-{block}"
        if self.varies:
            name += f"-{hashlib.sha256(repr(reading[:3]).encode()).hexdigest()[:16]}"
        if strict:
            name += f"-{reading.tolerance}"
        produce = functools.partial(self._produce, block, self._draws_of(reading), read)
        return DecodedEntry(self.cache, self._guess, name, "a block of cached samples", produce)

    def hold_block(
        self, block: int, reading: Reading, *, strict: bool = False
    ) -> AbstractAsyncContextManager[object]:
        """Have a block computed if it is absent, and keep it in the cache until exit."""
        entry = self.entry(block, reading, strict=strict)
        runner, rows = io_context().blocks, len(self.blocks.keys(block))
        if runner is not None and not (runner.local and runner.reaches(self)):
            runner = None
        if runner is None and not self._awaited:
            return _with_final_errors(entry.hold())
        tries = 0

        async def fill() -> bool:
            nonlocal tries
            keys, draws = self.blocks.keys(block), self._draws_of(reading)
            work = functools.partial(_try_to_fill, block, reading, strict)
            if runner is None:
                return await self._fill_here(keys, draws, work)
            runner.count(wanted=rows * ((tries := tries + 1) == 1))
            filled: bool = await runner.run(self, keys, draws, work)
            runner.count(done=rows * filled)
            return filled

        return _with_final_errors(entry.hold(fill))

    async def _fill_here(self, keys: Indices, reading: Reading, work: Callable[..., bool]) -> bool:
        runner = io_context().coroutines or CoroutineRunner()
        values = await read_in_process(self.inner, keys, reading.context(len(keys)), runner)
        samples = with_skips(values, self.inner, keys, reading)
        return await to_thread.run_sync(work, self, lambda: samples)

    def _draws_of(self, reading: Reading) -> Reading:
        return reading if self.varies else Reading(tolerance=reading.tolerance)

    def _produce(
        self, block: int, reading: Reading, read: Callable[[], list[Any]] | None, file: BinaryIO
    ) -> None:
        keys = self.blocks.keys(block)
        if read is None and self._awaited:
            raise LostEntryError(
                f"A block that coroutines gave is not in {self.cache!r}, and only the loader can "
                "make it. Use a cache that every worker can reach, and that holds a shuffle window."
            )
        self._write(keys, read() if read else read_block(self.inner, keys, reading), file)

    def _write(self, keys: Indices, samples: list[Any], file: BinaryIO) -> None:
        writer = BlockWriter(self.keeps)
        for key, sample in zip(keys.tolist(), samples, strict=True):
            try:
                writer.add(sample)
            except Exception as error:
                raise mark_final(blame(error, self.inner, key)) from None
        writer.write(file)


def _try_to_fill(
    block: int, reading: Reading, strict: bool, node: CacheNode, read: Callable[[], list[Any]]
) -> bool:
    return node.entry(block, reading, read, strict=strict).try_to_fill()


@contextlib.asynccontextmanager
async def _with_final_errors(hold: AbstractAsyncContextManager[object]) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(hold)
        except Exception as error:
            mark_final(error)
            raise
        yield
