"""The plan of one epoch: it takes from the topmost cursor, and makes this rank's tasks."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.settings import Settings
from aioloader._data.cursor import Batch, Cursor, Entries, Run, Shared, Skip
from aioloader._data.keys import pick
from aioloader._engine.steps import Steps
from aioloader._engine.tasks import PlannedBatch, PlannedRange, Task, TaskRange
from aioloader._order import State
from aioloader._order.sharding import buckets_kept_back, deal, kept_back, split_buckets
from aioloader._order.state import CursorState, streams_in, what_outlasts

_ROWS_SKIPPED_AT_A_TIME = 8192
_UNEVEN_STEPS = 2
"""The last steps of an epoch may be short. They are planned apart, so that the rest are a range."""


@dataclass(frozen=True)
class Lookahead:
    """Says how far planning and fetching should run ahead of building."""

    batches: int = 0
    together: int | None = None
    """How many batches are fetched as a group, if not as many as go into one job."""
    grows: bool = False
    """Whether the first groups are small, since planning itself waits for data to be measured."""


class Plan:
    """The batches of one epoch, from where its pass starts. It is used on the loader's loop.

    A step is ``batch_size`` entries for each rank, or one if the entries are whole batches. Unless
    the cursor gives this rank's share alone, the plan takes the entries of all ranks and keeps its
    own. A state is then the same on every rank, and fits any number of them.
    """

    def __init__(
        self,
        cursor: Cursor,
        start: State,
        settings: Settings,
        shared: Shared,
        lookahead: Lookahead,
        steps: Steps,
        *,
        is_mixed: bool,
        shares: bool,
    ) -> None:
        self.lookahead, self._upcoming = lookahead, steps
        self._cursor, self._start, self._settings, self._shared = cursor, start, settings, shared
        self._is_mixed, self._shares = is_mixed and not shares, shares
        self._weight = settings.world_size if shares and cursor.is_share else 1
        """How much each entry adds to the position, which counts for the whole job."""
        self._to_replay = 0
        if shares and start.cursor is None and not start.done:
            self._to_replay = start.position // self._weight
        self._rank, self._ranks = (
            (0, 1) if cursor.is_share else (settings.rank, settings.world_size)
        )
        self._rows = 1 if cursor.gives_batches else settings.rows
        self._size = self._rows * self._ranks
        self._drops = settings.drop_last and not cursor.gives_batches
        fills = settings.drop_last or settings.wants_equal_batches or not start.avoids_repeats
        self._shortens = self._ranks > 1 and not fills
        """Whether the last steps are shortened, so that no rank has to repeat a row."""

        # Some entries must be in sight behind a step, before that step can be planned.
        self._in_sight = 0
        if self._shortens and (self._rows > 1 or cursor.gives_batches):
            self._in_sight = self._ranks  # If the next step lacks them, this one gives some up.
        elif self._drops and not (start.is_endless or cursor.is_live):
            self._in_sight = self._size  # If the next step lacks them, this one is the last.

        self._position, self._steps, self._ended = start.position, 0, start.done
        self._ahead = Run.empty(None)

    @property
    def position(self) -> int:
        """How many entries of the epoch are planned, those before a resume included."""
        return self._position

    @property
    def is_empty(self) -> bool:
        """Whether the epoch has ended without a single step."""
        return self._ended and not self._position

    @property
    def samples_to_measure(self) -> int:
        return sum(source.whole_layout.rows for source in self._shared.sources.values())

    async def count(self) -> int:
        """Walk to the end of the epoch without planning a batch, and return its steps."""
        self._position, self._ended = await self._cursor.count(), True
        return self._steps_in(self._position)

    async def take(self, count: int) -> Sequence[PlannedBatch]:
        """Return at most ``count`` more batches that are not skipped, and none only at the end."""
        at_a_time = _ROWS_SKIPPED_AT_A_TIME // self._settings.rows
        if self._shared.row_tokens or self._cursor.is_live:
            at_a_time = count  # Their steps may hold much memory.
        return await self._upcoming.next_to_send(self._plan_steps, count, at_a_time)

    async def _plan_steps(self, count: int) -> Sequence[PlannedBatch]:
        if self._ended:
            return []
        await self._replay()
        if self.lookahead.grows:
            count = min(count, 1 + 2 * self._steps)
        run = await self._entries_for(count)
        if self._cursor.ended and self._steps_in(len(run)) > 4 * _UNEVEN_STEPS:
            count = min(count, self._steps_in(len(run)) - _UNEVEN_STEPS)
        stops = self._step_ends(run, count)
        batches = self._batches(run, stops) if stops else []
        taken = stops[-1] if stops else 0
        self._position, self._steps = self._after(taken), self._steps + len(stops)
        self._ahead = run.after(taken)
        if self._ended:
            for on_planned in self._shared.on_planned.values():
                on_planned(None)
        return batches

    def cursor_state(self) -> CursorState | None:
        return self._cursor.state()

    def final(self) -> State:
        """Return the state once every batch is delivered."""
        if self._start.done:
            return self._start
        saved = self._cursor.state()
        state = self._cursor.checkpoint(self._start, self._position, saved)
        # Other ranks may have steps left, and merging then needs to know what this one has read.
        return replace(state, done=True, cursor=saved if self._shares else what_outlasts(saved))

    async def _replay(self) -> None:
        """Find this rank's place after a state of another's, by passing as many of its entries."""
        while self._to_replay and not self._cursor.ended:
            at_a_time = max(1, 2048 // self._ranks) * self._ranks
            self._to_replay -= len(await self._cursor.take(min(self._to_replay, at_a_time)))

    def _after(self, entries: int) -> int:
        return self._position + entries * self._weight

    def _steps_in(self, entries: int) -> int:
        return entries // self._size if self._drops else -(-entries // self._size)

    async def _entries_for(self, steps: int) -> Run:
        """Return the entries of at least one step, and of up to ``steps`` if they are at hand."""
        run, cursor = self._ahead, self._cursor
        least, most = self._size + self._in_sight, steps * self._size + self._in_sight
        while len(run) < least and not cursor.ended:
            # A stream's error comes after the whole steps before it, and is raised again then.
            has_a_step = len(run) >= self._size
            needed = least if has_a_step or not cursor.raises_again else self._size
            try:
                run = Run.joined([run, await cursor.take(most - len(run), needed - len(run))])
            except Exception:
                if has_a_step and cursor.raises_again:
                    break
                raise
            if len(run) and self._settings.max_wait is not None:
                break  # The clock has cut this batch.
        return run

    def _step_ends(self, run: Run, most: int) -> Sequence[int]:
        """Return where each step that can be planned now ends in the run, and note the last."""
        size = self._size
        if self._cursor.ended:
            left = self._steps_in(len(run))
            steps, self._ended = min(most, left), left <= most
        else:
            left, steps = 0, min(most, max(1, (len(run) - self._in_sight) // size))
        if steps * size <= len(run) and not 0 < left < steps + _UNEVEN_STEPS:
            return range(size, steps * size + 1, size)
        stops = [min(size * (step + 1), len(run)) for step in range(steps)]
        if self._shortens and 2 <= left <= steps + 1:
            stops[left - 2] -= self._kept_back(run, size * (left - 2))
        return stops

    def _kept_back(self, run: Run, first: int) -> int:
        """Return how many entries move to the epoch's last step from the one at ``first``."""
        if not self._cursor.gives_batches:
            return kept_back(len(run), self._rows, self._ranks)
        buckets = run.entries(np.arange(first, len(run))).keys
        return buckets_kept_back([len(bucket.keys) for bucket in buckets], self._ranks)

    def _batches(self, run: Run, stops: Sequence[int]) -> Sequence[PlannedBatch]:
        is_even = isinstance(stops, range) and len(stops) > 1
        if is_even and (whole := self._cursor.joined_batches(run, len(stops))) is not None:
            assert whole.number is not None
            task = Task(whole.keys, self._start.epoch, 0, draws=whole.draws)
            return self._range(run, task, range(whole.number, whole.number - len(stops), -1))

        firsts = [0, *stops[:-1]]
        places, counts, repeats = self._own_places(firsts, stops)
        entries, batches, at = run.entries(places), [], 0
        if is_even and not (entries.skips or self._cursor.gives_batches):
            task = self._batch(
                entries._replace(sources=None), 0, len(places), 0, 0, self.final
            ).task
            numbers = range(self._position, self._after(stops[-1]), self._size * self._weight)
            return replace(
                self._range(run, task, numbers), traces=entries.traces, sources=entries.sources
            )

        for first, stop, count, repeated in zip(firsts, stops, counts, repeats, strict=True):
            after: Callable[[], State] = functools.partial(
                self._state, run, stop, self._after(stop)
            )
            if self._ended and stop == stops[-1]:
                after = self.final
            if self._shortens and stop - first < self._ranks and self._cursor.gives_batches:
                own, repeated = self._piece_of_buckets(run, first, stop)
                batch = self._batch(own, 0, 1, repeated, self._after(first), after)
            else:
                batch = self._batch(entries, at, count, repeated, self._after(first), after)
            if self._shared.on_planned:
                batch = batch._replace(on_delivered=self._release(run.state(stop)))
            batches.append(batch)
            at += count
        return batches

    def _range(self, run: Run, whole: Task, numbers: range) -> PlannedRange:
        """Return the run's first steps, which are all full, given their tasks end to end."""
        position, weight = self._position, self._weight

        def state_at(stop: int) -> State:
            return self._state(run, stop, position + stop * weight)

        stops = range(self._size, len(numbers) * self._size + 1, self._size)
        steps = PlannedRange(TaskRange(whole, self._settings.rows, numbers), state_at, stops)
        if self._shared.on_planned:
            steps.on_delivered = [self._release(run.state(stop)) for stop in stops]
        return steps

    def _own_places(
        self, firsts: Sequence[int], stops: Sequence[int]
    ) -> tuple[Indices, list[int], list[int]]:
        """Return this rank's places in some steps, how many each step has, and how many repeat."""
        if self._ranks == 1:
            counts = [stop - first for first, stop in zip(firsts, stops, strict=True)]
            return np.arange(stops[-1]), counts, [0] * len(stops)
        places, repeats = [], []
        for first, stop in zip(firsts, stops, strict=True):
            is_permuted = self._is_mixed and stop - first == self._size
            seed = self._settings.seed if is_permuted else None
            own, repeated = deal(
                stop - first, self._rank, self._ranks, seed, self._position + first
            )
            if self._shortens and repeated and len(own) > 1:
                own, repeated = own[:-1], 0
            places.append(first + own)
            repeats.append(repeated)
        return np.concatenate(places), [len(own) for own in places], repeats

    def _piece_of_buckets(self, run: Run, first: int, stop: int) -> tuple[Entries, int]:
        """Return this rank's part of a step with too few buckets, and 1 if that is a repeat."""
        buckets = run.entries(np.arange(first, stop))
        pieces = split_buckets([np.arange(len(one.keys)) for one in buckets.keys], self._ranks)
        (place,), repeats = deal(len(pieces), self._rank, self._ranks, None, first)
        at, rows = pieces[place][0], pieces[place][1].tolist()
        bucket: Batch = buckets.keys[at]
        values = bucket.values and [bucket.values[row] for row in rows]
        piece = Batch(pick(bucket.keys, rows), values=values)
        is_first_piece = not place or pieces[place - 1][0] != at
        skips = buckets.skips.get(at, ()) if is_first_piece else ()
        traces = buckets.traces and buckets.traces[at]
        return Entries(
            [piece], None, {0: skips}, None, [traces and [traces[row] for row in rows]]
        ), repeats

    def _batch(
        self,
        entries: Entries,
        first: int,
        count: int,
        repeats: int,
        position: int,
        after: Callable[[], State],
    ) -> PlannedBatch:
        """Return the batch of ``count`` entries, of which the last ``repeats`` are fill."""
        settings, stop = self._settings, first + count
        if self._cursor.gives_batches:
            keys, padding, draws, number, values = entries.keys[first]
            pads, traces = padding, entries.traces and entries.traces[first]
            if repeats:  # One padded_sample stands for the whole bucket.
                padding, pads = len(keys), 1
        else:
            keys, values = entries.keys[first:stop], entries.values and entries.values[first:stop]
            padding, pads, draws, number = repeats, repeats, None, None
            traces = entries.traces and entries.traces[first:stop]
            if self._ranks < settings.world_size or (self._shares and self._ranks > 1):
                # Ranks that read their own files count the same positions, for other samples.
                draws = [settings.rank] * count
        if settings.padded_sample is None:
            pads = 0
        elif padding:
            keys, values, padding = keys[:-padding], values and values[:-padding], pads

        task = Task(
            keys, self._start.epoch, position if number is None else number, pads, draws, values
        )
        if not entries.skips and entries.sources is None:
            return PlannedBatch(task, after, padding, traces=traces)
        real = range(first, stop - repeats)
        skips: list[Skip] = [skip for at in real for skip in entries.skips.get(at, ())]
        names = entries.sources or [()] * stop
        sources = Counter(itertools.chain.from_iterable(names[first : stop - repeats]))
        return PlannedBatch(task, after, padding, skips=skips, sources=sources, traces=traces)

    def _state(self, run: Run, taken: int, position: int) -> State:
        return self._cursor.checkpoint(self._start, position, run.state(taken))

    def _release(self, saved: Any) -> Callable[[], None]:
        """Return what lets generators and queues forget a batch's items once it is delivered."""
        streams = streams_in(saved)
        calls = [planned(streams[name]) for name, planned in self._shared.on_planned.items()]

        if len(calls) == 1:
            return calls[0]

        def release() -> None:
            for call in calls:
                call()

        return release
