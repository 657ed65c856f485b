"""The threads on which a pass makes the calls of plain functions that block.

A ``ThreadPoolExecutor`` would keep the program from exiting while a call that has timed out still
hangs. anyio's threads outlive the loader, and a step may want hundreds.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from anyio import to_thread

from aioloader._base.coroutines import FailedSample
from aioloader._base.errors import mark_final
from aioloader._base.waiting import post, settle

T = TypeVar("T")


class CallThreads:
    """Starts a thread whenever none is idle, so its callers bound their number.

    It belongs to the loop of one pass. At ``close`` the idle threads end, and the others do once
    their calls return.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._idle: list[_CallThread] = []
        self._threads: list[_CallThread] = []

    def close(self) -> None:
        for thread in self._threads:
            thread.calls.put(None)
        for thread in self._idle:
            thread.loop = self.loop  # ``wind_down`` waits for the threads that name their loop.

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._idle:
            thread = self._idle.pop()
        else:
            thread = _CallThread()
            thread.start()
            self._threads.append(thread)
        context, outcome = contextvars.copy_context(), self.loop.create_future()

        def call() -> None:
            result: Any
            try:
                result = context.run(function, *args)
            except (StopIteration, asyncio.CancelledError) as error:
                # Raised again in a task, these would pass for its own end.
                result = FailedSample(RuntimeError(f"The function raised {error!r}."))
            except Exception as error:
                result = FailedSample(error)
            except BaseException as error:
                result = FailedSample(mark_final(RuntimeError(f"The function raised {error!r}.")))
            post(self.loop, finish, result)

        def finish(result: Any) -> None:
            self._idle.append(thread)
            settle(outcome, result)

        thread.calls.put(call)
        result: T | FailedSample = await outcome
        if isinstance(result, FailedSample):
            raise result.error
        return result


class _CallThread(threading.Thread):
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self) -> None:
        super().__init__(name="aioloader-call", daemon=True)
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self) -> None:
        for call in iter(self.calls.get, None):
            call()
            del call  # It holds a sample.


class PassThreads(NamedTuple):
    """Where a pass keeps its threads. The engine closes what is ``made`` when the pass ends."""

    loop: asyncio.AbstractEventLoop
    made: list[CallThreads]


PASS_THREADS: contextvars.ContextVar[PassThreads] = contextvars.ContextVar("aioloader.threads")


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    """Call a function that blocks. If the wait is cancelled, the call is left to finish alone."""
    loop, made = PASS_THREADS.get((None, []))
    if loop is not asyncio.get_running_loop():  # It is ``dataset[i]``, which has no pass.
        return await to_thread.run_sync(function, *args, abandon_on_cancel=True)
    if not made:
        made.append(CallThreads())
    return await made[0].run(function, *args)
