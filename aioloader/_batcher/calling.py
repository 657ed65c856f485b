"""Calling the user's function on one batch of requests, without blocking the loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aioloader._base.current_device import on_current_device
from aioloader._batcher.answers import Answers
from aioloader._data.user import is_async


class BatchFunction:
    """Runs an ``async def`` function on the current loop, and a plain one on a thread.

    The thread is its own and always the same, so a model's thread-local state lasts, and other
    work in the loop's default executor cannot delay a batch. It uses the GPU that was current
    where this was made.
    """

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self._thread = None if is_async(function) else ThreadPoolExecutor(1, "aioloader-batcher")
        self._context = contextvars.copy_context()
        self._on_thread = on_current_device(self._call_blocking)

    async def __call__(self, requests: list[Any]) -> Answers:
        try:
            if self._thread is None:
                result = self._function(requests)
            else:
                run = asyncio.get_running_loop().run_in_executor
                result = await run(self._thread, self._context.run, self._on_thread, requests)
            return result if isinstance(result, Answers) else Answers.of(await result)
        except SystemExit as error:  # It would end the service.
            if self._thread is None:  # On the loop's thread it may be a signal handler's.
                raise
            raise RuntimeError(f"fn raised {error!r}.") from error
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise RuntimeError("fn was waiting for something that was cancelled.") from error

    async def aclose(self, *, wait: bool) -> None:
        """End the thread. It cannot be stopped within a call, which ``wait`` waits for."""
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            if wait:
                await asyncio.to_thread(self._thread.shutdown)

    def _call_blocking(self, requests: list[Any]) -> Answers | Awaitable[Any]:
        try:
            result = self._function(requests)
            return result if inspect.isawaitable(result) else Answers.of(result)
        except StopIteration as error:  # A future cannot hold it, and would never finish.
            raise RuntimeError("fn raised StopIteration.") from error
