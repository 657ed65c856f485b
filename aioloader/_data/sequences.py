"""Measuring and cutting the tokens of indexed data, which ``pack`` does without reading it whole.

Token files and caches can do so, and so can subsets and sums of those. Over anything else, ``pack``
puts a private cache of the per-token columns.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from aioloader._base.arrays import Array, Indices, rough_size
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import is_final, log_fallback
from aioloader._base.layout import Layout
from aioloader._base.waiting import task_group
from aioloader._blocks import Measured, Skipped
from aioloader._blocks.documents import (
    Columns,
    Cut,
    Pieces,
    check_nothing_is_lost,
)
from aioloader._blocks.entry import BARE, encoded
from aioloader._blocks.store import Read, SharedCells
from aioloader._data.blocks import (
    TOLERANT,
    UNSTORED_BLOCK_ROWS,
    Reading,
    RowBlocks,
    is_in_memory,
    label_of,
    read_block,
    varies,
    with_skips,
)
from aioloader._data.cache import CachedBlock, CacheNode, cache_nodes
from aioloader._data.keys import Keys, as_indices
from aioloader._data.node import Node
from aioloader._data.reading import read_in_process
from aioloader._data.user import user_objects
from aioloader._storage.cache.api import TemporaryCache

_SAMPLES_TESTED = 4
_AWAITED_SAMPLES_TESTED = 16
_BLOCKS_TESTED = 4
_SAMPLES_SIZED = 16
_LARGE_BLOCK_BYTES = 2 << 20
_MOST_ROWS_IN_LARGE_BLOCKS = 1 << 17
"""With more rows, the first shuffle window would wait for many that it does not need."""

_Hold: TypeAlias = AbstractAsyncContextManager[object]
_Path: TypeAlias = tuple[int, ...]
"""The parts to take from the top of a tree to one node at its bottom."""


def sliceable(node: Node, columns: Columns) -> Node:
    """Return the node if it can be cut as it is, and otherwise a private cache of its tokens."""
    return node if _can_be_cut(node) else _TokenCache(node, columns)


async def measure(node: Node, keys: Indices, columns: Columns, reading: Reading) -> Measured:
    """Return the samples' lengths in tokens, computing their blocks first where need be."""
    result = Measured(np.empty(len(keys), np.int64), {})

    async def measure_part(source: TokenSource, places: Indices, own: Indices) -> None:
        lengths, failures = await source.measure(own, columns, reading)
        result.lengths[places] = lengths
        result.failures.update({int(places[at]): reason for at, reason in failures.items()})

    caches = cache_nodes(node.walk())
    undropped = [cache.store for cache in caches if not cache.store.has_dropped]
    async with task_group() as group:
        for part in _sources(node, keys):
            group.start_soon(measure_part, *part)
    # One block's check may have dropped others, which had passed theirs and been measured.
    if any(store.has_dropped for store in undropped):
        for cache in caches:
            cache.measured_in_pass.clear()
        return await measure(node, keys, columns, reading)
    return result


def holds(node: Node, pieces: Pieces, reading: Reading) -> Iterator[_Hold]:
    """Yield what keeps local, until exit, all that ``cut`` reads for these pieces."""
    for source, places, own in _sources(node, pieces.keys):
        yield from source.holds(pieces.pick(places, own), reading)


def cut(node: Node, pieces: Pieces, columns: Columns, reading: Reading) -> Iterator[Cut]:
    """Yield the tokens of these pieces, in parts. It blocks."""
    only = node.token_source()
    if only is not None:
        yield from only.cut(pieces, columns, reading)
        return
    for source, places, own in _sources(node, pieces.keys):
        for one in source.cut(pieces.pick(places, own), columns, reading):
            yield one._replace(places=places[one.places])


def _can_be_cut(node: Node) -> bool:
    if node.only_routes:
        return all(map(_can_be_cut, node.parts))
    return node.token_source() is not None


