"""Reading a file's footer once, and keeping what it says of the columns that are read.

pyarrow never sees the whole footer. To decode a row group it is given a small one, made here, so
that the cost does not grow with the file's other row groups and columns.
"""

import base64
import functools
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import DataError
from aioloader._base.processes import fork_safe
from aioloader._base.work import GilYielder
from aioloader._formats.parquet import thrift
from aioloader._formats.tables.columns import (
    ColumnType,
    arrow,
    blaming,
    is_text,
    simplified,
)
from aioloader._storage.bulk import map_concurrently, map_in_threads
from aioloader._storage.protocol import File

MAGIC = b"PAR1"
_ARROW_SCHEMA = b"ARROW:schema"
"""The key under which Arrow's writers keep the types that Parquet cannot express."""

# The numbers of fields in the format's FileMetaData, SchemaElement and KeyValue.
_VERSION, _SCHEMA, _FILE_ROWS, _ROW_GROUPS, _KEY_VALUES, _CREATED_BY = range(1, 7)
_NAME, _CHILDREN = 4, 5
_KEY, _VALUE = 1, 2

_MAX_DEPTH = 100


class Field(NamedTuple):
    """A top-level column of a file. Its values are stored in one or more leaf columns."""

    name: str
    type: ColumnType
    elements: tuple[bytes, ...]
    """Its part of the footer's schema."""
    leaves: range
    """Its leaf columns, counted among those of the fields that are read."""
    categorical: bool


@dataclass(frozen=True, eq=False)
class Schema:
    """A file's columns. Files with equal schemas share one of these."""

    names: tuple[str, ...]
    """The name of every column, whether it is read or not."""
    fields: dict[str, Field]
    """The columns that are read."""
    leaves: tuple[int, ...]
    """The numbers in the file of the leaf columns that are read."""
    leaf_count: int
    has_arrow_types: bool


def _read_element(data: bytes, at: int) -> tuple[tuple[int, bytes], int]:
    """Return a SchemaElement as its number of children and its bytes, and its end."""
    element, end = thrift.read_struct(data, at)
    return (element.get(_CHILDREN, 0), data[at:end]), end


@functools.lru_cache(8)
def _parse_schema(
    elements: tuple[tuple[int, bytes], ...],
    arrow_types: bytes | None,
    wanted: frozenset[str] | None,
) -> Schema:
    """Describe the ``wanted`` columns, or all of them."""
    subtrees = list(_subtrees(elements))
    footer = _encode_footer([element for _, element in elements], arrow_types, b"", 0, [])
    whole = _parse_metadata(footer).schema.to_arrow_schema()
    names = tuple(whole.names)
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name")
    fields: dict[str, Field] = {}
    leaves: list[int] = []
    leaf_count = 0
    for number, (name, subtree) in enumerate(zip(names, subtrees, strict=True)):
        count = sum(not children for children, _ in subtree)
        if wanted is None or name in wanted:
            kind = whole.field(number).type
            categorical = arrow().types.is_dictionary(kind) and is_text(kind)
            # Read as a dictionary, each part of a column would carry a copy of all its values.
            if not categorical and "dictionary" in str(kind):
                kind = simplified(kind)
            own = range(len(leaves), len(leaves) + count)
            encoded = tuple(element for _, element in subtree)
            fields[name] = Field(name, ColumnType.of(kind), encoded, own, categorical)
            leaves += range(leaf_count, leaf_count + count)
        leaf_count += count
    return Schema(names, fields, tuple(leaves), leaf_count, arrow_types is not None)


