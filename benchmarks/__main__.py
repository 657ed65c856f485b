"""Race aioloader against the other loaders that are installed, and print Markdown tables."""

import sys
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from benchmarks import generate, options, report
from benchmarks.contenders import CONTENDERS
from benchmarks.race import ROOT, race
from benchmarks.workloads import WORKLOADS

_CHART = ROOT / "docs" / "benchmarks.svg"


def main(arguments=None):
    """Return 1 if a contender failed."""
    given = _parse(arguments)
    failed = False
    if not given.report:
        workloads = [options.workload(given, name) for name in given.parts]
        generate.ensure(*workloads)
        for workload in workloads:
            if contenders := _entrants(workload.name, given.only):
                results = race(workload, contenders, given.rounds, memory=given.memory)
                report.merge(given.results, workload, results)
                failed |= any("error" in result for result in results.values())
    stored = report.load(given.results)
    # benchmarks.text stores its results in the same file.
    names = ["text", "text-0.23", *WORKLOADS] if len(given.parts) == len(WORKLOADS) else given.parts
    if shown := {name: stored[name] for name in names if name in stored}:
        print(f"\n{report.markdown(shown)}")
        if given.chart:
            _draw(shown, given.chart)
    return int(failed)


def _parse(arguments):
    parser = options.parser(__doc__, "workload", WORKLOADS)
    add = parser.add_argument
    add("--only", type=lambda text: text.split(","), help="contenders, such as aioloader,torch*")
    add("--no-memory", dest="memory", action="store_false", help="skip the pass that measures it")
    add("--results", type=Path, help="the JSON file to merge into (default: one under --data)")
    add("--report", action="store_true", help="run nothing, and show the stored results")
    add("--chart", type=Path, help="an .svg or .png (default: the one in docs, after a full run)")
    given = parser.parse_args(arguments)
    names = sorted({one.name for part in given.parts for one in CONTENDERS[part]})
    for pattern in given.only or []:
        if not any(_matches(name, [pattern]) for name in names):
            parser.error(f"{pattern!r} is not one of {', '.join(names)}")
    given.results = given.results or given.data / f"results-{given.scale:g}.json"
    if given.scale == 1 and not given.only and len(given.parts) == len(WORKLOADS):
        given.chart = given.chart or _CHART
    return given


def _matches(name, patterns):
    return any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)


def _entrants(workload, only):
    chosen = [one for one in CONTENDERS[workload] if _matches(one.name, only or ["*"])]
    for one in chosen:
        if one.missing:
            print(f"{workload}: {one.name} is skipped, since {one.missing[0]} is not installed.")
    return [one for one in chosen if not one.missing]


def _draw(results, path):
    if not find_spec("matplotlib"):
        print("\nThe chart is skipped, since matplotlib is not installed.")
        return
    from benchmarks.chart import draw

    draw(results, path)
    print(f"\nThe chart is in {path}.")


if __name__ == "__main__":
    sys.exit(main())
