"""Running a job to its end, whichever workers die on the way."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aioloader._base.errors import WorkerError
from aioloader._base.work import WHOLE_BATCH
from aioloader._data.keys import key_at
from aioloader._data.node import Traits
from aioloader._data.reading import reason_for
from aioloader._engine.tasks import Task
from aioloader._workers import Backend, Failure, JobResult, WorkerLost

_DEATHS_TO_BLAME = 3
"""A sample is blamed once this many workers have died on it. Fewer may be the machine's doing."""


@dataclass(frozen=True)
class RetryPolicy:
    """Says how to name a sample that kills or stalls its worker, and what to do about it."""

    describe: Callable[[Any], str] = "sample {!r}".format
    traits: Traits = field(default_factory=Traits)
    timeout: float | None = None
    skips: bool = False
    advice: str = 'Mend the sample, or pass on_error="skip".'

    def may_hold_several(self, position: int) -> bool:
        """Tell whether a worker at this position may have been reading several samples."""
        return self.traits.reads_in_bulk and (position == 0 or self.traits.is_concatenated)


class Recovery:
    """Runs one job's tasks again after each lost worker, until it has results or a culprit."""

    def __init__(self, tasks: Sequence[Task], policy: RetryPolicy) -> None:
        self._tasks = tasks
        self._unfinished: dict[int, Task] = {}
        self._failed: dict[int, Failure] = {}
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._policy = policy

    async def run(
        self, backend: Backend, worker_id: int | None, report: Callable[[JobResult], None]
    ) -> list[Any]:
        """Return a result or a ``Failure`` for each task."""
        try:
            job = await backend.run(self._tasks, worker_id=worker_id, retry=False)
        except WorkerLost as lost:
            self._unfinished = dict(enumerate(self._tasks))
            self._count_loss(lost)
        except Exception as error:
            return [Failure(error)] * len(self._tasks)
        else:
            report(job)
            return job.results
        results = await self._retry(backend, worker_id, report)
        return [result for _, result in sorted((results | self._failed).items())]

    async def _retry(
        self, backend: Backend, worker_id: int | None, report: Callable[[JobResult], None]
    ) -> dict[int, Any]:
        while self._unfinished:
            tasks = list(self._unfinished.values())
            try:
                job = await backend.run(tasks, worker_id=worker_id, retry=True)
            except WorkerLost as lost:
                self._count_loss(lost)
            except Exception as error:
                return dict.fromkeys(self._unfinished, Failure(error))
            else:
                report(job)
                return dict(zip(self._unfinished, job.results, strict=True))
        return {}

    def _count_loss(self, lost: WorkerLost) -> None:
        if lost.place is None:
            return
        number, position = list(self._unfinished)[lost.place.task], lost.place.sample
        task = self._unfinished[number]
        if not task.one_by_one and self._policy.may_hold_several(position):
            position = WHOLE_BATCH
        self._deaths[number, position] += 1
        deaths = self._deaths[number, position]
        if position == WHOLE_BATCH and not task.one_by_one:
            # The first retry is an exact one, since reading singly may draw other random numbers.
            if lost.timed_out or deaths > 1:
                self._unfinished[number] = task._replace(one_by_one=True)
        elif lost.timed_out or deaths >= _DEATHS_TO_BLAME + 2 * (position == WHOLE_BATCH):
            error = self._error_for(lost, task, position)
            if self._policy.skips and position != WHOLE_BATCH:
                self._unfinished[number] = task.omitting({position: reason_for(error)})
            else:
                self._failed[number] = Failure(error)
                del self._unfinished[number]

    def _error_for(self, lost: WorkerLost, task: Task, position: int) -> Exception:
        describe, advice = self._policy.describe, "Mend it, or run with num_workers=0 to debug it."
        if position != WHOLE_BATCH:
            culprit = describe(key_at(task.keys, position))
            advice = self._policy.advice
        elif len(task.keys):
            culprit = f"the batch that starts with {describe(key_at(task.keys, 0))}"
        else:
            culprit = "a batch"
        if lost.timed_out:
            limit = self._policy.timeout
            return TimeoutError(f"Building {culprit} took more than timeout={limit} s. {advice}")
        return WorkerError(f"A worker {lost.cause} each time that it built {culprit}. {advice}")
