"""The cursors over indexed data, whose order can be computed at any position."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._data.blocks import Measured
from aioloader._data.cursor import KEY, LENGTH, PART, Batch, Cursor, Entries, Run, Scope, new_table
from aioloader._data.keys import source_salt
from aioloader._data.node import Node
from aioloader._data.reading import blame, reason_for
from aioloader._data.skips import FailureRun, with_place
from aioloader._order import Sampler, Schedule, Shuffle, State, derive_seed, shares, start_state
from aioloader._order.modes import Order
from aioloader._order.schedule import epoch_order
from aioloader._order.sharding import run_edges
from aioloader._order.state import CursorState, RanksState, ShareState, SourceState, Span, changed

_MOST_AT_A_TIME = 1 << 18
_MOST_KEYS_ON_THE_LOOP = 8192
_REMEMBERED_ROWS = 1 << 16
_UNKNOWN = -2


def cursor_of(node: Node, scope: Scope, saved: CursorState | None) -> Cursor:
    """Return the cursor of any open node, for a step that takes from it."""
    if node.traits.is_indexed:
        return source_cursor(node, scope, saved)
    return node.cursor(scope, saved)


def _epoch_start(
    node: Node, layout: Layout, scope: Scope, *, packed: bool = False, **options: Any
) -> State:
    """Return the start of the scope's epoch. A loaded state decides the modes."""
    settings, loaded = scope.settings, scope.start
    shuffle = scope.shared.mode_of(layout, packed=packed)
    is_split = scope.shares and settings.world_size > 1
    if is_split and scope.shuffle is Shuffle.ADAPTIVE and (packed or layout.costly):
        shuffle = Shuffle.PARTIAL  # Shuffled by row, each rank would need every block.
    fresh = start_state(
        layout,
        shuffle=shuffle,
        epoch=scope.epoch,
        world_size=settings.world_size,
        window_bytes=settings.shuffle_window,
        identity=scope.shared.identity_of(node),
        **options,
    )
    if loaded is None or loaded.position or loaded.done:
        return fresh
    return fresh.in_modes_of(loaded, layout, settings.shuffle_window)


class ScheduleCursor(Cursor):
    """Gives this rank's batches of plain indexed data, in a shuffle mode or one of our samplers.

    It computes only this rank's keys, and the loader's ``State`` alone is its place. So neither a
    step nor a resume takes a time that grows with the position or the number of ranks.
    """

    gives_batches = is_share = True

    def __init__(
        self, node: Node, layout: Layout, sampler: Sampler[Any] | None, scope: Scope
    ) -> None:
        settings = scope.settings
        self.epoch, self._settings, self._sampler = scope.epoch, settings, sampler
        self._header = _epoch_start(
            node, layout, scope, sampler=sampler, shard_by=settings.shard_by, seed=settings.seed
        )
        self.start = self._header
        if scope.start is not None and (scope.start.position or scope.start.done):
            scope.start.check(self._header)
            self.start = replace(scope.start, identity=self._header.identity)
        self._whole_layout, self.layout = layout, self.start.blocks_to_shuffle(layout)
        self._taken = 0

    @functools.cached_property
    def schedule(self) -> Schedule:
        """The steps that are left. It may take long to make, so a pass does that on a thread."""
        settings = self._settings
        return Schedule(
            self._whole_layout,
            self.start,
            sampler=self._sampler,
            batch_size=settings.rows,
            drop_last=settings.drop_last,
            rank=settings.rank,
            world_size=settings.world_size,
            equal_batches=settings.wants_equal_batches,
        )

    def header(self) -> State:
        return self._header

    def state(self) -> None:
        return None

    async def take(self, count: int, least: int | None = None) -> Run:
        first, steps = self._taken, len(self.schedule)
        self._taken = min(first + count, steps)
        self.ended = self._taken == steps

        def entries(places: Indices) -> Entries:
            """The places follow each other, since this cursor gives only one rank's steps."""
            batches = self.schedule.take(first + int(places[0]), len(places))
            # Counted from the end, a batch keeps its number when the epoch is resumed.
            numbers = (steps - first - places).tolist()
            return Entries([Batch(*one, n) for one, n in zip(batches, numbers, strict=True)])

        return Run.of(new_table(self._taken - first, first_key=first), lambda _: None, entries)

    def joined_batches(self, run: Run, count: int) -> Batch | None:
        first = int(run.table[0, KEY])
        steps = self.schedule.joined(first, first + count)
        if steps.padding or len(steps.keys) != count * self._settings.rows:
            return None
        return Batch(*steps, len(self.schedule) - first)

    def checkpoint(self, start: State, position: int, saved: CursorState | None) -> State:
        return self.schedule.state_after(position - start.position)


