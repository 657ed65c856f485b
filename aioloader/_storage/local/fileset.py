"""Reads batches of ranges from local files.

Small ranges are copied from memory maps, where that is safe. A mapped file that is cut short kills
a reader other than the compiled core, so without the core only a worker whose job can be run again
may map. Otherwise, and for large ranges, they are read with ``pread``.
"""

import contextlib
import itertools
import mmap
import os
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from anyio import to_thread

from aioloader._base import native
from aioloader._base.arrays import Bytes, Indices
from aioloader._base.context import io_context
from aioloader._base.errors import log_fallback
from aioloader._base.mapping import Mapping, Window
from aioloader._base.native import gather_ranges, gather_rows
from aioloader._base.work import maybe_yield
from aioloader._storage.local.file import LocalFile, read_exactly
from aioloader._storage.protocol import Spans, by_file, check_spans, scatter

_SMALL_ROW_BYTES = 16 << 10
"""Above this, a system call costs less than the page faults of a mapping."""

_READ_AHEAD_ROW_BYTES = 32 << 10
"""Above this mean size, a hold asks the kernel to start reading a batch's ranges."""

_GAP_BYTES = 1024
"""Copying this many unwanted bytes is cheaper than another system call."""

CAN_MAP = sys.platform == "linux" and sys.maxsize > 1 << 32

MAX_MAPS = 16384
"""For the whole process. Linux allows 65,530 by default, and libraries need their share."""

_CHECKS_PER_CALL = 4
"""How many mapped files each batch checks for a change, in turn. Each check is a stat."""

_CUT_SHORT = "A mapped file lost a page, so it is read with system calls, which say why."

_live: WeakSet[Mapping] = WeakSet()


