"""Tables whose row groups are found by a scan, as those of CSV and of Arrow's files are.

A file's index is kept in the cache, or in a sidecar. Version 1, little-endian: ``AIOTAB``, a 16-bit
version, the CRC-32 of all that follows it, and the format's subclass of ``TableIndex`` as JSON.
"""

import hashlib
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import anyio
import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.column_rules import Rules
from aioloader._base.errors import DataError
from aioloader._base.layout import Layout, window_for
from aioloader._data.files import check_columns, mean_bytes
from aioloader._formats.catalog import Advance, BadIndex, Catalog, check_size, mismatch
from aioloader._formats.decoding import expansion_limit
from aioloader._formats.finding import find_data_files
from aioloader._formats.registry import Columns
from aioloader._formats.tables.columns import ColumnType, agreed_names, arrow
from aioloader._formats.tables.node import Extent, Group, RowGroups, Summary, TableNode, digest
from aioloader._formats.tables.nulls import Nulls
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

VERSION = 1

_MAGIC = b"AIOTAB"
_HEAD = struct.Struct("<6sHI")
_MOST_INDEX_BYTES = 256 << 20

Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class GroupPlace(msgspec.Struct, frozen=True, gc=False):
    """Where one row group is in its file."""

    rows: Count
    size: Count
    """About how many bytes it holds, once decompressed."""
    extents: list[tuple[Count, Count]]


class TableIndex(msgspec.Struct, frozen=True, kw_only=True, tag_field="format"):
    """What a scan has found in one file. Each format adds fields, and its name as the tag."""

    stored_bytes: int
    names: list[str]
    groups: list[GroupPlace]
    fingerprint: str = ""

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)

    def with_fingerprint(self, fingerprint: str) -> Self:
        return msgspec.structs.replace(self, fingerprint=fingerprint)

    def to_bytes(self) -> bytes:
        body = msgspec.json.encode(self)
        return _HEAD.pack(_MAGIC, VERSION, zlib.crc32(body)) + body


IndexT = TypeVar("IndexT", bound=TableIndex)


class TableIndexer(ABC, Generic[IndexT]):
    """The ``Indexer`` of a scanned table, but for the scan itself."""

    index_type: type[IndexT]
    tag: str
    way_to_spare_downloads = ""

    @abstractmethod
    async def scan(self, file: File, limiter: anyio.CapacityLimiter, advance: Advance) -> IndexT:
        """Index a file, with any long work on the limiter's threads."""

    async def load(self, data: bytes, file: File) -> IndexT:
        self.check_head(data, len(data), file)
        body = memoryview(data)[_HEAD.size :]
        if zlib.crc32(body) != _HEAD.unpack_from(data)[2]:
            raise BadIndex("it is damaged")
        try:
            index = msgspec.json.decode(body, type=self.index_type)
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise BadIndex("it is damaged, or is an index of another format") from None
        check_size(index.stored_bytes, file.size)
        if index.rows > expansion_limit(file.size):
            raise BadIndex("it is damaged")
        return index

    def check_head(self, head: bytes, index_bytes: int, file: File) -> None:
        if len(head) < _HEAD.size or not head.startswith(_MAGIC):
            raise BadIndex("it is not an index of this format")
        _, version, _ = _HEAD.unpack_from(head)
        if version != VERSION:
            raise BadIndex(f"it has version {version}, and this aioloader reads up to {VERSION}")
        if index_bytes > _MOST_INDEX_BYTES:
            raise BadIndex("it is damaged")


