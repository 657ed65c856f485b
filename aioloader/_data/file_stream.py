"""Files with ``stream=True`` as a node. They are read from start to end, through a buffer."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import StateError
from aioloader._base.work import GilYielder
from aioloader._data.cursor import KEY, Cursor, Entries, Run, Scope, new_table
from aioloader._data.display import call_text
from aioloader._data.files import ReaderCall
from aioloader._data.identity import files_identity, identity_of
from aioloader._data.iterables import InputQueue
from aioloader._data.keys import Keys, SampleContext, source_salt
from aioloader._data.node import Identity, Node, Traits
from aioloader._data.stream_source import Row, StreamParser, StreamSource
from aioloader._order import Shuffle, State, derive_seed, permute
from aioloader._order.state import (
    STREAM_ORDERS,
    CursorState,
    StreamState,
    changed,
    identity_difference,
    stream_order,
)

# These three constants decide the order of a shuffled stream, so a saved position depends on them.
_BUFFER_SAMPLES = 10_000
_BUFFER_BYTES = 128 << 20
_FIRST_BYTES = 16 << 20
_DRAINED_TOGETHER = 64


class RowsNode(Node):
    """Parses the rows that came with a task. Unparsed, they cost less to hold and to send."""

    traits = Traits(is_indexed=False, is_prefetched=True, streams_files=True)

    def __init__(self, parser: StreamParser, call: ReaderCall) -> None:
        self._parser, self._call_text = parser, call_text(*call)

    def describe(self) -> str:
        return self._call_text

    def identity(self) -> Identity:
        return Identity()

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return list(context.values())

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return map(self._parser.parse, context.values())

    def locate_value(self, key: Any, value: Row) -> str:
        return self._parser.locate(value)

    def worker_part(self) -> Node:
        return self


class FileStreamNode(RowsNode):
    """The rows of files that have no index. The workers get only the part that parses them."""

    def __init__(self, source: StreamSource, parser: StreamParser, call: ReaderCall) -> None:
        super().__init__(parser, call)
        self.source, self.call = source, call
        self.files_identity: str | None = None
        self._rows_node = RowsNode(parser, call)

    async def open(self) -> None:
        """List the files anew, since between passes they may change."""
        await self.source.open()
        self.files_identity = await to_thread.run_sync(self._identify)

    def _identify(self) -> str:
        names, sizes, _ = self.source.listing()
        return identity_of(files_identity(names, sizes), [])

    @property
    def is_open(self) -> bool:
        return self.files_identity is not None

    def rows_in_a_pass(self) -> int:
        raise TypeError("This loader reads a stream of unknown length, so it has no len().")

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return FileStreamCursor(self, scope, saved)

    def worker_part(self) -> Node:
        return self._rows_node


def file_stream_under(node: Node) -> FileStreamNode:
    """Return the files at the bottom of a chain of maps."""
    return next(one for one in node.walk() if isinstance(one, FileStreamNode))


class FileStreamCursor(Cursor):
    """Gives the rows of this rank's files, or of all if a step above needs them all.

    The order is ``FALSE``, ``FILES``, or ``PARTIAL`` for the buffer. It resumes by replay.
    """

    def __init__(self, node: FileStreamNode, scope: Scope, saved: CursorState | None) -> None:
        self._source, self._scope = node.source, scope
        settings, self.is_share = scope.settings, scope.may_share
        self._rank, self._ranks = (settings.rank, settings.world_size) if self.is_share else (0, 1)
        self._seed = settings.seed
        if scope.name:
            self._seed = derive_seed(settings.seed, source_salt(scope.name, 0))
        self._mode: Shuffle = (
            Shuffle.PARTIAL if scope.shuffle is Shuffle.ADAPTIVE else scope.shuffle
        )
        if scope.start is not None:
            self._mode = stream_order(scope.start)

        if saved is None:
            saved = StreamState(scope.epoch, order=self._mode)
        if not isinstance(saved, StreamState) or saved.order is None:
            raise changed("The state was not saved on a stream of files", scope.name)
        if difference := identity_difference(saved.identity, node.files_identity):
            raise changed(f"The state was saved {difference}", scope.name)
        self._begin(msgspec.structs.replace(saved, identity=node.files_identity))

    def _begin(self, start: StreamState) -> None:
        self._start, self.epoch, self.ended = start, start.epoch, False
        self._queue = InputQueue(start.position, timed=self._scope.max_wait is not None)
        self._is_reading = False

    def header(self) -> State:
        order = STREAM_ORDERS[self._mode]
        return self._scope.header("stream", f"files split {self._ranks} ways, {order}")

    def state(self) -> StreamState:
        return msgspec.structs.replace(self._start, position=self._queue.taken)

    def next_epoch(self) -> None:
        self._begin(msgspec.structs.replace(self._start, epoch=self.epoch + 1, position=0))

    async def take(self, count: int, least: int | None = None) -> Run:
        queue, start = self._queue, self._start
        if not self._is_reading:
            self._is_reading = True
            self._scope.background.start(functools.partial(self._read, queue, start))
        first = queue.taken
        rows = await queue.take(count, least or count, self._scope.max_wait)
        if self._scope.max_wait is None:
            await queue.until_more_or_ended()  # All ranks then see the end at one step.
        self.ended = queue.exhausted
        table = new_table(len(rows), self.epoch, first)

        def entries(places: Indices) -> Entries:
            return Entries(table[places, KEY], [rows[at] for at in places.tolist()])

        return Run.of(
            table, lambda taken: msgspec.structs.replace(start, position=first + taken), entries
        )

    def _files(self, start: StreamState) -> list[int]:
        """Return this rank's files. No two ranks share one, and none is left out."""
        count = len(self._source.names)
        if count < self._ranks:
            raise ValueError(
                f"{count} files cannot feed {self._ranks} ranks with stream=True. "
                "Write more shards, or drop stream=True to split by sample."
            )
        files = np.arange(count)
        if start.order is not Shuffle.FALSE:
            files = permute(files, count, derive_seed(self._seed, start.epoch))
        return [int(file) for file in files[self._rank :: self._ranks]]

    async def _read(self, queue: InputQueue, start: StreamState) -> None:
        buffer, yielder, to_replay = None, GilYielder(), start.position
        if start.order is Shuffle.PARTIAL:
            buffer = ShuffleBuffer(derive_seed(self._seed, start.epoch, self._rank))

        async def put(rows: list[Row]) -> None:
            nonlocal to_replay
            yielder.maybe_yield()
            replayed = min(to_replay, len(rows))
            to_replay -= replayed
            if replayed < len(rows):
                await queue.room.until(queue.has_room)
                queue.extend(rows[replayed:])

        async def emit(rows: list[Row]) -> None:
            if self._scope.on_rows is not None:
                rows = await self._scope.on_rows(rows)
            await put(rows if buffer is None else buffer.exchange(rows))

        try:
            files = self._files(start)
            # Files that are streamed together take turns, but FILES keeps each one whole.
            for some in [[file] for file in files] if start.order is Shuffle.FILES else [files]:
                await self._source.stream(some, emit)
            for rows in buffer.drain() if buffer else ():
                await put(rows)
            # A rank with fewer samples than the one that saved the state has simply finished.
            if to_replay and self._ranks == 1:
                raise StateError("The state was saved on files with more samples than these.")
        except Exception as error:
            queue.end(error=self._scope.noted(error))
        else:
            queue.end()


