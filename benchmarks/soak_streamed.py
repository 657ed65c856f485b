"""The soak's streamed part: ranks that each read, filter, mix and pack a share of their own.

The server fails, and workers, ranks and whole jobs are killed. A new job goes on from the merged
state, with other ranks, weights and row lengths. Each token is its own place in its source, so
counting shows a single one that is lost or repeated.

The run has rounds, in which each source has two epochs. The mix stays endless because of a filler
with no limit, so the steps are equal. A round is over when every rank gives nothing but filler.
"""

import gzip
import io
import json
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import aioloader as al
from benchmarks import zstd
from benchmarks.soak_corpus import SOURCE_STRIDE, WrongTokens
from benchmarks.soak_rank import Rank, Ranks, SoakFailed
from benchmarks.soak_remote import survivors
from tests.support.server import Server

FAULTS = {"server faults": 35, "worker kills": 20, "rank kills": 20, "job kills": 25}
EPOCHS = 2
WHOLE_ROW_TOKENS = 256
WINDOW_BYTES = 2 << 20
FILLER = 1 << 30
"""The filler's only token."""
_FILLER_ROWS_AT_THE_END = 16
"""The filler has the least weight, so it has this many rows in a row only when it is alone."""
_MOST_STEPS_IN_A_ROUND = 20_000


class Source(NamedTuple):
    suffix: str
    files: int
    documents: int
    """In each file."""
    ballast: int = 0
    """The bytes of a column that nobody reads, which makes a file several pieces long."""


SOURCES = {
    "web": Source("jsonl.zst", 9, 60, 40_000),
    "code": Source("jsonl", 2, 150, 20_000),
    "books": Source("tar.gz", 5, 40, 40_000),
    "wiki": Source("parquet", 3, 90, 30_000),
    "tiny": Source("jsonl.gz", 1, 3),
    "indexed": Source("jsonl", 4, 40),
}


def documents_of(name: str) -> list[dict]:
    """Return a source's documents, each as a range of tokens. Some are empty, and some are spam."""
    number, source = list(SOURCES).index(name), SOURCES[name]
    rng = np.random.default_rng(number)
    lengths = rng.integers(-10, WHOLE_ROW_TOKENS + 1, source.files * source.documents).clip(0)
    stops = number * SOURCE_STRIDE + 1 + np.cumsum(lengths)
    return [
        {"start": stop - length, "stop": stop, "is_spam": place % 5 == 1}
        for place, (stop, length) in enumerate(zip(stops.tolist(), lengths.tolist(), strict=True))
    ]


