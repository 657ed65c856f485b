"""Runs random pipelines in real MindSpore and in aioloader, and prints a JSON report.

Run as ``python -m tests.mindspore_door.against_mindspore FOLDER COUNT``.
"""

import io
import json
import os
import random
import sys

import mindspore
import mindspore.dataset as theirs
import numpy as np
from mindspore import mindrecord, nn
from mindspore.dataset import vision
from mindspore.dataset.engine.samplers import Shuffle
from PIL import Image

import aioloader.mindspore as ours
from tests.mindspore_door import random_transforms, scripts
from tests.mindspore_door.sets import chain, outcome

NUMBERS = ["int32", "int64", "float32", "float64"]


def random_set(rng):
    """Return a schema and rows. ``id`` is ``a``, the first column, and ``seq`` varies in length."""
    schema = {"a": {"type": "int32"}, "seq": {"type": rng.choice(NUMBERS), "shape": [-1]}}
    for number in range(rng.randint(0, 4)):
        field = {"type": rng.choice([*NUMBERS, "string", "bytes"])}
        if field["type"] in NUMBERS and rng.random() < 0.5:
            field["shape"] = rng.choice([[1], [3], [2, 2]])
        schema[f"c{number}"] = field

    def value(type, shape=None):
        if shape:
            sizes = [rng.randint(1, 6) if size == -1 else size for size in shape]
            return (np.random.default_rng(rng.getrandbits(32)).normal(size=sizes) * 1e4).astype(
                type
            )
        text = "".join(rng.choices("abé語", k=rng.randint(1, 5)))
        number = rng.randint(-(2**31), 2**31 - 1)
        return {"string": text, "bytes": text.encode()}.get(
            type, number if "int" in type else number / 7
        )

    count = rng.randint(2, 8) * 6
    return schema, [{n: value(**f) for n, f in schema.items()} | {"a": a} for a in range(count)]


def write(module, path, schema, rows, shards):
    writer = module.FileWriter(path, shards)
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 15)
    writer.add_schema(schema)
    writer.add_index(["a"])
    writer.write_raw_data(rows)
    writer.commit()
    return path + ("0" if shards > 1 else "")


def source(ds, rng, path, count):
    """Return a dataset, and whether MindSpore's later epochs of it are free of its known faults."""
    mode = rng.choice(
        [False, True, *(Shuffle if ds is theirs else [ours.Shuffle[s.name] for s in Shuffle])]
    )
    shards = rng.randint(1, 5)
    sharded = {"num_shards": shards, "shard_id": rng.randrange(shards)}
    some = rng.sample(range(count), 7)
    pad = {"a": -1, "seq": np.zeros(1, ds.MindDataset(path, ["seq"]).output_types()[0])}
    padded = {
        "columns_list": ["a", "seq"],
        "padded_sample": pad,
        "num_padded": -count % shards + shards,
    }
    arguments, sound = rng.choice(
        [
            ({"shuffle": mode}, True),
            ({"shuffle": mode, **sharded}, True),
            ({"shuffle": mode, **sharded, **padded}, True),
            ({"num_samples": 9, **sharded}, True),
            ({"num_samples": 9}, False),
            ({"sampler": ds.SequentialSampler(2, 9)}, True),
            ({"sampler": ds.RandomSampler(False, 9)}, False),
            ({"sampler": ds.SubsetSampler(some)}, True),
            ({"sampler": ds.SubsetRandomSampler(some)}, False),
            ({"sampler": chain(ds.RandomSampler(), ds.SequentialSampler(3))}, True),
            ({"sampler": chain(ds.DistributedSampler(2, 1), ds.RandomSampler())}, True),
        ]
    )
    dataset = ds.MindDataset(path, **arguments)
    if rng.random() < 0.3 and list(arguments) == ["shuffle"] and isinstance(mode, bool):
        dataset = dataset.split([0.7, 0.3])[rng.randrange(2)]
    return dataset, sound


def pipeline(ds, seed, path, count):
    rng = random.Random(seed)
    dataset, sound = source(ds, rng, path, count)
    k, drop, passes = rng.randint(2, 5), rng.random() < 0.5, 2 if sound else 1

    def other():
        return ds.MindDataset(path, ["a"]).rename("a", "twin")

    def without_seq(d):
        return d.project([name for name in d.get_col_names() if name != "seq"])

    def numbered(numbers, info):
        return ([number + info.get_batch_num() for number in numbers],)

    middle = [
        lambda d: d.map(lambda a: a * 2, "a"),
        lambda d: d.map([lambda s: (s, len(s)), lambda s, n: (s[::-1], n)], "seq", ["seq", "n"]),
        lambda d: d.project(["seq", "a"]),
        lambda d: d.filter(lambda a: bool(a % 5 != 1), "a"),
        lambda d: d.shuffle(k * 2),
        lambda d: d.skip(1),
        lambda d: d.take(k * 4),
        lambda d: d.zip(other()),
    ]
    last = [
        lambda d: d,
        lambda d: d.repeat(passes),
        lambda d: d.project(["a"]) + ds.MindDataset(path, ["a"]).map(lambda a: a * 2),
        lambda d: without_seq(d).batch(k, drop),
        lambda d: (
            without_seq(d).batch(lambda info: 1 + info.get_batch_num() % k, drop).repeat(passes)
        ),
        lambda d: without_seq(d).batch(k, drop, per_batch_map=numbered, input_columns=["a"]),
        lambda d: d.padded_batch(k, drop, pad_info={"seq": ([4] if drop else None, -1)}),
        lambda d: d.project(["seq", "a"]).bucket_batch_by_length(
            ["seq"], [3, 7], [k, 2, 2], None, {"seq": ([None], 1)}, k > 3, drop
        ),
    ]
    for operation in [*rng.sample(middle, rng.randint(0, 3)), rng.choice(last)]:
        dataset = operation(dataset)
    return dataset, sound


