"""The cursor that picks a source for each row, and starts each source again when it runs out."""

import functools
import heapq
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.waiting import task_group
from aioloader._order.cursors.runs import LENGTH, Cursor, Run, Spawn, Walk, new_table
from aioloader._order.cursors.source import SourceWalk
from aioloader._order.cursors.states import CursorState, MixState, changed

logger = logging.getLogger("aioloader")


def pick_sources(shares: Sequence[float], counts: Sequence[int], rows: int) -> Indices:
    """Return the sources of the next rows, after each has given ``counts``.

    Of the sources that are not ahead of their share, each row goes to the one that would fall
    behind it first. That keeps every source within one row of its share. Floats meet only
    division, which rounds alike everywhere.
    """
    counts, picks, total = list(counts), [], sum(counts)
    waiting = sorted((counts[source] / share, source) for source, share in enumerate(shares))
    ready: list[tuple[float, int]] = []
    for row in range(total + 1, total + rows + 1):
        while waiting and (waiting[0][0] < row or not ready):
            source = heapq.heappop(waiting)[1]
            heapq.heappush(ready, ((counts[source] + 1) / shares[source], source))
        due, source = heapq.heappop(ready)
        counts[source] += 1
        heapq.heappush(waiting, (due, source))
        picks.append(source)
    return np.array(picks, np.int64)


@dataclass
class MixWalk:
    """The ``Walk`` of a mix."""

    name: str
    sources: Mapping[str, Walk]
    weights: Mapping[str, float]

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the rows that each source gives, for those that give any."""
        most = max(self.weights.values())
        total = math.fsum(weight / most for weight in self.weights.values())
        shares = {name: self.weights[name] / most / total for name in sorted(self.weights)}
        return {name: share for name, share in shares.items() if share}

    def start(self) -> MixState:
        sources = {name: walk.start() for name, walk in sorted(self.sources.items())}
        return MixState(self.shares, dict.fromkeys(self.shares, 0), sources)

    def accept(self, saved: CursorState) -> MixState:
        if not isinstance(saved, MixState):
            raise changed("The state was not saved on a mix", self.name)
        sources = dict(saved.sources)
        for name, walk in self.sources.items():
            if name not in sources:
                logger.warning("The source %r is new, so it starts at its beginning.", walk.name)
            sources[name] = walk.accept(sources[name]) if name in sources else walk.start()
        for name in sorted(saved.sources.keys() - self.shares.keys()):
            logger.warning("The source %r is absent or has weight 0, and keeps its place.", name)
        same = saved.weights == self.shares and saved.counts.keys() == self.shares.keys()
        counts = saved.counts if same else dict.fromkeys(self.shares, 0)
        return MixState(self.shares, counts, dict(sorted(sources.items())))

    def following(self, saved: CursorState) -> NoReturn:
        raise AssertionError("A mix has no last row.")

    def cursor(self, state: Any, spawn: Spawn) -> "MixCursor":
        return MixCursor(self, state, spawn)


class MixCursor:
    """Takes from all sources at once, so that they are measured side by side."""

    ended = False

    def __init__(self, walk: MixWalk, state: MixState, spawn: Spawn) -> None:
        self._state, self._shares = state, walk.shares
        self._sources = [
            _Repeating(walk.sources[name], state.sources[name], spawn) for name in self._shares
        ]

    async def take(self, count: int) -> Run[MixState]:
        before, names = self._state, list(self._shares)
        picks = pick_sources([*self._shares.values()], [before.counts[n] for n in names], count)
        table = new_table(count)
        runs: dict[int, Run[CursorState]] = {}

        async def take_from(source: int, places: Indices) -> None:
            runs[source] = await self._sources[source].take(len(places))
            table[places] = runs[source].table

        async with task_group() as group:
            for source in sorted(set(picks.tolist())):
                group.start_soon(take_from, source, np.flatnonzero(picks == source))
        state_after = functools.partial(_state_after, before, names, picks, runs)
        self._state = state_after(count)
        owners = {source: iter(run.owners) for source, run in runs.items()}
        return Run.of(table, state_after, [next(owners[source]) for source in picks.tolist()])


def _state_after(
    before: MixState,
    names: list[str],
    picks: Indices,
    runs: Mapping[int, Run[CursorState]],
    taken: int,
) -> MixState:
    counts, sources = dict(before.counts), dict(before.sources)
    for source, count in enumerate(np.bincount(picks[:taken]).tolist()):
        if count:
            counts[names[source]] += count
            sources[names[source]] = runs[source].state(count)
    return MixState(before.weights, counts, sources)


class _Repeating:
    """Walks one epoch of a source after another. It does nothing before its first use."""

    def __init__(self, walk: Walk, state: CursorState, spawn: Spawn) -> None:
        self._walk, self._state, self._spawn = walk, state, spawn
        self._cursor: Cursor | None = None
        self._barren_epochs = 0

    async def take(self, count: int) -> Run[CursorState]:
        runs = []
        while count:
            cursor = self._cursor = self._cursor or self._walk.cursor(self._state, self._spawn)
            runs.append(run := await cursor.take(count))
            count -= len(run)
            if (run.table[:, LENGTH] > 0).any():
                self._barren_epochs = 0
            if cursor.ended:
                self._cursor, self._state = None, run.state(len(run))
                if isinstance(self._walk, SourceWalk):  # A pack's state has moved on by itself.
                    self._state = self._walk.following(self._state)
                # The epoch that had the last token counts too, and a resumed one may have none.
                self._barren_epochs += 1
                if self._barren_epochs > 3:
                    raise empty_source(self._walk.name, "all its samples are empty or skipped")
        return Run.joined(runs)


def empty_source(name: str, why: str) -> ValueError:
    return ValueError(
        f"The source {name!r} is empty: {why}. Leave it out of the mix, or give it a weight of 0."
    )
