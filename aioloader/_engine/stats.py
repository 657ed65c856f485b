"""Counting as the pipeline runs. Workers report once a job, so it costs next to nothing."""

import asyncio
import contextlib
import logging
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from time import perf_counter
from typing import Any

from aioloader._base.context import IOStats
from aioloader._base.errors import printable
from aioloader._base.work import StepFigures, StepTimes
from aioloader._engine.report import (
    MOSTLY,
    Setup,
    Span,
    StageStats,
    Stats,
    advise,
    bottleneck,
    source_stats,
    step_stats,
)
from aioloader._engine.tasks import PlannedBatch
from aioloader._workers import JobResult

logger = logging.getLogger("aioloader")

_MOST_SPANS = 20_000
"""The timeline keeps only the latest spans, so that its memory is bounded."""
_MOST_STRETCHES = 256


class StageTimer:
    """Times one stage as a context manager, and counts the batches that wait in it."""

    def __init__(self, name: str, spans: deque[Span]) -> None:
        self.name = name
        self.finished = 0.0
        """The seconds of the work that has ended."""
        self.queued = 0
        self.queued_sum = 0
        self.steps = StepTimes()
        self._traced: dict[str, tuple[int, float]] = {}
        self._spans = spans
        self._inside = 0
        self._since = 0.0

    @property
    def busy(self) -> float:
        """The seconds in which at least one task was at work, the work at hand included."""
        return self.finished + (perf_counter() - self._since if self._inside else 0.0)

    def __enter__(self) -> StepTimes:
        if not self._inside:
            self._since = perf_counter()
        self._inside += 1
        return self.steps

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            seconds = perf_counter() - self._since
            self.finished += seconds
            steps = tuple(self._new_steps()) if self.steps.totals else ()
            self._spans.append((self.name, self._since, seconds, steps))

    def _new_steps(self) -> Iterator[StepFigures]:
        """Yield what each step has added since the last span."""
        for name, calls, seconds in self.steps.figures():
            calls_before, seconds_before = self._traced.get(name, (0, 0.0))
            self._traced[name] = calls, seconds
            yield name, calls - calls_before, seconds - seconds_before