def _sources(node: Node, keys: Keys) -> Iterator[tuple["TokenSource", Indices, Indices]]:
    """Yield each source of tokens under a node, the places of its keys, and those keys."""
    source = node.token_source()
    if source is not None:
        yield source, np.arange(len(keys)), as_indices(keys, len(node))
        return
    for route in node.route(keys):
        for source, places, own in _sources(node.parts[route.part], route.keys):
            yield source, route.rows[places], own


class TokenSource(Protocol):
    """What ``Node.token_source`` gives: ``measure``, ``holds`` and ``cut`` for one node."""

    async def measure(self, keys: Indices, columns: Columns, reading: Reading) -> Measured: ...

    def holds(self, pieces: Pieces, reading: Reading) -> list[_Hold]: ...

    def cut(self, pieces: Pieces, columns: Columns, reading: Reading) -> Iterator[Cut]: ...


class _TokenFiles(Protocol):
    def lengths(self, indices: Indices) -> Indices: ...

    def hold_slices(self, indices: Indices, starts: Indices, stops: Indices) -> _Hold: ...

    def read_slices(self, indices: Indices, starts: Indices, stops: Indices) -> Array: ...


class FileTokens(NamedTuple):
    """The tokens of files that hold nothing else, and whose index has their lengths."""

    files: _TokenFiles

    async def measure(self, keys: Indices, columns: Columns, reading: Reading) -> Measured:
        if columns.names not in (None, (BARE,)):
            raise ValueError(f"read_tokens gives only {BARE!r}, not {list(columns.names or ())}.")
        return Measured(self.files.lengths(keys), {})

    def holds(self, pieces: Pieces, reading: Reading) -> list[_Hold]:
        return [self.files.hold_slices(pieces.keys, pieces.starts, pieces.stops)]

    def cut(self, pieces: Pieces, columns: Columns, reading: Reading) -> Iterator[Cut]:
        tokens = self.files.read_slices(pieces.keys, pieces.starts, pieces.stops)
        yield Cut(BARE, np.arange(len(pieces.keys)), tokens, tokens.dtype)


