"""Sharding: which positions of an epoch each rank takes, and how they are cut into batches.

Where an order can be computed, a rank works out its own ``Shard`` and ``FixedBatches``. Where it
must be walked, every rank sees each step's rows, and ``deal`` says which of them it keeps.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import derive_seed, permute, span_of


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


class Share(NamedTuple):
    """One rank's rows of one step."""

    places: Indices
    """This rank's places among the step's rows."""
    repeats: int
    """How many of the last are other ranks' rows, which only even out the ranks."""


def deal(rows: int, rank: int, world_size: int, seed: int | None, position: int) -> Share:
    """Deal rows in turn. With a ``seed``, they are permuted first, differently at each position.

    A mix needs that: its sources take turns too, so a rank could be stuck with one of them.
    """
    places = rank + world_size * np.arange(-(-rows // world_size))
    repeats = int(places[-1] >= rows)
    if repeats:
        places[-1] %= rows
    if seed is not None and world_size > 1:
        places = np.sort(permute(places, rows, derive_seed(seed, position)))
    return Share(places, repeats)


def split_buckets(buckets: Sequence[Indices], world_size: int) -> list[tuple[int, Indices]]:
    """Cut a step's buckets until each rank has a piece, or each piece is one sample.

    It returns the pieces in order, each with the place of the bucket that it is from.
    """
    pieces = [1] * len(buckets)
    largest = sorted((-float(len(keys)), at) for at, keys in enumerate(buckets))
    for _ in range(min(world_size, sum(map(len, buckets))) - len(buckets)):
        at = largest[0][1]
        pieces[at] += 1
        heapq.heapreplace(largest, (-len(buckets[at]) / pieces[at], at))
    return [
        (at, piece) for at, keys in enumerate(buckets) for piece in np.array_split(keys, pieces[at])
    ]


def buckets_kept_back(sizes: Sequence[int], world_size: int) -> int:
    """Return how many buckets move from the last step but one, for the last to feed every rank.

    ``sizes`` has the samples in each bucket of those two steps.
    """
    for count in range(world_size):
        cut = world_size - count
        if min(sum(sizes[:cut]), sum(sizes[cut:])) >= world_size:
            return count
    return 0
