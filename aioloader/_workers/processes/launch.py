"""Starting a fork server as a fresh interpreter, and ending one of any kind."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import Protocol

from anyio import to_thread

from aioloader._base.processes import child_command, start_child
from aioloader._workers.backend import Program
from aioloader._workers.platform import child_environment
from aioloader._workers.processes import forkserver

_GRACE_SECONDS = 0.5


class Handle:
    """A running fork server, which leads its own process group: Ctrl-C does not reach it."""

    def __init__(self, control: socket.socket, pid: int, poll: Callable[[], int | None]) -> None:
        self.control = control
        self._pid = pid
        self._poll = poll

    def send(self, verb: int, worker_id: int = 0, number: int = 0, *fds: int) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is noticed by reading.
            socket.send_fds(self.control, [forkserver.MESSAGE.pack(verb, worker_id, number)], fds)

    def stop(self, *, gently: bool = True) -> int:
        """End the fork server, its workers and whatever they started, and return its exit code."""
        with self.control, contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        # It reaps its own workers if it can, since process 1 of a container may not.
        deadline = time.monotonic() + (_GRACE_SECONDS if gently else 0)
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.0005)
        # It is not reaped yet, so its id cannot belong to anything else.
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)
        while (code := self._poll()) is None:
            time.sleep(0.0005)
        return code

    def _has_exited(self) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:
            return True


class Launcher(Protocol):
    """Starts the fork servers of one pool, and gets the program to them."""

    forks: bool
    """Whether they are forks of this process."""

    def launch(self) -> Handle:
        """Start a fork server. After the first, each replaces one that died."""

    async def prepare(self, program: Program) -> None:
        """Take the snapshot of the program that every fork server will run."""

    def load(self, handle: Handle) -> None:
        """Hand that snapshot to a fork server."""

    def close(self) -> None:
        """Drop the snapshot. Another may be taken."""


def control_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # The script may have set a default timeout.
    return ends


class FreshLauncher:
    """Sends the pickled program to a new interpreter, which shares nothing with the caller.

    A ``program`` that is given here is pickled at once, and not when the pool loads it.
    """

    forks = False

    def __init__(self, program: Program | None = None) -> None:
        self._image = None if program is None else forkserver.write_image(program)

    def launch(self) -> Handle:
        ours, theirs = control_pair()
        with theirs:
            command = child_command(forkserver.__name__, str(theirs.fileno()), str(os.getpid()))
            environment = forkserver.STREAMING_COPIES | child_environment()
            process = start_child(command, theirs.fileno(), environment)
        return Handle(ours, process.pid, process.poll)

    async def prepare(self, program: Program) -> None:
        if self._image is not None:
            return
        try:
            self._image = await to_thread.run_sync(forkserver.write_image, program)
        except Exception as error:
            error.add_note(
                "The dataset and its functions must be picklable to reach the workers. Open "
                "handles and locks on first use or in worker_init_fn, or pass "
                'start_method="fork" or num_workers=0.'
            )
            raise

    def load(self, handle: Handle) -> None:
        assert self._image is not None
        handle.send(forkserver.LOAD, 0, 0, self._image)

    def close(self) -> None:
        if self._image is not None:
            os.close(self._image)
            self._image = None
