import gzip
import logging

import numpy as np
import pytest

import aioloader as al
from tests.cli.sets import FORMATS, write_jsonl, write_set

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


def test_a_folder_s_other_files_are_left_out_on_record(tmp_path, caplog):
    (tmp_path / "run[1]" / "deep").mkdir(parents=True)
    (tmp_path / "run[1]" / "deep" / "b.jsonl.gz").write_bytes(gzip.compress(b'{"id": 1}'))
    write_jsonl(tmp_path / "run[1]" / "a.jsonl", [{"id": 0}])
    write_jsonl(tmp_path / "run[1]" / "c.part", [{"id": 2}])
    with caplog.at_level(logging.WARNING, "aioloader"):
        assert list(al.read_jsonl(tmp_path / "run[1]", stream=True)) == [{"id": 0}, {"id": 1}]
    assert "1 file(s), such as c.part, are left out" in caplog.text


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
