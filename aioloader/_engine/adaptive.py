"""What ``shuffle=True`` means once the caches that the data passes through are counted in.

A shuffle by row comes back to every block all through the epoch. Where blocks are decoded or
computed into a cache, none of them may therefore be evicted.
"""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from aioloader._base.layout import SMALL_BYTES, Layout
from aioloader._data.files import FileNode, file_nodes
from aioloader._data.node import Node
from aioloader._order.modes import Shuffle, resolve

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