def exact(cell):
    return str(cell.dtype), cell.shape, cell.tolist()


def drawn(dataset, epochs):
    rows = dataset.create_tuple_iterator(num_epochs=epochs, output_numpy=True)
    return [[[exact(cell) for cell in row] for row in rows] for _ in range(epochs)]


def compare(folder, seed):
    rng = random.Random(seed)
    schema, rows = random_set(rng)
    path = write((ours, mindrecord)[seed % 2], f"{folder}/set{seed}_", schema, rows, 1 + seed % 3)
    os.environ["MS_DEV_MINDRECORD_SHARD_BY_BLOCK"] = str(rng.random() < 0.5)
    seen = []
    for ds in (theirs, ours):
        ds.config.set_seed(seed * 104729 % 2**32)
        dataset, sound = pipeline(ds, seed, path, len(rows))
        seen.append((dataset.get_col_names(), drawn(dataset, 2 if sound else 1)))
    assert seen[0] == seen[1], (dataset.to_json(), *seen)
    if seed % 10 == 0:
        for name, ds in (("theirs", theirs), ("ours", ours)):
            ds.MindDataset(path, shuffle=False).save(f"{folder}/{name}{seed}")
        saved = [
            drawn(ds.MindDataset(f"{folder}/{name}{seed}", shuffle=False), 1)
            for name in ("theirs", "ours")
            for ds in (theirs, ours)
        ]
        assert all(each == saved[0] for each in saved)


def long_orders(folder):
    """Past 46,340 rows the C++ shuffle changes its method, and past a million ``PARTIAL`` does."""
    rows = [{"a": a} for a in range(20_000)]
    writer = ours.FileWriter(f"{folder}/long")
    writer.add_schema({"a": {"type": "int32"}})
    writer.write_raw_data(rows)
    writer.commit()
    for copies, arguments in (
        (3, {}),
        (3, {"num_samples": 60_000}),
        (51, {"shuffle": Shuffle.PARTIAL}),
    ):
        seen = []
        for ds in (theirs, ours):
            ds.config.set_seed(11)
            dataset = ds.MindDataset([f"{folder}/long"] * copies, **arguments)
            seen.append([int(dataset[n][0]) for n in range(0, 20_000 * copies, 200 * copies)])
        assert seen[0] == seen[1], arguments


def with_their_library(folder):
    """MindSpore's own transforms, Tensors and ``Model`` work with our datasets."""
    rows = []
    for number in range(8):
        Image.new("RGB", (8, 8), (30 * number, 0, 0)).save(jpeg := io.BytesIO(), "JPEG")
        rows.append({"a": number % 2, "image": jpeg.getvalue()})
    schema = {"a": {"type": "int32"}, "image": {"type": "bytes"}}
    path, seen = write(ours, f"{folder}/images", schema, rows, 1), []
    for ds in (theirs, ours):
        transforms = [
            vision.Decode(),
            vision.Resize(4),
            vision.Rescale(1 / 255, 0),
            vision.HWC2CHW(),
        ]
        dataset = ds.MindDataset(path, ["image", "a"], shuffle=False).map(transforms).batch(4)
        seen.append([[(type(cell), exact(cell.asnumpy())) for cell in row] for row in dataset])
    assert seen[0] == seen[1]
    network = nn.SequentialCell(nn.Flatten(), nn.Dense(48, 2))
    before = network[1].weight.asnumpy().copy()
    loss, optimizer = nn.CrossEntropyLoss(), nn.SGD(network.trainable_params(), 0.1)
    mindspore.train.Model(network, loss, optimizer).train(2, dataset, dataset_sink_mode=False)
    assert not np.array_equal(before, network[1].weight.asnumpy())


if __name__ == "__main__":
    folder, count = sys.argv[1], int(sys.argv[2])
    report = {f"pipeline {seed}": outcome(compare, folder, seed) for seed in range(count)}
    report |= {
        check.__name__: outcome(check, folder) for check in (long_orders, with_their_library)
    }
    print(json.dumps(report | random_transforms.report(folder) | scripts.report(folder)))
