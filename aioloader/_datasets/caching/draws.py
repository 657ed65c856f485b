"""Refusing maps whose random draws the cache that ``pack`` adds would freeze."""

from collections.abc import Callable, Sequence
from typing import Any

from aioloader._base.arrays import Indices
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.fallback import log_fallback
from aioloader._datasets.blocks import Reading, Skipped, read_block, with_skips
from aioloader._datasets.caching.block import encoded
from aioloader._datasets.caching.freshness import BLOCKS_REPEATED, SAMPLES_REPEATED
from aioloader._datasets.caching.probes import Keeps
from aioloader._datasets.node import Node
from aioloader._datasets.reading import blame, is_final, mark_final, read_in_process

_SAMPLES = 4
_AWAITED_SAMPLES = 16
_BLOCKS = 4
_TOLERANT = Reading(tolerance="any")


class RepeatTest:
    """Computes some samples twice. ``cells`` counts the tests that a dataset has passed.

    A few samples are tried once. Where there are signs of a generator, whole blocks are, since
    its draws may change few samples. The signs alone prove nothing: it may be seeded by the
    sample, or be another thread's.
    """

    def __init__(self, node: Node, keeps: Keeps, cells: memoryview) -> None:
        self._node, self._keeps, self._cells = node, keeps, cells

    def of_block(self, keys: Indices, samples: list[Any], read: Callable[[], list[Any]]) -> None:
        """Test a block that has just been read, with signs of a generator."""
        if self._cells[BLOCKS_REPEATED] >= _BLOCKS:
            return
        first = self._stored(samples)
        try:
            again = read()
        except Exception as error:
            if is_final(error):
                raise
            log_fallback("A block failed when it was computed again, so it is not compared.")
            return
        self._compare(keys, first, again)
        self._cells[BLOCKS_REPEATED] += 1

    def of_samples(self, keys: Indices, samples: list[Any], *, batched: bool) -> None:
        """Test the start of a block that has just been read."""
        if self._cells[SAMPLES_REPEATED]:
            return
        keys = keys[:_SAMPLES]
        # A map over many samples may give another result for a few alone.
        first = read_block(self._node, keys, _TOLERANT) if batched else samples[:_SAMPLES]
        self._compare(keys, self._stored(first), read_block(self._node, keys, _TOLERANT))
        self._cells[SAMPLES_REPEATED] = 1

    async def of_coroutines(self, keys: Indices, runner: CoroutineRunner) -> None:
        """Test the start of a block that coroutines give, with signs of a generator."""
        if self._cells[SAMPLES_REPEATED]:
            return
        keys = keys[:_AWAITED_SAMPLES]

        async def read() -> list[Any]:
            values = await read_in_process(self._node, keys, _TOLERANT.context(len(keys)), runner)
            return with_skips(values, self._node, keys, _TOLERANT)

        async with self._node.hold(keys):
            self._compare(keys, self._stored(await read()), await read())
        self._cells[SAMPLES_REPEATED] = 1

    def _stored(self, samples: Sequence[Any]) -> list[bytes | None]:
        return [
            None if isinstance(one, Skipped) else encoded([one], self._keeps) for one in samples
        ]

    def _compare(self, keys: Indices, first: list[bytes | None], again: list[Any]) -> None:
        for key, one, other in zip(keys.tolist(), first, self._stored(again), strict=True):
            if one is not None and other is not None and one != other:
                error = ValueError(
                    "A sample came out differently when it was computed twice, and pack() would "
                    "give every epoch the first result. Draw random numbers in random_map(), from "
                    "the generator that it passes, and do not change the map's input in place. To "
                    "keep the first result on purpose, call cache() before pack()."
                )
                raise mark_final(blame(error, self._node, key))
