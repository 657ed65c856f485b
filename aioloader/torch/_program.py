"""What a worker does, in the order in which torch's does it."""

import functools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy.random
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, default_collate
from torch.utils.data._utils import worker as torch_worker

from aioloader._base.arrays import Allocate
from aioloader._base.progress import Progress
from aioloader._base.worker_info import WorkerInfo, set_worker_info
from aioloader._pipeline.tasks import Task
from aioloader.torch._script import rerun
from aioloader.torch._tensors import Stacker


class Exhausted:
    """In place of a batch: this worker's copy of an ``IterableDataset`` has ended."""


@dataclass
class BatchReader:
    """The part of a loader that turns an index into a batch."""

    dataset: Any
    batched: bool
    collate_fn: Callable[[Any], Any]
    drop_last: bool

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> Self:
        return cls(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)

    @property
    def streams(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @functools.cached_property
    def stacks_early(self) -> bool:
        """Whether a batch is nothing but ``default_collate`` of one ``[]`` for each index."""
        in_bulk = getattr(self.dataset, "__getitems__", None)
        return self.batched and self.collate_fn is default_collate and not (self.streams or in_bulk)

    def fetcher(self, stack: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Begin an epoch, with ``stack`` in place of ``default_collate``."""
        kind = _DatasetKind.Iterable if self.streams else _DatasetKind.Map
        collate = stack if self.collate_fn is default_collate else self.collate_fn
        create: Any = _DatasetKind.create_fetcher
        fetcher = create(kind, self.dataset, self.batched, collate, self.drop_last)
        fetch: Callable[[Any], Any] = fetcher.fetch
        return fetch


class WorkerResult(NamedTuple):
    """A batch, with the epoch and number of its task and the worker that built it."""

    epoch: int
    number: int
    worker_id: int
    batch: Any
    """It may be an error, since torch lets iteration go on after one, or ``Exhausted``."""


@dataclass
class TorchProgram:
    """The ``Program`` of a torch loader. A task has the sampler's index in ``prefetched[0]``."""

    reader: BatchReader
    worker_init_fn: Callable[[int], object] | None
    base_seed: int
    script: dict[str, str] = field(default_factory=dict)
    """The script whose top level each worker runs first, if any."""

    @functools.cached_property
    def _stacker(self) -> Stacker:
        return Stacker(in_worker=True)

    @property
    def reducers(self) -> Mapping[type, Callable[[Any], Any]]:
        return {torch.Tensor: self._stacker.reduce}

    def prepare(self) -> None:
        self._stacker.install()

    def start(self, worker: int, workers: int) -> None:
        rerun(self.script)  # Not in the template: it may start CUDA, which no fork survives.
        torch.set_num_threads(1)
        seed, dataset = _seed(self.base_seed, worker), self.reader.dataset
        torch_worker._worker_info = torch_worker.WorkerInfo(worker, workers, seed, dataset)
        set_worker_info(WorkerInfo(worker, workers, seed, dataset))
        self._worker = worker
        self._epoch: int | None = None
        self._failure: ExceptionWrapper | None = None
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        except Exception:
            self._failure = self._caught()

    def run_together(self, tasks: object, allocate: Allocate) -> list[Any]:
        return []

    def run(self, task: Task, allocate: Allocate, progress: Progress) -> WorkerResult:
        self._allocate = allocate
        return WorkerResult(task.epoch, task.number, self._worker, self._build(task))

    def _build(self, task: Task) -> Any:
        assert task.prefetched is not None
        index = task.prefetched[0]
        if self._failure is not None:
            return self._failure
        try:
            if task.epoch != self._epoch:
                self._fetch = self.reader.fetcher(self._stack)
                self._epoch, self._ended = task.epoch, False
            if self.reader.stacks_early and isinstance(index, list):
                return self._stacker.read(self._allocate, self.reader.dataset, index)
            return Exhausted if self._ended else self._fetch(index)
        except Exception as error:
            self._ended = self.reader.streams and isinstance(error, StopIteration)
            return Exhausted if self._ended else self._caught()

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
