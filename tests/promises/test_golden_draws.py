"""Random draws, streams' orders and iterables' states, as the first release gave them.

``draws-v1.json`` was written by running this file on that release. It is never written again.
"""

import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import pytest

import aioloader as al
from tests.promises.datasets import Resumable
from tests.promises.kit import local, saved

GOLDEN = Path(__file__).parents[1] / "golden" / "draws-v1.json"


def draw(sample, rng):
    return f"{sample}:{rng.integers(1000)}"


async def draw_async(sample, rng):
    return draw(sample, rng)


class Numbers(al.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index


class Awaited(Numbers):
    async def __getitem__(self, index):
        return index


class TwoViews(Numbers):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, index):
        return f"{self.inner[index]}|{self.inner[index]}"


class Count(al.IterableDataset):
    def __iter__(self):
        return iter(range(20))


class Stateful(Resumable, al.IterableDataset):
    """It gains ``random_map`` and ``filter``."""


def lines(folder, rows=20):
    for file in range(4):
        text = "".join(f'{{"n": {file * rows + row}}}\n' for row in range(rows))
        (folder / f"{file}.jsonl").write_text(text)
    return al.read_jsonl(folder / "*.jsonl", stream=True).map(lambda row: row["n"])


def nested(data):
    repeated = al.Subset(data, [3, 3, 0, 3, 6]).random_map(draw)
    return al.Subset(al.ConcatDataset([repeated, data, repeated]), [1, 1, 6, 13, 16, 6, 0])


def sifted(stream):
    return stream.random_map(draw).filter(lambda text: text[-1] > "2").random_map(draw)


DRAWN = Numbers().random_map(draw)
KEYS = [3, 3, 1, 6, 3, 0, 1, 2, 5]
JOBS = {
    "twice": lambda _: (DRAWN.random_map(draw), {"shuffle": True}),
    "concatenated": lambda _: (DRAWN + DRAWN + DRAWN, {"shuffle": True}),
    "repeating subset": lambda _: (al.Subset(DRAWN, KEYS), {}),
    "filtered": lambda _: (al.Subset(DRAWN, KEYS).filter(lambda text: text[0] != "1"), {}),
    "nested": lambda _: (nested(DRAWN), {}),
    "nested async source": lambda _: (nested(Awaited().random_map(draw)), {}),
    "nested async map": lambda _: (nested(Numbers().random_map(draw_async)), {}),
    "two views": lambda _: (TwoViews(DRAWN), {}),
    "two views concatenated": lambda _: (TwoViews(DRAWN) + TwoViews(DRAWN) + DRAWN, {}),
    "rank": lambda _: (DRAWN + DRAWN, {"shuffle": True, "rank": 1, "world_size": 2}),
    "replacement": lambda _: (DRAWN, {"sampler": al.RandomSampler(range(7), True, 12)}),
    "sampler": lambda _: (DRAWN, {"sampler": KEYS}),
    "sampler with a state": lambda _: (DRAWN, {"sampler": Resumable(7)}),
    "batch sampler": lambda _: (
        DRAWN,
        {"batch_size": 1, "batch_sampler": [[3, 3], [1], [6, 3, 0], [1, 2]]},
    ),
    "stream": lambda _: (Count().random_map(draw), {}),
    "stream on ranks": lambda _: (Count().random_map(draw), {"rank": 2, "world_size": 3}),
    "filtered stream": lambda _: (sifted(Count()), {}),
    "stream with a state": lambda _: (Stateful(20).random_map(draw), {}),
    "filtered stream with a state": lambda _: (sifted(Stateful(20)), {}),
    "files": lambda folder: (lines(folder).random_map(draw), {"batch_size": 9}),
    "shuffled files": lambda folder: (lines(folder), {"shuffle": True, "batch_size": 9}),
    "shuffled files on ranks": lambda folder: (
        lines(folder).random_map(draw),
        {"shuffle": True, "batch_size": 9, "rank": 1, "world_size": 2},
    ),
}


def loader_of(name, folder):
    data, options = JOBS[name](folder)
    loader = local(data, **{"batch_size": 2, **options}, seed=11, collate_fn=list)
    # The records have the fill and the order of files that only a state of their version gets.
    if "rank" in options or "files" in name:
        loader.load_state_dict(stored_start(name))
    return loader


def stored_start(name):
    stored = json.loads(GOLDEN.read_text())[name]["state"]
    return {**stored, "epoch": 0, "position": 0, "done": False, "source": None}


def record(name, folder):
    """Return two epochs, and the state after the second one's first two batches."""
    with loader_of(name, folder) as loader:
        first, steps = list(loader), iter(loader)
        second = list(itertools.islice(steps, 2))
        state = saved(loader)
        return {"epochs": [first, second + list(steps)], "state": state}


def rest_of(state, name, folder):
    with loader_of(name, folder) as loader:
        loader.load_state_dict(state)
        return list(loader)


def overflowing_order(folder):
    """Digest the order of a stream that is longer than its shuffle buffer."""
    with local(lines(folder, 3000), 500, True, seed=11) as loader:
        loader.load_state_dict(stored_start("shuffled files"))
        return hashlib.sha256(str([batch.tolist() for batch in loader]).encode()).hexdigest()


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN.read_text())


@pytest.mark.parametrize("name", JOBS)
def test_draws_and_orders_never_change(name, golden, tmp_path):
    recorded = record(name, tmp_path)
    assert recorded["epochs"] == golden[name]["epochs"]
    assert rest_of(recorded["state"], name, tmp_path) == golden[name]["epochs"][1][2:]


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_state_resumes_as_ever(name, golden, tmp_path):
    assert rest_of(golden[name]["state"], name, tmp_path) == golden[name]["epochs"][1][2:]


def test_the_order_through_a_full_shuffle_buffer_never_changes(golden, tmp_path):
    assert overflowing_order(tmp_path) == golden["overflowing"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        records = {name: record(name, Path(scratch)) for name in JOBS}
        records["overflowing"] = overflowing_order(Path(scratch))
    entries = (f"{json.dumps(name)}: {json.dumps(one)}" for name, one in records.items())
    sys.stdout.write("{\n" + ",\n".join(entries) + "\n}\n")
