"""Reading Parquet files from start to end, with no footer read before its file's turn.

A file is opened as a ``ParquetNode`` of its own, so that its columns follow the same rules as
without ``stream=True``. Its row groups are not decoded into the cache, but a part at a time into
rows, each of which is packed as MessagePack until a worker needs it.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import edges_of
from aioloader._base.work import yielding
from aioloader._blocks.codec import pack_plain, unpack_plain
from aioloader._data.stream_source import (
    PIECE_BYTES,
    ROW_OVERHEAD_BYTES,
    ColumnTypes,
    Mark,
    Piece,
    Row,
    TypedPlace,
)
from aioloader._formats.parquet.footer import Footer, chunk_bytes
from aioloader._formats.parquet.node import ParquetNode, spelled_paths
from aioloader._formats.parquet.partitions import partition_types
from aioloader._formats.stream_files import StreamFiles
from aioloader._formats.tables.groups import Group
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.protocol import File, Files
from aioloader._storage.scheduler import ThreadCancelScope
from aioloader._storage.storage import Storage


class PackedRowParser:
    """The ``StreamParser`` of Parquet files."""

    knows_types = True

    def parse(self, row: Row) -> dict[str, Any]:
        content = row[0]
        assert isinstance(content, bytes)
        sample: dict[str, Any] = unpack_plain(content)
        return sample

    def locate(self, row: Row) -> str:
        file, number = row[2], row[3]
        assert isinstance(file, TypedPlace)
        return TypedPlace(f"row {number} of {file}", file.types)


class ParquetStream(StreamFiles):
    """A ``StreamSource`` over Parquet files. A mark is the file's size and a row's number."""

    format = "parquet"

    def __init__(
        self,
        files: Files,
        columns: Sequence[str] | None,
        storage: Storage,
        *,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(files, columns, storage)
        self.fill = fill
        self.partition_types: Mapping[str, str] = {}

    @classmethod
    def parser(cls, columns: Sequence[str] | None) -> PackedRowParser:
        return PackedRowParser()

    async def open(self) -> None:
        await super().open()
        if self.shards is None:  # Otherwise the manifest has them.
            self.partition_types = await to_thread.run_sync(self._find_partition_types)

    def _find_partition_types(self) -> dict[str, str]:
        spelled = spelled_paths(self.pattern, self.storage)
        return partition_types(self.names, spelled, self.columns)

    async def pieces(
        self, file: int, start: Mark, emit: Callable[[Piece], Awaitable[None]]
    ) -> None:
        found = await self.find(file, start)
        if found is None:
            await emit(Piece([], 0, None))
            return
        node = _OneFile(self, found)
        await node.open()
        first = start[1] if start else 0
        edges, rows = _Edges(node.footer), node.rows_from(first)
        while True:
            end = edges.end_of_piece(first)
            if found.remote:
                await node.download_small_groups(first, end)
            with ThreadCancelScope():  # The thread may be waiting for a download.
                taken = await to_thread.run_sync(_take, rows, end - first, abandon_on_cancel=True)
            if end == len(node):
                await emit(Piece(taken, first, None))
                return
            await emit(Piece(taken, first, (found.size, end)))
            first = end

    async def stream(
        self, files: Sequence[int], emit: Callable[[list[Row]], Awaitable[None]]
    ) -> None:
        """Read the files one after another."""
        for file in files:
            await self.pieces(file, (), lambda piece: emit(piece.rows))


def _take(rows: Iterator[Row], count: int) -> list[Row]:
    return list(itertools.islice(rows, count))


class _Edges:
    """Decides from a footer where its file's pieces end. A piece may span row groups.

    Every row of a row group counts for an equal part of all its columns, read or not.
    """

    def __init__(self, footer: Footer) -> None:
        sizes = chunk_bytes(footer.chunks).sum(axis=1)
        self._row_bytes = sizes // np.maximum(footer.rows, 1) + ROW_OVERHEAD_BYTES
        self._first_rows = edges_of(footer.rows)
        self._first_bytes = edges_of(self._row_bytes * footer.rows)

    def end_of_piece(self, first: int) -> int:
        """Return the row after the last of the piece that starts at this one."""
        total = int(self._first_rows[-1])
        if first == total:
            return total
        group = self._first_rows.searchsorted(first, side="right") - 1
        rows_before = first - self._first_rows[group]
        goal = self._first_bytes[group] + rows_before * self._row_bytes[group] + PIECE_BYTES
        if goal >= self._first_bytes[-1]:
            return total
        group = self._first_bytes.searchsorted(goal, side="right") - 1
        rows_needed = -(-(goal - self._first_bytes[group]) // self._row_bytes[group])
        return int(self._first_rows[group] + rows_needed)


class _OneFile(ParquetNode):
    """One file of a stream, with the partitions that it has in the whole set."""

    def __init__(self, stream: ParquetStream, file: File) -> None:
        summary = None if stream.shards is None else stream.shards.manifest.summary
        files: Any = [file]
        super().__init__(files, stream.columns, stream.storage, summary=summary, fill=stream.fill)
        self._keys_of_set = stream.partition_types

    @property
    def footer(self) -> Footer:
        return self._footers[0]

    def _columns_in_footers(self) -> None:
        """Keep all of them, so that the edges of pieces do not depend on ``columns``."""

    def _keys_in(self, names: Sequence[str]) -> Mapping[str, str]:
        return self._keys_of_set

    async def download_small_groups(self, first: int, end: int) -> None:
        """Download at once the row groups that lie wholly among these rows.

        A larger one is downloaded as it is decoded, so that the first batch need not wait for it.
        """
        edges = self._groups.first_rows
        inside = (edges[:-1] >= first) & (edges[1:] <= end) & (self._groups.rows > 0)
        groups = [self._groups.describe(number) for number in np.flatnonzero(inside).tolist()]
        await map_concurrently(Group.download, groups)

    def rows_from(self, first: int) -> Iterator[Row]:
        """Yield the file's rows from this one on. It blocks."""
        place = TypedPlace(self.names[0], ColumnTypes(self.dtypes(), self.column_rules))
        added = self.added_values(np.zeros(1, np.int64)) if len(self) else {}
        constant = {name: itertools.repeat(values[0]) for name, values in added.items()}
        number = first
        edges = self._groups.first_rows.tolist()
        for group, (start, end) in enumerate(itertools.pairwise(edges)):
            if end <= number:
                continue
            for count, stored in self._groups.describe(group).read_values(skip=number - start):
                columns = {**constant, **stored}
                ordered = [columns[name] for name in self._names]
                for _, *values in yielding(zip(range(count), *ordered, strict=False)):
                    content = pack_plain(dict(zip(self._names, values, strict=True)))
                    yield content, len(content), place, number
                    number += 1
