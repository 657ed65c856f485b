"""Grouping: how a rank's samples are cut into batches."""

from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.sharding import Shard


class FixedBatches(NamedTuple):
    """Batches of ``batch_size`` over the offsets of a shard, as many on every rank."""

    batch_size: int
    samples: int
    """How many samples the ranks with the longest share take."""
    real: int
    """How many of those this rank has, which may be one fewer."""
    fills: bool
    """Whether a rank that has one fewer repeats a sample in its place."""
    last_start: int
    """The offset at which the last batch starts, on every rank."""

    @classmethod
    def over(
        cls, shard: Shard, batch_size: int, *, drop_last: bool, fills: bool = True
    ) -> "FixedBatches":
        """Without ``fills``, only a rank that would have nothing for the last step is filled."""
        samples = shard.shortest - shard.shortest % batch_size if drop_last else shard.longest
        last_start = max(samples - 1, 0) // batch_size * batch_size
        if not fills and samples > shard.shortest == last_start:
            # All ranks keep a sample back, so that what is delivered stays the start of the epoch.
            if last_start and batch_size > 1:
                last_start -= 1
            else:
                fills = True
        return cls(batch_size, samples, min(shard.length, samples), fills, last_start)

    @property
    def steps(self) -> int:
        return -(-self.samples // self.batch_size)

    def samples_before(self, step: int) -> int:
        """Return how many samples the longest share has given before a step."""
        return self.samples if step >= self.steps else min(step * self.batch_size, self.last_start)

    def offsets(self, first: int, stop: int) -> Indices:
        """Return the offsets in the shard of the samples from step ``first`` to ``stop``."""
        end = min(self.samples_before(stop), self.samples if self.fills else self.real)
        return np.arange(self.samples_before(first), end, dtype=np.int64)

    def starts(self, first: int, stop: int) -> list[int]:
        """Return where each of those steps starts among their ``offsets``."""
        starts = np.arange(first, min(stop, self.steps), dtype=np.int64) * self.batch_size
        places: list[int] = (
            np.minimum(starts, self.last_start) - self.samples_before(first)
        ).tolist()
        return places

    def padding(self, step: int) -> int:
        """Return how many of a step's last samples only even out the ranks."""
        return max(0, self.samples_before(step + 1) - self.real) if self.fills else 0


def kept_back(rows: int, batch_size: int, world_size: int) -> int:
    """Return how many of an epoch's last ``rows`` move from the last step but one to the last.

    It is the rule of ``FixedBatches`` for orders whose length is known only at their end.
    """
    whole_steps, rest = divmod(rows, batch_size * world_size)
    return world_size if whole_steps and batch_size > 1 and 0 < rest < world_size else 0
