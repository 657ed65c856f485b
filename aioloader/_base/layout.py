"""How a dataset's rows lie in storage, which is all that a shuffle needs to know about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from aioloader._base.arrays import Indices

BLOCK_BYTES = 4 << 20
"""The size of block that a format aims for where its files do not dictate one."""

_WINDOW_BYTES = 128 << 20
_WINDOW_BLOCKS = 32


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows in files, and in blocks: runs of one file's rows that are cheap to read together.

    All but ``costly`` and ``cache_bytes`` follow from the content alone, so an order survives
    moving the files. Files and blocks may be empty.
    """

    file_rows: Indices
    block_rows: Indices
    window: int = _WINDOW_BLOCKS
    """How many blocks ``Shuffle.PARTIAL`` mixes at a time.

    A format gives the number that states of version 1 rely on, which must never change. The
    loader widens it to ``shuffle_window``.
    """
    costly: bool = False
    """Whether reading one row means downloading or decompressing its block."""
    block_bytes: int = 0
    """The mean bytes of a block, or 0 where the data is not stored in blocks."""
    cache_bytes: int | None = None
    """The size of the user's cache that blocks pass through, if there is one."""

    @property
    def rows(self) -> int:
        return int(self.file_rows.sum())

    @classmethod
    def uniform(cls, rows: int) -> Self:
        """Describe data that has no blocks of its own, in bounded memory."""
        size = max(1024, -(-rows // 16384))
        edges = np.append(np.arange(0, rows, size, dtype=np.int64), rows)
        return cls(np.array([rows], dtype=np.int64), np.diff(edges))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.file_rows for part in parts]),
            np.concatenate([part.block_rows for part in parts]),
            min(part.window for part in parts),
            any(part.costly for part in parts),
            max(part.block_bytes for part in parts),
            min((part.cache_bytes for part in parts if part.cache_bytes), default=None),
        )

    def keeping(self, rows: Indices) -> Self:
        """Return the layout of these rows alone. They must be in ascending order."""

        def kept(counts: Indices) -> Indices:
            return np.diff(np.searchsorted(rows, np.cumsum(counts)), prepend=0)

        return replace(self, file_rows=kept(self.file_rows), block_rows=kept(self.block_rows))


def window_for(total_bytes: int, blocks: int) -> int:
    """Return how many blocks of this mean size fill a shuffle window of about 128 MiB."""
    return max(2, min(_WINDOW_BLOCKS, _WINDOW_BYTES * blocks // max(total_bytes, 1)))
