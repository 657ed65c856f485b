"""The queue in which finished batches wait for the consumer, who is on another thread."""

import sys
import threading
from collections import deque
from collections.abc import Callable

from aioloader._base.waiting import Notifier
from aioloader._engine.tasks import BuiltBatch, PlannedBatch


class OutputQueue:
    """The last queue of one pass. The loader's loop fills it, and any thread may take from it.

    A batch leaves only in ``take``, which never waits, so a cancelled wait loses nothing. The
    consumer waits on ``arrivals``, and the stages wait in ``until_taken`` for room.
    """

    def __init__(self) -> None:
        self.ready: deque[BuiltBatch] = deque()
        self.taken = 0
        self.last_taken: PlannedBatch | None = None
        self.ended = False
        """Whether no more batches will come. Some may still be ready."""
        self.error: BaseException | None = None
        """What ended the pass early, to be raised after the batches that are ready."""
        self.failed: PlannedBatch | None = None
        """The batch that ``error`` is about, if it is about one."""
        self.arrivals, self.room = Notifier(), Notifier()
        self._wake_at = sys.maxsize
        self._taking = threading.Lock()

    def can_answer(self) -> bool:
        """Tell whether a consumer would get a batch, or learn that there is none, at once."""
        return bool(self.ready) or self.ended

    @property
    def exhausted(self) -> bool:
        return self.ended and not self.ready

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
            self.arrivals.notify()

    def discard(self) -> None:
        """Drop the batches that wait, and all that still come, since they would follow a gap."""
        dropped, self.ready = self.ready, deque(maxlen=0)
        dropped.clear()

    def take(self) -> BuiltBatch | None:
        """Return the next batch, or ``None`` if none is ready."""
        with self._taking:
            try:
                built = self.ready.popleft()
            except IndexError:
                return None
            self.last_taken = built.planned
            self.taken += 1
            if built.planned.on_delivered is not None:
                built.planned.on_delivered()
        if self.taken >= self._wake_at:
            self._wake_at = sys.maxsize
            self.room.notify()
        return built

    def take_error(self) -> BaseException | None:
        """Return the error that ended the pass, once."""
        error, self.error = self.error, None
        if error is not None and self.failed and self.failed.on_delivered is not None:
            self.failed.on_delivered()
        return error

    async def until_taken(self, count: Callable[[], int]) -> None:
        """Wait until ``count()`` batches are taken. To save wake-ups, no earlier take notifies."""

        def reached() -> bool:
            needed = count()
            if self.taken < needed:
                self._wake_at = min(self._wake_at, needed)
            return self.taken >= needed

        await self.room.until(reached)
