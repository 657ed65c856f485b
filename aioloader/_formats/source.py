"""The protocols that join a format to the engine."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.layout import Layout
from aioloader._storage.protocol import File

Row: TypeAlias = tuple[bytes | dict[str, Any], int, str, int]
"""A streamed sample, mostly still unparsed; its bytes; its file; and its number or line there.

It is a plain tuple, so that the garbage collector soon stops looking at it.
"""


class Source(Protocol):
    """Numbered samples in files.

    The constructor does no I/O. An open source holds no descriptor, thread or loop of its own,
    may be read from several threads, and is pickled to the workers, where its large NumPy
    arrays are shared instead of copied. Indices are in range, in any order, and may repeat.
    """

    @property
    def layout(self) -> Layout:
        """The rows in each file and block. Valid once open."""

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """The dtype that ``gather`` gives each numeric column. Valid once open."""

    @property
    def schema(self) -> Mapping[str, str]:
        """Each column's type in words, such as ``float32[64]``. Valid once open."""

    @property
    def files(self) -> Sequence[File]:
        """The files in read order, whose versions identify the data. Valid once open."""

    @property
    def names(self) -> Sequence[str]:
        """The files in read order, safe to print. Valid once open."""

    async def open(self) -> None:
        """Find the files and index them, concurrently and without blocking the loop."""

    def select(self, columns: Sequence[str]) -> Self:
        """Return a copy of this open source that decodes only these columns."""

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        """Make these rows local on entry, and keep them so until exit.

        The fetch stage enters many of these at once, in the order of need. They wait for room
        in the cache in that order. For a plain local file this is read-ahead at most.
        """

    def read(self, indices: Indices) -> list[Any]:
        """Return these samples. It blocks, and fetches what no ``hold`` has made local."""

    def gather(self, indices: Indices, allocate: Allocate) -> Any | None:
        """Return what ``default_collate(read(indices))`` would, but in ``dtypes``.

        Arrays come from ``allocate``. ``None`` means that these rows must go one by one, as
        rows of unequal shape do.
        """

    def locate(self, index: int) -> str:
        """Say where a sample is, for an error: ``row 3 of train.mindrecord0``."""


class Listing(NamedTuple):
    """The names and sizes of a source's files, in read order."""

    names: Sequence[str]
    sizes: Sequence[int]
    remote: bool
    """Whether any of them is remote."""

    @classmethod
    def of(cls, files: Sequence[File]) -> Self:
        names, sizes = [file.name for file in files], [file.size for file in files]
        return cls(names, sizes, any(file.remote for file in files))


@runtime_checkable
class ListingSource(Protocol):
    """A ``Source`` that may have too many files to make an object of each at every start."""

    def listing(self) -> Listing:
        """Return the files, or one entry for all if their order is fixed. Valid once open."""


@runtime_checkable
class SummarizingSource(Protocol):
    """A ``Source`` whose samples or layout depend on all its files together, as Parquet's do.

    A manifest keeps the summary, and passes it to the constructor of each shard's source as
    ``summary=``.
    """

    def summary(self) -> dict[str, Any]:
        """Return what the files agree on, as JSON whose size does not grow with their number."""

    @staticmethod
    def block_sizes(
        summary: Mapping[str, Any], columns: Sequence[str] | None, block_rows: Indices
    ) -> tuple[int, int]:
        """Return the whole set's ``Layout.window`` and ``block_bytes`` with these columns."""


class StreamSource(Protocol):
    """Samples in files that are read from start to end, with no index."""

    @property
    def names(self) -> Sequence[str]:
        """The files, safe to print. Valid once open."""

    async def open(self) -> None:
        """Find the files, and read none of them."""

    def listing(self) -> Listing:
        """Return the files. Valid once open."""

    async def stream(
        self, files: Sequence[int], emit: Callable[[list[Row]], Awaitable[None]]
    ) -> None:
        """Read these files, several at once, and emit their rows in runs.

        The interleaving depends on ``files`` and their content alone, never on timing. While
        ``emit`` waits, memory stays bounded.
        """
