"""What is written reads back, and what does not fit is refused by name."""

import asyncio
import contextlib
import pickle
import sqlite3
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from blockbuster import blockbuster_ctx

import aioloader as al
from aioloader._formats.mindrecord import MindRecordWriter, SetWriter, rebuild_index
from tests.mindrecord.samples import random_samples, random_schema
from tests.support.mindrecord import expected, open_source, plain, read_all, set_path

SCHEMA = {
    "b": {"type": "bytes"},
    "f": {"type": "float32"},
    "grid": {"type": "float32", "shape": [2, 2]},
    "n": {"type": "int32"},
    "s": {"type": "string"},
    "t": {"type": "int32", "shape": [-1]},
}
GOOD = {"b": b"", "f": 0.5, "grid": np.eye(2, dtype="f4"), "n": 1, "s": "", "t": np.ones(0, "i4")}


def write(writer, samples):
    for sample in samples:
        writer.write(sample)
    writer.commit()
    return writer.paths[0]


def comparable(cell):
    """MindSpore's copy of a float32 is the double it was given, and its strings end at a NUL."""
    if isinstance(cell, float):
        return f"{cell:.5g}"
    return cell.partition("\0")[0] if isinstance(cell, str) else cell


def tables(path):
    with contextlib.closing(sqlite3.connect(f"{path}.db")) as database:
        rows = database.execute("SELECT * FROM INDEXES ORDER BY ROW_ID")
        names = [column[0] for column in rows.description]
        cells = [[comparable(cell) for cell in row] for row in rows]
        return names, cells, database.execute("SELECT * FROM SHARD_NAME").fetchall()


@pytest.mark.parametrize("seed", range(12))
def test_random_rows_read_back_after_a_write_and_an_append(seed, tmp_path):
    rng = np.random.default_rng(seed)
    schema, shards = random_schema(rng), 1 + seed % 3
    samples = random_samples(rng, schema, 120)
    writer = SetWriter.create(tmp_path / "set", schema, shards=shards, page_size=1 << 15)
    write(SetWriter.append(write(writer, samples[:70])), samples[70:])
    in_read_order = [sample for shard in range(shards) for sample in samples[shard::shards]]
    assert plain(read_all(writer.paths[-1])) == plain(in_read_order)


@pytest.mark.parametrize(
    ("shards", "names"), [(1, [""]), (2, ["0", "1"]), (11, [f"{n:02}" for n in range(11)])]
)
def test_only_the_shards_and_their_indexes_are_left(shards, names, tmp_path):
    with MindRecordWriter(tmp_path / "set", SCHEMA, shards=shards):
        pass
    wanted = {f"set{name}{end}" for name in names for end in ("", ".db")}
    assert {path.name for path in tmp_path.iterdir()} == wanted
    assert read_all(tmp_path / f"set{names[0]}") == []


def test_a_schema_is_inferred_and_one_axis_may_vary(tmp_path):
    first = {"a": 1, "b": np.int16(2), "c": 0.1, "d": np.float32(1), "e": "x", "f": b"y"}
    first |= {"g": np.ones((2, 3), np.uint8), "h": [1.5, 2]}
    with MindRecordWriter(tmp_path / "set") as writer:
        writer.write(first)
        writer.write(first | {"g": np.ones((2, 5), np.uint8)})
        with pytest.raises(ValueError, match=r"'g' is int32\[2, -1\]"):
            writer.write(first | {"g": np.ones((3, 5), np.uint8)})
        with pytest.raises(ValueError, match="'a'"):
            writer.write(first | {"h": [1.0], "a": "refused, so h stays fixed"})
    assert list(open_source(tmp_path / "set").schema.values()) == [
        *("int64", "int32", "float64", "float32", "string", "bytes"),
        *("int32[2, -1]", "float64[2]"),
    ]
    assert [sample["g"].shape for sample in read_all(tmp_path / "set")] == [(2, 3), (2, 5)]


