"""Arrow's IPC files and streams, which Feather and Hugging Face's ``save_to_disk`` write too.

Both are a schema, dictionaries and record batches, each a message with a header. pyarrow would read
a batch to count its rows, so the scan reads the headers itself. To decode a row group, pyarrow is
given a stream of the schema, the dictionaries that apply, and that group's batches.
"""

import io
import json
import posixpath
import struct
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import anyio
import anyio.lowlevel
from anyio import to_thread

from aioloader._base.errors import DataError, printable
from aioloader._base.layout import BLOCK_BYTES
from aioloader._data.files import DependsOn
from aioloader._dataset import Dataset
from aioloader._formats.catalog import Advance
from aioloader._formats.decoding import check_expansion, is_encoded
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._formats.tables.columns import (
    ColumnType,
    FileColumns,
    agreed_types,
    arrow,
    blaming,
    describe,
    plain,
)
from aioloader._formats.tables.node import Extent, merged, part_bytes
from aioloader._formats.tables.nulls import Nulls, Path
from aioloader._formats.tables.scanned import (
    GroupPlace,
    ScannedGroup,
    ScannedNode,
    TableIndex,
    TableIndexer,
)
from aioloader._formats.tables.values import unwrap, widened
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files

_FILE_MAGIC = b"ARROW1"
_MARKER = b"\xff\xff\xff\xff"
"""What starts each message. The length of its header follows."""
_PREFIX_BYTES = 8
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
"""The kinds of message."""

_PEEK_BYTES = 8 << 10
_READ_AHEAD_BYTES = 256 << 10
_MOST_STATE_BYTES = 16 << 20


class _FlatTable(NamedTuple):
    """A table of FlatBuffers, in which headers are written. Fields are known by their numbers."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> Self:
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, field: int, code: str) -> int:
        """Return a field whose type has this code of ``struct``. An absent one is 0."""
        place = self._place(field)
        return self._unpack(code, place) if place else 0

    def table(self, field: int) -> "_FlatTable":
        place = self._place(field)
        return _FlatTable(self.data, place + self._unpack("I", place))

    def structs(self, field: int, codes: str) -> list[tuple[int, ...]]:
        if not self._place(field):
            return []
        start = self.table(field).at + 4
        size = self._unpack("I", start - 4) * struct.calcsize(f"<{codes}")
        return list(struct.iter_unpack(f"<{codes}", self.data[start : start + size]))

    def _place(self, field: int) -> int:
        offsets = self.at - self._unpack("i", self.at)
        entry = 4 + 2 * field
        offset = self._unpack("H", offsets + entry) if entry < self._unpack("H", offsets) else 0
        return self.at + offset if offset else 0

    def _unpack(self, code: str, at: int) -> int:
        number: int = struct.unpack_from(f"<{code}", self.data, at)[0]
        return number


class _Message(NamedTuple):
    extent: Extent
    kind: int
    header: _FlatTable

    @classmethod
    def parse(cls, start: int, data: bytes) -> Self:
        """Describe the message at this offset, given its bytes up to its body."""
        root = _FlatTable.root(data[_PREFIX_BYTES:])
        body_bytes = root.number(3, "Q")
        return cls((start, len(data) + body_bytes), root.number(1, "B"), root.table(2))


def _as_schema_message(footer: _FlatTable) -> bytes:
    """Return a file's footer behind the header of a message that points to the schema in it.

    A file should begin with that message, but those of Polars do not.
    """
    root = struct.pack("<I5H2x", 16, 10, 12, 4, 6, 8)  # Where the table and its three fields are.
    fields = struct.pack("<ihBxI4x", 12, footer.number(0, "h"), _SCHEMA, 8 + footer.table(1).at)
    header = root + fields + footer.data + bytes(-len(footer.data) % 8)
    return _MARKER + struct.pack("<I", len(header)) + header


class ArrowIndex(TableIndex, frozen=True, kw_only=True, tag="arrow"):
    schema: bytes
    """The message that starts a stream of this file's batches."""
    with_nulls: list[int]
    """The arrays that have a null in any batch, counting columns and their children depth first."""

    def parsed_schema(self) -> Any:
        return _parse_schema(self.schema)


