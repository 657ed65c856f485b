"""Awaiting a dataset's coroutines for some batches, whose tasks then carry the results."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aioloader._base.context import io_context
from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import StorageFailure, log_fallback
from aioloader._base.waiting import task_group
from aioloader._data.keys import BatchContext, Keys, SampleContext, joined
from aioloader._data.node import Node
from aioloader._data.reading import blame, is_final, reason_for
from aioloader._engine.settings import Settings
from aioloader._engine.tasks import PlannedBatch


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
