import json
import os

import numpy as np
import pytest

import aioloader.mindspore as ds
from tests.mindspore_door.sets import SCHEMA, ids, write, write_ids
from tests.support.mindrecord import assert_cell, expected, set_path
from tests.support.mindrecord import plain as exact


def row(number, **changes):
    return {"id": number, "label": 0, "seq": np.array([1], np.int32), **changes}


def rows_of(path):
    return list(ds.FileReader(path).get_next())


def test_the_reader_gives_python_values_in_order():
    about = expected("all_types")
    reader = ds.FileReader(set_path("all_types"))
    assert (reader.len(), reader.schema()) == (about["num_rows"], about["schema"])
    rows = [next(reader.get_next()), *reader.get_next()]
    for values, cells in zip(rows, about["rows"], strict=True):
        for name, cell in cells.items():
            assert_cell(values[name], cell)
    assert next(ds.FileReader([set_path("all_types")], columns=["id"]).get_next()) == {"id": 0}


def test_one_call_keeps_its_order_and_small_calls_fill_every_shard(tmp_path):
    path = write_ids(tmp_path / "set", 7, shards=3)
    assert [sample["id"] for sample in rows_of(path)] == list(range(7))
    writer = ds.FileWriter.open_for_append(path)
    for number in range(3):
        writer.write_raw_data([row(number)])
    assert len(rows_of(path)) == 7
    writer.commit()
    assert [ds.FileReader([f"{tmp_path}/set{n}"]).len() for n in range(3)] == [4, 3, 3]


def test_a_misfit_names_its_row_and_field_and_adds_nothing(tmp_path):
    writer = ds.FileWriter(str(tmp_path / "set"))
    writer.add_schema(SCHEMA)
    with pytest.raises(ValueError, match="Row 1 of raw_data: Field 'label'"):
        writer.write_raw_data([row(0), row(1, label="x")])
    writer.write_raw_data([row(2, seq=np.array([[1, 2], [3, 4]], np.int32))])
    writer.commit()
    assert ids(ds.MindDataset(str(tmp_path / "set")), "seq") == [[1, 2, 3, 4]]
    with pytest.raises(RuntimeError, match="open_for_append"):
        writer.write_raw_data([row(3)])


def test_only_indexed_fields_can_be_classes(tmp_path):
    path = str(tmp_path / "set")
    writer = ds.FileWriter(path)
    writer.add_schema(SCHEMA, "about")
    with pytest.raises(ValueError, match="'seq'"):
        writer.add_index(["seq"])
    writer.add_index(["id"])
    writer.write_raw_data([row(5)])
    with pytest.raises(RuntimeError, match="before its first"):
        writer.set_page_size(1 << 20)
    writer.commit()
    assert ids(ds.MindDataset(path, sampler=ds.PKSampler(2, class_column="id"))) == [5, 5]
    with pytest.raises(RuntimeError, match="index fields"):
        ids(ds.MindDataset(path, sampler=ds.PKSampler(2)))


def test_nothing_is_overwritten_unless_asked(tmp_path, plain):
    path = write_ids(tmp_path / "set", 2)
    writer = ds.FileWriter(path)
    writer.add_schema(SCHEMA)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        writer.write_raw_data([row(0)])
    with pytest.raises(FileExistsError, match="choose another name") as caught:
        plain.save(path)
    assert isinstance(caught.value, RuntimeError)
    assert len(rows_of(path)) == 2


def test_an_encrypted_set_is_written_extended_and_read(tmp_path):
    ds.set_enc_key("0123456789abcdef")
    path = write(tmp_path / "set", {"s": {"type": "string"}}, [{"s": "in the clear"}])
    writer = ds.FileWriter.open_for_append(path)
    writer.write_raw_data([{"s": "more"}])
    writer.commit()
    assert rows_of(path) == [{"s": "in the clear"}, {"s": "more"}]
    assert not any(b"in the clear" in file.read_bytes() for file in tmp_path.glob("set*"))


def test_save_never_writes_an_encrypted_sets_rows_in_plain_text(tmp_path):
    ds.set_enc_key("0123456789abcdef")
    path = write(tmp_path / "set", {"s": {"type": "string"}}, [{"s": "in the clear"}])
    dataset, copy = ds.MindDataset(path).repeat(2), str(tmp_path / "copy")
    ds.set_enc_key(None)
    with pytest.raises(RuntimeError, match=r"plain text\. Call set_enc_key"):
        dataset.save(copy)
    ds.set_enc_key("another key: 16.")
    dataset.save(copy)
    assert rows_of(copy) == [{"s": "in the clear"}] * 2
    assert not any(b"in the clear" in file.read_bytes() for file in tmp_path.glob("copy*"))