class ShuffleBuffer:
    """Holds rows back and lets a random one go, within a count and a size.

    So that the first batch need not wait for a full buffer, that size grows by half of what comes.
    """

    def __init__(self, key: int) -> None:
        self._held: list[Row] = []
        self._bytes = self._seen = 0
        # The raw stream is the same in every NumPy.
        source = np.random.PCG64(key)
        self._words = itertools.chain.from_iterable(
            source.random_raw(1024).tolist() for _ in itertools.count()
        )

    def exchange(self, rows: list[Row]) -> list[Row]:
        held, released = self._held, []
        for row in rows:
            held.append(row)
            self._bytes += row[1]
            self._seen += row[1]
            while len(held) > _BUFFER_SAMPLES or (self._bytes > _FIRST_BYTES and self._overfull()):
                released.append(self._release())
        return released

    def drain(self) -> Iterator[list[Row]]:
        while self._held:
            yield [self._release() for _ in range(min(len(self._held), _DRAINED_TOGETHER))]

    def _overfull(self) -> bool:
        return self._bytes > min(self._seen // 2, _BUFFER_BYTES)

    def _release(self) -> Row:
        held, at = self._held, next(self._words) % len(self._held)
        row: Row = held[at]
        held[at] = held[-1]
        held.pop()
        self._bytes -= row[1]
        return row
