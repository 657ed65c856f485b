"""The ``concurrency``, ``retries`` and ``rate`` of a step that calls a service.

tenacity repeats the calls and pyrate-limiter paces them. Each is imported only by a step that asks
for it. The places that ``concurrency`` counts belong to a pass, and are in ``CoroutineRunner``.
"""

import asyncio
import math
import numbers
import random
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aioloader._base.context import io_stats
from aioloader._base.errors import is_final
from aioloader._base.processes import fork_safe
from aioloader._base.settings import whole_number
from aioloader._base.work import pause

T = TypeVar("T")

_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 30.0
_BURSTS_A_SECOND = 30
"""Timers are too coarse to space out more calls than this singly, so a few may go together."""
_PADDED_SECOND_MS = 1010
"""Calls reach a service unevenly, and its count of a second must still not be over the rate."""

_bucket_lock = fork_safe(threading.Lock())


class CallPolicy:
    """Says how a step's function is to be called, and keeps to the step's rate.

    It belongs to the step, so all passes, loaders and threads of a process share one rate.
    """

    def __init__(self, concurrency: int | None, retries: int, rate: float | None) -> None:
        if concurrency is not None:
            concurrency = whole_number("concurrency", concurrency, 1)
        self.concurrency = concurrency
        self.retries = whole_number("retries", retries, 0)
        self._bucket = None if rate is None else _bucket_for(rate)
        if self.retries:
            import tenacity  # noqa: F401 - Its import would later hold up the consumer's loop.

    @property
    def is_shared(self) -> bool:
        """Whether it limits all of a rank's calls together, which one process must then make."""
        return self.concurrency is not None or self._bucket is not None

    def own_places(self, *, on_threads: bool) -> int | None:
        """Return how many calls may be in flight, or ``None`` if they share the loader's places."""
        if self.concurrency is None and on_threads:
            return 1  # A plain function may not be thread-safe, unless its user says so.
        return self.concurrency

    def retried(self, function: Callable[[], T]) -> T:
        """Call a function until it returns or no retry is left, in a worker."""
        import tenacity

        return tenacity.Retrying(sleep=pause, **self._retry_options())(function)

    async def retried_async(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await ``function()`` until it returns or no retry is left."""
        if not self.retries:
            return await function()
        import tenacity

        return await tenacity.AsyncRetrying(sleep=asyncio.sleep, **self._retry_options())(function)

    async def until_due(self) -> None:
        """Wait until the rate allows a call, which must then be made at once."""
        while seconds := self._take_turn():
            await asyncio.sleep(seconds)

    def _take_turn(self) -> float:
        """Count one call and return 0, or else return the seconds after which to ask again."""
        if self._bucket is None:
            return 0.0
        from pyrate_limiter import RateItem

        with _bucket_lock:
            item = RateItem("call", time.monotonic_ns() // 1_000_000)
            if self._bucket.put(item):
                return 0.0
            return max(int(self._bucket.waiting(item)), 1) / 1000

    def _retry_options(self) -> dict[str, Any]:
        import tenacity

        doubling = tenacity.wait_exponential(_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS)
        # Calls that failed together should not all come back together. tenacity's own jitter
        # draws from the global generator, on which a seeded map's results depend.
        jitter = random.SystemRandom()
        return {
            "stop": tenacity.stop_after_attempt(self.retries + 1),
            "wait": lambda state: doubling(state) * jitter.uniform(0.75, 1.25),
            "retry": tenacity.retry_if_exception(_may_pass),
            "before_sleep": _count_retry,
            "reraise": True,
        }


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not is_final(error)


def _count_retry(_: object) -> None:
    io_stats().retries += 1


def _bucket_for(rate: Any) -> Any:
    """Return a leaky bucket that lets at most ``rate`` calls through in any second."""
    is_number = isinstance(rate, numbers.Real) and not isinstance(rate, bool)
    if not (is_number and 0 < rate < math.inf):
        raise ValueError(f"rate must be None or a number of calls a second above 0, not {rate!r}.")
    from pyrate_limiter import Rate, StateBucket

    burst = 1 + int(rate // _BURSTS_A_SECOND)
    steady = rate - (burst - 1)  # A second may begin with a whole burst.
    # Both figures must be integers, so the limit is stated for a thousand calls.
    return StateBucket([Rate(1000, math.ceil(1000 * _PADDED_SECOND_MS / steady), burst)])
