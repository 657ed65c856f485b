"""Parts in Parquet, whose columns take their types from the values.

A null, an empty list or an absent column shows no type, and a whole part may have nothing else.
So types only ever widen, and a part that was written with narrower ones is written again.
"""

import base64
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from aioloader._base.arrays import edges_of
from aioloader._base.libraries import require
from aioloader._collate.collate import joined_numbers
from aioloader._formats.tables.columns import from_numbers, from_texts
from aioloader._writing.folders import Folder
from aioloader._writing.formats import (
    BadRow,
    Chunk,
    Format,
    NewDraft,
    PartWriter,
    as_numpy,
    columns_of,
    fields_of_each,
    for_each_row,
)

_ROW_GROUP_BYTES = 16 << 20
_NUMBERS = {int, float}


@functools.cache
def _arrow() -> Any:
    require("pyarrow.parquet", extra="parquet", purpose="Writing Parquet")
    return require("pyarrow", extra="parquet", purpose="Writing Parquet")


class Parquet(Format):
    name, suffixes = "parquet", (".parquet",)

    def prepare(self) -> None:
        _arrow()

    def encode(self, samples: Sequence[Any]) -> Chunk:
        rows = fields_of_each(samples)
        arrays, types = {}, []
        for name, values in columns_of(rows):
            array, first_row = _plain_array(values), 0
            if array is None:
                array = _array_of(name, values)
                first_row = _first_row_of_type(array.type, values)
            arrays[name] = array
            types.append((name, _as_text(array.type), first_row))
        table = _arrow().Table.from_arrays(list(arrays.values()), list(arrays))
        return Chunk(len(rows), table, types)

    def writer(self, stem: str, new_draft: NewDraft) -> PartWriter:
        return _ParquetWriter(new_draft)

    def joined(self, one: str, other: str) -> str | None:
        if one == other:
            return one
        joined = _joined(_as_type(one), _as_type(other))
        return None if joined is None else _as_text(joined)

    def shown(self, type: str) -> str:
        return str(_as_type(type))

    def widen(self, folder: Folder, name: str, types: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as stack:
            stored, draft = stack.enter_context(folder.open(name)), folder.draft()
            stack.callback(folder.discard, draft)
            with _new_writer(draft, _schema_of(types)) as writer:
                _copy(stored, writer)
            folder.publish(draft, name)


class _ParquetWriter(PartWriter):
    """Holds the chunks of one row group."""

    def __init__(self, new_draft: NewDraft) -> None:
        self._new_draft = new_draft
        self._tables: list[Any] = []
        self._bytes = 0
        self._types: Mapping[str, str] = {}
        self._writer: Any = None

    def add(self, chunk: Chunk, types: Mapping[str, str]) -> None:
        self._types = types
        self._tables.append(chunk.data)
        self._bytes += chunk.data.get_total_buffer_size()
        if self._bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> Mapping[str, IO[bytes]]:
        if self._tables:
            self._write_row_group()
        self._writer.close()
        return {".parquet": self._draft}

    def abandon(self) -> None:
        if self._writer is not None:
            with contextlib.suppress(OSError):
                self._writer.close()
            self._writer.is_open = False  # Or its finaliser would try again.

    def _write_row_group(self) -> None:
        schema = _schema_of(self._types)
        if self._writer is None:
            self._begin(schema)
        elif self._writer.schema != schema:
            self._writer.close()
            narrower = self._draft
            self._begin(schema)
            _copy(narrower, self._writer)
        tables = [_in_schema(table, schema) for table in self._tables]
        self._tables, self._bytes = [], 0
        self._writer.write_table(_arrow().concat_tables(tables))

    def _begin(self, schema: Any) -> None:
        self._draft: IO[bytes] = self._new_draft()
        self._writer = _new_writer(self._draft, schema)


def _new_writer(draft: IO[bytes], schema: Any) -> Any:
    # For the items of lists, such as embeddings and tokens, these two cost much and serve little.
    flat = [field.name for field in schema if field.type.num_fields == 0]
    return _arrow().parquet.ParquetWriter(draft, schema, use_dictionary=flat, write_statistics=flat)


def _copy(stored: IO[bytes], writer: Any) -> None:
    file = _arrow().parquet.ParquetFile(stored)
    for group in range(file.num_row_groups):
        writer.write_table(_in_schema(file.read_row_group(group, use_threads=False), writer.schema))


def _in_schema(table: Any, schema: Any) -> Any:
    """Return a table with the columns of a schema that is at least as wide as its own."""
    pa, columns = _arrow(), []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif table[field.name].type == field.type:
            columns.append(table[field.name])
        else:  # Older versions of pyarrow cannot cast a record to one with more fields.
            columns.append(pa.array(table[field.name].to_pylist(), field.type))
    return pa.Table.from_arrays(columns, schema=schema)


# Types. A receipt has each as text, since Arrow's names for them cannot be parsed.


@functools.lru_cache(1024)
def _as_text(type: Any) -> str:
    return base64.b64encode(_arrow().schema([("", type)]).serialize()).decode()


@functools.lru_cache(1024)
def _as_type(text: str) -> Any:
    pa = _arrow()
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))).field(0).type


