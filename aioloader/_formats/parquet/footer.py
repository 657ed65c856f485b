"""Reading a file's footer once, and keeping what it says of the columns that are read.

pyarrow never sees the whole footer. To decode a row group it is given a small one, made here, so
that the cost does not grow with the file's other row groups and columns.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import DataError
from aioloader._base.work import GilYielder
from aioloader._formats.parquet import chunks, schema, thrift
from aioloader._formats.parquet.arrow import blaming
from aioloader._formats.parquet.schema import MAGIC, Field, Schema
from aioloader._storage.protocol import File

_TAIL_BYTES = 16 << 10
_MAX_FOOTER_BYTES = 1 << 30
_MAX_ROWS = 1 << 40

# The numbers of fields in the format's RowGroup.
_CHUNKS, _BYTES, _ROWS = 1, 2, 3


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
        sizes: Indices = chunks.decoded_bytes(self.chunks[:, self.leaves_of(columns)]).sum(axis=1)
        return sizes

    def of_group(self, number: int) -> "Footer":
        """Return the footer of one row group."""
        one = slice(number, number + 1)
        return Footer(self.schema, self.created_by, self.rows[one], self.chunks[one])

    def to_arrow(self, fields: Sequence[Field]) -> Any:
        """Return pyarrow's metadata for a file with these columns alone."""
        leaves = self.leaves_of([field.name for field in fields])
        groups = []
        for rows, table in zip(self.rows.tolist(), self.chunks[:, leaves].tolist(), strict=True):
            described = thrift.structs(list(map(chunks.encode_chunk, table)))
            group = {_CHUNKS: described, _BYTES: thrift.i64(0), _ROWS: thrift.i64(rows)}
            groups.append(thrift.struct(group)[1])
        types = schema.narrowed(tuple(fields), self.schema.has_arrow_types)
        footer = schema.encode_footer(*types, self.created_by, int(self.rows.sum()), groups)
        return schema.parse_metadata(footer)


async def read_footer(file: File, wanted: frozenset[str] | None) -> Footer:
    """Read a footer, and keep what it says of the ``wanted`` columns, or of all."""
    length = min(file.size, _TAIL_BYTES)
    tail = await file.aread(file.size - length, length)
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.name} is an encrypted Parquet file, which cannot be read.")
    if length < 12 or not tail.endswith(MAGIC):
        began = await file.aread(0, min(file.size, 4)) == MAGIC
        fault = "is cut short: it has no Parquet footer" if began else "is not a Parquet file"
        raise DataError(f"{file.name} {fault}.")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(file.size - len(MAGIC), _MAX_FOOTER_BYTES):
        raise DataError(f"{file.name} is damaged: its footer claims {length:,} bytes.")
    start = file.size - length
    data = tail[-length:] if length <= len(tail) else await file.aread(start, length)
    return await to_thread.run_sync(_parse, file.name, start, data, wanted)


def _parse(name: str, start: int, data: bytes, wanted: frozenset[str] | None) -> Footer:
    with blaming(f"the footer of {name}"):
        parsers: dict[int, thrift.Parser] = {
            schema.SCHEMA: functools.partial(thrift.read_list, parser=schema.read_element),
            schema.ROW_GROUPS: functools.partial(thrift.read_list, parser=_GroupParser()),
        }
        fields, _ = thrift.read_struct(data, 0, parsers)
        pairs = {
            one[schema.KEY]: one.get(schema.VALUE) for one in fields.get(schema.KEY_VALUES, ())
        }
        found = schema.parse_schema(
            tuple(fields[schema.SCHEMA]), pairs.get(schema.ARROW_SCHEMA), wanted
        )
        groups = fields[schema.ROW_GROUPS]
        rows = np.array([count for count, _ in groups], np.int64)
        if ((rows < 0) | (rows > _MAX_ROWS)).any() or rows.sum() != fields[schema.ROWS]:
            raise ValueError("its row counts disagree")
        filled = [described for count, described in groups if count]
        if any(len(described) != found.leaf_count for described in filled):
            raise ValueError("a column is missing or encrypted")
        numbers = [_checked(described[leaf]) for described in filled for leaf in found.leaves]
        table = chunks.as_table(b"".join(numbers), rows[rows > 0], len(found.leaves), start)
        every = np.zeros((len(rows), *table.shape[1:]), np.int64)
        every[rows > 0] = table
        return Footer(found, b"" + fields.get(schema.CREATED_BY, b""), rows, every)


def _checked(numbers: bytes | None) -> bytes:
    if numbers is None:
        raise ValueError("a column is missing or encrypted")
    return numbers


class _GroupParser:
    """Parses a RowGroup to its rows and its chunks' numbers, letting go of the GIL between."""

    def __init__(self) -> None:
        self._yielder = GilYielder()
        self._parsers = {_CHUNKS: functools.partial(thrift.read_list, parser=chunks.read_chunk)}

    def __call__(self, data: bytes, at: int) -> tuple[tuple[int, list[bytes | None]], int]:
        self._yielder.maybe_yield()
        group, end = thrift.read_struct(data, at, self._parsers)
        return (group[_ROWS], group[_CHUNKS]), end
