"""The nodes behind ``map``, ``random_map`` and ``map_many``.

A plain function runs in the workers, in ``read``. A coroutine runs in the loader's process, in
``prefetch``, and its results travel to the workers with the task. So does a plain function whose
``CallPolicy`` limits all of a rank's calls together: there it is awaited on threads.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any
from zlib import crc32

import numpy as np

from aioloader._base.call_threads import on_a_thread
from aioloader._base.calls import CallPolicy
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import function_name, mark_final
from aioloader._base.work import STEP_TIMES, step_name
from aioloader._collate.nulls import joined_rules
from aioloader._collate.tree import copied
from aioloader._data.keys import BatchContext, Keys, SampleContext, as_list, in_bulk
from aioloader._data.node import Identity, Node, Prefetched, Transform
from aioloader._data.reading import await_in_bulk, read_in_process
from aioloader._data.user import is_async

_LEAST_SEEDED_TOGETHER = 6
"""For fewer samples, seeding their generators together takes longer than seeding each."""


def require_callable(fn: object, method: str) -> None:
    if not callable(fn):
        raise TypeError(f"{method}() takes a function, not {fn!r}.")


def call_policy(concurrency: int | None, retries: int, rate: float | None) -> CallPolicy | None:
    """Check a step's arguments, and return their policy, or ``None`` if they ask for nothing."""
    if concurrency is None and rate is None and retries == 0:
        return None
    return CallPolicy(concurrency, retries, rate)


def mapped(
    inner: Node,
    fn: Callable[..., Any],
    *,
    random: bool = False,
    named_for: Any = None,
    policy: CallPolicy | None = None,
) -> Node:
    """Return the node that applies ``fn`` to each sample, with a generator if ``random``.

    If ``fn`` only wraps a user's function, that one is ``named_for``, for the statistics.
    """
    require_callable(fn, "random_map" if random else "map")
    step = step_name(fn if named_for is None else named_for, inner.traits.steps)
    kind = AsyncMapNode if _is_awaited(fn, policy) else MapNode
    return kind(inner, fn, random, step, policy)


def mapped_many(
    inner: Node, fn: Callable[[list[Any]], Any], policy: CallPolicy | None = None
) -> Node:
    """Return the node that applies ``fn`` to a list of samples at a time."""
    require_callable(fn, "map_many")
    kind = AsyncMapManyNode if _is_awaited(fn, policy) else MapManyNode
    return kind(inner, fn, policy)


def has_coroutines(node: Node) -> bool:
    """Tell whether a node runs an ``async def`` of the user's, and not only calls on threads."""
    if not node.traits.is_async:
        return False
    if isinstance(node, AsyncMapNode | AsyncMapManyNode):
        return is_async(node.fn) or has_coroutines(node.inner)
    awaited = [part for part in node.parts if part.traits.is_async]
    # With no such part, the node is a user's own async dataset.
    return not awaited or any(map(has_coroutines, awaited))


