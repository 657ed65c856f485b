"""How many batches to a message, and how many in flight."""

from aioloader._pipeline.meter import Meter
from aioloader._pipeline.settings import Settings
from aioloader._workers import Reply

# A message costs the parent about 0.3 ms, so small batches travel together, up to these limits.
_JOB_SECONDS = 0.012
_JOB_BYTES = 2 << 20
_JOB_BATCHES = 64
_CONSUMER_SECONDS = 0.004
"""A consumer that spends this long on a batch gets single ones, and so little read-ahead."""

_GUESSED_BYTES = 64 << 20
"""What a batch is taken to weigh before one has been seen."""


class Pace:
    """It outlives a pass, so that the next one starts at speed."""

    def __init__(self, settings: Settings, workers: int, meter: Meter) -> None:
        self._depth = workers * settings.prefetch_factor
        self._budget = settings.max_buffer_bytes
        self._meter = meter
        self._batch_bytes: float | None = None
        self._build_seconds = self._step_seconds = 0.0
        self._taken, self._stepped = meter.batches, meter.seconds - meter.waited
        self.group = 1
        """The batches in one job."""

    @property
    def window(self) -> int:
        """The batches that may be built, or being built, and not yet taken."""
        return min(self._depth * self.group, self._affordable(_GUESSED_BYTES))

    def reach(self, lookahead: int, *, in_memory: bool) -> int:
        """Return the batches that may be planned and not yet taken."""
        reach = self.window + lookahead
        return min(reach, self._affordable(1)) if in_memory else reach

    def observe(self, reply: Reply) -> None:
        """Learn from a finished job, and from how long the consumer's own steps have taken."""
        self._batch_bytes = max(reply.largest, 0.98 * (self._batch_bytes or 0), 1)
        self._build_seconds += (reply.seconds / len(reply.results) - self._build_seconds) / 4
        taken, stepped = self._meter.batches, self._meter.seconds - self._meter.waited
        if taken > self._taken:
            step = (stepped - self._stepped) / (taken - self._taken)
            self._step_seconds += (step - self._step_seconds) / 4
            self._taken, self._stepped = taken, stepped
        limits = (
            _JOB_SECONDS / max(self._build_seconds, 1e-9),
            _CONSUMER_SECONDS / max(self._step_seconds, 1e-9),
            _JOB_BYTES / self._batch_bytes,
            _JOB_BATCHES,
            self._affordable(1) / self._depth,
            taken / 8,  # A consumer that wants only a few batches has few more read.
        )
        self.group = max(1, int(min(limits)))

    def _affordable(self, guess: int) -> int:
        return max(1, int(self._budget // (self._batch_bytes or guess)))
