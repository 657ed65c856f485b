"""Parquet files as a dataset: with random access to their rows, or as a stream."""

import dataclasses
import itertools
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.column_rules import Holds, Rules
from aioloader._base.layout import Layout, window_for
from aioloader._base.native import run_of
from aioloader._base.work import yielding
from aioloader._blocks.codec import pack_plain, unpack_plain
from aioloader._collate.tree import Values
from aioloader._data.files import DependsOn, check_columns, mean_bytes
from aioloader._data.stream_source import (
    PIECE_BYTES,
    ROW_OVERHEAD_BYTES,
    ColumnTypes,
    Mark,
    Piece,
    Row,
    TypedPlace,
)
from aioloader._dataset import Dataset, IterableDataset
from aioloader._formats.decoding import check_expansion
from aioloader._formats.finding import find_data_files
from aioloader._formats.parquet.footer import (
    MAGIC,
    Footer,
    Schema,
    chunk_bytes,
    read_footers,
)
from aioloader._formats.parquet.nulls import count_nulls, nulls_in_footers
from aioloader._formats.parquet.partitions import (
    PARTITION_INTEGERS,
    partition_types,
    read_partitions,
)
from aioloader._formats.parquet.row_groups import ParquetGroups
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._formats.stream_files import StreamFiles
from aioloader._formats.tables.columns import (
    ColumnType,
    FileColumns,
    agreed_types,
    arrow,
    filled_type,
    plain_fill,
)
from aioloader._formats.tables.node import Group, Summary, TableNode
from aioloader._formats.tables.nulls import Nulls
from aioloader._formats.tables.records import records_of
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files
from aioloader._storage.scheduler import ThreadCancelScope
from aioloader._storage.storage import Storage

# A shuffle window needs no more row groups than hold this many rows, but it has at least 8.
_ENOUGH_GROUPS = 8
_ENOUGH_ROWS = 32_768
_PACKED_ROWS = 256
"""The rows of a stream that are packed between two chances to let go of the GIL."""


