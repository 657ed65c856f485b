"""``mix`` and ``repeat``, which are endless: a source that runs out starts its next epoch."""

import functools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices, grouped
from aioloader._base.waiting import hold_together, task_group
from aioloader._data.cursor import EPOCH, LENGTH, Cursor, Entries, Run, Scope, new_table
from aioloader._data.display import listed
from aioloader._data.keys import Keys, as_list, source_salt
from aioloader._data.node import Identity, Node
from aioloader._data.routing import Route, Router
from aioloader._data.source import cursor_of
from aioloader._order import State
from aioloader._order.fitting import pick_sources
from aioloader._order.state import CursorState, MixState, changed, full_name

logger = logging.getLogger("aioloader")

_MOST_BARREN_EPOCHS = 3
"""The epoch that had the last token counts too, and a resumed one may have none left."""

MakeCursor = Callable[[Node, Scope, CursorState | None], Cursor]


class Pick(NamedTuple):
    """The key of one row of endless data."""

    part: int
    epoch: int
    """The epoch that this source is in."""
    key: Any

    def __index__(self) -> int:
        """Return a number of this row's own, from which a later ``random_map`` draws."""
        return (source_salt(str(self.part), self.epoch) + operator.index(self.key)) % (1 << 63)


class _Endless(Router):
    """Routes each ``Pick`` to its source, with other random draws in each of that one's epochs."""

    def __init__(self, sources: Mapping[str, Node], *, is_mixed: bool) -> None:
        super().__init__(list(sources.values()))
        self.names = list(sources)
        is_mixed = is_mixed or self.traits.is_mixed
        self.traits = replace(
            self.traits, regroups=True, is_indexed=False, is_endless=True, is_mixed=is_mixed
        )

    def identity(self) -> Identity:
        return Identity()

    def route(self, keys: Keys) -> list[Route]:
        picks, routes = as_list(keys), []
        for part, rows in grouped(np.array([pick.part for pick in picks], np.int64)):
            _, epochs, own = zip(*(picks[row] for row in rows.tolist()), strict=True)
            inner = np.array(own, np.int64) if isinstance(own[0], int) else list(own)
            branches = None
            if not isinstance(self.parts[part], MixNode):  # That tells its sources apart itself.
                salts = {epoch: source_salt(self.names[part], epoch) for epoch in set(epochs)}
                branches = np.array([salts[epoch] for epoch in epochs])
            routes.append(Route(part, inner, rows, branches))
        return routes

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return hold_together([self.parts[one.part].hold(one.keys) for one in self.route(keys)])

    def name_of(self, key: Pick) -> Any:
        source, name = self.parts[key.part], self.names[key.part]
        if not name or isinstance(source, MixNode):
            return source.name_of(key.key)
        return name, source.name_of(key.key)

    def locate(self, key: Pick) -> str | None:
        return self.parts[key.part].locate(key.key)

    def locate_value(self, key: Pick, value: Any) -> str | None:
        return self.parts[key.part].locate_value(key.key, value)

    def rows_in_a_pass(self) -> int:
        what = "A mix is" if self.traits.is_mixed else "Repeated data is"
        raise TypeError(f"{what} endless, so it has no len(). Stop after a number of steps.")


