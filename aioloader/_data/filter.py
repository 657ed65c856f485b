"""``filter``. Its predicate always runs in the loader's process, on the samples in order.

So a predicate may remember what it has seen, as one that drops duplicates does. The maps before
it run in the workers. Indexed data is judged once, at open, and keeps its length. Data that would
come out differently a second time, or that has no index, is judged as it passes.
"""

import contextlib
import itertools
import operator
import pickle
import time
import types
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import cloudpickle
import msgspec
import numpy as np
import xxhash

from aioloader._base.arrays import rough_size
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import (
    DataError,
    WorkerError,
    function_name,
    is_final,
    log_fallback,
    mark_final,
)
from aioloader._base.layout import Layout
from aioloader._base.settings import OPENING
from aioloader._base.waiting import Once
from aioloader._base.work import PROGRESS, STEP_TIMES, GilYielder, Progress, step_name, yielding
from aioloader._data.blocks import UNSTORED_BLOCK_ROWS, Reading, Skipped, read_block, with_skips
from aioloader._data.flat_map import BlockStep, Outputs, any_failed, has_failed
from aioloader._data.keys import Keys, SampleContext, as_indices, as_list, in_bulk
from aioloader._data.maps import MapNode, has_coroutines, require_callable
from aioloader._data.node import Identity, Node, Transform
from aioloader._data.routing import SliceNode, SubsetNode
from aioloader._data.skips import FailureRun
from aioloader._data.stream import copy_sample
from aioloader._data.user import is_async

_MOST_COMPUTED_ROWS = 128
"""The most samples in a batch that is read at open, if a user's code makes them."""
_STORED_BYTES, _MOST_ROWS = 1 << 20, 4096
"""The most in such a batch if the samples' size is known, as it is in files."""
_JUDGED_SECONDS, _JUDGED_BYTES = 0.02, 2 << 20
"""Batches that arrive within these limits are judged together, on one trip to a thread."""


class Predicate(NamedTuple):
    """A user's function, and the columns that it is shown."""

    fn: Callable[[Any], Any]
    columns: Sequence[str] | None

    def shown(self, sample: Any) -> Any:
        return sample if self.columns is None else {name: sample[name] for name in self.columns}

    def keeps(self, sample: Any) -> bool:
        return bool(self.fn(self.shown(sample)))

    async def judge(self, samples: list[Any], step: str) -> list[Any]:
        """Return a verdict or a ``FailedSample`` for each sample. A failure stays as it is.

        The time is charged to ``step`` in the statistics.
        """
        runner = io_context().coroutines or CoroutineRunner()
        if not is_async(self.fn):
            return await runner.run_on_thread(lambda: self._judge_in_turn(samples, step))

        async def judge_one(row: int) -> Any:
            sample = samples[row]
            return sample if has_failed(sample) else bool(await self.fn(self.shown(sample)))

        return await runner.run_each(judge_one, len(samples), step)

    def _judge_in_turn(self, samples: list[Any], step: str) -> list[Any]:
        keeps = self.fn if self.columns is None else self.keeps
        times = STEP_TIMES.get()
        began = times.begin()
        has_failures = any_failed(samples)
        verdicts: list[Any] = []
        for sample in yielding(samples) if io_context().async_consumer else samples:
            try:
                if has_failures and has_failed(sample):
                    verdicts.append(sample)
                else:
                    verdicts.append(bool(keeps(sample)))
            except Exception as error:
                verdicts.append(FailedSample(error))
        times.end(step, began, len(samples))
        return verdicts


class LoaderOver(Protocol):
    """Returns a loader of a node's samples, in order. The engine is a layer above."""

    def __call__(
        self, node: Node, rows: int, collate_fn: Callable[[list[Any]], Any], *, in_workers: bool
    ) -> AbstractAsyncContextManager[AsyncIterable[Any]]: ...


