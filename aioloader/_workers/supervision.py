"""When a worker process is killed, replaced or given up on. Both pools follow this policy."""

import logging
import signal
from collections.abc import Callable

from aioloader._base.errors import WorkerError
from aioloader._base.work import Progress, WorkPosition
from aioloader._workers import lifecycle
from aioloader._workers.backend import StallTimer, WorkerLost

logger = logging.getLogger("aioloader")

MOST_STARTUP_FAILURES = 5
_ABANDONED_SECONDS = 2.0
"""How long a sample that nobody wants any more may keep its worker."""


def describe_exit(code: int) -> str:
    """Put a process's return code into words that follow its name."""
    if code >= 0:
        return f"exited with code {code}"
    name = next((one.name for one in signal.Signals if one == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (out of memory?)" if name == "SIGKILL" else "")


class WorkerState:
    """What the parent knows of one worker process. Its replacement gets a new one."""

    def __init__(self, progress: Progress, replaces: "WorkerState | None") -> None:
        self.progress = progress
        self.stall = StallTimer(progress)
        self.started = False
        self.killed_at: WorkPosition | None = None
        """Where it was when it was killed for being stuck."""
        self.attempt: int = 1 if replaces is None or replaces.started else replaces.attempt + 1
        """Counts the processes in a row that have tried to start in this worker's place."""

    def loss_of(self, job: int, cause: str) -> WorkerLost:
        """Return what a job of this dead worker raises. Only the job at hand takes the blame."""
        place = self.progress.place
        if place is None or place.job != job or self.killed_at not in (None, place):
            return WorkerLost(cause)
        return WorkerLost(cause, place, timed_out=self.killed_at is not None)

    def may_still_finalize(self, waited: float) -> bool:
        """Tell whether a pool that began to close so many seconds ago should wait for it."""
        busy = self.progress.place is not None
        return waited < (lifecycle.SAMPLE_SECONDS if busy else lifecycle.FINALIZER_SECONDS)


class Supervisor:
    """Decides for one pool, on the loader's loop. The pool does the killing and the starting."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self.check_interval = min(timeout or _ABANDONED_SECONDS, _ABANDONED_SECONDS) / 8
        self.restarts = 0
        self.error: BaseException | None = None
        """Why the pool has given up. From then on, every job raises it."""

    def give_up(self, error: BaseException) -> None:
        self.error = self.error or error

    def should_kill(self, worker: WorkerState, is_abandoned: Callable[[int], bool]) -> bool:
        """Tell whether a worker has just become stuck. Call it every ``check_interval``."""
        place, stalled = worker.progress.place, worker.stall.stalled_for()
        limit = _ABANDONED_SECONDS if place and is_abandoned(place.job) else self.timeout
        if limit and place and stalled >= limit and worker.killed_at is None:
            worker.killed_at = place
            return True
        return False

    def should_replace(self, worker_id: int, worker: WorkerState, cause: str) -> bool:
        """Note a worker's death, and tell whether to start another."""
        # The news of its death can overtake the news that it had started.
        worker.started |= worker.progress.place is not None
        if not worker.started and worker.attempt >= MOST_STARTUP_FAILURES:
            self.give_up(
                WorkerError(
                    f"Worker {worker_id} {cause} while starting, {worker.attempt} times in a row. "
                    "Check worker_init_fn and the dataset's imports, or pass num_workers=0."
                )
            )
        if self.error is None:
            self.restarts += 1
            logger.warning("Worker %d %s. Starting another.", worker_id, cause)
        return self.error is None
