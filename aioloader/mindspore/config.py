"""Process-wide settings, as in ``mindspore.dataset.config``."""

import os
import random
import sys

import numpy as np

from aioloader.mindspore import _checks

__all__ = [
    "get_callback_timeout",
    "get_multiprocessing_start_method",
    "get_num_parallel_workers",
    "get_prefetch_size",
    "get_seed",
    "set_callback_timeout",
    "set_multiprocessing_start_method",
    "set_num_parallel_workers",
    "set_prefetch_size",
    "set_seed",
]

_DEFAULT_SEED = 5489

_seed: int | None = None
_workers: int | None = None
_prefetch_size = 16
_callback_timeout = 60
_start_method = "fork"


def set_seed(seed: int) -> None:
    """Make every order MindSpore's own for this seed, and seed ``random`` and ``numpy.random``."""
    global _seed
    _seed = _checks.integer("seed", seed, 0, 2**32 - 1)
    random.seed(seed)
    np.random.seed(seed)


def get_seed() -> int:
    """Return the seed, or 5489 if none is set."""
    seed = _chosen_seed()
    return _DEFAULT_SEED if seed is None else seed


def _chosen_seed() -> int | None:
    """Return our seed, else one that ``mindspore.set_seed`` was given, else ``None``."""
    if _seed is not None:
        return _seed
    theirs = sys.modules.get("mindspore.dataset.core.config")
    seed = theirs.get_seed() if theirs else _DEFAULT_SEED
    return None if seed == _DEFAULT_SEED else seed


def set_num_parallel_workers(num: int) -> None:
    """Set the default for ``num_parallel_workers``."""
    global _workers
    _workers = _checks.integer("num", num, 1)


def get_num_parallel_workers() -> int:
    """Return the default for ``num_parallel_workers``: at first the usable CPUs, up to 8."""
    if _workers is not None:
        return _workers
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(8, usable or 1)


def set_prefetch_size(size: int) -> None:
    """Set how many rows or batches an iterator keeps ready. Their size scales this too."""
    global _prefetch_size
    _prefetch_size = _checks.integer("size", size, 1)


def get_prefetch_size() -> int:
    return _prefetch_size


def set_callback_timeout(timeout: int) -> None:
    """Set how many seconds ``sync_wait`` waits for a ``sync_update`` before it gives up."""
    global _callback_timeout
    _callback_timeout = _checks.integer("timeout", timeout, 1)


def get_callback_timeout() -> int:
    return _callback_timeout


def set_multiprocessing_start_method(start_method: str = "fork") -> None:
    """Set whether the worker processes of maps are forks (``"fork"``) or new interpreters."""
    global _start_method
    _checks.typed("start_method", start_method, str)
    if start_method not in ("fork", "spawn"):
        raise ValueError(f'start_method must be "fork" or "spawn", not {start_method!r}.')
    _start_method = start_method


def get_multiprocessing_start_method() -> str:
    return _start_method