def _subtrees(elements: Sequence[tuple[int, bytes]]) -> Iterator[Sequence[tuple[int, bytes]]]:
    """Yield the elements of each top-level column. The tree is stored depth first."""
    start = 1  # The first element is the root.
    unseen: list[int] = []  # How many children are still to come, at each level of the tree.
    for number in range(1, len(elements)):
        unseen.append(elements[number][0])
        if len(unseen) > _MAX_DEPTH:
            raise ValueError(f"a column is nested more than {_MAX_DEPTH} deep")
        while unseen and not unseen[-1]:
            unseen.pop()
            if unseen:
                unseen[-1] -= 1
        if not unseen:
            yield elements[start : number + 1]
            start = number + 1


@functools.lru_cache(8)
def _narrowed(fields: tuple[Field, ...], has_arrow_types: bool) -> tuple[list[bytes], bytes | None]:
    """Return the schema elements and the Arrow types of a file with these columns alone."""
    root = thrift.struct({_NAME: thrift.binary(b"schema"), _CHILDREN: thrift.i32(len(fields))})
    elements = [root[1], *(element for field in fields for element in field.elements)]
    if not has_arrow_types:
        return elements, None
    types = arrow().schema([(field.name, field.type.to_arrow()) for field in fields])
    return elements, base64.b64encode(types.serialize())


def _encode_footer(
    elements: Sequence[bytes],
    arrow_types: bytes | None,
    created_by: bytes,
    rows: int,
    row_groups: Sequence[bytes],
) -> bytes:
    """Return a FileMetaData of these parts."""
    pairs = []
    if arrow_types is not None:
        pair = {_KEY: thrift.binary(_ARROW_SCHEMA), _VALUE: thrift.binary(arrow_types)}
        pairs.append(thrift.struct(pair)[1])
    fields = {
        _VERSION: thrift.i32(2),
        _SCHEMA: thrift.structs(elements),
        _FILE_ROWS: thrift.i64(rows),
        _ROW_GROUPS: thrift.structs(row_groups),
        _KEY_VALUES: thrift.structs(pairs),
        _CREATED_BY: thrift.binary(created_by),
    }
    return thrift.struct(fields)[1]


def _parse_metadata(footer: bytes) -> Any:
    """Return pyarrow's form of a FileMetaData."""
    pa = arrow()
    file = MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC
    return pa.parquet.read_metadata(pa.BufferReader(file))


# The descriptions of column chunks. A footer has one for each leaf column in each row group.

TYPE, CODEC, VALUES, PAGE_BYTES, STORED_BYTES, START, NULLS = range(7)
"""The columns of a table of chunks.

``PAGE_BYTES`` is the size of the pages once decompressed. ``NULLS`` is -1 if they were not counted.
"""

# The numbers of fields in the format's ColumnChunk, ColumnMetaData and Statistics.
_METADATA, _ENCRYPTION = 3, 8
_DICTIONARY_START, _STATISTICS = 11, 12
_NULL_COUNT = 3
_KEPT = (1, 4, 5, 6, 7, 9)
"""The fields that become the first columns of the table."""
_ABSENT = -1
_ENCODED_ABSENT = thrift.i64(_ABSENT)[1]

_MAX_COUNT = 1 << 44
_VALUE_BYTES = np.array([1, 4, 8, 8, 4, 8, 8, 8])
"""The least that a value of each physical type is taken to need once decoded."""

_UNMATCHED_CHUNKS = 300
"""A process reads this many without ``usual_form``, which takes about as long to compile."""
_chunks_read = itertools.count()
_compiling = fork_safe(threading.Lock())


def read_chunk(data: bytes, at: int) -> tuple[bytes | None, int]:
    """Return the numbers that ``_as_table`` takes of the description at this offset, and its end.

    The numbers are still encoded. They are ``None`` if the chunk is encrypted or not described.
    """
    match = usual_form().match(data, at) if next(_chunks_read) >= _UNMATCHED_CHUNKS else None
    if match:
        return b"".join(match.groups(_ENCODED_ABSENT)), match.end()
    chunk, end = thrift.read_struct(data, at)
    if _METADATA not in chunk or _ENCRYPTION in chunk:
        return None, end
    fields = chunk[_METADATA]
    nulls = fields.get(_STATISTICS, {}).get(_NULL_COUNT, _ABSENT)
    numbers = (*(fields[n] for n in _KEPT), fields.get(_DICTIONARY_START, _ABSENT), nulls)
    return b"".join(thrift.i64(number)[1] for number in numbers), end


