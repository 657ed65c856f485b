"""The form in which a decoded row group is kept, so that any row can be read by itself.

Taking rows from Arrow's own tables costs three times the CPU.

Version 4, little-endian. A row group is written in segments of consecutive rows. A segment is its
values of varying size, and then a table with one record a row. The columns' types alone decide
what a record holds, so rows from all over a set can be gathered together:

- A span for each column of text, of lists of numbers, or of anything else, which is packed as
  MessagePack. A span is a pair of 64-bit numbers: an offset in the entry, and a length.
- The numbers and times, with those of one dtype side by side. A null is NaN, NaT or 0.
- Flags of one bit. Each column has one for a null. A list of numbers has a second, which says
  that this row is packed, as it must be if one of the numbers is null.

Each field of a struct is stored as a column of its own. The entry ends with a JSON directory, the
directory's 32-bit length, and the magic number with the version. Entries of other versions are not
read, but made again.
"""

import hashlib
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np

from aioloader._base.arrays import Allocate, Array, Bytes, Indices, arrow_dtype, edges_of
from aioloader._base.column_rules import Holds, Rule, Rules
from aioloader._base.native import gather_ranges
from aioloader._base.work import GilYielder
from aioloader._blocks.codec import pack_plain, unpack_plain
from aioloader._collate.tree import Ragged, Values, rows_of
from aioloader._formats.tables.columns import (
    ColumnType,
    arrow,
    describe,
    is_list,
    is_text,
    plain,
    tensor_shape,
)
from aioloader._formats.tables.values import (
    as_array,
    as_values,
    edges_in,
    items_of,
    nulls_of,
    numbers_of,
    unwrap,
)

VERSION = 4
_TRAILER = struct.Struct("<I6sH")
_MAGIC = b"AIOREC"

_BLOCK_COLUMNS = 16
"""A batch's numbers are copied this many columns at a time, into one array that they all view."""
_LONG_VALUE_BYTES = 512
"""From this mean length on, it is quicker to make each value than to copy them all once more."""
_HEADER = np.dtype([("tag", "u1"), ("length", ">u4")])
"""What starts a value in MessagePack, in its longest form."""
_TAGS = {"string": 0xDB, "bytes": 0xC6, "list": 0xDD}

Buffer: TypeAlias = bytes | memoryview
Form: TypeAlias = Literal["number", "string", "bytes", "array", "packed", "struct"]


class Column(NamedTuple):
    """How a column, or a field of a struct, is stored."""

    name: str
    form: Form
    flag: int
    """The number of its flag for a null. That of an array for a packed row is the next."""
    place: int = 0
    """The number of its span, or its place in its block of numbers."""
    block: str = ""
    """The field of the record that holds its number."""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    """The shape of one item of an array."""
    fields: "tuple[Column, ...]" = ()


