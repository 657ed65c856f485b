"""Splitting a dataset at random, alike on every rank."""

import math
import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._dataset import Subset
from aioloader._order.draws import smallest


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None, *, seed: int = 0
) -> list[Subset]:
    """Split a dataset at random into parts of these lengths, or of these fractions of it.

    The same ``seed`` gives the same parts on every rank. A NumPy or torch ``generator`` may
    stand in for it, and is advanced. Each part keeps the dataset's order, and with it its blocks.
    """
    size = len(dataset)
    counts = _whole_lengths(lengths, size)
    seed = operator.index(seed) if generator is None else _seed_of(generator)
    # Unlike Generator.permutation, the raw stream is the same in every NumPy.
    words = np.random.PCG64(seed % (1 << 64)).random_raw(size)
    return [Subset(dataset, part) for part in _parts(words, counts)]


def _parts(words: Array, counts: Sequence[int]) -> list[Indices]:
    """Return the rising places of the ``counts[0]`` smallest words, then of the next, and so on."""
    if len(counts) < 2:
        return [np.arange(count) for count in counts]
    half = len(counts) // 2
    is_early = smallest(words, sum(counts[:half]))
    parts = []
    for mask, own_counts in (is_early, counts[:half]), (~is_early, counts[half:]):
        places = np.flatnonzero(mask)
        if len(own_counts) == 1:
            parts.append(places)
        else:
            parts += [places[part] for part in _parts(words[places], own_counts)]
    return parts


def _seed_of(generator: Any) -> int:
    if hasattr(generator, "initial_seed"):
        return _drawn_from_torch(generator)
    if hasattr(generator, "bytes"):
        return int.from_bytes(generator.bytes(8))
    raise TypeError(
        f"generator must be NumPy's or torch's, not {generator!r}. Pass a number as seed=."
    )


def _drawn_from_torch(generator: Any) -> int:
    """Advance a torch generator, and return a seed that follows from the state that it had."""
    torch, seed = sys.modules["torch"], int(generator.initial_seed())
    unused = torch.Generator(generator.device).manual_seed(seed)
    is_unused = torch.equal(generator.get_state(), unused.get_state())
    drawn = torch.randint(1 << 62, (), generator=generator, device=generator.device)
    # So manual_seed(n) gives the split of seed=n, on any device and in any torch.
    return seed if is_unused else int(drawn)


def _whole_lengths(lengths: Sequence[float], size: int) -> list[int]:
    if any(length < 0 for length in lengths):
        raise ValueError(f"lengths must not be negative, but they are {list(lengths)}.")
    if sum(lengths) == size and all(length == int(length) for length in lengths):
        return [int(length) for length in lengths]
    if not math.isclose(sum(lengths), 1):
        raise ValueError(
            f"lengths sum to {sum(lengths)}. They must sum to the dataset's {size} samples, "
            "or be fractions that sum to 1."
        )
    counts = [math.floor(size * fraction) for fraction in lengths]
    for turn in range(size - sum(counts)):
        counts[turn % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"Part {counts.index(0)} of the split is empty.", stacklevel=3)
    return counts
