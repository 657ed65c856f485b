"""Orders and states that users' checkpoints depend on. A change here needs a new state version."""

import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aioloader as al
from aioloader._order.permutation import derive_seed, permute
from tests.order.jobs import shares_of, state_after
from tests.promises.kit import flat, local, saved

GOLDEN = Path(__file__).parent.parent / "golden"
STORED_ORDERS = json.loads((GOLDEN / "orders-v1.json").read_text())
STORED_STATES = json.loads((GOLDEN / "states-v1.json").read_text())
ROW_GROUPS = [[4, 0, 6, 3], [], [5, 2, 7], [8], [3, 3]]
WEIGHTS = [index % 5 / 3 for index in range(41)]
ORDERS = {mode.value: {"shuffle": mode} for mode in al.Shuffle} | {
    "sequential": {"sampler": al.SequentialSampler(range(41))},
    "random": {"sampler": al.RandomSampler(range(41), num_samples=50)},
    "replacement": {"sampler": al.RandomSampler(range(41), True)},
    "subset": {"sampler": al.SubsetRandomSampler(range(5, 36))},
    "weighted": {"sampler": al.WeightedRandomSampler(WEIGHTS, 35)},
    "weighted-once": {"sampler": al.WeightedRandomSampler(WEIGHTS, 31, False)},
}
JOBS = {
    f"{name} by {shard_by}": {"shard_by": shard_by, "seed": 7, **order}
    for name, order in ORDERS.items()
    for shard_by in ("row", "block")
}


def id_of(row):
    return row["id"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("shards"), itertools.count()
    schema = pa.schema({"id": pa.int64()})
    for shard, groups in enumerate(ROW_GROUPS):
        with pq.ParquetWriter(folder / f"{shard}.parquet", schema) as writer:
            for rows in groups:
                writer.write_table(pa.table({"id": list(itertools.islice(numbers, rows))}, schema))
    return al.read_parquet(folder / "*.parquet").map(id_of)


def stored_state(name, data):
    state = STORED_STATES[name]["state"]
    if state["order"] != "partial":
        return state
    # These were recorded on blocks so large that three make a window, which is part of the
    # fingerprint. On small files, only a state of version 2 can ask for the same window.
    fingerprint = saved(local(data, **JOBS[name]))["fingerprint"]
    window = {"window": 3, "stored": None, "grouping": None}
    return {**state, "version": 2, "fingerprint": fingerprint, **window}


def start_of(state):
    return {**state, "position": 0, "resizes": [], "world_size": 2}


def keys_from(state, name, data):
    return [flat(share) for share in shares_of(data, 2, 4, state, **JOBS[name])]


def test_seeds_and_permutations_never_change():
    for seed in [0, -1, 2**64, 10**30]:
        assert derive_seed(seed, 3) == STORED_ORDERS[f"mix {seed}"]
    for size in [10, 4096, 4097, 10**6, 10**11, 2**63 - 1]:
        assert permute(np.arange(8), size, 7).tolist() == STORED_ORDERS[f"permute {size}"]


@pytest.mark.parametrize("name", JOBS)
def test_orders_never_change(name, data):
    assert keys_from(start_of(stored_state(name, data)), name, data) == STORED_ORDERS[name]


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_state_is_reached_and_resumed_as_ever(name, data):
    stored = stored_state(name, data)
    reached = state_after(2, data, 2, 3, start_of(stored), **JOBS[name])
    reached = state_after(1, data, 3, 2, reached, **JOBS[name])
    for state in (stored, reached):
        assert keys_from(state, name, data) == STORED_STATES[name]["remainder"]
