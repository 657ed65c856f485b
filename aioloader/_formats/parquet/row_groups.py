"""Decoding a row group of a Parquet file, a part at a time, in whichever process is given it."""

import bisect
import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._formats.decoding import check_expansion, expansion_limit
from aioloader._formats.parquet.footer import (
    PAGE_BYTES,
    START,
    STORED_BYTES,
    TYPE,
    Field,
    Footer,
)
from aioloader._formats.tables.columns import ColumnType, arrow, blaming
from aioloader._formats.tables.node import Extent, Group, RowGroups, digest, merged, part_bytes
from aioloader._formats.tables.values import as_values, fill_nulls, unwrap, widened
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

_MAX_TEXT_ROWS = 1024
"""The most rows in a part that has text, whose size a dictionary hides from the footer."""
_COLUMN_BYTES = 1 << 20
"""Numbers are decoded in long runs, while their dictionary stays in the processor's cache."""
_MOST_NUMBERS_BYTES = 16 << 20
_BUFFER_BYTES = 64 << 10

_INT96, _BYTE_ARRAY = 3, 6
"""Physical types. The only one after these is the byte array of fixed length."""
_MAX_MILLISECONDS = (1 << 63) // 1_000_000 - 1
"""The furthest from 1970 that 64 bits of nanoseconds reach."""