class Coverage:
    """Sums the time that spans cover, with overlaps counted once. They come ordered by end."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._stretches: deque[tuple[float, float]] = deque(maxlen=_MOST_STRETCHES)

    def add(self, start: float, end: float) -> None:
        while self._stretches and self._stretches[-1][1] > start:
            earlier, until = self._stretches.pop()
            self.seconds -= until - earlier
            start = min(start, earlier)
        self._stretches.append((start, end))
        self.seconds += end - start


class StatsCollector:
    """Collects one loader's figures, over all its passes.

    The stages report from the loader's loop, and the iterator from the consumer's thread. No
    counter is written by both, so there is no lock.
    """

    def __init__(self) -> None:
        self.spans: deque[Span] = deque(maxlen=_MOST_SPANS)
        self.plan, self.fetch, self.build, self.deliver = self._stages = [
            StageTimer(name, self.spans) for name in ("plan", "fetch", "build", "deliver")
        ]
        self.serial = StageTimer("fetch (synchronous steps)", self.spans)
        self.coroutines = StageTimer("fetch (coroutines)", self.spans)
        self.io = IOStats()
        self.batches = self.samples = self.padded = self.restarts = self.workers = 0
        self.seconds = self.waited = self.startup = 0.0
        self.fetch_stall = 0.0
        """The seconds in which nothing could be built, because it was still being fetched."""
        self.source_rows: Counter[str] = Counter()
        self._skips: list[tuple[Any, str]] = []
        self.last_skip: tuple[Any, str] | None = None
        """The latest skip of this pass."""
        self._skipped_keys: set[str] = set()
        """The ``repr`` of each key that this pass has on record, since a key need not hash."""
        self._jobs = 0
        self._building, self._building_blocks = Coverage(), Coverage()
        self._workers_downloading = self._startup_for_blocks = 0.0
        self._consumer_clock = self._waited_until = 0.0
        self._consumer_blocking = 0.0
        """The seconds for which the consumer's steps have blocked its own loop."""
        self._timing_step = False
        self._lap_began = 0.0
        self._fetched_before_lap = 0
        self._starting = False
        self._first_job_at: float | None = None

    def pass_begins(self, asked_at: float) -> None:
        """Note, on the loader's loop, when a pass's first batch was asked for."""
        self._lap_began, self._fetched_before_lap = asked_at, self.io.bytes_fetched
        self.last_skip = None
        if not self.source_rows:  # Each pass over a mix goes on with the one before.
            self._skipped_keys = set()

    def data_opened(self) -> None:
        """Count the time so far as the storage's if it downloaded. Otherwise it is start-up."""
        if self.io.bytes_fetched > self._fetched_before_lap:
            seconds = self._lap("open")
            self.fetch.finished += seconds
            self.fetch_stall += seconds

    def ready_to_plan(self) -> None:
        self.startup += self._lap("open")
        self.fetch.queued = self.build.queued = 0
        self._starting, self._first_job_at = True, None

    def job_sent(self, batches: int) -> None:
        self.fetch.queued -= batches
        self.build.queued += batches
        if self._first_job_at is None:
            self._first_job_at = perf_counter()

    def job_built(self, job: JobResult, ready: int) -> None:
        """Count a finished job. ``ready`` batches are waiting for the consumer."""
        io = job.io
        self.io.add(io)
        # A worker that waits for another's download ends with a hit.
        downloading = io.blocked if io.bytes_fetched or io.cache_hits else 0.0
        self._workers_downloading += min(downloading, job.seconds)
        self.build.finished += max(job.seconds - downloading, 0.0)
        started = perf_counter() - job.seconds
        self._building.add(started, started + job.seconds)
        self.spans.append((f"build (worker {job.worker_id})", started, job.seconds, job.steps))
        self.build.steps.add(job.steps)
        if self._starting and self._first_job_at is not None:
            self.startup += max(0.0, started - self._first_job_at)
            self._starting = False
        self._jobs += 1
        self.deliver.queued = ready
        for stage in self._stages:
            stage.queued_sum += stage.queued

    def block_built(self, job: JobResult, ready: int) -> None:
        """Count a finished job on a block, which planning or fetching has waited for."""
        now, startup = perf_counter(), self.startup
        self.job_built(job, ready)
        self._startup_for_blocks += self.startup - startup
        self._building_blocks.add(now - job.seconds, now)

    def skip(self, key: Any, reason: str) -> None:
        self.last_skip = key, reason
        self._skips.append(self.last_skip)
        logger.warning("Skipped sample %r: %s", key, printable(reason))

    def skip_once(self, key: Any, reason: str) -> None:
        """Record a skip unless this pass has already, since an endless one meets it for ever."""
        if repr(key) not in self._skipped_keys:
            self._skipped_keys.add(repr(key))
            self.skip(key, reason)

    def consumer_begins(self) -> None:
        """Start the consumer's clock, as it asks for a pass's first batch."""
        self._consumer_clock, self._timing_step = perf_counter(), False

    @contextlib.contextmanager
    def consumer_waiting(self) -> Iterator[None]:
        """Count a wait for a batch. Tasks that wait at the same time count once."""
        since = perf_counter()
        try:
            yield
        finally:
            since = max(since, self._waited_until)
            self._waited_until = self._advance_clock()
            self.waited += self._waited_until - since
            self.spans.append(("consumer waiting", since, self._waited_until - since, ()))

    def count_samples(self, planned: PlannedBatch) -> None:
        """Count the samples, padding, skips and sources of a step that the consumer has taken."""
        if planned.size is None:
            self.samples += len(planned.task.keys) + planned.task.pads
        else:
            self.samples += planned.size
        self.padded += planned.padding
        for skip in planned.skips:
            self.skip_once(*skip)
        if planned.sources is not None:
            self.source_rows.update(planned.sources)

    def batch_taken(self) -> None:
        self.batches += 1
        self._advance_clock()

    def async_step_begins(self) -> None:
        """Time how long it is until the consumer's loop runs its next callback."""
        if not self._timing_step:
            self._timing_step = True
            asyncio.get_running_loop().call_soon(self._async_step_ends, perf_counter())

    def report(self, restarts: int, setup: Setup, mix_cursor: Any = None) -> Stats:
        """Return the figures so far. ``restarts`` are those of the workers that are running."""
        misses = self._workers_downloading / max(self.workers, 1)
        stages = {
            stage.name: StageStats(
                stage.busy + (misses if stage is self.fetch else 0.0),
                stage.queued_sum / max(self._jobs, 1),
            )
            for stage in self._stages
        }
        startup = min(self.startup, self.waited)
        waited = self.waited - startup
        loads = self._loads(waited, misses, setup.awaiting)
        slowest = bottleneck(loads, waited) if self.batches else None
        if slowest in ("plan", "fetch") and self._waited_for_blocks(loads[slowest], misses):
            slowest = "build"
        advice = advise(slowest, setup, loads["fetch"], self.serial.busy, misses)
        steps = self._steps_of(slowest, setup, loads)
        if steps:
            name, _, _ = max(steps, key=lambda figures: figures[2])
            advice = f"The slowest step is {name!r}. {advice}"
        timers = self.plan, self.serial, self.coroutines, self.build
        return Stats(
            batches=self.batches,
            samples=self.samples,
            seconds=self.seconds,
            batches_per_second=self.batches / self.seconds if self.seconds else 0.0,
            samples_per_second=self.samples / self.seconds if self.seconds else 0.0,
            waited=self.waited,
            startup=startup,
            workers=self.workers,
            stages=stages,
            bytes_fetched=self.io.bytes_fetched,
            cache_hits=self.io.cache_hits,
            retries=self.io.retries,
            restarts=self.restarts + restarts,
            skipped=[key for key, _ in self._skips],
            skip_reasons=[reason for _, reason in self._skips],
            padded=self.padded,
            sources=source_stats(self.source_rows, mix_cursor),
            bottleneck=slowest,
            advice=advice,
            steps=step_stats([one for timer in timers for one in timer.steps.figures()], setup),
        )

    def _waited_for_blocks(self, load: float, misses: float) -> bool:
        """Tell whether a stage's load is mostly the workers' time on blocks, as for ``cache``."""
        working = self._building_blocks.seconds - misses
        return working > MOSTLY * load

    def _steps_of(
        self, stage: str | None, setup: Setup, loads: dict[str, float]
    ) -> Sequence[StepFigures]:
        """Return the steps that can have held a stage up."""
        if stage == "build":
            return self.build.steps.figures()
        if stage == "fetch" and "fetch" in setup.awaiting:
            is_serial = self.serial.busy > MOSTLY * loads[stage]
            return (self.serial if is_serial else self.coroutines).steps.figures()
        if stage == "plan" and setup.is_stream:
            # A stream is read while its filters run, and the busiest of them sets the pace.
            if self.serial.busy > MOSTLY * loads[stage]:
                return self.serial.steps.figures()
            if self.coroutines.busy > MOSTLY * loads[stage] and "fetch" not in setup.awaiting:
                return self.coroutines.steps.figures()
            return self.plan.steps.figures()
        return ()

    def _advance_clock(self) -> float:
        before, self._consumer_clock = self._consumer_clock, perf_counter()
        self.seconds += self._consumer_clock - before
        return self._consumer_clock

    def _async_step_ends(self, since: float) -> None:
        self._consumer_blocking += perf_counter() - since
        self._timing_step = False

    def _loads(self, waited: float, misses: float, awaiting: Collection[str]) -> dict[str, float]:
        """Return the seconds that the consumer and each stage would have needed alone."""
        workers, stall = max(self.workers, 1), min(self.fetch_stall, self.fetch.busy)
        loads = {
            "consumer": self.seconds - self.waited,
            "plan": max(self.plan.busy - self._startup_for_blocks, 0.0),
            "fetch": max(stall - self._startup_for_blocks, 0.0) + misses,
            "build": self.build.busy / workers,
            # In what is left of the wait no stage was at work, and batches were in transit.
            "deliver": waited - self.plan.busy - stall - self._building.seconds,
        }
        # Coroutines stand still during a blocking step, which is the consumer's doing.
        unblocked = self.seconds - self._consumer_blocking
        return loads | {stage: min(loads[stage], unblocked) for stage in awaiting}

    def _lap(self, track: str) -> float:
        since, self._lap_began = self._lap_began, perf_counter()
        self.spans.append((track, since, self._lap_began - since, ()))
        self._fetched_before_lap = self.io.bytes_fetched
        return self._lap_began - since
