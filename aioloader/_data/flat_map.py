"""Steps that must see samples to know what comes next, and ``flat_map``, the plainest of them.

Such a step takes a block of keys from the cursor below, and has the block stage read them. What
comes of each sample returns to the loader's process, and from there travels beside its key. So a
sample is computed once, and what is delivered is what the step saw, even if a map is random.
"""

import abc
import asyncio
import contextlib
import copy
import functools
import inspect
import itertools
import operator
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices, edges_of, rough_size
from aioloader._base.calls import CallPolicy
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import function_name, is_unsendable, log_fallback
from aioloader._base.read_ahead import Group, ReadAhead
from aioloader._base.waiting import task_group
from aioloader._data.blocks import (
    BlockOwner,
    Read,
    Reading,
    Skipped,
    block_stage,
    run_block,
    with_skips,
)
from aioloader._data.cursor import EPOCH, KEY, LENGTH, START, Cursor, Entries, Run, Scope, new_table
from aioloader._data.iterables import InputQueue
from aioloader._data.keys import Keys, SampleContext, as_list, key_at
from aioloader._data.lanes import input_cursor
from aioloader._data.maps import mapped, require_callable
from aioloader._data.node import Identity, Node
from aioloader._data.reading import READ_BEFORE, blame, describe, read_in_process
from aioloader._data.skips import FailureRun, with_place
from aioloader._data.source import cursor_of
from aioloader._data.user import is_async
from aioloader._order import State
from aioloader._order.shares import in_hand
from aioloader._order.state import BlockState, CursorState, changed, weights_in

_LEAST_BLOCK_ROWS = 16
_PARSED_ROWS = 256
"""Rows that are only parsed are quick, and are in memory already, so more make a block."""
_JOB_SECONDS = 0.05
_JOB_BYTES = 2 << 20
"""Quick blocks are worked on several at a time, for as long as they keep within these limits."""
_TURNS = 1021
"""Sets apart the numbers of the samples that one input gives from those of the next."""
_FAILURES = (Skipped, FailedSample)
_ROW = "aioloader.row"


class Outputs(NamedTuple):
    """What a step makes of one block."""

    samples: list[Any]
    """For each input: a sequence of any number of samples, a ``Skipped`` or a ``FailedSample``."""
    lengths: Indices | None = None
    """For each input, its length, if the step measures."""


class _NamedFailure(FailedSample):
    """A failure that no ``on_error`` covers, and whose error names its sample already."""


def has_failed(sample: Any) -> bool:
    """Return whether something that a step is given stands for a sample that failed."""
    return isinstance(sample, _FAILURES)


def any_failed(samples: Sequence[Any]) -> bool:
    """Return whether ``has_failed`` holds for any sample, without a call for each."""
    return any(issubclass(kind, _FAILURES) for kind in set(map(type, samples)))


def about_row(error: Exception, row: int) -> Exception:
    """Mark an error of ``BlockStep.work`` as this row's. The cursor then names the sample."""
    vars(error)[_ROW] = row
    return error


