"""The stored form of a block of samples. All its numbers are little-endian.

A block is 8 bytes of magic, the header's size as 8 more, the header in MessagePack, and then
sections that each start at a multiple of 8. Each array or list of numbers at the top of a sample
goes into a column, in the narrowest type that holds it, so that packing cuts tokens without
decoding samples. A column has a table of ``(start, length)`` for each row, with a length of -1
where the sample lacks it. The rest of a sample is in the tagged form of ``codec``, which refers to
the columns.

A cache entry of version 1 is a block alone. One of version 2 starts with 8 bytes of magic, a random
stamp, the size of a ``Record`` and whether it is encrypted, in 8 bytes each. The record follows in
MessagePack, and then the block, at a multiple of 8. If they are encrypted, each is a nonce and its
AES-GCM ciphertext.
"""

import functools
import hashlib
import itertools
import math
import operator
import os
import secrets
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.errors import DataError
from aioloader._base.libraries import require
from aioloader._blocks import Measured, Skipped, codec
from aioloader._blocks.watching import OpenedFile

BLOCK_MAGIC = b"AIOBLK\0\1"
BARE = "input_ids"
"""The column of a sample that is nothing but an array or a list."""

Keeps: TypeAlias = Callable[[str], bool] | None
"""Tells by its name whether a column is stored. With ``None``, whole samples are."""
ReadRange: TypeAlias = Callable[[int, int], Any]
"""Gives the bytes that have this start and size."""
Fields: TypeAlias = dict[str, bytes]
"""A digest of each field of a sample."""

_MOST_WIDE_COLUMNS = 16
"""Images of many shapes would each make a column, so further ones stay in the records."""
_NARROW = [np.iinfo(kind) for kind in ("u1", "i1", "u2", "i2", "u4", "i4")]
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_NUMBERS = (int, float, np.number, np.bool_)
_EXACT_LISTS = {int: np.int64, float: np.float64, bool: np.bool_}

_ENTRY_MAGIC = b"AIOBLK\0\2"
_HEAD = struct.Struct("<8sQQQ")
_NONCE_BYTES = 12
_MOST_DECRYPTED_BYTES = 256 << 20


class Column(msgspec.Struct, array_like=True):
    """Describes the values of one name, type and shape. Places count from the header's end."""

    name: str
    dtype: str
    """The values' own type. A column of empty values has none."""
    shape: tuple[int, ...]
    """The shape of one token."""
    stored: str
    """The type in which they are stored, which may be narrower."""
    table_at: int
    values_at: int


class Header(msgspec.Struct, array_like=True):
    """Says where a block's columns and records are, and which samples failed."""

    rows: int
    columns: list[Column]
    failures: dict[int, Skipped]
    edges_at: int
    records_at: int


_HEADERS = msgspec.msgpack.Decoder(Header)


class Numbers(NamedTuple):
    """An array or a list of numbers, which a block keeps in a column."""

    array: Array
    tag: int | None
    """The kind of value that the array gives back exactly. A list of mixed types has none."""


def as_numbers(value: Any) -> Numbers | None:
    """Return a value as a column would keep it, or ``None`` if it does not belong in one."""
    if type(value) in (list, tuple):
        return _numbers_in_list(value)
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        array, tag = np.asarray(value), codec.ARRAY
    elif codec.is_tensor(value):
        array, tag = value.numpy(force=True), codec.TENSOR
    else:
        return None
    if not array.ndim or array.dtype.kind not in "biuf":
        return None
    return Numbers(array, tag)


def _numbers_in_list(items: Sequence[Any]) -> Numbers | None:
    kinds = set(map(type, items))
    if not all(issubclass(kind, _NUMBERS) for kind in kinds):
        return None
    dtype = _EXACT_LISTS.get(kinds.pop()) if len(kinds) == 1 else None
    try:
        if dtype is not None:
            array: Array = np.fromiter(items, dtype, len(items))
            return Numbers(array, codec.LIST if type(items) is list else codec.TUPLE)
        array = np.array(items)
    except OverflowError:
        return None
    return Numbers(array, None) if array.dtype.kind in "biuf" else None


