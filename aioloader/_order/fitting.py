"""Placing whole samples into rows or buckets by their lengths.

A length of -1 marks a sample that is skipped. Checkpoints depend on every constant here.
"""

import bisect
import math
from typing import NamedTuple, Protocol

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Array, Indices, edges_of
from aioloader._order.permutation import permute

_GROUP_SAMPLES = 1024
_LEAST_GROUP_ROWS = 4
_GROUP_BUCKETS = 128
_LEAST_FLOAT = 1 << 52
"""The bits of the smallest normal float, read as an integer."""


class Fitted(NamedTuple):
    """The rows that one group of samples is placed into."""

    places: Indices
    """The places of the samples in the group, row after row, and ascending within each."""
    edges: Indices
    """Where each row starts among them, and where the last one ends."""

    @property
    def rows(self) -> int:
        return len(self.edges) - 1

    @classmethod
    def of(cls, places: Indices, rows: Indices, ranks: Indices) -> "Fitted":
        """Return the rows, given the row of each sample, and each row's place in the result."""
        rows = ranks[rows]
        order = np.argsort(rows * (int(places.max(initial=0)) + 1) + places)
        return cls(places[order], edges_of(np.bincount(rows, minlength=len(ranks))))


class Fitting(Protocol):
    """A rule that divides samples into groups, and places each group's samples into rows."""

    @property
    def length(self) -> int:
        """The most tokens that one sample may have."""

    def group_size(self, lengths: Indices) -> int | None:
        """Return how many of these first samples make a group, or ``None`` if more must be seen.

        Seeing more never changes an answer, and a usable sample always follows the group.
        """

    def fit(self, lengths: Indices, key: int) -> Fitted:
        """Place the samples of one group into rows."""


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

    def fit(self, lengths: Indices, key: int) -> Fitted:
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths > 0)]
        rows = _best_rows(lengths[order], self.length)
        # Rows follow their longest samples, so that long and short ones do not come in waves.
        opens_a_row = np.diff(np.maximum.accumulate(rows), prepend=-1) > 0
        return Fitted.of(order, rows, _ranks(order[opens_a_row]))


def _best_rows(lengths: Indices, capacity: int) -> Indices:
    """Return the row of each length in turn: the fullest that has room, or else a new one."""
    if native.compiled is not None:
        found = np.empty(len(lengths), np.int64)
        native.compiled.best_fit(native.int64s(lengths), capacity, found)
        return found
    rows, count = [], 0
    rooms: list[tuple[int, int]] = []
    for length in lengths.tolist():
        at = bisect.bisect_left(rooms, (length,))
        if at < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row, count = capacity, count, count + 1
        rows.append(row)
        if room > length:
            bisect.insort(rooms, (room - length, row))
    return np.array(rows, np.int64)


def _ranks(values: Indices) -> Indices:
    """Return the place that each of these distinct values has once they are sorted."""
    return values.argsort().argsort()


def encode_lengths(lengths: Array) -> Indices:
    """Return lengths that may be floats as integers, which is all that a cursor's table holds.

    A whole length stands for itself. Any other is given by its bits, which are far above every
    whole length, so nothing is rounded and a skipped sample keeps its -1.
    """
    floats = np.array(lengths, np.float64)
    bits = floats.view(np.int64)
    is_whole = (bits < _LEAST_FLOAT) | ((floats == np.floor(floats)) & (floats < _LEAST_FLOAT))
    return np.where(is_whole, np.minimum(floats, _LEAST_FLOAT).astype(np.int64), bits)


def decode_lengths(encoded: Indices) -> Array:
    """Return the lengths that ``encode_lengths`` was given, as floats."""
    floats = np.maximum(encoded, 0).view(np.float64)
    return np.where(encoded < _LEAST_FLOAT, encoded, floats)


class Buckets(NamedTuple):
    """Batches of like lengths, in which rows times the longest is at most ``max_tokens``.

    It is given lengths from ``encode_lengths``. Floats meet only comparisons, products, floor
    division and sums from left to right, which give the same on every machine.
    """

    max_tokens: float
    max_samples: int | None
    shuffle: bool

    @property
    def length(self) -> int:
        return math.ceil(self.max_tokens)

    def group_size(self, lengths: Indices) -> int | None:
        usable, sizes = lengths >= 0, decode_lengths(lengths)
        ends = np.cumsum(np.where(sizes > 0, sizes, usable * min(1, self.max_tokens)))
        size = int(np.searchsorted(ends, _GROUP_BUCKETS * self.max_tokens)) + 1
        if self.max_samples is not None:
            counts = np.cumsum(usable)
            size = min(size, int(np.searchsorted(counts, _GROUP_BUCKETS * self.max_samples)) + 1)
        size = max(size, _GROUP_SAMPLES)
        return size if usable[size:].any() else None

    def fit(self, lengths: Indices, key: int) -> Fitted:
        sizes = decode_lengths(lengths)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= 0)]
        # An empty sample counts as a short one, or a batch could have any number of them.
        shortest = sizes[sizes > 0].min(initial=min(1, self.max_tokens))
        ordered, counts, start = np.maximum(sizes[order], shortest), [], 0
        numbers = np.arange(1, len(order) + 1)
        while start < len(order):
            longest = ordered.item(start)
            rows = int(min(self.max_tokens // longest, self.max_samples or len(order)))
            fitting = ordered[start : start + rows]
            # A bucket ends early where lengths fall so fast that a sixth of it would be padding.
            full = 6 * fitting.cumsum() >= 5 * longest * numbers[: len(fitting)]
            counts.append(int(np.count_nonzero(full)))
            start += counts[-1]
        buckets = np.arange(len(counts))
        if self.shuffle:
            ranks = permute(buckets, len(buckets), key).argsort()
        else:
            ranks = _ranks(np.minimum.reduceat(order, edges_of(counts)[:-1]))
        return Fitted.of(order, np.repeat(buckets, counts), ranks)
