"""What is known about the sample being read. A context variable carries it through users' code."""

import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.progress import SAMPLE, Progress

_WORD = (1 << 64) - 1


@dataclass(slots=True)
class Scope:
    """One batch being read. Lists run parallel to its keys."""

    seed: int = 0
    epoch: int = 0
    draws: Indices | Sequence[int] | None = None
    """Tells apart the times that a sampler drew one index."""
    supplied: Sequence[Any] | None = None
    """Samples that were read elsewhere: by coroutines, or from a stream."""
    progress: Progress = field(default_factory=Progress)
    route: int = 0
    """Tells apart the ways in which combinators reach one index."""
    routes: Sequence[int] | None = None
    """Where each ``route`` starts, for coroutines, which read many samples at once."""
    _calls: dict[tuple[int, int, int], int] = field(default_factory=dict)

    @property
    def position(self) -> int:
        return max(self.progress.cells[SAMPLE], 0)

    def part(self, positions: Sequence[int]) -> "Scope":
        """Return the scope of some of this batch's samples."""
        draws, supplied, routes = (
            None if values is None else [values[at] for at in positions]
            for values in (self.draws, self.supplied, self.routes)
        )
        return Scope(self.seed, self.epoch, draws, supplied, route=self.route, routes=routes)

    def routed(self, turns: Sequence[int]) -> "Scope":
        """Return this batch's scope inside a combinator, as ``routed`` does for plain reading."""
        scope = self.part(range(len(turns)))
        scope.route = 0
        scope.routes = [_turned(self.route_of(at), turn) for at, turn in enumerate(turns)]
        return scope

    def route_of(self, position: int) -> int:
        return self.route or (self.routes[position] if self.routes else 0)

    def generator(self, index: int, depth: int, position: int) -> "np.random.Generator":
        """Return the generator of one ``random_map`` for one draw of one sample."""
        # A wrapper that reads an index twice for one sample wants two different views of it.
        call = (position, depth, index)
        repeat = self._calls[call] = self._calls.get(call, -1) + 1
        draw = 0 if self.draws is None else int(self.draws[position])
        route = self.route_of(position)
        words = (self.seed & _WORD, self.epoch, index, depth, draw, route, repeat)
        entropy = np.frombuffer(struct.pack("<7Q", *words), "<u4")
        return np.random.Generator(np.random.PCG64(np.random.SeedSequence(entropy)))


SCOPE: ContextVar[Scope] = ContextVar("aioloader.scope")


def current_scope() -> Scope:
    """Return the loader's scope, or outside a loader that of seed 0 and epoch 0."""
    return SCOPE.get(None) or Scope()


def routed(samples: Iterator[Any], routes: Sequence[int]) -> Iterator[Any]:
    """Read each sample by its own route, so that twins get different random draws."""
    scope = current_scope()
    for route in routes:
        outer = scope.route
        scope.route = _turned(scope.route_of(scope.position), route)
        try:
            sample = next(samples)
        finally:
            scope.route = outer
        yield sample


def _turned(route: int, turn: int) -> int:
    return (route * 0x9E3779B97F4A7C15 + turn) & _WORD if turn else route
