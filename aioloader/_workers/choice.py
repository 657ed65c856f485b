"""Which crew serves a loader. Each is imported on use: the pool's modules are for Linux."""

from concurrent.futures import Executor

from aioloader._base.deferred import preload
from aioloader._workers.backend import Backend
from aioloader._workers.platform import default_size, pool_can_run, warn_of_fallback
from aioloader._workers.thread import ThreadBackend

if pool_can_run():
    preload("aioloader._workers.pool.process_pool", "aioloader._workers.pool.forked")


def choose_backend(
    workers: int | None, executor: Executor | None, timeout: float | None, *, forks: bool = False
) -> Backend:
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
    from aioloader._workers.pool.launch import FreshLauncher
    from aioloader._workers.pool.process_pool import Pool

    return Pool(size, FreshLauncher(), timeout=timeout)
