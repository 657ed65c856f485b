"""``Dataset.split``, whose parts never overlap, with or without a seed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from aioloader._order import Shuffle, derive_seed
from aioloader.mindspore import _checks, config
from aioloader.mindspore._cells import Row
from aioloader.mindspore._epochs import epochs
from aioloader.mindspore._indexed import IndexedNode
from aioloader.mindspore._nodes import PipelineNode, PipelineRun
from aioloader.mindspore._orders import RowOrder, SamplingContext
from aioloader.mindspore._random import buffered, twister
from aioloader.mindspore._samplers import DistributedSampler, Sampler, SequentialSampler

_BUFFER_ROWS = 10_000
"""The shuffle buffer behind MindSpore's ``split`` of anything but a bare source."""


class SplitSeed:
    """The seed that all parts of one split share, so they never overlap. First use fixes it.

    With no seed set it is a constant, so that all ranks and runs hold out the same rows.
    """

    def __init__(self) -> None:
        self._fixed: dict[None, int] = {}

    def seed(self, current: int | None) -> int:
        return self._fixed.setdefault(None, config._DEFAULT_SEED if current is None else current)


class SplitSampler(Sampler):
    """Takes a range of the first epoch of the samplers ``whole``, shuffled as ``mixing`` says."""

    def __init__(
        self,
        whole: Sequence[Sampler],
        rows: range,
        mixing: Literal["nothing", "permutation", "buffer"],
        split_seed: SplitSeed,
    ) -> None:
        super().__init__()
        self._whole, self._rows, self._mixing, self._split_seed = whole, rows, mixing, split_seed
        if mixing != "nothing" or any(each._mode is not Shuffle.FALSE for each in whole):
            self._mode = Shuffle.GLOBAL

    def _pick(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        seed = self._split_seed.seed(context.seed)
        whole = next(epochs(self._whole, replace(context, seed=seed)))
        if self._mixing == "permutation":
            whole = whole.permuted(seed)
        elif self._mixing == "buffer":
            mixed = buffered(range(whole.size), _BUFFER_ROWS, twister(seed))
            whole = whole.through(whole.size, np.fromiter(mixed, np.int64).__getitem__)
        if self._rows.stop > whole.size:
            raise RuntimeError("The dataset has shrunk since it was split. Split it again.")
        part = whole.through(len(self._rows), lambda places: places + self._rows.start)
        if seed == context.seed or self._mode is Shuffle.FALSE:
            return part
        return part.permuted(context.seed_at(epoch))

    def _reshuffle(self, order: RowOrder, context: SamplingContext, epoch: int) -> RowOrder:
        for each in self._whole:
            order = each._reshuffle(order, context, epoch)
        return order.permuted(context.seed) if self._mixing == "permutation" else order


class SplitNode(PipelineNode):
    """One part of a split of rows that have no numbers. Each pass cuts the same first epoch."""

    def __init__(
        self, child: PipelineNode, rows: range, randomize: bool, split_seed: SplitSeed
    ) -> None:
        super().__init__(child)
        self._rows, self._randomize, self._split_seed = rows, randomize, split_seed

    def size(self) -> int:
        return len(self._rows)

    def endless(self) -> bool:
        return False

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        seed = self._split_seed.seed(run.seed)
        for number in itertools.count():
            # The child starts over for each pass, but its random draws must not.
            draw_seed = None if run.draw_seed is None else derive_seed(run.draw_seed, number) >> 32
            rows = next(self.children[0].passes(replace(run, seed=seed, draw_seed=draw_seed)))
            if self._randomize:
                rows = buffered(rows, _BUFFER_ROWS, twister(seed))
            yield itertools.islice(rows, self._rows.start, self._rows.stop)

    def describe(self) -> dict[str, Any]:
        rows = [self._rows.start, self._rows.stop]
        return {"op_type": "Split", "rows": rows, "randomize": self._randomize}


def split(node: PipelineNode, sizes: Any, randomize: bool) -> list[PipelineNode]:
    _check(sizes)
    _checks.typed("randomize", randomize, bool)
    chains = (each.spec.sampler._chain() for each in node.walk() if isinstance(each, IndexedNode))
    if any(isinstance(s, DistributedSampler) and s.num_shards > 1 for c in chains for s in c):
        raise RuntimeError("A sharded dataset cannot be split. Split first, then add_sampler.")
    edges, split_seed = [0, *itertools.accumulate(_counts(sizes, node.size()))], SplitSeed()
    return [_part(node, range(*ends), randomize, split_seed) for ends in itertools.pairwise(edges)]


def _part(node: PipelineNode, rows: range, randomize: bool, split_seed: SplitSeed) -> PipelineNode:
    if not isinstance(node, IndexedNode) or node.batching or node.spec.pads:
        return SplitNode(node, rows, randomize, split_seed)
    mixing: Literal["permutation", "buffer"] = "buffer" if node.steps else "permutation"
    sampler = SequentialSampler()  # For use_sampler to replace, leaving the part as it is.
    sampler.add_child(
        SplitSampler(
            node.spec.sampler._chain(), rows, mixing if randomize else "nothing", split_seed
        )
    )
    return IndexedNode(replace(node.spec, sampler=sampler), node.steps)


def _check(sizes: Any) -> None:
    _checks.typed("sizes", sizes, list)
    if sizes and all(isinstance(size, int) and size > 0 for size in sizes):
        return
    if (
        not all(isinstance(size, float) and size > 0 for size in sizes)
        or abs(sum(sizes) - 1) >= 1e-5
    ):
        raise ValueError(f"sizes must be positive ints, or fractions that sum to 1, not {sizes}.")


def _counts(sizes: list[Any], total: int) -> list[int]:
    counts = list(sizes)
    if isinstance(sizes[0], float):
        counts = [round(fraction * total) for fraction in sizes]
        if 0 in counts:
            raise RuntimeError(f"The fraction {min(sizes)} of {total} rows is no row at all.")
        spare = total - sum(counts)
        for place in itertools.islice(
            (p for p, count in enumerate(counts) if count + spare > 0), 1
        ):
            counts[place] += spare
    if sum(counts) != total:
        raise RuntimeError(f"The sizes {sizes} do not add up to the dataset's {total} rows.")
    return counts