def write_corpus(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name, source in SOURCES.items():
        rows = [{**one, "ballast": "x" * source.ballast} for one in documents_of(name)]
        for file in range(source.files):
            own = rows[file * source.documents : (file + 1) * source.documents]
            path = folder / f"{name}-{file}.{source.suffix}"
            if source.suffix == "parquet":
                pq.write_table(pa.Table.from_pylist(own), path, row_group_size=25)
                continue
            lines = [f"{json.dumps(row)}\n".encode() for row in own]
            content = _tar_of(lines) if "tar" in source.suffix else b"".join(lines)
            compress = {".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix, bytes)
            path.write_bytes(compress(content))


def _tar_of(members: list[bytes]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for number, member in enumerate(members):
            header = tarfile.TarInfo(f"{number}.bin")
            header.size = len(member)
            archive.addfile(header, io.BytesIO(member))
    return content.getvalue()


def from_tar(sample: dict) -> dict:
    return json.loads(bytes(sample["bin"]))


def is_good(document: dict) -> bool:
    return not document["is_spam"]


def paragraphs(document: dict) -> Iterator[dict]:
    for start in range(document["start"], document["stop"], 70):
        yield {"start": start, "stop": min(start + 70, document["stop"])}


def tokenize(document: dict) -> np.ndarray:
    return np.arange(document["start"], document["stop"])


def unpadded(rows: list[dict]) -> list[list[int]]:
    return [row["input_ids"][row["segment_ids"] > 0].tolist() for row in rows]


class Shape(NamedTuple):
    """What all the ranks of one job have in common."""

    corpus: str
    """A folder or a URL, which ends in a slash."""
    disk: str
    log: str
    seed: int
    world_size: int
    batch_size: int
    workers: int
    row_tokens: int
    keeps_books_whole: bool
    weights: dict[str, int]

    def loader(self, rank: int) -> al.DataLoader:
        tempfile.tempdir = self.disk  # A killed rank leaves its temporary caches behind.
        sources = {name: self._rows_of(name) for name in self.weights}
        sources["filler"] = al.dataset([np.full(1000, FILLER)] * 8).pack(self.row_tokens)
        limits = dict.fromkeys(self.weights, EPOCHS)
        return al.DataLoader(
            al.mix(sources, {**self.weights, "filler": 0.5}, max_epochs=limits),
            self.batch_size,
            shuffle=True,
            shuffle_window=WINDOW_BYTES,
            seed=self.seed,
            num_workers=self.workers,
            collate_fn=unpadded,
            rank=rank,
            world_size=self.world_size,
        )

    def _rows_of(self, name: str) -> al.IterableDataset:
        source = SOURCES[name]
        files = f"{self.corpus}{name}-{{0..{source.files - 1}}}.{source.suffix}"
        options = {"stream": name != "indexed"}
        if self.corpus.startswith("http"):
            options["storage_options"] = {"read_timeout": 2}
        if name == "books":
            documents = al.read_tar(files, **options).map(from_tar).filter(is_good)
            return documents.map(tokenize).pack(self.row_tokens, split=not self.keeps_books_whole)
        read = al.read_parquet if source.suffix == "parquet" else al.read_jsonl
        documents = read(files, **options).filter(is_good)
        if name == "code":
            documents = documents.flat_map(paragraphs)
        return documents.map(tokenize).pack(self.row_tokens)


class Books:
    """Counts how often each token has come in one round."""

    def __init__(self) -> None:
        good = [one for name in SOURCES for one in documents_of(name) if is_good(one)]
        self._due = Counter({token: EPOCHS for one in good for token in tokenize(one).tolist()})
        self.tokens = self._due.total()

    def take_row(self, tokens: list[int]) -> None:
        for token in tokens:
            self._due[token] -= 1
            if self._due[token] < 0:
                raise WrongTokens(f"{_name_of(token)} has come too often, or was filtered out.")

    def close(self) -> None:
        if lost := +self._due:
            raise WrongTokens(f"{lost.total()} tokens are lost. The first: {_name_of(min(lost))}.")


def _name_of(token: int) -> str:
    source, place = divmod(token, SOURCE_STRIDE)
    return f"Token {place} of {list(SOURCES)[source]!r}"


class Job(Ranks):
    """The ranks, and what has come of their steps."""

    def __init__(self, server: Server, disk: Path, seed: int) -> None:
        super().__init__(seed)
        self.server, self.disk, self.log = server, disk, disk / "log"
        self.rounds = self.tokens = 0

    def begin_round(self) -> None:
        self.books, self.order_seed = Books(), self.random.randrange(1 << 30)
        self.steps = 0
        self.states: list[dict] = []
        self.start()

    def start(self) -> None:
        """Kill the job, and go on from its merged state in another shape."""
        self.stop()
        choose = self.random.choice
        weights = {name: choose([1, 2, 5]) for name in SOURCES}
        if self.random.random() < 0.3:
            del weights[choose(list(SOURCES))]
        # Rows of whole documents cannot change their length, so the rounds take turns at the two.
        keeps_whole = self.rounds % 2 == 1
        self.shape = Shape(
            choose([self.server.url()] * 3 + [f"{self.server.root}/"]),
            *(str(self.disk), str(self.log), self.order_seed),
            world_size=choose([1, 2, 2, 3, 4]),
            batch_size=self.random.randint(1, 8),
            workers=choose([0, 0, 1, 2]),
            row_tokens=WHOLE_ROW_TOKENS if keeps_whole else choose([100, 256, 700]),
            keeps_books_whole=keeps_whole,
            weights=weights,
        )
        state = self.merged_state()
        self.ranks = [Rank(self.shape, rank, state) for rank in range(self.shape.world_size)]
        self.filler_rows = [0] * len(self.ranks)
        self.is_first_job = not self.states
        self.step()

    def merged_state(self) -> dict | None:
        return json.loads(json.dumps(al.merge_states(self.states))) if self.states else None

    def answer_of(self, rank: Rank) -> tuple[list[list[int]], dict]:
        answer = self.receive(rank)
        if isinstance(answer, str):
            raise SoakFailed(f"A rank has raised this:\n{answer}")
        return answer

    def step(self) -> None:
        for rank in self.ranks:
            rank.ask()
        self.record([self.answer_of(rank) for rank in self.ranks])

    def record(self, answers: list[tuple[list[list[int]], dict]]) -> None:
        self.states, self.steps = [state for _, state in answers], self.steps + 1
        for rank, (rows, _) in enumerate(answers):
            if len(rows) != self.shape.batch_size or not all(rows):
                raise WrongTokens(f"Rank {rank} has a short batch, or an empty row.")
            for row in rows:
                if row[0] == FILLER:
                    self.filler_rows[rank] += 1
                else:
                    self.filler_rows[rank] = 0
                    self.books.take_row(row)
        if self.steps > _MOST_STEPS_IN_A_ROUND:
            raise SoakFailed("The round does not end.")
        if min(self.filler_rows) < _FILLER_ROWS_AT_THE_END:
            return
        if len(self.shape.weights) < len(SOURCES):
            self.start()  # The source that this job lacks has yet to finish.
            return
        self.books.close()
        self.rounds, self.tokens = self.rounds + 1, self.tokens + self.books.tokens
        self.begin_round()

    def suffer(self, fault: str) -> bool:
        """Bring about one fault, and tell whether it struck."""
        number = self.random.randrange(len(self.ranks))
        match fault:
            case "server faults":
                kind = self.random.choice([429, 500, 503, "drop", "cut", "cut", "stall"])
                self.server.heal()  # Faults that pile up would be an outage, which rightly raises.
                self.server.inject(kind, times=self.random.randint(1, 3))
            case "worker kills":
                return self.kill_a_worker(self.ranks[number])
            case "rank kills":
                self.replace(number)
            case _:
                for rank in self.ranks:
                    rank.ask()  # A step that is never delivered.
                self.start()
        return True

    def replace(self, number: int) -> None:
        """Kill a rank after a step. Its successor must give that step again, from any state."""
        states = [self.states[number], self.merged_state()]
        if self.is_first_job:
            states.append(self.states[number - 1])  # It finds its own place by replay.
        for rank in self.ranks:
            rank.ask()
        answers = [self.answer_of(rank) for rank in self.ranks]
        self.kill(self.ranks[number])
        self.ranks[number] = successor = Rank(self.shape, number, self.random.choice(states))
        successor.ask()
        lost, answers[number] = answers[number], self.answer_of(successor)
        if answers[number][0] != lost[0]:
            raise WrongTokens(f"Rank {number} has another batch after its restart.")
        self.record(answers)


def _run(job: Job, faults: int, struck: Counter[str]) -> None:
    job.begin_round()
    while struck.total() < faults:
        for _ in range(job.random.randint(1, 8)):
            job.step()
        [fault] = job.random.choices(list(FAULTS), list(FAULTS.values()))
        struck[fault] += job.suffer(fault)
    # A lost token shows only at the end of its round.
    rounds = job.rounds
    while job.rounds == rounds:
        job.step()


def soak(faults: int, seed: int) -> bool:
    struck, began, passed = Counter[str](), time.monotonic(), True
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as disk,
        Server(folder) as server,
    ):
        write_corpus(Path(folder))
        job = Job(server, Path(disk), seed)
        job.log.touch()
        try:
            _run(job, faults, struck)
        except (SoakFailed, WrongTokens) as failure:
            print(f"In {job.shape}: {failure}", file=sys.stderr)
            passed = False
        finally:
            job.stop()
            left = survivors(job.orphans)
        retries = job.log.read_text().count("Trying again")
    print(f"{struck.total()} faults: " + ", ".join(f"{struck[fault]} {fault}" for fault in FAULTS))
    print(f"{retries} retries, {job.tokens:,} tokens accounted for in {job.rounds} rounds")
    seconds, cpu = time.monotonic() - began, job.cpu_seconds + time.process_time()
    print(f"{seconds:.0f} s, {cpu:.0f} s of CPU")
    print(f"longest idle wait {job.longest_idle:.1f} s, {len(left)} processes left", *left)
    return passed and not left
