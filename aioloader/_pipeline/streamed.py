"""Planning a stream: one reader a rank, which keeps its rows of each global batch."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.errors import StorageFailure
from aioloader._base.tasks import task_group
from aioloader._datasets import Dataset
from aioloader._datasets.awaiting import Awaiter, Failed
from aioloader._datasets.reading import blame
from aioloader._datasets.scope import Scope
from aioloader._datasets.streams import DROPPED, Stream
from aioloader._order import State
from aioloader._pipeline.feed import Feed
from aioloader._pipeline.file_stream import FilePump
from aioloader._pipeline.indexed import lookahead_for
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.plan import Lookahead, Plan, Step
from aioloader._pipeline.pump import Pump, snapshot
from aioloader._pipeline.recipe import Task, reason_for
from aioloader._pipeline.sample_copy import copy_sample
from aioloader._pipeline.settings import Settings


class StreamPlanner:
    def __init__(self, stream: Stream, settings: Settings, shuffle: bool) -> None:
        self._early, self.dataset = stream.split()
        self.residents = [stream.origin]
        self._stream = stream
        self._settings = settings
        self._shuffle = shuffle
        # Files are split between ranks before they are read.
        self._ranks = settings.world_size if stream.files is None else 1
        self._opening: dict[str, Any] | None = None
        """The stream's own state as the latest pass began to read."""

    def length(self) -> int:
        if self._early is not None or not hasattr(self._stream.origin, "__len__"):
            raise TypeError("This loader reads a stream of unknown length, so it has no len().")
        whole, rest = divmod(len(self._stream.origin), self._settings.rows * self._ranks)
        return whole + (rest > 0 and not self._settings.drop_last)

    def start(self, epoch: int) -> State:
        return dataclasses.replace(self._start(epoch), source=snapshot(self._stream.origin))

    def accept(self, state: State) -> State:
        state.check(self._start(state.epoch))
        self._opening = None
        return state

    def carried_over(self, state: State | None, epoch: int) -> State | None:
        source = self._opening if state is None else state.source
        if not isinstance(source, dict) or "state" not in source:
            return None
        return dataclasses.replace(self._start(epoch), source={"state": source["state"]})

    def _start(self, epoch: int) -> State:
        settings, kind = self._settings, ""
        if self._stream.files is not None:
            order = "shuffled in a buffer" if self._shuffle else "shuffle=False"
            kind = f"files split {settings.world_size} ways, {order}"
        return State(settings.seed, epoch, "stream", "row", None, kind, settings.world_size, 0)

    @contextlib.asynccontextmanager
    async def plan(
        self, state: State | None, epoch: int, awaiter: Awaiter, meter: Meter
    ) -> AsyncIterator[Plan]:
        start, settings = state or self._start(epoch), self._settings
        self._opening = None
        feed = Feed(start.position, timed=settings.max_wait is not None)
        lookahead = lookahead_for(self.dataset, settings)
        plan = _StreamPlan(start, settings, feed, self._ranks, lookahead)
        if start.done:
            feed.end(start.source)
            yield plan
        elif self._early is None:
            async with self._pump(start, feed, awaiter):
                yield plan
        else:
            raw = Feed((start.source or {}).get("read", 0))
            sieve = _Sieve(self._early, raw, feed, start, settings, awaiter, meter)
            async with self._pump(start, raw, awaiter), task_group() as group:
                group.start_soon(sieve.run)
                yield plan
                group.cancel_scope.cancel()

    def _pump(
        self, start: State, feed: Feed, awaiter: Awaiter
    ) -> contextlib.AbstractAsyncContextManager[None]:
        settings = self._settings
        if self._stream.files is not None:
            source = self._stream.files.made
            return FilePump(source, feed, settings, start.epoch, self._shuffle).running()
        cut_anywhere = self._early is not None or settings.max_wait is not None
        every = 1 if cut_anywhere else settings.rows * self._ranks
        pump = Pump(self._stream.origin, feed, start.seed, start.epoch, start.source, every)
        pump.convert, pump.rewound = copy_sample, self._note_opening
        return pump.running(awaiter.caller)

    def _note_opening(self) -> None:
        self._opening = snapshot(self._stream.origin)


@dataclasses.dataclass
class _Sieve:
    """Runs a stream's filters, and the maps before them, ahead of batching."""

    operations: Dataset
    raw: Feed
    kept: Feed
    start: State
    settings: Settings
    awaiter: Awaiter
    meter: Meter

    async def run(self) -> None:
        try:
            while True:
                await self.kept.room.until(self.kept.has_room)
                first = self.raw.taken
                rows = await self.raw.take(1, max(self.settings.concurrency, self.settings.rows))
                if not rows:
                    return self.kept.end({**(self.raw.last_bookmark or {}), "read": 0})
                await self._sift(rows, first)
        except Exception as error:
            self.kept.end(error=error)

    async def _sift(self, rows: list[Any], first: int) -> None:
        scope = Scope(self.start.seed, self.start.epoch, supplied=rows)
        keys = np.arange(first, first + len(rows))
        results = await self.awaiter.samples(self.operations, keys, scope)
        for key, result in enumerate(results, first):
            if isinstance(result, Failed):
                if not self.settings.skips or isinstance(result.error, StorageFailure):
                    raise blame(result.error, self.operations, key)
                self.meter.skip(key, reason_for(result.error))
            elif result is not DROPPED:
                self.kept.put(result, {**(self.raw.bookmark_at(key + 1) or {}), "read": key + 1})


class _StreamPlan:
    def __init__(
        self, start: State, settings: Settings, feed: Feed, ranks: int, lookahead: Lookahead
    ) -> None:
        self.lookahead = lookahead
        self._start = start
        self._settings = settings
        self._feed = feed
        self._ranks = ranks
        self._rank = settings.rank % ranks

    async def take(self, count: int) -> Sequence[Step]:
        unit, position = self._settings.rows * self._ranks, self._feed.taken
        rows = await self._feed.take(unit, count, self._settings.max_wait)
        if len(rows) < unit and self._settings.drop_last:
            return []
        return [self._step(rows[at : at + unit], position + at) for at in range(0, len(rows), unit)]

    def final(self) -> State:
        return self._after(self._feed.taken, self._feed.last_bookmark, done=True)

    def _step(self, rows: list[Any], start: int) -> Step:
        """Deal this rank its rows of one global batch. A short rank wraps round in that batch."""
        end = start + len(rows)
        places = np.arange(self._rank, len(rows), self._ranks)
        fill = -(-len(rows) // self._ranks) - len(places)
        pads = fill if self._settings.padded_sample is not None else 0
        if fill and not pads:
            places = np.append(places, (self._rank - len(rows) % self._ranks) % len(rows))
        mine = rows if self._ranks == 1 else [rows[at] for at in places.tolist()]
        # Ranks that read their own files count the same positions, for different samples.
        draws = (
            [self._settings.rank] * len(mine) if self._ranks < self._settings.world_size else None
        )
        task = Task(places + start, self._start.epoch, start, pads, draws, mine)
        if self._feed.exhausted and end == self._feed.taken:
            return Step(task, self.final, fill)
        return Step(task, functools.partial(self._after, end, self._feed.bookmark_at(end)), fill)

    def _after(self, position: int, bookmark: Any, done: bool = False) -> State:
        return dataclasses.replace(
            self._start,
            world_size=self._settings.world_size,
            position=position,
            source=bookmark,
            done=done,
        )
