"""Arrays on disk are read by chunk, and never whole. Real ones are in ``tests/heavy``."""

from collections import Counter

import numpy as np
import pytest

import aioloader as al
from tests.promises.kit import epoch, flat, local, saved

MIB = 1 << 20


class OnDisk:
    """Has the members of a Zarr array. Row ``i`` is full of ``i``, and reads are counted."""

    dtype = np.dtype(np.int32)
    ndim = 2

    def __init__(self, rows, chunk_rows, row_bytes=8):
        self.shape = rows, row_bytes // 4
        self.values = np.arange(rows, dtype=np.int32)
        self.chunk_rows = chunk_rows
        self.reads = Counter()

    @property
    def chunks(self):
        return self.chunk_rows, self.shape[1]

    def __getitem__(self, key):
        self.reads.update(set((np.atleast_1d(self.values[key]) // self.chunk_rows).tolist()))
        # A view takes no memory, so a test can afford an array of gigabytes.
        return np.broadcast_to(self.values[:, None], self.shape)[key]

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("The whole array was asked for.")


class Plain:
    """The same rows as any other sequence, which is how earlier releases saw such an array."""

    def __init__(self, array):
        self.array = array

    def __len__(self):
        return self.array.shape[0]

    def __getitem__(self, index):
        return self.array[index]


def first_value(row):
    return int(row[0])


def ids(array):
    return al.ConcatDataset([array]).map(first_value)


def test_rows_come_in_batches_and_each_chunk_is_read_once():
    array = OnDisk(100, 10)
    delivered = flat(epoch(array, 8, True))
    assert sorted(delivered) == [[row, row] for row in range(100)]
    assert delivered != sorted(delivered)
    assert array.reads == dict.fromkeys(range(10), 1)


@pytest.mark.parametrize("parts", [1, 4])
def test_data_that_no_process_could_keep_is_shuffled_so_that_each_chunk_is_read_once(parts):
    arrays = [OnDisk(640 // parts, 8, MIB) for _ in range(parts)]
    delivered = flat(epoch(al.ConcatDataset(arrays).map(first_value), 8, True))
    assert sorted(delivered) == sorted([*range(640 // parts)] * parts)
    assert len({row // 8 for row in delivered[:32]}) > 4
    assert {count for array in arrays for count in array.reads.values()} == {1}


def test_indexing_reads_one_row_as_it_is_now():
    array = OnDisk(100, 10)
    data = al.Subset(array, [42, -1])
    assert not array.reads
    assert flat(epoch(data, 2)) == [[42, 42], [99, 99]]
    array.values[42] = 7
    assert data[0].tolist() == [7, 7]


def test_a_pass_sees_what_was_written_since_the_last():
    array = OnDisk(4, 2)
    with local(ids(array), 4) as loader:
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
        array.values[:] = [3, 2, 1, 0]
        assert next(iter(loader)).tolist() == [3, 2, 1, 0]


def test_a_sampler_may_give_slices():
    assert epoch(OnDisk(6, 2, 4), None, sampler=[slice(1, 3)]) == [[[1], [2]]]


def test_an_array_dataset_leaves_its_arrays_on_disk():
    array = OnDisk(6, 2, 4)
    data = al.ArrayDataset(array, np.arange(6) * 10)
    assert data.arrays[0] is array
    assert not array.reads
    assert epoch(data[4:], 2) == [[([4], 40), ([5], 50)]]


@pytest.mark.parametrize("shuffle", [True, al.Shuffle.PARTIAL])
@pytest.mark.parametrize("saved_on", [Plain, lambda array: array], ids=["even blocks", "chunks"])
def test_a_state_goes_on_in_the_order_that_it_was_saved_with(saved_on, shuffle):
    array = OnDisk(2100, 8, MIB // 4)
    with local(ids(saved_on(array)), 4, shuffle) as loader:
        batches = iter(loader)
        next(batches)
        state = saved(loader)
        expected = [next(batches).tolist() for _ in range(3)]
    with local(ids(array), 4, shuffle) as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        assert [next(batches).tolist() for _ in range(3)] == expected