def _as_table(numbers: bytes, rows: Indices, leaves: int, data_end: int) -> Indices:
    """Return the checked chunks of row groups that have rows, by row group and leaf column."""
    table = thrift.read_integers(numbers).reshape(len(rows), leaves, len(_KEPT) + 2)
    start, dictionary = table[..., START], table[..., -2]
    np.copyto(start, dictionary, where=(dictionary > 0) & (dictionary < start))
    table = np.delete(table, -2, axis=-1)
    if (
        ((table[..., :NULLS] < 0) | (table[..., :NULLS] >= _MAX_COUNT)).any()
        or (table[..., TYPE] >= len(_VALUE_BYTES)).any()
        or (table[..., VALUES] < rows[:, None]).any()
    ):
        raise ValueError("a column's size is damaged")
    if (start + table[..., STORED_BYTES] > data_end).any():
        raise ValueError("a column lies outside the file")
    return table


def chunk_bytes(table: Indices) -> Indices:
    """Estimate each chunk's size once decoded. Saved orders depend on it, so it is fixed."""
    # Dictionaries and runs make even the uncompressed pages smaller than their values.
    values = table[..., VALUES] * _VALUE_BYTES[table[..., TYPE]]
    sizes: Indices = np.maximum(table[..., PAGE_BYTES], values)
    return sizes


def _encode_chunks(table: Indices) -> list[bytes]:
    """Describe the rows of a table again, with the fields that a reader needs and no others."""
    kind, codec = thrift.padded_integers(table[:, :VALUES], 5)
    values, page_bytes, stored_bytes, start = thrift.padded_integers(table[:, VALUES:NULLS], 7)
    # As in `usual_form`, a field's first byte has the rise of its number and its type.
    pieces = [
        *(b"\x26\x00\x1c", b"\x15", kind),  # file_offset, the start of the ColumnMetaData, type
        *(b"\x19\x0c", b"\x19\x0c", b"\x15", codec),  # No encodings and no path_in_schema
        *(b"\x16", values, b"\x16", page_bytes, b"\x16", stored_bytes, b"\x26", start, b"\0\0"),
    ]
    columns = [itertools.repeat(one) if isinstance(one, bytes) else one for one in pieces]
    return list(map(b"".join, zip(*columns, strict=False)))


