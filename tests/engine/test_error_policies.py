"""What ``on_error="skip"`` and ``on_error="replace"`` deliver, record and refuse."""

import json
import os

import numpy as np
import pytest

import aioloader as al


class Check:
    """Fails for some numbers. It changes its sample in place, as many maps do."""

    def __init__(self, bad):
        self.bad = bad

    def __call__(self, sample):
        number = sample.pop("number")
        if number in self.bad:
            raise LookupError(f"no {number}")
        sample["input_ids"] = [number]
        return sample

    async def awaited(self, sample):
        return self(sample)


class Records:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ({"number": number} for number in range(self.count))


def record(number):
    return {"number": number}


def indexed(count):
    return al.dataset(list(range(count))).map(record)


KINDS = {
    "indexed": lambda count, check: indexed(count).map(check),
    "awaited": lambda count, check: indexed(count).map(check.awaited),
    "stream": lambda count, check: al.dataset(Records(count)).map(check),
    "awaited stream": lambda count, check: al.dataset(Records(count)).map(check.awaited),
}
LATER_STEPS = {
    "filter": lambda data, folder: data.filter(lambda sample: True),
    "flat_map": lambda data, folder: data.flat_map(lambda sample: [sample]),
    "pack": lambda data, folder: data.pack(1),
    "cache": lambda data, folder: data.cache(folder, key="test"),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def loader_for(data, batch_size=4, on_error="skip", **options):
    return al.DataLoader(data, batch_size, on_error=on_error, **{"num_workers": 0} | options)


def ids(batch):
    return np.ravel(batch["input_ids"]).tolist()


def run(data, *arguments, **options):
    with loader_for(data, *arguments, **options) as loader:
        return [ids(batch) for batch in loader], loader.stats()


@every_kind
@pytest.mark.parametrize("workers", [0, 2])
def test_on_one_rank_an_emptied_step_is_dropped(kind, workers):
    bad = [*range(4), *range(7, 17), 20]
    batches, stats = run(KINDS[kind](21, Check(bad)), num_workers=workers)
    assert batches == [[4, 5, 6], [17, 18, 19]]
    assert (stats.skipped, stats.batches, stats.samples) == (bad, 2, 6)


@every_kind
def test_a_resume_among_bad_samples_is_exact(kind):
    data = KINDS[kind](16, Check([*range(4, 8), *range(12, 16)]))
    with loader_for(data) as loader:
        states = [loader.state_dict() for _ in loader]
    for state, rest in zip(states, [[[8, 9, 10, 11]], []], strict=True):
        with loader_for(data) as loader:
            loader.load_state_dict(state)
            assert [ids(batch) for batch in loader] == rest


@pytest.mark.parametrize(
    ("kind", "batch_size"), [*((kind, 64) for kind in KINDS), ("awaited", 2048)]
)
def test_a_thousand_failures_in_a_row_end_the_pass(kind, batch_size):
    batches, _ = run(KINDS[kind](2000, Check({*range(1, 1000), *range(1001, 2000)})), batch_size)
    assert [number for batch in batches for number in batch] == [0, 1000]
    with pytest.raises((LookupError, al.DataError), match=r"no \d+") as caught:
        run(KINDS[kind](1100, Check(range(10, 1010))), batch_size)
    assert "1,000 samples in a row" in caught.value.__notes__[-1]


@every_kind
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_pass_that_delivers_nothing_raises(kind, on_error):
    with pytest.raises(LookupError, match=r"no \d"):
        run(KINDS[kind](10, Check(range(10))), on_error=on_error)


@pytest.mark.parametrize("later", LATER_STEPS)
@every_kind
class TestBeforeAnotherStep:
    def test_a_run_of_bad_samples_is_skipped(self, kind, later, tmp_path):
        data = LATER_STEPS[later](KINDS[kind](100, Check(range(5, 90))), tmp_path)
        batches, stats = run(data)
        assert [number for batch in batches for number in batch] == [*range(5), *range(90, 100)]
        assert sorted(stats.skipped) == list(range(5, 90))

    def test_replace_keeps_the_batches_full(self, kind, later, tmp_path):
        data = LATER_STEPS[later](KINDS[kind](32, Check(range(2, 14))), tmp_path)
        batches, stats = run(data, on_error="replace")
        assert {len(batch) for batch in batches} == {4}
        assert set(np.ravel(batches)) == {0, 1, *range(14, 32)}
        assert sorted(stats.skipped) == list(range(2, 14))

    @pytest.mark.parametrize(("count", "bad"), [(10, range(10)), (1200, range(50, 1150))])
    def test_too_many_failures_raise(self, kind, later, count, bad, tmp_path):
        data = LATER_STEPS[later](KINDS[kind](count, Check(bad)), tmp_path)
        with pytest.raises((LookupError, al.DataError), match=r"no \d"):
            run(data, 64)


@every_kind
@pytest.mark.parametrize(
    "bad", [range(8, 24), range(200), [240], [241]], ids=["middle", "start", "last", "very last"]
)
def test_several_ranks_take_equal_steps(kind, bad):
    data = KINDS[kind](242, Check(bad))
    ranks = [run(data, rank=rank, world_size=2) for rank in range(2)]
    assert [len(batches) for batches, _ in ranks] == [31, 31]
    delivered = [number for batches, _ in ranks for batch in batches for number in batch]
    assert set(delivered) == set(range(242)) - set(bad)
    assert len(delivered) - len(set(delivered)) == sum(stats.padded for _, stats in ranks)
    assert sorted(key for _, stats in ranks for key in stats.skipped) == list(bad)


@every_kind
def test_padded_sample_fills_a_rank_that_has_nothing(kind):
    options = {"rank": 1, "world_size": 2, "padded_sample": {"input_ids": [-1]}}
    batches, stats = run(KINDS[kind](16, Check(range(8))), **options)
    assert (batches[0], len(batches), stats.padded) == ([-1], 2, 1)


def test_a_sampler_in_a_job_of_several_ranks_keeps_its_steps_and_its_samples(monkeypatch):
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "2")
    batches, _ = run(KINDS["indexed"](1000, Check(range(4, 8))), sampler=range(12))
    assert len(batches) == 3
    assert set(batches[1]) <= {8, 9, 10, 11}


