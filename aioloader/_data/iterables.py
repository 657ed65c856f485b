"""Reading a user's iterable into a queue: on a thread, or on the consumer's loop if it is async."""

import asyncio
import contextlib
import contextvars
import copy
import inspect
import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from aioloader._base.context import io_context
from aioloader._base.errors import StateError
from aioloader._base.waiting import Notifier, running_loop
from aioloader._base.work import StepTotal, turn_seconds
from aioloader._data.backlog import Backlog
from aioloader._data.script_epochs import changing_epochs
from aioloader._order import SAMPLER_EPOCH
from aioloader._order.state import StreamState

_GRACE_SECONDS = 0.3

_active_readers: "set[IterableReader]" = set()
_reader_ended = Notifier()


def is_stateful(iterable: object) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def source_state(iterable: Any) -> dict[str, Any] | None:
    """Return an iterable's own state in the form of ``StreamState.own``, if it can save one."""
    return {"state": copy.deepcopy(iterable.state_dict())} if is_stateful(iterable) else None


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
        self._items: list[Any] = []
        self._arrival_times: deque[float] | None = deque() if timed else None
        self._source_states: deque[tuple[int, Any]] = deque()
        self.capacity = 0
        self._needed = 1
        """The consumer is woken once this many items wait."""
        self._ended = False
        self._error: BaseException | None = None
        self._filled = Notifier()

    def has_room(self) -> bool:
        return len(self._items) < self.capacity or self.closed

    def free_places(self) -> int:
        return self.capacity - len(self._items)

    def put(self, item: Any) -> None:
        self.produced += 1
        if self._arrival_times is not None:
            self._arrival_times.append(time.monotonic())
        self._items.append(item)
        if len(self._items) >= self._needed:
            self._wake_consumer()

    def put_with_state(self, item: Any, source_state: Any) -> None:
        self._source_states.append((self.produced + 1, source_state))
        self.put(item)

    def extend(self, items: list[Any]) -> None:
        """Put a few items at once. They need room for the first alone."""
        self.produced += len(items)
        if self._arrival_times is not None:
            self._arrival_times += [time.monotonic()] * len(items)
        self._items += items
        if len(self._items) >= self._needed:
            self._wake_consumer()

    def _wake_consumer(self) -> None:
        self._needed = sys.maxsize  # Once is enough, until it asks again.
        self._filled.notify()

    def end(self, source_state: Any = None, error: BaseException | None = None) -> None:
        """Say that no more items come, because the source has ended or has raised ``error``."""
        if not self._ended:
            self.final_source_state, self._error, self._ended = source_state, error, True
        self._filled.notify()

    def close(self) -> None:
        """Tell the producer to stop."""
        self.closed = True
        self.room.notify()

    async def take(self, most: int, least: int, max_wait: float | None = None) -> list[Any]:
        """Return a multiple of ``least`` items, as many as are waiting, but at most ``most``.

        Other numbers come only at the end, or once the first has waited ``max_wait`` seconds.
        The producer's error is raised when too few items are left before it.
        """
        self.capacity = most
        self.room.notify()
        needed = least if max_wait is None else 1
        await self._until_filled(needed)
        if max_wait is not None and self._arrival_times:
            with anyio.move_on_after(self._arrival_times[0] + max_wait - time.monotonic()):
                await self._until_filled(least)

        ended, waiting = self._ended, len(self._items)
        if ended and self._error is not None and waiting < needed:
            raise self._error
        count = min(most, waiting)
        if count > least and not (ended and self._error is None):
            count -= count % least
        items = self._items[:count]
        del self._items[:count]
        if self._arrival_times is not None:
            for _ in range(count):
                self._arrival_times.popleft()
        self.taken += count
        self.room.notify()
        return items

    async def until_more_or_ended(self) -> None:
        await self._until_filled(1)

    def taken_source_states(self) -> dict[int, Any]:
        """Return the source's states that came with the items taken, by position, and drop them."""
        states, found = self._source_states, {}
        while states and states[0][0] <= self.taken:
            position, state = states.popleft()
            found[position] = state
        return found

    @property
    def exhausted(self) -> bool:
        """Whether the source has come to its proper end, and every item is taken."""
        return self._ended and self._error is None and not self._items

    async def _until_filled(self, count: int) -> None:
        def is_filled() -> bool:
            self._needed = count
            return len(self._items) >= count or self._ended

        await self._filled.until(is_filled)


