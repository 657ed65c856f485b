import contextlib
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader._base.errors import StateError
from aioloader._order import (
    RandomSampler,
    Sampler,
    Shuffle,
    State,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from tests.order.jobs import Job, deals, layout_of, quick, real_keys, through_json

JOB = Job(layout_of([[10, 10], [10, 10, 10]]), Shuffle.PARTIAL, shard_by="block")
SAVED = JOB.ranks(3, state=JOB.ranks(2)[0].state_after(1))[0].state_after(1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"layout": layout_of([[10, 10], [10, 10, 11]])}, "50 rows.*51 rows"),
        ({"layout": layout_of([[10, 10, 10], [10, 10]])}, "other row counts"),
        ({"layout": layout_of([[5, 15], [10, 10, 10]])}, "blocks of other sizes"),
        ({"layout": replace(JOB.layout, window=3)}, "blocks of other sizes"),
        ({"sampler": RandomSampler(range(50))}, "Shuffle.PARTIAL.*a RandomSampler"),
        ({"sampler": Sampler()}, "a sampler of your own"),
    ],
)
def test_a_state_from_another_loader_is_refused_by_name(change, words):
    with pytest.raises(StateError, match=words):
        SAVED.check(replace(JOB, **change).start())


def test_blocks_matter_only_to_the_order_that_uses_them():
    job = replace(JOB, shuffle=Shuffle.GLOBAL)
    rewritten = replace(JOB, layout=layout_of([[20], [30]], window=9), shard_by="row", epoch=4)
    job.start(2).check(rewritten.start(5))
    assert real_keys(deals(rewritten.ranks(state=job.start(2))[0])) == job.order()


def test_samplers_with_other_arguments_get_other_states():
    def states():
        samplers = [
            RandomSampler(range(50)),
            RandomSampler(range(49), num_samples=50),
            RandomSampler(range(50), True),
            RandomSampler(range(50), num_samples=9),
            SubsetRandomSampler([1, 2]),
            SubsetRandomSampler([2, 1]),
            WeightedRandomSampler([1, 2], 2),
            WeightedRandomSampler([1, 2.5], 2),
            WeightedRandomSampler([1, 2], 3),
            WeightedRandomSampler([1, 2], 2, False),
        ]
        return [through_json(replace(JOB, sampler=sampler).start()) for sampler in samplers]

    assert states() == states()
    assert len(set(states())) == 10


def test_a_users_sampler_is_not_elastic():
    job = replace(JOB, sampler=Sampler())
    job.start(2).check(job.start(2))
    with pytest.raises(StateError, match=r"world_size=2.*world_size=3"):
        job.start(2).check(job.start(3))


def test_a_streams_own_state_is_carried_along():
    state = State(-(10**30), 2, "stream", "row", None, "", 2, 7, source={"offset": [1, 2]})
    assert through_json(state) == state
    with pytest.raises(StateError, match="a stream"):
        state.check(replace(JOB, seed=state.seed).start())


@pytest.mark.parametrize("own", [b"\x00", (1, 2), {3: 4}, Counter(a=1)], ids=type)
def test_an_own_state_that_json_would_change_keeps_its_types(own):
    state = State(0, 0, "stream", "row", None, "", 1, 7, source={"state": own})
    loaded = State.from_dict(state.to_dict()).source["state"]
    assert (loaded, type(loaded)) == (own, type(own))


@pytest.mark.parametrize("junk", [None, [], "{}", {}, {"_num_yielded": 3}])
def test_what_is_no_state_is_refused(junk):
    with pytest.raises(StateError, match="not a loader's state"):
        State.from_dict(junk)


@pytest.mark.parametrize("name", SAVED.to_dict())
def test_a_missing_field_is_refused(name):
    with pytest.raises(StateError):
        State.from_dict({key: value for key, value in SAVED.to_dict().items() if key != name})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("version", value) for value in (0, 4, "1", True)],
        *[("position", value) for value in (-1, 5, 21, 53, 20.0, True)],
        *[("world_size", value) for value in (0, 10**12, None)],
        *[("order", value) for value in ("adaptive", "sorted", ["global"])],
        *[("resizes", value) for value in ([[0, 8]], [[3, 8]], [[2, 8], [2, 8]], [[2]], "28")],
        ("seed", "0"),
        ("rows", None),
        ("shard_by", "file"),
        ("fingerprint", 7),
        ("done", 0),
        *[("source", value) for value in (None, "{", "[]", '{"source": 1}', {"fills": True})],
    ],
)
def test_a_damaged_field_is_refused_by_name(name, value):
    with pytest.raises(StateError, match=name):
        State.from_dict(SAVED.to_dict() | {name: value})


numbers = st.integers(-2, 60) | st.integers()
pairs = st.lists(st.lists(numbers, max_size=3), max_size=2)
values = numbers | st.none() | st.floats() | st.text(max_size=3) | pairs


@quick
@given(st.sampled_from(list(SAVED.to_dict())), values)
def test_any_damage_gives_a_state_error_or_a_sound_remainder(name, value):
    with contextlib.suppress(StateError):
        state = State.from_dict(SAVED.to_dict() | {name: value})
        state.check(JOB.start())
        keys = [key for rank in JOB.ranks(2, state=state) for key in real_keys(deals(rank))]
        assert len(keys) == len(set(keys) & set(range(50))) == 50 - state.position