@dataclass(frozen=True)
class RowGroup(Group):
    """All that a worker needs to decode one row group."""

    number: int
    footer: Footer
    """A footer that has this row group alone."""
    columns: tuple[str, ...]
    casts: Mapping[str, ColumnType]
    """The types of the columns that other files have made wider."""
    fill: Mapping[str, Any]
    """The values of nulls, by column."""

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
            yield from (part for _, part in self._parts(self._source(), fields))

    def read_values(self, skip: int) -> Iterator[tuple[int, dict[str, list[Any]]]]:
        """Yield the rows in each part and its samples' values, after ``skip`` rows. It blocks."""
        fields = [self.footer.schema.fields[name] for name in self.columns]
        with blaming(self.where):
            source, done = self._source(), 0
            self._check_int96(source, fields)
            for rows, part in self._parts(source, fields):
                unwanted = min(max(skip - done, 0), rows)
                done += rows
                if done > self.rows:
                    break
                if unwanted < rows:
                    values = {
                        name: as_values(self._converted(name, column[unwanted:]))
                        for name, column in part.items()
                    }
                    yield rows - unwanted, values
            if done != self.rows:
                raise ValueError(f"it holds {done} rows, but the footer says {self.rows}")

    @property
    def tag(self) -> str:
        tag = f"row group {self.number}, columns {digest(self.columns)}"
        if self.casts:
            tag += f", as {digest(tuple((n, t.description) for n, t in self.casts.items()))}"
        if self.fill:
            tag += f", filled with {digest((ascii(self.fill),))}"
        return tag

    def extents(self) -> list[Extent]:
        places = self._chunks(self.columns)[:, [START, STORED_BYTES]]
        return merged(places.tolist())

    def tables(self) -> Iterator[tuple[int, dict[str, Any]]]:
        source = self._source()
        fields = [self.footer.schema.fields[name] for name in self.columns]
        self._check_int96(source, fields)
        # Each part of a categorical would carry its whole dictionary, so those are read whole.
        changed = {*self.casts, *self.fill}
        whole = {
            field.name: self._read_whole(source, field)
            for field in fields
            if field.categorical and field.name not in changed
        }
        done = 0
        parted = [field for field in fields if field.name not in whole]
        for rows, part in self._even_parts(source, parted):
            part |= {name: column[done : done + rows] for name, column in whole.items()}
            part |= {name: self._converted(name, part[name]) for name in changed & part.keys()}
            done += rows
            if done > self.rows:
                break
            yield rows, part
        if done != self.rows:
            raise ValueError(f"it holds {done} rows, but the footer says {self.rows}")

    def _even_parts(
        self, source: "_ArrowFile", fields: Sequence[Field]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield parts of the size that records are best written in, whatever size is decoded."""
        size = self._rows_in(part_bytes(len(self.footer.leaves_of(self.columns))))
        for rows, part in self._parts(source, fields, in_bulk=True):
            step = rows if rows < 2 * size else size
            for at in range(0, rows, step):
                yield (
                    min(step, rows - at),
                    {name: one[at : at + step] for name, one in part.items()},
                )

    def _parts(
        self,
        source: "_ArrowFile",
        fields: Sequence[Field],
        *,
        in_bulk: bool = False,
        **options: Any,
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the rows in each part, and its columns.

        Text is decoded a few rows at a time. ``in_bulk``, such parts are joined if they prove
        small, and parts with no text are large.
        """
        names = [field.name for field in fields]
        size = self._part_rows(names, in_bulk=in_bulk)
        if not fields:
            yield from ((min(size, self.rows - at), {}) for at in range(0, self.rows, size))
            return
        enough = part_bytes(len(names)) // 2 if in_bulk else 0
        parts, held = [], 0
        for part in self._open(source, fields, **options).iter_batches(size, use_threads=False):
            parts.append(part)
            held += part.get_total_buffer_size()
            check_expansion(self.file.name, self.file.size, held)
            part.validate(full=True)
            if held >= enough:
                yield _joined(parts, names)
                parts, held = [], 0
        if parts:
            yield _joined(parts, names)

    def _part_rows(self, names: Sequence[str], *, in_bulk: bool) -> int:
        table = self._chunks(names)
        size = part_bytes(len(table))
        text_bytes = int(table[table[:, TYPE] >= _BYTE_ARRAY, PAGE_BYTES].sum())
        if not text_bytes:
            bulk = min(len(table) * _COLUMN_BYTES, _MOST_NUMBERS_BYTES) if in_bulk else 0
            return self._rows_in(max(size, bulk))
        # Through a dictionary, every row may repeat one value as large as all the pages.
        most = min(_MAX_TEXT_ROWS, expansion_limit(self.file.size) // text_bytes)
        return max(1, min(self._rows_in(size), most))

    def _rows_in(self, size: int) -> int:
        """Return about how many rows take this many bytes once decoded, and one at least."""
        return max(1, self.rows * size // (int(self.footer.decoded_bytes(self.columns)[0]) + 1))

    def _read_whole(self, source: "_ArrowFile", field: Field) -> Any:
        column = self._open(source, [field]).read(use_threads=False).column(0).combine_chunks()
        column.validate(full=True)
        if len(column) != self.rows:
            raise ValueError(f"it holds {len(column)} rows, but the footer says {self.rows}")
        return column

    def _source(self) -> "_ArrowFile":
        return _ArrowFile(*self.restricted(), len(self.columns))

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
        return widened(name, column, self.casts[name])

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


def _joined(parts: Sequence[Any], names: Sequence[str]) -> tuple[int, dict[str, Any]]:
    """Return the rows in some record batches, and their columns by name."""
    columns = parts[0].columns
    if len(parts) > 1:
        each = zip(*(part.columns for part in parts), strict=True)
        columns = list(map(arrow().concat_arrays, each))
    return sum(map(len, parts)), dict(zip(names, columns, strict=True))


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
    """A file for pyarrow to read. Small extents are loaded at once, and others a page at a time."""

    def __init__(self, file: File, extents: Sequence[Extent], columns: int) -> None:
        self.is_loaded = sum(length for _, length in extents) <= 4 * part_bytes(columns)
        self._file, self._position = file, 0
        loaded = extents if self.is_loaded else []
        self._starts = [start for start, _ in loaded]
        self._data = [memoryview(file.read(start, length)) for start, length in loaded]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1, /) -> Any:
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


class ParquetGroups(RowGroups):
    """The row groups of Parquet files."""

    def __init__(
        self,
        files: Sequence[File],
        footers: Sequence[Footer],
        types: Mapping[str, ColumnType],
        storage: Storage,
        fill: Mapping[str, Any],
    ) -> None:
        self._footers, self._columns = footers, tuple(types)
        self._fill = {name: value for name, value in fill.items() if name in types}
        sizes = [footer.decoded_bytes(self._columns) for footer in footers]
        super().__init__(files, types, [footer.rows for footer in footers], sizes, storage)

    def describe(self, group: int) -> RowGroup:
        which, number = self.place_of(group)
        footer = self._footers[which]
        fields = footer.schema.fields
        casts = {
            name: kind
            for name, kind in self._types.items()
            if fields[name].type.description != kind.description
            and (fields[name].type.description != "null" or name in self._fill)
        }
        own = footer.of_group(number)
        return RowGroup(
            self._files[which], self.plan, number, own, self._columns, casts, self._fill
        )

    def smallest_columns(self, names: Iterable[str], max_bytes: int) -> list[str]:
        """Return as many of these columns as fit, once decoded, in this many bytes."""
        sizes = {
            name: sum(int(footer.decoded_bytes([name]).sum()) for footer in self._footers)
            for name in sorted(names)
        }
        ordered = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[name] for name in ordered)
        return [name for name, total in zip(ordered, totals, strict=True) if total <= max_bytes]
