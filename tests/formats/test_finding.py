import gzip
import re
import subprocess
import sys

import numpy as np
import pytest

import aioloader as al
from tests.cli.sets import FORMATS, write_jsonl, write_set
from tests.support.stores import Bucket, no_cloud  # noqa: F401

LITTER = ["_SUCCESS", "README.md", ".part-0.crc", ".DS_Store", "_temporary/0/set-9.{}"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_reads_as_its_data_files(tmp_path, monkeypatch, caplog, format):
    monkeypatch.chdir(tmp_path)
    names, read = write_set(format), getattr(al, f"read_{format}")
    for name in LITTER:
        path = tmp_path / name.format(format)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("-")
    assert repr(list(read(tmp_path))) == repr(list(read(names)))
    assert not caplog.records


def write_rows(folder, names):
    """Write two rows, which hold their file's name, to each of these files."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        lines = f'{{"name": "{name}"}}\n'.encode() * 2
        (folder / name).write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)
    return folder


def read_by_each_pattern(folder, why):
    """Return the files that each pattern in a folder's refusal reads."""
    with pytest.raises(ValueError, match=why) as caught:
        len(al.read_jsonl(folder))
    patterns = re.findall(r"'(/[^']+)'", str(caught.value))
    return [sorted({row["name"] for row in al.read_jsonl(pattern)}) for pattern in patterns]


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ("train-00000-of-00002.jsonl train-00001-of-00002.jsonl", "test-00000-of-00001.jsonl"),
        ("Train/a.jsonl Train/deep/b.jsonl.gz", "Valid/a.jsonl"),
        ("de/c4-train.0.jsonl en/c4-train.0.jsonl", "en/c4-validation.0.jsonl"),
        ("train_data/trainset.jsonl", "train_data/testset.jsonl"),
        ("split=dev/0.jsonl", "split=test/0.jsonl"),
        ("train.json", "val.json"),
        ("KDDTrain.jsonl", "KDDTest.jsonl"),
        ("dev_notes-train.jsonl", "dev_notes-test.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl other.jsonl"),
    ],
)
def test_a_folder_of_several_splits_is_refused_with_a_pattern_for_one(tmp_path, wanted, others):
    folder = write_rows(tmp_path / "run[1]", [*wanted.split(), *others.split()])
    assert read_by_each_pattern(folder, "several splits") == [wanted.split()]


@pytest.mark.parametrize(
    "names",
    ["train-0.jsonl train-1.jsonl", "latest.jsonl train.jsonl", "train/a.jsonl train/test.jsonl"],
)
def test_one_split_is_no_reason_to_refuse(tmp_path, names):
    assert len(al.read_jsonl(write_rows(tmp_path / "test", names.split()))) == 4


def test_a_shard_beside_its_compressed_copy_is_refused(tmp_path):
    write_rows(tmp_path, ["0.jsonl", "0.jsonl.gz", "1.jsonl.gz"])
    assert read_by_each_pattern(tmp_path, "read twice") == [["0.jsonl.gz", "1.jsonl.gz"]]


def test_shards_of_one_name_in_two_folders_are_no_copies(tmp_path):
    write_rows(tmp_path, ["a/0.jsonl", "b/0.jsonl.gz"])
    assert len(al.read_jsonl(tmp_path)) == len(al.read_jsonl([tmp_path / "a", tmp_path / "b"])) == 4


