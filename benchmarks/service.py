"""Measure how a loader lives inside an async service, and print Markdown tables."""

import asyncio
import contextlib
import gc
import mmap
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from types import SimpleNamespace

import numpy as np

from aioloader import Batcher, DataLoader, read_jsonl, read_parquet
from benchmarks import generate, options, usage
from benchmarks.consumer import Epoch, WrongOutput
from benchmarks.datasets import Dicts
from benchmarks.fresh import fresh, medians
from benchmarks.loaders.ours import dataset, open_loader
from benchmarks.race import describe
from benchmarks.server import served
from benchmarks.workloads import WORKLOADS, Workload

_WAIT, _CONCURRENCY = 0.020, 64
_TICK = 0.001
_IDLE_TICK = 0.004
"""For a process that only sleeps meanwhile, and so shows when a host pauses the whole machine."""


class Awaited(Dicts):
    async def __getitem__(self, index):
        await asyncio.sleep(_WAIT)
        return super().__getitem__(index)


def _run(loop, measure, *arguments):
    usage.settle()
    with asyncio.Runner(loop_factory=import_module(loop).new_event_loop) as runner:
        return runner.run(measure(*arguments))


async def _consume(loader, workload, step=None):
    """Return an epoch, still to be checked, and the seconds that it took."""
    epoch, started = Epoch(workload), time.perf_counter()
    async for batch in loader:
        epoch.take(batch)
        if step:
            step()
    return epoch, time.perf_counter() - started


async def _awaited_rates(workload, workers):
    options = {"num_workers": workers, "concurrency": _CONCURRENCY}
    async with DataLoader(Awaited(workload), workload.batch_size, True, **options) as loader:
        epochs = [await _consume(loader, workload) for _ in range(2)]
    for epoch, _ in epochs:
        epoch.check()
    return [workload.count / seconds for _, seconds in epochs]


def awaited(given):
    """An async dataset, 20 ms a sample at concurrency=64: the share of the ideal 3,200 a second"""
    yield ["Batch", "num_workers", "Loop", "First epoch", "Second epoch"]
    for (size, workers), loop in product([(32, None), (1, None), (32, 2)], _loops()):
        workload = Workload("python", 6400, size).sized(given.scale)
        workload = replace(workload, count=max(workload.count, 64))
        rates = medians(given.rounds, _run, loop, _awaited_rates, workload, workers)
        shares = [rate * _WAIT / _CONCURRENCY for rate in rates]
        yield [size, workers, loop, *(f"{one:.0%}" for one in shares)]


@contextlib.asynccontextmanager
async def _ticking():
    lags, done = [], asyncio.Event()

    async def tick():
        while not done.is_set():
            started = time.perf_counter()
            await asyncio.sleep(_TICK)
            lags.append(max(time.perf_counter() - started - _TICK, 0) * 1e3)

    gc.collect()  # Or the collection that this process owes for its imports would fall due inside.
    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    yield lags
    done.set()
    await ticker


async def _idle_lags():
    async with _ticking() as lags:
        await asyncio.sleep(0.5)
    return lags


async def _workload_lags(workload, setting):
    async with _ticking() as lags, open_loader(workload, **setting) as loader:
        epoch, _ = await _consume(loader, workload)
    epoch.check()
    return lags


async def _text_lags(read, files, count):
    async with _ticking() as lags, DataLoader(read(files), 64, shuffle=True) as loader:
        ids = [batch["id"] async for batch in loader]
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(count)):
        raise WrongOutput("Samples were lost or repeated.")
    return lags


def _filtered_jsonl(files, **_):
    return read_jsonl(files).filter(bool)


