"""``num_workers=0``: each batch is built when it is asked for, and no sooner.

The dataset shares the global generators with the training step, so reading ahead would change
what both draw.
"""

import asyncio
import contextvars
import functools
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from aioloader._base.waiting import Notifier
from aioloader.torch._checkpointer import Checkpointer
from aioloader.torch._epoch import END
from aioloader.torch._fetcher import BatchDraws, BatchReader, Fetcher
from aioloader.torch._iterator import Iterator
from aioloader.torch._pinning import wants_pinning
from aioloader.torch._tensors import Recycler, Stacker


class InlineIterator(Iterator):
    """Builds on the calling thread or, under ``async for``, on one thread beside the loop."""

    def __init__(self, loader: DataLoader[Any], checkpointer: Checkpointer) -> None:
        super().__init__(loader)
        self._pins = wants_pinning(loader)
        if loader.timeout != 0:
            raise AssertionError("num_workers=0 requires timeout == 0.")
        self._epoch, self._snapshots = checkpointer.open(loader, None)
        self._seed, self._reuses = checkpointer.seed or 0, checkpointer.reuses
        stack = functools.partial(Stacker(in_worker=False).collate, Recycler().allocate)
        self._fetcher = Fetcher(BatchReader.of(loader), stack, self._snapshots.to_restore[0])
        self._follow_dataset()
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[Any] | None = None
        self._built = Notifier()
        self._number: int | None = None
        """The batch that is being built."""

    async def __anext__(self) -> Any:
        """Return the next batch. If this is cancelled, the batch is kept for the next call."""
        while self._pending is None or not self._pending.done():
            pending = self._pending = self._pending or self._submit()
            await self._built.until(pending.done)
        try:
            return self._next()
        except StopIteration:
            await self._end_thread()
            raise StopAsyncIteration from None

    def _next(self) -> Any:
        pending, self._pending = self._pending, None
        epoch = self._epoch
        epoch.go_on()
        try:
            batch = self._build() if pending is None else pending.result()
        except BaseException as error:
            if self._streams and isinstance(error, StopIteration):
                epoch.finish()
            elif self._number is not None:
                epoch.fail(self._number)
            raise
        finally:
            if pending is not None:
                self._follow_dataset()
        epoch.deliver(epoch.count - 1)
        self._check_length()
        return batch

    def _build(self) -> Any:
        self._number = None
        if (index := self._epoch.draw()) is END:
            raise StopIteration
        self._number = self._epoch.count - 1
        with BatchDraws(self._seed, self._reuses, self._number):
            batch = self._fetcher.fetch(index)
        return pin_memory(batch) if self._pins else batch  # type: ignore[no-untyped-call]

    def _follow_dataset(self) -> None:
        # The loader keeps no other stream's iterator, so that dropping this one closes it.
        self._snapshots.take_now = self._fetcher.snapshot if self._fetcher.is_stateful else None

    def _submit(self) -> "Future[Any]":
        # If the wait is cancelled, the dataset will be one batch ahead of the consumer.
        self._snapshots.latest, self._snapshots.take_now = [self._fetcher.snapshot()], None
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "aioloader-build")
            weakref.finalize(self, self._thread.shutdown, wait=False)
        built = self._built  # The callback must not keep this iterator alive.
        future = self._thread.submit(contextvars.copy_context().run, self._build)
        future.add_done_callback(lambda _: built.notify())
        return future

    async def _end_thread(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.shutdown(wait=False)
            while any(one.is_alive() for one in thread._threads):  # It is idle.
                await asyncio.sleep(0.0002)
