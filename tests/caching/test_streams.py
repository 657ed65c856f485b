"""``cache()`` on data with no index: the data's own order, no second call, and nothing stale."""

import collections
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import aioloader as al
from tests.caching.kit import entries, hidden, samples, write_shards
from tests.promises.kit import local, told
from tests.storage.helpers import disk_use

GOLDEN = Path(__file__).parents[1] / "golden" / "cached-stream-v2"
FILES, ROWS = 3, 1100


def streamed(folder, files=FILES, rows=ROWS):
    write_shards(folder, range(files), rows)
    return al.read_jsonl(folder / "*.jsonl", stream=True)


def passes(data, count, **options):
    with local(data, 50, collate_fn=list, **options) as loader:
        return [[sample for batch in loader for sample in batch] for _ in range(count)]


@pytest.mark.parametrize(
    ("shuffle", "workers"),
    [
        (False, {}),
        (al.Shuffle.FILES, {"num_workers": 2, "start_method": "fork"}),
        (True, {"num_workers": 2, "start_method": "spawn"}),
    ],
)
@pytest.mark.slow
def test_later_epochs_and_runs_have_the_uncached_order_and_only_check(
    tmp_path, calls, shuffle, workers
):
    def data():
        return streamed(tmp_path).map(lambda row: calls() or 2 * row["n"])

    options = {"shuffle": shuffle, "seed": 1}
    expected = passes(data(), 2, **options)
    calls.taken()
    assert passes(data().cache(tmp_path / "cache"), 2, **options, **workers) == expected
    assert calls.taken() == FILES * ROWS + 4
    assert passes(data().cache(tmp_path / "cache"), 1, **options, **workers) == expected[:1]
    assert calls.taken() < FILES * ROWS / 20


def test_a_cache_with_no_folder_lasts_as_long_as_its_dataset(tmp_path, calls):
    data = streamed(tmp_path).map(lambda row: calls() or row["n"]).cache()
    assert sorted(samples(data)) == sorted(samples(data, shuffle=True)) == list(range(FILES * ROWS))
    assert calls.taken() == FILES * ROWS


def test_blocks_do_not_depend_on_the_ranks_or_on_the_other_files(tmp_path, calls):
    def run(files, **options):
        data = streamed(tmp_path, files, 128).map(lambda row: calls() or row["n"])
        found = samples(data.cache(tmp_path / "cache", key="v1"), **options)
        return found, calls.taken() - 4

    found = [run(20, rank=rank, world_size=2, shuffle=True) for rank in range(2)]
    assert [count for _, count in found] == [10 * 128] * 2
    whole, count = run(21)
    assert sorted(whole) == list(range(21 * 128))
    assert 128 < count < 2 * 128


def test_a_changed_row_or_map_is_never_served(tmp_path, monkeypatch):
    def run(offset=0):
        rows = al.read_jsonl(tmp_path / "0.jsonl", stream=True)
        data = rows.map(lambda row: row["n"] + offset + hidden("SHIFT"))
        return samples(data.cache(tmp_path / "cache"))

    write_shards(tmp_path, [0])
    assert run() == list(range(10))
    path = tmp_path / "0.jsonl"
    path.write_text(path.read_text().replace("5", "7"))
    numbers = [0, 1, 2, 3, 4, 7, 6, 7, 8, 9]
    assert run() == numbers
    assert run(10) == [n + 10 for n in numbers]
    monkeypatch.setenv("HIDDEN_SHIFT", "100")
    assert run() == [n + 100 for n in numbers]


def test_a_file_that_the_map_reads_is_checked_in_every_pass(tmp_path):
    (odd := tmp_path / "odd").write_text("4")
    data = streamed(tmp_path, 1, 10).map(lambda row: row["n"] == int(odd.read_text()))
    with local(data.cache(tmp_path / "cache", key="v1"), 10, collate_fn=list) as loader:
        assert [batch.index(True) for batch in loader] == [4]
        odd.write_text("05")
        assert [batch.index(True) for batch in loader] == [5]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_coroutine_is_awaited_once_for_each_row(tmp_path, workers):
    async def ask(row):
        asked.append(row["n"])
        return {"answer": row["n"]}

    asked = []
    for _ in range(2):
        data = streamed(tmp_path, 2, 100).map(ask).map(lambda row: row["answer"])
        found = samples(data.cache(tmp_path / "cache", key="v1"), shuffle=True, num_workers=workers)
        assert sorted(found) == sorted(asked) == list(range(200))


