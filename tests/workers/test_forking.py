"""A forked worker computes what the script would, and shares nothing that it must not."""

import asyncio
import contextlib
import decimal
import enum
import io
import multiprocessing
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import aioloader as al
from aioloader._workers.processes import forkserver
from tests.promises.kit import output_of, told
from tests.support.server import Server
from tests.workers.kit import calls, needs_fork, results

pytestmark = needs_fork


def test_workers_see_what_the_script_has_set_in_any_library():
    def look(index):
        return str(decimal.Decimal(1) / 3), hash("a name"), np.geterr()["divide"]

    with decimal.localcontext(prec=3), np.errstate(divide="ignore"):
        assert set(results(look)) == {look(0)}


def test_math_libraries_get_one_thread_in_workers_alone():
    def threads(index=None):
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    with threadpoolctl.threadpool_limits(2):
        assert (results(threads, 1), threads()) == ([{1}], {2})


def test_the_scripts_classes_are_the_same_on_both_sides():
    class Refused(Exception):
        pass

    Colour = enum.Enum("Colour", "RED BLUE")

    def other(colour):
        if colour is Colour.BLUE:
            raise Refused
        return Colour.BLUE

    stream = iter([Colour.RED, Colour.BLUE])
    with al.DataLoader(stream, None, num_workers=1, collate_fn=other) as loader:
        colours = iter(loader)
        assert next(colours) is Colour.BLUE
        with pytest.raises(Refused):
            next(colours)


def test_a_class_that_is_newer_than_the_workers_travels_by_value():
    def rows():
        class Row:
            size = 3

        yield Row()

    options = {"num_workers": 1, "collate_fn": lambda row: (row.size, row)}
    [(size, row)] = al.DataLoader(rows(), None, **options)
    assert size == row.size == 3


@pytest.mark.parametrize("buffering", [0, 16])
def test_each_worker_has_its_own_offset_in_a_file_that_has_no_name(buffering):
    both = multiprocessing.get_context("fork").Barrier(2, timeout=30)

    def read(index):
        first = file.read(32)
        file.seek(64 + 32 * index)
        both.wait()
        return first + file.read(32)

    content = os.urandom(128)
    with tempfile.TemporaryFile(buffering=buffering) as file:
        file.write(content)
        file.seek(0)
        file.read(4)
        assert results(read, 2) == [content[4:36] + content[at : at + 32] for at in (64, 96)]
        assert file.read() == content[4:]


@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+"])
def test_what_is_written_to_the_scripts_file_arrives_once(tmp_path, mode):
    with open(tmp_path / "log", mode) as log:
        print("before", file=log)
        results(lambda index: print(index, file=log))
        print("after", file=log)
    first, *lines, last = (tmp_path / "log").read_text().split()
    assert (first, sorted(lines), last) == ("before", [*"0123"], "after")


@pytest.mark.parametrize("mode", ["w+", "a+", "w+b", "a+b"])
def test_workers_read_what_the_script_has_written_and_not_flushed(tmp_path, mode):
    def read(index):
        file.seek(index)
        return int(file.read(1))

    with open(tmp_path / "digits", mode) as file:
        file.write(b"4567" if "b" in mode else "4567")
        assert results(read) == [4, 5, 6, 7]
    assert (tmp_path / "digits").read_text() == "4567"


def test_what_is_printed_reaches_a_stream_that_is_no_file():
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        results(lambda index: print("é" * index))
    assert sorted(shown.getvalue().splitlines()) == ["", "é", "éé", "ééé"]


def test_a_thread_that_is_printing_at_the_fork_stops_no_worker(tmp_path):
    source = """
        import fcntl, os, sys, threading, time, aioloader as al
        reading, writing = os.pipe()
        log = open(writing, "w")
        more = "." * 2 * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)
        threading.Thread(target=log.write, args=[more], daemon=True).start()
        os.read(reading, 1)  # The thread now waits for room, with the buffer's lock held.
        print("once")
        print(*al.DataLoader([0], None, num_workers=1, collate_fn=lambda _: log.flush() or 7))
        sys.stdout.flush()
        os._exit(0)
    """
    assert output_of(tmp_path, source) == "once\n7\n"


def test_workers_keep_no_socket_or_subprocess_of_the_script_open():
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat,
        al.DataLoader(calls(int), num_workers=1, persistent_workers=True) as loader,
    ):
        list(loader)
        address = listener.getsockname()
        for end in (ours, listener, cat.stdin):
            end.close()
        theirs.settimeout(30)
        assert (theirs.recv(1), cat.wait(30)) == (b"", 0)
        socket.create_server(address).close()


def test_using_the_scripts_connection_raises_and_names_the_way_out():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with pytest.raises(OSError, match=r"Broken pipe|not connected") as caught:
            results(lambda _: ours.sendall(b"query"))
        assert "Connect in worker_init_fn" in told(caught.value)
        assert not select.select([theirs], [], [], 0)[0]


def test_no_worker_reads_an_answer_that_is_meant_for_the_script():
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        ours.makefile("rb") as replies,
        subprocess.Popen(["echo", "answer"], stdout=subprocess.PIPE) as helper,
    ):
        theirs.sendall(b"answer\n")
        for file in (replies, helper.stdout):
            with pytest.raises(OSError, match="not connected"):
                results(lambda _, file=file: file.readline())
            assert file.readline() == b"answer\n"


