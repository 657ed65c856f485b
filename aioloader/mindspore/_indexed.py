"""The start of a pipeline, whose rows can be read by number and so go through a ``DataLoader``."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aioloader._order import derive_seed
from aioloader.mindspore import _checks, config
from aioloader.mindspore._cells import Row, stack, stored
from aioloader.mindspore._draws import PassSeeds, RowSeeds
from aioloader.mindspore._files import OpenedFiles
from aioloader.mindspore._loading import Chunk, ChunkReader, LoaderReuse, Segment, by_column
from aioloader.mindspore._nodes import PipelineNode, PipelineRun, Rows
from aioloader.mindspore._orders import RowOrder
from aioloader.mindspore._parallel import ThreadMap
from aioloader.mindspore._placement import StepPlacement, place
from aioloader.mindspore._samplers import DistributedSampler
from aioloader.mindspore._source_spec import SourceSpec
from aioloader.mindspore._steps import Map, Names, Project, Step, StepsFingerprint, bind_all

_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 4096
_MAPPED_CHUNK_ROWS = 32
_UNSEEDED = secrets.randbits(32)


@dataclass(frozen=True)
class Batching:
    size: int
    drop_remainder: bool


class _Pass(NamedTuple):
    """One pass over the files, which begins at the position ``start`` of its ``order``."""

    opened: OpenedFiles
    order: RowOrder
    start: int
    run: PipelineRun
    seeds: PassSeeds | None
    placement: StepPlacement


class IndexedNode(PipelineNode):
    """A ``MindDataset``, any ``project``, ``rename`` and ``map`` after it, and one ``batch``.

    A loader builds chunks, each of which holds a whole number of batches. This node cuts the
    chunks into batches, or into rows if it has no ``batching``.
    """

    def __init__(
        self,
        spec: SourceSpec,
        steps: Sequence[Step] = (),
        batching: Batching | None = None,
        loaders: LoaderReuse | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.steps, self.batching = spec, tuple(steps), batching
        self._maps = [step for step in steps if isinstance(step, Map)]
        self._loaders = loaders or LoaderReuse()

    def then(self, step: Step) -> "IndexedNode":
        """Return the node with one more step.

        A new map gets workers of its own, so that they end once no dataset has that map.
        """
        loaders = None if isinstance(step, Map) else self._loaders
        return IndexedNode(self.spec, (*self.steps, step), None, loaders)

    def batched(self, batching: Batching) -> "IndexedNode":
        return IndexedNode(self.spec, self.steps, batching, self._loaders)

    def columns(self) -> Names:
        return bind_all(self.steps, tuple(self.spec.files.open().source.schema))[0]

    def size(self) -> int:
        opened = self.spec.files.open()
        rows = self._whole_batches(next(self.spec.orders(opened, PipelineRun()))).size
        return -(-rows // self.batching.size) if self.batching else rows

    def state(self) -> object:
        return self.spec.files.open().versions, self.spec.sampler._chain(), PipelineRun().by_block

    def to_json(self) -> dict[str, Any]:
        tree: dict[str, Any] = {"op_type": "MindDataDataset", "children": []}
        tree["dataset_files"] = self.spec.files.paths
        for step in self.steps:
            tree = {**step.describe(), "children": [tree]}
        if self.batching is None:
            return tree
        size, drop = self.batching.size, self.batching.drop_remainder
        return {"op_type": "Batch", "batch_size": size, "drop_remainder": drop, "children": [tree]}

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        opened = self.spec.files.open()
        for seeds, order in zip(run.pass_seeds(), self.spec.orders(opened, run), strict=False):
            yield run.owning(self._load(opened, self._whole_batches(order), run, seeds))

    def skip_unread(self, rows: int, run: PipelineRun) -> bool:
        run.skipped[self] = rows * (self.batching.size if self.batching else 1)
        return True

    def _whole_batches(self, order: RowOrder) -> RowOrder:
        if self.batching and self.batching.drop_remainder:
            return RowOrder(order.size - order.size % self.batching.size, order.at)
        return order

    def _load(
        self, opened: OpenedFiles, order: RowOrder, run: PipelineRun, seeds: PassSeeds | None
    ) -> Rows:
        names = bind_all(self.steps, tuple(opened.source.schema))[0]
        if (start := run.skipped.pop(self, 0)) >= order.size:
            return
        placement = StepPlacement(len(self.steps))
        if not run.probing:
            placement = place(self.steps, order.size, self._parallelism())
        this_pass = _Pass(opened, order, start, run, seeds, placement)
        read = self._read if placement.loader_steps == len(self.steps) else self._read_and_finish
        with contextlib.closing(read(this_pass)) as chunks:
            for chunk in chunks:
                yield from self._batches(chunk, names) if self.batching else _rows(chunk)

    def _read(self, this_pass: _Pass) -> Generator[Chunk, None, None]:
        """Run all the steps in a loader."""
        opened, order, start, run, seeds, placement = this_pass
        fingerprints: list[StepsFingerprint] = []
        threads = 1 if placement.workers else self._parallelism()
        needed = seeds if any(step.needs_seeds for step in self._maps) else None
        chunks = self._chunks(opened, fingerprints, threads, needed)
        # Workers seed the global generators from this, and shards must not share a stream.
        ranks = [
            s.shard_id for s in self.spec.sampler._chain() if isinstance(s, DistributedSampler)
        ]
        seed = (seeds.seed if seeds else _UNSEEDED) + (sum(ranks) << 32)
        reuse_key = None
        if placement.workers:
            # Workers keep the state that they started with, so a change to it needs new ones.
            state = StepsFingerprint(self.steps).data, dict(os.environ)
            reuse_key = opened, placement, seed, needed and needed.stream, state

        def record_run() -> None:
            for fingerprint in fingerprints if chunks.mapped else ():
                fingerprint.record_run()

        with (
            run.after_pass(record_run),
            self._loaders.lend(chunks, placement, seed, reuse_key) as (loader, sampler),
        ):
            sampler.order = (order.with_positions(len(chunks)) if needed else order).after(start)
            sampler.chunk_rows = self._chunk_rows(opened)
            loader.set_epoch(seeds.number if seeds else secrets.randbits(31))
            for chunk in loader:
                run.check()  # A filter may never hand control back to the iterator.
                yield chunk

    def _read_and_finish(self, this_pass: _Pass) -> Generator[Chunk, None, None]:
        """Run the first steps in a loader's workers, and the rest in this process."""
        stop, seeds = this_pass.placement.loader_steps, this_pass.seeds
        first = IndexedNode(self.spec, self.steps[:stop], self.batching, self._loaders)
        rest, threads = self.steps[stop:], ThreadMap(self._parallelism())
        apply = bind_all(rest, first.columns())[1]
        each: Iterator[RowSeeds | None] = itertools.repeat(None)
        if seeds and any(isinstance(step, Map) and step.needs_seeds for step in rest):
            each = seeds._replace(stream=derive_seed(seeds.stream)).at(
                itertools.count(this_pass.start)
            )
        with contextlib.closing(first._read(this_pass)) as chunks:
            for chunk in chunks:
                seeded = zip(_rows(chunk), each, strict=False)
                yield by_column(list(threads.map(lambda pair: apply(*pair), seeded)))

    def _parallelism(self) -> int:
        asked = [step.workers for step in self._maps] or [self.spec.workers]
        return max(count or config.get_num_parallel_workers() for count in asked)

    def _chunk_rows(self, opened: OpenedFiles) -> int:
        batch = self.batching.size if self.batching else 1
        rows = _MAPPED_CHUNK_ROWS if self._maps else _CHUNK_ROWS
        return max(1, min(rows, max(16, _CHUNK_BYTES // opened.row_bytes)) // batch) * batch

    def _chunks(
        self,
        opened: OpenedFiles,
        fingerprints: list[StepsFingerprint],
        threads: int,
        seeds: PassSeeds | None,
    ) -> ChunkReader:
        """Cut the steps into segments, each of which ends at a cache or at the end."""
        spec, source, pad = self.spec, opened.source, self.spec.pad(opened)
        columns = tuple(source.schema)
        data = opened.versions, columns, [cell.tolist() for cell in pad or ()]
        if self.steps and isinstance(self.steps[0], Project) and not (pad or spec.cache):
            columns = self.steps[0].columns
            source = source.select(columns)
        caches = [spec.cache, *(s.cache if isinstance(s, Map) else None for s in self.steps)]
        segments, start = [], 0
        for stop, cache in enumerate(caches):
            if cache is None and stop < len(self.steps):
                continue
            steps, namespace = self.steps[start:stop], None
            if cache is not None:
                fingerprints.append(StepsFingerprint(self.steps[:stop]))
                namespace = cache._namespace((data, fingerprints[-1].data), [spec.files.key])
            columns, apply = bind_all(steps, columns)
            segments.append(Segment(apply, any(isinstance(step, Map) for step in steps), namespace))
            start = stop
        return ChunkReader(source, pad, spec.pads, segments, threads, seeds)

    def _batches(self, chunk: Chunk, names: Names) -> Iterator[Row]:
        assert self.batching
        size = self.batching.size
        for start in range(0, len(chunk[0]), size):
            parts = [column[start : start + size] for column in chunk]
            yield [
                stack(name, [stored(value) for value in part]) if type(part) is list else part
                for name, part in zip(names, parts, strict=True)
            ]

    def row(self, opened: OpenedFiles, index: int) -> Row:
        """Read one row of the files, or a copy of ``padded_sample``, on this thread."""
        with _checks.as_runtime_error():
            return next(self._chunks(opened, [], threads=1, seeds=None).rows(np.array([index])))


def _rows(chunk: Chunk) -> Iterator[Row]:
    places = [(place, ...) for place in range(len(chunk[0]))]  # The dots keep a number an array.
    cells = (map(stored, c) if isinstance(c, list) else map(c.__getitem__, places) for c in chunk)
    return zip(*cells, strict=True)


def keys_below(node: PipelineNode) -> list[bytes]:
    """Return the keys of the encrypted sets that a pipeline reads."""
    keys = (one.spec.files.key for one in node.walk() if isinstance(one, IndexedNode))
    return [key for key in keys if key is not None]