@every_kind
@pytest.mark.parametrize("batch_size", [1, 4])
def test_replace_fills_each_place_by_the_seed(kind, batch_size):
    bad = [0, 1, 2, 3, 5, *range(16, 24), 39]
    data = KINDS[kind](40, Check(bad))
    batches, stats = run(data, batch_size, "replace")
    delivered = np.ravel(batches).tolist()
    assert len(delivered) == stats.samples == 40
    assert [at for at, number in enumerate(delivered) if at != number] == bad
    assert set(delivered).isdisjoint(bad)
    assert sorted(stats.skipped) == bad
    assert run(data, batch_size, "replace", num_workers=2)[0] == batches
    if batch_size > 1:
        assert run(data, batch_size, "replace", seed=1)[0] != batches


@pytest.mark.parametrize("kind", ["indexed", "awaited"])
def test_stand_ins_come_from_the_whole_dataset_and_survive_a_resume(kind):
    data = KINDS[kind](400, Check(range(0, 400, 7)))
    options = {"on_error": "replace", "shuffle": True}
    with loader_for(data, 8, **options) as loader:
        batches, states = zip(*[(ids(one), loader.state_dict()) for one in loader], strict=True)
    assert sum(len(set(batch)) < 8 for batch in batches) < 5
    with loader_for(data, 8, **options) as loader:
        loader.load_state_dict(states[20])
        assert tuple(ids(batch) for batch in loader) == batches[21:]


@every_kind
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("on_error", "ranks"), [("replace", 1), ("skip", 2)])
def test_an_emptied_step_is_filled_alike_after_a_resume(kind, cached, on_error, ranks, tmp_path):
    data = KINDS[kind](48, Check([*range(8), *range(16, 40)]))
    if cached:
        data = data.cache(tmp_path, key="test")
    with loader_for(data, 4, on_error, rank=0, world_size=ranks) as loader:
        batches, states = zip(*[(ids(one), loader.state_dict()) for one in loader], strict=True)
    for done, state in enumerate(states[:-1], 1):
        with loader_for(data, 4, on_error, rank=0, world_size=ranks) as loader:
            loader.load_state_dict(state)
            assert tuple(ids(batch) for batch in loader) == batches[done:]


def crash_on_three(number):
    if number == 3:
        os._exit(1)
    return {"input_ids": [number]}


def test_a_sample_that_kills_its_worker_is_replaced():
    data = al.dataset(list(range(8))).map(crash_on_three)
    batches, stats = run(data, on_error="replace", num_workers=1)
    assert batches[0][:3] == [0, 1, 2]
    assert batches[0][3] != 3
    assert stats.skipped == [3]


@pytest.mark.parametrize("later", [None, *LATER_STEPS])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_skip_names_its_file_and_row(awaited, stream, later, tmp_path, caplog):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(record(number)) + "\n" for number in range(8)))
    check = Check([5])
    data = al.read_jsonl(path, stream=stream).map(check.awaited if awaited else check)
    _, stats = run(data if later is None else LATER_STEPS[later](data, tmp_path / "cache"))
    (reason,) = stats.skip_reasons
    assert reason.startswith("LookupError: no 5 (")
    assert reason.count("rows.jsonl") == 1
    assert reason in caplog.text
