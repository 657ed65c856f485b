"""One batch on its way through the pipeline: as it is planned, sent to a worker, and built."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.work import Progress
from aioloader._collate.tree import copied
from aioloader._data.cursor import Skip
from aioloader._data.keys import Keys, joined, key_at
from aioloader._data.node import Node
from aioloader._order import State
from aioloader._workers import Failure


class Task(NamedTuple):
    """All that a worker needs to build one batch. The batch is a pure function of it."""

    keys: Keys
    epoch: int
    number: int
    """Names the batch within its epoch and rank, also after a resume."""
    pads: int = 0
    """How many copies of ``padded_sample`` follow the samples."""
    draws: Indices | Sequence[int] | None = None
    """For each key, a number that tells apart the times that a sampler drew it."""
    prefetched: Sequence[Any] | None = None
    """For each key, the value that a coroutine or a stream gave."""
    omit: Mapping[int, str] | None = None
    """The positions that are already known to fail, and the reasons."""
    one_by_one: bool = False
    """Whether to read nothing in bulk, so that a crash points at one sample."""
    block: "Callable[[Node, Task, Progress], Any] | None" = None
    """Work on a block of data, which the worker does in place of building a batch."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The loader pickles thousands of tasks a second, and most are nothing but indices.
        simple = self.draws is None and self.prefetched is None and self.is_plain()
        if simple and isinstance(self.keys, np.ndarray):
            return _simple_task, (self.keys.tobytes(), self.epoch, self.number)
        return Task, tuple(self)

    def sample_at(self, position: int) -> tuple[Any, Any]:
        """Return the key at a position, and the value that came with the task for it, if any."""
        return key_at(self.keys, position), self.prefetched[position] if self.prefetched else None

    def is_plain(self) -> bool:
        """Tell whether the result is a batch of exactly these keys, read in any way."""
        return not (self.pads or self.omit or self.one_by_one or self.block)

    def picked(self, positions: Sequence[int]) -> "Task":
        """Return a task of the samples at these positions, of which some may repeat."""
        keys, draws, values = self.keys, self.draws, self.prefetched
        return Task(
            [keys[at] for at in positions] if isinstance(keys, list) else keys[list(positions)],
            self.epoch,
            self.number,
            draws=None if draws is None else [draws[at] for at in positions],
            prefetched=None if values is None else [copied(values[at]) for at in positions],
        )

    def omitting(self, reasons: Mapping[int, str]) -> "Task":
        return self._replace(omit={**(self.omit or {}), **reasons})


def _simple_task(keys: bytes, epoch: int, number: int) -> Task:
    return Task(np.frombuffer(keys, np.int64), epoch, number)


@dataclass(slots=True)
class TaskRange(Sequence[Task]):
    """Consecutive plain tasks of one size, kept end to end. Each is made only if it is asked for.

    Making and pickling a task costs more than gathering a small batch does.
    """

    whole: Task
    """Has the keys, draws and values of them all."""
    size: int
    numbers: range

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskRange, (self.whole, self.size, self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, at: Any) -> Any:
        places = range(len(self.numbers))[at]
        if type(places) is int:
            return self._joined(places, places + 1, self.numbers[at])
        return TaskRange(self._joined(places.start, places.stop, 0), self.size, self.numbers[at])

    def __iter__(self) -> Iterator[Task]:
        joined = self._joined
        return iter([joined(at, at + 1, number) for at, number in enumerate(self.numbers)])

    def _joined(self, first: int, stop: int, number: int) -> Task:
        whole, rows = self.whole, slice(first * self.size, stop * self.size)
        draws = None if whole.draws is None else whole.draws[rows]
        values = None if whole.prefetched is None else whole.prefetched[rows]
        return Task(whole.keys[rows], whole.epoch, number, 0, draws, values)


def joined_keys(tasks: Sequence[Task]) -> tuple[Keys, Sequence[int]]:
    """Return the keys of some tasks end to end, and where each task's begin and the last's end."""
    if isinstance(tasks, TaskRange):
        return tasks.whole.keys, range(0, len(tasks.whole.keys) + 1, tasks.size)
    keys = [task.keys for task in tasks]
    return joined(keys), list(itertools.accumulate(map(len, keys), initial=0))