class LocalSet:
    """Local files, of which at most one is open at a time, and none between calls."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self.files = tuple(files)
        self._sizes = np.array([file.size for file in files], np.int64)
        self._mapped: MappedFiles | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.files,)

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        large = spans.length.sum() > _READ_AHEAD_ROW_BYTES * len(spans.length)
        if large and hasattr(os, "posix_fadvise"):
            return self._reading_ahead(spans)
        return contextlib.nullcontext()

    def read(self, spans: Spans) -> list[bytes]:
        found = self._locate_small(spans)
        if found and io_context().mmap_allowed:
            return list(map(bytes, slices(*found, spans.length)))
        if found:
            try:
                joined = gather_ranges(*found, spans.length)  # Only the core may touch the map.
            except OSError:
                log_fallback(_CUT_SHORT)
            else:
                places = spans.length.cumsum() - spans.length
                return list(map(bytes, slices(joined, places, spans.length)))
        return self._pread(spans)

    def join(self, spans: Spans) -> Bytes:
        found = self._locate_small(spans)
        if found:
            try:
                return gather_ranges(*found, spans.length)
            except OSError:
                log_fallback(_CUT_SHORT)
        joined = self._pread_with_core(spans)
        if joined is not None:
            return joined
        return np.frombuffer(bytearray().join(self._pread(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        rows, width = out.shape
        if not out.size:
            return
        maybe_yield()
        found = self._locate(file, start, width) if width <= _SMALL_ROW_BYTES else None
        if found:
            try:
                gather_rows(*found, out)
                return
            except OSError:
                log_fallback(_CUT_SHORT)
        if rows == 1 and width <= _SMALL_ROW_BYTES:
            out[0] = np.frombuffer(self.files[file.item()].read(start.item(), width), np.uint8)
            return
        spans = Spans(file, start, np.full(rows, width))
        if out.flags.c_contiguous and self._pread_with_core(spans, out) is not None:
            return
        if width > _SMALL_ROW_BYTES and out.strides[1] == 1 and hasattr(os, "preadv"):
            self._pread_into(spans, out)
        else:
            out[...] = np.frombuffer(b"".join(self._pread(spans)), np.uint8).reshape(out.shape)

    def _locate(
        self, file: Indices, start: Indices, length: Indices | int
    ) -> tuple[Bytes, Indices] | None:
        if not _may_map():
            return None
        if self._mapped is None:
            self._mapped = MappedFiles(self.files)
        return self._mapped.locate(file, start, length)

    def _locate_small(self, spans: Spans) -> tuple[Bytes, Indices] | None:
        """Return the ranges' memory and places in it, if they are small and can be mapped."""
        length = spans.length
        if not _may_map() or not len(length) or length[length.argmin()] < 0:
            return None
        if length[length.argmax()] > _SMALL_ROW_BYTES and length.mean() > _SMALL_ROW_BYTES:
            return None
        return self._locate(*spans)

    def _pread(self, spans: Spans) -> list[bytes]:
        if len(spans.file) == 1:  # For dataset[i], sorting and grouping would cost the most.
            number, start, length = (column.item() for column in spans)
            return [self.files[number].read(start, length)]
        check_spans(self.files, self._sizes, spans)
        parts = [b""] * len(spans.file)
        for number, rows, starts, lengths in by_file(spans):
            file = self.files[number]
            with file.opened() as fd:
                scatter(parts, rows, read_sorted(fd, starts, lengths, file.name))
        return parts

    def _pread_with_core(self, spans: Spans, out: Bytes | None = None) -> Bytes | None:
        """Read ranges back to back with the compiled core, which releases the GIL once a file.

        ``None`` means that there is no core, that there is only one small range, or that a read
        failed, which ``_pread`` explains.
        """
        if native.compiled is None or not len(spans.file):
            return None
        if len(spans.file) == 1 and spans.length.item() <= _SMALL_ROW_BYTES:
            return None
        check_spans(self.files, self._sizes, spans)
        ends = spans.length.cumsum()
        out = np.empty(ends[-1], np.uint8) if out is None else out
        order = np.lexsort((spans.start, spans.file))
        # The core takes a row for each range: its start, its length and its place in the output.
        ranges = np.array([spans.start, spans.length, ends - spans.length], np.int64)
        ranges = native.int64s(ranges.take(order, axis=1).T)
        file = spans.file[order]
        edges = (np.flatnonzero(file[1:] != file[:-1]) + 1).tolist()
        for first, end in itertools.pairwise([0, *edges, len(file)]):
            with self.files[file[first]].opened() as fd:
                if native.compiled.read_ranges(fd, ranges[first:end], out):
                    return None
        return out

    def _pread_into(self, spans: Spans, out: Bytes) -> None:
        check_spans(self.files, self._sizes, spans)
        width = out.shape[1]
        for number, rows, starts, _ in by_file(spans):
            file = self.files[number]
            with file.opened() as fd:
                for row, start in zip(rows, starts, strict=True):
                    if os.preadv(fd, [out[row].data], start) < width:
                        out[row] = np.frombuffer(file.read(start, width), np.uint8)

    @contextlib.asynccontextmanager
    async def _reading_ahead(self, spans: Spans) -> AsyncIterator[None]:
        await to_thread.run_sync(self.advise, spans)
        yield

    def advise(self, spans: Spans) -> None:
        """Ask the kernel to start reading these ranges. It needs ``os.posix_fadvise``."""
        for number, _, starts, lengths in by_file(spans):
            # This is only a hint: the read that follows reports what is wrong with a file.
            with contextlib.suppress(OSError):
                fd = os.open(self.files[number].name, os.O_RDONLY)
                try:
                    for start, length in zip(starts, lengths, strict=True):
                        if length:  # Zero would mean the rest of the file.
                            os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)


def _may_map() -> bool:
    context = io_context()
    # Outside a loader, rows are read one at a time, and a map would not pay for itself.
    is_guarded = native.SURVIVES_SIGBUS and context.loader is not None
    return CAN_MAP and (context.mmap_allowed or is_guarded)


def read_sorted(fd: int, starts: list[int], lengths: list[int], name: str) -> list[bytes]:
    """Read ranges that are in order of start. Small ones that lie close take one call."""
    if len(starts) > 1:
        first, reach = starts[0], starts[-1] + max(lengths) - starts[0]
        if reach <= len(starts) * min(4 * _GAP_BYTES, lengths[0] + _GAP_BYTES):
            run = os.pread(fd, reach, first)
            parts = [run[a - first : a - first + n] for a, n in zip(starts, lengths, strict=True)]
            if sum(map(len, parts)) == sum(lengths):
                return parts
    parts = list(map(os.pread, itertools.repeat(fd), lengths, starts))
    if sum(map(len, parts)) == sum(lengths):
        return parts
    return [read_exactly(fd, a, n, name) for a, n in zip(starts, lengths, strict=True)]


