"""The quick ways of packing, mixing and reading a cache give what the plain ones do."""

import contextlib
import os
import pickle

import numpy as np
import pytest

import aioloader as al
from aioloader._base import native
from aioloader._data.mix import Picks
from tests.packing.kit import documents, indexed
from tests.promises.kit import local

LENGTHS = np.random.default_rng(0).integers(0, 40, 1500).tolist()
HARMS = {"delete": os.unlink, "truncate": lambda path: os.truncate(path, 0)}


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


@pytest.mark.parametrize("harm", HARMS)
def test_blocks_that_are_lost_in_mid_epoch_are_made_again(tmp_path, harm):
    if harm == "truncate" and not native.SURVIVES_SIGBUS:
        pytest.skip("Only the compiled core can read a map whose file was cut short.")
    data = indexed(range(3000)).map(tokenize)
    with local(data.pack(16), 1) as loader:
        expected = [batch["input_ids"].tolist() for batch in loader]
    with local(data.cache(tmp_path, key="v1").pack(16), 1) as loader:
        found = []
        for batch in loader:
            found.append(batch["input_ids"].tolist())
            if len(found) == 100:
                for entry in tmp_path.rglob("*-samples-*"):
                    with contextlib.suppress(FileNotFoundError):
                        HARMS[harm](entry)
    assert found == expected


def test_the_keys_of_a_batch_do_not_carry_the_rows_that_were_planned_with_it():
    picks = Picks.of_part(0, np.zeros(100_000, np.int64), np.arange(100_000))[5:9]
    sent = pickle.dumps(picks)
    assert len(sent) < 1000
    assert pickle.loads(sent).tolist() == [(0, 0, key) for key in range(5, 9)]
