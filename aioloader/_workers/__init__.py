"""Crews that run a program's tasks: our process pool, a thread, or an executor.

They run callables, and know no dataset.
"""

from aioloader._workers.backend import Backend, Failure, JobResult, Program, WorkerLost
from aioloader._workers.platform import default_size, pool_can_run

__all__ = [
    "Backend",
    "Failure",
    "JobResult",
    "Program",
    "WorkerLost",
    "default_size",
    "pool_can_run",
]
