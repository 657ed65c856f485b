"""One pass over the data: plan, fetch, build and deliver, joined by bounded queues."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from aioloader._base.deferred import asyncio
from aioloader._base.errors import StorageFailure
from aioloader._base.pulse import Pulse
from aioloader._base.tasks import task_group
from aioloader._datasets import Dataset
from aioloader._datasets.awaiting import Awaiter
from aioloader._datasets.keys import joined
from aioloader._pipeline.meter import Meter
from aioloader._pipeline.outbox import Delivery, Outbox
from aioloader._pipeline.pace import Pace
from aioloader._pipeline.plan import Plan, Step
from aioloader._pipeline.recovery import Recovery
from aioloader._pipeline.settings import Settings
from aioloader._pipeline.supplier import Supplier
from aioloader._workers import Crew, Failure, Reply

_MOST_RUNS_AHEAD = 512
_FIRST_JOB = 8
"""A pass starts with jobs of this many batches at most, so that no worker waits for the plan."""


@dataclass
class _Run:
    """Consecutive steps that are fetched together."""

    first: int
    steps: list[Step]
    failures: dict[int, Failure] = field(default_factory=dict)
    fetched: bool = False
    unbuilt: int = 0
    """How many of the steps."""
    changed: Pulse = field(default_factory=Pulse)


_Built = list[tuple[int, Step, Any]]
"""For each step of a job: its number in the pass, and its result or ``Failure``."""

# ``None`` ends a queue. anyio's streams would add a turn of the loop to every send and receive.
_Runs: TypeAlias = "asyncio.Queue[_Run | None]"
_Jobs: TypeAlias = "asyncio.Queue[_Built | None]"


@dataclass
class Stages:
    """Whole batches travel, never samples. Backpressure starts at the outbox."""

    plan: Plan
    dataset: Dataset
    settings: Settings
    crew: Crew
    awaiter: Awaiter
    pace: Pace
    meter: Meter
    outbox: Outbox
    planned: int = 0
    _plan_error: Exception | None = None

    async def run(self) -> None:
        """Fill the outbox. An error is raised once the batches before it are in there."""
        planned: _Runs = asyncio.Queue(1)
        fetched: _Runs = asyncio.Queue(_MOST_RUNS_AHEAD)
        built: _Jobs = asyncio.Queue(self.crew.size)
        async with task_group() as group:
            group.start_soon(self._plan, planned)
            group.start_soon(self._fetch, planned, fetched)
            group.start_soon(self._build, fetched, built)
            await self._deliver(built)
        if self._plan_error is not None:
            raise self._plan_error

    async def _plan(self, output: _Runs) -> None:
        lookahead, in_memory = self.plan.lookahead, self.dataset._awaits

        def stride() -> int:
            return lookahead.stride or min(self.pace.group, _FIRST_JOB + self.planned // 2)

        def must_be_taken() -> int:
            reach = self.pace.reach(lookahead.steps, in_memory=in_memory)
            return self.planned - max(0, reach - stride())

        while True:
            await self.outbox.taken_to(must_be_taken)
            try:
                with self.meter.plan:
                    steps = list(await self.plan.take(stride()))
            except Exception as error:
                self._plan_error, steps = error, []
            if not steps:
                return await output.put(None)
            self.planned += len(steps)
            self.outbox.planned = self.planned, steps[-1]
            self.meter.fetch.queued += len(steps)
            await output.put(_Run(self.planned - len(steps), steps, unbuilt=len(steps)))

    async def _fetch(self, runs: _Runs, output: _Runs) -> None:
        # Workers elsewhere fetch for themselves, but what a coroutine is given is read here.
        fetches = (self.dataset._is_stored and not self.crew.elsewhere) or self.dataset._awaits
        overtake = output if fetches and not self.settings.in_order else None
        async with task_group() as group:
            while run := await runs.get():
                run.fetched = not fetches
                if fetches:
                    group.start_soon(self._keep_fetched, run, overtake)
                if overtake is None:
                    await output.put(run)
        await output.put(None)

    async def _keep_fetched(self, run: _Run, output: _Runs | None) -> None:
        """Make a run's bytes local, await its coroutines, and hold on until it is built."""
        async with contextlib.AsyncExitStack() as stack:
            with self.meter.fetch:
                try:
                    keys = joined([step.task.keys for step in run.steps])
                    await stack.enter_async_context(self.dataset._hold(keys))
                except StorageFailure as error:
                    run.failures = dict.fromkeys(range(len(run.steps)), Failure(error))
                except Exception:
                    pass  # Damage or a bad key: reading meets it again, and names the sample.
                if self.dataset._awaits and not run.failures:
                    await self._supply(run)
            run.fetched = True
            run.changed.notify()
            if output is not None:
                await output.put(run)
            await run.changed.until(lambda: not run.unbuilt)

    async def _supply(self, run: _Run) -> None:
        supplier = Supplier(self.dataset, self.settings, self.awaiter)
        for at, task in enumerate(await supplier.supply([step.task for step in run.steps])):
            if isinstance(task, Failure):
                run.failures[at] = task
            else:
                run.steps[at] = run.steps[at]._replace(task=task)

    async def _build(self, runs: _Runs, output: _Jobs) -> None:
        admitted = 0
        async with task_group() as group:
            while run := await self._next_fetched(runs):
                for job in _jobs_of(run, self.pace.group):
                    due = run.first + job[0] if self.settings.in_order else admitted
                    admitted += len(job)
                    await self.outbox.taken_to(self._admission(admitted, due))
                    group.start_soon(self._build_job, run, job, output)
        await output.put(None)

    async def _next_fetched(self, runs: _Runs) -> _Run | None:
        started = time.perf_counter()
        run = await runs.get()
        if run is not None:
            if self.settings.in_order:
                started = time.perf_counter()
            await run.changed.until(lambda: run.fetched)
            self.meter.fetch_stall += time.perf_counter() - started
        return run

    def _admission(self, admitted: int, due: int) -> Callable[[], int]:
        # The job that holds the next batch due is admitted whatever its size.
        return lambda: min(admitted - self.pace.window, due)

    async def _build_job(self, run: _Run, job: list[int], output: _Jobs) -> None:
        meter, steps = self.meter, [run.steps[at] for at in job]
        meter.submitted(len(job))
        if job[0] in run.failures:
            results = [run.failures[job[0]]]
        else:
            recovery = Recovery([step.task for step in steps], self.dataset, self.settings)
            results = await recovery.run(self.crew, steps[0].member, self._learn)
        meter.build.queued -= len(job)
        run.unbuilt -= len(job)
        run.changed.notify()
        await output.put(list(zip([run.first + at for at in job], steps, results, strict=True)))

    def _learn(self, reply: Reply) -> None:
        window = self.pace.window
        self.pace.observe(reply)
        self.meter.built(reply, len(self.outbox.ready))
        if self.pace.window > window:
            self.outbox.room.notify()

    async def _deliver(self, jobs: _Jobs) -> None:
        early: dict[int, tuple[Step, Any]] = {}
        in_order, arrivals, due = self.settings.in_order, itertools.count(), 0
        while job := await jobs.get():
            with self.meter.deliver:
                early.update((one[0] if in_order else next(arrivals), one[1:]) for one in job)
                job.clear()  # Only the consumer should keep a batch alive.
                while due in early:
                    self._hand_over(*early.pop(due))
                    due += 1
            self.outbox.arrivals.notify()

    def _hand_over(self, step: Step, result: Any) -> None:
        if isinstance(result, Failure):
            raise result.error
        self.outbox.ready.append(Delivery(step, *result))


def _jobs_of(run: _Run, most: int) -> list[list[int]]:
    """Group a run's steps into jobs, each for one worker, in the order of their first steps."""
    jobs: list[list[int]] = []
    filling: dict[int | None, list[int]] = {}
    for at, step in enumerate(run.steps):
        job = filling.get(step.member)
        if at in run.failures:
            jobs.append([at])
        elif job is None or len(job) >= most:
            filling[step.member] = [at]
            jobs.append(filling[step.member])
        else:
            job.append(at)
    return jobs
