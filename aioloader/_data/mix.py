"""``mix`` and ``repeat``, in which a source that runs out starts its next epoch."""

import functools
import logging
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from aioloader._base.arrays import Indices, grouped
from aioloader._base.waiting import hold_together, task_group
from aioloader._data.cursor import EPOCH, LENGTH, Cursor, Entries, Run, Scope, new_table
from aioloader._data.display import listed
from aioloader._data.keys import Keys, KeyTable, joined, key_at, keys_at, source_salt
from aioloader._data.node import Identity, Node
from aioloader._data.routing import Route, Router
from aioloader._data.source import cursor_of
from aioloader._order import State, mixing
from aioloader._order.state import CursorState, MixState, Recipe, changed, full_name

logger = logging.getLogger("aioloader")

_MOST_BARREN_EPOCHS = 3
"""The epoch that had the last token counts too, and a resumed one may have none left."""
_BARREN_EPOCHS_FOR_EACH_RANK = 32
"""A rank's share of a source with one row is empty in all but one of ``world_size`` epochs."""

MakeCursor = Callable[[Node, Scope, CursorState | None], Cursor]


class Pick(NamedTuple):
    """The key of one row of a mix or of repeated data."""

    part: int
    epoch: int
    """The epoch that this source is in."""
    key: Any

    def __index__(self) -> int:
        """Return a number of this row's own, from which a later ``random_map`` draws."""
        return (source_salt(str(self.part), self.epoch) + operator.index(self.key)) % (1 << 63)


class Picks(KeyTable):
    """The keys of several such rows.

    A line of the table has a row's part, that part's epoch, and the row's place among that part's
    own keys, which ``shared`` has by part.
    """

    shared: dict[int, Keys]

    @classmethod
    def of_part(cls, part: int, epochs: Indices, keys: Keys) -> Self:
        table = np.empty((len(keys), 3), np.int64)
        table[:, 0], table[:, 1], table[:, 2] = part, epochs, np.arange(len(keys))
        return cls(table, {part: keys})

    @classmethod
    def of(cls, keys: Keys) -> Self:
        """Return a table of keys that may be single ones."""
        if isinstance(keys, cls):
            return keys
        table = np.empty((len(keys), 3), np.int64)
        by_part: dict[int, list[Any]] = defaultdict(list)
        for row, (part, epoch, key) in enumerate(keys):
            table[row] = part, epoch, len(by_part[part])
            by_part[part].append(key)
        shared = {
            part: np.array(own, np.int64) if isinstance(own[0], int) else own
            for part, own in by_part.items()
        }
        return cls(table, shared)

    def by_part(self) -> Iterator[tuple[int, Indices, Keys]]:
        """Yield each part that has some of the rows, their places, and that part's own keys."""
        for part, rows in grouped(self.table[:, 0]):
            yield part, rows, keys_at(self.shared[part], self.table[:, 2][rows])

    def tolist(self) -> list[Pick]:
        return [
            Pick(part, epoch, key_at(self.shared[part], place))
            for part, epoch, place in self.table.tolist()
        ]

    def compacted(self) -> Self:
        return self.merged([self])

    @classmethod
    def merged(cls, tables: Sequence[Self]) -> Self:
        table, first = np.concatenate([one.table for one in tables]), 0
        keys: dict[int, list[Keys]] = defaultdict(list)
        counts: Counter[int] = Counter()
        for one in tables:
            for part, rows, own in one.by_part():
                table[first + rows, 2] = np.arange(counts[part], counts[part] + len(rows))
                keys[part].append(own)
                counts[part] += len(rows)
            first += len(one)
        return cls(table, {part: joined(own) for part, own in keys.items()})


class _GoesRound(Router):
    """Routes each ``Pick`` to its source, with other random draws in each of that one's epochs."""

    def __init__(self, sources: Mapping[str, Node], *, is_mixed: bool, is_endless: bool) -> None:
        super().__init__(list(sources.values()))
        self.names = list(sources)
        is_mixed = is_mixed or self.traits.is_mixed
        self.traits = replace(
            self.traits, regroups=True, is_indexed=False, is_endless=is_endless, is_mixed=is_mixed
        )

    def identity(self) -> Identity:
        return Identity()

    def route(self, keys: Keys) -> list[Route]:
        picks, routes = Picks.of(keys), []
        for part, rows, inner in picks.by_part():
            branches = None
            if not isinstance(self.parts[part], MixNode):  # That tells its sources apart itself.
                branches = np.empty(len(rows), np.int64)
                for epoch, places in grouped(picks.table[:, 1][rows]):
                    branches[places] = source_salt(self.names[part], epoch)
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

    def origins(self, key: Pick, trace: Any) -> list[dict[str, Any]]:
        source, name = self.parts[key.part], self.names[key.part]
        origins = source.origins(key.key, trace)
        return origins if isinstance(source, MixNode) else from_source(name, origins)

    def rows_in_a_pass(self) -> int:
        what = "A mix is" if self.traits.is_mixed else "Repeated data is"
        raise TypeError(f"{what} endless, so it has no len(). Stop after a number of steps.")


