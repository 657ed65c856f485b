import dataclasses
import gzip
import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._cli import main
from aioloader._data.user import node_of
from tests.formats.shards import lines_of, pack, tar_samples, write
from tests.support.server import Server
from tests.support.stores import Hub, no_cloud  # noqa: F401

GOLDEN = Path(__file__).parents[1] / "golden" / "formats" / "v1.aiomanifest"
SHARDS = [range(5), range(0), range(5, 6), range(6, 13)]


def write_shard(path, format, ids):
    if format == "tar":
        write(path, pack(tar_samples(ids, size=10)))
    elif format == "jsonl":
        lines = lines_of({"id": n, "text": str(n)} for n in ids)
        write(path, gzip.compress(lines, mtime=0) if len(ids) == 7 else lines)
    elif format == "npy":
        np.save(path, np.array(ids, np.int32).repeat(2).reshape(-1, 2))
    elif format == "parquet":
        # The shards agree on a type only when they are taken together.
        numbers = pa.array(ids, pa.int32() if len(ids) == 5 else pa.int64())
        table = pa.table({"id": numbers, "text": pa.array(map(str, ids), pa.string())})
        pq.write_table(table, path, row_group_size=3)
    elif format == "csv":
        # Only the last shard shows that the ids are floats, and that some are missing.
        lines = [f"{ {11: '', 12: 0.5}.get(n, n) },t{n}\n" for n in ids]
        write(path, "".join(["id,text\n", *lines]).encode())
    elif format == "arrow":
        numbers = pa.array(ids, pa.int32() if len(ids) == 5 else pa.int64())
        table = pa.table({"id": numbers, "text": pa.array(map(str, ids), pa.string())})
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 3)
    elif ids:
        with al.MindRecordWriter(path, {"id": {"type": "int32"}, "text": {"type": "string"}}) as w:
            for n in ids:
                w.write({"id": n, "text": str(n)})


def publish(folder, format, shards=SHARDS):
    """Write a set and its manifest, and return the shards' names."""
    (folder / "a b").mkdir(parents=True)
    for number, ids in enumerate(shards):
        write_shard(folder / "a b" / f"{number}.{format}", format, ids)
    assert main(["index", str(folder), "--manifest", str(folder / "set.aiomanifest")]) == 0
    return sorted(f"a%20b/{path.name}" for path in folder.glob(f"a b/*.{format}"))


def run(data, workers=0):
    """Return a shuffled epoch with its dtypes, and the state after each batch."""
    with al.DataLoader(data, 4, shuffle=al.Shuffle.PARTIAL, seed=3, num_workers=workers) as loader:
        return [(repr(batch), loader.state_dict()) for batch in loader]


def layout(data):
    len(data)
    return repr(dataclasses.astuple(node_of(data).layout()))


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("format", ["tar", "jsonl", "npy", "parquet", "mindrecord", "csv", "arrow"])
def test_a_manifest_gives_what_the_pattern_gives(server, format, remote):
    names, read = publish(server.root, format), getattr(al, f"read_{format}")
    files = [server.url(name) for name in names] if remote else server.root / "a b" / "*"
    manifest = server.url("set.aiomanifest") if remote else server.root / "set.aiomanifest"
    for columns in {"npy": [None], "tar": [None, ["cls"]]}.get(format, [None, ["text"]]):
        ours, theirs = read(manifest, columns=columns), read(files, columns=columns)
        assert layout(ours) == layout(theirs)
        assert repr(ours[12]) == repr(theirs[12])
        assert run(ours) == run(theirs)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
def test_each_shard_has_the_partition_columns_of_the_whole_set(server, remote):
    table = pa.table({"x": [1, 2, 3], "part": ["7", "a/b", "7"], "year": [2024, 2024, 2025]})
    pq.write_to_dataset(table, server.root, partition_cols=["part", "year"])
    path = server.root / "set.aiomanifest"
    assert main(["index", str(server.root), "--manifest", str(path)]) == 0
    data = al.read_parquet(server.url(path.name) if remote else path)
    assert sorted(data, key=lambda row: row["x"]) == table.to_pylist()
    assert run(data, workers=1) == run(al.read_parquet(server.root))


def test_opening_reads_the_manifest_alone_and_a_rank_only_its_own_shards(server):
    publish(server.root, "tar", [range(n, n + 4) for n in range(0, 32, 4)])
    data = al.read_tar(server.url("set.aiomanifest"))
    assert len(data) == 32
    assert [request.path for request in server.requests] == ["set.aiomanifest"] * 2
    with al.DataLoader(data, 4, rank=1, world_size=4, shard_by="block", num_workers=2) as loader:
        read = {int(label) // 4 for batch in loader for label in batch["cls"]}
    assert len(read) == 2
    asked = [(request.method, request.path) for request in server.requests[2:]]
    shards = [f"a b/{number}.tar" for number in read]
    assert {path for _, path in asked} == {*shards, *(f"{shard}.aioidx" for shard in shards)}
    # The workers find all that they need in the cache.
    assert len(asked) == len(set(asked))


def test_a_stream_asks_only_for_its_own_shards(server):
    publish(server.root, "jsonl")
    data = al.read_jsonl(server.url("set.aiomanifest"), stream=True)
    with al.DataLoader(data, 20, rank=0, world_size=2) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[0, 1, 2, 3, 4]]
    assert {Path(request.path).stem for request in server.requests} == {"set", "0", "1"}


