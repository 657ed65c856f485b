"""Reading a user's iterable into a feed: on a thread, or on the caller's loop if it is async."""

import contextlib
import contextvars
import copy
import inspect
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aioloader._base.caller import Caller, running_loop
from aioloader._base.deferred import anyio, asyncio
from aioloader._base.errors import StateError
from aioloader._base.pulse import Pulse
from aioloader._base.tasks import task_group
from aioloader._order import SAMPLER_EPOCH
from aioloader._pipeline.feed import Feed

logger = logging.getLogger("aioloader")

_GRACE_SECONDS = 0.3
_TURN_SECONDS = 0.001
_END = object()
_ONE_PASS = (
    "Keep one iterator of the loader, or give it an object whose __iter__ or __aiter__ "
    "starts again."
)


def is_stateful(origin: object) -> bool:
    return hasattr(origin, "state_dict") and hasattr(origin, "load_state_dict")


def _check_generator(origin: object) -> None:
    """Say so if another pass has ended this generator, or still has it."""
    if inspect.isasyncgen(origin):
        name, frame, running = origin.__qualname__, origin.ag_frame, origin.ag_running
    elif inspect.isgenerator(origin):
        name, frame, running = origin.__qualname__, origin.gi_frame, origin.gi_running
    else:
        return
    if running:
        raise RuntimeError(f"Another pass is still reading or closing {name}. {_ONE_PASS}")
    if frame is None:
        logger.warning("The generator %s has ended, so this pass is empty. %s", name, _ONE_PASS)


def snapshot(origin: Any) -> dict[str, Any] | None:
    """Return a bookmark for an iterable that can save its own state."""
    return {"state": copy.deepcopy(origin.state_dict())} if is_stateful(origin) else None


_reading: "set[Pump]" = set()
_reader_ended = Pulse()


@dataclass(eq=False)
class Pump:
    """One pass over an iterable, from the feed's position on."""

    origin: Any
    feed: Feed
    seed: int
    epoch: int
    bookmark: dict[str, Any] | None
    """Where to go on from. Without one, the items before the position are read again."""
    every: int
    """A bookmark is taken after this many items."""
    replayed: Callable[[Any], object] = lambda item: None
    convert: Callable[[Any], Any] | None = None
    """Applied to each item before the next is read."""
    rewound: Callable[[], object] = lambda: None
    """Called when the iterable is at the feed's position, before any later item is read."""
    _loop: object = None

    @contextlib.asynccontextmanager
    async def running(self, caller: Caller) -> AsyncIterator[None]:
        with contextlib.closing(self.feed):
            if hasattr(self.origin, "__aiter__"):
                async with task_group() as group:
                    group.start_soon(caller.run, self._read_async)
                    yield
                    group.cancel_scope.cancel()
                return
            run = contextvars.copy_context().run
            thread = threading.Thread(None, run, "aioloader-read", (self._read,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                self.feed.close()
                with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                    while thread.is_alive():  # Joining would block.
                        await anyio.sleep(0.0005)

    def _read(self) -> None:
        try:
            with self._registered():
                _reader_ended.block_until(self._is_alone)
                if not self.feed.closed:
                    replay = self._read_once(self._rewind())
                    self._finish(self._read_once(0) if self._was_left_at_its_end() else replay)
        except BaseException as error:
            self.feed.end(error=error)

    def _read_once(self, replay: int) -> int:
        feed, items = self.feed, iter(self.origin)
        try:
            while not feed.closed:
                if not replay and not feed.has_room():
                    feed.room.block_until(feed.has_room)
                elif (item := next(items, _END)) is _END:
                    break
                else:
                    replay = self._accept(item, replay)
        finally:
            if inspect.isgenerator(items) and items is not self.origin:
                items.close()
        return replay

    async def _read_async(self) -> None:
        try:
            with self._registered():
                await _reader_ended.until(self._is_alone)
                replay = await self._read_once_async(self._rewind())
                if self._was_left_at_its_end():
                    replay = await self._read_once_async(0)
                self._finish(replay)
        except Exception as error:
            self.feed.end(error=error)

    async def _read_once_async(self, replay: int) -> int:
        feed, items, turn_ends = self.feed, aiter(self.origin), 0.0
        try:
            while not feed.closed:
                if not replay and not feed.has_room():
                    await feed.room.until(feed.has_room)
                elif time.monotonic() > turn_ends:  # The stream may never truly wait.
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + _TURN_SECONDS
                elif (item := await anext(items, _END)) is _END:
                    break
                else:
                    replay = self._accept(item, replay)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()
        return replay

    @contextlib.contextmanager
    def _registered(self) -> Iterator[None]:
        self._loop, self._earlier = running_loop(), _reading.copy()
        _reading.add(self)
        try:
            yield
        finally:
            self._earlier = set()
            _reading.discard(self)
            _reader_ended.notify()

    def _is_alone(self) -> bool:
        """Tell whether every stopped pass has left an iterable that keeps its own position.

        A reader that is still inside ``next`` would move it after its state is loaded.
        """
        return not is_stateful(self.origin) or not any(
            one.origin is self.origin and one.feed.closed and one._loop is self._loop
            for one in self._earlier & _reading
        )

    def _was_left_at_its_end(self) -> bool:
        """Tell whether the state of the epoch before was taken just ahead of that epoch's end."""
        return self._loads and not self.feed.produced and not self.feed.closed

    def _rewind(self) -> int:
        """Put the iterable where it should be, and return how many items must be replayed."""
        SAMPLER_EPOCH.set((self.seed, self.epoch))
        _check_generator(self.origin)
        self._began = self.feed.produced
        self._stateful = is_stateful(self.origin)
        loads = self._loads = self._stateful and "state" in (self.bookmark or {})
        calls: list[Callable[[], object]] = []
        if hasattr(self.origin, "set_epoch"):
            calls.append(lambda: self.origin.set_epoch(self.epoch))
        if loads and self.bookmark is not None:
            state = copy.deepcopy(self.bookmark["state"])
            # At an epoch's start the state is the last epoch's, so set_epoch comes after it.
            place = len(calls) if self._began else 0
            calls.insert(place, lambda: self.origin.load_state_dict(state))
        for call in calls:
            call()
        replay = 0 if loads else self._began
        if not replay:
            self.rewound()
        return replay

    def _accept(self, item: Any, replay: int) -> int:
        if self.convert is not None:
            item = self.convert(item)
        if replay:
            self.replayed(item)
            if replay == 1:
                self.rewound()
            return replay - 1
        due = self._stateful and (self.feed.produced + 1 - self._began) % self.every == 0
        self.feed.put(item, snapshot(self.origin) if due else None)
        return 0

    def _finish(self, replay: int) -> None:
        if self.feed.closed:
            return
        if replay:
            raise StateError(
                f"The state was saved after {self._began} items, but there are only "
                f"{self._began - replay} now. Load it with the data that it was saved on."
            )
        self.feed.end(snapshot(self.origin))
