"""The process that downloads for a loader, and what happens when it cannot."""

import asyncio
import contextlib
import math
import os
import shutil
import sys
import threading
import traceback
from datetime import UTC, datetime, timedelta

import psutil
import pytest

import aioloader as al
from aioloader._cli import main
from aioloader._storage.remote import downloader as parents_side
from tests.formats.shards import pack, tar_samples, write
from tests.storage.helpers import MIB, QUICK, cached, ids_of, python, write_rows
from tests.support import leaks

ROWS = 192


def downloaders():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "remote.downloader_process" in " ".join(child.cmdline()):
                found.append(child)
    return found


def all_ids(loader):
    return [number for batch in loader for number in ids_of(batch)]


def in_mid_download(server):
    """Wait for a downloader that is writing all three blocks, which the server holds back."""
    (downloader,) = leaks.wait_for(downloaders)
    leaks.wait_for(lambda: sum("aioloader-v1" in one.path for one in downloader.open_files()) == 3)
    return downloader


@pytest.fixture
def cache(tmp_path):
    return al.Cache(tmp_path / "cache", 64 * MIB)


@pytest.fixture
def data(server, cache):
    """Three blocks, already open, so that whatever is asked of the server next is a block."""
    write_rows(server.root, files=1, rows=ROWS)
    options = QUICK | {"read_timeout": 2}
    data = al.read_npy(server.url("00.npy?Signature=s3cret"), cache=cache, storage_options=options)
    assert len(data) == ROWS
    return data


@contextlib.contextmanager
def once_in_mid_download(server, act):
    def wait_and_act():
        try:
            acted.append(act(in_mid_download(server)))
        finally:
            server.gate.set()

    server.gate.clear()
    acted, thread = [], threading.Thread(target=wait_and_act)
    thread.start()
    try:
        yield acted
    finally:
        thread.join()
    assert acted


def test_it_writes_the_blocks_without_numpy_and_ends_with_the_pass(server, data):
    def libraries(downloader):
        return " ".join(one.path for one in downloader.memory_maps())

    with al.DataLoader(data, 16, num_workers=1) as loader:
        with once_in_mid_download(server, libraries) as mapped:
            assert all_ids(loader) == list(range(ROWS))
        assert "obstore" in mapped[0]
        assert "numpy" not in mapped[0]
        assert not downloaders()
        assert loader.stats().bytes_fetched == ROWS << 16
        requests = len(server.requests)
        for _ in loader:
            assert not downloaders()
        assert len(server.requests) == requests


@pytest.mark.slow
def test_opening_through_it_keeps_obstore_out_of_the_caller(server):
    shards = [write(server.root / f"{n}.tar", pack(tar_samples([n]))) for n in range(2)]
    assert main(["index", *map(str, shards)]) == 0
    script = """
import aioloader as al
print(*next(iter(al.DataLoader(al.read_tar(sys.argv[1]), 2, num_workers=1)))["__key__"])
print("obstore" in sys.modules)
"""
    with python(script, server.url("{0..1}.tar")) as caller:
        keys = [sample["__key__"] for sample in tar_samples(range(2))]
        assert caller.communicate()[0].split() == [*keys, "False"]


@pytest.mark.parametrize(
    ("name", "options", "kind", "words"),
    [
        ("none.npy?Signature=s3cret", {}, FileNotFoundError, "no object at"),
        ("00.npy?Signature=s3cr", {}, PermissionError, "is denied"),
        ("00.npy?Signature=s3cret", {"timeout": "soon"}, OSError, "Check the URL"),
    ],
)
def test_errors_at_open_read_as_they_do_without_it(server, name, options, kind, words):
    write_rows(server.root, files=1, rows=1)
    server.signature, messages = "s3cret", []
    for workers in (0, 1):
        data = al.read_npy(server.url(name), storage_options=options)
        with pytest.raises(kind, match=words) as caught:
            list(al.DataLoader(data, num_workers=workers))
        messages.append(str(caught.value))
        assert "s3cr" not in "".join(traceback.format_exception(caught.value))
    assert messages[0] == messages[1]


def test_no_workers_means_no_process(data):
    before = leaks.children()
    for _ in al.DataLoader(data, 16, num_workers=0):
        assert leaks.children() == before


@pytest.mark.parametrize("fault", [503, 429, "drop", "cut", "stall"])
def test_a_passing_fault_is_retried_and_counted(server, data, fault, caplog):
    server.inject(fault, times=2)
    with al.DataLoader(data, 16, num_workers=1) as loader:
        assert all_ids(loader) == list(range(ROWS))
        assert loader.stats().retries == 2 == caplog.text.count("Trying again")
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(503, OSError), (403, PermissionError), (404, FileNotFoundError), ("changed", al.DataError)],
)
def test_a_lasting_fault_names_the_object_and_no_secret(server, data, fault, kind, capfd):
    if fault == "changed":
        os.utime(server.root / "00.npy", (1, 1))
    else:
        server.inject(fault, times=math.inf)
    with pytest.raises(kind, match=r"/00\.npy") as caught:
        list(al.DataLoader(data, 16, num_workers=1, on_error="skip"))
    assert "s3cret" not in "".join([*traceback.format_exception(caught.value), *capfd.readouterr()])
    assert not downloaders()


