from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order import Shuffle, WeightedRandomSampler
from tests.order.jobs import (
    Job,
    batch_sizes,
    deals,
    jobs,
    layout_of,
    quick,
    real_keys,
    through_json,
    world_sizes,
)
from tests.order.model import Model

LAYOUT = layout_of([[9, 0, 14, 11], [], [20, 7, 13], [27]])
TO_THE_END = 10**6
lives = st.lists(st.tuples(world_sizes, batch_sizes, st.integers(0, 3)), max_size=5)


def first_order(job, world_size):
    """Return the order to split, which under "block" has its windows cut for the first ranks."""
    if job.start().order == "partial" and job.shard_by == "block":
        return [key for rank in job.ranks(world_size) for key in real_keys(deals(rank))]
    return job.order()


@settings(quick, max_examples=600)
@given(jobs(), lives, world_sizes, batch_sizes, st.booleans())
def test_any_chain_of_restarts_matches_the_plain_model(job, lives, ranks, size, drop_last):
    state, seen = job.start(), []
    for world_size, batch_size, steps in [*lives, (ranks, size, TO_THE_END)]:
        if not seen:
            model = Model(first_order(job, world_size), job.shard_by, world_size)
        model.resize(world_size)
        state.check(job.start(world_size))
        schedules = job.ranks(world_size, batch_size, drop_last=drop_last, state=state)
        taken = 0
        while taken < steps and model.has_step(batch_size, drop_last):
            batches = [real_keys(schedule.take(taken, 1)) for schedule in schedules]
            assert batches == model.step(batch_size)
            seen += [key for batch in batches for key in batch]
            taken += 1
        [state] = {through_json(schedule.state_after(taken)) for schedule in schedules}
        assert state.position == len(seen)
        assert state.done == (not model.has_step(batch_size, drop_last))
        if state.done:
            break
    dropped = [key for queue in model.queues for key in queue]
    assert len(dropped) < (world_size * batch_size if drop_last else 1)
    assert sorted(seen + dropped) == sorted(job.order())


@pytest.mark.parametrize("shuffle", Shuffle)
@pytest.mark.parametrize("shard_by", ["row", "block"])
def test_a_state_from_any_step_gives_the_exact_remainder_fill_included(shuffle, shard_by):
    def plain(steps):
        return [(deal.keys.tolist(), deal.padding) for deal in steps]

    job = Job(LAYOUT, shuffle, shard_by=shard_by)
    whole = job.ranks(3)
    for step in range(len(whole[0]) + 1):
        resumed = job.ranks(3, state=through_json(whole[0].state_after(step)))
        for before, after in zip(whole, resumed, strict=True):
            assert plain(deals(after)) == plain(deals(before)[step:])


@settings(quick, max_examples=25)
@given(st.lists(world_sizes, min_size=3, max_size=6), st.integers(1, 2))
@pytest.mark.parametrize("shuffle", Shuffle)
def test_many_resizes_under_block_give_each_sample_once(shuffle, chain, batch_size):
    job = Job(LAYOUT, shuffle, shard_by="block")
    state, seen = job.start(), []
    for world_size in chain:
        ranks = job.ranks(world_size, batch_size, state=state)
        seen += [key for rank in ranks for key in real_keys(rank.take(0, 1))]
        state = through_json(ranks[0].state_after(1))
    seen += real_keys(deals(job.ranks(state=state)[0]))
    assert sorted(seen) == list(range(101))


@pytest.mark.parametrize(("shard_by", "resizes"), [("row", ()), ("block", ((2, 24), (3, 72)))])
def test_only_a_resize_under_block_that_follows_progress_adds_a_pair(shard_by, resizes):
    job = Job(LAYOUT, Shuffle.PARTIAL, shard_by=shard_by)
    state = job.start(7)
    for world_size, steps in [(2, 2), (4, 0), (3, 2), (3, 2), (1, 1)]:
        state = job.ranks(world_size, 12 // world_size, state=state)[0].state_after(steps)
    assert (state.resizes, state.position) == (resizes, 84)


def test_the_saved_modes_win_so_the_files_may_move():
    remote = Job(replace(LAYOUT, costly=True), Shuffle.ADAPTIVE, shard_by=None)
    local = replace(remote, layout=LAYOUT)
    before = remote.ranks(2)[1]
    saved = through_json(before.state_after(3))
    saved.check(local.start(2))
    assert real_keys(deals(local.ranks(2, state=saved)[1])) == real_keys(deals(before)[3:])


def test_a_finished_epoch_has_no_steps_and_leads_to_the_next():
    job = Job(LAYOUT, Shuffle.PARTIAL, shard_by="block")
    resized = job.ranks(3, drop_last=True, state=job.ranks(2)[0].state_after(1))[0]
    end = through_json(resized.state_after(len(resized)))
    again = job.ranks(5, 1, state=end)[0]
    assert (len(again), again.take(0, 1), through_json(again.state_after(0)).done) == (0, [], True)
    assert replace(end, source={"at": 1}).at_epoch(1, 5) == replace(job, epoch=1).start(5)


def test_weights_may_change_between_epochs_but_not_within_one():
    sampler = WeightedRandomSampler([1, 0], 8)
    job = Job(Layout.uniform(2), sampler=sampler)
    saved = job.ranks()[0].state_after(1)
    sampler.weights = [0, 1]
    with pytest.raises(StateError, match="other arguments"):
        job.ranks(state=saved)
    [schedule] = job.ranks(state=saved.at_epoch(1, 1))
    assert real_keys(deals(schedule)) == [1] * 8
    assert schedule.state_after(1).order == job.start().order != saved.order


def test_a_position_past_a_samplers_end_is_refused():
    job = Job(Layout.uniform(2), sampler=WeightedRandomSampler([1, 1], 8))
    with pytest.raises(StateError, match="sample 9 of an epoch that has 8"):
        job.ranks(state=replace(job.start(), position=9))
