import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from aioloader import vision
from tests.images.pictures import encoded, picture

JPEG = encoded(picture(40, 30))


def write(root, contents):
    for name, data in contents.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return root


def crop(sample, rng):
    return {"image": vision.random_resized_crop(sample["image"], 8, rng), "label": sample["label"]}


def test_images_are_labelled_by_their_top_folder(tmp_path):
    images = ["cat/_DSC1.JPG", "cat/deep/2.png", "cat-2/[1].webp", os.fsdecode(b"dog/\xff.jpeg")]
    others = ["cover.jpg", "cat/._2.png", ".git/1.png", "__MACOSX/cat/1.jpg", "empty/Thumbs.db"]
    root = write(tmp_path / "pets [1]", {name: os.fsencode(name) for name in images + others})
    (root / "dog/loop").symlink_to("..")
    (root / "dog/notes").symlink_to("gone")
    data = al.read_image_folder(root)
    assert data.classes == ["cat", "cat-2", "dog"]
    assert [data[index] for index in range(len(data))] == [
        {"image": os.fsencode(name), "label": label, "path": f"{root}/{name}"}
        for name, label in zip(images, [0, 0, 1, 2], strict=True)
    ]
    assert pickle.loads(pickle.dumps(data)).classes == data.classes
    with al.DataLoader(data, 4) as loader:
        (batch,) = loader
    assert batch["label"].dtype == np.int64
    assert batch["label"].tolist() == [0, 0, 1, 2]
    assert batch["image"] == [os.fsencode(name) for name in images]


def test_a_filter_on_labels_reads_no_image(tmp_path):
    data = al.read_image_folder(write(tmp_path, {"a/1.jpg": JPEG, "b/1.jpg": JPEG}))
    assert len(data) == 2
    (tmp_path / "a/1.jpg").unlink()
    kept = data.filter(lambda sample: sample["label"] == 1, columns=["label"])
    assert (len(kept), kept[0]["image"]) == (1, JPEG)


async def test_crops_are_the_same_with_and_without_workers(tmp_path):
    data = al.read_image_folder(write(tmp_path, {f"{n % 3}/{n}.jpg": JPEG for n in range(12)}))
    epochs = []
    for workers in (0, 2):
        async with al.DataLoader(data.random_map(crop), 5, True, num_workers=workers) as loader:
            epochs.append(np.concatenate([batch["image"] async for batch in loader]))
    assert np.array_equal(*epochs)
    assert len(np.unique(epochs[0], axis=0)) == 12


def test_a_cut_image_is_named_or_skipped(tmp_path):
    write(tmp_path, {"a/1.jpg": JPEG, "a/cut.jpg": JPEG[:-50], "a/empty.jpg": b"", "b/1.jpg": JPEG})
    data = al.read_image_folder(tmp_path).random_map(crop)
    with (
        al.DataLoader(data, 4, num_workers=0) as loader,
        pytest.raises(al.DataError, match=r"(?s)cut short.*a/cut\.jpg"),
    ):
        list(loader)
    with al.DataLoader(data, 4, num_workers=0, on_error="skip") as loader:
        assert [batch["label"].tolist() for batch in loader] == [[0, 1]]


def test_an_image_that_changed_is_an_error(tmp_path):
    data = al.read_image_folder(write(tmp_path, {"a/1.jpg": JPEG}))
    assert len(data) == 1
    write(tmp_path, {"a/1.jpg": JPEG * 2})
    with pytest.raises(al.DataError, match=r"a/1\.jpg"):
        data[0]


def test_a_wrong_root_says_what_is_expected(tmp_path):
    write(tmp_path, {"1.jpg": JPEG})
    with pytest.raises(ValueError, match="no images by class"):
        len(al.read_image_folder(tmp_path))
    with pytest.raises(FileNotFoundError, match="missing"):
        len(al.read_image_folder(tmp_path / "missing"))
    with pytest.raises(TypeError, match="one folder"):
        al.read_image_folder([tmp_path])
