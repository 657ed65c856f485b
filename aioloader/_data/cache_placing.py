"""Deciding where in a dataset's tree ``cache`` stores samples, and with which kind of node."""

import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

from aioloader._data.cache import CacheNode, is_a_cache
from aioloader._data.node import Node
from aioloader._storage.cache.api import Cache, TemporaryCache, as_cache


def cached(root: Node, cache: Cache | str | os.PathLike[str] | None, key: str | None) -> Node:
    """Return the tree behind ``cache``.

    Over indexed data that is one node. In data with no index, each chain of maps gets a cache of
    its own, and the steps that regroup samples run between them as before.
    """
    if root.traits.random_maps:
        raise ValueError("cache() would freeze the draws of the random_map before it. Swap them.")
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be text, not {key!r}.")
    folder = None if cache is None else as_cache(cache)
    numbers = itertools.count()

    def new(kind: Callable[..., Node], *parts: Any) -> Node:
        if folder is None:
            temporary = TemporaryCache()
            temporary.max_bytes = sys.maxsize  # It keeps to half of the free disk.
            return kind(*parts, temporary, None, shared=False)
        # Two chains may read the same rows, and a key alone would not tell their maps apart.
        number = next(numbers)
        own_key = key if key is None or number == 0 else f"{key}/{number}"
        return kind(*parts, folder, own_key, shared=True)

    def over(node: Node) -> Node:
        if node.traits.is_indexed:
            if not node.is_sized:
                raise TypeError("cache() needs a dataset with __len__.")
            is_worth_it = node is root or (node.traits.runs_users_code and not is_a_cache(node))
            return new(CacheNode, node) if is_worth_it else node
        from aioloader._data import cache_streams  # Indexed data does without it.

        maps, bottom = [], node
        source = bottom.around(over)
        while source is None:
            maps.append(bottom)
            (bottom,) = bottom.parts
            source = bottom.around(over)
        if not maps:
            return source
        if source.traits.streams_files and not source.parts:
            return new(cache_streams.FileRowsCache, node)
        return new(cache_streams.SamplesCache, maps, source)

    return over(root)
