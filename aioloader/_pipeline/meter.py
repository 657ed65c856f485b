"""Counting as the pipeline runs. Nothing is timed per sample, so it costs next to nothing."""

import logging
import os
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from aioloader._base.context import Traffic
from aioloader._base.deferred import asyncio
from aioloader._pipeline.stats import Setup, StageStats, Stats, advise, bottleneck
from aioloader._workers import Reply

logger = logging.getLogger("aioloader")

_MOST_SPANS = 20_000
_MOST_STRETCHES = 256

_Span = tuple[str, float, float]
"""A track of the timeline, a start and a duration."""


class Gauge:
    """One stage's busy time, and the batches that wait in it."""

    def __init__(self, name: str, spans: deque[_Span]) -> None:
        self.finished = 0.0
        self.queued = 0
        self.queued_sum = 0
        self._name = name
        self._spans = spans
        self._inside = 0
        self._since = 0.0

    @property
    def busy(self) -> float:
        """The seconds at work, those of the work at hand included."""
        return self.finished + (time.perf_counter() - self._since if self._inside else 0.0)

    def __enter__(self) -> None:
        """Count the time in which at least one task is in here."""
        if not self._inside:
            self._since = time.perf_counter()
        self._inside += 1

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            seconds = time.perf_counter() - self._since
            self.finished += seconds
            self._spans.append((self._name, self._since, seconds))


class _Coverage:
    """The time that spans cover, overlaps counted once. They come in the order of their ends."""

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


class Meter:
    """One loader's figures, over all its passes."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=_MOST_SPANS)
        self.plan, self.fetch, self.build, self.deliver = self._gauges = [
            Gauge(name, self._spans) for name in ("plan", "fetch", "build", "deliver")
        ]
        self.serial = Gauge("fetch (synchronous steps)", self._spans)
        self.traffic = Traffic()
        self.batches = self.samples = self.padded = self.restarts = self.workers = 0
        self.seconds = self.waited = self.startup = self.fetch_stall = 0.0
        self._skips: list[tuple[Any, str]] = []
        self._jobs = 0
        self._building = _Coverage()
        self._downloading = 0.0
        """What workers spent on their own downloads."""
        self._held = 0.0
        """For how long the consumer's steps have blocked its loop."""
        self._timing_step = False
        self._mark = 0.0
        self._fetched_before = 0
        self._starting = False
        self._first_job_at: float | None = None

    def begin(self, asked_at: float) -> None:
        """Note when a pass's first batch was asked for."""
        self._mark, self._fetched_before = asked_at, self.traffic.bytes_fetched
        self._timing_step = False

    def opened(self) -> None:
        """Note that the data is open. That took start-up time, or storage's if it downloaded."""
        if self.traffic.bytes_fetched > self._fetched_before:
            seconds = self._lap("open")
            self.fetch.finished += seconds
            self.fetch_stall += seconds

    def ready(self) -> None:
        """Note that a pass is ready to plan."""
        self.startup += self._lap("open")
        self.fetch.queued = self.build.queued = 0
        self._starting, self._first_job_at = True, None

    def submitted(self, batches: int) -> None:
        self.fetch.queued -= batches
        self.build.queued += batches
        if self._first_job_at is None:
            self._first_job_at = time.perf_counter()

    def skip(self, key: Any, reason: str) -> None:
        self._skips.append((key, reason))
        logger.warning("Skipped sample %r: %s", key, reason)

    def built(self, reply: Reply, ready: int) -> None:
        traffic = reply.traffic
        self.traffic.add(traffic)
        # A worker that waits for another's download ends with a hit.
        downloading = traffic.blocked if traffic.bytes_fetched or traffic.cache_hits else 0.0
        self._downloading += min(downloading, reply.seconds)
        self.build.finished += max(reply.seconds - downloading, 0.0)
        started = time.perf_counter() - reply.seconds
        self._building.add(started, started + reply.seconds)
        self._spans.append((f"build (worker {reply.member})", started, reply.seconds))
        if self._starting and self._first_job_at is not None:
            self.startup += max(0.0, started - self._first_job_at)
            self._starting = False
        self._jobs += 1
        self.deliver.queued = ready
        for gauge in self._gauges:
            gauge.queued_sum += gauge.queued

    def consumer_waited(self, since: float, until: float) -> None:
        self.waited += until - since
        self._spans.append(("consumer waiting", since, until - since))

    def step_begins(self) -> None:
        """On the consumer's loop, time how long it is until that loop's next turn."""
        if not self._timing_step:
            self._timing_step = True
            asyncio.get_running_loop().call_soon(self._step_ends, time.perf_counter())

    def stats(self, restarts: int, setup: Setup) -> Stats:
        misses = self._downloading / max(self.workers, 1)
        stages = {
            gauge._name: StageStats(
                gauge.busy + (misses if gauge is self.fetch else 0.0),
                gauge.queued_sum / max(self._jobs, 1),
            )
            for gauge in self._gauges
        }
        startup = min(self.startup, self.waited)
        waited = self.waited - startup
        loads = self._loads(waited, misses, setup.awaiting)
        slowest = bottleneck(loads, waited) if self.batches else None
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
            bytes_fetched=self.traffic.bytes_fetched,
            cache_hits=self.traffic.cache_hits,
            retries=self.traffic.retries,
            restarts=self.restarts + restarts,
            skipped=[key for key, _ in self._skips],
            skip_reasons=[reason for _, reason in self._skips],
            padded=self.padded,
            bottleneck=slowest,
            advice=advise(slowest, setup, loads["fetch"], self.serial.busy, misses),
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest spans in the Trace Event format."""
        import json

        spans, pid = list(self._spans), os.getpid()
        tracks = {name: tid for tid, name in enumerate(sorted({span[0] for span in spans}), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
            for name, tid in tracks.items()
        ]
        ends = dict.fromkeys(tracks, 0)
        for name, start, seconds in spans:
            # A worker's span is dated by its reply, and spans on one track must not overlap.
            begin = max(int(start * 1e6), ends[name])
            ends[name] = begin + int(seconds * 1e6)
            span = {"ph": "X", "name": name, "ts": begin, "dur": ends[name] - begin}
            events.append({**span, "pid": pid, "tid": tracks[name]})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    def _step_ends(self, since: float) -> None:
        self._held += time.perf_counter() - since
        self._timing_step = False

    def _loads(self, waited: float, misses: float, awaiting: Collection[str]) -> dict[str, float]:
        """Return the seconds that the consumer and each stage would have needed alone."""
        workers, stall = max(self.workers, 1), min(self.fetch_stall, self.fetch.busy)
        loads = {
            "consumer": self.seconds - self.waited,
            "plan": self.plan.busy,
            "fetch": stall + misses,
            "build": self.build.busy / workers,
            # What is left of the wait: no stage was at work, and batches were in transit.
            "deliver": waited - self.plan.busy - stall - self._building.seconds,
        }
        # Coroutines stand still during a blocking step, which is the consumer's doing.
        return loads | {stage: min(loads[stage], self.seconds - self._held) for stage in awaiting}

    def _lap(self, track: str) -> float:
        since, self._mark = self._mark, time.perf_counter()
        self._spans.append((track, since, self._mark - since))
        self._fetched_before = self.traffic.bytes_fetched
        return self._mark - since
