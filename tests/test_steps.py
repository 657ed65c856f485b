"""``stats().steps``, and the verdict and the trace that name the slow step."""

import asyncio
import collections
import contextlib
import functools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import aioloader as al

ROWS, PAUSE = 24, 0.02
SLEPT = ROWS * PAUSE


def numbers(rows=ROWS):
    return al.Subset(range(rows), range(rows))


def slow(value, *_):
    time.sleep(PAUSE)
    return value


def slow_many(values, *_):
    return [slow(value) for value in values]


async def slow_awaited(value):
    await asyncio.sleep(PAUSE)
    return value


async def at_once(value):
    return value


def tokens(value):
    return [value] * 4


class SlowRows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return slow(index)


class AwaitedRows(SlowRows):
    async def __getitem__(self, index):
        return await slow_awaited(index)


class Stream(al.IterableDataset):
    def __init__(self, make=int):
        self.make = make

    def __iter__(self):
        return map(self.make, range(ROWS))


class AwaitedStream(al.IterableDataset):
    async def __aiter__(self):
        for value in range(ROWS):
            yield await slow_awaited(value)


def run(data, **options):
    with al.DataLoader(data, 4, **{"num_workers": 0, **options}) as loader:
        list(loader)
    return loader


def calls_of(loader):
    return [(step.name, step.calls) for step in loader.stats().steps]


def assert_names(loader, name, trace):
    stats = loader.stats()
    slowest = max(stats.steps, key=lambda step: step.seconds)
    assert slowest.name == name, stats
    assert slowest.seconds >= 0.9 * SLEPT
    assert f"The slowest step is {name!r}. " in str(stats).splitlines()[-1], stats
    loader.save_trace(trace)
    traced = collections.Counter()
    for event in json.loads(trace.read_text())["traceEvents"]:
        traced[event["name"]] += event.get("dur", 0)
    # A step that takes less than a microsecond has no event.
    assert all(traced[name] > traced[step.name] for step in stats.steps if step.name != name)


@pytest.mark.parametrize("builder", ["no workers", "pool", "threads", "processes"])
def test_the_slow_one_of_three_maps_is_named(builder, tmp_path):
    with contextlib.ExitStack() as stack:
        options = {"num_workers": 0 if builder == "no workers" else 2}
        if builder == "threads":
            options["executor"] = stack.enter_context(ThreadPoolExecutor(2))
        if builder == "processes":
            processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            options = {"num_workers": 1, "executor": stack.enter_context(processes)}
            run(numbers(1).map(slow), **options)
        loader = run(numbers().map(abs).map(slow).map(float), **options)
    maps = [(name, ROWS) for name in ("read", "abs", "slow", "float")]
    assert calls_of(loader) == [*maps, ("collate", ROWS // 4)]
    assert_names(loader, "slow", tmp_path / "trace.json")
    stats = loader.stats()
    assert sum(step.seconds for step in stats.steps) <= stats.stages["build"].busy


CASES = {
    "read": (al.Subset(SlowRows(), range(ROWS)).map(abs), {}, "read", "build"),
    "random_map": (numbers().random_map(slow), {}, "slow", "build"),
    "map_many": (numbers().map_many(slow_many).map(abs), {}, "slow_many", "build"),
    "collate_fn": (numbers().map(abs), {"collate_fn": slow_many}, "collate", "build"),
    "batch_map": (numbers(), {"batch_map": slow_many}, "batch_map", "build"),
    "async read": (al.Subset(AwaitedRows(), range(ROWS)).map(at_once), {}, "read", "fetch"),
    "async map": (numbers().map(at_once).map(slow_awaited).map(abs), {}, "slow_awaited", "fetch"),
    "before an async map": (numbers().map(slow).map(at_once), {}, "slow", "fetch"),
    "stream": (Stream(slow).map(abs), {}, "read", "plan"),
    "async stream": (AwaitedStream().map(abs), {}, "read", "plan"),
    "stream's map": (Stream().filter(np.isfinite).map(slow), {}, "slow", "build"),
    "stream's filter": (Stream().map(abs).filter(slow), {}, "slow", "plan"),
    "stream's async filter": (Stream().filter(slow_awaited), {}, "slow_awaited", "plan"),
}


@pytest.mark.parametrize(("data", "options", "name", "stage"), CASES.values(), ids=CASES)
def test_a_slow_step_of_any_kind_is_named(data, options, name, stage, tmp_path):
    loader = run(data, concurrency=1, **options)
    assert loader.stats().bottleneck == stage
    assert_names(loader, name, tmp_path / "trace.json")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("finish", [al.Dataset.cache, functools.partial(al.Dataset.pack, length=4)])
def test_a_map_that_runs_in_block_jobs_is_named(finish, workers, tmp_path):
    loader = run(finish(numbers().map(slow).map(tokens)), num_workers=workers)
    # pack maps four samples again, to see that the maps draw no random numbers.
    mapped = ROWS if finish is al.Dataset.cache else ROWS + 4
    assert calls_of(loader)[:3] == [("read", ROWS), ("slow", mapped), ("tokens", mapped)]
    assert loader.stats().bottleneck == "build"
    assert_names(loader, "slow", tmp_path / "trace.json")


def test_maps_of_one_name_are_told_apart():
    def read(value):
        return value

    same = lambda value: value  # noqa: E731
    line = f"<lambda> at line {same.__code__.co_firstlineno}"
    expected = ["read", line, "abs", f"{line} #2", "abs #2", "read #2", "collate"]
    chain = numbers().map(same).map(abs).map(same).map(functools.partial(abs)).map(read)
    stream = Stream().map(same).map(abs).filter(same).map(abs).map(read)
    for data in (chain, stream):
        assert [name for name, _ in calls_of(run(data))] == expected


def test_a_step_is_not_charged_for_the_steps_inside_it(tmp_path):
    inner = numbers().map(slow)
    assert_names(run(numbers().map(inner.__getitem__)), "slow", tmp_path / "trace.json")


def test_a_map_is_charged_for_the_samples_on_which_it_fails(tmp_path):
    def picky(value):
        return 1 // (slow(value) % 4 == 0)

    loader = run(numbers().map(picky).map(abs), on_error="skip")
    assert calls_of(loader)[1:3] == [("picky", ROWS), ("abs", ROWS // 4)]
    assert_names(loader, "picky", tmp_path / "trace.json")


@pytest.mark.parametrize("workers", [0, 1])
def test_gathered_batches_are_all_read_and_passes_add_up(workers):
    with al.DataLoader(al.ArrayDataset(np.arange(1000)), 4, num_workers=workers) as loader:
        assert loader.stats().steps == []
        assert len([*loader, *loader]) == 500
    assert calls_of(loader) == [("read", 2000)]
    assert loader.stats().steps[0].seconds > 0
