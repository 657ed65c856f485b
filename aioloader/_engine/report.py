"""A loader's figures as plain data, what they point at, and its timeline as a file."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from aioloader._base.native import CORE
from aioloader._base.work import BATCH_MAP, COLLATE, READ, StepFigures, StepTimes
from aioloader._order.state import CursorState, SourceState, leaves_of

_ADVICE = {
    "consumer": "The loader keeps up, so no setting of it will help.",
    "plan": "The stream or sampler is slow. Move work from it into map(), to use num_workers.",
    "fetch": "Storage is slow. Raise concurrency, or pass a larger cache.",
    "build": "Make it cheaper, or raise num_workers if cores are free.",
    "deliver": "Batches cost more to hand over than to build. Raise batch_size or prefetch_factor.",
}
_SLOW_COROUTINES = "The dataset's coroutines are slow. Raise concurrency."
_SLOW_STEPS = (
    "The steps before an async map are slow, and share one thread. Move work into a map after it, "
    "to use num_workers."
)
_SLOW_FILES = "The streamed files are slow to read. Raise concurrency, or drop stream=True."
_SLOW_MISSES = (
    "Storage is slow, and each worker waits for its own downloads. Add workers, pass a cache that "
    "holds the data, or use map() in place of a wrapper that hides the files."
)
_SLOW_EXECUTOR = "Make it cheaper, or give the executor more workers."
_FEW_REQUESTS = (
    "The stream is quiet, or it or its filter is slow. Unless map() can take over some of that "
    "work, no setting will help."
)

Span: TypeAlias = tuple[str, float, float, tuple[StepFigures, ...]]
"""A track of the timeline, a start, a duration, and the steps that ran in it."""

MOSTLY = 0.75
"""A part that has this share of a stage's load is named as its cause."""
_BEARABLE_WAIT = 0.1
"""A consumer that waits for less than this share of its time has little to gain."""


@dataclass(frozen=True)
class SourceStats:
    rows: int
    """The rows that this loader has delivered. Where a mix is packed, the documents begun."""
    epochs: int
    """The epochs of the source that the whole job has finished, before any resume too."""


def source_stats(rows: Mapping[str, int], cursor: CursorState | None) -> dict[str, SourceStats]:
    """Return each source's figures, given the state of a mix's cursor."""
    figures = {}
    for name, leaf in leaves_of(cursor):
        is_at_its_end = isinstance(leaf, SourceState) and leaf.position == leaf.rows > 0
        if name:
            figures[name] = SourceStats(rows.get(name, 0), leaf.epoch + is_at_its_end)
    return figures


@dataclass(frozen=True)
class StageStats:
    busy: float
    """Seconds at work. For ``build``, summed over the workers."""
    depth: float
    """The mean number of batches in this stage."""


@dataclass(frozen=True)
class StepStats:
    name: str
    """``"read"``, the name of a map's function, ``"collate"`` or ``"batch_map"``."""
    calls: int
    """For ``"read"``, the samples."""
    seconds: float
    """Summed over the workers, and over coroutines that were in flight together."""


