"""How many batches to a message, and how many in flight."""

import time

from aioloader._pipeline.settings import Settings

_JOB_SECONDS = 0.004
"""A message costs about 0.2 ms, so quick batches travel together until a job takes this long."""
_JOB_BYTES = 2 << 20
_MOST_IN_A_JOB = 64
_GUESSED_BYTES = 64 << 20
"""What a batch is taken to weigh before one has been seen."""


class Pace:
    """It outlives a pass, so that the next one starts at speed."""

    def __init__(self, settings: Settings, workers: int) -> None:
        self._workers = workers
        self._depth = workers * settings.prefetch_factor
        self._budget = settings.max_buffer_bytes
        self._batch_bytes: float | None = None
        self._earlier = 0
        self._since, self._taken = time.perf_counter(), 0
        self.group = 1
        """The batches in one job."""

    def restart(self) -> None:
        self._earlier += self._taken
        self._since, self._taken = time.perf_counter(), 0

    @property
    def window(self) -> int:
        """The batches that may be built, or being built, and not yet taken."""
        return min(self._depth * self.group, self._affordable(_GUESSED_BYTES))

    def reach(self, lookahead: int, *, in_memory: bool) -> int:
        """Return the batches that may be planned and not yet taken."""
        reach = self.window + lookahead
        return min(reach, self._affordable(1)) if in_memory else reach

    def observe(self, batch_bytes: int, taken: int) -> None:
        """Learn from a finished job, and from how many batches the consumer has taken by now."""
        self._batch_bytes = max(batch_bytes, 0.98 * (self._batch_bytes or 0), 1)
        now = time.perf_counter()
        if now - self._since < _JOB_SECONDS:
            return
        # It follows the consumer's own rate: a slow one gets single batches, and little read-ahead.
        rate = (taken - self._taken) / (now - self._since)
        self._since, self._taken = now, taken
        limits = (
            _JOB_SECONDS * rate / self._workers,
            _JOB_BYTES / self._batch_bytes,
            self._affordable(1) / self._depth,
            (self._earlier + taken) / 8,
            _MOST_IN_A_JOB,
        )
        self.group = max(1, int(min(limits)))

    def _affordable(self, guess: int) -> int:
        return max(1, int(self._budget // (self._batch_bytes or guess)))