class MixNode(_GoesRound):
    """The rows of several named sources, by weight. A nested mix's are named ``outer/inner``.

    It is finite if every source that has a weight also has ``max_epochs``.
    """

    def __init__(self, sources: Mapping[str, Node], recipe: Recipe, prefix: str = "") -> None:
        self._own_names, self.recipe, self._prefix = list(sources), recipe, prefix
        named = {}
        for own, source in sources.items():
            name = full_name(prefix, own)
            if isinstance(source, MixNode):
                source = MixNode(source.sources, source.recipe, name)
            named[name] = source
        is_endless = bool(mixing.weighted(recipe.stages) - dict(recipe.max_epochs).keys())
        super().__init__(named, is_mixed=True, is_endless=is_endless)

    @property
    def sources(self) -> dict[str, Node]:
        return dict(zip(self._own_names, self.parts, strict=True))

    def describe(self) -> str:
        stages, max_epochs = self.recipe.stages, self.recipe.max_epochs
        sources = [f"{name!r}: {source.describe()}" for name, source in self.sources.items()]
        weights = _numbers_text(stages[0][1])
        if len(stages) > 1:
            texts = [f"({row}, {_numbers_text(own)})" for row, own in stages]
            weights = f"[{listed(texts, str)}]"
        limits = f", max_epochs={_numbers_text(dict(max_epochs))}" if max_epochs else ""
        return f"mix({{{listed(sources, str)}}}, {weights}{limits})"

    def rows_in_a_pass(self) -> int:
        if self.traits.is_endless:
            return super().rows_in_a_pass()
        stages, max_epochs = self.recipe.stages, dict(self.recipe.max_epochs)
        names = mixing.weighted(stages)
        if names != mixing.weighted(stages[-1:]):
            raise TypeError(
                "This mix drops a source before its last stage, so it has no len(). "
                "loader.count_steps() returns the coming epoch's steps."
            )
        sources = self.sources
        return sum(max_epochs[name] * sources[name].rows_in_a_pass() for name in names)

    def around(self, step: Callable[[Node], Node]) -> Node:
        return self.then(step)

    def then(self, step: Callable[[Node], Node]) -> Node:
        """Add the step to each source, so that a sample's draws do not depend on the mixture."""
        sources = {name: source.then(step) for name, source in self.sources.items()}
        return MixNode(sources, self.recipe, self._prefix)

    def cursor(
        self, scope: Scope, saved: CursorState | None, make: MakeCursor = cursor_of
    ) -> Cursor:
        """``make`` gives the cursor of each source that is no mix itself."""
        return MixCursor(self, scope, saved, make)


