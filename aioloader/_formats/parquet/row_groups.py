"""Decoding row groups into the cache, as the records that any row can be read from.

``RowGroup`` decodes one, a part at a time, in whichever process is given it. ``RowGroups`` numbers
those of all the files, and has each decoded once before its rows are read.
"""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, distinct, edges_of
from aioloader._base.context import current_workers
from aioloader._base.native import run_of
from aioloader._base.waiting import hold_all
from aioloader._base.work import GilYielder
from aioloader._formats.decoding import check_expansion, expansion_limit
from aioloader._formats.parquet.columns import ColumnType, arrow, blaming
from aioloader._formats.parquet.footer import (
    PAGE_BYTES,
    START,
    STORED_BYTES,
    TYPE,
    Field,
    Footer,
)
from aioloader._formats.parquet.records import (
    VERSION,
    Buffer,
    RecordWriter,
    ValueSpans,
    conform,
    fill_nulls,
    store,
    store_categorical,
    unwrap,
)
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import run_cancellable
from aioloader._storage.storage import Storage

_PART_BYTES = 2 << 20
_MAX_TEXT_ROWS = 1024
"""The most rows in a part that has text, whose size a dictionary hides from the footer."""
_WHOLE_BYTES = 4 << 20
"""Chunks that add up to less than this are read at once, and larger ones a page at a time."""
_BUFFER_BYTES = 64 << 10
_DOWNLOAD_BYTES = 8 << 20
_DOWNLOADS = 8

_INT96, _BYTE_ARRAY = 3, 6
"""Physical types. The only one after these is the byte array of fixed length."""
_MAX_MILLISECONDS = (1 << 63) // 1_000_000 - 1
"""The furthest from 1970 that 64 bits of nanoseconds reach."""


