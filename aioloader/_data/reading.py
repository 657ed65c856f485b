"""Reading a batch's samples one at a time, so that every failure has a name.

``read_samples`` is the one loop that runs a tree's ``read``. Workers call it for their tasks,
and ``read_in_process`` calls it for the steps that lie below a coroutine.
"""

import itertools
import operator
import zlib
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import is_final, log_fallback, printable
from aioloader._base.work import (
    ABANDONED,
    JOB,
    PROGRESS,
    READ,
    SAMPLE,
    STEP_TIMES,
    WHOLE_BATCH,
    GilYielder,
    JobAbandoned,
    Progress,
)
from aioloader._collate.collate import EarlyStacks
from aioloader._data.keys import CURRENT_BATCH, BulkFailure, Keys, SampleContext, pick
from aioloader._data.node import Node

_SAMPLES_AT_ONCE = 256

SEED_BLOCK: ContextVar[Callable[[int], None] | None] = ContextVar("aioloader.seed", default=None)
"""In a worker process, seeds the global generators for the block with this ``block_number``."""
READ_BEFORE = "aioloader.read_before"
"""The attribute in which an error of several blocks brings back the samples before it."""


class ReadResult(NamedTuple):
    """What ``read_samples`` made of a batch's keys."""

    samples: list[Any]
    """The samples that were read, in order, with no gaps for the others."""
    failures: dict[int, Exception]
    """The errors by position in the batch."""


def read_samples(
    node: Node,
    keys: Keys,
    context: SampleContext,
    progress: Progress,
    *,
    keep_going: bool,
    omit: Container[int] = (),
    one_by_one: bool = False,
    stacks: EarlyStacks | None = None,
    block_rows: int | None = None,
) -> ReadResult:
    """Read a batch's samples in order, and record which of them fail.

    Args:
        node: The tree to read, with no coroutine left in it.
        keys: The batch's keys.
        context: Their context.
        progress: Is told each position before it is read, so that if the worker dies or hangs,
            the loader can name the sample.
        keep_going: Whether to go on after a failure. A final error always ends the reading.
        omit: Positions that are not to be read.
        one_by_one: Whether to give the tree one key at a time, as after a ``BulkFailure``.
        stacks: Takes each sample's large arrays as soon as it is read.
        block_rows: The size of a block, if the keys are those of several.
    """
    result = ReadResult([], {})
    rest: Sequence[int] = range(len(keys))
    if omit:
        rest = [position for position in rest if position not in omit]
    # These are looked up once, since the inner loop runs for every sample.
    yielder, cells, append = progress.yielder, progress.cells, result.samples.append
    job = cells[JOB] or 1
    stride = _SAMPLES_AT_ONCE if context.batch.only_looks_up or _hands_over(node) else 1
    seed = SEED_BLOCK.get()
    seeding = _BlockSeeding(keys, block_rows, seed) if block_rows and seed else None
    token = CURRENT_BATCH.set(context.batch)
    times = STEP_TIMES.get()
    began = times.begin()
    try:
        # An error ends a node's generator, so a new one is started for the rest of the keys.
        while rest:
            positions = rest[:1] if one_by_one else rest
            read_before = len(result.samples)
            try:
                samples = node.read(pick(keys, positions), context.pick(positions))
                if seeding is not None:
                    samples = seeding.applied_to(samples, positions)
                if stacks is not None:
                    samples = stacks.filling(samples)
                for position in positions[::stride]:
                    cells[SAMPLE] = position
                    if cells[ABANDONED] >= job:
                        raise JobAbandoned
                    if perf_counter() > yielder.due:
                        yielder.yield_now()
                    if stride == 1:
                        append(next(samples))
                    else:  # If this raises, the list keeps the samples before the error.
                        result.samples.extend(itertools.islice(samples, stride))
            except BulkFailure:
                log_fallback("Reading samples in bulk failed, so they are read one by one.")
                context.batch.calls.clear()  # The second reading draws as the first did.
                one_by_one = True
                rest = rest[len(result.samples) - read_before :]
            except Exception as error:
                failed = len(result.samples) - read_before
                result.failures[rest[failed]] = error
                if not keep_going or is_final(error):
                    break
                rest = rest[failed + 1 :]
            else:
                rest = rest[len(positions) :]
    finally:
        times.end(READ, began, calls=0)
        CURRENT_BATCH.reset(token)
    cells[SAMPLE] = WHOLE_BATCH
    return result


def block_number(keys: Keys) -> int:
    """Return what seeds the global generators for a block. It is the same on every rank."""
    if not len(keys):
        return 0
    try:
        return operator.index(keys[0])
    except TypeError:
        return zlib.crc32(ascii(keys[0]).encode())


