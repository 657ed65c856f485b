"""Choosing a loader's planner from its arguments."""

import os
import sys
from typing import Any

from aioloader._data.api import node_of
from aioloader._data.streams import Stream
from aioloader._data.user import is_indexed
from aioloader._engine.planning.computed import ComputedPlanner
from aioloader._engine.planning.iterated import IteratedPlanner
from aioloader._engine.planning.protocol import Planner
from aioloader._engine.planning.sampler_items import SamplerItems
from aioloader._engine.planning.stream_items import StreamItems
from aioloader._engine.settings import Settings
from aioloader._order import BucketSampler, Shuffle, is_ours


def choose_planner(
    dataset: Any, settings: Settings, shuffle: Shuffle, sampler: Any, batch_sampler: Any
) -> Planner:
    """Return the planner for these arguments, or raise if they do not go together."""
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(
            "DataLoader takes a dataset, not a path. Pass the path to read_mindrecord, read_tar, "
            "read_jsonl, read_parquet or read_npy."
        )
    order = sampler if batch_sampler is None else batch_sampler
    composed = sys.modules.get("aioloader._data.composed")  # Most loaders never import it.
    is_composed = composed is not None and isinstance(dataset, composed.ComposedDataset)
    if is_composed or (type(batch_sampler) is BucketSampler and is_indexed(dataset)):
        from aioloader._engine.planning.walked import WalkedPlanner

        if not is_composed:
            return WalkedPlanner(batch_sampler, node_of(dataset), settings, shuffle)
        if order is not None:
            raise ValueError("Packed and mixed rows have no index, so they take no sampler.")
        return WalkedPlanner(dataset._composition, dataset._node, settings, shuffle)
    if not is_indexed(dataset):
        stream, shuffles = Stream.of(dataset), shuffle is not Shuffle.FALSE
        if order is not None or (shuffles and stream.files is None):
            raise ValueError(
                "A stream comes in its own order, so it takes no shuffle, sampler or "
                "batch_sampler. Give the dataset __getitem__ and __len__ to use them."
            )
        if shuffle in (Shuffle.GLOBAL, Shuffle.INFILE):
            raise ValueError(
                f"Shuffle.{shuffle.name} needs an index of the rows, which stream=True does not "
                "make. Leave stream=True out, or pass shuffle=True or Shuffle.FILES."
            )
        return IteratedPlanner(StreamItems(stream, settings, shuffle), settings)
    if order is not None and not is_ours(sampler):
        if settings.world_size > 1:
            raise ValueError(
                "A sampler of your own may already shard, so it excludes world_size > 1. Shard "
                "in the sampler and leave rank and world_size out, or use one of aioloader's."
            )
        items = SamplerItems(node_of(dataset), settings, order, batched=batch_sampler is not None)
        return IteratedPlanner(items, settings)
    if settings.max_wait is not None:
        raise ValueError("max_wait is for streams. An indexed dataset never has to wait.")
    node = node_of(dataset)
    if not node.is_sized:
        raise TypeError(
            f"A {type(dataset).__name__} has no __len__. Define one, or pass a sampler."
        )
    return ComputedPlanner(node, settings, shuffle, sampler)
