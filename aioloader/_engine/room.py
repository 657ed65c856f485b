"""Fitting a shuffle to the caches that the data passes through.

A shuffle by row comes back to every block all through the epoch, so none may be evicted from a
cache. That decides what ``shuffle=True`` means.

A window's blocks are read again and again until its last row is out. If they do not fit, each
batch downloads or computes them anew, so such a cache is refused before the epoch's first read. One
that passes and still proves too small is noticed by ``Refetches``, which counts what happens.
"""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from aioloader._base.layout import SMALL_BYTES, Layout
from aioloader._base.settings import Settings
from aioloader._data.files import FileNode, file_nodes
from aioloader._data.node import Node
from aioloader._data.source import SourceCursor
from aioloader._order import Shuffle, State
from aioloader._order.modes import resolve
from aioloader._storage.cache.api import Cache

if TYPE_CHECKING:
    from aioloader._data.cache import CacheNode

_MOST_SMALL_BYTES = 4 * SMALL_BYTES
"""The most that a mix's small sources may add up to, since all are read before its first batch."""
_USABLE_SHARE = 0.8
"""How much of a cache the data may take, by sizes that are only estimates."""
_UNBOUNDED_BYTES = 1 << 60
"""A cache in a folder that was given no size has more than this."""
_TOKEN_BYTES_PER_BYTE = 2
"""Tokens seldom take more room than this, for each byte of their text."""


class Shuffling:
    """Resolves a loader's shuffle mode for each source in its open tree of nodes."""

    def __init__(self, shuffle: Shuffle, root: Node) -> None:
        self._shuffle, self._root = shuffle, root

    def mode_of(self, layout: Layout, *, packed: bool = False) -> Shuffle:
        if self._shuffle is not Shuffle.ADAPTIVE:
            return self._shuffle
        if packed:
            # Rows are cut from computed blocks, and by row the first would wait for them all.
            layout = replace(layout, cheap_rows=False)
            if not self._caches_hold_all_tokens():
                layout = replace(layout, local_bytes=None)
        return self._affordable_mode(layout)

    def prepare_caches(self) -> None:
        """Keep a shuffle by row from evicting blocks. Call it before workers take their copies."""
        if self._shuffle not in (Shuffle.ADAPTIVE, Shuffle.GLOBAL):
            return
        if self._has_room_for_small_data:
            self._grow_temporary_caches()
        self._set_quotas()

    def _affordable_mode(self, layout: Layout) -> Shuffle:
        if not self._has_room_for_small_data:
            layout = replace(layout, local_bytes=None)
        return resolve(Shuffle.ADAPTIVE, layout)

    def _set_quotas(self) -> None:
        """Have each ``cache()`` that may be too small store only as many blocks as it can keep."""
        rows: Counter[str] = Counter()
        for node in caches_among(self._root.walk()):
            rows[node.cache.path] += len(node)
        if not rows:
            return
        for node in caches_among(_outside_packs(self._root)):
            layout = node.layout()
            is_unbounded = node.cache.max_bytes >= _UNBOUNDED_BYTES
            # A temporary cache has half of the free disk, which is taken to hold small data.
            is_ample = is_unbounded if node.shared else layout.is_small
            if node.quota is not None or is_ample or not layout.rows:
                continue
            if self._affordable_mode(layout) is Shuffle.GLOBAL:
                room = _USABLE_SHARE * node.cache._limit(0)
                node.quota = int(room * layout.rows / rows[node.cache.path])

    def _grow_temporary_caches(self) -> None:
        """Let the caches that nobody gave a size hold all of the small data."""
        for source in self._small_sources:
            source.make_room_for_all()
        for node in caches_among(self._root.walk()):
            if node.options.keeps and node.layout().is_small:
                node.cache._require(_token_bytes(node.layout()), "the tokens")

    @cached_property
    def _small_sources(self) -> list[FileNode]:
        sources = dict.fromkeys(file_nodes(self._root))
        return [source for source in sources if source.layout().is_small]

    @cached_property
    def _has_room_for_small_data(self) -> bool:
        layouts = [source.layout() for source in self._small_sources]
        if sum(layout.local_bytes or 0 for layout in layouts) > _MOST_SMALL_BYTES:
            return False
        # Readers that were given caches are likely to share one.
        bounded = [layout for layout in layouts if layout.costly and layout.cache_bytes]
        needed = sum(layout.decoded_bytes for layout in bounded)
        return all(needed <= _USABLE_SHARE * (layout.cache_bytes or 0) for layout in bounded)

    def _caches_hold_all_tokens(self) -> bool:
        """Tell whether the caches of ``cache()`` do, by the samples that were computed at open."""
        needed: Counter[tuple[str, int]] = Counter()
        for node in caches_among(self._root.walk()):
            if not node.shared:
                continue
            if node.row_bytes:
                size = int(len(node) * statistics.fmean(node.row_bytes))
            else:  # No coroutine is awaited at open.
                size = _token_bytes(node.layout())
            needed[node.cache.path, node.cache.max_bytes] += size
        return all(size <= _USABLE_SHARE * room for (_, room), size in needed.items())


def _token_bytes(layout: Layout) -> int:
    return _TOKEN_BYTES_PER_BYTE * max(layout.decoded_bytes, layout.local_bytes or 0)


def caches_among(nodes: Iterator[Node]) -> "list[CacheNode]":
    candidates = [node for node in nodes if node.traits.is_cached]
    if not candidates:  # Plain data is spared the import of the cache.
        return []
    from aioloader._data.cache import cache_nodes

    return cache_nodes(candidates)


def _outside_packs(node: Node) -> Iterator[Node]:
    """Walk the nodes that are read sample by sample. ``pack`` cuts its rows from whole blocks."""
    is_a_pack = node.traits.is_packed and not any(part.traits.is_packed for part in node.parts)
    if not is_a_pack:
        yield node
        for part in node.parts:
            yield from _outside_packs(part)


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