@pytest.mark.usefixtures("no_cloud")
def test_a_manifest_on_the_hub_finds_its_shards(server, tmp_path):
    publish(folder := tmp_path / "set", "tar")
    (tmp_path / "cdn").mkdir()
    with Server(tmp_path / "cdn") as cdn:
        files = filter(Path.is_file, folder.rglob("*"))
        Hub(server, cdn).commit({str(one.relative_to(folder)): one.read_bytes() for one in files})
        data = al.read_tar("hf://datasets/org/name/set.aiomanifest")
        assert list(data) == tar_samples(range(13), size=10)


@pytest.mark.slow
def test_a_set_larger_than_the_cache_is_read_whole(server, tmp_path):
    for number in range(24):
        np.save(server.root / f"{number:02}.npy", np.full((16, 4096), number, np.int32))
    main(["index", str(server.root), "--manifest", str(server.root / "set.aiomanifest")])
    data = al.read_npy(server.url("set.aiomanifest"), cache=al.Cache(tmp_path / "cache", 3 << 20))
    with al.DataLoader(data, 8, shuffle=True, shuffle_window=1 << 20, num_workers=2) as loader:
        rows = np.concatenate([batch[:, 0] for batch in loader])
    assert np.bincount(rows).tolist() == [16] * 24


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cached_and_packed_set_gives_what_the_pattern_gives(server, tmp_path, workers):
    def documents(files):
        return al.read_jsonl(files).map(lambda row: {"input_ids": np.full(3, row["id"])})

    names = publish(server.root, "jsonl")
    expected = run(documents([server.url(name) for name in names]).pack(4))
    stored = []
    for _ in range(2):
        data = documents(server.url("set.aiomanifest")).cache(al.Cache(tmp_path / "c", 1 << 24))
        assert [batch for batch, _ in run(data.pack(4), workers)] == [one for one, _ in expected]
        stored.append({path: path.stat().st_ino for path in tmp_path.rglob("*-samples-*")})
    assert len(stored[0]) == 3
    assert stored[0] == stored[1]


def test_a_filter_reads_its_own_columns(server):
    publish(server.root, "jsonl")
    data = al.read_jsonl(server.url("set.aiomanifest"))
    assert data.filter(lambda row: row == {"id": 7}, columns=["id"])[0] == {"id": 7, "text": "7"}


@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize(
    ("ids", "how"), [(range(4), "it had 168 bytes"), (range(1, 6), "it has other content")]
)
def test_a_changed_shard_is_an_error_even_when_bad_samples_are_skipped(server, ids, how, remote):
    publish(server.root, "npy")
    write_shard(server.root / "a b" / "0.npy", "npy", ids)
    manifest = server.url("set.aiomanifest") if remote else server.root / "set.aiomanifest"
    with (
        pytest.raises(al.DataError, match=rf"0\.npy has changed since .*set\.aiomanifest.*{how}"),
        al.DataLoader(al.read_npy(manifest), 13, on_error="skip", num_workers=0) as loader,
    ):
        list(loader)


def test_a_shard_written_again_in_place_warns_but_a_copy_of_the_set_does_not(tmp_path):
    publish(tmp_path / "old", "npy")
    os.utime(tmp_path / "old" / "a b" / "0.npy", (0, 0))
    with pytest.warns(UserWarning, match="written again"):
        assert len(al.read_npy(tmp_path / "old" / "set.aiomanifest")) == 13
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    assert len(al.read_npy(tmp_path / "new" / "set.aiomanifest")) == 13


def test_shards_with_no_sidecars_are_scanned_with_one_warning(server):
    publish(server.root, "tar")
    for sidecar in server.root.glob("*/*.aioidx"):
        sidecar.unlink()
    data = al.read_tar(server.url("set.aiomanifest"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert [data[n]["cls"] for n in (0, 12)] == [b"0", b"12"]
    assert ["Copy the sidecars" in str(one.message) for one in caught] == [True]


def edited(**changes):
    def edit(data):
        manifest = json.loads(gzip.decompress(data))
        (manifest if "version" in changes else manifest["shards"][0]).update(changes)
        return gzip.compress(json.dumps(manifest).encode())

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "damaged, or is not a manifest"),
        (lambda data: b"<html>", "damaged, or is not a manifest"),
        (lambda data: data[:-9], "damaged"),
        (edited(version=3), "version 3"),
        (edited(size=-1), "damaged"),
        (edited(version=1, summary={}), "summary has the wrong form"),
        (edited(path="../secret.npy"), "not inside its folder"),
        (edited(path="/secret.npy"), "not inside its folder"),
        (edited(block_rows=[6]), "had 6 rows and now has 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_named(tmp_path, spoil, message):
    publish(tmp_path, "npy")
    path = tmp_path / "set.aiomanifest"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(al.DataError, match=rf"set\.aiomanifest.*{message}"):
        len(al.read_npy(path))


def test_a_manifest_is_for_its_own_format_and_columns(tmp_path):
    publish(tmp_path, "mindrecord")
    path = tmp_path / "set.aiomanifest"
    with pytest.raises(ValueError, match="lists mindrecord files, not tar"):
        len(al.read_tar(path))
    with pytest.raises(ValueError, match="has no column 'label'"):
        len(al.read_mindrecord(path, columns=["label"]))
    with pytest.raises(ValueError, match="is a manifest"):
        len(al.read_tokens(path, dtype="uint16", length=2))


def test_version_1_is_still_read(server):
    def portable(path):
        manifest = json.loads(gzip.decompress(path.read_bytes()))
        shards = [{**shard, "version": None} for shard in manifest["shards"]]
        return {**manifest, "version": None, "location": None, "shards": shards}

    publish(server.root, "tar")
    assert portable(server.root / "set.aiomanifest") == portable(GOLDEN)
    shutil.copy(GOLDEN, server.root)
    data = al.read_tar(server.url(GOLDEN.name))
    assert [data[n] for n in range(len(data))] == tar_samples(range(13), size=10)
