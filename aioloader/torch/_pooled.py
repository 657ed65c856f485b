"""``num_workers > 0``: torch's schedule of draws and workers, run on the engine."""

import asyncio
import math
import time
import traceback
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader

from aioloader._data.iterables import is_stateful
from aioloader.torch._backend import Arenas, TorchBackend
from aioloader.torch._checkpointer import Checkpointer
from aioloader.torch._epoch import END
from aioloader.torch._fetcher import BatchReader
from aioloader.torch._iterator import Iterator
from aioloader.torch._pinning import pinner, wants_pinning
from aioloader.torch._program import Exhausted, Opening, TorchProgram
from aioloader.torch._samplers import unobservable_draws
from aioloader.torch._worker_queue import WorkerQueue

_MOST_KEYS_AHEAD = 1 << 16
_MOST_AHEAD_PER_WORKER = 256
_YIELD_SECONDS = 0.001
"""Even if batches are always ready, other tasks get the consumer's loop this often."""
_OPENING = -1
"""The number of a task that opens an epoch, and builds no batch."""
_NOTHING: Any = object()


class PooledIterator(Iterator):
    """Draws indices on the consumer's thread, and gives batch ``n`` to worker ``n % workers``.

    torch draws one index for each batch that it delivers. This does the same, and draws further
    ahead only where nothing can tell, so that small batches can travel together.
    """

    _queue: WorkerQueue

    def __init__(self, loader: DataLoader[Any], checkpointer: Checkpointer, arenas: Arenas) -> None:
        super().__init__(loader)
        self._pin = pinner() if wants_pinning(loader) else None
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0 with workers.")
        self._checkpointer, self._arenas = checkpointer, arenas
        self._size, self._prefetch = loader.num_workers, loader.prefetch_factor
        self._persistent, self._in_order = loader.persistent_workers, loader.in_order
        self._timeout = loader.timeout
        self._most_ahead = min(
            _MOST_AHEAD_PER_WORKER * self._size, _MOST_KEYS_AHEAD // (loader.batch_size or 1)
        )
        self._seed: int | None = None
        self._passes = 0
        self._yield_due = 0.0
        self._reset(loader)

    def _reset(self, loader: DataLoader[Any]) -> None:
        """Begin an epoch. torch's ``__iter__`` calls this on persistent workers."""
        if self._seed is not None and self._queue.broken:
            self._seed = None
        self._reported_length = loader._IterableDataset_len_called
        self._epoch, self._snapshots = self._checkpointer.open(
            loader, lambda seed: self._start(loader, seed), self._seed
        )
        self._passes += 1
        self._submitted = self._outstanding = 0
        self._first_worker = self._snapshots.next_worker - self._epoch.count
        self._reuses = self._checkpointer.reuses
        if self._streams or is_stateful(self._dataset):
            for worker, snapshot in enumerate(self._snapshots.to_restore):
                self._queue.submit(Opening(snapshot), self._passes, _OPENING, worker)
        # After a break, persistent workers must have built just what torch's would have.
        early = not (self._persistent or self._streams)
        self._early = unobservable_draws(self._sampler) if early else 0
        self._top_up()

    async def __anext__(self) -> Any:
        """Return the next batch. Cancelling loses none, and tasks may share the iterator."""
        queue = self._queue
        if time.perf_counter() > self._yield_due:
            await asyncio.sleep(0)
            self._yield_due = time.perf_counter() + _YIELD_SECONDS
        while self._expects_more():
            if not await queue.wait_async(self._timeout, lambda: not self._outstanding):
                self._time_out()
            elif self._outstanding:
                if queue.failed:
                    await queue.engine.aclose()
                try:
                    if (batch := self._receive()) is not _NOTHING:
                        return batch
                except StopIteration:
                    raise StopAsyncIteration from None
        if not self._persistent:
            await queue.engine.aclose()
        raise StopAsyncIteration

    def _next(self) -> Any:
        while self._expects_more():
            if not self._queue.wait(self._timeout):
                self._time_out()
            elif (batch := self._receive()) is not _NOTHING:
                return batch
        if not self._persistent:
            self._queue.engine.close()
        raise StopIteration

    def _shutdown_workers(self) -> None:
        """End this pass and its workers. Scripts call this, as torch has no public way."""
        self._outstanding = 0
        self._queue.engine.close()

    def _start(self, loader: DataLoader[Any], seed: int) -> None:
        if self._seed is None:
            steps = getattr(loader, "snapshot_every_n_steps", 1) or math.inf
            reader = BatchReader.of(loader)
            program = TorchProgram(reader, loader.worker_init_fn, seed, steps / self._size)
            context = loader.multiprocessing_context
            backend = TorchBackend(program, self._size, context, self._arenas)
            self._queue = WorkerQueue(
                program, backend, self._prefetch, in_order=self._in_order, finish=self._pin
            )
            self._seed = seed

    def _top_up(self) -> None:
        epoch = self._epoch
        due = epoch.delivered + self._size * self._prefetch
        most = due + min(epoch.delivered, self._most_ahead)
        while self._submitted < due or (self._submitted < most and epoch.count < self._early):
            if not self._submit():
                break

    def _submit(self, worker_id: int | None = None) -> bool:
        if (index := self._epoch.draw()) is END:
            return False
        number = self._epoch.count - 1
        if worker_id is None and self._streams:
            worker_id = (self._first_worker + number) % self._size
        elif worker_id is None and (self._in_order or self._submitted < self._size):
            worker_id = number % self._size
        self._queue.submit(index, self._passes, number, worker_id, self._reuses)
        self._submitted += 1
        self._outstanding += 1
        return True

    def _receive(self) -> Any:
        """Take one result, and return its batch or ``_NOTHING``."""
        of_pass, number, worker, batch, snapshot = self._queue.take()
        self._epoch.go_on()
        if of_pass != self._passes:
            return _NOTHING
        if number == _OPENING:
            self._snapshots.latest[worker] = snapshot or self._snapshots.latest[worker]
            return _NOTHING
        failed = isinstance(batch, ExceptionWrapper)
        if not failed:
            index = self._epoch.index_of(number)
            replay = len(index) if self._streams and index else index
            self._snapshots.record(worker, snapshot, replay)
        self._outstanding -= 1
        if not self._outstanding:
            self._queue.wake()
        if batch is Exhausted:
            self._epoch.pass_over(number)
            if not self._outstanding:
                self._epoch.finish()
            return _NOTHING
        (self._epoch.fail if failed else self._epoch.deliver)(number)
        if self._streams:
            self._submit(worker)
        else:
            self._top_up()
        if failed:
            _reraise(batch)
        self._check_length()
        return batch

    def _expects_more(self) -> bool:
        if not self._outstanding:
            self._epoch.go_on()
        return bool(self._outstanding)

    def _time_out(self) -> None:
        if self._outstanding:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")


def _reraise(failure: ExceptionWrapper) -> None:
    try:
        failure.reraise()  # type: ignore[no-untyped-call]
    except Exception as error:
        # torch's frame holds the error, and that cycle would keep the workers until a collection.
        traceback.clear_frames(error.__traceback__)
        raise
