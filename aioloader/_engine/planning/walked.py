"""Planning an order that cursors walk: packed rows, buckets and mixes. It is exact and elastic."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from anyio import to_thread

from aioloader._base.waiting import task_group
from aioloader._data.blocks import block_stage
from aioloader._data.cache import CacheNode
from aioloader._data.composition import Composition, Mixture, Packed
from aioloader._data.maps import MapManyNode, MapNode
from aioloader._data.measuring import MeasuringNode
from aioloader._data.node import Node, Prefetched
from aioloader._data.packing import PackNode
from aioloader._data.user import user_objects
from aioloader._engine.adaptive import Shuffling
from aioloader._engine.planning.identifying import Identities
from aioloader._engine.planning.protocol import (
    Lookahead,
    Plan,
    check_in_its_epoch,
    lookahead_for,
    state_to_run,
    wants_equal_batches,
)
from aioloader._engine.planning.script_epochs import tell_datasets
from aioloader._engine.planning.walks import PlannedRow, Walks
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch, Task
from aioloader._order import BucketSampler, Shuffle, State
from aioloader._order.cursors.dealing import buckets_kept_back, deal, split_buckets
from aioloader._order.cursors.runs import Cursor, Run
from aioloader._order.cursors.states import CursorState, from_plain, to_plain
from aioloader._order.grouping import kept_back

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

_TOKENS_AT_A_TIME = 1 << 20
_ROWS_AT_A_TIME = 2048
_MOST_STEPS_AT_A_TIME = 128


class WalkedPlanner:
    """The ``Planner`` of packed and mixed data, and of indexed data under a ``BucketSampler``."""

    def __init__(
        self,
        composition: Composition | BucketSampler,
        node: Node,
        settings: Settings,
        shuffle: Shuffle,
    ) -> None:
        self._grouping: str | None = "a mix"
        samples = composition.documents if isinstance(composition, Packed) else composition
        self.endless = isinstance(samples, Mixture)
        if isinstance(composition, BucketSampler):
            length, max_samples, shuffles = composition._buckets
            self._grouping = f"BucketSampler(max_tokens={length}, max_samples={max_samples})"
            shuffle = Shuffle.ADAPTIVE if shuffles else Shuffle.FALSE
            if not isinstance(composition._lengths, np.ndarray):
                node = MeasuringNode(node, composition._lengths)
        elif isinstance(composition, Packed):
            options = composition.pack.options
            self._grouping = f"pack({options.length}, split={options.split})"
        self.node, self.user_objects = node, user_objects(node)
        self._composition, self._settings, self._shuffle = composition, settings, shuffle
        self.epoch_holders, self._identities = self.user_objects, Identities()
        self._counts_only = False
        self.steps_counted = 0
        self._check_settings()

    def _check_settings(self) -> None:
        settings = self._settings
        if settings.shard_by == "block":
            raise ValueError(
                'Packed rows, buckets and mixes are dealt by row, not shard_by="block".'
            )
        if settings.max_wait is not None:
            raise ValueError("max_wait is for streams. An indexed dataset never has to wait.")
        if self.endless and not settings.in_order:
            raise ValueError(
                "A mix has no end at which to save a state, so it needs in_order=True."
            )
        packs = [one for one in self.node.walk() if isinstance(one, PackNode)]
        if settings.world_size > 1 and any(_maps_alone(x) for one in packs for x in one.parts):
            warnings.warn(
                "Every rank runs the maps before pack() on all the data, since all need its "
                'lengths. Put .cache("/some/folder") before pack(), and ranks share that work.',
                stacklevel=7,
            )

    def length(self) -> int:
        if self.endless:
            raise TypeError("A mix is endless, so it has no len(). Stop after a number of steps.")
        raise TypeError(
            "The number of packed rows or buckets varies by epoch, so this loader has no "
            "len(). loader.count_steps() measures the data and returns the coming epoch's steps."
        )

    def counter(self) -> WalkedPlanner:
        """Return a twin that plans no batch, and leaves an epoch's steps in ``steps_counted``."""
        if self.endless:
            self.length()
        twin = copy.copy(self)
        twin._counts_only = True
        return twin

    def start(self, epoch: int) -> State:
        return self._start(self._walks(epoch))

    def accept(self, state: State) -> State:
        check_in_its_epoch(state, self)
        if not self.endless and (state.done or not state.position):
            return state
        root = self._walks(state.epoch).root
        return replace(state, source=to_plain(root.accept(from_plain(state.source))))

    def carried_over(self, stopped_at: Callable[[], State | None], epoch: int) -> State | None:
        return stopped_at() if self.endless else None

    def begin_epoch(self, epoch: int) -> None:
        tell_datasets(self.node, epoch)
        self._shuffling().prepare_caches()

    def forget_length(self) -> None:
        """Do nothing, since the data is measured anew for each epoch."""

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, stats: StatsCollector
    ) -> AsyncIterator[Plan]:
        stage = block_stage()
        assert stage is not None

        def prepare() -> tuple[Walks, State, CursorState]:
            walks = self._walks(epoch)
            start, source = state or self._start(walks), walks.sources[0][0]
            if not self.endless:
                start = state_to_run(state, self._start(walks), source.layout, self._settings)
                source.first = replace(start, position=0, done=False, source=None, grouping=None)
            walks.fit_caches(stage.size)
            saved = start.source if self.endless or start.position else None
            start = replace(start, world_size=self._settings.world_size)
            return walks, start, walks.root.start() if saved is None else from_plain(saved)

        walks, start, saved = await to_thread.run_sync(prepare, abandon_on_cancel=True)
        async with task_group() as group:
            cursor = walks.root.cursor(saved, functools.partial(_spawn, group))
            plan = _WalkedPlan(
                walks, cursor, start, self._settings, *self._steps_and_lookahead(walks)
            )
            if self._counts_only:
                stage.expect(sum(walk.layout.rows for walk, _ in walks.sources))
                self.steps_counted = await plan.count()
            yield plan
            # A skip goes on record with a row, so an epoch that has none records its own.
            if plan.is_empty and not self._counts_only and self._settings.rank == 0:
                for skip in walks.skipped():
                    stats.skip(*skip)
            group.cancel_scope.cancel()

    def _walks(self, epoch: int) -> Walks:
        self.node.open_blocking()
        shuffling, identities = self._shuffling(), self._identities
        return Walks(self._composition, self.node, self._settings, shuffling, identities, epoch)

    def _shuffling(self) -> Shuffling:
        return Shuffling(self._shuffle, self.node)

    def _start(self, walks: Walks) -> State:
        settings = self._settings
        if not self.endless:
            return replace(walks.sources[0][0].first, grouping=self._grouping)
        state = State(settings.seed, 0, "mix", "row", None, "", settings.world_size, 0)
        return replace(state, source=to_plain(walks.root.start()), grouping=self._grouping)

    def _steps_and_lookahead(self, walks: Walks) -> tuple[int, Lookahead]:
        """Return how many steps to plan at a time, and how far fetching runs ahead."""
        settings, nodes = self._settings, list(self.node.walk())
        rows = _ROWS_AT_A_TIME
        lengths = [one.options.length for one in nodes if isinstance(one, PackNode)]
        if isinstance(self._composition, BucketSampler):
            lengths = [self._composition._buckets.length]
        if lengths:
            # What is planned is also pinned, so it must be a small part of any cache.
            sizes = [one.cache.max_bytes // 64 for one in nodes if isinstance(one, CacheNode)]
            rows = min(rows, min([_TOKENS_AT_A_TIME, *sizes]) // lengths[0])
        steps = min(max(1, rows // (settings.rows * settings.world_size)), _MOST_STEPS_AT_A_TIME)
        if self.node.traits.is_async and not any(isinstance(one, PackNode) for one in nodes):
            return steps, lookahead_for(self.node, settings)
        # Unpacked rows of remote sources need their next windows in sight.
        layouts = [walk.first.blocks_to_shuffle(walk.layout) for walk, _ in walks.sources]
        far = [lookahead_for(Prefetched(), settings, one).batches for one in layouts if not lengths]
        return steps, Lookahead(
            max([2 * steps, *(one // settings.world_size for one in far)]), steps
        )


def _maps_alone(source: Node) -> bool:
    """Tell whether a source has maps, and no cache through which ranks share their work."""
    nodes = list(source.walk())
    shares = any(isinstance(one, CacheNode) and one.shared for one in nodes)
    return not shares and any(isinstance(one, MapNode | MapManyNode) for one in nodes)


def _spawn(group: TaskGroup, work: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
    """Start work whose error, if it has one, is raised only once its result is needed."""
    outcome: list[Any] = []
    finished = asyncio.Event()

    async def run() -> None:
        try:
            outcome.append(await work())
        except Exception as error:
            outcome.append(error)
        finished.set()

    async def result() -> Any:
        await finished.wait()
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    group.start_soon(run)
    return result


class _WalkedPlan:
    """The ``Plan`` that takes each step's rows for all ranks, and keeps this rank's."""

    def __init__(
        self,
        walks: Walks,
        cursor: Cursor,
        start: State,
        settings: Settings,
        steps_at_a_time: int,
        lookahead: Lookahead,
    ) -> None:
        self.lookahead = lookahead
        self._walks, self._cursor, self._start, self._settings = walks, cursor, start, settings
        self._most_steps, self._steps = steps_at_a_time, 0
        self._size = settings.rows * settings.world_size
        self._position, self._ended = start.position, start.done
        self._ahead: Run[CursorState] | None = None
        fills = settings.drop_last or wants_equal_batches(settings) or not start.avoids_repeats
        self._shortens = settings.world_size > 1 and not fills
        """Whether the last steps are shortened so that no rank has to repeat a row."""

    @property
    def is_empty(self) -> bool:
        """Whether the epoch has ended without a single step."""
        return self._ended and not self._position

    async def count(self) -> int:
        """Walk to the end of the epoch, and return its steps."""
        rows = 0
        while not self._cursor.ended:
            rows += len(await self._cursor.take(_ROWS_AT_A_TIME))
        self._ended = True
        return rows // self._size if self._settings.drop_last else -(-rows // self._size)

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        if self._ended:
            return []
        settings, size, cursor = self._settings, self._size, self._cursor
        # The first batch should not wait for the data of many more.
        steps = min(count, self._most_steps, 1 + 2 * self._steps)
        # Under drop_last, a step is known to be the last only once the next has come out short.
        drops = settings.drop_last and self._start.order != "mix"
        runs = [] if self._ahead is None else [self._ahead]
        # A step is shortened if the next one would not have a row for every rank.
        wanted = (steps + drops) * size + self._shortens * settings.world_size
        if (missing := wanted - sum(map(len, runs))) > 0 and not cursor.ended:
            runs.append(await cursor.take(missing))
        run = Run.joined(runs) if runs else await cursor.take(1)
        left = len(run) // size if drops else -(-len(run) // size)
        steps, self._ended = min(steps, left), cursor.ended and left <= steps
        stops = [min(size * (step + 1), len(run)) for step in range(steps)]
        if self._shortens and cursor.ended and 2 <= left <= steps + 1:
            stops[left - 2] -= self._kept_back(run, size * (left - 2))
        batches = self._batches(run, stops) if steps else []
        self._position += stops[-1] if steps else 0
        self._ahead, self._steps = run.after(stops[-1] if steps else 0), self._steps + steps
        return batches

    def final(self) -> State:
        return replace(self._start, position=self._position, source=None, done=True)

    def _kept_back(self, run: Run[CursorState], first: int) -> int:
        """Return how many entries move to the epoch's last step from the one at ``first``."""
        settings = self._settings
        if not self._walks.has_buckets:
            return kept_back(len(run), settings.rows, settings.world_size)
        buckets = self._walks.entries(run, np.arange(first, len(run)))
        return buckets_kept_back([len(bucket.key) for bucket in buckets], settings.world_size)

    def _piece_of_buckets(
        self, run: Run[CursorState], first: int, stop: int
    ) -> tuple[PlannedRow, int]:
        """Return this rank's part of a step with too few buckets, and 1 if that is a repeat."""
        settings = self._settings
        buckets = self._walks.entries(run, np.arange(first, stop))
        pieces = split_buckets([bucket.key for bucket in buckets], settings.world_size)
        (place,), repeats = deal(len(pieces), settings.rank, settings.world_size, None, first)
        at, keys = pieces[place]
        is_first_piece = not place or pieces[place - 1][0] != at
        return PlannedRow(keys, buckets[at].skips if is_first_piece else [], []), repeats

    def _batches(self, run: Run[CursorState], stops: list[int]) -> list[PlannedBatch]:
        settings, firsts = self._settings, [0, *stops[:-1]]
        seed = settings.seed if self._start.order == "mix" else None
        shares = [
            deal(stop - first, settings.rank, settings.world_size, seed, self._position + first)
            for first, stop in zip(firsts, stops, strict=True)
        ]
        places = [first + share.places for first, share in zip(firsts, shares, strict=True)]
        entries = iter(self._walks.entries(run, np.concatenate(places)))
        batches = []
        for first, stop, share in zip(firsts, stops, shares, strict=True):
            own = [next(entries) for _ in range(len(share.places))]
            repeats = share.repeats
            if self._shortens and stop - first < settings.world_size and self._walks.has_buckets:
                own[0], repeats = self._piece_of_buckets(run, first, stop)
            elif self._shortens and repeats and len(own) > 1:
                own, repeats = own[:-1], 0
            after = functools.partial(self._state, run, stop, self._position + stop)
            is_last = self._ended and stop == stops[-1]
            number = self._position + first
            batches.append(self._batch(own, repeats, number, self.final if is_last else after))
        return batches

    def _batch(
        self, entries: list[PlannedRow], repeats: int, number: int, after: Callable[[], State]
    ) -> PlannedBatch:
        real, pads = entries[: len(entries) - repeats], 0
        if self._settings.padded_sample is not None:
            entries, pads = real, repeats
        keys: Any = [entry.key for entry in entries]
        if keys and isinstance(keys[0], np.ndarray):  # A bucket is a whole batch.
            keys, repeats = keys[0], len(keys[0]) * repeats
        return PlannedBatch(
            Task(keys, self._start.epoch, number, pads),
            after,
            repeats,
            skips=[skip for entry in real for skip in entry.skips],
            sources=Counter(name for entry in real for name in entry.sources),
        )

    def _state(self, run: Run[CursorState], taken: int, position: int) -> State:
        return replace(self._start, position=position, source=to_plain(run.state(taken)))