class _TokenCache(CacheNode):
    """The cache that ``pack`` adds, which stores only the columns that packing reads.

    The user did not ask for it, so it must not change what they get. Samples that vary by epoch
    get entries for each epoch. For all others it refuses maps whose random draws it would freeze,
    by computing some samples twice for each *way*, which is a chain of maps through the tree.

    A few samples are tried once. Where there are signs of a generator, whole blocks are, since its
    draws may change few samples. The signs alone prove nothing: it may be seeded by the sample, or
    be another thread's.
    """

    def __init__(self, inner: Node, columns: Columns) -> None:
        super().__init__(inner, TemporaryCache(), shared=False)
        self._columns = columns
        self.options = self.options._replace(keeps=columns.are_read, varies=varies(inner))

    def describe(self) -> str:
        return self.inner.describe()

    def _private_blocks(self) -> RowBlocks:
        """Make large entries of small data that lies in memory, since each has a fixed cost."""
        rows = self._layout.rows
        if not is_in_memory(self.inner) or not 0 < rows <= _MOST_ROWS_IN_LARGE_BLOCKS:
            return super()._private_blocks()
        some = read_block(self.inner, np.arange(0, rows, -(-rows // _SAMPLES_SIZED)), TOLERANT)
        row_bytes = max(1, sum(map(rough_size, some)) // len(some))
        block_rows = max(_LARGE_BLOCK_BYTES // row_bytes, UNSTORED_BLOCK_ROWS)
        return RowBlocks(
            Layout.uniform(rows, block_rows), lambda keys, _: np.full_like(keys, block_rows)
        )

    async def _open(self) -> None:
        await super()._open()
        numbers: dict[object, int] = {}
        self._way_of_path = {
            path: numbers.setdefault(way, len(numbers)) for path, way in _ways_in(self.inner)
        }
        self._samples_passed = SharedCells(bytes(8 * len(numbers)))
        self._blocks_passed = SharedCells(bytes(8 * len(numbers)))

    def accept(self, block: CachedBlock, samples: list[Any], read: Read, *, drew: bool) -> None:
        if self._columns.names is None:
            check_nothing_is_lost(samples, block.blame)
        if self.options.varies or self.options.awaited:
            return
        if drew or self.store.watch.may_draw:
            self._test_block(block, samples, read)
            return
        for rows in self._untested(block, _SAMPLES_TESTED):
            # A map over many samples may give another result for a few alone.
            if self.options.batched:
                first = block.read_apart(rows)
            else:
                first = [samples[row] for row in rows]
            self._compare(block, rows, self._as_stored(first), block.read_apart(rows))

    async def before_awaiting(self, block: CachedBlock) -> None:
        if self.options.varies or not self.store.watch.may_draw:
            return
        node, runner = self.inner, io_context().coroutines or CoroutineRunner()

        async def read(keys: Indices) -> list[Any]:
            values = await read_in_process(node, keys, TOLERANT.context(len(keys)), runner)
            return with_skips(values, node, keys, TOLERANT)

        for rows in self._untested(block, _AWAITED_SAMPLES_TESTED):
            keys = block.keys[rows]
            async with node.hold(keys):
                self._compare(block, rows, self._as_stored(await read(keys)), await read(keys))

    def _test_block(self, block: CachedBlock, samples: list[Any], read: Read) -> None:
        passed, ways = self._blocks_passed.cells, self._rows_by_way(block)
        if all(passed[way] >= _BLOCKS_TESTED for way in ways):
            return
        first = self._as_stored(samples)  # Before a map can change them in place.
        try:
            again = read()
        except Exception as error:
            if is_final(error):
                raise
            log_fallback("A block failed when it was computed again, so it is not compared.")
            return
        self._compare(block, range(len(samples)), first, again)
        for way in ways:
            passed[way] += 1

    def _untested(self, block: CachedBlock, count: int) -> Iterator[list[int]]:
        """Yield a few rows of each untested way. Going on marks that way as sound."""
        passed = self._samples_passed.cells
        for way, rows in self._rows_by_way(block).items():
            if not passed[way]:
                yield rows[:count].tolist()
                passed[way] = 1

    def _rows_by_way(self, block: CachedBlock) -> dict[int, Indices]:
        return {self._way_of_path[path]: rows for path, rows in _paths_of(self.inner, block.keys)}

    def _as_stored(self, samples: Sequence[Any]) -> list[bytes | None]:
        keeps = self.options.keeps
        return [None if isinstance(one, Skipped) else encoded([one], keeps) for one in samples]

    def _compare(
        self, block: CachedBlock, rows: Sequence[int], first: list[bytes | None], again: list[Any]
    ) -> None:
        for row, one, other in zip(rows, first, self._as_stored(again), strict=True):
            if one is not None and other is not None and one != other:
                error = ValueError(
                    "A sample came out differently when it was computed twice, and pack() would "
                    "give every epoch the first result. Draw random numbers in random_map(), from "
                    "the generator that it passes, and do not change the map's input in place. To "
                    "keep the first result on purpose, call cache() before pack()."
                )
                raise block.blame(error, row)


def _ways_in(node: Node) -> Iterator[tuple[_Path, tuple[object, ...]]]:
    """Yield each path down a tree, with the maps and the kind of user's dataset along it."""
    if not node.parts:
        yield (), tuple(map(type, user_objects(node)))
    step = node.identity().step
    own = () if step is None else (label_of(step),)
    for number, part in enumerate(node.parts):
        for path, way in _ways_in(part):
            yield (number, *path), way + own


def _paths_of(node: Node, keys: Keys) -> Iterator[tuple[_Path, Indices]]:
    """Yield each path that some of these keys take, and their places."""
    if not node.parts:
        yield (), np.arange(len(keys))
        return
    for route in node.route(keys):
        for path, places in _paths_of(node.parts[route.part], route.keys):
            yield (route.part, *path), route.rows[places]
