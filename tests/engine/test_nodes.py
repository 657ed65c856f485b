"""What the public datasets gain from being thin covers over a tree of nodes."""

import copy
import threading

import numpy as np
import pytest

import aioloader as al
from tests.support import fallbacks
from tests.support.fixtures import server  # noqa: F401

PUBLIC = {"map", "random_map", "filter", "open", "arrays", "dataset", "indices", "datasets"}
"""The members of the classes below that the first release had, which a subclass must respect."""
LATER = {"map_many", "cache", "pack", "flat_map", "take", "repeat", "schema", "_repr_html_"}
ENGINES = {
    *("node", "inputs", "inner", "keys", "route", "target", "source", "stream", "parts", "traits"),
    *("layout", "hold", "prefetch", "read", "gather", "dtypes", "select", "locate", "cursor"),
}
WORDS = ENGINES | LATER
NAMES = (WORDS | {f"_{name}" for name in WORDS | PUBLIC}) - PUBLIC


class Numbers(al.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return (range(6)[index],)


class Counting(al.IterableDataset):
    def __iter__(self):
        return ((number,) for number in range(6))


def ids(dataset, **options):
    with al.DataLoader(dataset, 4, **options) as loader:
        return [number for (column,) in loader for number in column.tolist()]


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (Numbers, ()),
        (Counting, ()),
        (al.ArrayDataset, (np.arange(6),)),
        (al.Subset, (Numbers(), range(6))),
        (al.ConcatDataset, ([[(0,), (1,)], al.Subset(Numbers(), range(2, 6))],)),
    ],
    ids=["Dataset", "IterableDataset", "ArrayDataset", "Subset", "ConcatDataset"],
)
def test_a_subclass_may_use_any_attribute_name(base, arguments):
    class Mine(base):
        def __init__(self):
            super().__init__(*arguments)
            for name in NAMES:
                setattr(self, name, "mine")

    data = Mine()
    assert ids(data, num_workers=0) == ids(copy.copy(data), num_workers=0) == list(range(6))
    assert ids(data.filter(lambda row: row[0] % 2).map(tuple), num_workers=1) == [1, 3, 5]
    assert {getattr(data, name) for name in NAMES} == {"mine"}


def test_a_subclass_may_name_its_own_data_like_a_method_that_it_does_not_call():
    data = Numbers()
    data.map = data.random_map = data.filter = data.open = "mine"
    assert ids(data, num_workers=0) == list(range(6))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_that_spans_two_array_datasets_keeps_its_dtypes(shuffle):
    numbers, rows = np.arange(11, dtype=np.int16), np.arange(22, dtype=np.float32).reshape(11, 2)
    data = al.ArrayDataset(numbers[:5], rows[:5]) + al.ArrayDataset(numbers[5:], rows[5:])
    with al.DataLoader(data, 4, shuffle, num_workers=0) as loader:
        batches = list(loader)
    assert any(min(column) < 5 <= max(column) for column, _ in batches)
    assert sorted(np.concatenate([column for column, _ in batches])) == list(range(11))
    for column, values in batches:
        assert (column.dtype, values.dtype) == (np.int16, np.float32)
        assert values.tolist() == rows[column].tolist()


def test_a_filter_downloads_many_blocks_at_once_and_sees_the_rows_in_order(server):  # noqa: F811
    files, rows = 4, 300
    for number in range(files):
        ids = np.arange(number * rows, (number + 1) * rows)
        np.save(server.root / f"{number}.npy", ids.repeat(2048).reshape(rows, -1))
    data = al.read_npy(server.url("{0..3}.npy"))
    len(data)
    waiting, all_asked = set(), threading.Event()

    def hold_back_until_every_file_is_asked_for(request):
        waiting.add(request.path)
        if len(waiting) == files:
            all_asked.set()
        if not all_asked.wait(30):
            return 404, {}, b""
        return None

    server.route = hold_back_until_every_file_is_asked_for
    seen = []
    kept = data.filter(lambda row: seen.append(int(row[0])) or row[0] % 100 == 0)
    assert len(kept) == 12
    assert all_asked.is_set()
    assert seen == list(range(files * rows))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_in_gathering_changes_no_batch_but_fails_a_test(monkeypatch, workers):
    def gather(*_):
        raise ArithmeticError("a fault in the fast path")

    monkeypatch.setattr("aioloader._data.user.ArrayNode.gather", gather)
    data = al.ArrayDataset(np.arange(6))
    with pytest.raises(AssertionError, match="a fault in the fast path"), fallbacks.expecting():
        delivered = ids(data, num_workers=workers, start_method="fork")
    assert delivered == list(range(6))
