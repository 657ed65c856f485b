"""The cursors that make rows of measured samples, for ``pack`` and ``BucketSampler``.

What a row holds depends on the lengths of all the samples before it, so these orders cannot be
computed at a position. They are walked, using only keys and lengths.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from aioloader._base.arrays import Indices, edges_of, ranges
from aioloader._data.cursor import LENGTH, START, Cursor, Entries, Run, Scope, Skip, new_table
from aioloader._data.lanes import MakeInput, input_cursor
from aioloader._data.source import SourceCursor
from aioloader._order import State, derive_seed
from aioloader._order.fitting import Fitted, Fitting
from aioloader._order.permutation import digest
from aioloader._order.shares import in_hand
from aioloader._order.state import (
    CursorState,
    Document,
    GroupState,
    Lane,
    SplitState,
    changed,
    weights_in,
)

STOP = 5
"""The column that a table of pieces adds to those of a run: the token at which a piece stops."""

_REMEMBERED = 3
"""How many finished samples a state keeps the lengths of."""
_FEW_DOCUMENTS = 16
_FIRST_DOCUMENTS = 1100


class Rows(NamedTuple):
    """What some packed rows or buckets hold."""

    numbers: Indices
    edges: Indices
    """Where each row's samples start in the two arrays below, and where the last row's end."""
    places: Indices
    """Where the samples are in the run that they were taken from."""
    pieces: Indices
    """For each sample, its line of that run's table, and then ``STOP``."""

    def spans(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.edges.tolist())


MakeEntries = Callable[[Rows, Run], Entries]
"""Is given some rows and their run of samples."""


def _with_skips(
    entries: Entries, rows: Rows, samples: Run, skipped: Mapping[int, Indices]
) -> Entries:
    """Add to rows' entries their ``skipped`` samples, whose places are given by row number."""
    skips: dict[int, list[Skip]] = {}
    for at, number in enumerate(rows.numbers.tolist()) if skipped else ():
        if number in skipped:
            found = samples.entries(skipped[number]).skips
            skips[at] = [skip for place in sorted(found) for skip in found[place]]
    return entries._replace(skips=skips)


class SplitCursor(Cursor):
    """Joins samples end to end, and cuts them into rows of one length.

    It keeps a buffer of measured samples, the first of which may be partly used. ``sources`` has
    the cursors under ``documents`` by their names in this pack, in the order of their parts. It is
    empty if the samples have no index. A resume then reads the one in hand from ``documents``.
    """

    def __init__(
        self,
        length: int,
        make_documents: MakeInput,
        sources: Mapping[str, SourceCursor],
        make_entries: MakeEntries,
        scope: Scope,
        saved: SplitState | None,
    ) -> None:
        self.length, self.sources, self.make_entries = length, sources, make_entries
        documents = input_cursor(make_documents, scope.below(), saved.documents if saved else None)
        self._documents, self._scope = documents, scope
        self.is_live, self.is_share = documents.is_live, scope.shares
        if saved is not None and saved.begun and not sources:
            _refuse_other_weights(documents, saved.documents, scope)
        for name, _, key, tokens, start in (saved.begun + saved.finished) if saved else ():
            if start > tokens or (name in sources and key >= sources[name].whole_layout.rows):
                raise changed(
                    "The state is damaged: it names a token that is not there", scope.name
                )
        self._begin(saved)

    def _begin(self, saved: SplitState | None) -> None:
        place = self._documents.state()
        assert place is not None
        start = SplitState(self.length, place)
        if saved is not None:
            start = SplitState(self.length, place, saved.row, saved.begun, saved.finished)
        self.epoch, self.ended = self._documents.epoch, False
        self._row, self._last_run = start.row, Run.empty(start)
        self._to_check: SplitState | None = start
        self._buffer = Run.of(self._table_of(start.begun), lambda _: place)
        self._begun = len(self._buffer)
        self._finished = self._table_of(start.finished)
        self._set_aside: tuple[Document, ...] = ()
        if self.sources:
            self._set_aside = tuple(one for one in start.begun if one[0] not in self.sources)

    def _table_of(self, documents: Sequence[Document]) -> Indices:
        """Return the table of those documents whose sources this pack still has."""
        parts = {name: part for part, name in enumerate(self.sources)}
        kept = [(parts[name], *rest) for name, *rest in documents if name in parts]
        return np.array(kept, np.int64).reshape(-1, 5)

    def documents_of(self, table: Indices) -> tuple[Document, ...]:
        names = list(self.sources) or [""]
        return tuple((names[part], *rest) for part, *rest in table.tolist())

    def header(self) -> State:
        return replace(self._documents.header(), grouping=f"pack({self.length}, split=True)")

    def state(self) -> SplitState:
        place = self._documents.state()
        if self.ended and place is not None:
            return SplitState(self.length, place, self._row)
        state: SplitState = self._last_run.state(len(self._last_run))
        return state

    def next_epoch(self) -> None:
        self._documents.next_epoch()
        self._begin(None)

    async def take(self, count: int, least: int | None = None) -> Run:
        if self._to_check is not None:
            await self._resume(self._to_check)
            self._to_check = None
        least = least if self.is_live and least else count
        await self._fill(least * self.length)
        rows = _SplitRows(
            self, self._buffer, self._row, self._begun, self._finished, self._set_aside
        )
        at_hand = -(-rows.tokens // self.length)
        # Until the end, the last row is held back, since the next row's start is not known yet.
        count = min(count, at_hand if self._documents.ended else at_hand - 1)
        run = Run.of(new_table(count, self.epoch, self._row), rows.state_after, rows.entries)

        done, used, self._finished = rows.progress(count)
        self._buffer, self._begun = self._buffer.after(done), max(0, self._begun - done)
        self._row, self.ended, self._last_run = self._row + count, not len(self._buffer), run
        if used:
            self._use_up(used)
        return run

    def _use_up(self, tokens: int) -> None:
        """Note that this many more tokens of the first sample are in rows."""
        self._buffer = replace(self._buffer, table=self._buffer.table.copy())
        self._buffer.table[0, START] += tokens

    async def _fill(self, tokens: int) -> None:
        """Buffer more than this many tokens, so that the next row's start is known too."""
        runs, have, count = [self._buffer], int(_sizes(self._buffer.table).sum()), len(self._buffer)
        while have <= tokens and not self._documents.ended:
            # Asking for many more than are needed would wait for the next window too early.
            needed = (tokens - have) * count // have if have else count
            more = _FEW_DOCUMENTS + min(needed, 16 * count)
            if self.is_live:  # Whatever is at hand is taken, and nothing more is waited for.
                runs.append(await self._documents.take(max(more, _FIRST_DOCUMENTS), 1))
            else:
                runs.append(await self._documents.take(more, more))
            have, count = have + int(_sizes(runs[-1].table).sum()), count + len(runs[-1])
        self._buffer = Run.joined(runs)

    async def _resume(self, start: SplitState) -> None:
        """Check that the samples around a loaded state still have their lengths."""
        sources = list(self.sources.values())
        for part, epoch, key, length, _ in [*self._finished.tolist(), *self._buffer.table.tolist()]:
            source = sources[part]
            _check_length(key, length, await source.length_of(key, epoch), source.name)
        if start.begun and not sources:
            _, _, key, length, used = start.begun[0]
            self._buffer = await self._documents.take(1)
            _check_length(key, length, int(self._buffer.table[:, LENGTH].sum()), self._scope.name)
            self._use_up(used)


def _check_length(key: int, before: int, now: int, source: str) -> None:
    if now != before:
        what = f"Sample {key} had {before} tokens when the state was saved, and now has "
        raise changed(f"{what}{max(now, 0)}, so the tokenizer or the data differs", source)


def _sizes(table: Indices) -> Indices:
    """Return the tokens that each sample still has to give."""
    return np.maximum(table[:, LENGTH], 0) - table[:, START]


@dataclass
class _SplitRows:
    """The rows that one buffer gives, from row ``first`` of the epoch on."""

    cursor: SplitCursor
    buffer: Run
    first: int
    begun: int
    """How many of the buffer's first samples came from a state, and not from the cursor below."""
    finished: Indices
    set_aside: tuple[Document, ...]
    """The begun samples of sources that the mix no longer has, kept for their return."""

    def __post_init__(self) -> None:
        self._sizes = _sizes(self.buffer.table)
        self._ends = np.cumsum(self._sizes)
        self.tokens = int(self._sizes.sum())

    def progress(self, rows: int) -> tuple[int, int, Indices]:
        """Return the position after this many rows.

        That is the documents used up, the tokens taken from the next one, and the last three
        finished documents, which a resume checks.
        """
        tokens = rows * self.cursor.length
        done = int(np.searchsorted(self._ends, tokens, side="right"))
        used = 0
        if done < len(self._ends):
            used = tokens - int(self._ends[done] - self._sizes[done])
        if not self.cursor.sources:
            return done, used, self.finished  # Samples with no index cannot be read again.
        last = self.buffer.table[np.flatnonzero(self._sizes[:done])[-_REMEMBERED:]]
        last[:, START] = last[:, LENGTH]
        return done, used, np.concatenate([self.finished, last])[-_REMEMBERED:]

    def state_after(self, rows: int) -> SplitState:
        cursor, (done, used, finished) = self.cursor, self.progress(rows)
        if done == len(self.buffer):
            return SplitState(cursor.length, self.buffer.state(done), self.first + rows)
        if cursor.is_share and not cursor.sources:
            before, after = self.buffer.state(done), self.buffer.state(done + 1)
            length, start = self.buffer.table[done, [LENGTH, START]].tolist()
            documents = in_hand(before, after, start + used, length)
            return SplitState(cursor.length, documents, self.first + rows)
        stop = max(done + 1, self.begun)
        begun = self.buffer.table[done:stop].copy()
        begun[0, START] += used
        return SplitState(
            cursor.length,
            self.buffer.state(stop if cursor.sources else done),
            self.first + rows,
            cursor.documents_of(begun) + self.set_aside,
            cursor.documents_of(finished),
        )

    def entries(self, places: Indices) -> Entries:
        table, ends, length = self.buffer.table, self._ends, self.cursor.length
        starts = places * length
        stops = np.minimum(starts + length, self.tokens)
        firsts = np.searchsorted(ends, starts, side="right")
        counts = np.searchsorted(ends, stops) - firsts + 1
        samples, row = ranges(firsts, counts), np.repeat(np.arange(len(places)), counts)
        has_tokens = self._sizes[samples] > 0
        samples, row = samples[has_tokens], row[has_tokens]

        # A sample's token 0 would stand here among the joined tokens.
        origins = ends[samples] - table[samples, LENGTH]
        pieces = np.empty((len(samples), 6), np.int64)
        pieces[:, :STOP] = table[samples]
        pieces[:, START] = np.maximum(starts[row] - origins, pieces[:, START])
        pieces[:, STOP] = np.minimum(stops[row] - origins, pieces[:, LENGTH])

        edges = np.searchsorted(row, np.arange(len(places) + 1))
        rows = Rows(self.first + places, edges, samples, pieces)
        entries = self.cursor.make_entries(rows, self.buffer)
        return _with_skips(entries, rows, self.buffer, self._skipped)

    @functools.cached_property
    def _skipped(self) -> dict[int, Indices]:
        """The places of the skipped samples, by the row that has the last token before them."""
        places = np.flatnonzero(self.buffer.table[:, LENGTH] < 0)
        rows = np.maximum(self._ends[places] - 1, 0) // self.cursor.length
        return {self.first + row: places[rows == row] for row in set(rows.tolist())}


class GroupCursor(Cursor):
    """Forms rows or buckets of whole samples, from one group of samples at a time.

    It holds one group's rows, and a buffer of the measured samples after it. A resume fits the
    group again, and passes over the rows that were delivered.
    """

    def __init__(
        self,
        fitting: Fitting,
        make_documents: MakeInput,
        make_entries: MakeEntries,
        scope: Scope,
        saved: GroupState | None,
        *,
        grouping: str,
        seed: int = 0,
    ) -> None:
        self._fitting, self._make_entries = fitting, make_entries
        self._scope, self._grouping, self._seed = scope, grouping, seed
        place = saved.documents if saved else None
        self._documents = input_cursor(make_documents, scope.below(), place, self._mark_delivered)
        self.is_live, self.is_share = self._documents.is_live, scope.shares
        if saved is not None and saved.taken:
            _refuse_other_weights(self._documents, saved.documents, scope)
        self._begin(saved)

    def _begin(self, saved: GroupState | None) -> None:
        place = self._documents.state()
        assert place is not None
        start = GroupState(self._fitting.length, place)
        if saved is not None:
            start = msgspec.structs.replace(saved, documents=place)
        self.epoch, self.ended = self._documents.epoch, False
        self._row, self._buffer = start.row, Run.empty(place)
        self._start = start
        self._group: _Group | None = None

    def header(self) -> State:
        return replace(self._documents.header(), grouping=self._grouping)

    def state(self) -> GroupState:
        place = self._documents.state()
        if self.ended and place is not None:
            return GroupState(self._start.length, place, self._row)
        return self._start if self._group is None else self._group.state_after(self._row, 0)

    def next_epoch(self) -> None:
        self._documents.next_epoch()
        self._begin(None)

    async def take(self, count: int, least: int | None = None) -> Run:
        runs = [Run.empty(self.state())]
        while count and not self.ended:
            if self._group is None or self._row == self._group.stop:
                self._group = await self._next_group()
            group, first = self._group, self._row
            self._row = min(first + count, group.stop)
            self.ended = group.end is not None and self._row == group.stop
            table = new_table(self._row - first, self.epoch, first)
            state_after = functools.partial(group.state_after, first)
            runs.append(Run.of(table, state_after, functools.partial(group.entries, first)))
            count -= len(table)
        return Run.joined(runs)

    async def _next_group(self) -> "_Group":
        fitting, documents = self._fitting, self._documents
        size = fitting.group_size(self._buffer.table[:, LENGTH])
        while size is None and not documents.ended:
            more = await documents.take(max(_FIRST_DOCUMENTS, len(self._buffer) // 2))
            self._buffer = Run.joined([self._buffer, more])
            size = fitting.group_size(self._buffer.table[:, LENGTH])
        samples = self._buffer.first(len(self._buffer) if size is None else size)
        self._buffer = self._buffer.after(len(samples))

        # Only the first group after a resume has rows that were delivered already.
        delivered = self._start.taken if self._group is None else 0
        first, lengths = self._row - delivered, samples.table[:, LENGTH]
        fitted = fitting.fit(lengths, derive_seed(self._seed, self.epoch, first))
        start = GroupState(fitting.length, samples.state(0), first, 0, digest(lengths))
        if delivered and (self._start.lengths != start.lengths or delivered > fitted.rows):
            what = "The samples had other lengths when the state was saved"
            raise changed(f"{what}, so the tokenizer or the data differs", self._scope.name)
        if self.is_share:
            start = msgspec.structs.replace(start, size=len(samples), after=self._buffer.state(0))
        end = self._buffer.state(0) if size is None else None
        return _Group(samples, fitted, start, end, self._make_entries)

    def _mark_delivered(self, table: Indices, lane: Lane, epoch: int) -> None:
        """Fit an old rank's group again, and leave out the samples of its delivered rows."""
        if digest(table[:, LENGTH]) != lane.lengths:
            what = "The samples had other lengths when the state was saved"
            raise changed(f"{what}, so the tokenizer or the data differs", self._scope.name)
        fitted = self._fitting.fit(table[:, LENGTH], derive_seed(self._seed, epoch, lane.first_row))
        table[fitted.places[: fitted.edges[min(lane.used, fitted.rows)]], LENGTH] = -1


def _refuse_other_weights(documents: Cursor, saved: CursorState, scope: Scope) -> None:
    """Raise ``StateError`` if samples that must be read again would now be others."""
    if weights_in(documents.state()) != weights_in(saved):
        what = "The mixture differs, and under this pack() or in buckets it cannot change on resume"
        raise changed(what, scope.name)


@dataclass
class _Group:
    """The rows that one group of samples was fitted into."""

    samples: Run
    fitted: Fitted
    start: GroupState
    end: CursorState | None
    """In an epoch's last group, the state after its samples."""
    make_entries: MakeEntries

    @property
    def stop(self) -> int:
        return self.start.row + self.fitted.rows

    def state_after(self, first: int, taken: int) -> GroupState:
        start, row = self.start, first + taken
        if row == self.stop and self.end is not None:
            return GroupState(start.length, self.end, row)
        return msgspec.structs.replace(start, row=row, taken=row - start.row)

    def entries(self, first: int, places: Indices) -> Entries:
        table, edges, numbers = self.samples.table, self.fitted.edges, places + first
        starts = edges[numbers - self.start.row]
        counts = edges[numbers - self.start.row + 1] - starts
        own = self.fitted.places[ranges(starts, counts)]
        pieces = np.concatenate([table[own], table[own, LENGTH, None]], axis=1)
        rows = Rows(numbers, edges_of(counts), own, pieces)
        # A group's skips go on record with its first row.
        failed = np.flatnonzero(table[:, LENGTH] < 0)
        skipped = {self.start.row: failed} if len(failed) else {}
        return _with_skips(self.make_entries(rows, self.samples), rows, self.samples, skipped)