class ParquetNode(TableNode):
    """The rows of Parquet files, whose blocks are row groups.

    With the ``summary`` of a larger set that these files belong to, the columns have the types
    that they have in that set.
    """

    depends_on = DependsOn.OWN_FILE_AND_TYPES
    _groups: ParquetGroups

    def __init__(
        self,
        pattern: Files,
        columns: Columns,
        storage: Storage,
        *,
        summary: Summary | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(pattern, columns, storage)
        self._summary = summary
        self._fill = plain_fill(fill)

    async def open_files(self) -> Layout:
        await to_thread.run_sync(arrow)  # Importing pyarrow would stall the loop.
        self.files = await find_data_files(self.storage, self.pattern, "parquet")
        self._footers = await read_footers(self.files, self._columns_in_footers())
        await to_thread.run_sync(self._settle_columns)
        layout = await to_thread.run_sync(self._lay_out)
        await self._find_nulls()
        return layout

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, self._names, self.files[0].name)
        twin = super().select(columns)
        twin._adopt(self._types, self._partition_types())
        return twin

    def added_values(self, indices: Indices) -> dict[str, list[Any]]:
        if not self._partitions:
            return {}
        files = run_of(self.first_rows, indices)
        return {key: partition.of_files(files) for key, partition in self._partitions.items()}

    def added_batch(self, indices: Indices) -> dict[str, Any]:
        columns: dict[str, Any] = self.added_values(indices)
        for key, partition in self._partitions.items():
            if partition.description != "string" and None not in columns[key]:
                columns[key] = np.array(columns[key], PARTITION_INTEGERS)
            else:
                columns[key] = Values(columns[key], is_final=True)
        return columns

    def summary(self) -> dict[str, Any]:
        """Return what all the files agree on, as JSON whose size does not grow with them."""
        sizes = dict.fromkeys(self._types, 0)
        for footer in self._footers:
            by_leaf = chunk_bytes(footer.chunks).sum(axis=0).tolist()
            for name in sizes:
                sizes[name] += sum(by_leaf[leaf] for leaf in footer.leaves_of([name]))
        types = {name: kind.encoded() for name, kind in self._types.items()}
        keys = self._partition_types()
        return {"types": types, "bytes": sizes, "partitions": keys, "nulls": self._nulls.to_json()}

    def rules_in_summary(self) -> Rules:
        """Return how to collate the nulls of the set that ``summary`` describes, with no I/O."""
        assert self._summary is not None
        types = {name: ColumnType.parse(one) for name, one in self._summary["types"].items()}
        if "nulls" in self._summary:
            nulls = Nulls.from_json(self._summary["nulls"])
        else:  # A manifest of version 1 does not say.
            nulls = Nulls.unknown(types)
        return self._rules_from(nulls, types, self._summary["partitions"])

    @staticmethod
    def block_sizes(
        summary: Summary, columns: Sequence[str] | None, block_rows: Indices
    ) -> tuple[int, int]:
        """Return the ``window`` and ``block_bytes`` of the layout of a whole set."""
        sizes = summary["bytes"]
        total = sum(size for name, size in sizes.items() if columns is None or name in columns)
        return _window(block_rows, total), mean_bytes(total, len(block_rows))

    async def _find_nulls(self) -> None:
        if self._summary is not None and "nulls" in self._summary:
            self._nulls = Nulls.from_json(self._summary["nulls"])
        else:
            self._nulls = await to_thread.run_sync(nulls_in_footers, self._footers, self._types)
            self._nulls = self._nulls.without(self._fill)
            await count_nulls(self._nulls, self._groups, self._types)
            self._nulls.found |= {
                (key,) for key, one in self._partitions.items() if None in one.values
            }
        keys = self._partition_types()
        self.column_rules = await to_thread.run_sync(
            self._rules_from, self._nulls, self._types, keys
        )

    def _rules_from(
        self, nulls: Nulls, types: Mapping[str, ColumnType], keys: Mapping[str, str]
    ) -> Rules:
        """Return the rules of these stored columns and partition keys."""
        nulls = nulls.without(self._fill)
        numbered = [key for key, description in keys.items() if description != "string"]
        return nulls.rules(types) | {
            key: Holds.NULL_SCALARS for key in numbered if (key,) in nulls.found
        }

    def _settle_columns(self) -> None:
        """Decide which columns there are, and their types. Files with no rows have no say."""
        every = list(zip(self.names, self._footers, strict=True))
        with_rows = [(name, footer) for name, footer in every if footer.rows.any()]
        schemas = [(name, footer.schema) for name, footer in with_rows or every]
        in_files = {name for one in {one for _, one in schemas} for name in one.names}
        if self._summary is not None:
            keys = self._summary["partitions"]
        else:
            keys = self._keys_in([name for name, _ in schemas])
            keys = {key: kind for key, kind in keys.items() if key not in in_files}
        self._check_fill({*keys, *in_files})
        stored = None if self.columns is None else [n for n in self.columns if n not in keys]
        if self._summary is None:
            self._adopt(agreed_types(_distinct_columns(schemas), stored), keys)
            return
        encoded = self._summary["types"]
        stored = list(encoded) if stored is None else stored
        # This only checks that the files have the columns.
        agreed_types(_distinct_columns(schemas), stored)
        self._adopt({name: ColumnType.parse(encoded[name]) for name in stored}, keys)

    def _check_fill(self, columns: Collection[str]) -> None:
        unknown = [name for name in self._fill if name not in columns]
        if unknown:
            raise ValueError(
                f"fill names {unknown}, but {self.names[0]} has the columns {sorted(columns)}."
            )

    def _columns_in_footers(self) -> frozenset[str] | None:
        """Return the columns whose chunks are kept of each footer, or ``None`` for all."""
        return None if self.columns is None else frozenset(self.columns)

    def _keys_in(self, names: Sequence[str]) -> Mapping[str, str]:
        """Return the type of each partition key in these files' folders."""
        return partition_types(names, spelled_paths(self.pattern, self.storage), self.columns)

    def _adopt(self, types: Mapping[str, ColumnType], keys: Mapping[str, str]) -> None:
        """Read the wanted ones of these stored columns and partition keys, or else all."""
        wanted = [*types, *keys] if self.columns is None else self.columns
        names = tuple(dict.fromkeys(wanted))
        stored = {name: types[name] for name in names if name in types}
        for name in stored.keys() & self._fill.keys():
            stored[name] = filled_type(name, types[name], self._fill[name])
        chosen = {name: keys[name] for name in names if name in keys}
        self._partitions = read_partitions(self.names, chosen, self._fill) if chosen else {}
        groups = ParquetGroups(self.files, self._footers, stored, self.storage, self._fill)
        self.read_from(groups, stored, names)
        described = {**self.column_types, **chosen}
        self.column_types = {name: described[name] for name in names}
        numbered = [key for key, description in chosen.items() if description != "string"]
        self.column_dtypes = {**self.column_dtypes, **dict.fromkeys(numbered, PARTITION_INTEGERS)}

    def _lay_out(self) -> Layout:
        groups = self._groups
        sizes_by_file = np.split(groups.sizes, groups.first_of_file[1:-1])
        for file, sizes in zip(self.files, sizes_by_file, strict=True):
            check_expansion(file.name, file.size, int(sizes.max(initial=0)))
        file_rows = np.diff(groups.first_rows[groups.first_of_file])
        total_bytes = int(groups.sizes.sum())
        layout = self.block_layout(file_rows, groups.rows, total_bytes, decodes=True)
        return dataclasses.replace(layout, window=_window(groups.rows, total_bytes))

    def _partition_types(self) -> dict[str, str]:
        return {key: partition.description for key, partition in self._partitions.items()}


