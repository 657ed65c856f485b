"""``sync_wait`` and ``map(callbacks=)``, which tie a pipeline to the training loop."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aioloader.mindspore import _checks, config
from aioloader.mindspore._batching import Batch
from aioloader.mindspore._cells import Row
from aioloader.mindspore._nodes import PipelineNode, PipelineRun, Rows


class SyncWait(PipelineNode):
    """The node of ``sync_wait``, which lets rows through only as ``sync_update`` allows them."""

    def __init__(
        self, child: PipelineNode, name: str, batches: int, callback: Callable[[Any], object] | None
    ) -> None:
        super().__init__(child)
        self.name, self.batches, self._callback = name, batches, callback
        self._changed = threading.Condition()
        self._allowed: float = 0

    def reset(self, rows: float) -> None:
        with self._changed:
            self._allowed = rows
            self._changed.notify_all()

    def release(self, rows: int, data: object) -> None:
        if self._callback is not None:
            _checks.call("The callback of sync_wait", self._callback, data)
        with self._changed:
            self._allowed += rows
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        for row in rows:
            if not run.probing and not self._admit(run):
                return
            yield row

    def _admit(self, run: PipelineRun) -> bool:
        timeout, stopped = config.get_callback_timeout(), run.stopped.is_set
        with self._changed:
            if not self._changed.wait_for(lambda: self._allowed > 0 or stopped(), timeout):
                logging.getLogger("aioloader").warning(
                    "No sync_update(%r) came in %d s, so rows no longer wait.", self.name, timeout
                )
                self._allowed = float("inf")
            if stopped():
                return False
            self._allowed -= 1
            return True

    def describe(self) -> dict[str, Any]:
        return {"op_type": "SyncWait", "condition_name": self.name, "num_batch": self.batches}


def sync_waits(node: PipelineNode, rows: int = 1) -> Iterator[tuple[SyncWait, int]]:
    """Yield each ``sync_wait`` below ``node``, with how many of its rows make one batch there."""
    if isinstance(node, SyncWait):
        yield node, rows
    if isinstance(node, Batch) and isinstance(node.batch_size, int):
        rows *= node.batch_size
    for child in node.children:
        yield from sync_waits(child, rows)


@dataclass(frozen=True)
class CallbackParam:
    """The position that a callback is given. Each number counts from 1."""

    cur_epoch_num: int
    cur_step_num_in_epoch: int
    cur_step_num: int


class Callbacks(PipelineNode):
    """Calls the ``ds_*`` methods of ``map(callbacks=)`` around each row of the map below."""

    def __init__(self, child: PipelineNode, callbacks: Sequence[Any]) -> None:
        super().__init__(child)
        events = ("ds_begin", "ds_epoch_begin", "ds_epoch_end", "ds_step_begin", "ds_step_end")
        for callback in callbacks:
            if not any(hasattr(callback, event) for event in events):
                raise TypeError(f"A callback needs one of the methods {', '.join(events)}.")
        self._callbacks = callbacks

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        if run.probing:
            yield from self.children[0].passes(run)
        self._fire("ds_begin", CallbackParam(0, 0, 0))
        size = self.size()
        for number, rows in enumerate(self.children[0].passes(run)):
            yield self._watched(rows, number, size)

    def _watched(self, rows: Iterator[Row], number: int, size: int) -> Rows:
        progress = CallbackParam(number + 1, 0, number * size)
        self._fire("ds_epoch_begin", progress)
        for step in itertools.count(1) if self.endless() else range(1, size + 1):
            progress = CallbackParam(number + 1, step, number * size + step)
            self._fire("ds_step_begin", progress)
            if (row := next(rows, None)) is None:
                break
            self._fire("ds_step_end", progress)
            yield row
        yield from rows
        self._fire("ds_epoch_end", progress)

    def _fire(self, event: str, progress: CallbackParam) -> None:
        for callback in self._callbacks:
            every = getattr(callback, "step_size", 1) if "step" in event else 1
            if hasattr(callback, event) and (progress.cur_step_num_in_epoch - 1) % every == 0:
                _checks.call(event, getattr(callback, event), progress)

    def to_json(self) -> dict[str, Any]:
        return self.children[0].to_json()