class BlockWriter:
    """Collects samples. With ``keeps``, it stores only the columns that this accepts."""

    def __init__(self, keeps: Keeps = None) -> None:
        self._keeps = keeps
        self._columns: dict[tuple[str, str, tuple[int, ...]], tuple[int, dict[int, Array]]] = {}
        """For each name, dtype and shape of a token: the column's number, and its arrays by row."""
        self._records: list[bytes] = []
        self._failures: dict[int, Skipped] = {}

    def add(self, sample: Any) -> None:
        record, row = None, len(self._records)
        if isinstance(sample, Skipped):
            reason = sample.reason.encode(errors="backslashreplace").decode()
            self._failures[row] = sample._replace(reason=reason)
        elif isinstance(sample, Mapping):
            record = [codec.DICT]
            for name, value in sample.items():
                record += self._encode(name), self._field(row, name, value)
            if not sample:  # To pack, it is an empty document, and not one that lacks its tokens.
                self._field(row, BARE, [])
        else:
            record = self._field(row, BARE, sample)
        self._records.append(b"" if self._keeps else msgspec.msgpack.encode(record))

    def add_by_field(self, samples: Sequence[dict[str, Any]]) -> None:
        """Fill an empty writer with dicts that have the same names, one field of all at a time."""
        items: list[Iterable[Any]] = [[codec.DICT] * len(samples)]
        for name in samples[0]:
            values = list(map(operator.itemgetter(name), samples))
            items += itertools.repeat(self._encode(name)), self._fields(name, values)
        if self._keeps:
            self._records = [b""] * len(samples)
        else:
            self._records = list(map(msgspec.msgpack.encode, zip(*items, strict=False)))

    def _fields(self, name: str, values: list[Any]) -> list[Any]:
        """Do as ``_field`` for one value of each row."""
        types = set(map(type, values))
        if self._keeps and (types <= _SCALARS or not self._may_be_a_column(name)):
            return values  # No record is written.
        if types == {np.ndarray} and self._may_be_a_column(name) and _share_a_column(values):
            kind = (name, values[0].dtype.str, values[0].shape[1:])
            if values[0].ndim == 1 or len(self._columns) < _MOST_WIDE_COLUMNS:
                number, arrays = self._columns.setdefault(kind, (len(self._columns), {}))
                arrays.update(enumerate(values))
                return [[codec.COLUMN, number, codec.ARRAY]] * len(values)
        if types <= _SCALARS:
            return list(map(codec.encode, values))
        return [self._field(row, name, value) for row, value in enumerate(values)]

    def _encode(self, value: Any) -> Any:
        if self._keeps:
            return None
        try:
            return codec.encode(value)
        except codec.UnstorableError as error:
            raise TypeError(
                f"cache() cannot store {error}. It stores arrays, numbers, text, bytes, and lists, "
                "tuples and dicts of those. Convert the value in a map before cache(), or make it "
                "in one after."
            ) from None

    def _field(self, row: int, name: Any, value: Any) -> Any:
        """Put a value into its column if it has one, and return what the record says of it."""
        if type(value) in _SCALARS or not self._may_be_a_column(name):
            return self._encode(value)
        numbers = as_numbers(value)
        if numbers is None:
            return self._encode(value)
        array, tag = numbers
        if not array.size:
            self._store(row, (name, "", ()), np.empty(0, np.uint8))
            return self._encode(value)
        kind = (name, array.dtype.str, array.shape[1:])
        is_new_and_wide = array.ndim > 1 and kind not in self._columns
        if is_new_and_wide and len(self._columns) >= _MOST_WIDE_COLUMNS:
            return self._encode(value)
        number = self._store(row, kind, array)
        return self._encode(value) if tag is None else [codec.COLUMN, number, tag]

    def _may_be_a_column(self, name: Any) -> bool:
        if not isinstance(name, str) or not codec.is_valid_text(name):
            return False
        # An empty sample is stored as an empty bare one, whichever columns are kept.
        return self._keeps is None or name == BARE or self._keeps(name)

    def _store(self, row: int, kind: tuple[str, str, tuple[int, ...]], array: Array) -> int:
        """Give a row its value in a column, and return that column's number."""
        number, arrays = self._columns.setdefault(kind, (len(self._columns), {}))
        arrays[row] = array
        return number

    def content(self) -> bytes:
        sections: list[bytes | memoryview] = []
        size = 0

        def place(data: Array | bytes) -> int:
            nonlocal size
            raw = data if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data
            start = size
            size += _aligned(len(raw))
            sections.extend([raw, _padding(raw)])
            return start

        tables = [place(self._table(arrays)) for _, arrays in self._columns.values()]
        columns = []
        for (kind, (_, arrays)), table_at in zip(self._columns.items(), tables, strict=True):
            joined = _narrowed(np.concatenate(list(arrays.values())))
            columns.append(Column(*kind, joined.dtype.str, table_at, place(joined)))
        edges_at = place(np.cumsum([0, *map(len, self._records)], dtype="<i8"))
        records_at = place(b"".join(self._records))
        rows = len(self._records)
        header = msgspec.msgpack.encode(Header(rows, columns, self._failures, edges_at, records_at))
        start = BLOCK_MAGIC + len(header).to_bytes(8, "little") + header + _padding(header)
        return b"".join([start, *sections])

    def _table(self, arrays: Mapping[int, Array]) -> Array:
        table = np.full((len(self._records), 2), -1, "<i8")
        lengths = np.fromiter(map(len, arrays.values()), np.int64, len(arrays))
        table[list(arrays)] = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
        return table


