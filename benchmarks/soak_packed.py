"""The soak's packed part: ranks that train on a mix of packed sources, through tight caches.

Ranks and workers are killed, ranks are stopped, entries are damaged, folders are deleted and the
disk fills up. Every step is checked by the model in ``soak_corpus``.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import aioloader as al
from aioloader._storage.cache import index
from benchmarks.soak_corpus import (
    ROW_TOKENS,
    SOURCES,
    Model,
    WrongTokens,
    ask_for_tokens,
    tokenize,
    write_corpus,
)
from benchmarks.soak_rank import DISK_IS_FULL, Rank, Ranks, SoakFailed, send_signal
from benchmarks.soak_remote import survivors
from tests.support.server import Server

FAULTS = {
    "damaged entries": 40,
    "deleted folders": 8,
    "worker kills": 14,
    "rank stops": 14,
    "rank kills": 10,
    "job kills": 6,
    "full disks": 8,
}
LARGEST_DISK = 1 << 30
WINDOW_BYTES = 256 << 10


class Shape(NamedTuple):
    """What all the ranks of one job have in common."""

    corpus: str
    """A folder or a URL, which ends in a slash."""
    disk: str
    log: str
    world_size: int
    batch_size: int
    workers: int
    cache_bytes: int
    on_own_machines: bool
    """Whether no process sees another's locks."""

    def loader(self, rank: int) -> al.DataLoader:
        tempfile.tempdir = f"{self.disk}/temporary"
        index.STALL_SECONDS = 0.25  # A stopped rank would otherwise cost seconds each time.
        if self.on_own_machines:
            fcntl.lockf = lambda *_: None
        share = {"rank": rank, "world_size": self.world_size}
        options = {"num_workers": self.workers, "shuffle_window": WINDOW_BYTES, **share}
        return al.DataLoader(mixture(self), self.batch_size, True, **options)


def mixture(shape: Shape) -> object:
    """Return a mix with each kind of cache: bounded, temporary, unbounded, and over coroutines."""
    tight, roomy = al.Cache(f"{shape.disk}/tight", shape.cache_bytes), f"{shape.disk}/roomy"
    files = {
        name: f"{shape.corpus}{name}-{{0..{source.files - 1}}}.{source.suffix}"
        for name, source in SOURCES.items()
    }
    documents = {
        "web": al.read_parquet(files["web"], cache=tight).map(tokenize).cache(tight),
        "code": al.read_jsonl(files["code"]).map(tokenize),
        "chat": al.read_jsonl(files["chat"]).map(tokenize).cache(roomy, key="v1"),
        "answers": al.read_jsonl(files["answers"]).map(ask_for_tokens).cache(tight, key="v1"),
    }
    rows = {
        name: documents[name].pack(ROW_TOKENS, split=not source.keeps_whole)
        for name, source in SOURCES.items()
    }
    return al.mix(rows, {name: source.weight for name, source in SOURCES.items()})


