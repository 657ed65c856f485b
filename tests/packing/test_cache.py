"""``Dataset.cache`` and ``map_many``: what is stored, when it is reused, and what it costs."""

import json
import os
import threading

import numpy as np
import pytest

import aioloader as al
from aioloader._storage.errors import NoRoomError
from tests.packing.kit import indexed, job, rows_of, tokens_in
from tests.promises.kit import epoch, flat, local, output_of, told
from tests.storage.helpers import disk_use

ROWS = 600
CHECKED = 4 + 2 * 20
"""What a later run computes: four samples at open, and two of each block."""


def write_corpus(folder, rows, shards):
    for shard, numbers in enumerate(np.arange(rows).reshape(shards, -1).tolist()):
        lines = [json.dumps({"n": n}) for n in numbers]
        (folder / f"{shard:02}.jsonl").write_text("\n".join(lines))
    return lambda: al.read_jsonl(folder / "*.jsonl")


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path, ROWS, shards=20)


class Tokenize:
    """Counts its calls in a file."""

    def __init__(self, folder, size=3):
        self.folder, self.size = str(folder), size

    def __call__(self, row):
        with open(f"{self.folder}/calls", "a") as file:
            file.write(".")
        return np.arange(self.size) * 10**5 + row["n"] + 1

    def calls(self):
        count = os.path.getsize(f"{self.folder}/calls")
        os.truncate(f"{self.folder}/calls", 0)
        return count


@pytest.mark.slow
def test_samples_are_computed_once_until_something_changes(corpus, tmp_path, caplog):
    def run(tokenize, **options):
        data = corpus().map(tokenize).cache(tmp_path / "cache", **options)
        return epoch(data, 50, True), tokenize.calls()

    batches, calls = run(Tokenize(tmp_path))
    assert sorted(flat(batches)) == flat(epoch(corpus().map(Tokenize(tmp_path)), 50))
    assert calls == ROWS + 4 == Tokenize(tmp_path).calls() + 4
    assert run(Tokenize(tmp_path)) == (batches, CHECKED)
    assert not caplog.records
    assert run(Tokenize(tmp_path, 4))[1] == ROWS + 4
    assert "has other samples" in caplog.text
    assert [run(Tokenize(tmp_path), key="v1")[1] for _ in range(2)] == [ROWS + 4, CHECKED]
    assert run(Tokenize(tmp_path))[1] == CHECKED
    os.utime(tmp_path / "07.jsonl", (1, 1))
    assert run(Tokenize(tmp_path))[1] == CHECKED - 2 + 30


@pytest.mark.slow
def test_a_second_epoch_and_indexing_compute_nothing_again(corpus, tmp_path):
    tokenize = Tokenize(tmp_path)
    data = corpus().map(tokenize).cache()
    assert data[31].tolist() == [32, 100_032, 200_032]
    with local(data.pack(64), 4, True, num_workers=2) as loader:
        assert len(list(loader)) == len(list(loader))
    assert tokenize.calls() == ROWS


def test_forked_workers_share_the_temporary_cache(corpus, tmp_path):
    tokenize = Tokenize(tmp_path)
    with local(corpus().map(tokenize).pack(64), 4, num_workers=2, start_method="fork") as loader:
        assert len(list(loader)) == len(list(loader))
    # Each worker may compute four samples twice, to see that the map draws no random numbers.
    assert tokenize.calls() in (ROWS + 4, ROWS + 8)


