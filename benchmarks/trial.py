"""One contender on one workload, in a process of its own: ``python -m benchmarks.trial JSON``.

The clock starts after the imports and before the dataset is made. Nothing happens between the
two epochs, so that a loader which reads ahead gets no time for free.
"""

import asyncio
import importlib
import json
import sys
import time

from benchmarks import usage
from benchmarks.consumer import Epoch
from benchmarks.workloads import Workload

MARK = "figures: "
_MEMORY_SECONDS = {"local": 1.0, "remote": 3.0}


def _drain(loader, take, until):
    for batch in loader:
        take(batch)
        if until and time.perf_counter() > until:
            break


async def _adrain(loader, take, until):
    async for batch in loader:
        take(batch)
        if until and time.perf_counter() > until:
            break


class Trial:
    def __init__(self, workload, module, setting, runner):
        self._workload, self._setting, self._runner = workload, setting, runner
        self._module = importlib.import_module(f"benchmarks.loaders.{module}")
        if workload.name in ("jpeg", "photos"):
            importlib.import_module("PIL.Image").preinit()
        if workload.name == "table":
            importlib.import_module("pyarrow.parquet")
        usage.settle()

    def run(self, memory):
        cpu, started = usage.cpu_seconds(), time.perf_counter()
        with self._open() as loader:
            figures = self._time(loader, started, cpu)
            if memory and not self._workload.remote:
                figures |= self._weigh(loader)
        if memory and self._workload.remote:
            with self._open() as loader:  # A new one, so that its cache is empty again.
                figures |= self._weigh(loader)
        return figures

    def _open(self):
        return self._module.open_loader(self._workload, **self._setting)

    def _time(self, loader, started, cpu):
        epochs, marks = [], [(started, time.process_time())]
        for _ in range(1 if self._workload.remote else 2):
            epochs.append(self._epoch(loader))
            marks.append((time.perf_counter(), time.process_time()))
        cpu = usage.cpu_seconds() - cpu
        for previous, epoch in zip([None, *epochs], epochs, strict=False):
            epoch.check(previous)
        (before, own_before), (after, own_after) = marks[-2:]
        return {
            "rate": self._workload.count / (after - before),
            "first_rate": self._workload.count / (marks[1][0] - started),
            "first_batch": epochs[0].first_batch_at - started,
            "cpu": cpu,
            "own_cpu_a_batch": (own_after - own_before) / self._workload.batches,
        }

    def _weigh(self, loader):
        """Sample memory in a further pass with no clock, since reading it stalls page faults."""
        seconds = _MEMORY_SECONDS["remote" if self._workload.remote else "local"]
        with usage.sampling(usage.memory) as readings:
            self._epoch(loader, until=time.perf_counter() + seconds)
        pss, unbacked = map(max, zip(*readings, strict=True))
        return {"pss": pss, "pss_without_files": unbacked}

    def _epoch(self, loader, until=None):
        epoch = Epoch(self._workload)
        if getattr(self._module, "ASYNC", False):
            self._runner.run(_adrain(loader, epoch.take, until))
        else:
            _drain(loader, epoch.take, until)
        return epoch


def main(workload, module, setting, memory):
    with asyncio.Runner() as runner:
        figures = Trial(Workload(**workload), module, setting, runner).run(memory)
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
