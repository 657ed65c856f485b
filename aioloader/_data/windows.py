"""The cursor over streamed files: it reads this rank's files in pieces, and permutes windows.

Nothing is known of a file but its size before it is read. A window is a list of stretches of the
open files, so a state names the window in hand and needs no buffer of samples.
"""

import asyncio
import functools
import operator
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import numpy as np
from anyio import to_thread
from msgspec.structs import replace

from aioloader._base.arrays import Indices
from aioloader._base.waiting import task_group
from aioloader._data.cursor import KEY, Background, Cursor, Entries, Run, Scope, new_table
from aioloader._data.keys import source_salt
from aioloader._data.stream_source import Mark, Piece, Row, StreamSource
from aioloader._order import Shuffle, State, derive_seed, permute, shares
from aioloader._order.state import (
    STREAM_ORDERS,
    CursorState,
    OpenFile,
    RanksState,
    ShareState,
    Span,
    StreamState,
    Window,
    changed,
    identity_difference,
    stream_order,
)

FILE_SHIFT = 32
"""A row's key has the number of its file above this many bits, and its own number below."""

# The order follows from these constants, so changing one needs a new version of the state.
_OPEN_FILES = 8
_WINDOW_BYTES = 64 << 20
_FIRST_WINDOW_BYTES = 8 << 20
"""Windows double from this size on, so that the first batch need not wait for a whole one."""
_UNSHUFFLED_BYTES = 2 << 20
_ROW_BYTES = 100
"""What a row costs in memory, besides its content."""
_LEAST_PIECE_BYTES = 128 << 10
"""A small file counts as this much, since it takes a request however little it holds."""


class _Reader:
    """Reads one file from a mark on, one piece ahead of need."""

    def __init__(self, source: StreamSource, file: int, mark: Mark, background: Background) -> None:
        self._background = background.inner()
        self._next: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        self._background.start(functools.partial(self._read, source, file, mark))

    async def _read(self, source: StreamSource, file: int, mark: Mark) -> None:
        async def emit(piece: Piece) -> None:
            self._next.put_nowait(piece)
            await self._next.join()

        try:
            await source.pieces(file, mark, emit)
        except Exception as error:
            self._next.put_nowait(error)

    async def piece(self) -> Piece:
        piece = await self._next.get()
        self._next.task_done()
        if isinstance(piece, Exception):
            raise piece
        return piece

    def close(self) -> None:
        self._background.cancel()


class _Files:
    """The readers of one source, which a pass's cursors of that source share.

    A compressed file can be entered only at its start. So a reader is kept at the mark that it has
    reached, and the rows of the latest window are kept too, for the cursor that comes next.
    """

    def __init__(self, source: StreamSource, background: Background) -> None:
        self._source, self._background = source, background
        self._readers: dict[tuple[int, Mark], _Reader] = {}
        self.latest: tuple[object, tuple[list[Row], Indices]] | None = None

    def prepare(self, file: OpenFile) -> None:
        """Start to read a file, unless that is under way."""
        if (file.file, file.mark) not in self._readers:
            self._keep(file.file, file.mark, self._reader_at(file))

    async def piece(self, file: OpenFile) -> Piece:
        reader = self._reader_at(file)
        try:
            piece = await reader.piece()
        except BaseException:
            reader.close()
            raise
        if piece.next is not None:
            self._keep(file.file, piece.next, reader)
        return piece

    def _reader_at(self, file: OpenFile) -> _Reader:
        reader = self._readers.pop((file.file, file.mark), None)
        return reader or _Reader(self._source, file.file, file.mark, self._background)

    def _keep(self, file: int, mark: Mark, reader: _Reader) -> None:
        if (file, mark) in self._readers:
            self._readers.pop((file, mark)).close()
        self._readers[file, mark] = reader
        # After a resize, a window may be of files that another rank goes on with.
        if len(self._readers) > 2 * _OPEN_FILES:
            self._readers.pop(next(iter(self._readers))).close()


@dataclass
class _Loaded:
    """A window whose rows are in memory."""

    window: Window
    rows: list[Row]
    keys: Indices
    order: Indices
    """The places of the rows, in the order in which they are given."""
    rest: ShareState
    """The work that is left after this window."""


