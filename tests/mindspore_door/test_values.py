import hashlib
import os
import shutil

import numpy as np
import pytest

import aioloader.mindspore as ds
from aioloader._base.errors import DataError
from tests.mindspore_door.sets import first, ids, write, write_ids
from tests.support.mindrecord import assert_cell, expected, expected_sets, set_path


@pytest.mark.parametrize("name", [n for n, s in expected_sets().items() if "rows" in s])
def test_values_have_mindspores_dtypes_and_shapes(name, tmp_path):
    about = expected(name)
    ds.set_enc_key(about.get("key"))
    dataset = ds.MindDataset(set_path(name, tmp_path if about["gzip"] else None), shuffle=False)
    assert dataset.get_col_names() == about["columns"]
    for row, cells in zip(
        dataset.create_dict_iterator(output_numpy=True), about["rows"], strict=True
    ):
        for column, cell in cells.items():
            value = row[column]
            assert (type(value), list(value.shape)) == (np.ndarray, cell["shape"])
            if cell["dtype"] == "bytes":
                assert value.dtype == f"S{max(1, cell['length'])}"
                assert (
                    hashlib.sha256(value.tobytes()[: cell["length"]]).hexdigest() == cell["sha256"]
                )
            elif cell["dtype"] == "string":
                assert value.item() == cell["value"].rstrip("\0")
            else:
                assert_cell(value, cell)


def test_a_batch_of_text_is_as_wide_as_its_longest(tmp_path):
    rows = [{"b": b"x" * n + b"\0", "s": "é" * n} for n in range(1, 5)]
    path = write(tmp_path / "text", {"b": {"type": "bytes"}, "s": {"type": "string"}}, rows)
    for dataset in (d := ds.MindDataset(path, shuffle=False), d.skip(0)):
        batch = first(dataset.batch(2))
        assert (batch["b"].dtype, batch["b"].shape, batch["b"].tobytes()) == (
            "S3",
            (2, 1),
            b"x\0\0xx\0",
        )
        assert (batch["s"].dtype, batch["s"].tolist()) == ("U2", ["é", "éé"])


def test_a_pad_is_converted_to_its_columns_types(ten):
    pad = {"id": "7", "seq": np.array([7, 8], np.int64), "unused": None}
    dataset = ds.MindDataset(ten, ["seq", "id"], shuffle=False, padded_sample=pad, num_padded=1)
    seq, number = dataset[10]
    assert (seq.dtype, seq.tolist(), number.dtype, number) == ("int32", [7, 8], "int32", 7)


@pytest.mark.parametrize("value", [0.5, 2**40, [1, 2], "x", None])
def test_a_pad_that_does_not_fit_names_its_column(ten, value):
    with pytest.raises(RuntimeError, match="column 'id'"):
        ids(ds.MindDataset(ten, ["id"], padded_sample={"id": value}, num_padded=1))


def test_each_bad_path_has_its_own_error(tmp_path):
    path = write_ids(tmp_path / "set", 6, shards=2)
    with pytest.raises(TypeError, match="str or list"):
        ds.MindDataset(tmp_path / "set0")
    for name, problem in [("absent", "does not exist"), ("disk", "folder"), ("a*", "may not")]:
        with pytest.raises(ValueError, match=problem):
            ds.MindDataset(str(tmp_path / name))
    shutil.copy(path, tmp_path / "renamed")
    with pytest.raises(RuntimeError, match=r"renamed\.db is missing"):
        ds.MindDataset(str(tmp_path / "renamed"))
    os.truncate(tmp_path / "set1", 20_000)
    with pytest.raises(RuntimeError, match="set1") as caught:
        ids(ds.MindDataset(path))
    assert isinstance(caught.value, DataError)
    os.remove(tmp_path / "set1")
    with pytest.raises(RuntimeError, match="'set1' is missing"):
        len(ds.MindDataset(path))


def test_a_key_is_needed_exactly_for_encrypted_sets(ten):
    with pytest.raises(RuntimeError, match="is encrypted, and no key is set"):
        ds.MindDataset(set_path("encrypted"))
    ds.set_enc_key("the wrong key 16")
    with pytest.raises(RuntimeError, match="key"):
        ids(ds.MindDataset(set_path("encrypted")))
    with pytest.raises(RuntimeError, match="is not encrypted"):
        ds.MindDataset(ten)
    with pytest.raises(ValueError, match="16, 24 or 32"):
        ds.set_enc_key("short")


def test_a_new_iterator_sees_rewritten_files(tmp_path):
    dataset = ds.MindDataset(write_ids(tmp_path / "set", 3), shuffle=False).filter(lambda *_: True)
    assert (ids(dataset), len(dataset)) == ([0, 1, 2], 3)
    write_ids(tmp_path / "set", 2, first=5)
    assert (ids(dataset), len(dataset)) == ([5, 6], 2)
