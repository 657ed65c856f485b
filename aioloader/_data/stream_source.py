"""What a format defines so that its files can be read with no index, under ``stream=True``."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.column_rules import Rules
from aioloader._data.files import Listing

# These two constants decide where pieces end, so a saved position depends on them.
PIECE_BYTES = 1 << 20
"""A piece ends with the row that takes it to this size."""
ROW_OVERHEAD_BYTES = 100
"""What each row counts for besides its own bytes, so that tiny rows do not make a huge piece."""

Row: TypeAlias = tuple[bytes | dict[str, Any], int, str, int]
"""A streamed sample, mostly still unparsed; its bytes; its file; and its number or line there.

It is a plain tuple, so that the garbage collector soon stops looking at it.
"""

Mark: TypeAlias = tuple[int, ...]
"""Where a piece starts in its file. Only the format can read one, and ``()`` is the file's start.

States hold marks, so a format must go on reading those that it has once given.
"""


class Piece(NamedTuple):
    """Consecutive rows of one file. Only an empty file has a piece with none."""

    rows: list[Row]
    first_row: int
    """How many of the file's rows come before these."""
    next: Mark | None
    """Where the following piece starts, or ``None`` if this is the file's last."""


class StreamSource(Protocol):
    """Samples in files that are read from start to end, with no index."""

    @property
    def names(self) -> Sequence[str]:
        """The files, safe to print. Valid once open."""

    async def open(self) -> None:
        """Find the files, and read none of them."""

    def listing(self) -> Listing:
        """Return the files. Valid once open."""

    def sizes(self) -> Indices:
        """Return each file's stored bytes, or -1 where only a request could tell."""

    async def pieces(
        self, file: int, start: Mark, emit: Callable[[Piece], Awaitable[None]]
    ) -> None:
        """Emit a file's pieces in order, from a mark to its end.

        Where a piece ends follows from the file's content alone, so reading from a piece's
        ``next`` gives exactly the pieces that follow it. While ``emit`` waits, memory stays flat
        and little is fetched ahead. Several calls may run at once, and any may be cancelled.
        """

    async def stream(
        self, files: Sequence[int], emit: Callable[[list[Row]], Awaitable[None]]
    ) -> None:
        """Read these files, several at once, and emit their rows in runs.

        The interleaving depends on ``files`` and their content alone, never on timing. While
        ``emit`` waits, memory stays bounded.
        """


class ColumnTypes(NamedTuple):
    """What one file says of its columns, and its samples cannot."""

    dtypes: Mapping[str, np.dtype[Any]]
    rules: Rules


class TypedPlace(str):
    """Text that names a file or a row in it, with that file's column types.

    Workers start before any file of a stream is opened, so the types must travel with the rows.
    A sample's place is the one thing that follows it through filters and mixes to collation.
    """

    types: ColumnTypes
    nbytes = 0
    """What it counts for in the size of a row. All the rows of a file share one."""

    def __new__(cls, text: str, types: ColumnTypes) -> Self:
        place = super().__new__(cls, text)
        place.types = types
        return place

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.types)


class StreamParser(Protocol):
    """Makes samples of the rows of a ``StreamSource``. It is small, and is sent to the workers."""

    @property
    def knows_types(self) -> bool:
        """Whether ``locate`` gives a ``TypedPlace``."""

    def parse(self, row: Row) -> dict[str, Any]:
        """Return a row's sample, or raise a ``DataError`` that says where the row is."""

    def locate(self, row: Row) -> str:
        """Say where a row is stored, for an error message."""
