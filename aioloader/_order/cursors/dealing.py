"""Dealing one step's rows to the ranks."""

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
