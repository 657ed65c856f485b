"""Which crew serves a loader. Each is imported on use: the pool's modules are for Linux."""

from concurrent.futures import Executor

from aioloader._base.deferred import preload
from aioloader._workers.crew import Crew
from aioloader._workers.platform import default_size, pool_can_run, warn_of_fallback
from aioloader._workers.thread import ThreadCrew

if pool_can_run():
    preload("aioloader._workers.pool", "aioloader._workers.forked")


def choose_crew(
    workers: int | None, executor: Executor | None, timeout: float | None, *, forks: bool = False
) -> Crew:
    if executor is not None:
        from aioloader._workers.executor import ExecutorCrew

        return ExecutorCrew(executor, workers, timeout=timeout)
    if workers == 0:
        return ThreadCrew(timeout=timeout)
    size = workers or default_size()
    if not pool_can_run():
        from aioloader._workers.portable import PortableCrew

        warn_of_fallback()
        return PortableCrew(size, timeout=timeout)
    if forks:
        from aioloader._workers.forked import ForkedCrew

        return ForkedCrew(size, timeout=timeout)
    from aioloader._workers.launch import FreshLauncher
    from aioloader._workers.pool import Pool

    return Pool(size, FreshLauncher(), timeout=timeout)
