"""Race loaders that tokenise real text with GPT-2's tokenizer and pack it into rows of 1,024.

Each trial is two shuffled epochs in a fresh process, and the contenders take turns. The clock
starts after the imports and the tokenizer's loading, and before the files are opened. Our cache
starts empty. All call the same function to tokenise, and none has a step beforehand. Grain and
LitData get the text as a list in memory. The first round tries each contender's settings, and the
others keep its fastest.

With ``tokenizers`` 1.x the race is ``text``, on 24 million tokens. With 0.23, which transformers
needs and which is much slower, it is ``text-0.23``, on 6 million.

The tokenizer releases the GIL, so the peers' threads use every core. The processes that they start
for each epoch are slower, and are tried only with --spawn.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks import corpus, report, usage
from benchmarks.corpus import BATCH, LENGTH, PAD
from benchmarks.fresh import fresh
from benchmarks.race import describe
from benchmarks.workloads import DATA

TOKENS = {"text": 24_000_000, "text-0.23": 6_000_000}
_MOST_DROPPED = 0.01
"""The share of an epoch's tokens that a peer may leave out, as Zephon does with a row's rest."""


def ours(folder, **options):
    import aioloader as al

    data = al.read_parquet(folder / "files" / "*.parquet")
    data = data.map(functools.partial(corpus.tokenize, folder))
    with tempfile.TemporaryDirectory() as cache:
        rows = data.cache(cache).pack(LENGTH, pad={"input_ids": PAD})
        with al.DataLoader(rows, BATCH, shuffle=True, **options) as loader:
            for _ in range(2):
                yield (batch["input_ids"] for batch in loader)


def grain(folder, threads, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    for epoch in range(2):
        data = grain.MapDataset.source(corpus.InMemory(folder)).shuffle(seed=epoch)
        data = data.map(functools.partial(corpus.tokenize, folder))
        data = data.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=32 * threads))
        data = grain.experimental.ConcatThenSplitIterDataset(
            data, length_struct={"input_ids": LENGTH}
        ).batch(BATCH)
        if processes:
            data = data.mp_prefetch(grain.MultiprocessingOptions(processes, 16))
        yield (np.where(batch["input_ids_segment_ids"], batch["input_ids"], PAD) for batch in data)


def litdata(folder, runner, workers, parallelism):
    from litdata.pipeline import Pipeline

    pipeline = (
        Pipeline.from_dataset(corpus.InMemory(folder), num_lanes=workers)
        .map(functools.partial(corpus.tokenize, folder), parallelism=parallelism)
        .pack(LENGTH, pad_token_id=PAD)
        .batch(BATCH)
        .with_runtime(runner=runner, num_workers=workers, prefetch_factor=16)
    )
    for epoch in range(2):
        pipeline.set_epoch(epoch)
        yield (np.asarray(batch["input_ids"]) for batch in pipeline)


def zephon(folder, runner, parallelism, start_method=None):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    data = Dataset.from_path("text", str(folder / "files"))
    for epoch in range(2):
        # The size of its chunks divides the number of documents, so no short one is left out.
        work = StaticMixtureWorkSource(
            [data], {"text": 1.0}, 8 * corpus.FILES, epoch, shuffle_within_shard=True
        )
        pipeline = (
            Pipeline(work)
            .map_transform(functools.partial(corpus.tokenize, folder), parallelism=parallelism)
            .pack_flat(LENGTH, algorithm="wrap")
            .batch(BATCH, drop_last=False)
            .options(runner=runner, auto_validation="off", flush_every_k_chunks=1024)
            .options(mp_context=multiprocessing.get_context(start_method))
        )
        yield (np.stack([row.payload["input_ids"] for row in batch.records]) for batch in pipeline)


def _settings(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


class Contender(NamedTuple):
    epochs: Callable
    modules: list[str]
    """What is imported before the clock starts."""
    settings: list[dict]
    on_one_thread: list[dict]
    """Settings that can win only if the tokenizer is quick."""
    spawning: list[dict]


CONTENDERS = {
    "aioloader": Contender(
        ours,
        ["aioloader"],
        [{}, {"persistent_workers": True}, {"start_method": "thread"}],
        [],
        [],
    ),
    "Grain": Contender(
        grain,
        ["grain"],
        _settings("threads processes", (2, 0), (4, 0)),
        _settings("threads processes", (0, 0)),
        _settings("threads processes", (0, 2)),
    ),
    "LitData": Contender(
        litdata,
        ["litdata", "litdata.pipeline"],
        _settings("runner workers parallelism", ("thread", 2, 1), ("thread", 1, 2)),
        _settings("runner workers parallelism", ("thread", 1, 1)),
        _settings("runner workers parallelism", ("process", 1, 2)),
    ),
    "Zephon": Contender(
        zephon,
        ["zephon", "zephon.io", "zephon.work", "zephon.pipeline"],
        _settings("runner parallelism", ("threads", 2)),
        _settings("runner parallelism", ("inline", 1)),
        _settings(
            "runner parallelism start_method", ("process", 2, "fork"), ("process", 2, "spawn")
        ),
    ),
}


def trial(name, folder, setting):
    """Return the tokens a second of both epochs, and the CPU seconds of each."""
    function, modules, *_ = CONTENDERS[name]
    # The tokenizer's own threads would only compete with the contender's.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for module in [*modules, "pyarrow.parquet", "tokenizers"]:
        importlib.import_module(module)
    corpus.encoder(folder)
    usage.settle()
    kept, marks = [], [(time.perf_counter(), usage.cpu_seconds())]
    for epoch in function(folder, **setting):
        kept.append([batch.astype(np.uint16) for batch in epoch])
        marks.append((time.perf_counter(), usage.cpu_seconds()))
    epochs, counts = [np.concatenate(batches) for batches in kept], np.load(folder / "counts.npy")
    tokens = [check(rows, counts, 0 if function is ours else _MOST_DROPPED) for rows in epochs]
    if np.array_equal(epochs[0][:BATCH], epochs[1][:BATCH]):
        raise AssertionError("The second epoch was not shuffled anew.")
    seconds, cpu = np.diff(marks, axis=0).T
    return [*(tokens / seconds), *cpu]


def check(rows, counts, most_dropped):
    """Return how many tokens an epoch's rows hold, or raise if those are not the data's."""
    missing = counts - np.bincount(rows.reshape(-1), minlength=PAD)[:PAD]
    if rows.shape[1] != LENGTH or missing.min() < 0 or missing.sum() > most_dropped * counts.sum():
        raise AssertionError("An epoch did not hold each token once.")
    return counts.sum() - missing.sum()


def race(names, folder, rounds, spawn):
    """Return each contender's best setting and trials. Only the first round tries several."""
    settings = {name: [*CONTENDERS[name].settings] for name in names}
    for name in names:
        if corpus.has_new_tokenizers():
            settings[name] += CONTENDERS[name].on_one_thread
        if spawn:
            settings[name] += CONTENDERS[name].spawning
    trials = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            tried = []
            for setting in settings[name]:
                tried.append((figures := fresh(trial, name, folder, setting), setting))
                rates = f"{figures[0]:>12,.0f}/s{figures[1]:>14,.0f}/s"
                print(f"{name:<10}{rates}  {describe(setting)}", file=sys.stderr)
            figures, best = min(tried, key=lambda one: 1 / one[0][0] + 1 / one[0][1])
            settings[name] = [best]
            trials[name].append(figures)
    return {name: (settings[name][0], trials[name]) for name in names}


