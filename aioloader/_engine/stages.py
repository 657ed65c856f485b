"""The plan and fetch stages, which feed the dispatcher for one epoch."""

from __future__ import annotations

import asyncio
import contextlib

from aioloader._base.errors import log_fallback
from aioloader._base.waiting import task_group
from aioloader._data.keys import joined
from aioloader._data.node import Node
from aioloader._data.reading import is_final
from aioloader._engine.async_datasets.fetcher import AsyncFetcher
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.planning.protocol import Plan
from aioloader._engine.settings import Settings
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
            if not (unbuilt := unbuilt - 1):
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
