"""The arguments that every benchmark command takes."""

import argparse
from pathlib import Path

from benchmarks.report import table
from benchmarks.workloads import DATA, WORKLOADS, WRITER


def parser(description, noun, choices):
    """Return a parser whose ``parts`` are some of ``choices``. None given means all."""

    def part(name):
        if name not in choices:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return name

    made = argparse.ArgumentParser(description=description)
    add = made.add_argument
    add("parts", nargs="*", type=part, default=[*choices], metavar=noun, help=", ".join(choices))
    add("--rounds", type=_positive(int), default=3, help="the median counts (default: 3)")
    add("--scale", type=_positive(float), default=1.0, help="multiplies the number of samples")
    add("--data", type=Path, default=DATA, help="where the generated files are kept")
    add("--writer", choices=["mindspore", "aioloader"], default=WRITER, help="of MindRecord files")
    return made


def print_tables(description, measures, arguments):
    """Run the chosen measures. Each yields a header, then rows, and its docstring is the title."""
    by_name = {measure.__name__: measure for measure in measures}
    given = parser(description, "measure", by_name).parse_args(arguments)
    for name in given.parts:
        header, *rows = by_name[name](given)
        print(f"\n### {by_name[name].__doc__}\n\n{table(header, rows)}", flush=True)


def workload(options, name):
    return WORKLOADS[name].sized(options.scale, options.data, options.writer)


def _positive(kind):
    def positive(text):
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive
