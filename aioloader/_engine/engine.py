"""The thread and event loop on which a loader's pipeline runs.

On the consumer's own loop, the pipeline would starve during every blocking training step.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import importlib
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import anyio

from aioloader._base.call_threads import PASS_THREADS, PassThreads
from aioloader._base.context import update_io_context
from aioloader._base.coroutines import CallerLoop
from aioloader._base.processes import wait_for_libraries
from aioloader._base.waiting import Notifier, running_loop, task_group, wind_down
from aioloader._engine.contexts import DatasetContexts
from aioloader._engine.dispatcher import Dispatcher
from aioloader._workers import Backend, Program

# anyio loads these at their first use, which would stall the caller's running loop.
for _module in ("anyio._backends._asyncio", "anyio._core._synchronization", "anyio.to_thread"):
    importlib.import_module(_module)

_EXIT_SECONDS = 2.0

_running: weakref.WeakSet[Engine] = weakref.WeakSet()


class Pass:
    """One iteration's work for an engine: a dispatcher, run until it ends or is stopped.

    With this base class the consumer submits the batches itself, as ``aioloader.torch`` does.
    ``EpochPass`` adds the stages that plan them. Only ``stop`` may be called from other threads.
    """

    def __init__(self, dispatcher: Dispatcher, caller: CallerLoop) -> None:
        self.dispatcher, self.output, self.caller = dispatcher, dispatcher.output, caller
        self.context = contextvars.copy_context()
        self.context.run(update_io_context, async_consumer=caller.loop is not None)
        self.stopped: str | None = None
        """Why the pass was stopped from outside, if it was."""
        self.stopping = Notifier()

    async def run(self, engine: Engine) -> None:
        await engine.load_program()
        await self.dispatcher.run()

    def stop(self, why: str = "it was dropped") -> None:
        """End this pass's work, from any thread, and drop the batches that wait."""
        self.stopped = self.stopped or why
        self.stopping.notify()
        self.output.discard()
        self.output.end()


class ConsumerCalls:
    """Calls that the loader's thread needs the consumer's own thread to make, such as a fork.

    The consumer makes them while it waits on ``arrivals`` for a batch.
    """

    def __init__(self, arrivals: Notifier) -> None:
        self.pending: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._arrivals = arrivals

    async def ask(self, function: Callable[[], None]) -> None:
        """Wait until the consumer has called ``function``, and raise what that raised."""
        done: Future[None] = Future()
        self.pending.append((function, done))
        self._arrivals.notify()
        await asyncio.wrap_future(done)

    def make(self) -> None:
        """Make the pending calls on this thread."""
        while self.pending:
            try:
                function, done = self.pending.popleft()
            except IndexError:  # Another thread shares the iterator.
                return
            if done.set_running_or_notify_cancel():
                try:
                    function()
                except Exception as error:
                    done.set_exception(error)
                except BaseException:
                    done.set_exception(RuntimeError("Starting the workers was interrupted."))
                    raise
                else:
                    done.set_result(None)


