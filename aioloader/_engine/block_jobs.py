"""Sending the workers whole blocks to read, for ``cache``, ``pack`` and ``BucketSampler``."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.bars import progress_bar
from aioloader._base.context import io_context
from aioloader._base.waiting import Notifier
from aioloader._base.work import Progress
from aioloader._data.blocks import BlockOwner, Reading, Skipped, read_block, with_skips
from aioloader._data.node import Node
from aioloader._data.reading import describe
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.recovery import RetryPolicy
from aioloader._engine.settings import Settings
from aioloader._engine.tasks import Task
from aioloader._storage.scheduler import one_place_in_line
from aioloader._workers import Backend

T = TypeVar("T")

_QUIET_SECONDS = 2.0
"""A first batch that takes longer than this gets a progress bar."""


class BlockJobs:
    """The ``BlockRunner`` of one epoch. It is used on the loader's loop.

    Jobs start in the order that they are asked for. They leave one worker to the batches, unless
    there is no batch to build or to take.
    """

    def __init__(
        self, root: Node, backend: Backend, dispatcher: Dispatcher, settings: Settings, epoch: int
    ) -> None:
        self.local, self.workers = not backend.elsewhere, backend.size
        self._root, self._dispatcher = root, dispatcher
        self._settings, self._epoch = settings, epoch
        # Each block that waits for a worker keeps its stored bytes pinned.
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(2 * backend.size + 2)
        )
        self._queue, self._finished = asyncio.Lock(), Notifier()
        self._running = self._expected = self._wanted = self._done = 0

    @functools.cached_property
    def _tokens(self) -> set[str]:
        return {one.token for one in self._root.worker_part().walk() if isinstance(one, BlockOwner)}

    def reaches(self, owner: BlockOwner) -> bool:
        return owner.token in self._tokens

    def expect(self, samples: int) -> None:
        self._expected = samples

    def count(self, wanted: int = 0, done: int = 0) -> None:
        self._wanted += wanted
        self._done += done

    async def run(
        self,
        owner: BlockOwner,
        keys: Indices,
        reading: Reading,
        work: Callable[[Any, Callable[[], list[Any]]], T],
    ) -> T:
        node = owner.inner
        async with self._slots[owner.token], contextlib.AsyncExitStack() as holds:
            if self.local or node.traits.is_async:
                holds.enter_context(one_place_in_line())
                await holds.enter_async_context(node.hold(keys))
            prefetched, known = await _prefetch(node, keys, reading)
            block = functools.partial(_work_on_block, owner.token, reading, known, work)
            task = Task(keys, self._epoch, int(keys[0]), prefetched=prefetched, block=block)
            name, skips = functools.partial(describe, node), reading.tolerance == "any"
            policy = RetryPolicy(name, node.traits, self._settings.timeout, skips)
            if reading.tolerance == "repeatable":
                advice = 'Mend it: on_error="skip" does not cover what another rank may not meet.'
                policy = RetryPolicy(name, node.traits, self._settings.timeout, advice=advice)
            async with self._queue:
                await self._finished.until(self._has_room)
                self._running += 1
            try:
                result: T = await self._dispatcher.run_block(task, policy)
            finally:
                self._running -= 1
                self._finished.notify()
        return result

    def _has_room(self) -> bool:
        dispatcher = self._dispatcher
        has_batches = bool(dispatcher.output.ready) or dispatcher.stats.build.queued > 0
        return self._running < max(1, self.workers - has_batches)

    async def show_progress(self) -> None:
        """Draw a bar while the pass's first batch waits for blocks. Cancel it to end it early."""
        output = self._dispatcher.output
        await asyncio.sleep(_QUIET_SECONDS)
        pause = 0.2 if sys.stderr and sys.stderr.isatty() else 5.0
        with contextlib.ExitStack() as stack:
            bar = None
            while not (output.taken or output.ready):
                total = max(self._wanted, self._expected)
                if bar is None and self._wanted and sys.stderr:
                    options = {"desc": "Preparing", "unit": " samples", "mininterval": 0}
                    bar = progress_bar(total=total, initial=self._done, **options)
                    stack.enter_context(bar)
                if bar is not None:
                    bar.total = total
                    bar.update(self._done - bar.n)
                await asyncio.sleep(0.2 if bar is None else pause)


async def _prefetch(
    node: Node, keys: Indices, reading: Reading
) -> tuple[list[Any] | None, dict[int, Skipped]]:
    """Return what the node's coroutines give, if it has any, and which of them failed."""
    if not node.traits.is_async:
        return None, {}
    runner = io_context().coroutines
    assert runner is not None
    values = await node.prefetch(keys, reading.context(len(keys)), runner)
    values = with_skips(values, node, keys, reading)
    return values, {at: value for at, value in enumerate(values) if isinstance(value, Skipped)}


def _work_on_block(
    token: str,
    reading: Reading,
    known: Mapping[int, Skipped],
    work: Callable[[Any, Callable[[], list[Any]]], T],
    root: Node,
    task: Task,
    progress: Progress,
) -> T:
    """Do a block's job, in a worker."""
    owner = next(one for one in root.walk() if isinstance(one, BlockOwner) and one.token == token)
    lost = {at: Skipped(reason, repeatable=False) for at, reason in (task.omit or {}).items()}

    def read() -> list[Any]:
        return read_block(
            owner.inner,
            np.asarray(task.keys),
            reading,
            progress,
            prefetched=task.prefetched,
            known={**known, **lost},
            one_by_one=task.one_by_one,
        )

    return work(owner, read)
