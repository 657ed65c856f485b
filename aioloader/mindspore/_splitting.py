"""``split``: parts that never overlap, with or without a seed."""

import itertools
from dataclasses import replace
from typing import Any, Literal

from aioloader.mindspore import _checks
from aioloader.mindspore._epochs import Part, Pin
from aioloader.mindspore._nodes import Node
from aioloader.mindspore._prefix import Prefix
from aioloader.mindspore._samplers import DistributedSampler, SequentialSampler
from aioloader.mindspore._stages import Portion


def split(node: Node, sizes: Any, randomize: bool) -> list[Node]:
    _check(sizes)
    _checks.typed("randomize", randomize, bool)
    chains = (each.origin.sampler._chain() for each in node.walk() if isinstance(each, Prefix))
    if any(isinstance(s, DistributedSampler) and s.num_shards > 1 for c in chains for s in c):
        raise RuntimeError("A sharded dataset cannot be split. Split first, then add_sampler.")
    edges, pin = [0, *itertools.accumulate(_counts(sizes, node.size()))], Pin()
    return [_part(node, range(*ends), randomize, pin) for ends in itertools.pairwise(edges)]


def _part(node: Node, rows: range, randomize: bool, pin: Pin) -> Node:
    if not isinstance(node, Prefix) or node.batching or node.origin.pads:
        return Portion(node, rows, randomize, pin)
    mix: Literal["permutation", "buffer"] = "buffer" if node.steps else "permutation"
    sampler = SequentialSampler()  # For use_sampler to replace, leaving the part as it is.
    sampler.add_child(
        Part(node.origin.sampler._chain(), rows, mix if randomize else "nothing", pin)
    )
    return Prefix(replace(node.origin, sampler=sampler), node.steps)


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
