"""Counting as the pipeline runs. Nothing is timed per sample, so it costs next to nothing."""

import contextlib
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from aioloader._base.context import Traffic
from aioloader._pipeline.stats import StageStats, Stats, diagnose
from aioloader._workers import Reply

logger = logging.getLogger("aioloader")

_MOST_SPANS = 20_000

_Span = tuple[str, float, float]
"""A track of the timeline, a start and a duration."""


class Gauge:
    """One stage's busy time, and the batches that wait in it."""

    def __init__(self, name: str, spans: deque[_Span]) -> None:
        self.busy = 0.0
        self.queued = 0
        self.queued_sum = 0
        self._name = name
        self._spans = spans
        self._inside = 0
        self._since = 0.0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Count the time in which at least one task is in here."""
        if not self._inside:
            self._since = time.perf_counter()
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                seconds = time.perf_counter() - self._since
                self.busy += seconds
                self._spans.append((self._name, self._since, seconds))


class Meter:
    """One loader's figures, over all its passes."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=_MOST_SPANS)
        self.plan, self.fetch, self.build, self.deliver = self._gauges = [
            Gauge(name, self._spans) for name in ("plan", "fetch", "build", "deliver")
        ]
        self.traffic = Traffic()
        self.batches = self.samples = self.padded = self.restarts = self.workers = 0
        self.seconds = self.waited = self.startup = self.fetch_stall = 0.0
        self._skips: list[tuple[Any, str]] = []
        self._jobs = 0
        self._starting_since: float | None = None

    def begin(self, opened_since: float) -> None:
        """Note that a pass is ready to plan."""
        self.fetch.queued = self.build.queued = 0
        self._starting_since = opened_since

    def skip(self, key: Any, reason: str) -> None:
        self._skips.append((key, reason))
        logger.warning("Skipped sample %r: %s", key, reason)

    def built(self, reply: Reply, ready: int) -> None:
        self.build.busy += reply.seconds
        self.traffic.add(reply.traffic)
        started = time.perf_counter() - reply.seconds
        self._spans.append((f"build (worker {reply.member})", started, reply.seconds))
        if self._starting_since is not None:
            self.startup += started - self._starting_since
            self._starting_since = None
        self._jobs += 1
        self.deliver.queued = ready
        for gauge in self._gauges:
            gauge.queued_sum += gauge.queued

    def consumer_waited(self, since: float, until: float) -> None:
        self.waited += until - since
        self._spans.append(("consumer waiting", since, until - since))

    def stats(self, restarts: int, *, awaits: bool) -> Stats:
        stages = {
            gauge._name: StageStats(gauge.busy, gauge.queued_sum / max(self._jobs, 1))
            for gauge in self._gauges
        }
        loads = {
            "consumer": self.seconds - self.waited,
            "plan": self.plan.busy,
            "fetch": min(self.fetch_stall, self.fetch.busy),
            "build": self.build.busy / max(self.workers, 1),
        }
        loads["deliver"] = self.waited - self.startup - sum(list(loads.values())[1:])
        bottleneck, advice = diagnose(loads if self.batches else {}, awaits=awaits)
        return Stats(
            batches=self.batches,
            samples=self.samples,
            seconds=self.seconds,
            batches_per_second=self.batches / self.seconds if self.seconds else 0.0,
            samples_per_second=self.samples / self.seconds if self.seconds else 0.0,
            waited=self.waited,
            workers=self.workers,
            stages=stages,
            bytes_fetched=self.traffic.bytes_fetched,
            cache_hits=self.traffic.cache_hits,
            retries=self.traffic.retries,
            restarts=self.restarts + restarts,
            skipped=[key for key, _ in self._skips],
            skip_reasons=[reason for _, reason in self._skips],
            padded=self.padded,
            bottleneck=bottleneck,
            advice=advice,
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest spans in the Trace Event format."""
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
