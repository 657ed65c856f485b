"""What ``shuffle=True`` means once the caches that the data passes through are counted in.

A shuffle by row comes back to every block all through the epoch. Where blocks are decoded or
computed into a cache, that cache must therefore hold them all.
"""

import statistics
from collections import Counter
from dataclasses import replace
from functools import cached_property

from aioloader._base.layout import SMALL_BYTES, Layout
from aioloader._datasets.caching.node import CacheNode
from aioloader._datasets.node import Node
from aioloader._datasets.sources import SourceNode
from aioloader._order.modes import Shuffle, resolve

_MOST_SMALL_BYTES = 4 * SMALL_BYTES
"""The most that a mix's small sources may add up to, since all are read before its first batch."""
_USABLE_SHARE = 0.8
"""How much of a cache the data may take, by sizes that are only estimates."""
_TOKEN_BYTES_PER_BYTE = 2
"""Tokens seldom take more room than this, for each byte of their text."""


class Shuffling:
    """Resolves a loader's shuffle mode for each source in its open tree of nodes."""

    def __init__(self, shuffle: Shuffle, root: Node, window_bytes: int | None) -> None:
        self._shuffle, self._root, self._window_bytes = shuffle, root, window_bytes

    def mode_of(self, layout: Layout, *, packed: bool = False) -> Shuffle:
        if self._shuffle is not Shuffle.ADAPTIVE:
            return self._shuffle
        if not self._has_room_for_small_data:
            layout = replace(layout, local_bytes=None)
        if packed:
            # Rows are cut from computed blocks, and by row the first would wait for them all.
            layout = replace(layout, cheap_rows=False)
        # With no sign that windows are wanted, too small a cache is refused when the pass starts.
        if (packed or self._window_bytes is not None) and not self._caches_hold_all_samples():
            layout = replace(layout, cheap_rows=False, local_bytes=None)
        return resolve(self._shuffle, layout)

    def grow_temporary_caches(self) -> None:
        """Let the caches that nobody gave a size hold all of the small data.

        It must be called before the workers take their copies of them.
        """
        by_row = self._shuffle in (Shuffle.ADAPTIVE, Shuffle.GLOBAL)
        if not (by_row and self._has_room_for_small_data):
            return
        for source in self._small_sources:
            source.make_room_for_all()
        for node in self._root.walk():
            if isinstance(node, CacheNode) and node.keeps and (layout := node.layout()).is_small:
                size = max(layout.decoded_bytes, layout.local_bytes or 0)
                node.cache._require(_TOKEN_BYTES_PER_BYTE * size, "the tokens")

    @cached_property
    def _small_sources(self) -> list[SourceNode]:
        sources = dict.fromkeys(one for one in self._root.walk() if isinstance(one, SourceNode))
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

    def _caches_hold_all_samples(self) -> bool:
        """Tell whether the caches of ``cache()`` do, by the samples that were computed at open."""
        needed: Counter[tuple[str, int]] = Counter()
        for node in dict.fromkeys(self._root.walk()):
            if isinstance(node, CacheNode) and node.shared and node.row_bytes:
                size = int(len(node) * statistics.fmean(node.row_bytes))
                needed[node.cache.path, node.cache.max_bytes] += size
        return all(size <= _USABLE_SHARE * room for (_, room), size in needed.items())
