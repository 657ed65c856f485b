"""Reading a whole block of samples at once, to cache them or to measure them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from aioloader._base.arrays import Indices, grouped
from aioloader._base.coroutines import FailedSample
from aioloader._base.layout import Layout
from aioloader._base.work import Progress
from aioloader._data.context import BatchContext, SampleContext
from aioloader._data.node import Node, Transform
from aioloader._data.reading import blame, is_final, read_samples, reason_for

T = TypeVar("T")

Tolerance: TypeAlias = Literal["none", "repeatable", "any"]
"""Which failures are skipped: none, those that every rank would meet alike, or any."""

UNSTORED_BLOCK_ROWS = 256
"""The rows in a block of data that has no stored blocks of its own."""
_BLOCK_BYTES = 1 << 20
_MOST_BLOCK_ROWS = 4096


class Reading(NamedTuple):
    """The seed, epoch and error policy under which a block's samples are read."""

    seed: int = 0
    epoch: int = 0
    salt: int = 0
    """Gives each source of a mix, in each of its epochs, random draws of its own."""
    tolerance: Tolerance = "none"

    def context(self, count: int, prefetched: Sequence[Any] | None = None) -> SampleContext:
        batch = BatchContext(self.seed, self.epoch, None, prefetched)
        return SampleContext(batch, range(count), [self.salt] * count)


class Skipped(NamedTuple):
    """Stands in a block for a sample that failed."""

    reason: str
    repeatable: bool


class Measured(NamedTuple):
    """The lengths of some samples."""

    lengths: Indices
    failures: dict[int, str]
    """By place among the samples, why one has no length."""


class BlockOwner(Transform):
    """A node that has the workers read the node below it, a block at a time."""

    token: str
    """Finds this node in a worker's copy of the tree."""
    key: str | None = None
    """The user's name for the maps below, if there is one."""


class BlockRunner(Protocol):
    """What a running loader offers to the nodes that work on blocks."""

    local: bool
    """Whether the workers are on this machine, and so share its caches."""
    workers: int

    def reaches(self, owner: BlockOwner) -> bool:
        """Tell whether the workers have a copy of this node."""

    def expect(self, samples: int) -> None:
        """Tell the progress bar how many samples may be wanted in the end."""

    def count(self, wanted: int = 0, done: int = 0) -> None:
        """Add to the samples that the progress bar shows."""

    async def run(
        self,
        owner: BlockOwner,
        keys: Indices,
        reading: Reading,
        work: Callable[[Any, Callable[[], list[Any]]], T],
    ) -> T:
        """Have a worker call ``work(its owner, read)``, where ``read()`` gives these samples."""


class RowBlocks:
    """Divides a layout's rows into blocks that are each a second's work or so."""

    def __init__(
        self, layout: Layout, resize: Callable[[Indices, int], Indices] | None = None
    ) -> None:
        """``resize(keys, size)`` replaces the size within the stored blocks of these keys."""
        self._by_place = self._places = None
        if (scattered := layout.scattered) is not None and scattered.base.costly:
            layout, self._by_place = scattered.sorted_layout, scattered.by_place
            self._places = np.argsort(self._by_place)
        size = UNSTORED_BLOCK_ROWS
        if layout.block_bytes:
            size = _BLOCK_BYTES * layout.rows // (layout.block_bytes * max(layout.blocks, 1))
        stored = layout.block_rows[layout.block_rows > 0]
        firsts = np.cumsum(stored) - stored
        keys = firsts if self._by_place is None else self._by_place[firsts]
        sizes = size if resize is None else resize(keys, size)
        parts = -(-stored // np.clip(sizes, 1, _MOST_BLOCK_ROWS))
        owner = np.repeat(np.arange(len(stored)), parts)
        part = np.arange(len(owner)) - (np.cumsum(parts) - parts)[owner]
        starts = firsts[owner] + stored[owner] * part // parts[owner]
        self.edges: Indices = np.append(starts, layout.rows)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def keys(self, block: int) -> Indices:
        places = np.arange(self.edges[block], self.edges[block + 1])
        return places if self._by_place is None else self._by_place[places]

    def divide(self, keys: Indices) -> list[tuple[int, Indices, Indices]]:
        """Return each block that has some of these keys, their places, and their rows in it."""
        stored = keys if self._places is None else self._places[keys]
        blocks = np.searchsorted(self.edges, stored, side="right") - 1
        rows = stored - self.edges[blocks]
        return [(block, places, rows[places]) for block, places in grouped(blocks)]


def read_block(
    node: Node,
    keys: Indices,
    reading: Reading,
    progress: Progress | None = None,
    *,
    prefetched: Sequence[Any] | None = None,
    known: Mapping[int, Skipped] | None = None,
    one_by_one: bool = False,
) -> list[Any]:
    """Return each sample or a ``Skipped``, blocking. ``known`` has those that failed before."""
    samples, failures = read_samples(
        node,
        keys,
        reading.context(len(keys), prefetched),
        progress or Progress(),
        keep_going=reading.tolerance != "none",
        omit=known or (),
        one_by_one=one_by_one,
    )
    failed = {at: _skipped(error, node, keys[at], reading) for at, error in failures.items()}
    failed |= known or {}
    rest = iter(samples)
    return [failed[at] if at in failed else next(rest) for at in range(len(keys))]


def with_skips(values: list[Any], node: Node, keys: Indices, reading: Reading) -> list[Any]:
    """Replace each ``FailedSample`` that coroutines gave with a ``Skipped``, or raise its error."""
    return [
        _skipped(value.error, node, key, reading) if isinstance(value, FailedSample) else value
        for key, value in zip(keys, values, strict=True)
    ]


def _skipped(error: Exception, node: Node, key: Any, reading: Reading) -> Skipped:
    repeatable = not isinstance(error, OSError | MemoryError)
    if reading.tolerance == "none" or is_final(error):
        raise blame(error, node, int(key))
    if not repeatable and reading.tolerance != "any":
        blame(error, node, int(key))
        error.add_note('on_error="skip" does not cover it, since another rank may not meet it.')
        raise error
    return Skipped(reason_for(error), repeatable)
