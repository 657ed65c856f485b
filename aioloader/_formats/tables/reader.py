"""Reading rows out of decoded row groups.

Local row groups are decoded straight into this process's memory where that is all they need: if
the whole set fits there, or if they are read in order and the cache could not keep them for the
next epoch.

Any other is decoded into the cache, and first read from its file there, with a system call or two
a row. Once that has cost about as much as loading it would, it is mapped or copied. Rows of all the
row groups in memory are gathered together by array operations.
"""

import contextlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Array, Bytes, Indices, edges_of, grouped
from aioloader._base.context import current_workers, io_context
from aioloader._base.errors import AioloaderError, DataError, StorageFailure
from aioloader._base.mapping import Window
from aioloader._base.native import find_runs, gather_rows, run_of
from aioloader._base.processes import delaying_exit, fork_safe
from aioloader._base.work import busy_threads, maybe_yield
from aioloader._formats.tables.records import (
    Directory,
    Ranges,
    Span,
    StoredRows,
    pieces_of,
    read_directory,
)
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.api import DEFAULT_BYTES
from aioloader._storage.cache.decoded import DecodedReader
from aioloader._storage.local import fileset
from aioloader._storage.scheduler import current_scheduler

if TYPE_CHECKING:
    from aioloader._formats.tables.node import RowGroups

_MAX_KEPT_BYTES = 256 << 20
"""The memory that a process has, in all, for sets that it keeps whole."""
_MAX_COPIED_BYTES = 160 << 20
"""The memory that any other set has for the row groups that it has used last."""
_MAX_CACHED_BYTES = DEFAULT_BYTES
"""Rows in order are worth caching only if the first are still there when the last are read."""
_MAX_MAPPED_BYTES = 1 << 30
_MIN_MAP_BYTES = 512 << 10
"""Smaller entries are copied. A map must be checked for each batch, and a process has few."""
_MAX_ROW_BYTES = 4096
"""For larger rows, a system call costs little beside the copying."""
_LOADED_PER_READ = 16 << 10
"""The bytes that can be made resident in about the time that reading one row takes."""
_READS_PER_OPEN = 64
_MAX_DIRECTORY_BYTES = 8 << 20
_ROWS_IN_ORDER = 32
"""Fewer rows may ascend by chance."""
_WIDEST_STEP = 256
"""The furthest apart that rows in order may lie on average. Each rank takes only some."""
_DECODERS = 8
_EXIT_SECONDS = 30.0


class LoadedGroup(NamedTuple):
    """One row group's records in memory."""

    content: Bytes
    is_mapped: bool
    flags: frozenset[int]
    segments: Indices
    """A row for each segment, with the fields of ``Segments``."""


class Segments(NamedTuple):
    """The resident segments, as arrays of one length, in the order of their rows."""

    first_row: Indices
    end_row: Indices
    origin: Indices
    """The address that the record of the set's first row would have, if the table went so far."""
    entry: Indices
    """The address of its row group's entry."""
    entry_bytes: Indices
    is_mapped: Indices
    group: Indices


class ResidentGroups:
    """The row groups in memory, seen as one array so that one call gathers rows from them all.

    It never changes, so threads read it with no lock.
    """

    def __init__(self, groups: dict[int, LoadedGroup]) -> None:
        self.groups = groups
        tables = [groups[number].segments for number in sorted(groups)]
        every = np.concatenate([np.zeros((0, len(Segments._fields)), np.int64), *tables])
        segments = self.segments = Segments(*np.ascontiguousarray(every.T))
        self.flags = frozenset[int]().union(*{one.flags for one in groups.values()})
        self.has_maps = bool(segments.is_mapped.any())
        address = int(segments.entry.min()) if groups else 0
        size = int((segments.entry + segments.entry_bytes).max(initial=0)) - address
        window = Window(address, size, groups, writable=False)
        self.memory: Bytes = np.asarray(window) if groups else np.zeros(0, np.uint8)
        """From the lowest entry to the end of the highest. The gaps must never be touched."""
        segments.origin[...] -= address
        segments.entry[...] -= address
        self.ends = every[:, :2].reshape(-1)
        """Where runs of rows end. The even runs lie before, between and after the segments."""
        self.rows = int((segments.end_row - segments.first_row).sum())

    def locate(self, indices: Indices) -> tuple[Indices, Array]:
        """Return the segment that each row is in, and which rows are in none."""
        runs = find_runs(self.ends, indices)
        return runs >> 1, runs & 1 == 0


