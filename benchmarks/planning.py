"""Measure how many tokens a second one machine can plan, as rank 0 of 1,024.

Every rank walks the whole job's order and keeps its own rows, so this bounds a job's speed once
its tokens are cached. The CPU time is that of the loader's process, while workers cut the rows.
The documents are sparse Megatron files, whose lengths are log-normal: planning reads no token.
"""

import argparse
import itertools
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

import aioloader as al
from benchmarks.fresh import medians
from benchmarks.report import table

RANKS, LENGTH, BATCH = 1_024, 2_048, 8
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
DOCUMENTS, MEAN_TOKENS = 2_000_000, 700
_CACHED_DOCUMENTS = 100_000
_WARM_UP_STEPS = 5
"""Enough for a whole epoch of the cached documents."""


def write_documents(path, count, seed, longest=None):
    """Write a Megatron index, beside a file of tokens that are all 0 and take no room."""
    lengths = np.random.default_rng(seed).lognormal(np.log(MEAN_TOKENS) - 0.5, 1, count)
    lengths = np.ceil(lengths).clip(1, longest).astype("<i4")
    ends = 2 * np.cumsum(lengths, dtype="<i8")
    uint16 = 8
    with open(path.with_suffix(".idx"), "wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, uint16, count, count + 1))
        for array in (lengths, ends - 2 * lengths, np.arange(count + 1, dtype="<i8")):
            index.write(array.tobytes())
    with open(path, "wb") as tokens:
        tokens.truncate(int(ends[-1]))


def packed(folder):
    return al.read_tokens(folder / "web.bin").pack(LENGTH)


def cached(folder):
    return (
        al.read_tokens(folder / "web.bin")[:_CACHED_DOCUMENTS].cache(folder / "cache").pack(LENGTH)
    )


def mixed(folder):
    sources = {name: al.read_tokens(folder / f"{name}.bin").pack(LENGTH) for name in WEIGHTS}
    return al.mix(sources, WEIGHTS)


def whole(folder):
    return al.read_tokens(folder / "short.bin").pack(LENGTH, split=False)


def rows(folder):
    return al.read_tokens(folder / "web.bin", length=LENGTH)


def mixed_rows(folder):
    sources = {name: al.read_tokens(folder / f"{name}.bin", length=LENGTH) for name in WEIGHTS}
    return al.mix(sources, WEIGHTS)


ORDERS = {
    "cache().pack(), once cached": cached,
    "read_tokens().pack()": packed,
    "A mix of three read_tokens().pack()": mixed,
    "read_tokens().pack(split=False)": whole,
    "read_tokens(length=...)": rows,
    "A mix of three read_tokens(length=...)": mixed_rows,
}


def trial(name, folder, steps):
    """Return the CPU seconds that the loader's process spends on each step."""
    options = {"rank": 0, "world_size": RANKS, "num_workers": 1, "drop_last": True}
    options["persistent_workers"] = True  # Starting workers is no part of planning.
    with al.DataLoader(ORDERS[name](folder), BATCH, shuffle=True, **options) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in itertools.islice(batches, _WARM_UP_STEPS):
            pass
        started = time.process_time()
        shapes = [batch["input_ids"].shape for batch in itertools.islice(batches, steps)]
        seconds = time.process_time() - started
    if shapes != [(BATCH, LENGTH)] * steps:
        raise AssertionError("The steps were not all full.")
    return [seconds / steps]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the median counts (default: 3)")
    parser.add_argument("--steps", type=int, default=100, help="in each trial (default: 100)")
    given = parser.parse_args(arguments)
    tokens, lines = RANKS * BATCH * LENGTH, []
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(WEIGHTS):
            write_documents(Path(scratch, f"{name}.bin"), DOCUMENTS, seed)
        write_documents(Path(scratch, "short.bin"), DOCUMENTS, len(WEIGHTS), longest=LENGTH)
        for name in ORDERS:
            (seconds,) = medians(given.rounds, trial, name, Path(scratch), given.steps)
            lines.append([name, f"{1000 * seconds:.1f}", f"{tokens / seconds / 1e6:,.0f}"])
    print(f"A step is {RANKS:,} ranks x {BATCH} rows x {LENGTH:,} tokens.\n")
    print(table(["Order", "CPU ms a step", "Million tokens a CPU second"], lines))


if __name__ == "__main__":
    main()
