"""The ``cache`` step on indexed data, whose samples are computed and stored a block at a time."""

import abc
import asyncio
import contextlib
import copy
import functools
import hashlib
import itertools
import sys
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast, get_args

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices, edges_of, grouped
from aioloader._base.context import io_context, io_stats
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import DataError, is_final, log_fallback, mark_final
from aioloader._base.layout import Layout
from aioloader._base.waiting import Once, hold_together, task_group
from aioloader._blocks import Measured, Skipped, codec
from aioloader._blocks.documents import (
    Columns,
    Cut,
    Pieces,
    check_nothing_stored_is_lost,
    cut_blocks,
    measure_block,
)
from aioloader._blocks.entry import SampleBlock
from aioloader._blocks.rows import JoinedValues, StoredRows, samples_in, stored_rows
from aioloader._blocks.store import (
    BlockStore,
    Doubt,
    Notes,
    Place,
    Read,
    StoreOptions,
    Verdict,
    verdict_after,
)
from aioloader._blocks.watching import MapWatch
from aioloader._collate.tree import Ragged, Values, interleave
from aioloader._data.blocks import (
    TOLERANT,
    UNSTORED_BLOCK_ROWS,
    BlockOwner,
    Reading,
    RowBlocks,
    Tolerance,
    block_stage,
    read_block,
    run_block,
    users_code,
)
from aioloader._data.cache_names import MapsName, Naming, contents_of, leaves
from aioloader._data.display import keywords_text, location_text
from aioloader._data.files import encryption_keys
from aioloader._data.keys import CURRENT_BATCH, Keys, SampleContext, as_indices, in_bulk, pick
from aioloader._data.node import Identity, Node, Prefetched
from aioloader._data.reading import blame, read_in_process
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.decoded import LostEntryError, read_held
from aioloader._storage.scheduler import count_fetch, current_scheduler, filling_an_entry

_UNSTORED_WINDOW_BLOCKS = 128
_PAUSE_SECONDS = 0.05
_MOST_BLOCKS_REMEMBERED = 1024
_MOST_READINGS_REMEMBERED = 4
_MOST_CHECKED_AT_OPEN = 1024
"""With more blocks than this, an epoch is long beside the start of the workers."""
_UNBOUNDED_BYTES = 1 << 60
_ROOMY_BYTES = 256 << 20
"""In a cache of this size, a block that has just been used is safe for a while without a pin."""
_MOST_BYTES_A_SECOND = 2 << 30
"""Nothing fills a cache faster than this, which says for how long."""
_FEW_ROWS = 4
"""So few rows are read quicker one by one."""
_STACKED = {bool: np.bool_, int: np.int64, float: np.float64}
_ALWAYS_KEPT_INPUT_BYTES = 64 << 10
_WITHOUT_DRAWS = {one: Reading(tolerance=one) for one in get_args(Tolerance)}
NOT_STORED = Skipped("", repeatable=False)
"""Stands for a sample that must be read from the node below."""


def cache_nodes(nodes: Iterable[Node]) -> "list[CacheNode]":
    """Return those of the nodes that store indexed samples, each once."""
    return [node for node in dict.fromkeys(nodes) if isinstance(node, CacheNode)]


def is_a_cache(node: Node) -> bool:
    return isinstance(node, CacheStep)


