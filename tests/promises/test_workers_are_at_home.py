"""Workers behave as the script expects: its handles under fork, its logging, its filters."""

import asyncio
import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.util
import os
import random
import signal
import sqlite3
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import aioloader as al
from tests.promises.kit import epoch, flat, output_of, told
from tests.support.server import Server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It forks.")

FORK = {"num_workers": 2, "start_method": "fork"}


def calls(function, size=2):
    return al.Subset(range(size), range(size)).map(function)


@pytest.fixture(params=["spawn", "fork", "pipes"])
def one_worker(request, monkeypatch):
    if request.param == "pipes":
        monkeypatch.setattr("aioloader._workers.choice.pool_can_run", lambda: False)
    return {"num_workers": 1, "start_method": "fork" if request.param == "fork" else "spawn"}


@pytest.mark.parametrize("async_consumer", [False, True])
def test_a_fork_keeps_what_is_bound_to_the_consumers_thread(async_consumer):
    local = threading.local()
    local.scale = 10

    class Rows:
        def __len__(self):
            return db.execute("select 4").fetchone()[0]

        def __getitem__(self, index):
            return db.execute("select ?", [index * local.scale]).fetchone()[0]

    async def read():
        async with al.DataLoader(Rows(), 2, **FORK) as loader:
            return [batch.tolist() async for batch in loader]

    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        got = asyncio.run(read()) if async_consumer else epoch(Rows(), 2, **FORK)
    assert got == [[0, 10], [20, 30]]


def test_fork_and_spawn_give_the_same_batches(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(40))

    def run(method):
        data = al.read_npy(tmp_path / "a.npy").random_map(
            lambda row, rng: (row, rng.random(), random.random(), np.random.rand())
        )
        return epoch(data, 4, True, num_workers=2, start_method=method)

    assert run("fork") == run("spawn")


def test_a_fork_reads_remote_files_streams_and_async_datasets(tmp_path):
    class Awaited:
        def __len__(self):
            return 6

        async def __getitem__(self, index):
            return index

    np.save(tmp_path / "a.npy", np.arange(6))
    with Server(tmp_path) as server:
        remote = al.read_npy(server.url("a.npy"))
        for data in (remote, (n for n in range(6)), Awaited()):
            assert flat(epoch(data, 2, **FORK)) == list(range(6))


def test_a_forked_worker_that_dies_is_replaced(tmp_path):
    def read(index):
        if index == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    assert flat(epoch(calls(read, 8), 2, **FORK)) == list(range(8))
    assert (tmp_path / "died").exists()


def test_forking_warns_of_nothing(recwarn):
    """From 3.12, Python warns of a fork among threads. An "error" filter would hide that."""
    assert epoch(range(2), 2, **FORK) == [[0, 1]]
    assert not recwarn


def test_start_method_is_checked():
    with pytest.raises(ValueError, match='"fork", "spawn", "thread" or None'):
        al.DataLoader([0], start_method="forkserver")
    with ThreadPoolExecutor() as executor, pytest.raises(ValueError, match="executor"):
        al.DataLoader([0], start_method="fork", executor=executor)


def test_logs_filters_managers_and_finalizers_work(one_worker, tmp_path, request):
    class Quiet(UserWarning):
        pass

    def start(worker):
        say = functools.partial(logging.getLogger("data").info, "flushed")
        multiprocessing.util.Finalize(None, say, exitpriority=1)

    def read(index):
        logging.getLogger("data").debug("hidden")
        logging.getLogger("data").info("read %d", index, extra={"lock": threading.Lock()})
        warnings.warn("ignored", Quiet, stacklevel=1)
        try:
            warnings.warn("raised", stacklevel=1)
        except UserWarning:
            return cache.setdefault(index, index)

    logger, handler = logging.getLogger("data"), logging.FileHandler(tmp_path / "log")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    request.addfinalizer(lambda: (logger.removeHandler(handler), handler.close()))
    warnings.simplefilter("ignore", Quiet)
    warnings.filterwarnings("ignore", ".*multi-threaded", module="multiprocessing")
    with multiprocessing.get_context("fork").Manager() as manager:
        cache = manager.dict()
        assert epoch(calls(read), 2, worker_init_fn=start, **one_worker) == [[0, 1]]
        assert dict(cache) == {0: 0, 1: 1}
    assert (tmp_path / "log").read_text() == "read 0\nread 1\nflushed\n"


def test_a_worker_that_asks_for_more_log_records_loses_none(one_worker, caplog):
    data = calls(lambda index: logging.getLogger("chatty").info({"read": index}) or index)
    epoch(data, 2, worker_init_fn=lambda _: logging.basicConfig(level="INFO"), **one_worker)
    assert [record.msg for record in caplog.records] == [{"read": 0}, {"read": 1}]


def test_a_workers_own_handler_prints_beside_the_scripts_file(tmp_path):
    source = f"""
        import logging, sys, aioloader as al
        logging.basicConfig(filename={str(tmp_path / "log")!r}, format="%(message)s")
        data = logging.getLogger("data")
        list(al.DataLoader(
            [0], num_workers=1, collate_fn=lambda _: data.warning("read"),
            worker_init_fn=lambda _: data.addHandler(logging.StreamHandler(sys.stdout)),
        ))
    """
    assert output_of(tmp_path, source) == (tmp_path / "log").read_text() == "read\n"


def test_a_finalizer_that_hangs_does_not_hang_the_close(monkeypatch):
    def start(worker):
        multiprocessing.util.Finalize(None, threading.Event().wait, exitpriority=1)

    monkeypatch.setattr("aioloader._workers.processes.pool.FINALIZER_SECONDS", 0.1)
    assert epoch(range(2), 2, worker_init_fn=start, **FORK) == [[0, 1]]


def test_workers_get_the_path_as_it_is_when_the_dataset_is_pickled(tmp_path, monkeypatch):
    (tmp_path / "found_late.py").write_text("value = 7")

    class Late:
        def __len__(self):
            sys.path.append(str(tmp_path))
            return 1

        def __getitem__(self, index):
            return __import__("found_late").value

    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert epoch(Late(), num_workers=1, start_method="spawn") == [[7]]


def test_a_breakpoint_names_the_way_out(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    with pytest.raises(RuntimeError) as caught:
        epoch(calls(lambda _: breakpoint()), **FORK)
    assert "no terminal. Pass num_workers=0" in told(caught.value)


def test_a_sigterm_that_the_workers_ignore_ends_nothing():
    def shield(worker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    data = calls(lambda _: os.getpid())
    with al.DataLoader(
        data, 2, num_workers=1, worker_init_fn=shield, persistent_workers=True
    ) as loader:
        [[pid, _]] = loader
        for process in (psutil.Process(int(pid)).parent(), psutil.Process(int(pid))):
            process.terminate()
        assert [batch.tolist() for batch in loader] == [[pid, pid]]


def test_ctrl_c_while_the_thread_starts_stays_itself(monkeypatch):
    def interrupted(thread):
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        epoch(range(4))


def test_a_forked_child_cannot_use_an_inherited_iterator(tmp_path):
    source = """
        import os, signal, warnings, aioloader as al
        warnings.simplefilter("ignore", DeprecationWarning)
        batches = iter(al.DataLoader(range(10_000), 10, num_workers=0))
        next(batches)
        if not os.fork():
            signal.alarm(30)
            try:
                next(batches)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(sum(1 for _ in batches))
    """
    assert output_of(tmp_path, source).endswith("Iterate the loader again in this one.\n999\n")
