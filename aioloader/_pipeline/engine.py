"""A loader's own thread and loop, which own its crew and run one pass at a time.

On the caller's loop, the pipeline would starve during every blocking training step.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable

from aioloader._base.blocking import wind_down
from aioloader._base.caller import Caller, running_loop
from aioloader._base.context import CONCURRENCY, LOADER, ON_A_LOOP, TRAFFIC
from aioloader._base.deferred import anyio, asyncio, preload
from aioloader._base.pulse import Pulse
from aioloader._base.tasks import task_group
from aioloader._datasets.awaiting import AWAITER, Awaiter
from aioloader._order import State
from aioloader._pipeline.consumer_calls import ConsumerCalls
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.outbox import Outbox
from aioloader._pipeline.pace import Pace
from aioloader._pipeline.plan import Planner
from aioloader._pipeline.residence import Residence
from aioloader._pipeline.settings import Settings
from aioloader._pipeline.stages import Stages
from aioloader._storage.lanes import current_lane
from aioloader._workers import Crew, Program

preload("anyio._backends._asyncio", "anyio._core._synchronization", "anyio.to_thread")
preload("aioloader._storage.courier")

_EXIT_SECONDS = 2.0

_running: weakref.WeakSet[Engine] = weakref.WeakSet()


class Pass:
    """One iteration over a loader."""

    def __init__(
        self, epoch: int, start: State | None, caller: Caller, *, rolls_over: bool = False
    ) -> None:
        self.began = time.perf_counter()
        self.epoch = epoch
        self.start = start
        self.rolls_over = rolls_over
        """Whether to go on with the next epoch if ``start`` has nothing left."""
        self.final: State | None = None
        self.steps = 0
        """How many batches there are, known with ``final``."""
        self.outbox = Outbox()
        self.calls = ConsumerCalls(self.outbox.arrivals)
        self.caller = caller
        self.context = contextvars.copy_context()
        self.context.run(ON_A_LOOP.set, caller.loop is not None)
        self.stopped: str | None = None
        self.stopping = Pulse()

    def stop(self, why: str = "it was dropped") -> None:
        """End this pass's work, from any thread."""
        self.stopped = self.stopped or why
        self.stopping.notify()
        self.outbox.discard()
        self.outbox.end()

    def needs_consumer(self) -> bool:
        return self.outbox.has_news() or bool(self.calls.pending)

    def state(self) -> State | None:
        """Return the state after the batches taken so far, or ``None`` at a fresh start."""
        if self.complete:
            return self.final
        last = self.outbox.last
        return self.start if last is None else last.after()

    @property
    def complete(self) -> bool:
        """Whether the consumer has taken every batch."""
        return self.final is not None and self.outbox.taken == self.steps


