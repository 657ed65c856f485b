import datetime
import decimal
import json
import math
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._formats.mindrecord import SetWriter
from tests.cli.sets import write_jsonl, write_set, write_tar


def schema(run):
    return json.loads(run("inspect", "--json", "out.mindrecord").out)["schema"]


def test_the_schema_fits_the_last_row_too(run, converted):
    rows = [{"x": 1, "v": [1, 2], "tags": []}] * 2000
    columns, notes = converted(
        write_jsonl("a.jsonl", [*rows, {"x": 0.5, "v": [0.5], "tags": ["é"], "late": "z"}])
    )
    assert schema(run) == {"late": "string", "tags": "string", "v": "float64[-1]", "x": "float64"}
    assert columns["x"][-2:] == [1, 0.5]
    assert [v.tolist() for v in columns["v"][-2:]] == [[1, 2], [0.5]]
    assert (columns["tags"][-2:], columns["late"][-2:]) == (["[]", '["é"]'], ["", "z"])
    assert "'late' has no value in 2,000 rows" in notes


def test_each_value_that_mindrecord_lacks_is_stored_in_a_stated_way(run, converted):
    table = {
        "flag": [True, False],
        "gap": [1, None],
        "day": [datetime.date(2024, 1, 2)] * 2,
        "price": [decimal.Decimal("1.10")] * 2,
        "nested": [{"b": b"hi", "v": [1, 2]}] * 2,
        "v": pa.array([[1.0], None], pa.list_(pa.float32())),
        "small": pa.array([1, 2], pa.uint8()),
        "single": pa.array([1, 2], pa.float32()),
    }
    pq.write_table(pa.table(table), "a.parquet")
    columns, notes = converted("a.parquet")
    assert [schema(run)[name] for name in ("small", "single", "v")] == [
        *("int32", "float32", "float32[-1]")
    ]
    assert columns["flag"] == [1, 0]
    assert math.isnan(columns["gap"][1])
    assert (columns["day"][0], columns["price"][0]) == ("2024-01-02", "1.10")
    assert json.loads(columns["nested"][0]) == {"b": "aGk=", "v": [1, 2]}
    assert columns["v"][1].shape == (0,)
    assert all(f"Column {name!r}" in notes for name in list(table)[:6])


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (1, "1", "but a number in the rows before"),
        (0.5, 2**53 + 1, "would be rounded"),
        (None, 2**53 + 1, "would be rounded"),
        ([1], [0.5, 2**53 + 1], "would be rounded"),
        (1, 2**64, "beyond 64-bit"),
        ([1], [2**63, -1], "beyond 64-bit"),
        ([[1]], [[1, 2], [3, 4]], "one axis only"),
        ("a", "\ud800", "cannot hold"),
    ],
)
def test_a_value_that_would_change_is_named_and_nothing_is_written(run, first, second, words):
    write_jsonl("a.jsonl", [{"x": first}, {"x": second}])
    error = run("convert", "a.jsonl", "out.mindrecord").err.splitlines()[-1]
    assert words in error
    assert "line 2 of" in error
    assert os.listdir() == ["a.jsonl"]


def test_forbidden_names_are_mapped_and_valid_ones_kept(converted):
    row = {"a b": 1, "a_b": 2, "Größe (m²)": 3, "名": 4, "a.b": 5}
    columns, notes = converted(write_jsonl("a.jsonl", [row]))
    assert columns == {"a_b_2": [1], "a_b": [2], "Gro_e_m2": [3], "column_4": [4], "a_b_3": [5]}
    assert "Column 'a b' is written as 'a_b_2'" in notes


def test_a_structured_array_gives_a_column_for_each_field(converted):
    np.save("a.npy", np.array([(1, [2, 3], "hi")], [("a", "u1"), ("b", "?", 2), ("c", "U2")]))
    columns, _ = converted("a.npy")
    assert (columns["a"], columns["b"][0].tolist(), columns["c"]) == ([1], [1, 1], ["hi"])


def test_shards_read_back_in_the_order_of_the_input(run):
    assert run("convert", *write_set("jsonl"), "out.mindrecord", "--shards", 5).status == 0
    data = al.read_mindrecord("out.mindrecord3")
    assert [data[index]["id"] for index in range(len(data))] == list(range(12))


