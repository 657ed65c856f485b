"""The cursor that forms rows or buckets of whole samples, from one group of samples at a time."""

import functools
from dataclasses import dataclass

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.cursors.mixture import MixWalk
from aioloader._order.cursors.runs import KEY, LENGTH, RowContent, Run, Spawn, new_table
from aioloader._order.cursors.source import SourceWalk
from aioloader._order.cursors.states import (
    CursorState,
    DocumentsState,
    GroupState,
    MixState,
    SourceState,
    changed,
)
from aioloader._order.fitting import Fitting
from aioloader._order.permutation import derive_seed, digest

_FIRST_DOCUMENTS = 1100


@dataclass
class GroupWalk:
    """The ``Walk`` of ``pack(split=False)`` and of a ``BucketSampler``."""

    name: str
    part: int
    fitting: Fitting
    documents: SourceWalk | MixWalk
    seed: int

    def start(self) -> GroupState:
        return GroupState(self.fitting.length, self.documents.start())

    def accept(self, saved: CursorState) -> GroupState:
        length = self.fitting.length
        if not isinstance(saved, GroupState) or saved.length != length:
            raise changed(f"The state was not saved with pack({length}, split=False)", self.name)
        documents = self.documents.accept(saved.documents)
        if _mixture(documents) != _mixture(saved.documents):
            what = "The mixture differs, and under pack(split=False) it cannot change on resume"
            raise changed(what, self.name)
        return GroupState(length, documents, saved.row, saved.taken, saved.lengths)

    def cursor(self, state: GroupState, spawn: Spawn) -> "GroupCursor":
        return GroupCursor(self, state, spawn)


def _mixture(state: CursorState) -> object:
    """Return the weights in a state, those of nested mixes included, or ``None`` for no mix."""
    if not isinstance(state, MixState):
        return None
    return state.weights, [
        _mixture(state.sources[name]) for name in sorted(state.weights.keys() & state.sources)
    ]


class GroupCursor:
    """Holds one group's rows, and a buffer of the measured samples after it."""

    def __init__(self, walk: GroupWalk, state: GroupState, spawn: Spawn) -> None:
        self._walk, self._row = walk, state.row
        self._documents = walk.documents.cursor(state.documents, spawn)
        self._epoch = state.documents.epoch
        self._buffer: Run[DocumentsState] = Run.empty(state.documents)
        self._resumed: GroupState | None = state
        self._group: _Group | None = None

    @property
    def ended(self) -> bool:
        group = self._group
        return group is not None and group.following is not None and self._row == group.stop

    async def take(self, count: int) -> Run[GroupState]:
        runs = []
        while count and not self.ended:
            if self._group is None or self._row == self._group.stop:
                self._group = await self._next_group()
            group, first = self._group, self._row
            self._row = min(first + count, group.stop)
            table = new_table(self._row - first, self._walk.part, self._epoch)
            table[:, KEY], table[:, LENGTH] = np.arange(first, self._row), 1
            state_after = functools.partial(group.state_after, first)
            runs.append(Run.of(table, state_after, [group] * len(table)))
            count -= len(table)
        return Run.joined(runs)

    async def _next_group(self) -> "_Group":
        fitting, documents = self._walk.fitting, self._documents
        while (size := fitting.group_size(self._buffer.table[:, LENGTH])) is None:
            more = await documents.take(max(_FIRST_DOCUMENTS, len(self._buffer) // 2))
            self._buffer = Run.joined([self._buffer, more]) if len(self._buffer) else more
            if documents.ended:
                size = fitting.group_size(self._buffer.table[:, LENGTH])
                break
        samples, start = self._buffer.table[:size], self._buffer.state(0)
        self._buffer = self._buffer.after(len(samples))
        resumed, self._resumed = self._resumed, None
        first = self._row - (resumed.taken if resumed else 0)
        rows = fitting.fit(samples[:, LENGTH], derive_seed(self._walk.seed, self._epoch, first))
        state = GroupState(fitting.length, start, first, 0, digest(samples[:, LENGTH]))
        if (
            resumed
            and resumed.taken
            and (resumed.lengths != state.lengths or resumed.taken > len(rows))
        ):
            what = "The samples had other lengths when the state was saved"
            raise changed(f"{what}, so the tokenizer or the data differs", self._walk.name)
        following = self._walk.documents.following(self._buffer.state(0)) if size is None else None
        return _Group(samples, rows, state, following)


@dataclass
class _Group:
    """The rows that one group of samples was fitted into."""

    samples: Indices
    rows: list[list[int]]
    """The places of each row's samples."""
    start: GroupState
    following: SourceState | None
    """In an epoch's last group, the state of the samples in the next epoch."""

    @property
    def stop(self) -> int:
        return self.start.row + len(self.rows)

    def state_after(self, first: int, taken: int) -> GroupState:
        start, row = self.start, first + taken
        if row == self.stop and self.following is not None:
            return GroupState(start.length, self.following)
        return GroupState(start.length, start.documents, row, row - start.row, start.lengths)

    def contents(self, numbers: Indices) -> list[RowContent]:
        pieces = np.concatenate([self.samples, self.samples[:, LENGTH, None]], axis=1)
        skipped = self.samples[self.samples[:, LENGTH] < 0]
        return [
            RowContent(pieces[self.rows[place]], skipped[:0] if place else skipped)
            for place in (numbers - self.start.row).tolist()
        ]
