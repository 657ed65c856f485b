"""Resuming indexed data. ``tests/promises/test_resume.py`` has chains of shuffled jobs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aioloader as al
from tests.order.jobs import (
    batch_sizes,
    few,
    in_files,
    order_of,
    samplers,
    shares_of,
    state_after,
    strategies,
    window_of,
    world_sizes,
)
from tests.order.model import Model
from tests.promises.kit import batches, flat, local

DATA = in_files(9, 0, 14, 11, 20, 7, 13, 27)
lives = st.lists(st.tuples(world_sizes, batch_sizes, st.integers(0, 3)), max_size=3)


def options_of(shuffle, shard_by):
    window = {"shuffle_window": window_of(30)} if shuffle is al.Shuffle.PARTIAL else {}
    return {"shuffle": shuffle, "shard_by": shard_by, **window}


@few
@given(samplers(30), strategies, lives, st.booleans())
def test_any_chain_of_restarts_of_a_sampler_matches_the_model(sampler, shard_by, lives, drop_last):
    data, state = range(30), None
    options = {"sampler": sampler, "shard_by": shard_by}
    options.update({"drop_last": True} if drop_last else {"padded_sample": -1})
    model = Model(order_of(data, sampler=sampler), shard_by, 1)
    for world_size, batch_size, steps in [*lives, (2, 3, 100)]:
        model.resize(world_size)
        expected = [
            model.step(batch_size) for _ in range(steps) if model.has_step(batch_size, drop_last)
        ]
        shares = shares_of(data, world_size, batch_size, state, **options)
        taken = [
            [[key for key in batch if key != -1] for batch in step]
            for step in zip(*shares, strict=True)
        ]
        assert taken[:steps] == expected
        if not model.has_step(batch_size, drop_last):
            break
        state = state_after(steps, data, world_size, batch_size, state, **options)


@pytest.mark.parametrize("shuffle", al.Shuffle)
@pytest.mark.parametrize("shard_by", ["row", "block"])
def test_a_state_from_any_step_gives_the_exact_remainder_fill_included(shuffle, shard_by):
    options = options_of(shuffle, shard_by)
    whole = shares_of(DATA, 3, 11, **options)
    for step in range(len(whole[0])):
        resumed = shares_of(DATA, 3, 11, state_after(step, DATA, 3, 11, **options), **options)
        assert resumed == [share[step:] for share in whole]


@pytest.mark.parametrize("chain", [[2, 3, 2, 5], [4, 4, 1, 3, 6]], ids=str)
def test_many_resizes_within_narrow_windows_give_each_sample_once(chain):
    options = options_of(al.Shuffle.PARTIAL, "block")
    state, seen = None, []
    for world_size in chain:
        seen += flat(share[0] for share in shares_of(DATA, world_size, 2, state, **options))
        state = state_after(1, DATA, world_size, 2, state, **options)
    seen += flat(flat(shares_of(DATA, 1, 100, state, **options)))
    assert sorted(seen) == list(range(101))


def test_a_finished_epoch_leads_to_the_next_on_any_ranks():
    options = options_of(al.Shuffle.PARTIAL, "block")
    resized = state_after(1, DATA, 2, 4, **options)
    end = state_after(7, DATA, 3, 4, resized, drop_last=True, **options)
    assert end["done"]
    with local(DATA, 1, rank=4, world_size=5, **options) as loader:
        loader.set_epoch(1)
        assert shares_of(DATA, 5, 1, end, **options)[4] == batches(loader)


def test_weights_may_change_between_epochs_but_not_within_one():
    sampler = al.WeightedRandomSampler([1, 0], 8)
    middle = state_after(1, range(2), 1, 4, sampler=sampler)
    with local(range(2), 8, sampler=sampler) as loader:
        assert batches(loader) == [[0] * 8]
        sampler.weights = [0, 1]
        assert batches(loader) == [[1] * 8]
    with pytest.raises(al.StateError, match="other arguments"):
        shares_of(range(2), 1, 4, middle, sampler=sampler)


def test_a_position_past_a_samplers_end_is_refused():
    sampler = al.WeightedRandomSampler([1, 1], 8)
    state = {**state_after(1, range(2), 1, 4, sampler=sampler), "position": 9}
    with pytest.raises(al.StateError, match="sample 9 of an epoch that has 8"):
        shares_of(range(2), 1, 4, state, sampler=sampler)
