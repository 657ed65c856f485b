"""The commands that list or write to an object store, on loopback and with dummy keys."""

from pathlib import Path

import pytest

import aioloader as al
from aioloader._cli import main
from tests.cli.sets import write_set
from tests.heavy import test_s3

endpoint, bucket = test_s3.endpoint, test_s3.bucket


def run(bucket, *arguments):
    options = [f"--storage-option={key}={value}" for key, value in bucket.options.items()]
    return main([*arguments, *options])


def test_indexes_are_written_beside_the_objects(bucket, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in write_set("mindrecord") + write_set("tar"):
        bucket.put(name, Path(name).read_bytes())
    for pattern in ("set.mindrecord0", "set-*"):
        assert run(bucket, "index", bucket.url(pattern)) == 0
        assert run(bucket, "verify", bucket.url(pattern)) == 0
    assert capsys.readouterr().err == ""
    with bucket.client.get_object(Bucket=bucket.name, Key="set.mindrecord1.db")["Body"] as body:
        assert body.read() == Path("set.mindrecord1.db").read_bytes()


def test_a_manifest_is_written_into_a_bucket_and_read_from_there(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in write_set("jsonl"):
        bucket.put(f"rows/a b/{name}", Path(name).read_bytes())
    manifest = bucket.url("rows/all.aiomanifest")
    assert run(bucket, "index", bucket.url("rows"), "--manifest", manifest) == 0
    assert list(al.read_jsonl(manifest, storage_options=bucket.options)) == [
        {"id": n} for n in range(12)
    ]
    bucket.put("rows/a b/set-0.jsonl", Path("set-0.jsonl").read_bytes().replace(b"5", b"9"))
    with pytest.raises(al.DataError, match=r"set-0\.jsonl has changed"):
        al.read_jsonl(manifest, storage_options=bucket.options)[0]


def test_images_under_a_prefix_are_converted(bucket, tmp_path):
    for key in ("pets/cat/1.jpg", "pets/dog/a b/2.png", "pets/notes.txt"):
        bucket.put(key, key.encode())
    output = str(tmp_path / "pets.mindrecord")
    assert run(bucket, "convert", bucket.url("pets/"), output, "--format", "images") == 0
    data = al.read_mindrecord(output, columns=["image", "label", "file_name"])
    assert [tuple(data[n].values()) for n in range(len(data))] == [
        (b"pets/cat/1.jpg", 0, "cat/1.jpg"),
        (b"pets/dog/a b/2.png", 1, "dog/a b/2.png"),
    ]
