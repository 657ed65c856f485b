"""How a dataset's rows lie in storage, which is all that a shuffle needs to know about it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from aioloader._base.arrays import Indices

BLOCK_BYTES = 4 << 20
"""The size of block that a format aims for where its files do not dictate one."""

SMALL_BYTES = 1 << 30
"""Local data of up to this size is shuffled by row, even if all of it must be decoded for that."""

_WINDOW_BYTES = 128 << 20
_WINDOW_BLOCKS = 32
_NOMINAL_ROW_BYTES = 4096
"""What a row counts for, where the data is not stored in blocks."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Rows in files, and in blocks: runs of one file's rows that are cheap to read together.

    The rows, ``window`` and ``block_bytes`` follow from the content alone, so an order survives
    moving the files. The rest only decides which order is chosen. Files and blocks may be empty.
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
    local_bytes: int | None = None
    """The size of the data, or ``None`` if some of its blocks are downloaded."""
    cheap_rows: bool = False
    """Whether the data is not ``costly`` in itself, whatever a cache over it makes of that."""

    @property
    def rows(self) -> int:
        return int(self.file_rows.sum())

    @property
    def blocks(self) -> int:
        """The number of blocks that hold any row."""
        return int(np.count_nonzero(self.block_rows))

    @property
    def decoded_bytes(self) -> int:
        """About how much all the blocks take in a cache."""
        return self.block_bytes * self.blocks

    @property
    def is_small(self) -> bool:
        return self.local_bytes is not None and self.local_bytes <= SMALL_BYTES

    @classmethod
    def uniform(cls, rows: int, block_rows: int = 1024) -> Self:
        """Describe data that has no blocks of its own, in bounded memory."""
        size = max(block_rows, -(-rows // 16384))
        edges = np.append(np.arange(0, rows, size, dtype=np.int64), rows)
        files = np.array([rows], dtype=np.int64)
        return cls(files, np.diff(edges), local_bytes=rows * _NOMINAL_ROW_BYTES, cheap_rows=True)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        sizes = [part.local_bytes for part in parts if part.local_bytes is not None]
        return cls(
            np.concatenate([part.file_rows for part in parts]),
            np.concatenate([part.block_rows for part in parts]),
            min(part.window for part in parts),
            any(part.costly for part in parts),
            max(part.block_bytes for part in parts),
            min((part.cache_bytes for part in parts if part.cache_bytes), default=None),
            Scattered.joined(parts),
            sum(sizes) if len(sizes) == len(parts) else None,
            all(part.cheap_rows for part in parts),
        )

    def window_of(self, window_bytes: int | None) -> int:
        """Return how many blocks make a shuffle window of this many bytes, or of the default."""
        block_bytes = self.block_bytes or _NOMINAL_ROW_BYTES * self.rows // max(self.blocks, 1)
        blocks = max(1, (window_bytes or _WINDOW_BYTES) // max(block_bytes, 1))
        # The format's own window is the least, and it stays if the default is hardly wider.
        if window_bytes is None and (4 * blocks <= 5 * self.window or not self.block_bytes):
            return self.window
        return self.window if min(blocks, self.window) >= self.blocks else blocks

    def picking(self, rows: Indices) -> "Layout":
        """Return the layout of these rows, in this order. They must be in range."""
        ascending = (np.diff(rows) >= 0).all()
        layout = self.keeping(rows) if ascending else Layout.uniform(len(rows))
        inner = self.scattered
        if ascending and inner is None:
            return layout
        place = Scattered(self, rows) if inner is None else Scattered(inner.base, inner.rows[rows])
        size = place.base._local_bytes_of(place.rows)
        return replace(layout, scattered=place, local_bytes=size, cheap_rows=self.cheap_rows)

    def keeping(self, rows: Indices) -> Self:
        """Return the layout of these rows alone. They must be in ascending order."""

        def kept(counts: Indices) -> Indices:
            return np.diff(np.searchsorted(rows, np.cumsum(counts)), prepend=0)

        files, blocks, size = (
            kept(self.file_rows),
            kept(self.block_rows),
            self._local_bytes_of(rows),
        )
        return replace(self, file_rows=files, block_rows=blocks, local_bytes=size)

    def _local_bytes_of(self, rows: Indices) -> int | None:
        """Return the share of ``local_bytes`` that reading these rows touches."""
        if self.local_bytes is None:
            return None
        if not self.costly:
            return self.local_bytes * len(rows) // max(self.rows, 1)
        touched = np.bincount(np.searchsorted(np.cumsum(self.block_rows), rows, side="right"))
        return self.local_bytes * int(np.count_nonzero(touched)) // max(self.blocks, 1)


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
