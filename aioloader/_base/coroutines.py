"""Running many of a user's coroutines at a time, on the loop that they belong to."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from aioloader._base.caller import CallerLoop
from aioloader._base.deferred import anyio, asyncio, to_thread

T = TypeVar("T")

_TICKS = 8
_USUAL_LAG_SECONDS = 0.02


@dataclass(frozen=True)
class FailedSample:
    """Stands in a list of samples for one whose reading raised ``error``."""

    error: Exception


class CoroutineRunner:
    """Keeps at most ``concurrency`` of a user's coroutines in flight, first come first served.

    One pass of a loader owns it, and calls it from the loader's loop.
    """

    def __init__(
        self,
        caller: CallerLoop | None = None,
        concurrency: int = 64,
        timeout: float | None = None,
        thread_timer: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        self.caller = caller or CallerLoop()
        self._timeout = timeout
        self._thread_timer = thread_timer or contextlib.nullcontext()
        self._in_flight = asyncio.Semaphore(concurrency)
        self._launching = asyncio.Lock()
        self._one_thread = asyncio.Lock()

    async def run_each(self, call: Callable[[int], Awaitable[Any]], count: int) -> list[Any]:
        """Await ``call(0)`` to ``call(count - 1)``, each in a task of its own.

        Return the results in that order, with a ``FailedSample`` for each call that raised.
        """
        results: list[Any] = [None] * count

        async def run_one(number: int) -> None:
            try:
                results[number] = await self._within_timeout(call(number))
            except Exception as error:
                results[number] = FailedSample(error)

        async def run_all() -> None:
            tasks = []
            # Tasks are made only as there is room, or a large batch would hold up the loop.
            async with asyncio.TaskGroup() as group, self._launching:
                for number in range(count):
                    await self._in_flight.acquire()
                    tasks.append(group.create_task(run_one(number)))
                    tasks[-1].add_done_callback(lambda _: self._in_flight.release())
            for number, task in enumerate(tasks):
                if task.cancelled():  # The user's code let a cancellation of its own escape.
                    results[number] = FailedSample(RuntimeError("The read was cancelled."))

        await self.caller.run(run_all)
        return results

    async def run_on_thread(self, function: Callable[[], T]) -> T:
        """Run users' synchronous code off the loop, a call at a time: it may not be thread-safe."""
        async with self._one_thread:
            with self._thread_timer:
                return await to_thread.run_sync(function, abandon_on_cancel=True)

    async def _within_timeout(self, call: Awaitable[Any]) -> Any:
        if self._timeout is None:
            return await call
        with (
            anyio.CancelScope() as scope,
            contextlib.closing(_PausableTimeout(self._timeout, scope.cancel)),
        ):
            return await call
        raise TimeoutError(f"A read took longer than timeout={self._timeout} seconds.")


class _PausableTimeout:
    """Calls ``expire`` after some seconds, leaving out those in which the loop was blocked.

    It counts ticks, and a tick that comes late, as after a training step, is not counted.
    """

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = seconds / _TICKS
        self._ticks_left = _TICKS
        self._expire = expire
        self._schedule_tick()

    def close(self) -> None:
        self._timer.cancel()

    def _schedule_tick(self) -> None:
        self._due = self._loop.time() + self._interval
        self._timer = self._loop.call_at(self._due, self._tick)

    def _tick(self) -> None:
        if self._loop.time() - self._due < max(self._interval, _USUAL_LAG_SECONDS):
            self._ticks_left -= 1
        if self._ticks_left:
            self._schedule_tick()
        else:
            self._expire()