@dataclass(frozen=True)
class ScannedGroup(Group, Generic[IndexT]):
    """A row group that an index has placed. A format defines only ``scanned_tables``."""

    index: IndexT
    """The file's index, with this row group alone."""
    first_row: int
    types: Mapping[str, ColumnType]
    """The columns that are read, with the types that they have in the whole set."""

    @abstractmethod
    def scanned_tables(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Yield some rows at a time: how many, and the columns of ``types`` as Arrow's arrays."""

    @property
    def where(self) -> str:
        last = self.first_row + self.index.rows - 1
        return f"rows {self.first_row} to {last} of {self.file.name}"

    @property
    def tag(self) -> str:
        columns = tuple((name, kind.description) for name, kind in self.types.items())
        index = hashlib.sha256(self.index.with_fingerprint("").to_bytes()).hexdigest()
        return f"{index}, columns {digest(columns)}"

    def extents(self) -> list[Extent]:
        return self.index.groups[0].extents

    def tables(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        done = 0
        for rows, columns in self.scanned_tables():
            yield rows, columns
            done += rows
        if done != self.index.rows:
            raise mismatch(self.file)


class _IndexedGroups(RowGroups, Generic[IndexT]):
    def __init__(
        self,
        group_type: type[ScannedGroup[IndexT]],
        files: Sequence[File],
        indexes: Sequence[IndexT],
        types: Mapping[str, ColumnType],
        storage: Storage,
    ) -> None:
        self._group_type, self._indexes = group_type, indexes
        rows = [np.array([one.rows for one in index.groups], np.int64) for index in indexes]
        sizes = [np.array([one.size for one in index.groups], np.int64) for index in indexes]
        super().__init__(files, types, rows, sizes, storage)

    def describe(self, group: int) -> Group:
        which, number = self.place_of(group)
        index = self._indexes[which]
        alone = msgspec.structs.replace(index, groups=[index.groups[number]])
        first_row = int(self.first_rows[group] - self.first_rows[self.first_of_file[which]])
        return self._group_type(self._files[which], self.plan, alone, first_row, self._types)


class ScannedNode(TableNode, Generic[IndexT]):
    """The rows of scanned tables. A format sets the three attributes, and defines ``agree``.

    With the ``summary`` of a larger set that these files belong to, the columns have the types
    that they have in that set.
    """

    format: ClassVar[str]
    group_type: type[ScannedGroup[IndexT]]
    indexer: TableIndexer[IndexT]

    def __init__(
        self, pattern: Files, columns: Columns, storage: Storage, *, summary: Summary | None = None
    ) -> None:
        super().__init__(pattern, columns, storage)
        self._summary = summary

    def agree(
        self, indexes: Sequence[tuple[str, IndexT]], names: Sequence[str]
    ) -> tuple[dict[str, ColumnType], Nulls]:
        """Return these columns' types and nulls in the set, given each file's name and index."""
        raise NotImplementedError

    async def open_files(self) -> Layout:
        self.files = await self._find()
        catalog = Catalog(self.indexer, self.storage)
        self._indexes = await catalog.indexes(self.files)
        self._scanned = catalog.scanned
        return await to_thread.run_sync(self._settle)

    async def write_sidecars(self) -> list[str | DataError]:
        """Write an index beside each sound file. Return its name, or else the file's damage."""
        return await Catalog(self.indexer, self.storage).write_sidecars(await self._find())

    async def check_indexes(self) -> None:
        """Scan the open files afresh, and raise ``DataError`` if a stored index says otherwise."""
        catalog = Catalog(self.indexer, self.storage)
        for number, (file, index) in enumerate(zip(self.files, self._indexes, strict=True)):
            if number in self._scanned:
                continue
            if await catalog.rescan(file) != index.with_fingerprint(""):
                raise mismatch(file)

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, self._types, self.files[0].name)
        twin = super().select(columns)
        twin._adopt({name: self._types[name] for name in columns})
        return twin

    def summary(self) -> dict[str, Any]:
        return {
            "types": {name: kind.encoded() for name, kind in self._types.items()},
            "bytes": int(self._groups.sizes.sum()),
            "nulls": self._nulls.to_json(),
        }

    def rules_in_summary(self) -> Rules:
        types, nulls = self._summarised()
        return nulls.rules(types)

    @staticmethod
    def block_sizes(
        summary: Summary, columns: Sequence[str] | None, block_rows: Indices
    ) -> tuple[int, int]:
        total, blocks = summary["bytes"], len(block_rows)
        return window_for(total, blocks), mean_bytes(total, blocks)

    async def _find(self) -> list[File]:
        await to_thread.run_sync(arrow)  # Importing pyarrow would stall the loop.
        return await find_data_files(self.storage, self.pattern, self.format)

    def _summarised(self) -> tuple[dict[str, ColumnType], Nulls]:
        assert self._summary is not None
        encoded = self._summary["types"]
        names = encoded if self.columns is None else self.columns
        types = {name: ColumnType.parse(encoded[name]) for name in names}
        return types, Nulls.from_json(self._summary["nulls"])

    def _settle(self) -> Layout:
        """Decide the columns and their types, and return the layout. Empty files have no say."""
        every = list(zip(self.names, self._indexes, strict=True))
        with_rows = [(name, index) for name, index in every if index.rows]
        if self._summary is None:
            deciding = with_rows or [max(every, key=lambda pair: len(pair[1].names))]
            names = agreed_names([(name, index.names) for name, index in deciding], self.columns)
            types, self._nulls = self.agree(deciding, names)
        else:
            types, self._nulls = self._summarised()
            for name, index in with_rows:
                check_columns(list(types), index.names, name)
        self._adopt(types)
        self.column_rules = self._nulls.rules(types)
        file_rows = np.array([index.rows for index in self._indexes], np.int64)
        total_bytes = int(self._groups.sizes.sum())
        return self.block_layout(file_rows, self._groups.rows, total_bytes, decodes=True)

    def _adopt(self, types: Mapping[str, ColumnType]) -> None:
        groups = _IndexedGroups(self.group_type, self.files, self._indexes, types, self.storage)
        self.read_from(groups, types, tuple(types))
