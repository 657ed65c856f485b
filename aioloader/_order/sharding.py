"""Sharding: which positions of an epoch each rank takes.

A position stands for whatever is dealt to the ranks, be it a sample or a whole batch.
"""

from collections.abc import Sequence

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import span_of


def run_edges(size: int, world_size: int) -> Indices:
    """Cut ``range(size)`` into one run a rank. The first runs may be longer by one."""
    share, extra = divmod(size, world_size)
    ranks = np.arange(world_size + 1, dtype=np.int64)
    return ranks * share + np.minimum(ranks, extra)


class Shard:
    """One rank's share of the positions of an epoch that are left after the first ``position``."""

    def __init__(self, size: int, position: int, *, rank: int, world_size: int) -> None:
        self.shortest, extra = divmod(size - position, world_size)
        """The length of the shortest share on any rank."""
        self.longest = self.shortest + (extra > 0)
        self.length = self.shortest + (rank < extra)

    def positions(self, offsets: Indices) -> Indices:
        """Return the positions at these offsets in the share. Past its end, they are repeats."""
        raise NotImplementedError


class StridedShard(Shard):
    """``shard_by="row"``: ranks take positions in turn, so what is left is always one tail."""

    def __init__(self, size: int, position: int, *, rank: int, world_size: int) -> None:
        super().__init__(size, position, rank=rank, world_size=world_size)
        self._size, self._first, self._stride = size, position + rank, world_size

    def positions(self, offsets: Indices) -> Indices:
        return (self._first + offsets * self._stride) % self._size


class ContiguousShard(Shard):
    """``shard_by="block"``: each rank takes one run of positions.

    A resize joins the unread ends of the old runs and cuts that into new ones, so a position is
    found by undoing the resizes, last first. ``resizes`` has each earlier world size of the
    epoch, and the position at which it ended.
    """

    def __init__(
        self,
        size: int,
        position: int,
        resizes: Sequence[tuple[int, int]],
        *,
        rank: int,
        world_size: int,
    ) -> None:
        super().__init__(size, position, rank=rank, world_size=world_size)
        self._unread: list[tuple[Indices, int]] = []
        began = 0
        for ranks, ended in resizes:
            self._unread.append((run_edges(size - ended, ranks), (ended - began) // ranks))
            began = ended
        start, stop = run_edges(size - began, world_size)[rank : rank + 2].tolist()
        # With fewer rows than ranks, a rank that has none repeats another's.
        self._start = start if stop > start else rank % max(size - began, 1)
        self._run_length = max(stop - start, 1)
        self._taken = (position - began) // world_size

    def positions(self, offsets: Indices) -> Indices:
        positions = self._start + (self._taken + offsets) % self._run_length
        for edges, taken in reversed(self._unread):
            positions += (span_of(positions, edges) + 1) * taken
        return positions
