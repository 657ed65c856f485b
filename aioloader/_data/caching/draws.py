"""Refusing maps whose random draws the cache that ``pack`` adds would freeze."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import log_fallback
from aioloader._data.blocks import Reading, Skipped, read_block, with_skips
from aioloader._data.caching.block import encoded
from aioloader._data.caching.freshness import SharedCells
from aioloader._data.caching.key import label_of, step_of
from aioloader._data.caching.probes import Keeps
from aioloader._data.keys import Keys
from aioloader._data.node import Node
from aioloader._data.reading import blame, is_final, mark_final, read_in_process
from aioloader._data.routing import Router
from aioloader._data.user import user_objects

_SAMPLES = 4
_AWAITED_SAMPLES = 16
_BLOCKS = 4
_TOLERANT = Reading(tolerance="any")


_Path: TypeAlias = tuple[int, ...]
"""The parts to take from the top of a tree to one node at its bottom."""


class RepeatTest:
    """Computes some samples twice, for each way through a dataset's maps.

    A few samples are tried once. Where there are signs of a generator, whole blocks are, since
    its draws may change few samples. The signs alone prove nothing: it may be seeded by the
    sample, or be another thread's. It is passed the node, since each worker has its own.
    """

    def __init__(self, node: Node, keeps: Keeps) -> None:
        self._keeps = keeps
        numbers: dict[object, int] = {}
        self._ways = {path: numbers.setdefault(way, len(numbers)) for path, way in _ways_in(node)}
        self._samples_passed = SharedCells(bytes(8 * len(numbers)))
        self._blocks_passed = SharedCells(bytes(8 * len(numbers)))

    def of_block(
        self, node: Node, keys: Indices, samples: list[Any], read: Callable[[], list[Any]]
    ) -> None:
        """Test a block that has just been read, with signs of a generator."""
        passed, ways = self._blocks_passed.cells, self._places_by_way(node, keys)
        if all(passed[way] >= _BLOCKS for way in ways):
            return
        first = self._stored(samples)
        try:
            again = read()
        except Exception as error:
            if is_final(error):
                raise
            log_fallback("A block failed when it was computed again, so it is not compared.")
            return
        self._compare(node, keys, first, again)
        for way in ways:
            passed[way] += 1

    def of_samples(self, node: Node, keys: Indices, samples: list[Any], *, batched: bool) -> None:
        """Test a few samples of a block that has just been read."""
        for places in self._untested(node, keys, _SAMPLES):
            read = functools.partial(read_block, node, keys[places], _TOLERANT)
            # A map over many samples may give another result for a few alone.
            first = read() if batched else [samples[at] for at in places.tolist()]
            self._compare(node, keys[places], self._stored(first), read())

    async def of_coroutines(self, node: Node, keys: Indices, runner: CoroutineRunner) -> None:
        """Test a few samples of a block that coroutines give, with signs of a generator."""

        async def read(some: Indices) -> list[Any]:
            values = await read_in_process(node, some, _TOLERANT.context(len(some)), runner)
            return with_skips(values, node, some, _TOLERANT)

        for places in self._untested(node, keys, _AWAITED_SAMPLES):
            async with node.hold(some := keys[places]):
                self._compare(node, some, self._stored(await read(some)), await read(some))

    def _untested(self, node: Node, keys: Indices, count: int) -> Iterator[Indices]:
        """Yield the places of a few keys of each untested way. Going on marks that way as sound."""
        passed = self._samples_passed.cells
        for way, places in self._places_by_way(node, keys).items():
            if not passed[way]:
                yield places[:count]
                passed[way] = 1

    def _places_by_way(self, node: Node, keys: Indices) -> dict[int, Indices]:
        return {self._ways[path]: places for path, places in _paths_of(node, keys)}

    def _stored(self, samples: Sequence[Any]) -> list[bytes | None]:
        return [
            None if isinstance(one, Skipped) else encoded([one], self._keeps) for one in samples
        ]

    def _compare(
        self, node: Node, keys: Indices, first: list[bytes | None], again: list[Any]
    ) -> None:
        for key, one, other in zip(keys.tolist(), first, self._stored(again), strict=True):
            if one is not None and other is not None and one != other:
                error = ValueError(
                    "A sample came out differently when it was computed twice, and pack() would "
                    "give every epoch the first result. Draw random numbers in random_map(), from "
                    "the generator that it passes, and do not change the map's input in place. To "
                    "keep the first result on purpose, call cache() before pack()."
                )
                raise mark_final(blame(error, node, key))


def _ways_in(node: Node) -> Iterator[tuple[_Path, tuple[object, ...]]]:
    """Yield each path down a tree, with the maps and the kind of user's dataset along it."""
    if not node.parts:
        yield (), tuple(map(type, user_objects(node)))
    step = step_of(node)
    for number, part in enumerate(node.parts):
        for path, way in _ways_in(part):
            yield (number, *path), (*way, label_of(step)) if step else way


def _paths_of(node: Node, keys: Keys) -> Iterator[tuple[_Path, Indices]]:
    """Yield each path that some of these keys take, and their places."""
    if isinstance(node, Router):
        for route in node.route(keys):
            for path, places in _paths_of(node.parts[route.part], route.keys):
                yield (route.part, *path), route.rows[places]
    elif node.parts:
        for path, places in _paths_of(node.parts[0], keys):
            yield (0, *path), places
    else:
        yield (), np.arange(len(keys))
