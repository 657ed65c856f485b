"""Process-wide settings, as in ``mindspore.dataset.config``.

The settings from ``set_numa_enable`` on tune MindSpore's own engine. They are checked and kept, and
affect only the datasets that come from MindSpore. Names that are not here come from it too.
"""

import os
import random
import sys
from typing import Any

import numpy as np

from aioloader.mindspore import _checks
from aioloader.mindspore._forwarding import forwarded, last_setting, record_setting

__all__ = [
    "get_auto_num_workers",
    "get_auto_offload",
    "get_autotune_interval",
    "get_callback_timeout",
    "get_enable_autotune",
    "get_enable_shared_mem",
    "get_enable_watchdog",
    "get_fast_recovery",
    "get_monitor_sampling_interval",
    "get_multiprocessing_start_method",
    "get_multiprocessing_timeout_interval",
    "get_num_parallel_workers",
    "get_numa_enable",
    "get_prefetch_size",
    "get_seed",
    "set_auto_num_workers",
    "set_auto_offload",
    "set_autotune_interval",
    "set_callback_timeout",
    "set_enable_autotune",
    "set_enable_shared_mem",
    "set_enable_watchdog",
    "set_fast_recovery",
    "set_monitor_sampling_interval",
    "set_multiprocessing_start_method",
    "set_multiprocessing_timeout_interval",
    "set_num_parallel_workers",
    "set_numa_enable",
    "set_prefetch_size",
    "set_seed",
    "set_sending_batches",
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
    record_setting(set_seed, seed)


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
    record_setting(set_num_parallel_workers, num)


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
    record_setting(set_prefetch_size, size)


def get_prefetch_size() -> int:
    return _prefetch_size


def set_callback_timeout(timeout: int) -> None:
    """Set how many seconds ``sync_wait`` waits for a ``sync_update`` before it gives up."""
    global _callback_timeout
    _callback_timeout = _checks.integer("timeout", timeout, 1)
    record_setting(set_callback_timeout, timeout)


def get_callback_timeout() -> int:
    return _callback_timeout


def set_multiprocessing_start_method(start_method: str = "fork") -> None:
    """Set whether the worker processes of maps are forks (``"fork"``) or new interpreters."""
    global _start_method
    _checks.typed("start_method", start_method, str)
    if start_method not in ("fork", "spawn"):
        raise ValueError(f'start_method must be "fork" or "spawn", not {start_method!r}.')
    _start_method = start_method
    record_setting(set_multiprocessing_start_method, start_method)


def get_multiprocessing_start_method() -> str:
    return _start_method


def set_numa_enable(numa_enable: bool) -> None:
    record_setting(set_numa_enable, _checks.flag("numa_enable", numa_enable))


def get_numa_enable() -> bool:
    return last_setting(set_numa_enable, False)


def set_enable_shared_mem(enable: bool) -> None:
    record_setting(set_enable_shared_mem, _checks.flag("enable", enable))


def get_enable_shared_mem() -> bool:
    return last_setting(set_enable_shared_mem, True)


def set_enable_autotune(enable: bool, filepath_prefix: str | None = None) -> None:
    _checks.typed("enable", enable, bool)
    _checks.optional("filepath_prefix", filepath_prefix, str)
    record_setting(set_enable_autotune, enable, filepath_prefix)


def get_enable_autotune() -> bool:
    return last_setting(set_enable_autotune, False)


def set_autotune_interval(interval: int) -> None:
    record_setting(set_autotune_interval, _checks.integer("interval", interval, 0))


def get_autotune_interval() -> int:
    return last_setting(set_autotune_interval, 0)


def set_auto_num_workers(enable: bool) -> None:
    record_setting(set_auto_num_workers, _checks.flag("enable", enable))


def get_auto_num_workers() -> bool:
    return last_setting(set_auto_num_workers, False)


def set_auto_offload(offload: bool) -> None:
    record_setting(set_auto_offload, _checks.flag("offload", offload))


def get_auto_offload() -> bool:
    return last_setting(set_auto_offload, False)


def set_enable_watchdog(enable: bool) -> None:
    record_setting(set_enable_watchdog, _checks.flag("enable", enable))


def get_enable_watchdog() -> bool:
    return last_setting(set_enable_watchdog, True)


def set_fast_recovery(fast_recovery: bool) -> None:
    record_setting(set_fast_recovery, _checks.flag("fast_recovery", fast_recovery))


def get_fast_recovery() -> bool:
    return last_setting(set_fast_recovery, True)


def set_monitor_sampling_interval(interval: int) -> None:
    record_setting(set_monitor_sampling_interval, _checks.integer("interval", interval, 1))


def get_monitor_sampling_interval() -> int:
    return last_setting(set_monitor_sampling_interval, 1000)


def set_multiprocessing_timeout_interval(interval: int) -> None:
    record_setting(set_multiprocessing_timeout_interval, _checks.integer("interval", interval, 1))


def get_multiprocessing_timeout_interval() -> int:
    return last_setting(set_multiprocessing_timeout_interval, 300)


def set_sending_batches(batch_num: int) -> None:
    record_setting(set_sending_batches, _checks.integer("batch_num", batch_num, 0))


def __getattr__(name: str) -> Any:
    return forwarded(__name__, name, ["mindspore.dataset.core.config"])
