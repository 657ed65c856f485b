"""Choosing a loader's backend. Each is imported on use, since the pool's modules need Linux."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from aioloader._base.deferred import preload
from aioloader._workers.backend import Backend
from aioloader._workers.platform import default_size, pool_can_run, warn_of_fallback
from aioloader._workers.thread import ThreadBackend

if pool_can_run():
    preload("aioloader._workers.inline_start", "aioloader._workers.pool.forked")


def choose_backend(
    workers: int | None,
    executor: Executor | None,
    timeout: float | None,
    *,
    forks: bool = False,
    start_inline: Callable[[Any], bool] | None = None,
) -> Backend:
    """Return a backend that has not started yet.

    ``start_inline`` picks the tasks that a thread may build while the pool starts. It is ignored
    under a ``timeout``, since a thread cannot be killed.
    """
    if executor is not None:
        from aioloader._workers.executor import ExecutorBackend

        return ExecutorBackend(executor, workers, timeout=timeout)
    if workers == 0:
        return ThreadBackend(timeout=timeout)
    size = workers or default_size()
    if not pool_can_run():
        from aioloader._workers.pipe_pool import PipePool

        warn_of_fallback()
        return PipePool(size, timeout=timeout)
    if forks:
        from aioloader._workers.pool.forked import ForkedPool

        return ForkedPool(size, timeout=timeout)
    from aioloader._workers.inline_start import InlineStartPool
    from aioloader._workers.pool.launch import FreshLauncher
    from aioloader._workers.pool.process_pool import Pool

    pool = Pool(size, FreshLauncher(), timeout=timeout)
    return InlineStartPool(pool, start_inline) if start_inline and timeout is None else pool
