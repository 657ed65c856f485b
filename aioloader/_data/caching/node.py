"""The node behind ``cache``, which ``pack`` also puts over maps that have none."""

import asyncio
import contextlib
import copy
import functools
import hashlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, BinaryIO

from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import DataError, log_fallback
from aioloader._base.layout import Layout
from aioloader._base.waiting import Once, hold_together
from aioloader._data.blocks import (
    UNSTORED_BLOCK_ROWS,
    BlockOwner,
    BlockStage,
    Reading,
    RowBlocks,
    Skipped,
    block_stage,
    read_block,
    run_block,
)
from aioloader._data.caching.block import SampleBlock
from aioloader._data.caching.freshness import CONTESTED, DOUBTED, DROPPED, Doubt, Place
from aioloader._data.caching.inputs import without_readers
from aioloader._data.caching.naming import Naming
from aioloader._data.caching.probes import Verdict
from aioloader._data.caching.store import (
    BlockEntry,
    BlockStore,
    Notes,
    Read,
    StoreOptions,
    verdict_after,
)
from aioloader._data.caching.watching import MapWatch
from aioloader._data.display import keywords_text, location_text
from aioloader._data.files import encryption_keys
from aioloader._data.keys import CURRENT_BATCH, Keys, SampleContext, as_indices, in_bulk, pick
from aioloader._data.node import Identity, Node
from aioloader._data.reading import is_final, mark_final, read_in_process
from aioloader._storage.cache.api import Cache, TemporaryCache, as_cache
from aioloader._storage.cache.decoded import DecodedEntry, LostEntryError, SizeGuess, read_held
from aioloader._storage.scheduler import current_scheduler, filling_an_entry

_UNSTORED_WINDOW_BLOCKS = 128
_FIRST_GUESS_BYTES = 1 << 20
_PAUSE_SECONDS = 0.05
_TOLERANT = Reading(tolerance="any")


def cached(inner: Node, cache: Cache | str | os.PathLike[str] | None, key: str | None) -> Node:
    """Return the node behind ``Dataset.cache``."""
    if inner.traits.random_maps:
        raise ValueError("cache() would freeze the draws of the random_map before it. Swap them.")
    if not inner.is_sized:
        raise TypeError("cache() needs a dataset with __len__.")
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be text, not {key!r}.")
    if cache is not None:
        return CacheNode(inner, as_cache(cache), key, shared=True)
    cache = TemporaryCache()
    cache.max_bytes = sys.maxsize  # It keeps to half of the free disk.
    return CacheNode(inner, cache, shared=False)


