"""Holds that depend on each other, in caches that have little room, and caches that are lost."""

import gzip
import itertools
import json

import numpy as np
import pytest

import aioloader as al
from aioloader._storage import scheduler
from tests.packing.kit import indexed, quietly
from tests.promises.kit import local

SHARDS, ROWS, TOKENS = 40, 8, 1024
EVERY_TOKEN = [number for number in range(SHARDS * ROWS) for _ in range(TOKENS)]


@pytest.fixture(autouse=True)
def a_deadlock_stays_one(monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE_SECONDS", 1000)


@pytest.fixture
def shards(tmp_path):
    """Compressed files, which are read through a cache of their own."""
    for shard in range(SHARDS):
        lines = [json.dumps({"n": shard * ROWS + row}) + "\n" for row in range(ROWS)]
        (tmp_path / f"{shard:02}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    with quietly(".*no sidecar"):
        yield str(tmp_path / "*.gz")


def tokenize(row):
    return np.full(TOKENS, row["n"], np.float64)


async def fetch_tokens(row):
    return tokenize(row)


@pytest.mark.parametrize("one_cache", [False, True])
def test_a_block_gets_its_source_while_later_blocks_wait_for_room(tmp_path, shards, one_cache):
    cache = al.Cache(tmp_path / "cache", 600_000)
    texts = al.read_jsonl(shards, cache=cache if one_cache else None)
    data = texts.map(tokenize).cache(cache, key="v1")
    with local(data, 24, False) as loader:
        assert np.concatenate(list(loader)).ravel().tolist() == EVERY_TOKEN


def test_awaited_samples_are_read_while_later_batches_wait_for_room(tmp_path):
    rows = indexed([{"n": number} for number in range(1500)])
    data = rows.map(fetch_tokens).cache(al.Cache(tmp_path / "cache", 5 << 20), key="v1")
    with local(data, 100, False) as loader:
        assert [n for batch in loader for n in batch[:, 0].tolist()] == list(range(1500))


def test_a_mix_records_each_skipped_sample_once():
    def check(number):
        if number in (3, 7):
            raise ValueError("bad document")
        return [number] * 8

    data = al.mix({"small": indexed(range(10)).map(check).pack(16)}, {"small": 1})
    with local(data, 8, False, on_error="skip") as loader:
        for _ in range(2):
            assert len(list(itertools.islice(loader, 20))) == 20
        assert loader.stats().skipped == [("small", 3), ("small", 7)]
        assert loader.stats().skip_reasons[1].startswith("ValueError: bad document (sample 7")


def test_a_sample_that_an_endless_sampler_repeats_is_recorded_once():
    data = indexed(range(4)).map(lambda number: 1 // (number - 2))
    with local(data, 4, sampler=itertools.cycle(range(4)), on_error="skip") as loader:
        assert [len(batch) for batch in itertools.islice(loader, 20)] == [3] * 20
        assert loader.stats().skipped == [2]


@pytest.mark.parametrize(("packs", "workers"), [(True, 0), (True, 1), (False, 0)])
def test_damaged_blocks_of_awaited_samples_are_awaited_again(tmp_path, caplog, packs, workers):
    def tokens():
        data = indexed([{"n": number} for number in range(SHARDS * ROWS)]).map(fetch_tokens)
        data = data.cache(tmp_path / "cache", key="v1")
        data = data.pack(TOKENS) if packs else data
        with local(data, 16, False, num_workers=workers, on_error="skip") as loader:
            batches = [batch["input_ids"] if packs else batch for batch in loader]
        return np.concatenate(batches).ravel().tolist()

    assert tokens() == EVERY_TOKEN
    blocks = [path for path in tmp_path.glob("cache/*/*") if path.stat().st_size > 100_000]
    # Measuring reads a block's start, and only building reads its middle.
    for path, place in zip(blocks, [0, 100_000], strict=True):
        content = bytearray(path.read_bytes())
        content[place] ^= 1
        path.write_bytes(content)
    assert tokens() == EVERY_TOKEN
    assert caplog.text.count("is damaged") == 2
    assert all(path.stat().st_size > 100_000 for path in blocks)
