from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aioloader._base.layout import Layout
from aioloader._order import Shuffle
from tests.order.jobs import Job, deals, layout_of, layouts, quick, real_keys

FILES = layout_of([[10] * 4] * 6, window=3)
SHUFFLING = [mode for mode in Shuffle if mode is not Shuffle.FALSE]


@quick
@given(layouts, st.sampled_from(Shuffle), st.integers())
def test_every_mode_gives_each_sample_once(layout, shuffle, seed):
    assert sorted(Job(layout, shuffle, seed=seed).order()) == list(range(layout.rows))


def test_false_keeps_the_stored_order():
    assert Job(FILES, Shuffle.FALSE, seed=5, epoch=2).order() == list(range(240))


@pytest.mark.parametrize("shuffle", SHUFFLING)
def test_the_order_follows_the_seed_and_the_epoch(shuffle):
    job = Job(FILES, shuffle)
    others = [job, replace(job, seed=1), replace(job, epoch=1), Job(FILES)]
    assert len({tuple(other.order()) for other in others}) == 4
    assert job.order() == Job(FILES, shuffle).order()


def test_files_permutes_files_and_keeps_their_rows_in_order():
    files = np.reshape(Job(FILES, Shuffle.FILES).order(), (6, 40))
    assert (np.diff(files) == 1).all()
    assert files[:, 0].tolist() != sorted(files[:, 0])


def test_infile_keeps_files_in_order_and_permutes_each_differently():
    files, rows = np.divmod(np.reshape(Job(FILES, Shuffle.INFILE).order(), (6, 40)), 40)
    assert (files == np.arange(6)[:, None]).all()
    assert len({tuple(each) for each in rows.tolist()} - {tuple(range(40))}) == 6


def test_partial_mixes_rows_within_windows_of_permuted_blocks():
    windows = np.reshape(Job(FILES, Shuffle.PARTIAL).order(), (8, 30)) // 10
    assert [len(set(window)) for window in windows] == [3] * 8
    assert all(np.count_nonzero(np.diff(window)) > 10 for window in windows)
    assert max(np.ptp(window) for window in windows) > 3


@pytest.mark.parametrize(
    ("layout", "order", "shard_by"),
    [
        (FILES, "global", "row"),
        (replace(FILES, costly=True), "partial", "block"),
        (Layout.uniform(100_000_000), "global", "row"),
        (Layout.uniform(100_000_001), "partial", "row"),
    ],
)
def test_adaptive_picks_by_the_data(layout, order, shard_by):
    state = Job(layout, Shuffle.ADAPTIVE, shard_by=None).start()
    assert (state.order, state.shard_by) == (order, shard_by)


def test_an_unknown_shard_by_is_refused():
    with pytest.raises(ValueError, match="'file'"):
        Job(FILES, shard_by="file").start()


@pytest.mark.parametrize("shuffle", Shuffle)
@pytest.mark.parametrize("shard_by", ["row", "block"])
def test_a_hundred_billion_samples_start_and_resume_at_once(shuffle, shard_by):
    job = Job(Layout.uniform(10**11), shuffle, shard_by=shard_by)
    before = job.ranks(2, 100)
    assert len(before[0]) == 5 * 10**8
    last = len(before[0]) - 1
    after = job.ranks(3, 7, state=before[0].state_after(last))
    expected = [key for rank in before for key in real_keys(rank.take(last, 1))]
    assert len(set(expected)) == 200
    assert sorted(key for rank in after for key in real_keys(deals(rank))) == sorted(expected)
