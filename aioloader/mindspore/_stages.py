"""Operations that come after the indexed start of a pipeline."""

import collections
import hashlib
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aioloader.mindspore import _checks, _entries
from aioloader.mindspore._cache import DatasetCache
from aioloader.mindspore._cells import Row, kind
from aioloader.mindspore._draws import PassSeeds, RowSeeds
from aioloader.mindspore._files import current_key
from aioloader.mindspore._indexed import IndexedNode, keys_below
from aioloader.mindspore._nodes import PipelineNode, PipelineRun, Rows
from aioloader.mindspore._random import buffered, twister
from aioloader.mindspore._steps import Map, Names, Step, StepsFingerprint, distinct, places
from aioloader.mindspore._transforms import label


def check_cacheable(below: PipelineNode, step: Map) -> None:
    """Refuse, as MindSpore does, to cache rows that one of its random transforms has touched."""
    steps: list[Step] = [step]
    for node in below.walk():
        if isinstance(node, IndexedNode):
            steps += node.steps
        elif isinstance(node, Apply):
            steps.append(node.step)
    if any(isinstance(one, Map) and one.needs_seeds for one in steps):
        raise RuntimeError(
            "A cache over a random transform would repeat its first draws in every epoch. "
            "Cache the maps before it, and put the random ones after the cache."
        )


class Apply(PipelineNode):
    """Applies a step to rows that have no number. A cache finds such rows by their content."""

    def __init__(self, child: PipelineNode, step: Step) -> None:
        super().__init__(child)
        self.step = step

    def columns(self) -> Names:
        return self.step.bind(super().columns())[0]

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        for seeds, rows in zip(run.pass_seeds(), self.children[0].passes(run), strict=False):
            yield run.owning(self._applied(rows, seeds, run))

    def skip_unread(self, rows: int, run: PipelineRun) -> bool:
        if unread := self.children[0].skip_unread(rows, run):
            run.skipped[self] = rows
        return unread

    def _applied(self, rows: Iterator[Row], seeds: PassSeeds | None, run: PipelineRun) -> Rows:
        step, start = self.step, run.skipped.pop(self, 0)
        apply = step.bind(super().columns())[1]
        if not isinstance(step, Map):
            yield from (apply(row, None) for row in rows)
            return
        each = (
            seeds.at(itertools.count(start))
            if seeds and step.needs_seeds
            else itertools.repeat(None)
        )
        seeded = zip(rows, each, strict=False)
        if step.cache is None:
            yield from run.threads(step.workers).map(lambda pair: apply(*pair), seeded)
        else:
            yield from self._cached(step, step.cache, seeded, run)

    def _cached(
        self,
        step: Map,
        cache: DatasetCache,
        rows: Iterator[tuple[Row, RowSeeds | None]],
        run: PipelineRun,
    ) -> Rows:
        columns, fingerprint, missed = (
            super().columns(),
            StepsFingerprint([step]),
            threading.Event(),
        )
        apply = step.bind(columns)[1]
        # One of MindSpore's own datasets below may decrypt rows with the key that is set.
        keys = [*keys_below(self), current_key()]
        namespace = cache._namespace((columns, fingerprint.data), keys)

        def compute(row: Row, seeds: RowSeeds | None) -> Iterator[Row]:
            missed.set()
            yield apply(row, seeds)

        def fetch(pair: tuple[Row, RowSeeds | None]) -> Row:
            key = hashlib.sha256(
                (namespace.encryption_key or b"") + _entries.encode(pair[0])
            ).digest()
            return next(namespace.fetch([key], lambda _: compute(*pair)))

        with run.after_pass(lambda: fingerprint.record_run() if missed.is_set() else None):
            yield from run.threads(step.workers).map(fetch, rows)

    def describe(self) -> dict[str, Any]:
        return self.step.describe()


class Filter(PipelineNode):
    def __init__(
        self, child: PipelineNode, predicate: Callable[..., Any], inputs: Names, workers: int | None
    ) -> None:
        super().__init__(child)
        self._predicate, self._inputs, self._workers = predicate, inputs, workers

    def size(self) -> int:
        return self.count()

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        columns, what = self.columns(), f"filter predicate {label(self._predicate)}"
        chosen = places(self._inputs or columns, columns)

        def kept(row: Row) -> Row | None:
            verdict = _checks.call(what, self._predicate, *(row[place] for place in chosen))
            return row if verdict else None

        yield from filter(None, run.threads(self._workers).map(kept, rows))

    def describe(self) -> dict[str, Any]:
        inputs, predicate = list(self._inputs), label(self._predicate)
        return {"op_type": "Filter", "input_columns": inputs, "predicate": predicate}


