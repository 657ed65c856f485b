import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import aioloader as al
from tests.support import leaks
from tests.support.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_cluster.py"
LOOPBACK = "127.0.0.1:0"


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": LOOPBACK},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def nothing_is_left_behind(client):
    """Dask replaces a killed worker with a process that is its own to end."""
    before = leaks.holdings()
    yield
    workers = {f"process {pid}" for pid in client.run(os.getpid).values()}
    leaks.assert_released(before | workers)


def on(client, data, *arguments, **options):
    return al.DataLoader(data, *arguments, executor=client.get_executor(), num_workers=2, **options)


def numbers(rows):
    return al.Subset(range(rows), range(rows))


def test_a_cluster_fetches_for_itself_and_gives_the_same_batches(client, tmp_path):
    for shard in range(4):
        np.save(tmp_path / f"{shard}.npy", np.full((16, 8192), shard) + np.arange(16)[:, None] * 4)

    def jitter(row, rng):
        return row + rng.random()

    with Server(tmp_path) as server:
        data, twin = (al.read_npy(server.url("{0..3}.npy")).random_map(jitter) for _ in range(2))
        assert len(data) == 64
        with (
            on(client, data, 8, True) as loader,
            al.DataLoader(twin, 8, True, num_workers=0) as ref,
        ):
            for _ in range(2):
                for batch, expected in zip(loader, ref, strict=True):
                    np.testing.assert_array_equal(batch, expected, strict=True)
                    assert batch.flags.writeable
    stats = loader.stats()
    assert stats.bytes_fetched >= 60 * 8192 * 8
    loader.save_trace(tmp_path / "trace.json")
    assert '"fetch"' not in (tmp_path / "trace.json").read_text()  # This process has no such track.


def test_errors_and_timeouts_name_their_sample(client):
    with (
        pytest.raises(ZeroDivisionError, match="sample 3"),
        on(client, numbers(8).map(lambda value: 1 / (value - 3)), 2) as loader,
    ):
        list(loader)
    data = numbers(8).map(lambda value: time.sleep(5) if value == 5 else value)
    with on(client, data, 4, timeout=0.5, on_error="skip") as loader:
        assert np.concatenate(list(loader)).tolist() == [0, 1, 2, 3, 4, 6, 7]


def test_a_killed_worker_loses_nothing_and_each_worker_loads_the_dataset_once(client, tmp_path):
    class Stamped:
        def __init__(self):
            self.log = tmp_path / "loads"

        def __setstate__(self, state):
            vars(self).update(state)
            with self.log.open("a") as file:
                print(os.getpid(), file=file)

        def __len__(self):
            return 200

        def __getitem__(self, index):
            time.sleep(0.005)
            return index, os.getpid()

    found, builders = [], set()
    with on(client, Stamped(), 4, persistent_workers=True) as loader:
        for step, (indices, pids) in enumerate(loader):
            if step == 10:
                os.kill(int(pids[0]), signal.SIGKILL)
            found += indices.tolist()
            builders.update(pids.tolist())
        assert found == list(range(200))
        client.wait_for_workers(2, timeout=60)
        builders.update(pid for _, pids in loader for pid in pids.tolist())
    loads = list(map(int, (tmp_path / "loads").read_text().split()))
    assert len(loads) == len(set(loads))
    assert len(builders) >= 2
    assert builders <= set(loads)


def test_the_example_runs(client):
    command = [sys.executable, EXAMPLE, client.scheduler.address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Epoch 1: 1,024 samples" in done.stdout
