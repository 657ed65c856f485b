"""What MindSpore's own code writes once the door has a key. It prints a JSON report.

Run as ``python -m tests.mindspore_door.under_a_key FOLDER``, since the key reaches MindSpore too.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from mindspore import mindrecord

import aioloader.mindspore as ds
from aioloader.mindspore import CsvToMR, GeneratorDataset, ImageNetToMR
from tests.mindspore_door.sets import outcome

KEY, SECRET = "0123456789abcdef", "in the clear"


def rows_of(name):
    return list(ds.FileReader(f"out/{name}").get_next())


def plain_files():
    files = (path for path in Path("out").rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def mindspores_own_key_counts_at_first():
    mindrecord.set_enc_key(KEY)
    writer = ds.FileWriter("out/own")
    writer.add_schema({"s": {"type": "string"}})
    writer.write_raw_data([{"s": SECRET}])
    writer.commit()
    assert (rows_of("own"), plain_files()) == ([{"s": SECRET}], [])
    mindrecord.set_enc_key(None)


def a_cipher_of_the_users_is_left_to_mindspore():
    mindrecord.set_enc_key(KEY)
    mindrecord.set_enc_mode(lambda plain, size, output, key: output.write(b"my cipher"))
    GeneratorDataset([(np.array(SECRET),)], ["s"]).save("out/other")
    assert Path("out/other").read_bytes().startswith(b"my cipher")
    mindrecord.set_enc_mode("AES-GCM")
    mindrecord.set_enc_key(None)


def converters_encrypt():
    Path("images/cat").mkdir(parents=True)
    Path("images/cat/1.jpg").write_text(SECRET)
    Path("classes.txt").write_text("cat 0\n")
    ds.set_enc_key(KEY)
    ImageNetToMR("classes.txt", "images", "out/images").transform()
    assert [row["image"] for row in rows_of("images")] == [SECRET.encode()]
    assert plain_files() == []


def tables_are_converted_encrypted():
    Path("table.csv").write_text(f"n,x,s,yes\n1,0.5,{SECRET},True\n2,1.5,b,False\n")
    CsvToMR("table.csv", "out/table").transform()
    assert rows_of("table") == [
        {"n": 1, "x": 0.5, "s": SECRET, "yes": 1},
        {"n": 2, "x": 1.5, "s": "b", "yes": 0},
    ]
    assert plain_files() == []


def a_failed_conversion_leaves_no_plain_text():
    def failing():
        yield from [{"file_name": "1.jpg", "label": 0, "image": SECRET.encode()}] * 300
        raise OSError("The disk has gone.")

    converter = ImageNetToMR("classes.txt", "images", "out/failed")
    converter._get_imagenet_as_dict = failing
    with pytest.raises(OSError, match="has gone"):
        converter.transform()
    assert plain_files() == []


def its_datasets_save_and_are_cached_encrypted():
    dataset = GeneratorDataset([(np.array(SECRET),)], ["s"])
    dataset.save("out/generated")
    assert rows_of("generated") == [{"s": SECRET}]
    joined = ds.MindDataset("out/images", ["label"]).zip(dataset)
    assert len(list(joined.map(lambda s: s, "s", cache=ds.DatasetCache(1)))) == 1
    assert plain_files() == []


def a_failed_save_leaves_no_plain_text():
    def failing():
        yield from [(np.array(SECRET),)] * 300
        raise OSError("The disk has gone.")

    with pytest.raises(RuntimeError, match="has gone"):
        GeneratorDataset(failing, ["s"]).take(400).save("out/cut")
    assert plain_files() == []


def a_save_holds_the_same_rows_with_and_without_a_key():
    cells = [np.arange(6, dtype=kind).reshape(2, 3) for kind in ("u1", "i8", "f4")]
    cells += [
        np.arange(3, dtype="u1"),
        np.array(True),
        np.array(1.5),
        np.array("a"),
        np.array(b"b"),
    ]
    saved = []
    for key in (None, KEY):
        ds.set_enc_key(key)
        GeneratorDataset([cells] * 2, list("abcdefgh")).save(file_name=f"out/kinds-{key}")
        rows = ds.MindDataset(f"out/kinds-{key}").create_dict_iterator(output_numpy=True)
        saved.append([{name: repr(cell) for name, cell in row.items()} for row in rows])
    assert saved[0] == saved[1]


def a_cleared_key_gives_plain_text():
    ds.set_enc_key(None)
    ImageNetToMR("classes.txt", "images", "out/plain").transform()
    assert plain_files() == [Path("out/plain")]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.mkdir("out")
    os.environ["XDG_RUNTIME_DIR"] = os.path.abspath("out")
    checks = (
        mindspores_own_key_counts_at_first,
        a_cipher_of_the_users_is_left_to_mindspore,
        converters_encrypt,
        tables_are_converted_encrypted,
        a_failed_conversion_leaves_no_plain_text,
        its_datasets_save_and_are_cached_encrypted,
        a_failed_save_leaves_no_plain_text,
        a_save_holds_the_same_rows_with_and_without_a_key,
        a_cleared_key_gives_plain_text,
    )
    print(json.dumps({check.__name__: outcome(check) for check in checks}))