class MixNode(_Endless):
    """The rows of several named sources, by weight. A nested mix's are named ``outer/inner``."""

    def __init__(
        self, sources: Mapping[str, Node], weights: Mapping[str, float], prefix: str = ""
    ) -> None:
        self._own_names, self.weights, self._prefix = list(sources), weights, prefix
        named = {}
        for own, source in sources.items():
            name = full_name(prefix, own)
            if isinstance(source, MixNode):
                source = MixNode(source.sources, source.weights, name)
            named[name] = source
        super().__init__(named, is_mixed=True)

    @property
    def sources(self) -> dict[str, Node]:
        return dict(zip(self._own_names, self.parts, strict=True))

    def describe(self) -> str:
        sources = [f"{name!r}: {source.describe()}" for name, source in self.sources.items()]
        weights = [f"{name!r}: {weight:g}" for name, weight in self.weights.items()]
        return f"mix({{{listed(sources, str)}}}, {{{listed(weights, str)}}})"

    def around(self, step: Callable[[Node], Node]) -> Node:
        return self.then(step)

    def then(self, step: Callable[[Node], Node]) -> Node:
        """Add the step to each source, so that a sample's draws do not depend on the mixture."""
        sources = {name: source.then(step) for name, source in self.sources.items()}
        return MixNode(sources, self.weights, self._prefix)

    def cursor(
        self, scope: Scope, saved: CursorState | None, make: MakeCursor = cursor_of
    ) -> Cursor:
        """``make`` gives the cursor of each source that is no mix itself."""
        return MixCursor(self, scope, saved, make)


