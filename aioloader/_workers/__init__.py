"""Crews that run a program's tasks: our process pool, a thread, or an executor.

They run callables, and know no dataset.
"""

from aioloader._workers.crew import Crew, Death, Failure, Program, Reply
from aioloader._workers.platform import default_size, pool_can_run

__all__ = ["Crew", "Death", "Failure", "Program", "Reply", "default_size", "pool_can_run"]
