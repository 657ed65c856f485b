"""The quick ways of packing, mixing and reading a cache give what the plain ones do."""

import contextlib
import os
import pickle
import time

import numpy as np
import pytest

import aioloader as al
from aioloader._base import native
from aioloader._data.mix import Picks
from aioloader._storage.cache import views
from tests.packing.kit import documents, indexed
from tests.promises.kit import local

LENGTHS = np.random.default_rng(0).integers(0, 40, 1500).tolist()


def overwrite(path):
    """Change the last tokens, which are in the second half of an entry, and keep its size."""
    size = os.path.getsize(path)
    with open(path, "r+b") as file:
        file.seek(size - 1500)
        file.write(b"\1" * 1000)


HARMS = {
    "delete": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    # The rest of a map's last page then reads as zeros, with no signal.
    "shorten": lambda path: os.truncate(path, os.path.getsize(path) // 4096 * 4096 + 1),
    "overwrite": overwrite,
}


def whole(loader):
    """Return an epoch with all its values and types, in a form that can be compared."""
    with loader:
        return [{name: _described(column) for name, column in one.items()} for one in loader]


def _described(column):
    if isinstance(column, np.ndarray):
        return column.dtype, column.shape, column.tolist()
    return repr(column)


@pytest.mark.skipif(native.compiled is None, reason="There is only one way without the core.")
def test_the_compiled_loops_give_the_batches_of_their_twins(monkeypatch):
    sources = {
        "whole": documents(LENGTHS).pack(64, split=False),
        "split": documents(LENGTHS, 1).pack(64),
        "rare": documents(LENGTHS, 2).pack(64),
    }
    data = al.mix(sources, {"whole": 0.7, "split": 0.29, "rare": 0.01}).take(600)
    compiled = whole(local(data, 8, shuffle=True))
    monkeypatch.setattr(native, "compiled", None)
    assert whole(local(data, 8, shuffle=True)) == compiled


def record(n):
    return {
        "n": n,
        "either": n if n % 50 else 0.5,
        "huge": (1 << 63) * (n == 77),
        "text": str(n),
        "maybe": None if n % 90 == 3 else "a",
        "scalar": np.float32(n),
        "fixed": np.full((2, 3), n, np.int32),
        "narrowed": np.array([n]),
        "list": [n, 1],
        "nested": {"x": n},
    }


def ragged(n):
    return {**record(n), "input_ids": np.arange(n % 7 + 1) * n, "labels": [n] * (n % 3 + 1)}


@pytest.mark.parametrize(("make", "collate_fn"), [(record, None), (ragged, al.PadCollate())])
def test_batches_gathered_from_a_cache_are_those_of_its_samples(make, collate_fn):
    data = indexed(range(600)).map(make)
    cached, options = data.cache(), {"shuffle": al.Shuffle.GLOBAL, "collate_fn": collate_fn}
    assert whole(local(cached, 16, **options)) == whole(local(data, 16, **options))


def tokenize(n):
    return {"input_ids": np.arange(n % 9 + 1) + n}


@pytest.mark.parametrize("kind", ["padded", "packed", "buckets"])
def test_a_later_epoch_of_a_whole_cache_starts_no_worker(tmp_path, monkeypatch, kind):
    data = indexed(range(600)).map(tokenize).cache(tmp_path, key="v1")
    if kind == "packed":
        loader = al.DataLoader(data.pack(16), 8)
    elif kind == "padded":
        loader = al.DataLoader(data, 8, collate_fn=al.PadCollate())
    else:
        buckets = al.BucketSampler("input_ids", 64, shuffle=False)
        loader = al.DataLoader(data, batch_sampler=buckets, collate_fn=al.PadCollate())
    with loader:
        first = [batch["input_ids"].tolist() for batch in loader]
        monkeypatch.setattr(os, "fork", None)
        assert [batch["input_ids"].tolist() for batch in loader] == first


def harm_entries(folder, harm):
    for entry in folder.rglob("*-samples-*"):
        with contextlib.suppress(FileNotFoundError):
            HARMS[harm](entry)


@pytest.mark.parametrize("harm", HARMS)
def test_an_entry_that_was_just_read_is_not_trusted_after_damage(tmp_path, harm):
    data = indexed(range(256)).map(tokenize).cache(tmp_path, key="v1")
    assert data[0]["input_ids"].tolist() == [0]
    # A write within the same tick of the clock would leave the file's time as it was.
    for entry in tmp_path.rglob("*-samples-*"):
        os.utime(entry, (1, 1))
    views.release(str(tmp_path))
    expected = [tokenize(n)["input_ids"].tolist() for n in range(256)]
    assert data[0]["input_ids"].tolist() == [0]
    time.sleep(0.03)  # A new time is ignored for a few times as long as a check takes.
    harm_entries(tmp_path, harm)
    assert [data[n]["input_ids"].tolist() for n in reversed(range(256))] == expected[::-1]


class OnlyInWorkers:
    """A map that records its calls in the process that made it."""

    def __init__(self):
        self.home, self.calls_at_home = os.getpid(), []

    def __call__(self, n):
        if os.getpid() == self.home:
            self.calls_at_home.append(n)
        return tokenize(n)


@pytest.mark.falls_back("was lost before it was read")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("epoch", [0, 1])
def test_blocks_that_are_lost_in_mid_epoch_are_made_again_by_workers(tmp_path, epoch, packed):
    def loader_of(data):
        data = data.pack(16) if packed else data
        return al.DataLoader(data, 4, collate_fn=al.PadCollate(), max_buffer_bytes=4096)

    with loader_of(indexed(range(1500)).map(tokenize)) as loader:
        expected = [batch["input_ids"].tolist() for batch in loader]
    step, found = OnlyInWorkers(), []
    with loader_of(indexed(range(1500)).map(step).cache(tmp_path, key="v1")) as loader:
        for _ in range(epoch):
            list(loader)
        for batch in loader:
            found.append(batch["input_ids"].tolist())
            if len(found) == 20:
                step.calls_at_home.clear()
                harm_entries(tmp_path, "delete")
    assert found == expected
    assert not step.calls_at_home


@pytest.mark.parametrize("cached", [False, True])
def test_a_setting_that_changes_after_an_epoch_without_workers_is_followed(cached):
    setting = {"add": 0}
    data = indexed(range(600)).map(lambda n: {"input_ids": np.array([n + setting["add"]])})
    with al.DataLoader((data.cache() if cached else data).pack(6), 10) as loader:
        for add in (0, 0, 1000, 1000):
            setting["add"] = add
            tokens = np.concatenate([batch["input_ids"].ravel() for batch in loader])
            assert tokens.tolist() == list(range(add, add + 600))


def test_the_keys_of_a_batch_do_not_carry_the_rows_that_were_planned_with_it():
    picks = Picks.of_part(0, np.zeros(100_000, np.int64), np.arange(100_000))[5:9]
    sent = pickle.dumps(picks)
    assert len(sent) < 1000
    assert pickle.loads(sent).tolist() == [(0, 0, key) for key in range(5, 9)]