def spelled_paths(given: Any, storage: Storage) -> list[str]:
    """Return the paths and patterns that the user wrote, made absolute."""
    items = [given] if isinstance(given, str | bytes | os.PathLike) else given
    texts = [os.fsdecode(x) if isinstance(x, str | bytes | os.PathLike) else x.name for x in items]
    return list(map(storage.absolute, texts))


def _distinct_columns(schemas: Sequence[tuple[str, Schema]]) -> list[FileColumns]:
    """Return the columns of the first file that has each schema."""
    first_with: dict[Schema, str] = {}
    for name, schema in schemas:
        first_with.setdefault(schema, name)
    return [
        FileColumns(name, schema.names, {one.name: one.type for one in schema.fields.values()})
        for schema, name in first_with.items()
    ]


def _window(group_rows: Indices, total_bytes: int) -> int:
    """Return how many row groups are shuffled together. States of version 1 rely on the number."""
    rows = max(int(group_rows.sum()), 1)
    enough = max(_ENOUGH_GROUPS, _ENOUGH_ROWS * len(group_rows) // rows)
    return min(window_for(total_bytes, len(group_rows)), enough)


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
    """A ``StreamSource`` over Parquet files. A mark is the file's size and a row's number.

    No footer is read before its file's turn. A file is opened as a ``ParquetNode`` of its own, so
    that its columns follow the same rules as without ``stream=True``. Its row groups are decoded a
    part at a time into rows, each of which is packed as MessagePack until a worker needs it.
    """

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
        """Return the file's rows from this one on. Taking them blocks."""
        return itertools.chain.from_iterable(self._runs_from(first))

    def _runs_from(self, first: int) -> Iterator[Iterator[Row]]:
        place = TypedPlace(self.names[0], ColumnTypes(self.dtypes(), self.column_rules))
        added = self.added_values(np.zeros(1, np.int64)) if len(self) else {}
        number = first
        edges = self._groups.first_rows.tolist()
        for group, (start, end) in enumerate(itertools.pairwise(edges)):
            if end <= number:
                continue
            for count, stored in self._groups.describe(group).read_values(skip=number - start):
                for at in yielding(range(0, count, _PACKED_ROWS)):
                    size = min(_PACKED_ROWS, count - at)
                    columns = (
                        added[name] * size if name in added else stored[name][at : at + size]
                        for name in self._names
                    )
                    packed = list(map(pack_plain, records_of(self._names, columns, size)))
                    numbers = range(number, number + size)
                    yield zip(packed, map(len, packed), [place] * size, numbers, strict=True)
                    number += size


def _is_parquet(head: bytes) -> bool:
    return head.startswith(MAGIC)


PARQUET = register(
    Format(
        "parquet",
        ParquetNode,
        suffixes="parquet|parq|pq",
        recognises=_is_parquet,
        stream=ParquetStream,
    )
)


@overload
def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    fill: Mapping[str, Any] | None = None,
    stream: Literal[False] = False,
) -> Dataset: ...
@overload
def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    fill: Mapping[str, Any] | None = None,
    stream: Literal[True],
) -> IterableDataset: ...
def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    fill: Mapping[str, Any] | None = None,
    stream: bool = False,
) -> Dataset | IterableDataset:
    """Read Parquet files, a row to a sample. It needs the ``parquet`` extra.

    ``fill`` maps columns to the value of a null. Without it a sample has ``None``, and a column
    with nulls is in every batch an array with NaN if it holds floats, and otherwise a list.

    With ``stream=True`` a file's footer is read only when its turn comes: it starts at once, but
    has no length, and each file decides the types of its own columns.
    """
    # The arguments name cached samples, so an absent one must stay absent.
    arguments: dict[str, Any] = {} if fill is None else {"fill": plain_fill(fill)}
    if stream:
        return PARQUET.streamed_dataset(files, columns, cache, storage_options, **arguments)
    return PARQUET.dataset(files, columns, cache, storage_options, **arguments)
