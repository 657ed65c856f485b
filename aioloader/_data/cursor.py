"""The cursor protocol, through which every order is read.

A node says what a key means, and a cursor says which keys come next. ``take(n)`` returns a
``Run`` of entries, and the run knows the cursor's state after each of them. A step that changes
the order, such as ``pack`` or ``mix``, has a cursor that takes from the cursors below it. The
plan takes from the topmost, deals the entries to the ranks and cuts them into batches.
"""

import abc
import asyncio
import bisect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, TypeVar

import anyio
import numpy as np
from anyio.abc import TaskGroup

from aioloader._base.arrays import Indices, grouped
from aioloader._base.layout import Layout
from aioloader._base.settings import Settings
from aioloader._base.work import StepTotal
from aioloader._data.keys import Keys, joined, keys_at, source_salt
from aioloader._order import Shuffle, State
from aioloader._order.state import CursorState, full_name

if TYPE_CHECKING:
    from aioloader._data.node import Node
    from aioloader._data.source import SourceCursor
    from aioloader._data.stream import Feed

T = TypeVar("T")

Skip: TypeAlias = tuple[Any, str]
"""The key of a sample that was left out, and the reason."""

PART, EPOCH, KEY, LENGTH, START = range(5)
"""The columns of a run's table, which has all that a step needs to plan with.

``PART`` numbers the source under a pack. ``KEY`` is a sample's index, or an entry's number in its
epoch. ``LENGTH`` is a measured sample's tokens, or -1 if it is skipped, and ``START`` is its first
token that is still unused.
"""


class Batch(NamedTuple):
    """The key of an entry that is a whole batch, as a sampler's are."""

    keys: Keys
    padding: int = 0
    """How many of the last keys are repeats that only even out the ranks."""
    draws: Indices | Sequence[int] | None = None
    """For each key, a number that tells apart the times that a sampler drew it."""
    number: int | None = None
    """Names the batch within its epoch, if its position does not."""
    values: list[Any] | None = None


class Entries(NamedTuple):
    """What the workers need to build some entries of a run, and what the loader notes of them."""

    keys: Keys
    values: list[Any] | None = None
    """For each key, what travels beside it because no worker could read it: a stream's sample."""
    skips: Mapping[int, Sequence[Skip]] = {}
    """By place, the samples that were left out on the way through an entry."""
    sources: list[Sequence[str]] | None = None
    """For each entry of a mix, the names of the sources that it counts for."""
    traces: list[Any] | None = None
    """For each entry whose key does not say what it was made of, what ``Node.origins`` needs."""

    @staticmethod
    def merged(parts: Sequence[tuple[Indices, "Entries"]]) -> "Entries":
        """Join several sets of entries, each of which comes with its places among them all."""
        if len(parts) == 1:
            return parts[0][1]
        order = np.argsort(np.concatenate([places for places, _ in parts]))

        def column(name: str, absent: Any) -> list[Any] | None:
            if all(getattr(entries, name) is None for _, entries in parts):
                return None
            items: list[Any] = []
            for places, entries in parts:
                items += getattr(entries, name) or [absent] * len(places)
            return list(map(items.__getitem__, order.tolist()))

        keys = keys_at(joined([entries.keys for _, entries in parts]), order)
        skips = {
            int(places[at]): skipped
            for places, entries in parts
            for at, skipped in entries.skips.items()
        }
        return Entries(
            keys, column("values", None), skips, column("sources", ()), column("traces", None)
        )


class _Stretch(NamedTuple):
    """The part of a run that one call of ``take`` made. Its functions count from its own start."""

    start: int
    """Where the stretch begins in the run."""
    cut_off: int
    """How many of its first entries are no longer in the run."""
    entries: Callable[[Indices], Entries]
    state_after: Callable[[int], Any]