class CacheStep(BlockOwner):
    """What ``cache`` is on any kind of data: a store, and a watch on the maps below it."""

    def __init__(
        self, inner: Node, cache: Cache, key: str | None, *, shared: bool, **traits: bool
    ) -> None:
        traits |= {"needs_workers": True, "reads_in_bulk": True}
        traits["shares_cache"] = shared or inner.traits.shares_cache
        super().__init__(inner, is_cached=True, **{"gathers": False} | traits)
        self.cache, self.key = cache, key
        self.shared = shared
        """Whether the user gave a folder, in which other runs and ranks find the samples."""
        self.options = StoreOptions(
            shared, key is not None, inner.traits.is_async, inner.traits.maps_in_bulk
        )
        self._opened, self._used_by_loader = Once(), Once()

    def describe(self) -> str:
        folder = location_text(self.cache.path) if self.shared else ""
        arguments = (folder + keywords_text({"key": self.key})).removeprefix(", ")
        return f"{self.inner.describe()}.cache({arguments})"

    def identity(self) -> Identity:
        return Identity() if self.key is None else Identity(step=("key", self.key))

    def around(self, step: Callable[[Node], Node]) -> Node:
        return self  # What is below is cached already.

    async def open(self) -> None:
        was_open = self._opened.done
        await self._opened.run(self._open)
        if io_context().loader is None:
            return
        # A loader opens its dataset at the start of every pass.
        self._begin_pass()
        self.store.begin_pass()
        if was_open and self._used_by_loader.done:
            await to_thread.run_sync(self._notice_changes, False)
        elif was_open:
            notice = functools.partial(to_thread.run_sync, self._notice_changes, True)
            await self._used_by_loader.run(notice)
        self._used_by_loader.done = True

    @property
    def is_open(self) -> bool:
        return self._opened.done

    @abc.abstractmethod
    async def _open(self) -> None:
        """Open the node below and name its maps, and then call ``_open_store``."""

    async def _open_store(self, maps: MapsName, notes: Notes, slots: int) -> None:
        def new_store() -> BlockStore:
            self.cache._settle()  # Forked workers must agree on the folder.
            watch, digest = MapWatch(users_code(self.inner)), maps.digest
            return BlockStore(self.cache, self.options, watch, notes, digest=digest, slots=slots)

        self._maps = maps
        self.store = await to_thread.run_sync(new_store)

    def _begin_pass(self) -> None:
        """Forget what holds for only one pass."""

    def _notice_changes(self, may_rename: bool) -> None:
        """Follow a setting that the script has changed since the maps were last looked at.

        At first use, the entries take the names of the new setting. After that, most changes are
        to things that the maps merely refer to, so the entries are only checked again.
        """
        store = self.store
        changed = store.watch.saw_a_change(users_code(self.inner))
        is_unsure = changed or store.is_doubted or not store.watch.has_run
        if may_rename and is_unsure and self._maps.follow(self.inner):
            store.note_new_names()
        elif changed and not self.options.awaited:
            store.doubt_all()


