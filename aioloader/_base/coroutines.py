"""Running many of a user's coroutines at a time, on the loop that they belong to."""

import asyncio
import contextlib
import contextvars
import copy
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self, TypeAlias, TypeVar

import anyio
from anyio import to_thread

from aioloader._base.calls import CallPolicy
from aioloader._base.context import update_io_context
from aioloader._base.read_ahead import GROUP
from aioloader._base.waiting import post, running_loop, settle
from aioloader._base.work import READ, STEP_TIMES, StepTimes

T = TypeVar("T")

_Timer: TypeAlias = contextlib.AbstractContextManager[StepTimes]

_TASKS_A_PLACE = 4
"""A call leaves its place while it waits to retry. Only so many may, to spare a service that is
down."""
_WEIGHED_EVERY = 16
_TICKS = 8
_USUAL_LAG_SECONDS = 0.02


@dataclass(frozen=True)
class FailedSample:
    """Stands in a list of samples for one whose reading raised ``error``."""

    error: Exception


class CallerLoop:
    """Runs users' coroutines where their sessions and pools live.

    With no loop, as under plain ``for``, they run wherever they are awaited.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self._tasks: set[asyncio.Future[Any]] = set()

    async def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await ``function(*args)`` on the caller's loop.

        Cancelling passes the cancellation on without waiting, since that loop may be blocked.
        """
        here = asyncio.get_running_loop()
        there = self.loop
        if there is None or there is here:
            return await function(*args)
        finished: asyncio.Future[asyncio.Future[T]] = here.create_future()
        started: list[asyncio.Future[T]] = []

        async def call() -> T:
            return await function(*args)

        def start() -> None:
            task = there.create_task(call())
            started.append(task)
            self._tasks.add(task)
            task.add_done_callback(report)

        def report(task: asyncio.Future[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # Marks it as seen, in case nobody waits any more.
            post(here, settle, finished, task)

        there.call_soon_threadsafe(start)
        try:
            task = await finished
        except asyncio.CancelledError:
            post(there, lambda: started[0].cancel())
            raise
        if task.cancelled():
            raise RuntimeError("The dataset's coroutines were cancelled on the loop that ran them.")
        return task.result()

    async def drain(self) -> None:
        """On the caller's loop, wait until the coroutines that were cancelled have unwound."""
        if self._tasks and self.loop is running_loop():
            await asyncio.wait(self._tasks)


class _Lane:
    """Bounds the calls of one step, or of all the steps that have no ``CallPolicy``."""

    def __init__(self, places: asyncio.Semaphore, tasks: asyncio.Semaphore) -> None:
        self.places = places
        """One is held by each call in flight."""
        self.tasks = tasks
        """One is held from a sample's first attempt to its last."""
        self.launching, self.pacing = asyncio.Lock(), asyncio.Lock()


class CoroutineRunner:
    """Keeps at most ``concurrency`` of a user's coroutines in flight, first come first served.

    One pass of a loader owns it, and calls it from the loader's loop. A step that has limits of its
    own runs through ``under``.
    """

    def __init__(
        self,
        caller: CallerLoop | None = None,
        concurrency: int = 64,
        timeout: float | None = None,
        thread_timer: _Timer | None = None,
        coroutine_timer: _Timer | None = None,
    ) -> None:
        self.caller = caller or CallerLoop()
        self._timeout = timeout
        self._thread_timer = thread_timer or contextlib.nullcontext(StepTimes())
        self._coroutine_timer = coroutine_timer or contextlib.nullcontext(StepTimes())
        self._one_thread = asyncio.Lock()
        self._concurrency = concurrency
        self._policy: CallPolicy | None = None
        places = asyncio.Semaphore(concurrency)
        self._lane = _Lane(places, places)
        self._runners: dict[CallPolicy, Self] = {}

    def under(self, policy: CallPolicy | None, *, on_threads: bool) -> Self:
        """Return the runner of one step's calls, which keeps to that step's policy.

        Calls that only wait ``on_threads`` are started from this loop, and so go on while the
        caller's is blocked.
        """
        if policy is None:
            return self
        if policy not in self._runners:
            size = policy.own_places(on_threads=on_threads)
            if size is None:
                size, places = self._concurrency, self._lane.places
            else:
                places = asyncio.Semaphore(size)
            tasks = asyncio.Semaphore(size * _TASKS_A_PLACE if policy.retries else size)
            runner = self._runners[policy] = copy.copy(self)
            runner._policy, runner._lane, runner._runners = policy, _Lane(places, tasks), {}
            if on_threads:
                runner.caller = CallerLoop()
        return self._runners[policy]

    async def run_each(
        self, call: Callable[[int], Awaitable[Any]], count: int, step: str
    ) -> list[Any]:
        """Await ``call(0)`` to ``call(count - 1)``, each in a task of its own.

        Return the results in that order, with a ``FailedSample`` for each call that raised.
        Their time is charged to ``step``.
        """
        results: list[Any] = [None] * count
        policy, lane, group = self._policy, self._lane, GROUP.get()
        # Finished tasks are let go of at once, or the garbage collector would keep scanning them.
        unfinished: dict[int, asyncio.Task[None]] = {}
        escaped: list[BaseException] = []

        async def timed(number: int) -> Any:
            began = perf_counter()
            try:
                if self._timeout is None:
                    return await call(number)
                return await _within(self._timeout, call(number))
            finally:
                if step != READ:  # Samples are counted once, as their batch is built.
                    total.calls += 1
                total.seconds += perf_counter() - began

        async def attempt(policy: CallPolicy, number: int) -> Any:
            # The rate comes second, or calls that had waited for places could start all at once.
            async with lane.places:
                async with lane.pacing:
                    await policy.until_due()
                return await timed(number)

        async def run_one(number: int) -> None:
            try:
                if policy is None:
                    results[number] = await timed(number)
                else:
                    results[number] = await policy.retried_async(
                        functools.partial(attempt, policy, number)
                    )
            except Exception as error:
                results[number] = FailedSample(error)
            except asyncio.CancelledError:  # It may be one of the user's own.
                results[number] = _cancelled()
                raise
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # It is no sample's failure, and ends the pass.
                escaped.append(error)
            finally:
                unfinished.pop(number, None)
                lane.tasks.release()
            if group is not None and number % _WEIGHED_EVERY == 0:
                group.weigh(results[number], count)

        async def run_all() -> None:
            # A task group would add a callback to each task, which costs as much as a quick call.
            start = asyncio.get_running_loop().create_task
            context = contextvars.copy_context()
            context.run(GROUP.set, None)  # The user's code may read other datasets.
            try:
                # Tasks are made only as there is room, or a large batch would hold up the loop.
                async with lane.launching:
                    for number in range(count):
                        await lane.tasks.acquire()
                        task = start(run_one(number), context=context.copy())
                        if not task.done():  # An eager task may be.
                            unfinished[number] = task
                    if group is not None:
                        group.all_calls_begun()
                await asyncio.sleep(0)
                await _until_done(unfinished.values())
            except BaseException:
                await _cancel(list(unfinished.values()))
                raise
            finally:
                for number in unfinished:  # These were cancelled before they began.
                    results[number] = _cancelled()
                    lane.tasks.release()
            if escaped:
                raise escaped[0]

        with self._coroutine_timer as times:
            total = times.totals[step]
            await self.caller.run(run_all)
        if group is not None:
            group.approach()  # Another step may follow.
        return results

    async def run_on_thread(self, function: Callable[[], T]) -> T:
        """Run users' synchronous code off the loop, a call at a time: it may not be thread-safe."""

        def run(times: StepTimes) -> T:
            STEP_TIMES.set(times)
            update_io_context(coroutines=None)  # A filter that this code opens would wait for it.
            return function()

        async with self._one_thread:
            with self._thread_timer as times:
                return await to_thread.run_sync(run, times, abandon_on_cancel=True)


def _cancelled() -> FailedSample:
    return FailedSample(RuntimeError("The read was cancelled."))


async def _until_done(tasks: Iterable[asyncio.Task[None]]) -> None:
    running = [task for task in tasks if not task.done()]
    if running:
        await asyncio.wait(running)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    """Cancel tasks and wait until they have unwound, even if this task is cancelled again."""
    for task in tasks:
        task.cancel()
    with anyio.CancelScope(shield=True):
        while not all(task.done() for task in tasks):
            with contextlib.suppress(asyncio.CancelledError):
                await _until_done(tasks)


async def _within(seconds: float, call: Awaitable[Any]) -> Any:
    with anyio.CancelScope() as scope, contextlib.closing(_PausableTimeout(seconds, scope.cancel)):
        return await call
    raise TimeoutError(f"A read took longer than timeout={seconds} seconds.")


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
