"""What formats see of storage: files of known size, and batches of byte ranges in them."""

import os
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from aioloader._base.arrays import Array, Bytes, Indices
from aioloader._storage.errors import check_range

Chunk: TypeAlias = bytes | memoryview
Location: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = Location | Iterable[Location]


class File(Protocol):
    """One version of a local file or a remote object. It pickles, and owns no descriptor.

    Reads are exact. A range beyond ``size`` raises ``DataError`` before anything is allocated,
    and so does a file that has changed since it was found.
    """

    @property
    def name(self) -> str:
        """The path or URL, with no secret in it."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str:
        """Text that changes whenever the content does."""

    @property
    def remote(self) -> bool: ...

    def read(self, start: int, length: int) -> bytes:
        """Return one range, blocking. Remote bytes come through the cache."""

    async def aread(self, start: int, length: int) -> bytes:
        """Return one range. Remote bytes come through the cache."""

    def chunks(
        self, *, keep: bool = True, start: int = 0, sparing: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yield the file in order from ``start``, reading ahead. ``keep`` leaves it in the cache.

        ``sparing`` is for a reader that may stop or pause anywhere. Nothing is then downloaded
        ahead at first, and one more block each time that the reader has had to wait.
        """

    async def sibling(self, name: str) -> "File":
        """Find another file in the same folder, or raise ``FileNotFoundError``."""

    def restricted(self, extents: Sequence[tuple[int, int]]) -> "File":
        """Return a copy whose blocks end at the edges of these (start, length) regions.

        Reading inside a region, such as a column of a table, then downloads nothing outside it.
        """


class Spans(NamedTuple):
    """Byte ranges in a set of files, as three arrays of one length."""

    file: Indices
    start: Indices
    length: Indices


class FileSet(Protocol):
    """Files that are read a batch of ranges at a time, within a fixed number of descriptors."""

    @property
    def files(self) -> Sequence[File]: ...

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        """Download these ranges on entry, merged and concurrently, and pin them until exit."""

    def read(self, spans: Spans) -> list[bytes]:
        """Return each range, blocking."""

    def join(self, spans: Spans) -> Bytes:
        """Return the ranges back to back in one new array, blocking."""

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        """Fill each row of the two-dimensional ``out`` from its place in a file, blocking."""


def outside(sizes: Indices, spans: Spans) -> Array:
    """Return which ranges are not inside their files."""
    file, start, length = spans
    return (start < 0) | (length < 0) | (start > sizes[file] - length)


def check_spans(files: Sequence[File], sizes: Indices, spans: Spans) -> None:
    """Raise ``DataError`` for the first range that is not inside its file."""
    wrong = outside(sizes, spans)
    if wrong.any():
        number, start, length = (int(column[wrong.argmax()]) for column in spans)
        check_range(files[number].name, files[number].size, start, length)


def scatter(parts: list[bytes], rows: Iterable[int], found: Iterable[bytes]) -> None:
    """Put the bytes that were read in sorted order back in the order of the request."""
    for row, part in zip(rows, found, strict=True):
        parts[row] = part


def select(spans: Spans, rows: Indices) -> Spans:
    return Spans(spans.file[rows], spans.start[rows], spans.length[rows])


def by_file(spans: Spans) -> Iterator[tuple[int, list[int], list[int], list[int]]]:
    """Yield each file's number, with the rows, starts and lengths of its ranges, by start."""
    if not len(spans.file):
        return
    order = np.lexsort((spans.start, spans.file))
    file = spans.file[order]
    edges = (np.flatnonzero(file[1:] != file[:-1]) + 1).tolist()
    rows = order.tolist()
    starts = spans.start[order].tolist()
    lengths = spans.length[order].tolist()
    for a, b in zip([0, *edges], [*edges, len(rows)], strict=True):
        yield int(file[a]), rows[a:b], starts[a:b], lengths[a:b]


class MixedSet:
    """A ``FileSet`` that passes each range to the local or the remote set that has its file."""

    def __init__(self, files: Sequence[File], local: FileSet, remote: FileSet) -> None:
        self.files = tuple(files)
        self._local, self._remote = local, remote
        self._is_remote = np.array([file.remote for file in files])
        among_remote = np.cumsum(self._is_remote) - 1
        among_local = np.cumsum(~self._is_remote) - 1
        self._numbers = np.where(self._is_remote, among_remote, among_local)
        """Each file's number within its own set."""

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        _, remote_spans = self._share(spans, remote=True)
        return self._remote.hold(remote_spans)

    def read(self, spans: Spans) -> list[bytes]:
        parts = [b""] * len(spans.file)
        for files in (self._local, self._remote):
            rows, share = self._share(spans, remote=files is self._remote)
            scatter(parts, rows.tolist(), files.read(share))
        return parts

    def join(self, spans: Spans) -> Bytes:
        return np.frombuffer(bytearray().join(self.read(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        spans = Spans(file, start, np.full(len(file), out.shape[1]))
        out[...] = self.join(spans).reshape(out.shape)

    def _share(self, spans: Spans, *, remote: bool) -> tuple[Indices, Spans]:
        """Return which rows of ``spans`` one set has, and those ranges by its own file numbers."""
        rows = np.flatnonzero(self._is_remote[spans.file] == remote)
        return rows, Spans(self._numbers[spans.file[rows]], spans.start[rows], spans.length[rows])