def ticker(given):
    """The lag of a 1 ms ticker on the caller's loop, from open to close, in ms"""
    yield ["Workload", "Setting", "Loop", "p99", "Worst of all rounds", "An idle process's worst"]

    def rows(name, setting, *measure):
        for loop in _loops():
            with usage.sampling(time.perf_counter, _IDLE_TICK) as wakings:
                runs = [fresh(_run, loop, *measure) for _ in range(given.rounds)]
            paused = max(np.diff(wakings).max(initial=0) - _IDLE_TICK, 0) * 1e3
            p99 = statistics.median(np.percentile(lags, 99) for lags in runs)
            worst = max(map(max, runs))
            figures = f"{p99:.1f}", f"{worst:.1f}"
            yield [name, describe(setting), loop, *figures, f"{paused:.1f}"]

    yield from rows("an idle loop", {}, _idle_lags)
    for workload in _prepared(given, *WORKLOADS):
        settings = [{}]
        if workload.name in ("python", "remote"):
            settings.append({"workers": 0})
        if workload.remote:
            settings.append({"sidecars": False, "stream": True})
        for setting in settings:
            yield from rows(workload.name, setting, _workload_lags, workload, setting)
    with tempfile.TemporaryDirectory() as folder:
        count = generate.write_texts(folder, max(round(50_000 * given.scale), 1))
        for name, read, setting in [
            ("jsonl", read_jsonl, {}),
            ("jsonl", read_jsonl, {"stream": True}),
            ("jsonl", _filtered_jsonl, {"filter": True}),
            ("parquet", read_parquet, {}),
        ]:
            measure = _text_lags, partial(read, **setting), f"{folder}/*.{name}", count
            yield from rows(f"text in {name}", setting, *measure)


async def _stepped(workload, first_epoch, step_seconds):
    steps = []

    def step():
        started = time.perf_counter()
        time.sleep(step_seconds)
        steps.append(time.perf_counter() - started)

    async with open_loader(workload) as loader:
        if not first_epoch:
            await _consume(loader, workload)
        started = time.perf_counter()
        epoch, seconds = await _consume(loader, workload, step if step_seconds else None)
    epoch.check()
    return seconds, sum(steps), epoch.first_batch_at - started


def _overlapped(workload, epoch, multiple):
    """Time an epoch without steps and then with them, before the host's speed can drift."""
    measure = partial(fresh, _run, "asyncio", _stepped, workload, epoch == 1)
    alone, _, first_alone = measure(0)
    both, steps, first = measure(multiple * (alone - first_alone) / workload.batches)
    alone, both = alone - first_alone, both - first
    return both / max(alone, steps), alone, steps, both, first


def overlap(given):
    """A blocking step inside `async for`, timed from the first batch. Epoch 1 starts cold"""
    yield [
        *("Workload", "Epoch", "Loading, s", "Steps, s", "Together, s"),
        *("Over the longer", "Wait for the first batch, s"),
    ]

    def rows(name, workload, epoch, *multiples):
        for multiple in multiples:
            rounds = sorted(_overlapped(workload, epoch, multiple) for _ in range(given.rounds))
            ratio, alone, steps, both, first = rounds[len(rounds) // 2]
            times = (f"{seconds:.2f}" for seconds in (alone, steps, both))
            figures = f"{ratio:.2f}x", f"{first:.2f}"
            yield [name, epoch, *times, *figures]

    # Equal times are the hardest case: neither side then has time to spare.
    for workload in _prepared(given, "jpeg", "remote"):
        yield from rows(workload.name, workload, 2, 1)
        if workload.remote:
            yield from rows(workload.name, workload, 1, 0.5, 1, 4)
            yield from rows("remote, ten times as long", replace(workload, copies=10), 1, 1)


async def _request_cost(workload, workers, requests):
    data, times = dataset(workload), []
    for _ in range(1 + requests):
        started = time.perf_counter()
        async with DataLoader(data, workload.batch_size, num_workers=workers) as loader:
            await anext(aiter(loader))
        times.append((time.perf_counter() - started) * 1e3)
    return times[0], statistics.median(times[1:]), max(times[1:])


def request(given):
    """A loader for each request: open it, take one batch and close it"""
    yield ["Workload", "num_workers", "First, ms", "Median of the rest, ms", "Worst, ms"]
    for workload in _prepared(given, "python", "rows"):
        for workers, requests in ((0, 200), (None, 10)):
            arguments = workload, workers, max(round(requests * given.scale), 1)
            times = medians(given.rounds, _run, "asyncio", _request_cost, *arguments)
            yield [workload.name, workers, *(f"{one:.1f}" for one in times)]


@contextlib.asynccontextmanager
async def _plain_batcher(model, batch_size):
    """The least that cuts a batch when the model is free: no errors, limit or cancelling."""
    queue = asyncio.Queue()

    async def submit(request):
        queue.put_nowait((request, answer := asyncio.get_running_loop().create_future()))
        return await answer

    async def serve():
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), batch_size - 1))]
            results = await asyncio.to_thread(model, [request for request, _ in batch])
            for (_, answer), result in zip(batch, results, strict=True):
                answer.set_result(result)

    serving = asyncio.create_task(serve())
    yield SimpleNamespace(submit=submit)
    serving.cancel()


