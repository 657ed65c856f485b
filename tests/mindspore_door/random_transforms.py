"""Runs MindSpore's random transforms in its pipeline and in ours, and prints a JSON report.

It is part of ``against_mindspore``, and runs alone as
``python -m tests.mindspore_door.random_transforms FOLDER``.
"""

import collections
import hashlib
import inspect
import io
import itertools
import json
import os
import random
import sys

import mindspore
import mindspore.dataset as theirs
import numpy as np
import pytest
from mindspore.dataset import transforms, vision
from PIL import Image

import aioloader.mindspore as ours
from aioloader.mindspore._placement import TRANSFORM_POOL_ROWS
from tests.mindspore_door.sets import outcome, write
from tests.mindspore_door.transform_cases import CASES, decoded, flips

ROWS = 32
UNSET = 5489
"""MindSpore takes this seed to mean that none is set."""
SCHEMA = {
    "image": {"type": "bytes"},
    "mask": {"type": "bytes"},
    "boxes": {"type": "float32", "shape": [-1, 4]},
    "label": {"type": "int32"},
}


def write_images(path, rows):
    """Every row holds the same picture, so only a random draw can make two of them differ."""
    pixels = np.random.default_rng(0).integers(40, 200, (16, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    row = {"image": jpeg.getvalue(), "mask": jpeg.getvalue()}
    row["boxes"] = np.float32([[2, 2, 9, 9], [12, 4, 8, 8]])
    return write(path, SCHEMA, [row | {"label": number % 4} for number in range(rows)])


def draws(data, epochs=2, num_epochs=None):
    """Return a digest of each row of each epoch, and the forms that the cells took."""
    batched = data.get_batch_size() > 1
    rows, forms = (
        data.create_dict_iterator(num_epochs=num_epochs or epochs, output_numpy=True),
        set(),
    )

    def digest(row):
        cells = [row[name] for name in (("image", "label") if batched else ("image",))]
        forms.update((cell.dtype.name, cell.shape) for cell in cells)
        return hashlib.sha256(b"".join(cell.tobytes() for cell in cells)).hexdigest()

    return [[digest(row) for row in rows] for _ in range(epochs)], forms


def source(ds, path, **arguments):
    return ds.MindDataset(path, shuffle=False, num_parallel_workers=1, **arguments)


def set_seeds(*, ours_to=None, theirs_to=UNSET):
    """Set each library's seed, or by default clear it."""
    mindspore.set_seed(theirs_to)
    ours.config._seed = None
    if theirs_to == UNSET:
        random.seed()
        np.random.seed()
    if ours_to is not None:
        ours.config.set_seed(ours_to)


def varies_and_repeats(path, build):
    set_seeds(theirs_to=1)
    real, real_forms = draws(build(source(theirs, path)))
    seen = []
    for seeds in ({"theirs_to": 1}, {"ours_to": 1}, {"ours_to": 2}, {}, {}):
        set_seeds(**seeds)
        epochs, forms = draws(build(source(ours, path)))
        assert forms == real_forms
        assert epochs[0] != epochs[1], seeds
        kinds, real_kinds = (len({*both[0], *both[1]}) for both in (epochs, real))
        assert min(kinds, real_kinds) > 1, seeds
        assert not seeds or 0.6 * real_kinds <= kinds <= real_kinds / 0.6, (kinds, real_kinds)
        seen.append(tuple(epochs[0] + epochs[1]))
    assert seen[0] == seen[1]
    assert len(set(seen)) == 4


def every_random_transform_is_tried(path):
    """The others are those that give one result on a picture, by their own documentation."""
    for module in (vision, transforms):
        for name, value in vars(module).items():
            if inspect.isclass(value):
                summary = (inspect.getdoc(value) or "").partition("\n\n")[0].lower()
                is_transform = hasattr(value, "parse") or hasattr(value, "_execute_py")
                if is_transform and ("rand" in name.lower() or "random" in summary):
                    assert name in {case.split()[0] for case in CASES}, name


def combined_transforms_keep_mindspores_odds(path):
    set_seeds(theirs_to=3)
    names = ("RandomApply", "RandomChoice", "RandomSelectSubpolicy", "UniformAugment")
    builds = [CASES[name] for name in names]
    builds.append(
        lambda data: decoded(data).map([vision.RandomCrop((16, 23)), flips()[0]], "image")
    )
    for build in builds:
        real, found = (
            collections.Counter(draws(build(source(ds, path)).repeat(20), 1)[0][0])
            for ds in (theirs, ours)
        )
        assert real.keys() == found.keys()
        assert max(abs(real[key] - found[key]) for key in real) < 0.1 * 20 * ROWS, (real, found)


def two_columns_are_cropped_alike_only_when_mindspore_does(path):
    for seeds, pillow in (({"theirs_to": 1}, False), ({"theirs_to": 1}, True), ({}, False)):
        set_seeds(**seeds)
        alike = []
        for ds in (theirs, ours):
            data = source(ds, path)
            for column in ("image", "mask"):
                data = data.map([vision.Decode(pillow), vision.RandomCrop(8)], column)
            rows = data.create_dict_iterator(num_epochs=1, output_numpy=True)
            alike.append(all(np.array_equal(row["image"], row["mask"]) for row in list(rows)))
        assert alike == [bool(seeds) and not pillow] * 2, (seeds, pillow, alike)


def draws_are_the_same_wherever_a_map_runs(path):
    path = write_images(path + "-long", TRANSFORM_POOL_ROWS)
    set_seeds(ours_to=1)
    crop, here = [vision.Decode(), vision.RandomResizedCrop(8), *flips()], set()

    def noting(label):
        here.add(os.getpid())
        return label

    data = source(ours, path)
    expected = draws(data.map(noting, "label").map(crop, "image", None, 1))
    assert len(set(expected[0][0])) > TRANSFORM_POOL_ROWS / 2
    for other in (
        data.map(crop, "image", None, 2),
        data.map(crop, "image", None, 2).map(noting, "label"),
        data.map(crop, "image", None, 2, python_multiprocessing=True),
        data.skip(0).map(crop, "image", None, 2),
    ):
        assert draws(other) == expected
    assert here == {os.getpid()}


def forked_workers_draw_apart_with_a_seed_or_none(path):
    path = write_images(path + "-forked", TRANSFORM_POOL_ROWS)
    for seeds, pillow in itertools.product(({"theirs_to": 1}, {}), (False, True)):
        set_seeds(**seeds)
        operations = [vision.Decode(pillow), vision.RandomColorAdjust(0.4, 0.4, 0.4)]
        first, second = draws(source(ours, path).map(operations, "image", None, 2))[0]
        assert len({*first, *second}) > 0.9 * 2 * len(first), (seeds, pillow)


def draws_vary_by_epoch_under_model_train(path):
    seen = []

    def features(image):
        seen.append(image.tobytes())
        return np.float32([1]), np.float32([1])

    set_seeds(theirs_to=1)
    data = decoded(source(ours, path, columns_list=["image"], num_samples=4))
    data = data.map(vision.RandomColorAdjust(0.4, 0.4, 0.4)).map(features, "image", ["x", "y"])
    network = mindspore.nn.Dense(1, 1)
    optimizer = mindspore.nn.SGD(network.trainable_params(), 0.001)
    mindspore.train.Model(network, mindspore.nn.MSELoss(), optimizer).train(3, data.batch(2))
    assert len(set(seen)) == 3 * 4


def draws_vary_after_repeats_splits_and_repeated_rows(path):
    set_seeds(ours_to=1)
    crop = [vision.Decode(), vision.RandomResizedCrop(8)]
    for data in (
        source(ours, path).map(crop, "image").repeat(2),
        source(ours, path).repeat(2).map(crop, "image"),
        source(ours, path).map(crop, "image").skip(0).split([0.5, 0.5])[0].repeat(2),
        ours.MindDataset(path, sampler=ours.SubsetSampler([0] * 8)).map(crop, "image"),
    ):
        first, second = draws(data)[0]
        assert len({*first, *second}) > 0.9 * 2 * len(first)


def draws_go_on_from_an_initial_step(path):
    set_seeds(ours_to=1)
    data = CASES["RandomCrop"](source(ours, path)).map(transforms.OneHot(4), "label").batch(4)
    data = data.map(vision.MixUpBatch(), ["image", "label"])
    second = draws(data)[0][1]
    data.set_init_step(len(data) + 3)
    assert draws(data, epochs=1, num_epochs=2)[0] == [second[3:]]


def transforms_and_functions_take_each_others_output(path):
    class Halved(vision.HorizontalFlip):
        def __call__(self, image):
            return super().__call__(image) // 2

    def first(*operations):
        return draws(source(ours, path).map(list(operations), "image"), 1)[0][0][0]

    expected = first(vision.Decode(), lambda image: image[:, ::-1] // 2)
    assert first(lambda data: data.tobytes(), vision.Decode(), Halved()) == expected
    flip = vision.RandomHorizontalFlip(1.0)
    assert first(vision.Decode(True), flip, vision.HorizontalFlip(), Halved()) == first(
        vision.Decode(True), np.array, Halved()
    )


def the_programs_seeds_are_left_as_they_were(path):
    set_seeds(theirs_to=7)
    states = random.getstate(), np.random.get_state()[1].tolist()
    for build in CASES.values():  # One that drew from a generator not seeded for it would show.
        draws(build(source(ours, path, num_samples=8)), epochs=1)
    with pytest.raises(RuntimeError, match="map function RandomCrop raised"):
        draws(decoded(source(ours, path)).map(vision.RandomCrop(99), "image"))
    assert theirs.config.get_seed() == 7
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


CHECKS = (
    every_random_transform_is_tried,
    combined_transforms_keep_mindspores_odds,
    two_columns_are_cropped_alike_only_when_mindspore_does,
    draws_are_the_same_wherever_a_map_runs,
    forked_workers_draw_apart_with_a_seed_or_none,
    draws_vary_by_epoch_under_model_train,
    draws_vary_after_repeats_splits_and_repeated_rows,
    draws_go_on_from_an_initial_step,
    transforms_and_functions_take_each_others_output,
    the_programs_seeds_are_left_as_they_were,
)


def report(folder):
    path = write_images(f"{folder}/pictures", ROWS)
    cases = {name: outcome(varies_and_repeats, path, build) for name, build in CASES.items()}
    return {"transforms": cases, "draws": {each.__name__: outcome(each, path) for each in CHECKS}}


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