class PlannedBatch(NamedTuple):
    """One planned batch: the task that builds it, and what the loader notes on delivering it."""

    task: Task
    state_after: Callable[[], State] | None = None
    """Returns the loader's state once this batch is delivered."""
    padding: int = 0
    """How many of its samples only even out the ranks or fill the batch."""
    worker_id: int | None = None
    """The worker that must build it, if not just any."""
    error: BaseException | None = None
    """Why it could not be fetched. The error is raised at this batch's turn."""
    skips: Sequence[Skip] = ()
    """The samples that the planner left out on its way through this batch."""
    sources: Mapping[str, int] | None = None
    """In a mix, how many of the rows each source gave."""
    on_delivered: Callable[[], object] | None = None
    """Is called on the consumer's thread when it is given this batch, or this batch's error."""
    inputs: Sequence[Any] | None = None
    """What a stream gave for each key, once coroutines' results have replaced it in the task."""
    size: int | None = None
    """How many samples were built, if failures made that other than the task says."""
    traces: Sequence[Any] | None = None
    """For each key, what ``Node.origins`` needs besides it, if anything."""

    def input_at(self, position: int) -> tuple[Any, Any]:
        """Return the key at a position, and the value that knows where it is stored, if any."""
        key, value = self.task.sample_at(position)
        return key, value if self.inputs is None else self.inputs[position]

    def failure(self) -> Failure | None:
        """Return what stands for the result if fetching has left nothing to build."""
        return None if self.error is None else Failure(self.error, self.task.omit)

    def padded_to(self, size: int) -> "PlannedBatch":
        """Return this batch with as many more copies of ``padded_sample`` as make it full."""
        task = self.task
        missing = size - len(task.keys) - task.pads
        if missing <= 0:
            return self
        task = task._replace(pads=task.pads + missing)
        return self._replace(task=task, padding=self.padding + missing)


@dataclass(slots=True)
class PlannedRange(Sequence[PlannedBatch]):
    """Consecutive full batches with no padding, no skipped sample and no error.

    Most of an epoch goes through the pipeline in this form, at the cost of one batch for each job.
    A ``PlannedBatch`` is made only for a state, a skip, an explanation or an error.
    """

    tasks: TaskRange
    state_at: Callable[[int], State]
    """Returns the loader's state, given one of the ``stops``."""
    stops: range
    traces: Sequence[Any] | None = None
    sources: Sequence[Sequence[str]] | None = None
    """In a mix, for each row, the names of the sources that it counts for."""
    on_delivered: Sequence[Callable[[], object]] | None = None

    def __len__(self) -> int:
        return len(self.stops)

    def __getitem__(self, at: Any) -> Any:
        places, size = range(len(self.stops))[at], self.tasks.size
        is_one = type(places) is int
        first, stop = (places, places + 1) if is_one else (places.start, places.stop)
        traces = self.traces and self.traces[first * size : stop * size]
        sources = self.sources and self.sources[first * size : stop * size]
        calls: Any = self.on_delivered[at] if self.on_delivered else None
        if not is_one:
            return PlannedRange(
                self.tasks[at], self.state_at, self.stops[at], traces, sources, calls
            )
        return PlannedBatch(
            self.tasks[at],
            functools.partial(self.state_at, self.stops[at]),
            sources=Counter(itertools.chain.from_iterable(sources)) if sources else None,
            on_delivered=calls,
            traces=traces,
        )


def tasks_of(batches: Sequence[PlannedBatch]) -> Sequence[Task]:
    return batches.tasks if isinstance(batches, PlannedRange) else [one.task for one in batches]


class Dropped:
    """The result of a step whose samples were all skipped. It only moves the state on."""


class BuiltBatch(NamedTuple):
    """A planned batch, with what the worker's program returned for its task."""

    planned: PlannedBatch
    result: Any
