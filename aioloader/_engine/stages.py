"""The plan and fetch stages, which feed the dispatcher for one epoch."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from aioloader._base.context import io_context
from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import StorageFailure, is_final, log_fallback
from aioloader._base.read_ahead import Group, ReadAhead
from aioloader._base.settings import Settings
from aioloader._base.waiting import task_group
from aioloader._data.blocks import block_stage
from aioloader._data.keys import BatchContext, Keys, SampleContext, joined
from aioloader._data.node import Node
from aioloader._data.reading import blame, reason_for
from aioloader._data.skips import with_place
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.failures import DRAWS_FOR_A_PLACE, Review, StandIns
from aioloader._engine.plan import Plan
from aioloader._engine.tasks import PlannedBatch, PlannedRange, joined_keys, tasks_of
from aioloader._storage.scheduler import one_place_in_line

_MOST_FETCHES = 512


class Stages:
    """Draws batches from a plan, makes their bytes local, and submits them to the dispatcher.

    A pass makes one for each epoch, and runs it once on the loader's loop. Planning stays a
    bounded number of batches ahead of the consumer, which is the pipeline's backpressure. Each
    group of batches is then fetched by a task of its own, which goes through three states:
    fetching, waiting for the group before it to be submitted, and holding the bytes until built.

    One slow coroutine holds back all the batches after it. While that leaves the workers short of
    batches, planning goes past its usual bound, for as long as places are idle and memory lasts.
    """

    def __init__(
        self,
        plan: Plan,
        node: Node,
        settings: Settings,
        dispatcher: Dispatcher,
        *,
        holds: bool,
    ) -> None:
        """Pass ``holds=False`` if the workers may be on other machines, where they fetch."""
        self._plan, self._node, self._settings = plan, node, settings
        self._dispatcher, self._stats = dispatcher, dispatcher.stats
        # What a coroutine is given is read here, wherever the workers are.
        self._fetches = (node.traits.is_stored and holds) or node.traits.is_async
        self._fetcher = AsyncFetcher(node, settings) if node.traits.is_async else None
        self._read_ahead = None
        self._awaits_blocks = node.traits.is_async and _caches_coroutines(node)
        """Whether the calls are made for whole blocks of a cache, for which batches only wait."""
        if self._awaits_blocks:
            stage = block_stage()
            assert stage is not None
            self._read_ahead = stage.read_ahead
        elif node.traits.is_async:
            self._read_ahead = ReadAhead(settings.max_buffer_bytes, dispatcher.output.room)
        self._review = None
        if settings.skips:
            fetch = self._fetcher.fetch_alone if self._fetcher else None
            is_resumed = plan.position > 0
            self._review = Review(node, settings, dispatcher, fetch, is_resumed=is_resumed)
        dispatcher.review = self._review
        if settings.max_wait is not None:
            # What has left a service's queue no longer pushes back on its producers.
            dispatcher.tuner.most_job_batches = 1
        self.planned = self._submitted = 0
        self._batch_samples = settings.rows
        self.last_planned: PlannedBatch | None = None
        self.error: Exception | None = None
        """What ended the plan early. It is to be raised after the batches planned before it."""

    async def run(self) -> None:
        """Return once every batch of the plan is submitted, and no bytes are held any more."""
        submitted = asyncio.Event()
        submitted.set()
        async with task_group() as group:
            while batches := await self._plan_more():
                if self._fetches:
                    earlier, submitted = submitted, asyncio.Event()
                    reading = self._reading(batches)
                    group.start_soon(self._fetch_and_hold, batches, reading, earlier, submitted)
                else:
                    self._submit(batches)
                await asyncio.sleep(0)  # The first batches start before the rest are planned.
            if self._review is not None:
                self._review.expect_in_all(self.planned)

    def _reading(self, batches: Sequence[PlannedBatch]) -> AbstractContextManager[None]:
        """Tell the read-ahead of some batches, and return what to enter while fetching them."""
        if self._read_ahead is None:
            return nullcontext()
        samples = sum(len(one.task.keys) for one in batches)
        self._batch_samples = max(1, samples // len(batches))
        if self._awaits_blocks:
            self._read_ahead.samples_wanted -= samples
            return nullcontext()
        return Group(self._read_ahead, samples)

    def _submit(
        self, batches: Sequence[PlannedBatch], on_built: Callable[[int], None] | None = None
    ) -> None:
        self._submitted += len(batches)
        if self._review is not None:
            self._review.expect(batches)
        self._dispatcher.submit(batches, on_built, self._node.hold if self._fetches else None)

    def _group_size(self) -> int:
        return self._plan.lookahead.together or self._dispatcher.tuner.job_size(self.planned)

    def _must_be_taken(self) -> int:
        """Return how many batches the consumer must have taken before another group is planned."""
        is_wanted_now = self._review is not None and self._review.looks_ahead
        if is_wanted_now and self._submitted == self.planned:
            return 0
        tuner, size = self._dispatcher.tuner, self._group_size()
        fetch_ahead = min(self._plan.lookahead.batches, _MOST_FETCHES * size)
        ahead = tuner.plan_ahead(fetch_ahead, in_memory=self._fetcher is not None)
        read_ahead = self._read_ahead
        if read_ahead is None:
            return self.planned - max(0, ahead - size)

        that_fit = int(min(read_ahead.samples_that_fit / self._batch_samples, sys.maxsize))
        usual = self.planned - max(0, min(ahead, that_fit) - size)
        if self._awaits_blocks:
            has_idle_places = read_ahead.samples_wanted > 0 and not read_ahead.approaching
        else:
            # Enough groups should be on their way to refill all the places once.
            has_idle_places = len(read_ahead.approaching) < max(2, fetch_ahead // size)
        if not has_idle_places or self._settings.max_wait is not None:
            return usual
        until_workers_run_short = self._submitted - tuner.build_ahead + 1
        until_it_fits = self.planned + size - that_fit
        return min(usual, max(until_workers_run_short, until_it_fits))

    async def _plan_more(self) -> Sequence[PlannedBatch]:
        await self._dispatcher.output.until_taken(self._must_be_taken)
        try:
            with self._stats.plan:
                batches = await self._plan.take(self._group_size())
        except Exception as error:
            self.error, batches = error, []
        if self._fetcher is not None or (self._review is not None and self._review.borrows):
            batches = list(batches)  # These two work on each batch by itself.
        if self._settings.pad_last and not isinstance(batches, PlannedRange):
            batches = [one.padded_to(self._settings.rows) for one in batches]
        if batches:
            self.planned, self.last_planned = self.planned + len(batches), batches[-1]
            self._stats.fetch.queued += len(batches)
        return batches

    async def _fetch_and_hold(
        self,
        batches: Sequence[PlannedBatch],
        reading: AbstractContextManager[None],
        earlier: asyncio.Event,
        submitted: asyncio.Event,
    ) -> None:
        unbuilt, built = len(batches), asyncio.Event()

        def count_built(count: int) -> None:
            nonlocal unbuilt
            unbuilt -= count
            if not unbuilt:
                built.set()

        async with contextlib.AsyncExitStack() as holds:
            holds.enter_context(one_place_in_line())
            with self._stats.fetch, reading:
                batches = await self._fetch(batches, holds)
            if self._settings.in_order:
                await earlier.wait()
            self._submit(batches, count_built)
            submitted.set()
            await built.wait()

    async def _fetch(
        self, batches: Sequence[PlannedBatch], holds: contextlib.AsyncExitStack
    ) -> Sequence[PlannedBatch]:
        try:
            keys, _ = joined_keys(tasks_of(batches))
            await holds.enter_async_context(self._node.hold(keys))
        except Exception as error:
            if is_final(error):
                return [one._replace(error=error) for one in batches]
            log_fallback("Fetching failed, so the workers will read the samples and name the one.")
        if self._fetcher is not None:
            return await self._fetcher.fetch(batches)
        return batches


def _caches_coroutines(root: Node) -> bool:
    """Tell whether a coroutine lies below a cache. The lowest cached node is a cache itself."""
    return any(
        node.traits.is_cached
        and node.traits.is_async
        and not any(part.traits.is_cached for part in node.parts)
        for node in root.walk()
    )


@dataclass
class AsyncFetcher:
    """The part of the fetch stage that calls ``Node.prefetch``.

    A ``RuntimeError`` from that means that the consumer's loop has cancelled the reads or has
    closed, so it is never tried again.
    """

    node: Node
    settings: Settings
    _stand_ins: StandIns | None = None

    async def fetch(self, batches: Sequence[PlannedBatch]) -> list[PlannedBatch]:
        """Return each batch with its samples, or with the error that it is to raise."""
        fetched = await self._await_all(batches)
        if self.settings.replaces and StandIns.can_be_drawn(self.node, self.settings):
            return await _for_each(self._with_stand_ins, fetched)
        return fetched

    async def _await_all(self, batches: Sequence[PlannedBatch]) -> list[PlannedBatch]:
        # A trip to the consumer's loop costs more than a small batch, so the batches share one.
        # A __getitems__, though, is promised one batch a call.
        if len(batches) > 1 and not self.node.traits.reads_in_bulk:
            try:
                return await self._together(batches)
            except RuntimeError as error:
                return [one._replace(error=error) for one in batches]
            except Exception:
                log_fallback("Awaiting several batches failed, so each is awaited by itself.")
        return await _for_each(self.fetch_alone, batches)

    async def _with_stand_ins(self, batch: PlannedBatch) -> PlannedBatch:
        """Await other samples in the places of those that failed. Workers could not."""
        task = batch.task
        if batch.error is not None or not task.omit:
            return batch
        if self._stand_ins is None:
            self._stand_ins = StandIns(self.node, self.settings.seed, task.epoch)
        keys, values = np.array(task.keys), list(task.prefetched or ())
        draws, omit, skips = [0] * len(keys), dict(task.omit), list(batch.skips)
        for attempt in range(DRAWS_FOR_A_PLACE):
            places = sorted(omit)
            drawn = self._stand_ins.task(task, [(place, attempt) for place in places])
            tried = await self.fetch_alone(PlannedBatch(drawn))
            if tried.error is not None and not tried.task.omit:
                raise tried.error
            assert tried.task.draws is not None
            for at, place in enumerate(places):
                if at not in (tried.task.omit or ()):
                    key, _ = task.sample_at(place)
                    skips.append((key, with_place(omit.pop(place), self.node, key)))
                    keys[place], values[place] = tried.task.sample_at(at)
                    draws[place] = tried.task.draws[at]
            if not omit:
                break
        task = task._replace(keys=keys, prefetched=values, draws=draws, omit=omit)
        return batch._replace(task=task, skips=skips)

    async def _together(self, batches: Sequence[PlannedBatch]) -> list[PlannedBatch]:
        keys = joined([one.task.keys for one in batches])
        values = iter(await self._prefetch(keys, self._context(batches, len(keys))))
        return [
            self._with_values(one, list(itertools.islice(values, len(one.task.keys))))
            for one in batches
        ]

    async def fetch_alone(self, batch: PlannedBatch) -> PlannedBatch:
        """Return one batch with its samples, and with no stand-ins."""
        try:
            return (await self._together([batch]))[0]
        except (StorageFailure, RuntimeError):
            raise
        except Exception:
            log_fallback("A combinator refused a batch, so each of its keys is awaited by itself.")
        keys = batch.task.keys
        context, values = self._context([batch], len(keys)), []
        for row in range(len(keys)):
            try:
                values += await self._prefetch(keys[row : row + 1], context.pick([row]))
            except RuntimeError:
                raise
            except Exception as error:
                values.append(FailedSample(error))
        return self._with_values(batch, values)

    async def _prefetch(self, keys: Keys, context: SampleContext) -> list[Any]:
        runner = io_context().coroutines
        assert runner is not None
        return await self.node.prefetch(keys, context, runner)

    def _context(self, batches: Sequence[PlannedBatch], count: int) -> SampleContext:
        draws = _chained([one.task.draws for one in batches])
        prefetched = _chained([one.task.prefetched for one in batches])
        batch = BatchContext(self.settings.seed, batches[0].task.epoch, draws, prefetched)
        return SampleContext.of(batch, count)

    def _with_values(self, batch: PlannedBatch, values: list[Any]) -> PlannedBatch:
        errors = {row: one.error for row, one in enumerate(values) if isinstance(one, FailedSample)}
        for row, error in errors.items():
            if not self.settings.skips or is_final(error):
                return batch._replace(error=blame(error, self.node, *batch.input_at(row)))
            values[row] = None
        if errors and len(errors) == len(values):
            batch = batch._replace(error=blame(errors[0], self.node, *batch.input_at(0)))
        task = batch.task.omitting({row: reason_for(error) for row, error in errors.items()})
        inputs = task.prefetched if self.settings.skips else None
        return batch._replace(task=task._replace(prefetched=values), inputs=inputs)


async def _for_each(
    fetch: Callable[[PlannedBatch], Awaitable[PlannedBatch]], batches: Sequence[PlannedBatch]
) -> list[PlannedBatch]:
    """Fetch batches at the same time. An error goes to its own batch, and ends the pass there."""
    fetched = list(batches)

    async def fetch_one(at: int) -> None:
        try:
            fetched[at] = await fetch(batches[at])
        except Exception as error:
            task = batches[at].task._replace(omit=None)
            fetched[at] = batches[at]._replace(task=task, error=error)

    async with task_group() as group:
        for at in range(len(batches)):
            group.start_soon(fetch_one, at)
    return fetched


def _chained(fields: Sequence[Iterable[Any] | None]) -> list[Any] | None:
    """Join one field of several tasks. Within a pass, every task has it or none does."""
    present = [field for field in fields if field is not None]
    return list(itertools.chain.from_iterable(present)) if present else None
