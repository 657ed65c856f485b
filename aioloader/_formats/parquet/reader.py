"""Reading rows out of decoded row groups.

A row group is first read from its file in the cache, with a system call or two a row. Once that
has cost about as much as loading it would, it is made resident: mapped where a crash is harmless,
or else copied. Rows of all resident row groups are then gathered together by array operations.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._base.context import io_context
from aioloader._base.errors import DataError
from aioloader._base.gather import gather_rows
from aioloader._base.mapping import Window
from aioloader._base.progress import maybe_yield
from aioloader._formats.common import edges_of, grouped, run_of
from aioloader._formats.parquet.groups import RowGroups
from aioloader._formats.parquet.records import Buffer, Plan, Segment, read_segments
from aioloader._storage.cache.decoded import Reader
from aioloader._storage.local import mapped

_MAX_MAPPED_BYTES = 1 << 30
_MAX_COPIED_BYTES = 160 << 20
_MIN_MAP_BYTES = 128 << 10
"""Smaller entries are copied, which also keeps the number of maps under the system's limit."""
_MAX_ROW_BYTES = 4096
"""For larger rows, a system call costs little beside the copying."""
_LOADED_PER_READ = 16 << 10
"""The bytes that can be made resident in about the time that reading one row takes."""
_READS_PER_OPEN = 64

_FIRST_ROW, _END_ROW, _TABLE, _ENTRY, _ENTRY_BYTES, _PLAN, _GROUP = range(7)


class Rows(NamedTuple):
    """Some rows of a batch, which all have one plan."""

    plan: Plan
    positions: Indices
    """Their places in the batch, in ascending order."""
    columns: list[Array | list[Any]]


class _Stored(NamedTuple):
    """Rows as they are stored: their records, and for each span its bytes in each row."""

    plan: Plan
    positions: Indices
    table: Array
    spans: list[list[Buffer | None]]


@dataclass(frozen=True)
class _Resident:
    """The resident row groups. It never changes, so threads read it with no lock."""

    entries: dict[int, Bytes] = dataclasses.field(default_factory=dict)
    """Each one's bytes, the oldest first."""
    segments: Indices = dataclasses.field(default_factory=lambda: np.zeros((7, 0), np.int64))
    """A column for each segment, in the order of their rows. Its offsets are addresses."""
    plans: dict[Plan, int] = dataclasses.field(default_factory=dict)
    memory: Bytes = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint8))
    """From the lowest entry to the end of the highest. The gaps must never be touched."""
    address: int = 0