class _View(NamedTuple):
    memory: Bytes
    """From the lowest mapping to the end of the highest. The gaps must never be touched."""
    offsets: Indices
    sizes: Indices
    """Each file's size, or -1 until it is mapped, so that one comparison checks both."""


class MappedFiles:
    """Files that are mapped on first use and seen as one array, so one call copies a batch."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self._files = files
        self._maps: dict[int, Mapping] = {}
        self._mapped: list[LocalFile] = []
        self._addresses = np.zeros(len(files), np.int64)
        self._marks = np.zeros(len(files), np.int64)
        """Where each file's last page has its last byte that is not 0, or else its first."""
        self._marked_bytes = np.zeros(len(files), np.uint8)
        self._view = _View(np.empty(0, np.uint8), self._addresses, np.full(len(files), -1))
        self._checks = itertools.count()
        self._lock = threading.Lock()
        self._failed = False
        # For data that cannot stay in memory, reading around each row wastes the disk's time.
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._scattered = sum(file.size for file in files) > memory

    def locate(
        self, file: Indices, start: Indices, length: Indices | int
    ) -> tuple[Bytes, Indices] | None:
        """Return memory and where each range starts in it, or ``None`` if one is not there.

        There must be a range, and no negative length.
        """
        view = self._view
        if not _inside(view, file, start, length):
            view = self._extend(file)
            if not _inside(view, file, start, length):
                return None
        for _ in range(min(_CHECKS_PER_CALL, len(self._mapped))):
            self._mapped[next(self._checks) % len(self._mapped)].verify()
        offsets = view.offsets[file]
        if len(self._mapped) > _CHECKS_PER_CALL and not self._are_whole(view, file, offsets):
            log_fallback(_CUT_SHORT)
            return None
        return view.memory, offsets + start

    def _are_whole(self, view: _View, file: Indices, offsets: Indices) -> bool:
        """Return whether these files still have their ends, without a system call for each.

        The page in which a file was cut raises no SIGBUS, and reads as zeros from there on. So
        this looks at the last byte that such a cut would change.
        """
        found = np.empty((len(file), 1), np.uint8)
        try:
            gather_rows(view.memory, offsets + self._marks[file], found)
        except OSError:
            return False
        return found.tobytes() == self._marked_bytes[file].tobytes()

    def _extend(self, wanted: Indices) -> _View:
        """Map these files too, and return a view that spans all the maps."""
        with self._lock:
            sizes = self._view.sizes.copy()
            for number in set(wanted[sizes[wanted] < 0].tolist()):
                if self._failed or len(_live) >= MAX_MAPS:
                    break
                if self._map(number):
                    sizes[number] = self._files[number].size
            used = sizes > 0
            if used.any():
                low = int(self._addresses[used].min())
                high = int((self._addresses + sizes)[used].max())
                memory = np.asarray(Window(low, high - low, self._maps, writable=False))
                self._view = _View(memory, self._addresses - low, sizes)
            return self._view

    def _map(self, number: int) -> bool:
        file = self._files[number]
        if not file.size:
            return False
        last_page = (file.size - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        with file.opened() as fd:
            end = read_exactly(fd, last_page, file.size - last_page, file.name)
            try:
                mapping = Mapping(fd, file.size, writable=False)
            except OSError:
                log_fallback("A file cannot be mapped, so it is read with system calls.")
                self._failed = True
                return False
        if self._scattered:
            mapping.advise(mmap.MADV_RANDOM, 0, file.size)
        _live.add(mapping)
        self._maps[number] = mapping
        self._addresses[number] = mapping.address
        mark = max(len(end.rstrip(b"\0")) - 1, 0)
        self._marks[number], self._marked_bytes[number] = last_page + mark, end[mark]
        self._mapped.append(file)
        return True


def _inside(view: _View, file: Indices, start: Indices, length: Indices | int) -> bool:
    last = view.sizes[file] - length
    # One sign bit tells all three: a negative start, too short a file, a start beyond the last.
    signs = start | last | (last - start)
    return bool(signs[signs.argmin()] >= 0)


def slices(memory: Bytes, places: Indices, lengths: Indices) -> list[memoryview]:
    view = memory.data
    return [view[a:b] for a, b in zip(places.tolist(), (places + lengths).tolist(), strict=True)]
