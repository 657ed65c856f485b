"""The CPU time that a loader spends on its statistics, found by timing every call that counts."""

import inspect
import statistics
import threading
import time

from aioloader._base.work import StepTimes
from aioloader._engine.iterator import Batches
from aioloader._engine.stats import StageTimer, StatsCollector


class Stopwatch(threading.local):
    """Times each thread's outermost calls, in CPU time, so that waiting for the GIL is left out."""

    inside = False

    def __init__(self, laps):
        self._laps = laps

    def timed(self, function):
        def call(*arguments, **options):
            if self.inside:
                return function(*arguments, **options)
            self.inside, started = True, time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                self._laps.append(time.thread_time() - started)
                self.inside = False

        return call


def instrument():
    """Time the counting from now on, for good. Return a function that reads and resets the sum."""
    laps = []
    watch = Stopwatch(laps)
    idle = watch.timed(lambda: None)
    for _ in range(1000):
        idle()
    overhead = statistics.median(laps)
    for owner in (StatsCollector, StageTimer, StepTimes):
        for name, method in list(vars(owner).items()):
            if inspect.isfunction(method):
                setattr(owner, name, watch.timed(method))
    Batches._unwrap = watch.timed(Batches._unwrap)

    def read():
        seconds = sum(laps) - overhead * len(laps)
        laps.clear()
        return seconds

    return read
