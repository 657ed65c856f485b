"""The timers behind the statistics, and the timeline that they write."""

import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

_MOST_STRETCHES = 256

Span: TypeAlias = tuple[str, float, float]
"""A track of the timeline, a start and a duration."""


class StageTimer:
    """Times one stage as a context manager, and counts the batches that wait in it."""

    def __init__(self, name: str, spans: deque[Span]) -> None:
        self.name = name
        self.finished = 0.0
        """The seconds of the work that has ended."""
        self.queued = 0
        self.queued_sum = 0
        self._spans = spans
        self._inside = 0
        self._since = 0.0

    @property
    def busy(self) -> float:
        """The seconds in which at least one task was at work, the work at hand included."""
        return self.finished + (time.perf_counter() - self._since if self._inside else 0.0)

    def __enter__(self) -> None:
        if not self._inside:
            self._since = time.perf_counter()
        self._inside += 1

    def __exit__(self, *_: object) -> None:
        self._inside -= 1
        if not self._inside:
            seconds = time.perf_counter() - self._since
            self.finished += seconds
            self._spans.append((self.name, self._since, seconds))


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
    import json

    spans, pid = list(spans), os.getpid()
    tracks = {name: tid for tid, name in enumerate(sorted({span[0] for span in spans}), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
        for name, tid in tracks.items()
    ]
    ends = dict.fromkeys(tracks, 0)
    for name, start, seconds in spans:
        # A worker's span is dated by its result, and spans on one track must not overlap.
        begin = max(int(start * 1e6), ends[name])
        ends[name] = begin + int(seconds * 1e6)
        span = {"ph": "X", "name": name, "ts": begin, "dur": ends[name] - begin}
        events.append({**span, "pid": pid, "tid": tracks[name]})
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events}, file)