class Plan:
    """How the columns of a set are stored. Making one needs pyarrow, and unpickling it does not."""

    def __init__(self, types: Mapping[str, ColumnType]) -> None:
        self.spans = self._flags = 0
        self._counts: dict[str, int] = {}
        """How many columns of numbers have each dtype."""
        self._blocks: dict[str, tuple[str, int]] = {}
        """The dtype of each block of numbers, and how many columns it has."""
        self.columns = tuple(
            self._add(name, kind.to_arrow(), kind.dtype if kind.is_number else None)
            for name, kind in types.items()
        )
        self.blocks = list(self._blocks)
        numbers = [(name, dtype, (count,)) for name, (dtype, count) in self._blocks.items()]
        flags = ("flags", "u1", (-(-self._flags // 8),))
        self.record = np.dtype([("spans", "<i8", (self.spans, 2)), *numbers, flags])
        self.overhead = self.record["spans"].itemsize + self.record["flags"].itemsize
        """The bytes of a record that are not values."""
        self.digest = hashlib.sha256(msgspec.json.encode(self.columns)).hexdigest()

    def _add(self, name: str, kind: Any, dtype: np.dtype[Any] | None) -> Column:
        """Place a column, given its dtype if each of its values is a single number."""
        flag = self._flags
        self._flags += 1
        if dtype is not None:
            count = self._counts.get(dtype.str, 0)
            self._counts[dtype.str] = count + 1
            number, place = divmod(count, _BLOCK_COLUMNS)
            block = f"{dtype.str} {number}"
            self._blocks[block] = dtype.str, place + 1
            return Column(name, "number", flag, place, block, dtype.str)
        stored = plain(kind)
        if arrow().types.is_struct(stored) and stored.num_fields:
            fields = tuple(
                self._add(one.name, one.type, arrow_dtype(plain(one.type))) for one in stored
            )
            return Column(name, "struct", flag, fields=fields)
        span = self.spans
        self.spans += 1
        if is_text(stored) and not stored.num_fields:
            return Column(name, "string" if describe(stored) == "string" else "bytes", flag, span)
        item = _item_of(kind)
        if item is None:
            return Column(name, "packed", flag, span)
        self._flags += 1
        return Column(name, "array", flag, span, dtype=item.base.str, shape=item.shape)


def _item_of(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype and shape of a list's items, if they are numbers or arrays of one shape."""
    if not is_list(plain(kind)) or not hasattr(plain(kind), "value_type"):
        return None
    inner, shape = plain(kind).value_type, _fixed_shape(kind)[1:]
    while hasattr(plain(inner), "list_size"):
        inner, shape = plain(inner).value_type, shape + _fixed_shape(inner)
    dtype = arrow_dtype(plain(inner))
    return None if dtype is None or 0 in shape else np.dtype((dtype, shape))


def _fixed_shape(kind: Any) -> tuple[int, ...]:
    shape = tensor_shape(kind)
    if shape is None:
        return (getattr(plain(kind), "list_size", -1),)
    return tuple(shape[axis] for axis in kind.permutation or range(len(shape)))


# Writing.


class Directory(msgspec.Struct):
    """What an entry says of itself."""

    segments: list[tuple[int, int]]
    """The rows of each segment, and the offset of its first record."""
    flags: list[int]
    """The flags that are set in any row."""


class RecordWriter:
    """Encodes one row group, a segment at a time. The caller takes the bytes as they come."""

    def __init__(self, plan: Plan) -> None:
        self.size = 0
        self._plan = plan
        self._pending: list[Buffer] = []
        self._segments: list[tuple[int, int]] = []
        self._flags: set[int] = set()
        self._dictionaries: dict[int, tuple[Any, Indices, Indices]] = {}
        """For each span, the dictionary that was written last, and where its values are."""
        self._yielder = GilYielder()

    def add_segment(self, rows: int, columns: Mapping[str, Any]) -> list[Buffer]:
        """Return the bytes of some rows, given as Arrow's arrays of the plan's types."""
        table = np.zeros(rows, self._plan.record)
        for column in self._plan.columns if rows else ():
            self._yielder.maybe_yield()
            self._store(column, columns[column.name], table)
        self._segments.append((rows, self._append(table)))
        pending, self._pending = self._pending, []
        return pending

    def finish(self) -> bytes:
        """Return the entry's last bytes."""
        directory = msgspec.json.encode(Directory(self._segments, sorted(self._flags)))
        return directory + _TRAILER.pack(len(directory), _MAGIC, VERSION)

    def _append(self, data: Buffer | Array) -> int:
        start = self.size
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        self._pending.append(data)
        self.size += len(data)
        return start

    def _store(self, column: Column, values: Any, table: Array) -> None:
        is_coded_text = column.form in ("string", "bytes") and hasattr(values, "dictionary")
        if is_coded_text and not values.dictionary.null_count:
            stored = values.indices
        else:
            is_coded_text, stored = False, unwrap(values)
        nulls = nulls_of(stored) if stored.null_count and column.form != "packed" else None
        if nulls is not None:
            self._set_flag(table, column.flag, nulls)
        # A file whose column has nothing but nulls may give it no type.
        is_blank = stored.null_count == len(stored)
        if column.form == "number":
            numbers, dtype = table[column.block][:, column.place], np.dtype(column.dtype)
            if not is_blank:
                numbers[...] = numbers_of(stored, dtype)
            if nulls is not None:
                numbers[nulls] = {"f": "nan", "m": "NaT", "M": "NaT"}.get(dtype.kind, 0)
        elif column.form == "struct":
            children = [arrow().nulls(len(table))] * len(column.fields)
            for own, child in zip(
                column.fields, children if is_blank else stored.flatten(), strict=True
            ):
                self._store(own, child, table)
        elif column.form == "packed":
            self._set_span(table, column, *self._write_packed(values))
        elif is_blank:
            return
        elif column.form == "array":
            self._set_span(table, column, *self._write_arrays(column, values, table))
        elif is_coded_text:
            self._set_span(table, column, *self._write_coded(column, values, nulls))
        else:
            self._set_span(table, column, *self._write_text(stored))

    def _set_flag(self, table: Array, flag: int, rows: Array | slice) -> None:
        self._flags.add(flag)
        table["flags"][rows, flag // 8] |= 1 << flag % 8

    def _set_span(self, table: Array, column: Column, starts: Indices, lengths: Indices) -> None:
        span = table["spans"][:, column.place]
        span[:, 0], span[:, 1] = starts, lengths

    def _write(self, data: Buffer | Array, lengths: Indices) -> tuple[Indices, Indices]:
        """Write values that lie back to back, and return their starts and lengths."""
        return self._append(data) + edges_of(lengths)[:-1], lengths

    def _write_each(self, values: Sequence[bytes]) -> tuple[Indices, Indices]:
        return self._write(b"".join(values), np.fromiter(map(len, values), np.int64, len(values)))

    def _write_packed(self, values: Any) -> tuple[Indices, Indices]:
        return self._write_each(list(map(pack_plain, as_values(values))))

    def _write_text(self, values: Any) -> tuple[Indices, Indices]:
        kind = str(values.type)
        if kind.removeprefix("large_") not in ("string", "binary"):
            each = [one or b"" for one in values.to_pylist()]
            return self._write_each([one.encode() if type(one) is str else one for one in each])
        edges = edges_in(values, is_large=kind.startswith("large_"))
        data = memoryview(values.buffers()[2] or b"").cast("B")[edges[0] : edges[-1]]
        starts, lengths = self._write(data, np.diff(edges))
        if values.null_count:  # A writer may leave any bytes behind a null.
            lengths[nulls_of(values)] = 0
        return starts, lengths

    def _write_coded(
        self, column: Column, values: Any, nulls: Array | None
    ) -> tuple[Indices, Indices]:
        """Write a dictionary's values, unless an earlier segment has them."""
        dictionary, known = values.dictionary, self._dictionaries.get(column.place)
        if known is None or not known[0].equals(dictionary):
            known = self._dictionaries[column.place] = dictionary, *self._write_text(dictionary)
        _, starts, lengths = known
        dtype = arrow_dtype(values.indices.type)
        assert dtype is not None
        codes = numbers_of(values.indices, dtype)
        if nulls is not None:
            codes = np.where(nulls, 0, codes)
        return starts[codes], lengths[codes]

    def _write_arrays(self, column: Column, values: Any, table: Array) -> tuple[Indices, Indices]:
        if tensor_shape(values.type) is None:
            counts, flat = items_of(unwrap(values))
            items = as_array(flat)
        else:
            counts = np.full(len(values), _fixed_shape(values.type)[0])
            if values.null_count:
                counts[nulls_of(values.storage)] = 0
            items = as_array(values.drop_null() if values.null_count else values)
            if items is not None:
                items = items.reshape(counts.sum(), *items.shape[2:])
        if items is None or items.shape[1:] != column.shape:
            self._set_flag(table, column.flag + 1, slice(None))
            return self._write_packed(values)
        return self._write(items, counts * items.itemsize * math.prod(column.shape))


# Reading.


def read_directory(
    read: Callable[[int, int], bytes], size: int, rows: int, plan: Plan
) -> Directory:
    """Return the directory of an entry of this size, or raise ``ValueError`` if it is damaged.

    ``read`` takes an offset and a length.
    """
    end = size - _TRAILER.size
    if end <= 0:
        raise ValueError("it is too short")
    length, magic, version = _TRAILER.unpack(read(end, _TRAILER.size))
    if magic != _MAGIC or version != VERSION or length > end:
        raise ValueError("its trailer is unknown")
    end -= length
    directory = msgspec.json.decode(read(end, length), type=Directory)
    width = plan.record.itemsize
    inside = all(0 <= at <= at + count * width <= end for count, at in directory.segments)
    if not inside or sum(count for count, _ in directory.segments) != rows:
        raise ValueError("its rows are not where it says")
    return directory


class Ranges(NamedTuple):
    """The bytes of one span in some rows, where they lie in memory."""

    memory: Bytes
    starts: Indices
    lengths: Indices


Span: TypeAlias = Ranges | list[bytes]
"""The bytes of one span in some rows. They are a list if they were read from a file."""


def pieces_of(span: Span) -> list[bytes]:
    """Return the bytes of each row."""
    if isinstance(span, list):
        return span
    return list(map(bytes, _views(span)))


def _views(span: Span) -> Iterable[Buffer]:
    if isinstance(span, list):
        return span
    view, ends = span.memory.data, span.starts + span.lengths
    return [view[a:b] for a, b in zip(span.starts.tolist(), ends.tolist(), strict=True)]


def _decoded(span: Span, form: Form) -> list[Any]:
    """Return the values of a span of text, or of packed values."""
    count = 0 if isinstance(span, list) else len(span.starts)
    if isinstance(span, list) or count < 32 or span.lengths.sum() > _LONG_VALUE_BYTES * count:
        if form == "bytes":
            return pieces_of(span)
        if form == "string":
            return list(map(str, _views(span), itertools.repeat("utf-8")))
        return list(map(unpack_plain, _views(span)))
    # Short values are made into one MessagePack list, which is then decoded in a single call.
    memory, starts, lengths = span
    size = 0 if form == "packed" else _HEADER.itemsize
    # A header overwrites bytes that are copied from after the value before. Each value has enough
    # of those, since an entry's directory comes last.
    edges = edges_of(lengths + size)
    message = np.empty(_HEADER.itemsize + size + edges[-1], np.uint8)
    gather_ranges(memory, starts, lengths + size, message[_HEADER.itemsize + size :])
    headers = np.ndarray(len(message) - _HEADER.itemsize + 1, _HEADER, message, strides=(1,))
    headers[0] = _TAGS["list"], count
    if size:
        places = edges[:-1] + size
        headers["tag"][places], headers["length"][places] = _TAGS[form], lengths
    values: list[Any] = unpack_plain(message[: len(message) - size].data)
    return values


def records_of(names: Sequence[str], columns: Iterable[list[Any]], rows: int) -> list[Any]:
    """Return a dict for each row. Filling copies by column takes under half as long as ``zip``."""
    if rows == 1:
        return [{name: value for name, (value,) in zip(names, columns, strict=True)}]
    blank = dict.fromkeys(names)
    records = [blank.copy() for _ in range(rows)]
    for name, values in zip(names, columns, strict=True):
        for record, value in zip(records, values):  # noqa: B905 (The keyword is slow.)
            record[name] = value
    return records


@dataclass(slots=True)
class StoredRows:
    """Some rows as they are stored, which become either samples or a batch."""

    plan: Plan
    table: Array
    spans: Sequence[Span]
    flags: frozenset[int]
    """The flags that may be set. The others are never looked at."""
    _blocks: dict[str, list[Any]] = field(default_factory=dict)
    """The columns of each block as arrays, once a batch is made."""
    _listed: dict[str, list[list[Any]]] = field(default_factory=dict)
    """The columns of each block as lists, once samples are made."""

    def values(self) -> Iterator[list[Any]]:
        """Return each column as the values that samples have."""
        for name in self.plan.blocks:
            numbers = self.table[name].T
            if numbers.dtype.kind in "biuf":
                self._listed[name] = numbers.tolist()
        return map(self._values, self.plan.columns)

    def batch(self, rules: Rules, allocate: Allocate) -> dict[str, Any]:
        """Return the columns as a gathered batch has them, given the rules for their nulls."""
        for name in self.plan.blocks:
            numbers = self.table[name].T
            block = allocate(numbers.shape, numbers.dtype)
            block[...] = numbers
            self._blocks[name] = list(block)
        return {
            column.name: self._gathered(column, rules.get(column.name), allocate, is_field=False)
            for column in self.plan.columns
        }

    def _flagged(self, flag: int) -> Array | None:
        """Return which rows have a flag, or ``None`` if none has."""
        if flag not in self.flags:
            return None
        rows: Array = self.table["flags"][:, flag // 8] & (1 << flag % 8) != 0
        return rows if rows.any() else None

    def _values(self, column: Column) -> list[Any]:
        if column.block in self._listed:
            values = self._listed[column.block][column.place]
        elif column.form == "number":
            values = rows_of(self.table[column.block][:, column.place])
        elif column.form == "struct":
            names = [one.name for one in column.fields]
            values = records_of(names, map(self._values, column.fields), len(self.table))
        elif column.form == "array":
            values = self._arrays(column)
        else:
            values = _decoded(self.spans[column.place], column.form)
        nulls = self._flagged(column.flag)
        if nulls is not None:
            for row in np.flatnonzero(nulls).tolist():
                values[row] = None
        return values

    def _arrays(self, column: Column) -> list[Any]:
        span, is_packed = self.spans[column.place], self._flagged(column.flag + 1)
        if is_packed is None:
            return _ragged(column, span, np.empty).rows()
        pieces = pieces_of(span)
        arrays = [b"" if packed else one for one, packed in zip(pieces, is_packed, strict=True)]
        values = _ragged(column, arrays, np.empty).rows()
        for row in np.flatnonzero(is_packed).tolist():
            values[row] = unpack_plain(pieces[row])
        return values

    def _gathered(self, column: Column, rule: Rule, allocate: Allocate, *, is_field: bool) -> Any:
        """Return a column as collating its values would, or else in a form that leads there."""
        nulls = self._flagged(column.flag)
        if column.form == "number":
            numbers = self._blocks[column.block][column.place]
            if nulls is None or isinstance(rule, np.dtype):
                if not is_field:
                    return numbers
                # A struct's numbers are collated as Python's are, and so have 64 bits.
                if column.dtype != "<u8":
                    wide = {"i": "i8", "u": "i8", "f": "f8"}.get(numbers.dtype.kind, numbers.dtype)
                    return numbers.astype(wide, copy=False)
            return Values(self._values(column), is_final=rule is Holds.NULL_SCALARS)
        if column.form in ("string", "bytes"):
            texts = self._values(column)
            return texts if nulls is None else Values(texts, is_final=True)
        if column.form == "struct" and (nulls is None or isinstance(rule, Mapping)):
            rules = rule if isinstance(rule, Mapping) else {}
            return {
                one.name: self._gathered(one, rules.get(one.name), allocate, is_field=True)
                for one in column.fields
            }
        if column.form == "array" and self._flagged(column.flag + 1) is None:
            ragged = _ragged(column, self.spans[column.place], allocate, nulls)
            stacked = ragged.stacked()
            return ragged if stacked is None else stacked
        return Values(self._values(column), is_final=False)


def _ragged(column: Column, span: Span, allocate: Allocate, nulls: Array | None = None) -> Ragged:
    dtype = np.dtype(column.dtype)
    if isinstance(span, list):
        lengths = np.fromiter(map(len, span), np.int64, len(span))
    else:
        lengths = span.lengths
    edges = edges_of(lengths // (dtype.itemsize * math.prod(column.shape)))
    items = allocate((int(edges[-1]), *column.shape), dtype)
    flat = items.reshape(-1).view(np.uint8)
    if isinstance(span, list):
        flat[...] = np.frombuffer(b"".join(span), np.uint8)
    else:
        gather_ranges(*span, flat)
    return Ragged(items, edges, nulls)
