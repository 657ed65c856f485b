"""``BucketSampler``: its batches, its ranks and its resume."""

import itertools
import json
from fractions import Fraction

import numpy as np
import pytest

import aioloader as al
from tests.packing.kit import indexed
from tests.promises.kit import flat, local, saved, told

LENGTHS = np.random.default_rng(0).lognormal(3, 0.8, 2500).astype(int).clip(0, 200)
DATA = indexed([{"id": at, "ids": [1] * size, "size": size} for at, size in enumerate(LENGTHS)])


def ids(samples):
    return [sample["id"] for sample in samples]


def run(sampler, steps=None, state=None, data=DATA, **options):
    with local(data, batch_sampler=sampler, collate_fn=ids, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, steps)), saved(loader)


def test_batches_fit_the_budget_with_little_padding():
    batches, _ = run(al.BucketSampler(LENGTHS, 400, max_samples=32))
    assert sorted(flat(batches)) == list(range(2500))
    cells = [len(batch) * LENGTHS[batch].max() for batch in batches]
    assert max(cells) <= 400
    assert max(map(len, batches)) == 32
    assert LENGTHS.sum() / sum(cells) > 0.9
    assert batches == list(al.BucketSampler(LENGTHS, 400, max_samples=32))
    # A stored state names this order, so it must never change.
    assert [batch[:3] for batch in batches[:2]] == [[959, 213, 2248], [1653, 1702, 511]]


def test_lengths_may_be_a_column_or_a_function():
    expected, _ = run(al.BucketSampler(LENGTHS, 400))
    assert run(al.BucketSampler("ids", 400))[0] == expected
    assert run(al.BucketSampler("size", 400))[0] == expected
    assert (
        run(al.BucketSampler(lambda sample: len(sample["ids"]), 400), num_workers=2)[0] == expected
    )


def test_whole_batches_are_dealt_and_resume_on_other_ranks():
    sampler = al.BucketSampler(LENGTHS, 400)
    whole, _ = run(sampler)
    before = [run(sampler, 70, rank=rank, world_size=2) for rank in range(2)]
    assert before[0][1] == before[1][1]
    fill = {"state": before[0][1], "world_size": 7, "padded_sample": {"id": -1}}
    after = [run(sampler, rank=rank, **fill)[0] for rank in range(7)]
    dealt = flat(zip(*(batches for batches, _ in before), strict=True)) + flat(
        zip(*after, strict=True)
    )
    assert dealt[: len(whole)] == whole
    assert dealt[len(whole) :] == [[-1]] * (len(dealt) - len(whole)) != []
    with pytest.raises(al.StateError, match="max_tokens=400"):
        run(al.BucketSampler(LENGTHS, 500), state=before[0][1])
    with pytest.raises(al.StateError, match="other lengths"):
        run(al.BucketSampler(LENGTHS + 1, 400), state=before[0][1])


def test_each_epoch_is_new_and_can_be_counted():
    with local(DATA, batch_sampler=al.BucketSampler(LENGTHS, 2000), collate_fn=ids) as loader:
        assert loader.count_steps() == len(first := list(loader))
        assert list(loader) != first


def test_a_long_sample_is_named_or_skipped():
    sampler, data = al.BucketSampler([1, 9, 2], 8), DATA[:3]
    with pytest.raises(ValueError, match="max_tokens=8") as raised:
        run(sampler, data=data)
    assert "sample 1" in told(raised.value)
    with local(data, batch_sampler=sampler, collate_fn=ids, on_error="skip") as loader:
        assert sorted(flat(loader)) == [0, 2]
        assert loader.stats().skipped == [1]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: al.BucketSampler([1], 0), "max_tokens"),
        (lambda: al.BucketSampler([1], 4, max_samples=0), "max_samples"),
        (lambda: al.BucketSampler(["1"], 4), "lengths"),
        (lambda: al.BucketSampler([1, float("nan")], 4), "sample 1 is nan"),
        (lambda: al.BucketSampler([1], float("inf")), "max_tokens"),
        (lambda: run(al.BucketSampler(lambda _: float("nan"), 4)), "cannot be nan"),
        (lambda: run(al.BucketSampler(lambda _: "2", 4)), "not a str"),
        (lambda: run(al.BucketSampler(lambda _: 0.31, 0.3)), "0.31 does not fit max_tokens=0.3"),
        (lambda: run(al.BucketSampler([1], 4)), "1 lengths, but the dataset has 2500"),
        (lambda: list(al.BucketSampler("ids", 4)), "sequence of lengths"),
        (lambda: local(DATA, sampler=al.BucketSampler("ids", 4)), "as batch_sampler"),
    ],
)
def test_a_misuse_is_named(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "clip",
    [
        lambda n: np.zeros((1, 20 + n)),
        lambda n: np.zeros((1 + n % 2, 20 + n)),
        lambda n: np.zeros((1, 1000)),
        lambda n: np.zeros((80, 20 + n)),
        lambda n: [[0] * (20 + n)],
        lambda n: (16_000, np.zeros(20 + n)),
        lambda n: {"bytes": bytes(20 + n), "path": "a.wav"},
    ],
)
def test_a_column_whose_len_is_not_its_length_is_refused(clip, on_error):
    data = [{"audio": clip(n)} for n in range(10)]
    buckets = al.BucketSampler("audio", 8000)
    with pytest.raises(ValueError, match=r"length of 'audio'.*function of the sample"):
        list(
            al.DataLoader(
                data, batch_sampler=buckets, collate_fn=len, num_workers=0, on_error=on_error
            )
        )