class Engine:
    """Runs a loader's passes, one at a time, on a background thread with its own event loop.

    It owns that thread, the backend with its workers, and the datasets' async contexts. It is
    new until its first pass starts the thread, then running, then closing, and then finished. A
    closed engine cannot be reused, nor can the copy that a forked process inherits.

    Unless it is ``persistent``, the workers end with each pass, and the next has a new program.

    Any thread may call its methods, but for ``load_program``, which a pass calls on the loop.
    """

    def __init__(
        self,
        backend: Backend,
        make_program: Callable[[], Program],
        context_managers: Sequence[object] = (),
        *,
        persistent: bool = True,
    ) -> None:
        self.backend = backend
        managers = [one for one in context_managers if hasattr(type(one), "__aenter__")]
        self._contexts = DatasetContexts(managers) if managers else None
        self.persistent = persistent
        self.make_program = make_program
        """Returns what the workers run."""
        self.is_loaded = False
        """Whether the workers have been given that."""
        self.inherited = False
        """Whether this is a copy in a forked process, which lacks the thread."""
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._pass: Pass | None = None
        self._callers: weakref.WeakSet[CallerLoop] = weakref.WeakSet()
        self._closing = self._finished = False
        self._changed = Notifier()

    @property
    def usable(self) -> bool:
        return not self._closing and self._pid == os.getpid()

    @property
    def is_idle(self) -> bool:
        """Whether no pass has a batch left to deliver."""
        return self._pass is None or self._pass.output.exhausted

    def start(self, pass_: Pass) -> None:
        """Start a pass without waiting, and stop the one before it."""
        older, self._pass = self._pass, pass_
        self._callers.add(pass_.caller)
        if older is not None:
            older.stop("a newer pass over the loader has started")
        if self._thread is None:
            self._thread = threading.Thread(None, self._run_thread, "aioloader", daemon=True)
            _running.add(self)
            try:
                self._thread.start()
            except BaseException:  # After Ctrl-C the thread may yet run, and must end by itself.
                self.begin_close()
                self._begin_exit()
                raise
        self._changed.notify()

    async def enter_contexts(self, caller: CallerLoop) -> None:
        """Enter the datasets that are async context managers, unless they are entered already."""
        if self._contexts is not None:
            await self._contexts.enter(caller)

    async def load_program(self) -> None:
        """Give the workers their program, unless an earlier pass has."""
        if not self.is_loaded:
            await self.backend.load(self.make_program())
            self.is_loaded = True

    def refuse_if_inherited(self) -> None:
        if self.inherited:
            raise RuntimeError(
                "This iterator was started in another process, and a fork does not copy its "
                "workers. Iterate the loader again in this one."
            )

    def begin_close(self) -> None:
        """Stop the pass and tell the thread to end, without waiting. It is safe in a finalizer."""
        if self._pid != os.getpid():
            return
        self._closing = True
        if self._pass is not None:
            self._pass.stop("the loader was closed")
        if self._thread is None:
            self._begin_exit()
        self._changed.notify()

    def close(self, timeout: float | None = None) -> None:
        """Close the engine, and block until its thread and workers have ended."""
        self.begin_close()
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)
        # Python forgets that it is to end by SIGINT if another thread is importing meanwhile.
        if isinstance(sys.exception(), KeyboardInterrupt):
            wait_for_libraries()

    async def aclose(self) -> None:
        """Like ``close``, but also wait for users' coroutines and ``__aexit__`` on this loop."""
        self.begin_close()
        if self._pid != os.getpid():
            return
        with anyio.CancelScope(shield=True):
            if self._thread is not None and self._thread.is_alive():
                await self._changed.until(lambda: self._finished)
                while self._thread.is_alive():  # It has only a few instructions left.
                    await asyncio.sleep(0.0002)
            for caller in list(self._callers):
                await caller.drain()
            if self._contexts is not None and self._contexts.loop in (None, running_loop()):
                await self._contexts.exited()

    def _run_thread(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                try:
                    loop = asyncio.new_event_loop()
                    loop.slow_callback_duration = 1.0  # Debug mode would report our imports.
                    stack.callback(wind_down, loop)
                    self._run_passes(loop)
                finally:
                    self.backend.close()
        except BaseException as error:
            if self._pass is not None:
                self._pass.output.end(error)
        finally:
            self._begin_exit()
            self._closing = self._finished = True
            self._changed.notify()

    def _run_passes(self, loop: asyncio.AbstractEventLoop) -> None:
        """Start and end the workers while the loop is stopped, since both block."""
        current, is_warm = None, False
        while current := loop.run_until_complete(self._pass_after(current)):
            if not is_warm:
                current.context.run(self.backend.warm)
                is_warm = True
            loop.run_until_complete(self._run_in_its_context(current))
            if not self.persistent and not self._closing:
                self.backend.unload()
                self.is_loaded = is_warm = False
        loop.run_until_complete(self._exit_contexts())

    async def _run_in_its_context(self, pass_: Pass) -> None:
        # anyio 4.9 never lets go of a loop's root task, whose context must not hold the dataset.
        await asyncio.create_task(self._run_pass(pass_), context=pass_.context)

    async def _pass_after(self, last: Pass | None) -> Pass | None:
        """Wait for a newer pass, and return it, or ``None`` once the engine is closing."""
        await self._changed.until(lambda: self._closing or self._pass is not last)
        return None if self._closing else self._pass

    def _begin_exit(self) -> None:
        if self._contexts is not None:
            self._contexts.begin_exit()

    async def _exit_contexts(self) -> None:
        self._begin_exit()
        if self._contexts is not None and self._contexts.loop is running_loop():
            with contextlib.suppress(Exception):  # DatasetContexts has logged it.
                await self._contexts.exited()

    async def _run_pass(self, pass_: Pass) -> None:
        async def cancel_when_stopped(scope: anyio.CancelScope) -> None:
            await pass_.stopping.until(lambda: pass_.stopped)
            scope.cancel()

        threads = PassThreads(asyncio.get_running_loop(), [])
        PASS_THREADS.set(threads)
        error = None
        try:
            async with task_group() as group:
                group.start_soon(cancel_when_stopped, group.cancel_scope)
                await pass_.run(self)
                group.cancel_scope.cancel()
        except BaseException as raised:
            error = raised
        for pool in threads.made:
            pool.close()
        pass_.output.end(error)


def _mark_inherited() -> None:
    for engine in _running:
        engine.inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_inherited)


@atexit.register
def _close_all() -> None:
    engines = list(_running)
    for engine in engines:
        engine.begin_close()
    for engine in engines:
        engine.close(_EXIT_SECONDS)
