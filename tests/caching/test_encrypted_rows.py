"""Rows of an encrypted set are cached encrypted, or not at all."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aioloader as al
import aioloader.mindspore as ds
from tests.caching.kit import entries, samples
from tests.packing.kit import rows_of
from tests.promises.kit import local
from tests.support.server import Server

KEY, SECRET = "0123456789abcdef", b"patient 17 has a diagnosis"


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ds.set_enc_key(KEY)
    try:
        writer = ds.FileWriter(str(tmp_path / "a.mindrecord"))
        writer.add_schema({"note": {"type": "bytes"}})
        writer.write_raw_data([{"note": SECRET}] * 8)
        writer.commit()
    finally:
        ds.set_enc_key(None)
    return al.read_mindrecord(tmp_path / "a.mindrecord", key=KEY)


class Wrapper(al.Dataset):
    def __init__(self, inner, plain=0):
        self.inner, self.plain = inner, plain

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"note": b"public"} if index < self.plain else self.inner[index]


class OnThreads(Wrapper):
    def __getitem__(self, index):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.inner.__getitem__, index).result()


async def later(row):
    return row


def tokens(row):
    return {"input_ids": np.frombuffer(row["note"], np.uint8)}


WAYS = {
    "pack": lambda rows, folder: rows.map(tokens),
    "temporary": lambda rows, folder: rows.map(tokens).cache(),
    "folder": lambda rows, folder: rows.map(tokens).cache(folder),
    "no index": lambda rows, folder: rows.flat_map(lambda row: [row]).map(tokens).cache(folder),
    "awaited": lambda rows, folder: rows.map(later).map(tokens).cache(folder, key="v1"),
    "twice": lambda rows, folder: rows.cache(folder).map(tokens),
    "wrapped": lambda rows, folder: Wrapper(rows).map(tokens),
    "on threads": lambda rows, folder: OnThreads(rows).map(tokens),
    "wrapped cache": lambda rows, folder: Wrapper(rows.cache()).map(tokens),
    "wrapped, awaited": lambda rows, folder: Wrapper(rows).map(later).map(tokens),
    "wrapped, folder": lambda rows, folder: Wrapper(rows).map(tokens).cache(folder, key="v1"),
}


@pytest.mark.parametrize(
    ("way", "workers"), [*((way, 0) for way in WAYS), ("pack", 1), ("awaited", 1)]
)
def test_no_cache_holds_them_in_plain_text(notes, tmp_path, way, workers):
    data = WAYS[way](notes, tmp_path / "cache").pack(len(SECRET))
    with local(data, 8, num_workers=workers) as loader:
        assert [rows_of(batch) for batch in loader] == [[tuple(SECRET)] * 8]
        assert entries(tmp_path)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert not [path for path in files if SECRET in path.read_bytes()]


def test_a_later_run_reads_them_with_the_key(notes, tmp_path, calls):
    for computed in (4 + 8, 4 + 2):
        data = notes.map(lambda row: calls() or row["note"]).cache(tmp_path / "cache", key="v1")
        assert (samples(data), calls.taken()) == ([SECRET] * 8, computed)


def test_the_remote_rows_that_checks_need_are_encrypted_too(notes, tmp_path):
    with Server(tmp_path) as server:
        for _ in range(2):
            rows = al.read_mindrecord(server.url("a.mindrecord"), key=KEY)
            data = rows.map(lambda row: len(row["note"])).cache(tmp_path / "cache")
            assert samples(data) == [len(SECRET)] * 8
    (entry,) = tmp_path.rglob("*-samples-*")
    assert SECRET not in entry.read_bytes()


def test_a_set_that_a_worker_reads_on_a_thread_is_never_stored_as_it_is(notes, tmp_path):
    data = OnThreads(notes).cache(tmp_path / "cache", key="v1")
    # In free-threaded Python a thread inherits its context, so the key is noticed in time.
    if getattr(sys.flags, "thread_inherit_context", False):
        assert len(samples(data, num_workers=1)) == 8
        assert entries(tmp_path)
    else:
        with pytest.raises(ValueError, match="encrypted set"):
            samples(data, num_workers=1)
    assert not [path for path in tmp_path.rglob("*-samples-*") if SECRET in path.read_bytes()]


def test_a_set_that_turns_up_after_open_is_refused(notes, tmp_path):
    with pytest.raises(ValueError, match="encrypted set"):
        samples(Wrapper(notes, plain=5).cache(tmp_path / "cache", key="v1"), on_error="skip")
    assert not [path for path in tmp_path.rglob("*-samples-*") if SECRET in path.read_bytes()]
