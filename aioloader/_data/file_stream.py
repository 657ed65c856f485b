"""Files with ``stream=True`` as a node."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from anyio import to_thread

from aioloader._base.coroutines import CoroutineRunner
from aioloader._data.cursor import Cursor, Scope
from aioloader._data.display import call_text
from aioloader._data.files import ReaderCall
from aioloader._data.identity import files_identity, identity_of
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.node import Identity, Node, Traits
from aioloader._data.stream_source import Row, StreamParser, StreamSource
from aioloader._data.windows import FILE_SHIFT, WindowCursor
from aioloader._order.state import (
    CursorState,
)


class RowsNode(Node):
    """Parses the rows that came with a task. Unparsed, they cost less to hold and to send."""

    traits = Traits(is_indexed=False, is_prefetched=True, streams_files=True)

    def __init__(self, parser: StreamParser, call: ReaderCall) -> None:
        self.traits = dataclasses.replace(self.traits, types_come_with_rows=parser.knows_types)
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

    def name_of(self, key: int) -> Any:
        """Return a row's number in its file, after the number of that file if it is not 0."""
        file, row = divmod(key, 1 << FILE_SHIFT)
        return (file, row) if file else row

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

    def origins(self, key: int, trace: str | None) -> list[dict[str, Any]]:
        if trace is not None:  # In the order of older states, a key only counts the rows.
            return [{"source": None, "file": trace, "row": None}]
        file, row = divmod(key, 1 << FILE_SHIFT)
        return [{"source": None, "file": self.source.names[file], "row": row}]

    def rows_in_a_pass(self) -> int:
        raise TypeError("This loader reads a stream of unknown length, so it has no len().")

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        if scope.interleaves:
            from aioloader._data.interleaved_files import InterleavedCursor

            return InterleavedCursor(self.source, self.files_identity, scope, saved)
        return WindowCursor(self.source, self.files_identity, scope, saved)

    def worker_part(self) -> Node:
        return self._rows_node


def file_stream_under(node: Node) -> FileStreamNode:
    """Return the files at the bottom of a chain of maps."""
    return next(one for one in node.walk() if isinstance(one, FileStreamNode))
