"""How a dataset's rows lie in storage, which is all that a shuffle needs to know about it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from aioloader._base.arrays import Indices

BLOCK_BYTES = 4 << 20
"""The size of block that a format aims for where its files do not dictate one."""

_WINDOW_BYTES = 128 << 20
_WINDOW_BLOCKS = 32
_NOMINAL_ROW_BYTES = 4096
"""What a row counts for in a shuffle window, where the data is not stored in blocks."""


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
    scattered: "Scattered | None" = None
    """Where the rows really lie, if they are stored rows in another order."""

    @property
    def rows(self) -> int:
        return int(self.file_rows.sum())

    @property
    def blocks(self) -> int:
        """The number of blocks that hold any row."""
        return int(np.count_nonzero(self.block_rows))

    @classmethod
    def uniform(cls, rows: int, block_rows: int = 1024) -> Self:
        """Describe data that has no blocks of its own, in bounded memory."""
        size = max(block_rows, -(-rows // 16384))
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
            Scattered.joined(parts),
        )

    def window_of(self, window_bytes: int | None) -> int:
        """Return how many blocks make a shuffle window of this many bytes, or of the default."""
        block_bytes = self.block_bytes or _NOMINAL_ROW_BYTES * self.rows // max(self.blocks, 1)
        blocks = max(1, (window_bytes or _WINDOW_BYTES) // max(block_bytes, 1))
        # A window that is hardly wider is not worth a state that older releases cannot load.
        if window_bytes is None and (4 * blocks <= 5 * self.window or not self.block_bytes):
            return self.window
        return self.window if min(blocks, self.window) >= self.blocks else blocks

    def picking(self, rows: Indices) -> "Layout":
        """Return the layout of these rows, in this order. They must be in range."""
        ascending = (np.diff(rows) >= 0).all()
        layout = self.keeping(rows) if ascending else Layout.uniform(len(rows))
        if (inner := self.scattered) is not None:
            return replace(layout, scattered=Scattered(inner.base, inner.rows[rows]))
        return layout if ascending else replace(layout, scattered=Scattered(self, rows))

    def keeping(self, rows: Indices) -> Self:
        """Return the layout of these rows alone. They must be in ascending order."""

        def kept(counts: Indices) -> Indices:
            return np.diff(np.searchsorted(rows, np.cumsum(counts)), prepend=0)

        return replace(self, file_rows=kept(self.file_rows), block_rows=kept(self.block_rows))


@dataclass(frozen=True, eq=False)
class Scattered:
    """Rows that are not in their stored order, as a subset with unsorted indices has."""

    base: Layout
    rows: Indices
    """For each row, its number in ``base``."""

    @functools.cached_property
    def by_place(self) -> Indices:
        """The rows, ordered as they are stored."""
        return np.argsort(self.rows, kind="stable")

    @functools.cached_property
    def sorted_layout(self) -> Layout:
        """The layout of the rows in that order."""
        return self.base.keeping(self.rows[self.by_place])

    @staticmethod
    def joined(parts: Sequence[Layout]) -> "Scattered | None":
        if not any(part.scattered and part.scattered.base.costly for part in parts):
            return None
        each = [part.scattered or Scattered(part, np.arange(part.rows)) for part in parts]
        firsts = np.cumsum([0, *(one.base.rows for one in each)])
        rows = [one.rows + first for one, first in zip(each, firsts, strict=False)]
        return Scattered(Layout.joined([one.base for one in each]), np.concatenate(rows))


def window_for(total_bytes: int, blocks: int) -> int:
    """Return how many blocks of this mean size fill a shuffle window of about 128 MiB."""
    return max(2, min(_WINDOW_BLOCKS, _WINDOW_BYTES * blocks // max(total_bytes, 1)))
