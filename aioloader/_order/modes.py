"""The shuffle modes, each as a function from positions in the epoch to indices."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.layout import Layout
from aioloader._order.permutation import derive_seed, permute, permute_within, span_of
from aioloader._order.sharding import run_edges

_GLOBAL_UP_TO = 100_000_000
# Keeps the order's key apart from whatever else is keyed on (seed, epoch).
_PURPOSE = int.from_bytes(b"order")


class Shuffle(StrEnum):
    """How an epoch is shuffled. ``shuffle=True`` means ``ADAPTIVE``."""

    FALSE = "false"
    """Rows come as they are stored."""
    ADAPTIVE = "adaptive"
    """``GLOBAL``, but ``PARTIAL`` for remote blocks, and for large data that is compressed."""
    GLOBAL = "global"
    """Any row may come at any position."""
    PARTIAL = "partial"
    """Blocks are permuted, then rows within a window of blocks."""
    FILES = "files"
    """Files are permuted, and each one's rows stay in order."""
    INFILE = "infile"
    """Files stay in order, and each one's rows are permuted."""


class Order(NamedTuple):
    """One epoch's indices, for all ranks together."""

    size: int
    at: Callable[[Indices], Indices]
    """Returns the indices at some positions in ``range(size)``."""
    repeats: bool = False
    """Whether an index may come more than once."""
    windows: Indices | None = None
    """Under ``PARTIAL``, the positions at which the windows start, and then ``size``."""


def epoch_key(seed: int, epoch: int) -> int:
    return derive_seed(_PURPOSE, seed, epoch)


def resolve(shuffle: Shuffle, layout: Layout) -> Shuffle:
    """Return the mode that ``shuffle`` means for this data."""
    if shuffle is not Shuffle.ADAPTIVE:
        return shuffle
    if layout.is_small:
        return Shuffle.GLOBAL
    costly = layout.costly or (layout.scattered is not None and layout.scattered.base.costly)
    if (costly and not layout.cheap_rows) or layout.rows > _GLOBAL_UP_TO:
        return Shuffle.PARTIAL
    return Shuffle.GLOBAL


def mode_order(shuffle: Shuffle, layout: Layout, key: int, *, runs: int) -> Order:
    """Return a mode's order. ``PARTIAL`` never mixes rows of two of the ``runs`` equal runs."""
    match resolve(shuffle, layout):
        case Shuffle.GLOBAL:
            return shuffled(layout.rows, layout.rows, key)
        case Shuffle.PARTIAL:
            return _partial(layout, key, runs)
        case Shuffle.FILES:
            return Order(layout.rows, _PermutedSpans(layout.file_rows, key).at)
        case Shuffle.INFILE:
            edges = edges_of(layout.file_rows)
            return Order(layout.rows, lambda positions: permute_within(positions, edges, key))
        case _:
            return in_order(layout.rows)


def in_order(rows: int) -> Order:
    return Order(rows, lambda positions: positions)


def shuffled(rows: int, size: int, key: int) -> Order:
    """Return ``size`` indices from one permutation of ``range(rows)`` after another."""
    if size <= rows:
        return Order(size, lambda positions: permute(positions, rows, derive_seed(key, 0)))

    def at(positions: Indices) -> Indices:
        starts = np.unique(positions - positions % rows)
        return permute_within(positions, np.union1d(starts, starts + rows), key) % rows

    return Order(size, at, repeats=True)


def _partial(layout: Layout, key: int, runs: int) -> Order:
    blocks = _PermutedSpans(layout.block_rows, derive_seed(key, 0))
    windows = _window_edges(blocks.edges, run_edges(layout.rows, runs), layout.window)
    row_key = derive_seed(key, 1)

    def at(positions: Indices) -> Indices:
        return blocks.at(permute_within(positions, windows, row_key))

    return Order(layout.rows, at, windows=windows)


def _window_edges(blocks: Indices, runs: Indices, window: int) -> Indices:
    """Cut at the start of each run, and from there on after every ``window`` blocks."""
    first_of_run = span_of(runs, blocks)[span_of(blocks, runs)]
    place_in_run = np.arange(len(blocks)) - first_of_run
    return np.sort(np.concatenate([runs, blocks[place_in_run % window == 0]]))


class _PermutedSpans:
    """Files or blocks in a random order, each one's rows staying together and in order."""

    def __init__(self, rows: Indices, key: int) -> None:
        rows = rows[rows > 0]
        order = permute(np.arange(len(rows), dtype=np.int64), len(rows), key)
        self.edges = edges_of(rows[order])
        self._shifts = edges_of(rows)[order] - self.edges[:-1]

    def at(self, positions: Indices) -> Indices:
        return positions + self._shifts[span_of(positions, self.edges)]
