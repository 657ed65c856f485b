"""Two epochs of one use, in a process that has run nothing before."""

import asyncio
import contextlib
import gc
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import usage
from benchmarks.wide import inputs
from benchmarks.wide.uses import USES

_ROOT = Path(__file__).parents[2]
_TRIAL_SECONDS = 120


def run_in_turn(orders):
    """Return the figures of each trial. An order is its modules and the arguments of `trial`.

    Importing torch takes longer than most trials, so all the processes import at once.
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_started(modules)) for modules, _ in orders]
        for process in processes:
            process.stdout.readline()
        return [
            _figures(process, arguments)
            for process, (_, arguments) in zip(processes, orders, strict=True)
        ]


@contextlib.contextmanager
def _started(modules):
    # The libraries come first, since aioloader imports more if asyncio is there before it.
    code = f"import {', '.join(modules)}, {__name__}; {__name__}.serve()"
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=_ROOT,
            env={**os.environ, "TMPDIR": scratch},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def _figures(process, arguments):
    try:
        output, _ = process.communicate(json.dumps(arguments), _TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        output = ""
    if not output:
        raise RuntimeError("{way}, {rows} rows".format(**arguments))
    return json.loads(output)


def serve():
    usage.settle()
    print("ready", flush=True)
    arguments = json.load(sys.stdin)
    with contextlib.redirect_stdout(io.StringIO()):
        figures = trial(**arguments)
    print(json.dumps(figures))


class Clock:
    """Times laps. Counting the children's CPU time leaves a gap in which a loader works unseen."""

    def __init__(self, counts_children):
        self.seconds, self.cpu_seconds = [], []
        self._counts_children, self._children = counts_children, 0
        self._start()

    def _start(self):
        self._started, self._own = time.perf_counter(), time.process_time()

    def lap(self):
        self.seconds.append(time.perf_counter() - self._started)
        own, before = time.process_time() - self._own, self._children
        if self._counts_children:
            self._children = usage.descendants_cpu_seconds()
        self.cpu_seconds.append(own + self._children - before)
        self._start()


def trial(name, way, rows, root, cpu):
    """Return the seconds of two epochs. The first includes making the dataset and the loader."""
    use = USES[name]
    data = use.data(rows, Path(root)) if isinstance(use.data, inputs.Stored) else use.data(rows)
    make = use.other if way == "other" else use.ours
    if way == "async for" and callable(use.awaited):
        make = use.awaited

    with asyncio.Runner() as runner:
        runner.get_loop()
        gc.collect()  # Or the imports would decide which epoch has a full collection.
        clock, epochs = Clock(cpu), []
        made = make(data)
        for _ in range(2):
            batches = made() if callable(made) else made
            if way == "async for" or not hasattr(batches, "__iter__"):
                epochs.append(runner.run(_adrain(batches, use.ids)))
            else:
                epochs.append([_noted(batch, use.ids) for batch in batches])
            clock.lap()
        if hasattr(made, "close"):
            made.close()
    for epoch in epochs:
        check(use, epoch, rows)
    return {"seconds": clock.seconds, "cpu": clock.cpu_seconds}


async def _adrain(batches, ids):
    return [_noted(batch, ids) async for batch in batches]


def _noted(batch, ids):
    """Return what the check needs of a batch. An array is copied, or it would keep its batch."""
    if isinstance(batch, Path):
        return batch
    numbers = ids(batch)
    return numbers if isinstance(numbers, list) else np.asarray(numbers).copy()


def check(use, epoch, rows):
    parts = [np.ravel(use.ids(one) if isinstance(one, Path) else one) for one in epoch]
    if not use.check(np.concatenate([[], *parts]).astype(np.int64), rows):
        raise AssertionError("An epoch did not hold the samples that it should.")
