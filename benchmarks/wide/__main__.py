"""Time each use beside its obvious alternative, and print how many times as fast aioloader is.

A trial is two epochs in a new process, and the contenders take turns. The clock starts after the
libraries are imported and data in memory is made, and before files are opened. What aioloader
imports on first use is inside it. Each epoch is checked to hold every sample.
"""

import argparse
import statistics
import sys
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from benchmarks.report import machine, table
from benchmarks.wide import inputs
from benchmarks.wide.trial import run_in_turn
from benchmarks.wide.uses import USES
from benchmarks.workloads import DATA

_SIZES = {"small": 0.1, "large": 1.0}
_LOOPS = ("for", "async for")
_ARROW = ("pyarrow.parquet", "pyarrow.csv", "pyarrow.compute")


def libraries(use, way):
    """Return what is imported before the clock starts."""
    modules = ["aioloader", "PIL.JpegImagePlugin"]
    if use.against in ("pyarrow", "datasets"):
        modules += _ARROW
        # pyarrow imports pandas when it first converts a column, which is not the loop's fault.
        if way == "other" and find_spec("pandas"):
            modules.append("pandas")
    if use.against == "datasets" and (way == "other" or use.data is inputs.hugging_face):
        modules.append("datasets")
    if use.against.startswith("torch") and way == "other":
        modules.append("torch.utils.data")
    return tuple(modules)


def race(use, given):
    """Return the median figures by size and way, or raise if a trial failed."""
    ways = [loop for loop in given.loops if loop == "for" or use.awaited] + ["other"]
    results = {}
    for size in given.sizes:
        rows = max(round(use.rows * _SIZES[size] * given.scale), 128)
        if isinstance(use.data, inputs.Stored):
            use.data(rows, given.data)
        trials = {way: [] for way in ways}
        arguments = {"name": use.name, "rows": rows, "root": str(given.data), "cpu": given.quick}
        orders = [(libraries(use, way), {**arguments, "way": way}) for way in ways]
        for _ in range(given.rounds):
            for way, figures in zip(ways, run_in_turn(orders), strict=True):
                trials[way].append(figures["seconds"] + figures["cpu"])
        for way in ways if given.rounds else []:
            results[size, way] = [statistics.median(one) for one in zip(*trials[way], strict=True)]
    return results


def ratios(results, size, loop, start=0):
    """Return the speed of ours over the other's in each epoch. CPU times start at 2."""
    ours, other = results[size, loop], results[size, "other"]
    return [other[n] / max(ours[n], 1e-6) for n in (start, start + 1)]


def _pair(values, form=".2f"):
    return "/".join(f"{value:{form}}" for value in values)


def report(results, sizes, loops):
    cases = [(size, loop) for size in sizes for loop in loops]
    titles = [f"{size.capitalize()}, `{loop}`" for size, loop in cases]
    found = {
        case: {name: ratios(one, *case) for name, one in results.items() if case in one}
        for case in cases
    }
    columns = {title: found[case] for title, case in zip(titles, cases, strict=True) if found[case]}
    rows = [
        [f"`{name}`", USES[name].against, f"{USES[name].rows:,}"]
        + [_pair(column.get(name, [])) for column in columns.values()]
        for name in results
    ]
    everything = [pair for column in columns.values() for pair in column.items()]
    summary = [[title, *_summary(column.items())] for title, column in columns.items()]
    summary.append(["All", *_summary(everything)])
    header = ["First/second epoch", "Median", "Faster in", "Worst first", "Worst second"]
    return "\n\n".join(
        [table(header, summary), table(["Use", "Against", "Large rows", *columns], rows)]
    )


def _summary(pairs):
    epochs = [[(ratio[n], name) for name, ratio in pairs] for n in (0, 1)]
    medians = [statistics.median(ratio for ratio, _ in epoch) for epoch in epochs]
    wins = [sum(ratio >= 1 for ratio, _ in epoch) for epoch in epochs]
    worst = ["{:.2f} (`{}`)".format(*min(epoch)) for epoch in epochs]
    return [_pair(medians), f"{_pair(wins, 'd')} of {len(epochs[0])}", *worst]


def quick_lines(name, results):
    for size, way in results:
        if way != "other":
            ours, other = (
                [1000 * seconds for seconds in results[size, one]] for one in (way, "other")
            )
            yield (
                f"{name:<21}{size:<6}{way:<10}"
                f"CPU {_pair(ratios(results, size, way, 2))}"
                f" ({_pair(ours[2:], '.0f')} ms for {_pair(other[2:], '.0f')})"
                f"  wall {_pair(ratios(results, size, way))}"
                f" ({_pair(ours[:2], '.0f')} ms for {_pair(other[:2], '.0f')})"
            )


def _parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The uses: {', '.join(USES)}.")
    add = parser.add_argument
    add("names", nargs="*", default=["*"], metavar="NAME", help="uses, such as jsonl or 'parquet*'")
    add(
        "--quick", action="store_true", help="one round of the small input under for, with CPU time"
    )
    add("--sizes", nargs="+", choices=_SIZES, help="the large input has ten times the rows")
    add("--loops", nargs="+", choices=_LOOPS)
    add("--rounds", type=int, help="the median counts (default: 3). 0 only generates the files")
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    add("--data", type=Path, default=DATA, help="where the generated files are kept")
    given = parser.parse_args(arguments)
    for pattern in given.names:
        if not any(fnmatch(name, pattern) for name in USES):
            parser.error(f"{pattern!r} is not one of {', '.join(USES)}")
    given.names = [name for name in USES if any(fnmatch(name, one) for one in given.names)]
    given.sizes = given.sizes or (["small"] if given.quick else [*_SIZES])
    given.loops = given.loops or (["for"] if given.quick else [*_LOOPS])
    if given.rounds is None:
        given.rounds = 1 if given.quick else 3
    given.data = given.data.resolve() / "wide"
    return given


def main(arguments=None):
    """Return 1 if a trial failed."""
    given = _parse(arguments)
    given.data.mkdir(parents=True, exist_ok=True)
    results, failures = {}, []
    for name in given.names:
        needed = {module.split(".")[0] for module in libraries(USES[name], "other")}
        if missing := [module for module in needed if not find_spec(module)]:
            print(f"{name} is skipped, since {missing[0]} is not installed.")
            continue
        try:
            results[name] = race(USES[name], given)
        except RuntimeError as error:
            failures.append(f"`{name}` FAILED under {error}")
            continue
        except KeyboardInterrupt:
            failures.append(f"INTERRUPTED at `{name}`, so the figures leave out the later uses.")
            break
        if given.quick:
            print(*quick_lines(name, results[name]), sep="\n", flush=True)
        else:
            print(name, end=" ", file=sys.stderr, flush=True)
    if any(results.values()) and not given.quick:
        print(f"\n{machine()}\n\n{report(results, given.sizes, given.loops)}")
    for failure in failures:
        print(failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
