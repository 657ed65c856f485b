"""Files that are cut short or wrongly named are reported, never read as something else."""

import io
import tarfile

import pytest

import aioloader as al
from tests.promises.kit import local


def read_all(data):
    with local(data, None) as loader:
        return list(loader)


def write_set(path):
    with al.MindRecordWriter(path, {"id": {"type": "int32"}}, shards=2) as writer:
        for at in range(4):
            writer.write({"id": at})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "cut",
    [2048 + 100, 2048 + 512 + 100, 2048 + 1024, 2048],
    ids=["in a header", "in a member", "within a sample", "between samples"],
)
def test_a_cut_tar_does_not_read_as_a_shorter_one(tmp_path, stream, cut):
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in ("a.bin", "a.txt", "b.bin", "b.txt"):
            member = tarfile.TarInfo(name)
            member.size = 512
            archive.addfile(member, io.BytesIO(b"x" * 512))
    (tmp_path / "whole.tar").write_bytes(whole.getvalue())
    (tmp_path / "cut.tar").write_bytes(whole.getvalue()[:cut])
    assert len(read_all(al.read_tar(tmp_path / "whole.tar", stream=stream))) == 2
    with pytest.raises(al.DataError, match=r"cut\.tar"):
        read_all(al.read_tar(tmp_path / "cut.tar", stream=stream))


def test_each_kind_of_bad_path_has_its_own_message(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "other").write_text('{"id": 1}\n' * 100)
    write_set(tmp_path / "lonely")
    (tmp_path / "lonely1").unlink()
    write_set(tmp_path / "old")
    (tmp_path / "old0").rename(tmp_path / "renamed0")
    messages = set()
    for name in ("missing", "folder", "other", "lonely0", "renamed0"):
        with pytest.raises((OSError, al.DataError)) as caught:
            read_all(al.read_mindrecord(tmp_path / name))
        assert str(tmp_path / name) in str(caught.value)
        messages.add(str(caught.value).replace(str(tmp_path / name), "PATH"))
    assert len(messages) == 5
    assert any("'lonely1' is missing" in message for message in messages)
