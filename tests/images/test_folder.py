import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import aioloader as al
from tests.images.pictures import encoded, picture
from tests.support.wheels import needs_vision

JPEG = encoded(picture(40, 30))


def write(root, contents):
    for name, data in contents.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(data)
    return root


def crop(sample, rng):
    from aioloader import vision

    return {"image": vision.random_resized_crop(sample["image"], 8, rng), "label": sample["label"]}


def test_images_are_labelled_by_their_top_folder(tmp_path):
    images = ["cat/_DSC1.JPG", "cat/deep/2.png", "cat-2/[1].webp", os.fsdecode(b"dog/\xff.jpeg")]
    others = ["cover.jpg", "cat/._2.png", ".git/1.png", "__MACOSX/cat/1.jpg", "empty/Thumbs.db"]
    root = write(tmp_path / "pets [1]", {name: os.fsencode(name) for name in images + others})
    (root / "dog/loop").symlink_to("..")
    (root / "dog/notes").symlink_to("gone")
    data = al.read_image_folder(root)
    assert data.classes == ["cat", "cat-2", "dog", "empty"]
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


@needs_vision
async def test_crops_are_the_same_with_and_without_workers(tmp_path):
    data = al.read_image_folder(write(tmp_path, {f"{n % 3}/{n}.jpg": JPEG for n in range(12)}))
    epochs = []
    for workers in (0, 2):
        async with al.DataLoader(data.random_map(crop), 5, True, num_workers=workers) as loader:
            epochs.append(np.concatenate([batch["image"] async for batch in loader]))
    assert np.array_equal(*epochs)
    assert len(np.unique(epochs[0], axis=0)) == 12


@needs_vision
@pytest.mark.falls_back("Premature end")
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


def with_classes(root, folders):
    """Give each of these folders an image, but those whose names end with a slash."""
    for folder in folders.split():
        (root / folder).mkdir(parents=True)
        if not folder.endswith("/"):
            (root / folder / "1.jpg").write_bytes(folder.encode())
    return root


def labels_of(data):
    return {sample["image"].decode(): sample["label"] for sample in data}


def test_an_empty_folder_keeps_its_label(tmp_path):
    with_classes(tmp_path, "train/bird train/cat train/dog val/bird/ val/cat val/dog/")
    data = al.read_image_folder(tmp_path / "val")
    assert (data.classes, labels_of(data)) == (["bird", "cat", "dog"], {"val/cat": 1})


@pytest.mark.parametrize("names", [("train", "val"), ("seg_train", "seg_test")])
def test_a_split_that_lacks_a_class_of_its_sibling_needs_the_classes(tmp_path, names):
    whole, part = names
    with_classes(tmp_path, f"{whole}/bird {whole}/cat {whole}/dog {part}/cat {part}/dog")
    with pytest.raises(ValueError, match=f"lacks the class 'bird', which '{whole}'.*classes="):
        len(al.read_image_folder(tmp_path / part))
    classes = al.read_image_folder(tmp_path / whole).classes
    data = al.read_image_folder(tmp_path / part, classes=classes)
    assert labels_of(data) == {f"{part}/cat": 1, f"{part}/dog": 2}


def test_unlabelled_and_unrelated_neighbours_are_no_siblings(tmp_path):
    with_classes(tmp_path, "train/cat train/dog test/unknown val/ cars_test/bus cars_test/van")
    assert al.read_image_folder(tmp_path / "train").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "folders", ["train/a val/a", "notes/ test2017 train2017", "train/a", "train/a val_blurred/a"]
)
def test_the_folder_above_the_splits_is_refused(tmp_path, folders):
    with pytest.raises(ValueError, match=r"splits, and not classes.*/train(2017)?'"):
        len(al.read_image_folder(with_classes(tmp_path, folders)))


def test_a_class_may_be_named_like_a_split(tmp_path):
    assert len(al.read_image_folder(with_classes(tmp_path, "bullet_train test_tube train"))) == 3
    root = with_classes(tmp_path / "words", "test train")
    assert len(al.read_image_folder(root, classes=["train", "test"])) == 2


def test_given_classes_decide_the_labels_and_not_the_order(tmp_path):
    write(with_classes(tmp_path, "a b c/"), {f"b/{n}.jpg": b"b" for n in range(2, 99)})
    given = al.read_image_folder(tmp_path, classes=("b", "z", "a"))
    assert (given.classes, labels_of(given)) == (["b", "z", "a"], {"a": 2, "b": 0})
    orders = []
    for data in (given, al.read_image_folder(tmp_path)):
        with al.DataLoader(data, 99, al.Shuffle.PARTIAL, num_workers=0) as loader:
            orders.append([batch["path"] for batch in loader])
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    ("classes", "error", "words"),
    [
        (["a"], ValueError, "class 'b', which classes= lacks"),
        (["a", "b", "a"], ValueError, "'a' twice"),
        ("ab", TypeError, "must be a list"),
        ({"a", "b"}, TypeError, "must be a list"),
        ([0, 1], TypeError, "as text"),
    ],
)
def test_wrong_classes_are_refused(tmp_path, classes, error, words):
    with pytest.raises(error, match=words):
        len(al.read_image_folder(with_classes(tmp_path, "a b"), classes=classes))


def first_batch(data):
    with al.DataLoader(data, 2, num_workers=0) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda old, new: len(old + new),
        lambda old, new: (old + new)[0],
        lambda old, new: first_batch(old.map(dict) + new[:1]),
        lambda old, new: first_batch(al.mix({"a": old, "b": new}, {"a": 1, "b": 1})),
    ],
    ids=["len", "sample", "mapped", "mix"],
)
def test_folders_are_joined_only_under_the_same_classes(tmp_path, use, opened):
    with_classes(tmp_path, "old/cat old/dog new/dog new/fox")
    old, new = (al.read_image_folder(tmp_path / name) for name in ("old", "new"))
    if opened:
        assert len(old) == len(new)
    with pytest.raises(ValueError, match=r"only one has 'cat'.*classes="):
        use(old, new)
    classes = sorted({*old.classes, *new.classes})
    old, new = (al.read_image_folder(tmp_path / name, classes=classes) for name in ("old", "new"))
    use(old, new)
    assert labels_of(old + new) == {"old/cat": 0, "old/dog": 1, "new/dog": 1, "new/fox": 2}


def test_an_image_is_known_by_its_content_whatever_its_suffix(tmp_path):
    kinds = "BMP DDS GIF ICO JPEG JPEG2000 PCX PNG PPM SGI TIFF WEBP".split()  # noqa: SIM905
    images = {f"a/{kind}": encoded(Image.new("RGB", (16, 16)), kind) for kind in kinds}
    images |= {"b/1.jpg_large": JPEG, "b/2.jpe": JPEG}
    others = {"a/README": b"BMW and others", "a/1.xml": b"<box/>", "a/empty": b"", "b/x.db": b"\0"}
    data = al.read_image_folder(write(tmp_path, images | others))
    assert [sample["path"] for sample in data] == [f"{tmp_path}/{name}" for name in images]
