"""The check, before an epoch's first read, that every cache can hold its shuffle window.

A window's blocks are read again and again until its last row is out. If they do not fit, each
batch downloads or computes them anew, so such a cache is refused. A cache that passes and still
proves too small is noticed by ``Refetches``, which counts what really happens.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from aioloader._base.layout import Layout
from aioloader._base.settings import Settings
from aioloader._data.files import file_nodes
from aioloader._data.node import Node
from aioloader._data.source import SourceCursor
from aioloader._engine.adaptive import caches_among
from aioloader._order import Shuffle, State
from aioloader._storage.cache.api import Cache

_MARGIN_OF_ERROR = 2
"""The size of a computed sample is estimated from a few, and may be this many times too high."""
_WINDOWS_TO_READ_AHEAD = 3.5
"""With less room, computing the next window would evict the current one before the last."""


def fit_schedule(
    node: Node, layout: Layout, start: State, sampler: Any, settings: Settings
) -> None:
    """Check the caches of plain indexed data. A sampler's order has no windows of rows."""
    rows = _window_rows(layout, start) if sampler is None else 0
    blocks = _window_blocks(layout, start, settings.shuffle_window)
    _check_room([_Window(node, rows, blocks)], shuffled=True)


def fit_sources(sources: Sequence[SourceCursor], settings: Settings, workers: int) -> None:
    """Check the sources' caches, and measure as far ahead as those have room for."""
    windows, shuffled = [], False
    for source in sources:
        layout = source.whole_layout
        if caches := caches_among(source.node.walk()):
            blocks = sum(len(cache.blocks) for cache in caches)
            source.chunk_rows = max(8, 2 * workers) * -(-layout.rows // max(blocks, 1))
        rows = _window_rows(layout, source.start)
        mixed = _window_blocks(layout, source.start, settings.shuffle_window)
        windows.append(_Window(source.node, rows or source.chunk_rows, mixed))
        shuffled |= rows > 0
    room = _check_room(windows, shuffled=shuffled) / _WINDOWS_TO_READ_AHEAD
    if room < 1:
        for source in sources:
            source.chunk_rows = max(1, int(source.chunk_rows * room))
            source.reads_ahead = not shuffled


class _Window(NamedTuple):
    """How much of a dataset its order has in use at a time. A mix has one for each source."""

    node: Node
    rows: int
    blocks: int


def _window_rows(layout: Layout, state: State) -> int:
    """Return how many rows a state's order mixes at a time, or 0 if it keeps to one block."""
    if state.order in (Shuffle.FALSE, Shuffle.FILES):
        return 0
    if state.order == Shuffle.INFILE:
        return int(layout.file_rows.max())
    if state.order == Shuffle.PARTIAL:
        blocks = state.blocks_to_shuffle(layout)
        rows_per_block = -(-layout.rows // max(blocks.blocks, 1))
        return min(layout.rows, blocks.window * rows_per_block)
    return layout.rows


def _window_blocks(layout: Layout, state: State, shuffle_window: int | None) -> int:
    """Return how many blocks are read together. Only a partial shuffle's state records that."""
    if state.order == Shuffle.PARTIAL:
        return state.blocks_to_shuffle(layout).window
    return layout.window_of(shuffle_window)


def _check_room(windows: Sequence[_Window], *, shuffled: bool) -> float:
    """Refuse a user's cache that cannot hold its window, and grow a temporary one. It blocks.

    The result is how many times over the tightest cache of computed samples holds its windows.
    """
    typical: Counter[str] = Counter()
    mean: Counter[str] = Counter()
    caches: dict[str, Cache] = {}
    for root, rows, blocks in windows:
        for reader in file_nodes(root):
            reader.make_room_for_window(blocks)
        measured = [node for node in caches_among(root.walk()) if node.row_bytes]
        for node in measured:
            if node.quota is not None:
                continue  # It stores only the blocks that it can keep.
            share = min(rows / len(measured), len(node))
            path = node.cache.path
            caches[path] = node.cache
            typical[path] += int(share * statistics.median(node.row_bytes))
            mean[path] += int(share * statistics.fmean(node.row_bytes))
    for path, cache in caches.items():
        if shuffled and typical[path] > _MARGIN_OF_ERROR * cache.max_bytes:
            cache._require_window(typical[path], "the computed samples")
    spare = (cache.max_bytes / max(mean[path], 1) for path, cache in caches.items())
    return min(spare, default=float("inf"))
