"""The stored results, and Markdown tables of them."""

import json
import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path

from benchmarks.race import describe, median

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
    # Of two copies of a library, the one that comes first on the path is the one in use.
    installed = {one.name.lower(): one.version for one in reversed([*metadata.distributions()])}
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
    """Return a table of aioloader against the fastest peer, and one of every contender."""
    header = ["Workload", "Fastest peer", "First epoch", "Second epoch"]
    ratios = [row for name, result in results.items() if (row := _ratios(name, result))]
    sections = [table(header, ratios)] if ratios else []
    header = ["Workload", "Contender", "Setting", "First epoch", "Second epoch", "Spread", "CPU, s"]
    rows = [row for name, result in results.items() for row in _rows(name, result)]
    if any(row[-1] for row in rows):
        header.append("Peak PSS, MB")
    sections.append(table(header, [row[: len(header)] for row in rows]))
    return "\n\n".join([*sections, *sorted({result["machine"] for result in results.values()})])


def _rows(name, result):
    ranked = sorted(result["contenders"].items(), key=lambda item: -(median(item[1]) or 0))
    for place, (contender, one) in enumerate(ranked):
        yield [f"`{name}`" if place == 0 else "", contender, *_cells(name, one)]


def _cells(name, result):
    if "error" in result:
        return [f"FAILED: {result['error']}", *[""] * 5]

    def cell(figure, unit=1.0, digits=0):
        value = median(result, figure)
        return "" if value is None else f"{value / unit:,.{digits}f}"

    rates = [trial["rate"] for trial in result["trials"]]
    return [
        describe(result["setting"]),
        cell("first_rate"),
        "" if name == "remote" else cell("rate"),
        f"{(max(rates) - min(rates)) / median(result):.0%}" if len(rates) > 1 else "",
        cell("cpu", digits=1),
        cell("pss", 1e6),
    ]


def _ratios(name, result):
    """Compare aioloader with the peer that was fastest in each epoch, if both have figures."""
    finished = {who: one for who, one in result["contenders"].items() if median(one)}
    peers = [who for who, one in finished.items() if one["kind"] == "peer"]
    if "aioloader" not in finished or not peers:
        return None
    ours, rivals, ratios = finished["aioloader"], [], []
    for figure in ["first_rate"] if name == "remote" else ["first_rate", "rate"]:
        rate, rival = max((median(finished[who], figure), who) for who in peers)
        if finished[rival]["run"] != ours["run"]:
            rival += " (from another run)"
        rivals.append(rival)
        ratios.append(f"{median(ours, figure) / rate:.2f}x")
    return [f"`{name}`", ", then ".join(dict.fromkeys(rivals)), *ratios, ""][:4]
