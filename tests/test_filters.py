"""What a filter promises about samples that fail, change or do not pickle."""

import itertools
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
