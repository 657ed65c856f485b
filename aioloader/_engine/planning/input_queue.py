"""The queue between whoever reads an iterable, on any thread or loop, and the plan stage."""

import time
from collections import deque
from typing import Any

import anyio

from aioloader._base.waiting import Notifier


class InputQueue:
    """Holds items in order, some with the source's state: what it needs to go on after that item.

    It has one producer and one consumer. It has no room before the first ``take``, and then as
    much as the latest ``take`` asked for, so that a source is read no further ahead than needed.
    """

    def __init__(self, position: int = 0, *, timed: bool = False) -> None:
        self.taken = position
        """The position of the next item to be taken."""
        self.produced = position
        """The position of the next item to be put."""
        self.closed = False
        """Whether the consumer wants no more."""
        self.final_source_state: Any = None
        self.room = Notifier()
        self._items: deque[Any] = deque()
        self._arrival_times: deque[float] | None = deque() if timed else None
        self._source_states: deque[tuple[int, Any]] = deque()
        self._capacity = 0
        self._needed = 1
        self._ended = False
        self._error: BaseException | None = None
        self._filled = Notifier()

    def has_room(self) -> bool:
        return len(self._items) < self._capacity or self.closed

    def free_places(self) -> int:
        return self._capacity - len(self._items)

    def put(self, item: Any, source_state: Any = None) -> None:
        if source_state is not None:
            self._source_states.append((self.produced + 1, source_state))
        self.extend([item])

    def extend(self, items: list[Any]) -> None:
        """Put a few items at once. They need room for the first alone."""
        self.produced += len(items)
        if self._arrival_times is not None:
            self._arrival_times += [time.monotonic()] * len(items)
        self._items += items
        if len(self._items) >= self._needed:
            self._filled.notify()

    def end(self, source_state: Any = None, error: BaseException | None = None) -> None:
        """Say that no more items come, because the source has ended or has raised ``error``."""
        self.final_source_state, self._error, self._ended = source_state, error, True
        self._filled.notify()

    def close(self) -> None:
        """Tell the producer to stop."""
        self.closed = True
        self.room.notify()

    async def take(
        self, size: int, most: int, max_wait: float | None = None, *, ranks: int = 0
    ) -> list[Any]:
        """Return from one to ``most`` whole batches of ``size`` items, as one list.

        Fewer items come only at the end, or once the first has waited ``max_wait`` seconds.
        The producer's error is raised when no whole batch is left before it.

        With ``ranks``, a batch waits for that many items after it. If the source ends with fewer,
        the batch leaves as many of its own to them, so that the last has one for each rank.
        """
        self._capacity = size * most + ranks
        self.room.notify()
        await self._until_filled(1 if max_wait is not None else size + ranks)
        if max_wait is not None and self._arrival_times:
            with anyio.move_on_after(self._arrival_times[0] + max_wait - time.monotonic()):
                await self._until_filled(size)
        ended, waiting = self._ended, len(self._items)
        count = min((waiting if ended else waiting - ranks) // size, most) * size or waiting
        if ended and self._error is None and 0 < waiting - count < ranks:
            count -= ranks
        if ended and self._error is not None and waiting < (size if max_wait is None else 1):
            raise self._error
        items = [self._items.popleft() for _ in range(count)]
        if self._arrival_times is not None:
            for _ in range(count):
                self._arrival_times.popleft()
        self.taken += count
        self.room.notify()
        return items

    def source_state_at(self, position: int) -> Any:
        """Return the source's state after ``position`` items, and forget the earlier ones."""
        states = self._source_states
        while states and states[0][0] <= position:
            at, state = states.popleft()
            if at == position:
                return state
        return None

    @property
    def exhausted(self) -> bool:
        """Whether the source has come to its proper end, and every item is taken."""
        return self._ended and self._error is None and not self._items

    async def _until_filled(self, count: int) -> None:
        self._needed = count
        await self._filled.until(lambda: len(self._items) >= count or self._ended)