class Job(Ranks):
    """The ranks, and what has come of their steps."""

    def __init__(self, corpora: list[str], disk: Path, log: Path, seed: int) -> None:
        super().__init__(seed)
        self.corpora, self.disk, self.log = corpora, disk, log
        self.model = Model()
        self.tally: Counter[str] = Counter()
        self.state: dict | None = None
        self._ballast = disk / "ballast"

    def start(self) -> None:
        """Kill the job, damage what it has left, and go on from its state in another shape."""
        self.stop()
        for _ in range(self.random.randint(0, 4)):
            self.damage(in_place=True)
        choose = self.random.choice
        self.shape = Shape(
            *(choose(self.corpora), str(self.disk), str(self.log)),
            world_size=choose([1, 2, 2, 3]),
            batch_size=self.random.randint(1, 10),
            workers=choose([0, 0, 1, 2]),
            cache_bytes=choose([600_000, 900_000, 2_000_000]),
            on_own_machines=self.random.random() < 0.2,
        )
        self.ranks = [Rank(self.shape, rank, self.state) for rank in range(self.shape.world_size)]

    def step(self) -> None:
        for rank in self.ranks:
            rank.ask()
        self.record([self.answer_of(rank) for rank in self.ranks])

    def record(self, answers: list[tuple[dict, dict]]) -> None:
        batches, states = zip(*answers, strict=True)
        if any(state != states[0] for state in states):
            raise SoakFailed(f"The ranks' states differ: {states}")
        self.model.take_step(list(batches))
        self.state = states[0]

    def answer_of(self, rank: Rank) -> tuple[dict, dict]:
        """Return a rank's batch and state. If it has met the full disk, free that and ask again."""
        answer = self.receive(rank)
        if answer == DISK_IS_FULL and rank.has_met_a_full_disk:
            self.tally["errors for a full disk"] += 1
            self._ballast.unlink(missing_ok=True)
            rank.has_met_a_full_disk = False
            rank.ask()
            answer = self.receive(rank)
        if isinstance(answer, str):
            raise SoakFailed(f"A rank has raised this:\n{answer}")
        return answer

    def suffer(self, fault: str) -> bool:
        """Bring about one fault, and tell whether it struck."""
        number = self.random.randrange(len(self.ranks))
        match fault:
            case "damaged entries":
                return self.damage(in_place=False)
            case "deleted folders":
                return self.delete_a_folder()
            case "worker kills":
                return self.kill_a_worker(self.ranks[number])
            case "rank stops":
                self.run_without(self.ranks[number])
            case "rank kills":
                self.ranks[number].ask()  # A step that is never delivered.
                time.sleep(self.random.uniform(0, 0.01))
                self.kill(self.ranks[number])
                self.ranks[number] = Rank(self.shape, number, self.state)
            case "job kills":
                self.start()
            case _:
                self.run_on_a_full_disk()
        return True

    def run_without(self, stopped: Rank) -> None:
        """Stop a rank's processes with the locks they hold, while the others run well ahead."""
        steps, ahead = self.random.randint(1, 12), {}
        stopped.ask()
        time.sleep(self.random.uniform(0, 0.01))
        family = stopped.family()
        send_signal(family, signal.SIGSTOP)
        try:
            for rank in self.ranks:
                if rank is not stopped:
                    ahead[rank] = [rank.ask() or self.answer_of(rank) for _ in range(steps)]
        finally:
            send_signal(family, signal.SIGCONT)
        ahead[stopped] = [self.answer_of(stopped)]
        ahead[stopped] += [stopped.ask() or self.answer_of(stopped) for _ in range(steps - 1)]
        for answers in zip(*ahead.values(), strict=True):
            self.record(list(answers))

    def run_on_a_full_disk(self) -> None:
        """Fill the disk, and take steps until a rank raises for it, or for a while."""
        for rank in self.ranks:
            rank.has_met_a_full_disk = True
        with self._ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        for _ in range(self.random.randint(1, 12)):
            if self._ballast.exists():
                self.step()
        self._ballast.unlink(missing_ok=True)

    def damage(self, *, in_place: bool) -> bool:
        """Flip a bit in one of the newest files of a cache, cut it short, zero it or delete it.

        While ranks run, a damaged copy takes the file's place. A disk does not change the pages
        that a process has already checked and mapped, and no checksum could notice if it did.
        """
        with contextlib.suppress(FileNotFoundError, IndexError):
            files = list(self.random.choice(self._cache_folders()).iterdir())
            files = [path for path in files if "-draft-" not in path.name]
            path = self.random.choice(sorted(files, key=os.path.getmtime)[-16:])
            content = bytearray(path.read_bytes() or b"\0")
            place = self.random.randrange(len(content))
            match self.random.choice(["flip", "flip", "cut", "zero", "delete"]):
                case "flip":
                    content[place] ^= 1
                case "cut":
                    del content[place:]
                case "zero":
                    content[place:] = bytes(len(content) - place)
                case _:
                    path.unlink()
                    return True
            if in_place:
                path.write_bytes(content)
            else:
                (copy := self.disk / "damaged").write_bytes(content)
                copy.replace(path)
            return True
        return False

    def delete_a_folder(self) -> bool:
        if folders := self._cache_folders():
            shutil.rmtree(self.random.choice(folders).parent, ignore_errors=True)
        return bool(folders)

    def _cache_folders(self) -> list[Path]:
        """Return the folders of entries, with the tight cache's as often as all the others."""
        others = [*self.disk.glob("roomy/*"), *self.disk.glob("temporary/*/*")]
        return sorted(others + [*self.disk.glob("tight/*")] * max(len(others), 1))


def _run(job: Job, faults: int, weights: dict[str, int], struck: Counter[str]) -> None:
    job.start()
    while struck.total() < faults:
        for _ in range(job.random.randint(1, 3)):
            job.step()
        [fault] = job.random.choices(list(weights), list(weights.values()))
        if job.suffer(fault):
            struck[fault] += 1
            if struck.total() % 200 == 0 and struck.total() < faults:
                print(f"{struck.total()} faults so far", flush=True)
    # A lost token shows only at the end of its source's epoch.
    epochs = job.model.epochs()
    while any(now < epochs[name] + 1 for name, now in job.model.epochs().items()):
        job.step()


def soak(faults: int, seed: int, small_disk: Path | None) -> bool:
    """Run the part. The caches go on ``small_disk``, which is filled to its last byte at times."""
    if small_disk and shutil.disk_usage(small_disk).total > LARGEST_DISK:
        sys.exit(f"The soak would fill {small_disk}. Give it a file system of 64 MiB of its own.")
    weights = FAULTS if small_disk else FAULTS | {"full disks": 0}
    struck, began, passed = Counter[str](), time.monotonic(), True
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir=small_disk) as disk,
        Server(folder) as server,
    ):
        write_corpus(Path(folder))
        Path(disk, "temporary").mkdir()
        (log := Path(folder, "log")).touch()
        job = Job([f"{folder}/"] * 7 + [server.url()], Path(disk), log, seed)
        try:
            _run(job, faults, weights, struck)
        except (SoakFailed, WrongTokens) as failure:
            print(f"In {job.shape}: {failure}", file=sys.stderr)
            passed = False
        finally:
            job.stop()
            left = survivors(job.orphans)
        logged = log.read_text()
    print(f"{struck.total()} faults: " + ", ".join(f"{struck[fault]} {fault}" for fault in FAULTS))
    print(
        f"{logged.count('is damaged')} entries mended, {logged.count('stopped')} stopped processes "
        f"passed, {job.tally['errors for a full disk']} errors for a full disk"
    )
    seconds, cpu = time.monotonic() - began, job.cpu_seconds + time.process_time()
    print(f"{job.model.tokens:,} tokens, epochs {job.model.epochs()}")
    print(f"{seconds:.0f} s, {cpu:.0f} s of CPU")
    print(f"longest idle wait {job.longest_idle:.1f} s, {len(left)} processes left", *left)
    return passed and not left
