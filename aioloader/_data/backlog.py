"""Keeping what was read from a generator or a queue until it is delivered, in whichever pass."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from aioloader._base.errors import StateError
from aioloader._base.waiting import Notifier
from aioloader._base.work import turn_seconds
from aioloader._data.one_shot import OneShot, one_shot_kind

_END, _DELIVERED = object(), object()
_ADVICE = "For more epochs, give the loader an object whose __iter__ or __aiter__ starts again."


def backlog_for(iterable: Any, copy_item: Callable[[Any], Any] | None) -> Backlog | None:
    """Return a backlog if an iterable gives each item only once."""
    if (kind := one_shot_kind(iterable)) is None:
        return None
    is_async = hasattr(iterable, "__aiter__")
    return (AsyncBacklog if is_async else Backlog)(iterable, kind, copy_item)


class Backlog:
    """Stands between a loader and an iterable that gives each item once, for all its passes.

    Items are numbered from the iterable's start. Each is kept from when it is read until its
    batch is delivered, and a pass begins with those that are left. They are copies, which the
    reader copies again if a function of the user's could change them in place.

    A reader's thread adds items, even after its pass has stopped, if it was waiting for one. The
    consumer's thread releases them, and the loader's loop begins passes.
    """

    def __init__(self, iterable: Any, kind: OneShot, copy_item: Callable[[Any], Any] | None):
        self._iterable, self._kind, self._copy = iterable, kind, copy_item
        self._iterator: Any = None
        self._items: deque[Any] = deque()
        self._first = 0
        """The number of the first of ``_items``."""
        self._count = 0
        """The number after the last of them."""
        self._last_batch: list[Any] = []
        """The items that were delivered last, which a trainer that read ahead may hand back."""
        self._ended = self._has_given = False
        self._error: Exception | None = None
        self._changing, self._reading = threading.RLock(), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = [item for item in self._items if item is not _DELIVERED]
        place = {"_first": self._count - len(kept), "_count": self._count, "_ended": self._ended}
        return (
            type(self),
            (self._iterable, self._kind, self._copy),
            {**place, "_items": deque(kept)},
        )

    @property
    def used(self) -> int:
        """How many items come before the next pass's first. It is 0 again after the end."""
        with self._changing:
            left = sum(item is not _DELIVERED for item in self._items)
            return 0 if self._ended and not left else self._count - left

    def begin_pass(self, first: int, replayed: int, room: Callable[[], int]) -> Any:
        """Return a generator of the items from number ``first`` on, for one pass.

        Its first ``replayed`` items were delivered before a checkpoint, and are not kept. ``room``
        tells how many more the pass could take at once.
        """
        self._go_to(first + replayed)
        return self._pass(min(first, self._first), first, first + replayed, room)

    def release(self, start: int, stop: int) -> None:
        """Let go of these items, which are delivered."""
        with self._changing:
            items = self._items
            places = range(max(start - self._first, 0), min(stop - self._first, len(items)))
            if not places.start:
                self._last_batch = [items.popleft() for _ in places]
                self._first += len(places)
            else:  # Batches are delivered out of order.
                self._last_batch = []
                for place in places:
                    items[place] = _DELIVERED
            while items and items[0] is _DELIVERED:
                items.popleft()
                self._first += 1

    def replace(self, number: int, marker: object) -> None:
        """Keep a marker in place of an item that no batch will hold, to save its memory."""
        with self._changing:
            if self._first <= number < self._count:
                self._items[number - self._first] = marker

    def drop_from(self, number: int) -> None:
        """Forget the items at the end that make no batch, as under ``drop_last``."""
        with self._changing:
            while self._items and self._count > number:
                self._items.pop()
                self._count -= 1

    def _go_to(self, number: int) -> None:
        with self._changing:
            kept = [item for item in self._items if item is not _DELIVERED]
            self._first, self._items = self._count - len(kept), deque(kept)
            if self._ended and not kept:
                self._ended, self._iterator = False, None
                # The pass may have been given its start just before the end was read.
                if number != self._first:
                    self._first = self._count = 0
            if number < self._first and number == self._first - len(self._last_batch):
                self._items.extendleft(reversed(self._last_batch))
                self._first, self._last_batch = number, []
            if number < self._first:
                raise StateError(
                    f"The state was saved after {number} items of {self._name}, which has given "
                    f"{self._first} and cannot go back. Load it into a loader over a new one."
                )

    def _pass(self, start: int, first: int, kept_from: int, room: Callable[[], int]) -> Any:
        return self._iterate(start, first, kept_from)

    def _iterate(self, start: int, first: int, kept_from: int) -> Iterator[Any]:
        for number in itertools.count(start):
            if number >= kept_from:
                with self._reading:
                    is_next = number == self._count and not self._ended
                    item = self._read_one() if is_next else _END
                if item is not _END:  # As a rule, an item is passed on as soon as it is read.
                    yield item
                    continue
            if not (self._has(number) or self._has_after_all(number, first)):
                return
            item = self._item(number, kept_from)
            if number >= first:
                yield item

    def _has(self, number: int) -> bool:
        """Read up to an item, and tell whether there is one."""
        if number >= self._count:
            # The reader of a stopped pass may still be waiting for the very item.
            with self._reading:
                while number >= self._count and not self._ended:
                    self._read_one()
        return number < self._count

    def _read_one(self) -> Any:
        """Read and keep the next item, and return it or ``_END``."""
        try:
            iterator = self._started(iter) if self._iterator is None else self._iterator
            return self._add(next(iterator, _END))
        except Exception as error:
            self._note(error)
            raise

    def _has_after_all(self, number: int, first: int) -> bool:
        if not self._start_again(number, first):
            return False
        if not self._has(number):
            raise self._nothing_left()
        return True

    def _start_again(self, number: int, first: int) -> bool:
        """Tell whether a pass would be empty only because an earlier one used the iterator up.

        Some iterators start again after their end, so such a one is asked once more.
        """
        if self._kind == "queue" or number > first or not self._has_given:
            return False
        self._ended, self._iterator = False, None
        return True

    def _item(self, number: int, kept_from: int) -> Any:
        with self._changing:
            # What is gone is asked for only by a replay, or by a pass that has stopped.
            item = self._items[number - self._first] if self._first <= number < self._count else ()
            if number < kept_from:
                self.release(number, number + 1)
        return item

    def _add(self, item: Any) -> Any:
        """Keep an item or note the end, and return what is kept."""
        if item is _END:
            self._ended = True
            return item
        kept = self._copy(item) if self._copy else item
        with self._changing:
            self._items.append(kept)
            self._count += 1
        self._has_given = True
        return kept

    def _started(self, start: Callable[[Any], Any]) -> Any:
        """Return the iterator, which ``start`` makes of the iterable when it is first needed."""
        if self._error is not None:
            raise self._error
        if self._iterator is None:
            self._iterator = self._checked(start(self._iterable))
        return self._iterator

    def _checked(self, iterator: Any) -> Any:
        if inspect.isgenerator(iterator):
            frame, running = iterator.gi_frame, iterator.gi_running
        elif inspect.isasyncgen(iterator):
            frame, running = iterator.ag_frame, iterator.ag_running
        else:
            return iterator
        if running:
            raise RuntimeError(f"Another loader is still reading or closing {self._name}.")
        if frame is None:
            raise self._nothing_left()
        return iterator

    def _note(self, error: Exception) -> None:
        """Have a generator that has failed fail each pass, since none may take that for its end."""
        iterator, self._iterator = self._iterator, None
        is_generator = inspect.isgenerator(iterator) or inspect.isasyncgen(iterator)
        if is_generator and self._kind == "iterator":
            self._error = error

    def _nothing_left(self) -> RuntimeError:
        return RuntimeError(f"{self._name} has ended, so this epoch would be empty. {_ADVICE}")

    @property
    def _name(self) -> str:
        return getattr(self._iterable, "__qualname__", None) or type(self._iterable).__name__


