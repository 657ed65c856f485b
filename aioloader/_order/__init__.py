"""Which sample comes when: pure functions of (layout, seed, epoch, position), with no I/O."""

from aioloader._order.buckets import BucketSampler
from aioloader._order.modes import Shuffle
from aioloader._order.permutation import derive_seed, permute
from aioloader._order.samplers import (
    SAMPLER_EPOCH,
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    is_ours,
)
from aioloader._order.schedule import BatchIndices, Schedule
from aioloader._order.state import State, start_state

__all__ = [
    "SAMPLER_EPOCH",
    "BatchIndices",
    "BatchSampler",
    "BucketSampler",
    "RandomSampler",
    "Sampler",
    "Schedule",
    "SequentialSampler",
    "Shuffle",
    "State",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
    "derive_seed",
    "is_ours",
    "permute",
    "start_state",
]
