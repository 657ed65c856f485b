"""What each shuffle mode does to the order."""

import numpy as np
import pytest

import aioloader as al
from tests.order.jobs import in_files, order_of, shares_of, state_after, window_of
from tests.promises.kit import flat, local

FILES = in_files(*[40] * 6)
SHUFFLING = [mode for mode in al.Shuffle if mode is not al.Shuffle.FALSE]


@pytest.mark.parametrize("shuffle", al.Shuffle)
@pytest.mark.parametrize("counts", [[0], [1], [7, 0, 2500, 1, 0]], ids=str)
def test_every_mode_gives_each_sample_once(counts, shuffle):
    assert sorted(order_of(in_files(*counts), shuffle)) == list(range(sum(counts)))


def test_false_keeps_the_stored_order():
    assert order_of(FILES, al.Shuffle.FALSE, seed=5, epoch_number=2) == list(range(240))


@pytest.mark.parametrize("shuffle", SHUFFLING)
def test_the_order_follows_the_seed_and_the_epoch(shuffle):
    order = order_of(FILES, shuffle)
    others = [order_of(FILES, shuffle, seed=1), order_of(FILES, shuffle, epoch_number=1)]
    assert len({tuple(one) for one in [order, *others, range(240)]}) == 4
    assert order == order_of(FILES, shuffle)


def test_files_permutes_files_and_keeps_their_rows_in_order():
    files = np.reshape(order_of(FILES, al.Shuffle.FILES), (6, 40))
    assert (np.diff(files) == 1).all()
    assert files[:, 0].tolist() != sorted(files[:, 0])


def test_infile_keeps_files_in_order_and_permutes_each_differently():
    files, rows = np.divmod(np.reshape(order_of(FILES, al.Shuffle.INFILE), (6, 40)), 40)
    assert (files == np.arange(6)[:, None]).all()
    assert len({tuple(each) for each in rows.tolist()} - {tuple(range(40))}) == 6


def test_partial_mixes_rows_within_windows_of_permuted_blocks():
    order = order_of(in_files(*[10] * 24), al.Shuffle.PARTIAL, shuffle_window=window_of(30))
    windows = np.reshape(order, (8, 30)) // 10
    assert [len(set(window)) for window in windows] == [3] * 8
    assert all(np.count_nonzero(np.diff(window)) > 10 for window in windows)
    assert max(np.ptp(window) for window in windows) > 3


@pytest.mark.parametrize(
    ("rows", "mode"), [(100_000_000, al.Shuffle.GLOBAL), (100_000_001, al.Shuffle.PARTIAL)]
)
def test_a_dataset_of_your_own_is_shuffled_by_row_up_to_a_hundred_million(rows, mode):
    def first_batch(shuffle):
        with local(range(rows), 8, shuffle, rank=1, world_size=2) as loader:
            return next(iter(loader)).tolist()

    assert first_batch(True) == first_batch(mode)


def test_an_unknown_shard_by_is_refused():
    with pytest.raises(ValueError, match="'file'"):
        order_of(FILES, shard_by="file")


@pytest.mark.parametrize("shuffle", al.Shuffle)
@pytest.mark.parametrize("shard_by", ["row", "block"])
def test_a_hundred_billion_samples_start_and_resume_at_once(shuffle, shard_by):
    data, options = range(10**11), {"shuffle": shuffle, "shard_by": shard_by}
    near_the_end = {**state_after(1, data, 2, 100, **options), "position": 10**11 - 200}
    expected = flat(flat(shares_of(data, 2, 100, near_the_end, **options)))
    assert len(set(expected)) == 200
    resized = shares_of(data, 4, 7, near_the_end, **options)
    assert sorted(flat(flat(resized))) == sorted(expected)