def filtered(
    inner: Node,
    fn: Callable[[Any], Any],
    columns: Sequence[str] | None,
    loader_over: LoaderOver,
    *,
    always_at_open: bool = False,
) -> Node:
    """Check the arguments of ``filter``, and return its node."""
    require_callable(fn, "filter")
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
    predicate, traits = Predicate(fn, columns), inner.traits
    is_repeatable = not (traits.random_maps or has_coroutines(inner))
    if traits.is_indexed and (is_repeatable or always_at_open):
        return EagerFilterNode(inner, predicate, loader_over)
    return LazyFilterNode(inner, predicate)


class LazyFilterNode(BlockStep):
    """The samples that a predicate keeps, judged as they pass."""

    keeps_samples = joins_blocks = True

    def __init__(self, inner: Node, predicate: Predicate) -> None:
        steps = inner.traits.steps
        super().__init__(inner, steps=(*steps, step_name(predicate.fn, steps)))
        self.predicate: Predicate | None = predicate
        self._name = function_name(predicate.fn)

    def describe(self) -> str:
        return f"{self.inner.describe()}.filter({self._name})"

    def identity(self) -> Identity:
        return Identity(step=("filter", self.predicate))

    async def outputs(self, result: list[Any], keys: Keys) -> Outputs:
        assert self.predicate is not None
        outputs = await self.predicate.judge(result, self.traits.steps[-1])
        for row, verdict in enumerate(outputs):
            if verdict is True:
                outputs[row] = (result[row],)
            elif verdict is False:
                outputs[row] = ()
        return Outputs(outputs)

    def worker_part(self) -> Node:
        twin = super().worker_part()
        vars(twin)["predicate"] = None  # It stays in this process, and need not pickle.
        return twin