@dataclass(frozen=True)
class Stats:
    """Totals over all of a loader's passes. ``dataclasses.asdict`` gives plain data."""

    batches: int
    samples: int
    seconds: float
    """From each pass's first request to its latest batch."""
    batches_per_second: float
    samples_per_second: float
    waited: float
    """The part of ``seconds`` in which the consumer waited for a batch."""
    startup: float
    """The part of ``waited`` that went on opening local data and starting workers."""
    workers: int
    stages: dict[str, StageStats]
    bytes_fetched: int
    cache_hits: int
    retries: int
    restarts: int
    skipped: list[Any]
    """The keys of the samples that ``on_error="skip"`` left out, each once a pass."""
    skip_reasons: list[str]
    padded: int
    """Samples added to even out the ranks, or by ``pad_last``."""
    bottleneck: str | None
    """A stage's name, or ``"consumer"``. Start-up is never blamed."""
    advice: str
    sources: dict[str, SourceStats] = field(default_factory=dict)
    """For each source of a mix, by name."""
    core: str = field(default_factory=lambda: CORE)
    """``"compiled"``, or ``"numpy"`` where aioloader was installed without its C extension."""
    steps: list[StepStats] = field(default_factory=list)
    """The read, each map and the collation, in the order that they run."""

    def __str__(self) -> str:
        share = self.waited / self.seconds if self.seconds else 0.0
        lines = [
            f"{self.samples:,} sample{'s' * (self.samples != 1)} in "
            f"{self.batches:,} batch{'es' * (self.batches != 1)} and {self.seconds:.2f} s: "
            f"{self.samples_per_second:,.0f} samples/s, "
            f"{self.workers} worker{'s' * (self.workers != 1)}",
            f"waited {self.waited:.2f} s ({share:.0%}), of which start-up {self.startup:.2f} s",
            f"{'stage':<8}{'busy s':>9}{'depth':>8}",
            *(f"{name:<8}{one.busy:>9.2f}{one.depth:>8.1f}" for name, one in self.stages.items()),
            *self._step_lines(),
            *(f"{name!r}: {s.rows:,} rows, {s.epochs} epochs" for name, s in self.sources.items()),
            f"fetched {self.bytes_fetched / 1e6:,.1f} MB, cache hits {self.cache_hits:,}, "
            f"retries {self.retries}, restarts {self.restarts}, skipped {len(self.skipped)}, "
            f"padded {self.padded}, {self.core} core",
            f"Bottleneck: {self.bottleneck or 'unknown'}. {self.advice}",
        ]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the same table in a notebook."""
        printer.text(str(self))

    def _step_lines(self) -> list[str]:
        rows = [(one.name, f"{one.seconds:.2f}", f"{one.calls:,}") for one in self.steps]
        width = max([8, *(len(one.name) for one in self.steps)])
        rows = [("step", "seconds", "calls"), *rows] if rows else []
        return [f"{name:<{width}}{seconds:>9} {calls:>11}" for name, seconds, calls in rows]


class Setup(NamedTuple):
    """What kind of loader it is, as far as that changes the advice."""

    awaiting: Collection[str]
    """The stages that wait for coroutines on the consumer's loop."""
    streams_files: bool
    has_deadline: bool
    has_executor: bool
    is_stream: bool
    maps: Sequence[str]
    """The names of the maps, in the order that they run."""


def step_stats(figures: Iterable[StepFigures], setup: Setup) -> list[StepStats]:
    """Sum the figures by name. Filters, and maps inside a user's wrapper, come after the read."""
    times = StepTimes()
    times.add(figures)
    places = {name: at for at, name in enumerate([*setup.maps, COLLATE, BATCH_MAP], 1)}
    steps = [StepStats(*one) for one in times.figures()]
    return sorted(steps, key=lambda one: (one.name != READ, places.get(one.name, 0)))


def bottleneck(loads: Mapping[str, float], waited: float) -> str:
    """Return what sets the pace.

    ``loads`` are the seconds that each stage, and the consumer, would have needed alone. They
    overlap, so the longest sets the pace. ``waited`` is the consumer's wait after start-up.
    """
    if waited < _BEARABLE_WAIT * (waited + loads["consumer"]):
        return "consumer"
    return max(loads, key=loads.__getitem__)


def advise(slowest: str | None, setup: Setup, fetch: float, serial: float, misses: float) -> str:
    """Return the setting to change.

    Of the load on ``fetch``, ``serial`` went on the synchronous steps before coroutines, and
    ``misses`` on the workers' own downloads.
    """
    match slowest:
        case None:
            return "No batch has been delivered yet."
        case "fetch" if 2 * misses > fetch:
            return _SLOW_MISSES
        case "fetch" if "fetch" in setup.awaiting:
            return _SLOW_STEPS if serial > MOSTLY * fetch else _SLOW_COROUTINES
        case "plan" if setup.streams_files:
            return _SLOW_FILES
        case "plan" if setup.has_deadline:
            return _FEW_REQUESTS
        case "build" if setup.has_executor:
            return _SLOW_EXECUTOR
    return _ADVICE[slowest]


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
