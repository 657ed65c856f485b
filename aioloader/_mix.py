"""``mix``, which checks its arguments and returns an endless dataset."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from aioloader._data.api import node_of
from aioloader._data.composed import ComposedDataset
from aioloader._data.composition import Composition, Mixture, Packed
from aioloader._data.user import is_indexed


def mix(datasets: Mapping[str, Any], weights: Mapping[str, float]) -> ComposedDataset:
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
    sources = {name: _composition_of(name, datasets[name]) for name in names}
    mixture = Mixture(sources, {name: float(weights[name]) for name in names})
    leaves = list(mixture.leaves())
    if len(dict(leaves)) < len(leaves):
        raise ValueError("Two sources have one name, since a nested one is named outer/inner.")
    lengths = {name: leaf.pack.options.length for name, leaf in leaves if isinstance(leaf, Packed)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The sources of a mix must be packed to one length, not to {lengths}.")
    return ComposedDataset(mixture)


def _composition_of(name: str, dataset: Any) -> Composition:
    if isinstance(dataset, ComposedDataset):
        return dataset._composition
    if isinstance(dataset, str | bytes) or not is_indexed(dataset) or not node_of(dataset).is_sized:
        raise TypeError(
            f"The source {name!r} is a {type(dataset).__name__}, but mix() needs indexed datasets. "
            "Read the files without stream=True, or give it __getitem__ and __len__."
        )
    return node_of(dataset)