class CacheNode(BlockOwner):
    """The samples of the node below, computed once a block and then read from a cache entry.

    A block is computed by a worker when it is first held, or else by whoever reads it first.
    A sample that failed is stored as such only by a loader that skips, and is read from the node
    below whenever it is asked for, so no failure outlives its cause.

    A stored block is checked when a pass first holds it, or else by its reader.

    With a ``quota``, only the first blocks are stored, and later rows are read from the node below.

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
        self.row_bytes: Sequence[int] = ()
        """The stored sizes of the samples that were computed at open."""
        self.quota: int | None = None
        """The bytes that its blocks may take, if a shuffle by row could not bear their eviction."""
        self._blocks_in_quota: int | None = None
        self._awaited = inner.traits.is_async
        self._guess = SizeGuess()
        self._failing: set[int] = set()
        self._looked_at: set[Place] = set()
        self._opened, self._used, self._was_indexed = Once(), Once(), False

    def describe(self) -> str:
        folder = location_text(self.cache.path) if self.shared else ""
        arguments = (folder + keywords_text({"key": self.key})).removeprefix(", ")
        return f"{self.inner.describe()}.cache({arguments})"

    def identity(self) -> Identity:
        return Identity() if self.key is None else Identity(step=("key", self.key))

    async def open(self) -> None:
        was_open = self._opened.done
        await self._opened.run(self._open)
        if io_context().loader is None:
            return
        # A loader opens its dataset at the start of every pass.
        self._looked_at = set()
        self._store.freshness.cells[DROPPED] = 0
        is_first = not self._used.done
        if was_open:
            notice = functools.partial(to_thread.run_sync, self._notice_changes, is_first)
            await (self._used.run(notice) if is_first else notice())
        self._used.done = True

    @property
    def is_open(self) -> bool:
        return self._opened.done

    @property
    def has_dropped(self) -> bool:
        """Whether a check has dropped the stored blocks in this pass."""
        return bool(self._store.freshness.cells[DROPPED])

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
        options, keys = self._options(), encryption_keys(self.inner)
        notes = replace(options.notes(), keys=keys)
        if self.shared and layout.rows:
            self._name = await Naming.shared(self.inner, self._layout, self.cache, self.key, notes)
        else:
            self._name = Naming(await to_thread.run_sync(RowBlocks, self._layout))
        self.blocks, self.row_bytes = self._name.blocks, self._name.row_bytes
        self._watch = await to_thread.run_sync(MapWatch, self.inner)
        self._store = await to_thread.run_sync(
            BlockStore,
            self.inner,
            self.cache,
            options,
            self.blocks,
            self._name.digest,
            self._watch,
            notes,
        )
        self._guess.saw(min(_FIRST_GUESS_BYTES, self.cache.max_bytes // 64))

    def _options(self) -> StoreOptions:
        batched = self.inner.traits.maps_in_bulk
        has_key = self.key is not None
        return StoreOptions(self.shared, has_key, self.keeps, self.varies, self._awaited, batched)

    def _notice_changes(self, may_rename: bool) -> None:
        """Follow a setting that the script has changed since the maps were last looked at.

        At first use, the entries take the names of the new setting. After that, most changes are
        to things that the maps merely refer to, so the entries are only checked again.
        """
        changed, freshness = self._watch.saw_a_change(self.inner), self._store.freshness
        is_unsure = changed or freshness.cells[DOUBTED] or not self._watch.has_run
        if may_rename and is_unsure and self._name.follow_maps(self.inner):
            freshness.cells[DOUBTED] = 0
        elif changed and not self._awaited:
            freshness.forget()
            freshness.cells[DOUBTED], freshness.cells[DROPPED] = 1, 0

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if self.quota is not None and self._blocks_in_quota is None:
            return self._measure_and_hold(keys)
        reading = Reading(tolerance="any" if io_context().skips else "none")
        holds, uncached = [], []
        for block, places, _ in self.blocks.divide(as_indices(keys, len(self))):
            if self._is_over_quota(block):
                uncached += places.tolist()
            else:
                holds.append(self.hold_block(block, reading))
        if uncached and self.inner.traits.is_stored:
            holds.append(self.inner.hold(pick(keys, uncached)))
        return hold_together(holds)

    @contextlib.asynccontextmanager
    async def _measure_and_hold(self, keys: Keys) -> AsyncIterator[None]:
        def hold_measured() -> AbstractAsyncContextManager[object]:
            return hold_together([self.hold_block(one, _TOLERANT) for one in self._to_measure()])

        await read_held(
            hold_measured, functools.partial(to_thread.run_sync, self._is_over_quota, 0)
        )
        async with self.hold(keys):
            yield

    def _to_measure(self) -> set[int]:
        """Return blocks from all over the data, which may be sorted by size."""
        return {0, len(self.blocks) // 2, len(self.blocks) - 1}

    def _is_over_quota(self, block: int) -> bool:
        """Judge by the sizes of a few fixed blocks, so that all processes agree. It blocks once."""
        if self.quota is None:
            return False
        if self._blocks_in_quota is None:
            row_bytes = max(
                len(self.entry(one, _TOLERANT).view()) / len(self.blocks.keys(one))
                for one in self._to_measure()
            )
            self._blocks_in_quota = int((self.blocks.edges[1:] * row_bytes <= self.quota).sum())
        return block >= self._blocks_in_quota

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self._awaited:
            return await Node.prefetch(self, keys, context, runner)
        read = functools.partial(to_thread.run_sync, self._stored, as_indices(keys, len(self)))
        samples = await read_held(functools.partial(self.hold, keys), read)
        if absent := [at for at, sample in enumerate(samples) if isinstance(sample, Skipped)]:
            read_now = read_in_process(self.inner, pick(keys, absent), context.pick(absent), runner)
            for at, sample in zip(absent, await read_now, strict=True):
                samples[at] = sample
        return samples

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        if self._awaited:
            assert context.batch.prefetched is not None
            yield from map(context.batch.prefetched.__getitem__, context.positions)
            return
        if CURRENT_BATCH.get(None) is None and self._watch.may_look_again():
            self._notice_changes(may_rename=not self._was_indexed and not self._used.done)
            self._was_indexed = True
        with in_bulk(keys):
            samples = self._stored(as_indices(keys, len(self)))
        if absent := [at for at, sample in enumerate(samples) if isinstance(sample, Skipped)]:
            uncached = self.inner.read(pick(keys, absent), context.pick(absent))
        for sample in samples:
            yield next(uncached) if isinstance(sample, Skipped) else sample

    def _stored(self, keys: Indices) -> list[Any]:
        samples: list[Any] = [Skipped("", False)] * len(keys)
        for block, places, rows in self.blocks.divide(keys):
            try:
                if block in self._failing or self._is_over_quota(block):
                    continue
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
        read: Read | None = None,
        *,
        strict: bool = False,
        notes: Notes | None = None,
    ) -> BlockEntry:
        """Return a block's entry, which is made from ``read()`` if it is absent.

        The ``strict`` entry is for when the usual one records failures that this reading may
        not skip.
        """
        name = self._name(block)
        if self._store.freshness.cells[CONTESTED]:
            name += f"-{self.token[:16]}"
        if self.varies:
            name += f"-{hashlib.sha256(repr(reading[:3]).encode()).hexdigest()[:16]}"
        if strict:
            name += f"-{reading.tolerance}"
        place, draws = Place(block, strict, name), self._draws_of(reading)
        produce = functools.partial(self._produce, place, draws, read, notes)
        stored = DecodedEntry(self.cache, self._guess, name, "a block of cached samples", produce)
        return BlockEntry(stored, place, self._store, self.inner, draws)

    def hold_block(
        self, block: int, reading: Reading, *, strict: bool = False
    ) -> AbstractAsyncContextManager[object]:
        """Have a block computed if it is absent or stale, and keep it in the cache until exit."""
        entry, runner = self.entry(block, reading, strict=strict), block_stage()
        if runner is not None and not (runner.local and runner.reaches(self)):
            runner = None
        tries = 0

        async def fill() -> bool:
            nonlocal tries
            keys = self.blocks.keys(block)
            if runner is not None:
                runner.count(wanted=len(keys) * ((tries := tries + 1) == 1))
            filled = await self._fill(entry.place, keys, reading)
            if runner is not None:
                runner.count(done=len(keys) * filled)
            return filled

        delegate = None if runner is None and not self._awaited else fill
        check = functools.partial(self._check, entry, runner, delegate)
        return _checked(entry.stored.hold(delegate), check)

    async def _fill(self, place: Place, keys: Indices, reading: Reading) -> bool:
        """Have a block computed and stored. Return false if another process is at it."""
        store, draws = self._store, self._draws_of(reading)
        if not self._awaited:
            work = functools.partial(_fill, place, reading, None)
            return (await run_block(self, keys, draws, work)).value
        coroutines = io_context().coroutines or CoroutineRunner()
        if store.repeat_test is not None and self._watch.may_draw:
            await store.repeat_test.of_coroutines(self.inner, keys, coroutines)
        notes = store.options.notes()
        notes.contents = await to_thread.run_sync(store.contents, self.inner, place.block)
        work = functools.partial(_fill, place, reading, notes)
        with notes.taken():  # The work is sent on once the coroutines have added to these.
            return (await run_block(self, keys, draws, work, writes_here=True)).value

    async def _check(
        self,
        entry: BlockEntry,
        runner: BlockStage | None,
        fill: Callable[[], Awaitable[bool]] | None,
    ) -> None:
        """Check a held entry, once a pass. Whatever is left undone here, its reader does."""
        store, place = self._store, entry.place
        if place in self._looked_at or not store.freshness.has_doubts or self.varies:
            return
        with current_scheduler() as scheduler, filling_an_entry():
            async with scheduler.single_flight(f"checking {place} for {self.token}"):
                if place in self._looked_at:
                    return
                found = await to_thread.run_sync(store.look, self.inner, place)
                if isinstance(doubt := found, Doubt) and runner is not None:
                    verdict = await self._judge(doubt, entry.reading)
                    found = await to_thread.run_sync(store.freshness.conclude, doubt, verdict)
                while not found and fill is not None and not await fill():
                    await asyncio.sleep(_PAUSE_SECONDS)  # Another process is writing it.
                self._looked_at.add(place)

    async def _judge(self, doubt: Doubt, reading: Reading) -> Verdict:
        """Have a worker compute a doubted entry's samples again."""
        owner = self
        if doubt.inputs:  # The runner would download the rows that it is asked for.
            owner = copy.copy(self)
            owner.parts = (without_readers(self.inner),)
        work = functools.partial(_judge, doubt, reading)
        try:
            return (await run_block(owner, self._store.keys_of(doubt), reading, work)).value
        except OSError as error:
            return verdict_after(error)

    def _draws_of(self, reading: Reading) -> Reading:
        return reading if self.varies else Reading(tolerance=reading.tolerance)

    def _produce(
        self, place: Place, reading: Reading, read: Read | None, notes: Notes | None, file: BinaryIO
    ) -> None:
        if read is None and self._awaited:
            raise LostEntryError(
                f"A block that coroutines gave is not in {self.cache!r}, and only the loader can "
                "make it. Use a cache that every worker can reach, and that holds a shuffle window."
            )
        keys = self.blocks.keys(place.block)
        read = read or functools.partial(read_block, self.inner, keys, reading)
        notes = notes or self._store.options.notes()
        self._store.produce(self.inner, place, reading, read, notes, file)


def _fill(place: Place, reading: Reading, notes: Notes | None, node: CacheNode, read: Read) -> bool:
    entry = node.entry(place.block, reading, read, strict=place.strict, notes=notes)
    return entry.stored.try_to_fill()


def _judge(doubt: Doubt, reading: Reading, node: CacheNode, read: Read) -> Verdict:
    return node._store.judge(node.inner, doubt, reading, read)


@contextlib.asynccontextmanager
async def _checked(
    hold: AbstractAsyncContextManager[object], check: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(hold)
            await check()
        except Exception as error:
            mark_final(error)
            raise
        yield
