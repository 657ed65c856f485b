"""Ways in which loaders have run out of memory, measured on real processes."""

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import aioloader as al
from tests.promises.datasets import Blocks, Sweep
from tests.promises.kit import local, output_of

MIB = 1 << 20

SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m shm /dev/shm && "$@"', "sh"]


def cost_of_a_worker(data):
    """Return the most memory that a worker shares with no other, once all have read the data."""
    with local(data, num_workers=2, sampler=itertools.repeat(0), prefetch_factor=1) as loader:
        readers, steps = set(), iter(loader)
        while len(readers) < 2:
            readers.add(next(steps).item())
        return max(psutil.Process(pid).memory_full_info().uss for pid in readers)


def batch_memory():
    """Return the bytes of shared memory that hold batches."""
    for entry in Path("/proc/self/fd").iterdir():
        if entry.exists() and "aioloader-batches" in os.readlink(entry):
            return entry.stat().st_blocks * 512
    raise AssertionError("No pool is running.")


@pytest.mark.slow
def test_workers_share_an_array_in_a_users_dataset():
    data = Sweep(np.ones(1024 * MIB, np.uint8), stride=4096)
    assert cost_of_a_worker(data) < data.items.nbytes / 10


@pytest.mark.slow
def test_workers_share_a_shared_list():
    data = Sweep(al.SharedList(f"{at:064}" for at in range(2_000_000)), stride=50)
    # A fork also copies some of this process's heap, which grows with the tests before it.
    without_data = cost_of_a_worker(Sweep(al.SharedList(["a"]), stride=50))
    assert cost_of_a_worker(data) - without_data < 64 * 2_000_000 / 10


def test_the_buffer_counts_bytes_not_items():
    options = {"num_workers": 2, "prefetch_factor": 500, "max_buffer_bytes": 16 * MIB}
    with local(Blocks(2000, MIB), **options) as loader:
        sizes = [time.sleep(0.01) or batch_memory() for _ in itertools.islice(loader, 50)]
    # The batch in the consumer's hand does not count, nor the one that it is letting go.
    assert 4 * MIB < max(sizes) <= (16 + 2) * MIB


def test_batches_may_be_larger_than_dev_shm(tmp_path):
    source = """
        import os, shutil
        import numpy as np
        import aioloader as al

        data = al.ConcatDataset([range(12)]).map(lambda at: np.full(10_000_000, at, np.uint8))
        with al.DataLoader(data, 4, num_workers=2) as loader:
            held = list(loader)
            print(shutil.disk_usage("/dev/shm").total, os.listdir("/dev/shm"))
        print([(batch.nbytes, int(batch[:, -1].sum())) for batch in held])
    """
    if not shutil.which("unshare") or subprocess.run([*SMALL_SHM, "true"]).returncode:
        pytest.skip("This system allows no private mount of /dev/shm.")
    assert output_of(tmp_path, source, wrapper=SMALL_SHM).splitlines() == [
        f"{8 * MIB} []",
        str([(40_000_000, total) for total in (6, 22, 38)]),
    ]
