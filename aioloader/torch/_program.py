"""The code that a torch loader's workers run. It seeds and reads in the same order as torch."""

import functools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy.random
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker as torch_worker

from aioloader._base.arrays import Allocate
from aioloader._base.work import Progress, WorkerInfo, set_worker_info
from aioloader._engine.tasks import Task
from aioloader.torch._fetcher import BatchDraws, BatchReader, Fetcher, Snapshot
from aioloader.torch._script import rerun
from aioloader.torch._tensors import Stacker


class Exhausted:
    """In place of a batch: this worker's copy of an ``IterableDataset`` has ended."""


class Opening(NamedTuple):
    """In place of an index: begin an epoch, and report the dataset's own state at its start."""

    restore: Snapshot | None


class WorkerResult(NamedTuple):
    """A batch, with the epoch and number of its task and the worker that built it."""

    epoch: int
    number: int
    worker_id: int
    batch: Any
    """It may be an error, since torch lets iteration go on after one, or ``Exhausted``."""
    snapshot: Snapshot | None
    """The dataset's own state after this batch, if it has one and one is due."""


@dataclass
class TorchProgram:
    """The ``Program`` of a torch loader.

    A task's ``prefetched`` holds the sampler's index, and the passes before it on these workers.
    """

    reader: BatchReader
    worker_init_fn: Callable[[int], object] | None
    base_seed: int
    snapshot_every: float
    """How many of its own batches a worker builds for each snapshot that it takes."""
    script: dict[str, str] = field(default_factory=dict)
    """The script whose top level each worker runs first, if any."""
    packs_late = False

    @functools.cached_property
    def _stacker(self) -> Stacker:
        return Stacker(in_worker=True)

    @property
    def reducers(self) -> Mapping[type, Callable[[Any], Any]]:
        return {torch.Tensor: self._stacker.reduce}

    def prepare(self) -> None:
        self._stacker.install()

    def start(self, worker: int, workers: int) -> None:
        rerun(self.script)  # Not in the fork server: it may start CUDA, which no fork survives.
        torch.set_num_threads(1)
        seed, dataset = _seed(self.base_seed, worker), self.reader.dataset
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=workers, seed=seed, dataset=dataset
        )
        set_worker_info(WorkerInfo(worker, workers, seed, dataset))
        self._worker = worker
        self._epoch: int | None = None
        self._until_snapshot = 0.0
        self._failure: ExceptionWrapper | None = None
        self._opening_failure: ExceptionWrapper | None = None
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        except Exception:
            self._failure = self._caught()

    def run_together(self, tasks: object, allocate: Allocate) -> list[Any]:
        return []

    def run(self, task: Task, allocate: Allocate, progress: Progress) -> WorkerResult:
        assert task.prefetched is not None
        self._allocate, (index, reuses) = allocate, task.prefetched
        if isinstance(index, Opening):
            batch, snapshot = None, self._open(task.epoch, index.restore)
        else:
            with BatchDraws(self.base_seed, reuses, task.number):
                batch = self._build(task.epoch, index)
            snapshot = self._snapshot_after(batch)
        return WorkerResult(task.epoch, task.number, self._worker, batch, snapshot)

    def _open(self, epoch: int, restore: Snapshot | None) -> Snapshot | None:
        self._opening_failure = None
        if self._failure is not None:
            return None
        try:
            self._fetcher, self._epoch = Fetcher(self.reader, self._stack, restore), epoch
        except Exception:
            # As in torch, the error takes the place of this worker's first batch. A copy that
            # could not be restored must never go on from some other position.
            self._opening_failure = self._caught()
            self._failure = self._opening_failure if restore else None
            return None
        self._until_snapshot = 0 if restore and restore.replay else self.snapshot_every
        return self._fetcher.snapshot()

    def _build(self, epoch: int, index: Any) -> Any:
        if (failure := self._failure or self._opening_failure) is not None:
            self._opening_failure = None
            return failure
        try:
            if epoch != self._epoch:
                self._fetcher, self._epoch = Fetcher(self.reader, self._stack), epoch
            if self.reader.stacks_early and isinstance(index, list):
                return self._stacker.read(self._allocate, self.reader.dataset, index)
            return Exhausted if self._fetcher.exhausted else self._fetcher.fetch(index)
        except Exception as error:
            ended = self.reader.streams and isinstance(error, StopIteration)
            return Exhausted if ended else self._caught()

    def _snapshot_after(self, batch: Any) -> Snapshot | None:
        if isinstance(batch, ExceptionWrapper):
            self._until_snapshot = 0  # A replay must not meet this error again.
        elif self._epoch is not None and self._fetcher.is_stateful:
            self._until_snapshot -= 1
            if self._until_snapshot <= 0 or batch is Exhausted:
                self._until_snapshot = self.snapshot_every
                return self._fetcher.snapshot()
        return None

    def _stack(self, samples: Any) -> Any:
        return self._stacker.collate(self._allocate, samples)

    def _caught(self) -> ExceptionWrapper:
        return caught(f"in DataLoader worker process {self._worker}")


def caught(where: str) -> ExceptionWrapper:
    """Return the error that is being handled, in the form that torch raises again."""
    return ExceptionWrapper(where=where)  # type: ignore[no-untyped-call]


def _seed(base_seed: int, worker: int) -> int:
    seed = base_seed + worker
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    numpy.random.seed(numpy.random.SeedSequence(entropy).generate_state(4))
    return seed
