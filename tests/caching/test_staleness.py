"""``cache()`` serves no sample that a file, a module or a setting has since changed."""

import asyncio
import functools
import itertools
import os
import random
import sqlite3
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from tests.caching.kit import entries, hidden, samples, write_shards
from tests.promises.kit import local, output_of, told


def counted(calls, row):
    calls()
    return row


def with_sqlite(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("select value from numbers").fetchone()[0]


def to_sqlite(path, value):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("drop table if exists numbers")
        database.execute(f"create table numbers as select {value} as value")


def to_npy(path, value):
    with open(path, "wb") as file:
        np.save(file, value)


READERS = {
    "text": (lambda path: int(Path(path).read_text()), lambda path, n: path.write_text(str(n))),
    "npy": (lambda path: int(np.load(path)), to_npy),
    "sqlite": (with_sqlite, to_sqlite),
}


@pytest.mark.parametrize(
    ("kind", "key", "workers"), [("text", None, 1), ("npy", "v1", 0), ("sqlite", None, 0)]
)
def test_an_edited_file_is_noticed_where_no_probe_looks(
    tmp_path, calls, caplog, kind, key, workers
):
    read, write = READERS[kind]
    rows, folder = write_shards(tmp_path, range(2)), str(tmp_path)
    for n in range(20):
        write(tmp_path / f"{n}.data", 1)

    def load(row):
        calls()
        return read(f"{folder}/{row['n']}.data")

    def run():
        return samples(rows.map(load).cache(tmp_path / "cache", key=key), num_workers=workers)

    assert run() == [1] * 20
    calls.taken()
    os.utime(tmp_path / "14.data", (1, 1))
    assert (run(), calls.taken()) == ([1] * 20, 4 + 2 * 2)
    write(tmp_path / "15.data", 2)
    assert run() == [1] * 15 + [2] + [1] * 4
    assert "15.data has changed" in caplog.text


def test_a_file_that_is_deleted_or_appears_is_noticed_in_the_next_pass(tmp_path):
    folder = str(tmp_path)

    def load(row):
        try:
            return Path(f"{folder}/{row['n']}.txt").read_text()
        except FileNotFoundError:
            return ""

    data = write_shards(tmp_path, [0]).map(load).cache(tmp_path / "cache")
    assert samples(data)[5] == ""
    (tmp_path / "5.txt").write_text("late")
    assert samples(data)[5] == "late"
    (tmp_path / "5.txt").unlink()
    assert samples(data)[5] == ""


def test_a_file_that_a_worker_opens_on_a_thread_is_noticed(tmp_path):
    def load(rows):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(Path.read_text, [tmp_path / f"{row['n']}.txt" for row in rows]))

    rows = write_shards(tmp_path, [0])
    for n in range(10):
        (tmp_path / f"{n}.txt").write_text("old")
    for expected in ("old", "new"):
        (tmp_path / "6.txt").write_text(expected)
        data = rows.map_many(load).cache(tmp_path / "cache", key="v1")
        assert samples(data, num_workers=1)[6] == expected


def test_a_vocabulary_that_is_loaded_once_counts_for_every_block(tmp_path):
    class Lookup:
        words = None

        def __call__(self, row):
            self.words = self.words or (tmp_path / "words").read_text().split()
            return self.words[row["n"]]

    rows = write_shards(tmp_path, range(3))
    for word in ("old", "new"):
        (tmp_path / "words").write_text(" ".join(["any"] * 25 + [word] + ["any"] * 4))
        data = rows.map(Lookup()).cache(tmp_path / "cache", key="v1")
        assert data[25] == word


def test_a_vocabulary_that_another_dataset_loaded_counts_too(tmp_path):
    def run(word):
        (tmp_path / "words").write_text(" ".join(["any"] * 15 + [word] + ["any"] * 4))
        words = functools.cache(lambda: (tmp_path / "words").read_text().split())
        sets = [one.map(lambda row: words()[row["n"]]) for one in (train, validation)]
        first, second = (one.cache(tmp_path / "cache", key="v1") for one in sets)
        len(first)
        return samples(second)[5]

    train, validation = write_shards(tmp_path / "a", [0]), write_shards(tmp_path / "b", [1])
    assert [run("old"), run("new")] == ["old", "new"]


def test_a_file_below_an_earlier_cache_counts_for_the_later_one(tmp_path):
    rows = write_shards(tmp_path, range(2))
    for n in range(20):
        (tmp_path / f"{n}.txt").write_text("old")
    for text in ("old", "new"):
        (tmp_path / "15.txt").write_text(text)
        texts = rows.map(lambda row: (tmp_path / f"{row['n']}.txt").read_text())
        data = texts.cache(tmp_path / "a", key="v1").map(str.upper).cache(tmp_path / "b", key="v1")
        assert samples(data)[15] == text.upper()


