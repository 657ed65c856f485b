"""Choosing a loader's backend. Each is imported on use, since the pool's modules need Linux."""

import importlib
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypeAlias, get_args

from aioloader._workers.backend import Backend
from aioloader._workers.platform import default_size, pool_can_run, warn_of_fallback
from aioloader._workers.thread import ThreadBackend

StartMethod: TypeAlias = Literal["fork", "spawn", "thread"]

if pool_can_run():
    # At their first use, these imports would stall the caller's running loop.
    importlib.import_module("aioloader._workers.inline_start")
    importlib.import_module("aioloader._workers.processes.forked")


def check_start_method(start_method: object, workers: int | None, executor: object = None) -> None:
    if start_method is None:
        return
    if start_method not in get_args(StartMethod):
        raise ValueError(
            f'start_method must be "fork", "spawn", "thread" or None, not {start_method!r}.'
        )
    # An executor gets what is pickled, so "spawn" says no more than is true of it.
    if executor is not None and start_method != "spawn":
        raise ValueError("start_method is for our own pool. An executor starts its own workers.")
    if start_method == "fork" and workers != 0 and not pool_can_run():
        raise ValueError(
            'start_method="fork" needs the shared-memory pool, which runs only on Linux with '
            "memfd_create. Leave it out, or pass num_workers=0."
        )


def choose_backend(
    workers: int | None,
    executor: Executor | None,
    timeout: float | None,
    *,
    start_method: StartMethod | None = None,
    start_inline: Callable[[Any], bool] | None = None,
) -> Backend:
    """Return a backend that has not started yet. Call it on the consumer's thread.

    ``start_inline`` is given where no code of the user's runs, and picks the tasks that a thread
    may build while the pool starts. It is ignored under a ``timeout``, since a thread cannot be
    killed. Nothing of the script's matters to such workers, so by default they are not forked:
    that spares the caller a pause, and the memory of a copy that would outlive many passes.
    """
    if executor is not None:
        from aioloader._workers.executor import ExecutorBackend

        return ExecutorBackend(executor, workers, timeout=timeout)
    if workers == 0:
        return ThreadBackend(timeout=timeout)
    size = workers or default_size()
    if start_method != "thread" and not pool_can_run():
        warn_of_fallback()
        start_method = start_method or "thread"
    if start_method == "thread":
        return ThreadBackend(size, timeout=timeout)
    if not pool_can_run():
        from aioloader._workers.pipe_pool import PipePool

        return PipePool(size, timeout=timeout)
    if start_method == "fork" or (start_method is None and start_inline is None):
        from aioloader._workers.processes.forked import ForkedPool

        return ForkedPool(size, timeout=timeout)
    from aioloader._workers.inline_start import InlineStartPool
    from aioloader._workers.processes.launch import FreshLauncher
    from aioloader._workers.processes.process_pool import Pool

    pool = Pool(size, FreshLauncher(), timeout=timeout)
    return InlineStartPool(pool, start_inline) if start_inline and timeout is None else pool
