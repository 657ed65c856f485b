"""Which worker the current code runs in."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any
    """This worker's copy of the dataset, or ``None`` where samples are read in the parent."""


_of_process: WorkerInfo | None = None
_of_thread: ContextVar[WorkerInfo | None] = ContextVar("aioloader.worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Return the ``id``, ``num_workers``, ``seed`` and ``dataset`` of this worker.

    Outside the loader's own workers, return ``None``.
    """
    return _of_thread.get() or _of_process


def set_worker_info(info: WorkerInfo, *, whole_process: bool = True) -> None:
    global _of_process
    if whole_process:
        _of_process = info
    _of_thread.set(None if whole_process else info)
