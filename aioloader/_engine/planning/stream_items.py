"""A stream's samples, as the items of an ``IteratedPlanner``.

Each rank reads a user's stream whole, and keeps its rows of each global batch. Files, in
contrast, are split between the ranks before they are read.
"""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.context import io_context
from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import StorageFailure
from aioloader._base.waiting import open_blocking, task_group
from aioloader._base.work import READ
from aioloader._data.keys import BatchContext, SampleContext
from aioloader._data.node import Node
from aioloader._data.reading import blame, read_in_process, reason_for
from aioloader._data.streams import DROPPED, Stream
from aioloader._engine.planning.backlog import Backlog, backlog_for
from aioloader._engine.planning.file_reader import StreamFileReader
from aioloader._engine.planning.input_queue import InputQueue
from aioloader._engine.planning.protocol import lookahead_for, wants_equal_batches
from aioloader._engine.planning.reader import IterableReader, source_state, used_before
from aioloader._engine.planning.sample_copy import copy_sample
from aioloader._engine.settings import Settings
from aioloader._engine.stats import StatsCollector
from aioloader._engine.tasks import PlannedBatch, Task
from aioloader._order import Shuffle, State
from aioloader._order.identity import files_identity, identity_of
from aioloader._order.state import STREAM_ORDERS, stream_order


