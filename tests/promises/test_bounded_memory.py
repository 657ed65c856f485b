"""Memory is bounded by ``prefetch_factor`` and ``max_buffer_bytes``, however slow the consumer."""

import itertools
import time

import numpy as np
import pytest

from tests.promises.datasets import Blocks, Logged
from tests.promises.kit import epoch, local
from tests.support.leaks import wait_for

MIB = 1 << 20


def most_ahead(loader, reads, least):
    """Consume slowly, and return the most samples that were ever read and not yet taken."""
    ahead = []
    for taken, _ in enumerate(itertools.islice(loader, 12), 1):
        wait_for(lambda taken=taken: len(reads) - taken >= least)
        time.sleep(0.01)  # A loader without a bound would run away here.
        ahead.append(len(reads) - taken)
    return max(ahead)


def counted_blocks(reads):
    class Counted(Blocks):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    return Counted(1000, MIB)


@pytest.mark.parametrize("factor", [1, 5])
def test_prefetch_factor_bounds_the_batches_ahead(factor):
    data = Logged(1000)
    with local(data, prefetch_factor=factor) as loader:
        assert most_ahead(loader, data.reads, factor) == factor


def test_a_long_run_of_quick_samples_leaves_few_of_the_users_calls_ahead():
    """Any of them could be the first that is slow or large."""
    data = Logged(10**6)
    with local(data, prefetch_factor=2) as loader:
        for taken, _ in enumerate(itertools.islice(loader, 3000), 1):
            assert len(data.reads) - taken <= 4 * 64


def test_max_buffer_bytes_bounds_the_bytes_ahead():
    reads = []
    with local(counted_blocks(reads), prefetch_factor=100, max_buffer_bytes=4 * MIB) as loader:
        assert most_ahead(loader, reads, 3) <= 4


def test_samples_that_coroutines_have_read_count_too():
    reads = []

    class Awaited(Blocks):
        async def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    with local(Awaited(1000, MIB), concurrency=4, max_buffer_bytes=8 * MIB) as loader:
        assert most_ahead(loader, reads, 3) <= 8


def test_an_endless_stream_is_read_only_a_little_ahead():
    reads = []
    stream = (reads.append(at) or np.zeros(MIB, np.uint8) for at in itertools.count())
    with local(stream, prefetch_factor=100, max_buffer_bytes=4 * MIB) as loader:
        assert most_ahead(loader, reads, 3) <= 4 + 1  # One more is in the reader's hand.


def test_an_endless_sampler_is_drawn_only_a_little_ahead():
    draws = []
    with local(range(5), sampler=(draws.append(0) or 0 for _ in itertools.count())) as loader:
        assert most_ahead(loader, draws, 2) <= 2 + 1


@pytest.mark.parametrize("in_order", [True, False])
def test_a_batch_over_the_bound_is_admitted_and_held_ones_do_not_count(in_order):
    held = epoch(Blocks(6, 1024), 2, max_buffer_bytes=1, in_order=in_order)
    assert [[row[0] for row in batch] for batch in held] == [[0, 1], [2, 3], [4, 5]]
