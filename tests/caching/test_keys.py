"""Which entries a dataset finds: those of its own files, and those of earlier versions."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._cli import main
from tests.caching.kit import entries, hidden, samples, write_shards
from tests.promises.kit import epoch, output_of
from tests.support.server import Server

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("key", [None, "v1"])
def test_more_shards_fewer_or_another_mount_point_keep_the_rest(tmp_path, calls, key):
    def run(rows):
        data = rows.filter(lambda row: row["n"] % 10 != 3).map(lambda row: calls() or row["n"])
        found = samples(data.cache(tmp_path / "cache", key=key))
        assert found == [row["n"] for row in samples(rows) if row["n"] % 10 != 3]
        return calls.taken() - 4

    assert run(write_shards(tmp_path / "a", [1, 2, 3])) == 3 * 9
    assert run(write_shards(tmp_path / "a", [0])) == 9 + 3 * 2
    (tmp_path / "a" / "1.jsonl").unlink()
    (tmp_path / "a").rename(tmp_path / "b")
    moved = al.read_jsonl(tmp_path / "b" / "*")
    assert run(moved) == 3 * 2
    assert run(write_shards(tmp_path / "c", [7]) + moved) == 9 + 3 * 2


def test_a_shard_with_rows_of_another_size_does_not_move_the_blocks_of_the_rest(tmp_path):
    def lines():
        samples(al.read_jsonl(tmp_path / "*.jsonl").map(len).cache(tmp_path / "lines"))
        return set(entries(tmp_path / "lines"))

    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"a" * 10_000}"}}\n' * 300)
    first = lines()
    (tmp_path / "b.jsonl").write_text("{}\n" * 500)
    assert len(first) > 1
    assert first < lines()


def test_files_with_one_name_size_and_time_are_told_apart(tmp_path):
    for number, split in enumerate(["train", "val"]):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "0.npy", (np.arange(10) == 4 + number)[:, None])
        os.utime(tmp_path / split / "0.npy", (1, 1))
        data = al.read_npy(tmp_path / split / "0.npy").cache(tmp_path / "cache")
        assert np.argmax(samples(data)) == 4 + number


def test_the_folder_that_gives_a_file_its_column_counts(tmp_path):
    (tmp_path / "odd=4").mkdir()
    pq.write_table(pa.table({"n": range(10)}), tmp_path / "odd=4" / "0.parquet")
    for odd in (4, 5):
        next(tmp_path.glob("odd=*")).rename(tmp_path / f"odd={odd}")
        data = al.read_parquet(tmp_path / "*" / "*.parquet").map(lambda row: row["n"] == row["odd"])
        assert samples(data.cache(tmp_path / "cache")).index(True) == odd


@pytest.mark.parametrize("key", [None, "v1"])
def test_parts_with_other_maps_over_the_same_rows_are_told_apart(tmp_path, key):
    rows = write_shards(tmp_path, [0])
    both = rows.map(lambda row: row["n"] == 4) + rows.map(lambda row: row["n"] == 5)
    assert np.flatnonzero(samples(both.cache(tmp_path / "cache", key=key))).tolist() == [4, 15]


def test_images_keep_their_entries_until_their_label_changes(tmp_path):
    def add(name):
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "0.jpg").write_bytes(b"image")

    async def label(sample):
        asked.append(sample)
        return sample["label"]

    def run():
        data = al.read_image_folder(tmp_path / "images").map(label)
        return samples(data.cache(tmp_path / "cache", key="v1")), len(asked)

    asked = []
    add("dog")
    assert [run(), run()] == [([0], 1)] * 2
    add("cat")
    assert run() == ([0, 1], 3)


@pytest.mark.parametrize("awaited", [False, True])
def test_a_manifests_shard_that_was_written_again_is_not_served(tmp_path, awaited):
    async def later(row):
        return row

    def total():
        data = al.read_npy(server.url("set.aiomanifest"))
        data = data.map(later) if awaited else data
        return np.sum(samples(data.cache(tmp_path / "cache", key="v1")))

    (root := tmp_path / "served").mkdir()
    rows = np.zeros((100, 10_000), np.uint8)
    np.save(root / "0.npy", rows)
    main(["index", str(root), "--manifest", str(root / "set.aiomanifest")])
    with Server(root) as server:
        assert total() == 0
        rows[20, 0] = 1  # Neither the manifest nor a probe looks here.
        np.save(root / "0.npy", rows)
        assert total() == 1
        np.save(root / "0.npy", rows + 1)
        with pytest.raises(al.DataError, match="has changed since"):
            total()


@pytest.mark.slow
def test_a_library_on_the_path_counts_by_its_version_and_a_project_there_by_its_code(tmp_path):
    (library := tmp_path / "path" / "library-1.dist-info").mkdir(parents=True)
    (library / "RECORD").write_text("library.py,,\n")
    (tmp_path / "path" / "library.py").write_text(
        "import os\nSTARTED = os.urandom(8)\ndef same(n): return STARTED and n"
    )
    write_shards(tmp_path, [0])
    source = """
        import logging
        import aioloader as al, library, project
        logging.disable()
        data = al.read_jsonl("0.jsonl").map(lambda row: library.same(project.mark(row["n"])))
        data = data.cache("cache")
        print([n for n in range(10) if data[n]])
    """
    path = {"PYTHONPATH": str(tmp_path / "path"), "PYTHONDONTWRITEBYTECODE": "1"}
    for odd, count in [(4, 1), (4, 1), (5, 2)]:
        (tmp_path / "path" / "project.py").write_text(f"def mark(n): return n == {odd}")
        assert output_of(tmp_path, source, **path) == f"[{odd}]\n"
        assert len(entries(tmp_path)) == count


@pytest.fixture
def golden_rows(tmp_path, monkeypatch):
    """Return the files that the golden folders were made from, as if they were in /data."""
    real = os.path.realpath

    def in_data(path, **options):
        is_shard = str(path).endswith(".jsonl")
        return f"/data/{os.path.basename(path)}" if is_shard else real(path, **options)

    monkeypatch.setattr(os.path, "realpath", in_data)
    write_shards(tmp_path, range(2))
    for path in tmp_path.glob("*.jsonl"):
        os.utime(path, (1, 1))
    return al.read_jsonl(tmp_path / "*.jsonl")


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_of_each_version_is_served_under_its_key(tmp_path, golden_rows, calls, version):
    def tokens(row):
        calls()
        return {"input_ids": [row["n"]] * (row["n"] % 7 + 1)}

    async def ask(row):
        raise AssertionError("The answer was paid for before.")

    folder = shutil.copytree(GOLDEN / f"cached-samples-v{version}", tmp_path / "cache")
    stored = entries(folder)
    found = samples(golden_rows.map(tokens).cache(folder, key="tokens"))
    assert found == [{"input_ids": [n] * (n % 7 + 1)} for n in range(20)]
    answers = samples(golden_rows.map(ask).cache(folder, key="answers"))
    assert answers == [{"answer": f"said {n}"} for n in range(20)]
    squares = al.Subset(range(20), range(20)).map(lambda n: calls() or n * n)
    assert epoch(squares.cache(folder, key="numbers"), 20) == [[n * n for n in range(20)]]
    assert calls.taken() == 2 * 4 + 3 * 2
    assert entries(folder) == stored


def test_a_folder_of_version_1_is_checked_and_completed(tmp_path, golden_rows, monkeypatch):
    async def ask(row):
        asked.append(row["n"])
        return {"answer": f"said {row['n']}"}

    def tokens(row):
        return {"input_ids": [row["n"] + hidden("SHIFT") * (row["n"] > 4)] * (row["n"] % 7 + 1)}

    folder, asked = shutil.copytree(GOLDEN / "cached-samples-v1", tmp_path / "cache"), []
    monkeypatch.setenv("HIDDEN_SHIFT", "100")
    assert samples(golden_rows.map(tokens).cache(folder, key="tokens"))[7] == {"input_ids": [107]}
    for path in folder.rglob("*-samples-0"):
        path.unlink()
    assert len(samples(golden_rows.map(ask).cache(folder, key="answers"))) == 20
    assert set(asked) == set(range(10))


def test_two_caches_of_one_dataset_may_share_a_folder_and_a_key(tmp_path):
    numbers = write_shards(tmp_path, [0])
    for _ in range(2):
        first = numbers.map(lambda row: row["n"]).cache(tmp_path / "cache", key="v1")
        second = first.map(lambda n: n + 100).cache(tmp_path / "cache", key="v1")
        assert (samples(second), samples(first)) == (list(range(100, 110)), list(range(10)))
