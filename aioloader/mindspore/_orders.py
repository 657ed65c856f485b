"""An epoch's row numbers, worked out only when and where they are asked for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._order import Shuffle
from aioloader.mindspore._random import permutation

ADAPTIVE_LIMIT = 100_000_000
PARTIAL_WINDOW = 1_000_000


@dataclass(frozen=True)
class RowOrder:
    """A sequence of row numbers. Its size is known without shuffling anything."""

    size: int
    at: Callable[[Indices], Indices]

    @classmethod
    def of(cls, rows: Array) -> Self:
        return cls(len(rows), lambda places: rows[places].astype(np.int64))

    def part(self, start: int = 0, stop: int | None = None) -> Indices:
        return self.at(np.arange(start, self.size if stop is None else min(stop, self.size)))

    def through(self, size: int, places: Callable[[Indices], Array]) -> "RowOrder":
        """Return the order whose row ``k`` is this one's row ``places(k)``."""
        return RowOrder(size, lambda asked: self.at(places(asked).astype(np.int64, copy=False)))

    def with_positions(self, rows: int) -> "RowOrder":
        """Return the order of ``position * rows + row``, which tells a row's position too."""
        return RowOrder(self.size, lambda places: places * rows + self.at(places))

    def after(self, count: int) -> "RowOrder":
        """Leave out this many rows at the start."""
        return self.through(self.size - count, lambda places: places + count)

    def first(self, count: int | None) -> "RowOrder":
        """Keep this many rows at most. 0 keeps all, as in MindSpore."""
        return RowOrder(min(self.size, count or self.size), self.at)

    def permuted(self, seed: int | None) -> "RowOrder":
        shuffled = functools.cache(lambda: permutation(self.size, seed))
        return self.through(self.size, lambda places: shuffled()[places])

    def windowed(self, seed: int | None) -> "RowOrder":
        """Permute within each window. Windows of one size share a permutation."""
        window = PARTIAL_WINDOW
        shuffled = functools.cache(lambda size: permutation(size, seed))
        whole = self.size - self.size % window

        def mix(places: Indices) -> Indices:
            within = places % window
            mixed = places - within
            for chosen, size in ((places < whole, window), (places >= whole, self.size - whole)):
                if chosen.any():
                    mixed[chosen] += shuffled(size)[within[chosen]]
            return mixed

        return self.through(self.size, mix)


@dataclass(frozen=True)
class SamplingContext:
    """What samplers know of a dataset during one iterator. Padding rows come after the rest."""

    file_rows: Indices
    pads: int
    seed: int | None
    by_block: bool
    labels: Callable[[str], list[str]]
    """Returns the text of an index field in every row."""
    _cumulative: dict[int, tuple[int, Array]] = field(default_factory=dict, init=False)

    @property
    def rows(self) -> int:
        return int(self.file_rows.sum())

    def sequence(self) -> RowOrder:
        return RowOrder(self.rows + self.pads, lambda places: places)

    def seed_at(self, epoch: int) -> int | None:
        return None if self.seed is None else self.seed + epoch

    def resolve(self, mode: Shuffle) -> Shuffle:
        if mode is not Shuffle.ADAPTIVE:
            return mode
        return Shuffle.PARTIAL if self.rows > ADAPTIVE_LIMIT else Shuffle.GLOBAL

    def cumulative_permutation(self, size: int, epoch: int) -> Array:
        """Return the permutations of all epochs up to this one, applied in turn."""
        done, order = self._cumulative.get(size) or (1, permutation(size, self.seed_at(1)))
        for number in range(done + 1, epoch + 1):
            order = order[permutation(size, self.seed_at(number))]
        self._cumulative[size] = (epoch, order)
        return order

    def files_shuffled(self, files: Array) -> RowOrder:
        """Return the rows of the files in this order, and then the pads."""
        sizes = np.append(self.file_rows, self.pads)
        turns = np.append(files.astype(np.int64), len(files))
        ends = np.cumsum(sizes[turns])
        shifts = np.cumsum(sizes)[turns] - ends
        return RowOrder(
            int(ends[-1]), lambda places: places + shifts[np.searchsorted(ends, places, "right")]
        )

    def rows_shuffled(self, shuffled: Callable[[int], Array]) -> RowOrder:
        """Return each file's rows as ``shuffled(its row count)`` has them, and then the pads."""
        ends = np.cumsum(self.file_rows)
        shuffled = functools.cache(shuffled)

        def at(places: Indices) -> Indices:
            rows = places.copy()
            files = np.searchsorted(ends, places, "right")
            for file in np.unique(files[files < len(ends)]):
                size, chosen = int(self.file_rows[file]), files == file
                start = ends[file] - size
                rows[chosen] = shuffled(size)[places[chosen] - start].astype(np.int64) + start
            return rows

        return RowOrder(self.rows + self.pads, at)
