"""Nodes whose samples can be measured and cut without being read whole, which ``pack`` needs.

They are cached nodes and token files, and subsets and concatenations of those.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Array, Indices, edges_of, ranges
from aioloader._base.errors import DataError
from aioloader._base.waiting import hold_together, task_group
from aioloader._data.blocks import Measured, Reading, Skipped, block_stage, run_block
from aioloader._data.caching.block import BARE, BlockWriter, Column, SampleBlock
from aioloader._data.caching.node import CacheNode
from aioloader._data.dropped_columns import DropCheckNode, check_droppable, check_nothing_is_lost
from aioloader._data.files import FileNode
from aioloader._data.keys import as_indices
from aioloader._data.node import Node
from aioloader._data.reading import blame, mark_final
from aioloader._data.routing import Router
from aioloader._data.user import user_objects
from aioloader._storage.cache.api import TemporaryCache
from aioloader._storage.cache.decoded import read_held

_ALWAYS_TOKENS = (BARE, "labels")
_ADDED_BY_PACK = ("position_ids", "segment_ids")
_MASK = "attention_mask"


@dataclass(frozen=True)
class Columns:
    """Says which columns of a sample have a value for each token."""

    names: tuple[str, ...] | None

    def __call__(self, name: str) -> bool:
        if self.names is not None:
            return name in self.names
        # With a mask, transformers would let the documents of a row attend to each other.
        return name != _MASK and name not in _ADDED_BY_PACK

    def are_read(self, name: str) -> bool:
        """Tell whether packing reads a column, as it does the mask that says what is padding."""
        return name == _MASK or self(name)


class Pieces(NamedTuple):
    """Ranges of tokens: each sample's key and whole length, and the range's start and stop."""

    keys: Indices
    lengths: Indices
    starts: Indices
    stops: Indices

    def pick(self, places: Indices, keys: Indices | None = None) -> Self:
        picked = type(self)(*(column[places] for column in self))
        return picked if keys is None else picked._replace(keys=keys)


class Cut(NamedTuple):
    """One column's tokens for some of the pieces, joined."""

    column: str
    places: Indices
    tokens: Array
    dtype: np.dtype[Any]


class Tokens(NamedTuple):
    """The tokens of a block's samples, in narrow types and without those that a mask hides."""

    columns: list[tuple[str, Indices, Array]]
    """For each column: its name, where each sample starts in it or else -1, and its tokens.

    A name comes once for each dtype and shape that the samples give it.
    """

    def cut(self, row: int, start: int, stop: int) -> dict[str, Array]:
        """Return views of a range of one sample's tokens."""
        found = {}
        for name, firsts, tokens in self.columns:
            first = firsts.item(row)
            if first >= 0:
                found[name] = tokens[first + start : first + stop]
        return found


class Documents(NamedTuple):
    """A block's samples as ``pack`` sees them."""

    lengths: Indices
    """Each sample's tokens, or -1 if it cannot be packed."""
    failures: dict[int, str]
    """Why not, by the sample's place in the block."""
    tokens: Tokens


def documents_of(
    samples: Sequence[Any], columns: Columns, blame: Callable[[Exception, int], Exception]
) -> Documents:
    """Measure samples that will not be read again, such as a stream's, and keep their tokens.

    Some may be ``Skipped``. ``blame(error, row)`` names the sample that an error is about.
    """
    writer = BlockWriter(columns.are_read)
    for row, sample in enumerate(samples):
        try:
            if columns.names is None:
                check_nothing_is_lost(sample)
            writer.add(sample)
        except Exception as error:
            raise mark_final(blame(error, row)) from None
    block = SampleBlock.in_memory(np.frombuffer(writer.content(), np.uint8))
    lengths, failures = _without_padding(block, _lengths_in(block, columns))
    kept = [one for one in block.header.columns if one.dtype and columns(one.name)]
    return Documents(lengths, failures, Tokens([_shown(block, one, lengths) for one in kept]))


def _shown(block: SampleBlock, column: Column, lengths: Indices) -> tuple[str, Indices, Array]:
    """Return one column of ``Tokens``, for samples that have these lengths without padding."""
    starts, stored = block.table(column).T
    rows = np.flatnonzero((stored > 0) & (lengths > 0))
    firsts = np.full(len(lengths), -1, np.int64)
    if (stored[rows] == lengths[rows]).all():
        firsts[rows] = starts[rows]
        return column.name, firsts, block.read_tokens(column, 0, int(stored[stored > 0].sum()))
    whole = Pieces(rows, lengths[rows], np.zeros_like(rows), lengths[rows])
    has, tokens = _cut_column([(block, column, rows)], whole)
    firsts[rows[has]] = edges_of(lengths[rows[has]])[:-1]
    return column.name, firsts, tokens


