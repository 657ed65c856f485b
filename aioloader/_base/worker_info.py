"""Which worker the current code runs in."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any
    """This worker's copy of the dataset, or ``None`` where samples are read in the parent."""


_current: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Return the ``id``, ``num_workers``, ``seed`` and ``dataset`` of this worker process.

    Outside the loader's own pool, return ``None``.
    """
    return _current


def set_worker_info(info: WorkerInfo) -> None:
    global _current
    _current = info
