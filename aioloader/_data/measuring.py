"""Finding the lengths of samples for a ``BucketSampler``, by having the workers read them."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.coroutines import FailedSample
from aioloader._base.waiting import task_group
from aioloader._blocks.watching import MapWatch
from aioloader._data.blocks import (
    BlockOwner,
    Measured,
    Reading,
    RowBlocks,
    Skipped,
    block_stage,
    run_block,
    with_skips,
)
from aioloader._data.cache_names import users_code
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.node import Identity, Node
from aioloader._data.reading import blame, mark_final
from aioloader._data.sequences import varies

_MOST_CHANNELS = 2
_LONG_AXIS = 100
"""Behind an axis of one or two, an axis this long is taken for time, and not for features."""


class MeasuringNode(BlockOwner):
    """Passes samples on, and takes to the workers the function or column that gives a length.

    The loader's own copy remembers the lengths, so that each block is measured once, or once an
    epoch if its samples are drawn anew. It measures again when the script has changed a setting.
    """

    def __init__(self, inner: Node, length_of: str | Callable[[Any], int]) -> None:
        runs_users_code = inner.traits.runs_users_code or callable(length_of)
        super().__init__(inner, needs_workers=True, runs_users_code=runs_users_code)
        self._length_of = length_of
        self._varies = varies(inner)
        self._known: dict[int, Measured] = {}
        self._known_for: object = None
        self._watch: MapWatch | None = None

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}

    async def open(self) -> None:
        await super().open()
        if self._watch is None:
            self._watch = await to_thread.run_sync(MapWatch, users_code(self.inner))
        elif await to_thread.run_sync(self._watch.saw_a_change, users_code(self.inner)):
            self._known = {}

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        return self.inner.dtypes()

    async def measure(self, blocks: RowBlocks, keys: Indices, reading: Reading) -> Measured:
        if (draws := (int(blocks.edges[-1]), reading if self._varies else None)) != self._known_for:
            self._known, self._known_for = {}, draws
        result, known = Measured(np.empty(len(keys), np.int64), {}), self._known
        runner = block_stage()
        assert runner is not None

        async def of_block(block: int, places: Indices, rows: Indices) -> None:
            if block not in known:
                own = blocks.keys(block)
                runner.count(wanted=len(own))
                work = functools.partial(_measure_block, own, reading)
                known[block] = (await run_block(self, own, reading, work)).value
                runner.count(done=len(own))
            lengths, failures = known[block]
            result.lengths[places] = lengths[rows]
            for at in np.flatnonzero(lengths[rows] < 0).tolist():
                result.failures[int(places[at])] = failures[int(rows[at])]

        async with task_group() as group:
            for division in blocks.divide(keys):
                group.start_soon(of_block, *division)
        return result

    def sequence_in(self, sample: Any) -> Any:
        """Return the value whose ``len`` is taken, or ``None`` if a user's function decides."""
        how = self._length_of
        if isinstance(how, str):
            return sample.get(how) if isinstance(sample, Mapping) else None
        return sample if how is len else None

    def check_measurable(self, samples: list[Any], keys: Indices) -> None:
        """Refuse a block of samples whose ``len`` cannot be what ``max_tokens`` bounds."""
        values = [None if isinstance(one, Skipped) else self.sequence_in(one) for one in samples]
        if (found := _unmeasurable(values)) is None:
            return
        what = repr(self._length_of) if isinstance(self._length_of, str) else "the sample"
        row, reason = found
        error = ValueError(
            f"BucketSampler cannot take the length of {what}: {reason}. Give it a function of "
            "the sample that returns the length, or put the sequence on the first axis in a map."
        )
        raise mark_final(blame(error, self, int(keys[row])))

    def length(self, sample: Any) -> int | FailedSample:
        how = self._length_of
        try:
            length = _length_in(sample[how]) if isinstance(how, str) else how(sample)
            if (length := operator.index(length)) < 0:
                raise ValueError(f"A length cannot be {length}.")
        except Exception as error:
            error.add_note(f"Raised while BucketSampler measured a sample by {how!r}.")
            return FailedSample(error)
        return length


def _unmeasurable(values: list[Any]) -> tuple[int, str] | None:
    """Return the place of a value whose ``len`` is not its length, and the reason."""
    shapes = {}
    for row, value in enumerate(values):
        if isinstance(value, Mapping):
            return row, f"it is a record with the keys {list(value)}"
        if len(shape := _shape_of(value)) > 1:
            shapes[row] = shape
    if not shapes:
        return None
    firsts = {shape[0] for shape in shapes.values()}
    others = {shape[1:] for shape in shapes.values()}
    is_channels = max(firsts) <= _MOST_CHANNELS
    varies_elsewhere = len(others) > 1 and (len(firsts) == 1 or is_channels)
    if varies_elsewhere or (is_channels and max(map(max, others)) >= _LONG_AXIS):
        row, shape = next(iter(shapes.items()))
        return row, f"it has the shape {shape}, whose first axis is not the one that grows"
    return None


def _shape_of(value: Any) -> tuple[int, ...]:
    """Return an array's shape, or a list's by its first and last items, as in ``(rate, audio)``."""
    if not isinstance(value, list | tuple):
        return tuple(getattr(value, "shape", ()))
    ends = map(_shape_of, (value[0], value[-1]) if len(value) > 1 else value)
    return len(value), *max(ends, key=len, default=())


def _length_in(value: Any) -> Any:
    """Return the length of a column's sequence, or else its value, which is the length."""
    try:
        return len(value)
    except TypeError:
        return value


def _measure_block(
    keys: Indices, reading: Reading, node: MeasuringNode, read: Callable[[], list[Any]]
) -> Measured:
    samples = read()
    node.check_measurable(samples, keys)
    values = [one if isinstance(one, Skipped) else node.length(one) for one in samples]
    values = with_skips(values, node, keys, reading)
    failures = {at: one.reason for at, one in enumerate(values) if isinstance(one, Skipped)}
    lengths = [-1 if at in failures else one for at, one in enumerate(values)]
    return Measured(np.array(lengths, np.int64), failures)