class EagerFilterNode(SubsetNode):
    """The subset that a predicate keeps, decided once at open.

    A sample is read again when it is delivered, and a map or an edited list may then give another.
    So each kept sample leaves a digest. One that no longer matches is judged again, and must pass.
    """

    def __init__(self, inner: Node, predicate: Predicate, loader_over: LoaderOver) -> None:
        super().__init__(inner, [])
        self.traits = replace(self.traits, filters_at_open=True)
        self._predicate, self._loader_over = predicate, loader_over
        self._name = function_name(predicate.fn)
        self._opened = Once()
        self._rows_judged = 0
        self._digests = np.empty(0, np.uint64)
        self._skips: dict[int, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out a predicate that has done its work and is not needed, or does not pickle."""
        if self.is_open and not (len(self._digests) and _pickles(self._predicate)):
            return {**vars(self), "_predicate": self._predicate._replace(fn=_refuse)}
        return vars(self)

    def describe(self) -> str:
        return f"{self.parts[0].describe()}.filter({self._name})"

    async def open(self) -> None:
        await self._opened.run(self._judge_all)

    @property
    def is_open(self) -> bool:
        return self._opened.done

    def __len__(self) -> int:
        self.open_blocking()
        return super().__len__()

    def layout(self) -> Layout:
        # Judging again could be wrong: a predicate that drops duplicates would now drop all.
        rows = len(self.parts[0])
        if self.is_open and rows != self._rows_judged:
            raise DataError(
                f"The dataset has {rows} samples, but had {self._rows_judged} when "
                f"filter({self._name}) judged them. Call that again whenever the samples change."
            )
        return super().layout()

    def skipped_at_open(self) -> Mapping[int, str]:
        return self._skips

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        samples = super().read(keys, context)
        if not len(self._digests):
            yield from samples
            return
        with in_bulk(keys):
            digests = self._digests[as_indices(keys, len(self.keys))].tolist()
        predicate, is_shown_whole = self._predicate, self._predicate.columns is None
        for digest, sample in zip(digests, samples, strict=True):
            is_same = _digest(sample if is_shown_whole else predicate.shown(sample)) == digest
            if not is_same and (is_async(predicate.fn) or not predicate.keeps(sample)):
                raise mark_final(self._not_the_one_kept())
            yield sample

    def _not_the_one_kept(self) -> DataError:
        if _is_computed(self.parts[0]):
            return DataError(
                f"A map before filter({self._name}) is not repeatable: this sample is not the one "
                "that the filter kept. Draw random numbers in random_map(), after which a filter "
                "judges each sample as it is delivered."
            )
        return DataError(
            f"The data before filter({self._name}) is not repeatable: this sample has changed "
            "since the filter kept it. Call filter again after you edit or reorder the samples, "
            "and let a map return a new sample instead of changing the one that it is given."
        )

    async def _judge_all(self) -> None:
        await super().open()
        inner, columns = self.parts[0], self._predicate.columns
        narrow = None if columns is None else inner.select(columns)
        if narrow is None:
            judging = _Judging(inner, self._predicate)
        else:
            judging = _Judging(narrow, self._predicate._replace(columns=None))
        try:
            if _needs_no_loader(inner) and not is_async(self._predicate.fn):
                await judging.run_on_a_thread()
            else:
                await judging.go_on(self._loader_over, in_workers=_is_computed(inner))
        except Exception as error:
            is_asked_for = OPENING.get(None) is not None
            is_the_workers = is_asked_for and isinstance(error, WorkerError | TimeoutError)
            if not judging.is_waiting_for_workers or is_the_workers or is_final(error):
                raise
            # The samples may not pickle, or a map may need what only this process has.
            log_fallback("Workers failed to read for a filter, so this process reads the rest.")
            await judging.go_on(self._loader_over, in_workers=False)
        self._rows_judged, self._skips = judging.position, judging.skips
        self._digests = np.array(judging.digests, np.uint64)
        self.set_keys(np.array(judging.kept, np.int64))


def _is_computed(node: Node) -> bool:
    """Return whether a user's code makes a node's samples. Indexing a plain list does not count."""
    traits = node.traits
    return traits.runs_users_code and bool(traits.needs_workers or traits.is_async or traits.steps)


def _may_vary(node: Node) -> bool:
    """Return whether a node's samples are checked on delivery: computed ones, and a list's."""
    return _is_computed(node) or (node.traits.runs_users_code and not node.traits.gathers)


def _needs_no_loader(node: Node) -> bool:
    """Return whether a node's samples need no fetching, no worker and no time limit."""
    traits, opening = node.traits, OPENING.get(None)
    if traits.is_stored or traits.is_async or traits.has_block_work or traits.reads_in_bulk:
        return False
    if not _is_computed(node):
        return _may_vary(node)
    if opening is None or opening.options["num_workers"] != 0:
        return False
    return all(opening.options[name] is None for name in ("executor", "timeout", "worker_init_fn"))


class _Shown(NamedTuple):
    """What a predicate is shown of some samples in a row.

    A user's code may give another sample next time, or crash and leave a gap. So its samples come
    with their keys and digests. For other data those two lists are empty.
    """

    samples: list[Any]
    keys: list[int]
    digests: list[int]

    @staticmethod
    def of_samples(samples: list[Any]) -> "_Shown":
        return _Shown(samples, [], [])

    @staticmethod
    def of_triples(triples: list[tuple[Any, int, int]]) -> "_Shown":
        return _Shown(*(list(map(operator.itemgetter(at), triples)) for at in range(3)))


class _Judging:
    """One run of a predicate over a node, which can go on after its workers have failed."""

    def __init__(self, node: Node, predicate: Predicate) -> None:
        self._node, self._predicate = node, predicate
        opening = OPENING.get(None)
        self._reading = Reading(tolerance=opening.tolerance if opening else "none")
        self._failures = FailureRun(node)
        self.position = 0
        self.is_waiting_for_workers = False
        self.kept: list[int] = []
        self.digests: list[int] = []
        self.skips: dict[int, str] = {}

    async def run_on_a_thread(self) -> None:
        """Judge each sample as soon as it is read, so that none need be copied or kept."""
        runner, progress = io_context().coroutines or CoroutineRunner(), Progress()
        try:
            await runner.run_on_thread(lambda: self._read_and_judge(progress))
        finally:
            progress.abandon(1)

    def _read_and_judge(self, progress: Progress) -> None:
        progress.yielder = GilYielder()
        PROGRESS.set(progress)
        fn, is_shown_whole = self._predicate.fn, self._predicate.columns is None
        is_computed = _is_computed(self._node)

        def keeps(sample: Any) -> bool:
            shown = sample if is_shown_whole else self._predicate.shown(sample)
            # What a predicate changes in a sample lasts only if that is a list's own.
            digest = _digest(shown) if is_computed else None
            if not fn(shown):
                return False
            self.digests.append(_digest(shown) if digest is None else digest)
            return True

        verdicts, rows = MapNode(self._node, keeps, False, function_name(fn), None), len(self._node)
        while self.position < rows:
            keys = np.arange(self.position, min(self.position + _MOST_ROWS, rows))
            self._note(keys.tolist(), read_block(verdicts, keys, self._reading, progress))

    async def go_on(self, loader_over: LoaderOver, *, in_workers: bool) -> None:
        """Judge the rest of the samples, as a loader brings them."""
        may_vary = _may_vary(self._node)
        node = _Digested(self._node, self._predicate.columns) if may_vary else self._node
        collate = _Shown.of_triples if may_vary else _Shown.of_samples
        shown = _ShownSamples(node, self._reading)
        rest = SliceNode(shown, slice(self.position, None)) if self.position else shown
        rest.is_read_at_open = True
        self.is_waiting_for_workers = in_workers
        batches_in_all = 64 if in_workers else 4  # Small data still gives each worker many.
        rows = min(max(len(self._node) // batches_in_all, 4), self._most_rows())
        async with (
            loader_over(rest, rows, collate, in_workers=in_workers) as batches,
            contextlib.aclosing(_joined(batches)) as joined,
        ):
            async for batch in joined:
                self.is_waiting_for_workers = False
                await self._judge(batch)
                self.is_waiting_for_workers = in_workers
        self._pass_over(len(self._node))

    def _most_rows(self) -> int:
        if _may_vary(self._node):
            return _MOST_COMPUTED_ROWS
        layout = self._node.layout()
        if not layout.block_bytes:
            is_at_hand = self._node.traits.runs_users_code  # It is a table in memory.
            return _MOST_ROWS if is_at_hand else UNSTORED_BLOCK_ROWS
        rows = _STORED_BYTES * layout.rows // (layout.block_bytes * max(layout.blocks, 1))
        return min(max(rows, 4), _MOST_ROWS)

    async def _judge(self, shown: _Shown) -> None:
        verdicts = await self._predicate.judge(shown.samples, function_name(self._predicate.fn))
        self._note(shown.keys or range(self.position, self.position + len(verdicts)), verdicts)
        self.digests += itertools.compress(shown.digests, verdicts)

    def _note(self, keys: Sequence[int], verdicts: list[Any]) -> None:
        if keys[-1] - self.position >= len(keys) or any_failed(verdicts):
            self._note_skips(list(keys), verdicts)
        else:
            self.position, self._failures.length = keys[-1] + 1, 0
        self.kept += itertools.compress(keys, verdicts)

    def _note_skips(self, keys: list[int], verdicts: list[Any]) -> None:
        """Record the samples that failed or are missing, and make each failure's verdict false."""
        for row, verdict in enumerate(with_skips(verdicts, self._node, keys, self._reading)):
            key = keys[row]
            self._pass_over(key)
            self.position = key + 1
            if isinstance(verdict, Skipped):
                self.skips[key], verdicts[row] = verdict.reason, False
                self._failures.add(verdict.reason, key)
            else:
                self._failures.length = 0

    def _pass_over(self, stop: int) -> None:
        """Note the samples up to here that the loader has itself left out."""
        for key in range(self.position, stop):
            self.skips[key] = "WorkerError: It crashed its worker, or took too long."
        self.position = stop


async def _joined(batches: AsyncIterable[_Shown]) -> AsyncGenerator[_Shown, None]:
    """Yield the samples of several quick batches at a time, and an error after those before it."""
    joined, size, due = _Shown([], [], []), 0, time.perf_counter()
    try:
        async for batch in batches:
            for column, more in zip(joined, batch, strict=True):
                column.extend(more)
            size += rough_size(batch.samples)
            if size > _JUDGED_BYTES or time.perf_counter() > due:
                yield joined
                joined, size, due = _Shown([], [], []), 0, time.perf_counter() + _JUDGED_SECONDS
    except Exception:
        if joined.samples:
            yield joined
        raise
    if joined.samples:
        yield joined


class _ShownSamples(Transform):
    """Gives a node's samples with the draws of no epoch, and a ``Skipped`` for a failure."""

    def __init__(self, inner: Node, reading: Reading) -> None:
        super().__init__(inner, gathers=False, reads_in_bulk=True)
        self._reading = reading

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        values = list(context.values()) if self.traits.is_prefetched else None
        if self._reading.tolerance == "none":
            # They are read as they are asked for, so that the loader blames the right one.
            return self.inner.read(keys, self._reading.context(len(keys), values))
        samples = read_block(self.inner, keys, self._reading, prefetched=values)
        if not isinstance(self.inner, _Digested):
            return iter(samples)
        return (
            (sample, key, 0) if isinstance(sample, Skipped) else sample
            for sample, key in zip(samples, as_list(keys), strict=True)
        )


class _Digested(Transform):
    """Gives a copy of what a predicate sees of each sample, its key and its digest.

    Those are made before the next sample is read, since a user's code may refill one buffer.
    """

    def __init__(self, inner: Node, columns: Sequence[str] | None) -> None:
        super().__init__(inner, gathers=False)
        self._predicate = Predicate(_refuse, columns)

    def describe(self) -> str:
        return self.inner.describe()

    def identity(self) -> Identity:
        return Identity()

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        is_shown_whole = self._predicate.columns is None
        for sample, key in zip(self.inner.read(keys, context), as_list(keys), strict=True):
            if not is_shown_whole:
                with contextlib.suppress(Exception):  # The predicate meets the error too.
                    sample = self._predicate.shown(sample)
            yield copy_sample(sample), key, _digest(sample)


def _refuse(sample: Any) -> bool:
    return False


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


class _Digester(pickle.Pickler):
    """Pickles a value into a hash, in a way that depends on its content alone."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()
        super().__init__(types.SimpleNamespace(write=self.hash.update), protocol=5)
        self.fast = True  # A memo would tell one string that is used twice from two equal ones.

    def reducer_override(self, value: Any) -> Any:
        """Let a name stand for what may not pickle, so that the rest of a sample still counts."""
        if value is str:
            return NotImplemented
        if isinstance(value, type | types.FunctionType):
            return str, (value.__name__,)
        try:
            # A tensor's own pickle holds its address.
            if hasattr(type(value), "data_ptr"):
                return tuple, ([value.numpy(force=True)],)
            return value.__reduce_ex__(5)
        except Exception:
            return str, (type(value).__name__,)


def _pickled_digest(value: Any) -> int:
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        content: Any = np.ascontiguousarray(value)
        return xxhash.xxh3_64_intdigest(content, _digest((value.dtype.num, value.shape)))
    if isinstance(value, np.number):
        return xxhash.xxh3_64_intdigest(value.tobytes(), value.dtype.num)
    digester = _Digester()
    try:
        digester.dump(value)
    except Exception:
        return 0
    return digester.hash.intdigest()


_encode = msgspec.msgpack.Encoder(enc_hook=_pickled_digest).encode


def _digest(value: Any) -> int:
    """Return a number that changes with a value, as far as that can be looked into."""
    try:
        return xxhash.xxh3_64_intdigest(_encode(value))  # This is many times quicker than pickle.
    except Exception:  # It holds a huge integer, say.
        return _pickled_digest(value)
