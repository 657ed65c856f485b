"""Decoding the chosen columns of one row group to records, a part at a time."""

import bisect
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.work import GilYielder
from aioloader._formats.common import check_expansion, expansion_limit, map_concurrently
from aioloader._formats.parquet import chunks
from aioloader._formats.parquet.agreement import conform
from aioloader._formats.parquet.arrow import arrow, blaming
from aioloader._formats.parquet.filling import fill_nulls
from aioloader._formats.parquet.footer import Footer
from aioloader._formats.parquet.records import Buffer, RecordWriter, ValueSpans
from aioloader._formats.parquet.schema import ColumnType, Field
from aioloader._formats.parquet.values import store, store_categorical, unwrap
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import run_cancellable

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

    @property
    def has_int96(self) -> bool:
        return bool((self._chunks(self.columns)[:, chunks.TYPE] == _INT96).any())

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
        if text := int(table[table[:, chunks.TYPE] >= _BYTE_ARRAY, chunks.PAGE_BYTES].sum()):
            # Through a dictionary, every row may repeat one value as large as all the pages.
            rows = min(rows, _MAX_TEXT_ROWS, expansion_limit(self.file.size) // text)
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
        if not self.has_int96:
            return
        for field in fields:
            is_int96 = self._chunks([field.name])[:, chunks.TYPE] == _INT96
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
        places = self._chunks(self.columns)[:, [chunks.START, chunks.STORED_BYTES]]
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
    if len(beyond := times[np.abs(times.view(np.int64)) > _MAX_MILLISECONDS]):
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
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = self._file.size - self._position
        start, size = self._position, left if size < 0 else min(size, left)
        self._position += size
        if (number := bisect.bisect_right(self._starts, start) - 1) >= 0:
            data, offset = self._data[number], start - self._starts[number]
            if offset + size <= len(data):
                return data[offset : offset + size]
        return self._file.read(start, size)
