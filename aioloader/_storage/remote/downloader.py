"""The downloader: a process that makes one pass's requests, to keep the caller's loop free.

In the caller's process, making a client would hold the GIL for over 10 ms, threads that write
blocks would compete for it, and every block would need a buffer. The process is only a short cut:
whatever it cannot do is done in the caller's process, which also words every error.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import socket
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
from anyio import to_thread

from aioloader._base.errors import log_fallback
from aioloader._base.processes import Channel, child_command, start_child
from aioloader._base.waiting import settle, task_group
from aioloader._storage.remote import downloader_process
from aioloader._storage.remote.stores import StoreSpec
from aioloader._storage.scheduler import IOScheduler

logger = logging.getLogger("aioloader")

_CALL_SECONDS = 3.0
_MOST_UNANSWERED = 5
_MOST_THREADS = 8


class Downloader:
    """The loader's end of the download process, which starts with the first job."""

    def __init__(self) -> None:
        self._wanted = asyncio.Event()
        self._answering = asyncio.Event()
        """Set once the process has started, or has failed to. No job waits after that."""
        self._lost = asyncio.Event()
        self._channel: Channel | None = None
        self._numbers = itertools.count()
        self._unanswered = 0
        self._replies: dict[int, asyncio.Future[bytes | None]] = {}

    async def run(
        self,
        spec: StoreSpec,
        key: str,
        job: downloader_process.VersionRequest | downloader_process.FillRequest,
    ) -> Any:
        """Return the job's result, or ``False`` if it is undone, or raise obstore's error."""
        self._wanted.set()
        await self._answering.wait()
        if self._channel is None:
            return False
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            self._channel.send(number, [pickle.dumps((spec, key, job))])
            reply = await self._replies[number]
        finally:
            del self._replies[number]
        outcome = pickle.loads(reply) if reply else False
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is False:
            log_fallback("The download process left a request undone, so this process makes it.")
        return outcome

    async def serve(self) -> None:
        """Start the process when a job needs it, and return if it dies or stops answering."""
        await self._wanted.wait()
        try:
            async with _started() as (end, pid):
                self._channel = Channel(end, self._hear, self._lost.set)
                with contextlib.closing(self._channel):
                    self._answering.set()
                    problem = await self._watch(self._channel, pid)
        except OSError as error:
            problem = f"cannot start ({error.strerror})"
        finally:
            self._channel = None
            self._answering.set()
            for reply in self._replies.values():
                settle(reply)
        logger.warning("The download process %s. This pass goes on without it.", problem)

    async def _watch(self, channel: Channel, pid: int) -> str:
        """Return what has become of the process. The network's timeouts all run inside it."""
        # Counting calls, and not seconds, spares it when it is this process that stood still.
        while self._unanswered < _MOST_UNANSWERED:
            with anyio.move_on_after(_CALL_SECONDS):
                await self._lost.wait()
                return "has ended"
            if not self._unanswered or not await to_thread.run_sync(_is_waiting_to_run, pid):
                self._unanswered += 1
            channel.send(next(self._numbers), [])
        return "does not answer"

    def _hear(self, number: int, body: bytes) -> None:
        self._unanswered = 0
        if (reply := self._replies.get(number)) is not None:
            settle(reply, body)


@contextlib.asynccontextmanager
async def downloader_for(scheduler: IOScheduler) -> AsyncIterator[None]:
    """Send a scheduler's requests through a download process, which is gone on exit."""
    downloader = Downloader()
    scheduler.run_download = downloader.run
    try:
        async with task_group() as group:
            group.start_soon(downloader.serve)
            yield
            group.cancel_scope.cancel()
    finally:
        scheduler.run_download = None


@contextlib.asynccontextmanager
async def _started() -> AsyncIterator[tuple[socket.socket, int]]:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await to_thread.run_sync(_start, theirs.fileno())
        try:
            yield ours, process.pid
        finally:
            process.kill()
            with anyio.CancelScope(shield=True):
                while process.poll() is None:  # At exit, no thread can start.
                    await asyncio.sleep(0.0005)


def _is_waiting_to_run(pid: int) -> bool:
    """Return whether a thread of the process waits for a CPU or a disk, as on a loaded machine."""
    for path in Path(f"/proc/{pid}/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            if path.read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D"):
                return True
    return False


def _start(fd: int) -> subprocess.Popen[bytes]:
    command = child_command(downloader_process.__name__, str(fd), str(os.getpid()), bare=True)
    return start_child(command, fd, _environment())


def _environment() -> dict[str, str]:
    """Keep glibc from returning each chunk's memory to the system, and tokio to a few threads."""
    tuning = {
        "MALLOC_ARENA_MAX": 1,
        "MALLOC_MMAP_THRESHOLD_": 32 << 20,
        "MALLOC_TRIM_THRESHOLD_": 256 << 20,
        "TOKIO_WORKER_THREADS": min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_THREADS),
    }
    return {name: str(value) for name, value in tuning.items()} | dict(os.environ)
