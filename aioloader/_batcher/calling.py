"""Calling the user's function on one batch of requests, without blocking the loop."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aioloader._datasets.adapters import is_async


class BatchFunction:
    """Runs an ``async def`` function on the current loop, and a plain one on a thread.

    The thread is its own and always the same, so a model's thread-local state lasts, and other
    work in the loop's default executor cannot delay a batch.
    """

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self._thread = None if is_async(function) else ThreadPoolExecutor(1, "aioloader-batcher")
        self._context = contextvars.copy_context()

    async def __call__(self, requests: list[Any]) -> Any:
        """Return the function's result, as a list if it is a sequence of answers."""
        try:
            if self._thread is None:
                result = self._function(requests)
            else:
                run = asyncio.get_running_loop().run_in_executor
                result = await run(self._thread, self._context.run, self._call_blocking, requests)
            return _listed(await result) if inspect.isawaitable(result) else result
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

    def _call_blocking(self, requests: list[Any]) -> Any:
        try:
            result = self._function(requests)
            return result if inspect.isawaitable(result) else _listed(result)
        except StopIteration as error:  # A future cannot hold it, and would never finish.
            raise RuntimeError("fn raised StopIteration.") from error


def _listed(result: Any) -> Any:
    # Iterating these would give each request a key, a character, a column or another's answer.
    one_value = isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns")
    one_value |= getattr(result, "ndim", 1) == 0
    return list(result) if isinstance(result, Iterable) and not one_value else result