def encoded(
    samples: Sequence[Any],
    keeps: Keeps = None,
    blame: Callable[[Exception, int], Exception] | None = None,
) -> bytes:
    """Return the block of these samples. ``blame(error, row)`` names one that cannot be stored."""
    if len(samples) > 1 and have_the_same_names(samples):
        writer = BlockWriter(keeps)
        try:
            writer.add_by_field(samples)
        except TypeError:
            pass  # A value has no stored form, and the loop below names its sample.
        else:
            return writer.content()
    writer = BlockWriter(keeps)
    for row, sample in enumerate(samples):
        try:
            writer.add(sample)
        except Exception as error:
            if blame is None:
                raise
            raise blame(error, row) from None
    return writer.content()


def have_the_same_names(samples: Sequence[Any]) -> bool:
    """Tell whether these are all plain dicts, with the same names in the same order."""
    if set(map(type, samples)) != {dict} or len(set(map(tuple, samples))) > 1:
        return False
    return set(map(type, samples[0])) == {str}


def _share_a_column(arrays: list[Array]) -> bool:
    """Tell whether arrays hold numbers of one type, in tokens of one shape, and none is empty."""
    kinds = set(map(operator.attrgetter("dtype", "ndim"), arrays))
    dtype, axes = kinds.pop()
    if kinds or not axes or dtype.kind not in "biuf":
        return False
    if axes > 1 and len({array.shape[1:] for array in arrays}) > 1:
        return False
    return all(map(operator.attrgetter("size"), arrays))


def fields_of(sample: Any, keeps: Keeps) -> Fields:
    """Digest the fields of a sample as they would be stored."""
    fields = sample if isinstance(sample, Mapping) else {BARE: sample}
    return {
        ascii(name): hashlib.sha256(encoded([{name: value}], keeps)).digest()[:12]
        for name, value in fields.items()
    }


def _narrowed(array: Array) -> Array:
    if array.dtype.kind in "iu" and array.ndim == 1 and len(array):
        least, most = int(array.min()), int(array.max())
        for limits in _NARROW:
            if limits.min <= least and most <= limits.max and limits.bits < 8 * array.itemsize:
                return array.astype(limits.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array)


def _aligned(size: int) -> int:
    return size + -size % 8


def _padding(data: bytes | memoryview) -> bytes:
    return bytes(-len(data) % 8)


