"""A bounded queue from whoever reads an iterable, on any thread or loop, to the plan stage."""

import time
from collections import deque
from typing import Any

from aioloader._base.deferred import anyio
from aioloader._base.pulse import Pulse


class Feed:
    """Items in order, with bookmarks: what the producer would need to go on from an item.

    Nothing is read before the first ``take``, and then only as much as it last asked for.
    """

    def __init__(self, position: int = 0, *, timed: bool = False) -> None:
        self.taken = position
        """The position of the next item to be taken."""
        self.closed = False
        self.ended = False
        self.last_bookmark: Any = None
        self.produced = position
        self._items: deque[Any] = deque()
        self._arrivals: deque[float] | None = deque() if timed else None
        self._bookmarks: deque[tuple[int, Any]] = deque()
        self._capacity = 0
        self._needed = 1
        self._error: BaseException | None = None
        self._filled, self.room = Pulse(), Pulse()

    def has_room(self) -> bool:
        return len(self._items) < self._capacity or self.closed

    def put(self, item: Any, bookmark: Any = None) -> None:
        self.produced += 1
        if bookmark is not None:
            self._bookmarks.append((self.produced, bookmark))
        if self._arrivals is not None:
            self._arrivals.append(time.monotonic())
        self._items.append(item)
        if len(self._items) >= self._needed:
            self._filled.notify()

    def extend(self, items: list[Any]) -> None:
        """Put a few items at once, with no bookmarks. They need room for the first alone."""
        self.produced += len(items)
        if self._arrivals is not None:
            self._arrivals += [time.monotonic()] * len(items)
        self._items += items
        if len(self._items) >= self._needed:
            self._filled.notify()

    def end(self, bookmark: Any = None, error: BaseException | None = None) -> None:
        self.last_bookmark, self._error, self.ended = bookmark, error, True
        self._filled.notify()

    def close(self) -> None:
        """Tell the producer to stop."""
        self.closed = True
        self.room.notify()

    async def take(self, unit: int, most: int, max_wait: float | None = None) -> list[Any]:
        """Return from one to ``most`` whole units of items.

        Fewer items come only at the end, or once the first has waited ``max_wait`` seconds.
        The producer's error is raised when no whole unit is left before it.
        """
        self._capacity = unit * most
        self.room.notify()
        await self._fill(1 if max_wait is not None else unit)
        if max_wait is not None and self._arrivals:
            with anyio.move_on_after(self._arrivals[0] + max_wait - time.monotonic()):
                await self._fill(unit)
        ended, waiting = self.ended, len(self._items)
        count = min(waiting // unit, most) * unit or waiting
        if ended and self._error is not None and waiting < (unit if max_wait is None else 1):
            raise self._error
        items = [self._items.popleft() for _ in range(count)]
        if self._arrivals is not None:
            for _ in range(count):
                self._arrivals.popleft()
        self.taken += count
        self.room.notify()
        return items

    def bookmark_at(self, position: int) -> Any:
        """Return the bookmark of the item before ``position``, and forget the earlier ones."""
        bookmarks = self._bookmarks
        while bookmarks and bookmarks[0][0] <= position:
            at, bookmark = bookmarks.popleft()
            if at == position:
                return bookmark
        return None

    @property
    def exhausted(self) -> bool:
        return self.ended and self._error is None and not self._items

    async def _fill(self, count: int) -> None:
        self._needed = count
        await self._filled.until(lambda: len(self._items) >= count or self.ended)