def test_nothing_is_overwritten_unasked_and_an_input_never(run):
    first, second = write_set("jsonl")
    Path("out").write_text("mine")
    assert "--overwrite" in run("convert", first, "out").error
    assert Path("out").read_text() == "mine"
    assert "last argument" in run("convert", first, second, "--overwrite").error
    assert run("convert", first, "out", "--overwrite").status == 0
    assert "one of the inputs" in run("convert", "out", "./out", "--overwrite").error


def test_an_image_is_never_overwritten_but_an_earlier_output_beside_it_is(run):
    Path("pets/cat").mkdir(parents=True)
    Path("pets/cat/1.jpg").write_text("mine")
    assert "one of the inputs" in run("convert", "pets", "pets/cat/1.jpg", "--overwrite").error
    assert Path("pets/cat/1.jpg").read_text() == "mine"
    for _ in range(2):
        assert run("convert", "pets", "pets/cat/out", "--overwrite").status == 0


def test_memory_does_not_grow_with_the_input(run, monkeypatch):
    monkeypatch.setattr("aioloader._cli.rows._RUN_BYTES", 1 << 20)
    write_tar("a.tar", {f"{n}.bin": bytes(256 << 10) for n in range(256)})
    tracemalloc.start()
    try:
        assert run("convert", "a.tar", "out.mindrecord").status == 0
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def test_images_are_labelled_by_their_folder(run, converted):
    for name in ["dog/1.JPG", "cat/deep/2.png", "cat/._2.png", "cat/Thumbs.db", "cover.jpg"]:
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_text(name)
    Path("pets/dog/loop").symlink_to("..")
    columns, notes = converted("pets/")
    assert list(columns) == ["class_name", "file_name", "image", "label"]
    assert sorted(zip(*columns.values(), strict=True)) == [
        ("cat", "cat/deep/2.png", b"cat/deep/2.png", 0),
        ("dog", "dog/1.JPG", b"dog/1.JPG", 1),
    ]
    assert "Classes, from label 0: 'cat', 'dog'" in notes
    assert "Left out 2 files" in notes
    assert "no images by class" in run("convert", "pets/dog/../cat/deep", "other").error


def test_images_are_written_in_one_random_order(converted):
    names = [f"{label}/{number}.jpg" for label in range(4) for number in range(25)]
    for name in names:
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_text(name)
    columns, _ = converted("pets")
    assert sorted(columns["file_name"]) == sorted(names)
    assert columns["label"] == [int(image[:1]) for image in columns["image"]]
    assert all(len(set(columns["label"][at : at + 25])) == 4 for at in range(0, 100, 25))
    assert converted("pets")[0] == columns


def test_a_split_is_converted_under_the_classes_of_the_others(run, converted):
    for name in ["train/bird", "train/cat", "val/cat"]:
        Path(name).mkdir(parents=True)
        Path(name, "1.jpg").write_text(name)
    assert "(--classes) for both" in run("convert", "val", "out").error
    assert converted("val", "--classes", "bird,cat")[0]["label"] == [1]


@pytest.mark.parametrize("input", ["secret.mindrecord", "all.aiomanifest"])
def test_an_encrypted_set_stays_encrypted_unless_it_is_asked_for(run, monkeypatch, input):
    key, row = "0123456789abcdef", {"note": "a diagnosis"}
    writer = SetWriter.create("secret.mindrecord", key=key.encode())
    writer.write(row)
    writer.commit()
    monkeypatch.setenv("AIOLOADER_KEY", key)
    assert run("index", "secret.mindrecord", "--manifest", "all.aiomanifest").status == 0
    assert "--decrypt" in run("convert", input, "copy", "--shards", 2).error
    assert "is encrypted" in run("convert", input, "copy").err
    assert not [path for path in Path().iterdir() if b"diagnosis" in path.read_bytes()]
    assert list(al.read_mindrecord("copy", key=key)) == [row]
    assert run("convert", input, "plain", "--decrypt").status == 0
    assert "not encrypted" in run("convert", "plain", "again").err
    assert list(al.read_mindrecord("again")) == [row]


def test_spare_shards_of_a_replaced_set_are_pointed_out(run):
    name = write_jsonl("a.jsonl", [{"id": n} for n in range(6)])
    assert not run("convert", name, "out", "--shards", 3).err
    assert "out2 is not part" in run("convert", name, "out", "--shards", 2, "--overwrite").err
