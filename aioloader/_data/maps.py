"""The nodes behind ``map``, ``random_map`` and ``map_many``."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any
from zlib import crc32

import numpy as np

from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import function_name
from aioloader._base.work import STEP_TIMES, step_name
from aioloader._collate.nulls import joined_rules
from aioloader._data.keys import BatchContext, Keys, SampleContext, as_list, in_bulk
from aioloader._data.node import Identity, Node, Prefetched, Transform
from aioloader._data.reading import mark_final, read_in_process
from aioloader._data.user import is_async


def require_callable(fn: object, method: str) -> None:
    if not callable(fn):
        raise TypeError(f"{method}() takes a function, not {fn!r}.")


def mapped(
    inner: Node, fn: Callable[..., Any], *, random: bool = False, named_for: Any = None
) -> Node:
    """Return the node that applies ``fn`` to each sample, with a generator if ``random``.

    If ``fn`` only wraps a user's function, that one is ``named_for``, for the statistics.
    """
    require_callable(fn, "random_map" if random else "map")
    step = step_name(fn if named_for is None else named_for, inner.traits.steps)
    return (AsyncMapNode if is_async(fn) else MapNode)(inner, fn, random, step)


class MapNode(Transform):
    """Applies a plain function to each sample, in the workers."""

    def __init__(self, inner: Node, fn: Callable[..., Any], random: bool, step: str) -> None:
        self._depth = inner.traits.random_maps
        traits = {"random_maps": self._depth + random, "steps": (*inner.traits.steps, step)}
        super().__init__(inner, gathers=False, needs_workers=True, runs_users_code=True, **traits)
        self.fn = fn
        self.random = random

    def describe(self) -> str:
        method = "random_map" if self.random else "map"
        return f"{self.inner.describe()}.{method}({function_name(self.fn)})"

    def identity(self) -> Identity:
        return Identity(step=("MapNode", self.fn))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        fn, (batch, positions, salts) = self.fn, context
        samples = zip(self.inner.read(keys, context), as_list(keys), positions, salts, strict=True)
        times = STEP_TIMES.get()
        total = times.totals[self.traits.steps[-1]]
        for sample, key, batch.position, batch.salt in samples:
            # These lines are StepTimes.begin and end, whose calls would double the cost.
            began = perf_counter() - times.counted
            try:
                sample = self._apply_randomly(sample, key, batch) if self.random else fn(sample)
            finally:
                seconds = perf_counter() - times.counted - began
                total.calls += 1
                total.seconds += seconds
                times.counted += seconds
            yield sample

    def apply_to(self, sample: Any) -> Any:
        return self.fn(sample, np.random.default_rng(0)) if self.random else self.fn(sample)

    def _apply_randomly(self, sample: Any, key: Any, batch: BatchContext) -> Any:
        index = int(key) if hasattr(key, "__index__") else crc32(repr(key).encode())
        if index < 0:
            index %= len(self)
        return self.fn(sample, batch.generator(index, self._depth))


class AsyncMapNode(MapNode):
    """Awaits a coroutine for each sample. It and all below it run in the loader's process."""

    def __init__(self, inner: Node, fn: Callable[..., Any], random: bool, step: str) -> None:
        super().__init__(inner, fn, random, step)
        self.traits = replace(self.traits, is_async=True, needs_workers=False)

    def identity(self) -> Identity:
        return Identity(step=("AsyncMapNode", self.fn))

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        samples, listed = await read_in_process(self.inner, keys, context, runner), as_list(keys)

        async def apply(row: int) -> Any:
            if isinstance(sample := samples[row], FailedSample):
                return sample
            batch = context.enter_task(row)
            if self.random:
                return await self._apply_randomly(sample, listed[row], batch)
            return await self.fn(sample)

        return await runner.run_each(apply, len(listed), self.traits.steps[-1])

    def worker_part(self) -> Node:
        results = Prefetched.replacing(self)
        if not self.traits.is_packed:
            for node in self.walk():
                results.column_rules = joined_rules(results.column_rules, node.column_rules)
        return results


class MapManyNode(Transform):
    """Applies a plain function to a whole batch's or block's samples at once, in the workers."""

    def __init__(self, inner: Node, fn: Callable[[list[Any]], Any]) -> None:
        require_callable(fn, "map_many")
        if is_async(fn):
            raise TypeError("map_many() takes a plain function. For a coroutine, use map().")
        steps = (*inner.traits.steps, step_name(fn, inner.traits.steps))
        super().__init__(
            inner,
            gathers=False,
            needs_workers=True,
            runs_users_code=True,
            reads_in_bulk=True,
            maps_in_bulk=True,
            steps=steps,
        )
        self.fn = fn

    def describe(self) -> str:
        return f"{self.inner.describe()}.map_many({function_name(self.fn)})"

    def identity(self) -> Identity:
        return Identity(step=("MapManyNode", self.fn))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        with in_bulk(keys):
            samples = list(self.inner.read(keys, context))
            began = (times := STEP_TIMES.get()).begin()
            try:
                results = self._apply(samples)
            finally:
                times.end(self.traits.steps[-1], began)
        if len(results) != len(keys):
            error = ValueError(
                f"The function of map_many() returned {len(results)} samples for {len(keys)}."
            )
            raise mark_final(error)
        yield from results

    def apply_to(self, sample: Any) -> Any:
        return self._apply([sample])[0]

    def _apply(self, samples: list[Any]) -> list[Any]:
        results = self.fn(samples)
        if isinstance(results, Mapping | str | bytes) or not hasattr(results, "__iter__"):
            raise TypeError(
                f"The function of map_many() returned a {type(results).__name__}. It must "
                "return a list with one sample for each that it was given."
            )
        return list(results)
