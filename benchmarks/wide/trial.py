"""Two epochs of one use, in a process that has run nothing before.

Importing torch takes longer than most trials. So a server makes the imports once and forks for
each trial. There is a server for each set of libraries, so that none carries another's.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

from benchmarks import usage
from benchmarks.wide import inputs
from benchmarks.wide.uses import USES

_ROOT = Path(__file__).parents[2]
_TRIAL_SECONDS = 120


class Server:
    def __init__(self, modules):
        # The libraries come first, since aioloader imports more if asyncio is there before it.
        code = f"import {', '.join(modules)}, {__name__}; {__name__}.serve()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            [sys.executable, "-c", code], cwd=_ROOT, text=True, **pipes
        )

    def run(self, **order):
        """Return the figures of a trial, or a dict with its ``error``."""
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def serve():
    usage.settle()
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.json")
            result.write_text(json.dumps({"error": "The trial crashed or took too long."}))
            child = os.fork()
            if child == 0:
                _be_the_trial(json.loads(line), scratch, result)
            os.waitpid(child, 0)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            print(result.read_text(), flush=True)


def _be_the_trial(order, scratch, result):
    try:
        os.setpgid(0, 0)
        signal.alarm(_TRIAL_SECONDS)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        tempfile.tempdir = scratch
        result.write_text(json.dumps(trial(**order)))
    except Exception as error:
        traceback.print_exc()
        result.write_text(json.dumps({"error": f"{type(error).__name__}: {error}"}))
    finally:
        os._exit(0)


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
