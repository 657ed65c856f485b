"""Race read_parquet against a hand-written pyarrow loop on a table of numbers.

Each trial is two shuffled epochs in a fresh process, and the contenders take turns. The clock
starts after the imports and before the files are opened. The loop shuffles the row groups, and
the rows within each, so it mixes less than the loader does.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aioloader as al
from benchmarks import usage
from benchmarks.fresh import fresh
from benchmarks.report import table
from benchmarks.workloads import DATA

ROWS, FILES, GROUP_ROWS, FEATURES, BATCH = 2_000_000, 4, 125_000, 16, 1_024


def features_of(ids, number):
    """Return a feature column that follows from the ids, and has as many values as real ones."""
    hashed = (ids * 2_654_435_761 + number * 40_503) % (1 << 24)
    return (hashed / (1 << 24)).astype(np.float32)


def write_files(root, rows, group_rows):
    folder = root / f"table-{rows}-in-groups-of-{group_rows}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.parquet" for number in range(FILES)]
    for path, ids in zip(paths, np.array_split(np.arange(rows), FILES), strict=True):
        if not path.exists():
            columns = {f"f{n}": features_of(ids, n) for n in range(FEATURES)} | {"id": ids}
            pq.write_table(pa.table(columns), draft := path.with_suffix(".part"), group_rows)
            draft.rename(path)
    return paths


def ours(paths, workers):
    with al.DataLoader(al.read_parquet(paths), BATCH, shuffle=True, num_workers=workers) as loader:
        yield loader
        yield loader


def by_hand(paths, threads):
    files, rng = [pq.ParquetFile(path) for path in paths], np.random.default_rng(0)
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]

    def epoch():
        for choice in rng.permutation(len(groups)):
            file, number = groups[choice]
            group = file.read_row_group(number, use_threads=threads)
            order = rng.permutation(len(group))
            columns = {name: group[name].to_numpy()[order] for name in group.column_names}
            for start in range(0, len(order), BATCH):
                yield {name: column[start : start + BATCH] for name, column in columns.items()}

    yield epoch()
    yield epoch()


CONTENDERS = {
    "aioloader": (ours, 2),
    "aioloader, no workers": (ours, 0),
    "pyarrow loop": (by_hand, False),
    "pyarrow loop, with threads": (by_hand, True),
}


def trial(name, paths, rows):
    """Return the rows a second of both epochs, and the CPU seconds of each."""
    function, setting = CONTENDERS[name]
    kept, marks = [], [(time.perf_counter(), usage.cpu_seconds())]
    for epoch in function(paths, setting):
        kept.append([(batch["id"].copy(), batch["f7"].copy()) for batch in epoch])
        marks.append((time.perf_counter(), usage.cpu_seconds()))
    for batches in kept:
        check(*map(np.concatenate, zip(*batches, strict=True)), rows)
    seconds, cpu = np.diff(marks, axis=0).T
    return [*(rows / seconds), *cpu]


def check(ids, values, rows):
    if not np.array_equal(np.sort(ids), np.arange(rows)):
        raise AssertionError("An epoch did not hold each row once.")
    if not 0.4 < np.mean(np.diff(ids) > 0) < 0.6:
        raise AssertionError("An epoch was not shuffled.")
    if not np.array_equal(values, features_of(ids, 7)):
        raise AssertionError("A row has the wrong content.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="the median counts (default: 3)")
    add("--scale", type=float, default=1.0, help="multiplies the number of rows")
    add("--group-rows", type=int, default=GROUP_ROWS, help="the rows in a row group")
    add("--data", type=Path, default=DATA, help="where the generated files are kept")
    given = parser.parse_args(arguments)
    rows = max(round(ROWS * given.scale), FILES * BATCH)
    paths = write_files(given.data.resolve(), rows, given.group_rows)
    trials = {name: [] for name in CONTENDERS}
    for _ in range(given.rounds):
        for name, results in trials.items():
            results.append(fresh(trial, name, paths, rows))
            print(f"{name:<28}{results[-1][1]:>12,.0f}/s", file=sys.stderr)
    medians = {
        name: [statistics.median(figures) for figures in zip(*results, strict=True)]
        for name, results in trials.items()
    }
    peers = [figures for name, figures in medians.items() if CONTENDERS[name][0] is by_hand]
    best = [max(figures[epoch] for figures in peers) for epoch in (0, 1)]
    header = ["Contender", "First epoch, rows/s", "Second epoch, rows/s", "CPU seconds in each"]
    lines = [
        [
            name,
            *(f"{figures[n]:,.0f} ({figures[n] / best[n]:.2f}x)" for n in (0, 1)),
            f"{figures[2]:.2f}, {figures[3]:.2f}",
        ]
        for name, figures in medians.items()
    ]
    print(table(header, lines))


if __name__ == "__main__":
    main()