def from_source(name: str, origins: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return what ``Node.origins`` gave for a source, with the name that its mix has for it."""
    return [{**one, "source": full_name(name, one["source"] or "") or None} for one in origins]


def _numbers_text(numbers: Mapping[str, float]) -> str:
    return f"{{{listed([f'{name!r}: {number:g}' for name, number in numbers.items()], str)}}}"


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


class RepeatNode(_GoesRound):
    """The rows of finite data, in one epoch after another."""

    def __init__(self, inner: Node) -> None:
        super().__init__({"": inner}, is_mixed=False, is_endless=True)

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
        self.is_live, self.is_share = source.is_live, scope.shares
        self._stop: int | None = None
        self._barren_epochs, self._most_barren = 0, _MOST_BARREN_EPOCHS
        if scope.shares:
            self._most_barren = _BARREN_EPOCHS_FOR_EACH_RANK * scope.settings.world_size

    def header(self) -> State:
        return replace(self._scope.header("repeat"), grouping="repeat()")

    def state(self) -> CursorState | None:
        return self._source.state()

    def keep_to(self, first: int, stop: int) -> None:
        """Give only the epochs from ``first`` up to ``stop``, and end after them."""
        while self._source.epoch < first:
            self._source.next_epoch()
        self._stop, self._barren_epochs = stop, 0
        self._note_the_end()

    def _note_the_end(self) -> None:
        source = self._source
        coming_epoch = source.epoch + 1 if source.ended else source.epoch
        self.ended = self._stop is not None and coming_epoch >= self._stop

    async def take(self, count: int, least: int | None = None) -> Run:
        source, runs, taken = self._source, [], 0
        least = least or count
        while taken < least and not self.ended:
            if source.ended:
                self._barren_epochs += 1
                if self._barren_epochs > self._most_barren:
                    raise _empty(self._scope.name, "all its samples are empty or skipped")
                source.next_epoch()
                # A rank's share may jump over the epochs in which it is empty, past the last too.
                if self._stop is not None and source.epoch >= self._stop:
                    self.ended = True
                    break
            runs.append(await source.take(count - taken, least - taken))
            taken += len(runs[-1])
            if (runs[-1].table[:, LENGTH] > 0).any():
                self._barren_epochs = 0
            self._note_the_end()
        run = Run.joined(runs) if runs else Run.empty(source.state())
        return Run.of(run.table, run.state, functools.partial(self._entries, run))

    def _entries(self, run: Run, places: Indices) -> Entries:
        entries = run.entries(places)
        picks = Picks.of_part(self._part, run.table[places, EPOCH], entries.keys)
        return entries._replace(keys=picks)


class MixCursor(Cursor):
    """Gives each row to the source that would first fall behind its weight.

    The shares change when a stage begins, and when a source is picked that has no row left. Both
    are applied just before the next row, so a state has the shares of the last row that was given.
    """

    def __init__(
        self, node: MixNode, scope: Scope, saved: CursorState | None, make: MakeCursor
    ) -> None:
        if not isinstance(saved, MixState | None):
            raise changed("The state was not saved on a mix", scope.name)
        self._scope, self._carries = scope, node.traits.is_prefetched
        self._is_endless, self.is_share = node.traits.is_endless, scope.shares
        self._recipe, self._rank, self._ranks = node.recipe, 0, 1
        if saved is not None and scope.is_lane:
            self._recipe = saved.recipe or Recipe(((0, saved.weights),))
            self._rank, self._ranks = saved.rank, saved.ranks
        elif scope.shares:
            self._rank, self._ranks = scope.settings.rank, scope.settings.world_size

        row = 0 if saved is None else mixing.rows_given(saved)
        weighted = mixing.weighted(mixing.stages_from(self._recipe, row).stages)
        if missing := weighted - node.sources.keys():
            raise changed(f"The state still needs the source {min(missing)!r}", scope.name)
        self._sources: dict[str, RepeatCursor] = {}
        for part, (name, source) in enumerate(node.sources.items()):
            own = scope.source(name)
            cursor = cursor_by_source(source, own, saved.sources.get(name) if saved else None, make)
            # It is refused now, since its first turn may be days off.
            if name in weighted and _has_no_samples(source):
                raise _empty(own.name, "it has no samples")
            self._sources[name] = RepeatCursor(cursor, own, part)
        self.is_live = any(self._sources[name].is_live for name in weighted)

        if saved is None:
            epoch = 0 if self._is_endless else scope.epoch
            limits = self._recipe.max_epochs if epoch else ()
            first_epochs = tuple((name, epoch * limit) for name, limit in limits)
            saved = MixState({}, {}, {}, epoch=epoch, first_epochs=first_epochs)
        elif scope.shared.is_loading:
            _log_changed_sources(saved, node, scope.name)
        self._begin(saved)

    def _begin(self, saved: MixState) -> None:
        self.epoch, self._stops = saved.epoch, {}
        self._ahead: dict[str, Run] = {}
        """Rows that were taken for picks which never came, since another source left first."""
        first_epochs = dict(saved.first_epochs)
        for name, limit in self._recipe.max_epochs:
            first = first_epochs.get(name, 0)
            self._stops[name] = first + limit
            if name in self._sources:
                self._sources[name].keep_to(first, first + limit)

        # A source that the mix no longer has keeps its place, for when it comes back.
        places = dict(saved.sources)
        for name, source in self._sources.items():
            place = source.state()
            assert place is not None
            places[name] = place
        # A source that has left comes back if its limit has been raised.
        left = {name: stop for name, stop in saved.left if self._stops.get(name, stop + 1) <= stop}
        last_row = max(0, mixing.rows_given(saved) - saved.ranks)
        state = msgspec.structs.replace(
            saved,
            sources=dict(sorted(places.items())),
            left=tuple(left.items()),
        )
        self._state = self._reweighted(state, last_row)
        self._note_the_end()

    def _reweighted(self, state: MixState, row: int) -> MixState:
        shares = mixing.shares_at(self._recipe, row, dict(state.left))
        state = mixing.reweighted(state, shares, self._rank, self._ranks)
        if not self._scope.shares:
            return state
        recipe = mixing.stages_from(self._recipe, row)
        if self._scope.is_top:
            # No step above has rows in hand, and a long schedule would swell every rank's state.
            recipe = msgspec.structs.replace(recipe, stages=recipe.stages[:1])
        return msgspec.structs.replace(state, recipe=recipe)

    def _note_the_end(self) -> None:
        if not self._stops:
            return
        spent = {name for name, source in self._sources.items() if source.ended}
        gone = (spent - self._ahead.keys()) | dict(self._state.left).keys()
        self.ended = not mixing.shares_at(self._recipe, mixing.rows_given(self._state), gone)

    def header(self) -> State:
        order = "mix" if self._is_endless else "finite mix"
        return replace(self._scope.header(order), grouping="a mix")

    def state(self) -> MixState:
        return self._state

    def next_epoch(self) -> None:
        places, first_epochs = self._state.sources, tuple(self._stops.items())
        self._begin(MixState({}, {}, places, epoch=self.epoch + 1, first_epochs=first_epochs))

    async def take(self, count: int, least: int | None = None) -> Run:
        if self.is_live and least:
            count = least
        before, runs = self._state, [Run.empty(self._state)]
        while count and not self.ended:
            runs.append(await self._take_under_the_same_shares(count))
            count -= len(runs[-1])
            self._note_the_end()
        run = Run.joined(runs)
        return Run.of(run.table, lambda taken: run.state(taken) if taken else before, run.entries)

    async def _take_under_the_same_shares(self, count: int) -> Run:
        """Return the next rows, up to a new stage or the turn of a source that is spent."""
        row = mixing.rows_given(self._state)
        before = self._reweighted(self._state, row)
        stage_end = mixing.next_stage(self._recipe, row)
        if stage_end is not None:
            count = min(count, -(-(stage_end - row) // self._ranks))
        names, picks = list(before.weights), mixing.pick_sources(before, count)
        turns = dict(grouped(picks))
        runs: dict[int, Run] = {}

        async def take_from(source: int) -> None:
            runs[source] = await self._rows_of(names[source], len(turns[source]))

        # All sources are asked at once, so that they are measured side by side.
        async with task_group() as group:
            for source in turns:
                group.start_soon(take_from, source)

        for source, places in turns.items():
            if len(runs[source]) < len(places):
                count = min(count, int(places[len(runs[source])]))
        table, offsets = new_table(count), np.empty(count, np.int64)
        for source, places in turns.items():
            run, used = runs[source], places[places < count]
            table[used], offsets[used] = run.table[: len(used)], np.arange(len(used))
            if len(run) > len(used):
                self._ahead[names[source]] = run.after(len(used))

        def state_after(taken: int) -> MixState:
            counts, sources = dict(before.counts), dict(before.sources)
            for source, given in enumerate(np.bincount(picks[:taken]).tolist()):
                if given:
                    counts[names[source]] += given
                    sources[names[source]] = runs[source].state(given)
            return msgspec.structs.replace(before, counts=counts, sources=sources)

        def entries(places: Indices) -> Entries:
            parts = [
                (some, self._counted(runs[source].entries(offsets[places[some]]), names[source]))
                for source, some in grouped(picks[places])
            ]
            return Entries.merged(parts)

        self._state = state_after(count)
        if count < len(picks):
            name = names[picks[count]]
            left = tuple(sorted([*before.left, (name, self._stops[name])]))
            self._state = msgspec.structs.replace(self._state, left=left)
        return Run.of(table, state_after, entries)

    async def _rows_of(self, name: str, count: int) -> Run:
        """Return at least this many rows of a source, or else all that it has left."""
        ahead = self._ahead.pop(name, None)
        if ahead is None:
            return await self._sources[name].take(count)
        if len(ahead) >= count:
            return ahead
        return Run.joined([ahead, await self._sources[name].take(count - len(ahead))])

    def _counted(self, entries: Entries, name: str) -> Entries:
        """Return a source's entries with its name on them."""
        count, own = len(entries.keys), (full_name(self._scope.name, name),)
        sources: list[Any] = [own] * count
        if entries.sources is not None:
            sources = list(map(own.__add__, map(tuple, entries.sources)))
        # The fetch stage joins tasks, which must all have values if any has.
        values = entries.values or ([None] * count if self._carries else None)
        return entries._replace(sources=sources, values=values)


def _log_changed_sources(saved: MixState, node: MixNode, prefix: str) -> None:
    for name in sorted(node.sources.keys() - saved.sources.keys()):
        own = full_name(prefix, name)
        logger.warning("The source %r is new, so it starts at its beginning.", own)
    for name in sorted(saved.sources.keys() - mixing.weighted(node.recipe.stages)):
        logger.warning("The source %r is absent or has weight 0, and keeps its place.", name)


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
