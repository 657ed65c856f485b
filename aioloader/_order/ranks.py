"""Which positions of an epoch's order each rank takes."""

from collections.abc import Sequence

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import span_of


def run_edges(size: int, world_size: int) -> Indices:
    """Cut ``range(size)`` into one run a rank. The first runs may be longer by one."""
    share, extra = divmod(size, world_size)
    ranks = np.arange(world_size + 1, dtype=np.int64)
    return ranks * share + np.minimum(ranks, extra)


class Turns:
    """``shard_by="row"``: ranks take positions in turn, so what is left is always one tail."""

    def __init__(self, size: int, position: int, *, rank: int, world_size: int) -> None:
        self._size, self._first, self._stride = size, position + rank, world_size

    def positions(self, offsets: Indices) -> Indices:
        """Return this rank's next positions. Past its last, they wrap round the epoch."""
        return (self._first + offsets * self._stride) % self._size


class Runs:
    """``shard_by="block"``: each rank takes one run.

    A resize joins the unread ends of the old runs and cuts that into new ones, so a position is
    found by undoing the resizes, last first.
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
        self._unread: list[tuple[Indices, int]] = []
        began = 0
        for ranks, ended in resizes:
            self._unread.append((run_edges(size - ended, ranks), (ended - began) // ranks))
            began = ended
        start, stop = run_edges(size - began, world_size)[rank : rank + 2].tolist()
        # With fewer rows than ranks, a rank that has none repeats another's.
        self._start = start if stop > start else rank % max(size - began, 1)
        self._length = max(stop - start, 1)
        self._taken = (position - began) // world_size

    def positions(self, offsets: Indices) -> Indices:
        """Return this rank's next positions. Past its last, they wrap round its own run."""
        positions = self._start + (self._taken + offsets) % self._length
        for edges, taken in reversed(self._unread):
            positions += (span_of(positions, edges) + 1) * taken
        return positions