class Measuring(NamedTuple):
    """Says how a step finds the lengths of an indexed dataset's samples."""

    measure: Callable[[Indices, int], Awaitable[Measured]]
    """Is given some keys and their epoch."""
    varies: bool
    """Whether a sample's length may differ from one epoch to the next."""
    limit: int | None
    too_long: Callable[[int, int], str]
    """Is given a length and the ``limit``, and says why that sample is refused."""
    for_pack: bool = False


class SourceCursor(Cursor):
    """Gives all the samples of an indexed dataset in shuffled order, to a step above it.

    With ``measuring`` it also finds their lengths: a shuffle window at a time, and the next one
    while the current one is read.
    """

    def __init__(
        self,
        node: Node,
        scope: Scope,
        saved: CursorState | None,
        measuring: Measuring | None = None,
        part: int = 0,
    ) -> None:
        self.node, self._scope, self._measuring, self._part = node, scope, measuring, part
        if not node.is_sized:
            raise TypeError(f"{node.describe()} has no __len__, which this step needs. Define one.")
        self.name = scope.name
        self.whole_layout = layout = node.layout()
        seed = scope.settings.seed
        self._header = _epoch_start(
            node,
            layout,
            scope,
            packed=measuring is not None and measuring.for_pack,
            sampler=None,
            shard_by="row",
            seed=derive_seed(seed, source_salt(scope.name, 0)) if scope.name else seed,
        )
        self.chunk_rows = 8192
        """How many samples are measured at a time, where the order has no windows."""
        self.reads_ahead = True
        self.reasons: dict[int, str] = {}
        """Why each sample that was skipped has no length."""
        self._failures = FailureRun(node)
        # A small source goes round many times, and should not open its blocks for each.
        remembers = measuring and not measuring.varies and layout.rows <= _REMEMBERED_ROWS
        self._known = np.full(layout.rows, _UNKNOWN, np.int64) if remembers else None
        self._begin(saved)
        if not scope.is_lane:
            scope.shared.sources[scope.name] = self

    def _begin(self, saved: CursorState | None) -> None:
        self._go_to(self._header if saved is None else self._checked(saved))

    def _checked(self, saved: CursorState) -> State:
        if not isinstance(saved, SourceState):
            raise changed("The state was saved on data with other steps", self._scope.name)
        state = replace(self._header, **msgspec.structs.asdict(saved))
        try:
            state.check_progress()
            state.check(self._header)
            state.blocks_to_shuffle(self.whole_layout)
        except StateError as error:
            raise changed(str(error).partition(". ")[0], self._scope.name) from None
        return replace(state, identity=self._header.identity)

    def _go_to(self, start: State, stop: int | None = None) -> None:
        """Walk the positions of an epoch's order from a state on, up to ``stop`` or its end."""
        self._stop = self.whole_layout.rows if stop is None else stop
        self.start, self.epoch = start, start.epoch
        self._saved = _saved_form(start)
        self._position = self._measured = start.position
        self.ended = start.position >= self._stop
        self._order: Order | None = None
        self._chunk, self._used = new_table(0), 0
        self._next: Callable[[], Awaitable[Indices]] | None = None

    def header(self) -> State:
        return self._header

    def state(self) -> CursorState:
        return msgspec.structs.replace(self._saved, position=self._position)

    def next_epoch(self) -> None:
        start = replace(self._header, epoch=self.epoch + 1)
        window_bytes = self._scope.settings.shuffle_window
        self._go_to(start.in_modes_of(self.start, self.whole_layout, window_bytes))

    async def take(self, count: int, least: int | None = None) -> Run:
        first, rows, tables = self._position, self._stop, [new_table(0)]
        while self._position < min(first + count, rows):
            if self._used == len(self._chunk):
                self._chunk, self._used = await self._chunk_that_is_due(), 0
            tables.append(self._chunk[self._used : self._used + first + count - self._position])
            self._used += len(tables[-1])
            self._position += len(tables[-1])
        self.ended = self._position >= rows

        # A source that is read rarely should not compute its second window with its first.
        is_due = self.reads_ahead and not self._scope.is_lane and 4 * self._used >= len(self._chunk)
        if is_due and self._measuring and not self._next and self._measured < rows:
            self._next = self._scope.background.start(self._next_chunk)

        table, saved = np.concatenate(tables), self._saved
        return Run.of(
            table,
            lambda taken: msgspec.structs.replace(saved, position=first + taken),
            functools.partial(self._entries, table),
        )

    async def _chunk_that_is_due(self) -> Indices:
        due, self._next = self._next or self._next_chunk, None
        # A shuffle's windows are long, and a mix may read this source rarely.
        is_read_through = self._scope.shuffle is Shuffle.FALSE and not self._scope.goes_round
        if self._measuring and self.node.traits.is_async and self.reads_ahead and is_read_through:
            # The slowest coroutine of this chunk must not leave the other places idle.
            self._next = self._scope.background.start(self._chunk_after)
        chunk = await due()
        if self._measuring:
            self._count_failures(chunk)
        return chunk

    async def _chunk_after(self) -> Indices:
        """Measure one more chunk, if the one that has just been begun is not the last."""
        if self._measured >= self._stop:
            return new_table(0)
        return await self._next_chunk()

    def _entries(self, table: Indices, places: Indices) -> Entries:
        keys, skips = table[places, KEY], {}
        for at in np.flatnonzero(table[places, LENGTH] < 0).tolist():
            key = int(keys[at])
            skips[at] = [(self._scope.named(key), self.reasons[key])]
        return Entries(keys, None, skips)

    async def _next_chunk(self) -> Indices:
        if self._order is None:
            self._order = epoch_order(self.whole_layout, self.start, None)
        order, start = self._order, self._measured
        stop = start + self.chunk_rows
        if order.windows is not None and self._measuring is not None:
            stop = int(order.windows[np.searchsorted(order.windows, start, side="right")])
        stop = self._measured = min(stop, start + _MOST_AT_A_TIME, self._stop)

        positions = np.arange(start, stop)
        if len(positions) > _MOST_KEYS_ON_THE_LOOP:
            keys = await to_thread.run_sync(order.at, positions)
        else:
            keys = order.at(positions)
        table = new_table(len(keys), self.epoch)
        table[:, PART], table[:, KEY] = self._part, keys
        if self._measuring is not None:
            try:
                table[:, LENGTH] = await self._lengths(self._measuring, keys, self.epoch)
            except Exception as error:
                self._scope.noted(error)
                raise
        return table

    def _count_failures(self, table: Indices) -> None:
        before = -1
        for at in np.flatnonzero(table[:, LENGTH] < 0).tolist():
            if at > before + 1:
                self._failures.length = 0
            key, before = int(table[at, KEY]), at
            self._failures.add(self.reasons[key], key)
        if before + 1 < len(table):
            self._failures.length = 0

    async def length_of(self, key: int, epoch: int) -> int:
        """Measure one sample, as a resume does to check that the maps have not changed."""
        assert self._measuring is not None
        return int((await self._lengths(self._measuring, np.array([key]), epoch))[0])

    async def _lengths(self, measuring: Measuring, keys: Indices, epoch: int) -> Indices:
        """Return the samples' lengths, with -1 for each that is skipped."""
        known = self._known
        if known is not None and (known[keys] != _UNKNOWN).all():
            return known[keys]
        lengths, failures = await measuring.measure(keys, epoch)
        if measuring.limit is not None:
            for at in np.flatnonzero(lengths > measuring.limit).tolist():
                error = ValueError(measuring.too_long(lengths[at], measuring.limit))
                if not self._scope.settings.skips:
                    raise blame(error, self.node, int(keys[at]))
                lengths[at], failures[at] = -1, reason_for(error)
        for at, reason in failures.items():
            key = int(keys[at])
            self.reasons[key] = with_place(reason, self.node, key)
        if known is not None:
            known[keys] = lengths
        return lengths