class CacheNode(CacheStep):
    """The samples of the node below, computed once a block and then read from a cache entry.

    A worker computes a block when it is first held, and otherwise whoever reads it first does. A
    stored block is likewise checked when a pass first holds it, or else by its reader.

    A sample that failed is stored as such only by a loader that skips, and is read from the node
    below whenever it is asked for, so no failure outlives its cause.
    """

    def __init__(self, inner: Node, cache: Cache, key: str | None = None, *, shared: bool) -> None:
        gathers = not inner.traits.is_async
        super().__init__(inner, cache, key, shared=shared, is_stored=True, gathers=gathers)
        self._gathers = gathers
        self.row_bytes: Sequence[int] = ()
        """The stored sizes of the samples that were computed at open."""
        self.quota: int | None = None
        """The bytes that its blocks may take, if a shuffle by row could not bear their eviction.

        Only the first blocks are then stored, and later rows are read from the node below.
        """
        self._blocks_in_quota: int | None = None
        self._failing: set[int] = set()
        self._checked_in_pass: set[Place] = set()
        self.measured_in_pass: dict[object, dict[int, Measured]] = {}
        """The lengths that ``pack`` has lately taken from its blocks."""
        self._safe: dict[object, set[int]] = {}
        """The blocks that were found stored and right since ``_safe_since``, by their draws."""
        self._safe_since = 0.0
        self._safe_changes = 0
        """The store's ``changes`` at that time."""
        self._made_at: dict[str, float] = {}
        """When this pass last had each entry made."""
        self._was_indexed = self._is_whole = False

    def token_source(self) -> "CachedTokens":
        return CachedTokens(self)

    # Opening.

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
        layout = await to_thread.run_sync(self.inner.layout)
        if not layout.block_bytes and len(layout.file_rows) == 1:
            blocks = Layout.uniform(layout.rows, UNSTORED_BLOCK_ROWS).block_rows
            layout = replace(layout, block_rows=blocks, window=_UNSTORED_WINDOW_BLOCKS)
        # The reader's cache sees each block once, so no order can thrash that one.
        self._layout = replace(layout, costly=True, cache_bytes=sys.maxsize)
        notes = replace(self.options.notes(), keys=encryption_keys(self.inner))
        if self.shared and layout.rows:
            self._name = await Naming.shared(self.inner, self._layout, self.cache, self.key, notes)
        else:
            self._name = Naming(await to_thread.run_sync(self._private_blocks), MapsName())
        self.blocks, self.row_bytes = self._name.blocks, self._name.row_bytes
        slots = 2 * len(self.blocks)  # Each block may also have a strict entry.
        await self._open_store(self._name.maps, notes, slots)

    def _private_blocks(self) -> RowBlocks:
        """Divide the rows into entries that no other run will look for. It blocks."""
        return RowBlocks(self._layout)

    async def open(self) -> None:
        await super().open()
        if io_context().loader is not None:
            self._is_whole = self._may_be_whole() and await to_thread.run_sync(self._check_all)

    def has_block_work_left(self) -> bool:
        return not self._is_whole

    def _may_be_whole(self) -> bool:
        """Tell whether this run has met every block, and has no reason to compute one again."""
        if self.needs_pins or self.options.varies or self.quota is not None:
            return False
        return len(self.blocks) <= _MOST_CHECKED_AT_OPEN and self.store.knows(len(self.blocks))

    def _check_all(self) -> bool:
        """Tell whether every sample is stored, and may be served with no map run."""
        began, changes, numbers = time.monotonic(), self.store.changes, range(len(self.blocks))
        # Marking an entry as used makes its readers compare its checksums again.
        may_be_evicted = self.shared and self.cache.max_bytes < _UNBOUNDED_BYTES
        for number in numbers:
            block = self.block(number, Reading())
            if may_be_evicted and not self.store.is_stored(block.place):
                return False
            if not self.store.is_sound(block.place, block):
                return False
            stored = self.store.view_checked(block.place.name, self.store.stamp_of(block.place))
            if stored is None or stored.header.failures:
                return False
        self._safe, self._safe_since, self._safe_changes = {None: set(numbers)}, began, changes
        return True

    def _begin_pass(self) -> None:
        self._checked_in_pass, self.measured_in_pass, self._made_at = set(), {}, {}

    # Reading samples.

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if self.quota is not None and self._blocks_in_quota is None:
            return self._measure_and_hold(keys)
        reading = TOLERANT if io_context().skips else Reading()
        numbers, owners, _ = self.blocks.locate(as_indices(keys, len(self)))
        stored = self._within_quota(numbers)
        holds = self.holds(stored, reading)
        if len(stored) < len(numbers) and self.inner.traits.is_stored:
            uncached = np.flatnonzero(owners >= len(stored)).tolist()
            holds.append(self.inner.hold(pick(keys, uncached)))
        return hold_together(holds)

    @property
    def needs_pins(self) -> bool:
        """Whether blocks might be evicted while they are in use, or no reader could make them."""
        return self.options.awaited or self.cache.max_bytes < _ROOMY_BYTES

    def holds(
        self, numbers: list[int], reading: Reading
    ) -> list[AbstractAsyncContextManager[object]]:
        """Return what has these blocks computed where need be, and keeps them until exit."""
        if self.needs_pins:
            return [self.block(number, reading).hold() for number in numbers]
        if self._known_as_safe(reading).issuperset(numbers):
            return []
        return [_checked(contextlib.nullcontext(), lambda: self.store_all(numbers, reading))]

    async def store_all(self, numbers: list[int], reading: Reading) -> None:
        """Have these blocks computed if they are absent or stale, and leave them unpinned.

        A pin for each block of each batch would cost far more than building the batch. A roomy
        cache evicts what was used longest ago. If a block goes all the same, a worker makes it.
        """
        now, safe = time.monotonic(), self._known_as_safe(reading)
        if safe.issuperset(numbers):
            return
        due = [self.block(number, reading) for number in numbers if number not in safe]
        stored = await to_thread.run_sync(lambda: [self.store.is_stored(one.place) for one in due])
        io_stats().cache_hits += sum(stored)
        absent = [block for block, found in zip(due, stored, strict=True) if not found]
        await _for_all([functools.partial(block.make, now) for block in absent])
        if self.store.checks:
            sound = await to_thread.run_sync(
                lambda: [self.store.is_sound(one.place, one) for one in due]
            )
            await _for_all([one.settle for one, good in zip(due, sound, strict=True) if not good])
        safe.update(numbers)

    def _known_as_safe(self, reading: Reading) -> set[int]:
        """Return the blocks that were found right too lately to have been evicted."""
        now, changes = time.monotonic(), self.store.changes
        is_written_to = self.shared or not self._is_whole
        is_old = now - self._safe_since > self.cache.max_bytes / _MOST_BYTES_A_SECOND
        if changes != self._safe_changes or (is_written_to and is_old):
            self._safe, self._safe_since, self._safe_changes = {}, now, changes
        draws = (reading.seed, reading.epoch, reading.salt) if self.options.varies else None
        return self._safe.setdefault(draws, set())

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        if not self.options.awaited:
            return await Node.prefetch(self, keys, context, runner)
        read = functools.partial(to_thread.run_sync, self._stored, as_indices(keys, len(self)))
        samples = await read_held(functools.partial(self.hold, keys), read)
        absent = places_of_skipped(samples)
        if absent:
            read_now = read_in_process(self.inner, pick(keys, absent), context.pick(absent), runner)
            for at, sample in zip(absent, await read_now, strict=True):
                samples[at] = sample
        return samples

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        if self.options.awaited:
            assert context.batch.prefetched is not None
            yield from map(context.batch.prefetched.__getitem__, context.positions)
            return
        is_outside_a_loader = CURRENT_BATCH.get(None) is None
        if is_outside_a_loader and self.store.watch.may_look_again():
            self._notice_changes(may_rename=not self._was_indexed and not self._used_by_loader.done)
            self._was_indexed = True
        with in_bulk(keys):
            samples = self._stored(as_indices(keys, len(self)))
        absent = places_of_skipped(samples)
        if not absent:
            yield from samples
            return
        uncached = self.inner.read(pick(keys, absent), context.pick(absent))
        for sample in samples:
            yield next(uncached) if isinstance(sample, Skipped) else sample

    def _stored(self, keys: Indices) -> list[Any]:
        """Return these samples, with a ``Skipped`` for each that must be read from below."""
        return self.store.reading(functools.partial(self._read_stored, keys))

    def _read_stored(self, keys: Indices) -> list[Any]:
        numbers, owners, rows = self.blocks.locate(keys)
        blocks = self._views(numbers)
        if len(blocks) == len(numbers) and len(keys) > _FEW_ROWS:
            return samples_in(list(blocks.values()), owners, rows)
        samples: list[Any] = [NOT_STORED] * len(keys)
        for owner, places in grouped(owners):
            if numbers[owner] in blocks:
                found = blocks[numbers[owner]].samples(rows[places].tolist())
                for place, sample in zip(places.tolist(), found, strict=True):
                    samples[place] = sample
        return samples

    def _views(self, numbers: list[int]) -> dict[int, SampleBlock]:
        """Return those of these blocks that are stored or can be."""

        def view(number: int) -> tuple[Place, SampleBlock]:
            block = self.block(number, Reading())
            try:
                return block.place, block.view()
            except Exception as error:
                if not is_final(error):
                    self._failing.add(number)
                raise

        while True:
            try:
                stored = self._within_quota(numbers)
            except Exception as error:
                if is_final(error):
                    raise
                log_fallback("Measuring blocks failed, so the samples are read uncached.")
                return {}
            stored = [number for number in stored if number not in self._failing]
            try:
                return dict(zip(stored, self.store.views(stored, None, view), strict=True))
            except Exception as error:
                if is_final(error) or self._failing.isdisjoint(stored):
                    raise
                log_fallback("Computing a block failed, so its samples are read uncached.")

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        if not self._gathers:
            return None
        return self.store.reading(functools.partial(self._gather, keys, allocate))

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        numbers, owners, rows = self.blocks.locate(as_indices(keys, len(self)))
        blocks = list(self._views(numbers).values())
        if len(blocks) < len(numbers) or any(block.header.failures for block in blocks):
            return None
        places, alike = zip(*stored_rows(blocks, owners, rows), strict=True)
        if len(alike) == 1:
            batch = _batch_of(alike[0], allocate)
        else:
            batch = interleave([_batch_of(one, np.empty) for one in alike], places, allocate)
        self._gathers = batch is not None  # A failed try costs as much as reading the samples.
        return batch

    # The quota.

    @contextlib.asynccontextmanager
    async def _measure_and_hold(self, keys: Keys) -> AsyncIterator[None]:
        def hold_measured() -> AbstractAsyncContextManager[object]:
            return hold_together([block.hold() for block in self._blocks_to_measure()])

        measure = functools.partial(to_thread.run_sync, self._within_quota, [])
        await read_held(hold_measured, measure)
        async with self.hold(keys):
            yield

    def _blocks_to_measure(self) -> "list[CachedBlock]":
        """Return blocks from all over the data, which may be sorted by size."""
        numbers = {0, len(self.blocks) // 2, len(self.blocks) - 1}
        return [self.block(number, TOLERANT) for number in numbers]

    def _within_quota(self, numbers: list[int]) -> list[int]:
        """Judge by the sizes of a few fixed blocks, so that all processes agree. It blocks once."""
        if self.quota is None:
            return numbers
        if self._blocks_in_quota is None:
            row_bytes = max(one.view().nbytes / one.rows for one in self._blocks_to_measure())
            self._blocks_in_quota = int((self.blocks.edges[1:] * row_bytes <= self.quota).sum())
        return [number for number in numbers if number < self._blocks_in_quota]

    # Single blocks, and what the cache that ``pack`` adds does differently with them.

    def block(self, number: int, reading: Reading, *, strict: bool = False) -> "CachedBlock":
        """Return one block as a reading sees it.

        The ``strict`` entry is for when the usual one records failures that this reading may
        not skip.
        """
        name = self._name(number)
        if self.store.is_contested:
            name += f"-{self.token[:16]}"
        if self.options.varies:
            name += f"-{_digest_of_draws(reading.seed, reading.epoch, reading.salt)}"
        else:  # All epochs and seeds share one entry, so none of them may bear on it.
            reading = _WITHOUT_DRAWS[reading.tolerance]
        if strict:
            name += f"-{reading.tolerance}"
            if reading.tolerance == "any":  # A failure that may pass must not reach a later run.
                name += f"-{self.token[:16]}"
        return CachedBlock(self, Place(name, number, 2 * number + strict), reading)

    def accept(self, block: "CachedBlock", samples: list[Any], read: Read, *, drew: bool) -> None:
        """Raise if samples that ``read`` has just given may not be kept. It blocks."""

    async def before_awaiting(self, block: "CachedBlock") -> None:
        """Raise if the coroutines that are about to give a block must not be cached."""


@functools.lru_cache(256)
def _digest_of_draws(seed: int, epoch: int, salt: int) -> str:
    return hashlib.sha256(repr((seed, epoch, salt)).encode()).hexdigest()[:16]


async def _for_all(calls: Sequence[Callable[[], Coroutine[Any, Any, None]]]) -> None:
    async with task_group() as group:
        for call in calls:
            group.start_soon(call)


def _batch_of(stored: StoredRows, allocate: Allocate) -> dict[str, Any] | None:
    """Return some rows as a gathered batch, if they are dicts that have the same names."""
    fields = stored.fields() or {}
    return {name: _column_of(values, allocate) for name, values in fields.items()} or None


def _column_of(values: JoinedValues | Sequence[Any], allocate: Allocate) -> Any:
    if isinstance(values, JoinedValues):
        joined, lengths, tag = values
        if tag != codec.ARRAY or not joined.dtype.isnative:
            return Values(values.each(), is_final=False)
        if (lengths != lengths[0]).any():
            return Ragged(joined, edges_of(lengths))
        column = allocate((len(lengths), int(lengths[0]), *joined.shape[1:]), joined.dtype)
        column[...] = joined.reshape(column.shape)
        return column
    kind, *others = set(map(type, values))
    if not others and kind in _STACKED:
        with contextlib.suppress(OverflowError):
            return np.array(values, _STACKED[kind])
    return Values(list(values), is_final=not others and kind in (str, bytes))


def places_of_skipped(samples: list[Any]) -> list[int]:
    if Skipped not in set(map(type, samples)):
        return []
    return [at for at, sample in enumerate(samples) if isinstance(sample, Skipped)]


@dataclass(slots=True)
class CachedBlock:
    """One block of a ``CacheNode``, and the ``BlockSource`` from which the store makes it.

    ``hold`` runs on the loader's loop. The other methods block.
    """

    node: CacheNode
    place: Place
    reading: Reading

    @property
    def keys(self) -> Indices:
        return self.node.blocks.keys(self.place.number)

    def view(self) -> SampleBlock:
        """Return the stored block for one batch. It is made first if it is absent or stale."""
        return self.node.store.view(self.place, self)

    def hold(self) -> AbstractAsyncContextManager[object]:
        """Have the block computed if it is absent or stale, and keep it in the cache until exit."""
        node, fill = self.node, self._counted_fill()
        has_workers = self._has_workers()
        # With no delegate, the cache makes the entry on a thread, which cannot await.
        delegate = fill if has_workers or node.options.awaited else None
        held = node.store.entry(self.place, self).hold(delegate)
        return _checked(held, functools.partial(self._check, delegate, has_workers))

    async def make(self, absent_at: float) -> None:
        """Have a block computed that was absent at this time, with no pin of this process's."""
        node, name = self.node, self.place.name
        if not self._has_workers():
            await self.settle()
            return
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"making {name} for {node.token}"):
                if node._made_at.get(name, 0) > absent_at:  # Another hold has made it since.
                    return
                fill = self._counted_fill()
                while not await fill():
                    await asyncio.sleep(_PAUSE_SECONDS)  # Another process is writing it.
                count_fetch(node.cache, name)
                node._made_at[name] = time.monotonic()

    def _has_workers(self) -> bool:
        stage = block_stage()
        return stage is not None and stage.local and stage.reaches(self.node)

    def _counted_fill(self) -> Callable[[], Awaitable[bool]]:
        """Return ``_fill``, with the block counted once in the progress bar."""
        stage, is_counted = block_stage(), False

        async def fill() -> bool:
            nonlocal is_counted
            if stage is not None and not is_counted:
                stage.count(wanted=self.rows)
                is_counted = True
            filled = await self._fill()
            if stage is not None and filled:
                stage.count(done=self.rows)
            return filled

        return fill

    async def settle(self) -> None:
        """Have the block computed if it is absent or stale."""
        async with self.hold():
            pass

    async def _fill(self) -> bool:
        """Have the block computed and stored. Return false if another process is at it."""
        node = self.node
        if not node.options.awaited:
            work = functools.partial(_fill_entry, self.place, self.reading, None)
            return (await run_block(node, self.keys, self.reading, work)).value
        await node.before_awaiting(self)
        notes = node.options.notes()
        if node.shared:
            notes.contents = await to_thread.run_sync(self.contents)
        work = functools.partial(_fill_entry, self.place, self.reading, notes)
        with notes.taken():  # The work is sent on once the coroutines have added to these.
            return (await run_block(node, self.keys, self.reading, work, writes_here=True)).value

    async def _check(self, fill: Callable[[], Awaitable[bool]] | None, has_workers: bool) -> None:
        """Check a held entry, once a pass. Whatever is left undone here, its reader does."""
        store, place, checked = self.node.store, self.place, self.node._checked_in_pass
        if place in checked or not store.checks:
            return
        with current_scheduler() as scheduler, filling_an_entry():
            async with scheduler.single_flight(f"checking {place.name} for {self.node.token}"):
                if place in checked:
                    return
                found = await to_thread.run_sync(store.look, place, self)
                if isinstance(found, Doubt) and has_workers:
                    verdict = await self._judge(found)
                    found = await to_thread.run_sync(store.conclude, found, verdict)
                if found is False and fill is not None:
                    while not await fill():
                        await asyncio.sleep(_PAUSE_SECONDS)  # Another process is writing it.
                checked.add(place)

    async def _judge(self, doubt: Doubt) -> Verdict:
        """Have a worker compute a doubted entry's probes again."""
        owner = self.node
        if doubt.inputs:  # The stage would download the rows that it is asked for.
            owner = copy.copy(owner)
            owner.parts = (_without_readers(owner.inner),)
        work = functools.partial(_judge_entry, doubt, self.reading)
        try:
            result = await run_block(owner, self.keys[list(doubt.probes)], self.reading, work)
        except OSError as error:
            return verdict_after(error)
        return result.value

    # What the store asks of a ``BlockSource``.

    @property
    def rows(self) -> int:
        edges, number = self.node.blocks.edges, self.place.number
        return int(edges[number + 1] - edges[number])

    @property
    def can_be_checked(self) -> bool:
        return self.node.inner.traits.is_async or not self.node.options.awaited

    def read(self) -> list[Any]:
        if self.node.options.awaited:
            raise LostEntryError(
                f"A block that coroutines gave is not in {self.node.cache!r}, and only the loader "
                "can make it. Use a cache that every worker can reach, and that holds a shuffle "
                "window."
            )
        return read_block(self.node.inner, self.keys, self.reading)

    def probe(self, rows: Sequence[int], inputs: bytes = b"") -> list[Any]:
        inner, keys = self.node.inner, self.keys[list(rows)]
        if not inputs:
            return read_block(inner, keys, self.reading)
        kept = [codec.decode(one) for one in msgspec.msgpack.decode(inputs)]
        return read_block(_without_readers(inner), keys, self.reading, prefetched=kept)

    def read_apart(self, rows: Sequence[int]) -> list[Any]:
        return read_block(self.node.inner, self.keys[list(rows)], TOLERANT)

    def inputs(self, rows: Sequence[int], block_bytes: int) -> bytes:
        """Keep remote rows as their readers give them, unless they are large beside the block.

        One row costs its whole row group, so the checks would download all the data again.
        """
        inner = self.node.inner
        if not self.node.shared:
            return b""
        bottom = [node for node in inner.walk() if not node.parts]
        if inner.traits.is_cached or any(node.identity().files is None for node in bottom):
            return b""
        found = list(leaves(inner, self.keys[list(rows)]))
        if all(leaf.layout().local_bytes is not None for leaf, _, _ in found):
            return b""
        by_place: dict[int, Any] = {}
        for leaf, places, own in found:
            by_place.update(zip(places.tolist(), leaf.read_rows(leaf.indices(own)), strict=True))
        try:
            kept = msgspec.msgpack.encode([codec.encode(by_place[at]) for at in range(len(rows))])
        except codec.UnstorableError:
            return b""
        return kept if len(kept) <= max(block_bytes // 2, _ALWAYS_KEPT_INPUT_BYTES) else b""

    def contents(self) -> bytes:
        return contents_of(self.node.inner, self.keys)

    def accept(self, samples: list[Any], read: Read, *, drew: bool) -> None:
        self.node.accept(self, samples, read, drew=drew)

    def blame(self, error: Exception, row: int | None = None) -> Exception:
        if row is not None:
            blame(error, self.node.inner, int(self.keys[row]))
        return mark_final(error)


def _fill_entry(
    place: Place, reading: Reading, notes: Notes | None, node: CacheNode, read: Read
) -> bool:
    return node.store.entry(place, CachedBlock(node, place, reading), read, notes).try_to_fill()


def _judge_entry(doubt: Doubt, reading: Reading, node: CacheNode, read: Read) -> Verdict:
    return node.store.judge(doubt, CachedBlock(node, doubt.place, reading), read)


def _without_readers(node: Node) -> Node:
    """Return a copy of a tree that is given its rows, and so holds and reads no file."""
    if not node.parts:
        return Prefetched.replacing(node)
    twin = copy.copy(node)
    twin.parts = tuple(map(_without_readers, node.parts))
    return twin


@contextlib.asynccontextmanager
async def _checked(
    hold: AbstractAsyncContextManager[object], check: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(hold)
            await check()
        except Exception as error:
            mark_final(error)  # A worker that read the block itself would only meet it again.
            raise
        yield


class CachedTokens(NamedTuple):
    """The tokens in the columns of a cache's blocks."""

    node: CacheNode

    async def measure(self, keys: Indices, columns: Columns, reading: Reading) -> Measured:
        numbers, owners, rows = self.node.blocks.locate(keys)
        measured = Measured.picked(await self._lengths_in(numbers, columns, reading), owners, rows)
        if measured.failures and reading.tolerance == "none":
            place = min(measured.failures)
            raise blame(ValueError(measured.failures[place]), self.node, int(keys[place]))
        return measured

    async def _lengths_in(
        self, numbers: list[int], columns: Columns, reading: Reading
    ) -> list[Measured]:
        """Measure blocks, unless that was just done: a shuffle comes back to each many times."""
        node, stage = self.node, block_stage()
        remembered = node.measured_in_pass
        way = (columns, reading, node.store.has_dropped)
        known = remembered.setdefault(way, {})
        found = dict(zip(numbers, map(known.get, numbers), strict=True))
        new = [number for number, measured in found.items() if measured is None]

        def measure_stored() -> None:
            for number in new:
                block = node.block(number, reading)
                if node.store.is_ready(block.place, block):  # A lost one is for a worker.
                    found[number] = _measure_entry(number, columns, reading, False, node, None)

        async def measure_alone(number: int) -> None:
            found[number] = await self._measure_block(number, columns, reading)

        if new and not node.needs_pins and (stage is None or stage.local):
            await node.store_all(new, reading)
            await to_thread.run_sync(measure_stored, abandon_on_cancel=True)
        async with task_group() as group:
            for number in new:
                if found[number] is None:
                    group.start_soon(measure_alone, number)
        measured = cast(dict[int, Measured], found)
        known.update(measured)
        _drop_oldest(known, _MOST_BLOCKS_REMEMBERED)
        _drop_oldest(remembered, _MOST_READINGS_REMEMBERED)
        return list(measured.values())

    async def _measure_block(self, number: int, columns: Columns, reading: Reading) -> Measured:
        node, stage = self.node, block_stage()
        # Workers on other machines have caches of their own, from which they will cut the rows.
        is_elsewhere = stage is not None and not stage.local and not node.traits.is_async
        for strict in (False, True):
            work = functools.partial(_measure_entry, number, columns, reading, strict)
            if is_elsewhere:
                measured = (await run_block(node, node.blocks.keys(number), reading, work)).value
            else:
                measured = await read_held(
                    node.block(number, reading, strict=strict).hold,
                    functools.partial(to_thread.run_sync, work, node, None, abandon_on_cancel=True),
                )
            if measured is not None:
                return measured
        raise AssertionError("A strict entry has only failures that its reading skips.")

    def holds(self, pieces: Pieces, reading: Reading) -> list[AbstractAsyncContextManager[object]]:
        return self.node.holds(self.node.blocks.locate(pieces.keys)[0], reading)

    def cut(self, pieces: Pieces, columns: Columns, reading: Reading) -> Iterator[Cut]:
        numbers, owners, rows = self.node.blocks.locate(pieces.keys)
        way = reading if self.node.options.varies else reading.tolerance
        store, view = self.node.store, functools.partial(self._view, reading)

        def read() -> list[Cut]:
            blocks = store.views(numbers, way, view)
            return list(cut_blocks(blocks, owners, pieces._replace(keys=rows), columns))

        found = np.zeros(len(pieces.keys), bool)
        for one in store.reading(read):
            found[one.places] = True
            yield one
        if not found.all():
            raise blame(self._changed_length(), self.node, int(pieces.keys[found.argmin()]))

    def _view(self, reading: Reading, number: int) -> tuple[Place, SampleBlock]:
        block = self.node.block(number, reading)
        stored = block.view()
        if stored.header.failures and not _may_skip_failures(stored, reading, not self.node.shared):
            block = self.node.block(number, reading, strict=True)
            stored = block.view()
        return block.place, stored

    def _changed_length(self) -> DataError:
        advice = "Maps before pack() must be deterministic: draw random numbers in random_map."
        if self.node.shared:
            advice += (
                " If the cache was logged as out of date, that was found after this pass had "
                "used some of it. Its old samples are gone now, so start the job again."
            )
        return DataError(f"A sample had another length when it was computed again. {advice}")


def _drop_oldest(items: dict[Any, Any], most: int) -> None:
    for key in list(itertools.islice(items, max(0, len(items) - most))):
        del items[key]


def _measure_entry(
    number: int,
    columns: Columns,
    reading: Reading,
    strict: bool,
    node: CacheNode,
    read: Read | None,
) -> Measured | None:
    """Return the lengths in an entry, or ``None`` if it has failures that may not be skipped."""
    block = node.block(number, reading, strict=strict)
    with node.store.opened(block.place, block, read) as stored:
        if not _may_skip_failures(stored, reading, strict or not node.shared):
            return None
        if columns not in stored.measured:
            if columns.names is None and node.options.keeps is None:
                check_nothing_stored_is_lost(stored, block.blame)
            stored.measured[columns] = measure_block(stored, columns)
        return stored.measured[columns]


def _may_skip_failures(block: SampleBlock, reading: Reading, is_this_runs: bool) -> bool:
    if reading.tolerance == "any" and is_this_runs:
        return True
    failures = block.header.failures.values()
    return all(reading.tolerance != "none" and one.repeatable for one in failures)
