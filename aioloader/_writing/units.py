"""Cutting the input into units, and giving a loader the rows of this rank's missing ones.

The cut goes as low in the tree as it can, so that no rank runs a step on another's rows:

- Indexed data is cut into runs of rows, and a streamed file into runs of bytes.
- A user's iterable is read by every rank, which keeps the rows of its own units.
- Maps, lazy filters and flat maps go above such a cut. A unit is then what comes of its inputs.
- A row of ``pack``, ``take`` or ``mix`` depends on all the rows before it, and so do the draws of
  a ``random_map`` after a filter or a flat map. Such data is treated as an iterable is.

A cut puts each entry's unit in ``Entries.sources``, which the cursors above it pass on.
"""

import abc
import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import anyio
import numpy as np
import xxhash
from anyio import to_thread
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from aioloader._base.arrays import Indices, edges_of
from aioloader._data.cursor import KEY, Batch, Cursor, Entries, Run, Scope, new_table
from aioloader._data.keys import Keys, as_list, joined
from aioloader._data.node import Identity, Node, Transform
from aioloader._data.stream_source import ROW_OVERHEAD_BYTES, Piece, StreamSource
from aioloader._data.windows import FILE_SHIFT
from aioloader._order import State, derive_seed
from aioloader._order.state import CursorState, StreamState, streams_in
from aioloader._writing.identity import plain_bytes, row_bytes_of, stream_sources
from aioloader._writing.ledger import Ledger, Place

_LEAST_ROWS, _MOST_ROWS = 64, 1 << 15
_LEAST_BYTES, _MOST_BYTES = 32 << 10, 256 << 20
_COPIED_BYTES = 8 << 20
_MOST_GROWTH = 32
"""Bounds a unit of copied rows, since objects such as images count for no bytes."""
_OPEN_FILES = 4
_ANYWHERE = StreamState(0)
"""Stands for the state of these cursors. The folder is their real state."""


@dataclass(eq=False)
class Unit:
    """A unit that this rank has to write."""

    place: Place
    before: str = ""
    after: str = ""
    """The digests for its ``Receipt``. The second is set before any later unit is begun."""


class LaneEnd(NamedTuple):
    lane: int
    length: int


class Step(NamedTuple):
    """One planned batch. It never spans two units."""

    unit: Unit
    keys: Keys
    values: list[Any] | None
    is_last: bool
    """Whether it ends its unit."""


class Agenda:
    """What the cursors have planned, in order. They add to it, and the consumer takes from it."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.units: deque[Unit | LaneEnd] = deque()
        self.delivered: Step
        """The step of the batch that the consumer took last."""
        self.inputs: int | None = None
        """The rows that this rank has to read, if that is known."""

    def is_own(self, place: Place) -> bool:
        """Return whether a unit is this rank's. Where there are files enough, each has one rank."""
        ledger = self.ledger
        turn = place.lane
        if ledger.job.lanes < ledger.world_size:
            turn += place.number * ledger.job.lanes
        return turn % ledger.world_size == ledger.rank

    def is_missing(self, place: Place) -> bool:
        return self.is_own(place) and not self.ledger.is_done(place)

    def begin(self, place: Place) -> Unit | None:
        """Return the unit at a place, and put it on the agenda, unless there is nothing to do."""
        if not self.is_missing(place):
            return None
        self.units.append(unit := Unit(place))
        return unit


# Where the cut goes.


class Cutting(NamedTuple):
    """How some open data is cut. The fields are those of a ``Job``, which keeps them."""

    lanes: int
    unit_size: int
    units: int | None


def _node_to_cut(root: Node) -> Node:
    """Return the lowest node whose rows are enough to tell what each of the root's is made of."""
    node, draws = root, root.traits.random_maps
    if root.traits.regroups:
        return root
    while node.parts and not node.traits.is_indexed:
        renumbers = type(node).cursor is not Transform.cursor
        if len(node.parts) > 1 or (renumbers and draws > node.traits.random_maps):
            return root
        (node,) = node.parts
    return node


