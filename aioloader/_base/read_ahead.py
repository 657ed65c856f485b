"""Keeping a step's places busy while one slow call holds back everything after it.

Results leave in order, so a fixed window would fill with finished work behind the slow call, and
the other places would stand idle. Whoever feeds the coroutines asks a ``ReadAhead`` whether to go
past its usual window, which it may while places would be idle and the results fit in memory.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from contextvars import ContextVar, Token
from typing import Any

from aioloader._base.arrays import rough_size
from aioloader._base.waiting import Notifier

_GROUP_OVERHEAD, _SAMPLE_OVERHEAD = 8192, 256
"""Roughly the bytes of bookkeeping for work that waits, so that tiny samples count too."""


class ReadAhead:
    """Follows groups of samples, such as batches or blocks, on their way through the coroutines.

    A group is *approaching* while it is fetched or read, or has calls that wait for a place. Once
    all its calls of a step have begun it is not, however long the slowest of them takes. So places
    stand idle only while no group is approaching.

    It belongs to the loader's loop, but groups also report from the loop that runs their calls.
    """

    def __init__(self, max_bytes: int, changed: Notifier) -> None:
        """``changed`` is notified, from any thread, whenever a group stops approaching."""
        self.changed = changed
        self.approaching: set[Group] = set()
        self.samples_wanted = 0
        """How many more samples to ask for, where the asker does not make the groups itself."""
        self.sample_bytes = 0.0
        self._max_bytes = max_bytes
        self._admitted = self._samples_admitted = 0
        self._line = asyncio.Lock()

    @property
    def samples_that_fit(self) -> float:
        """It is endless until a call has returned. Until then, every place has work anyway."""
        return self._max_bytes / self.sample_bytes if self.sample_bytes else math.inf

    def has_use_for(self, samples_ahead: int, approaching: int = 2) -> bool:
        """Tell whether to start a group, with which this many samples would be under way."""
        return len(self.approaching) < approaching and samples_ahead <= self.samples_that_fit

    @contextlib.asynccontextmanager
    async def admitted(self, samples: int, usual: int) -> AsyncIterator[None]:
        """Wait for a turn to read a group, of which ``usual`` may always be under way."""

        def has_room() -> bool:
            return self._admitted < usual or self.has_use_for(self._samples_admitted + samples)

        async with self._line:
            await self.changed.until(has_room)
        self._admitted += 1
        self._samples_admitted += samples
        try:
            with Group(self, samples):
                yield
        finally:
            self._admitted -= 1
            self._samples_admitted -= samples
            if self._admitted and not self.approaching:  # The others wait for their last calls.
                self.samples_wanted = 2 * samples
            self.changed.notify()


class Group:
    """Some samples that are read together. It counts from when it is made.

    The task that reads them enters it, and ``CoroutineRunner`` then finds it in ``GROUP``.
    """

    _outer: "Token[Group | None]"

    def __init__(self, owner: ReadAhead, samples: int) -> None:
        self._owner, self._samples = owner, max(samples, 1)
        self.has_ended = False
        self.approach()

    def __enter__(self) -> None:
        self._outer = GROUP.set(self)

    def __exit__(self, *_: object) -> None:
        GROUP.reset(self._outer)
        self.has_ended = True
        self._owner.approaching.discard(self)
        self._owner.changed.notify()

    def approach(self) -> None:
        self._owner.approaching.add(self)

    def all_calls_begun(self) -> None:
        owner = self._owner
        owner.approaching.discard(self)
        if not owner.approaching:
            owner.samples_wanted = 2 * self._samples
        owner.changed.notify()

    def weigh(self, result: Any, calls: int) -> None:
        """Learn the size of a sample from what one of the group's ``calls`` returned."""
        size = (rough_size(result) * calls + _GROUP_OVERHEAD) / self._samples + _SAMPLE_OVERHEAD
        # A large one counts at once and is forgotten slowly, since memory is at stake.
        self._owner.sample_bytes = max(size, 0.98 * self._owner.sample_bytes)


GROUP: ContextVar[Group | None] = ContextVar("aioloader.group", default=None)
