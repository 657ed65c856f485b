"""The stored results, and Markdown tables of them."""

import json
import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path

from benchmarks.race import describe, median
from benchmarks.workloads import COMPARISONS, FASTEST, FASTEST_GATHERING, TORCH_2

_LIBRARIES = {
    "numpy",
    "nvidia-dali-cuda120",
    "pillow",
    "pyarrow",
    "mindspore",
    "torch",
    "spdl",
    "grain",
    "litdata",
    "zephon",
    "tokenizers",
    "webdataset",
}


def load(path):
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path, workload, contenders):
    """Store these contenders' results, and keep the others' if they ran at the same size."""
    results, run = load(path), time.strftime("%Y-%m-%d %H:%M:%S")
    earlier = results.get(workload.name, {})
    kept = earlier["contenders"] if earlier.get("samples") == workload.count else {}
    results[workload.name] = {
        "samples": workload.count,
        "batch_size": workload.batch_size,
        "writer": workload.writer if workload.mindrecord else None,
        "machine": machine(),
        "contenders": kept | {name: {**one, "run": run} for name, one in contenders.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {one.name.lower(): one.version for one in metadata.distributions()}
    return ", ".join(
        [
            f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
            f"Python {platform.python_version()}",
            *(f"{name} {installed[name]}" for name in sorted(_LIBRARIES & set(installed))),
        ]
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def markdown(results):
    sections = [_workload_section(name, result) for name, result in results.items()]
    if rows := [row for name, result in results.items() for row in _ratios(name, result)]:
        header = ["Workload", "Contender", "Against", "Second epoch", "First epoch"]
        sections.append(f"### Ratios\n\n{table(header, rows)}")
    return "\n\n".join([*sections, *sorted({result["machine"] for result in results.values()})])


def _workload_section(name, result):
    header = ["Contender", "Setting", "Second epoch, samples/s", "Spread", "First epoch, samples/s"]
    header += ["First batch, ms", "CPU, s", "Peak PSS, MB", "Less files, MB"]
    ranked = sorted(result["contenders"].items(), key=lambda item: -(median(item[1]) or 0))
    rows = [[contender, *_cells(one)] for contender, one in ranked]
    if name == "remote":  # It has one epoch.
        header[2] = header[4]
        for row in (header, *rows):
            del row[4]
    title = f"### {name}: {result['samples']:,} samples in batches of {result['batch_size']}"
    return f"{title}\n\n{table(header, rows)}"


def _cells(result):
    if "error" in result:
        return [f"FAILED: {result['error']}", *[""] * 7]

    def cell(figure, unit=1.0, digits=0):
        value = median(result, figure)
        return "" if value is None else f"{value / unit:,.{digits}f}"

    share = result.get("share", 1)
    rates = [trial["rate"] for trial in result["trials"]]
    return [
        describe(result["setting"]) + (f" ({share:.0%} of the samples)" if share < 1 else ""),
        cell("rate"),
        f"{(max(rates) - min(rates)) / median(result):.0%}" if len(rates) > 1 else "",
        cell("first_rate"),
        cell("first_batch", 1e-3),
        cell("cpu", digits=2),
        cell("pss", 1e6),
        cell("pss_without_files", 1e6),
    ]


def _ratios(name, result):
    """Yield a row for each comparison. In each epoch, the rival that was fastest there counts."""
    finished = {who: one for who, one in result["contenders"].items() if median(one)}
    for rival, ours in COMPARISONS[name]:
        members = _members(rival, finished)
        if ours not in finished or not members:
            continue
        best = max(members, key=lambda who: median(finished[who]))
        against = best if best == rival else f"{rival} ({best})"
        against += ", from another run" * (finished[ours]["run"] != finished[best]["run"])
        second, first = (
            median(finished[ours], rate) / max(median(finished[who], rate) for who in members)
            for rate in ("rate", "first_rate")
        )
        yield [name, ours, against, "" if name == "remote" else f"{second:.2f}x", f"{first:.2f}x"]


def _members(rival, contenders):
    kinds = {FASTEST: ["peer"], FASTEST_GATHERING: ["gathering peer"]}.get(rival, [])
    names = ["torch-2", "torch-2-fresh"] if rival == TORCH_2 else [rival]
    return [name for name, one in contenders.items() if name in names or one["kind"] in kinds]