class _ShareCursor(SourceCursor):
    """Gives this rank's share of an indexed dataset: one run of each epoch's order.

    After a resize it has several spans, which it walks in turn. All epochs keep the state's window,
    since ranks reach an epoch at different times and must agree on its order.
    """

    is_share = True

    def _begin(self, saved: CursorState | None) -> None:
        scope, self._modes = self._scope, self._header
        first = saved.states[0] if isinstance(saved, RanksState) else saved
        if first is not None:
            self._modes = self._checked(first.data if isinstance(first, ShareState) else first)
        if isinstance(saved, RanksState):
            saved = shares.settled(saved, self._deal)
        if not isinstance(saved, ShareState):
            data = _saved_form(replace(self._header, epoch=0))
            rank, ranks = scope.settings.rank, scope.settings.world_size
            saved = shares.begun(data, scope.epoch, rank, ranks, self._deal)
        self._go_on_with(saved)

    def _deal(self, epoch: int, rank: int, ranks: int) -> tuple[list[Span], list[Any]]:
        if self._scope.goes_round:
            rank = shares.turn_of(rank, epoch, ranks)
        start, stop = run_edges(self.whole_layout.rows, ranks)[rank : rank + 2].tolist()
        return [Span(epoch, start, stop, ranks)] if start < stop else [], []

    def _go_on_with(self, share: ShareState) -> None:
        """Stand at the start of the first span of a state's epoch."""
        span = next((one for one in share.spans if one.epoch == share.epoch), None)
        self._span = span or Span(share.epoch, 0, 0)
        if self._span.stop > self.whole_layout.rows:
            raise changed("The state is damaged: it names rows that are not there", self.name)
        others = tuple(one for one in share.spans if one is not span)
        self._rest = msgspec.structs.replace(share, spans=others)
        start = replace(self._modes, epoch=share.epoch, position=self._span.start)
        self._go_to(replace(start, shard_by="block", world_size=self._span.runs), self._span.stop)

    def state(self) -> ShareState:
        return _share_at(self._span, self._rest, self._position, 0)

    def next_epoch(self) -> None:
        self._go_on_with(shares.following(self.state(), self._deal))

    async def take(self, count: int, least: int | None = None) -> Run:
        runs = [Run.empty(self.state())]
        while count and not self.ended:
            state_after = functools.partial(_share_at, self._span, self._rest, self._position)
            run = await super().take(count)
            runs.append(Run.of(run.table, state_after, run.entries))
            count -= len(run)
            if self.ended and shares.has_work(self._rest):
                self._go_on_with(self._rest)
        return Run.joined(runs)


def _share_at(span: Span, rest: ShareState, position: int, taken: int) -> ShareState:
    if position + taken >= span.stop:
        return rest
    left = msgspec.structs.replace(span, start=position + taken)
    return msgspec.structs.replace(rest, spans=(left, *rest.spans))


def _saved_form(start: State) -> SourceState:
    return SourceState(*(getattr(start, name) for name in SourceState.__struct_fields__))


def source_cursor(
    node: Node,
    scope: Scope,
    saved: CursorState | None,
    measuring: Measuring | None = None,
    part: int = 0,
) -> SourceCursor:
    """Return the cursor of an indexed dataset's samples: all, or this rank's share of them."""
    return (_ShareCursor if scope.shares else SourceCursor)(node, scope, saved, measuring, part)
