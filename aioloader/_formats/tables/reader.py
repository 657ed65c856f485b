"""Reading rows out of decoded row groups.

A row group is first read from its file in the cache, with a system call or two a row. Once that
has cost about as much as loading it would, it is made resident: mapped where a crash is harmless,
or else copied. Rows of all resident row groups are then gathered together by array operations.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices, edges_of, grouped
from aioloader._base.context import io_context
from aioloader._base.errors import DataError
from aioloader._base.mapping import Window
from aioloader._base.native import find_runs, gather_rows, run_of
from aioloader._base.work import maybe_yield
from aioloader._formats.tables.groups import RowGroups
from aioloader._formats.tables.records import Buffer, ColumnPlan, Segment, read_segments
from aioloader._storage.cache.decoded import DecodedReader
from aioloader._storage.local import fileset

_MAX_COPIED_BYTES = 160 << 20
_MAX_MAPPED_BYTES = 1 << 30
_MIN_MAP_BYTES = 512 << 10
"""Smaller entries are copied. A map must be checked for each batch, and a process has few."""
_MAX_ROW_BYTES = 4096
"""For larger rows, a system call costs little beside the copying."""
_LOADED_PER_READ = 16 << 10
"""The bytes that can be made resident in about the time that reading one row takes."""
_READS_PER_OPEN = 64
_MAX_DIRECTORY_BYTES = 8 << 20


class LoadedGroup(NamedTuple):
    """One row group's entry in the cache, as a memory map or a copy."""

    content: Bytes
    is_mapped: bool
    first_row: int
    segments: list[Segment]


class Segments(NamedTuple):
    """The resident segments, as arrays of one length, in the order of their rows."""

    first_row: Indices
    end_row: Indices
    table: Indices
    """The address of the segment's first record."""
    entry: Indices
    """The address of its row group's entry."""
    entry_bytes: Indices
    is_mapped: Indices
    plan: Indices
    group: Indices


class ResidentGroups:
    """The row groups in memory, seen as one array so that one call gathers rows from them all.

    It never changes, so threads read it with no lock.
    """

    def __init__(
        self, groups: dict[int, LoadedGroup], segments: Segments, plans: list[ColumnPlan]
    ) -> None:
        self.groups = groups
        """The oldest comes first."""
        self.segments, self.plans = segments, plans
        self.has_maps = bool(segments.is_mapped.any())
        self.address = int(segments.entry.min()) if groups else 0
        size = int((segments.entry + segments.entry_bytes).max(initial=0)) - self.address
        window = Window(self.address, size, groups, writable=False)
        self.memory: Bytes = np.asarray(window) if groups else np.zeros(0, np.uint8)
        """From the lowest entry to the end of the highest. The gaps must never be touched."""
        # The even runs are the rows before, between and after the segments.
        self._ends = np.stack([segments.first_row, segments.end_row], 1).reshape(-1)

    @classmethod
    def empty(cls) -> Self:
        return cls({}, Segments(*np.zeros((len(Segments._fields), 0), np.int64)), [])

    def locate(self, indices: Indices) -> tuple[Indices, Array]:
        """Return the segment that each row is in, and which rows are in none."""
        runs = find_runs(self._ends, indices)
        return runs >> 1, runs & 1 == 0

    def adding(self, new: Mapping[int, LoadedGroup], max_bytes: int) -> Self:
        """Return the set with these row groups added, less the oldest that leave no room."""
        kept: dict[int, LoadedGroup] = {}
        total = copied = 0
        older = (pair for pair in reversed(self.groups.items()) if pair[0] not in new)
        for group, loaded in itertools.chain(new.items(), older):
            total += len(loaded.content)
            copied += 0 if loaded.is_mapped else len(loaded.content)
            if group not in new and (total > max_bytes or copied > _MAX_COPIED_BYTES):
                break
            kept[group] = loaded
        plans = {plan: number for number, plan in enumerate(self.plans)}
        added = []  # Each item has the fields of `Segments`, for one segment.
        for group, (content, is_mapped, row, segments) in new.items():
            at = content.ctypes.data
            for rows, table, plan in segments:
                number = plans.setdefault(plan, len(plans))
                added.append(
                    (row, row + rows, at + table, at, len(content), is_mapped, number, group)
                )
                row += rows
        gone = [*new, *(self.groups.keys() - kept.keys())]
        staying = np.array(self.segments)[:, ~np.isin(self.segments.group, gone)]
        every = np.concatenate([staying, np.array(added, np.int64).T], axis=1)
        ordered = Segments(*every.take(every[0].argsort(kind="stable"), axis=1))
        # Plans that are no longer in use are dropped, and the rest numbered again.
        used = np.bincount(ordered.plan, minlength=len(plans)) > 0
        ordered = ordered._replace(plan=(used.cumsum() - 1)[ordered.plan])
        in_use = list(itertools.compress(plans, used))
        return type(self)(dict(reversed(kept.items())), ordered, in_use)


