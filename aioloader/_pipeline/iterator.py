"""The consumer's end of a pass, for ``async for`` and plain ``for`` alike."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Self

from aioloader._base.caller import Caller
from aioloader._base.deferred import asyncio
from aioloader._pipeline.engine import Engine, Pass
from aioloader._pipeline.outbox import Delivery

_TURN_SECONDS = 0.001
"""With batches always ready, other tasks still get the caller's loop this often."""


class Batches:
    """Starts its pass at the first ``next``, and ends it when dropped.

    Cancelling ``anext`` loses nothing. Tasks may share it, and each batch goes to one of them.
    """

    _engine: Engine

    def __init__(self, begin: Callable[[Caller], tuple[Engine, Pass]]) -> None:
        self._begin = begin
        self._beginning = threading.Lock()
        self._pass: Pass | None = None
        self._over = self._failed = False
        self._clock = self._turn_ends = self._waited_until = 0.0

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pass_ = self._pass or self._start(Caller())
        self._engine.refuse_if_inherited()
        outbox = pass_.outbox
        try:
            while (delivery := outbox.take()) is None:
                if outbox.ended and not outbox.ready:
                    raise self._ending(pass_) or StopIteration
                since = perf_counter()
                outbox.arrivals.block_until(pass_.needs_consumer)
                pass_.calls.make()
                self._waited(since)
        except StopIteration:
            raise
        except BaseException:
            if not pass_.stopped:  # An error, or Ctrl-C.
                self._engine.close()
            raise
        return self._count(delivery)

    async def __anext__(self) -> Any:
        pass_ = self._pass or self._start(Caller(asyncio.get_running_loop()))
        self._engine.refuse_if_inherited()
        outbox = pass_.outbox
        if self._clock > self._turn_ends and outbox.ready:
            await asyncio.sleep(0)
            self._turn_ends = perf_counter() + _TURN_SECONDS
        while (delivery := outbox.take()) is None:
            if outbox.ended and not outbox.ready:
                if outbox.error is not None and not pass_.stopped:
                    await self._engine.aclose()
                raise self._ending(pass_) or StopAsyncIteration
            since = perf_counter()
            try:
                await outbox.arrivals.until(pass_.needs_consumer)
                pass_.calls.make()
            finally:
                self._turn_ends = self._waited(since) + _TURN_SECONDS
        self._engine.meter.step_begins()
        return self._count(delivery)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Count a wait on the outbox by a consumer that has conditions of its own."""
        if self._pass is None:
            self._start(Caller())
        since = perf_counter()
        try:
            yield
        finally:
            self._waited(since)

    def close(self) -> None:
        """End this pass's work, as dropping the iterator does."""
        if self._pass is not None:
            self._pass.stop("it was closed")
        self._over = True

    async def aclose(self) -> None:
        self.close()
        if self._pass is not None:
            await self._pass.caller.drain()

    def _start(self, caller: Caller) -> Pass:
        with self._beginning:
            if self._pass is None:
                self._clock = perf_counter()
                self._engine, self._pass = self._begin(caller)
                self._waited(self._clock)
                weakref.finalize(self, self._pass.stop).atexit = False
            return self._pass

    def _waited(self, since: float) -> float:
        # Tasks that share this iterator wait at the same time, which counts once.
        since, self._waited_until = max(since, self._waited_until), perf_counter()
        self._engine.meter.consumer_waited(since, self._waited_until)
        self._engine.meter.seconds += self._waited_until - self._clock
        self._clock = self._waited_until
        return self._waited_until

    def _count(self, delivery: Delivery) -> Any:
        step, batch, skips = delivery
        meter, now = self._engine.meter, perf_counter()
        meter.seconds += now - self._clock
        self._clock = now
        meter.batches += 1
        meter.samples += len(step.task.keys) + step.task.pads - len(skips)
        meter.padded += step.padded
        for skip in skips:
            meter.skip(*skip)
        return batch

    def _ending(self, pass_: Pass) -> BaseException | None:
        """Return what to raise, or ``None`` at the true end. An epoch never ends short quietly."""
        error, pass_.outbox.error = pass_.outbox.error, None
        if error is not None:
            self._failed = True
            if isinstance(error, StopIteration | StopAsyncIteration):
                wrapper = RuntimeError(f"The dataset or collate_fn raised {type(error).__name__}.")
                wrapper.__cause__ = error
                return wrapper
            return error
        if self._over or pass_.complete:
            return None
        why = "it raised an error" if self._failed else pass_.stopped
        return RuntimeError(f"This pass is over, because {why}. Iterate the loader again.")
