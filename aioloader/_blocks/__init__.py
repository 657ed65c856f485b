"""Blocks of samples as they are stored, checked and cut. Nothing here knows of nodes."""

from typing import NamedTuple

from aioloader._base.arrays import Indices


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
