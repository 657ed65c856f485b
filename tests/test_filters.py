"""What a filter promises about samples that fail, change or do not pickle."""

import itertools
import random
import threading

import numpy as np
import pytest

import aioloader as al


class Locked:
    def __init__(self, number):
        self.number, self.lock = number, threading.Lock()


def loaded(data, collate_fn=list, **options):
    with al.DataLoader(data, 4, collate_fn=collate_fn, **options) as loader:
        return [sample for batch in loader for sample in batch]


@pytest.mark.falls_back("cannot pickle")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_what_a_stream_gives_to_a_map_before_a_filter_need_not_pickle(on_error):
    stream = al.dataset(Locked(number) for number in range(50))
    odd = stream.map(lambda sample: sample.number).filter(lambda number: number % 2)
    assert loaded(odd, num_workers=2, on_error=on_error) == list(range(1, 50, 2))


@pytest.mark.falls_back("cannot pickle")
def test_a_sample_that_a_lazy_filter_drops_need_not_pickle():
    stream = al.dataset(iter(range(50))).map(lambda n: n if n % 2 else Locked(n))
    odd = stream.filter(lambda sample: isinstance(sample, int))
    assert loaded(odd, num_workers=2) == list(range(1, 50, 2))


@pytest.mark.parametrize("is_local", [False, True])
def test_a_map_that_is_not_repeatable_is_noticed_in_samples_that_do_not_pickle(is_local):
    class Local:
        def __init__(self, number):
            self.number = number

    kind, calls = Local if is_local else Locked, itertools.count()
    data = al.dataset(range(8)).map(lambda _: kind(next(calls))).filter(lambda s: s.number < 8)
    with pytest.raises(al.DataError, match="not repeatable"):
        loaded(data, num_workers=0)


@pytest.mark.falls_back("ZeroDivisionError")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_map_that_fails_before_a_filter_names_that_sample_alone(num_workers):
    data = al.dataset(range(12)).map(lambda n: 1 / (n - 3)).filter(bool)
    with pytest.raises(ZeroDivisionError) as caught:
        loaded(data, num_workers=num_workers)
    assert [note for note in caught.value.__notes__ if "Raised by" in note] == [
        "Raised by sample 3."
    ]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_filter_at_open_sees_each_filling_of_a_reused_buffer(on_error):
    buffer = np.zeros(2, int)

    def fill(number):
        buffer[:] = number
        return buffer

    odd = al.dataset(range(12)).map(fill).filter(lambda row: row[0] % 2).map(lambda row: row[0])
    assert loaded(odd, num_workers=0, on_error=on_error) == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("edit", [list.reverse, lambda rows: rows[5].update(n=0)])
def test_a_list_that_is_edited_delivers_no_sample_that_its_filter_would_drop(edit, num_workers):
    rows = [{"n": number} for number in range(20)]
    odd = al.dataset(rows).filter(lambda row: row["n"] % 2)
    assert len(odd) == 10
    rows[1]["n"] = 101
    assert [row["n"] for row in loaded(odd, num_workers=num_workers)] == [101, *range(3, 20, 2)]
    edit(rows)
    with pytest.raises(al.DataError, match="has changed since the filter kept it"):
        loaded(odd, num_workers=num_workers)


def test_a_maps_index_error_is_not_taken_for_the_end_of_a_dataset():
    with pytest.raises(IndexError):
        list(al.dataset(range(8)).map(lambda n: "abc"[n]))


def test_a_lazy_filter_says_that_it_has_no_index():
    rows = al.dataset(obj=range(8)).take(n=4)
    lazy = rows.random_map(lambda n, rng: n).filter(bool)
    with pytest.raises(TypeError, match="'IterableDataset' has no len"):
        len(lazy)
    with pytest.raises(TypeError, match=r"filter\(bool\) has no index"):
        al.Subset(lazy, [0])
    with pytest.raises(TypeError, match=r"filter\(bool\) has no index"):
        rows + lazy


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_blocks_that_travel_together_draw_as_each_would_alone(on_error):
    def draws(fn):
        data = al.dataset(range(3000)).flat_map(fn)
        return loaded(data, num_workers=2, on_error=on_error)

    def one(number):
        return [(number, random.random())]

    # So large a sample keeps every job to one block.
    ballast = bytes(1 << 17)
    alone = al.dataset(range(640)).flat_map(lambda n: [(*one(n)[0], np.frombuffer(ballast, "u1"))])
    expected = loaded(alone.map(lambda sample: sample[:2]), num_workers=2, on_error=on_error)
    assert draws(one)[:640] == expected


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_samples_before_a_failure_in_a_flat_map_are_delivered(num_workers):
    data = al.dataset(range(3000)).flat_map(lambda n: [n + 0 // (n - 2005)])
    seen = []
    loader = al.DataLoader(data, 4, num_workers=num_workers)
    with loader, pytest.raises(ZeroDivisionError) as caught:
        seen.extend(itertools.chain.from_iterable(loader))
    assert seen == list(range(2004))
    assert [note for note in caught.value.__notes__ if note.startswith("Raised by")] == [
        "Raised by sample 2005."
    ]
    assert set(vars(caught.value)) == {"__notes__"}


@pytest.mark.parametrize(
    "make",
    [np.float32, lambda n: np.full(3, n), lambda n: {"a": [n]}, lambda n: (1 << 70) + n],
    ids=["number", "array", "nested", "huge"],
)
def test_a_sample_of_any_kind_is_judged_again_only_if_it_has_changed(make):
    def first_sight(sample):
        is_new = repr(sample) not in seen
        seen.add(repr(sample))
        return is_new

    seen = set()
    assert len(loaded(al.dataset(range(8)).map(make).filter(first_sight), num_workers=0)) == 8
    calls, seen = itertools.count(), set()
    changing = al.dataset(range(8)).map(lambda _: make(next(calls) % 9)).filter(first_sight)
    with pytest.raises(al.DataError, match="not repeatable"):
        loaded(changing, num_workers=0)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_predicate_may_remember_samples_and_change_them(is_mapped, num_workers):
    def first_sight(row):
        text = row.pop("text")
        is_new = text not in seen
        seen.add(text)
        return is_new

    seen, data = set(), al.dataset([{"n": n, "text": n // 2} for n in range(5000)])
    unique = (data.map(dict) if is_mapped else data).filter(first_sight)
    assert [row["n"] for row in loaded(unique, num_workers=num_workers)] == [*range(0, 5000, 2)]


@pytest.mark.parametrize("options", [{}, {"timeout": 60}])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_predicate_may_open_another_filter(is_mapped, options):
    odd, data = al.dataset(range(8)).filter(lambda n: n % 2), al.dataset(range(8))
    few = (data.map(int) if is_mapped else data).filter(lambda n: n < len(odd))
    assert loaded(few, num_workers=0, **options) == [0, 1, 2, 3]
