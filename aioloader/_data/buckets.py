"""A ``BucketSampler`` as a step. The workers measure the samples, and a cursor fits them."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import mark_final
from aioloader._base.waiting import task_group
from aioloader._blocks.watching import MapWatch
from aioloader._data.blocks import (
    BlockOwner,
    Measured,
    Reading,
    RowBlocks,
    Skipped,
    Tolerance,
    block_stage,
    is_in_memory,
    run_block,
    users_code,
    varies,
    with_skips,
)
from aioloader._data.cursor import KEY, Batch, Cursor, Entries, Run, Scope
from aioloader._data.fitted_rows import GroupCursor, Rows
from aioloader._data.flat_map import BlockStep, Outputs, about_row
from aioloader._data.keys import Keys, SampleContext
from aioloader._data.node import Identity, Node, Transform
from aioloader._data.reading import blame, reason_for
from aioloader._data.source import Measuring, source_cursor
from aioloader._order import BucketSampler
from aioloader._order.buckets import too_long
from aioloader._order.fitting import encode_lengths
from aioloader._order.state import CursorState, GroupState, changed

_MOST_CHANNELS = 2
_LONG_AXIS = 100
"""Behind an axis of one or two, an axis this long is taken for time, and not for features."""


class BucketNode(Transform):
    """The samples of its part, in batches of like lengths. It is always the topmost node."""

    def __init__(self, inner: Node, sampler: BucketSampler) -> None:
        self._buckets, lengths = sampler._buckets, sampler._lengths
        self._lengths = lengths if isinstance(lengths, np.ndarray) else None
        if isinstance(lengths, np.ndarray):
            if not inner.traits.is_indexed:
                raise TypeError(
                    "This data has no index that a sequence of lengths could follow. Give "
                    "BucketSampler a column's name or a function of a sample."
                )
        elif inner.traits.is_indexed:
            inner = _MeasuringNode(inner, _Ruler(lengths))
        else:
            inner = _MeasuredSamples(inner, _Ruler(lengths), self._buckets.max_tokens)
        super().__init__(inner, is_indexed=False)

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def rows_in_a_pass(self) -> int:
        if self.traits.is_endless:
            return self.inner.rows_in_a_pass()
        raise TypeError(
            "The number of buckets varies by epoch, so this loader has no len(). "
            "loader.count_steps() measures the data and returns the coming epoch's steps."
        )

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return self.inner.read(keys, context)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.inner.gather(keys, allocate)

    def dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        return self.inner.dtypes()

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        buckets, inner = self._buckets, self.inner
        grouping = (
            f"BucketSampler(max_tokens={buckets.max_tokens}, max_samples={buckets.max_samples})"
        )
        if not isinstance(saved, GroupState | None):
            raise changed(f"The state was not saved with {grouping}", scope.name)
        scope.shared.row_tokens = buckets.length

        def samples(scope: Scope, place: CursorState | None) -> Cursor:
            if inner.traits.is_indexed:
                return source_cursor(inner, scope, place, self._measuring(scope))
            return inner.cursor(scope, place)

        make_entries = _batches_of_indices if inner.traits.is_indexed else _batches_of_samples
        cursor = GroupCursor(
            buckets,
            samples,
            make_entries,
            scope,
            saved,
            grouping=grouping,
            seed=scope.settings.seed,
        )
        cursor.gives_batches = True
        return cursor

    def _measuring(self, scope: Scope) -> Measuring:
        inner, lengths, layout = self.inner, self._lengths, self.inner.layout()
        if lengths is not None and len(lengths) != layout.rows:
            raise ValueError(
                f"BucketSampler has {len(lengths)} lengths, but the dataset has {layout.rows} "
                "samples."
            )
        tolerance: Tolerance = "repeatable" if scope.settings.skips else "none"
        reading = Reading(scope.settings.seed, scope.epoch, 0, tolerance)
        blocks = RowBlocks(layout, None if inner.traits.has_block_work else _as_large_as_may_be)

        async def measure(keys: Indices, epoch: int) -> Measured:
            if isinstance(inner, _MeasuringNode):
                measured = await inner.measure(blocks, keys, reading)
            else:
                assert lengths is not None
                measured = Measured(lengths[keys], {})
            for at, reason in too_long(measured.lengths, self._buckets.max_tokens).items():
                error = ValueError(reason)
                if not scope.settings.skips:
                    raise blame(error, inner, int(keys[at]))
                measured.lengths[at], measured.failures[at] = -1, reason_for(error)
            return measured

        # The cursor cannot hold encoded lengths to a limit, so that is done above.
        return Measuring(measure, varies(inner), None, lambda length, limit: "")


def _as_large_as_may_be(keys: Indices, size: int) -> Indices:
    """Size the blocks of samples that lie in memory, where a job costs more than its work."""
    return np.full_like(keys, sys.maxsize)


def _batches_of_indices(rows: Rows, samples: Run) -> Entries:
    keys = rows.pieces[:, KEY].copy()
    return Entries([Batch(keys[start:stop]) for start, stop in rows.spans()])


def _batches_of_samples(rows: Rows, samples: Run) -> Entries:
    keys, values, _, names, traces = samples.entries(rows.places)
    spans = [slice(*span) for span in rows.spans()]
    return Entries(
        [Batch(keys[span], values=values and values[span]) for span in spans],
        sources=names and [list(itertools.chain.from_iterable(names[span])) for span in spans],
        traces=[traces and traces[span] for span in spans],
    )


class _MeasuredSamples(BlockStep):
    """The samples of data with no index, which come back from the workers with their lengths."""

    def __init__(self, inner: Node, ruler: "_Ruler", limit: float) -> None:
        super().__init__(inner, runs_users_code=inner.traits.runs_users_code or ruler.is_function)
        self._ruler, self._limit = ruler, limit

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def work(self, samples: list[Any]) -> tuple[list[Any], list[Any]]:
        return samples, self._ruler.lengths(samples, about_row)

    async def outputs(self, result: tuple[list[Any], list[Any]], keys: Keys) -> Outputs:
        inputs, measured = result
        lengths = _encoded(measured)
        samples = [
            [sample] if isinstance(length, float) else length
            for sample, length in zip(inputs, measured, strict=True)
        ]
        for row, reason in too_long(lengths, self._limit).items():
            samples[row] = FailedSample(ValueError(reason))
        return Outputs(samples, lengths)


class _MeasuringNode(BlockOwner):
    """Passes samples on, and takes to the workers the function or column that gives a length.

    The loader's own copy remembers the lengths, so that each block is measured once, or once an
    epoch if its samples are drawn anew. It measures again when the script has changed a setting.
    """

    def __init__(self, inner: Node, ruler: "_Ruler") -> None:
        runs_users_code = inner.traits.runs_users_code or ruler.is_function
        has_block_work = ruler.is_function or not is_in_memory(inner)
        super().__init__(inner, has_block_work=has_block_work, runs_users_code=runs_users_code)
        self.ruler = ruler
        self._varies = varies(inner)
        self._known: dict[int, Measured] = {}
        self._known_for: object = None
        self._rows: float = math.inf
        self._watch: MapWatch | None = None

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}

    def has_block_work_left(self) -> bool:
        measured = sum(len(block.lengths) for block in self._known.values())
        return self._varies or measured < self._rows or self.inner.has_block_work_left()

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
        self._rows = int(blocks.edges[-1])
        draws = self._rows, reading if self._varies else None
        if draws != self._known_for:
            self._known, self._known_for = {}, draws
        known, runner = self._known, block_stage()
        assert runner is not None

        async def measure_block(block: int) -> None:
            own = blocks.keys(block)
            runner.count(wanted=len(own))
            work = functools.partial(_measure_block, own, reading)
            known[block] = (await run_block(self, own, reading, work)).value
            runner.count(done=len(own))

        numbers, owners, rows = blocks.locate(keys)
        async with task_group() as group:
            for number in numbers:
                if number not in known:
                    group.start_soon(measure_block, number)
        return Measured.picked([known[number] for number in numbers], owners, rows)


@dataclass(frozen=True)
class _Ruler:
    """Takes a sample's length, from a column or with a user's function."""

    _length_of: str | Callable[[Any], float]

    @property
    def is_function(self) -> bool:
        return callable(self._length_of)

    def lengths(self, samples: list[Any], name: Callable[[Exception, int], Exception]) -> list[Any]:
        """Return each sample's length or its failure. ``name`` notes the row of an error."""
        plain = self._plain_lengths(samples)
        if plain is not None:
            return plain
        failed = Skipped | FailedSample
        values = [None if isinstance(one, failed) else self._sequence_in(one) for one in samples]
        self._check_measurable(values, name)
        return [one if isinstance(one, failed) else self._length(one) for one in samples]

    def _plain_lengths(self, samples: list[Any]) -> list[float] | None:
        """Measure a column at once, if it holds only flat sequences or only whole lengths."""
        how = self._length_of
        if not isinstance(how, str) or set(map(type, samples)) != {dict}:
            return None
        values: list[Any] = [sample.get(how) for sample in samples]
        kinds = set(map(type, values))
        is_flat = kinds == {np.ndarray} and {value.ndim for value in values} == {1}
        if kinds == {list}:
            ends = {type(value[at]) for value in values if value for at in (0, -1)}
            is_flat = ends <= {int, float, str}
        if is_flat or kinds == {str}:
            return list(map(float, map(len, values)))
        if kinds == {int} and 0 <= min(values) <= max(values) < sys.maxsize:
            return list(map(float, values))
        return None

    def _sequence_in(self, sample: Any) -> Any:
        """Return the value whose ``len`` is taken, or ``None`` if a user's function decides."""
        how = self._length_of
        if isinstance(how, str):
            return sample.get(how) if isinstance(sample, Mapping) else None
        return sample if how is len else None

    def _check_measurable(
        self, values: list[Any], name: Callable[[Exception, int], Exception]
    ) -> None:
        """Refuse a block of samples whose ``len`` cannot be what ``max_tokens`` bounds."""
        if (found := _unmeasurable(values)) is None:
            return
        what = repr(self._length_of) if isinstance(self._length_of, str) else "the sample"
        row, reason = found
        error = ValueError(
            f"BucketSampler cannot take the length of {what}: {reason}. Give it a function of "
            "the sample that returns the length, or put the sequence on the first axis in a map."
        )
        raise mark_final(name(error, row))

    def _length(self, sample: Any) -> float | FailedSample:
        how = self._length_of
        try:
            length = _length_in(sample[how]) if isinstance(how, str) else how(sample)
            if not hasattr(length, "__float__") or isinstance(length, str | bytes):
                raise TypeError(f"A length must be a number, not a {type(length).__name__}.")
            if not 0 <= float(length) < math.inf:
                raise ValueError(f"A length cannot be {length}.")
        except Exception as error:
            error.add_note(f"Raised while BucketSampler measured a sample by {how!r}.")
            return FailedSample(error)
        return float(length)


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
    keys: Indices, reading: Reading, node: _MeasuringNode, read: Callable[[], list[Any]]
) -> Measured:
    values = node.ruler.lengths(read(), lambda error, row: blame(error, node, int(keys[row])))
    if set(map(type, values)) == {float}:
        return Measured(encode_lengths(np.array(values)), {})
    values = with_skips(values, node, keys, reading)
    failures = {at: one.reason for at, one in enumerate(values) if isinstance(one, Skipped)}
    return Measured(_encoded(values), failures)


def _encoded(lengths: list[Any]) -> Indices:
    """Return what a ruler has measured as a cursor holds it, with -1 for each failure."""
    return encode_lengths(np.array([one if isinstance(one, float) else -1 for one in lengths]))
