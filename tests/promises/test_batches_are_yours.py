"""A batch belongs to its consumer, for as long as any view of it is held."""

import gc

import numpy as np
import pytest

import aioloader as al
from tests.promises.datasets import Blocks
from tests.promises.kit import local
from tests.support import leaks


def mapped_batches():
    """Return the address ranges through which this process sees workers' batches."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0] for line in maps if "aioloader-batches" in line]
    return [range(*(int(end, 16) for end in span.split("-"))) for span in spans]


def is_shared(array):
    return any(array.ctypes.data in span for span in mapped_batches())


@pytest.mark.parametrize("workers", [0, 1])
def test_writing_to_a_batch_changes_nothing_else(workers):
    data = al.ArrayDataset(np.ones((8, 1 << 16), np.uint8), np.ones(8))
    with local(data, 2, num_workers=workers) as loader:
        for rows, labels in [*loader, *loader]:
            assert (rows.all(), labels.all()) == (True, True)
            rows[:], labels[:] = 0, 0
    assert all(array.all() for array in data.arrays)


@pytest.mark.slow
def test_a_view_outlives_its_batch_its_pass_and_its_loader():
    with local(Blocks(40, 1 << 17), num_workers=2) as loader:
        views = [batch[0, -3:] for step, batch in enumerate(loader) if step % 8 == 0]
        assert sum(1 for _ in loader) == 40
    del loader
    gc.collect()
    assert all(map(is_shared, views))
    assert [view.tolist() for view in views] == [[step] * 3 for step in range(0, 40, 8)]


@pytest.mark.slow
def test_a_kept_label_pins_no_slot():
    gc.collect()
    before = mapped_batches()
    data = al.ArrayDataset(np.ones((32, 1 << 17), np.uint8), np.arange(32))
    with local(data, 2, num_workers=1) as loader:
        shared, labels = zip(*((is_shared(rows), label) for rows, label in loader), strict=True)
    del loader
    gc.collect()
    assert all(shared)
    assert set(mapped_batches()) <= set(before)
    assert np.concatenate(labels).tolist() == list(range(32))


@pytest.mark.slow
def test_thousands_of_batches_can_be_held_at_once():
    with local(Blocks(2000, 1 << 16), num_workers=2, max_buffer_bytes=1 << 18) as loader:
        steps = iter(loader)
        held, descriptors = [next(steps)], len(leaks.descriptors())
        held += steps
        assert len(leaks.descriptors()) <= descriptors
    assert [(batch.min(), batch.max()) for batch in held] == [(at, at) for at in range(2000)]
