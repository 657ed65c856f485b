"""A thread that makes an epoch's rows ahead of the consumer, which may block or await."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Generator
from typing import Any, TypeAlias

from aioloader._base.waiting import Notifier

_MOST_BYTES = 32 << 20
_SMALL_BYTES = 4 << 20
_SMALL_FACTOR = 16

Items: TypeAlias = Generator[tuple[Any, int], None, None]
"""Each item comes with its size in bytes."""

END = object()
"""What a consumer gets once the epoch is over."""


class Prefetcher:
    """Keeps ``capacity`` items ready: fewer if they are large, and more if they are small.

    There is no lock, since two threads that share one pass the GIL to and fro for every item.
    """

    def __init__(self, items: Items, capacity: int) -> None:
        self._ready: collections.deque[tuple[Any, int]] = collections.deque()
        self._capacity = capacity
        self._bytes_in = self._bytes_out = 0
        self._arrivals, self._room = Notifier(), Notifier()
        self._errors: list[BaseException] = []
        self._over = self._stalled = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._fill, items),
            name="aioloader-mindspore",
            daemon=True,
        )
        self._thread.start()

    def get(self) -> Any:
        while (item := self._take()) is None:
            self._arrivals.block_until(self._has_news)
        return item

    async def aget(self) -> Any:
        """Wait for the next item. Cancelling loses none, since it is taken only to be returned."""
        while (item := self._take()) is None:
            await self._arrivals.until(self._has_news)
        return item

    def stop(self) -> None:
        """Ask the thread to end after the item that it is making, and do not wait for that."""
        self._over = True
        self._ready.clear()
        self._room.notify()
        self._arrivals.notify()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _has_news(self) -> bool:
        return bool(self._ready) or self._over

    def _take(self) -> Any:
        over = self._over  # Read first: items may arrive between the check and the end.
        try:
            item, self._bytes_out = self._ready.popleft()
        except IndexError:
            item = END if over else None
        if item is END and self._errors:
            raise self._errors.pop()
        if self._stalled and self._has_room(2):
            self._stalled = False
            self._room.notify()
        return item

    def _has_room(self, scale: int = 1) -> bool:
        count, size = scale * len(self._ready), scale * (self._bytes_in - self._bytes_out)
        most = self._capacity * (_SMALL_FACTOR if size < _SMALL_BYTES else 1)
        return self._over or not count or (count < most and size < _MOST_BYTES)

    def _ask_for_room(self) -> bool:
        """Tell whether there is room, and have the consumer wake this thread at half empty."""
        self._stalled = True
        return self._has_room()

    def _fill(self, items: Items) -> None:
        try:
            with contextlib.closing(items):
                for item, size in items:
                    self._bytes_in += size
                    self._ready.append((item, self._bytes_in))
                    self._arrivals.notify()
                    if not self._has_room():
                        self._room.block_until(self._ask_for_room)
                    if self._over:
                        break
        except BaseException as error:
            if not self._over:
                self._errors.append(error)
        self._over = True
        self._arrivals.notify()