@functools.cache
def usual_form() -> re.Pattern[bytes]:
    """Match a ColumnChunk as the common writers lay it out, with no text over 64 bytes.

    A field starts with one byte: the rise of its number in the high half, and its type in the
    low half. A short list starts with its length and its items' type, in the same way.

    Every list is matched by its stated length, and every struct up to its stop byte. A match can
    therefore end only where the Thrift reader would, and any other form falls back on that reader.

    These descriptions are nearly all of a large footer. One with 10,000 of them is read in 0.05 s
    this way, and in 0.28 s by the Thrift reader alone. pyarrow takes 0.03 s, but it aborts the
    process on some damaged footers.
    """

    def one_of(*choices: str) -> str:
        return f"(?:{'|'.join(choices)})"

    def head(*kinds: int) -> str:
        return "[" + "".join(rf"\x{n:x}{kind:x}" for n in range(1, 16) for kind in kinds) + "]"

    integer = r"[\x80-\xff]{0,9}[\x00-\x7f]"
    kept = f"({integer})"
    text = one_of(*(rf"\x{n:02x}.{{{n}}}" for n in range(65)))
    integers = one_of(*(rf"[\x{n:x}5\x{n:x}6](?:{integer}){{{n}}}" for n in range(9)))
    path = one_of(*(rf"\x{n}8{text}{{{n}}}" for n in range(1, 6)))
    counts = one_of(*(rf"\x{n}c(?:(?:\x15{integer})*\x00){{{n}}}" for n in range(1, 5)))
    number = head(5, 6) + integer
    statistics = one_of(head(8) + text, number, head(1, 2), head(9) + integers) + r"*\x00"
    before_nulls = one_of(r"\x36", rf"(?:\x18{text}){{2}}\x16")  # Nothing, or max and min
    pattern = (
        rf"(?:\x26{integer}\x1c|\x3c)"  # file_offset, and the start of the ColumnMetaData
        rf"\x15{kept}\x19{integers}\x19{path}"  # type, encodings, path_in_schema
        rf"\x15{kept}\x16{kept}\x16{kept}\x16{kept}"  # codec, num_values and the two sizes
        rf"\x26{kept}(?!\x16)(?:\x26{kept})?"  # data_page_offset, dictionary_page_offset
        rf"(?:[\x1c\x3c]{before_nulls}{kept}{statistics})?"  # statistics with a null_count
        rf"{one_of(head(12) + statistics, head(9) + counts, number)}*\x00"
        rf"(?:{number})*\x00"  # The places of the page indexes
    )
    with _compiling:  # Threads that come at once then find it in the cache of `re`.
        return re.compile(pattern.encode(), re.DOTALL)


# The footer as a whole.

_TAIL_BYTES = 16 << 10
_MAX_FOOTER_BYTES = 1 << 30
_MAX_ROWS = 1 << 40

# The numbers of fields in the format's RowGroup.
_CHUNKS, _BYTES, _GROUP_ROWS = 1, 2, 3


@dataclass(frozen=True, eq=False)
class Footer:
    """What is kept of a footer. It needs no pyarrow to unpickle."""

    schema: Schema
    created_by: bytes
    """The writer's name, by which pyarrow works around the faults of old ones."""
    rows: Indices
    """The rows in each row group."""
    chunks: Indices
    """A table of column chunks, by row group and by leaf column that is read."""

    def leaves_of(self, columns: Sequence[str]) -> list[int]:
        fields = self.schema.fields
        return [leaf for name in columns if name in fields for leaf in fields[name].leaves]

    def decoded_bytes(self, columns: Sequence[str]) -> Indices:
        """Estimate the size of these columns in each row group, once decoded."""
        sizes: Indices = chunk_bytes(self.chunks[:, self.leaves_of(columns)]).sum(axis=1)
        return sizes

    def of_group(self, number: int) -> "Footer":
        """Return the footer of one row group."""
        one = slice(number, number + 1)
        return Footer(self.schema, self.created_by, self.rows[one], self.chunks[one])

    def to_arrow(self, fields: Sequence[Field]) -> Any:
        """Return pyarrow's metadata for a file with these columns alone."""
        leaves = self.leaves_of([field.name for field in fields])
        groups = []
        for rows, table in zip(self.rows.tolist(), self.chunks[:, leaves], strict=True):
            described = thrift.structs(_encode_chunks(table))
            group = {_CHUNKS: described, _BYTES: thrift.i64(0), _GROUP_ROWS: thrift.i64(rows)}
            groups.append(thrift.struct(group)[1])
        types = _narrowed(tuple(fields), self.schema.has_arrow_types)
        footer = _encode_footer(*types, self.created_by, int(self.rows.sum()), groups)
        return _parse_metadata(footer)


async def read_footers(files: Sequence[File], wanted: frozenset[str] | None) -> list[Footer]:
    """Read the footers of files, and keep what they say of the ``wanted`` columns, or of all."""
    if any(file.remote for file in files):
        return await map_concurrently(functools.partial(_download_footer, wanted=wanted), files)
    return await map_in_threads(functools.partial(_read_footer, wanted=wanted), files)