def sliceable(node: Node, columns: Columns) -> Node:
    """Return the node if it can be cut as it is, and otherwise a private cache of its samples."""
    if _is_sliceable(node):
        return node
    if columns.names is None:
        node = DropCheckNode(node)
    keeps = columns.are_read
    return CacheNode(node, TemporaryCache(), shared=False, keeps=keeps, varies=varies(node))


def varies(node: Node) -> bool:
    """Tell whether a node's samples may differ from one epoch to the next."""
    listens = any(hasattr(type(one), "set_epoch") for one in user_objects(node))
    return bool(node.traits.random_maps) or listens


def _is_sliceable(node: Node) -> bool:
    if isinstance(node, Router):
        return all(map(_is_sliceable, node.parts))
    is_tokens = isinstance(node, FileNode) and node.call and node.call.name == "read_tokens"
    return isinstance(node, CacheNode) or bool(is_tokens)


def _leaves(node: Node, keys: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
    """Yield each cache or token source under a node, the places of its keys, and those keys."""
    if not isinstance(node, Router):
        yield node, np.arange(len(keys)), as_indices(keys, len(node))
        return
    for route in node.route(keys):
        for leaf, places, own in _leaves(node.parts[route.part], np.asarray(route.keys)):
            yield leaf, route.rows[places], own


async def measure(node: Node, keys: Indices, columns: Columns, reading: Reading) -> Measured:
    """Return the samples' lengths in tokens, computing their blocks first where need be."""
    result = Measured(np.empty(len(keys), np.int64), {})

    async def of_block(leaf: CacheNode, block: int, places: Indices, rows: Indices) -> None:
        lengths, failures = await _measure_block(leaf, block, columns, reading)
        result.lengths[places] = lengths[rows]
        for at in np.flatnonzero(lengths[rows] < 0).tolist():
            row = int(rows[at])
            if reading.tolerance == "none":
                raise blame(ValueError(failures[row]), leaf, int(leaf.blocks.keys(block)[row]))
            result.failures[int(places[at])] = failures[row]

    leaves = list(_leaves(node, keys))
    caches = [leaf for leaf, _, _ in leaves if isinstance(leaf, CacheNode)]
    undropped = [cache for cache in caches if not cache.has_dropped]
    async with task_group() as group:
        for leaf, places, own in leaves:
            if isinstance(leaf, CacheNode):
                for block, some, rows in leaf.blocks.divide(own):
                    group.start_soon(of_block, leaf, block, places[some], rows)
            elif columns.names in (None, (BARE,)):
                result.lengths[places] = leaf.lengths(own)
            else:
                raise ValueError(
                    f"read_tokens gives only {BARE!r}, not {list(columns.names or ())}."
                )
    # One block's check may have dropped others, which had passed theirs and been measured.
    if any(cache.has_dropped for cache in undropped):
        return await measure(node, keys, columns, reading)
    return result


async def _measure_block(
    node: CacheNode, block: int, columns: Columns, reading: Reading
) -> Measured:
    stage = block_stage()
    for strict in (False, True):
        work = functools.partial(_measure_entry, block, columns, reading, strict)
        if stage is not None and not stage.local and not node.traits.is_async:
            measured = (await run_block(node, node.blocks.keys(block), reading, work)).value
        else:
            measured = await read_held(
                functools.partial(node.hold_block, block, reading, strict=strict),
                functools.partial(to_thread.run_sync, work, node, None, abandon_on_cancel=True),
            )
        if measured is not None:
            return measured
    raise AssertionError("A strict entry has only failures that its reading skips.")


def _measure_entry(
    block: int,
    columns: Columns,
    reading: Reading,
    strict: bool,
    node: CacheNode,
    read: Callable[[], list[Any]] | None,
) -> Measured | None:
    """Return the lengths in an entry, or ``None`` if it has failures that may not be skipped."""
    with node.entry(block, reading, read, strict=strict).opened() as reader:
        stored = SampleBlock(lambda start, size: reader.read([start], [size])[0])
        if not _suits(stored, reading):
            return None
        if columns.names is None and node.keeps is None:
            _check_dropped_fields(stored, node, block)
        return _without_padding(stored, _lengths_in(stored, columns))


def _check_dropped_fields(stored: SampleBlock, node: CacheNode, block: int) -> None:
    has_targets = any(column.name == "labels" for column in stored.header.columns)
    for row, name, value in stored.recorded_fields():
        try:
            check_droppable(name, value, has_targets=has_targets)
        except ValueError as error:
            raise blame(error, node, int(node.blocks.keys(block)[row])) from None


def _masks_of(block: SampleBlock) -> list[Column]:
    """Return the columns of a block's masks, of which there is one for each dtype."""
    columns = block.header.columns
    return [one for one in columns if one.name == _MASK and one.dtype and not one.shape]


def _without_padding(block: SampleBlock, measured: Measured) -> Measured:
    """Shorten the samples by the tokens that their masks hide."""
    lengths, failures = measured
    for column in _masks_of(block):
        table = block.table(column)
        rows = np.flatnonzero(table[:, 1] > 0)
        starts, sizes = table[rows].T
        mask = block.read_tokens(column, 0, int(sizes.sum()))
        if mask.min() > 0:
            continue
        shown = np.add.reduceat(mask > 0, starts, dtype=np.int64)
        is_unclear = (sizes != lengths[rows]) | (np.minimum.reduceat(mask, starts) < 0)
        hides = (shown < sizes) & (lengths[rows] > 0)
        for row in rows[hides & is_unclear].tolist():
            failures[row] = (
                f"pack() leaves out the tokens that {_MASK} hides, so it must have a 0 or a 1 for "
                f"each of the sample's {lengths[row]} tokens. It has {table[row, 1]} values."
            )
        lengths[rows[hides]] = np.where(is_unclear, -1, shown)[hides]
    return measured


def _suits(block: SampleBlock, reading: Reading) -> bool:
    """Tell whether this reading may skip every failure that a block records."""
    failures = block.header.failures.values()
    return all(reading.tolerance != "none" and one.repeatable for one in failures)


def _lengths_in(block: SampleBlock, columns: Columns) -> Measured:
    """Return each sample's length, or -1 and the reason if it cannot be packed."""
    absent = np.full(block.header.rows, -1, np.int64)
    found: dict[str, Indices] = {}
    for column in block.header.columns:
        found[column.name] = np.maximum(found.get(column.name, absent), block.table(column)[:, 1])
    # A column that is never anything but empty may be a list of text, such as tags.
    numeric = [name for name, each in found.items() if name in _ALWAYS_TOKENS or each.max() > 0]
    used = {name: found.get(name, absent) for name in columns.names or filter(columns, numeric)}
    table = np.stack([absent, *used.values()])
    lengths = table.max(axis=0)
    # A sample with nothing but empty values needs none of the columns.
    lengths[np.stack([absent, *found.values()]).max(axis=0) == 0] = 0
    differs = (table[1:] != lengths) & ((table[1:] >= 0) | (columns.names is not None))
    failures = {}
    for row in np.flatnonzero((lengths < 0) | ((lengths > 0) & differs.any(axis=0))).tolist():
        skipped: Skipped | None = block.header.failures.get(row)
        sizes = {name: int(each[row]) for name, each in used.items()}
        failures[row], lengths[row] = skipped.reason if skipped else _why(sizes, columns), -1
    return Measured(lengths, failures)


def _why(sizes: dict[str, int], columns: Columns) -> str:
    present = {name: size for name, size in sizes.items() if size >= 0}
    if columns.names is not None and len(present) < len(sizes):
        missing = next(name for name in sizes if name not in present)
        return f"pack() found no array or list of numbers named {missing!r} in the sample."
    if not present:
        return "pack() found no array or list of numbers in the sample. Tokenise it in a map first."
    return (
        f"pack() cuts all columns alike, but their lengths are unequal: {present}. Name the "
        "per-token ones in columns=."
    )


def hold_pieces(
    node: Node, pieces: Pieces, reading: Reading
) -> AbstractAsyncContextManager[object]:
    """Keep local, until exit, all that ``cut`` reads for these pieces."""
    holds: list[AbstractAsyncContextManager[object]] = []
    for leaf, places, own in _leaves(node, pieces.keys):
        if isinstance(leaf, CacheNode):
            holds += [leaf.hold_block(block, reading) for block, _, _ in leaf.blocks.divide(own)]
        else:
            holds.append(leaf.hold_slices(own, pieces.starts[places], pieces.stops[places]))
    return hold_together(holds) if holds else contextlib.nullcontext()


def cut(node: Node, pieces: Pieces, columns: Columns, reading: Reading) -> Iterator[Cut]:
    """Yield the tokens of these pieces, in parts. It blocks."""
    for leaf, places, own in _leaves(node, pieces.keys):
        if not isinstance(leaf, CacheNode):
            tokens = leaf.read_slices(own, pieces.starts[places], pieces.stops[places])[BARE]
            yield Cut(BARE, places, tokens, tokens.dtype)
            continue
        divisions = leaf.blocks.divide(own)
        blocks = [_stored_block(leaf, block, reading) for block, _, _ in divisions]
        found = np.zeros(len(places), bool)
        for (name, dtype, _), holders in _by_column(blocks, columns).items():
            some = np.concatenate([divisions[at][1] for at, _ in holders])
            stored = [(blocks[at], column, divisions[at][2]) for at, column in holders]
            has, tokens = _cut_column(stored, pieces.pick(places[some]))
            found[some[has]] = True
            if len(tokens):
                yield Cut(name, places[some[has]], tokens, np.dtype(dtype))
        if not found.all():
            advice = "Maps before pack() must be deterministic: draw random numbers in random_map."
            if leaf.shared:
                advice += (
                    " If the cache was logged as out of date, that was found after this pass had "
                    "used some of it. Its old samples are gone now, so start the job again."
                )
            error = DataError(f"A sample had another length when it was computed again. {advice}")
            raise blame(error, node, int(pieces.keys[places[found.argmin()]]))


def _stored_block(node: CacheNode, block: int, reading: Reading) -> SampleBlock:
    stored = SampleBlock.in_memory(node.entry(block, reading).view())
    if stored.header.failures and not _suits(stored, reading):
        stored = SampleBlock.in_memory(node.entry(block, reading, strict=True).view())
    return stored


def _by_column(
    blocks: list[SampleBlock], columns: Columns
) -> dict[tuple[str, str, tuple[int, ...]], list[tuple[int, Column]]]:
    """Return, for each name, dtype and shape of a per-token column, the blocks that have it."""
    holders = defaultdict(list)
    for at, block in enumerate(blocks):
        for column in block.header.columns:
            if column.dtype and columns(column.name):
                holders[column.name, column.dtype, column.shape].append((at, column))
    return holders


def _cut_column(
    stored: list[tuple[SampleBlock, Column, Indices]], pieces: Pieces
) -> tuple[Array, Array]:
    """Return which pieces have this column, and their tokens. They are the given rows, in order.

    A shuffled batch touches many blocks, so each costs only a look at its table and one copy.
    """
    tables = [block.table(column).take(rows, axis=0) for block, column, rows in stored]
    firsts, lengths = np.concatenate(tables).T
    has = lengths == pieces.lengths
    unmasked = _unmasked(stored, pieces, lengths) if (lengths > pieces.lengths).any() else {}
    has[list(unmasked)] = True
    sizes = (pieces.stops - pieces.starts) * has
    wanted = ranges(firsts + pieces.starts, sizes)
    if unmasked:
        edges = edges_of(sizes)
        for piece, places in unmasked.items():
            wanted[edges[piece] : edges[piece + 1]] = firsts[piece] + places
    ends = np.cumsum(sizes)[np.cumsum([len(table) for table in tables]) - 1].tolist()
    parts = [
        block.tokens(column).take(wanted[start:end], axis=0)
        for (block, column, _), start, end in zip(stored, [0, *ends], ends, strict=False)
    ]
    return has, np.concatenate(parts)


def _unmasked(
    stored: list[tuple[SampleBlock, Column, Indices]], pieces: Pieces, stored_lengths: Indices
) -> dict[int, Indices]:
    """Return, for each piece of a padded sample, where its tokens are among those stored."""
    found = {}
    samples = [(block, row) for block, _, rows in stored for row in rows.tolist()]
    for piece in np.flatnonzero(stored_lengths > pieces.lengths).tolist():
        block, row = samples[piece]
        for column in _masks_of(block):
            start, size = block.table(column)[row].tolist()
            if size == stored_lengths[piece]:
                shown = np.flatnonzero(block.read_tokens(column, start, size))
                if len(shown) == pieces.lengths[piece]:
                    found[piece] = shown[pieces.starts[piece] : pieces.stops[piece]]
    return found
