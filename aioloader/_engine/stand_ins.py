"""Choosing, by the seed, the samples that take the places of those that failed."""

import itertools
from collections.abc import Sequence

import numpy as np

from aioloader._base.settings import Settings
from aioloader._data.blocks import RowBlocks
from aioloader._data.keys import key_at
from aioloader._data.node import Node
from aioloader._engine.tasks import Task
from aioloader._order import derive_seed

DRAWS_FOR_A_PLACE = 8
"""After this many stand-ins have failed, a place gets a copy of another sample of its batch."""
_NEAR_DRAWS = 4
_STAND_IN = 0x5354414E44
"""Sets these draws apart from all others that follow from the seed."""


class StandIns:
    """Chooses the index that takes a failing sample's place, from the seed and epoch alone."""

    def __init__(self, node: Node, seed: int, epoch: int) -> None:
        layout = node.layout()
        self.epoch = epoch
        self._seed, self._rows = seed, layout.rows
        self._blocks = RowBlocks(layout) if layout.costly else None

    @staticmethod
    def can_be_drawn(node: Node, settings: Settings) -> bool:
        """Tell whether any index of the dataset may be read, at any time.

        A sampler may keep to a part of the dataset, such as a training split. A cache would have
        to make a whole block for the one sample.
        """
        traits = node.traits
        return traits.is_indexed and not (settings.has_sampler or traits.is_cached)

    def draw(self, failed: int, attempt: int) -> int:
        number = derive_seed(self._seed, self.epoch, _STAND_IN, failed, attempt)
        if self._blocks is None or attempt >= _NEAR_DRAWS:
            return number % self._rows
        # The failing sample's block has been fetched already, and any other may be a download.
        ((block, _, _),) = self._blocks.divide(np.array([failed]))
        near = self._blocks.keys(block)
        return int(near[number % len(near)])

    def task(self, instead_of: Task, draws: Sequence[tuple[int, int]]) -> Task:
        """Return a task that reads a stand-in for each pair of a position and an attempt."""
        failed = [key_at(instead_of.keys, position) for position, _ in draws]
        attempts = [attempt for _, attempt in draws]
        keys = np.fromiter(map(self.draw, failed, attempts), np.int64)
        # A random map must not give the stand-in the very augmentation that it has at its own turn.
        numbers = [key + 1 for key in failed]
        return Task(keys, instead_of.epoch, instead_of.number, draws=numbers)


def seeded_picks(seed: int, task: Task, among: Sequence[int], count: int) -> list[int]:
    """Return ``count`` of these positions, and none of them twice before all have come once."""
    order = sorted(among, key=lambda at: derive_seed(seed, task.epoch, _STAND_IN, task.number, at))
    return list(itertools.islice(itertools.cycle(order), count))
