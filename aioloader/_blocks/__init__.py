"""Blocks of samples as they are stored, checked and cut. Nothing here knows of nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Indices, edges_of


class Skipped(NamedTuple):
    """Stands in a block for a sample that failed."""

    reason: str
    repeatable: bool
    """Whether every rank would meet the failure alike, which a failed read or allocation is not."""


class Measured(NamedTuple):
    """The lengths of some samples."""

    lengths: Indices
    failures: dict[int, str]
    """By place among the samples, why one has no length."""

    @staticmethod
    def picked(blocks: Sequence["Measured"], owners: Indices, rows: Indices) -> "Measured":
        """Return the lengths in these rows. ``owners`` gives each one's place in ``blocks``."""
        firsts = edges_of([len(block.lengths) for block in blocks])
        lengths = np.concatenate([block.lengths for block in blocks])[firsts[owners] + rows]
        failed = np.flatnonzero(lengths < 0).tolist()
        return Measured(lengths, {at: blocks[owners[at]].failures[int(rows[at])] for at in failed})
