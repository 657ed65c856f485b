"""Batches of ranges from local files: mapped where a crash is harmless, else read."""

import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager

import numpy as np
from anyio import to_thread

from aioloader._base import native
from aioloader._base.arrays import Bytes, Indices
from aioloader._base.context import io_context
from aioloader._base.native import gather_ranges, gather_rows
from aioloader._base.work import maybe_yield
from aioloader._storage.local import mapped
from aioloader._storage.local.file import LocalFile
from aioloader._storage.protocol import Spans
from aioloader._storage.spans import by_file, check_spans, read_sorted, scatter

_SMALL_ROW_BYTES = 16 << 10
"""Above this, a system call costs less than the page faults of a mapping."""

_READ_AHEAD_ROW_BYTES = 32 << 10


class LocalSet:
    """Local files, of which at most one is open at a time, and none between calls."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self.files = tuple(files)
        self._sizes = np.array([file.size for file in files], np.int64)
        self._mapped: mapped.MappedFiles | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.files,)

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        large = spans.length.sum() > _READ_AHEAD_ROW_BYTES * len(spans.length)
        if large and hasattr(os, "posix_fadvise"):
            return self._reading_ahead(spans)
        return contextlib.nullcontext()

    def read(self, spans: Spans) -> list[bytes]:
        if found := self._locate_small(spans):
            return list(map(bytes, mapped.slices(*found, spans.length)))
        return self._pread(spans)

    def join(self, spans: Spans) -> Bytes:
        if found := self._locate_small(spans):
            return gather_ranges(*found, spans.length)
        if (joined := self._pread_with_core(spans)) is not None:
            return joined
        return np.frombuffer(bytearray().join(self._pread(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        rows, width = out.shape
        if not out.size:
            return
        maybe_yield()
        if width <= _SMALL_ROW_BYTES and (found := self._locate(file, start, width)):
            gather_rows(*found, out)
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
        if not (mapped.AVAILABLE and io_context().mmap_allowed):
            return None
        if self._mapped is None:
            self._mapped = mapped.MappedFiles(self.files)
        return self._mapped.locate(file, start, length)

    def _locate_small(self, spans: Spans) -> tuple[Bytes, Indices] | None:
        length = spans.length
        if not len(length) or length[length.argmin()] < 0:
            return None
        if length[length.argmax()] > _SMALL_ROW_BYTES and length.mean() > _SMALL_ROW_BYTES:
            return None
        return self._locate(*spans)

    def _pread(self, spans: Spans) -> list[bytes]:
        check_spans(self.files, self._sizes, spans)
        parts = [b""] * len(spans.file)
        for number, rows, starts, lengths in by_file(spans):
            file = self.files[number]
            with file.opened() as fd:
                scatter(parts, rows, read_sorted(fd, starts, lengths, file.name))
        return parts

    def _pread_with_core(self, spans: Spans, out: Bytes | None = None) -> Bytes | None:
        """Read ranges back to back with the compiled core, which releases the GIL once a file.

        ``None`` means that there is no core, or that a read failed, which ``_pread`` explains.
        """
        if native.compiled is None or not len(spans.file):
            return None
        check_spans(self.files, self._sizes, spans)
        ends = spans.length.cumsum()
        out = np.empty(ends[-1], np.uint8) if out is None else out
        order = np.lexsort((spans.start, spans.file))
        ranges = np.array([spans.start, spans.length, ends - spans.length], np.int64)
        ranges, file = native.int64s(ranges.take(order, axis=1).T), spans.file[order]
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
