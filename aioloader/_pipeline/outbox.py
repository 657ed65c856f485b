"""Where finished batches wait for the consumer, who is on another thread."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aioloader._base.pulse import Pulse
from aioloader._pipeline.plan import Step
from aioloader._pipeline.recipe import Skip


class Delivery(NamedTuple):
    step: Step
    batch: Any
    skips: Sequence[Skip]


class Outbox:
    """A batch leaves only in ``take``, which never waits, so a cancelled wait loses nothing."""

    def __init__(self) -> None:
        self.ready: deque[Delivery] = deque()
        self.taken = 0
        self.last: Step | None = None
        self.planned: tuple[int, Step | None] = 0, None
        """How many steps there are so far, and the last of them."""
        self.ended = False
        self.error: BaseException | None = None
        self.arrivals, self.room = Pulse(), Pulse()
        self._wake_at = sys.maxsize
        self._taking = threading.Lock()

    def has_news(self) -> bool:
        return bool(self.ready) or self.ended

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
            self.arrivals.notify()

    def discard(self) -> None:
        """Drop what waits, and all that is still on its way: it would come after a gap."""
        dropped, self.ready = self.ready, deque(maxlen=0)
        dropped.clear()

    def take(self) -> Delivery | None:
        with self._taking:
            try:
                delivery = self.ready.popleft()
            except IndexError:
                return None
            self.last = delivery.step
            self.taken += 1
        if self.taken >= self._wake_at:
            self._wake_at = sys.maxsize
            self.room.notify()
        return delivery

    async def taken_to(self, count: Callable[[], int]) -> None:
        """Wait until so many batches are taken. Waking a thread is dear, so no sooner."""

        def reached() -> bool:
            needed = count()
            if self.taken < needed:
                self._wake_at = min(self._wake_at, needed)
            return self.taken >= needed

        await self.room.until(reached)