def sources_of(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield a mix's sources by their full names, through nested mixes. Other data has no name."""
    if not isinstance(node, MixNode):
        yield "", node
        return
    for name, source in node.sources.items():
        for inner, leaf in sources_of(source):
            yield full_name(name, inner), leaf


def cursor_by_source(
    node: Node, scope: Scope, saved: CursorState | None, make: MakeCursor
) -> Cursor:
    """Return a node's cursor, in which ``make`` gives that of each of ``sources_of(node)``."""
    return (
        node.cursor(scope, saved, make) if isinstance(node, MixNode) else make(node, scope, saved)
    )


class RepeatNode(_Endless):
    """The rows of finite data, in one epoch after another."""

    def __init__(self, inner: Node) -> None:
        super().__init__({"": inner}, is_mixed=False)

    def describe(self) -> str:
        return f"{self.parts[0].describe()}.repeat()"

    def around(self, step: Callable[[Node], Node]) -> Node:
        return RepeatNode(step(self.parts[0]))

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        source = cursor_of(self.parts[0], scope.source(""), saved)
        return RepeatCursor(source, scope, 0)


class RepeatCursor(Cursor):
    """Takes one epoch of a source after another. Its state is the source's, which has the epoch."""

    epoch = 0

    def __init__(self, source: Cursor, scope: Scope, part: int) -> None:
        self._source, self._scope, self._part = source, scope, part
        self.is_live = source.is_live
        self._barren_epochs = 0

    def header(self) -> State:
        return replace(self._scope.header("repeat"), grouping="repeat()")

    def state(self) -> CursorState | None:
        return self._source.state()

    async def take(self, count: int, least: int | None = None) -> Run:
        source, runs, taken = self._source, [], 0
        least = least or count
        while taken < least:
            if source.ended:
                self._barren_epochs += 1
                if self._barren_epochs > _MOST_BARREN_EPOCHS:
                    raise _empty(self._scope.name, "all its samples are empty or skipped")
                source.next_epoch()
            runs.append(await source.take(count - taken, least - taken))
            taken += len(runs[-1])
            if (runs[-1].table[:, LENGTH] > 0).any():
                self._barren_epochs = 0
        run = Run.joined(runs)
        return Run.of(run.table, run.state, functools.partial(self._entries, run))

    def _entries(self, run: Run, places: Indices) -> Entries:
        entries, part = run.entries(places), self._part
        pairs = zip(run.table[places, EPOCH].tolist(), as_list(entries.keys), strict=True)
        return entries._replace(keys=[Pick(part, epoch, key) for epoch, key in pairs])


class MixCursor(Cursor):
    """Gives each row to the source that would first fall behind its weight."""

    epoch = 0

    def __init__(
        self, node: MixNode, scope: Scope, saved: CursorState | None, make: MakeCursor
    ) -> None:
        if not isinstance(saved, MixState | None):
            raise changed("The state was not saved on a mix", scope.name)
        self._scope, self._carries = scope, node.traits.is_prefetched
        self._shares = _shares_of(node.weights)
        self._names = list(self._shares)

        # A source that the mix no longer has keeps its place, for when it comes back.
        places = dict(saved.sources) if saved else {}
        cursors: dict[str, Cursor] = {}
        for part, (name, source) in enumerate(node.sources.items()):
            own = scope.source(name)
            cursor = cursor_by_source(source, own, places.get(name), make)
            # It is refused now, since its first turn may be days off.
            if name in self._shares and _has_no_samples(source):
                raise _empty(own.name, "it has no samples")
            if saved and name not in places and scope.shared.is_loading:
                logger.warning("The source %r is new, so it starts at its beginning.", own.name)
            cursors[name] = RepeatCursor(cursor, own, part)
            place = cursor.state()
            assert place is not None
            places[name] = place
        self._sources = [cursors[name] for name in self._names]
        self.is_live = any(source.is_live for source in self._sources)

        counts = dict.fromkeys(self._names, 0)
        if saved and saved.weights == self._shares and saved.counts.keys() == counts.keys():
            counts = saved.counts
        if saved and scope.shared.is_loading:
            for name in sorted(saved.sources.keys() - self._shares.keys()):
                logger.warning(
                    "The source %r is absent or has weight 0, and keeps its place.", name
                )
        self._state = MixState(self._shares, counts, dict(sorted(places.items())))

    def header(self) -> State:
        return replace(self._scope.header("mix"), grouping="a mix")

    def state(self) -> MixState:
        return self._state

    async def take(self, count: int, least: int | None = None) -> Run:
        if self.is_live and least:
            count = least
        before = self._state
        counts = [before.counts[name] for name in self._names]
        picks = pick_sources(list(self._shares.values()), counts, count)
        table, offsets = new_table(count), np.empty(count, np.int64)
        runs: dict[int, Run] = {}

        async def take_from(source: int, places: Indices) -> None:
            runs[source] = await self._sources[source].take(len(places))
            table[places], offsets[places] = runs[source].table, np.arange(len(places))

        # All sources are asked at once, so that they are measured side by side.
        async with task_group() as group:
            for source, places in grouped(picks):
                group.start_soon(take_from, source, places)

        def state_after(taken: int) -> MixState:
            counts, sources = dict(before.counts), dict(before.sources)
            for source, given in enumerate(np.bincount(picks[:taken]).tolist()):
                if given:
                    counts[self._names[source]] += given
                    sources[self._names[source]] = runs[source].state(given)
            return MixState(before.weights, counts, sources)

        def entries(places: Indices) -> Entries:
            parts = [
                (some, self._counted(runs[source].entries(offsets[places[some]]), source))
                for source, some in grouped(picks[places])
            ]
            return Entries.merged(parts)

        self._state = state_after(count)
        return Run.of(table, state_after, entries)

    def _counted(self, entries: Entries, source: int) -> Entries:
        """Return a source's entries with its name on them."""
        count, own = len(entries.keys), (full_name(self._scope.name, self._names[source]),)
        sources: list[Any] = [own] * count
        if entries.sources is not None:
            sources = [(*own, *inner) for inner in entries.sources]
        # The fetch stage joins tasks, which must all have values if any has.
        values = entries.values or ([None] * count if self._carries else None)
        return entries._replace(sources=sources, values=values)


def _shares_of(weights: Mapping[str, float]) -> dict[str, float]:
    """Return the fraction of the rows that each source gives, for those that give any."""
    most = max(weights.values())
    total = math.fsum(weight / most for weight in weights.values())
    shares = {name: weights[name] / most / total for name in sorted(weights)}
    return {name: share for name, share in shares.items() if share}


def _has_no_samples(node: Node) -> bool:
    if node.traits.is_indexed:
        return len(node) == 0
    return bool(node.parts) and all(map(_has_no_samples, node.parts))


def _empty(name: str, why: str) -> ValueError:
    if not name:
        return ValueError("repeat() has nothing to repeat: the data is empty, or all is skipped.")
    return ValueError(
        f"The source {name!r} is empty: {why}. Leave it out of the mix, or give it a weight of 0."
    )