class AsyncBacklog(Backlog):
    """The ``Backlog`` of an async iterable, which the loader enters as it does a user's dataset.

    Cancelling a wait for an async generator would end the generator. So an iterator is read by a
    task that outlives the passes, and ends when the loader closes. A queue is read by each pass.
    """

    def __init__(self, iterable: Any, kind: OneShot, copy_item: Callable[[Any], Any] | None):
        super().__init__(iterable, kind, copy_item)
        self._wanted = 0
        """The task reads while there are fewer items than this."""
        self._raised: Exception | None = None
        """What the task met, until a pass has raised it."""
        self._changed = Notifier()

    async def __aenter__(self) -> None:
        self._task = asyncio.create_task(self._read_on_demand())

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def _pass(self, start: int, first: int, kept_from: int, room: Callable[[], int]) -> Any:
        return self._iterate_async(start, first, kept_from, room)

    async def _iterate_async(
        self, start: int, first: int, kept_from: int, room: Callable[[], int]
    ) -> AsyncIterator[Any]:
        number = start
        try:
            while True:
                if number >= self._count and not await self._wait_for(number, room):
                    if not self._start_again(number, first):
                        return
                    if not await self._wait_for(number, room):
                        raise self._nothing_left()
                items = self._items_from(number) if number >= kept_from else []
                for item in items or [self._item(number, kept_from)]:
                    if number >= first:
                        yield item
                    number += 1
        finally:
            self._wanted = 0
            if self._kind == "queue":
                await self._close_iterator()

    def _items_from(self, number: int) -> list[Any]:
        """Return the kept items from this one on, or none if it is gone."""
        with self._changing:
            if number < self._first:
                return []
            return list(itertools.islice(reversed(self._items), self._count - number))[::-1]

    async def _wait_for(self, number: int, room: Callable[[], int]) -> bool:
        """Wait for an item, and tell whether there is one."""
        if self._kind == "queue" and not self._ended:
            await self._await_some()
            return number < self._count
        self._wanted = number + max(1, room())
        self._changed.notify()
        await self._changed.until(lambda: number < self._count or self._ended or self._raised)
        if number >= self._count and (error := self._raised) is not None:
            self._raised, self._wanted = None, 0
            raise error
        return number < self._count

    async def _await_some(self, until: float = 0.0) -> None:
        """Read one item, and then as many as are wanted ``until`` a time."""
        try:
            iterator = self._started(aiter) if self._iterator is None else self._iterator
            self._add(await anext(iterator))
            while self._count < self._wanted and time.perf_counter() < until:
                self._changed.notify()  # The next item may be long in coming.
                self._add(await anext(iterator))
        except StopAsyncIteration:
            self._add(_END)
        except Exception as error:
            self._note(error)
            raise

    async def _read_on_demand(self) -> None:
        def is_due() -> bool:
            return self._count < self._wanted and not (self._ended or self._raised)

        yield_due = 0.0
        try:
            while True:
                if not is_due():
                    await self._changed.until(is_due)
                try:
                    await self._await_some(yield_due)
                except Exception as error:
                    self._raised = error
                self._changed.notify()
                if time.perf_counter() > yield_due:  # The iterator may never truly wait.
                    await asyncio.sleep(0)
                    yield_due = time.perf_counter() + turn_seconds()
        finally:
            if self._kind == "iterator":
                if inspect.isasyncgen(self._iterator) and not self._ended:
                    self._error = RuntimeError(
                        f"{self._name} was closed with the loader. {_ADVICE}"
                    )
                await self._close_iterator()

    async def _close_iterator(self) -> None:
        iterator, self._iterator = self._iterator, None
        if inspect.isasyncgen(iterator):
            await iterator.aclose()