def store(path, race_name, folder, results):
    """Merge the results into the other workloads' file. A sample there is a token."""
    contenders = {
        name: {
            "kind": "ours" if name == "aioloader" else "peer",
            "setting": setting,
            "trials": [{"first_rate": a, "rate": b, "cpu": sum(cpu)} for a, b, *cpu in trials],
        }
        for name, (setting, trials) in results.items()
    }
    tokens = int(np.load(folder / "counts.npy").sum())
    workload = SimpleNamespace(
        name=race_name, count=tokens, batch_size=BATCH * LENGTH, mindrecord=False
    )
    report.merge(path, workload, contenders)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="the median counts (default: 3)")
    add("--scale", type=float, default=1.0, help="multiplies the number of tokens")
    add("--spawn", action="store_true", help="also try the peers' processes")
    add("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="the contenders to run")
    add("--data", type=Path, default=DATA, help="where the generated files are kept")
    given = parser.parse_args(arguments)
    names = [name for name in given.only if find_spec(CONTENDERS[name].modules[0])]
    for name in sorted({*given.only} - {*names}):
        print(f"{name} is skipped, since it is not installed.")
    race_name = "text" if corpus.has_new_tokenizers() else "text-0.23"
    folder = corpus.write_files(given.data.resolve(), round(TOKENS[race_name] * given.scale))
    path = given.data / f"results-{given.scale:g}.json"
    store(path, race_name, folder, race(names, folder, given.rounds, given.spawn))
    print(report.markdown({race_name: report.load(path)[race_name]}))


if __name__ == "__main__":
    main()
