"""Joining a packed, mixed or bucketed dataset to the cursors that walk it."""

import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices, grouped
from aioloader._data import sequences
from aioloader._data.blocks import Measured, Reading, RowBlocks
from aioloader._data.cache import CacheNode
from aioloader._data.composition import Composition, Mixture, Packed
from aioloader._data.keys import source_salt
from aioloader._data.measuring import MeasuringNode
from aioloader._data.mixing import Pick
from aioloader._data.node import Node
from aioloader._data.packed_row_key import PackedRowKey
from aioloader._data.packing import PackNode
from aioloader._data.reading import blame, reason_for
from aioloader._engine.adaptive import Shuffling
from aioloader._engine.planning.identifying import Identities
from aioloader._engine.planning.room import Window, check_room, window_blocks, window_rows
from aioloader._engine.settings import Settings
from aioloader._engine.tasks import Skip
from aioloader._order import BucketSampler, derive_seed, start_state
from aioloader._order.buckets import too_long
from aioloader._order.cursors.groups import GroupWalk
from aioloader._order.cursors.mixture import MixWalk, empty_source
from aioloader._order.cursors.runs import EPOCH, KEY, PART, START, RowContent, Run, Walk
from aioloader._order.cursors.source import SourceWalk
from aioloader._order.cursors.split import SplitWalk
from aioloader._order.cursors.states import CursorState
from aioloader._order.fitting import BestFit

_REMEMBERED_ROWS = 1 << 16
_UNKNOWN = -2
_WINDOWS_TO_READ_AHEAD = 3.5
"""With less room, computing the next window would evict the current one before the last."""

Measure = Callable[[Indices, int], Awaitable[Measured]]


class PlannedRow(NamedTuple):
    """One row or bucket of this rank: its key for the workers, and the samples skipped for it."""

    key: Any
    skips: list[Skip]
    sources: list[str]
    """In a mix, the source of the row, or of each document that starts in it."""