def _read_footer(file: File, wanted: frozenset[str] | None) -> Footer:
    data = file.read(*_last(file, _TAIL_BYTES))
    length = _footer_length(file, data)
    if length is None:
        raise _lacks_footer(file, file.read(0, min(file.size, len(MAGIC))))
    if length > len(data):
        data = file.read(*_last(file, length))
    return _parse(file.name, file.size - length, data[-length:], wanted)


async def _download_footer(file: File, wanted: frozenset[str] | None) -> Footer:
    data = await file.aread(*_last(file, _TAIL_BYTES))
    length = _footer_length(file, data)
    if length is None:
        raise _lacks_footer(file, await file.aread(0, min(file.size, len(MAGIC))))
    if length > len(data):
        data = await file.aread(*_last(file, length))
    return await to_thread.run_sync(_parse, file.name, file.size - length, data[-length:], wanted)


def _last(file: File, length: int) -> tuple[int, int]:
    """Return the start and the length of a file's last bytes."""
    length = min(file.size, length)
    return file.size - length, length


def _footer_length(file: File, tail: bytes) -> int | None:
    """Return the length of the footer that ends with these bytes, or ``None`` if none does."""
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.name} is an encrypted Parquet file, which cannot be read.")
    if len(tail) < 12 or not tail.endswith(MAGIC):
        return None
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(file.size - len(MAGIC), _MAX_FOOTER_BYTES):
        raise DataError(f"{file.name} is damaged: its footer claims {length:,} bytes.")
    return length


def _lacks_footer(file: File, head: bytes) -> DataError:
    fault = "is cut short: it has no Parquet footer" if head == MAGIC else "is not a Parquet file"
    return DataError(f"{file.name} {fault}.")


def _parse(name: str, start: int, data: bytes, wanted: frozenset[str] | None) -> Footer:
    with blaming(f"the footer of {name}"):
        parsers: dict[int, thrift.Parser] = {
            _SCHEMA: functools.partial(thrift.read_list, parser=_read_element),
            _ROW_GROUPS: functools.partial(thrift.read_list, parser=_GroupParser()),
        }
        fields, _ = thrift.read_struct(data, 0, parsers)
        pairs = {one[_KEY]: one.get(_VALUE) for one in fields.get(_KEY_VALUES, ())}
        found = _parse_schema(tuple(fields[_SCHEMA]), pairs.get(_ARROW_SCHEMA), wanted)
        groups = fields[_ROW_GROUPS]
        rows = np.array([count for count, _ in groups], np.int64)
        if ((rows < 0) | (rows > _MAX_ROWS)).any() or rows.sum() != fields[_FILE_ROWS]:
            raise ValueError("its row counts disagree")
        filled = [described for count, described in groups if count]
        if any(len(described) != found.leaf_count for described in filled):
            raise ValueError("a column is missing or encrypted")
        numbers = [_checked(described[leaf]) for described in filled for leaf in found.leaves]
        table = _as_table(b"".join(numbers), rows[rows > 0], len(found.leaves), start)
        every = np.zeros((len(rows), *table.shape[1:]), np.int64)
        every[rows > 0] = table
        return Footer(found, b"" + fields.get(_CREATED_BY, b""), rows, every)


def _checked(numbers: bytes | None) -> bytes:
    if numbers is None:
        raise ValueError("a column is missing or encrypted")
    return numbers


class _GroupParser:
    """Parses a RowGroup to its rows and its chunks' numbers, letting go of the GIL between."""

    def __init__(self) -> None:
        self._yielder = GilYielder()
        self._parsers = {_CHUNKS: functools.partial(thrift.read_list, parser=read_chunk)}

    def __call__(self, data: bytes, at: int) -> tuple[tuple[int, list[bytes | None]], int]:
        self._yielder.maybe_yield()
        group, end = thrift.read_struct(data, at, self._parsers)
        return (group[_GROUP_ROWS], group[_CHUNKS]), end