class Engine:
    """It starts with its first pass. Once closed, it stays closed.

    ``fork`` is called on the consumer's thread, once the dataset is open and before it is read.
    """

    def __init__(
        self,
        planner: Planner,
        settings: Settings,
        meter: Meter,
        crew: Crew,
        program: Callable[[], Program],
        *,
        courier: bool = False,
        fork: Callable[[], None] | None = None,
    ) -> None:
        self.crew = crew
        self.meter = meter
        self.residence = Residence(planner.residents)
        self._planner = planner
        self._has_courier = courier
        self._fork = fork
        self.inherited = False
        """Whether this is a copy in a forked process, which lacks the thread."""
        self._settings = settings
        self._program: Callable[[], Program] | None = program
        self._pace = Pace(settings, crew.size, meter)
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        self._pass: Pass | None = None
        self._callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._closing = self._finished = False
        self._changed = Pulse()

    @property
    def usable(self) -> bool:
        """False once closed, and in a forked copy of the process, which lacks the thread."""
        return not self._closing and self._pid == os.getpid()

    def submit(self, pass_: Pass) -> None:
        """Start a pass without waiting, and stop the one before it."""
        older, self._pass = self._pass, pass_
        self._callers.add(pass_.caller)
        if older is not None:
            older.stop("a newer pass over the loader has started")
        if self._thread is None:
            self._thread = threading.Thread(
                None, self._live, "aioloader", [pass_.context], daemon=True
            )
            _running.add(self)
            try:
                self._thread.start()
            except BaseException:  # After Ctrl-C the thread may yet run, and must end by itself.
                self.shut()
                self.residence.leave()
                raise
        self._changed.notify()

    def refuse_if_inherited(self) -> None:
        if self.inherited:
            raise RuntimeError(
                "This iterator was started in another process, and a fork does not copy its "
                "workers. Iterate the loader again in this one."
            )

    def shut(self) -> None:
        """Begin to close, from any thread."""
        if self._pid != os.getpid():
            return
        self._closing = True
        if self._pass is not None:
            self._pass.stop("the loader was closed")
        if self._thread is None:
            self.residence.leave()
        self._changed.notify()

    def close(self, timeout: float | None = None) -> None:
        self.shut()
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout)

    async def aclose(self) -> None:
        self.shut()
        if self._pid != os.getpid():
            return
        with anyio.CancelScope(shield=True):
            if self._thread is not None and self._thread.is_alive():
                await self._changed.until(lambda: self._finished)
                while self._thread.is_alive():  # Its last few instructions.
                    await asyncio.sleep(0.0002)
            for caller in list(self._callers):
                await caller.drain()
            if self.residence.loop in (None, running_loop()):
                await self.residence.left()

    def _live(self, first: contextvars.Context) -> None:
        """Start and end the crew while no loop is running, since both block."""
        try:
            with contextlib.ExitStack() as stack:
                try:
                    first.run(self.crew.warm)
                    loop = asyncio.new_event_loop()
                    loop.slow_callback_duration = 1.0  # Debug mode would report our imports.
                    stack.callback(wind_down, loop)
                    loop.run_until_complete(self._serve())
                finally:
                    self.crew.close()
        except BaseException as error:
            if self._pass is not None:
                self._pass.outbox.end(error)
        finally:
            self.residence.leave()
            self._closing = self._finished = True
            self._changed.notify()

    async def _serve(self) -> None:
        served = None
        while True:
            await self._changed.until(lambda: self._closing or self._pass is not served)
            if self._closing or (served := self._pass) is None:
                break
            await asyncio.create_task(self._supervise(served), context=served.context)
        self.residence.leave()
        if self.residence.loop is running_loop():
            with contextlib.suppress(Exception):  # It has been logged.
                await self.residence.left()

    async def _supervise(self, pass_: Pass) -> None:
        async def stop_when_told(scope: anyio.CancelScope) -> None:
            await pass_.stopping.until(lambda: pass_.stopped)
            scope.cancel()

        error = None
        try:
            async with task_group() as group:
                group.start_soon(stop_when_told, group.cancel_scope)
                await self._run(pass_)
                group.cancel_scope.cancel()
        except BaseException as raised:
            error = raised
        pass_.outbox.end(error)

    async def _run(self, pass_: Pass) -> None:
        settings, meter = self._settings, self.meter
        awaiter = Awaiter(pass_.caller, settings.concurrency, settings.timeout, meter.serial)
        TRAFFIC.set(meter.traffic)
        LOADER.set(meter.traffic)
        CONCURRENCY.set(settings.concurrency)
        AWAITER.set(awaiter)
        meter.begin(pass_.began)
        await self.residence.enter(pass_.caller)
        async with contextlib.AsyncExitStack() as stack:
            lane = stack.enter_context(current_lane())  # Connections stay open for the whole pass.
            if self._has_courier:
                from aioloader._storage.courier import courier_for

                await stack.enter_async_context(courier_for(lane))
            if self._fork is not None:
                # No thread of this loader is at work yet, so none holds a lock.
                await self._planner.dataset._open()
                await pass_.calls.ask(self._fork)
                self._fork = None
            steps, final = await self._run_epoch(pass_, awaiter)
            if not steps and pass_.rolls_over:
                pass_.epoch += 1
                start = final.at_epoch(pass_.epoch, settings.world_size)
                pass_.start = dataclasses.replace(start, source=final.source)
                steps, final = await self._run_epoch(pass_, awaiter)
        pass_.steps, pass_.final = steps, final

    async def _run_epoch(self, pass_: Pass, awaiter: Awaiter) -> tuple[int, State]:
        planner, meter = self._planner, self.meter
        async with planner.plan(pass_.start, pass_.epoch, awaiter, meter) as plan:
            meter.opened()
            if self._program is not None:
                await self.crew.load(self._program())
                self._program = None
            meter.ready()
            stages = Stages(
                plan,
                planner.dataset,
                self._settings,
                self.crew,
                awaiter,
                self._pace,
                meter,
                pass_.outbox,
            )
            await stages.run()
            return stages.planned, plan.final()


def _mark_inherited() -> None:
    for engine in _running:
        engine.inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_inherited)


@atexit.register
def _close_all() -> None:
    engines = list(_running)
    for engine in engines:
        engine.shut()
    for engine in engines:
        engine.close(_EXIT_SECONDS)