async def _latencies(open_batcher, rate, batch_seconds, count):
    """Return p50 and p99 in ms. Every contender meets the same random arrivals."""

    def model(requests):
        time.sleep(batch_seconds)
        return requests

    async def ask(number, due):
        if await batcher.submit(number) != number:
            raise WrongOutput("A request was given another's answer.")
        return (time.perf_counter() - due) * 1e3

    arrivals, asked = np.random.default_rng(0).exponential(1 / rate, count).cumsum(), []
    async with open_batcher(model, 32) as batcher:
        for number, due in enumerate((time.perf_counter() + arrivals).tolist()):
            await asyncio.sleep(due - time.perf_counter())
            asked.append(asyncio.create_task(ask(number, due)))
        return np.percentile(await asyncio.gather(*asked), [50, 99]).tolist()


def latency(given):
    """Requests that arrive at random, in batches of at most 32: ms from arrival to answer"""
    yield ["Requests a second", "Batch, ms", "Batcher", "p50", "p99", "Over plain"]
    contenders = {
        "plain": _plain_batcher,
        "al.Batcher": partial(Batcher, max_pending=1 << 20),
        "al.Batcher(prepare=abs)": partial(Batcher, prepare=abs, max_pending=1 << 20),
    }
    for rate, batch_seconds in [(100, 0.05), (1000, 0.01)]:
        load, plain = (rate, batch_seconds, max(round(4 * rate * given.scale), 1)), None
        for name, contender in contenders.items():
            p50, p99 = medians(given.rounds, _run, "asyncio", _latencies, contender, *load)
            plain = plain or p50
            ratio = f"{p50 / plain:.2f}x"
            yield [rate, f"{batch_seconds * 1e3:.0f}", name, f"{p50:.1f}", f"{p99:.1f}", ratio]


def _loops():
    return [name for name in ("asyncio", "uvloop") if find_spec(name)]


def _prepared(given, *names):
    for name in names:
        workload = options.workload(given, name)
        generate.ensure(workload)
        with served(workload) as workload:
            yield workload


async def _pause(gibibytes, options):
    """Return the loop's worst lag in a second pass, and its CPU time until the first batch."""
    with mmap.mmap(-1, int(gibibytes * 2**30) + 1, flags=mmap.MAP_PRIVATE) as ballast:
        ballast.madvise(mmap.MADV_NOHUGEPAGE)  # As Python's own objects are kept.
        for at in range(0, len(ballast), mmap.PAGESIZE):
            ballast[at] = 1
        async with DataLoader(Dicts(Workload("python", 64, 32)), 32, **options) as loader:
            await _consume(loader, Workload("python", 64, 32))
            async with _ticking() as lags:
                began = time.thread_time()
                await anext(aiter(loader))
                spent = time.thread_time() - began
    return max(lags), spent * 1e3


def pause(given):
    """What starting a pass costs the caller's loop, by the memory of its process, in ms"""
    yield ["GiB added", "Setting", "Longest pause", "CPU time of the loop's thread"]
    settings = [{}, {"persistent_workers": True}, {"start_method": "thread"}]
    for gibibytes, setting in product((0, 1, 4), settings):
        size, options = gibibytes * given.scale, {"num_workers": 2, **setting}
        figures = medians(given.rounds, _run, "asyncio", _pause, size, options)
        yield [f"{size:g}", describe(setting) or "defaults", *(f"{one:.1f}" for one in figures)]


def main(arguments=None):
    options.print_tables(__doc__, [awaited, ticker, pause, overlap, request, latency], arguments)


if __name__ == "__main__":
    main()
