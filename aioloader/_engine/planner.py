"""What a loader knows of its order between passes, and how it makes each epoch's cursor."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from anyio import to_thread

from aioloader._base.errors import DataError, StateError
from aioloader._base.layout import Layout
from aioloader._base.settings import OPENING, Opening, Settings
from aioloader._base.waiting import task_group
from aioloader._base.work import READ
from aioloader._data.blocks import block_stage
from aioloader._data.cursor import Background, Cursor, Scope, Shared
from aioloader._data.identity import Identities
from aioloader._data.maps import batches_to_fill_places
from aioloader._data.node import Node
from aioloader._data.reading import describe
from aioloader._data.sampler import SamplerCursor, accept_sampler, sampler_feed
from aioloader._data.script_epochs import tell_datasets
from aioloader._data.skips import with_place
from aioloader._data.source import ScheduleCursor
from aioloader._data.stream import feeds_of
from aioloader._data.user import user_objects
from aioloader._engine.arguments import can_share, reads_own_share
from aioloader._engine.plan import Lookahead, Plan
from aioloader._engine.room import Shuffling, caches_among, fit_schedule, fit_sources
from aioloader._engine.stats import StatsCollector
from aioloader._engine.steps import Steps
from aioloader._order import BucketSampler, Shuffle, State, is_ours
from aioloader._order.shares import redealt
from aioloader._order.state import RanksState, StreamState, damaged, streams_in, what_outlasts

_MOST_TOGETHER = 256
_TOKENS_AT_A_TIME = 1 << 20
_ROWS_AT_A_TIME = 2048
_MOST_STEPS_AT_A_TIME = 128


class Planner:
    """Knows a loader's order, and makes a ``Plan`` for each epoch. Its plain methods may block.

    The topmost cursor is one of three. Indexed data has a ``ScheduleCursor``, or under a user's
    sampler a ``SamplerCursor``. Any other node makes its own.
    """

    def __init__(
        self,
        node: Node,
        settings: Settings,
        shuffle: Shuffle,
        sampler: Any,
        batch_sampler: Any,
        worker_options: Mapping[str, Any],
    ) -> None:
        self._has_buckets = type(batch_sampler) is BucketSampler
        if self._has_buckets:
            from aioloader._data.buckets import BucketNode  # Most loaders never measure a sample.

            shuffle = Shuffle.ADAPTIVE if batch_sampler._buckets.shuffle else Shuffle.FALSE
            node, batch_sampler = BucketNode(node, batch_sampler), None
        self.node = node
        """The node that the tasks' keys refer to."""
        self._settings, self._shuffle = settings, shuffle
        self._opening = Opening(settings.tolerance(is_share=False), worker_options)
        self._sampler, self._is_batched = sampler, batch_sampler is not None
        self._sampler_feed = None
        if self._is_batched or not (sampler is None or is_ours(sampler)):
            users = batch_sampler if self._is_batched else sampler
            self._sampler_feed = sampler_feed(users, batched=self._is_batched)
        self._feeds = feeds_of(node)
        self._identities = Identities()
        self._measured: Layout | None = None
        """The layout of indexed data, as the workers' copy of it has it."""

        # The loader that opens the dataset looks after the user's objects.
        datasets = [] if node.is_read_at_open else user_objects(node)
        streams = [feed.iterable for feed in self._feeds.values()]
        feeds = [*self._feeds.values(), *([self._sampler_feed] if self._sampler_feed else [])]
        self.user_objects = [*datasets, *streams, *(feed.backlog for feed in feeds)]
        """All that is entered with ``async with``, if it can be."""
        self.epoch_holders = [*datasets, *(feed.iterable for feed in feeds)]
        """The users' datasets, streams or sampler, which are told the epoch if they ask for it."""

    # What kind of order it is.

    @property
    def has_users_sampler(self) -> bool:
        return self._sampler_feed is not None

    @property
    def is_iterated(self) -> bool:
        """Whether the order comes from a stream or a user's sampler, and can only be iterated."""
        traits = self.node.traits
        return self.has_users_sampler or traits.reads_users_iterable or traits.streams_files

    @property
    def reads_users_iterable(self) -> bool:
        """Whether planning reads a user's stream or sampler, which may not give the same twice."""
        return self.has_users_sampler or self.node.traits.reads_users_iterable

    @property
    def goes_on_after_a_stop(self) -> bool:
        """Whether the next pass goes on where one that was stopped in the middle stood."""
        feeds = [self._sampler_feed] if self._sampler_feed else self._feeds.values()
        return self.node.traits.is_endless or any(feed.backlog is not None for feed in feeds)

    @property
    def awaits_to_plan(self) -> bool:
        """Whether planning may await a user's coroutine, which needs the consumer's loop."""
        if any(hasattr(one, "__aiter__") for one in self.epoch_holders):
            return True
        traits = self.node.traits
        if not any(node.traits.is_async for node in self.node.walk()):
            return False
        hides_one = any(
            part.traits.is_async and not node.traits.is_async
            for node in self.node.walk()
            for part in node.parts
        )
        return hides_one or self._has_buckets or traits.is_packed or traits.has_block_work

    @property
    def must_count_steps(self) -> bool:
        """Whether epochs end, but only walking one can tell after how many steps."""
        traits = self.node.traits
        if traits.is_indexed or traits.is_endless or traits.reads_users_iterable:
            return False
        try:
            self.node.rows_in_a_pass()
        except TypeError:
            return True
        return False

    @property
    def shares_by_default(self) -> bool:
        """Whether each rank reads, mixes and packs a share of its own, unless a state differs."""
        return reads_own_share(self.node, self._settings)

    def epoch_of(self, asked: int) -> int:
        """Return the epoch of a pass that is asked for this one. Endless data has only one."""
        return 0 if self.node.traits.is_endless else asked

    def length(self) -> int:
        """Return the number of batches in a whole epoch, or raise ``TypeError``."""
        settings = self._settings
        if self._sampler_feed is not None:
            entries, size = len(self._sampler_feed.iterable), settings.rows
        elif self.node.traits.is_indexed:
            return len(self._schedule_cursor(self._scope(None, 0)).schedule)
        else:
            entries, size = self.node.rows_in_a_pass(), settings.rows * settings.world_size
        return entries // size if settings.drop_last else -(-entries // size)

    # States.

    def start(self, epoch: int, like: State | None = None) -> State:
        """Return the state at the start of an epoch, shared out as ``like`` is if that is given."""
        scope = replace(self._scope(like, epoch), start=None)
        cursor = self._cursor(scope, None)
        header, saved = self._header(cursor, scope), cursor.state()
        if not header.is_endless:
            # Finite data starts afresh, unless a user's iterable has a place of its own.
            stream = streams_in(saved).get("")
            saved = stream if stream and (stream.own or stream.before is not None) else None
        return replace(header, cursor=saved)

    def accept(self, state: State) -> State:
        """Return the state to go on from once this one is loaded, or raise ``StateError``."""
        is_resized = state.world_size != self._settings.world_size
        if state.interleaves_files and is_resized and not state.is_in_mid_epoch:
            # That order is bound to its ranks, so between epochs the job changes to today's.
            state = replace(self.start(state.epoch), seed=state.seed, done=state.done)
        asked = self._settings.shard_by
        if asked not in (None, state.shard_by) and self._may_share_anew(state):
            state = replace(state, shard_by=asked, rank=None, cursor=None)
        expected = self.start(state.epoch, state)
        state = state.renamed_as(expected)
        try:
            state.check(expected)
        except StateError:
            # The length of a user's dataset may depend on its epoch.
            if not tell_datasets(self.node, state.epoch):
                raise
            self.forget_length()
            state.check(self.start(state.epoch, state))
        for feed in self._feeds.values():
            feed.opening_state = None
        if self._sampler_feed is not None:
            return accept_sampler(self._sampler_feed.iterable, state)
        if self.node.traits.is_indexed:
            return state
        if not state.is_in_mid_epoch:
            if state.shard_by != "block":
                return state
            settings = self._settings
            # Other ranks may have steps left, and merging then needs to know what this one read.
            is_own = state.done and state.rank == settings.rank and not is_resized
            own = replace(state, rank=settings.rank, world_size=settings.world_size)
            return own if is_own else replace(own, cursor=None)
        scope = self._scope(state, state.epoch)
        scope.shared.is_loading = True
        if scope.shares:
            return self._own_share(state, scope)
        if state.cursor is None and state.position:
            raise damaged("source", None)
        return replace(state, cursor=self._cursor(scope, state).state())

    def _may_share_anew(self, state: State) -> bool:
        """Return whether a state of finite data with no index has all its ranks between epochs."""
        traits = self.node.traits
        if traits.is_indexed or traits.is_endless or state.interleaves_files:
            return False
        # One rank's data may be done while the others' goes on.
        is_of_all_ranks = state.rank is None or state.world_size == 1 or not state.done
        return is_of_all_ranks and not state.is_in_mid_epoch and not streams_in(state.cursor)

    def _own_share(self, state: State, scope: Scope) -> State:
        """Return this rank's place, given its own state, another rank's, or all ranks' merged."""
        rank, ranks = self._settings.rank, self._settings.world_size
        saved, whose = state.cursor, state.rank
        own = replace(state, rank=rank, world_size=ranks)
        if not state.position:
            return replace(own, cursor=None)
        if state.world_size == 1 and saved is not None and not isinstance(saved, RanksState):
            saved = RanksState((saved,))  # A lone rank's state is that of all ranks.
        if isinstance(saved, RanksState):
            if len(saved.states) != state.world_size:
                raise damaged("world_size", state.world_size)
            whose = rank
            if state.world_size == ranks:
                saved = saved.states[rank]
            else:
                saved, own = redealt(saved.states, rank, ranks), replace(own, can_replay=False)
        elif state.world_size != ranks:
            raise StateError(
                f"The state is that of one of {state.world_size} ranks, which each read their own "
                f"share, and this job has {ranks}. Load aioloader.merge_states() of all the ranks' "
                "states."
            )

        if whose is not None and whose != rank:
            scope = replace(scope, settings=replace(self._settings, rank=whose))
        place = None if saved is None else self._cursor(scope, replace(own, cursor=saved)).state()
        # Steps under other weights, sources or lengths would not lead to the same place.
        own = replace(own, cursor=place, can_replay=own.can_replay and place == saved)
        if whose == rank:
            return own
        if not own.can_replay:
            raise StateError(
                f"The state is that of rank {whose}, and the job has changed since it began, so "
                f"rank {rank} cannot find its place by replay. Load each rank's own state, or "
                "aioloader.merge_states() of them all."
            )
        return replace(own, cursor=None)

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        """Return how an epoch starts after a pass that was stopped, if not afresh."""
        traits = self.node.traits
        if traits.is_endless:
            return stopped_at()
        feed = self._sampler_feed or next(iter(self._feeds.values()), None)
        if feed is None or traits.is_mixed:
            return None
        if feed.backlog is not None:
            return self.start(epoch)
        if feed is self._sampler_feed:
            return None  # A sampler's next pass is a new epoch.
        # A stream that has a state gets back the samples that were read ahead.
        stopped = stopped_at()
        carried = (
            what_outlasts(stopped.cursor) if stopped else StreamState(0, own=feed.opening_state)
        )
        if carried is None or carried.own is None:
            return None
        return replace(self.start(epoch), cursor=msgspec.structs.replace(carried, epoch=epoch))

    # Passes.

    async def open(self) -> None:
        with self._opening_settings():
            await self.node.open()

    def begin_epoch(self, epoch: int) -> None:
        """Tell the open dataset its epoch and measure it, before workers take their copy."""
        is_told = not self.node.is_read_at_open and tell_datasets(self.node, epoch)
        if is_told or self.has_users_sampler:
            self.forget_length()
        if self.node.is_sized:
            self._measured = self._layout()
        Shuffling(self._shuffle, self.node).prepare_caches()
        for feed in self._feeds.values():
            feed.opening_state = None

    def forget_length(self) -> None:
        """Measure the dataset again when next asked, since no worker has a copy of it."""
        self._measured = None

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, stats: StatsCollector, steps: Steps
    ) -> AsyncIterator[Plan]:
        """Plan from ``state`` on, or else from the start of ``epoch``."""
        stage = block_stage()
        assert stage is not None
        self._record_skips_at_open(stats)
        async with task_group() as group:
            scope = self._scope(state, epoch, Background(group))
            scope.shared.record_skip = stats.skip_once
            scope.shared.read_time = stats.plan.steps.totals[READ]
            make = functools.partial(self._plan, scope, state, stage.size, steps)
            plan = await to_thread.run_sync(make, abandon_on_cancel=True)
            yield plan
            # A skip goes on record with a row, so an epoch that has none records its own.
            if plan.is_empty and self._settings.rank == 0:
                for name, source in scope.shared.sources.items():
                    for key, reason in source.reasons.items():
                        stats.skip((name, key) if name else key, reason)
            group.cancel_scope.cancel()

    def _plan(self, scope: Scope, state: State | None, workers: int, steps: Steps) -> Plan:
        settings, cursor = self._settings, self._cursor(scope, state)
        start = self._header(cursor, scope)
        if state is not None and (state.is_in_mid_epoch or state.done):
            state.check(start)
            start = replace(state, identity=start.identity, world_size=settings.world_size)
            start = replace(start, rank=settings.rank if scope.shares else None)
        elif state is not None:
            start = replace(start, fills=state.fills)

        if isinstance(cursor, ScheduleCursor):
            fit_schedule(self.node, self._layout(), cursor.start, self._sampler, settings)
            len(cursor.schedule)  # It is made here, off the loop.
        elif scope.shared.sources:
            fit_sources(list(scope.shared.sources.values()), settings, workers)
        lookahead = self._lookahead(cursor, scope.shared)
        is_mixed = self.node.traits.is_mixed
        return Plan(
            cursor,
            start,
            settings,
            scope.shared,
            lookahead,
            steps,
            is_mixed=is_mixed,
            shares=scope.shares,
        )

    def _record_skips_at_open(self, stats: StatsCollector) -> None:
        """Record what an eager filter has left out for failing, or raise if that is not allowed."""
        for node in self.node.walk() if self.node.traits.filters_at_open else ():
            for key, reason in node.skipped_at_open().items():
                if not self._settings.skips:
                    sample = describe(node.parts[0], key)
                    raise DataError(
                        f"Before a filter, {sample} failed with {reason}. Mend it, or pass "
                        'on_error="skip".'
                    )
                if self._settings.rank == 0:
                    part = node.parts[0]
                    stats.skip_once(part.name_of(key), with_place(reason, part, key))

    # Cursors.

    def _scope(
        self, state: State | None, epoch: int, background: Background | None = None
    ) -> Scope:
        with self._opening_settings():
            self.node.open_blocking()
        mode_of = Shuffling(self._shuffle, self.node).mode_of
        shared = Shared(mode_of, self._identities.of, self._feeds)
        start = None if self.node.traits.is_endless else state
        scope = Scope(
            self._settings, self._shuffle, epoch, shared, background or Background(), start
        )
        if self.node.traits.is_indexed:
            return scope
        if state is None:
            return replace(scope, shares=self.shares_by_default)
        # A state goes on as it began, whatever the loader was asked for.
        shares = state.shard_by == "block" and can_share(self.node)
        return replace(scope, shares=shares, interleaves=state.interleaves_files)

    def _header(self, cursor: Cursor, scope: Scope) -> State:
        header = cursor.header()
        return (
            replace(header, shard_by="block", rank=self._settings.rank) if scope.shares else header
        )

    def _cursor(self, scope: Scope, state: State | None) -> Cursor:
        saved = state.cursor if state is not None and state.is_in_mid_epoch else None
        if self._sampler_feed is not None:
            layout = self._layout() if self.node.is_sized else None
            return SamplerCursor(
                self.node, layout, self._sampler_feed, scope, saved, batched=self._is_batched
            )
        if self.node.traits.is_indexed:
            return self._schedule_cursor(scope)
        return self.node.cursor(scope, saved)

    def _schedule_cursor(self, scope: Scope) -> ScheduleCursor:
        return ScheduleCursor(self.node, self._layout(), self._sampler, scope)

    def _layout(self) -> Layout:
        return self.node.layout() if self._measured is None else self._measured

    @contextlib.contextmanager
    def _opening_settings(self) -> Iterator[None]:
        token = OPENING.set(self._opening)
        try:
            yield
        finally:
            OPENING.reset(token)

    def _lookahead(self, cursor: Cursor, shared: Shared) -> Lookahead:
        """Return how far to plan and fetch ahead, so that coroutines or downloads stay busy."""
        settings, traits = self._settings, self.node.traits
        tokens = shared.row_tokens
        if not tokens and (traits.is_prefetched or not shared.sources):
            return self._to_keep_busy(cursor.layout)

        rows = _ROWS_AT_A_TIME
        if tokens:
            # What is planned is also pinned, so it must be a small part of any cache.
            sizes = [node.cache.max_bytes // 64 for node in caches_among(self.node.walk())]
            rows = min(rows, min([_TOKENS_AT_A_TIME, *sizes]) // tokens)
        ranks = 1 if cursor.is_share else settings.world_size
        steps = min(max(1, rows // (settings.rows * ranks)), _MOST_STEPS_AT_A_TIME)
        if traits.is_async and not traits.is_packed:
            return replace(self._to_keep_busy(None), grows=True)
        batches = 2 * steps
        # Unpacked rows of remote sources need their next windows in sight.
        for source in () if tokens else shared.sources.values():
            blocks = source.start.blocks_to_shuffle(source.whole_layout)
            batches = max(batches, self._for_windows(blocks).batches // ranks)
        if cursor.is_share and not tokens and traits.is_stored and settings.world_size > 1:
            # A rank has other blocks in each epoch, so to look far into the next is to fetch all.
            samples = sum(source.whole_layout.rows for source in shared.sources.values())
            batches = min(batches, max(2, samples // (4 * settings.rows * settings.world_size)))
            steps = min(steps, batches // 2)
        return Lookahead(batches, steps, grows=True)

    def _to_keep_busy(self, layout: Layout | None) -> Lookahead:
        settings, traits = self._settings, self.node.traits
        if not traits.is_async:
            return Lookahead() if layout is None else self._for_windows(layout)
        in_bulk = traits.awaits_in_bulk
        batches = -(-settings.concurrency // (1 if in_bulk else settings.rows))
        if settings.max_wait is not None:  # Otherwise idle places make the stages read further.
            batches = batches_to_fill_places(self.node, settings.rows, settings.concurrency)
        # Batches that are fetched together wait for the slowest of them.
        return Lookahead(batches, 1 if in_bulk or not settings.in_order else None)

    def _for_windows(self, layout: Layout) -> Lookahead:
        if not layout.costly:
            return Lookahead()
        # A window's first batch needs all of its blocks, so the next window has to be in sight.
        block = layout.rows / max(1, layout.blocks) / self._settings.rows
        window = min(layout.window, max(layout.blocks, 32)) * block
        return Lookahead(int(2 * window) + 1, int(min(max(1, block, window / 4), _MOST_TOGETHER)))
