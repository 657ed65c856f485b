"""Resume is exact, replays nothing, and is elastic."""

import contextlib
import itertools
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.order.jobs import in_files
from tests.order.model import Model
from tests.promises.datasets import Logged, with_draw
from tests.promises.kit import batches, epoch, flat, local, plain, saved
from tests.support.leaks import wait_for

JOBS = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 4))
"""A world size, a batch size, and the steps before the job is stopped."""


def run_job(data, state, world_size, batch_size, steps, **options):
    """Return each step's batches, a list a rank and without fill, and the state they share."""
    shares, states = [], []
    for rank in range(world_size):
        place = {"rank": rank, "world_size": world_size}
        with local(data, batch_size, **place, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
                loader.set_epoch(state["epoch"])
            mine = batches(itertools.islice(loader, steps))
            if loader.stats().padded:
                mine[-1].pop()
            shares.append(mine)
            states.append(saved(loader))
    assert all(one == states[0] for one in states)
    return [list(step) for step in zip(*shares, strict=True)], states[0]


@settings(max_examples=40)
@given(
    rows=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    shuffle=st.sampled_from(al.Shuffle),
    shard_by=st.sampled_from(["row", "block"]),
    jobs=st.lists(JOBS, min_size=1, max_size=4),
)
def test_any_chain_of_jobs_gives_each_sample_once(rows, shuffle, shard_by, jobs):
    data, options = in_files(*rows).random_map(with_draw), {"shuffle": shuffle}
    options["shard_by"] = shard_by
    options["padded_sample"] = (-1, -1)  # Without it, unshuffled ranks end with shorter batches.
    # The order is that of a job which is never stopped, with the first job's ranks.
    whole, _ = run_job(data, None, jobs[0][0], 100, None, **options)
    queues = whole[0] if whole else []
    dealt = itertools.zip_longest(*queues) if shard_by == "row" else queues
    order = [sample for sample in flat(dealt) if sample is not None]
    assert sorted(index for index, _ in order) == list(range(sum(rows)))

    model, state = Model(order, shard_by, jobs[0][0]), None
    for number, (world_size, batch_size, steps) in enumerate([*jobs, (2, 3, 100)]):
        steps = max(steps, number == 0)
        model.resize(world_size)
        expected = [model.step(batch_size) for _ in range(steps) if model.has_step(1, False)]
        taken, state = run_job(data, state, world_size, batch_size, steps, **options)
        assert taken == expected
    assert state["done"]


@pytest.mark.parametrize("shard_by", ["row", "block"])
@pytest.mark.parametrize(
    "sampler",
    [
        al.SequentialSampler(range(30)),
        al.RandomSampler(range(30)),
        al.RandomSampler(range(30), replacement=True, num_samples=41),
        al.SubsetRandomSampler(range(0, 30, 2)),
        al.WeightedRandomSampler(range(30), 41),
        al.WeightedRandomSampler(range(30), 20, replacement=False),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_our_samplers_resume_on_any_ranks(sampler, shard_by):
    data, state, seen = in_files(30).random_map(with_draw), None, []
    for job in [(2, 2, 2), (3, 1, 1), (1, 4, None)]:
        taken, state = run_job(data, state, *job, sampler=sampler, shard_by=shard_by)
        seen += flat(flat(taken))
    assert sorted(seen) == sorted(flat(epoch(data, 5, sampler=sampler)))


def test_the_state_counts_batches_delivered_not_prefetched():
    data = Logged(100)
    with local(data, 2, prefetch_factor=8) as loader:
        steps = iter(loader)
        next(steps)
        wait_for(lambda: len(data.reads) >= 10)
        state = saved(loader)
    assert state == saved(loader)  # Closing does not move it.
    assert flat(epoch(data, 2, state=state)) == list(range(2, 100))


def test_a_state_loads_at_another_worker_count_and_batch_size():
    data = in_files(50).random_map(with_draw)
    taken, state = run_job(data, None, 1, 4, 3, shuffle=True)
    rest = epoch(data, 7, True, num_workers=2, state=state)
    assert flat(flat(taken)) + flat(rest) == flat(epoch(data, 1, True))


def test_the_state_is_small_and_resuming_far_in_does_no_more_work():
    data = Logged(10**12)
    with local(data, 4, True, max_buffer_bytes=1) as loader:
        state = {**saved(loader), "position": 10**12 - 6}
        loader.load_state_dict(state)
        assert flat(batches(loader)) == data.reads
    assert len(data.reads) == 6
    assert len(json.dumps(state)) < 300


def test_a_block_state_grows_by_one_pair_a_resize():
    state, growth = None, []
    for world_size in (2, 2, 3, 1):
        _, state = run_job(range(100), state, world_size, 2, 1, shard_by="block")
        growth.append(len(state["resizes"]))
    assert growth == [0, 0, 1, 2]


def test_the_saved_modes_win_in_this_epoch_and_the_next():
    options = {"rank": 1, "world_size": 2}
    with local(in_files(9, 9), 2, al.Shuffle.INFILE, shard_by="block", **options) as loader:
        steps = iter(loader)
        next(steps)
        state, expected = saved(loader), [batches(steps), batches(loader)]
    with local(in_files(9, 9), 2, al.Shuffle.GLOBAL, shard_by="row", **options) as loader:
        loader.load_state_dict(state)
        assert [batches(loader), batches(loader)] == expected


def test_the_files_may_move(tmp_path):
    np.save(tmp_path / "here.npy", np.arange(20))
    taken, state = run_job(al.read_npy(tmp_path / "here.npy"), None, 1, 4, 2, shuffle=True)
    moved = shutil.move(tmp_path / "here.npy", tmp_path / "there.npy")
    rest = epoch(al.read_npy(moved), 4, True, state=state)
    assert sorted(flat(flat(taken) + rest)) == list(range(20))


def test_a_state_loads_into_the_loader_that_is_running():
    with local(range(10), 2) as loader:
        steps = iter(loader)
        next(steps)
        state = saved(loader)
        next(steps)
        loader.load_state_dict(state)
        with pytest.raises(RuntimeError, match="a state was loaded"):
            next(steps)
        assert saved(loader) == state
        assert plain(next(iter(loader))) == [2, 3]


@pytest.mark.parametrize("state", [None, {}, {"version": 99}, {"version": 1}])
def test_a_refused_state_leaves_the_loader_as_it_was(state):
    with local(range(4), 2) as loader, contextlib.closing(iter(loader)) as steps:
        next(steps)
        with pytest.raises(al.StateError):
            loader.load_state_dict(state)
        assert batches(steps) == [[2, 3]]
