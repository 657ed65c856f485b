"""The loader's side of the block stage, which shares the workers between blocks and batches."""

import asyncio
import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aioloader._base.bars import progress_bar
from aioloader._base.read_ahead import ReadAhead
from aioloader._base.settings import Settings
from aioloader._base.waiting import Notifier
from aioloader._base.work import Progress
from aioloader._data.blocks import BlockJob, BlockOwner, BlockResult, BlockStage, owners_in
from aioloader._data.keys import Keys, as_list
from aioloader._data.node import Node
from aioloader._data.reading import block_number, describe
from aioloader._engine.dispatcher import Dispatcher
from aioloader._engine.recovery import RetryPolicy
from aioloader._engine.tasks import Task
from aioloader._workers import Backend
from aioloader._workers.threads import ThreadBackend

T = TypeVar("T")

_QUIET_SECONDS = 2.0
"""A first batch that takes longer than this gets a progress bar."""


class BlockJobs(BlockStage):
    """The block stage of one epoch. It is made and used on the loader's loop.

    Jobs start in the order that they are asked for. They leave one worker to the batches, unless
    there is no batch to build or to take.
    """

    def __init__(
        self, root: Node, backend: Backend, dispatcher: Dispatcher, settings: Settings, epoch: int
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.local, self.size = not backend.elsewhere, backend.size
        self.in_process = isinstance(backend, ThreadBackend)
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
        return set(owners_in(self._root.worker_part()))

    def reaches(self, owner: BlockOwner) -> bool:
        return owner.token in self._tokens

    @functools.cached_property
    def read_ahead(self) -> ReadAhead:
        return ReadAhead(self._settings.max_buffer_bytes, self._dispatcher.output.room)

    def slots(self, owner: BlockOwner) -> asyncio.Semaphore:
        return self._slots[owner.token]

    def expect(self, samples: int) -> None:
        self._expected = samples

    def count(self, wanted: int = 0, done: int = 0) -> None:
        self._wanted += wanted
        self._done += done

    async def call(self, function: Callable[[], T]) -> T:
        """Have a worker call a function that needs no dataset, as one that decodes a file does.

        It skips the queue, since both the batches and the queued blocks wait for such bytes.
        """
        task = Task([], 0, 0, block=functools.partial(_call, function))
        result: T = await self._dispatcher.run_block(task)
        return result

    async def send(
        self, job: BlockJob[T], node: Node, keys: Keys, values: Sequence[Any] | None
    ) -> BlockResult[T]:
        block = functools.partial(_run_in_worker, job)
        task = Task(keys, self._epoch, block_number(keys), prefetched=values, block=block)
        policy = self._retry_policy(job, node, task)
        async with self._queue:
            await self._finished.until(self._has_room)
            self._running += 1
        try:
            result: BlockResult[T] = await self._dispatcher.run_block(task, policy)
        finally:
            self._running -= 1
            self._finished.notify()
        return result

    def _retry_policy(self, job: BlockJob[Any], node: Node, task: Task) -> RetryPolicy:
        def name(key: Any) -> str:
            return describe(node, *task.sample_at(as_list(task.keys).index(key)))

        tolerance, timeout = job.reading.tolerance, self._settings.timeout
        if tolerance == "repeatable":
            advice = 'Mend it: on_error="skip" does not cover what another rank may not meet.'
            return RetryPolicy(name, node.traits, timeout, advice=advice)
        return RetryPolicy(name, node.traits, timeout, skips=tolerance == "any")

    def _has_room(self) -> bool:
        dispatcher = self._dispatcher
        has_batches = bool(dispatcher.output.ready) or dispatcher.stats.build.queued > 0
        return self._running < max(1, self.size - has_batches)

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


def _call(function: Callable[[], T], *_: object) -> T:
    return function()


def _run_in_worker(job: BlockJob[T], root: Node, task: Task, progress: Progress) -> BlockResult[T]:
    owner = owners_in(root)[job.token]
    return job.run(
        owner,
        owner.inner,
        task.keys,
        task.prefetched,
        progress,
        crashed=task.omit,
        one_by_one=task.one_by_one,
    )