def _schema_of(types: Mapping[str, str]) -> Any:
    return _arrow().schema([(name, _storable(_as_type(text))) for name, text in types.items()])


def _storable(type: Any) -> Any:
    """Return a type in which each record has a field, since Parquet cannot store an empty one."""
    pa = _arrow()
    if pa.types.is_list(type):
        return pa.list_(_storable(type.value_type))
    if pa.types.is_struct(type):
        fields = [(field.name, _storable(field.type)) for field in type]
        return pa.struct(fields or [("_", pa.null())])
    return type


def _joined(one: Any, other: Any, *, in_one_batch: bool = False) -> Any | None:
    """Return the type that holds both with no value changed, or ``None``.

    Within a batch, integers beside floats are floats, as they are when a batch is collated.
    """
    pa = _arrow()
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    join = functools.partial(_joined, in_one_batch=in_one_batch)
    if pa.types.is_list(one) and pa.types.is_list(other):
        item = join(one.value_type, other.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fields = {field.name: field.type for field in one}
        for field in other:
            fields[field.name] = join(fields.get(field.name, pa.null()), field.type)
        return None if any(type is None for type in fields.values()) else pa.struct(fields)
    if pa.types.is_decimal128(one) and pa.types.is_decimal128(other):
        return pa.decimal128(38, max(one.scale, other.scale))  # Its digits follow the values.
    return pa.float64() if in_one_batch and {one, other} == {pa.int64(), pa.float64()} else None


# Values.


def _plain_array(values: list[Any]) -> Any | None:
    """Return the commonest columns as ``pyarrow.array`` would, but without importing pandas.

    Their first row shows their type.
    """
    first, kinds = values[0], set(map(type, values))
    if kinds in ({str}, {bytes}):
        with contextlib.suppress(UnicodeError):
            return from_texts(values)
    if kinds in ({int}, {float}):
        numbers = joined_numbers([values])
        return None if numbers is None else from_numbers(numbers)
    if kinds == {bool} or (len(kinds) == 1 and _is_numeric(first, np.generic)):
        return from_numbers(np.array(values))
    if kinds == {list} and first:
        items = joined_numbers(values)
    elif kinds == {np.ndarray} and _is_numeric(first, np.ndarray):
        is_alike = all(one.ndim == 1 and one.dtype == first.dtype for one in values)
        items = np.concatenate(values) if is_alike else None
    else:
        return None
    if items is None or len(items) >= 1 << 31:
        return None
    edges = edges_of(list(map(len, values))).astype(np.int32)
    return _arrow().ListArray.from_arrays(from_numbers(edges), from_numbers(items))


def _is_numeric(value: Any, kind: type[Any]) -> bool:
    return isinstance(value, kind) and value.dtype.char in "?bBhHiIlLfd" and value.dtype.isnative


def _array_of(name: str, values: list[Any]) -> Any:
    """Return one column of a batch, or raise ``BadRow`` for the first value that does not fit."""
    pa = _arrow()
    failures = pa.ArrowException, TypeError, ValueError, OverflowError
    kinds = set(map(type, values)) - {type(None)}
    # Given several kinds, pyarrow would make bytes of text, and numbers of booleans.
    if len(kinds) <= 1 or kinds == _NUMBERS:
        with contextlib.suppress(*failures):
            return pa.array(values)

    plain, so_far = [], pa.null()
    for row, value in enumerate(values):
        try:
            plain.append(_for_arrow(value))
            own = pa.array(plain[-1:]).type
        except failures as error:
            kind = type(value).__name__
            raise BadRow(row, f"Parquet cannot hold the {kind} in {name!r} ({error})") from None
        joined = _joined(so_far, own, in_one_batch=True)
        if joined is None:
            raise BadRow(
                row,
                f"the column {name!r} is {own} there, but {so_far} in the rows before it. Give "
                "it one type in a map",
            )
        so_far = joined
    for_each_row(lambda value: pa.array([value], so_far), plain)  # A float may not hold an integer.
    return pa.array(plain, so_far)


def _for_arrow(value: Any) -> Any:
    """Return a value with no tensor in it, and no array but flat ones of numbers."""
    value = as_numpy(value)
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return value[()]
        if value.ndim == 1 and value.dtype.kind in "biuf":
            return np.ascontiguousarray(value, value.dtype.newbyteorder("="))
        return [_for_arrow(item) for item in value]
    if isinstance(value, list | tuple):
        return [_for_arrow(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _for_arrow(item) for key, item in value.items()}
    return value


def _first_row_of_type(type: Any, values: list[Any]) -> int:
    """Return the first row whose value alone shows a column's type, for an error to name."""
    pa = _arrow()
    for row, value in enumerate(values):
        if value is None:
            continue
        if type.num_fields == 0 and not pa.types.is_floating(type):
            return row
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
            if pa.infer_type([value]) == type:
                return row
    return 0