class Walks:
    """Builds the tree of walks for an open dataset and epoch, and turns their rows into keys."""

    root: Walk

    def __init__(
        self,
        composition: Composition | BucketSampler,
        node: Node,
        settings: Settings,
        shuffling: Shuffling,
        identities: Identities,
        epoch: int,
    ) -> None:
        self._settings, self._epoch = settings, epoch
        self._shuffling, self._identities = shuffling, identities
        self._reading = Reading(settings.seed, epoch, 0, "repeatable" if settings.skips else "none")
        self._mixes = isinstance(composition, Mixture)
        self.has_buckets = isinstance(composition, BucketSampler)
        self.sources: list[tuple[SourceWalk, Node]] = []
        self._names: list[str] = []
        self._packs: dict[int, tuple[Reading, list[str]]] = {}
        self._reasons: dict[tuple[str, int], str] = {}
        if isinstance(composition, BucketSampler):
            self.root = self._buckets(composition, node)
        else:
            self.root = self._walk(composition, "")

    def fit_caches(self, workers: int) -> None:
        """Measure as far ahead as keeps the workers busy and the caches have room for."""
        windows, shuffled = [], False
        for walk, node in self.sources:
            caches = [one for one in node.walk() if isinstance(one, CacheNode)]
            if caches:
                blocks = sum(len(one.blocks) for one in caches)
                walk.chunk_rows = max(8, 2 * workers) * -(-walk.layout.rows // max(blocks, 1))
            rows = window_rows(walk.layout, walk.first)
            mixed = window_blocks(walk.layout, walk.first, self._settings.shuffle_window)
            windows.append(Window(node, rows or walk.chunk_rows, mixed))
            shuffled |= rows > 0
        room = check_room(windows, shuffled=shuffled) / _WINDOWS_TO_READ_AHEAD
        if room < 1:
            for walk, _ in self.sources:
                walk.chunk_rows = max(1, int(walk.chunk_rows * room))
                walk.reads_ahead = not shuffled

    def entries(self, run: Run[CursorState], places: Indices) -> list[PlannedRow]:
        """Return the entries at these places of a run of the root."""
        table, owners = run.table[places], [run.owners[at] for at in places.tolist()]
        contents: dict[int, RowContent] = {}
        for _, some in grouped(np.array([id(owner) for owner in owners], np.int64)):
            if (owner := owners[some[0]]) is not None:
                contents |= zip(some.tolist(), owner.contents(table[some, KEY]), strict=True)
        columns = table[:, [PART, EPOCH, KEY]].tolist()
        return [
            self._entry(part, epoch, key, contents.get(at))
            for at, (part, epoch, key) in enumerate(columns)
        ]

    def skipped(self) -> list[Skip]:
        """Return all the samples that were skipped so far."""
        return [((name, key) if name else key, why) for (name, key), why in self._reasons.items()]

    def _entry(self, part: int, epoch: int, key: Any, content: RowContent | None) -> PlannedRow:
        skips, sources = [], [self._names[part]] if self._mixes else []
        if content is not None:
            reading, names = self._packs.get(part, (None, [""]))
            pieces = content.pieces
            key = (
                pieces[:, KEY].copy()
                if reading is None
                else PackedRowKey(key, pieces.tobytes(), reading)
            )
            for source, _, index, _, _ in content.skipped.tolist():
                name = names[source]
                skips.append(((name, index) if name else index, self._reasons[name, index]))
            if names[0] != self._names[part]:
                sources += [names[one] for one in pieces[pieces[:, START] == 0, PART].tolist()]
        return PlannedRow(Pick(part, epoch, key) if self._mixes else key, skips, sources)

    def _walk(self, composition: Composition, name: str) -> Walk:
        if isinstance(composition, Mixture):
            sources = {
                own: self._walk(one, _joined(name, own)) for own, one in composition.sources.items()
            }
            return _mix_walk(composition, name, sources)
        self._names.append(name)
        part = len(self._names) - 1
        if isinstance(composition, Packed):
            return self._packed(composition, name, part)
        return self._source(composition, name, part)

    def _packed(self, composition: Packed, name: str, part: int) -> Walk:
        pack, options = composition.pack, composition.pack.options
        reading = self._reading._replace(salt=source_salt(name, 0) if name else 0)
        names = [_joined(name, own) for own in pack.names]
        self._packs[part] = reading, names
        sources = {}
        for number, (own, node) in enumerate(zip(pack.names, pack.parts, strict=True)):
            sources[own] = walk = self._source(node, names[number], number, packed=True)
            measure = functools.partial(_measure_tokens, pack, number, reading)
            walk.measure = self._checked(
                measure, walk, node, None if options.split else options.length
            )
        documents = _documents(composition.documents, name, iter(sources.values()))
        if options.split:
            return SplitWalk(name, part, options.length, documents, sources)
        return GroupWalk(name, part, BestFit(options.length), documents, 0)

    def _buckets(self, sampler: BucketSampler, node: Node) -> Walk:
        self._names.append("")
        walk, lengths = self._source(node, "", 0), sampler._lengths
        if isinstance(lengths, np.ndarray) and len(lengths) != walk.layout.rows:
            raise ValueError(
                f"BucketSampler has {len(lengths)} lengths, but the dataset has "
                f"{walk.layout.rows} samples."
            )
        blocks = RowBlocks(walk.layout)

        async def measure(keys: Indices, epoch: int) -> Measured:
            if isinstance(node, MeasuringNode):
                return await node.measure(blocks, keys, self._reading)
            return Measured(np.asarray(lengths)[keys], {})

        walk.measure = self._checked(measure, walk, node, sampler._buckets.length, too_long)
        return GroupWalk("", 0, sampler._buckets, walk, self._settings.seed)

    def _source(self, node: Node, name: str, part: int, *, packed: bool = False) -> SourceWalk:
        settings, layout = self._settings, node.layout()
        first = start_state(
            layout,
            shuffle=self._shuffling.mode_of(layout, packed=packed),
            sampler=None,
            shard_by="row",
            seed=derive_seed(settings.seed, source_salt(name, 0)) if name else settings.seed,
            epoch=self._epoch,
            world_size=settings.world_size,
            window_bytes=settings.shuffle_window,
            identity=self._identities.of(node),
        )
        self.sources.append((SourceWalk(name, part, layout, first, settings.shuffle_window), node))
        return self.sources[-1][0]

    def _checked(
        self,
        measure: Measure,
        walk: SourceWalk,
        node: Node,
        limit: int | None,
        why: Callable[[int, int], str] | None = None,
    ) -> Callable[[Indices, int], Awaitable[Indices]]:
        """Wrap a measure so that it refuses or skips long samples, and records what it skips."""
        # A small source goes round many times, and should not open its blocks for each.
        remembers = walk.layout.rows <= _REMEMBERED_ROWS and not sequences.varies(node)
        known = np.full(walk.layout.rows * remembers, _UNKNOWN, np.int64)

        async def lengths_of(keys: Indices, epoch: int) -> Indices:
            if remembers and (known[keys] != _UNKNOWN).all():
                return known[keys]
            try:
                lengths, failures = await measure(keys, epoch)
                for at in np.flatnonzero(lengths > limit).tolist() if limit else ():
                    error = ValueError((why or _too_long_for_a_row)(lengths[at], limit or 0))
                    if not self._settings.skips:
                        raise blame(error, node, int(keys[at]))
                    lengths[at], failures[at] = -1, reason_for(error)
            except Exception as error:
                if walk.name:
                    error.add_note(f"Raised in the source {walk.name!r}.")
                raise
            self._reasons |= {(walk.name, int(keys[at])): why for at, why in failures.items()}
            if remembers:
                known[keys] = lengths
            return lengths

        return lengths_of


async def _measure_tokens(
    pack: PackNode, part: int, reading: Reading, keys: Indices, epoch: int
) -> Measured:
    own = pack.reading_of(reading, part, epoch)
    return await sequences.measure(pack.parts[part], keys, pack.options.columns, own)


def _documents(
    composition: Composition, name: str, leaves: Iterator[SourceWalk]
) -> SourceWalk | MixWalk:
    """Return the walk of the samples under a pack, given its sources' walks in order."""
    if not isinstance(composition, Mixture):
        return next(leaves)
    sources = {
        own: _documents(one, _joined(name, own), leaves) for own, one in composition.sources.items()
    }
    return _mix_walk(composition, name, sources)


def _mix_walk(mixture: Mixture, name: str, walks: Mapping[str, Walk]) -> MixWalk:
    """Return a mix's walk. A source with no samples is refused now, as its turn may be days off."""
    for own, source in mixture.sources.items():
        samples = source.documents if isinstance(source, Packed) else source
        if mixture.weights[own] and isinstance(samples, Node) and not len(samples):
            raise empty_source(walks[own].name, "it has no samples")
    return MixWalk(name, walks, mixture.weights)


def _too_long_for_a_row(length: int, limit: int) -> str:
    return (
        f"A sample of {length} tokens does not fit a row of {limit}, and split=False keeps samples "
        'whole. Cut it in a map, or pass split=True or on_error="skip".'
    )


def _joined(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner
