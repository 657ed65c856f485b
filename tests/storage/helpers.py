import asyncio
import contextlib
import functools
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

from aioloader._storage.protocol import Spans
from aioloader._storage.remote import blocks

MIB = 1 << 20
ROW_BYTES = 64 << 10
BLOCK = blocks.BLOCK_BYTES
QUICK = {"retry_config": {"max_retries": 3, "backoff": {"init_backoff": 0.001}}}


@functools.lru_cache(4)
def _noise(seed, size):
    return random.Random(seed).randbytes(size)


def put(folder, name, size, seed=0):
    data = _noise(f"{name} {seed}", size)
    Path(folder, name).write_bytes(data)
    return data


def spans(*triples):
    return Spans(*np.array(triples, np.int64).reshape(-1, 3).T)


def disk_use(folder):
    """Return the bytes at one instant. A single walk counts a file twice if it is renamed."""

    def sizes():
        found = {}
        for parent, _, names in os.walk(folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found[parent, name] = os.stat(os.path.join(parent, name)).st_size
        return found

    before = sizes()
    while (after := sizes()) != before:
        before = after
    return sum(after.values())


def size_of(entry):
    with entry.opened() as file:
        return file.size


def cached(cache):
    return [path for path in Path(cache.path).glob("*/*") if path.name != "ledger"]


def python(code, *args):
    """Start a script that talks through its standard input and output."""
    prelude = "import asyncio, sys\nfrom aioloader import Cache\n"
    prelude += "from aioloader._storage.storage import Storage\n"
    prelude += "from tests.storage.helpers import *\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code, *map(str, args)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
    )


class Holder:
    """A task that enters a hold and stays in it, as a batch in the fetch stage does."""

    def __init__(self, make_hold):
        self.entered, self._leave = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._stay(make_hold))

    async def _stay(self, make_hold):
        async with make_hold():
            self.entered.set()
            await self._leave.wait()

    async def leave(self):
        self._leave.set()
        await self.task


def write_rows(folder, files, rows):
    """Write .npy files whose rows are full of their own numbers. Return their total size."""
    for number in range(files):
        ids = np.arange(number * rows, (number + 1) * rows, dtype=np.int32)
        np.save(folder / f"{number:02}.npy", np.repeat(ids[:, None], ROW_BYTES // 4, axis=1))
    return disk_use(folder)


def ids_of(batch):
    assert (batch == batch[:, :1]).all()
    return batch[:, 0].tolist()
