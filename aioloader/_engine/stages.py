"""The plan and fetch stages, which feed the dispatcher for one epoch."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aioloader._base.context import io_context
from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import StorageFailure, is_final, log_fallback
from aioloader._base.settings import Settings
from aioloader._base.waiting import task_group
from aioloader._data.keys import BatchContext, Keys, SampleContext, joined
from aioloader._data.node import Node
from aioloader._data.reading import blame, reason_for
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.plan import Plan
from aioloader._engine.tasks import PlannedBatch
from aioloader._storage.scheduler import one_place_in_line

_MOST_FETCHES = 512


class Stages:
    """Draws batches from a plan, makes their bytes local, and submits them to the dispatcher.

    A pass makes one for each epoch, and runs it once on the loader's loop. Planning stays a
    bounded number of batches ahead of the consumer, which is the pipeline's backpressure. Each
    group of batches is then fetched by a task of its own, which goes through three states:
    fetching, waiting for the group before it to be submitted, and holding the bytes until built.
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
        self.planned = 0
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
                    group.start_soon(self._fetch_and_hold, batches, earlier, submitted)
                else:
                    self._dispatcher.submit(batches)
                await asyncio.sleep(0)  # The first batches start before the rest are planned.

    def _group_size(self) -> int:
        return self._plan.lookahead.together or self._dispatcher.tuner.job_size(self.planned)

    async def _plan_more(self) -> list[PlannedBatch]:
        def must_be_taken() -> int:
            size, in_memory = self._group_size(), self._node.traits.is_async
            fetch_ahead = min(self._plan.lookahead.batches, _MOST_FETCHES * size)
            ahead = self._dispatcher.tuner.plan_ahead(fetch_ahead, in_memory=in_memory)
            return self.planned - max(0, ahead - size)

        await self._dispatcher.output.until_taken(must_be_taken)
        try:
            with self._stats.plan:
                batches = list(await self._plan.take(self._group_size()))
        except Exception as error:
            self.error, batches = error, []
        if self._settings.pad_last:
            batches = [one.padded_to(self._settings.rows) for one in batches]
        if batches:
            self.planned, self.last_planned = self.planned + len(batches), batches[-1]
            self._stats.fetch.queued += len(batches)
        return batches

    async def _fetch_and_hold(
        self, batches: list[PlannedBatch], earlier: asyncio.Event, submitted: asyncio.Event
    ) -> None:
        unbuilt, built = len(batches), asyncio.Event()

        def count_built() -> None:
            nonlocal unbuilt
            unbuilt -= 1
            if not unbuilt:
                built.set()

        async with contextlib.AsyncExitStack() as holds:
            holds.enter_context(one_place_in_line())
            with self._stats.fetch:
                batches = await self._fetch(batches, holds)
            if self._settings.in_order:
                await earlier.wait()
            self._dispatcher.submit(batches, count_built, self._node.hold)
            submitted.set()
            await built.wait()

    async def _fetch(
        self, batches: list[PlannedBatch], holds: contextlib.AsyncExitStack
    ) -> list[PlannedBatch]:
        try:
            keys = joined([one.task.keys for one in batches])
            await holds.enter_async_context(self._node.hold(keys))
        except Exception as error:
            if is_final(error):
                return [one._replace(error=error) for one in batches]
            log_fallback("Fetching failed, so the workers will read the samples and name the one.")
        if self._node.traits.is_async:
            return await AsyncFetcher(self._node, self._settings).fetch(batches)
        return batches


@dataclass
class AsyncFetcher:
    """The part of the fetch stage that calls ``Node.prefetch``.

    A ``RuntimeError`` from that means that the consumer's loop has cancelled the reads or has
    closed, so it is never tried again.
    """

    node: Node
    settings: Settings

    async def fetch(self, batches: Sequence[PlannedBatch]) -> list[PlannedBatch]:
        """Return each batch with its samples, or with the error that it is to raise."""
        # A trip to the consumer's loop costs more than a small batch, so the batches share one.
        # A __getitems__, though, is promised one batch a call.
        if len(batches) > 1 and not self.node.traits.reads_in_bulk:
            try:
                return await self._together(batches)
            except RuntimeError as error:
                return [one._replace(error=error) for one in batches]
            except Exception:
                log_fallback("Awaiting several batches failed, so each is awaited by itself.")
        fetched = list(batches)

        async def fetch_one(at: int) -> None:
            try:
                fetched[at] = await self._alone(batches[at])
            except Exception as error:
                fetched[at] = batches[at]._replace(error=error)

        async with task_group() as group:
            for at in range(len(batches)):
                group.start_soon(fetch_one, at)
        return fetched

    async def _together(self, batches: Sequence[PlannedBatch]) -> list[PlannedBatch]:
        keys = joined([one.task.keys for one in batches])
        values = iter(await self._prefetch(keys, self._context(batches, len(keys))))
        return [
            self._with_values(one, list(itertools.islice(values, len(one.task.keys))))
            for one in batches
        ]

    async def _alone(self, batch: PlannedBatch) -> PlannedBatch:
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
        skips = self.settings.skips and len(errors) < len(values)
        for row, error in errors.items():
            if not skips or is_final(error):
                return batch._replace(error=blame(error, self.node, *batch.task.sample_at(row)))
            values[row] = None
        task = batch.task.omitting({row: reason_for(error) for row, error in errors.items()})
        return batch._replace(task=task._replace(prefetched=values))


def _chained(fields: Sequence[Iterable[Any] | None]) -> list[Any] | None:
    """Join one field of several tasks. Within a pass, every task has it or none does."""
    present = [field for field in fields if field is not None]
    return list(itertools.chain.from_iterable(present)) if present else None