def _state_in(window: Window, size: int, rest: ShareState, first: int, more: int) -> ShareState:
    """Return the state once ``first + more`` of a window's ``size`` rows are taken."""
    if first + more >= size:
        return rest
    return replace(rest, windows=(replace(window, taken=first + more), *rest.windows))


class WindowCursor(Cursor):
    """Gives the rows of this rank's files, or of all files if the ranks do not share them out.

    It holds one window, and loads the next in the background once half of that is taken.
    """

    def __init__(
        self, source: StreamSource, identity: str | None, scope: Scope, saved: CursorState | None
    ) -> None:
        self._source, self._scope, self.is_share = source, scope, scope.shares
        self._sizes, settings = _sizes_for_dealing(source), scope.settings
        self._seed = settings.seed
        if scope.name:
            self._seed = derive_seed(settings.seed, source_salt(scope.name, 0))
        self._mode: Shuffle = (
            Shuffle.PARTIAL if scope.shuffle is Shuffle.ADAPTIVE else scope.shuffle
        )
        if scope.start is not None:
            self._mode = stream_order(scope.start)
        self._orders: dict[int, Indices] = {}
        self._edges: dict[tuple[int, int], Indices] = {}

        data = saved.states[0] if isinstance(saved, RanksState) else saved
        if data is not None:
            facts = data.data if isinstance(data, ShareState) else None
            if not isinstance(facts, StreamState) or facts.order is None:
                raise changed("The state was not saved on a stream of files", scope.name)
            if difference := identity_difference(facts.identity, identity):
                raise changed(f"The state was saved {difference}", scope.name)
            self._mode = facts.order
        if isinstance(saved, RanksState):
            saved = shares.settled(saved, self._deal, self._files_in)
        facts = StreamState(0, order=self._mode, identity=identity)
        if not isinstance(saved, ShareState):
            rank, ranks = (settings.rank, settings.world_size) if scope.shares else (0, 1)
            saved = shares.begun(facts, scope.epoch, rank, ranks, self._deal)
        # Files of other sizes are dealt otherwise, and the changed state then rules out a replay.
        self._go_to(replace(saved, data=facts))

    def _go_to(self, state: ShareState) -> None:
        self.epoch, self.ended = state.epoch, not shares.has_work(state)
        self._start, self._taken = state, 0
        self._loaded: _Loaded | None = None
        self._next: Callable[[], Awaitable[_Loaded]] | None = None

    def header(self) -> State:
        return self._scope.header("stream", f"files, {STREAM_ORDERS[self._mode]}")

    def state(self) -> ShareState:
        loaded = self._loaded
        if loaded is None:
            return self._start
        return _state_in(loaded.window, len(loaded.order), loaded.rest, self._taken, 0)

    def next_epoch(self) -> None:
        self._go_to(shares.following(self.state(), self._deal))

    async def take(self, count: int, least: int | None = None) -> Run:
        runs = [Run.empty(self.state())]
        while count and not self.ended:
            loaded = self._loaded
            if loaded is None or self._taken >= len(loaded.order):
                self._load_next()
                assert self._next is not None
                has_rows = any(map(len, runs))
                with anyio.move_on_after(self._scope.max_wait if has_rows else None) as waiting:
                    loaded = self._loaded = await self._next()
                if waiting.cancelled_caught:
                    break
                assert loaded is not None
                self._next, self._taken = None, loaded.window.taken
            runs.append(self._take_from(loaded, count))
            count -= len(runs[-1])
            is_last = not shares.has_work(loaded.rest)
            self.ended = is_last and self._taken >= len(loaded.order)
            if not is_last and 2 * self._taken >= len(loaded.order) and not self._scope.is_lane:
                self._load_next()
        return Run.joined(runs)

    def _take_from(self, loaded: _Loaded, count: int) -> Run:
        first = self._taken
        places = loaded.order[first : first + count]
        self._taken += len(places)
        table = new_table(len(places), self.epoch)
        table[:, KEY] = loaded.keys[places]
        # The run keeps only its own rows, so that the steps above do not hold on to the window.
        rows, size = [loaded.rows[at] for at in places.tolist()], len(loaded.order)
        state_after = functools.partial(_state_in, loaded.window, size, loaded.rest, first)

        def entries(some: Indices) -> Entries:
            return Entries(table[some, KEY], [rows[at] for at in some.tolist()])

        return Run.of(table, state_after, entries)

    # Dealing.

    def _order_of(self, epoch: int) -> Indices:
        """Return the files in the order of an epoch."""
        if epoch not in self._orders:
            files = np.arange(len(self._sizes))
            if self._mode is not Shuffle.FALSE:
                files = permute(files, len(files), derive_seed(self._seed, epoch))
            self._orders, self._edges = {epoch: files}, {}
        return self._orders[epoch]

    def _deal(self, epoch: int, rank: int, ranks: int) -> tuple[list[Span], list[OpenFile]]:
        order = self._order_of(epoch)
        if self._scope.goes_round:
            rank = shares.turn_of(rank, epoch, ranks)
        if len(order) < ranks:
            return [], shares.shared_out(self._files_in(Span(epoch, 0, len(order))), rank, ranks)
        if (epoch, ranks) not in self._edges:
            sizes = self._sizes[order]
            if self._scope.goes_round and epoch:
                # Ranks reach this epoch before and after a resume, where the sizes may be others.
                sizes = np.ones_like(sizes)
            self._edges[epoch, ranks] = shares.even_edges(sizes, ranks)
        start, stop = self._edges[epoch, ranks][rank : rank + 2].tolist()
        return [Span(epoch, start, stop)], []

    def _files_in(self, span: Span) -> list[OpenFile]:
        files = self._order_of(span.epoch)[span.start : span.stop]
        return [OpenFile(span.epoch, file) for file in files.tolist()]

    # Loading.

    @property
    def _files(self) -> _Files:
        shared, key = self._scope.shared, (self._scope.name, "files")
        if key not in shared.kept:
            shared.kept[key] = _Files(self._source, self._scope.background.outermost())
        files: _Files = shared.kept[key]
        return files

    def _load_next(self) -> None:
        if self._next is None:
            rest = self._start if self._loaded is None else self._loaded.rest
            self._next = self._scope.background.start(functools.partial(self._load, rest))

    async def _load(self, state: ShareState) -> _Loaded:
        """Load the next window of a state's epoch: one that it names, or else a new one."""
        files = self._files
        window = next((one for one in state.windows if one.epoch == state.epoch), None)
        try:
            if window is None:
                window, rest, pieces = await self._form(state)
                rows, keys = await self._rows_of(window, pieces)
            else:
                rest = replace(state, windows=tuple(x for x in state.windows if x is not window))
                if files.latest is not None and files.latest[0] == window.stretches:
                    rows, keys = files.latest[1]
                else:
                    rows, keys = await self._rows_of(window, await self._read_again(window))
        except Exception as error:
            self._scope.noted(error)
            raise
        files.latest = (window.stretches, (rows, keys)) if self._scope.is_lane else None
        order = await to_thread.run_sync(self._order_in, window, keys)
        if window.taken > len(order):
            raise changed("The state was saved on files with more rows", self._scope.name)
        return _Loaded(window, rows, keys, order, rest)

    async def _form(self, state: ShareState) -> tuple[Window, ShareState, list[list[Piece]]]:
        """Read pieces until they make a window. Return that, what is left, and the pieces."""
        epoch, is_mixed = state.epoch, self._mode is Shuffle.PARTIAL
        opened = [file for file in state.files if file.epoch == epoch]
        spans = [span for span in state.spans if span.epoch == epoch]
        room = _UNSHUFFLED_BYTES
        if is_mixed:
            most = self._scope.settings.shuffle_window or _WINDOW_BYTES
            room = min(most, _FIRST_WINDOW_BYTES << min(state.formed, 20))

        stretches: dict[object, tuple[OpenFile, list[Piece]]] = {}
        count = 0
        while (opened or spans) and (room > 0 or (is_mixed and count < 2)):
            while spans and len(opened) < _OPEN_FILES:
                opened += self._files_in(replace(spans[0], stop=spans[0].start + 1))
                spans[0] = replace(spans[0], start=spans[0].start + 1)
                if spans[0].start == spans[0].stop:
                    del spans[0]
            for file in opened[:_OPEN_FILES]:
                self._files.prepare(file)

            file = opened.pop(0)
            piece = await self._files.piece(file)
            first, pieces = stretches.pop(file, (file, []))
            room, count = room - _cost_of(piece, file), count + 1
            if piece.next is None:
                stretches[object()] = first, [*pieces, piece]
            else:
                file = replace(file, mark=piece.next)
                stretches[file] = first, [*pieces, piece]
                # A shuffle takes from the open files in turn. Otherwise a file is read to its end.
                opened.insert(_OPEN_FILES - 1 if is_mixed else 0, file)

        window = Window(epoch, tuple((first, len(some)) for first, some in stretches.values()))
        rest = replace(
            state,
            files=(*opened, *(file for file in state.files if file.epoch != epoch)),
            spans=(*spans, *(span for span in state.spans if span.epoch != epoch)),
            formed=state.formed + 1,
        )
        return window, rest, [some for _, some in stretches.values()]

    async def _read_again(self, window: Window) -> list[list[Piece]]:
        pieces: list[list[Piece]] = [[] for _ in window.stretches]
        waiting = enumerate(window.stretches)

        async def read() -> None:
            for number, (file, count) in waiting:
                for left in reversed(range(count)):
                    piece = await self._files.piece(file)
                    pieces[number].append(piece)
                    if piece.next is None and left:
                        raise changed("The state was saved on longer files", self._scope.name)
                    file = replace(file, mark=piece.next or ())

        async with task_group() as group:
            for _ in range(_OPEN_FILES):
                group.start_soon(read)
        return pieces

    async def _rows_of(
        self, window: Window, pieces: Sequence[Sequence[Piece]]
    ) -> tuple[list[Row], Indices]:
        """Return this rank's rows of a window's pieces, and their keys."""
        flat = [
            (file, piece)
            for (file, _), some in zip(window.stretches, pieces, strict=True)
            for piece in some
        ]
        contents: list[list[Any]] = [piece.rows for _, piece in flat]
        on_rows = self._scope.on_rows
        if on_rows is not None:

            async def pass_through(number: int) -> None:
                contents[number] = await on_rows(contents[number])

            async with task_group() as group:
                for number in range(len(flat)):
                    if contents[number]:
                        group.start_soon(pass_through, number)

        rows: list[Row] = []
        keys = [np.empty(0, np.int64)]
        for (file, piece), own in zip(flat, contents, strict=True):
            numbers = piece.first_row + np.arange(len(own))
            if file.cuts:
                places = shares.selected(numbers, file.cuts)
                own, numbers = [own[at] for at in places.tolist()], numbers[places]
            rows += own
            keys.append(numbers + (file.file << FILE_SHIFT))
        return rows, np.concatenate(keys)

    def _order_in(self, window: Window, keys: Indices) -> Indices:
        rows = len(keys)
        order = np.arange(rows)
        if self._mode is Shuffle.PARTIAL and rows:
            first, _ = window.stretches[0]
            parts = [part for cut in first.cuts for part in cut]
            # Unlike a mark, a row's key is the same however its file is compressed.
            key = derive_seed(self._seed, window.epoch, int(keys[0]), *parts)
            order = permute(order, rows, key)
        return order[shares.selected(np.arange(rows), window.cuts)] if window.cuts else order


def _sizes_for_dealing(source: StreamSource) -> Indices:
    """Return the files' sizes. If any is unknown they all count alike, and are dealt by number."""
    sizes = source.sizes()
    return sizes if (sizes >= 0).all() else np.ones_like(sizes)


def _cost_of(piece: Piece, file: OpenFile) -> int:
    """Return the bytes that a piece counts for in a window."""
    size = sum(map(operator.itemgetter(1), piece.rows)) + _ROW_BYTES * len(piece.rows)
    kept = size
    for _, parts, first, stop in file.cuts:
        kept = kept * (stop - first) // parts
    # A rank that keeps few of a file's rows must still not read all of it for one window.
    return max(kept, size // 8, _LEAST_PIECE_BYTES)