def test_a_failure_is_named_at_its_turn_and_never_outlives_its_cause(tmp_path, monkeypatch):
    def data():
        rows = streamed(tmp_path, 1, 100).map(
            lambda row: row["n"] + 0 // (row["n"] - hidden("BAD"))
        )
        return rows.cache(tmp_path / "cache", key="v1")

    monkeypatch.setenv("HIDDEN_BAD", "60")
    assert samples(data(), on_error="skip") == [n for n in range(100) if n != 60]
    with local(data(), 50, collate_fn=list) as loader:
        batches = iter(loader)
        assert next(batches) == list(range(50))
        with pytest.raises(ZeroDivisionError) as raised:
            next(batches)
    assert "line 61 of" in told(raised.value)
    monkeypatch.setenv("HIDDEN_BAD", "-1")
    assert samples(data()) == list(range(100))


def test_what_cannot_be_stored_is_named(tmp_path):
    data = streamed(tmp_path, 1, 10).map(lambda row: {1} if row["n"] == 6 else 1).cache()
    with pytest.raises(TypeError, match="cannot store a set") as raised:
        samples(data, on_error="skip")
    assert "line 7 of" in told(raised.value)


def test_a_stream_larger_than_its_cache_is_still_right(tmp_path):
    cache = al.Cache(tmp_path / "cache", 400_000)
    data = streamed(tmp_path, 12, 200).map(lambda row: f"{row['n']:500}")
    assert passes(data.cache(cache), 2, shuffle=True) == passes(data, 2, shuffle=True)
    assert disk_use(cache.path) < 2 * cache.max_bytes


def test_two_caches_may_share_a_folder_and_a_key(tmp_path):
    for _ in range(2):
        first = streamed(tmp_path, 1, 10).map(lambda row: row["n"])
        first = first.cache(tmp_path / "cache", key="v1")
        second = first.map(lambda n: n + 100).cache(tmp_path / "cache", key="v1")
        assert (samples(second), samples(first)) == (list(range(100, 110)), list(range(10)))


def test_a_map_may_change_a_wide_row_in_place(tmp_path, calls):
    def grow(rows):
        for row in rows:
            calls()
            row["n"] += 1
        return rows

    lines = [json.dumps({"n": n, "unread": "x" * 5000}) for n in range(20)]
    (tmp_path / "0.jsonl").write_text("\n".join(lines))
    for _ in range(2):
        calls.taken()
        rows = al.read_jsonl(tmp_path / "0.jsonl", columns=["n"], stream=True)
        found = samples(rows.map_many(grow).cache(tmp_path / "cache"))
        assert found == [{"n": n + 1} for n in range(20)]
    assert calls.taken() == 4 + 2


def test_an_executors_workers_fill_the_cache(tmp_path, calls):
    data = streamed(tmp_path, 2, 100).map(lambda row: calls() or row["n"]).cache(tmp_path / "cache")
    with ThreadPoolExecutor(2) as executor:
        first, second = passes(data, 2, num_workers=2, executor=executor)
    assert sorted(first) == sorted(second) == list(range(200))
    assert calls.taken() == 200 + 4


def test_a_stored_folder_is_served_under_its_key(tmp_path):
    async def ask(row):
        raise AssertionError("The answer was paid for before.")

    folder = shutil.copytree(GOLDEN, tmp_path / "cache")
    stored, rows = entries(folder), streamed(tmp_path, 2, 10)
    assert samples(rows.map(ask).cache(folder, key="answers")) == [f"said {n}" for n in range(20)]
    squares = rows.map(lambda row: row["n"] ** 2).cache(folder, key="squares")
    assert samples(squares) == [n * n for n in range(20)]
    assert entries(folder) == stored


# Maps over any other data with no index.


