"""The cursor that joins samples end to end and cuts them into rows of one length."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from aioloader._base.arrays import Indices, ranges
from aioloader._order.cursors.mixture import MixWalk
from aioloader._order.cursors.runs import (
    KEY,
    LENGTH,
    START,
    RowContent,
    Run,
    Spawn,
    new_table,
)
from aioloader._order.cursors.source import SourceWalk
from aioloader._order.cursors.states import (
    CursorState,
    Document,
    DocumentsState,
    SplitState,
    changed,
)

_REMEMBERED = 3
"""How many finished samples a state keeps the lengths of."""
_FIRST_DOCUMENTS = 16


@dataclass
class SplitWalk:
    """The ``Walk`` of ``pack(split=True)``."""

    name: str
    part: int
    length: int
    documents: SourceWalk | MixWalk
    sources: Mapping[str, SourceWalk]
    """The sources under ``documents`` in the order of their parts, by their names in this pack."""

    def start(self) -> SplitState:
        return SplitState(self.length, self.documents.start())

    def accept(self, saved: CursorState) -> SplitState:
        if not isinstance(saved, SplitState) or saved.length != self.length:
            raise changed(f"The state was not saved with pack({self.length})", self.name)
        documents = self.documents.accept(saved.documents)
        for name, _, key, length, start in saved.begun + saved.finished:
            if start > length or (name in self.sources and key >= self.sources[name].layout.rows):
                raise changed("The state is damaged: it names a token that is not there", self.name)
        return SplitState(self.length, documents, saved.row, saved.begun, saved.finished)

    def cursor(self, state: SplitState, spawn: Spawn) -> "SplitCursor":
        return SplitCursor(self, state, spawn)

    def table_of(self, documents: Sequence[Document]) -> Indices:
        """Return the table of those documents whose sources this pack still has."""
        parts = {name: walk.part for name, walk in self.sources.items()}
        kept = [(parts[name], *rest) for name, *rest in documents if name in parts]
        return np.array(kept, np.int64).reshape(-1, 5)

    def documents_of(self, table: Indices) -> tuple[Document, ...]:
        names = list(self.sources)
        return tuple((names[part], *rest) for part, *rest in table.tolist())


class SplitCursor:
    """Keeps a buffer of measured samples, the first of which may be partly used."""

    def __init__(self, walk: SplitWalk, state: SplitState, spawn: Spawn) -> None:
        self._walk, self._row = walk, state.row
        self._documents = walk.documents.cursor(state.documents, spawn)
        self._epoch = state.documents.epoch
        self._buffer: Run[DocumentsState] = Run.of(
            walk.table_of(state.begun), lambda _: state.documents
        )
        self._begun = len(self._buffer)
        self._finished = walk.table_of(state.finished)
        self._set_aside = tuple(one for one in state.begun if one[0] not in walk.sources)
        self._checked = False
        self.ended = False

    async def take(self, count: int) -> Run[SplitState]:
        if not self._checked:
            await self._check_lengths(np.concatenate([self._finished, self._buffer.table]))
        await self._fill(count * self._walk.length)
        rows = _SplitRows(
            self._walk, self._buffer, self._row, self._begun, self._finished, self._set_aside
        )
        count = min(count, -(-rows.tokens // self._walk.length))
        table = new_table(count, self._walk.part, self._epoch)
        table[:, KEY], table[:, LENGTH] = np.arange(self._row, self._row + count), 1
        done, used, self._finished = rows.progress(count)
        self._buffer, self._begun = self._buffer.after(done), max(0, self._begun - done)
        self._row, self.ended = self._row + count, not len(self._buffer)
        if used:
            self._buffer = replace(self._buffer, table=self._buffer.table.copy())
            self._buffer.table[0, START] += used
        return Run.of(table, rows.state_after, [rows] * count)

    async def _fill(self, tokens: int) -> None:
        """Buffer more than this many tokens, so that the next row's start is known too."""
        runs, have, count = [self._buffer], int(_sizes(self._buffer.table).sum()), len(self._buffer)
        while have <= tokens and not self._documents.ended:
            # Asking for many more than are needed would wait for the next window too early.
            needed = (tokens - have) * count // max(have, 1) if have else count
            more = _FIRST_DOCUMENTS + min(needed, 16 * count)
            runs.append(await self._documents.take(more))
            have, count = have + int(_sizes(runs[-1].table).sum()), count + len(runs[-1])
        self._buffer = Run.joined(runs)

    async def _check_lengths(self, table: Indices) -> None:
        sources = list(self._walk.sources.values())
        for part, epoch, key, length, _ in table.tolist():
            source = sources[part]
            assert source.measure is not None
            if (now := int((await source.measure(np.array([key]), epoch))[0])) != length:
                what = f"Sample {key} had {length} tokens when the state was saved, and now has "
                raise changed(
                    f"{what}{max(now, 0)}, so the tokenizer or the data differs", source.name
                )
        self._checked = True


