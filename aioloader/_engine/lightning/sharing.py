"""Which share of the data a loader takes under a Lightning trainer."""

import sys
from typing import Any

from aioloader._data.adapters import is_indexed
from aioloader._data.streams import Stream
from aioloader._engine.ranks import WAYS_TO_SHARE, GivenRanks


def share_under(trainer: Any, given: GivenRanks, dataset: Any) -> tuple[int, int]:
    """Return a loader's rank and world size, or raise ``ValueError`` if it was given others."""
    if given.world_size == 1:
        return 0, 1
    # These are what Lightning gives a DistributedSampler. One model's shards have the same rank.
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    rank, world_size = ranks["rank"], ranks["num_replicas"]
    if given.world_size not in (None, world_size) or given.rank not in (None, rank):
        raise ValueError(
            f"The loader was given rank={given.rank} and world_size={given.world_size}, but the "
            f"trainer's data-parallel ones are rank={rank} and world_size={world_size}. Leave both "
            "out, and the loader takes the trainer's."
        )
    if given.world_size is None and world_size > 1 and (why := _may_shard_itself(trainer, dataset)):
        raise ValueError(
            f"The trainer has {world_size} data-parallel ranks, and {why}, so the data may already "
            f"keep to its rank's share. {WAYS_TO_SHARE}"
        )
    return rank, world_size


def _may_shard_itself(trainer: Any, dataset: Any) -> str | None:
    """Return why Lightning would leave it to the program to share this data out, if it would."""
    if not trainer._accelerator_connector.use_distributed_sampler:
        return "use_distributed_sampler=False"
    stream = None if is_indexed(dataset) else Stream.of(dataset).iterable
    if isinstance(stream, sys.modules["torch.utils.data"].IterableDataset):
        return f"{type(stream).__name__} is an IterableDataset of torch's"
    return None
