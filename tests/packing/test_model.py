"""Packing and mixing against a plain model, for any lengths, save point and world sizes."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aioloader as al
from aioloader._order import fitting
from tests.packing.kit import SOURCE, documents, job, packed_mix, tokens_in, tokens_of
from tests.promises.kit import local, saved

LENGTHS = st.lists(st.integers(0, 9) | st.just(0) | st.integers(20, 70), max_size=30)
SHORT = st.lists(st.integers(0, 8), max_size=60)
LEGS = st.lists(st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 4)), max_size=2)


def in_legs(data, legs, last, **options):
    """Run a global batch of 4, and save and resume on another number of ranks after each leg."""
    steps, state = [], None
    for ranks, count in [*legs, (2, last)]:
        if state is None or not state["done"]:
            some, state = job(data, 4, ranks, steps=count, state=state, **options)
            steps += some
    return steps


@settings(max_examples=20)
@given(LENGTHS, st.integers(1, 12), LEGS, st.booleans(), st.booleans())
def test_split_rows_are_the_joined_tokens_on_any_chain_of_ranks(lengths, size, legs, shuffle, drop):
    data = documents(lengths).pack(size)
    options = {"shuffle": shuffle, "drop_last": drop, "length": size}
    steps = in_legs(data, legs, None, **options)
    assert steps == job(data, 4, **options)[0]
    joined = list(itertools.chain(*tokens_of(lengths)))
    if not shuffle:
        rows = [tuple(joined[at : at + size]) for at in range(0, len(joined), size)]
        rows = rows[: len(rows) // 4 * 4] if drop else rows
        assert steps == [rows[at : at + 4] for at in range(0, len(rows), 4)]
    elif not drop:
        assert sorted(tokens_in(steps)) == joined


@settings(max_examples=15)
@given(SHORT, LEGS, st.booleans())
@pytest.mark.slow
def test_whole_samples_come_once_on_any_chain_of_ranks(lengths, legs, shuffle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_GROUP_SAMPLES", 6)
        data = documents(lengths).pack(8, split=False)
        steps = in_legs(data, legs, None, shuffle=shuffle, length=8)
        assert steps == job(data, 4, shuffle=shuffle)[0]
    rows = [row for step in steps for row in step]
    pieces = [
        list(same) for row in rows for _, same in itertools.groupby(row, lambda t: t // 10**4)
    ]
    assert sorted(pieces) == [one for one in tokens_of(lengths) if one]


def nested(kind, sources):
    a, b, c = (documents([*lengths, 3], number) for number, lengths in enumerate(sources))
    if kind == "packs":
        inner = al.mix({"b": b.pack(8), "c": c.pack(8, split=False)}, {"b": 1, "c": 2})
    else:
        inner = packed_mix({"b": b, "c": c}, {"b": 1, "c": 2}, 8, split=kind == "split")
    return al.mix({"a": a.pack(8), "rest": inner}, {"a": 0.3, "rest": 0.7})


@pytest.mark.parametrize("kind", ["packs", "split", "whole"])
@settings(max_examples=4)
@given(LENGTHS, SHORT, SHORT, LEGS, st.booleans())
@pytest.mark.slow
def test_a_nested_mix_resumes_on_any_ranks_and_repeats_evenly(kind, a, b, c, legs, shuffle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_GROUP_SAMPLES", 2)
        # Looking less far ahead spares these tiny sources thousands of epochs.
        patch.setattr("aioloader._data.fitted_rows._FIRST_DOCUMENTS", 4)
        patch.setattr("aioloader._engine.planner._ROWS_AT_A_TIME", 8)
        data = nested(kind, [a, b, c])
        steps = in_legs(data, legs, 6, shuffle=shuffle)
        assert steps == job(data, 4, steps=len(steps), shuffle=shuffle)[0]
    counts = Counter(tokens_in(steps))
    for number, lengths in enumerate([a, b, c][: 1 if kind == "whole" else 3]):
        times = [counts[token] for one in tokens_of([*lengths, 3], number) for token in one]
        assert max(times) - min(times) <= 1


@pytest.mark.parametrize("packs_first", [True, False])
def test_changing_the_mixture_repeats_and_loses_nothing(packs_first):
    sources = {name: documents([7, 0, 30, 2] * 20, number) for number, name in enumerate("abc")}
    mixtures = [{"a": 1, "b": 1}, {"a": 3, "c": 1}, {"a": 0, "b": 5, "c": 1}, {"a": 1, "b": 1}]
    seen, state = [], None
    for weights in mixtures:
        some = {name: sources[name] for name in weights}
        if packs_first:
            data = al.mix({name: one.pack(8) for name, one in some.items()}, weights)
        else:
            data = packed_mix(some, weights, 8)
        steps, state = job(data, 1, steps=21, state=state)
        seen += tokens_in(steps)
    for number in range(3):
        own = [token for token in seen if token // SOURCE == number]
        assert (
            own == list(itertools.chain(*tokens_of([7, 0, 30, 2] * 20, number)))[: len(own)] != []
        )


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=40), st.integers(1, 299))
@settings(max_examples=12)
def test_any_first_rows_hold_each_source_within_a_row_of_its_share(weights, cut):
    shares = np.array(weights) / sum(weights)
    sources = {str(number): [number] * 300 for number in range(len(weights))}
    data = al.mix(sources, dict(zip(sources, weights, strict=True)))

    def first_rows(count, state=None):
        with local(data, count) as loader:
            if state is not None:
                loader.load_state_dict(state)
            return next(iter(loader)), saved(loader)

    picks, _ = first_rows(300)
    counts = np.cumsum(picks[:, None] == np.arange(len(shares)), axis=0)
    assert np.abs(counts - np.arange(1, 301)[:, None] * shares).max() <= 1 + 1e-9
    _, state = first_rows(cut)
    assert first_rows(300 - cut, state)[0].tolist() == picks[cut:].tolist()


@pytest.mark.parametrize("mean", [15, 200, 500])
def test_best_fit_fills_97_percent(mean):
    lengths = np.random.default_rng(0).geometric(1 / mean, 30_000).clip(max=4096)
    fit, rows, rest = fitting.BestFit(4096), 0, lengths
    while len(rest):
        size = fit.group_size(rest) or len(rest)
        rows, rest = rows + fit.fit(rest[:size], 0).rows, rest[size:]
    assert lengths.sum() / (rows * 4096) > 0.97
