"""What a Parquet file's footer says, as plain data that needs no pyarrow to unpickle."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import DataError
from aioloader._formats.common import edges_of
from aioloader._formats.parquet.arrow import arrow, blaming, count_leaves, describe, element_dtype
from aioloader._storage import File

_MAGIC = b"PAR1"
_TAIL_BYTES = 64 << 10
_MAX_FOOTER_BYTES = 1 << 30
_MAX_ROWS = 1 << 40


@dataclass(frozen=True, eq=False)
class Footer:
    start: int
    types: dict[str, str]
    dtypes: dict[str, np.dtype[Any]]
    rows: Indices
    """The rows in each row group."""
    chunks: Indices
    """By row group and column: where its bytes start and end, and about how many they decode to."""

    def chunks_of(self, columns: tuple[str, ...], groups: int | slice = slice(None)) -> Indices:
        numbers = {name: number for number, name in enumerate(self.types)}
        return self.chunks[groups].take([numbers[column] for column in columns], axis=-2)


async def read_footer(file: File) -> Footer:
    length = min(file.size, _TAIL_BYTES)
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
        metadata = parse_metadata(data)
        fields = list(metadata.schema.to_arrow_schema())
        types = {field.name: describe(field.type) for field in fields}
        if len(types) < len(fields):
            raise ValueError("two columns have the same name")
        leaves = edges_of([count_leaves(field.type) for field in fields]).tolist()
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        rows = np.array([group.num_rows for group in groups], np.int64)
        if ((rows < 0) | (rows > _MAX_ROWS)).any() or rows.sum() != metadata.num_rows:
            raise ValueError("its row counts disagree")
        chunks = np.array([_chunks(group, leaves, start) for group in groups], np.int64)
        dtypes = {field.name: element_dtype(field.type) for field in fields}
    numeric = {column: dtype for column, dtype in dtypes.items() if dtype is not None}
    return Footer(start, types, numeric, rows, chunks.reshape(len(groups), len(fields), 3))


def _chunks(group: Any, leaves: list[int], data_end: int) -> list[tuple[int, int, int]]:
    if not group.num_rows:
        return [(0, 0, 0)] * (len(leaves) - 1)
    found = []
    for first, last in itertools.pairwise(leaves):
        starts, ends, sizes = zip(*(_leaf(group, n) for n in range(first, last)), strict=True)
        if min(starts) < 0 or max(ends) > data_end:
            raise ValueError("a column lies outside the file")
        found.append((min(starts), max(ends), min(sum(sizes), 1 << 50)))
    return found


def _leaf(group: Any, number: int) -> tuple[int, int, int]:
    chunk = group.column(number)
    start, length = chunk.data_page_offset, chunk.total_compressed_size
    if 0 < (chunk.dictionary_page_offset or 0) < start:
        start = chunk.dictionary_page_offset
    if length < 0 or chunk.num_values < group.num_rows:
        raise ValueError("a column's size is damaged")
    # Dictionaries and runs make even the uncompressed pages smaller than their values.
    width = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}.get(chunk.physical_type, 8)
    return start, start + length, max(chunk.total_uncompressed_size, chunk.num_values * width)
