"""What scripts use besides ``MindDataset``'s operations, compared with real MindSpore.

It is part of ``against_mindspore``, and runs alone as
``python -m tests.mindspore_door.scripts FOLDER``.
"""

import json
import os
import pickle
import sys

import mindspore
import mindspore.dataset as theirs
import numpy as np
import pytest
from mindspore import mindrecord, nn
from mindspore.dataset import text, transforms

import aioloader.mindspore as ours
from tests.mindspore_door.sets import outcome

SCHEMA = {
    "n": {"type": "int32"},
    "word": {"type": "string"},
    "share": {"type": "float64"},
    "kind": {"type": "int64"},
}


def write(path):
    writer = mindrecord.FileWriter(path)
    writer.add_schema(SCHEMA)
    words = ["a", "b", "a", "é", "a", "b", "c", "a", "b", "é"]
    writer.write_raw_data(
        [
            {"n": n, "word": word, "share": (0.0, 1 / 3, 1e-7)[n % 3], "kind": (10, 2, 1)[n % 3]}
            for n, word in enumerate(words)
        ]
    )
    writer.commit()
    return path


def values(data, epochs=1, num_epochs=None):
    rows = data.create_tuple_iterator(num_epochs=num_epochs or epochs, output_numpy=True)
    return [[[cell.tolist() for cell in row] for row in rows] for _ in range(epochs)]


def generated(ds, column, size, shuffle=False):
    rows = [(np.array(n, np.int32),) for n in range(size)]
    return ds.GeneratorDataset(rows, [column], shuffle=shuffle)


def initial_steps(path):
    for step in (2, 5, 7):
        seen = []
        for ds in (theirs, ours):
            ds.config.set_seed(1)
            data = ds.MindDataset(path, ["n"]).batch(2)
            data.set_init_step(step)
            seen.append(values(data, 3 - step // 5, num_epochs=3))
        assert seen[0] == seen[1], (step, *seen)


def pages(path):
    for field in ("word", "share", "kind"):
        seen = []
        for module in (mindrecord, ours):
            reader = module.MindPage(path)
            reader.category_field = field
            rows = [reader.read_at_page_by_id(1, page, 2) for page in range(2)]
            rows *= field != "share"  # MindSpore finds no rows under a rounded name.
            seen.append((reader.candidate_fields, reader.read_category_info(), rows))
        assert seen[0] == seen[1], seen


def reader_errors(path):
    for arguments in [
        (path + "-absent",),
        (os.path.dirname(path),),
        (3,),
        ("a;b",),
        (path, 0),
        (path, "1"),
        (path, 1, "n"),
        (path, 1, ["absent"]),
    ]:
        with pytest.raises(Exception) as real:  # noqa: PT011
            mindrecord.FileReader(*arguments)
        with pytest.raises(real.type) as found:
            ours.FileReader(*arguments)
        assert isinstance(pickle.loads(pickle.dumps(found.value)), real.type)


def vocabularies(path):
    seen = [
        text.Vocab.from_dataset(ds.MindDataset(path), ["word"], (2, None), None, ["<pad>"]).vocab()
        for ds in (theirs, ours)
    ]
    assert seen[0] == seen[1] == {"<pad>": 0, "a": 1, "b": 2, "é": 3}


def typed_rows(data):
    rows = data.create_dict_iterator(num_epochs=1, output_numpy=True)
    return [
        [(name, cell.dtype.kind == "U" or cell.dtype, cell.tolist()) for name, cell in row.items()]
        for row in rows
    ]


def casts(path):
    """A lone ``TypeCast`` converts a whole column where it can, and otherwise each cell."""

    def ragged(data):
        return data.map(lambda n: np.linspace(0, 99, n + 1), "n")

    for dtype in (mindspore.int32, mindspore.bool_, mindspore.float16, np.uint8):
        cast = transforms.TypeCast(dtype)
        for build in (
            lambda data, cast: data.map(cast, "n").map(cast, "kind").batch(4),
            lambda data, cast: data.project(["kind", "word"]).map(cast, None, "other"),
            lambda data, cast: data.batch(4).map([cast], "kind"),
            lambda data, cast: ragged(data).map(cast, "n"),
        ):
            seen = [
                typed_rows(build(ds.MindDataset(path, shuffle=False), cast))
                for ds in (theirs, ours)
            ]
            assert seen[0] == seen[1], (dtype, *seen)
    words = ours.MindDataset(path).map(transforms.TypeCast(np.int32), "word")
    for data in (words, words.batch(2)):
        with pytest.raises(RuntimeError, match="column 'word' from string to int32"):
            values(data)


def caches_tell_casts_apart(path):
    cache = ours.DatasetCache(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_RUNTIME_DIR", os.path.dirname(path))
        for dtype in (np.int8, np.float32):
            data = ours.MindDataset(path, ["n"]).map(transforms.TypeCast(dtype))
            rows = typed_rows(data.map(np.negative, cache=cache))
            assert {row[0][1] for row in rows} == {np.dtype(dtype)}


def random_transforms_are_not_cached(path):
    cache, data = ours.DatasetCache(1), ours.MindDataset(path, ["n"])
    random = transforms.RandomApply([transforms.Fill(0)])
    for below, operation in [
        (data, random),
        (data.map(random), abs),
        (data.repeat(2).map(random), abs),
    ]:
        with pytest.raises(RuntimeError, match="repeat its first draws"):
            below.map(operation, cache=cache)
    data.map(abs, cache=cache).map(random)


def text_transforms(path):
    vocabulary = text.Vocab.from_list(["a", "b", "c", "é"])
    for operations, outputs in (
        ([text.UnicodeCharTokenizer(with_offsets=True)], ["word", "starts", "ends"]),
        ([text.WhitespaceTokenizer(), text.Lookup(vocabulary), transforms.PadEnd([3], 9)], None),
        ([text.Lookup(vocabulary), transforms.Mask(transforms.Relational.EQ, 1)], None),
    ):
        seen = [
            typed_rows(ds.MindDataset(path, shuffle=False).map(operations, "word", outputs))
            for ds in (theirs, ours)
        ]
        assert seen[0] == seen[1], seen


def summary_collector(path):
    data = ours.MindDataset(path, ["n"]).map(lambda n: (np.float32([n]),) * 2, "n", ["x", "y"])
    data = data.skip(0).split([8, 2])[0].batch(2)
    network = nn.Dense(1, 1)
    model = mindspore.train.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), 0.001))
    collector = mindspore.SummaryCollector(folder := path + "-summary")
    model.train(1, data, callbacks=[collector], dataset_sink_mode=False)
    assert any(name.endswith("lineage") for name in os.listdir(folder))