def cutting_of(root: Node, *, only_copies: bool) -> Cutting:
    """Return the size of units for open data. It blocks.

    Both their size and their number grow with the input, so that a small job is still shared and
    resumed, and a large one does not make millions of files. Where one rank ``only_copies`` rows,
    a small unit would take longer to commit than to make again.
    """
    node = _node_to_cut(root)
    if node.traits.is_indexed:
        rows, row_bytes = len(node), row_bytes_of(node)
        size = 4 * math.sqrt(rows)
        if row_bytes and only_copies:
            size = max(size, min(_COPIED_BYTES / row_bytes, _MOST_GROWTH * size))
        if row_bytes:
            size = min(size, _MOST_BYTES / row_bytes)
        size = max(_power_of_two(size), _LEAST_ROWS)
        return Cutting(1, size, -(-rows // size))
    if node.traits.streams_files and not node.parts:
        sizes = stream_sources(node)[0].sizes()
        size = _power_of_two(4 * int(sizes.sum()) ** 0.75)
        least = _COPIED_BYTES if only_copies else _LEAST_BYTES
        return Cutting(len(sizes), min(max(size, least), _MOST_BYTES), None)
    return Cutting(1, 0, None)


def _power_of_two(number: float) -> int:
    return 1 << round(math.log2(max(number, 1)))


def _rows_of_unit(number: int) -> int:
    """Return the size of a unit of data whose length is unknown. Folders depend on this rule."""
    return min(_LEAST_ROWS << min(number // 4, 16), _MOST_ROWS)


def with_cut(root: Node, agenda: Agenda) -> Node:
    """Return a copy of a tree whose cursor gives only the rows of the agenda's units."""
    target = _node_to_cut(root)

    def copied(node: Node) -> Node:
        if node is target:
            return _Cut(node, agenda)
        twin = copy.copy(node)
        twin.parts = (copied(node.parts[0]),)
        return twin

    return copied(root)


class PassingNode(Transform):
    """Changes the order of its part's keys, and nothing else. So workers get only that part."""

    def __init__(self, inner: Node) -> None:
        super().__init__(inner, is_indexed=False)

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def read(self, keys: Keys, context: Any) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def worker_part(self) -> Node:
        return self.inner.worker_part()


class _Cut(PassingNode):
    def __init__(self, inner: Node, agenda: Agenda) -> None:
        super().__init__(inner)
        self._agenda = agenda

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        node = self.inner
        if node.traits.is_indexed:
            return _IndexCursor(node, self._agenda, scope)
        if node.traits.streams_files and not node.parts:
            return _FilesCursor(stream_sources(node)[0], self._agenda, scope)
        return _WalkCursor(node, self._agenda, scope)


# The cursors of a cut.


class _Rows(NamedTuple):
    """Consecutive rows of one unit."""

    unit: Unit
    keys: Keys
    values: list[Any] | None

    def part(self, rows: slice) -> "_Rows":
        return _Rows(self.unit, self.keys[rows], self.values and self.values[rows])

    def followed_by(self, other: "_Rows") -> "_Rows":
        values = None if self.values is None else self.values + (other.values or [])
        return _Rows(self.unit, joined([self.keys, other.keys]), values)


class _StatelessCursor(Cursor):
    is_share = raises_again = True

    def __init__(self, agenda: Agenda, scope: Scope) -> None:
        self._agenda, self._scope, self.epoch = agenda, scope, scope.epoch

    def header(self) -> State:
        return self._scope.header("stream")

    def state(self) -> CursorState:
        return _ANYWHERE


class _CutCursor(_StatelessCursor):
    """Gives the rows of the missing units. A ``take`` may be short, and stays within one unit."""

    _held: _Rows | None = None
    _taken = 0

    @abc.abstractmethod
    async def more(self, count: int) -> _Rows | None:
        """Return some of the next rows, about ``count`` if there is a choice, or else ``None``."""

    async def take(self, count: int, least: int | None = None) -> Run:
        held = self._held or await self.more(count)
        if held is None:
            self.ended = True
            return Run.empty(_ANYWHERE)
        rows = held.part(slice(count))
        self._held = held.part(slice(count, None)) if len(held.keys) > count else None
        table = new_table(len(rows.keys), self.epoch, self._taken)
        self._taken += len(table)
        if isinstance(rows.keys, np.ndarray):
            table[:, KEY] = rows.keys

        def entries(places: Indices) -> Entries:
            picked = places.tolist()
            keys = rows.keys
            keys = [keys[at] for at in picked] if isinstance(keys, list) else keys[places]
            values = rows.values and [rows.values[at] for at in picked]
            return Entries(keys, values, {}, cast(Any, [rows.unit] * len(picked)))

        return Run.of(table, lambda _: _ANYWHERE, entries)


class _IndexCursor(_CutCursor):
    def __init__(self, node: Node, agenda: Agenda, scope: Scope) -> None:
        super().__init__(agenda, scope)
        self.layout, self._rows = node.layout(), len(node)
        job = agenda.ledger.job
        places = (Place(0, number) for number in range(job.units or 0))
        self._size, self._places = job.unit_size, deque(filter(agenda.is_missing, places))
        agenda.inputs = sum(len(self._range_of(place)) for place in self._places)

    def _range_of(self, place: Place) -> range:
        return range(place.number * self._size, min((place.number + 1) * self._size, self._rows))

    async def more(self, count: int) -> _Rows | None:
        if not self._places:
            return None
        place = self._places.popleft()
        unit, rows = self._agenda.begin(place), self._range_of(place)
        assert unit is not None
        return _Rows(unit, np.arange(rows.start, rows.stop), None)


class _FilesCursor(_CutCursor):
    """Reads file after file, with the first pieces of the next few on their way.

    A unit ends with the row that takes it to the job's ``unit_size``, or with its file.
    """

    def __init__(self, source: StreamSource, agenda: Agenda, scope: Scope) -> None:
        super().__init__(agenda, scope)
        self._source = source
        self._files = deque(filter(self._has_work, range(agenda.ledger.job.lanes)))
        self._open: deque[tuple[int, MemoryObjectReceiveStream[Piece | Exception]]] = deque()
        self._ready: deque[_Rows] = deque()
        self._unit: Unit | None = None
        self._units = self._room = 0
        """How many units of the file in hand are begun, and the bytes that the last one lacks."""

    def _has_work(self, file: int) -> bool:
        agenda, length = self._agenda, self._agenda.ledger.lane_length(file)
        if length is not None:
            return any(agenda.is_missing(Place(file, number)) for number in range(length))
        ranks = agenda.ledger.world_size
        turns = ranks if agenda.ledger.job.lanes < ranks else 1
        return any(agenda.is_own(Place(file, number)) for number in range(turns))

    async def more(self, count: int) -> _Rows | None:
        while not self._ready:
            while self._files and len(self._open) < _OPEN_FILES:
                self._start(self._files.popleft())
            if not self._open:
                return None
            file, pieces = self._open[0]
            piece = await pieces.receive()
            if isinstance(piece, Exception):
                raise piece
            await self._cut(file, piece)
            if piece.next is None:
                self._agenda.units.append(LaneEnd(file, self._units))
                self._units = self._room = 0
                self._open.popleft()
        return self._ready.popleft()

    def _start(self, file: int) -> None:
        send, receive = anyio.create_memory_object_stream[Piece | Exception]()
        self._open.append((file, receive))
        self._scope.background.start(functools.partial(self._read, file, send, receive))

    async def _read(
        self,
        file: int,
        send: MemoryObjectSendStream[Piece | Exception],
        receive: MemoryObjectReceiveStream[Piece | Exception],
    ) -> None:
        with send, receive:
            try:
                await self._source.pieces(file, (), send.send)
            except Exception as error:
                await send.send(error)

    async def _cut(self, file: int, piece: Piece) -> None:
        rows = piece.rows
        edges = edges_of([row[1] + ROW_OVERHEAD_BYTES for row in rows])
        keys = np.arange(len(rows)) + piece.first_row + (file << FILE_SHIFT)
        start, own = 0, []
        while start < len(rows):
            if self._room <= 0:
                self._unit = self._agenda.begin(Place(file, self._units))
                self._units, self._room = self._units + 1, self._agenda.ledger.job.unit_size
            stop = min(int(np.searchsorted(edges, edges[start] + self._room)), len(rows))
            self._room -= int(edges[stop] - edges[start])
            if self._unit is not None:
                own.append((self._unit, slice(start, stop)))
            start = stop
        if own and self._scope.on_rows is not None:
            rows = await self._scope.on_rows(rows)
        self._ready += (_Rows(unit, keys[span], rows[span]) for unit, span in own)


class _WalkCursor(_CutCursor):
    """Walks all of a node's rows, and keeps those of this rank's missing units.

    Nothing vouches that each walk gives the same rows. So it keeps a digest of those so far, which
    must agree with the receipts of other runs and ranks.
    """

    is_live = True

    def __init__(self, node: Node, agenda: Agenda, scope: Scope) -> None:
        super().__init__(agenda, scope)
        self._node = node
        # As on several ranks, only failures that every walk meets may be left out of the order.
        settings = replace(scope.settings, world_size=2)
        self._inner = node.cursor(scope.below(settings=settings), None)
        # No row is ever asked for twice, so a generator need not keep those that were read ahead.
        self._releases = dict(scope.shared.on_planned)
        scope.shared.on_planned.clear()
        self._digest, self._after = xxhash.xxh3_64(), ""
        self._unit: Unit | None = None
        self._units = self._room = 0
        """How many units are begun, and the rows that the last one lacks."""

    async def more(self, count: int) -> _Rows | None:
        while not self._inner.ended:
            wanted = min(count, self._room or _rows_of_unit(self._units))
            run = await self._inner.take(wanted, wanted)
            if not len(run):
                continue
            if not self._room:
                self._begin_unit()
            entries = run.entries(np.arange(len(run)))
            self._pass(run, entries)
            if not self._room:
                await self._end_unit()
            if self._unit is not None:
                return _Rows(self._unit, entries.keys, entries.values)
            await anyio.lowlevel.checkpoint()
        if self._room:
            await self._end_unit()
        if self._agenda.ledger.lane_length(0) not in (None, self._units):
            raise self._agenda.ledger.other_rows()
        self._agenda.units.append(LaneEnd(0, self._units))
        return None

    def _begin_unit(self) -> None:
        self._unit = self._agenda.begin(Place(0, self._units))
        if self._unit is not None:
            self._unit.before = self._after
        self._units, self._room = self._units + 1, _rows_of_unit(self._units)

    def _pass(self, run: Run, entries: Entries) -> None:
        self._room -= len(run)
        values: Sequence[Any] = entries.values or [None] * len(run)
        traces: Sequence[Any] = entries.traces or [None] * len(run)
        for key, value, trace in zip(as_list(entries.keys), values, traces, strict=True):
            self._digest.update(self._mark_of(key, value, trace))
        if self._unit is not None:
            for skips in entries.skips.values():
                for skip in skips:
                    self._scope.shared.record_skip(*skip)
        if self._releases:
            streams = streams_in(run.state(len(run)))
            for name, planned in self._releases.items():
                planned(streams[name])()

    def _mark_of(self, key: Any, value: Any, trace: Any) -> bytes:
        """Return what tells a row's input from others. Results are left out, as they may vary."""
        if self._node.traits.is_packed:
            pieces = self._node.origins(key, trace)  # It is what ``explain`` tells of the row.
            return plain_bytes([(one["row"], one.get("start"), one.get("stop")) for one in pieces])
        if self._node.traits.is_mixed:
            return b""
        place = None if value is None else self._node.locate_value(key, value)
        # A file's folder may have another path on another machine.
        return plain_bytes(value) if place is None else ascii(place.rpartition("/")[2]).encode()

    async def _end_unit(self) -> None:
        self._room, self._after = 0, self._digest.hexdigest()
        ledger, place = self._agenda.ledger, Place(0, self._units - 1)
        if self._unit is not None:
            self._unit.after = self._after
        elif ledger.is_done(place) and (self._agenda.is_own(place) or not place.number):
            receipt = await to_thread.run_sync(ledger.receipt, place)
            if receipt.after != self._after:
                raise ledger.other_rows()


# The cursor on top.


class StepCursor(_StatelessCursor):
    """Groups the rows above a cut into batches, which start anew with each unit.

    So the batches that ``fn`` sees are the same on any number of ranks, and in any run.
    """

    gives_batches = is_live = True

    def __init__(self, node: Node, agenda: Agenda, scope: Scope) -> None:
        super().__init__(agenda, scope)
        self._inner = node.cursor(scope.below(shares=False), None)
        self.layout = self._inner.layout
        self._held: deque[_Rows] = deque()
        """The rows that are in no batch yet, with one item for each unit."""
        self._error: Exception | None = None
        self._planned: dict[int, Step] = {}
        """By the position after it, each step that the plan has not yet made a batch of."""
        self._position = self._in_unit = 0
        scope.shared.on_planned[""] = self._on_planned

    def header(self) -> State:
        # Past the start, a pass counts as resumed, and may be left with nothing but bad samples.
        position = int(self._agenda.ledger.has_parts)
        return replace(super().header(), position=position, cursor=_ANYWHERE)

    def _on_planned(self, state: StreamState | None) -> Callable[[], None]:
        """Return what the loader calls as it hands over the next batch, or drops it as all bad."""
        if state is None:  # The pass has ended.
            return lambda: None
        return functools.partial(
            setattr, self._agenda, "delivered", self._planned.pop(state.position)
        )

    async def take(self, count: int, least: int | None = None) -> Run:
        batches: list[Batch] = []
        first = self._position
        while len(batches) < count and self._error is None and not self.ended:
            try:
                step = await self._next_step()
            except Exception as error:
                self._error = error  # It is raised after the batches that come before it.
                break
            if step is None:
                self.ended = True
                break
            self._position += 1
            self._planned[self._position] = step
            # The workers seed the global generators by it, so it is the same on any rank.
            number = derive_seed(*step.unit.place, self._in_unit) >> 1
            batches.append(Batch(step.keys, number=number, values=step.values))
            self._in_unit = 0 if step.is_last else self._in_unit + 1
        if self._error is not None and not batches:
            raise self._error

        def entries(places: Indices) -> Entries:
            return Entries([batches[at] for at in places.tolist()])

        return Run.of(new_table(len(batches)), lambda taken: StreamState(0, first + taken), entries)

    async def _next_step(self) -> Step | None:
        held, size = self._held, self._scope.settings.rows
        # One row past the batch shows whether the batch is its unit's last.
        while not self._inner.ended and len(held) < 2 and (not held or len(held[0].keys) <= size):
            self._hold(await self._inner.take(size, 1))
        if not held:
            return None
        rows = held.popleft()
        is_last = len(rows.keys) <= size
        if not is_last:
            held.appendleft(rows.part(slice(size, None)))
        return Step(*rows.part(slice(size)), is_last)

    def _hold(self, run: Run) -> None:
        if not len(run):
            return
        entries = run.entries(np.arange(len(run)))
        units = cast(list[Unit], entries.sources)
        starts = [0]
        if units[0] is not units[-1]:
            starts += [at for at in range(1, len(units)) if units[at] is not units[at - 1]]
        for start, stop in zip(starts, [*starts[1:], len(units)], strict=True):
            rows = _Rows(units[start], entries.keys, entries.values).part(slice(start, stop))
            if self._held and self._held[-1].unit is rows.unit:
                rows = self._held.pop().followed_by(rows)
            self._held.append(rows)
