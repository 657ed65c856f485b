"""What formats see of storage: files of known size, read by byte range."""

import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, TypeAlias

from aioloader._base.arrays import Bytes, Indices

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

    def chunks(self, *, keep: bool = True) -> AsyncGenerator[Chunk, None]:
        """Yield the whole file in order, reading ahead. ``keep`` leaves it in the cache."""

    async def sibling(self, name: str) -> "File":
        """Find another file in the same folder, or raise ``FileNotFoundError``."""

    def restricted(self, extents: Sequence[tuple[int, int]]) -> "File":
        """Return a twin that downloads nothing outside these (start, length) regions unasked."""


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