@pytest.mark.slow
def test_the_pass_goes_on_after_it_is_killed(server, data, caplog):
    with once_in_mid_download(server, psutil.Process.kill):
        assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))
    assert "download process has ended" in caplog.text


@pytest.mark.slow
def test_the_pass_goes_on_after_it_freezes(server, data, caplog, monkeypatch):
    def freeze(process):
        process.suspend()
        monkeypatch.setattr(parents_side, "_MOST_UNANSWERED", 2)

    monkeypatch.setattr(parents_side, "_CALL_SECONDS", 0.05)
    monkeypatch.setattr(parents_side, "_MOST_UNANSWERED", math.inf)
    with once_in_mid_download(server, freeze):
        assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))
    assert "download process does not answer" in caplog.text
    assert not downloaders()


@pytest.mark.slow
def test_a_slow_server_is_not_taken_for_a_frozen_downloader(server, data, caplog, monkeypatch):
    monkeypatch.setattr(parents_side, "_CALL_SECONDS", 0.25)
    server.latency = 1.6
    assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))
    assert "download process" not in caplog.text


def test_a_process_that_waits_for_a_cpu_is_not_taken_for_a_frozen_one():
    with python("print(flush=True)\nwhile True: pass") as busy:
        try:
            busy.stdout.readline()
            leaks.wait_for(lambda: parents_side._is_waiting_to_run(busy.pid))
            psutil.Process(busy.pid).suspend()
            leaks.wait_for(lambda: not parents_side._is_waiting_to_run(busy.pid))
        finally:
            busy.kill()


@pytest.mark.slow
def test_with_no_descriptor_left_it_leaves_the_block_to_the_caller(server, data, caplog):
    def leave_it_one_descriptor(downloader):
        # The partial files' numbers come free once the replies are cut, and the sockets' too.
        partial = [one.fd for one in downloader.open_files() if "aioloader-v1" in one.path]
        downloader.rlimit(psutil.RLIMIT_NOFILE, (min(partial) + 1,) * 2)

    server.latency = 0.2
    server.inject("cut", times=3)
    with once_in_mid_download(server, leave_it_one_descriptor):
        assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))
    assert "cannot connect" not in caplog.text


def test_the_pass_goes_on_if_it_cannot_start(server, data, caplog, monkeypatch, tmp_path):
    with al.DataLoader(data, 16, num_workers=1) as loader:
        assert len(list(loader)) == ROWS // 16
        shutil.rmtree(tmp_path / "cache")
        monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
        assert all_ids(loader) == list(range(ROWS))
    assert "download process cannot start" in caplog.text


@pytest.mark.slow
def test_partial_files_that_are_deleted_under_it_are_downloaded_again(server, data, cache):
    with once_in_mid_download(server, lambda _: [path.unlink() for path in cached(cache)]):
        assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))


async def test_closing_the_iterator_ends_its_downloads_and_leaves_no_half_block(server, data):
    server.gate.clear()
    async with al.DataLoader(data, 16, num_workers=1) as loader:
        batches = aiter(loader)
        waiting = asyncio.ensure_future(anext(batches))
        downloader = await asyncio.to_thread(in_mid_download, server)
        waiting.cancel()
        await batches.aclose()
        await asyncio.to_thread(leaks.wait_for, lambda: not downloader.is_running())
        server.gate.set()
        assert [n async for batch in loader for n in ids_of(batch)] == list(range(ROWS))


@pytest.mark.parametrize("forked", [False, True])
@pytest.mark.slow
def test_it_does_not_outlive_a_killed_caller(server, data, cache, forked):
    script = """
import aioloader as al, threading
data = al.read_npy(sys.argv[1], cache=Cache(sys.argv[2], 64 * MIB))
threading.Thread(target=list, args=[al.DataLoader(data, 16, num_workers=1)]).start()
if input() == "True" and os.fork() == 0:  # It inherits the downloader's socket.
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
print(flush=True)
"""
    server.gate.clear()
    with python(script, server.url("00.npy"), cache.path) as caller:
        try:
            downloader = in_mid_download(server)
            print(forked, file=caller.stdin, flush=True)
            for _ in range(1 + forked):
                caller.stdout.readline()
        finally:
            caller.kill()
        leaks.wait_for(lambda: not _runs(downloader))
    server.gate.set()
    assert all_ids(al.DataLoader(data, 16, num_workers=0)) == list(range(ROWS))


def _runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_a_credential_provider_is_called_in_the_callers_process_alone(server, tmp_path):
    def provider():
        (tmp_path / f"called-by-{os.getpid()}").touch()
        expiry = datetime.now(UTC) + timedelta(hours=1)
        return {"access_key_id": "a", "secret_access_key": "b", "token": None, "expires_at": expiry}

    (server.root / "bucket").mkdir()
    write_rows(server.root / "bucket", files=1, rows=ROWS)
    options = {"endpoint": server.url().rstrip("/"), "credential_provider": provider}
    data = al.read_npy("s3://bucket/00.npy", storage_options=options)
    assert all_ids(al.DataLoader(data, 16, num_workers=1)) == list(range(ROWS))
    assert [path.name for path in tmp_path.glob("called-*")] == [f"called-by-{os.getpid()}"]