class BatchPart(NamedTuple):
    """Some rows of a batch, which all have one plan."""

    plan: ColumnPlan
    positions: Indices
    """Their places in the batch, in ascending order."""
    columns: list[Array | list[Any]]


class _StoredRows(NamedTuple):
    """Rows as they are stored: their records, and for each span its bytes in each row."""

    plan: ColumnPlan
    positions: Indices
    table: Array
    spans: list[list[Buffer | None]]


class _Directory(NamedTuple):
    """The segments of a row group that is read from its file, as arrays."""

    entry_bytes: int
    first_rows: Indices
    tables: Indices
    plan_numbers: Indices
    plans: list[ColumnPlan]


class RowReader:
    """Reads rows by their index in the dataset, blocking. Several threads may use it at once."""

    def __init__(self, groups: RowGroups, cache_bytes: int | None) -> None:
        self._groups, self._cache_bytes = groups, cache_bytes
        self._resident = ResidentGroups.empty()
        self._reads: dict[int, int] = {}
        """The reads from each row group's file since it was last resident."""
        self._directories: dict[int, _Directory] = {}
        self._directory_bytes = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._groups, self._cache_bytes)

    def read(self, indices: Indices) -> list[BatchPart]:
        """Return these rows, as one part for each plan."""
        resident = self._resident
        segments, absent = resident.locate(indices)
        if resident.has_maps:
            for group in self._stale(resident, segments[~absent] if absent.any() else segments):
                absent |= resident.segments.group.take(segments, mode="clip") == group
        if absent.any():
            present = np.flatnonzero(~absent)
            parts = [*self._gather(resident, indices[present], segments[present], present)]
            parts += self._read_absent(indices, np.flatnonzero(absent))
        else:
            parts = [*self._gather(resident, indices, segments, np.arange(len(indices)))]
        by_plan: dict[ColumnPlan, list[_StoredRows]] = {}
        for part in parts:
            by_plan.setdefault(part.plan, []).append(part)
        return [
            BatchPart(plan, positions, plan.decode(table, spans))
            for plan, positions, table, spans in map(_merged, by_plan.values())
        ]

    def _stale(self, resident: ResidentGroups, segments: Indices) -> list[int]:
        """Return the mapped row groups of these segments that were damaged or replaced since."""
        known = resident.segments
        used = np.bincount(segments, minlength=len(known.group)) * known.is_mapped > 0
        return [
            group
            for group in set(known.group[used].tolist())
            if not _may_map()
            or self._groups.entry(group).view() is not resident.groups[group].content
        ]

    def _gather(
        self, resident: ResidentGroups, indices: Indices, segments: Indices, positions: Indices
    ) -> Iterator[_StoredRows]:
        if not len(indices):
            return
        known, plans = resident.segments, resident.plans
        alike = [(0, slice(None))] if len(plans) == 1 else grouped(known.plan[segments])
        for number, rows in alike:
            plan, own = plans[number], segments[rows]
            width = plan.record.itemsize
            starts = (indices[rows] - known.first_row[own]) * width + known.table[own]
            records = np.empty((len(own), width), np.uint8)
            gather_rows(resident.memory, starts - resident.address, records)
            table, spans = records.reshape(-1).view(plan.record), []
            for span in range(plan.spans):
                starts, lengths = table["spans"][:, span].T
                outside = _outside(starts, lengths, known.entry_bytes[own])
                if outside.any():
                    raise self._damaged(int(known.group[own[outside.argmax()]]))
                starts = starts + (known.entry[own] - resident.address)
                spans.append(_with_nulls(fileset.slices(resident.memory, starts, lengths), lengths))
            yield _StoredRows(plan, positions[rows], table, spans)

    def _read_absent(self, indices: Indices, positions: Indices) -> list[_StoredRows]:
        """Read rows whose row groups are not resident, and make those resident that are due."""
        groups = self._groups
        parts: list[_StoredRows] = []
        loaded: dict[int, LoadedGroup] = {}
        waiting: list[Indices] = []
        room = min(self._max_bytes(), _MAX_COPIED_BYTES)
        for group, rows in grouped(groups.group_of(indices[positions])):
            own = positions[rows]
            with groups.entry(group).opened() as file:
                if self._is_due(group, file.size, len(own)) and (file.size <= room or not loaded):
                    loaded[group], room = self._load(group, file), room - file.size
                    waiting.append(own)
                else:
                    inner = indices[own] - groups.first_rows[group]
                    parts += self._read_file(group, file, inner, own)
            maybe_yield()
        if loaded:
            resident = self._resident = self._resident.adding(loaded, self._max_bytes())
            own = np.sort(np.concatenate(waiting))
            parts += self._gather(resident, indices[own], resident.locate(indices[own])[0], own)
        return parts

    def _read_file(
        self, group: int, file: DecodedReader, rows: Indices, positions: Indices
    ) -> Iterator[_StoredRows]:
        _, first_rows, tables, kinds, plans = self._directory(group, file)
        numbers = run_of(first_rows, rows)
        for kind, own in [(0, slice(None))] if len(plans) == 1 else grouped(kinds[numbers]):
            plan = plans[kind]
            width = plan.record.itemsize
            starts = tables[numbers[own]] + (rows[own] - first_rows[numbers[own]]) * width
            records = bytearray().join(_read_ranges(file, starts, np.full(len(starts), width)))
            table, spans = np.frombuffer(records, plan.record), []
            for span in range(plan.spans):
                starts, lengths = table["spans"][:, span].T
                if _outside(starts, lengths, file.size).any():
                    raise self._damaged(group)
                found = _read_ranges(file, starts, np.maximum(lengths, 0))
                spans.append(_with_nulls(found, lengths))
            yield _StoredRows(plan, positions[own], table, spans)

    def _directory(self, group: int, file: DecodedReader) -> _Directory:
        """Return a row group's segments. A large one has thousands, so they are remembered."""
        known = self._directories.get(group)
        # An entry that was evicted may have been written again with other segments.
        if known is not None and known.entry_bytes == file.size:
            return known
        segments = self._segments(group, lambda at, n: file.read([at], [n])[0], file.size)
        plans: dict[ColumnPlan, int] = {}
        kinds = np.array([plans.setdefault(segment.plan, len(plans)) for segment in segments])
        first_rows = edges_of([segment.rows for segment in segments])
        tables = np.array([segment.table for segment in segments])
        if self._directory_bytes > _MAX_DIRECTORY_BYTES:
            self._directories, self._directory_bytes = {}, 0
        self._directory_bytes += 3 * tables.nbytes + 1024  # The objects take room too.
        found = self._directories[group] = _Directory(
            file.size, first_rows, tables, kinds, [*plans]
        )
        return found

    def _is_due(self, group: int, size: int, rows: int) -> bool:
        """Count some reads from a row group's file, and tell whether to make it resident."""
        total = int(self._groups.rows[group])
        reads = self._reads.pop(group, 0) + rows + _READS_PER_OPEN
        largest = min(self._max_bytes() // 2, max(total * _MAX_ROW_BYTES, _MIN_MAP_BYTES))
        # Whoever reads a whole row group at once will not be back for more.
        if size > largest or rows >= total:
            return False
        if reads * _LOADED_PER_READ < size:
            self._reads[group] = reads
            return False
        return True

    def _load(self, group: int, file: DecodedReader) -> LoadedGroup:
        is_mapped = file.size >= _MIN_MAP_BYTES and _may_map()
        if is_mapped:
            content = self._groups.entry(group).view()
        else:
            content = np.frombuffer(file.read([0], [file.size])[0], np.uint8)
        segments = self._segments(group, lambda at, n: content[at : at + n].tobytes(), len(content))
        return LoadedGroup(content, is_mapped, int(self._groups.first_rows[group]), segments)

    def _segments(self, group: int, read: Callable[[int, int], bytes], size: int) -> list[Segment]:
        try:
            return read_segments(read, size, int(self._groups.rows[group]))
        except (ValueError, TypeError, IndexError):
            raise self._damaged(group) from None

    def _max_bytes(self) -> int:
        if not _may_map():
            return _MAX_COPIED_BYTES
        # A mapped entry keeps its room on the disk after the cache has evicted it.
        return min(_MAX_MAPPED_BYTES, self._cache_bytes or _MAX_MAPPED_BYTES)

    def _damaged(self, group: int) -> DataError:
        where = self._groups.describe(group).where
        return DataError(f"The decoded copy of {where} is damaged. Empty the cache.")


def _may_map() -> bool:
    return fileset.CAN_MAP and io_context().mmap_allowed


def _outside(starts: Indices, lengths: Indices, size: Indices | int) -> Array:
    return (starts < 0) | (lengths < -1) | (starts > size - np.maximum(lengths, 0))


def _with_nulls(found: list[Any], lengths: Indices) -> list[Buffer | None]:
    for row in np.flatnonzero(lengths < 0).tolist():
        found[row] = None
    return found


def _read_ranges(file: DecodedReader, starts: Indices, lengths: Indices) -> list[bytes]:
    """Read ranges that are in any order."""
    order = starts.argsort(kind="stable")
    found = file.read(starts[order].tolist(), lengths[order].tolist())
    return [found[at] for at in order.argsort().tolist()]


def _merged(parts: list[_StoredRows]) -> _StoredRows:
    """Join parts of one plan, with their rows in the order of the batch."""
    if len(parts) == 1:
        return parts[0]
    plan = parts[0].plan
    positions = np.concatenate([part.positions for part in parts])
    order = positions.argsort()
    # NumPy would compare the dtypes, and copy the records, field by field.
    records = np.concatenate([part.table.view(np.uint8) for part in parts])
    table = records.reshape(len(order), -1)[order].reshape(-1).view(plan.record)
    joined = [[one for part in parts for one in part.spans[n]] for n in range(plan.spans)]
    places = order.tolist()
    return _StoredRows(
        plan, positions[order], table, [[span[at] for at in places] for span in joined]
    )
