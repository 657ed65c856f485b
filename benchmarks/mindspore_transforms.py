"""Races the two ``MindDataset``s on pipelines made of MindSpore's own transforms."""

import importlib
import io
import statistics
import tempfile
import time

import numpy as np

from benchmarks import generate, options
from benchmarks.consumer import WrongOutput
from benchmarks.fresh import fresh
from benchmarks.usage import cpu_seconds

_MODULES = ("mindspore.dataset", "aioloader.mindspore")
_EPOCHS = 2
_BATCH_SIZE = 64
_SMALL_IMAGES = 20_000


def _transforms(name):
    """Return a pipeline as MindSpore's model zoo writes it, and the side of its pictures."""
    from mindspore.dataset import vision

    flip = vision.RandomHorizontalFlip()
    first, side = {
        "training": ([vision.RandomCropDecodeResize(224), flip], 224),
        "evaluation": ([vision.Decode(), vision.Resize(256), vision.CenterCrop(224)], 224),
        "small": ([vision.Decode(), vision.RandomCrop(32, 4), flip], 32),
    }[name]
    return [*first, vision.Normalize([124, 116, 104], [58, 57, 57]), vision.HWC2CHW()], side


def _run(module, name, path, count):
    """Return the CPU seconds of all processes and the wall seconds, from the first row asked."""
    import mindspore

    mindspore.set_seed(1)
    transforms, side = _transforms(name)
    cast = mindspore.dataset.transforms.TypeCast(mindspore.int64)
    data = importlib.import_module(module).MindDataset(path, num_parallel_workers=2)
    data = data.map(transforms, "data", num_parallel_workers=2)
    data = data.map(cast, "label", num_parallel_workers=2).batch(_BATCH_SIZE)
    cpu, wall = cpu_seconds(), time.perf_counter()
    batches = data.create_dict_iterator(num_epochs=_EPOCHS, output_numpy=True)
    for _ in range(_EPOCHS):
        labels = []
        for batch in batches:
            if batch["data"].shape[1:] != (3, side, side):
                raise WrongOutput(f"A batch has the shape {batch['data'].shape}.")
            labels += batch["label"].tolist()
        if sorted(labels) != list(range(count)):
            raise WrongOutput("A sample was lost or repeated.")
    return cpu_seconds() - cpu, time.perf_counter() - wall


def _race(given, name, path, count):
    rounds = [[fresh(_run, m, name, path, count) for m in _MODULES] for _ in range(given.rounds)]
    yield ["Loader", "CPU µs an image", "Images a second"]
    for module, results in zip(_MODULES, zip(*rounds, strict=True), strict=True):
        cpu, wall = map(statistics.median, zip(*results, strict=True))
        images = _EPOCHS * count
        yield [module, f"{cpu / images * 1e6:,.0f}", f"{images / wall:,.0f}"]


def _on_photos(given, name):
    workload = options.workload(given, "jpeg")
    generate.ensure(workload)
    return _race(given, name, workload.files[0], workload.count)


def training(given):
    """RandomCropDecodeResize, a flip, Normalize and HWC2CHW, on JPEGs of 500 by 375"""
    return _on_photos(given, "training")


def evaluation(given):
    """Decode, Resize, CenterCrop, Normalize and HWC2CHW, on JPEGs of 500 by 375"""
    return _on_photos(given, "evaluation")


def small(given):
    """Decode, RandomCrop, a flip, Normalize and HWC2CHW, on JPEGs of 32 by 32"""
    from PIL import Image

    from aioloader import MindRecordWriter

    count, rng = max(round(_SMALL_IMAGES * given.scale), _BATCH_SIZE), np.random.default_rng(0)
    schema = {"data": {"type": "bytes"}, "label": {"type": "int32"}}
    with tempfile.TemporaryDirectory() as folder:
        with MindRecordWriter(path := f"{folder}/small.mindrecord", schema) as writer:
            for label in range(count):
                pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
                Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
                writer.write({"data": jpeg.getvalue(), "label": label})
        yield from _race(given, "small", path, count)


def main(arguments=None):
    options.print_tables(__doc__, [training, evaluation, small], arguments)


if __name__ == "__main__":
    main()