def test_no_type_is_inferred_from_an_empty_list(tmp_path):
    with MindRecordWriter(tmp_path / "set") as writer:
        with pytest.raises(ValueError, match="'ids' is an empty list"):
            writer.write({"ids": []})
        for ids in (np.zeros(0, np.int64), [2**60 + 1], []):
            writer.write({"ids": ids})
    assert [sample["ids"].tolist() for sample in read_all(tmp_path / "set")] == [
        [],
        [2**60 + 1],
        [],
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n", value) for value in (2**31, 10**5000, 1.0, True, "1", None, np.ones(1, "i4"))],
        *[("f", value) for value in (1e300, 10**400, "1", b"1")],
        *[("s", value) for value in (b"", 1, "\ud800")],
        *[("b", value) for value in ("", 3, np.ones(2, "u1"), bytes(32 << 20))],
        *[("t", value) for value in ([2**31], [0.5], [[1]], [1, [2]], 1, ["1"], [2**64])],
        *[("grid", value) for value in (np.ones(4), np.ones((2, 3)), np.full((2, 2), 1e300))],
        ("unknown", 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_row_that_does_not_fit_names_the_field_and_leaves_no_trace(name, value, tmp_path):
    with MindRecordWriter(tmp_path / "set", SCHEMA) as writer:
        with pytest.raises(ValueError, match=repr(name)):
            writer.write(GOOD | {name: value})
        writer.write(GOOD)
    assert plain(read_all(tmp_path / "set")) == plain([GOOD])


def test_a_missing_field_is_named(tmp_path):
    with MindRecordWriter(tmp_path / "set", SCHEMA) as writer:
        with pytest.raises(ValueError, match="lacks field 'b'"):
            writer.write({"n": 1})
        with pytest.raises(TypeError, match="dict"):
            writer.write([1])


def test_values_are_converted_where_nothing_is_lost(tmp_path):
    loose = {"b": bytearray(), "f": np.float64(0.5), "n": np.array(1), "s": np.str_(""), "t": []}
    with MindRecordWriter(tmp_path / "set", SCHEMA) as writer:
        writer.write(loose | {"grid": np.eye(2, dtype=">i8").T})
    assert plain(read_all(tmp_path / "set")) == plain([GOOD])


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("a;b", {}, "cannot open a file named"),
        ("s3://bucket/set", {}, "local path"),
        ("set", {"shards": 0}, "shards must be"),
        ("set", {"shards": 1001}, "shards must be"),
        ("set", {"schema": {}}, "at least one field"),
        ("set", {"schema": {"a b": {"type": "int32"}}}, "'a b'"),
        ("set", {"schema": {"a": {"type": "uint8"}}}, "'uint8'"),
        ("set", {"schema": {"a": {"type": "int32", "shape": [-1, -1]}}}, "shape"),
        ("set", {"page_size": 1000}, "page_size"),
        ("set", {"schema": SCHEMA, "index_fields": ["t"]}, "'t' cannot be indexed"),
        ("set", {"schema": SCHEMA, "index_fields": ["n", "n"]}, "'n' cannot be indexed"),
        ("set", {"shards": 1000, "header_size": 16 << 10, "desc": "x" * 10_000}, "header"),
    ],
)
def test_a_bad_argument_is_refused_and_leaves_nothing(name, options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        SetWriter.create(f"{tmp_path}/{name}", **options)
    assert not list(tmp_path.iterdir())


def test_a_writer_needs_its_block_and_a_schema_or_a_row(tmp_path):
    writer = MindRecordWriter(tmp_path / "set")
    with pytest.raises(RuntimeError, match="inside `with`"):
        writer.write(GOOD)
    with pytest.raises(ValueError, match="needs a schema"), writer:
        pass
    assert not list(tmp_path.iterdir())


def test_a_full_header_refuses_the_row_and_keeps_the_others(tmp_path):
    writer = SetWriter.create(tmp_path / "set", header_size=16 << 10, page_size=32 << 10)
    refused = 0
    for _ in range(120):
        try:
            writer.write({"data": bytes(20_000)})
        except ValueError as error:
            refused += "is full" in str(error)
    assert 0 < refused < 50
    assert len(read_all(write(writer, []))) == 120 - refused


def test_memory_does_not_grow_with_the_data_and_padding_takes_no_disk(tmp_path):
    tracemalloc.start()
    try:
        with MindRecordWriter(tmp_path / "set", shards=2) as writer:
            for row in range(400):
                writer.write({"data": bytes([row % 256]) * 100_000, "id": row})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    status = (tmp_path / "set0").stat()
    assert peak < 12 << 20
    assert status.st_blocks * 512 < 24 << 20 < 48 << 20 < status.st_size


async def test_tasks_share_a_writer_that_never_blocks_the_loop(tmp_path):
    samples = [{"data": bytes(200_000 if row % 3 else 9), "id": row} for row in range(90)]
    with blockbuster_ctx():
        async with MindRecordWriter(tmp_path / "set") as writer:
            await asyncio.gather(*map(writer.awrite, samples))
    assert await asyncio.to_thread(read_all, tmp_path / "set") == samples


async def test_a_run_of_small_writes_lets_other_tasks_run(tmp_path):
    async with MindRecordWriter(tmp_path / "set") as writer:
        other = asyncio.create_task(asyncio.sleep(0))
        for row in range(100):
            await writer.awrite({"id": row})
        assert other.done()


@pytest.mark.parametrize("name", ["all_types", "many_calls", "indexed", "blob_only"])
def test_a_rebuilt_index_is_the_one_that_mindspore_wrote(name, tmp_path):
    path = set_path(name, tmp_path)
    theirs = tables(path)
    rebuild_index(path).unlink()
    assert rebuild_index(path).name == expected(name)["open"] + ".db"
    assert tables(path) == theirs


def test_only_fields_that_survive_the_index_are_indexed_by_default(tmp_path):
    sample = {"1st": 1, "N": 2, "f": 0.1, "inc": 3, "kind": "cat", "n": 4, "text": "a"}
    path = write(SetWriter.create(tmp_path / "set"), [sample, sample | {"text": "a\0b"}])
    assert open_source(path).index_fields == ("N", "kind")


def test_an_indexed_float_must_be_finite(tmp_path):
    writer = SetWriter.create(tmp_path / "set", SCHEMA, index_fields=["f"])
    with pytest.raises(ValueError, match="'f' is indexed"):
        writer.write(GOOD | {"f": float("nan")})
    writer.abort()


@pytest.mark.parametrize("name", ["many_calls", "all_types", "no_rows", "public/old_version"])
def test_an_append_keeps_the_rows_that_mindspore_wrote(name, tmp_path):
    path = set_path(name, tmp_path)
    before, count = read_all([path]), len(read_all(path))
    writer = SetWriter.append(path)
    for sample in before:
        writer.write(sample, shard=0)
    writer.commit()
    assert plain(read_all([path])) == plain(before * 2)
    assert len(read_all(path)) == count + len(before)
    assert len(tables(path)[1]) == 2 * len(before)


def test_a_process_that_only_reads_imports_nothing_of_the_writer():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); print(*sys.modules)"
    source = pickle.dumps(open_source(set_path("all_types")))
    modules = subprocess.check_output([sys.executable, "-c", code], input=source).decode().split()
    loaded = {name.removeprefix("aioloader._formats.mindrecord.") for name in modules}
    assert "node" in loaded
    assert not loaded & {"database", "encoding", "pages", "staging", "writer"}
    assert not loaded & {"cryptography", "sqlite3"}


def test_a_relative_name_with_brackets_means_its_set_after_a_chdir(tmp_path, monkeypatch):
    with al.MindRecordWriter(tmp_path / "a[x].mindrecord", shards=2) as writer:
        for number in range(4):
            writer.write({"id": number})
    monkeypatch.chdir(tmp_path)
    data = al.read_mindrecord("a[x].mindrecord0")
    monkeypatch.chdir(tmp_path.parent)
    assert len(data) == 4
