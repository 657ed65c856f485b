"""The seeds that MindSpore's random transforms get for one row."""

import itertools
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from aioloader._order import mix


class RowSeeds:
    """Hands out the seeds for one row, as it goes through some maps.

    They follow from the row's place in its pass, so no thread or worker changes them.
    """

    def __init__(self, row: int, stream: int) -> None:
        self._row, self._stream = row, stream
        self._calls = itertools.count()

    def shared(self, name: str) -> int:
        """Return the seed of a C++ transform, which is the same for this name in every map.

        MindSpore gives every C++ transform the one global seed, and scripts rely on that to crop
        an image and its mask alike in two maps.
        """
        return mix(self._row, zlib.crc32(name.encode()))

    def fresh(self) -> int:
        """Return the seed of a Python transform, which no other call shares."""
        return mix(self._row, self._stream, next(self._calls))


class PassSeeds(NamedTuple):
    """What decides the random draws of one node in one pass."""

    seed: int
    number: int
    """The pass's number, from 0."""
    stream: int
    """A number that tells this node from the others of its pipeline."""

    def at(self, position: int) -> RowSeeds:
        return RowSeeds(mix(self.seed, self.number, position), self.stream)

    def rows(self, start: int = 0) -> Iterator[RowSeeds]:
        return map(self.at, itertools.count(start))
