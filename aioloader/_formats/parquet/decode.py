"""Downloading the chosen columns of one row group, and writing them as records."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from aioloader._base.arrays import Array
from aioloader._base.yielding import GilYielder
from aioloader._formats.common import check_expansion, expansion_limit, map_concurrently
from aioloader._formats.parquet.arrow import arrow, blaming, is_text
from aioloader._formats.parquet.footer import TAIL_BYTES, Chunk, parse_metadata
from aioloader._formats.parquet.records import Column, write_records
from aioloader._formats.parquet.values import as_array, as_values
from aioloader._storage.cancellation import run_leashed
from aioloader._storage.protocol import File

_PART_BYTES = 1 << 20
_MAX_PART_ROWS = 1024
"""Small parts keep each hold on the GIL short, and stop a bomb before it has grown far."""


@dataclass(frozen=True)
class RowGroup:
    file: File
    footer_start: int
    number: int
    rows: int
    columns: tuple[str, ...]
    chunks: tuple[Chunk, ...]

    @property
    def where(self) -> str:
        return f"row group {self.number} of {self.file.name}"

    def write(self, output: BinaryIO) -> None:
        """Decode on this thread alone: pyarrow's pools would not survive a fork."""
        with blaming(self.where):
            parts = self._read()
            plan = tuple(_plan(name, [part[name] for part in parts]) for name in self.columns)
        write_records(output, plan, self._convert(parts, plan))

    def _read(self) -> list[Any]:
        # The range that opening has read, so it is in the cache.
        tail = max(0, min(self.footer_start, self.file.size - TAIL_BYTES))
        footer = self.file.read(tail, self.file.size - tail)[self.footer_start - tail :]
        reader = arrow().parquet.ParquetFile(
            _Fetched(self.file, _fetch(self.file, _merged(self.chunks))),
            metadata=_metadata(footer),
            pre_buffer=False,
            page_checksum_verification=True,
        )
        rows = self._part_rows()
        parts, size = [], 0
        for part in reader.iter_batches(rows, [self.number], self.columns, use_threads=False):
            size += part.get_total_buffer_size()
            check_expansion(self.file.name, self.file.size, size)
            part.validate(full=True)
            parts.append(part)
        if (found := sum(map(len, parts))) != self.rows:
            raise ValueError(f"it holds {found} rows, but the footer says {self.rows}")
        return parts

    def _part_rows(self) -> int:
        usual = self.rows * _PART_BYTES // (sum(c.decoded_bytes for c in self.chunks) + 1)
        # Through a dictionary, every row may repeat one value as large as all the pages.
        safe = expansion_limit(self.file.size) // (sum(c.page_bytes for c in self.chunks) + 1)
        return max(1, min(usual, safe, _MAX_PART_ROWS))

    def _convert(self, parts: list[Any], plan: Sequence[Column]) -> Iterator[tuple[int, list[Any]]]:
        parts.reverse()
        turns = GilYielder()
        while parts:
            turns.maybe_yield()
            part = parts.pop()  # So that its memory is freed as the records grow.
            with blaming(self.where):
                columns = [(as_array if c.dtype else as_values)(part[c.name]) for c in plan]
            turns.maybe_yield()
            yield len(part), columns


def _plan(name: str, parts: list[Any]) -> Column:
    first: Array | None = as_array(parts[0])
    if first is None:
        text = is_text(parts[0].type) and not any(part.null_count for part in parts)
        return Column(name, None, text=text)
    for array in map(as_array, parts[1:]):
        if array is None or array.shape[1:] != first.shape[1:]:
            return Column(name, None)
    return Column(name, first.dtype.str, first.shape[1:])


_metadata = functools.lru_cache(4)(parse_metadata)


def _merged(chunks: Sequence[Chunk]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end, *_ in sorted(chunks):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _fetch(file: File, ranges: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
    exact = file.restricted([(start, end - start) for start, end in ranges])

    async def fetch(span: tuple[int, int]) -> tuple[int, bytes]:
        return span[0], await exact.aread(span[0], span[1] - span[0])

    if file.remote:
        return run_leashed(map_concurrently, fetch, ranges)
    return [(start, file.read(start, end - start)) for start, end in ranges]


class _Fetched(io.RawIOBase):
    """A file for pyarrow, which finds the ranges that it needs already here."""

    def __init__(self, file: File, chunks: Sequence[tuple[int, bytes]]) -> None:
        self._file, self._chunks, self._position = file, chunks, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = self._file.size - self._position
        start, size = self._position, left if size < 0 else min(size, left)
        self._position += size
        for first, data in self._chunks:
            if first <= start <= first + len(data) - size:
                return data[start - first : start - first + size]
        return self._file.read(start, size)