class BlockStep(BlockOwner):
    """A node whose samples were made of its part's by the block stage, and come with the task.

    A subclass defines ``outputs``, and ``work`` if the workers have more to do than to read.
    Each value that travels is a pair: the sample, and the place or else the key of its input.
    """

    grouping: str | None = "a filter or a flat map"
    """What a loader's position counts, in the user's terms."""
    keeps_samples = False
    """Whether its samples are some of its inputs themselves, as a filter's are."""
    joins_blocks = False
    """Whether several blocks may be worked on as one.

    After an error, ``outputs`` is then given the samples up to it, and not what ``work`` returns.
    """

    def __init__(self, inner: Node, **traits: Any) -> None:
        self.uses_workers = inner.traits.needs_workers
        super().__init__(
            inner,
            is_indexed=False,
            is_prefetched=True,
            has_block_work=self.uses_workers or inner.traits.has_block_work,
            # All that reading the part takes is over by the time that a batch is planned.
            is_async=False,
            is_stored=False,
            gathers=False,
            needs_workers=False,
            reads_in_bulk=False,
            awaits_in_bulk=False,
            is_concatenated=False,
            **traits,
        )

    def work(self, samples: list[Any]) -> Any:
        """Return what the loader's process needs of a block's samples. It runs in a worker."""
        return samples

    @abc.abstractmethod
    async def outputs(self, result: Any, keys: Keys) -> Outputs:
        """Turn what ``work`` returned into samples. It is awaited for each block in order."""

    def block_rows(self, scope: Scope) -> int:
        """Return how many inputs make a block.

        It follows from the loader's arguments and never from timing, since the workers seed
        the global generators for each block.
        """
        settings = scope.settings
        if self.traits.streams_files and not self.inner.traits.runs_users_code:
            return max(settings.rows, _PARSED_ROWS)
        if self.inner.traits.is_async or not self.uses_workers:
            return max(settings.rows, settings.concurrency)
        return max(settings.rows, _LEAST_BLOCK_ROWS)

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return BlockCursor(self, scope, saved)

    def around(self, step: Callable[[Node], Node]) -> Node:
        twin = copy.copy(self)
        BlockStep.__init__(twin, step(self.inner), steps=self.traits.steps)
        return twin

    def rows_in_a_pass(self) -> int:
        if self.traits.is_endless:
            return self.inner.rows_in_a_pass()
        raise TypeError(
            "The number of samples after a lazy filter or a flat map is unknown, so this loader "
            "has no len()."
        )

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        return list(context.values())

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return map(operator.itemgetter(0), context.values())

    def name_of(self, key: Any) -> Any:
        return key

    def locate(self, key: Any) -> str | None:
        return None

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        """A sample's trace is the key and the trace of its input, or only that one's index."""
        if isinstance(trace, int):
            return self.inner.origins(trace, None)
        return self.inner.origins(*trace)

    def locate_value(self, key: Any, value: Any) -> str | None:
        _, origin = value
        return origin if isinstance(origin, str) else f"from {describe(self.inner, origin)}"


def _work_on(block_rows: int, step: BlockStep, read: Read) -> tuple[Any, float]:
    """Return what a step makes of some samples, and the seconds that it took."""
    began = time.perf_counter()
    result = step.work(read(block_rows=block_rows) if step.joins_blocks else read())
    return result, time.perf_counter() - began


class _Computed(NamedTuple):
    """The result of ``BlockStep.work``, with what it cost."""

    result: Any
    seconds: float = 0.0
    size: int = 0


