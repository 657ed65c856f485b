"""Computing a few samples again, to see whether the maps still give what was stored."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from aioloader._data.blocks import Skipped
from aioloader._data.caching.block import BARE, SampleBlock, encoded

Fields: TypeAlias = dict[str, bytes]
"""A digest of each field of a sample."""
Keeps: TypeAlias = Callable[[str], bool] | None
Verdict: TypeAlias = Literal["same", "changed", "fails", "unreachable"]
"""What a check showed. If it is ``unreachable``, the storage would not give the samples' input."""

_FEWEST_REPEATS = 3
_MOST_REPEATS = 256
_ROWS_FOR_TWO = 32
_ROWS_FOR_ONE = 16
_BLOCKS_ALWAYS_PROBED = 64


def rows_to_probe(block: SampleBlock, number: int) -> list[int]:
    """Return a block's largest sample, in which a change is most likely to show, and its first.

    Small blocks get fewer, or a dataset of large samples would be computed again in every run.
    """
    rows = block.header.rows
    if number >= _BLOCKS_ALWAYS_PROBED and number % max(_ROWS_FOR_ONE // rows, 1):
        return []
    sizes = block.sizes()
    sound = np.setdiff1d(np.arange(rows), list(block.header.failures))
    if not len(sound):
        return []
    largest = sound[::-1][sizes[sound[::-1]].argmax()]
    is_thinned = number >= _BLOCKS_ALWAYS_PROBED and rows < _ROWS_FOR_TWO
    return [int(largest)] if is_thinned else sorted({int(sound[0]), int(largest)})


def fields_of(sample: Any, keeps: Keeps) -> Fields:
    """Digest the fields of a sample as they would be stored."""
    fields = sample if isinstance(sample, Mapping) else {BARE: sample}
    return {
        ascii(name): hashlib.sha256(encoded([{name: value}], keeps)).digest()[:12]
        for name, value in fields.items()
    }


def judge(
    stored: Sequence[Fields],
    read: Callable[[], list[Any]],
    keeps: Keeps,
    *,
    block_rows: int,
    may_draw: bool,
) -> Verdict:
    """Compare stored samples with those that ``read`` gives now.

    A field that also differs between two fresh readings, as a sampled answer or a timestamp does,
    shows no change. Neither does a sample that fails for a reason that may pass.

    A stored sample may be a rare draw, which takes many readings to see again. Even with no sign
    of a generator, as when a server draws, they may cost what this one block would to replace.
    """
    before, samples = generator_states(), read()
    may_draw = may_draw or generator_states() != before
    if any(isinstance(one, Skipped) and one.repeatable for one in samples):
        return "fails"
    fresh = [None if isinstance(one, Skipped) else fields_of(one, keeps) for one in samples]
    changed = _differences(stored, fresh)
    repeats = min(max(block_rows // len(stored), _FEWEST_REPEATS), _MOST_REPEATS)
    for _ in range(_MOST_REPEATS if may_draw else repeats):
        if not changed:
            break
        again = [None if isinstance(one, Skipped) else fields_of(one, keeps) for one in read()]
        random_fields = {name for _, name in _differences(fresh, again)}
        changed = {(at, name) for at, name in changed if name not in random_fields}
    return "changed" if changed else "same"


def _differences(
    first: Sequence[Fields | None], second: Sequence[Fields | None]
) -> set[tuple[int, str]]:
    return {
        (at, name)
        for at, (one, other) in enumerate(zip(first, second, strict=True))
        if one is not None and other is not None
        for name in one.keys() | other.keys()
        if one.get(name) != other.get(name)
    }


def generator_states() -> tuple[Any, ...]:
    """Return the states of the global generators of Python, NumPy and torch."""
    states: list[Any] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        states.append(pickle.dumps(numpy_random.get_state(legacy=False)))
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states.append(generator.get_state().numpy().tobytes())
    return tuple(states)
