"""The life of a process: starting a child, talking to it, being forked, and exiting.

The download process imports this module, and has no use for NumPy or asyncio.
"""

import atexit
import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, TypeVar

_CHILD_SCRIPT = """\
import gc, importlib.util, sys

gc.disable()
sys.path[:] = {path!a}
del sys.argv[0]

def finish_import(name):
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    spec.loader.exec_module(package)
    if vars(package).get("__getattr__") is finish_import:
        del package.__getattr__
    return getattr(package, name)

spec = importlib.util.spec_from_file_location("aioloader", {init!a})
package = sys.modules["aioloader"] = importlib.util.module_from_spec(spec)
package.__getattr__ = finish_import
"""
"""What a child runs first.

The collector starts off, since among imports and a dataset it would find nothing, slowly. The
package's ``__init__`` is put off until a public name is used. It imports the loader and every
format, which would add a third to a worker's start, and NumPy, which the downloader does without.
"""


def child_command(module: str, *arguments: str, bare: bool = False) -> list[str]:
    """Return the command that runs a module's ``main`` with this process's import path.

    A ``bare`` child runs none of the user's code, and so does not get the script's arguments.
    """
    path = [entry or os.getcwd() for entry in sys.path if isinstance(entry, str)]
    code = _CHILD_SCRIPT.format(path=path, init=sys.modules["aioloader"].__file__)
    code += f"from {module} import main; main(*{arguments!a})"
    # A user's module may read these on import. Inside the code, they could make it too long.
    argv = [] if bare else [str(word).replace("\0", "") for word in sys.argv]
    return [sys.executable, "-c", code, *argv]


def start_child(
    command: list[str], fd: int, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a process that inherits ``fd`` and leads its own group, out of Ctrl-C's reach.

    It stays in the caller's session, since Linux may share the CPUs out between sessions first.
    A child that runs users' code must call ``leave_terminal``.
    """
    # Until it has left the terminal, printing could stop it, as a job in the background.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[fd], env=environment, process_group=0
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def publish_thread_name() -> None:
    """Let other processes see this thread's name, as Python does by itself from 3.14."""
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
        name.write(threading.current_thread().name)


def leave_terminal() -> None:
    """Give up the controlling terminal, which could stop this process as a background job."""
    import fcntl  # Windows has neither module.
    import termios

    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])


# Messages over a child's socket or pipe: a job's number, a length, and that many bytes.

_HEADER = struct.Struct("<qQ")
_CHUNK = 256 << 10


def frame(job: int, body: bytes) -> bytes:
    """Return a message as it travels."""
    return _HEADER.pack(job, len(body)) + body


def read_frame(file: IO[bytes]) -> tuple[int, bytes] | None:
    """Block for the next message, or return ``None`` once the other end has gone."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    job, length = _HEADER.unpack(header)
    body = file.read(length)
    return (job, body) if len(body) == length else None


class Channel:
    """The parent's end of a child's socket. It runs on the current loop, and never blocks.

    It calls ``receive`` with each message's number and body, and ``hung_up`` once the child's end
    has closed.
    """

    def __init__(
        self,
        end: socket.socket,
        receive: Callable[[int, bytes], None],
        hung_up: Callable[[], None] = lambda: None,
    ) -> None:
        import asyncio  # At the top, it would nearly double the download process's start.

        self._socket = end
        self._receive = receive
        self._hung_up = hung_up
        self._loop = asyncio.get_running_loop()
        self._incoming = bytearray()
        self._outgoing: deque[memoryview] = deque()
        end.setblocking(False)
        self._loop.add_reader(end.fileno(), self._read)

    def send(self, job: int, body: Sequence[bytes]) -> None:
        """Send a message that is in pieces. Large ones are not copied."""
        was_idle = not self._outgoing
        length = sum(map(len, body))
        pieces = [_HEADER.pack(job, length), *body]
        if length <= _CHUNK:  # A copy costs less than a system call for each piece.
            pieces = [b"".join(pieces)]
        self._outgoing += map(memoryview, pieces)
        if was_idle and not self._write():
            self._loop.add_writer(self._socket.fileno(), self._resume)

    def poll(self) -> None:
        """Send and receive what can be now, without the loop."""
        if self._socket.fileno() >= 0:
            self._write()
            self._read()

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _resume(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket.fileno())

    def _write(self) -> bool:
        """Send what the socket takes, and return whether that was all."""
        while self._outgoing:
            try:
                sent = self._socket.send(self._outgoing[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except OSError:  # The child has gone, which reading will report.
                self._outgoing.clear()
                break
            rest = self._outgoing.popleft()[sent:]
            if rest:
                self._outgoing.appendleft(rest)
        return True

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if not chunk:
            self._loop.remove_reader(self._socket.fileno())
            self._hung_up()
        incoming = self._incoming
        incoming += chunk
        while len(incoming) >= _HEADER.size:
            job, length = _HEADER.unpack_from(incoming)
            end = _HEADER.size + length
            if len(incoming) < end:
                return
            body = bytes(memoryview(incoming)[_HEADER.size : end])
            del incoming[:end]
            self._receive(job, body)


# Locks that a forked worker may need, while another loader's thread holds them at the fork.

Lock = TypeVar("Lock")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: Lock) -> Lock:
    """Return a ``Lock`` or an ``RLock``, which will be free in every forked process."""
    _locks.add(lock)
    return lock


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)


@dataclass(eq=False)
class _Block:
    """A ``delaying_exit`` block that is running."""

    patience: float
    deadline: float | None = None
    """It is set by the first wait, so that several waits do not add up."""


_running: set[_Block] = set()


@contextlib.contextmanager
def delaying_exit(seconds: float) -> Iterator[None]:
    """Make Python's exit wait until the block has ended, for this long at most.

    At exit, Python stops a daemon thread when it next asks for the GIL. Inside C++ code, such as
    pyarrow's or torch's, that aborts the process. A closed loader does not wait for the work that
    it has abandoned, so the exit must.
    """
    block = _Block(seconds)
    _running.add(block)
    try:
        yield
    finally:
        _running.discard(block)


@atexit.register
def wait_for_libraries() -> None:
    """Block until the ``delaying_exit`` blocks that are running now have ended, or are overdue."""
    began = time.monotonic()
    for block in _running.copy():
        block.deadline = block.deadline or began + block.patience
        while block in _running and time.monotonic() < block.deadline:
            time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