class IterableReader:
    """Reads one epoch of an iterable, from the queue's position on.

    It gets there by loading the iterable's own state from ``start`` or, without one, by reading
    the earlier items again. The iterable's state is saved after every ``save_every`` items.
    """

    convert: Callable[[Any], Any] | None = None
    """Is applied to each item before the next is read."""
    on_replayed: Callable[[Any], object] | None = None
    """Is called with each item that is read again only to reach the position."""
    on_positioned: Callable[[], object] | None = None
    """Is called when the iterable is at the position, before any later item is read."""

    also_saves_before: int = 0
    """How many items before each usual place the state is saved too, for a shortened step."""

    def __init__(
        self,
        iterable: Any,
        queue: InputQueue,
        seed: int,
        start: StreamState,
        save_every: int,
        backlog: Backlog | None,
    ) -> None:
        if backlog is not None:
            iterable = backlog.begin_pass(start.before or 0, queue.produced, queue.free_places)
        self._iterable, self._queue, self._start = iterable, queue, start
        self._seed, self._save_every = seed, save_every
        self.read_time = StepTotal()
        """Is charged the time that the iterable takes to give its items."""
        self._first = queue.produced
        self._stateful = is_stateful(iterable)
        self._loads = self._stateful and start.own is not None
        self._to_replay = 0 if self._loads else self._first
        self._loop: object = None
        self._has_ended = False
        self._yield_due = 0.0
        self._earlier_readers: set[IterableReader] = set()

    async def run(self) -> None:
        """Read until the iterable ends, or until this is cancelled."""
        with contextlib.closing(self._queue):
            if hasattr(self._iterable, "__aiter__"):
                runner = io_context().coroutines
                assert runner is not None
                try:
                    await runner.caller.run(self._read_async)
                except Exception as error:  # The consumer's loop has closed.
                    self._queue.end(error=error)
                return
            run = contextvars.copy_context().run
            thread = threading.Thread(None, run, "aioloader-read", (self._read,), daemon=True)
            thread.start()
            try:
                await _reader_ended.until(lambda: self._has_ended)
            finally:
                self._queue.close()
                with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                    while thread.is_alive():  # Joining would block the loop.
                        await anyio.sleep(0.0005)

    def _read(self) -> None:
        try:
            with self._registered():
                _reader_ended.block_until(self._is_alone)
                if not self._queue.closed:
                    self._position()
                    self._iterate()
                    if self._was_left_at_its_end():
                        self._iterate()
                    self._finish()
        except BaseException as error:
            self._queue.end(error=error)
        finally:
            self._has_ended = True
            _reader_ended.notify()

    async def _read_async(self) -> None:
        try:
            with self._registered():
                await _reader_ended.until(self._is_alone)
                self._position()
                await self._iterate_async()
                if self._was_left_at_its_end():
                    await self._iterate_async()
                self._finish()
        except Exception as error:
            self._queue.end(error=error)

    def _iterate(self) -> None:
        queue, items = self._queue, iter(self._iterable)
        try:
            has_more = True
            while has_more and not queue.closed:
                if self._to_replay or queue.has_room():
                    has_more = self._read_some(items)
                else:
                    queue.room.block_until(queue.has_room)
        finally:
            if inspect.isgenerator(items) and items is not self._iterable:
                items.close()

    def _read_some(self, items: Iterator[Any]) -> bool:
        """Read as many items as there is room for, and return whether there may be more.

        Each joins the queue before the next is asked for, since the iterable may block on that.
        """
        queue, convert = self._queue, self.convert
        left, accept = self._next_stretch()
        began = time.perf_counter()
        try:
            # islice would call iter() again, which rewinds some iterators.
            for item in map(next, itertools.repeat(items, left)):
                accept(item if convert is None else convert(item))
                left -= 1
                if queue.closed:
                    break
        finally:
            self.read_time.seconds += time.perf_counter() - began
        return not left

    async def _iterate_async(self) -> None:
        queue, items = self._queue, aiter(self._iterable)
        try:
            has_more = True
            while has_more and not queue.closed:
                if not (self._to_replay or queue.has_room()):
                    await queue.room.until(queue.has_room)
                elif time.perf_counter() > self._yield_due:  # The iterable may never truly wait.
                    await asyncio.sleep(0)
                    self._yield_due = time.perf_counter() + turn_seconds()
                else:
                    has_more = await self._read_some_async(items)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()

    async def _read_some_async(self, items: AsyncIterator[Any]) -> bool:
        """Work as ``_read_some`` does, but return as soon as the loop's other tasks are due."""
        queue, convert = self._queue, self.convert
        count, accept = self._next_stretch()
        began = time.perf_counter()
        try:
            for _ in range(count):
                item = await anext(items)
                accept(item if convert is None else convert(item))
                if queue.closed or time.perf_counter() > self._yield_due:
                    break
        except StopAsyncIteration:
            return False
        finally:
            self.read_time.seconds += time.perf_counter() - began
        return True

    def _next_stretch(self) -> tuple[int, Callable[[Any], None]]:
        """Return how many items to read in one go, and what to do with each."""
        if self._to_replay:
            return self._to_replay, self._replay
        put = self._put_and_save if self._stateful else self._queue.put
        return max(1, self._queue.free_places()), put

    @contextlib.contextmanager
    def _registered(self) -> Iterator[None]:
        self._loop, self._earlier_readers = running_loop(), _active_readers.copy()
        _active_readers.add(self)
        try:
            yield
        finally:
            self._earlier_readers = set()
            _active_readers.discard(self)
            _reader_ended.notify()

    def _is_alone(self) -> bool:
        """Tell whether every stopped pass has left an iterable that keeps its own position.

        A reader that is still inside ``next`` would move the iterable after its state is loaded.
        """
        return not self._stateful or not any(
            one._iterable is self._iterable and one._queue.closed and one._loop is self._loop
            for one in self._earlier_readers & _active_readers
        )

    def _position(self) -> None:
        """Tell the iterable its epoch, and load its state if there is one."""
        iterable, start = self._iterable, self._start
        SAMPLER_EPOCH.set((self._seed, start.epoch))
        # At an epoch's start the state is the last epoch's, so set_epoch comes after it.
        if self._loads and not self._first:
            self._load()
        if hasattr(iterable, "set_epoch"):
            with changing_epochs([iterable]):
                iterable.set_epoch(start.epoch)
        if self._loads and self._first:
            self._load()
        if not self._to_replay and self.on_positioned:
            self.on_positioned()

    def _load(self) -> None:
        assert self._start.own is not None
        self._iterable.load_state_dict(copy.deepcopy(self._start.own["state"]))

    def _put_and_save(self, item: Any) -> None:
        read = self._queue.produced + 1 - self._first
        if -read % self._save_every in (0, self.also_saves_before):
            self._queue.put_with_state(item, source_state(self._iterable))
        else:
            self._queue.put(item)

    def _replay(self, item: Any) -> None:
        self._to_replay -= 1
        if self.on_replayed:
            self.on_replayed(item)
        if not self._to_replay and self.on_positioned:
            self.on_positioned()

    def _was_left_at_its_end(self) -> bool:
        """Return whether the restored iterable gave nothing.

        It was saved after its last item and before ``StopIteration``, so it must be iterated again.
        """
        return self._loads and not self._queue.produced and not self._queue.closed

    def _finish(self) -> None:
        if self._queue.closed:
            return
        if self._to_replay:
            raise StateError(
                f"The state was saved after {self._first} items, but there are only "
                f"{self._first - self._to_replay} now. Load it with the data that it was saved on."
            )
        self._queue.end(source_state(self._iterable))