@dataclass(frozen=True)
class Run:
    """Entries that follow each other in an order: samples, packed rows or whole batches.

    Only the table exists at first. Keys and states are worked out on demand, so a rank that walks
    the whole job's order pays for the keys of its own rows alone.
    """

    table: Indices
    _stretches: Sequence[_Stretch]

    @staticmethod
    def of(
        table: Indices,
        state_after: Callable[[int], Any],
        entries: Callable[[Indices], Entries] | None = None,
    ) -> "Run":
        """Return a run, given its functions. With no ``entries``, the keys are the table's."""
        entries = entries or (lambda places: Entries(table[places, KEY]))
        return Run(table, [_Stretch(0, 0, entries, state_after)])

    @staticmethod
    def empty(state: CursorState | None) -> "Run":
        return Run.of(new_table(0), lambda _: state)

    @staticmethod
    def joined(runs: Sequence["Run"]) -> "Run":
        filled = [run for run in runs if len(run)]
        if len(filled) <= 1:
            return filled[0] if filled else runs[-1]
        stretches, start = [], 0
        for run in filled:
            stretches += [one._replace(start=start + one.start) for one in run._stretches]
            start += len(run)
        return Run(np.concatenate([run.table for run in filled]), stretches)

    def __len__(self) -> int:
        return len(self.table)

    def entries(self, places: Indices) -> Entries:
        """Return the entries at these places, of which there must be some."""
        if len(self._stretches) == 1:
            (only,) = self._stretches
            return only.entries(places + only.cut_off)
        starts = [one.start for one in self._stretches]
        parts = []
        for number, some in grouped(np.searchsorted(starts, places, side="right") - 1):
            stretch = self._stretches[number]
            parts.append((some, stretch.entries(places[some] - stretch.start + stretch.cut_off)))
        return Entries.merged(parts)

    def state(self, taken: int) -> Any:
        """Return the cursor's state once this many entries are taken."""
        stretch = self._stretches[self._stretch_before(taken)]
        return stretch.state_after(taken - stretch.start + stretch.cut_off)

    def first(self, count: int) -> "Run":
        return Run(self.table[:count], self._stretches[: self._stretch_before(count) + 1])

    def after(self, taken: int) -> "Run":
        """Return the rest of the run. It lets go of the stretches that are used up."""
        first, *later = self._stretches[self._stretch_before(taken) :]
        stretches = [first._replace(start=0, cut_off=first.cut_off + taken - first.start)]
        stretches += [one._replace(start=one.start - taken) for one in later]
        return Run(self.table[taken:], stretches)

    def _stretch_before(self, place: int) -> int:
        """Return the stretch of the entry before a place, or the first if there is none."""
        return max(0, bisect.bisect_left(self._stretches, place, key=lambda one: one.start) - 1)


def new_table(count: int, epoch: int = 0, first_key: int = 0) -> Indices:
    """Return the table of entries that are numbered in turn, and that each have a length of 1."""
    table = np.zeros((count, 5), np.int64)
    table[:, EPOCH] = epoch
    table[:, KEY] = np.arange(first_key, first_key + count)
    table[:, LENGTH] = 1
    return table


class Cursor(abc.ABC):
    """Walks one epoch of an order at a time, or an endless order.

    Its constructor takes a ``Scope`` and a saved state, or ``None`` for the start. It may block,
    raises ``StateError`` if the state does not fit the data, and starts nothing. So the loader
    also makes cursors just to check a state. After that, one task at a time may call the cursor,
    on the loader's loop.
    """

    epoch: int
    ended = False
    """Whether the last ``take`` reached the epoch's end."""
    gives_batches = False
    """Whether each entry is a whole batch, whose key is a ``Batch``."""
    is_share = False
    """Whether the entries are this rank's alone. If not, every rank walks the same ones."""
    is_live = False
    """Whether a user's iterable may keep it waiting, so that nobody should ask far ahead."""
    has_lanes = False
    """Whether it still has entries to give that a saved state had in hand."""
    raises_again = False
    """Whether a ``take`` that raises has lost nothing, and the next one raises the same."""
    layout: Layout | None = None
    """The blocks that the keys are read from, if fetching should keep a window of them in sight."""

    @abc.abstractmethod
    def header(self) -> State:
        """Return the loader's state at the start of the epoch, if this is the topmost cursor."""

    @abc.abstractmethod
    def state(self) -> CursorState | None:
        """Return the place that the next ``take`` goes on from."""

    @abc.abstractmethod
    async def take(self, count: int, least: int | None = None) -> Run:
        """Return the next ``count`` entries, or fewer at the end of the epoch.

        With ``least``, a cursor may return as few as that, if it would have to wait for more.
        """

    def joined_batches(self, run: Run, count: int) -> Batch | None:
        """Return a run's first batches end to end, if they are full and that is quick.

        The result has the number of the first, and each later one's is one less.
        """
        return None

    def next_epoch(self) -> None:
        """Go to the start of the next epoch, from anywhere in this one."""
        raise NotImplementedError(f"A {type(self).__name__} is never repeated.")

    def checkpoint(self, start: State, position: int, saved: CursorState | None) -> State:
        """Return the loader's state after ``position`` entries, if this is the topmost cursor."""
        return replace(start, position=position, cursor=saved)

    def discard(self, keys: Sequence[int]) -> None:  # noqa: B027 - Most cursors keep no samples.
        """Note that these entries will be in no batch, so that they need not be kept."""

    async def count(self) -> int:
        """Walk to the end of the epoch, and return how many entries were left."""
        entries = 0
        while not self.ended:
            entries += len(await self.take(2048))
        return entries


