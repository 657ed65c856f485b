"""The backends that run a program's tasks: a pool of processes, a thread, or an executor.

A job is a few tasks that go to one worker together. This layer knows nothing of datasets.
"""

from aioloader._workers.backend import Backend, Failure, JobResult, Program, WorkerLost
from aioloader._workers.choice import default_size, pool_can_run

__all__ = [
    "Backend",
    "Failure",
    "JobResult",
    "Program",
    "WorkerLost",
    "default_size",
    "pool_can_run",
]