def test_what_is_meant_to_cross_processes_still_does():
    here, there = multiprocessing.Pipe()
    reading, writing = os.pipe()
    with (
        here,
        there,
        open(reading, "rb", 0) as pipe,
        open(writing, "wb"),
        socket.socket(type=socket.SOCK_DGRAM) as collector,
        socket.socket(type=socket.SOCK_DGRAM) as metrics,
    ):
        collector.bind(("127.0.0.1", 0))
        metrics.connect(collector.getsockname())
        results(lambda _: (there.send(1), os.write(writing, b"2"), metrics.send(b"3")), 1)
        assert (here.recv(), pipe.read(1), collector.recv(1)) == (1, b"2", b"3")


def test_a_default_timeout_for_sockets_ends_no_idle_worker():
    socket.setdefaulttimeout(0.01)
    try:
        with al.DataLoader(calls(int), num_workers=1, persistent_workers=True) as loader:
            for _ in range(2):
                assert len(list(loader)) == 4
                time.sleep(0.05)
            assert loader.stats().restarts == 0
    finally:
        socket.setdefaulttimeout(None)


def test_a_worker_does_not_run_the_scripts_handler_of_a_preemption(tmp_path):
    source = """
        import os, signal, aioloader as al
        signal.signal(signal.SIGUSR1, lambda *_: print("saved a checkpoint"))
        def warned(_):
            signal.raise_signal(signal.SIGUSR1)
            return 7
        print(*al.DataLoader([0], None, num_workers=1, collate_fn=warned))
    """
    assert output_of(tmp_path, source) == "7\n"


def test_a_store_of_obstore_that_the_script_has_used_works_in_workers(tmp_path):
    from obstore.exceptions import PreconditionError
    from obstore.store import HTTPStore, LocalStore

    def read(index):
        with contextlib.suppress(PreconditionError):
            return local.get("a", options={"if_match": "another"})
        return bytes(remote.get("a").bytes())

    (tmp_path / "a").write_text("text")
    with Server(tmp_path) as server:
        remote = HTTPStore(server.url(""), client_options={"allow_http": True})
        local = LocalStore(tmp_path)
        assert results(read, 2) == [read(0)] * 2 == [b"text"] * 2


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(forkserver, "PATIENCE_SECONDS", 0.1)


@pytest.mark.parametrize("caches", [False, True])
def test_a_deadlock_on_the_scripts_thread_pool_raises_with_the_stack(impatient, caches):
    def ask_the_pool(index):
        return pool.submit(int, index).result()

    with ThreadPoolExecutor(1) as pool:
        data = calls(ask_the_pool)
        data[0]
        with pytest.raises(al.WorkerError, match=r'(?s)deadlocked.*"spawn".*ask_the_pool'):
            list(al.DataLoader(data.cache() if caches else data, num_workers=1))


def download(server):
    from obstore.store import HTTPStore

    store = HTTPStore(server.url(""), client_options={"allow_http": True})
    return store, bytes(store.get("a").bytes())


@pytest.mark.parametrize("earlier", ["bar", "download"])
def test_an_idle_thread_of_a_library_hides_no_deadlock(impatient, tmp_path, earlier):
    from tqdm import tqdm

    def wait(_):
        kept = tqdm(file=io.StringIO()) if earlier == "bar" else download(server)
        return lock.acquire(), kept

    (tmp_path / "a").write_text("text")
    lock = threading.Lock()
    with Server(tmp_path) as server, lock, pytest.raises(al.WorkerError, match="deadlocked"):
        results(wait, 1, timeout=20)


def test_a_slow_download_is_no_deadlock(impatient, tmp_path):
    def fetch(on_a_thread):
        with ThreadPoolExecutor(1) as pool:
            return (pool.submit(download, server).result() if on_a_thread else download(server))[1]

    (tmp_path / "a").write_text("text")
    with Server(tmp_path, latency=1.6) as server:
        assert results(fetch, 2) == [b"text"] * 2


def test_a_deadlock_in_worker_init_fn_raises(impatient):
    with (lock := threading.Lock()), pytest.raises(al.WorkerError, match="deadlocked"):
        results(int, worker_init_fn=lambda _: lock.acquire())


async def test_a_deadlock_fails_only_its_own_request(impatient):
    def prepare(request):
        return lock.acquire() if request else request

    with (lock := threading.Lock()):
        async with al.Batcher(list, 1, prepare=prepare, num_workers=1) as batcher:
            stuck, free = await asyncio.gather(*map(batcher.submit, (1, 0)), return_exceptions=True)
    assert (type(stuck), free) == (al.WorkerError, 0)


def test_slow_work_is_no_deadlock(impatient):
    shared, seconds = multiprocessing.get_context("fork").Lock(), 1.3

    def wait_for_own_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(time.sleep, seconds).result()

    def hold_shared_lock():
        with shared:
            time.sleep(seconds)

    def wait_for_shared_lock():
        time.sleep(0.1)
        with shared:
            pass

    ways = [
        lambda: threading.Event().wait(seconds),
        lambda: subprocess.call([sys.executable, "-Sc", f"import time; time.sleep({seconds})"]),
        wait_for_own_thread,
        hold_shared_lock,
        wait_for_shared_lock,
    ]
    assert not any(results(lambda index: ways[index](), len(ways), num_workers=len(ways)))
