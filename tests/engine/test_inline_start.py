"""A reader's first batches come from a thread while the pool starts."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import aioloader as al
from aioloader._workers.processes import spawning
from tests.support import leaks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs the pool.")


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(64 * 4096, dtype=np.int32).reshape(-1, 256))
    return al.read_npy(tmp_path / "rows.npy")


@contextlib.contextmanager
def pool_held_back():
    """Stop the fork server as it starts, until the block ends."""
    start_server, pids = spawning.start_server, []

    def start_stopped():
        handle = start_server()
        pids.append(handle.pid)
        os.kill(handle.pid, signal.SIGSTOP)
        return handle

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spawning, "start_server", start_stopped)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)


def test_the_same_batches_come_before_the_pool_is_ready_and_after(rows, tmp_path):
    def epoch():
        loader.set_epoch(0)
        return list(loader)

    def is_mapped(batch):
        while isinstance(batch, np.ndarray):
            batch = batch.base
        return hasattr(batch, "owner")

    expected = list(al.DataLoader(rows, 128, True, num_workers=0))
    with al.DataLoader(rows, 128, True, num_workers=1) as loader:
        with pool_held_back():
            early = epoch()
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        assert not any(map(is_mapped, early))
        leaks.wait_for(lambda: all(map(is_mapped, epoch())))
        np.testing.assert_equal([early, epoch()], [expected, expected])


def test_a_users_function_never_runs_in_the_callers_process(rows):
    here = os.getpid()
    mapped = al.DataLoader(rows.map(lambda _: os.getpid()), None, num_workers=1)
    collated = al.DataLoader(rows, 2, num_workers=1, collate_fn=lambda _: os.getpid())
    with mapped, collated:
        assert here not in (next(iter(mapped)), next(iter(collated)))