@pytest.mark.parametrize(
    "other", ["b.json.gz", "b.json", "b_meta.json", "b.txt", "b", "b.jsonl.1", "a.jsonl.1"]
)
def test_data_with_another_suffix_is_refused_with_a_pattern_for_each_way(tmp_path, other):
    write_rows(tmp_path, ["a.jsonl", other])
    assert read_by_each_pattern(tmp_path, "would leave out") == [["a.jsonl"], ["a.jsonl", other]]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_notices_a_shard_that_lost_its_suffix(tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    (tmp_path / write_set(format)[-1]).rename("part-7")
    with pytest.raises(ValueError, match="would leave out, such as 'part-7'"):
        len(getattr(al, f"read_{format}")(tmp_path))


def test_data_of_another_format_is_refused_unless_it_goes_with_a_shard(tmp_path):
    write_rows(tmp_path, ["a.jsonl", "a.parquet"])
    assert len(al.read_jsonl(tmp_path)) == 2
    write_rows(tmp_path, ["b.parquet"])
    assert read_by_each_pattern(tmp_path, "b.parquet") == [["a.jsonl"]]


@pytest.mark.parametrize("shard", ["a.jsonl", "a.json.gz"])
def test_what_describes_the_data_is_no_data(tmp_path, shard):
    write_rows(tmp_path, [shard])
    others = {"dataset_info.json": '{"rows": 2}', "make.py": "{}", "1.jpg": "{"}
    if shard == "a.jsonl":
        others |= {"run.json": '{\n "a": 1\n}', "labels.csv": "a,b", "run.log": "[09:00] Done"}
        others |= {f"a.jsonl.{end}": "12" for end in ("dvc", "sig", "md5sum", "idx.npy")}
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    assert list(al.read_jsonl(tmp_path, stream=True)) == [{"name": shard}] * 2


@pytest.mark.usefixtures("no_cloud")
def test_a_folder_in_a_bucket_is_refused_as_one_on_a_disk_is(server):
    bucket = Bucket(server)
    for name in ["one/a.jsonl", "one/b.json", "two/train.jsonl", "two/test.jsonl"]:
        bucket.put(name, b"{}\n{}\n")
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy-secret"}
    for folder, pattern in {"one": "*{.json,.jsonl}", "two": "train*.jsonl"}.items():
        with pytest.raises(ValueError, match=re.escape(f"'s3://b/{folder}/{pattern}'")):
            len(al.read_jsonl(f"s3://b/{folder}", storage_options=keys))


def test_files_with_no_suffix_are_data_if_no_other_has_one(tmp_path):
    write_jsonl(tmp_path / "000000_0", [{"id": 0}])
    (tmp_path / "_SUCCESS").touch()
    assert list(al.read_jsonl(tmp_path)) == list(al.read_jsonl(tmp_path / "*")) == [{"id": 0}]


def test_a_pattern_drops_markers_but_not_data_that_starts_with_an_underscore(tmp_path):
    np.save(tmp_path / "_a.npy", [1])
    (tmp_path / "_SUCCESS").touch()
    assert list(al.read_npy(tmp_path / "*")) == [1]
    with pytest.raises(ValueError, match="_SUCCESS is a marker"):
        len(al.read_npy(tmp_path / "_S*"))


def test_a_folder_with_no_data_says_so(tmp_path):
    (tmp_path / "README.md").touch()
    with pytest.raises(FileNotFoundError, match="no data file"):
        len(al.read_tar(tmp_path))


def test_control_characters_in_a_file_s_name_are_escaped(tmp_path):
    (tmp_path / "\x1b[2J.jsonl").write_text("oops")
    with pytest.raises(al.DataError) as caught, al.DataLoader(al.read_jsonl(tmp_path)) as loader:
        list(loader)
    said = " ".join([str(caught.value), *caught.value.__notes__])
    assert r"\x1b[2J.jsonl" in said
    assert "\x1b" not in said


def test_a_program_that_uses_one_format_knows_the_others_files(tmp_path):
    (tmp_path / "0.jsonl").write_text("{}")
    (tmp_path / "1.parquet").write_text("-")
    code = "import sys, aioloader; len(aioloader.read_jsonl(sys.argv[1]))"
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "such as '1.parquet' beside '0.jsonl'" in done.stderr


def test_a_program_with_asyncio_imports_nothing_to_make_a_dataset():
    code = """if True:
        import asyncio, sys, aioloader as al
        before = set(sys.modules)
        al.read_parquet("a.parquet"), al.read_jsonl("a.jsonl", stream=True), al.read_tokens("a.bin")
        print(*set(sys.modules) - before)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
