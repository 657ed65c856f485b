"""A state that is another loader's, or is damaged, is refused by name."""

import contextlib
import itertools
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.order.jobs import in_files, state_after
from tests.promises.kit import epoch, flat, local

DATA = in_files(20, 30)
OPTIONS = {"shuffle": al.Shuffle.PARTIAL, "shard_by": "block"}
STORED = {
    "version": 3,
    "seed": 0,
    "epoch": 0,
    "order": "partial",
    "shard_by": "block",
    "rows": 50,
    "fingerprint": "f58b34ff855b-17f90e8a0117",
    "world_size": 3,
    "position": 20,
    "resizes": [[2, 8]],
    "done": False,
    "source": "{}",
}
"""A state on that data, after a step of four samples on two ranks and another on three."""


def rest_of(state, data=DATA, **changes):
    return flat(epoch(data, 50, state=state, **{**OPTIONS, **changes}))


def test_the_state_that_these_tests_damage_is_sound():
    reached = state_after(1, DATA, 3, 4, state_after(1, DATA, 2, 4, **OPTIONS), **OPTIONS)
    assert rest_of(STORED) == rest_of(reached)
    assert len(rest_of(STORED)) == 30


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed=0.*seed=1"),
        ({"data": in_files(20, 31)}, "50 rows.*51 rows"),
        ({"data": in_files(30, 20)}, "other row counts"),
        ({"shuffle": None, "sampler": al.RandomSampler(DATA)}, "Shuffle.PARTIAL.*a RandomSampler"),
        ({"shuffle": None, "shard_by": None, "sampler": [1, 2]}, "a sampler of your own"),
    ],
)
def test_a_state_from_another_loader_is_refused_by_name(change, words):
    with pytest.raises(al.StateError, match=words):
        rest_of(STORED, **change)


def test_blocks_matter_only_to_the_order_that_uses_them(tmp_path):
    def written(group_rows):
        path = tmp_path / str(group_rows) / "rows.parquet"
        path.parent.mkdir()
        pq.write_table(pa.table({"id": range(50)}), path, row_group_size=group_rows)
        return al.read_parquet(path).map(lambda row: row["id"])

    data, rewritten = written(10), written(25)
    by_row = state_after(1, data, 1, 4, shuffle=al.Shuffle.GLOBAL)
    assert rest_of(by_row, rewritten) == rest_of(by_row, data)
    with pytest.raises(al.StateError, match="blocks of other sizes"):
        rest_of(state_after(1, data, 1, 4, **OPTIONS), rewritten)


def test_a_state_fits_only_a_sampler_with_the_same_arguments():
    def samplers():
        return [
            al.RandomSampler(range(50)),
            al.RandomSampler(range(49), num_samples=50),
            al.RandomSampler(range(50), True),
            al.RandomSampler(range(50), num_samples=9),
            al.SubsetRandomSampler([1, 2]),
            al.SubsetRandomSampler([2, 1]),
            al.WeightedRandomSampler([1, 2], 2),
            al.WeightedRandomSampler([1, 2.5], 2),
            al.WeightedRandomSampler([1, 2], 3),
            al.WeightedRandomSampler([1, 2], 2, False),
        ]

    states = [state_after(1, DATA, 1, 1, sampler=sampler) for sampler in samplers()]
    for (saver, state), (loader, sampler) in itertools.product(
        enumerate(states), enumerate(samplers())
    ):
        with contextlib.nullcontext() if saver == loader else pytest.raises(al.StateError):
            assert len(flat(epoch(DATA, 50, state=state, sampler=sampler))) == len(sampler) - 1


def test_a_streams_state_is_refused_on_indexed_data():
    with pytest.raises(al.StateError, match="a stream"):
        rest_of(state_after(1, iter(range(50)), 1, 4))


class Keeping:
    """An iterable whose state is whatever it was given."""

    def __init__(self, own=None):
        self.own = own

    def __iter__(self):
        return iter(range(4))

    def state_dict(self):
        return {"own": self.own}

    def load_state_dict(self, state):
        self.own = state["own"]


@pytest.mark.parametrize("own", [b"\x00", (1, 2), {3: 4}, Counter(a=1)], ids=repr)
def test_an_own_state_that_json_would_change_keeps_its_types(own):
    with local(Keeping(own)) as loader:
        next(iter(loader))
        state = loader.state_dict()
    resumed = Keeping()
    epoch(resumed, state=state)
    assert (resumed.own, type(resumed.own)) == (own, type(own))


def test_a_seed_of_any_size_survives_json():
    options = {"shuffle": True, "seed": -(10**30)}
    state = state_after(1, DATA, 1, 4, **options)
    assert epoch(DATA, 4, state=state, **options) == epoch(DATA, 4, **options)[1:]


@pytest.mark.parametrize("junk", [None, [], "{}", {}, {"_num_yielded": 3}])
def test_what_is_no_state_is_refused(junk):
    with pytest.raises(al.StateError, match="not a loader's state"):
        local(DATA).load_state_dict(junk)


@pytest.mark.parametrize("name", STORED)
def test_a_missing_field_is_refused(name):
    with pytest.raises(al.StateError):
        rest_of({key: value for key, value in STORED.items() if key != name})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("version", value) for value in (0, 99, "1", True)],
        *[("position", value) for value in (-1, 5, 21, 53, 20.0, True)],
        *[("world_size", value) for value in (0, 10**12, None)],
        *[("order", value) for value in ("adaptive", "sorted", ["global"])],
        *[("resizes", value) for value in ([[0, 8]], [[3, 8]], [[2, 8], [2, 8]], [[2]], "28")],
        ("seed", "0"),
        ("rows", None),
        ("shard_by", "file"),
        ("fingerprint", 7),
        ("done", 0),
        *[("source", value) for value in (None, "{", "[]", {"fills": True})],
    ],
)
def test_a_damaged_field_is_refused_by_name(name, value):
    with pytest.raises(al.StateError, match=name):
        rest_of(STORED | {name: value})


numbers = st.integers(-2, 60) | st.integers()
pairs = st.lists(st.lists(numbers, max_size=3), max_size=2)
values = numbers | st.none() | st.floats() | st.text(max_size=3) | pairs


@settings(max_examples=100)
@given(st.sampled_from(list(STORED)), values)
def test_any_damage_gives_a_state_error_or_a_sound_remainder(name, value):
    state = STORED | {name: value}
    with contextlib.suppress(al.StateError):
        keys = rest_of(state)
        assert len(keys) == len(set(keys) & set(range(50))) == 50 - state["position"]
