"""The protocol of cursors, and the runs of samples or rows that they give."""

import bisect
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.cursors.states import CursorState

S = TypeVar("S", bound=CursorState)
S_co = TypeVar("S_co", bound=CursorState, covariant=True)

PART, EPOCH, KEY, LENGTH, START = range(5)
"""The columns of a run's table.

``PART`` numbers the source. ``KEY`` is a sample's index, or a row's number in its epoch. For a
sample, ``LENGTH`` is -1 if it is skipped, and ``START`` is its first token that is still unused.
"""


class RowContent(NamedTuple):
    """What one packed row or bucket holds."""

    pieces: Indices
    """For each piece, the columns of a run's table and then the token at which it stops."""
    skipped: Indices
    """The table of the samples that were skipped on the way to the next row."""


class RowContents(Protocol):
    """Knows the contents of some rows, and works out only those that a rank asks for."""

    def contents(self, numbers: Indices) -> list[RowContent]: ...


class _Mark(NamedTuple, Generic[S_co]):
    """Where a stretch of a run starts, and its state as a function of how many of it are taken."""

    first: int
    state_after: Callable[[int], S_co]


@dataclass(frozen=True)
class Run(Generic[S_co]):
    """Some samples or rows that follow each other in an order."""

    table: Indices
    owners: Sequence[RowContents | None]
    """For each entry, what knows its content, or ``None`` for a sample.

    It is no array, since the garbage collector cannot see through an array of objects.
    """
    marks: Sequence[_Mark[S_co]]

    @staticmethod
    def of(
        table: Indices, state_after: Callable[[int], S], owners: Sequence[RowContents | None] = ()
    ) -> "Run[S]":
        """Return a run of one stretch. With no ``owners``, its entries are samples."""
        return Run(table, owners or [None] * len(table), [_Mark(0, state_after)])

    @staticmethod
    def empty(state: S) -> "Run[S]":
        return Run.of(new_table(0), lambda _: state)

    @staticmethod
    def joined(runs: Sequence["Run[S]"]) -> "Run[S]":
        marks, first = list(runs[0].marks), len(runs[0])
        for run in filter(len, runs[1:]):
            marks += [_Mark(first + max(mark.first, 0), _shifted(mark)) for mark in run.marks]
            first += len(run)
        owners = list(itertools.chain.from_iterable(run.owners for run in runs))
        return Run(np.concatenate([run.table for run in runs]), owners, marks)

    def __len__(self) -> int:
        return len(self.table)

    def state(self, taken: int) -> S_co:
        """Return the cursor's state once this many entries are taken."""
        mark = self.marks[self._mark_of(taken)]
        return mark.state_after(taken - mark.first)

    def after(self, taken: int) -> "Run[S_co]":
        """Return the rest of the run."""
        kept = self.marks[self._mark_of(taken) :]
        marks = [mark._replace(first=mark.first - taken) for mark in kept]
        return Run(self.table[taken:], self.owners[taken:], marks)

    def _mark_of(self, taken: int) -> int:
        return max(0, bisect.bisect_left(self.marks, taken, key=lambda mark: mark.first) - 1)


def _shifted(mark: _Mark[S]) -> Callable[[int], S]:
    return mark.state_after if mark.first >= 0 else lambda n: mark.state_after(n - mark.first)


def new_table(count: int, part: int = 0, epoch: int = 0) -> Indices:
    table = np.zeros((count, 5), np.int64)
    table[:, PART], table[:, EPOCH] = part, epoch
    return table


class Cursor(Protocol):
    """Walks one epoch of an order, or an endless one. One task at a time may call it."""

    @property
    def ended(self) -> bool:
        """Whether the last ``take`` reached the epoch's end."""

    async def take(self, count: int) -> Run[CursorState]:
        """Return the next ``count`` entries, or fewer at the end of the epoch."""


class Spawn(Protocol):
    """Lets a cursor measure samples ahead of need, in a task that ends with the pass."""

    def __call__(self, work: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[Any]]:
        """Start work in the background, and return a function that waits for its result."""


class Walk(Protocol):
    """Describes an order, checks saved states against it, and makes a ``Cursor`` from a state."""

    @property
    def name(self) -> str:
        """The full name of the source, or nothing outside a mix."""

    def start(self) -> CursorState:
        """Return the state at the very beginning."""

    def accept(self, saved: CursorState) -> CursorState:
        """Return the state to go on from once this one is loaded, or raise ``StateError``."""

    def cursor(self, state: Any, spawn: Spawn) -> Cursor:
        """Return a cursor that goes on from a state which ``start`` or ``accept`` returned."""