def test_ranks_that_share_a_cache_share_the_work(corpus, tmp_path):
    tokenize, steps = Tokenize(tmp_path), {}

    def rank(number):
        data = corpus().map(tokenize).cache(tmp_path / "cache").pack(9)
        with local(data, 2, True, rank=number, world_size=4) as loader:
            steps[number] = list(map(rows_of, loader))

    threads = [threading.Thread(target=rank, args=[number]) for number in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert len(set(tokens_in(flat(steps.values())))) == 3 * ROWS
    assert ROWS + 4 * 4 <= tokenize.calls() <= ROWS + 4 * CHECKED


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.slow
def test_a_corpus_ten_times_the_cache_streams_through(tmp_path, shuffle):
    corpus = write_corpus(tmp_path, rows=1800, shards=120)
    tokenize, cache = Tokenize(tmp_path, 400), al.Cache(tmp_path / "cache", 1800 * 400 * 4 // 10)
    data, tokens = corpus().map(tokenize).cache(cache).pack(2048), 0
    with local(data, 4, shuffle, shuffle_window=1) as loader:
        for batch in loader:
            tokens += np.count_nonzero(batch["segment_ids"])
            assert disk_use(cache.path) < 2 * cache.max_bytes
    assert tokens == 1800 * 400
    assert tokenize.calls() < 1.25 * 1800


def test_a_cache_too_small_for_its_window_says_so_at_once(corpus, tmp_path):
    tokenize = Tokenize(tmp_path, 2000)
    data = corpus().map(tokenize).cache(al.Cache(tmp_path / "cache", ROWS * 800))
    for one, shuffle in [(data, al.Shuffle.PARTIAL), (data.pack(64), True)]:
        with pytest.raises(NoRoomError, match="smaller shuffle_window"):
            epoch(one, 4, shuffle)
    assert tokenize.calls() == 4


def test_a_cache_that_just_holds_a_window_of_tiny_samples_is_accepted(tmp_path):
    cache = al.Cache(tmp_path / "cache", 200_000)
    assert len(flat(epoch(indexed(range(5000)).cache(cache, key="v1"), 1000, True))) == 5000


def test_a_failure_is_never_cached_for_a_run_that_would_raise_it(corpus, tmp_path, monkeypatch):
    def fragile(row):
        return [row["n"] + 0 // (row["n"] - int(os.environ["BAD"]))]

    def data():
        return corpus().map(fragile).cache(tmp_path / "cache", key="v1")

    monkeypatch.setenv("BAD", "50")
    assert len(flat(epoch(data(), 8, on_error="skip", collate_fn=np.ravel))) == ROWS - 1
    assert len(tokens_in(job(data().pack(8), 8, on_error="skip")[0])) == ROWS - 1
    for one in (data(), data().pack(8)):
        with pytest.raises(ZeroDivisionError) as raised:
            epoch(one, 8, collate_fn=np.ravel)
        assert "01.jsonl" in told(raised.value)
    monkeypatch.setenv("BAD", "-1")
    assert data()[50] == [50]
    assert len(tokens_in(job(data().pack(8), 8)[0])) == ROWS


@pytest.mark.falls_back("matches no cache entry")
def test_what_cannot_be_identified_warns_and_names_the_key(corpus, tmp_path):
    opaque = (number for number in range(1))
    for data in (indexed([1]), corpus().map(lambda row: opaque and 1)):
        with pytest.warns(UserWarning, match="key="):
            assert data.cache(tmp_path / "cache")[0] == 1
        assert data.cache(tmp_path / "cache", key="one")[0] == 1


@pytest.mark.slow
def test_a_map_that_loads_its_tokenizer_on_first_use_is_no_miss(corpus, tmp_path):
    source = """
        import aioloader as al
        loaded = {}
        def tokenize(row):
            print(end=".")
            return loaded.setdefault("tokenizer", [1])
        for _ in range(2):
            al.read_jsonl("00.jsonl").map(tokenize).cache("cache")[0]
    """
    assert [len(output_of(tmp_path, source)) for _ in range(2)] == [4 + 30 + 4 + 2, 2 * (4 + 2)]


def test_what_cannot_be_cached_is_named(corpus):
    with pytest.raises(TypeError, match="cannot store a set") as raised:
        epoch(
            corpus().map(lambda row: {"x": {1} if row["n"] == 40 else 1}).cache(), on_error="skip"
        )
    assert "sample 40" in told(raised.value)
    with pytest.raises(ValueError, match="random_map"):
        corpus().random_map(lambda row, rng: row).cache()


@pytest.mark.falls_back("ZeroDivisionError", "The function of map_many")
def test_map_many_gets_lists_and_a_failure_names_one_sample():
    sizes = []

    def halve(numbers):
        sizes.append(len(numbers))
        return [10 // (number - 5) for number in numbers]

    data = indexed(range(8)).map_many(halve)
    assert epoch(data, 4, on_error="skip") == [[-2, -3, -4, -5], [-10, 10, 5]]
    assert sizes == [4, 4, 1, 1, 1, 1]
    with pytest.raises(ZeroDivisionError) as raised:
        epoch(data, 4)
    assert "sample 5" in told(raised.value)
    for wrong, message in [(lambda some: some[1:], "3 samples for 4"), (dict.fromkeys, "a dict")]:
        with pytest.raises((TypeError, ValueError), match=message):
            epoch(indexed(range(8)).map_many(wrong), 4)
