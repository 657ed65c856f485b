"""Kill workers, cancel waits and resume at random, and count the samples lost or repeated.

python -m benchmarks.soak [--only PART] [--faults 1000] [--seed 0] [--small-disk DIR]

In the local part, the ranks of a job are loaders in this one process. The remote part adds server
faults, a damaged cache and killed ranks. The packed part runs a mix of packed sources through tight
caches. The streamed part resizes a job whose ranks read their own shares of files with no index.
It exits with 1 if a sample or a token is lost, repeated or changed, if a rank of the last two parts
hangs, or if memory, descriptors or processes pile up. For Linux.

With ``--small-disk``, the packed part also fills its caches' disk. This mounts one for the run:

    unshare -rm sh -c 'mount -t tmpfs -o size=64m tmpfs /mnt &&
        python -m benchmarks.soak --only packed --faults 2000 --small-disk /mnt'
"""

import argparse
import asyncio
import contextlib
import gc
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import aioloader as al
from benchmarks import soak_packed, soak_remote, soak_streamed

SAMPLES = 3001
WORDS = 8192
"""In a sample: 64 KiB, so that every batch travels through shared memory."""
MOST_GROWTH = 16 << 20
MOST_MORE_DESCRIPTORS = 16
"""Ranks start at once, so how many of one's descriptors the other's forks inherit varies."""
FAULTS = {
    "worker kills": 45,
    "fork server kills": 2,
    "cancellations": 30,
    "resumes in place": 18,
    "resumes in a new job": 5,
}
"""Each kind of fault, and how often it is drawn."""


def add_draw(index: int, rng: np.random.Generator) -> tuple[int, int]:
    return index, int(rng.integers(1 << 62))


def widen(sample: tuple[int, int]) -> tuple[int, np.ndarray]:
    return sample[0], np.full(WORDS, sample[1])


class Footprint(NamedTuple):
    """What this process and its descendants hold."""

    own_memory: int
    total_memory: int
    descriptors: int
    threads: int
    processes: int

    @classmethod
    def measure(cls) -> "Footprint":
        gc.collect()
        me = psutil.Process()
        family = [me, *me.children(recursive=True)]
        return cls(
            me.memory_info().rss,
            sum(one.memory_full_info().pss for one in family),
            sum(one.num_fds() for one in family),
            me.num_threads(),
            len(family),
        )

    def __str__(self) -> str:
        return (
            f"{self.own_memory / 2**20:.1f} MiB resident here, {self.total_memory / 2**20:.1f} MiB "
            f"PSS in {self.processes} processes, {self.descriptors} descriptors, "
            f"{self.threads} threads"
        )

    def exceeds(self, start: "Footprint") -> bool:
        allowances = (MOST_GROWTH, MOST_GROWTH, MOST_MORE_DESCRIPTORS, 0, 0)
        return any(
            now > then + more for now, then, more in zip(self, start, allowances, strict=True)
        )