def _parse_schema(message: bytes) -> Any:
    return arrow().ipc.read_schema(arrow().py_buffer(message))


class _Scan:
    """Reads the headers of one file's messages, and joins its batches into row groups."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._schema = b""
        self._window_start, self._window = 0, b""
        self._dictionaries: dict[int, list[Extent]] = {}
        self._groups: list[GroupPlace] = []
        self._batches: list[Extent] = []
        self._rows = self._size = 0
        """The rows and bytes of ``_batches``, which are in no row group yet."""
        self._with_nulls: set[int] = set()

    async def index(self) -> ArrowIndex:
        head = await self._read(0, min(self._file.size, 16), _PEEK_BYTES)
        if not _is_arrow(head):
            compressed = is_encoded(head, text=False)
            hint = " It is compressed as a whole, so decompress it first." if compressed else ""
            raise DataError(f"{self._file.name} is not an Arrow IPC file or stream.{hint}")
        is_file = head.startswith(_FILE_MAGIC)
        async for message in self._messages_of_file() if is_file else self._messages_of_stream():
            self._add(message)
            await anyio.lowlevel.checkpoint()
        self._close_group()
        names = (await to_thread.run_sync(_parse_schema, self._schema)).names
        if len(set(names)) < len(names):
            raise ValueError("two columns have the same name")
        index = ArrowIndex(
            stored_bytes=self._file.size,
            names=names,
            groups=self._groups,
            schema=self._schema,
            with_nulls=sorted(self._with_nulls),
        )
        check_expansion(self._file.name, self._file.size, index.rows)
        return index

    async def _messages_of_file(self) -> AsyncIterator[_Message]:
        end = max(self._file.size - 4 - len(_FILE_MAGIC), 0)
        tail = await self._read(end, self._file.size - end)
        if not tail.endswith(_FILE_MAGIC):
            raise self._cut_short()
        length = int.from_bytes(tail[:4], "little")
        footer = _FlatTable.root(await self._read(end - length, length))
        self._schema = _as_schema_message(footer)

        async def read_header(block: tuple[int, ...]) -> _Message:
            start, header_bytes, _ = block
            return _Message.parse(start, await self._file.aread(start, header_bytes))

        # All of a file's dictionaries apply to all its batches, wherever they lie.
        blocks = [*footer.structs(2, "QI4xQ"), *footer.structs(3, "QI4xQ")]
        for message in await map_concurrently(read_header, blocks, most=16):
            yield message

    async def _messages_of_stream(self) -> AsyncIterator[_Message]:
        start, ahead = 0, _PEEK_BYTES
        while True:
            # A writer that was stopped leaves no end marker, and perhaps only whole batches.
            prefix = await self._read(start, _PREFIX_BYTES, ahead)
            length = int.from_bytes(prefix[4:], "little")
            if not prefix.startswith(_MARKER):
                raise ValueError(f"no message starts at byte {start:,}")
            if not length:
                break
            data = await self._read(start, _PREFIX_BYTES + length)
            message = _Message.parse(start, data)
            if start:
                yield message
            else:
                self._schema = data
            _, size = message.extent
            ahead = _READ_AHEAD_BYTES if start and size < _READ_AHEAD_BYTES // 4 else _PEEK_BYTES
            start += size
        if start + _PREFIX_BYTES < self._file.size:
            raise ValueError("more follows the end of its stream. Keep each stream in its own file")

    async def _read(self, start: int, length: int, ahead: int = 0) -> bytes:
        """Return a range. If it is not at hand, read ``ahead`` bytes at least, for later calls."""
        if start < 0 or start + length > self._file.size:
            raise self._cut_short()
        offset = start - self._window_start
        if offset < 0 or offset + length > len(self._window):
            size = min(max(length, ahead), self._file.size - start)
            self._window = await self._file.aread(start, size)
            self._window_start, offset = start, 0
        return self._window[offset : offset + length]

    def _add(self, message: _Message) -> None:
        if sum(message.extent) > self._file.size:
            raise self._cut_short()
        if message.kind == _DICTIONARY:
            number, is_delta = message.header.number(0, "q"), message.header.number(2, "?")
            # A delta only adds values, so it may come before the batches that do without it.
            if not is_delta:
                self._close_group()
                self._dictionaries[number] = []
            self._dictionaries.setdefault(number, []).append(message.extent)
        elif message.kind == _BATCH:
            arrays = message.header.structs(1, "QQ")
            self._with_nulls.update(n for n, (_, nulls) in enumerate(arrays) if nulls)
            self._batches.append(message.extent)
            self._rows += message.header.number(0, "Q")
            self._size += message.extent[1]
            if self._size >= BLOCK_BYTES:
                self._close_group()
        else:
            raise ValueError(f"the message at byte {message.extent[0]:,} is no record batch")

    def _close_group(self) -> None:
        if self._rows:
            dictionaries = merged(one for same in self._dictionaries.values() for one in same)
            extents = [*dictionaries, *merged(self._batches)]
            self._groups.append(GroupPlace(self._rows, self._size, extents))
        self._batches, self._rows, self._size = [], 0, 0

    def _cut_short(self) -> DataError:
        return DataError(f"{self._file.name} is cut short, or its writer was never closed.")


class _ArrowIndexer(TableIndexer[ArrowIndex]):
    index_type = ArrowIndex
    tag = "Arrow index"

    async def scan(
        self, file: File, limiter: anyio.CapacityLimiter, advance: Advance
    ) -> ArrowIndex:
        with blaming(file.name):
            index = await _Scan(file).index()
        advance(file.size)
        return index


class _Joined(io.RawIOBase):
    """Some pieces as one stream for pyarrow. Only a read that spans several of them is a copy."""

    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._unread, self._rest = memoryview(first), rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> Any:
        if not self._unread:
            self._unread = memoryview(next(self._rest, b""))
        if len(self._unread) < size:
            joined = bytearray(self._unread)
            for piece in self._rest:
                joined += piece
                if len(joined) >= size:
                    break
            self._unread = memoryview(joined)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data


@dataclass(frozen=True)
class ArrowGroup(ScannedGroup[ArrowIndex]):
    def scanned_tables(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        pa, stream = arrow(), _Joined(self.index.schema, self.stored_pieces())
        wanted = [n for n, name in enumerate(self.index.names) if name in self.types]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=wanted)
        reader = pa.ipc.open_stream(stream, options=options)
        odd = [name for name in self.types if not self._is_ready(name, reader.schema)]
        for batch in reader:
            check_expansion(self.file.name, self.file.size, batch.get_total_buffer_size())
            batch.validate(full=True)
            step = max(
                1, len(batch) * part_bytes(len(wanted)) // (batch.get_total_buffer_size() + 1)
            )
            for start in range(0, len(batch), step):
                part = batch.slice(start, step)
                columns = dict(zip(part.schema.names, part.columns, strict=True))
                yield len(part), columns | {name: self._column(name, columns[name]) for name in odd}

    def _is_ready(self, name: str, schema: Any) -> bool:
        """Tell whether records can take a column as this file has it."""
        kind, agreed = schema.field(name).type, self.types[name]
        is_alike = describe(kind) == agreed.description
        if agreed.description in ("string", "bytes"):
            return str(kind).removeprefix("large_") in ("string", "binary") and is_alike
        return is_alike

    def _column(self, name: str, column: Any) -> Any:
        description = describe(column.type)
        if description in ("string", "bytes"):
            # Records take text at once from this layout, and from any other row by row.
            kind = arrow().large_string() if description == "string" else arrow().large_binary()
            if arrow().types.is_dictionary(column.type):
                column = column.dictionary.cast(kind).take(column.indices)
            column = unwrap(column).cast(kind)
        return widened(name, column, self.types[name])


class ArrowNode(ScannedNode[ArrowIndex]):
    """The rows of Arrow's files. A row group is a run of record batches of 4 MiB or more."""

    depends_on = DependsOn.OWN_FILE_AND_TYPES
    format = "arrow"
    group_type = ArrowGroup
    indexer = _ArrowIndexer()

    def agree(
        self, indexes: Sequence[tuple[str, ArrowIndex]], names: Sequence[str]
    ) -> tuple[dict[str, ColumnType], Nulls]:
        schemas = [index.parsed_schema() for _, index in indexes]
        files = [
            FileColumns(name, schema.names, {n: ColumnType.of(schema.field(n).type) for n in names})
            for (name, _), schema in zip(indexes, schemas, strict=True)
        ]
        types, nulls = agreed_types(files, names), Nulls()
        for (_, index), schema in zip(indexes, schemas, strict=True):
            arrays = [paths for field in schema for paths in _arrays((field.name,), field.type)]
            found = (path for number in index.with_nulls for path in arrays[number])
            nulls.found.update(path for path in found if path[0] in types)
            for name, kind in types.items():
                nulls.add_absent_fields(name, schema.field(name).type, kind.to_arrow())
        return types, nulls


