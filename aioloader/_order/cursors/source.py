"""The cursor at the bottom of the tree, which gives one indexed source's keys and lengths."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order.cursors.runs import KEY, LENGTH, Run, Spawn, new_table
from aioloader._order.cursors.states import CursorState, SourceState, changed
from aioloader._order.schedule import epoch_order
from aioloader._order.state import State

_MOST_AT_A_TIME = 1 << 18


@dataclass
class SourceWalk:
    """The ``Walk`` of one indexed source's samples, in the order of a shuffle mode."""

    name: str
    part: int
    layout: Layout
    first: State
    """Where the source starts, with its own seed."""
    window_bytes: int | None = None
    measure: Callable[[Indices, int], Awaitable[Indices]] | None = None
    """Returns the lengths of some keys in an epoch, with -1 for a sample that is skipped."""
    chunk_rows: int = 8192
    """How many samples are measured at a time, where the order has no windows."""
    reads_ahead: bool = True

    def start(self) -> SourceState:
        return _saved(self.first)

    def accept(self, saved: CursorState) -> SourceState:
        if not isinstance(saved, SourceState):
            raise changed("The state was saved on packed or mixed rows", self.name)
        try:
            state = State.from_dict(self.full(saved).to_dict())
            state.check(self.first)
            state.blocks_to_shuffle(self.layout)
        except StateError as error:
            raise changed(str(error).partition(". ")[0], self.name) from None
        return msgspec.structs.replace(saved, identity=self.first.identity)

    def full(self, saved: SourceState) -> State:
        """Return the loader's state that stands for this place in the source."""
        return replace(self.first, **msgspec.structs.asdict(saved))

    def following(self, saved: Any) -> SourceState:
        """Return the start of the epoch after this state's."""
        start = replace(self.first, epoch=saved.epoch + 1)
        return _saved(start.in_modes_of(self.full(saved), self.layout, self.window_bytes))

    def cursor(self, state: Any, spawn: Spawn) -> "SourceCursor":
        return SourceCursor(self, state, spawn)


def _saved(state: State) -> SourceState:
    return SourceState(**{name: getattr(state, name) for name in SourceState.__struct_fields__})


class SourceCursor:
    """Measures a shuffle window at a time, and the next one while the current one is read."""

    def __init__(self, walk: SourceWalk, state: SourceState, spawn: Spawn) -> None:
        self._walk, self._state, self._spawn = walk, state, spawn
        self._order = epoch_order(walk.layout, walk.full(state), None)
        self._position = self._measured = state.position
        self._chunk, self._used = new_table(0), 0
        self._next: Callable[[], Awaitable[Any]] | None = None

    @property
    def ended(self) -> bool:
        return self._position >= self._order.size

    async def take(self, count: int) -> Run[SourceState]:
        first, tables = self._position, [new_table(0)]
        while self._position < first + count and not self.ended:
            if self._used == len(self._chunk):
                self._chunk, self._used = await (self._next or self._next_chunk)(), 0
                self._next = None
            tables.append(self._chunk[self._used : self._used + first + count - self._position])
            self._used += len(tables[-1])
            self._position += len(tables[-1])
        # A source that is read rarely should not compute its second window with its first.
        due = self._walk.reads_ahead and 4 * self._used >= len(self._chunk)
        if due and self._walk.measure and not self._next and self._measured < self._order.size:
            self._next = self._spawn(self._next_chunk)
        return Run.of(np.concatenate(tables), functools.partial(self._state_at, first))

    async def _next_chunk(self) -> Indices:
        walk, start, windows = self._walk, self._measured, self._order.windows
        stop = start + walk.chunk_rows
        if windows is not None and walk.measure is not None:
            stop = int(windows[np.searchsorted(windows, start, side="right")])
        stop = self._measured = min(stop, start + _MOST_AT_A_TIME, self._order.size)
        table, positions = (
            new_table(stop - start, walk.part, self._state.epoch),
            np.arange(start, stop),
        )
        if len(positions) > 8192:
            keys = await to_thread.run_sync(self._order.at, positions)
        else:
            keys = self._order.at(positions)
        table[:, KEY] = keys
        table[:, LENGTH] = await walk.measure(keys, self._state.epoch) if walk.measure else 1
        return table

    def _state_at(self, first: int, taken: int) -> SourceState:
        return msgspec.structs.replace(self._state, position=first + taken)