def other_names_are_mindspores(path):
    for name in ("vision", "transforms", "text", "GeneratorDataset", "TFRecordDataset"):
        assert getattr(ours, name) is getattr(theirs, name)
    assert ours.ImageNetToMR is mindrecord.ImageNetToMR
    assert ours.config.ErrorSamplesMode is theirs.config.ErrorSamplesMode
    with pytest.raises(AttributeError, match="neither has"):
        ours.NoSuchDataset  # noqa: B018


def our_settings_reach_its_datasets(path):
    seen = []
    for ds, seed in ((theirs, 8), (ours, 9), (ours, 8)):
        ds.config.set_seed(seed)
        seen.append(values(generated(ds, "n", 20, shuffle=True)))
    assert seen[0] == seen[2] != seen[1]


def its_datasets_join_ours(path):
    def mind(ds):
        return ds.MindDataset(path, ["n"], shuffle=False)

    for join in (
        lambda ds: ds.zip((generated(ds, "m", 12), mind(ds))),
        lambda ds: mind(ds).zip(generated(ds, "m", 12)),
        lambda ds: mind(ds) + generated(ds, "n", 3),
        lambda ds: ds.zip((generated(ds, "m", 12), generated(ds, "n", 3))),
    ):
        seen = [(len(data), values(data, 2)) for data in map(join, (theirs, ours))]
        assert seen[0] == seen[1], seen


CHECKS = (
    initial_steps,
    pages,
    reader_errors,
    vocabularies,
    casts,
    caches_tell_casts_apart,
    random_transforms_are_not_cached,
    text_transforms,
    summary_collector,
    our_settings_reach_its_datasets,
    other_names_are_mindspores,
    its_datasets_join_ours,
)


def report(folder):
    path = write(f"{folder}/words")
    return {"scripts": {check.__name__: outcome(check, path) for check in CHECKS}}


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
