"""A mix's shares, epochs, passes and states."""

import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

import aioloader as al
from tests.packing.kit import documents, indexed, job, packed_mix
from tests.promises.kit import flat, local, plain, saved, told

GOLDEN = Path(__file__).parent.parent / "golden" / "cursors-v2.json"
SOURCES = {"a": range(10), "b": range(100, 107)}
WEIGHTS = {"a": 0.75, "b": 0.25}


def first(loader, steps):
    return flat(map(plain, itertools.islice(loader, steps)))


def test_sources_go_round_in_new_orders_and_stats_count_them():
    with local(al.mix(SOURCES, WEIGHTS), 4, True) as loader:
        rows = first(loader, 10)
        sources = loader.stats().sources
    a = [row for row in rows if row < 100]
    assert sorted(a[:10]) == sorted(a[10:20]) == list(range(10))
    assert a[:10] != a[10:20]
    assert {name: (s.rows, s.epochs) for name, s in sources.items()} == {"a": (30, 3), "b": (10, 1)}


def test_a_sources_order_and_draws_follow_from_the_seed_and_its_name_alone():
    noisy = indexed(range(5)).random_map(lambda row, rng: row + rng.integers(1, 99) / 100)

    def own(others):
        with local(al.mix({"a": noisy, **others}, dict.fromkeys(["a", *others], 1)), 1, True) as it:
            return [row for row in first(it, 30) if row < 100][:10]

    assert own({}) == own({"0": range(100, 103), "z": [200]})
    assert len(set(own({}))) > 7


def test_a_new_pass_goes_on_and_set_epoch_does_not_move_it():
    with local(al.mix(SOURCES, WEIGHTS), 2, True) as loader:
        whole = first(loader, 9)
    with local(al.mix(SOURCES, WEIGHTS), 2, True) as loader:
        passes = []
        for epoch in range(3):
            loader.set_epoch(epoch)
            passes += first(loader, 3)
            loader.close()
    assert passes == whole


def test_a_state_from_before_the_first_batch_loads():
    with local(data := al.mix(SOURCES, WEIGHTS).map(lambda row: 1 / 0), 2) as loader:
        with pytest.raises(ZeroDivisionError):
            first(loader, 1)
        state = saved(loader)
    assert state == saved(local(data, 2))
    local(data, 2).load_state_dict(state)


def test_no_rank_is_stuck_with_one_source():
    with local(al.mix(SOURCES, {"a": 1, "b": 1}), 1, rank=0, world_size=2) as loader:
        assert min(Counter(row < 100 for row in first(loader, 60)).values()) in range(15, 31)


@pytest.mark.slow
def test_a_hundred_small_cached_sources(monkeypatch):
    # Looking less far ahead spares these tiny sources thousands of epochs.
    monkeypatch.setattr("aioloader._engine.planner._ROWS_AT_A_TIME", 50)
    names = {f"s{number}": number for number in range(100)}
    sources = {name: documents([3, 4], number).pack(8) for name, number in names.items()}
    steps, state = job(al.mix(sources, dict.fromkeys(names, 1)), 50, steps=2)
    assert sorted(row[0] // 10**8 for row in flat(steps)) == list(range(100))
    assert len(json.dumps(state)) < 30_000


def test_new_and_absent_sources_are_logged_and_changed_data_is_refused(caplog):
    with local(al.mix(SOURCES, WEIGHTS), 2) as loader:
        first(loader, 3)
        state = saved(loader)
    local(al.mix({"a": range(10), "c": [1]}, {"a": 1, "c": 1})).load_state_dict(state)
    assert "'c' is new" in caplog.text
    assert "'b' is absent" in caplog.text
    with pytest.raises(al.StateError, match=r"source 'a'.* 11 rows"):
        local(al.mix({"a": range(11)}, {"a": 1})).load_state_dict(state)


def test_a_failing_sample_is_named_with_its_source():
    data = al.mix(SOURCES, WEIGHTS).map(lambda row: row + 0 // (row - 101))
    with local(data, 4, on_error="skip") as loader:
        first(loader, 3)
        assert loader.stats().skipped == [("b", 1)]
    with local(data, 4) as loader, pytest.raises(ZeroDivisionError) as raised:
        first(loader, 3)
    assert "sample ('b', 1)" in told(raised.value)


def test_packing_a_mixs_whole_samples_fixes_the_mixture():
    sources = {"a": documents([3] * 9), "b": documents([2] * 9, 1)}
    data = packed_mix(sources, WEIGHTS, 8, split=False)
    _, state = job(data, 2, steps=2)
    with pytest.raises(al.StateError, match="cannot change on resume"):
        job(packed_mix(sources, {"a": 1, "b": 1}, 8, split=False), 2, state=state)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: al.mix(SOURCES, {"a": 1}), "same names"),
        (lambda: al.mix(SOURCES, {"a": 1, "b": -1}), "weight of 'b'"),
        (lambda: al.mix(SOURCES, {"a": 1, "b": float("nan")}), "weight of 'b'"),
        (lambda: al.mix(SOURCES, {"a": 0, "b": 0}), "above 0"),
        (lambda: al.mix([[1]], [1]), "two mappings"),
        (lambda: al.mix({"a": 1}, {"a": 1}), "'a' cannot be mixed"),
        (
            lambda: al.mix({"a": indexed([]).pack(4), "b": indexed([]).pack(8)}, WEIGHTS),
            "one length",
        ),
        (lambda: len(local(al.mix(SOURCES, WEIGHTS))), "endless"),
        (lambda: local(al.mix(SOURCES, WEIGHTS)).count_steps(), "endless"),
        (lambda: local(al.mix(SOURCES, WEIGHTS), in_order=False), "in_order"),
        (lambda: job(al.mix({"a": [], "b": [1]}, {"a": 1e-9, "b": 1}), 1), "'a' is empty"),
        (lambda: job(al.mix({"a": documents([0]).pack(4)}, {"a": 1}), 1), "'a' is empty"),
        (lambda: job(packed_mix({"a": documents([0])}, {"a": 1}, 4), 1), "'a' is empty"),
    ],
)
def test_a_misuse_is_named(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def golden_jobs():
    """Return what each kind of cursor gives after a save point, with the state at that point."""

    def source(number):
        lengths = [(7 * at + number) % 13 for at in range(1500)]
        return documents(lengths, number).random_map(lambda ids, rng: ids[rng.integers(2) :])

    both = {"a": source(1), "b": source(2)}
    datasets = {
        "split": source(0).pack(16),
        "whole": source(0).pack(16, split=False),
        "mix": al.mix({name: one.pack(16) for name, one in both.items()}, WEIGHTS),
        "packed mix": packed_mix(both, WEIGHTS, 16),
    }
    return {name: (data, {"shuffle": True, "seed": 3}) for name, data in datasets.items()}


@pytest.mark.parametrize("kind", ["split", "whole", "mix", "packed mix"])
def test_a_stored_state_gives_the_stored_rows(kind):
    golden, (data, options) = json.loads(GOLDEN.read_text())[kind], golden_jobs()[kind]
    steps, _ = job(data, 2, steps=3, state=golden["state"], **options)
    assert json.loads(json.dumps(steps)) == golden["rows"]
