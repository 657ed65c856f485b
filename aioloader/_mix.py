"""``mix``, which checks its arguments and returns an endless dataset."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from aioloader._data.mix import MixNode, sources_of
from aioloader._data.node import Node
from aioloader._data.pack import packs_in
from aioloader._data.stream import OLDER_NODE, tree_before_version_4, tree_of
from aioloader._dataset import IterableDataset, dataset_over


def mix(datasets: Mapping[str, Any], weights: Mapping[str, float]) -> IterableDataset:
    """Interleave datasets without end, so that each has its weight's share of any first rows.

    A source that runs out starts its next epoch. Weights count rows, so over packed sources
    they count tokens. A saved state is keyed by name, and loads under other weights and sources.
    """
    if not (isinstance(datasets, Mapping) and isinstance(weights, Mapping)):
        raise TypeError('mix() takes two mappings, as in mix({"web": web}, {"web": 1.0}).')
    if not all(isinstance(name, str) and name for name in datasets):
        raise TypeError(f"The names of a mix must be text, but they are {list(datasets)}.")
    if odd := datasets.keys() ^ weights.keys():
        raise ValueError(f"mix() needs the same names in datasets and weights. {odd} are in one.")
    for name, weight in weights.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"The weight of {name!r} must be a number from 0 up, not {weight!r}.")
    if not any(weights.values()):
        raise ValueError("mix() needs at least one source with a weight above 0.")
    names = sorted(datasets)
    sources = {name: _source(name, datasets[name]) for name in names}
    node = MixNode(sources, {name: float(weights[name]) for name in names})
    leaves = list(sources_of(node))
    if len(dict(leaves)) < len(leaves):
        raise ValueError("Two sources have one name, since a nested one is named outer/inner.")
    lengths = {name: pack.options.length for name, leaf in leaves for pack in packs_in(leaf)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The sources of a mix must be packed to one length, not to {lengths}.")
    mixture: IterableDataset = dataset_over(node)
    older = {name: tree_before_version_4(datasets[name]) for name in names}
    if any(one is not None for one in older.values()):
        sources |= {name: one for name, one in older.items() if one is not None}
        vars(mixture)[OLDER_NODE] = MixNode(sources, node.weights)
    return mixture


def _source(name: str, dataset: Any) -> Node:
    try:
        node = tree_of(dataset)
    except TypeError as error:
        raise TypeError(f"The source {name!r} cannot be mixed. {error}") from None
    if node.traits.is_indexed and not node.is_sized:
        raise TypeError(f"The source {name!r} has no __len__, which mix() needs. Define one.")
    return node
