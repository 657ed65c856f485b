"""The ranks of the soak's packed and streamed parts, each in a process of its own."""

import asyncio
import contextlib
import errno
import faulthandler
import gc
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

import psutil

import aioloader as al
from aioloader._storage import scheduler

DISK_IS_FULL = "The disk is full."

_POLL_SECONDS = 0.5
_MOST_IDLE_SECONDS = 15
_MOST_CPU_SECONDS = 60
_SECONDS_TO_PRINT = 1

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(  # A rank then spends no time on imports.
    [__name__, "pyarrow.parquet", "aioloader._loader", "aioloader._mix", "aioloader._data.pack"]
)


class SoakFailed(Exception):
    """A rank has hung, crashed or raised."""


class Shape(Protocol):
    """What all the ranks of one job have in common. It is sent to their processes."""

    log: str
    workers: int

    def loader(self, rank: int) -> al.DataLoader:
        """Return a rank's loader. It is called once, in that rank's process."""


def run_rank(job: Connection, shape: Shape, rank: int, state: dict | None) -> None:
    """Answer each message with a batch and the state after it, or with what went wrong."""
    _prepare_process(shape)
    with shape.loader(rank) as loader:
        batches = None
        while job.recv():
            try:
                if batches is None:
                    if state is not None:
                        loader.load_state_dict(state)
                    batches = iter(loader)
                batch, state = next(batches), loader.state_dict()
                job.send((batch, state))
            except Exception as error:
                is_full = getattr(error, "errno", None) == errno.ENOSPC and "cache" in str(error)
                job.send(DISK_IS_FULL if is_full else traceback.format_exc())
                batches = None


def _prepare_process(shape: Shape) -> None:
    logging.basicConfig(filename=shape.log, format="%(message)s")
    warnings.filterwarnings("ignore", ".*(sidecar|cache)")
    os.environ["TQDM_DISABLE"] = "1"
    scheduler.PATIENCE_SECONDS = math.inf  # So that a deadlock stays one.
    signal.signal(signal.SIGURG, _print_tasks)
    faulthandler.register(signal.SIGURG, chain=True)


def _print_tasks(*_: object) -> None:
    """Print the lines at which each task of this process waits."""
    for task in gc.get_objects():
        if type(task) is asyncio.Task and not task.done():
            lines, step = [], task.get_coro()
            while frame := getattr(step, "cr_frame", None) or getattr(step, "ag_frame", None):
                lines.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
                if frame.f_code.co_qualname.startswith("_AsyncGeneratorContextManager."):
                    step = frame.f_locals["self"].gen
                else:
                    step = getattr(step, "cr_await", None) or getattr(step, "ag_await", None)
            print(" > ".join(lines), file=sys.stderr, flush=True)


class Rank:
    """A running rank."""

    def __init__(self, shape: Shape, rank: int, state: dict | None) -> None:
        self.channel, theirs = _PROCESSES.Pipe()
        self._child = _PROCESSES.Process(target=run_rank, args=(theirs, shape, rank, state))
        self._child.start()
        theirs.close()
        self._process = psutil.Process(self._child.pid)
        self.has_met_a_full_disk = False

    def ask(self) -> None:
        with contextlib.suppress(ConnectionError):  # Waiting for the answer will show it.
            self.channel.send(True)

    def exit_code(self) -> int | None:
        self._child.join()
        return self._child.exitcode

    def family(self) -> list[psutil.Process]:
        """Return the rank's process, and then those under it."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def kill(self) -> list[psutil.Process]:
        """Kill the rank's own process, and return those under it, which must end by themselves."""
        orphans = self.family()[1:]
        self._child.kill()
        self._child.join()
        self._child.close()
        self.channel.close()
        return orphans


class Ranks:
    """The processes of a job."""

    shape: Shape

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.ranks: list[Rank] = []
        self.orphans: list[psutil.Process] = []
        self.longest_idle = self.cpu_seconds = 0.0

    def stop(self) -> None:
        while self.ranks:
            self.kill(self.ranks.pop())

    def kill(self, rank: Rank) -> None:
        self.cpu_seconds += sum(map(_cpu_seconds, rank.family()))
        self.orphans += rank.kill()

    def kill_a_worker(self, rank: Rank) -> bool:
        """Kill one of the processes under a rank, and tell whether there was any."""
        helpers = rank.family()[1:] if self.shape.workers else []
        send_signal(self.random.sample(helpers, min(1, len(helpers))), signal.SIGKILL)
        return bool(helpers)

    def receive(self, rank: Rank) -> tuple[dict, dict] | str:
        """Wait for an answer, for as long as the job waits for a CPU or makes fair use of one.

        So load on the machine is never taken for a hang: that is time in which every thread of
        the job sleeps, or CPU time that leads to nothing.
        """
        idle, cpu_before = 0.0, None
        while not rank.channel.poll(_POLL_SECONDS):
            family = [process for one in self.ranks for process in one.family()]
            idle += _POLL_SECONDS * (not any(map(_wants_to_run, family)))
            self.longest_idle = max(self.longest_idle, idle)
            cpu = sum(map(_cpu_seconds, family))
            cpu_before = cpu if cpu_before is None else cpu_before
            if idle > _MOST_IDLE_SECONDS or cpu - cpu_before > _MOST_CPU_SECONDS:
                for process in rank.family():
                    send_signal([process], signal.SIGURG)
                    time.sleep(_SECONDS_TO_PRINT)
                raise SoakFailed("A rank hangs, at the lines above.")
        try:
            return rank.channel.recv()
        except (EOFError, ConnectionError):
            raise SoakFailed(f"A rank has ended with the status {rank.exit_code()}.") from None


def _wants_to_run(process: psutil.Process) -> bool:
    """Tell whether a thread of a process runs, or waits for a CPU or a disk."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{process.pid}/task"):
            status = Path(f"/proc/{process.pid}/task/{thread}/stat").read_bytes()
            if status.rpartition(b") ")[2][:1] in (b"R", b"D"):
                return True
    return False


def _cpu_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.cpu_times()[:4])
    return 0.0


def send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