class StreamItems:
    """The ``Items`` of a stream: the samples that its filters keep, which travel in the tasks."""

    def __init__(self, stream: Stream, settings: Settings, shuffle: Shuffle) -> None:
        self._filters, self.node = stream.split()
        self.iterable, self._files = stream.iterable, stream.files
        self.backlog = backlog_for(stream.iterable, copy_sample)
        self.user_objects: Sequence[object] = [stream.iterable, self.backlog]
        self._ranks = settings.world_size if stream.files is None else 1
        self.per_batch = settings.rows * self._ranks
        self.lookahead = lookahead_for(self.node, settings)
        self._settings = settings
        self._shuffle = Shuffle.PARTIAL if shuffle is Shuffle.ADAPTIVE else shuffle
        self._shortens = False
        """Whether the running pass has short batches on some ranks, in place of repeats."""
        self._epoch = 0
        self._opening_state: dict[str, Any] | None = None
        """The stream's own state as the latest pass began to read."""

    def count(self) -> int:
        if self._filters is not None or not hasattr(self.iterable, "__len__"):
            raise TypeError("This loader reads a stream of unknown length, so it has no len().")
        return len(self.iterable)

    def fresh_state(self, epoch: int) -> State:
        settings, kind = self._settings, ""
        if self._files is not None:
            kind = f"files split {settings.world_size} ways, {STREAM_ORDERS[self._shuffle]}"
        return State(settings.seed, epoch, "stream", "row", None, kind, settings.world_size, 0)

    def accept(self, state: State) -> State:
        if self._files is not None and _is_in_mid_epoch(state):
            open_blocking(self._files.open)
            state = self._with_files_identity(state)
        self._opening_state = None
        return state

    async def identified(self, start: State) -> State:
        if self._files is None or start.done:
            return start
        await self._files.open()
        return await to_thread.run_sync(self._with_files_identity, start)

    def _with_files_identity(self, state: State) -> State:
        """The files are listed anew for each pass, so between epochs they may change."""
        assert self._files is not None
        names, sizes, _ = self._files.listing()
        now = dataclasses.replace(state, identity=identity_of(files_identity(names, sizes), []))
        if _is_in_mid_epoch(state):
            state.check(now)
        return now

    def ranks_to_feed(self, start: State) -> int:
        return self._ranks if self._avoids_repeats(start) and self._settings.rows > 1 else 0

    def _avoids_repeats(self, start: State) -> bool:
        fills = self._settings.drop_last or wants_equal_batches(self._settings)
        return self._ranks > 1 and start.avoids_repeats and not fills

    def carried_over(self, stopped_at: Callable[[], State | None]) -> dict[str, Any] | None:
        """Give back to a stream that has a state the samples that were read ahead."""
        source = self._opening_state if (state := stopped_at()) is None else state.source
        return (
            {"state": source["state"]} if isinstance(source, dict) and "state" in source else None
        )

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._opening_state = epoch, None

    @contextlib.asynccontextmanager
    async def reading(
        self, start: State, queue: InputQueue, stats: StatsCollector
    ) -> AsyncIterator[None]:
        self._epoch, self._shortens = start.epoch, self._avoids_repeats(start)
        if self._filters is None:
            async with self._reading_unfiltered(start, queue, stats):
                yield
            return
        unfiltered = InputQueue((start.source or {}).get("read", 0))
        stage = FilterStage(
            self._filters,
            unfiltered,
            queue,
            start,
            self._settings,
            stats,
            self._files is not None,
            self.backlog,
        )
        async with self._reading_unfiltered(start, unfiltered, stats), task_group() as group:
            group.start_soon(stage.run)
            yield
            group.cancel_scope.cancel()

    def batch(self, items: list[Any], position: int, after: Callable[[], State]) -> PlannedBatch:
        """Keep this rank's rows of one global batch. Fill, if any, repeats one of that batch."""
        settings, ranks = self._settings, self._ranks
        rank = settings.rank % ranks
        places = np.arange(rank, len(items), ranks)
        padding = -(-len(items) // ranks) - len(places)
        if self._shortens and len(places):
            padding = 0
        pads = padding if settings.padded_sample is not None else 0
        if padding and not pads:
            places = np.append(places, (rank - len(items) % ranks) % len(items))
        mine = items if ranks == 1 else [items[at] for at in places.tolist()]
        # Ranks that read their own files count the same positions, for different samples.
        draws = [settings.rank] * len(mine) if ranks < settings.world_size else None
        task = Task(places + position, self._epoch, position, pads, draws, mine)
        return PlannedBatch(task, after, padding)

    def _reading_unfiltered(
        self, start: State, queue: InputQueue, stats: StatsCollector
    ) -> contextlib.AbstractAsyncContextManager[None]:
        if self._files is not None:
            source, shuffle = self._files, stream_order(start)
            return StreamFileReader(source, queue, self._settings, start.epoch, shuffle).running()
        cut_anywhere = self._filters is not None or self._settings.max_wait is not None
        save_every = 1 if cut_anywhere else self.per_batch
        reader = IterableReader(self.iterable, queue, start, save_every, self.backlog)
        reader.convert, reader.on_positioned = copy_sample, self._note_opening_state
        reader.also_saves_before = self.ranks_to_feed(start)
        reader.read_time = stats.plan.steps.totals[READ]
        return reader.running()

    def _note_opening_state(self) -> None:
        self._opening_state = source_state(self.iterable)


def _is_in_mid_epoch(state: State) -> bool:
    return state.position > 0 and not state.done


@dataclasses.dataclass
class FilterStage:
    """Runs a stream's filters, and the maps before them, ahead of batching.

    Each sample that is kept carries ``read``, the number of samples read up to it, from which a
    resumed pass goes on.
    """

    operations: Node
    unfiltered: InputQueue
    kept: InputQueue
    start: State
    settings: Settings
    stats: StatsCollector
    from_files: bool
    """Whether the samples come as ``Row``s, and stay so to let later errors name their place."""
    backlog: Backlog | None

    async def run(self) -> None:
        at_a_time = max(self.settings.concurrency, self.settings.rows)
        try:
            while True:
                await self.kept.room.until(self.kept.has_room)
                first = self.unfiltered.taken
                if not (samples := await self.unfiltered.take(1, at_a_time)):
                    return self.kept.end({**(self.unfiltered.final_source_state or {}), "read": 0})
                await self._filter(samples, first)
        except Exception as error:
            self.kept.end(error=error)

    async def _filter(self, samples: list[Any], first: int) -> None:
        batch = BatchContext(self.start.seed, self.start.epoch, prefetched=samples)
        keys = np.arange(first, first + len(samples))
        context = SampleContext.of(batch, len(samples))
        runner = io_context().coroutines
        assert runner is not None
        results = await read_in_process(self.operations, keys, context, runner)
        for key, result in enumerate(results, first):
            if isinstance(result, FailedSample):
                if not self.settings.skips or isinstance(result.error, StorageFailure):
                    raise blame(result.error, self.operations, key, samples[key - first])
                self.stats.skip(key, reason_for(result.error))
            elif result is not DROPPED:
                own_state = self.unfiltered.source_state_at(key + 1) or {}
                item = (result, *samples[key - first][1:]) if self.from_files else result
                self.kept.put(item, {**own_state, "read": key + 1})
                continue
            if self.backlog is not None:
                self.backlog.replace(used_before(self.start) + key, DROPPED)
