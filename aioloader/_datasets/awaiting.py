"""Running the asynchronous part of a dataset on the caller's loop, many samples at a time."""

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from aioloader._base.caller import Caller
from aioloader._base.deferred import anyio, asyncio, to_thread
from aioloader._base.progress import PROGRESS
from aioloader._base.tasks import task_group
from aioloader._base.turns import GilTurns
from aioloader._datasets.dataset import Dataset, Supplied
from aioloader._datasets.keys import Keys
from aioloader._datasets.reading import Reading, read_samples
from aioloader._datasets.scope import SCOPE, Scope, current_scope

_TICKS = 8
_USUAL_LAG_SECONDS = 0.02


@dataclass(frozen=True)
class Failed:
    """In place of a sample: the error that reading it raised."""

    error: Exception


class _Fuse:
    """A timer that stands still while the loop is blocked, as by a training step."""

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = seconds / _TICKS
        self._left = _TICKS
        self._expire = expire
        self._wind()

    def close(self) -> None:
        self._timer.cancel()

    def _wind(self) -> None:
        self._due = self._loop.time() + self._interval
        self._timer = self._loop.call_at(self._due, self._tick)

    def _tick(self) -> None:
        if self._loop.time() - self._due < max(self._interval, _USUAL_LAG_SECONDS):
            self._left -= 1
        if self._left:
            self._wind()
        else:
            self._expire()


class Awaiter:
    """Keeps at most ``concurrency`` of a user's coroutines in flight, first come first served."""

    def __init__(
        self,
        caller: Caller | None = None,
        concurrency: int = 64,
        timeout: float | None = None,
        on_thread: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        """``on_thread`` is entered around the synchronous steps that come before a coroutine."""
        self._on_thread = on_thread or contextlib.nullcontext()
        self.caller = caller or Caller()
        self._timeout = timeout
        self._in_flight = asyncio.Semaphore(concurrency)
        self._launching = asyncio.Lock()
        # Users' synchronous code need not be thread-safe.
        self._one_thread = asyncio.Lock()

    async def each(
        self, call: Callable[[int], Awaitable[Any]], count: int, scope: Scope
    ) -> list[Any]:
        """Await ``call(position)`` for each position, and return the results or ``Failed``."""
        results: list[Any] = [None] * count

        async def one(position: int) -> None:
            SCOPE.set(scope.part([position]))
            try:
                results[position] = await self._in_time(call(position))
            except Exception as error:
                results[position] = Failed(error)

        async def run_all() -> None:
            tasks = []
            # Tasks are made only as there is room, or a large batch would hold up the loop.
            async with asyncio.TaskGroup() as group, self._launching:
                for position in range(count):
                    await self._in_flight.acquire()
                    tasks.append(group.create_task(one(position)))
                    tasks[-1].add_done_callback(lambda _: self._in_flight.release())
            for position, task in enumerate(tasks):
                if task.cancelled():  # The user's code let a cancellation of its own escape.
                    results[position] = Failed(RuntimeError("The read was cancelled."))

        await self.caller.run(run_all)
        return results

    async def samples(self, dataset: Dataset, keys: Keys, scope: Scope) -> list[Any]:
        """Read whole samples in this process, and return them or ``Failed``."""
        scope = scope.part(range(len(keys)))
        if dataset._awaits:
            scope.supplied = await dataset._supply(keys, scope, self)
        rest = dataset._detached()
        if isinstance(rest, Supplied):
            return list(scope.supplied or ())
        failed = {at: one for at, one in enumerate(scope.supplied or ()) if isinstance(one, Failed)}

        def read() -> Reading:
            scope.progress.turns = GilTurns()
            PROGRESS.set(scope.progress)
            return read_samples(rest, keys, scope, keep_going=True, omit=failed)

        async with self._one_thread:
            with self._on_thread:
                reading = await to_thread.run_sync(read, abandon_on_cancel=True)
        failed |= {at: Failed(error) for at, error in reading.failures.items()}
        if len(failed) + len(reading.samples) < len(keys):
            raise reading.failures[max(reading.failures)]  # The storage failed.
        samples = iter(reading.samples)
        return [failed[at] if at in failed else next(samples) for at in range(len(keys))]

    async def parts(
        self, parts: list[tuple[Dataset, Keys, list[int]]], scope: Scope, count: int
    ) -> list[Any]:
        """Supply a batch whose positions are spread over several datasets."""
        results: list[Any] = [None] * count

        async def supply(dataset: Dataset, keys: Keys, positions: list[int]) -> None:
            values = await dataset._supply(keys, scope.part(positions), self)
            for position, value in zip(positions, values, strict=True):
                results[position] = value

        async with task_group() as group:
            for part in parts:
                group.start_soon(supply, *part)
        return results

    async def _in_time(self, call: Awaitable[Any]) -> Any:
        if self._timeout is None:
            return await call
        with anyio.CancelScope() as scope, contextlib.closing(_Fuse(self._timeout, scope.cancel)):
            return await call
        raise TimeoutError(f"A read took longer than timeout={self._timeout} seconds.")


AWAITER: ContextVar[Awaiter] = ContextVar("aioloader.awaiter")
"""The current loader's, for datasets that read samples while they open."""


async def read_one(dataset: Dataset, key: Any) -> Any:
    await dataset._open()
    scope = current_scope()
    (sample,) = await Awaiter().samples(dataset, [key], scope.part([scope.position]))
    if isinstance(sample, Failed):
        raise sample.error
    return sample
