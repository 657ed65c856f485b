"""Reading a user's iterable into a queue: on a thread, or on the consumer's loop if it is async."""

import asyncio
import contextlib
import contextvars
import copy
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from aioloader._base.context import io_context
from aioloader._base.errors import StateError
from aioloader._base.waiting import Notifier, running_loop, task_group
from aioloader._base.work import StepTotal
from aioloader._engine.planning.backlog import Backlog
from aioloader._engine.planning.input_queue import InputQueue
from aioloader._engine.planning.script_epochs import changing_epochs
from aioloader._order import SAMPLER_EPOCH, State

_GRACE_SECONDS = 0.3
_YIELD_SECONDS = 0.001
_END = object()

_active_readers: "set[IterableReader]" = set()
_reader_ended = Notifier()


def is_stateful(iterable: object) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def source_state(iterable: Any) -> dict[str, Any] | None:
    """Return an iterable's own state in the form of ``State.source``, if it can save one."""
    return {"state": copy.deepcopy(iterable.state_dict())} if is_stateful(iterable) else None


def used_before(state: State) -> int:
    """Return how many items of a generator or a queue the passes before a state's had used up."""
    return int((state.source or {}).get("before", 0))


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
        start: State,
        save_every: int,
        backlog: Backlog | None,
    ) -> None:
        if backlog is not None:
            iterable = backlog.begin_pass(used_before(start), queue.produced, queue.free_places)
        self._iterable, self._queue, self._start = iterable, queue, start
        self._save_every = save_every
        self.read_time = StepTotal()
        """Is charged the time that the iterable takes to give its items."""
        self._first = queue.produced
        self._stateful = is_stateful(iterable)
        self._loads = self._stateful and "state" in (start.source or {})
        self._to_replay = 0 if self._loads else self._first
        self._loop: object = None
        self._earlier_readers: set[IterableReader] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Read in the background, from entry until exit."""
        with contextlib.closing(self._queue):
            if hasattr(self._iterable, "__aiter__"):
                runner = io_context().coroutines
                assert runner is not None
                async with task_group() as group:
                    group.start_soon(runner.caller.run, self._read_async)
                    yield
                    group.cancel_scope.cancel()
                return
            run = contextvars.copy_context().run
            thread = threading.Thread(None, run, "aioloader-read", (self._read,), daemon=True)
            thread.start()
            try:
                yield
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
            while not queue.closed:
                if not self._to_replay and not queue.has_room():
                    queue.room.block_until(queue.has_room)
                else:
                    began = time.perf_counter()
                    if (item := next(items, _END)) is _END:
                        return
                    self.read_time.seconds += time.perf_counter() - began
                    self._accept(item)
        finally:
            if inspect.isgenerator(items) and items is not self._iterable:
                items.close()

    async def _iterate_async(self) -> None:
        queue, items, yield_due = self._queue, aiter(self._iterable), 0.0
        try:
            while not queue.closed:
                if not self._to_replay and not queue.has_room():
                    await queue.room.until(queue.has_room)
                elif (began := time.perf_counter()) > yield_due:  # It may never truly wait.
                    await asyncio.sleep(0)
                    yield_due = time.perf_counter() + _YIELD_SECONDS
                elif (item := await anext(items, _END)) is _END:
                    return
                else:
                    self.read_time.seconds += time.perf_counter() - began
                    self._accept(item)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()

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
        SAMPLER_EPOCH.set((start.seed, start.epoch))
        # At an epoch's start the state is the last epoch's, so set_epoch comes after it.
        if self._loads and not self._first:
            iterable.load_state_dict(copy.deepcopy(start.source["state"]))
        if hasattr(iterable, "set_epoch"):
            with changing_epochs([iterable]):
                iterable.set_epoch(start.epoch)
        if self._loads and self._first:
            iterable.load_state_dict(copy.deepcopy(start.source["state"]))
        if not self._to_replay and self.on_positioned:
            self.on_positioned()

    def _accept(self, item: Any) -> None:
        if self.convert:
            item = self.convert(item)
        if not self._to_replay:
            read = self._queue.produced + 1 - self._first
            saves = self._stateful and -read % self._save_every in (0, self.also_saves_before)
            self._queue.put(item, source_state(self._iterable) if saves else None)
            return
        self._to_replay -= 1
        if self.on_replayed:
            self.on_replayed(item)
        if not self._to_replay and self.on_positioned:
            self.on_positioned()

    def _was_left_at_its_end(self) -> bool:
        """Tell whether the state of the epoch before was saved just ahead of that epoch's end."""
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