class _FileGroup(NamedTuple):
    """The segments of a row group that is read from its file."""

    entry_bytes: int
    first_rows: Indices
    tables: Indices
    flags: frozenset[int]


class _Part(NamedTuple):
    positions: Indices
    """The places of its rows among all that are read."""
    rows: StoredRows


class _Budget:
    """Counts the memory that the sets which are kept whole have claimed in this process."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def claim(self, owner: object, size: int) -> bool:
        """Raise what an object has until it is gone to this size, if there is room."""
        with self._lock:
            own = self._claims.get(owner, 0)
            if size > own and sum(self._claims.values()) - own + size > _MAX_KEPT_BYTES:
                return False
            self._claims[owner] = max(size, own)
            return True


_BUDGET = _Budget()


class RowReader:
    """Reads rows by their index in the dataset. Several threads and loops may use it at once."""

    def __init__(self, groups: "RowGroups") -> None:
        self._groups, self._plan = groups, groups.plan
        if self._plan.spans:
            sizes = groups.sizes + groups.rows * self._plan.overhead
        else:
            sizes = groups.rows * self._plan.record.itemsize
        self._sizes = sizes + sizes // 4096 + 256 + len(self._plan.columns) * 8
        """The bytes that each row group is expected to take, with its directory."""
        self._total_rows = int(groups.first_rows[-1])
        self._may_decode = groups.is_local and groups.cache_bytes is None
        """Whether row groups may bypass the cache. One that the user gave is for later runs too."""
        self._keeps_all: bool | None = None
        """Whether the set has claimed the memory for all its rows, once it has tried."""
        self._may_pass = int(self._sizes.sum()) > _MAX_CACHED_BYTES
        """Whether row groups that are read in order are decoded, read and dropped."""
        self._passed: set[int] = set()
        self._first_passed_row = -1

        self._lock = fork_safe(threading.Lock())
        self._loaded: dict[int, LoadedGroup] = {}
        """The row groups in memory, the oldest first."""
        self._loaded_bytes = {False: 0, True: 0}
        """Their sizes, by whether they are mapped."""
        self._resident: ResidentGroups | None = None
        """A view of ``_loaded``, or ``None`` if that has changed since one was made."""
        self._rooms: list[Bytes] | None = None
        """Each row group's part of the memory of a set that is kept whole."""
        self._grown: dict[int, int] = {}
        """The sizes of the row groups that have outgrown their parts."""
        self._decoding: dict[int, threading.Lock] = {}
        self._wanted: Counter[int] = Counter()
        """The holds on each row group that is read in order, with the next to be read first."""

        self._reads: dict[int, int] = {}
        """The reads from each row group's file since it was last resident."""
        self._directories: dict[int, _FileGroup] = {}
        self._directory_bytes = 0

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._groups,)

    # Getting ready for rows, on a loop.

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        """Decode the row groups of these rows, into memory or else into the cache."""
        workers = current_workers()
        if workers is None or workers.in_process:
            if self._is_kept():
                resident = self._resident
                if resident is not None and resident.rows == self._total_rows:
                    return contextlib.nullcontext()
                return self._keeping(self._groups.groups_of(indices).tolist())
            if self._are_in_order(indices):
                groups = self._groups.groups_of(indices).tolist()
                self._note_pass(int(indices[0]), groups)
                if self._may_pass:
                    return self._passing(groups)
        return self._groups.hold(indices)

    def _is_kept(self) -> bool:
        if self._keeps_all is None and self._may_decode:
            self._keeps_all = _BUDGET.claim(self, int(self._sizes.sum()))
        return bool(self._keeps_all)

    def _are_in_order(self, indices: Indices) -> bool:
        """Tell whether these rows look like part of one sweep, over few enough row groups."""
        if not (self._may_decode and self._may_pass) or len(indices) < _ROWS_IN_ORDER:
            return False
        if indices[-1] - indices[0] > _WIDEST_STEP * len(indices) or (np.diff(indices) < 0).any():
            return False
        first, last = self._groups.group_of(indices[[0, -1]]).tolist()
        sizes = self._sizes[first : last + 1]
        return bool(sizes.max() <= _MAX_COPIED_BYTES // 3 and sizes.sum() <= _MAX_COPIED_BYTES)

    def _note_pass(self, first_row: int, groups: list[int]) -> None:
        """Turn to the cache if an epoch proves to be a part of the set that fits there."""
        with self._lock:
            if not self._passed:
                self._first_passed_row = first_row
            elif first_row <= self._first_passed_row:
                self._may_pass = int(self._sizes[list(self._passed)].sum()) > _MAX_CACHED_BYTES
            self._passed.update(groups)

    @contextlib.asynccontextmanager
    async def _keeping(self, groups: list[int]) -> AsyncIterator[None]:
        await self._decode_all(lambda: groups)
        yield

    @contextlib.asynccontextmanager
    async def _passing(self, groups: list[int]) -> AsyncIterator[None]:
        """Keep decoding a little ahead of the reads, however far ahead the loader holds.

        No hold waits for another to end, so none can block an earlier one. A row group that is
        not there in time is decoded by whoever reads it.
        """
        with self._lock:
            self._wanted.update(groups)
        try:
            await self._decode_all(lambda: [one for one in self._next_wanted() if one in groups])
            yield
        finally:
            with self._lock:
                self._wanted -= Counter(groups)
                # The next hold may start in the last of these.
                for group in (groups[0] - 1, *groups[:-1]):
                    if group in self._loaded and group not in self._wanted:
                        self._drop(group)
                        self._resident = None
        # An error belongs to later rows, and is reported when they are read.
        with contextlib.suppress(AioloaderError, StorageFailure):
            await self._decode_all(self._next_wanted)

    def _next_wanted(self) -> list[int]:
        groups: list[int] = []
        size = 0
        with self._lock:
            for group in self._wanted:
                if len(groups) >= 2 and size + self._sizes[group] > _MAX_COPIED_BYTES // 4:
                    break
                groups.append(group)
                size += self._sizes[group]
        return groups

    async def _decode_all(self, wanted: Callable[[], list[int]]) -> None:
        async def decode(job: list[int]) -> None:
            await to_thread.run_sync(lambda: [self._decode(group) for group in job])

        if all(group in self._loaded for group in wanted()):
            return
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"decoding for {id(self)}"):
                absent = [group for group in wanted() if group not in self._loaded]
                await map_concurrently(
                    decode, self._groups.in_jobs(absent), most=busy_threads(_DECODERS)
                )

    # What is in memory. All of this blocks.

    def _decode(self, group: int) -> LoadedGroup | None:
        """Decode a row group into memory, unless the set has turned out too large for that."""
        with self._decoding.setdefault(group, fork_safe(threading.Lock())):
            loaded = self._loaded.get(group)
            if loaded is None and self._may_decode:
                # An interpreter that ends under a thread inside pyarrow may crash.
                with delaying_exit(_EXIT_SECONDS):
                    content = self._encode(group)
                if content is None:
                    self._may_decode = self._keeps_all = False
                else:
                    loaded = self._describe(group, content, is_mapped=False)
                    self._add({group: loaded}, has_claim=bool(self._keeps_all))
            self._decoding.pop(group, None)
            return loaded

    def _encode(self, group: int) -> Bytes | None:
        """Return a row group's entry, or ``None`` once it outgrows its room.

        A footer does not show how much the dictionaries of a row group expand.
        """
        content, size = self._room_for(group), 0
        for piece in self._groups.describe(group).encode():
            end = size + len(piece)
            if end > self._sizes[group] and not self._may_grow(group, end):
                return None
            if end > len(content):
                content, written = np.empty(2 * end, np.uint8), content[:size]
                content[:size] = written
            content[size:end] = np.frombuffer(piece, np.uint8)
            size = end
        return content[:size]  # The pages after it were never touched, and take no memory.

    def _room_for(self, group: int) -> Bytes:
        """Return memory of the size that a row group is expected to have.

        A set that is kept whole has one array for all. Separate ones would lie among the decoder's
        own buffers, which would then be given back and faulted in again for each row group.
        """
        if not self._keeps_all:
            return np.empty(self._sizes[group], np.uint8)
        with self._lock:
            if self._rooms is None:
                edges = edges_of(self._sizes)
                self._rooms = np.split(np.empty(edges[-1], np.uint8), edges[1:-1])
        return self._rooms[group]

    def _may_grow(self, group: int, size: int) -> bool:
        """Tell whether a row group may take this much memory of its own."""
        if not self._keeps_all:
            return size <= _MAX_COPIED_BYTES // 3
        with self._lock:
            self._grown[group] = size
            total = int(self._sizes.sum()) + sum(self._grown.values())
        return _BUDGET.claim(self, total)

    def _load(self, group: int, file: DecodedReader) -> LoadedGroup:
        if file.size >= _MIN_MAP_BYTES and self._may_map():
            return self._describe(group, self._groups.entry(group).view(), is_mapped=True)
        content = np.frombuffer(file.read([0], [file.size])[0], np.uint8)
        return self._describe(group, content, is_mapped=False)

    def _describe(self, group: int, content: Bytes, *, is_mapped: bool) -> LoadedGroup:
        size, entry = len(content), content.ctypes.data
        directory = self._directory(group, lambda at, n: content[at : at + n].tobytes(), size)
        row = int(self._groups.first_rows[group])
        segments: list[tuple[int, ...]] = []
        for rows, table in directory.segments:
            origin = entry + table - row * self._plan.record.itemsize
            first, row = row, row + rows
            if segments and segments[-1][2] == origin:  # Nothing lies between the two tables.
                first = segments.pop()[0]
            segments.append((first, row, origin, entry, size, is_mapped, group))
        flags = frozenset(directory.flags)
        return LoadedGroup(content, is_mapped, flags, np.array(segments, np.int64))

    def _add(self, new: Mapping[int, LoadedGroup], *, has_claim: bool) -> None:
        """Make row groups resident. Unless their memory is claimed, the oldest make room."""
        sizes, max_bytes = self._loaded_bytes, self._max_bytes()
        with self._lock:
            for group, loaded in new.items():
                self._drop(group)
                self._loaded[group] = loaded
                sizes[loaded.is_mapped] += len(loaded.content)
            while not has_claim and len(self._loaded) > len(new):
                if sizes[False] <= _MAX_COPIED_BYTES and sum(sizes.values()) <= max_bytes:
                    break
                self._drop(next(iter(self._loaded)))
            self._resident = None

    def _drop(self, group: int) -> None:
        loaded = self._loaded.pop(group, None)
        if loaded is not None:
            self._loaded_bytes[loaded.is_mapped] -= len(loaded.content)

    def _residents(self) -> ResidentGroups:
        resident = self._resident
        if resident is None:
            with self._lock:
                resident = self._resident = self._resident or ResidentGroups(dict(self._loaded))
        return resident

    def _may_map(self) -> bool:
        """Tell whether an entry that was cut short could do no harm, or could not come about."""
        return fileset.CAN_MAP and (io_context().mmap_allowed or self._groups.cache_bytes is None)

    def _max_bytes(self) -> int:
        if not self._may_map():
            return _MAX_COPIED_BYTES
        # A mapped entry keeps its room on the disk after the cache has evicted it.
        return min(_MAX_MAPPED_BYTES, self._groups.cache_bytes or _MAX_MAPPED_BYTES)

    # Reading, which blocks.

    def read(self, indices: Indices) -> StoredRows:
        """Return these rows, of which there must be one at least."""
        resident = self._residents()
        if len(indices) == 1 and not resident.has_maps:
            run = int(resident.ends.searchsorted(indices[0], "right"))
            if run & 1:
                return self._copy_row(resident, int(indices[0]), run >> 1)
        if resident.rows == self._total_rows and not resident.has_maps:
            return self._gather(resident, indices, find_runs(resident.segments.end_row, indices))
        segments, absent = resident.locate(indices)
        if resident.has_maps:
            for group in self._stale(resident, segments[~absent] if absent.any() else segments):
                absent |= resident.segments.group.take(segments, mode="clip") == group
        if not absent.any():
            return self._gather(resident, indices, segments)
        return self._read_with_absent(resident, indices, absent)

    def _stale(self, resident: ResidentGroups, segments: Indices) -> list[int]:
        """Return the mapped row groups of these segments that were damaged or replaced since."""
        known = resident.segments
        used = np.bincount(segments, minlength=len(known.group)) * known.is_mapped > 0
        return [
            group
            for group in set(known.group[used].tolist())
            if not self._may_map()
            or self._groups.entry(group).view() is not resident.groups[group].content
        ]

    def _gather(self, resident: ResidentGroups, indices: Indices, segments: Indices) -> StoredRows:
        known, plan = resident.segments, self._plan
        records = np.empty((len(indices), plan.record.itemsize), np.uint8)
        gather_rows(
            resident.memory, indices * plan.record.itemsize + known.origin[segments], records
        )
        table = np.frombuffer(records, plan.record)
        spans: list[Span] = []
        if plan.spans:
            starts, lengths = np.ascontiguousarray(table["spans"].T)
            outside = _outside(starts, lengths, known.entry_bytes[segments])
            if outside.any():
                raise self._damaged(int(known.group[segments[outside.any(axis=0).argmax()]]))
            starts += known.entry[segments]
            spans = list(map(Ranges, itertools.repeat(resident.memory), starts, lengths))
        return StoredRows(plan, table, spans, resident.flags)

    def _copy_row(self, resident: ResidentGroups, index: int, segment: int) -> StoredRows:
        """Do as ``_gather`` does for one row, for which array operations cost more than Python."""
        known, plan, memory = resident.segments, self._plan, resident.memory.data
        start = known.origin.item(segment) + index * plan.record.itemsize
        table = np.frombuffer(bytes(memory[start : start + plan.record.itemsize]), plan.record)
        entry, size = known.entry.item(segment), known.entry_bytes.item(segment)
        spans = []
        for start, length in table["spans"][0].tolist():
            if _outside(start, length, size):
                raise self._damaged(known.group.item(segment))
            spans.append([bytes(memory[entry + start : entry + start + length])])
        return StoredRows(plan, table, spans, resident.flags)

    def _read_with_absent(
        self, resident: ResidentGroups, indices: Indices, absent: Array
    ) -> StoredRows:
        """Read rows of which some are not resident, and make those resident that are due."""
        groups, positions = self._groups, np.flatnonzero(absent)
        # The workers of a pool share the cache, where each would decode its own copy.
        is_worker = io_context().mmap_allowed
        decodes = not is_worker and (self._is_kept() or self._are_in_order(indices))
        parts: list[_Part] = []
        decoded: dict[int, LoadedGroup] = {}
        loaded: dict[int, LoadedGroup] = {}
        in_memory = ~absent
        room = min(self._max_bytes(), _MAX_COPIED_BYTES)
        for group, rows in grouped(groups.group_of(indices[positions])):
            own = positions[rows]
            maybe_yield()
            found = self._decode(group) if decodes and group not in resident.groups else None
            if found is not None:
                decoded[group], in_memory[own] = found, True
                continue
            with groups.entry(group).opened() as file:
                if self._is_due(group, file.size, len(own)) and (file.size <= room or not loaded):
                    loaded[group], in_memory[own] = self._load(group, file), True
                    room -= file.size
                else:
                    inner = indices[own] - groups.first_rows[group]
                    parts.append(_Part(own, self._read_file(group, file, inner)))
        if loaded:
            self._add(loaded, has_claim=False)
        if loaded or decoded:
            resident = ResidentGroups(resident.groups | decoded | loaded)
        own = np.flatnonzero(in_memory)
        if len(own):
            segments, _ = resident.locate(indices[own])
            parts.append(_Part(own, self._gather(resident, indices[own], segments)))
        return _merged(parts)

    def _read_file(self, group: int, file: DecodedReader, rows: Indices) -> StoredRows:
        _, first_rows, tables, flags = self._file_group(group, file)
        numbers, width = run_of(first_rows, rows), self._plan.record.itemsize
        starts = tables[numbers] + (rows - first_rows[numbers]) * width
        records = bytearray().join(_read_ranges(file, starts, np.full(len(starts), width)))
        table = np.frombuffer(records, self._plan.record)
        starts, lengths = table["spans"].T
        if _outside(starts, lengths, file.size).any():
            raise self._damaged(group)
        spans = [_read_ranges(file, *span) for span in zip(starts, lengths, strict=True)]
        return StoredRows(self._plan, table, spans, flags)

    def _file_group(self, group: int, file: DecodedReader) -> _FileGroup:
        """Return a row group's segments. A large one has thousands, so they are remembered."""
        known = self._directories.get(group)
        # An entry that was evicted may have been written again with other segments.
        if known is not None and known.entry_bytes == file.size:
            return known
        directory = self._directory(group, lambda at, n: file.read([at], [n])[0], file.size)
        rows, tables = np.array(directory.segments, np.int64).T
        if self._directory_bytes > _MAX_DIRECTORY_BYTES:
            self._directories, self._directory_bytes = {}, 0
        self._directory_bytes += 3 * tables.nbytes + 1024  # The objects take room too.
        found = _FileGroup(file.size, edges_of(rows), tables, frozenset(directory.flags))
        self._directories[group] = found
        return found

    def _is_due(self, group: int, size: int, rows: int) -> bool:
        """Count some reads from a row group's file, and tell whether to make it resident."""
        total = int(self._groups.rows[group])
        reads = self._reads.pop(group, 0) + rows + _READS_PER_OPEN
        if size > min(self._max_bytes() // 2, max(total * _MAX_ROW_BYTES, _MIN_MAP_BYTES)):
            return False
        if reads * _LOADED_PER_READ < size:
            self._reads[group] = reads
            return False
        return True

    def _directory(self, group: int, read: Callable[[int, int], bytes], size: int) -> Directory:
        try:
            return read_directory(read, size, int(self._groups.rows[group]), self._plan)
        except (ValueError, TypeError, IndexError):
            raise self._damaged(group) from None

    def _damaged(self, group: int) -> DataError:
        where = self._groups.describe(group).where
        return DataError(f"The decoded copy of {where} is damaged. Empty the cache.")


def _outside(starts: Indices | int, lengths: Indices | int, size: Indices | int) -> Any:
    """Return which spans do not end some way before their entry does, as all sound ones do."""
    room = size - 8 - starts
    # One sign bit tells all four: a negative start or length, and too large a one of either.
    return (starts | lengths | room | (room - lengths)) < 0


def _read_ranges(file: DecodedReader, starts: Indices, lengths: Indices) -> list[bytes]:
    """Read ranges that are in any order."""
    order = starts.argsort(kind="stable")
    found = file.read(starts[order].tolist(), lengths[order].tolist())
    return [found[at] for at in order.argsort().tolist()]


def _merged(parts: Sequence[_Part]) -> StoredRows:
    """Join parts, with their rows in the order in which they were asked for."""
    if len(parts) == 1:
        return parts[0].rows
    plan, each = parts[0].rows.plan, [part.rows for part in parts]
    order = np.concatenate([part.positions for part in parts]).argsort()
    # NumPy would compare the dtypes, and copy the records, field by field.
    records = np.concatenate([rows.table.view(np.uint8) for rows in each])
    table = np.frombuffer(records.reshape(len(order), -1)[order], plan.record)

    def join(spans: Iterable[Span]) -> list[bytes]:
        pieces = [piece for span in spans for piece in pieces_of(span)]
        return [pieces[at] for at in order.tolist()]

    spans = list(map(join, zip(*(rows.spans for rows in each), strict=True)))
    return StoredRows(plan, table, spans, frozenset[int]().union(*(rows.flags for rows in each)))
