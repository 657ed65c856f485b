"""Awaiting a dataset's coroutines for some tasks, which then carry the results to a worker."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from aioloader._base.errors import StorageFailure
from aioloader._base.tasks import task_group
from aioloader._datasets import Dataset
from aioloader._datasets.awaiting import Awaiter, Failed
from aioloader._datasets.keys import joined, key_at
from aioloader._datasets.reading import blame
from aioloader._datasets.scope import Scope
from aioloader._pipeline.recipe import Task, reason_for
from aioloader._pipeline.settings import Settings
from aioloader._workers import Failure


@dataclass
class Supplier:
    dataset: Dataset
    settings: Settings
    awaiter: Awaiter

    async def supply(self, tasks: Sequence[Task]) -> list[Task | Failure]:
        """Return each task with its samples, or with the error that its batch is to raise."""
        # A trip to the caller's loop costs more than a small batch, so the tasks share one.
        # A __getitems__ is promised one batch a call.
        if len(tasks) > 1 and not any(part._reads_in_bulk for part in self.dataset._walk()):
            try:
                return await self._together(tasks)
            except RuntimeError as error:  # The caller's loop has cancelled the reads, or closed.
                return [Failure(error)] * len(tasks)
            except Exception:
                pass  # Alone, the task with a bad key meets it again.
        results: dict[int, Task | Failure] = {}

        async def alone(at: int) -> None:
            try:
                results[at] = await self._alone(tasks[at])
            except Exception as error:
                results[at] = Failure(error)

        async with task_group() as group:
            for at in range(len(tasks)):
                group.start_soon(alone, at)
        return [results[at] for at in range(len(tasks))]

    async def _alone(self, task: Task) -> Task | Failure:
        try:
            return (await self._together([task]))[0]
        except (StorageFailure, RuntimeError):
            raise
        except Exception:
            pass  # A combinator refuses a whole batch for one bad key, so ask for each by itself.
        scope = Scope(self.settings.seed, task.epoch, task.draws, task.supplied)
        values: list[Any] = []
        for row in range(len(task.keys)):
            keys = task.keys[row : row + 1]
            try:
                values += await self.dataset._supply(keys, scope.part([row]), self.awaiter)
            except RuntimeError:
                raise
            except Exception as error:
                values.append(Failed(error))
        return self._given(task, values)

    async def _together(self, tasks: Sequence[Task]) -> list[Task | Failure]:
        draws = _chained([task.draws for task in tasks])
        supplied = _chained([task.supplied for task in tasks])
        scope = Scope(self.settings.seed, tasks[0].epoch, draws, supplied)
        keys = joined([task.keys for task in tasks])
        values = iter(await self.dataset._supply(keys, scope, self.awaiter))
        return [self._given(task, list(itertools.islice(values, len(task.keys)))) for task in tasks]

    def _given(self, task: Task, values: list[Any]) -> Task | Failure:
        errors = {row: one.error for row, one in enumerate(values) if isinstance(one, Failed)}
        skips = self.settings.skips and len(errors) < len(values)
        for row, error in errors.items():
            if not skips or isinstance(error, StorageFailure):
                return Failure(blame(error, self.dataset, key_at(task.keys, row)))
            values[row] = None
        task = task.omitting({row: reason_for(error) for row, error in errors.items()})
        return task._replace(supplied=values)


def _chained(parts: Sequence[Iterable[Any] | None]) -> list[Any] | None:
    """The tasks of one pass all have such a field, or none does."""
    present = [part for part in parts if part is not None]
    return list(itertools.chain.from_iterable(present)) if present else None
