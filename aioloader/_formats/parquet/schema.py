"""The columns of one file, as plain data that needs no pyarrow to unpickle."""

import base64
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from aioloader._formats.parquet import thrift
from aioloader._formats.parquet.arrow import arrow, describe, element_dtype, is_text, simplified

MAGIC = b"PAR1"
ARROW_SCHEMA = b"ARROW:schema"
"""The key under which Arrow's writers keep the types that Parquet cannot express."""

# The numbers of fields in the format's FileMetaData, SchemaElement and KeyValue.
VERSION, SCHEMA, ROWS, ROW_GROUPS, KEY_VALUES, CREATED_BY = range(1, 7)
_NAME, _CHILDREN = 4, 5
KEY, VALUE = 1, 2

_MAX_DEPTH = 100


class ColumnType(NamedTuple):
    """The type of a column."""

    description: str
    """The type in words. Types that give the same samples have the same description."""
    dtype: np.dtype[Any] | None
    """The dtype of its numbers, if it holds numbers or lists of them."""
    serialized: bytes

    @classmethod
    def of(cls, kind: Any) -> Self:
        serialized = arrow().schema([("", kind)]).serialize().to_pybytes()
        return cls(describe(kind), element_dtype(kind), serialized)

    @classmethod
    def parse(cls, encoded: str) -> Self:
        """Return the type whose ``serialized`` form this is, in Base64."""
        return cls.of(_deserialize(base64.b64decode(encoded)))

    def to_arrow(self) -> Any:
        return _deserialize(self.serialized)


def _deserialize(serialized: bytes) -> Any:
    pa = arrow()
    return pa.ipc.read_schema(pa.py_buffer(serialized)).field(0).type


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


def read_element(data: bytes, at: int) -> tuple[tuple[int, bytes], int]:
    """Return a SchemaElement as its number of children and its bytes, and its end."""
    element, end = thrift.read_struct(data, at)
    return (element.get(_CHILDREN, 0), data[at:end]), end


@functools.lru_cache(8)
def parse_schema(
    elements: tuple[tuple[int, bytes], ...],
    arrow_types: bytes | None,
    wanted: frozenset[str] | None,
) -> Schema:
    """Describe the ``wanted`` columns, or all of them."""
    subtrees = list(_subtrees(elements))
    footer = encode_footer([element for _, element in elements], arrow_types, b"", 0, [])
    whole = parse_metadata(footer).schema.to_arrow_schema()
    names = tuple(whole.names)
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name")
    fields, leaves, leaf_count = {}, list[int](), 0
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
    start, unseen = 1, list[int]()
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
def narrowed(fields: tuple[Field, ...], has_arrow_types: bool) -> tuple[list[bytes], bytes | None]:
    """Return the schema elements and the Arrow types of a file with these columns alone."""
    root = thrift.struct({_NAME: thrift.binary(b"schema"), _CHILDREN: thrift.i32(len(fields))})
    elements = [root[1], *(element for field in fields for element in field.elements)]
    if not has_arrow_types:
        return elements, None
    types = arrow().schema([(field.name, field.type.to_arrow()) for field in fields])
    return elements, base64.b64encode(types.serialize())


def encode_footer(
    elements: Sequence[bytes],
    arrow_types: bytes | None,
    created_by: bytes,
    rows: int,
    row_groups: Sequence[bytes],
) -> bytes:
    """Return a FileMetaData of these parts."""
    pairs = []
    if arrow_types is not None:
        pair = {KEY: thrift.binary(ARROW_SCHEMA), VALUE: thrift.binary(arrow_types)}
        pairs.append(thrift.struct(pair)[1])
    fields = {
        VERSION: thrift.i32(2),
        SCHEMA: thrift.structs(elements),
        ROWS: thrift.i64(rows),
        ROW_GROUPS: thrift.structs(row_groups),
        KEY_VALUES: thrift.structs(pairs),
        CREATED_BY: thrift.binary(created_by),
    }
    return thrift.struct(fields)[1]


def parse_metadata(footer: bytes) -> Any:
    """Return pyarrow's form of a FileMetaData."""
    pa = arrow()
    file = MAGIC + footer + len(footer).to_bytes(4, "little") + MAGIC
    return pa.parquet.read_metadata(pa.BufferReader(file))
