"""One rank of the soak's packed part, in a process of its own, and the job's handle on it."""

import asyncio
import contextlib
import errno
import faulthandler
import fcntl
import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

import aioloader as al
from aioloader._storage import scheduler
from aioloader._storage.cache import index
from benchmarks.soak_corpus import ROW_TOKENS, SOURCES, ask_for_tokens, tokenize

WINDOW_BYTES = 256 << 10
DISK_IS_FULL = "The disk is full."

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(  # A rank then spends no time on imports.
    [
        __name__,
        "pyarrow.parquet",
        "aioloader._mix",
        "aioloader._engine.planning.walked",
    ]
)


class Shape(NamedTuple):
    """What all the ranks of one job have in common."""

    corpus: str
    """A folder or a URL, which ends in a slash."""
    disk: str
    log: str
    world_size: int
    batch_size: int
    workers: int
    cache_bytes: int
    on_own_machines: bool
    """Whether no process sees another's locks."""


def mixture(shape: Shape) -> object:
    """Return a mix with each kind of cache: bounded, temporary, unbounded, and over coroutines."""
    tight, roomy = al.Cache(f"{shape.disk}/tight", shape.cache_bytes), f"{shape.disk}/roomy"
    files = {
        name: f"{shape.corpus}{name}-{{0..{source.files - 1}}}.{source.suffix}"
        for name, source in SOURCES.items()
    }
    documents = {
        "web": al.read_parquet(files["web"], cache=tight).map(tokenize).cache(tight),
        "code": al.read_jsonl(files["code"]).map(tokenize),
        "chat": al.read_jsonl(files["chat"]).map(tokenize).cache(roomy, key="v1"),
        "answers": al.read_jsonl(files["answers"]).map(ask_for_tokens).cache(tight, key="v1"),
    }
    rows = {
        name: documents[name].pack(ROW_TOKENS, split=not source.keeps_whole)
        for name, source in SOURCES.items()
    }
    return al.mix(rows, {name: source.weight for name, source in SOURCES.items()})


def run_rank(job: Connection, shape: Shape, rank: int, state: dict | None) -> None:
    """Answer each message with a batch and the state after it, or with what went wrong."""
    _prepare_process(shape)
    share = {"rank": rank, "world_size": shape.world_size}
    options = {"num_workers": shape.workers, "shuffle_window": WINDOW_BYTES, **share}
    with al.DataLoader(mixture(shape), shape.batch_size, True, **options) as loader:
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
    tempfile.tempdir = f"{shape.disk}/temporary"
    index.STALL_SECONDS = 0.25  # A stopped rank would otherwise cost seconds each time.
    scheduler.PATIENCE_SECONDS = math.inf  # So that a deadlock stays one.
    if shape.on_own_machines:
        fcntl.lockf = lambda *_: None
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


def send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
