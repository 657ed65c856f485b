"""Random access to the rows of Parquet files."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.deferred import to_thread
from aioloader._base.errors import DataError
from aioloader._base.layout import Layout, window_for
from aioloader._base.progress import maybe_yield
from aioloader._base.tasks import hold_all
from aioloader._formats.common import (
    check_columns,
    check_expansion,
    check_window,
    edges_of,
    in_order_met,
    map_concurrently,
    row_in_file,
    run_of,
)
from aioloader._formats.parquet.arrow import arrow
from aioloader._formats.parquet.decode import RowGroup
from aioloader._formats.parquet.footer import Chunk, Footer, read_footer
from aioloader._formats.parquet.records import VERSION, Plan, Records, Stored
from aioloader._formats.parquet.values import split
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

_ENOUGH_GROUPS = 8
_ENOUGH_ROWS = 32_768


class ParquetSource:
    """A ``Source`` whose blocks are row groups. Unpickling it does not load pyarrow."""

    layout: Layout

    def __init__(self, files: Files, columns: Sequence[str] | None, storage: Storage) -> None:
        self._pattern, self._wanted, self._storage = files, columns, storage

    def __getstate__(self) -> dict[str, Any]:
        # Another loader's thread may add to these while they are being pickled.
        return {**vars(self), "_copies": {}, "_records": {}}

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        typed = self._typed_by.items()
        return {name: footer.dtypes[name] for name, footer in typed if name in footer.dtypes}

    @property
    def schema(self) -> Mapping[str, str]:
        return {name: footer.types[name] for name, footer in self._typed_by.items()}

    @property
    def files(self) -> Sequence[File]:
        return self._files

    @property
    def names(self) -> Sequence[str]:
        return [file.name for file in self._files]

    async def open(self) -> None:
        await to_thread.run_sync(arrow)
        files = await self._storage.find(self._pattern)
        await to_thread.run_sync(self._adopt, files, await map_concurrently(read_footer, files))

    def select(self, columns: Sequence[str]) -> Self:
        twin = type(self)(self._pattern, columns, self._storage)
        twin._adopt(self._files, self._footers)
        twin.layout = self.layout
        return twin

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        groups = in_order_met(run_of(self._first_rows, indices)) if self._columns else []
        return hold_all([self._decoded(group).hold() for group in groups])

    def read(self, indices: Indices) -> list[dict[str, Any]]:
        samples: list[dict[str, Any]] = [{} for _ in indices]
        for plan, positions, stored in self._by_plan(indices):
            columns = [
                split(values.copy()) if isinstance(values, np.ndarray) else values
                for values in stored.columns(plan)
            ]
            for position, *values in zip(positions, *columns, strict=True):
                samples[position] = dict(zip(self._columns, values, strict=True))
        return samples

    def gather(self, indices: Indices, allocate: Allocate) -> dict[str, Any] | None:
        parts = self._by_plan(indices)
        if len(parts) != 1 or not all(column.dtype or column.text for column in parts[0][0]):
            return None
        ((plan, positions, stored),) = parts
        places, batch = np.array(positions), dict[str, Any]()
        for column, values in zip(plan, stored.columns(plan), strict=True):
            if column.dtype:
                batch[column.name] = allocate((len(places), *column.shape), np.dtype(column.dtype))
                batch[column.name][places] = values
            else:
                batch[column.name] = [values[at] for at in places.argsort().tolist()]
        return batch

    def locate(self, index: int) -> str:
        number, row = row_in_file(self.layout, index)
        return f"row {row} of {self._files[number].name}"

    def _adopt(self, files: Sequence[File], footers: Sequence[Footer]) -> None:
        self._files, self._footers = files, footers
        self._columns = tuple(footers[0].types if self._wanted is None else self._wanted)
        self._copies: dict[int, DecodedEntry] = {}
        self._records: dict[int, Records] = {}
        sizes = np.concatenate([self._check(*pair) for pair in zip(files, footers, strict=True)])
        self._typed_by = {column: self._agreed_footer(column) for column in self._columns}
        rows = np.concatenate([footer.rows for footer in footers])
        self._first_rows = edges_of(rows)
        self._first_groups = edges_of([len(footer.rows) for footer in footers])
        file_rows = np.diff(self._first_rows[self._first_groups])
        self.layout = Layout(
            file_rows,
            rows,
            _window(rows, sizes),
            costly=True,
            block_bytes=-(-int(sizes.sum()) // max(len(sizes), 1)),
            cache_bytes=self._storage.cache_bytes,
        )
        check_window(self._storage, self.layout, sizes, files[0])

    def _check(self, file: File, footer: Footer) -> Indices:
        """Check that a file has the columns, and return about how large each row group decodes."""
        first, expected = self._files[0].name, self._footers[0].types
        if self._wanted is not None:
            check_columns(self._columns, footer.types, file.name)
        elif footer.types.keys() != expected.keys():
            raise DataError(
                f"{file.name} has the columns {list(footer.types)}, but {first} has "
                f"{list(expected)}. Name those that they share in columns=."
            )
        sizes: Indices = footer.chunks_of(self._columns)[:, :, -1].sum(axis=1)
        check_expansion(file.name, file.size, int(sizes.max(initial=0)))
        return sizes

    def _agreed_footer(self, column: str) -> Footer:
        """Return the first footer that gives a column a type, having compared the others."""
        types = [footer.types[column] for footer in self._footers]
        # A writer that infers types gives "null" to a column with no value in its file.
        first = next((number for number, kind in enumerate(types) if kind != "null"), 0)
        for file, kind in zip(self._files, types, strict=True):
            if kind not in ("null", types[first]):
                raise DataError(
                    f"Column {column!r} is {kind} in {file.name}, "
                    f"but {types[first]} in {self._files[first].name}."
                )
        return self._footers[first]

    def _group(self, group: int) -> RowGroup:
        which = int(run_of(self._first_groups, np.array([group]))[0])
        footer, number = self._footers[which], group - int(self._first_groups[which])
        chunks = tuple(map(Chunk._make, footer.chunks_of(self._columns, number).tolist()))
        rows = int(footer.rows[number])
        return RowGroup(self._files[which], footer.start, number, rows, self._columns, chunks)

    def _decoded(self, group: int) -> DecodedEntry:
        if group not in self._copies:
            found = self._group(group)
            columns = hashlib.sha256(ascii(self._columns).encode()).hexdigest()
            tag = f"records {VERSION} of row group {found.number}, columns {columns}"
            self._copies[group] = self._storage.derived(found.file, tag, found.write)
        return self._copies[group]

    def _reader(self, group: int) -> Records:
        if group not in self._records:
            found = self._group(group)
            self._records[group] = Records(self._decoded(group), found.rows, found.where)
        return self._records[group]

    def _by_plan(self, indices: Indices) -> list[tuple[Plan, list[int], Stored]]:
        """Read these rows, in runs of one plan, each with its positions in the batch."""
        if not self._columns:
            return []
        order = indices.argsort()
        groups = run_of(self._first_rows, indices[order])
        rows, positions = (indices[order] - self._first_rows[groups]).tolist(), order.tolist()
        parts: list[tuple[Plan, list[int], Stored]] = []
        end = 0
        for group, count in Counter(groups.tolist()).items():
            records, start, end = self._reader(group), end, end + count
            if not parts or parts[-1][0] != records.plan:
                parts.append((records.plan, [], Stored([], [])))
            parts[-1][1].extend(positions[start:end])
            records.take(rows[start:end], parts[-1][2])
            maybe_yield()
        return parts


def _window(rows: Indices, sizes: Indices) -> int:
    """Each row group that a batch touches costs a few reads, so mix no more than is enough."""
    enough = max(_ENOUGH_GROUPS, _ENOUGH_ROWS * len(rows) // max(int(rows.sum()), 1))
    return min(window_for(int(sizes.sum()), len(rows)), enough)