class Repeat(PipelineNode):
    def __init__(self, child: PipelineNode, times: int | None) -> None:
        super().__init__(child)
        self.times = times

    def size(self) -> int:
        return super().size() * (self.times or 1)

    def endless(self) -> bool:
        return self.times is None or super().endless()

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        inner = self.children[0].passes(run)
        while True:
            passes = itertools.islice(inner, self.times or (1 if run.once else None))
            yield (rows := self._joined(passes, run))
            if self.times and inspect.getgeneratorstate(rows) == inspect.GEN_CREATED:
                collections.deque(passes, maxlen=0)  # The next epoch's orders follow from these.

    def skip_unread(self, rows: int, run: PipelineRun) -> bool:
        child = self.children[0]
        if child.endless() or not child.size():
            return False
        passes, rest = divmod(rows, child.size())
        if unread := child.skip_unread(rest, run):
            run.skipped[self] = passes
        return unread

    def _joined(self, passes: Iterator[Iterator[Row]], run: PipelineRun) -> Rows:
        for rows in itertools.islice(passes, run.skipped.pop(self, 0), None):
            if (first := next(rows, None)) is not None:
                yield first
                yield from rows
            elif self.times is None:
                return

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Repeat", "count": self.times or -1}


class Take(PipelineNode):
    def __init__(self, child: PipelineNode, limit: int | None) -> None:
        super().__init__(child)
        self._limit = limit

    def size(self) -> int:
        size = super().size()
        if self._limit is None:
            return size
        return self._limit if super().endless() else min(size, self._limit)

    def endless(self) -> bool:
        return self._limit is None and super().endless()

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        yield from itertools.islice(rows, self._limit)

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Take", "count": self._limit or -1}


class Skip(PipelineNode):
    def __init__(self, child: PipelineNode, skipped: int) -> None:
        super().__init__(child)
        self._skipped = skipped

    def size(self) -> int:
        return max(0, super().size() - self._skipped)

    def transform(self, rows: Iterator[Row], run: PipelineRun) -> Rows:
        yield from itertools.islice(rows, self._skipped, None)

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Skip", "count": self._skipped}


class BufferedShuffle(PipelineNode):
    def __init__(self, child: PipelineNode, capacity: int) -> None:
        super().__init__(child)
        self._capacity = capacity

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        numbers = twister(run.seed)
        for rows in self.children[0].passes(run):
            drawn, done = itertools.count(), list[bool]()
            counted = (number for number, _ in zip(numbers, drawn, strict=True))
            yield run.owning(self._mixed(rows, counted, done))
            if run.seed is not None and not done and not self.endless():
                # MindSpore finishes a pass that a later `take` cuts short, and so draws on.
                for _ in range(self.size() - next(drawn)):
                    next(numbers)

    def _mixed(self, rows: Iterator[Row], numbers: Iterator[int], done: list[bool]) -> Rows:
        yield from buffered(rows, self._capacity, numbers)
        done.append(True)

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Shuffle", "buffer_size": self._capacity}


class Concat(PipelineNode):
    def columns(self) -> Names:
        first, *others = (child.columns() for child in self.children)
        for other in others:
            if other != first:
                raise RuntimeError(
                    f"concat needs the same columns in the same order, not {list(first)} and "
                    f"{list(other)}. Use project or rename."
                )
        return first

    def size(self) -> int:
        return sum(child.size() for child in self.children)

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        for parts in zip(*(child.passes(run) for child in self.children), strict=True):
            yield self._joined(parts)

    def _joined(self, parts: Sequence[Iterator[Row]]) -> Rows:
        columns, known = self.columns(), dict[str, str]()
        for rows in parts:
            for row in itertools.islice(rows, 1):
                for name, cell in zip(columns, row, strict=True):
                    found = f"{kind(cell)} of rank {getattr(cell, 'ndim', 0)}"
                    if known.setdefault(name, found) != found:
                        raise RuntimeError(
                            f"concat: column {name!r} is {known[name]}, then {found}."
                        )
                yield row
            yield from rows

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Concat"}


class Zip(PipelineNode):
    def columns(self) -> Names:
        return distinct([name for child in self.children for name in child.columns()], "zip")

    def size(self) -> int:
        finite = [child for child in self.children if not child.endless()]
        return min(child.size() for child in finite or self.children)

    def endless(self) -> bool:
        return all(child.endless() for child in self.children)

    def passes(self, run: PipelineRun) -> Iterator[Iterator[Row]]:
        for parts in zip(*(child.passes(run) for child in self.children), strict=True):
            yield ([cell for row in rows for cell in row] for rows in zip(*parts, strict=False))

    def describe(self) -> dict[str, Any]:
        return {"op_type": "Zip"}