class _BlockSeeding:
    """Seeds the global generators for each block after the first, as its own job would have."""

    def __init__(self, keys: Keys, block_rows: int, seed: Callable[[int], None]) -> None:
        self._keys, self._rows, self._seed = keys, block_rows, seed
        self._next_block = block_rows

    def applied_to(self, samples: Iterator[Any], positions: Sequence[int]) -> Iterator[Any]:
        for position in positions:
            if position >= self._next_block:
                first = position - position % self._rows
                self._next_block = first + self._rows
                self._seed(block_number(self._keys[first : first + 1]))
            yield next(samples)


def _hands_over(node: Node) -> bool:
    """Return whether a node's samples are at hand, or are all read before the first is given.

    No single one can then be slow or crash the worker, so they need not be watched singly.
    """
    traits = node.traits
    if node.values_are_samples or (traits.reads_in_bulk and not traits.runs_users_code):
        return True
    return traits.is_prefetched and not (traits.needs_workers or traits.streams_files)


async def read_in_process(
    node: Node, keys: Keys, context: SampleContext, runner: CoroutineRunner
) -> list[Any]:
    """Read whole samples without the workers, and return each or a ``FailedSample``."""
    context = context.as_own_batch()
    if node.traits.is_async:
        context.batch.prefetched = await node.prefetch(keys, context, runner)
    prefetched = context.batch.prefetched or ()
    rest = node.worker_part()
    if rest.values_are_samples:
        return list(prefetched)
    failed = {}
    if FailedSample in set(map(type, prefetched)):
        failed = {at: one for at, one in enumerate(prefetched) if isinstance(one, FailedSample)}

    def read_rest() -> ReadResult:
        progress = Progress()
        progress.yielder = GilYielder()
        PROGRESS.set(progress)
        return read_samples(rest, keys, context, progress, keep_going=True, omit=failed)

    result = await runner.run_on_thread(read_rest)
    if not (failed or result.failures):
        return result.samples
    failed |= {at: FailedSample(error) for at, error in result.failures.items()}
    if len(failed) + len(result.samples) < len(keys):
        raise result.failures[max(result.failures)]  # A final error ended the reading.
    samples = iter(result.samples)
    return [failed[at] if at in failed else next(samples) for at in range(len(keys))]


async def await_in_bulk(
    call: Callable[[Sequence[int]], Awaitable[list[Any]]],
    rows: Sequence[int],
    runner: CoroutineRunner,
    *,
    step: str,
    name: str,
) -> list[Any]:
    """Await one ``call(rows)`` for a batch, and return a result or a ``FailedSample`` for each row.

    If that call fails, each row is awaited by itself, so that only the bad ones fail. The time is
    charged to ``step`` in the statistics, and ``name`` stands for the user's function in the log.
    """

    async def call_for_one(number: int) -> Any:
        (result,) = await call([rows[number]])
        return result

    if len(rows) > 1:
        (results,) = await runner.run_each(lambda _: call(rows), 1, step)
        if not isinstance(results, FailedSample):
            return list(results)
        if is_final(results.error):
            return [results] * len(rows)
        log_fallback(f"{name} failed, so each sample is awaited by itself.", results.error)
    return await runner.run_each(call_for_one, len(rows), step)


def read_one(node: Node, key: Any) -> Any:
    """Return one sample of a synchronous node, as ``dataset[key]`` does."""
    node.open_blocking()
    context = SampleContext.in_hand(draws=node.traits.random_maps > 0)
    try:
        return next(node.read([key], context))
    finally:
        context.batch.salt = context.salts[0]  # A user's wrapper may go on to read another.


async def read_one_async(node: Node, key: Any) -> Any:
    """Return one sample of a node that has coroutines, as ``await dataset[key]`` does."""
    await node.open()
    context = SampleContext.in_hand(draws=node.traits.random_maps > 0)
    (sample,) = await read_in_process(node, [key], context, CoroutineRunner())
    if isinstance(sample, FailedSample):
        raise sample.error
    return sample


def describe(node: Node, key: Any, row: Any = None) -> str:
    """Name a sample for an error message: ``sample 7 (row 3 of train.mindrecord1)``.

    ``row`` is the value that came with the task, which in a stream of files knows its own place.
    """
    try:
        place = node.locate(key)
    except (IndexError, TypeError):  # The key itself is what is wrong.
        place = None
    if row is not None:
        place = node.locate_value(key, row) or place
    return f"sample {node.name_of(key)!r}" + (f" ({printable(place)})" if place else "")


def blame(error: Exception, node: Node, key: Any, row: Any = None) -> Exception:
    """Add a note to an error that says which sample raised it, and return the error."""
    note = f"Raised by {describe(node, key, row)}."
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def reason_for(error: BaseException) -> str:
    """Return the text under which a skipped sample's error is recorded."""
    return f"{type(error).__name__}: {error}"