def _arrays(path: Path, kind: Any) -> list[set[Path]]:
    """Return, for each array that a column is stored as, the paths at which its nulls show."""
    types = arrow().types
    if types.is_dictionary(kind):  # Its values are in another message.
        return [{path}]
    kind = plain(kind)
    children = [kind.field(number) for number in range(kind.num_fields)]
    below = [paths for child in children for paths in _arrays((*path, child.name), child.type)]
    if types.is_struct(kind):
        return [set[Path]().union(*below), *below]
    return [{path}] * (1 + len(below))


def _as_saved(folder: str, files: Mapping[str, File]) -> Mapping[str, File]:
    """Leave out the Arrow files that a folder of ``save_to_disk`` does not list.

    Each ``map`` over a saved dataset leaves its results there, as ``cache-HASH.arrow``.
    """
    kept = dict(files)
    states = [path for path in files if posixpath.basename(path) == "state.json"]
    if "dataset_dict.json" in files and len(states) > 1:
        splits = [posixpath.dirname(path) for path in states]
        example = posixpath.join(folder, "train" if "train" in splits else splits[0])
        message = (
            f"The folder {folder} holds several splits: {splits}. Name one, as in {example!r}."
        )
        raise ValueError(printable(message))
    for state in states:
        inner = posixpath.dirname(state)
        listed = {posixpath.join(inner, name) for name in _listed_in(files[state])}
        missing = listed - files.keys()
        if missing:
            raise DataError(f"{files[state].name} lists {min(missing)!r}, which is not there.")
        for path in files if listed else ():
            if posixpath.dirname(path) == inner and path.endswith(".arrow") and path not in listed:
                del kept[path]
    return kept


def _listed_in(state: File) -> list[str]:
    """Return the files that a ``state.json`` lists. One that another program wrote lists none."""
    try:
        listed = json.loads(state.read(0, min(state.size, _MOST_STATE_BYTES)))["_data_files"]
        return [str(one["filename"]) for one in listed]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        return []


def _is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE_MAGIC, _MARKER))


ARROW = register(
    Format(
        "arrow",
        ArrowNode,
        suffixes="arrows?|feather|ipc",
        recognises=_is_arrow,
        narrows=_as_saved,
        index="sidecar",
    )
)


def read_arrow(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> Dataset:
    """Read Arrow IPC files or streams, or a folder of Hugging Face's ``save_to_disk``.

    A row is a sample, with the values that ``read_parquet`` gives. It needs the ``parquet`` extra.
    """
    return ARROW.dataset(files, columns, cache, storage_options)
