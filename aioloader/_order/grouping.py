"""Grouping: how a rank's samples are cut into batches."""

from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.sharding import Shard


class FixedBatches(NamedTuple):
    """Batches of ``batch_size`` over the offsets of a shard, as many on every rank."""

    batch_size: int
    samples: int
    """How many samples each rank takes, with its padding."""
    real: int
    """How many of those are this rank's own, and not padding."""

    @classmethod
    def over(cls, shard: Shard, batch_size: int, *, drop_last: bool) -> "FixedBatches":
        samples = shard.shortest - shard.shortest % batch_size if drop_last else shard.longest
        return cls(batch_size, samples, min(shard.length, samples))

    @property
    def steps(self) -> int:
        return -(-self.samples // self.batch_size)

    def samples_before(self, step: int) -> int:
        return min(step * self.batch_size, self.samples)

    def offsets(self, first: int, stop: int) -> Indices:
        """Return the offsets in the shard of the samples from step ``first`` to ``stop``."""
        return np.arange(self.samples_before(first), self.samples_before(stop), dtype=np.int64)

    def padding(self, step: int) -> int:
        """Return how many of a step's last samples only even out the ranks."""
        return max(0, self.samples_before(step + 1) - self.real)
