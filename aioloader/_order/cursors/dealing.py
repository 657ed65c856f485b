"""Dealing one step's rows to the ranks."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import derive_seed, permute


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
