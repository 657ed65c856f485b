"""Encrypted sets open with their key alone, and no plain byte reaches the disk."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from aioloader._base.errors import DataError
from aioloader._formats.mindrecord import SetWriter, encryption, rebuild_index
from tests.support.mindrecord import open_source, read_all, set_path

KEY = b"0123456789abcdef"


def test_a_missing_a_wrong_and_a_malformed_key_are_told_apart():
    path = set_path("encrypted")
    with pytest.raises(DataError, match=r"encrypted\.mindrecord is encrypted, and no key.*key="):
        open_source(path)
    with pytest.raises(DataError, match=r"encrypted\.mindrecord.*the key is wrong"):
        open_source(path, key=KEY[::-1])
    with pytest.raises(ValueError, match="16, 24 or 32 bytes"):
        open_source(path, key=b"short")


def test_a_key_does_not_stop_plain_files_from_opening():
    assert len(read_all(set_path("indexed"), key=KEY)) == 12


def test_the_missing_extra_is_named(monkeypatch):
    def absent(name):
        raise ModuleNotFoundError(name=name)

    monkeypatch.setattr(sys.modules["aioloader._base.libraries"].importlib, "import_module", absent)
    with pytest.raises(ModuleNotFoundError, match=r"\[crypto\]"):
        open_source(set_path("encrypted"), key=KEY)


@pytest.mark.parametrize("place", [10, 35, 50, 51, 1000, 40_000, -20, -1, None])
def test_a_changed_byte_or_a_cut_is_noticed_at_open(place, tmp_path):
    path = Path(set_path("encrypted", tmp_path))
    data = bytearray(path.read_bytes())
    if place is None:
        del data[-100:]
    else:
        data[place] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"encrypted\.mindrecord"):
        open_source(path, key=KEY)


@pytest.mark.parametrize("key", [KEY, KEY + KEY[:8], KEY * 2])
def test_nothing_plain_is_on_disk_at_any_time(key, tmp_path, monkeypatch):
    monkeypatch.setattr(encryption, "PIECE_BYTES", encryption.CHUNK_BYTES)
    samples = [{"data": b"a secret" * 9001, "kind": f"a secret {row}"} for row in range(40)]

    def assert_hidden():
        files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        assert sum(map(len, files)) > 1 << 20
        assert not any(b"a secret" in data or b"SQLite" in data for data in files)

    def write(writer, rows):
        for sample in rows:
            writer.write(sample)
        writer.flush()
        assert_hidden()
        writer.commit()

    path = tmp_path / "set"
    write(SetWriter.create(path, header_size=1 << 14, page_size=1 << 20, key=key), samples[:20])
    write(SetWriter.append(path, key=key), samples[20:])
    rebuild_index(path, key=key)
    source = pickle.loads(pickle.dumps(open_source(path, key=key)))
    assert source.read_rows(np.arange(40)) == samples
    assert_hidden()
