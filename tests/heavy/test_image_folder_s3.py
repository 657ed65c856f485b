"""A folder of images in an object store, on loopback and with dummy keys."""

import pytest

import aioloader as al
from tests.heavy import test_s3
from tests.images.test_folder import write

endpoint, bucket = test_s3.endpoint, test_s3.bucket


@pytest.mark.parametrize("workers", [0, 2])
def test_a_prefix_gives_the_batches_of_a_local_folder(bucket, tmp_path, workers):
    names = [
        f"{label}/{n}.jpg"
        for label in ("cat", "cat-2", "cat é+%41", "dog/a b+c%")
        for n in range(6)
    ]
    contents = {name: name.encode() for name in [*names, "cat/.hidden.jpg", "notes.txt"]}
    contents["cat/empty.jpg"] = b""
    for name, data in {**contents, "cat/": b"", "unused/": b""}.items():
        bucket.put(f"pets/{name}", data)
    remote = al.read_image_folder(bucket.url("pets"), storage_options=bucket.options)
    local = al.read_image_folder(write(tmp_path, contents))

    def batches(data):
        with al.DataLoader(data, 4, shuffle=True, num_workers=workers) as loader:
            return [(batch["image"], batch["label"].tolist()) for batch in loader]

    assert batches(remote) == batches(local)
    assert remote.classes == ["cat", "cat é+%41", "cat-2", "dog", "unused"]
    assert remote[-1]["path"] == bucket.url("pets/dog/a b+c%/5.jpg")


def test_an_object_that_was_replaced_is_an_error(bucket):
    bucket.put("pets/cat/1.jpg", b"old")
    data = al.read_image_folder(bucket.url("pets/"), storage_options=bucket.options)
    assert len(data) == 1
    bucket.put("pets/cat/1.jpg", b"new")
    with pytest.raises(al.DataError, match=r"cat/1\.jpg"):
        data[0]
