"""The consumer's end of a pass, for ``async for`` and plain ``for`` alike."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

from aioloader._base.coroutines import CallerLoop
from aioloader._engine.engine import Engine
from aioloader._engine.epoch_pass import EpochPass

_YIELD_SECONDS = 0.001
"""Even if batches are always ready, other tasks get the consumer's loop this often."""


class Batches:
    """The iterator of a ``DataLoader``. Its pass starts at the first ``next``, and ends with it.

    Cancelling ``anext`` loses nothing. Tasks may share it, and each batch goes to one of them.
    """

    _engine: Engine

    def __init__(self, begin: Callable[..., tuple[Engine, EpochPass]]) -> None:
        self._begin = begin
        self._beginning = threading.Lock()
        self._pass: EpochPass | None = None
        self._closed = self._failed = False
        self._yield_due = 0.0

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pass_ = self._pass or self._start(CallerLoop())
        self._engine.refuse_if_inherited()
        dispatcher, output = pass_.dispatcher, pass_.output
        try:
            while (result := dispatcher.take()) is None:
                if output.exhausted:
                    if self._goes_on_after(pass_):
                        return next(self)
                    raise self._error_at_end(pass_) or StopIteration
                with dispatcher.stats.consumer_waiting():
                    output.arrivals.block_until(pass_.needs_consumer)
                    pass_.calls.make()
        except StopIteration:
            raise
        except BaseException:
            if not pass_.stopped:  # It is an error of the pass, or Ctrl-C.
                self._engine.close()
            raise
        return result[0]

    async def __anext__(self) -> Any:
        pass_ = self._pass or self._start(CallerLoop(asyncio.get_running_loop()))
        self._engine.refuse_if_inherited()
        dispatcher, output = pass_.dispatcher, pass_.output
        if output.ready and perf_counter() > self._yield_due:
            await asyncio.sleep(0)
            self._yield_due = perf_counter() + _YIELD_SECONDS
        while (result := dispatcher.take()) is None:
            if output.exhausted:
                if self._goes_on_after(pass_):
                    return await anext(self)
                if output.error is not None and not pass_.stopped:
                    await self._engine.aclose()
                raise self._error_at_end(pass_) or StopAsyncIteration
            with dispatcher.stats.consumer_waiting():
                await output.arrivals.until(pass_.needs_consumer)
                pass_.calls.make()
            self._yield_due = perf_counter() + _YIELD_SECONDS
        dispatcher.stats.async_step_begins()
        return result[0]

    def steps_counted(self) -> int:
        """Run a pass that only counts its steps, and return their number."""
        next(self, None)
        assert self._pass is not None
        return self._pass.steps_counted

    def close(self) -> None:
        """End this pass's work, as dropping the iterator does."""
        if self._pass is not None:
            self._pass.stop("it was closed")
        self._closed = True

    async def aclose(self) -> None:
        """Like ``close``, and wait until the dataset's cancelled coroutines have unwound."""
        self.close()
        if self._pass is not None:
            await self._pass.caller.drain()

    def _start(self, caller: CallerLoop) -> EpochPass:
        with self._beginning:
            if self._pass is None:
                self._engine, self._pass = self._begin(caller)
                weakref.finalize(self, self._pass.stop).atexit = False
            return self._pass

    def _goes_on_after(self, pass_: EpochPass) -> bool:
        """Change to another pass, if this one was ended by a batch that has since been skipped."""
        with self._beginning:
            if self._pass is pass_ and (pass_.successor or pass_.failed_on_a_skipped_batch):
                self._engine, self._pass = self._begin(pass_.caller, after=pass_)
            return self._pass is not pass_

    def _error_at_end(self, pass_: EpochPass) -> BaseException | None:
        """Return what to raise, or ``None`` at the true end. An epoch never ends short quietly."""
        error = pass_.output.take_error()
        if error is not None:
            self._failed = True
            if isinstance(error, StopIteration | StopAsyncIteration):
                wrapper = RuntimeError(f"The dataset or collate_fn raised {type(error).__name__}.")
                wrapper.__cause__ = error
                return wrapper
            return error
        if self._closed or pass_.complete:
            return None
        why = "it raised an error" if self._failed else pass_.stopped
        return RuntimeError(f"This pass is over, because {why}. Iterate the loader again.")