class Soak:
    """A training job, and the books on what it has been given."""

    def __init__(self, data: al.Dataset, seed: int) -> None:
        self.draws = data
        self.data = data.map(widen)
        self.random = random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.epoch = 0
        self.seen: list[tuple[int, int]] = []
        self.loaders: list[al.DataLoader] = []
        self.passes: list = []

    @property
    def shard_by(self) -> str:
        return "block" if self.epoch % 2 else "row"

    async def start(self, ranks: int, batch_size: int, workers: int, persistent: bool) -> None:
        """Replace the job with one of another shape, which goes on from its state."""
        state = self.state() if self.seen else None
        await self.stop()
        options = {"num_workers": workers, "padded_sample": (-1, np.zeros(WORDS, np.int64))}
        options |= {"shard_by": self.shard_by, "persistent_workers": persistent}
        self.loaders = [
            al.DataLoader(self.data, batch_size, True, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        self.begin(state)
        await self.step()

    async def stop(self) -> None:
        await asyncio.gather(*(loader.aclose() for loader in self.loaders))

    def state(self) -> dict:
        first, *others = (json.dumps(loader.state_dict()) for loader in self.loaders)
        self.tally["disagreeing states"] += any(other != first for other in others)
        return json.loads(first)

    def begin(self, state: dict | None = None) -> None:
        for loader in self.loaders:
            if state is not None:
                loader.load_state_dict(state)
            loader.set_epoch(self.epoch)
        self.passes = [aiter(loader) for loader in self.loaders]

    async def step(self) -> None:
        await self.record(await asyncio.gather(*(anext(one, None) for one in self.passes)))

    async def record(self, batches: list) -> None:
        """Book one step's batches. ``None`` is the end of a rank's epoch."""
        self.tally["uneven steps"] += len({batch is None for batch in batches}) > 1
        for ids, rows in filter(None, batches):
            self.tally["changed"] += int((rows != rows[:, :1]).any(axis=1).sum())
            self.seen += zip(ids[ids >= 0].tolist(), rows[ids >= 0, 0].tolist(), strict=True)
        if not any(batches):
            await self.audit()
            self.epoch, self.seen = self.epoch + 1, []
            # A loaded shard_by wins, so this is how the epochs take turns at the two.
            self.begin({**self.state(), "shard_by": self.shard_by, "resizes": []})

    async def audit(self) -> None:
        """Hold the finished epoch against one that was read in peace."""
        async with al.DataLoader(self.draws, 64, num_workers=0) as loader:
            loader.set_epoch(self.epoch)
            draws = [draw async for _, some in loader for draw in some.tolist()]
        uses = np.bincount([index for index, _ in self.seen], minlength=SAMPLES)
        self.tally["samples"] += len(self.seen)
        self.tally["lost"] += int((uses == 0).sum())
        self.tally["repeated"] += int((uses - 1).clip(0).sum())
        self.tally["changed"] += sum(draws[index] != draw for index, draw in self.seen)

    async def suffer(self, fault: str) -> bool:
        """Bring about one fault, and tell whether it struck."""
        pick = self.random.randint
        match fault:
            case "worker kills" | "fork server kills":
                return self.kill(workers=fault == "worker kills")
            case "cancellations":
                return await self.cancel()
            case "resumes in place":
                # These batches are thrown away, like a crashed job's steps since its checkpoint.
                state = self.state()
                for _ in range(pick(0, 3)):
                    await anext(self.random.choice(self.passes), None)
                self.begin(state)
            case _:
                shape = {"ranks": pick(1, 3), "batch_size": pick(1, 16), "workers": pick(1, 3)}
                await self.start(**shape, persistent=self.random.random() < 0.5)
        return True

    def kill(self, *, workers: bool) -> bool:
        fork_servers = psutil.Process().children()
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victim = self.random.choice(fork_servers)
            victim = self.random.choice(victim.children()) if workers else victim
            if victim.status() != psutil.STATUS_ZOMBIE:
                victim.kill()
                return True
        return False

    async def cancel(self) -> bool:
        """Take steps until a wait can be cancelled, then finish that step."""
        for _ in range(50):
            waits = [asyncio.ensure_future(anext(one, None)) for one in self.passes]
            await asyncio.sleep(self.random.choice([0, 0, 0.0005]))
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
            pairs = zip(waits, self.passes, strict=True)
            await self.record(
                [
                    await anext(one, None) if wait.cancelled() else wait.result()
                    for wait, one in pairs
                ]
            )
            if any(wait.cancelled() for wait in waits):
                return True
        return False

    async def footprint(self) -> Footprint:
        """Finish the epoch on a job of one fixed shape, and measure that job."""
        await self.start(ranks=2, batch_size=8, workers=2, persistent=True)
        await self.step()
        epoch = self.epoch
        while self.epoch == epoch:
            await self.step()
        return Footprint.measure()


async def soak(data: al.Dataset, faults: int, seed: int) -> bool:
    job, struck, began = Soak(data, seed), Counter[str](), time.monotonic()
    try:
        start = await job.footprint()
        print(f"start: {start}", flush=True)
        while struck.total() < faults:
            [fault] = job.random.choices(list(FAULTS), list(FAULTS.values()))
            struck[fault] += await job.suffer(fault)
            for _ in range(job.random.randint(1, 6)):
                await job.step()
        end = await job.footprint()
    finally:
        await job.stop()
    job.tally["processes left"] = len(psutil.Process().children(recursive=True))
    wrongs = ("lost", "repeated", "changed", "uneven steps", "disagreeing states", "processes left")
    print(f"end:   {end}")
    print(f"{faults} faults: " + ", ".join(f"{struck[fault]} {fault}" for fault in FAULTS))
    print(f"{job.tally['samples']:,} samples, {job.epoch} epochs, {time.monotonic() - began:.0f} s")
    print(", ".join(f"{job.tally[wrong]} {wrong}" for wrong in wrongs))
    return not (end.exceeds(start) or any(job.tally[wrong] for wrong in wrongs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--only", choices=["local", "remote", "packed", "streamed"])
    parser.add_argument("--faults", type=int, default=1000, help="in each part")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--small-disk", type=Path, help="a file system of about 64 MiB, for the packed part to fill"
    )
    options = parser.parse_args()
    logging.getLogger("aioloader").setLevel(logging.ERROR)  # Each restart is a warning.
    passed = True
    if options.only in (None, "local"):
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder) / "ids.npy", np.arange(SAMPLES))
            data = al.read_npy(path).random_map(add_draw)
            passed = asyncio.run(soak(data, options.faults, options.seed))
    if options.only in (None, "remote"):
        passed &= soak_remote.soak(options.faults, options.seed)
    if options.only in (None, "packed"):
        passed &= soak_packed.soak(options.faults, options.seed, options.small_disk)
    if options.only in (None, "streamed"):
        passed &= soak_streamed.soak(options.faults, options.seed)
    sys.exit(0 if passed else "The soak failed: see the figures above.")


if __name__ == "__main__":
    main()