@pytest.mark.parametrize("name", ["all_types", "empties"])
def test_save_keeps_every_value(tmp_path, name):
    ds.MindDataset(set_path(name), shuffle=False).save(str(tmp_path / "copy"))
    assert exact(rows_of(str(tmp_path / "copy"))) == exact(rows_of(set_path(name)))


def test_save_widens_types_that_the_format_lacks(tmp_path, plain):
    dataset = plain.map(lambda n: (n > 4, np.ones((2, 3), np.float16)), "id", ["flag", "half"])
    dataset.project(["flag", "half"]).save(str(tmp_path / "set"), 2)
    reader = ds.FileReader(str(tmp_path / "set1"))
    assert reader.schema() == {
        "flag": {"type": "int32"},
        "half": {"type": "float32", "shape": [-1, 3]},
    }
    assert sum(sample["flag"] for sample in reader.get_next()) == 5


def test_a_failed_save_leaves_nothing(tmp_path, plain):
    (tmp_path / "out").mkdir()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        plain.skip(0).map(lambda n: 1 // int(n - 5)).save(str(tmp_path / "out" / "set"))
    with pytest.raises(RuntimeError, match="endless"):
        plain.repeat().save(str(tmp_path / "out" / "set"))
    assert os.listdir(tmp_path / "out") == []


def test_an_extra_field_is_left_out_with_one_warning(tmp_path):
    writer = ds.FileWriter(str(tmp_path / "set"))
    writer.add_schema(SCHEMA)
    with pytest.warns(UserWarning, match=r"fields \['name'\]") as caught:
        writer.write_raw_data([row(0, name="a"), row(1, name="b")])
    assert [warning.filename for warning in caught] == [__file__]
    writer.write_raw_data([row(2, name="c")])
    with pytest.raises(ValueError, match="label"):
        writer.write_raw_data([{"id": 3, "lable": 0, "seq": np.array([1], np.int32)}])
    writer.commit()
    assert [sorted(sample) for sample in rows_of(str(tmp_path / "set"))] == [sorted(SCHEMA)] * 3


@pytest.mark.parametrize("reader", [ds.FileReader, ds.MindPage])
def test_readers_raise_mindspores_errors_which_are_the_built_in_ones_too(reader, ten, tmp_path):
    for arguments, kinds in [
        ((str(tmp_path / "absent"),), (RuntimeError, ValueError)),
        ((str(tmp_path),), (RuntimeError, ValueError)),
        ((3,), (ds.ParamValueError, TypeError)),
        (([ten, "a;b"],), (ds.ParamValueError, ValueError)),
        ((ten, 0), (ds.ParamValueError, ValueError)),
    ]:
        with pytest.raises(kinds[0]) as caught:
            reader(*arguments)
        assert isinstance(caught.value, kinds[1])
    with pytest.raises(ds.ParamTypeError, match="columns"):
        ds.FileReader(ten, columns="id")


def test_pages_hold_the_rows_of_one_category_across_shards(ten):
    pages = ds.MindPage(ten)
    assert sorted(pages.candidate_fields) == ["id", "label"]
    with pytest.raises(RuntimeError, match="Set category_field"):
        pages.read_category_info()
    with pytest.raises(ds.MRMDefineCategoryError, match="'seq'"):
        pages.category_field = "seq"
    pages.category_field = "label"
    categories = json.loads(pages.read_category_info())["categories"]
    assert [tuple(each.values()) for each in categories] == [(3, 0, "1"), (3, 1, "10"), (4, 2, "2")]
    assert [sample["id"] for sample in pages.read_at_page_by_id(2, 0, 3)] == [0, 3, 6]
    assert exact(pages.read_at_page_by_name("2", 1, 3)) == exact(rows_of(ten)[9:])
    for name, page, message in (("2", 2, "no page 2"), ("7", 0, "No row has '7'")):
        with pytest.raises(RuntimeError, match=message):
            pages.read_at_page_by_name(name, page, 3)
    with pytest.raises(ds.ParamValueError, match="num_row"):
        pages.read_at_page_by_id(0, 0, 0)


@pytest.mark.parametrize("set_mode", [ds.set_enc_mode, ds.set_dec_mode])
def test_only_the_default_cipher_can_be_named(set_mode):
    set_mode("AES-GCM")
    with pytest.raises(ValueError, match="SM4-CBC"):
        set_mode("SM4-CBC")
    with pytest.raises(NotImplementedError, match="custom ciphers"):
        set_mode(lambda *_: None)