class Numbers(al.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


async def later(row):
    return row


def flat_mapped(rows, calls):
    return rows.flat_map(lambda row: calls() or [row["n"], row["n"] + 1000])


def lazily_filtered(rows, calls):
    rows = rows.map(later).map(lambda row: calls() or row["n"])
    return rows.filter(lambda n: n % 3)


def taken_from_a_mix(rows, calls):
    sources = {
        "a": rows.map(lambda row: calls() or row["n"]),
        "b": rows.map(lambda row: calls() or -1 - row["n"]),
    }
    return al.mix(sources, {"a": 1, "b": 1}).take(800)


@pytest.mark.parametrize("key", [None, "v1"])
@pytest.mark.parametrize("make", [flat_mapped, lazily_filtered, taken_from_a_mix])
def test_no_map_on_either_side_of_a_step_runs_again_in_another_order(tmp_path, calls, make, key):
    def data():
        return make(al.read_jsonl(tmp_path / "*.jsonl"), calls).map(lambda n: calls() or 2 * n)

    write_shards(tmp_path, range(4), 100)
    expected = passes(data(), 2, shuffle=True)
    each_epoch = calls.taken() / 2
    with local(data().cache(tmp_path / "cache", key=key), 50, True, collate_fn=list) as loader:
        for epoch, most in zip(expected, [1.1 * each_epoch, 0], strict=True):
            assert [sample for batch in loader for sample in batch] == epoch
            assert calls.taken() <= most
    again = data().cache(tmp_path / "cache", key=key)
    assert passes(again, 1, shuffle=True, num_workers=2) == expected[:1]
    assert calls.taken() < each_epoch / 10


def test_the_maps_before_a_pack_are_cached(tmp_path, calls):
    rows = streamed(tmp_path, 2, 50).map(lambda row: calls() or [row["n"] + 1] * 3).pack(10)
    first, second = passes(rows.map(lambda row: row["input_ids"].tolist()).cache(), 2, shuffle=True)
    assert first != second
    assert collections.Counter(sum(second, [])) == dict.fromkeys(range(1, 101), 3)  # noqa: RUF017
    assert calls.taken() == 100


def test_an_iterable_that_changes_has_only_its_new_items_mapped(tmp_path, calls):
    numbers = Numbers(list(range(100)))
    data = numbers.map(lambda n: calls() or -n).cache()
    assert samples(data) == [-n for n in range(100)]
    numbers.numbers = [500, *range(99, 50, -1)]
    calls.taken()
    assert samples(data) == [-n for n in numbers.numbers]
    assert calls.taken() == 1


@pytest.mark.parametrize("kind", [int, Path], ids=["stored inputs", "other inputs"])
def test_a_later_run_checks_an_iterables_samples(tmp_path, monkeypatch, kind):
    for shift in (0, 0, 7):
        monkeypatch.setenv("HIDDEN_SHIFT", str(shift))
        data = Numbers([kind(str(n)) for n in range(120)])
        data = data.map(lambda n: int(str(n)) + hidden("SHIFT")).cache(tmp_path, key="v1")
        assert samples(data) == list(range(shift, 120 + shift))


def test_a_setting_that_the_script_changes_between_epochs_is_followed():
    settings = {"shift": 0}
    data = Numbers(range(120)).map(lambda n: n + settings["shift"]).cache()
    for shift in (0, 7):
        settings["shift"] = shift
        assert samples(data) == list(range(shift, 120 + shift))


def test_equal_inputs_each_keep_their_own_answer(tmp_path):
    async def ask(prompt):
        asked.append(prompt)
        return len(asked)

    asked = []
    for _ in range(2):
        data = Numbers(["same"] * 120).map(ask).cache(tmp_path, key="v1")
        assert [sorted(epoch) for epoch in passes(data, 2)] == [list(range(1, 121))] * 2


def test_an_iterables_failure_is_named_or_skipped():
    data = Numbers([2, 1, 0, 4]).map(lambda n: 4 // n).cache()
    assert samples(data, on_error="skip") == [2, 4, 1]
    with pytest.raises(ZeroDivisionError) as raised:
        samples(data)
    assert "sample 2" in told(raised.value)


@pytest.mark.falls_back("cannot look into")
def test_an_input_that_cannot_be_looked_into_is_refused():
    with pytest.raises(TypeError, match="cannot look into"):
        samples(Numbers([lambda: 1]).map(callable).cache(), on_error="skip")


def test_a_stored_folder_of_an_iterables_samples_is_served_under_its_key(tmp_path):
    async def ask(prompt):
        raise AssertionError("The answer was paid for before.")

    data = Numbers(["b", "a"]).map(ask).cache(shutil.copytree(GOLDEN, tmp_path / "c"), key="each")
    assert samples(data) == ["said b", "said a"]
