"""How a batch is built: a pure function of its task, run by whichever worker is free."""

import importlib
import itertools
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.errors import DataError, StorageFailure
from aioloader._base.progress import Progress
from aioloader._base.worker_info import WorkerInfo, set_worker_info
from aioloader._datasets import Collator, Dataset, default_collate, unwrap, users_objects
from aioloader._datasets.dataset import Supplied
from aioloader._datasets.keys import Keys, key_at
from aioloader._datasets.reading import blame, describe, read_samples
from aioloader._datasets.scope import Scope
from aioloader._datasets.stacking import EarlyStacks
from aioloader._order import mix
from aioloader._pipeline.settings import Settings
from aioloader._pipeline.splitting import split

_GATHERED_TOGETHER = 8


class Task(NamedTuple):
    """All that decides what one batch holds."""

    keys: Keys
    epoch: int
    number: int
    """Names the batch within its epoch and rank, also after a resume."""
    pads: int = 0
    """How many copies of ``padded_sample`` follow the samples."""
    draws: Indices | Sequence[int] | None = None
    supplied: Sequence[Any] | None = None
    omit: Mapping[int, str] | None = None
    """Positions that are already known to fail, and why."""
    one_by_one: bool = False
    """Read nothing in bulk, so that a crash points at one sample."""

    def __reduce__(self) -> tuple[Any, ...]:
        usual = self.draws is None and self.supplied is None and self.is_plain()
        if usual and isinstance(self.keys, np.ndarray):  # The parent pickles thousands a second.
            return _usual_task, (self.keys.tobytes(), self.epoch, self.number)
        return Task, tuple(self)

    def is_plain(self) -> bool:
        return not (self.pads or self.omit or self.one_by_one)

    def omitting(self, reasons: Mapping[int, str]) -> "Task":
        return self._replace(omit={**(self.omit or {}), **reasons})


def _usual_task(keys: bytes, epoch: int, number: int) -> Task:
    return Task(np.frombuffer(keys, np.int64), epoch, number)


Skip = tuple[Any, str]
"""The key of a sample that was left out, and why."""


