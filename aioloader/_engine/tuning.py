"""Choosing how many batches go to a worker in one job, and how many are built ahead."""

from aioloader._engine.stats.collector import StatsCollector
from aioloader._workers import JobResult

# A message costs the loader about 0.3 ms, so small batches travel together, up to these limits.
_JOB_SECONDS = 0.012
_JOB_BYTES = 2 << 20
_JOB_BATCHES = 64
_CONSUMER_SECONDS = 0.004
"""A consumer that spends this long on a batch gets jobs of one, and so little read-ahead."""
_FIRST_JOB_BATCHES = 8
"""A pass starts with jobs no larger than this, so that no worker waits for a long plan."""
_GUESSED_BYTES = 64 << 20
"""The size that a batch is taken to have before one has been seen."""


class PrefetchTuner:
    """Sizes jobs and read-ahead from the build times, batch sizes and consumer steps seen so far.

    It changes the timing, and never a batch. A loader makes one with each engine and keeps it for
    all passes, so that each starts at the speed of the last. It is used on the loader's loop. Until
    the first job has finished, jobs are of one batch, whose size is guessed. From then on, running
    averages decide.
    """

    def __init__(
        self, workers: int, prefetch_factor: int, max_buffer_bytes: int, stats: StatsCollector
    ) -> None:
        self._jobs_ahead = workers * prefetch_factor
        self._max_bytes = max_buffer_bytes
        self._stats = stats
        self._batch_bytes: float | None = None
        self._build_seconds = self._step_seconds = 0.0
        self._taken, self._stepped = stats.batches, stats.seconds - stats.waited
        self._job_batches = 1

    def job_size(self, sent: int) -> int:
        """Return the most batches for one job, once ``sent`` batches of this pass are under way."""
        return min(self._job_batches, _FIRST_JOB_BATCHES + sent // 2)

    @property
    def build_ahead(self) -> int:
        """The most batches that may be built, or being built, and not yet taken."""
        return min(self._jobs_ahead * self._job_batches, self._batches_that_fit(_GUESSED_BYTES))

    def plan_ahead(self, fetch_ahead: int, *, in_memory: bool) -> int:
        """Return the most batches that may be planned and not yet taken.

        ``fetch_ahead`` more are fetched than are built. They count against the memory limit if
        fetching puts them ``in_memory``, as awaiting a coroutine does.
        """
        batches = self.build_ahead + fetch_ahead
        return min(batches, self._batches_that_fit(1)) if in_memory else batches

    def observe(self, job: JobResult) -> None:
        """Learn from a finished job, and from how long the consumer's own steps have taken."""
        self._batch_bytes = max(job.largest, 0.98 * (self._batch_bytes or 0), 1)
        self._build_seconds += (job.seconds / len(job.results) - self._build_seconds) / 4
        taken, stepped = self._stats.batches, self._stats.seconds - self._stats.waited
        if taken > self._taken:
            step = (stepped - self._stepped) / (taken - self._taken)
            self._step_seconds += (step - self._step_seconds) / 4
            self._taken, self._stepped = taken, stepped
        limits = (
            _JOB_SECONDS / max(self._build_seconds, 1e-9),
            _CONSUMER_SECONDS / max(self._step_seconds, 1e-9),
            _JOB_BYTES / self._batch_bytes,
            _JOB_BATCHES,
            self._batches_that_fit(1) / self._jobs_ahead,
            taken / 8,  # A consumer that wants only a few batches has few more read.
        )
        self._job_batches = max(1, int(min(limits)))

    def _batches_that_fit(self, guessed_bytes: int) -> int:
        return max(1, int(self._max_bytes // (self._batch_bytes or guessed_bytes)))
