"""Measure what grows with the data, the shards and the pool, and print Markdown tables."""

import asyncio
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import starmap

from aioloader import Cache
from benchmarks import generate, options, usage
from benchmarks.consumer import WrongOutput
from benchmarks.contenders import OURS
from benchmarks.fresh import fresh, medians
from benchmarks.loaders.ours import open_loader
from benchmarks.race import ROOT, median, race
from benchmarks.server import served
from benchmarks.workloads import WORKLOADS

_LOCAL = [name for name, workload in WORKLOADS.items() if not workload.remote]
_CACHE_BYTES = 400 << 20


def _import_seconds(before, statement):
    code = f"from time import perf_counter as now; {before}; t = now(); {statement}"
    code += "; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))


def imports(given):
    """Importing, in a new interpreter"""
    cases = {
        "`import numpy`": ("pass", "import numpy"),
        "`import aioloader`": ("pass", "import aioloader"),
        "the same, after `import asyncio`": ("import asyncio", "import aioloader"),
    }
    rounds = [[*starmap(_import_seconds, cases.values())] for _ in range(3 * given.rounds - 2)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    yield ["Statement", "ms", "Over NumPy"]
    for name, seconds in zip(cases, times, strict=True):
        yield [name, f"{seconds * 1e3:.0f}", f"{seconds / times[0]:.2f}x"]


def _rates(workload, contenders, rounds):
    generate.ensure(workload)
    rates = [median(one) for one in race(workload, contenders, rounds, memory=False).values()]
    if None in rates:
        raise SystemExit(f"A trial of {workload.name} failed.")
    return rates


def pool(given):
    """The default num_workers against each pool size, in samples a second"""
    sizes = [None, *range(5)]
    contenders = [replace(OURS, name=f"pool-{n}", candidates=({"workers": n},)) for n in sizes]
    yield ["Workload", "Default", *sizes[1:], "Default over the best"]
    for name in _LOCAL:
        rates = _rates(options.workload(given, name), contenders, given.rounds)
        share = rates[0] / max(rates[1:])
        yield [name, *(f"{rate:,.0f}" for rate in rates), f"{share:.0%}"]


def _peak_memory(workload):
    """The consumer keeps nothing here, so that all growth is the loader's."""
    with open_loader(workload) as loader, usage.sampling(usage.memory) as readings:
        for _ in range(2):
            for _batch in loader:
                pass
    return [max(unbacked for _, unbacked in readings)]


def size(given):
    """`rows` at ten times the rows, and in 1,000 shards"""
    base = WORKLOADS["rows"]
    # The rows to compare must come from one writer, and ours is always there.
    variants = [
        one.sized(scale * given.scale, given.data, "aioloader")
        for one, scale in ((base, 1), (base, 10), (replace(base, shards=1000), 1))
    ]
    rounds = [[_rates(one, [OURS], 1)[0] for one in variants] for _ in range(given.rounds)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    peaks = [medians(given.rounds, _peak_memory, one)[0] for one in variants]
    yield ["Rows", "Shards", "ns a sample", "Peak PSS less files, MB"]
    for workload, rate, peak in zip(variants, rates, peaks, strict=True):
        yield [f"{workload.count:,}", workload.shards, f"{1e9 / rate:.0f}", f"{peak / 1e6:.1f}"]


async def _cpu_a_batch(workload, seconds):
    async with open_loader(workload) as loader:
        async for _ in loader:
            pass
        tree, own, batches = usage.cpu_seconds(), time.process_time(), 0
        until = time.perf_counter() + seconds  # Other processes' times come in ticks of 10 ms.
        while time.perf_counter() < until:
            async for _ in loader:
                batches += 1
        own = time.process_time() - own
        return own / batches, (usage.cpu_seconds() - tree - own) / batches


def _run(measure, *arguments):
    return asyncio.run(measure(*arguments))


def feed(given):
    """CPU time a batch, and so how many workers one core of the parent can keep busy"""
    yield ["Workload", "Parent, µs", "Worker, µs", "Workers fed", "Parent's limit, samples/s"]
    for name in _LOCAL:
        workload = options.workload(given, name)
        generate.ensure(workload)
        parent, worker = medians(given.rounds, _run, _cpu_a_batch, workload, min(given.scale, 1))
        times = (f"{seconds * 1e6:,.0f}" for seconds in (parent, worker))
        yield [name, *times, f"{worker / parent:,.1f}", f"{workload.batch_size / parent:,.0f}"]


def _disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
    return total


async def _stream_through(workload, cache):
    def read():
        return labels.total(), usage.memory()[1], _disk_use(cache.path)

    labels = Counter(dict.fromkeys(range(workload.count), 0))
    async with open_loader(workload, cache=cache) as loader:
        with usage.sampling(read, interval=0.1) as readings:
            async for batch in loader:
                labels.update(map(int, batch["cls"]))
        fetched = loader.stats().bytes_fetched
    if labels != dict.fromkeys(range(workload.count), workload.copies):
        raise WrongOutput("A sample was lost or repeated.")
    return readings, fetched


def cache(given):
    """A remote set ten times the size of its cache: peaks in each half of the epoch"""
    workload = options.workload(given, "remote")
    generate.ensure(workload)
    stored = sum(map(os.path.getsize, workload.files))
    limit = min(_CACHE_BYTES, 8 * stored)
    copies = math.ceil(10 * limit / stored)
    with (
        tempfile.TemporaryDirectory(dir=given.data) as folder,
        served(replace(workload, copies=copies)) as remote,
    ):
        readings, fetched = fresh(_run, _stream_through, remote, Cache(folder, limit))
    middle = copies * workload.count / 2
    halves = [[one for one in readings if (one[0] > middle) == late] for late in (False, True)]
    memory, disk = ([max(one[at] for one in half) for half in halves] for at in (1, 2))
    yield ["Figure", "MB"]
    yield ["The set", _megabytes(copies * stored)]
    yield ["Downloaded", _megabytes(fetched)]
    yield ["The cache's max_bytes", _megabytes(limit)]
    yield ["Disk", _megabytes(*disk)]
    yield ["PSS less files", _megabytes(*memory)]


def _megabytes(*sizes):
    return " then ".join(f"{one / 1e6:,.0f}" for one in sizes)


def main(arguments=None):
    options.print_tables(__doc__, [imports, pool, size, feed, cache], arguments)


if __name__ == "__main__":
    main()
