"""What a Parquet file's footer says, as plain data that needs no pyarrow to unpickle."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.deferred import to_thread
from aioloader._base.errors import DataError
from aioloader._formats.common import edges_of
from aioloader._formats.parquet.arrow import arrow, blaming, count_leaves, describe, element_dtype
from aioloader._formats.parquet.thrift import Struct, read_struct
from aioloader._storage.protocol import File

_MAGIC = b"PAR1"
TAIL_BYTES = 16 << 10
_MAX_FOOTER_BYTES = 1 << 30
_MAX_COUNT = 1 << 40

# The numbers of fields in the format's FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_ROWS = 1, 3
_CHUNK_FACTS = 3
_TYPE, _VALUES, _PAGE_BYTES, _STORED_BYTES, _DATA_START, _DICTIONARY_START = 1, 5, 6, 7, 9, 11
_NARROW_TYPES = {0: 1, 1: 4, 4: 4}
"""The bytes in a BOOLEAN, an INT32 and a FLOAT."""


class Chunk(NamedTuple):
    """One column of one row group, as the footer claims it to be."""

    start: int
    end: int
    page_bytes: int
    decoded_bytes: int


@dataclass(frozen=True, eq=False)
class Footer:
    start: int
    types: dict[str, str]
    dtypes: dict[str, np.dtype[Any]]
    rows: Indices
    """The rows in each row group."""
    chunks: Indices
    """The fields of a ``Chunk``, by row group and column."""

    def chunks_of(self, columns: tuple[str, ...], groups: int | slice = slice(None)) -> Indices:
        numbers = {name: number for number, name in enumerate(self.types)}
        return self.chunks[groups].take([numbers[column] for column in columns], axis=-2)


async def read_footer(file: File) -> Footer:
    length = min(file.size, TAIL_BYTES)
    tail = await file.aread(file.size - length, length)
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.name} is an encrypted Parquet file, which cannot be read.")
    if length < 12 or not tail.endswith(_MAGIC):
        began = await file.aread(0, min(file.size, 4)) == _MAGIC
        fault = "is cut short: it has no Parquet footer" if began else "is not a Parquet file"
        raise DataError(f"{file.name} {fault}.")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(file.size - len(_MAGIC), _MAX_FOOTER_BYTES):
        raise DataError(f"{file.name} is damaged: its footer claims {length:,} bytes.")
    start = file.size - length
    data = tail[-length:] if length <= len(tail) else await file.aread(start, length)
    return await to_thread.run_sync(_summarise, file.name, start, data)


def parse_metadata(footer: bytes) -> Any:
    pa = arrow()
    return pa.parquet.read_metadata(pa.BufferReader(_MAGIC + footer))


def _summarise(name: str, start: int, data: bytes) -> Footer:
    with blaming(f"the footer of {name}"):
        fields = list(parse_metadata(data).schema.to_arrow_schema())
        types = {field.name: describe(field.type) for field in fields}
        if len(types) < len(fields):
            raise ValueError("two columns have the same name")
        leaves = edges_of([count_leaves(field.type) for field in fields]).tolist()
        metadata, _ = read_struct(data)
        groups = metadata[_FILE_GROUPS]
        rows = np.array([group[_GROUP_ROWS] for group in groups], np.int64)
        if ((rows < 0) | (rows > _MAX_COUNT)).any() or rows.sum() != metadata[_FILE_ROWS]:
            raise ValueError("its row counts disagree")
        chunks = np.array([_chunks(group, leaves, start) for group in groups], np.int64)
        dtypes = {field.name: element_dtype(field.type) for field in fields}
    numeric = {column: dtype for column, dtype in dtypes.items() if dtype is not None}
    shape = len(groups), len(fields), len(Chunk._fields)
    return Footer(start, types, numeric, rows, chunks.reshape(shape))


def _chunks(group: Struct, leaves: list[int], data_end: int) -> list[Chunk]:
    rows, chunks = group[_GROUP_ROWS], group[_GROUP_CHUNKS]
    if not rows:
        return [Chunk(0, 0, 0, 0)] * (len(leaves) - 1)
    if len(chunks) != leaves[-1] or not all(_CHUNK_FACTS in chunk for chunk in chunks):
        raise ValueError("a column is missing or encrypted")
    found = []
    for first, last in itertools.pairwise(leaves):
        parts = (_leaf(chunk[_CHUNK_FACTS], rows) for chunk in chunks[first:last])
        starts, ends, pages, decoded = zip(*parts, strict=True)
        if min(starts) < 0 or max(ends) > data_end:
            raise ValueError("a column lies outside the file")
        found.append(Chunk(min(starts), max(ends), sum(pages), sum(decoded)))
    return found


def _leaf(facts: Struct, rows: int) -> Chunk:
    start, length, pages = facts[_DATA_START], facts[_STORED_BYTES], facts[_PAGE_BYTES]
    if 0 < facts.get(_DICTIONARY_START, 0) < start:
        start = facts[_DICTIONARY_START]
    if length < 0 or not (0 <= pages < _MAX_COUNT and rows <= facts[_VALUES] < _MAX_COUNT):
        raise ValueError("a column's size is damaged")
    # Dictionaries and runs make even the uncompressed pages smaller than their values.
    values = facts[_VALUES] * _NARROW_TYPES.get(facts[_TYPE], 8)
    return Chunk(start, start + length, pages, max(pages, values))
