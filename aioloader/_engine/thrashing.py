"""Noticing an order that makes the cache fetch the same blocks again and again."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from aioloader._base.layout import Layout
from aioloader._data.keys import Keys
from aioloader._storage.cache.temporary import DEFAULT_BYTES

_WATCHED_SAMPLES = 200_000
_BEARABLE_REFETCHES = 16


class ThrashWatch:
    """Plays a loader's first keys through a model of its cache, and warns once if they thrash."""

    def __init__(self, layout: Layout, cache_bytes: int) -> None:
        base = layout.scattered.base if layout.scattered else layout
        self._layout, self._cache_bytes = layout, cache_bytes
        self._edges = np.cumsum(base.block_rows)
        self._capacity = max(1, cache_bytes // base.block_bytes)
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._fetched: set[int] = set()
        self._refetches = 0
        self._samples_left = _WATCHED_SAMPLES

    @classmethod
    def of(cls, layout: Layout) -> "ThrashWatch | None":
        """Return a watch for data that passes through a cache that it does not fit."""
        base = layout.scattered.base if layout.scattered else layout
        cache_bytes = base.cache_bytes or DEFAULT_BYTES
        grows = base.is_small and base.cache_bytes is None  # A temporary cache holds all of it.
        fits = grows or base.decoded_bytes <= cache_bytes
        return cls(layout, cache_bytes) if base.costly and not fits else None

    def observe(self, batches: Sequence[Keys]) -> None:
        for keys in batches if self._samples_left > 0 else ():
            self._samples_left -= len(keys)
            for block in self._blocks_of(keys):
                self._use(block)
            if self._refetches > max(_BEARABLE_REFETCHES, len(self._fetched) // 2):
                self._samples_left = 0
                warnings.warn(
                    "This order comes back to blocks after the cache has dropped them, so they "
                    f"are fetched or decoded many times an epoch. The cache holds "
                    f"{self._cache_bytes:,} bytes. Pass the reader a larger Cache, or use "
                    "shuffle=True with a shuffle_window of under half of that.",
                    stacklevel=1,
                )
                return

    def _blocks_of(self, keys: Keys) -> list[int]:
        if isinstance(keys, list):
            keys = np.array([key for key in keys if isinstance(key, int | np.integer)], np.int64)
        rows = keys[(keys >= 0) & (keys < self._layout.rows)]
        if self._layout.scattered is not None:
            rows = self._layout.scattered.rows[rows]
        return list(dict.fromkeys(np.searchsorted(self._edges, rows, side="right").tolist()))

    def _use(self, block: int) -> None:
        if block in self._cached:
            self._cached.move_to_end(block)
            return
        self._refetches += block in self._fetched
        self._fetched.add(block)
        self._cached[block] = None
        if len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
