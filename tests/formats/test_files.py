from pathlib import Path

import pytest

import aioloader as al
from tests.support.server import Server
from tests.support.stores import Bucket, no_cloud  # noqa: F401

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}
NAMES = ["_id.mp4", "a b/1%.wav", "a b/empty.wav", "notes.txt", "train_whistle.wav"]
LITTER = [".DS_Store", "a b/Thumbs.db", "__MACOSX/a.wav"]


def content(name):
    return b"" if "empty" in name else name.encode()


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content(name))
    return folder


def test_a_folder_is_all_its_visible_files(tmp_path):
    data = al.read_files(fill(tmp_path, NAMES + LITTER))
    assert list(data) == [{"data": content(name), "path": str(tmp_path / name)} for name in NAMES]


def test_a_list_keeps_its_order_and_a_pattern_takes_what_it_matches(tmp_path):
    paths = [fill(tmp_path, NAMES + LITTER) / name for name in reversed(NAMES)]
    assert [Path(row["path"]) for row in al.read_files(paths)] == paths
    assert len(al.read_files(tmp_path / "a b" / "*")) == 2


def test_a_folder_of_splits_is_refused(tmp_path):
    fill(tmp_path, ["train/a.wav", "test/a.wav"])
    with pytest.raises(ValueError, match="the splits 'test' and 'train'"):
        len(al.read_files(tmp_path))
    assert len(al.read_files(tmp_path / "**" / "*")) == 2


@pytest.mark.usefixtures("no_cloud")
def test_a_bucket_is_read_like_a_disk_and_its_paths_with_no_download(server):
    bucket = Bucket(server)
    for name in NAMES + LITTER:
        bucket.put(f"clips/{name}", content(name))
    paths = [f"s3://b/clips/{name}" for name in NAMES]
    listed = al.read_files("s3://b/clips", columns=["path"], storage_options=KEYS)
    assert len(listed) == len(NAMES)
    requests = len(server.requests)
    assert list(listed) == [{"path": path} for path in paths]
    assert len(server.requests) == requests
    data = al.read_files("s3://b/clips", storage_options=KEYS)
    with al.DataLoader(data, 8, num_workers=0) as loader:
        assert list(loader) == [{"data": list(map(content, NAMES)), "path": paths}]


def test_a_signed_url_is_read_beside_a_path_and_shows_no_signature(tmp_path):
    fill(tmp_path, NAMES)
    with Server(tmp_path, signature="sig=hush") as server:
        data = al.read_files([server.url("a%20b/1%25.wav?sig=hush"), tmp_path / "notes.txt"])
        with al.DataLoader(data, 2, num_workers=0) as loader:
            [batch] = loader
    assert batch["data"] == [b"a b/1%.wav", b"notes.txt"]
    assert "hush" not in batch["path"][0]


def test_a_sample_that_fails_is_named_by_its_file(tmp_path):
    data = al.read_files(fill(tmp_path, ["bad.wav"])).map(lambda sample: 1 / 0)
    with al.DataLoader(data, num_workers=0) as loader, pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert "bad.wav" in "".join(caught.value.__notes__)
