"""The dict and tuple iterators, for ``for`` and ``async for`` alike."""

import asyncio
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from aioloader.mindspore import _checks, config
from aioloader.mindspore._cells import Row
from aioloader.mindspore._hooks import Callbacks, sync_waits
from aioloader.mindspore._nodes import PipelineNode, PipelineRun
from aioloader.mindspore._prefetcher import END, Items, Prefetcher

_YIELD_SECONDS = 0.002


class RowIterator:
    """Iterates over a dataset's rows or batches, with ``for`` or ``async for``.

    Each loop over it is one epoch, and a loop after a ``break`` goes on with the same epoch.
    Nothing starts before the first row is asked for, and all work stops once the iterator is
    dropped. A cancelled wait loses no row.
    """

    def __init__(
        self,
        node: PipelineNode,
        num_epochs: Any,
        output_numpy: Any,
        do_copy: Any,
        *,
        as_dict: bool,
        step: int,
    ) -> None:
        _checks.optional("output_numpy", output_numpy, bool)
        _checks.optional("do_copy", do_copy, bool)
        if _checks.optional_integer("num_epochs", num_epochs, -1) == 0:
            raise RuntimeError("num_epochs must be positive, or -1 for no limit.")
        convert = None if output_numpy else _tensor_maker(bool(do_copy))
        self._node = node
        self._state = _State(node, num_epochs or -1, convert, as_dict, step)
        self._yield_at = 0.0
        weakref.finalize(self, self._state.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        prefetcher = self._state.current()
        try:
            item = prefetcher.get()
        except Exception:
            self.stop()
            raise
        if item is END:
            self._state.finish(prefetcher)
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        prefetcher = self._state.current()
        if time.monotonic() > self._yield_at:
            try:
                await asyncio.sleep(0)  # With rows always ready, other tasks would never run.
            finally:  # Or a caller with a short timeout would be cancelled here every time.
                self._yield_at = time.monotonic() + _YIELD_SECONDS
        try:
            item = await prefetcher.aget()
        except Exception:
            self._state.stop()
            raise
        if item is END:
            self._state.finish(prefetcher)
            raise StopAsyncIteration
        return item

    def get_col_names(self) -> list[str]:
        return list(self._node.columns())

    def stop(self) -> None:
        """End the work, and wait for the row in progress. The iterator cannot be used again."""
        if prefetcher := self._state.stop():
            prefetcher.join()

    async def aclose(self) -> None:
        """Like ``stop``, without blocking the loop. If it is cancelled, the work still ends."""
        if prefetcher := self._state.stop():
            await asyncio.to_thread(prefetcher.join)


class _State:
    """An iterator's state, kept apart so that the running thread does not keep it alive."""

    def __init__(
        self,
        node: PipelineNode,
        limit: int,
        convert: Callable[[Any], Any] | None,
        as_dict: bool,
        step: int,
    ) -> None:
        self._sync_waits = dict(sync_waits(node))
        for wait, rows in self._sync_waits.items():
            wait.reset(wait.batches * rows)
        watched = any(isinstance(each, Callbacks) for each in node.walk())
        self._run = PipelineRun(serial=watched or bool(self._sync_waits))
        self._node, self._passes = node, node.passes(self._run)
        self._limit, self._convert, self._as_dict = limit, convert, as_dict
        self._step = step
        self._prefetcher: Prefetcher | None = None
        self._lock = threading.RLock()

    def current(self) -> Prefetcher:
        with self._lock:
            self._run.check()
            if self._prefetcher is None:
                if self._run.epoch == self._limit:
                    raise RuntimeError(
                        f"This iterator has given its {self._limit} epochs. Create a new one, "
                        "or raise num_epochs."
                    )
                self._prefetcher = Prefetcher(self._items(), config.get_prefetch_size())
            return self._prefetcher

    def finish(self, prefetcher: Prefetcher) -> None:
        with self._lock:
            self._run.check()  # An epoch that was cut short must not look complete.
            if self._prefetcher is prefetcher:
                self._prefetcher = None

    def stop(self) -> Prefetcher | None:
        self._run.stopped.set()
        for wait in self._sync_waits:
            wait.wake()
        if prefetcher := self._prefetcher:
            prefetcher.stop()
        return prefetcher

    def _items(self) -> Items:
        with self._run.one_epoch():
            names, convert = self._node.columns(), self._convert
            for row in self._resumed() if self._step else next(self._passes):
                size = sum([getattr(cell, "nbytes", 0) for cell in row])
                cells = map(convert, row) if convert else row
                yield dict(zip(names, cells, strict=True)) if self._as_dict else list(cells), size

    def _resumed(self) -> Iterator[Row]:
        """Return the rest of the epoch in which the initial step falls."""
        node, step, self._step = self._node, self._step, 0
        epochs, rows = (0, step) if node.endless() else divmod(step, node.size() or 1)
        if 0 < self._limit <= epochs:
            raise RuntimeError(
                f"The initial step, {step}, lies beyond this iterator's {self._limit} epochs of "
                f"{node.size()} steps. Raise num_epochs, which counts the epochs skipped too."
            )
        for _ in range(epochs):
            next(self._passes)
        self._run.epoch = epochs
        unread = node.skip_unread(rows, self._run)
        return itertools.islice(next(self._passes), 0 if unread else rows, None)


def _tensor_maker(copy: bool) -> Callable[[Any], Any] | None:
    """Return what turns numbers into Tensors, if the program itself has imported MindSpore."""
    tensor = getattr(sys.modules.get("mindspore"), "Tensor", None)
    if tensor is None:
        return None

    def convert(cell: Any) -> Any:
        if isinstance(cell, dict):
            return {key: convert(value) for key, value in cell.items()}
        if isinstance(cell, np.ndarray | np.generic | int | float):
            array = np.asarray(cell, order="C")
            if array.dtype.kind not in "SU":
                return tensor(array) if copy else tensor.from_numpy(array)
        return cell

    return convert