@pytest.mark.parametrize("statement", ["from cleaning import clean", "clean = load('cleaning')"])
@pytest.mark.slow
def test_an_edit_to_a_module_that_the_map_imports_is_noticed(tmp_path, statement):
    write_shards(tmp_path, [0])
    (tmp_path / "cleaning.py").write_text("from rules import ODD\ndef clean(n): return n == ODD")
    source = f"""
        import importlib, logging, sys
        import aioloader as al
        logging.disable()
        sys.dont_write_bytecode = True
        if "import" in {statement!r}:
            import cleaning  # It is never opened again.
        def load(name):
            return importlib.import_module(name).clean
        def mark(row):
            {statement}
            return clean(row["n"])
        data = al.read_jsonl("0.jsonl").map(mark).cache("cache")
        print([n for n in range(10) if data[n]])
    """
    for odd in (5, 6):
        (tmp_path / "rules.py").write_text(f"ODD = {odd}")
        assert output_of(tmp_path, source) == f"[{odd}]\n"


def test_an_environment_variable_that_the_map_names_is_in_the_key(tmp_path, calls, monkeypatch):
    def mark(row):
        calls()
        return row["n"] == int(os.environ["ODD"]) and os.getenv("RANK") is not None

    rows = write_shards(tmp_path, [0])
    for rank, (odd, computed) in enumerate([(5, 14), (6, 14), (5, 6)]):
        monkeypatch.setenv("ODD", str(odd))
        monkeypatch.setenv("RANK", str(rank))
        assert samples(rows.map(mark).cache(tmp_path / "cache")).index(True) == odd
        assert calls.taken() == computed


@pytest.mark.parametrize("packs", [False, True])
def test_a_change_in_the_largest_sample_drops_blocks_in_which_it_does_not_show(
    tmp_path, monkeypatch, packs
):
    def tokens(row):
        n = row["n"]
        return [n + hidden("SHIFT") * (n in (6, 15))] * (9 if n == 6 else 1)

    def run():
        data = rows.map(tokens).cache(tmp_path / "cache", key="v1")
        if not packs:
            return [data[6][0], data[15][0]]
        with local(data[:10].pack(1)) as first, local(data[10:].pack(1)) as second:
            return [list(one)[at]["input_ids"].item() for one, at in [(first, 6), (second, 5)]]

    rows = write_shards(tmp_path, range(2))
    assert run() == [6, 15]
    stored = entries(tmp_path)
    monkeypatch.setenv("HIDDEN_SHIFT", "100")
    assert run() == [106, 115]
    assert entries(tmp_path) == stored


def test_a_job_does_not_take_the_samples_that_another_puts_in_place_of_its_own(tmp_path):
    rows = write_shards(tmp_path, [0])
    ones, twos = (
        rows.map(lambda row, n=n: n).cache(tmp_path / "cache", key="same") for n in (1, 2)
    )
    assert [samples(ones), samples(twos), samples(ones)] == [[1] * 10, [2] * 10, [1] * 10]
    assert [twos[3], ones[3]] == [2, 1]


def test_jobs_that_never_agree_stop_replacing_each_others_blocks(tmp_path, calls):
    rows = write_shards(tmp_path, range(3))
    jobs = {
        n: rows.map(lambda row, n=n: calls() or n).cache(tmp_path / "cache", key="same")
        for n in (1, 2)
    }
    for _ in range(6):
        calls.taken()
        for n, job in jobs.items():
            assert samples(job) == [n] * 30
    assert calls.taken() == 0


def test_a_rare_answer_of_a_server_is_no_change(tmp_path):
    def run():
        data = rows.map(lambda row: "no, never" if next(count) % 40 == 5 else "yes")
        return samples(data.cache(tmp_path / "cache", key="v1"))

    rows, count = write_shards(tmp_path, [0], rows=50), itertools.count()
    assert run() == run()


@pytest.mark.slow
def test_spawned_workers_check_a_block_in_one_pass_only(tmp_path, calls):
    rows = write_shards(tmp_path, range(2)).map(functools.partial(counted, calls))
    samples(rows.cache(tmp_path / "cache", key="v1"))
    data = rows.cache(tmp_path / "cache", key="v1")
    with local(data, 20, num_workers=1, start_method="spawn") as loader:
        for _ in range(2):
            calls.taken()
            assert len(list(loader)) == 1
    assert calls.taken() == 0