def reason_for(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def forward_epoch(dataset: Dataset, epoch: int) -> bool:
    """Call ``set_epoch`` on the users' objects that have one, and tell whether any does."""
    listeners = [one for one in users_objects(dataset) if hasattr(type(one), "set_epoch")]
    for listener in listeners:
        listener.set_epoch(epoch)
    return bool(listeners)


@dataclass
class Recipe:
    """The ``Program`` of a loader. A task's result is the batch and its ``Skip`` list."""

    dataset: Dataset
    settings: Settings
    collate_fn: Callable[[Any], Any] | None = None
    worker_init_fn: Callable[[int], object] | None = None
    reducers: Mapping[type, Callable[[Any], Any]] = field(default_factory=dict)
    _apart: bool = False
    """Whether this copy lives in another process than the loader."""
    _epoch: int | None = None

    def __post_init__(self) -> None:
        batched = self.settings.batch_size is not None
        self._collates = batched and self.collate_fn in (None, default_collate)
        self._gathers = self._splits = self._collates and self.dataset._gathers
        self._runs_users_code = not self._gathers or self.worker_init_fn is not None

    def prepare(self) -> None:
        self._apart = True
        if self._runs_users_code:
            importlib.import_module("numpy.random")

    def start(self, worker: int, workers: int) -> None:
        seed = mix(self.settings.seed, self.settings.rank, worker) >> 1
        elsewhere = any(isinstance(part, Supplied) for part in self.dataset._walk())
        dataset = None if elsewhere else unwrap(self.dataset)
        set_worker_info(WorkerInfo(worker, workers, seed, dataset))
        if self.worker_init_fn is not None:
            _seed_globals(seed)
            self.worker_init_fn(worker)

    def run_together(self, tasks: Sequence[Task], allocate: Allocate) -> list[Any]:
        """Gather several small batches in one go, since a gather's cost is mostly fixed."""
        if not (self._apart and self._splits):
            return []
        tasks = list(itertools.takewhile(Task.is_plain, tasks[:_GATHERED_TOGETHER]))
        if len(tasks) < 2 or not all(isinstance(task.keys, np.ndarray) for task in tasks):
            return []
        try:
            together = self.dataset._gather(np.concatenate([task.keys for task in tasks]), allocate)
        except Exception:
            together = None  # Each task will meet its own part of the error.
        batches = split(together, [len(task.keys) for task in tasks])
        self._splits = batches is not None
        return [(batch, ()) for batch in batches or ()]

    def run(self, task: Task, allocate: Allocate, progress: Progress) -> tuple[Any, Sequence[Skip]]:
        if self._apart and task.epoch != self._epoch:
            forward_epoch(self.dataset, task.epoch)
            self._epoch = task.epoch
        if self._gathers and task.is_plain():
            try:
                if (batch := self.dataset._gather(task.keys, allocate)) is not None:
                    return batch, ()
            except StorageFailure:
                raise
            except Exception:
                pass  # Reading row by row meets the same error, and names the sample.
        if self._apart and self._runs_users_code:
            _seed_globals(mix(self.settings.seed, task.epoch, self.settings.rank, task.number))
        stacks = EarlyStacks(allocate, len(task.keys)) if self._collates else None
        samples, reasons = self._read(task, progress, stacks)
        skips = [(key_at(task.keys, at), reasons[at]) for at in sorted(reasons)]
        return self._collate(samples, task, reasons, allocate, stacks), skips

    def _read(
        self, task: Task, progress: Progress, stacks: EarlyStacks | None
    ) -> tuple[list[Any], dict[int, str]]:
        """Return a task's samples and pads, and the reason for each position left out."""
        settings, reasons = self.settings, dict(task.omit or ())
        scope = Scope(settings.seed, task.epoch, task.draws, task.supplied, progress)
        samples, failures = read_samples(
            self.dataset,
            task.keys,
            scope,
            keep_going=settings.skips,
            omit=reasons,
            one_by_one=task.one_by_one,
            stacks=stacks,
        )
        for position, error in failures.items():
            if not settings.skips or isinstance(error, StorageFailure):
                raise blame(error, self.dataset, key_at(task.keys, position))
            reasons[position] = reason_for(error)
        if reasons and not samples:
            raise self._emptied(task, failures, reasons)
        samples += [settings.padded_sample] * task.pads
        return samples, reasons

    def _emptied(
        self, task: Task, failures: dict[int, Exception], reasons: dict[int, str]
    ) -> Exception:
        position = min(failures or reasons)
        error = failures.get(position) or DataError(reasons[position])
        blame(error, self.dataset, key_at(task.keys, position))
        error.add_note('Every sample of the batch failed, which on_error="skip" does not cover.')
        return error

    def _collate(
        self,
        samples: list[Any],
        task: Task,
        omitted: Mapping[int, str],
        allocate: Allocate,
        stacks: EarlyStacks | None,
    ) -> Any:
        def name(row: int) -> str:
            kept = [at for at in range(len(task.keys)) if at not in omitted]
            if row >= len(kept):
                return "padded_sample"
            return describe(self.dataset, key_at(task.keys, kept[row]))

        if self._collates:
            batch = Collator(allocate, name, stacks)(samples)
            return _as_gathered(batch, self.dataset._dtypes()) if self._gathers else batch
        value = samples[0] if self.settings.batch_size is None else samples
        try:
            return value if self.collate_fn is None else self.collate_fn(value)
        except Exception as error:
            error.add_note(f"Raised by collate_fn, on the batch that starts with {name(0)}.")
            raise


def _as_gathered(batch: Any, dtypes: Mapping[Any, np.dtype[Any]]) -> Any:
    """Give a batch with a pad or a skip the dtypes of its neighbours."""

    def cast(field: Any, column: Any) -> Any:
        known = isinstance(column, np.ndarray) and field in dtypes
        return column.astype(dtypes[field], copy=False) if known else column

    if type(batch) is dict:
        return {field: cast(field, column) for field, column in batch.items()}
    return tuple(itertools.starmap(cast, enumerate(batch))) if type(batch) is tuple else batch


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32))
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.manual_seed(seed)
