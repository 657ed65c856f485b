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
_ROWS = 20_000
_TOKENS = 128
_TOKEN_COLUMNS = ("data", "mask", "segments")


def _maps(name):
    """Return each column's transforms, as in MindSpore's model zoo, and the shape of a sample."""
    from mindspore import int32, int64
    from mindspore.dataset import transforms, vision

    if name == "tokens":
        columns = (*_TOKEN_COLUMNS, "label")
        return dict.fromkeys(columns, transforms.TypeCast(int32)), (_TOKENS,)
    flip = vision.RandomHorizontalFlip()
    first, side = {
        "training": ([vision.RandomCropDecodeResize(224), flip], 224),
        "evaluation": ([vision.Decode(), vision.Resize(256), vision.CenterCrop(224)], 224),
        "small": ([vision.Decode(), vision.RandomCrop(32, 4), flip], 32),
    }[name]
    image = [*first, vision.Normalize([124, 116, 104], [58, 57, 57]), vision.HWC2CHW()]
    return {"data": image, "label": transforms.TypeCast(int64)}, (3, side, side)


def _run(module, name, path, count):
    """Return the CPU seconds of all processes and the wall seconds, from the first row asked."""
    import mindspore

    mindspore.set_seed(1)
    maps, shape = _maps(name)
    data = importlib.import_module(module).MindDataset(path, num_parallel_workers=2)
    for column, transforms in maps.items():
        data = data.map(transforms, column, num_parallel_workers=2)
    data = data.batch(_BATCH_SIZE)
    cpu, wall = cpu_seconds(), time.perf_counter()
    batches = data.create_dict_iterator(num_epochs=_EPOCHS, output_numpy=True)
    for _ in range(_EPOCHS):
        labels = []
        for batch in batches:
            if batch["data"].shape[1:] != shape:
                raise WrongOutput(f"A batch has the shape {batch['data'].shape}.")
            labels += batch["label"].tolist()
        if sorted(labels) != list(range(count)):
            raise WrongOutput("A sample was lost or repeated.")
    return cpu_seconds() - cpu, time.perf_counter() - wall


def _race(given, name, path, count):
    rounds = [[fresh(_run, m, name, path, count) for m in _MODULES] for _ in range(given.rounds)]
    yield ["Loader", "CPU µs a sample", "Samples a second"]
    for module, results in zip(_MODULES, zip(*rounds, strict=True), strict=True):
        cpu, wall = map(statistics.median, zip(*results, strict=True))
        samples = _EPOCHS * count
        yield [module, f"{cpu / samples * 1e6:,.0f}", f"{samples / wall:,.0f}"]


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


def _on_generated(given, name, schema, make_row):
    from aioloader import MindRecordWriter

    count, rng = max(round(_ROWS * given.scale), _BATCH_SIZE), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{name}.mindrecord"
        with MindRecordWriter(path, {**schema, "label": {"type": "int32"}}) as writer:
            for label in range(count):
                writer.write({**make_row(rng), "label": label})
        yield from _race(given, name, path, count)


def small(given):
    """Decode, RandomCrop, a flip, Normalize and HWC2CHW, on JPEGs of 32 by 32"""
    from PIL import Image

    def make_row(rng):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(
            jpeg := io.BytesIO(), "JPEG"
        )
        return {"data": jpeg.getvalue()}

    return _on_generated(given, "small", {"data": {"type": "bytes"}}, make_row)


def tokens(given):
    """A TypeCast on each of a label and three columns of 128 integers, as for BERT"""

    def make_row(rng):
        return {name: rng.integers(0, 30_000, _TOKENS) for name in _TOKEN_COLUMNS}

    schema = {name: {"type": "int64", "shape": [-1]} for name in _TOKEN_COLUMNS}
    return _on_generated(given, "tokens", schema, make_row)


def main(arguments=None):
    options.print_tables(__doc__, [training, evaluation, small, tokens], arguments)


if __name__ == "__main__":
    main()