@dataclass(frozen=True)
class RowGroup:
    """All that a worker needs to decode one row group."""

    file: File
    number: int
    footer: Footer
    """A footer that has this row group alone."""
    columns: tuple[str, ...]
    casts: Mapping[str, ColumnType]
    """The types of the columns that other files have made wider."""
    fill: Mapping[str, Any]
    """The values of nulls, by column."""
    downloaded: bool = False
    """Whether ``download`` has been awaited."""

    @property
    def where(self) -> str:
        return f"row group {self.number} of {self.file.name}"

    @property
    def rows(self) -> int:
        return int(self.footer.rows[0])

    def with_columns(self, columns: Sequence[str]) -> "RowGroup":
        return dataclasses.replace(self, columns=tuple(columns))

    def read_parts(self) -> Iterator[dict[str, Any]]:
        """Yield the columns as the file has them, some rows at a time. It blocks."""
        fields = [self.footer.schema.fields[name] for name in self.columns]
        with blaming(self.where):
            yield from (part for _, part in self._parts(_ArrowFile(*self._restricted()), fields))

    async def download(self) -> None:
        """Bring a remote file's chunks into the cache, with few bytes in memory at a time."""
        file, extents = self._restricted()

        async def fetch(piece: tuple[int, int]) -> None:
            await file.aread(*piece)

        pieces = [
            (at, min(_DOWNLOAD_BYTES, start + length - at))
            for start, length in extents
            for at in range(start, start + length, _DOWNLOAD_BYTES)
        ]
        small = sum(length for _, length in extents) <= _DOWNLOADS * _DOWNLOAD_BYTES
        await map_concurrently(fetch, pieces, most=len(pieces) if small else _DOWNLOADS)

    def write(self, output: BinaryIO) -> None:
        """Write the records. It uses this thread alone: pyarrow's pools do not survive a fork."""
        if self.file.remote and not self.downloaded:
            run_cancellable(self.download)
        # The output's own errors are raised here, where they are not blamed on the data.
        for data in self._encode():
            output.write(data)

    def _encode(self) -> Iterator[Buffer]:
        source, writer = _ArrowFile(*self._restricted()), RecordWriter()
        fields = [self.footer.schema.fields[name] for name in self.columns]
        with blaming(self.where):
            self._check_int96(source, fields)
            yield from self._segments(source, fields, writer)
        writer.finish()
        yield from writer.take()

    def _segments(
        self, source: "_ArrowFile", fields: list[Field], writer: RecordWriter
    ) -> Iterator[Buffer]:
        # Each part of a categorical would carry its whole dictionary, so those are read whole.
        changed = {*self.casts, *self.fill}
        whole = [field for field in fields if field.categorical and field.name not in changed]
        categorical = {
            field.name: store_categorical(field.name, self._read_whole(source, field), writer)
            for field in whole
        }
        parted = [field for field in fields if field.name not in categorical]
        done, yielder = 0, GilYielder()
        for rows, part in self._parts(source, parted):
            columns: dict[Any, Any] = {}
            for name in self.columns:
                yielder.maybe_yield()
                if name in categorical:
                    column, spans, codes = categorical[name]
                    columns[column] = ValueSpans(*(one[codes[done : done + rows]] for one in spans))
                else:
                    column, values = store(name, self._converted(name, part[name]), writer)
                    columns[column] = values
            writer.add_segment(rows, columns)
            check_expansion(self.file.name, self.file.size, writer.size)
            yield from writer.take()
            done += rows
        if done != self.rows:
            raise ValueError(f"it holds {done} rows, but the footer says {self.rows}")

    def _parts(
        self, source: "_ArrowFile", fields: Sequence[Field], **options: Any
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the rows in each part, and its columns."""
        names = [field.name for field in fields]
        size = self._part_rows(names)
        if not fields:
            yield from ((min(size, self.rows - at), {}) for at in range(0, self.rows, size))
            return
        for part in self._open(source, fields, **options).iter_batches(size, use_threads=False):
            check_expansion(self.file.name, self.file.size, part.get_total_buffer_size())
            part.validate(full=True)
            yield len(part), dict(zip(names, part.columns, strict=True))

    def _part_rows(self, names: Sequence[str]) -> int:
        table = self._chunks(names)
        rows = self.rows * _PART_BYTES // (int(self.footer.decoded_bytes(self.columns)[0]) + 1)
        text_bytes = int(table[table[:, TYPE] >= _BYTE_ARRAY, PAGE_BYTES].sum())
        if text_bytes:
            # Through a dictionary, every row may repeat one value as large as all the pages.
            rows = min(rows, _MAX_TEXT_ROWS, expansion_limit(self.file.size) // text_bytes)
        return max(1, rows)

    def _read_whole(self, source: "_ArrowFile", field: Field) -> Any:
        column = self._open(source, [field]).read(use_threads=False).column(0).combine_chunks()
        column.validate(full=True)
        if len(column) != self.rows:
            raise ValueError(f"it holds {len(column)} rows, but the footer says {self.rows}")
        return column

    def _open(self, source: "_ArrowFile", fields: Sequence[Field], **options: Any) -> Any:
        return arrow().parquet.ParquetFile(
            source,
            metadata=self.footer.to_arrow(fields),
            buffer_size=0 if source.is_loaded else _BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )

    def _converted(self, name: str, column: Any) -> Any:
        column = self._cast(name, column)
        return fill_nulls(column, self.fill[name]) if name in self.fill else column

    def _cast(self, name: str, column: Any) -> Any:
        if name not in self.casts:
            return column
        try:
            return conform(column, self.casts[name].to_arrow())
        except ValueError as error:
            raise ValueError(
                f"other files make column {name!r} {self.casts[name].description}, which cannot "
                f"hold its values without rounding or overflow ({error}). Write it with one "
                "type, or leave it out of columns=."
            ) from None

    def _check_int96(self, source: "_ArrowFile", fields: Sequence[Field]) -> None:
        """Refuse timestamps that pyarrow would silently wrap around as it makes nanoseconds."""
        if not (self._chunks(self.columns)[:, TYPE] == _INT96).any():
            return
        for field in fields:
            is_int96 = self._chunks([field.name])[:, TYPE] == _INT96
            if not is_int96.any():
                continue
            for _, part in self._parts(source, [field], coerce_int96_timestamp_unit="ms"):
                for leaf, checked in zip(_leaves(part[field.name]), is_int96, strict=True):
                    if checked:
                        _check_nanoseconds(field.name, leaf.drop_null().to_numpy())

    def _chunks(self, names: Sequence[str]) -> Indices:
        return self.footer.chunks[0, self.footer.leaves_of(names)]

    def _restricted(self) -> tuple[File, list[tuple[int, int]]]:
        """Return the file, set to download the chosen chunks alone, and their merged extents."""
        extents: list[tuple[int, int]] = []
        places = self._chunks(self.columns)[:, [START, STORED_BYTES]]
        for start, length in sorted(places.tolist()):
            if extents and start <= sum(extents[-1]):
                first, known = extents.pop()
                start, length = first, max(known, start + length - first)
            extents.append((start, length))
        return self.file.restricted(extents), extents


def _leaves(column: Any) -> list[Any]:
    """Return the values of each leaf column below this one."""
    pa, column = arrow(), unwrap(column)
    if pa.types.is_struct(column.type):
        return [leaf for child in column.flatten() for leaf in _leaves(child)]
    return _leaves(column.values) if column.type.num_fields else [column]


def _check_nanoseconds(name: str, times: Any) -> None:
    beyond = times[np.abs(times.view(np.int64)) > _MAX_MILLISECONDS]
    if len(beyond):
        raise ValueError(
            f"column {name!r} has the INT96 timestamp {beyond[0]}, which is outside the range of "
            "datetime64[ns], the years 1677 to 2262. Leave it out of columns=, or write the file "
            'again from pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us").'
        )


class _ArrowFile(io.RawIOBase):
    """A file for pyarrow to read. Small extents are loaded in one read each."""

    def __init__(self, file: File, extents: Sequence[tuple[int, int]]) -> None:
        self.is_loaded = sum(length for _, length in extents) <= _WHOLE_BYTES
        self._file, self._position = file, 0
        loaded = extents if self.is_loaded else []
        self._starts = [start for start, _ in loaded]
        self._data = [file.read(start, length) for start, length in loaded]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = self._file.size - self._position
        start = self._position
        size = left if size < 0 else min(size, left)
        self._position += size
        number = bisect.bisect_right(self._starts, start) - 1
        if number >= 0:
            data, offset = self._data[number], start - self._starts[number]
            if offset + size <= len(data):
                return data[offset : offset + size]
        return self._file.read(start, size)


_MAX_PINS = 64
"""The most row groups that one hold pins. A pin is a file lock, whose cost grows with the rest."""
_JOB_GROUPS = 32
_JOB_BYTES = 4 << 20
_JOBS = 4
_WORTH_WORKERS_BYTES = 2 << 20
"""A smaller dataset is decoded in less time than a worker takes to import pyarrow."""
_TEMPORARY_CACHE_BYTES = 1 << 30
_MAX_ENTRIES = 4096


class RowGroups:
    """Numbers the row groups of all files, and has each decoded once, in a worker if it can."""

    def __init__(
        self,
        files: Sequence[File],
        footers: Sequence[Footer],
        types: Mapping[str, ColumnType],
        storage: Storage,
        fill: Mapping[str, Any],
    ) -> None:
        self._files, self._footers, self._types, self._storage = files, footers, types, storage
        self._columns = tuple(types)
        self._fill = {name: value for name, value in fill.items() if name in types}
        self.rows = np.concatenate([footer.rows for footer in footers])
        self.sizes = np.concatenate([footer.decoded_bytes(self._columns) for footer in footers])
        """An estimate of each row group's bytes once decoded."""
        self.first_rows = edges_of(self.rows)
        self.first_of_file = edges_of([len(footer.rows) for footer in footers])
        self._is_small = int(self.sizes.sum()) < _WORTH_WORKERS_BYTES
        self._entries: dict[int, DecodedEntry] = {}
        self._cached_bytes = 0
        """The bytes of all the row groups that ``_prepare`` has seen to."""
        self._cached_at: Indices | None = None
        """What ``_cached_bytes`` was when it last saw to each one, or -1."""

    def __getstate__(self) -> dict[str, Any]:
        # Another loader's thread may add to these while they are being pickled.
        return {**vars(self), "_entries": {}, "_cached_at": None}

    def group_of(self, indices: Indices) -> Indices:
        return run_of(self.first_rows, indices)

    def describe(self, group: int) -> RowGroup:
        which = int(self.first_of_file.searchsorted(group, "right")) - 1
        number, footer = group - int(self.first_of_file[which]), self._footers[which]
        fields = footer.schema.fields
        casts = {
            name: kind
            for name, kind in self._types.items()
            if fields[name].type.description != kind.description
            and (fields[name].type.description != "null" or name in self._fill)
        }
        own = footer.of_group(number)
        return RowGroup(self._files[which], number, own, self._columns, casts, self._fill)

    def smallest_columns(self, names: Iterable[str], max_bytes: int) -> list[str]:
        """Return as many of these columns as fit, once decoded, in this many bytes."""
        sizes = {
            name: sum(int(footer.decoded_bytes([name]).sum()) for footer in self._footers)
            for name in sorted(names)
        }
        ordered = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[name] for name in ordered)
        return [name for name, total in zip(ordered, totals, strict=True) if total <= max_bytes]

    def entry(self, group: int) -> DecodedEntry:
        """Return a row group's entry in the cache, which may not have been filled yet."""
        entry = self._entries.get(group)
        if entry is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries = {}
            entry = self._entries[group] = _entry_of(self._storage, self.describe(group))
        return entry

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        """Decode the row groups of these rows on entry, and pin them if they are few."""
        groups = self.group_of(indices)
        present = _distinct(groups)
        if len(present) > _MAX_PINS:
            return self._prepare(present)
        # Shuffled batches start on different row groups, which are so decoded in parallel.
        if len(groups):
            present = np.roll(present, -int(present.searchsorted(groups[0])))
        workers = current_workers()
        delegates = workers is not None and workers.local and not self._is_small
        return hold_all(
            [
                self.entry(n).hold(functools.partial(self._decode, [n]) if delegates else None)
                for n in present.tolist()
            ]
        )

    @contextlib.asynccontextmanager
    async def _prepare(self, groups: Indices) -> AsyncIterator[None]:
        """Decode row groups without pinning them. A worker decodes again any that is evicted.

        The cache evicts its oldest entries first. So a row group is taken to be there until
        half a cache of others has followed it.
        """
        if self._cached_at is None:
            self._cached_at = np.full(len(self.rows), -1)
        cached_at = self._cached_at
        room = (self._storage.cache_bytes or _TEMPORARY_CACHE_BYTES) // 2
        due = groups[cached_at[groups] < max(0, self._cached_bytes - room)]
        if len(due):
            self._cached_bytes += int(self.sizes[due].sum())
            cached_at[due] = self._cached_bytes
            try:
                await map_concurrently(self._decode_absent, self._jobs(due), most=_JOBS)
            except BaseException:
                cached_at[due] = -1
                raise
        yield

    def _jobs(self, groups: Indices) -> list[list[int]]:
        size = max(1, min(_JOB_GROUPS, _JOB_BYTES // int(self.sizes[groups].mean() + 1)))
        return [groups[at : at + size].tolist() for at in range(0, len(groups), size)]

    async def _decode_absent(self, groups: list[int]) -> None:
        absent = await to_thread.run_sync(lambda: [n for n in groups if not self.entry(n).exists()])
        if absent:
            await self._decode(absent)

    async def _decode(self, groups: list[int]) -> bool:
        """Fill these entries. Return false if another process is at one of them."""
        described = [self.describe(group) for group in groups]
        # The loader downloads, so that no worker waits for the network.
        await map_concurrently(RowGroup.download, [one for one in described if one.file.remote])
        described = [dataclasses.replace(one, downloaded=True) for one in described]
        job = functools.partial(_fill, self._storage, described)
        workers = current_workers()
        if self._is_small or workers is None or not workers.local:
            return await to_thread.run_sync(job)
        return await workers.call(job)


def _fill(storage: Storage, groups: Sequence[RowGroup]) -> bool:
    filled = [_entry_of(storage, group).try_to_fill() for group in groups]
    return all(filled)


def _entry_of(storage: Storage, group: RowGroup) -> DecodedEntry:
    # With the version in its name, an entry that another release wrote is never misread.
    tag = f"records {VERSION} of row group {group.number}, columns {_digest(group.columns)}"
    if group.casts:
        tag += f", as {_digest(tuple((n, t.description) for n, t in group.casts.items()))}"
    if group.fill:
        tag += f", filled with {_digest((ascii(group.fill),))}"
    return storage.decoded_entry(group.file, tag, group.write)


@functools.lru_cache(16)
def _digest(names: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest()


def _distinct(groups: Indices) -> Indices:
    """Return the distinct numbers in ascending order, without sorting where they lie close."""
    if not len(groups):
        return groups
    low = int(groups.min())
    if int(groups.max()) - low > 8 * len(groups):
        return distinct(groups)
    return np.flatnonzero(np.bincount(groups - low)) + low
