"""The timers behind the statistics, and the timeline that they write."""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from aioloader._base.work import StepFigures, StepTimes

_MOST_STRETCHES = 256

Span: TypeAlias = tuple[str, float, float, tuple[StepFigures, ...]]
"""A track of the timeline, a start, a duration, and the steps that ran in it."""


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
        return self.finished + (time.perf_counter() - self._since if self._inside else 0.0)

    def __enter__(self) -> StepTimes:
        if not self._inside:
            self._since = time.perf_counter()
        self._inside += 1
        return self.steps

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            seconds = time.perf_counter() - self._since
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


def write_trace(spans: Iterable[Span], path: str | os.PathLike[str]) -> None:
    """Write spans to a file in the Trace Event format."""
    spans, pid = list(spans), os.getpid()
    tracks = {name: tid for tid, name in enumerate(sorted({span[0] for span in spans}), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
        for name, tid in tracks.items()
    ]
    ends = dict.fromkeys(tracks, 0)
    for track, start, seconds, steps in spans:
        # A worker's span is dated by its result, and spans on one track must not overlap.
        ends[track] = max(int(start * 1e6), ends[track])
        for name, length in _divided(track, int(seconds * 1e6), steps):
            span = {"ph": "X", "name": name, "ts": ends[track], "dur": length}
            events.append({**span, "pid": pid, "tid": tracks[track]})
            ends[track] += length
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events}, file)


def _divided(track: str, length: int, steps: Iterable[StepFigures]) -> list[tuple[str, int]]:
    """Divide a span's microseconds among its steps. What is left keeps the track's name.

    Coroutines overlap and add up to more than the span, so they share it in proportion.
    """
    spent = [(name, seconds * 1e6) for name, _, seconds in steps]
    scale = length / max(length, sum(one for _, one in spent), 1)
    parts = [(name, int(one * scale)) for name, one in spent if one * scale >= 1]
    rest = length - sum(one for _, one in parts)
    return [*parts, (track, rest)] if rest or not parts else parts
