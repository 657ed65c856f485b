"""Stages of weights, ``max_epochs`` and ``source_column``."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from tests.packing.kit import SOURCE, documents, indexed, job, rows_of, tokens_in, tokens_of
from tests.promises.kit import epoch, flat, local, plain, saved

SOURCES = {"a": range(10), "b": range(100, 107), "c": range(200, 203)}
EVEN = dict.fromkeys(SOURCES, 1)


def rows(data, count=None, *, size=1, state=None, **options):
    """Return the first rows of a shuffled pass, and the state after them."""
    with local(data, size, True, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        steps = None if count is None else count // size
        return flat(map(plain, itertools.islice(loader, steps))), saved(loader)


def counts(values):
    tally = Counter(value // 100 for value in values)
    return [tally[source] for source in range(3)]


def only(name):
    return {other: int(other == name) for other in SOURCES}


def test_a_stage_begins_at_its_row_of_the_whole_job():
    data = al.mix(SOURCES, [(0, only("a")), (8, only("b")), (1.3e1, only("c"))])
    ranks = [rows(data, 8, size=2, rank=rank, world_size=2)[0] for rank in range(2)]
    steps = [counts(flat(own[at : at + 2] for own in ranks)) for at in range(0, 8, 2)]
    assert steps == [[4, 0, 0], [4, 0, 0], [0, 4, 0], [0, 1, 3]]


@pytest.mark.slow
def test_a_small_source_gets_its_share_of_an_anneal_by_stages_and_by_states():
    shares = [0.005 + 0.0005 * step for step in range(40)]
    weights = [{"a": 1 - share, "b": share, "c": 0} for share in shares]
    staged, _ = rows(al.mix(SOURCES, [(16 * at, one) for at, one in enumerate(weights)]), 640)
    assert abs(counts(staged)[1] - 16 * sum(shares)) < 1

    resumed, state = [], None
    for one in weights:
        more, state = rows(al.mix(SOURCES, one), 16, size=16, state=state)
        resumed += more
    assert sorted(resumed) == sorted(staged)


def test_a_source_that_is_switched_on_and_off_keeps_what_it_is_owed():
    stages = [(5 * at, {"a": 49, "b": at % 2, "c": 0}) for at in range(200)]
    assert counts(rows(al.mix(SOURCES, stages), 1000, size=50)[0])[1] in (9, 10, 11)


def test_a_source_leaves_after_its_epochs_and_the_others_share_its_weight():
    given_rows, _ = rows(al.mix(SOURCES, {"a": 1, "b": 2, "c": 3}, max_epochs={"c": 2}), 72)
    assert sorted(row for row in given_rows[:12] if row >= 200) == sorted([*SOURCES["c"]] * 2)
    assert counts(given_rows[12:]) == [20, 40, 0]


def test_a_limit_can_be_raised_or_lowered_on_resume():
    def limited(epochs):
        return al.mix(SOURCES, EVEN, max_epochs={"c": epochs})

    before, state = rows(limited(2), 30)
    assert counts(before)[2] == 6
    later = [counts(rows(limited(epochs), 30, state=state)[0])[2] for epochs in (1, 2, 3)]
    assert later == [0, 0, 3]


def test_a_mix_whose_sources_all_have_limits_has_epochs():
    data = al.mix(SOURCES, EVEN, max_epochs={"a": 1, "b": 2, "c": 1})
    expected = sorted([*SOURCES["a"], *SOURCES["b"], *SOURCES["b"], *SOURCES["c"]])
    with local(data, 4, True) as loader:
        assert len(loader) == 7
        first, second = (flat(map(plain, loader)) for _ in range(2))
        assert saved(loader)["done"]
        b = loader.stats().sources["b"]
        assert (b.rows, b.epochs) == (28, 4)
    assert sorted(first) == sorted(second) == expected
    assert first != second
    with local(data, 4, True) as loader:
        loader.set_epoch(1)
        begun, state = plain(next(iter(loader))), saved(loader)
    assert begun + rows(data, state=state)[0] == second
    assert sorted(rows(data.repeat(), 54)[0]) == sorted(expected * 2)


def test_a_stage_whose_sources_have_left_hands_over_to_the_next():
    stages = [(0, only("c")), (100, only("b"))]
    data = al.mix(SOURCES, stages, max_epochs={"b": 1, "c": 1})
    assert flat(epoch(data, 4)) == [*SOURCES["c"], *SOURCES["b"]]
    assert local(data, 4).count_steps() == 3


def nested(data):
    return al.mix({"in": data, "out": [900]}, {"in": 3, "out": 1}, max_epochs={"in": 2, "out": 1})


def is_even(row):
    return row % 2 == 0


WEIGHTS = st.fixed_dictionaries({name: st.sampled_from([0, 0.01, 1, 3]) for name in SOURCES})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    earlier=st.lists(WEIGHTS.filter(lambda one: any(one.values())), max_size=3),
    gap=st.integers(1, 9),
    limits=st.fixed_dictionaries({name: st.integers(1, 3) for name in SOURCES}),
    above=st.sampled_from(["nothing", "mix", "filter", "take"]),
    stop=st.integers(1, 9),
    size=st.integers(1, 5),
)
@pytest.mark.slow
def test_every_row_comes_its_number_of_times_across_a_resume(
    earlier, gap, limits, above, stop, size
):
    stages = [(gap * at, one) for at, one in enumerate([*earlier, EVEN])]
    data = al.mix(SOURCES, stages, max_epochs=limits)
    expected = flat([*SOURCES[name]] * limit for name, limit in limits.items())
    if above == "mix":
        data, expected = nested(data), [*expected, *expected, 900]
    elif above == "filter":
        data, expected = data.filter(is_even), list(filter(is_even, expected))
    elif above == "take":
        data = data.take(1000)
    whole, _ = rows(data, size=size)
    assert sorted(whole) == sorted(expected)
    first, state = rows(data, stop)
    assert first + rows(data, size=size, state=state)[0] == whole


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("is_indexed", [True, False])
def test_a_finite_mix_of_documents_is_packed_whole(split, is_indexed):
    lengths = [1 + at % 7 for at in range(30)]
    sources = {"a": documents(lengths), "b": documents(lengths[:9], 1)}
    data = al.mix(
        sources, [(0, {"a": 1, "b": 0}), (6, {"a": 1, "b": 3})], max_epochs={"a": 1, "b": 2}
    )
    data = (data if is_indexed else data.filter(len)).pack(8, weigh="samples", split=split)
    whole, _ = job(data, 2)
    assert sorted(tokens_in(whole)) == sorted(
        flat(tokens_of(lengths) + tokens_of(lengths[:9], 1) * 2)
    )
    first, state = job(data, 2, steps=4)
    assert first + job(data, 2, state=state)[0] == whole


def records(first):
    return [{"id": first + at} for at in range(5)]


def test_the_source_column_has_the_place_in_the_mapping_as_it_was_written():
    inner = al.mix({"y": records(200), "x": records(300)}, {"x": 1, "y": 1})
    sources = {"z": records(0), "a": indexed(records(100)).filter(bool), "m": inner}
    data = al.mix(sources, dict.fromkeys(sources, 1), source_column="corpus")
    data = data.map(lambda sample: {**sample, "seen": sample["corpus"]})
    with local(data, 12, num_workers=1) as loader:
        batch = next(iter(loader))
    assert batch["corpus"].tolist() == np.minimum(batch["id"] // 100, 2).tolist()
    assert batch["corpus"].tolist() == batch["seen"].tolist()
    assert sources["z"][0] == {"id": 0}


def test_a_packed_row_has_one_source():
    sources = {"z": documents([5] * 9).pack(4), "a": documents([3] * 9, 1).pack(4)}
    with local(al.mix(sources, {"a": 1, "z": 1}, source_column="source"), 6) as loader:
        batch = next(iter(loader))
    assert batch["source"].dtype == np.int64
    assert batch["source"].tolist() == (batch["input_ids"][:, 0] // SOURCE).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": []}, "begin at row 0"),
        ({"weights": [(1, EVEN)]}, "begin at row 0"),
        ({"weights": [(0, EVEN), (0, EVEN)]}, "must rise"),
        ({"weights": [(0, EVEN), (1.5, EVEN)]}, "is no stage"),
        ({"weights": [(0, EVEN), (5, {"a": 1})]}, "same names"),
        ({"max_epochs": 2}, "maps names"),
        ({"max_epochs": {"d": 1}}, "names 'd'"),
        ({"max_epochs": {"a": 0.5}}, "whole number"),
        ({"weights": [(0, EVEN), (5, only("a"))], "max_epochs": {"a": 1}}, "Give 'b' one"),
        ({"datasets": {**SOURCES, "a": indexed([1]).repeat()}, "max_epochs": {"a": 1}}, "endless"),
        ({"source_column": 1}, "must be a name"),
        ({"source_column": "source"}, "are dicts"),
        ({"datasets": dict.fromkeys(SOURCES, records(0)), "source_column": "id"}, "'id' already"),
    ],
)
def test_a_misuse_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rows(al.mix(**{"datasets": SOURCES, "weights": EVEN, **options}), 1, on_error="skip")


def streamed(folder, name, samples):
    """Return dicts as three streamed files."""
    for file in range(3):
        lines = "".join(f"{json.dumps(sample)}\n" for sample in samples[file::3])
        (folder / f"{name}-{file}.jsonl").write_text(lines)
    return al.read_jsonl(folder / f"{name}-*.jsonl", stream=True)


def corpus(kind, folder, source, count=24):
    samples = [{"input_ids": ids} for ids in tokens_of([1 + at % 9 for at in range(count)], source)]
    data = streamed(folder, source, samples) if kind == "streamed" else indexed(samples)
    return data, flat(sample["input_ids"] for sample in samples)


@pytest.mark.parametrize("between", ["nothing", "map", "filter"])
@pytest.mark.parametrize("kind", ["indexed", "streamed"])
def test_a_packed_mix_has_the_source_of_each_token(kind, between, tmp_path):
    sources = {"z": corpus(kind, tmp_path, 0)[0], "a": corpus(kind, tmp_path, 1)[0]}
    data = al.mix(sources, {"a": 1, "z": 1}, max_epochs={"a": 1, "z": 1}, source_column="corpus")
    if between != "nothing":
        data = getattr(data, between)(dict)
    columns = ["input_ids"] if between == "map" else None
    data = data.pack(16, weigh="samples", columns=columns, pad={"corpus": -1})
    with local(data, 100, True) as loader:
        (batch,) = loader
    expected = np.where(batch["segment_ids"] > 0, batch["input_ids"] // SOURCE, -1)
    assert batch["corpus"].tolist() == expected.tolist()
    assert set(expected.ravel()) == {-1, 0, 1}


def leg(data, ranks, steps, state):
    """Return the tokens that some ranks give in so many steps, and their merged state."""
    tokens, states = [], []
    for rank in range(ranks):
        options = {"rank": rank, "world_size": ranks, "shard_by": "block" if ranks > 1 else None}
        with local(data, 1, True, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            tokens += flat(flat(map(rows_of, itertools.islice(loader, steps))))
            states.append(saved(loader))
    return tokens, al.merge_states(states)


@pytest.mark.parametrize("shape", ["pack", "mix of packs", "packed mix"])
@pytest.mark.parametrize(("kind", "ranks"), [("indexed", (1, 1, 1)), ("streamed", (2, 3, 2))])
def test_every_token_comes_once_through_changes_of_length(kind, ranks, shape, tmp_path):
    (a, tokens), (b, more) = corpus(kind, tmp_path, 0), corpus(kind, tmp_path, 1, 9)
    recipe = {"weights": [(0, {"a": 9, "b": 1}), (5, {"a": 1, "b": 1})]}
    recipe["max_epochs"] = {"a": 1, "b": 2}
    packed = {
        "pack": a.pack,
        "mix of packs": lambda n: al.mix({"a": a.pack(n), "b": b.pack(n)}, **recipe),
        "packed mix": lambda n: al.mix({"a": a, "b": b}, **recipe).pack(n, weigh="samples"),
    }[shape]
    delivered, state = [], None
    for world, length, steps in zip(ranks, (4, 7, 3), (3, 2, None), strict=True):
        some, state = leg(packed(length), world, steps, state)
        delivered += some
    assert sorted(delivered) == sorted(tokens if shape == "pack" else tokens + more * 2)
    if shape != "mix of packs" and kind == "indexed":
        assert delivered == leg(packed(5), 1, None, None)[0]


def test_a_row_that_a_flat_map_has_in_hand_keeps_its_length():
    def twice(length):
        return documents([9] * 9).pack(length).flat_map(lambda row: [row, row])

    _, state = job(twice(4), 1, steps=1)
    with pytest.raises(al.StateError, match="flat_map"):
        job(twice(8), 1, state=state)


def test_a_mix_that_had_no_end_can_be_given_one_on_resume():
    before, state = rows(al.mix(SOURCES, EVEN), 6)
    after, _ = rows(al.mix(SOURCES, EVEN, max_epochs=EVEN), state=state)
    assert sorted(before + after) == flat(SOURCES.values())


def test_ranks_that_mix_their_own_rows_take_a_rare_source_at_different_steps():
    data = al.mix({"a": range(64), "b": range(100, 164)}, {"a": 7, "b": 1})
    ranks = [rows(data, 16, rank=rank, world_size=8, shard_by="block")[0] for rank in range(8)]
    assert all(counts(own)[1] == 2 for own in ranks)
    assert max(counts(step)[1] for step in zip(*ranks, strict=True)) <= 2


def test_stages_count_the_jobs_rows_under_shares_by_replay_and_after_a_resize():
    sources = {"a": range(64), "b": range(100, 164)}
    data = al.mix(sources, [(0, {"a": 1, "b": 0}), (4, {"a": 0, "b": 1}), (12, {"a": 1, "b": 0})])
    shares = {"shard_by": "block", "world_size": 2}
    before = [rows(data, 3, rank=rank, **shares) for rank in range(2)]
    assert [counts(own) for own, _ in before] == [[2, 1, 0]] * 2
    by_replay = rows(data, 5, state=before[0][1], rank=1, **shares)[0]
    assert by_replay == rows(data, 8, rank=1, **shares)[0][3:]
    merged = al.merge_states([state for _, state in before])
    after, _ = rows(data, 4, state=merged, rank=2, world_size=3)
    assert [row // 100 for row in after] == [1, 1, 0, 0]
