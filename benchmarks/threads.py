"""Times threads against the process pool. It is meant for free-threaded Python.

    python -m benchmarks.threads

It needs only Pillow. Each figure is the median of some rounds, each in a new process, and a first
epoch includes starting the workers.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from functools import cache

import numpy as np
from PIL import Image

import aioloader as al

_WORKERS = 2
_BATCH_SIZE = 32


def hashed(index, steps):
    digest = index
    for step in range(steps):
        digest = (digest * 31 + step) % 1_000_003
    return {"id": index, "digest": digest}


@cache
def _jpeg():
    colours = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize((500, 375)).save(file, "JPEG", quality=90)
    return file.getvalue()


def decoded(index):
    image = Image.open(io.BytesIO(_jpeg())).crop((138, 75, 362, 299))
    return {"id": index, "image": np.asarray(image)}


def large(index):
    return {"id": index, "data": np.full((3, 224, 224), index, np.float32)}


MAPS = {
    "A few lines of Python": (100_000, lambda index: hashed(index, 30)),
    "Long work in Python": (4_000, lambda index: hashed(index, 3000)),
    "Decoding a JPEG with Pillow": (1_000, decoded),
    "Making an array of 600 KB": (4_000, large),
}
WAYS = {"The pool": None, "Threads": "thread", "Threads, with the GIL on": "thread"}


class Samples:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(int(index))


def trial(name, way, scale):
    """Return the samples a second in each of two epochs."""
    count, make = MAPS[name]
    count = max(1, int(count * scale))
    _jpeg()
    options = {"num_workers": _WORKERS, "start_method": WAYS[way], "persistent_workers": True}
    rates, started = [], time.perf_counter()
    with al.DataLoader(Samples(count, make), _BATCH_SIZE, shuffle=True, **options) as loader:
        for _ in range(2):
            ids = [batch["id"].copy() for batch in loader]
            rates.append(count / (time.perf_counter() - started))
            if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(count)):
                raise AssertionError("An epoch did not hold every sample once.")
            started = time.perf_counter()
    return rates


def in_a_new_process(name, way, scale):
    code = f"import {__spec__.name} as module; print(module.trial{name, way, scale})"
    environment = dict(os.environ)
    if "t" in sys.abiflags:
        environment["PYTHON_GIL"] = "1" if "GIL" in way else "0"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the counts of samples")
    arguments = parser.parse_args()
    ways = [way for way in WAYS if "t" in sys.abiflags or "GIL" not in way]
    build = "free-threaded" if "t" in sys.abiflags else "with the GIL"
    print(f"Python {sys.version.split()[0]}, {build}; {_WORKERS} workers.")
    print("Samples a second, first / second epoch, and as times the pool's speed.\n")
    print("| Map |", " | ".join(ways), "|\n" + "|---" * (len(ways) + 1) + "|")
    for name in MAPS:
        rounds = [
            [in_a_new_process(name, way, arguments.scale) for way in ways]
            for _ in range(arguments.rounds)
        ]
        pool, *others = np.median(rounds, axis=0)
        cells = ["{:,.0f} / {:,.0f}".format(*pool)]
        cells += ["{:.2f}\u00d7 / {:.2f}\u00d7".format(*(rates / pool)) for rates in others]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