class SampleBlock:
    """A stored block. ``read(start, size)`` gives its bytes, and refuses any outside it."""

    def __init__(self, read: ReadRange, content: Bytes | None = None) -> None:
        self._read, self._content = read, content
        start = bytes(read(0, 16))
        if start[:8] != BLOCK_MAGIC:
            raise DataError("A cache entry is not a block of samples. Delete the cache's folder.")
        size = int.from_bytes(start[8:], "little")
        self.header = _HEADERS.decode(read(16, size))
        self._origin = 16 + _aligned(size)
        self._tables: dict[int, Indices] = {}
        self.measured: dict[object, Measured] = {}
        """The lengths that ``pack`` has found in it, by the columns that it looked at."""

    @classmethod
    def in_memory(cls, content: Bytes | bytes) -> Self:
        if isinstance(content, bytes):
            content = np.frombuffer(content, np.uint8)
        return cls(reader_of(content), content)

    @property
    def nbytes(self) -> int:
        """The size of a block that is in memory."""
        assert self._content is not None
        return len(self._content)

    @functools.cached_property
    def form(self) -> bytes:
        """What is equal for two blocks exactly if they have the same columns, stored alike."""
        columns = [(one.name, one.dtype, one.shape, one.stored) for one in self.header.columns]
        return msgspec.msgpack.encode(columns)

    @functools.cached_property
    def addresses(self) -> bytes:
        """Where a block in memory starts and ends, and where its sections are, as ``int64``."""
        assert self._content is not None
        header, start = self.header, self._content.__array_interface__["data"][0]
        sections = [header.edges_at, header.records_at]
        for column in header.columns:
            sections += column.table_at, column.values_at
        places = [0, self.nbytes, *(self._origin + at for at in sections)]
        return np.array([start + place for place in places], np.int64).tobytes()

    def table(self, column: Column) -> Indices:
        """Return the start and the length of each row's value in a column."""
        if column.table_at not in self._tables:
            data = self._read(self._origin + column.table_at, 16 * self.header.rows)
            self._tables[column.table_at] = np.ndarray((self.header.rows, 2), "<i8", data)
        return self._tables[column.table_at]

    def sizes(self) -> Indices:
        """Return the bytes that each row takes."""
        sizes = np.diff(self._record_edges())
        for column in self.header.columns:
            sizes += np.maximum(self.table(column)[:, 1], 0) * token_bytes(column)
        return sizes

    def read_tokens(self, column: Column, start: int, count: int) -> Array:
        """Read some of a column's tokens, in the type in which they are stored."""
        width = token_bytes(column)
        data = self._read(self._origin + column.values_at + start * width, count * width)
        return np.ndarray((count, *column.shape), column.stored, data)

    def recorded_fields(self) -> Iterator[tuple[int, Any, Any]]:
        """Yield the row, name and value of each field that is in no column, once for equal rows."""
        edges = self._record_edges().tolist()
        data = bytes(self._read(self._origin + self.header.records_at, edges[-1]))
        rows = len(edges) - 1
        if data == data[: edges[1]] * rows:
            edges = edges[:2]
        first_rows: dict[bytes, int] = {}
        for row, (start, stop) in enumerate(itertools.pairwise(edges)):
            first_rows.setdefault(data[start:stop], row)
        for stored, row in first_rows.items():
            record = msgspec.msgpack.decode(stored)
            if type(record) is list and record[0] == codec.DICT:
                for name, value in zip(record[1::2], record[2::2], strict=True):
                    if type(value) is not list or value[0] != codec.COLUMN:
                        yield row, name, codec.decode(value)

    def samples(self, rows: Sequence[int]) -> list[Any]:
        """Return a few samples, with a ``Skipped`` for each that failed. ``rows.py`` reads many."""
        header, edges = self.header, self._record_edges()
        tables = [self.table(column) for column in header.columns]

        def sample(row: int) -> Any:
            def numbers(number: int) -> Array:
                column = header.columns[number]
                start, length = tables[number][row].tolist()
                return self.read_tokens(column, start, length).astype(column.dtype)

            start, stop = edges[row : row + 2].tolist()
            record = self._read(self._origin + header.records_at + start, stop - start)
            return codec.decode(msgspec.msgpack.decode(record), numbers)

        return [header.failures.get(row) or sample(row) for row in rows]

    def _record_edges(self) -> Indices:
        data = self._read(self._origin + self.header.edges_at, 8 * self.header.rows + 8)
        return np.frombuffer(data, "<i8")


def token_bytes(column: Column) -> int:
    return np.dtype(column.stored).itemsize * math.prod(column.shape)


def reader_of(content: Bytes) -> ReadRange:
    data = content.data
    return lambda start, size: data[start : start + size]


