"""A thread that runs one epoch ahead of its consumer, whether that blocks or awaits."""

import asyncio
import collections
import contextlib
import contextvars
import threading
from collections.abc import Generator
from typing import Any

_READY_BYTES = 32 << 20

END = object()
"""What a consumer gets once the epoch is over."""


class Pump:
    """Keeps up to ``capacity`` items ready, and fewer if they are large."""

    def __init__(self, items: Generator[tuple[Any, int], None, None], capacity: int) -> None:
        self._ready: collections.deque[tuple[Any, int]] = collections.deque()
        self._capacity, self._bytes = capacity, 0
        self._changed = threading.Condition(threading.RLock())
        self._waiters: list[asyncio.Future[None]] = []
        self._error: BaseException | None = None
        self._over = self._stopped = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._fill, items),
            name="aioloader-mindspore",
            daemon=True,
        )
        self._thread.start()

    def get(self) -> Any:
        with self._changed:
            while not (self._ready or self._over):
                self._changed.wait()
            return self._pop()

    async def aget(self) -> Any:
        """Cancelling loses nothing, since an item leaves the queue only as it is returned."""
        while True:
            with self._changed:
                if self._ready or self._over:
                    return self._pop()
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def stop(self) -> None:
        """Ask the thread to end after the item at hand. It does not wait."""
        with self._changed:
            self._stopped = self._over = True
            self._ready.clear()
            self._wake()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _pop(self) -> Any:
        if not self._ready:
            error, self._error = self._error, None
            if error is not None:
                raise error
            return END
        item, size = self._ready.popleft()
        self._bytes -= size
        # Waking the thread for each free place would pass the GIL to and fro for every item.
        if len(self._ready) <= self._capacity // 2:
            self._changed.notify_all()
        return item

    def _fill(self, items: Generator[tuple[Any, int], None, None]) -> None:
        try:
            with contextlib.closing(items):
                while self._wait_for_room() and (entry := next(items, None)):
                    with self._changed:
                        self._ready.append(entry)
                        self._bytes += entry[1]
                        self._wake()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._over = True
            self._wake()

    def _wait_for_room(self) -> bool:
        with self._changed:
            while not self._stopped and (
                len(self._ready) >= self._capacity or self._bytes >= _READY_BYTES
            ):
                self._changed.wait()
            return not self._stopped

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._waiters:
            waiter = self._waiters.pop()
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
