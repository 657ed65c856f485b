"""Orders and states that users' checkpoints depend on. A change here needs a new state version."""

import json
from pathlib import Path

import numpy as np
import pytest

from aioloader._order import (
    RandomSampler,
    SequentialSampler,
    Shuffle,
    State,
    SubsetRandomSampler,
    WeightedRandomSampler,
    derive_seed,
    permute,
)
from tests.order.jobs import Job, deals, layout_of

GOLDEN = Path(__file__).parent.parent / "golden"
LAYOUT = layout_of([[4, 0, 6, 3], [], [5, 2, 7], [8], [3, 3]], window=3)
WEIGHTS = [index % 5 / 3 for index in range(41)]
ORDERS = {mode.value: {"shuffle": mode} for mode in Shuffle} | {
    "sequential": {"sampler": SequentialSampler(range(41))},
    "random": {"sampler": RandomSampler(range(41), num_samples=50)},
    "replacement": {"sampler": RandomSampler(range(41), True)},
    "subset": {"sampler": SubsetRandomSampler(range(5, 36))},
    "weighted": {"sampler": WeightedRandomSampler(WEIGHTS, 35)},
    "weighted-once": {"sampler": WeightedRandomSampler(WEIGHTS, 31, False)},
}
JOBS = {
    f"{name} by {shard_by}": Job(LAYOUT, shard_by=shard_by, seed=7, epoch=2, **order)
    for name, order in ORDERS.items()
    for shard_by in ("row", "block")
}


def golden(name):
    return json.loads((GOLDEN / name).read_text())


def keys_of(ranks):
    return [[key for deal in deals(rank) for key in deal.keys.tolist()] for rank in ranks]


def orders():
    seeds = [0, -1, 2**64, 10**30]
    sizes = [10, 4096, 4097, 10**6, 10**11, 2**63 - 1]
    return {
        **{f"mix {seed}": derive_seed(seed, 3) for seed in seeds},
        **{f"permute {size}": permute(np.arange(8), size, 7).tolist() for size in sizes},
        **{name: keys_of(job.ranks(2)) for name, job in JOBS.items()},
    }


def saved_after_a_resize(job):
    first = job.ranks(2, 3)[0].state_after(2)
    return job.ranks(3, 2, state=first)[0].state_after(1)


def test_orders_never_change():
    assert orders() == golden("orders-v1.json")


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_state_is_reached_and_resumed_as_ever(name):
    job, stored = JOBS[name], golden("states-v1.json")[name]
    state = State.from_dict(stored["state"])
    assert saved_after_a_resize(job) == state
    state.check(job.start(2))
    assert keys_of(job.ranks(2, state=state)) == stored["remainder"]
