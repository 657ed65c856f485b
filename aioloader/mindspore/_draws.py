"""The seeds that MindSpore's random transforms get for one row."""

import contextlib
import os
import random
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from aioloader._order import derive_seed

_global_generators = threading.RLock()


class RowSeeds:
    """Hands out the seeds for one row, as it goes through some maps.

    They follow from the row's place in its pass, so no thread or worker changes them.
    """

    def __init__(self, row: int, stream: int) -> None:
        self._row, self._stream, self._calls = row, stream, 0

    def shared(self, name: str) -> int:
        """Return the seed of a C++ transform, which is the same for this name in every map.

        MindSpore gives every C++ transform the one global seed, and scripts rely on that to crop
        an image and its mask alike in two maps.
        """
        return self._row ^ zlib.crc32(name.encode())

    def fresh(self) -> int:
        """Return the seed of a Python transform, which no other call shares."""
        self._calls += 1
        return derive_seed(self._row, self._stream, self._calls)


class PassSeeds(NamedTuple):
    """What decides the random draws of one node in one pass."""

    seed: int
    number: int
    """The pass's number, from 0."""
    stream: int
    """A number that tells this node from the others of its pipeline."""

    def at(self, positions: Iterable[int]) -> Iterator[RowSeeds]:
        """Return the seeds of the rows at these positions in the pass."""
        base = derive_seed(self.seed, self.number) >> 2
        return (RowSeeds(derive_seed(base ^ position) >> 2, self.stream) for position in positions)


@contextlib.contextmanager
def seeded_globals(seed: int, *, numpy: bool) -> Iterator[None]:
    """Seed the generators that a Python transform draws from, for the time of one call."""
    with kept_globals(numpy=numpy):
        random.seed(seed)
        if numpy:
            np.random.seed(seed % 2**32)
        yield


@contextlib.contextmanager
def kept_globals(*, numpy: bool = True) -> Iterator[None]:
    """Put the global generator of ``random`` back afterwards, and NumPy's if ``numpy``."""
    with _global_generators:
        state, numpy_state = random.getstate(), np.random.get_state() if numpy else None
        try:
            yield
        finally:
            random.setstate(state)
            if numpy_state is not None:
                np.random.set_state(numpy_state)


def _unlock_in_child() -> None:
    global _global_generators
    _global_generators = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
