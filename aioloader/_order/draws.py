"""Random draws, even and weighted, that can be read at any position.

Floats meet only the four operations that IEEE 754 rounds alike everywhere.
"""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from aioloader._base.arrays import Array, Indices
from aioloader._base.native import find_runs
from aioloader._order.modes import Order
from aioloader._order.permutation import random_words

Floats: TypeAlias = npt.NDArray[np.float64]

_LOG_2 = 0.6931471805599453
_PIECE = 16384
"""Few enough numbers for the temporaries to stay in the processor's cache."""


def even_draws(rows: int, size: int, key: int) -> Order:
    """Draw ``size`` indices from ``range(rows)``, with replacement."""

    def at(positions: Indices) -> Indices:
        return (random_words(positions, key) % np.uint64(rows)).astype(np.int64)

    return Order(size, at, repeats=True)


def weighted_draws(weights: Floats, size: int, key: int) -> Order:
    """Draw ``size`` indices in proportion to their weights, with replacement."""
    bounds = weights / weights.max()
    np.cumsum(bounds, out=bounds)

    def at(positions: Indices) -> Indices:
        # A target is above 0 and at most the total, so it never lands on a weight of 0.
        targets: Floats = _fractions(positions, key) * bounds[-1]
        # Floats above 0 are in the order of their bits, so the search for integers serves.
        return find_runs(bounds.view(np.int64), targets.view(np.int64) - 1)

    return Order(size, at, repeats=True)


def weighted_race(weights: Floats, size: int, key: int) -> Order:
    """Draw without replacement: each index waits an exponential time at its weight's rate."""
    runners = np.flatnonzero(weights).astype(np.int64, copy=False)
    times, heaviest = np.empty(len(runners)), weights.max()
    with np.errstate(over="ignore"):
        for start in range(0, len(runners), _PIECE):
            some = runners[start : start + _PIECE]
            times[start : start + _PIECE] = -_log(_fractions(some, key)) * (
                heaviest / weights[some]
            )
    finishers = np.flatnonzero(smallest(times, size))
    winners = runners[finishers[_stable_order(times[finishers])]]
    return Order(size, lambda positions: winners[positions])


def smallest(values: Array, count: int) -> npt.NDArray[np.bool_]:
    """Return a mask of the values that a stable sort would put in the first ``count`` places."""
    if count >= len(values):
        return np.ones(len(values), bool)
    limit = np.partition(values, count)[count]
    mask: npt.NDArray[np.bool_] = values < limit
    tied = count - np.count_nonzero(mask)
    if tied:
        mask[np.flatnonzero(values == limit)[:tied]] = True
    return mask


def _stable_order(values: Floats) -> Indices:
    """Return a stable sort's order. Without ties, the much quicker unstable sort gives it too."""
    order = values.argsort()
    ordered = values[order]
    return values.argsort(kind="stable") if (ordered[1:] == ordered[:-1]).any() else order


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