class Background:
    """Lets cursors work ahead of need, in tasks that end with the pass."""

    def __init__(self, group: TaskGroup | None = None, outer: "Background | None" = None) -> None:
        self._group, self._outer = group, outer
        self._running: set[anyio.CancelScope] = set()

    def inner(self) -> "Background":
        """Return one whose tasks can also be cancelled apart from the others."""
        return Background(self._group, self)

    def outermost(self) -> "Background":
        return self if self._outer is None else self._outer.outermost()

    def start(self, work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
        """Start work, and return a function that waits for its result or raises its error."""
        assert self._group is not None, "A cursor outside a pass only checks and gives states."
        scope, finished = anyio.CancelScope(), asyncio.Event()
        results: list[T] = []
        errors: list[Exception] = []
        owners = [self]
        while owners[-1]._outer is not None:
            owners.append(owners[-1]._outer)

        async def run() -> None:
            with scope:
                try:
                    results.append(await work())
                except Exception as error:
                    errors.append(error)
            for owner in owners:
                owner._running.discard(scope)
            finished.set()

        async def result() -> T:
            await finished.wait()
            if errors:
                raise errors[0]
            return results[0]

        for owner in owners:
            owner._running.add(scope)
        self._group.start_soon(run)
        return result

    def cancel(self) -> None:
        for scope in self._running:
            scope.cancel()


@dataclass
class Shared:
    """What all the cursors of one pass have in common."""

    mode_of: Callable[..., Shuffle]
    """Resolves the loader's shuffle mode for a layout, as ``Shuffling.mode_of`` does."""
    identity_of: Callable[["Node"], str]
    feeds: Mapping["Node", "Feed"]
    """What the loader keeps of each user's iterable, from pass to pass."""
    record_skip: Callable[[Any, str], None] = lambda key, reason: None
    read_time: StepTotal = field(default_factory=StepTotal)
    is_loading: bool = False
    """Whether the cursors only check a state that the user has loaded."""

    # The cursors enter themselves here, for the planner.
    sources: dict[str, "SourceCursor"] = field(default_factory=dict)
    on_planned: dict[str, Callable[[Any], Callable[[], None]]] = field(default_factory=dict)
    """By a stream's name: takes its state after a batch, and returns what to call on delivery."""
    kept: dict[object, Any] = field(default_factory=dict)
    """What the cursors of one source keep for each other, such as its open files."""
    row_tokens: int = 0
    """The most tokens in a packed row or a bucket, if there are any."""


@dataclass(frozen=True)
class Scope:
    """What a cursor knows of its loader, and of its own place in the tree of cursors."""

    settings: Settings
    shuffle: Shuffle
    epoch: int
    shared: Shared
    background: Background
    start: State | None = None
    """The state that finite data starts from, for its modes and what outlasts an epoch."""
    shares: bool = False
    """Whether each rank reads, mixes and packs its own share, and so has a state of its own."""
    interleaves: bool = False
    """Whether streamed files are read in the order of a state from before version 4."""
    is_lane: bool = False
    """Whether the cursor only reads again what a saved one had in hand, exactly as that did."""
    name: str = ""
    """The full name of the source, or nothing outside a mix."""
    goes_round: bool = False
    """Whether a mix or ``repeat`` above starts this data again when it runs out."""
    is_top: bool = True
    """Whether the plan takes straight from this cursor, a whole step at a time."""
    reads_to_the_end: bool = True
    """Whether the pass uses up all of the cursor's epoch, as it need not under ``take``."""
    is_judged: bool = False
    """Whether a filter is above, with nothing but maps and other filters between."""
    on_rows: Callable[[list[Any]], Awaitable[list[Any]]] | None = None
    """Is given consecutive rows of a streamed file before any shuffle, and returns the same rows.

    A cache adds items to the end of each. Their bounds should follow from the file alone.
    """

    def below(self, **changes: Any) -> Self:
        """Return the scope of a cursor whose entries another one regroups."""
        inner: dict[str, Any] = {"is_top": False, "is_judged": False}
        return replace(self, **inner | changes)

    def source(self, name: str) -> Self:
        """Return the scope of data that goes round, under this name."""
        return self.below(name=full_name(self.name, name), goes_round=True, start=None, epoch=0)

    @property
    def max_wait(self) -> float | None:
        return self.settings.max_wait if self.is_top else None

    def salt(self, epoch: int) -> int:
        """Return what gives data that goes round other random draws in each of its epochs."""
        return source_salt(self.name, epoch) if self.goes_round else 0

    def named(self, key: Any) -> Any:
        """Return what a user knows a sample of this source as."""
        return (self.name, key) if self.name else key

    def noted(self, error: Exception) -> Exception:
        """Add the name of this source to an error, and return the error."""
        note = f"Raised in the source {self.name!r}."
        if self.name and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        return error

    def header(self, order: str, fingerprint: str = "") -> State:
        """Return the start of an epoch, for an order that has no index."""
        seed, world_size = self.settings.seed, self.settings.world_size
        return State(seed, self.epoch, order, "row", None, fingerprint, world_size, 0)
