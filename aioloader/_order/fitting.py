"""Placing whole samples into rows or buckets by their lengths.

A length of -1 marks a sample that is skipped. Checkpoints depend on every constant here.
"""

import bisect
from typing import NamedTuple, Protocol

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import permute

_GROUP_SAMPLES = 1024
_LEAST_GROUP_ROWS = 4
_GROUP_BUCKETS = 128


class Fitting(Protocol):
    """A rule that divides samples into groups, and places each group's samples into rows."""

    @property
    def length(self) -> int:
        """The most tokens that one sample may have."""

    def group_size(self, lengths: Indices) -> int | None:
        """Return how many of these first samples make a group, or ``None`` if more must be seen.

        Seeing more never changes an answer, and a usable sample always follows the group.
        """

    def fit(self, lengths: Indices, key: int) -> list[list[int]]:
        """Return the places of the samples in each row of one group."""


class BestFit(NamedTuple):
    """Rows of ``length`` tokens. Longer samples go first, each into the fullest row with room."""

    length: int

    def group_size(self, lengths: Indices) -> int | None:
        ends = np.cumsum(np.maximum(lengths, 0))
        enough = int(np.searchsorted(ends, _LEAST_GROUP_ROWS * self.length)) + 1
        if not (lengths[(size := max(enough, _GROUP_SAMPLES)) :] > 0).any():
            return None
        # The group ends where it nearly fills its last row, or that row's padding would add up.
        tokens = int(ends[size - 1]) // self.length * self.length
        return int(np.searchsorted(ends, tokens - tokens // 100, side="right"))

    def fit(self, lengths: Indices, key: int) -> list[list[int]]:
        rows: list[list[int]] = []
        rooms: list[tuple[int, int]] = []
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths > 0)]
        for place, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            if (at := bisect.bisect_left(rooms, (length,))) < len(rooms):
                room, row = rooms.pop(at)
            else:
                room, row = self.length, len(rows)
                rows.append([])
            rows[row].append(place)
            if room > length:
                bisect.insort(rooms, (room - length, row))
        # Rows follow their longest samples, so that long and short ones do not come in waves.
        return [sorted(row) for row in sorted(rows)]


class Buckets(NamedTuple):
    """Batches of like lengths, in which rows times the longest is at most ``length``."""

    length: int
    max_samples: int | None
    shuffle: bool

    def group_size(self, lengths: Indices) -> int | None:
        usable = lengths >= 0
        ends = np.cumsum(np.maximum(lengths, usable))
        size = int(np.searchsorted(ends, _GROUP_BUCKETS * self.length)) + 1
        if self.max_samples is not None:
            counts = np.cumsum(usable)
            size = min(size, int(np.searchsorted(counts, _GROUP_BUCKETS * self.max_samples)) + 1)
        size = max(size, _GROUP_SAMPLES)
        return size if usable[size:].any() else None

    def fit(self, lengths: Indices, key: int) -> list[list[int]]:
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths >= 0)]
        ordered, buckets, start = np.maximum(lengths[order], 1), [], 0
        while start < len(order):
            longest = int(ordered[start])
            fitting = ordered[
                start : start + min(self.length // longest, self.max_samples or len(order))
            ]
            # A bucket ends early where lengths fall so fast that a sixth of it would be padding.
            full = 6 * np.cumsum(fitting) >= 5 * longest * np.arange(1, len(fitting) + 1)
            stop = start + int(np.count_nonzero(full))
            buckets.append(sorted(order[start:stop].tolist()))
            start = stop
        if not self.shuffle:
            return sorted(buckets)
        return [buckets[at] for at in permute(np.arange(len(buckets)), len(buckets), key).tolist()]
