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
from aioloader.mindspore import GeneratorDataset, ImageNetToMR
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


def converters_encrypt():
    Path("images/cat").mkdir(parents=True)
    Path("images/cat/1.jpg").write_text(SECRET)
    Path("classes.txt").write_text("cat 0\n")
    ds.set_enc_key(KEY)
    ImageNetToMR("classes.txt", "images", "out/images").transform()
    assert [row["image"] for row in rows_of("images")] == [SECRET.encode()]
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
        converters_encrypt,
        a_failed_conversion_leaves_no_plain_text,
        its_datasets_save_and_are_cached_encrypted,
        a_cleared_key_gives_plain_text,
    )
    print(json.dumps({check.__name__: outcome(check) for check in checks}))