class RowReader:
    """Reads rows by their index in the dataset, blocking. Several threads may use it at once."""

    def __init__(self, groups: RowGroups, cache_bytes: int | None) -> None:
        self._groups, self._cache_bytes = groups, cache_bytes
        self._resident = _Resident()
        self._reads: dict[int, int] = {}
        """The reads from each row group's file since it was last resident."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._groups, self._cache_bytes)

    def read(self, indices: Indices) -> list[Rows]:
        """Return these rows, as one part for each plan."""
        resident, parts = self._resident, list[_Stored]()
        segments, absent = _locate(resident, indices)
        if resident.entries:
            self._mark_stale(resident, segments, absent)
        if not absent.any():
            parts += self._gather(resident, indices, segments, np.arange(len(indices)))
        else:
            present = np.flatnonzero(~absent)
            parts += self._gather(resident, indices[present], segments[present], present)
            parts += self._read_absent(indices, np.flatnonzero(absent))
        by_plan: dict[Plan, list[_Stored]] = {}
        for part in parts:
            by_plan.setdefault(part.plan, []).append(part)
        merged = map(_merged, by_plan.values())
        return [Rows(one.plan, one.positions, one.plan.decode(*one[2:])) for one in merged]

    def _mark_stale(self, resident: _Resident, segments: Indices, absent: Array) -> None:
        """Mark as absent the rows of mapped entries that have since been damaged or replaced."""
        if not _may_map():
            return
        known = resident.segments
        used = np.flatnonzero(np.bincount(segments[~absent] if absent.any() else segments))
        for group in set(known[_GROUP][used[known[_ENTRY_BYTES][used] >= _MIN_MAP_BYTES]].tolist()):
            if self._groups.entry(group).view() is not resident.entries[group]:
                absent |= known[_GROUP][segments] == group

    def _gather(
        self, resident: _Resident, indices: Indices, segments: Indices, positions: Indices
    ) -> Iterator[_Stored]:
        if not len(indices):
            return
        known, plans = resident.segments, list(resident.plans)
        alike = [(0, slice(None))] if len(plans) == 1 else grouped(known[_PLAN][segments])
        for number, rows in alike:
            plan, own = plans[number], segments[rows]
            width = plan.record.itemsize
            starts = (indices[rows] - known[_FIRST_ROW][own]) * width + known[_TABLE][own]
            records = np.empty((len(own), width), np.uint8)
            gather_rows(resident.memory, starts - resident.address, records)
            table, spans = records.reshape(-1).view(plan.record), []
            for span in range(plan.spans):
                starts, lengths = table["spans"][:, span].T
                if (outside := _outside(starts, lengths, known[_ENTRY_BYTES][own])).any():
                    raise self._damaged(int(known[_GROUP][own[outside.argmax()]]))
                starts = starts + (known[_ENTRY][own] - resident.address)
                spans.append(_with_nulls(mapped.slices(resident.memory, starts, lengths), lengths))
            yield _Stored(plan, positions[rows], table, spans)

    def _read_absent(self, indices: Indices, positions: Indices) -> list[_Stored]:
        """Read rows whose row groups are not resident, and make those resident that are due."""
        groups, parts = self._groups, list[_Stored]()
        loaded: dict[int, tuple[Bytes, list[Segment]]] = {}
        waiting: list[Indices] = []
        room = self._budget()
        for group, rows in grouped(run_of(groups.first_rows, indices[positions])):
            own = positions[rows]
            with groups.entry(group).opened() as file:
                if file.size <= room and self._is_due(group, file.size, len(own)):
                    loaded[group], room = self._load(group, file), room - file.size
                    waiting.append(own)
                else:
                    inner = indices[own] - groups.first_rows[group]
                    parts += self._read_file(group, file, inner, own)
            maybe_yield()
        if loaded:
            resident = self._resident = self._with(self._resident, loaded)
            own = np.sort(np.concatenate(waiting))
            parts += self._gather(resident, indices[own], _locate(resident, indices[own])[0], own)
        return parts

    def _load(self, group: int, file: Reader) -> tuple[Bytes, list[Segment]]:
        if _is_mapped(file.size):
            entry = self._groups.entry(group).view()
        else:
            entry = np.frombuffer(file.read([0], [file.size])[0], np.uint8)
        return entry, self._segments(group, lambda at, n: entry[at : at + n].tobytes(), len(entry))

    def _segments(self, group: int, read: Callable[[int, int], bytes], size: int) -> list[Segment]:
        try:
            return read_segments(read, size, int(self._groups.rows[group]))
        except (ValueError, TypeError, IndexError):
            raise self._damaged(group) from None

    def _read_file(
        self, group: int, file: Reader, rows: Indices, positions: Indices
    ) -> Iterator[_Stored]:
        segments = self._segments(group, lambda at, n: file.read([at], [n])[0], file.size)
        first_rows = edges_of([segment.rows for segment in segments])
        numbers, plans = run_of(first_rows, rows), dict[Plan, int]()
        kinds = np.array([plans.setdefault(segment.plan, len(plans)) for segment in segments])
        tables = np.array([segment.table for segment in segments])
        for kind, own in grouped(kinds[numbers]):
            plan = list(plans)[kind]
            width = plan.record.itemsize
            starts = tables[numbers[own]] + (rows[own] - first_rows[numbers[own]]) * width
            records = bytearray().join(_read_ranges(file, starts, np.full(len(own), width)))
            table, spans = np.frombuffer(records, plan.record), []
            for span in range(plan.spans):
                starts, lengths = table["spans"][:, span].T
                if _outside(starts, lengths, file.size).any():
                    raise self._damaged(group)
                found = _read_ranges(file, starts, np.maximum(lengths, 0))
                spans.append(_with_nulls(found, lengths))
            yield _Stored(plan, positions[own], table, spans)

    def _is_due(self, group: int, size: int, rows: int) -> bool:
        """Count some reads from a row group's file, and tell whether to make it resident."""
        total = int(self._groups.rows[group])
        reads = self._reads.pop(group, 0) + rows + _READS_PER_OPEN
        # Whoever reads a whole row group at once will not be back for more.
        if (
            size > min(self._budget() // 2, max(total * _MAX_ROW_BYTES, _MIN_MAP_BYTES))
            or rows >= total
        ):
            return False
        if reads * _LOADED_PER_READ < size:
            self._reads[group] = reads
        return group not in self._reads

    def _budget(self) -> int:
        if not _may_map():
            return _MAX_COPIED_BYTES
        # A mapped entry keeps its room on the disk after the cache has evicted it.
        return min(_MAX_MAPPED_BYTES, self._cache_bytes or _MAX_MAPPED_BYTES)

    def _with(self, old: _Resident, loaded: dict[int, tuple[Bytes, list[Segment]]]) -> _Resident:
        """Return the resident row groups with these added, less the oldest that leave no room."""
        plans, added = dict(old.plans), []
        for group, (entry, segments) in loaded.items():
            row, address = int(self._groups.first_rows[group]), entry.ctypes.data
            for rows, table, plan in segments:
                number = plans.setdefault(plan, len(plans))
                added.append((row, row + rows, address + table, address, len(entry), number, group))
                row += rows
        kept, total, copied = dict[int, Bytes](), 0, 0
        budget = self._budget()
        new = {group: entry for group, (entry, _) in loaded.items()}
        for group, entry in itertools.chain(new.items(), reversed(old.entries.items())):
            total += len(entry)
            copied += 0 if _is_mapped(len(entry)) else len(entry)
            if group not in new and (total > budget or copied > _MAX_COPIED_BYTES):
                break
            kept.setdefault(group, entry)
        stay = np.isin(old.segments[_GROUP], list(kept.keys() - new.keys()))
        known = np.concatenate([old.segments[:, stay], np.array(added, np.int64).T], axis=1)
        known = np.ascontiguousarray(known[:, known[_FIRST_ROW].argsort(kind="stable")])
        used, known[_PLAN] = np.unique(known[_PLAN], return_inverse=True)
        every = list(plans)
        plans = {every[number]: place for place, number in enumerate(used.tolist())}
        entries = dict(reversed(kept.items()))
        low, high = int(known[_ENTRY].min()), int((known[_ENTRY] + known[_ENTRY_BYTES]).max())
        memory = np.asarray(Window(low, high - low, entries, writable=False))
        return _Resident(entries, known, plans, memory, low)

    def _damaged(self, group: int) -> DataError:
        where = self._groups.describe(group).where
        return DataError(f"The decoded copy of {where} is damaged. Empty the cache.")


def _may_map() -> bool:
    return mapped.AVAILABLE and io_context().mmap_allowed


def _is_mapped(size: int) -> bool:
    return size >= _MIN_MAP_BYTES and _may_map()


def _locate(resident: _Resident, indices: Indices) -> tuple[Indices, Array]:
    """Return the resident segment that each row is in, and which rows are in none."""
    if not resident.entries:
        return indices, np.ones(len(indices), bool)
    segments = resident.segments[_FIRST_ROW].searchsorted(indices, "right") - 1
    return segments, (segments < 0) | (indices >= resident.segments[_END_ROW][segments])


def _outside(starts: Indices, lengths: Indices, size: Indices | int) -> Array:
    return (starts < 0) | (lengths < -1) | (starts > size - np.maximum(lengths, 0))


def _with_nulls(found: list[Any], lengths: Indices) -> list[Buffer | None]:
    for row in np.flatnonzero(lengths < 0).tolist():
        found[row] = None
    return found


def _read_ranges(file: Reader, starts: Indices, lengths: Indices) -> list[bytes]:
    """Read ranges that are in any order."""
    order = starts.argsort(kind="stable")
    found = file.read(starts[order].tolist(), lengths[order].tolist())
    return [found[at] for at in order.argsort().tolist()]


def _merged(parts: list[_Stored]) -> _Stored:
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
    return _Stored(plan, positions[order], table, [[span[at] for at in places] for span in joined])
