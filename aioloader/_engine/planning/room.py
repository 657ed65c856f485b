"""Checking that caches have room for the shuffle windows that pass through them."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable

from aioloader._base.layout import Layout
from aioloader._data.caching.node import CacheNode
from aioloader._data.node import Node
from aioloader._order import Shuffle, State
from aioloader._storage.errors import NoRoomError

_SURELY_TOO_SMALL = 2
"""Sizes are estimated from a few samples, so a smaller excess only warns."""


def window_rows(layout: Layout, state: State) -> int:
    """Return how many rows a state's order mixes at a time, or 0 if it keeps to one block."""
    if state.order in (Shuffle.FALSE, Shuffle.FILES):
        return 0
    blocks = state.blocks_to_shuffle(layout)
    if state.order == Shuffle.PARTIAL:
        return min(layout.rows, blocks.window * -(-layout.rows // max(blocks.blocks, 1)))
    return int(layout.file_rows.max()) if state.order == Shuffle.INFILE else layout.rows


def check_room(windows: Iterable[tuple[Node, int]], *, shuffled: bool) -> float:
    """Return how many times over the tightest cache holds its windows, given as nodes and rows.

    Shuffled windows that do not fit would be computed again for every batch, so they are refused.
    """
    typical: dict[str, float] = defaultdict(float)
    mean: dict[str, float] = defaultdict(float)
    sizes: dict[str, int] = {}
    for node, rows in windows:
        caches = [one for one in node.walk() if isinstance(one, CacheNode) and one.row_bytes]
        for one in caches:
            if one.quota is not None:
                continue
            share = min(rows / len(caches), len(one))
            typical[one.cache.path] += share * statistics.median(one.row_bytes)
            mean[one.cache.path] += share * statistics.fmean(one.row_bytes)
            sizes[one.cache.path] = one.cache.max_bytes
    for path, needed in typical.items():
        if shuffled and needed > sizes[path]:
            message = (
                f"The shuffle windows do not fit the cache in {path}: max_bytes is {sizes[path]}, "
                f"and they need about {needed:.0f} bytes. Raise it, or pass Shuffle.PARTIAL with a "
                "smaller shuffle_window."
            )
            if needed > _SURELY_TOO_SMALL * sizes[path]:
                raise NoRoomError(message)
            warnings.warn(message, stacklevel=1)
    return min((sizes[path] / max(mean[path], 1) for path in sizes), default=float("inf"))
