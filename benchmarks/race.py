"""Rounds of trials, taken in turn."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.server import served
from benchmarks.trial import MARK

ROOT = Path(__file__).parents[1]
_TRIAL_SECONDS = 300


class TrialFailed(Exception):
    """A contender crashed, hung or gave the wrong samples."""


def race(workload, contenders, rounds, *, memory=True):
    """Return, by name, each contender's best setting and trials, or why it has none.

    The first round tries every candidate setting and the others keep the fastest. The last also
    measures memory.
    """
    results = {one.name: {"kind": one.kind, "trials": []} for one in contenders}
    with served(workload) as workload:
        for round_ in range(1, rounds + 1):
            for contender in contenders:
                result = results[contender.name]
                try:
                    if "error" not in result:
                        _take_turn(workload, contender, result, memory and round_ == rounds)
                except TrialFailed as error:
                    print(f"{workload.name}: {contender.name} FAILED\n{error}", file=sys.stderr)
                    result["error"] = _gist(str(error))
    return results


def median(result, figure="rate"):
    """Return a figure's median over the trials that measured it, or ``None``."""
    values = [trial[figure] for trial in result["trials"] if figure in trial]
    return statistics.median(values) if values and "error" not in result else None


def describe(setting):
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def _gist(output):
    return (re.findall(r"^[\w.]+: .*", output, re.MULTILINE) or output.splitlines())[-1]


def _take_turn(workload, contender, result, memory):
    settings = [result["setting"]] if "setting" in result else contender.candidates
    tried = [(_trial(workload, contender, setting, memory), setting) for setting in settings]
    figures, result["setting"] = max(tried, key=lambda pair: pair[0]["rate"])
    result["trials"].append(figures)
    result.setdefault("tried", {describe(setting): one["rate"] for one, setting in tried})


def _trial(workload, contender, setting, memory):
    order = {"workload": asdict(workload), "module": contender.module, "setting": setting}
    started = time.monotonic()
    with _started({**order, "memory": memory}) as (process, output):
        figures = _figures(process, output)
    print(
        f"{workload.name:<7}{contender.name:<25}{figures['rate']:>12,.0f}/s"
        f"  first epoch {figures['first_rate']:>10,.0f}/s"
        f"  {time.monotonic() - started:4.1f} s  {describe(setting)}",
        file=sys.stderr,
    )
    return figures


@contextlib.contextmanager
def _started(order):
    command = [sys.executable, "-m", "benchmarks.trial", json.dumps(order)]
    # A file, since a pipe stays open for as long as any worker that a loader left behind.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, process_group=0)
        try:
            yield process, output
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _figures(process, output):
    try:
        code = process.wait(_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise TrialFailed(f"It did not end in {_TRIAL_SECONDS} s.") from None
    output.seek(0)
    lines = output.read().strip().splitlines()
    for line in lines:
        if line.startswith(MARK):
            return json.loads(line.removeprefix(MARK))
    raise TrialFailed("\n".join(lines[-30:]) or f"It ended with code {code}.")
