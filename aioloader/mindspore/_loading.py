"""The dataset, the batch sampler and the ``DataLoader`` that read the start of a pipeline."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices
from aioloader._collate.collate import EarlyStacks
from aioloader._data.files import FileNode
from aioloader._data.keys import SampleContext, in_bulk
from aioloader._data.node import Identity, Node, Traits
from aioloader._dataset import dataset_over
from aioloader._loader import DataLoader
from aioloader._order import derive_seed
from aioloader.mindspore._cache import CacheNamespace
from aioloader.mindspore._cells import Row, packed, stored
from aioloader.mindspore._draws import PassSeeds
from aioloader.mindspore._orders import RowOrder
from aioloader.mindspore._parallel import ThreadMap
from aioloader.mindspore._placement import StepPlacement
from aioloader.mindspore._steps import RowFunction

Chunk: TypeAlias = Sequence[Array | list[Any]]
"""Some rows, held by column. Numbers of one shape are one array, and other values a list."""

_PLANNED_ROWS = 1 << 16


@dataclass(frozen=True)
class Segment:
    """Steps that run one after another, and where their result is cached, if anywhere."""

    apply: RowFunction
    maps: bool
    namespace: CacheNamespace | None


class ChunkReader(Node):
    """Reads rows of the files, or padding rows, and applies the steps. Its batches are chunks.

    A key is a row's number. With ``seeds``, it is ``position * len(self) + row``, since a row's
    random draws depend on its position in the pass, and a worker is told only keys and the epoch.
    """

    def __init__(
        self,
        source: FileNode,
        pad: Row | None,
        pads: int,
        segments: Sequence[Segment],
        threads: int,
        seeds: PassSeeds | None,
    ) -> None:
        self._source, self._pad, self._pads, self._segments = source, pad, pads, segments
        self._threads, self.seeds = ThreadMap(threads), seeds
        gathers = not any(segment.maps or segment.namespace for segment in segments)
        self.traits = Traits(gathers=gathers, needs_workers=True, runs_users_code=True)
        self.mapped = False
        """Whether a map has run in this process."""

    def describe(self) -> str:
        return "<MindDataset>"

    def identity(self) -> Identity:
        return Identity(step=("mindspore", self._segments))

    def __len__(self) -> int:
        return len(self._source) + self._pads

    def read(self, keys: Any, context: SampleContext) -> Iterator[tuple[Row, EarlyStacks]]:
        """Yield each row, with the stacks that its large cells have been moved into."""
        stacks = EarlyStacks(context.batch.allocate, len(keys))
        for row in self.rows(np.asarray(keys, np.int64), context.batch.epoch):
            yield stacks.add(row), stacks

    def rows(self, keys: Indices, pass_number: int = 0) -> Iterator[Row]:
        return self._rows(len(self._segments), keys, pass_number)

    def gather(self, keys: Any, allocate: Allocate) -> Chunk:
        if keys.max() < len(self._source):
            columns = self._source.gather(keys, allocate)
            if columns is not None:
                # With no map, the steps only move or cast cells, which works on columns too.
                return self._segments[0].apply(list(columns.values()), None)
        return by_column(list(self.rows(keys)), allocate)

    def locate(self, key: Any) -> str:
        row = key % len(self)
        return self._source.locate(row) if row < len(self._source) else "padded_sample"

    def _rows(self, depth: int, keys: Indices, number: int) -> Iterator[Row]:
        """Yield the rows as the first ``depth`` segments leave them, from a cache if possible."""
        if not depth:
            return self._stored(keys % len(self))
        segment = self._segments[depth - 1]

        def compute(wanted: Indices) -> Iterator[Row]:
            self.mapped |= segment.maps
            rows = self._rows(depth - 1, wanted, number)
            if self.seeds is None:
                return self._threads.map(lambda row: segment.apply(row, None), rows)
            seeds = PassSeeds(self.seeds.seed, number, derive_seed(self.seeds.stream, depth))
            seeded = zip(rows, seeds.at((wanted // len(self)).tolist()), strict=True)
            return self._threads.map(lambda pair: segment.apply(*pair), seeded)

        if segment.namespace is None:
            return compute(keys)
        rows = (keys % len(self)).tolist()
        key_of = dict(zip(rows, keys.tolist(), strict=True))
        return segment.namespace.fetch(
            rows, lambda missing: compute(np.array([key_of[r] for r in missing]))
        )

    def _stored(self, indices: Indices) -> Iterator[Row]:
        real, dtypes = indices < len(self._source), self._source.dtypes()
        with in_bulk(indices):
            samples = iter(self._source.read_rows(indices[real]))
        for is_real in real.tolist():
            if is_real:
                yield [stored(value, dtypes.get(name)) for name, value in next(samples).items()]
            else:
                yield [cell.copy() for cell in self._pad or ()]


def by_column(rows: Sequence[Row], allocate: Allocate = np.empty) -> Chunk:
    return [_column(cells, allocate) for cells in zip(*rows, strict=True)]


def _column(cells: Sequence[Any], allocate: Allocate = np.empty) -> Array | list[Any]:
    return list(cells) if (array := packed(cells, allocate)) is None else array


def _collate(samples: Sequence[tuple[Row, EarlyStacks]]) -> Chunk:
    stacks, columns = samples[0][1], zip(*(row for row, _ in samples), strict=True)
    return [_column(c) if (stack := stacks.stack_of(c)) is None else stack for c in columns]


class ChunkSampler:
    """Cuts an order into the keys of chunks. It is given a new order before each pass."""

    def __init__(self) -> None:
        self.order, self.chunk_rows = RowOrder.of(np.arange(0)), 1

    def __len__(self) -> int:
        return -(-self.order.size // self.chunk_rows)

    def __iter__(self) -> Iterator[Indices]:
        order, size = self.order, self.chunk_rows
        stride = -(-_PLANNED_ROWS // size) * size
        for start in range(0, order.size, stride):
            rows = order.part(start, start + stride)
            yield from (rows[first : first + size] for first in range(0, len(rows), size))


class LoaderReuse:
    """Keeps one idle loader with its worker processes, so that the next pass need not start any."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, DataLoader, ChunkSampler]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderReuse, ()

    @contextlib.contextmanager
    def lend(
        self, chunks: ChunkReader, placement: StepPlacement, seed: int, reuse_key: object
    ) -> Iterator[tuple[DataLoader, ChunkSampler]]:
        """Lend a loader for one pass: the idle one if its ``reuse_key`` is equal, or a new one."""
        kept = self._take_idle() if placement.workers else None
        if kept and kept[0] == reuse_key:
            _, loader, sampler = kept
        else:
            if kept:
                kept[1].close()
            sampler = ChunkSampler()
            collate = None if chunks.traits.gathers else _collate
            loader = DataLoader(
                dataset_over(chunks),
                batch_sampler=sampler,
                num_workers=placement.workers,
                start_method=placement.start_method,
                persistent_workers=True,
                collate_fn=collate,
                seed=seed,
            )
        reusable = bool(placement.workers)
        try:
            yield loader, sampler
        except Exception:
            reusable = False
            raise
        finally:
            if reusable and not self._idle:
                self._idle.append((reuse_key, loader, sampler))
            else:
                loader.close()

    def _take_idle(self) -> tuple[object, DataLoader, ChunkSampler] | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None