def _sizes(table: Indices) -> Indices:
    return np.maximum(table[:, LENGTH], 0) - table[:, START]


@dataclass
class _SplitRows:
    """The rows that one buffer gives, from row ``first`` of the epoch on."""

    walk: SplitWalk
    buffer: Run[DocumentsState]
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
        """Return how many samples the rows finish, the tokens used of the next, and the last."""
        tokens = rows * self.walk.length
        done = int(np.searchsorted(self._ends, tokens, side="right"))
        used = tokens - int(self._ends[done] - self._sizes[done]) if done < len(self._ends) else 0
        last = self.buffer.table[np.flatnonzero(self._sizes[:done])[-_REMEMBERED:]]
        last[:, START] = last[:, LENGTH]
        return done, used, np.concatenate([self.finished, last])[-_REMEMBERED:]

    def state_after(self, rows: int) -> SplitState:
        walk, (done, used, finished) = self.walk, self.progress(rows)
        if done == len(self.buffer):
            return SplitState(walk.length, walk.documents.following(self.buffer.state(done)))
        stop = max(done + 1, self.begun)
        begun = self.buffer.table[done:stop].copy()
        begun[0, START] += used
        return SplitState(
            walk.length,
            self.buffer.state(stop),
            self.first + rows,
            walk.documents_of(begun) + self.set_aside,
            walk.documents_of(finished),
        )

    def contents(self, numbers: Indices) -> list[RowContent]:
        table, ends = self.buffer.table, self._ends
        starts = (numbers - self.first) * self.walk.length
        stops = np.minimum(starts + self.walk.length, self.tokens)
        firsts = np.searchsorted(ends, starts, side="right")
        counts = np.searchsorted(ends, stops) - firsts + 1
        samples, row = ranges(firsts, counts), np.repeat(np.arange(len(numbers)), counts)
        samples, row = (one[self._sizes[samples] > 0] for one in (samples, row))
        # A sample's token 0 would stand here among the joined tokens.
        origins = ends[samples] - table[samples, LENGTH]
        pieces = np.empty((len(samples), 6), np.int64)
        pieces[:, :5] = table[samples]
        pieces[:, START] = np.maximum(starts[row] - origins, pieces[:, START])
        pieces[:, 5] = np.minimum(stops[row] - origins, pieces[:, LENGTH])
        edges = np.searchsorted(row, np.arange(len(numbers) + 1)).tolist()
        skipped, none = self._skipped, table[:0]
        return [
            RowContent(pieces[start:stop], skipped.get(number - self.first, none))
            for number, start, stop in zip(numbers.tolist(), edges, edges[1:], strict=False)
        ]

    @functools.cached_property
    def _skipped(self) -> dict[int, Indices]:
        """The skipped samples, by the row that has the last token before them."""
        places = np.flatnonzero(self.buffer.table[:, LENGTH] < 0)
        rows = np.maximum(self._ends[places] - 1, 0) // self.walk.length
        return {row: self.buffer.table[places[rows == row]] for row in set(rows.tolist())}