def test_a_map_that_now_fails_raises_and_loses_nothing(tmp_path, monkeypatch):
    def data():
        broken = rows.map(lambda row: 1 // (row["n"] < 9 or not hidden("BUG")))
        return broken.cache(tmp_path / "cache", key="v1")

    rows = write_shards(tmp_path, [0])
    samples(data())
    stored = entries(tmp_path)
    monkeypatch.setenv("HIDDEN_BUG", "1")
    with pytest.raises(ZeroDivisionError) as raised:
        samples(data())
    assert "sample 9" in told(raised.value)
    assert entries(tmp_path) == stored
    assert samples(data(), on_error="skip") == [1] * 9


def test_a_setting_changed_after_open_has_entries_of_its_own(tmp_path, calls):
    def run(late):
        settings = types.SimpleNamespace(odd=5)
        data = rows.map(lambda row: calls() or row["n"] == settings.odd).cache(tmp_path / "cache")
        len(data)
        settings.odd = late
        return samples(data).index(True), calls.taken()

    rows = write_shards(tmp_path, [0])
    assert [run(6), run(5), run(6)] == [(6, 14), (5, 14), (6, 6)]


@pytest.mark.parametrize(("folder", "workers"), [("cache", 0), ("cache", 1), (None, 1)])
def test_a_setting_changed_between_passes_is_followed(tmp_path, folder, workers):
    def data():
        return rows.map(lambda row: [1] * limits["most"]).cache(folder and tmp_path / folder)

    rows, limits = write_shards(tmp_path, range(2)), {"most": 8}
    with local(same := data(), 20, num_workers=workers, collate_fn=list) as loader:
        for limits["most"] in (8, 2):
            assert {len(one) for batch in loader for one in batch} == {limits["most"]}
    limits["most"] = 3
    assert same[0] == [1] * 3
    limits["most"] = 8
    assert samples(data()) == [[1] * 8] * 20


def test_the_cache_that_pack_adds_follows_a_setting_too(tmp_path):
    limits = {"most": 4}
    with local(write_shards(tmp_path, [0]).map(lambda row: [1] * limits["most"]).pack(2)) as loader:
        for limits["most"] in (4, 2):
            assert len(list(loader)) == 10 * limits["most"] // 2


@pytest.mark.parametrize("folder", ["cache", None])
def test_what_a_map_does_to_itself_is_no_change(tmp_path, folder):
    seen = []
    data = write_shards(tmp_path, range(3)).map(seen.append).cache(folder and tmp_path / folder)
    samples(data)
    count = len(seen)
    samples(data)
    assert len(seen) == count


@pytest.mark.parametrize(
    "draw", [lambda: os.urandom(8), lambda: random.random() < 0.1, itertools.count().__next__]
)
def test_samples_that_are_never_the_same_twice_are_kept(tmp_path, monkeypatch, draw):
    def run():
        data = rows.map(lambda row: {"drawn": draw(), "fixed": hidden("FIXED")})
        return samples(data.cache(tmp_path / "cache", key="v1"))

    rows = write_shards(tmp_path, range(8))
    assert run() == run()
    monkeypatch.setenv("HIDDEN_FIXED", "1")
    assert {sample["fixed"] for sample in run()} == {1}


def test_samples_that_depend_on_their_batch_are_kept(tmp_path):
    def pad(rows):
        sizes.append(len(rows))
        return [[row["n"]] * len(rows) for row in rows]

    rows, sizes = write_shards(tmp_path, [0]), []
    first, second = (samples(rows.map_many(pad).cache(tmp_path / "c", key="v1")) for _ in range(2))
    assert first == second
    assert sizes.count(10) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_coroutine_is_paid_for_only_where_its_input_changed(tmp_path, workers):
    async def ask(prompt):
        asked.append(prompt)
        await asyncio.sleep(0)
        return os.urandom(8).hex() + (tmp_path / f"{prompt // 256}.txt").read_text()

    def run():
        asked.clear()
        data = al.Subset(prompts, range(600)).map(ask).cache(tmp_path / "cache", key="v1")
        return samples(data, num_workers=workers), len(asked)

    asked, prompts = [], list(range(600))
    for name in "012":
        (tmp_path / f"{name}.txt").write_text("")
    answers, paid = run()
    assert (paid, run()) == (600, (answers, 0))
    prompts[599] = 598
    (tmp_path / "1.txt").write_text("!")
    again, paid = run()
    assert (again[:256], again[300][-1], paid) == (answers[:256], "!", 600 - 256)


@pytest.mark.slow
def test_large_samples_are_not_all_computed_again(tmp_path, calls):
    rows = write_shards(tmp_path, range(96), rows=1)
    for _ in range(2):
        calls.taken()
        samples(rows.map(lambda row: calls()).cache(tmp_path / "cache"))
    assert calls.taken() == 1 + 64 + 2


def test_a_rank_stops_probing_the_new_blocks_of_one_that_agrees_with_it(tmp_path, calls):
    rows = write_shards(tmp_path, range(8))
    first, second = (rows.map(lambda row: calls()).cache(tmp_path / "cache") for _ in range(2))
    len(second)
    samples(first)
    calls.taken()
    for shard in range(8):
        samples(second[10 * shard : 10 * shard + 10])
    assert calls.taken() == 2 * 2


def test_pack_measures_again_the_blocks_that_a_later_check_drops(tmp_path, monkeypatch):
    def tokens(row):
        # No check of the first blocks looks at the samples that grow.
        n = row["n"]
        return [1] * (9 if n % 10 == 6 else 1 + hidden("MORE") * (n % 10 == 3 or n == 70))

    def run():
        data = rows.map(tokens).cache(tmp_path / "cache", key="v1")
        with local(data.pack(1), 8) as loader:
            return sum(int(batch["input_ids"].sum()) for batch in loader)

    rows = write_shards(tmp_path, range(8))
    assert run() == 8 * 18
    monkeypatch.setenv("HIDDEN_MORE", "1")
    assert run() == 8 * 19 + 1
