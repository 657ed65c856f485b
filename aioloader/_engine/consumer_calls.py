"""Calls that the loader's thread needs the consumer's own thread to make, such as a fork."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from aioloader._base.waiting import Notifier


class ConsumerCalls:
    """A queue of calls, which the consumer makes while it waits on ``arrivals`` for a batch."""

    def __init__(self, arrivals: Notifier) -> None:
        self.pending: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._arrivals = arrivals

    async def ask(self, function: Callable[[], None]) -> None:
        """Wait until the consumer has called ``function``, and raise what that raised."""
        done: Future[None] = Future()
        self.pending.append((function, done))
        self._arrivals.notify()
        await asyncio.wrap_future(done)

    def make(self) -> None:
        """Make the pending calls on this thread."""
        while self.pending:
            try:
                function, done = self.pending.popleft()
            except IndexError:  # Another thread shares the iterator.
                return
            if done.set_running_or_notify_cancel():
                try:
                    function()
                except Exception as error:
                    done.set_exception(error)
                except BaseException:
                    done.set_exception(RuntimeError("Starting the workers was interrupted."))
                    raise
                else:
                    done.set_result(None)
