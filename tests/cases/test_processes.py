"""Ways in which worker processes have surprised the programs that started them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.promises.datasets import Gate, Picky, Trapped
from tests.promises.kit import epoch, flat, local, output_of, plain, told
from tests.support.leaks import wait_for

UNGUARDED = """
import aioloader as al

class Squares:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return index**2

offset = 1
print("ran", flush=True)
loader = al.DataLoader(Squares(), 2, num_workers=2, collate_fn=lambda some: sum(some) + offset)
print(list(loader))
"""


@pytest.mark.falls_back("cannot be pickled")
def test_an_error_that_cannot_be_pickled_crosses_with_its_text_and_traceback():
    def refuse():
        raise Picky(code=42)

    with pytest.raises(Picky, match="refused with code 42") as caught:
        epoch(Trapped(4, {1}, refuse), num_workers=1)
    assert caught.value.code == 42
    assert "in refuse" in told(caught.value)


@pytest.mark.falls_back("cannot be pickled")
def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match="cannot pickle") as caught:
        epoch(range(4), num_workers=1, collate_fn=lambda _: threading.Lock())
    assert "cannot leave the worker" in told(caught.value)


async def test_a_dying_worker_does_not_take_the_service_down(tmp_path):
    async def echo():
        while True:
            await answers.put(await questions.get())

    async def consume():
        async with local(Trapped(8, {3}, gate), 2, num_workers=2) as loader:
            return [plain(batch) async for batch in loader]

    gate, questions, answers = Gate(tmp_path), asyncio.Queue(), asyncio.Queue()
    handler = signal.getsignal(signal.SIGCHLD)
    async with asyncio.TaskGroup() as group:
        service, consumer = group.create_task(echo()), group.create_task(consume())
        [worker] = await asyncio.to_thread(wait_for, gate.arrivals, 60)
        os.kill(worker, signal.SIGKILL)
        while len(gate.arrivals()) < 2:
            await questions.put("ping")
            assert await answers.get() == "ping"
        assert signal.getsignal(signal.SIGCHLD) is handler
        gate.open()
        assert flat(await consumer) == list(range(8))
        assert service.cancel()


def test_workers_hold_none_of_the_services_sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs, local(range(100), num_workers=2) as loader:
        ours.set_inheritable(True)
        steps = iter(loader)
        next(steps)
        ours.close()
        theirs.settimeout(10)
        assert theirs.recv(1) == b""


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path):
    assert output_of(tmp_path, UNGUARDED) == "ran\n[2, 14]\n"


def test_a_notebooks_cell_has_no_file_and_runs_inside_a_loop():
    kernel = "import asyncio, sys\nasync def run(): exec(sys.stdin.read(), globals())\n"
    command = [sys.executable, "-c", kernel + "asyncio.run(run())"]
    cell = subprocess.run(command, input=UNGUARDED, capture_output=True, text=True, timeout=60)
    assert (cell.stdout, cell.stderr) == ("ran\n[2, 14]\n", "")


async def test_fetches_within_a_batch_are_concurrent_and_bounded():
    class Crowded:
        barrier, inside, most = asyncio.Barrier(8), 0, 0

        def __len__(self):
            return 64

        async def __getitem__(self, index):
            self.inside += 1
            self.most = max(self.most, self.inside)
            await self.barrier.wait()
            self.inside -= 1
            return index

    async with local(data := Crowded(), 16, concurrency=8) as loader:
        assert flat([plain(batch) async for batch in loader]) == list(range(64))
    assert data.most == 8