def batches_to_fill_places(node: Node, rows: int, concurrency: int) -> int:
    """Return how many batches of ``rows`` samples give a call to every place of a tree's steps.

    The steps that have no places of their own share the loader's ``concurrency``.
    """
    own = shared = 0
    for step in node.walk():
        if isinstance(step, AsyncMapNode | AsyncMapManyNode):
            rows_a_call = rows if isinstance(step, AsyncMapManyNode) else 1
            places = step.policy and step.policy.own_places(on_threads=not is_async(step.fn))
        elif step.traits.is_async and not any(part.traits.is_async for part in step.parts):
            rows_a_call, places = rows if step.traits.awaits_in_bulk else 1, None
        else:
            continue
        if places:
            own += places * rows_a_call
        else:
            shared = max(shared, concurrency * rows_a_call)
    return -(-(own + shared) // rows)


def _is_awaited(fn: Callable[..., Any], policy: CallPolicy | None) -> bool:
    return is_async(fn) or (policy is not None and policy.is_shared)


def _retrying(fn: Callable[..., Any], policy: CallPolicy | None) -> Callable[..., Any]:
    """Return a plain function of one argument, with the retries that a policy asks for."""
    if policy is None:
        return fn
    # A call that fails may have changed what it was given.
    return lambda given: policy.retried(lambda: fn(copied(given)))


def _awaitable(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn if is_async(fn) else functools.partial(on_a_thread, fn)


class MapNode(Transform):
    """Applies a plain function to each sample, in the workers."""

    def __init__(
        self,
        inner: Node,
        fn: Callable[..., Any],
        random: bool,
        step: str,
        policy: CallPolicy | None,
    ) -> None:
        super().__init__(
            inner,
            gathers=False,
            needs_workers=True,
            runs_users_code=True,
            random_maps=inner.traits.random_maps + int(random),
            steps=(*inner.traits.steps, step),
        )
        self.fn = fn
        self.random = random
        self.policy = policy
        self._depth = inner.traits.random_maps
        """How many random maps lie below, which gives each of them other draws."""

    def describe(self) -> str:
        method = "random_map" if self.random else "map"
        return f"{self.inner.describe()}.{method}({function_name(self.fn)})"

    def identity(self) -> Identity:
        return Identity(step=("MapNode", self.fn))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        fn, batch = _retrying(self.fn, self.policy), context.batch
        samples = self.inner.read(keys, context)
        rows = zip(samples, as_list(keys), context.positions, context.salts, strict=True)
        times = STEP_TIMES.get()
        total = times.totals[self.traits.steps[-1]]
        ready = self._generators(keys, context) if self.random else None
        for sample, key, position, salt in rows:
            batch.position, batch.salt = position, salt
            # These lines are StepTimes.begin and end, whose calls would double the cost.
            began = perf_counter() - times.counted
            try:
                if ready is not None:
                    sample = self.fn(sample, next(ready))
                elif self.random:
                    sample = self._apply_randomly(sample, key, batch)
                else:
                    sample = fn(sample)
            finally:
                seconds = perf_counter() - times.counted - began
                total.calls += 1
                total.seconds += seconds
                times.counted += seconds
            yield sample

    def apply_to(self, sample: Any) -> Any:
        if self.random:
            return self.fn(sample, np.random.default_rng(0))
        return _retrying(self.fn, self.policy)(sample)

    def _apply_randomly(self, sample: Any, key: Any, batch: BatchContext) -> Any:
        return self.fn(sample, batch.generator(self._index_of(key), self._depth))

    def _index_of(self, key: Any) -> int:
        # A sampler's key may be any object, and `hash` of text differs from process to process.
        index = int(key) if hasattr(key, "__index__") else crc32(repr(key).encode())
        return index % len(self) if index < 0 else index

    def _generators(
        self, keys: Keys, context: SampleContext
    ) -> "Iterator[np.random.Generator] | None":
        """Return what ``BatchContext.generator`` would for each key in turn, if that is quicker."""
        if len(keys) < _LEAST_SEEDED_TOGETHER:
            return None
        from aioloader._order.generators import generators  # It imports numpy.random.

        batch, depth = context.batch, self._depth
        words = np.zeros((len(keys), 7), np.uint64)
        try:
            is_plain = isinstance(keys, np.ndarray) and keys.min() >= 0
            indices = as_list(keys) if is_plain else list(map(self._index_of, as_list(keys)))
            words[:, 2] = indices
        except Exception:  # The key at fault meets the error again in its turn.
            return None
        words[:, 0], words[:, 1], words[:, 3] = batch.seed % (1 << 64), batch.epoch, depth
        if batch.draws is not None:
            words[:, 4] = [batch.draws[position] for position in context.positions]
        words[:, 5] = context.salts

        def in_turn() -> "Iterator[np.random.Generator]":
            for position, index, generator in zip(
                context.positions, indices, generators(words), strict=True
            ):
                call = (position, depth, index)
                if call in batch.calls:
                    yield batch.generator(index, depth)
                else:
                    batch.calls[call] = 0
                    yield generator

        return in_turn()


class AsyncMapNode(MapNode):
    """Awaits a call for each sample. It and all below it run in the loader's process."""

    def __init__(
        self,
        inner: Node,
        fn: Callable[..., Any],
        random: bool,
        step: str,
        policy: CallPolicy | None,
    ) -> None:
        super().__init__(inner, fn, random, step, policy)
        self.traits = replace(self.traits, is_async=True, needs_workers=False)

    def identity(self) -> Identity:
        return Identity(step=("AsyncMapNode", self.fn))

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        samples = await read_in_process(self.inner, keys, context, runner)
        good_rows = [row for row, one in enumerate(samples) if not isinstance(one, FailedSample)]
        all_keys, fn = as_list(keys), _awaitable(self.fn)
        may_retry = self.policy is not None and self.policy.retries > 0

        def apply(number: int) -> Any:
            row = good_rows[number]
            batch = context.enter_task(row)
            if self.random:
                return self._apply_randomly(samples[row], all_keys[row], batch)
            return fn(copied(samples[row]) if may_retry else samples[row])

        runner = runner.under(self.policy, on_threads=fn is not self.fn)
        results = await runner.run_each(apply, len(good_rows), self.traits.steps[-1])
        for row, result in zip(good_rows, results, strict=True):
            samples[row] = result
        return samples

    def worker_part(self) -> Node:
        return _results_of(self)


class MapManyNode(Transform):
    """Applies a plain function to a whole batch's or block's samples at once, in the workers."""

    def __init__(
        self, inner: Node, fn: Callable[[list[Any]], Any], policy: CallPolicy | None
    ) -> None:
        super().__init__(
            inner,
            gathers=False,
            needs_workers=True,
            runs_users_code=True,
            reads_in_bulk=True,
            maps_in_bulk=True,
            steps=(*inner.traits.steps, step_name(fn, inner.traits.steps)),
        )
        self.fn = fn
        self.policy = policy

    def describe(self) -> str:
        return f"{self.inner.describe()}.map_many({function_name(self.fn)})"

    def identity(self) -> Identity:
        return Identity(step=("MapManyNode", self.fn))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        times = STEP_TIMES.get()
        with in_bulk(keys):
            samples = list(self.inner.read(keys, context))
            began = times.begin()
            try:
                results = self._apply(samples)
            finally:
                times.end(self.traits.steps[-1], began)
        _check_count(results, len(keys))
        yield from results

    def apply_to(self, sample: Any) -> Any:
        return self._apply([sample])[0]

    def _apply(self, samples: list[Any]) -> list[Any]:
        if self.policy is None:
            return self._call(samples)
        return self.policy.retried(lambda: self._call([copied(sample) for sample in samples]))

    def _call(self, samples: list[Any]) -> list[Any]:
        return _as_samples(self.fn(samples))


class AsyncMapManyNode(MapManyNode):
    """Awaits one call for a whole batch. It and all below it run in the loader's process."""

    def __init__(
        self, inner: Node, fn: Callable[[list[Any]], Any], policy: CallPolicy | None
    ) -> None:
        super().__init__(inner, fn, policy)
        self.traits = replace(self.traits, is_async=True, awaits_in_bulk=True, needs_workers=False)

    def identity(self) -> Identity:
        return Identity(step=("AsyncMapManyNode", self.fn))

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        samples = await read_in_process(self.inner, keys, context, runner)
        good_rows = [row for row, one in enumerate(samples) if not isinstance(one, FailedSample)]
        on_threads = not is_async(self.fn)
        may_retry = self.policy is not None and self.policy.retries > 0

        async def apply(rows: Sequence[int]) -> list[Any]:
            context.enter_task(rows[0])
            given = [samples[row] for row in rows]
            if len(rows) > 1 or may_retry:
                # If this call fails, it may have changed samples that are then tried again.
                given = [copied(sample) for sample in given]
            if on_threads:
                results = await on_a_thread(self._call, given)
            else:
                results = _as_samples(await self.fn(given))
            _check_count(results, len(rows))
            return results

        step, runner = self.traits.steps[-1], runner.under(self.policy, on_threads=on_threads)
        results = await await_in_bulk(apply, good_rows, runner, step=step, name=step)
        for row, result in zip(good_rows, results, strict=True):
            samples[row] = result
        return samples

    def worker_part(self) -> Node:
        return _results_of(self)


def _results_of(node: Node) -> Prefetched:
    """Return what stands for an awaited map in the workers.

    It has the rules for nulls of all the files below, since a coroutine counts as passing nulls on.
    """
    results = Prefetched.replacing(node)
    if not node.traits.is_packed:
        for below in node.walk():
            results.column_rules = joined_rules(results.column_rules, below.column_rules)
    return results


def _as_samples(results: Any) -> list[Any]:
    """Return what the function of ``map_many`` returned, as a list."""
    if isinstance(results, Mapping | str | bytes) or not hasattr(results, "__iter__"):
        raise TypeError(
            f"The function of map_many() returned a {type(results).__name__}. It must "
            "return a list with one sample for each that it was given."
        )
    return list(results)


def _check_count(results: list[Any], given: int) -> None:
    if len(results) != given:
        error = ValueError(
            f"The function of map_many() returned {len(results)} samples for {given}."
        )
        raise mark_final(error)