class BlockCursor(Cursor):
    """Gives the samples of a ``BlockStep``.

    From the first ``take`` on, a task in the background keeps a few blocks with the workers. Their
    samples join ``_ready`` in order. The queue only counts them, to hold that task back and to
    let ``take`` wait. While a slow coroutine keeps that queue short, more blocks are begun.

    A trip to a worker costs more than a quick block does, so several may go as one job. That
    changes no sample, since the workers still seed the global generators for each block.
    """

    raises_again = True

    def __init__(self, step: BlockStep, scope: Scope, saved: CursorState | None) -> None:
        self._step, self._scope = step, scope
        # Before version 4, all the filters of a stream shared one state. The outermost has it.
        own = saved if isinstance(saved, BlockState) else None
        self._inner = input_cursor(
            functools.partial(cursor_of, step.inner),
            scope.below(is_judged=step.keeps_samples),
            own.inner if own else saved,
        )
        self.is_share, self.is_live = self._inner.is_share, self._inner.is_live
        if (
            own is not None
            and own.used
            and weights_in(own.inner) != weights_in(self._inner.state())
        ):
            raise changed("The mixture differs, and under flat_map() it cannot change", scope.name)
        # The draws of a random_map between two filters follow the number of the first's input.
        self._keeps_numbers = scope.is_judged and step.keeps_samples
        # Under max_wait the stream is a service's, whose requests must stay in this process.
        self._uses_workers = step.uses_workers and scope.settings.max_wait is None
        self._failures = FailureRun(step.inner)
        self._has_places = step.traits.streams_files or any(
            isinstance(node, BlockStep) for node in step.inner.walk()
        )
        """Whether the values that come with the inputs say where those are from."""
        self._blocks_in_a_job = 1
        self._begin(own.count if own else 0, own.used if own else 0)

    def _begin(self, count: int, used: int) -> None:
        inner = self._inner.state()
        assert inner is not None
        self.epoch, self.ended = self._inner.epoch, False
        self._ready = Run.empty(BlockState(inner, count, used))
        self._queue = InputQueue(count, timed=self._scope.max_wait is not None)
        self._used = used
        self._is_producing = False

    def header(self) -> State:
        header = self._inner.header()
        if header.order == "stream" and header.grouping is None and self._step.keeps_samples:
            return header  # A filtered stream's state has never named its filter.
        return replace(header, grouping=self._step.grouping)

    def state(self) -> BlockState:
        state: BlockState = self._ready.state(0)
        inner = self._inner.state() if self.ended else None
        return state if inner is None else BlockState(inner, state.count)

    def next_epoch(self) -> None:
        self._inner.next_epoch()
        self._begin(0, 0)

    def discard(self, keys: Sequence[int]) -> None:
        if self._keeps_numbers:
            self._inner.discard(keys)

    async def take(self, count: int, least: int | None = None) -> Run:
        if self._scope.is_lane:
            return await self._take_no_more_than_needed(count)
        if not self._is_producing:
            self._is_producing = True
            self._scope.background.start(functools.partial(self._produce, self._queue))
        taken = len(await self._queue.take(count, least or count, self._scope.max_wait))
        if not self.is_live:
            await self._queue.until_more_or_ended()  # All ranks then see the end at one step.
        self.ended = self._queue.exhausted
        run, self._ready = self._ready.first(taken), self._ready.after(taken)
        return run

    async def _take_no_more_than_needed(self, count: int) -> Run:
        """Read nothing ahead, since a predicate that remembers must not see a sample twice."""
        step, inner = self._step, self._inner
        while len(self._ready) < count and not inner.ended:
            inputs = await inner.take(
                min(step.block_rows(self._scope), count - len(self._ready)), 1
            )
            if len(inputs):
                entries = inputs.entries(np.arange(len(inputs)))
                computed = await self._compute(entries, self._epoch_of(inputs))
                self._add(inputs, entries, await step.outputs(computed.result, entries.keys))
        run = self._ready.first(count)
        self._ready = self._ready.after(len(run))
        self.ended = inner.ended and not len(self._ready)
        return run

    def _epoch_of(self, inputs: Run) -> int:
        """Return the epoch of a block. After a resize, a lane's may differ from the cursor's."""
        is_own = self._scope.shares and not self._step.traits.is_mixed
        return int(inputs.table[0, EPOCH]) if is_own else self.epoch

    async def _produce(self, queue: InputQueue) -> None:
        step, inner, stage = self._step, self._inner, block_stage()
        rows, blocks_at_once = step.block_rows(self._scope), 1 + step.inner.traits.is_async
        if step.uses_workers and stage is not None:
            blocks_at_once = stage.size + 1
        settings, under_way = self._scope.settings, deque[Group]()
        read_ahead = ReadAhead(settings.max_buffer_bytes, queue.room)
        may_go_past = step.inner.traits.is_async and settings.max_wait is None
        # A function of many samples is given one block, and coroutines have their own read-ahead.
        is_sample_by_sample = not (step.inner.traits.maps_in_bulk or step.inner.traits.is_async)
        may_join = step.joins_blocks and is_sample_by_sample and settings.max_wait is None

        def may_begin() -> bool:
            if not queue.has_room():
                return False
            if len(under_way) < blocks_at_once:
                return True
            if under_way[0].has_ended:  # It is this step that is slow, and no call.
                return False
            return may_go_past and read_ahead.has_use_for((len(under_way) + 1) * rows)

        async def run_one(
            inputs: Run, reading: Group, before: asyncio.Event, done: asyncio.Event
        ) -> None:
            entries = inputs.entries(np.arange(len(inputs)))
            work = self._compute(entries, self._epoch_of(inputs))
            result, seconds, size = await _in_turn(_as_group(reading, work), before)
            began = time.perf_counter()
            self._add(inputs, entries, await step.outputs(result, entries.keys))
            if may_join:
                self._size_jobs(len(inputs) / rows, seconds + time.perf_counter() - began, size)
            done.set()
            under_way.popleft()
            queue.room.notify()

        last = asyncio.Event()
        last.set()
        try:
            async with task_group() as group:
                while not inner.ended:
                    await queue.room.until(may_begin)
                    # A consumer that asks for little has little read ahead.
                    count = rows * max(1, min(self._blocks_in_a_job, queue.capacity // rows))
                    if inner.has_lanes:
                        count = rows
                    try:
                        inputs = await inner.take(
                            count, 1 if inner.is_live or inner.has_lanes else count
                        )
                    except Exception:
                        await last.wait()
                        raise
                    if len(inputs):
                        before, last = last, asyncio.Event()
                        reading = Group(read_ahead, len(inputs))
                        under_way.append(reading)
                        group.start_soon(run_one, inputs, reading, before, last)
        except Exception as error:
            queue.end(error=self._scope.noted(error))
        else:
            queue.end()

    def _size_jobs(self, blocks: float, seconds: float, size: int) -> None:
        """Learn from a job how many blocks the next may have. They at most double each time."""
        room = min(_JOB_SECONDS / max(seconds, 1e-9), _JOB_BYTES / max(size, 1))
        if room < 1:
            self._blocks_in_a_job = max(1, int(blocks * room))
        else:
            self._blocks_in_a_job = max(self._blocks_in_a_job, int(blocks * min(room, 2)))

    def _reading(self, epoch: int = 0) -> Reading:
        settings = self._scope.settings
        tolerance = settings.tolerance(is_share=self.is_share)
        return Reading(settings.seed, self._scope.epoch, self._scope.salt(epoch), tolerance)

    async def _compute(self, entries: Entries, epoch: int) -> _Computed:
        step, keys, values = self._step, entries.keys, entries.values
        reading = self._reading(epoch)
        try:
            if self._uses_workers:
                work = functools.partial(_work_on, step.block_rows(self._scope))
                try:
                    result = await run_block(
                        step, keys, reading, work, values=values, is_admitted=True
                    )
                    return _Computed(*result.value, result.size)
                except Exception as error:
                    if READ_BEFORE in vars(error):  # The samples before a failure are delivered.
                        return _Computed([*vars(error).pop(READ_BEFORE), _NamedFailure(error)])
                    if not (step.keeps_samples and is_unsendable(error)):
                        raise
                    log_fallback("A filter's samples do not pickle, so this process reads them.")
                    self._uses_workers = False
            runner = io_context().coroutines or CoroutineRunner()
            context = reading.context(len(keys), values)
            began = time.perf_counter()
            samples = await read_in_process(step.inner, keys, context, runner)
            if type(step).work is BlockStep.work:
                return _Computed(samples, time.perf_counter() - began, rough_size(samples))
            return _Computed(await runner.run_on_thread(functools.partial(step.work, samples)))
        except Exception as error:
            row = vars(error).pop(_ROW, None)
            if row is not None:
                blame(error, step.inner, key_at(keys, row), values[row] if values else None)
            raise

    def _add(self, inputs: Run, entries: Entries, outputs: Outputs) -> None:
        """Queue a block's samples. If one has failed, queue those before it and then raise."""
        for skips in entries.skips.values():
            for skip in skips:
                self._scope.shared.record_skip(*skip)
        made: list[Sequence[Any]] = []
        counts = np.zeros(len(inputs), np.int64)
        try:
            if any_failed(outputs.samples):
                made.extend(self._without_failures(outputs.samples, entries))
            else:
                made, self._failures.length = outputs.samples, 0
        finally:
            counts[: len(made)] = np.fromiter(map(len, made), np.int64, len(made))
            samples = list(itertools.chain.from_iterable(made))
            self._queue_block(inputs, entries, counts, samples, outputs.lengths)
        if self._step.keeps_samples:
            self._inner.discard(inputs.table[counts == 0, KEY].tolist())

    def _without_failures(self, outputs: list[Any], entries: Entries) -> Iterator[Sequence[Any]]:
        """Yield each input's samples. Record a failure and yield none, or else raise its error."""
        inner, scope = self._step.inner, self._scope
        for row, samples in enumerate(outputs):
            if not has_failed(samples):
                self._failures.length = 0
                yield samples
                continue
            if isinstance(samples, _NamedFailure):
                raise samples.error
            key, value = key_at(entries.keys, row), entries.values[row] if entries.values else None
            (skipped,) = with_skips([samples], inner, [key], self._reading(), [value])
            self._failures.add(skipped.reason, key, value)
            reason = with_place(skipped.reason, inner, key, value)
            scope.shared.record_skip(scope.named(inner.name_of(key)), reason)
            yield ()

    def _origins(self, entries: Entries, keys: list[Any], counts: Indices) -> list[Any]:
        """Return the place of each input that gave samples, if it has one, or else its key."""
        if not (self._has_places and entries.values):
            return keys
        origins, locate = list(keys), self._step.inner.locate_value
        for row in np.flatnonzero(counts).tolist():
            if entries.values[row] is not None:
                origins[row] = locate(keys[row], entries.values[row]) or keys[row]
        return origins

    def _queue_block(
        self,
        inputs: Run,
        entries: Entries,
        counts: Indices,
        samples: list[Any],
        lengths: Indices | None,
    ) -> None:
        # A resumed pass reads an input again that has already given some of its samples.
        used = inputs.table[:, START].copy()
        used[0], self._used = used[0] + self._used, 0
        rows = np.repeat(np.arange(len(counts)), counts)
        turns = np.arange(len(rows)) - edges_of(counts)[rows]
        if used.any():
            is_new = turns >= used[rows]
            rows, turns = rows[is_new], turns[is_new]
            samples = list(itertools.compress(samples, is_new))
        if not len(rows):
            return

        first, shares = self._queue.produced, self._scope.shares
        table = new_table(len(rows), self._epoch_of(inputs), first)
        if self._keeps_numbers or shares:
            # Under shares all ranks count alike, so a count would give them the same draws.
            table[:, KEY] = inputs.table[rows, KEY]
            if lengths is None and not self._step.keeps_samples:
                table[:, KEY] = (table[:, KEY] * _TURNS + turns) % (1 << 62)
        if lengths is not None:
            table[:, LENGTH] = lengths[rows]
        input_states, sources = inputs.state, entries.sources
        keys = traces = as_list(entries.keys)
        if entries.traces or not isinstance(entries.keys, np.ndarray):
            traces = list(zip(keys, entries.traces or [None] * len(keys), strict=True))
        origins = self._origins(entries, keys, counts)

        def state_after(taken: int) -> BlockState:
            row, given = 0, int(used[0])
            if taken:
                row, given = int(rows[taken - 1]), int(turns[taken - 1]) + 1
                if given == counts[row]:
                    return BlockState(input_states(row + 1), first + taken)
            if shares:
                inner = in_hand(input_states(row), input_states(row + 1), given)
                return BlockState(inner, first + taken)
            return BlockState(input_states(row), first + taken, given)

        def entries_at(places: Indices) -> Entries:
            made_from = rows[places].tolist()
            return Entries(
                table[places, KEY],
                list(zip(_at(samples, places.tolist()), _at(origins, made_from), strict=True)),
                sources=sources and list(_at(sources, made_from)),
                traces=list(_at(traces, made_from)),
            )

        self._ready = Run.joined([self._ready, Run.of(table, state_after, entries_at)])
        self._queue.extend([None] * len(rows))


def _at(items: list[Any], places: list[int]) -> Iterator[Any]:
    return map(items.__getitem__, places)


async def _as_group(group: Group, work: Awaitable[Any]) -> Any:
    with group:
        return await work


async def _in_turn(work: Awaitable[Any], before: asyncio.Event) -> Any:
    """Await work at once, but give its result or its error only after the block before it."""
    try:
        result = await work
    except Exception:
        await before.wait()
        raise
    await before.wait()
    return result


class FlatMapNode(BlockStep):
    """Any number of samples for each. Its part is a map that gives a list of them."""

    joins_blocks = True

    def __init__(self, inner: Node, fn: Callable[[Any], Any], policy: CallPolicy | None) -> None:
        require_callable(fn, "flat_map")
        self._name = function_name(fn)
        super().__init__(mapped(inner, _listing(fn), named_for=fn, policy=policy))

    def describe(self) -> str:
        return f"{self.inner.describe().rpartition('.map(')[0]}.flat_map({self._name})"

    def identity(self) -> Identity:
        return Identity(step=("flat_map", None))

    async def outputs(self, result: list[Any], keys: Keys) -> Outputs:
        return Outputs(result)


def _listing(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a function that gives a list of what ``fn`` returns or yields, async if ``fn`` is."""
    if inspect.isasyncgenfunction(fn) or inspect.isasyncgenfunction(type(fn).__call__):
        return functools.partial(_list_async_generator, fn)
    return functools.partial(_list_awaited if is_async(fn) else _list_result, fn)


def _list_result(fn: Callable[[Any], Any], sample: Any) -> list[Any]:
    return _as_samples(fn(sample))


async def _list_awaited(fn: Callable[[Any], Any], sample: Any) -> list[Any]:
    return _as_samples(await fn(sample))


async def _list_async_generator(fn: Callable[[Any], Any], sample: Any) -> list[Any]:
    return [one async for one in fn(sample)]


def _as_samples(result: Any) -> list[Any]:
    if type(result) is list:
        return result.copy()
    if hasattr(result, "__aiter__") and not hasattr(result, "__iter__"):
        raise TypeError(
            "The function of flat_map() returned an async iterator. Pass the async generator "
            "function itself, or a functools.partial of it."
        )
    if isinstance(result, Mapping | str | bytes) or not hasattr(result, "__iter__"):
        raise TypeError(
            f"The function of flat_map() returned a {type(result).__name__}. It must return or "
            "yield any number of samples, so put a single one in a list."
        )
    return list(result)