class Record(msgspec.Struct):
    """What a later run needs to tell whether a block's samples are still right."""

    writer: str
    """The run that computed the block, which need not check it."""
    written: int
    """When, in nanoseconds, or 0 if that run has found the samples of another to be wrong."""
    is_settled: bool
    """False if the maps, or a file that they may have kept, had changed since their run began."""
    contents: bytes
    """A digest of whatever the entry's name leaves out of its input, such as values in memory."""
    files: list[OpenedFile]
    """The files and modules that the maps opened."""
    probes: dict[int, Fields]
    """The rows that a check computes again, and what it should get."""
    inputs: bytes = b""
    """The input of those rows, if it would otherwise have to be downloaded."""


class Head(NamedTuple):
    """The fixed start of an entry."""

    stamp: int
    """Tells this writing of the entry from any other. It is 1 in version 1, and never 0."""
    record_bytes: int
    is_encrypted: bool
    block_at: int

    @classmethod
    def of(cls, read: ReadRange) -> "Head":
        magic, stamp, size, is_encrypted = _HEAD.unpack(read(0, _HEAD.size))
        if magic != _ENTRY_MAGIC:
            return cls(stamp=1, record_bytes=0, is_encrypted=False, block_at=0)
        return cls(stamp, size, bool(is_encrypted), _HEAD.size + _aligned(size))

    def record(self, read: ReadRange, secret: bytes) -> Record | None:
        """Return the entry's record, or ``None`` for an entry of version 1."""
        if not self.record_bytes:
            return None
        stored = bytes(read(_HEAD.size, self.record_bytes))
        plain = _decrypted(stored, secret) if self.is_encrypted else stored
        return msgspec.msgpack.decode(plain, type=Record)


def write_entry(file: BinaryIO, record: Record, block: bytes, secret: bytes | None) -> int:
    """Write an entry, encrypted if there is a ``secret``, and return its stamp."""
    stored = msgspec.msgpack.encode(record)
    if secret is not None:
        stored, block = _encrypted(stored, secret), _encrypted(block, secret)
    stamp = secrets.randbits(63) | 2
    file.write(_HEAD.pack(_ENTRY_MAGIC, stamp, len(stored), secret is not None))
    file.write(stored + _padding(stored))
    file.write(block)
    return stamp


def secret_from(keys: Collection[bytes]) -> bytes:
    """Derive the key for the cached rows of encrypted sets. Only who has all their keys can."""
    return hashlib.sha256(b"aioloader cached samples" + repr(sorted(keys)).encode()).digest()


class DecryptedBlocks:
    """The blocks that one process decrypted last, since a batch reads a little of many."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, Bytes] = OrderedDict()
        self._bytes, self._lock, self._owner = 0, threading.Lock(), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return DecryptedBlocks, ()

    def block_of(self, head: Head, content: Bytes, secret: bytes) -> Bytes:
        """Return the block in an encrypted entry's content, decrypted in memory."""
        if self._owner != os.getpid():  # A thread that the fork left behind may hold the lock.
            self._lock, self._owner = threading.Lock(), os.getpid()
        with self._lock:
            if head.stamp not in self._blocks:
                plain = _decrypted(content[head.block_at :].tobytes(), secret)
                self._blocks[head.stamp] = np.frombuffer(plain, np.uint8)
                self._bytes += len(plain)
            self._blocks.move_to_end(head.stamp)
            while self._bytes > _MOST_DECRYPTED_BYTES and len(self._blocks) > 1:
                self._bytes -= len(self._blocks.popitem(last=False)[1])
            return self._blocks[head.stamp]


def _crypto(module: str) -> Any:
    return require(f"cryptography.{module}", extra="crypto", purpose="Caching encrypted data")


def _cipher(secret: bytes) -> Any:
    return _crypto("hazmat.primitives.ciphers.aead").AESGCM(secret)


def _encrypted(plain: bytes, secret: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + bytes(_cipher(secret).encrypt(nonce, plain, None))


def _decrypted(stored: bytes, secret: bytes) -> bytes:
    try:
        return bytes(_cipher(secret).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None))
    except _crypto("exceptions").InvalidTag:
        raise DataError(
            "Cached samples cannot be decrypted with their set's key. Delete the cache's folder."
        ) from None
