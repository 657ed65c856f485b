from types import SimpleNamespace

import pytest

import aioloader as al
from tests.support.fixtures import server  # noqa: F401
from tests.support.stores import Bucket, Hub, no_cloud  # noqa: F401

KEYS = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}


@pytest.mark.usefixtures("no_cloud")
def test_remote_images_are_downloaded_once_and_many_at_a_time(server, tmp_path):  # noqa: F811
    bucket, names = Bucket(server), [f"pets/{n % 2}/{n}.jpg" for n in range(24)]
    for name in names:
        bucket.put(name, name.encode())
    cache = al.Cache(tmp_path / "cache", 1 << 30)
    data = al.read_image_folder("s3://b/pets", cache=cache, storage_options=KEYS)
    assert data.classes == ["0", "1"]
    server.requests.clear()
    server.latency = 0.2
    with al.DataLoader(data, 8, shuffle=True, num_workers=0) as loader:
        for _ in range(2):
            images = [image.decode() for batch in loader for image in batch["image"]]
            assert sorted(images) == sorted(names)
    assert len(server.requests) == len(names)
    assert server.peak_in_flight >= 8


@pytest.mark.usefixtures("no_cloud")
@pytest.mark.parametrize("odd_key", ["other", "pets/val/a//b"])
def test_a_bucket_has_the_classes_and_the_refusals_of_a_disk(server, odd_key):  # noqa: F811
    bucket = Bucket(server)
    for name in ["train/bird/1.jpg", "train/cat/1.jpg", "val/cat/1.jpg", "val/cat/notes"]:
        bucket.put(f"pets/{name}")
    bucket.put("pets/val/cat/2", b"\xff\xd8\xff and so on")
    bucket.put(odd_key.replace("val/a", "val/cat/.a"))

    def read(folder):
        return al.read_image_folder(f"s3://b/{folder}", storage_options=KEYS)

    with pytest.raises(ValueError, match="splits, and not classes"):
        len(read("pets"))
    with pytest.raises(ValueError, match="lacks the class 'bird'"):
        len(read("pets/val/"))
    bucket.put("pets/val/bird/", b"")
    assert [(one["path"][-5:], one["label"]) for one in read("pets/val")] == [
        ("1.jpg", 1),
        ("cat/2", 1),
    ]


@pytest.mark.usefixtures("no_cloud")
def test_the_hub_keeps_a_class_that_has_only_a_placeholder(server):  # noqa: F811
    names = ["train/bird/1.jpg", "train/cat/1.jpg", "val/bird/.gitkeep", "val/cat/1.jpg"]
    Hub(server, SimpleNamespace(root=server.root)).commit(
        dict.fromkeys([*names, "test/cat/1.jpg"], b"x")
    )
    assert al.read_image_folder("hf://datasets/org/name/val").classes == ["bird", "cat"]
    with pytest.raises(ValueError, match="lacks the class 'bird'"):
        len(al.read_image_folder("hf://datasets/org/name/test"))
