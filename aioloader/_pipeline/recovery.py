"""Building a job to the end, whichever workers die on the way."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from aioloader._base.errors import WorkerError
from aioloader._base.progress import WHOLE_BATCH
from aioloader._datasets import Dataset
from aioloader._datasets.keys import key_at
from aioloader._datasets.reading import describe
from aioloader._pipeline.recipe import Task, reason_for
from aioloader._pipeline.settings import Settings
from aioloader._workers import Crew, Death, Failure, Reply

_DEATHS_TO_CONVICT = 3
"""One death may be the machine's doing, and so may two."""


class Recovery:
    """Retries one job's tasks, and finds the sample that kills or stalls its worker."""

    def __init__(self, tasks: Sequence[Task], dataset: Dataset, settings: Settings) -> None:
        self._open = dict(enumerate(tasks))
        self._failed: dict[int, Failure] = {}
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._dataset = dataset
        self._settings = settings

    async def run(
        self, crew: Crew, member: int | None, report: Callable[[Reply], None]
    ) -> list[Any]:
        """Return a result or a ``Failure`` for each task."""
        results: dict[int, Any] = {}
        retry = False
        while self._open:
            try:
                reply = await crew.run(list(self._open.values()), member=member, retry=retry)
            except Death as death:
                self._judge(death)
                retry = True
            except Exception as error:
                results = dict.fromkeys(self._open, Failure(error))
                break
            else:
                report(reply)
                if not self._failed:
                    return reply.results
                results = dict(zip(self._open, reply.results, strict=True))
                break
        return [result for _, result in sorted((results | self._failed).items())]

    def _judge(self, death: Death) -> None:
        if death.place is None:
            return
        number, position = list(self._open)[death.place.task], death.place.sample
        task = self._open[number]
        if not task.one_by_one and self._reads_in_bulk(position):
            position = WHOLE_BATCH
        self._deaths[number, position] += 1
        deaths = self._deaths[number, position]
        if position == WHOLE_BATCH and not task.one_by_one:
            # The first retry is an exact one, since reading singly may draw other random numbers.
            if death.timed_out or deaths > 1:
                self._open[number] = task._replace(one_by_one=True)
        elif death.timed_out or deaths >= _DEATHS_TO_CONVICT + 2 * (position == WHOLE_BATCH):
            error = self._verdict(death, task, position)
            if self._settings.skips and position != WHOLE_BATCH:
                self._open[number] = task.omitting({position: reason_for(error)})
            else:
                self._failed[number] = Failure(error)
                del self._open[number]

    def _reads_in_bulk(self, position: int) -> bool:
        """Tell whether several samples may have been in hand at this position."""
        parts = list(self._dataset._walk())
        bulk = any(part._reads_in_bulk for part in parts)
        return bulk and (position == 0 or any(len(part._parts) > 1 for part in parts))

    def _verdict(self, death: Death, task: Task, position: int) -> Exception:
        advice = "Mend it, or run with num_workers=0 to debug it."
        if position != WHOLE_BATCH:
            culprit = describe(self._dataset, key_at(task.keys, position))
            advice = 'Mend the sample, or pass on_error="skip".'
        elif len(task.keys):
            culprit = f"the batch that starts with {describe(self._dataset, key_at(task.keys, 0))}"
        else:
            culprit = "a batch"
        if death.timed_out:
            limit = self._settings.timeout
            return TimeoutError(f"Building {culprit} took more than timeout={limit} s. {advice}")
        return WorkerError(f"A worker {death.cause} each time that it built {culprit}. {advice}")
