"""The soak's remote part: ranks in processes of their own, which share a small cache.

They read plain, gzipped and Parquet shards from a server on loopback, in lockstep. The server
fails, cache entries are damaged or deleted, and ranks are killed in the middle of a step.
"""

import contextlib
import gzip
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import aioloader as al
from tests.support.server import Server

SHARDS = 12
"""Of each of the three kinds."""
ROWS = 50
SAMPLES = 3 * SHARDS * ROWS
CACHE_BYTES = 6 << 20
"""About two fifths of the decoded data."""
FAULTS = {"server faults": 40, "damaged entries": 50, "rank kills": 7, "job kills": 3}


def text_of(number: int) -> str:
    return random.Random(number).randbytes(4096).hex()


def write_shards(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for shard in range(3 * SHARDS):
        rows = [{"id": n, "text": text_of(n)} for n in range(shard * ROWS, (shard + 1) * ROWS)]
        lines = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        kind, number = divmod(shard, SHARDS)
        if kind == 2:
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet")
        elif kind == 1:
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines, 1))
        else:
            (folder / f"{number}.jsonl").write_bytes(lines)


def check_text(row: dict) -> tuple[int, bool]:
    return int(row["id"]), row["text"] == text_of(int(row["id"]))


def run_rank(url: str, cache: str, log: str, state: dict | None, **options: int) -> None:
    """Take a step for each line of input, and print the batch and the state after it."""
    logging.basicConfig(filename=log, format="%(message)s")
    warnings.filterwarnings("ignore", ".*(sidecar|cache)")
    shards = f"{url}{{0..{SHARDS - 1}}}"
    storage = {"cache": al.Cache(cache, CACHE_BYTES), "storage_options": {"read_timeout": 2}}
    data = al.read_jsonl([f"{shards}.jsonl", f"{shards}.jsonl.gz"], **storage)
    data = (data + al.read_parquet(f"{shards}.parquet", **storage)).map(check_text)
    settings = {"shuffle_window": 1 << 20, "padded_sample": (-1, True), **options}
    with al.DataLoader(data, shuffle=True, **settings) as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        for _ in sys.stdin:
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            ids, sound = (column.tolist() for column in batch)
            print(json.dumps([ids, sound, loader.state_dict()]), flush=True)


class Job:
    """The ranks' processes, and the record of what they have delivered."""

    def __init__(self, server: Server, folder: Path, seed: int) -> None:
        self.server, self.cache, self.log = server, folder / "cache", folder / "log"
        self.random = random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.ranks: list[subprocess.Popen] = []
        self.orphans: list[psutil.Process] = []
        self.shape: dict[str, int] = {}
        self.state = None
        self.seen: list[int] = []

    def start(self) -> None:
        """Kill the job, and go on from its state with another number of ranks."""
        self.stop()
        pick = self.random.randint
        self.shape = {
            "world_size": pick(2, 3),
            "batch_size": pick(8, 24),
            "num_workers": pick(0, 1),
        }
        self.ranks = [self.launch(rank) for rank in range(self.shape["world_size"])]

    def stop(self) -> None:
        while self.ranks:
            self.kill(self.ranks.pop())

    def launch(self, rank: int) -> subprocess.Popen:
        places = {"url": self.server.url(), "cache": str(self.cache), "log": str(self.log)}
        arguments = json.dumps({"rank": rank, "state": self.state, **places, **self.shape})
        code = f"import json, sys, {__name__} as soak; soak.run_rank(**json.loads(sys.argv[1]))"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        root = Path(__file__).parents[1]
        return subprocess.Popen([sys.executable, "-c", code, arguments], cwd=root, **pipes)

    def kill(self, rank: subprocess.Popen) -> None:
        with contextlib.suppress(BrokenPipeError, psutil.NoSuchProcess):
            print(file=rank.stdin, flush=True)  # A step that is never delivered.
            self.orphans += psutil.Process(rank.pid).children(recursive=True)
        with contextlib.suppress(BrokenPipeError), rank:
            rank.kill()

    def step(self) -> None:
        for rank in self.ranks:
            print(file=rank.stdin, flush=True)
        lines = [rank.stdout.readline() for rank in self.ranks]
        if not all(lines):
            sys.exit("The soak failed: a rank has raised the error above.")
        ids, sound, states = zip(*map(json.loads, lines), strict=True)
        self.tally["disagreeing states"] += any(state != states[0] for state in states)
        self.tally["changed"] += sum(some.count(False) for some in sound)
        if self.state and states[0]["epoch"] != self.state["epoch"]:
            self.audit()
        self.seen += [number for some in ids for number in some if number >= 0]
        self.state = states[0]

    def audit(self) -> None:
        uses = np.bincount(self.seen, minlength=SAMPLES)
        self.tally.update(samples=len(self.seen), epochs=1, lost=int((uses == 0).sum()))
        self.tally["repeated"] += int((uses - 1).clip(0).sum())
        self.seen = []

    def suffer(self, fault: str) -> bool:
        """Bring about one fault, and tell whether it struck."""
        match fault:
            case "server faults":
                kind = self.random.choice([429, 500, 503, "drop", "cut", "cut", "stall"])
                self.server.inject(kind, times=self.random.randint(1, 3))
            case "damaged entries":
                return self.damage()
            case "rank kills":
                rank = self.random.randrange(len(self.ranks))
                self.kill(self.ranks[rank])
                self.ranks[rank] = self.launch(rank)
            case _:
                self.start()
        return True

    def damage(self) -> bool:
        """Flip a bit in an entry, cut it short or delete it."""
        with contextlib.suppress(FileNotFoundError, IndexError):
            path = self.random.choice(sorted(self.cache.glob("*/*-*")))
            with path.open("r+b", buffering=0) as file:
                place = self.random.randrange(max(file.seek(0, os.SEEK_END), 1))
                match self.random.choice(["flip", "flip", "cut", "delete"]):
                    case "flip":
                        flipped = bytes(byte ^ 1 for byte in os.pread(file.fileno(), 1, place))
                        os.pwrite(file.fileno(), flipped, place)
                    case "cut":
                        file.truncate(place)
                    case _:
                        path.unlink()
            return True
        return False


def survivors(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Return those that still run ten seconds from now.

    In a long run their ids are given to other processes, which ``psutil.wait_procs`` would count.
    """

    def runs(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 10
    while (processes := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes


def soak(faults: int, seed: int) -> bool:
    struck, began = Counter[str](), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        write_shards(Path(folder))
        job = Job(server, Path(folder), seed)
        try:
            job.start()
            while struck.total() < faults:
                for _ in range(job.random.randint(1, 6)):
                    job.step()
                [fault] = job.random.choices(list(FAULTS), list(FAULTS.values()))
                struck[fault] += job.suffer(fault)
            epochs = job.tally["epochs"]
            while job.tally["epochs"] == epochs:
                job.step()
        finally:
            job.stop()
        log = job.log.read_text()
        job.tally["processes left"] = len(survivors(job.orphans))
    wrongs = ("lost", "repeated", "changed", "disagreeing states", "processes left")
    print(f"{faults} faults: " + ", ".join(f"{struck[fault]} {fault}" for fault in FAULTS))
    print(f"{log.count('Trying again')} retries, {log.count('is damaged')} entries mended")
    seconds = time.monotonic() - began
    print(f"{job.tally['samples']:,} samples, {job.tally['epochs']} epochs, {seconds:.0f} s")
    print(", ".join(f"{job.tally[wrong]} {wrong}" for wrong in wrongs))
    return not any(job.tally[wrong] for wrong in wrongs)
