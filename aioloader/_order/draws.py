"""Random draws, even and weighted, that can be read at any position.

Floats meet only the four operations that IEEE 754 rounds alike everywhere.
"""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from aioloader._base.arrays import Indices
from aioloader._order.modes import Order
from aioloader._order.permutation import random_words

Floats: TypeAlias = npt.NDArray[np.float64]

_LOG_2 = 0.6931471805599453


def even_draws(rows: int, size: int, key: int) -> Order:
    """Draw ``size`` indices from ``range(rows)``, with replacement."""

    def at(positions: Indices) -> Indices:
        return (random_words(positions, key) % np.uint64(rows)).astype(np.int64)

    return Order(size, at, repeats=True)


def weighted_draws(weights: Floats, size: int, key: int) -> Order:
    """Draw ``size`` indices in proportion to their weights, with replacement."""
    bounds = np.cumsum(weights / weights.max())

    def at(positions: Indices) -> Indices:
        # A target is above 0 and at most the total, so it never lands on a weight of 0.
        targets: Floats = _fractions(positions, key) * bounds[-1]
        return np.searchsorted(bounds, targets, side="left")

    return Order(size, at, repeats=True)


def weighted_race(weights: Floats, size: int, key: int) -> Order:
    """Draw without replacement: each index waits an exponential time at its weight's rate."""
    runners = np.flatnonzero(weights).astype(np.int64, copy=False)
    with np.errstate(over="ignore"):
        times = -_log(_fractions(runners, key)) * (weights.max() / weights[runners])
    winners = runners[np.argsort(times, kind="stable")[:size]]
    return Order(size, lambda positions: winners[positions])


def _fractions(positions: Indices, key: int) -> Floats:
    """Return a number strictly between 0 and 1 for each position."""
    return ((random_words(positions, key) >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52


def _log(values: Floats) -> Floats:
    """Sum the logarithm's series, since the last bit of ``np.log`` varies with the CPU."""
    mantissas, exponents = np.frexp(values)
    ratios = (mantissas - 1) / (mantissas + 1)
    squares = ratios * ratios
    series = np.zeros_like(values)
    for odd in range(23, 0, -2):
        series *= squares
        series += 2 / odd
    logs: Floats = series * ratios + exponents.astype(np.float64) * _LOG_2
    return logs