def test_the_keys_of_a_sample_are_not_its_length():
    buckets = al.BucketSampler(len, 8)
    with pytest.raises(ValueError, match=r"a record with the keys \['ids'\]"):
        list(al.DataLoader([{"ids": [1]}], batch_sampler=buckets, num_workers=0))


def test_frames_of_features_are_measured_along_their_first_axis():
    data = [{"frames": np.zeros((size, 512))} for size in (1, 1, 2, 2, 4)]
    buckets = al.BucketSampler("frames", 4)
    loader = al.DataLoader(data, batch_sampler=buckets, collate_fn=al.PadCollate(), num_workers=0)
    shapes = [batch["frames"].shape[:2] for batch in loader]
    assert sum(rows for rows, _ in shapes) == 5
    assert all(rows * longest <= 4 for rows, longest in shapes)


@pytest.mark.parametrize("unit", [1 / 64, 2.0**-40, 0.1])
def test_float_lengths_fit_exactly_in_any_unit(unit):
    whole = LENGTHS + 1
    seconds, limit = whole * unit, 401 * unit
    batches, _ = run(al.BucketSampler(seconds, limit))
    assert sorted(flat(batches)) == list(range(2500))
    assert all(len(one) * Fraction(seconds[one].max()) <= Fraction(limit) for one in batches)
    assert batches == run(al.BucketSampler(lambda sample: seconds[sample["id"]], limit))[0]
    assert batches == list(al.BucketSampler(seconds, limit))
    if unit != 0.1:  # Scaling by a power of two rounds nothing.
        assert batches == run(al.BucketSampler(whole, 401))[0]


def test_a_float_as_long_as_the_limit_fits_and_so_do_empty_samples():
    batches = list(al.BucketSampler([0.3, 0.0, 0.1, 0.1, 0.0], 0.3, shuffle=False))
    assert batches == [[0], [1, 4], [2, 3]]


def test_whole_floats_make_the_state_that_integers_make():
    assert run(al.BucketSampler(LENGTHS * 1.0, 400.0), 3) == run(al.BucketSampler(LENGTHS, 400), 3)


@pytest.mark.parametrize("kind", ["mix", "files", "iterable"])
def test_seconds_over_mixes_and_streams_come_once_across_a_resume(kind, tmp_path):
    clips = [{"id": at, "seconds": size / 7} for at, size in enumerate(LENGTHS[:1500].tolist())]
    if kind == "mix":
        halves = {"a": clips[:900], "b": clips[900:]}
        data = al.mix(halves, {"a": 1, "b": 1}, max_epochs={"a": 1, "b": 1})
    elif kind == "files":
        (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(clip)}\n" for clip in clips))
        data = al.read_jsonl(tmp_path / "a.jsonl", stream=True)
    else:
        data = type("Clips", (), {"__iter__": lambda self: iter(clips)})()
    sampler = al.BucketSampler("seconds", 30.5, shuffle=kind != "iterable")
    whole, _ = run(sampler, data=data)
    assert sorted(flat(whole)) == list(range(1500))
    assert all(len(one) * max(clips[at]["seconds"] for at in one) <= 30.5 for one in whole)
    first, state = run(sampler, 150, data=data)
    assert first + run(sampler, state=state, data=data)[0] == whole
