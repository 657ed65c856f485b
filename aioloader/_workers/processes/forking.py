"""The launcher whose fork server is a fork of the caller, so workers see all that it has set.

A plain fork shares too much with the script: offsets in files, sockets, signal handlers, and
libraries that count on threads which the fork lacks. The server parts from all of those once, and
its workers inherit the result.
"""

import collections
import contextlib
import fcntl
import functools
import gc
import io
import os
import select
import signal
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy.random  # noqa: F401  # Or the server of each pass would import it again.
import threadpoolctl  # type: ignore[import-untyped]

from aioloader._base.context import IOContext, update_io_context
from aioloader._base.errors import logged_fallback
from aioloader._base.forked_obstore import revive_obstore
from aioloader._base.processes import leave_terminal
from aioloader._workers.backend import Failure, Program
from aioloader._workers.holdings import held_by
from aioloader._workers.pickling.tasks import note_fork
from aioloader._workers.processes.forkserver import (
    DETACHED,
    MESSAGE,
    DeadlockWatch,
    ForkServer,
    ForkServerLauncher,
    Loaded,
    ServerHandle,
    control_pair,
    fork,
    run_and_exit,
)
from aioloader._workers.processes.output import LogSetup, adopt, flush_before_fork
from aioloader._workers.processes.worker import worker_environment

_HANDOVER_MILLISECONDS = 2000
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DIRECT | os.O_SYNC


class ForkLauncher(ForkServerLauncher):
    """A ``Launcher`` that forks the caller, so the program need not pickle.

    The consumer's thread calls ``fork``, and the engine's calls the rest. A server that has died
    is replaced by a fork of the engine's thread.
    """

    _program: Program

    def __init__(self) -> None:
        super().__init__()
        self._forked: ServerHandle | None = None
        """The server that ``fork`` has made, until the pool begins to use it."""
        self._closed = False
        self._lock = threading.RLock()

    def fork(self, program: Program) -> None:
        """Copy the calling thread, with its thread-locals and the handles that are bound to it."""
        with self._lock:
            if not self._closed:
                self._discard_unused()
                self._program = program
                self._forked = _fork_server(program)

    def warm(self) -> None:
        """Do nothing, since there is nothing to import or to unpickle."""

    async def prepare(self, program: Program) -> None:
        self._program = program

    def unload(self) -> None:
        try:
            super().unload()
        finally:
            self._discard_unused()

    def close(self) -> None:
        with self._lock:  # The consumer's thread may be forking at this very moment.
            self._closed = True
            self._discard_unused()

    def _new_server(self) -> ServerHandle:
        return self._take_forked() or _fork_server(self._program)

    def _take_forked(self) -> ServerHandle | None:
        with self._lock:
            server, self._forked = self._forked, None
        return server

    def _discard_unused(self) -> None:
        server = self._take_forked()
        if server is not None:
            server.stop(gently=False)


def _fork_server(program: Program) -> ServerHandle:
    ours, theirs = control_pair()
    parent = os.getpid()
    was_collecting = gc.isenabled()

    def serve() -> None:
        # A collection would copy every page, and finalize what is the script's, on its GPU too.
        gc.freeze()
        gc.enable()
        _leave_the_script(ours, theirs, program, parent)

    with theirs:
        flush_before_fork(program)
        gc.disable()
        try:
            pid = fork()
            if pid == 0:
                run_and_exit(serve)
        except BaseException as error:
            ours.close()
            if isinstance(error, OSError):
                error.add_note('This process cannot fork. Try start_method="spawn".')
            raise
        finally:
            if was_collecting:
                gc.enable()
    handle = ServerHandle(ours, pid, _poller(pid))
    try:
        # Until the server has noted the files' offsets, this thread must not move them.
        handover = select.poll()
        handover.register(ours, select.POLLIN)
        handover.poll(_HANDOVER_MILLISECONDS)
    except BaseException:
        handle.stop(gently=False)
        raise
    return handle


def _leave_the_script(
    parents_end: socket.socket, control: socket.socket, program: Program, parent: int
) -> None:
    """Turn a new fork into a fork server, and serve."""
    signal.set_wakeup_fd(-1)  # Or a signal to this process would wake the script's loop.
    # A group of its own is out of Ctrl-C's reach, but the terminal could stop it for printing.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.setpgid(0, 0)
    parents_end.close()
    descriptors = Descriptors(control.fileno())
    control.send(MESSAGE.pack(DETACHED, 0, 0))
    leave_terminal()
    _drop_signal_handlers()
    # The script may itself be read by a loader, whose settings are not this one's.
    update_io_context(**{one.name: one.default for one in fields(IOContext)})
    note_fork()
    loaded: Program | Failure = program
    try:
        descriptors.detach(program)
        _use_one_thread()
        revive_obstore()
        program.prepare()
    except Exception as error:
        loaded = Failure(error)
    logs = LogSetup.current()

    def load() -> Loaded:
        descriptors.renew()
        return loaded, logs

    ForkServer(control, load, parent, DeadlockWatch()).serve()


def _drop_signal_handlers() -> None:
    """Keep workers from answering a scheduler's signal as the script does, with a checkpoint."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)


def _use_one_thread() -> None:
    """Keep libraries from their thread pools, which a fork lacks. A worker has one core anyway."""
    os.environ.update(worker_environment())
    if "tokenizers" in sys.modules:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if "tqdm.std" in sys.modules:
        # Its monitor is a thread that wakes by the clock, and would hide a deadlock.
        sys.modules["tqdm.std"].tqdm.monitor_interval = 0
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):  # It warns if the script has two OpenMPs.
        threadpoolctl.threadpool_limits(1)


def _poller(pid: int) -> Callable[[], int | None]:
    def poll() -> int | None:
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:  # The application reaps all children itself.
            return 0
        return os.waitstatus_to_exitcode(status) if ended else None

    return poll


class Descriptors:
    """The descriptors that a fork server has inherited, but for those in ``own``.

    Make it while the script waits, since it notes where each file stands. Then call ``detach`` in
    the server, and ``renew`` in each worker.

    A descriptor is replaced and never closed, since the script's objects still hold its number.
    """

    def __init__(self, *own: int) -> None:
        self._status: dict[int, os.stat_result] = {}
        self._offsets: dict[int, int] = {}
        self._datagrams: list[int] = []
        outputs = _identities(1, 2)  # Copies of standard output and error stay as they are.
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # It was the listing's own, or has no offset.
                status = os.fstat(fd)
                if fd <= 2 or fd in own or (status.st_dev, status.st_ino) in outputs:
                    continue
                self._status[fd] = status
                if _is_positioned(fd, status):
                    self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)

    def detach(self, program: object) -> None:
        """Let go of the script's connections, but for those that are meant to cross processes."""
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
        kinds = (*_FILES, int, connection) if connection else (*_FILES, int)
        held = held_by([program, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__], kinds)
        for file in held:
            fd = _fileno(file) if isinstance(file, _FILES) else None
            if fd is not None:
                adopt(file)
                if isinstance(file, io.TextIOWrapper) and file.writable():
                    self._share_writes(fd, file)
        kept = self._shared_on_purpose(held)
        # Reading or writing fails at once, and a pool of connections takes it for a dropped one.
        with socket.socket() as dead:
            for fd in self._status.keys() - kept:
                with logged_fallback("A descriptor cannot be replaced, so it is shared.", OSError):
                    self._detach_one(fd, self._status[fd], dead.fileno())
        if sys.__stdin__ is not None:
            _replace(0, os.open(os.devnull, os.O_RDONLY))
        self.renew()

    def renew(self) -> None:
        """Give this process its own offset in each file, and its own datagram sockets."""
        for fd, offset in self._offsets.items():
            with logged_fallback(
                "A file cannot be opened again, so its offset is shared.", OSError
            ):
                flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS
                _replace(fd, os.open(f"/proc/self/fd/{fd}", flags))
                os.lseek(fd, offset, os.SEEK_SET)
        for fd in self._datagrams:
            with _borrowed(fd) as old, socket.socket(old.family, old.type) as new:
                with contextlib.suppress(OSError):  # It has no peer.
                    new.connect(old.getpeername())
                _replace(fd, new.detach())

    def _detach_one(self, fd: int, status: os.stat_result, dead: int) -> None:
        if stat.S_ISSOCK(status.st_mode):
            with _borrowed(fd) as old:
                usual = old.family in (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)
                if usual and old.type == socket.SOCK_DGRAM:  # As of a client that sends metrics.
                    self._datagrams.append(fd)
                    return
            os.dup2(dead, fd, inheritable=False)
        elif stat.S_ISFIFO(status.st_mode):
            # While a copy is open, a subprocess of the script never sees the end of its input.
            # An inheritable pipe came from whoever started the script.
            if not os.get_inheritable(fd):
                os.dup2(dead, fd, inheritable=False)
        elif os.readlink(f"/proc/self/fd/{fd}") == "anon_inode:[eventpoll]":
            with select.epoll() as own:  # Or a worker could change what the script's loop awaits.
                os.dup2(own.fileno(), fd, inheritable=False)

    def _shared_on_purpose(self, held: list[Any]) -> set[int | None]:
        """Return the held descriptors on which no worker could get an answer meant for another."""
        pipes = {fd: one.st_ino for fd, one in self._status.items() if stat.S_ISFIFO(one.st_mode)}
        ends = collections.Counter(pipes.values())
        kept = {_resource_tracker()}
        for owner in held:
            fd = owner if isinstance(owner, int) else _fileno(owner)
            is_own_pipe = fd in pipes and ends[pipes[fd]] > 1
            if isinstance(owner, int):
                keeps = is_own_pipe
            elif isinstance(owner, _FILES):  # A pipe that is written to may lead to a logger.
                keeps = is_own_pipe or (fd in pipes and owner.writable())
            else:  # It may be an end of a ``multiprocessing.Pipe``, or a client of some server.
                keeps = fd in pipes or (fd is not None and _is_socketpair(fd))
            if keeps:
                kept.add(fd)
        return kept

    def _share_writes(self, fd: int, file: io.TextIOWrapper) -> None:
        """Keep the lines that workers write to a file in mode "w+" from overwriting each other."""
        raw: Any = getattr(file.buffer, "raw", None)
        if fd in self._offsets and isinstance(raw, io.FileIO) and "a" not in raw.mode:
            # What waits in the buffer is the script's to write, so it is flushed into nothing.
            vars(raw)["write"] = len
            file.flush()
            # The copy keeps the offset that all share, while ``renew`` parts the one for reading.
            vars(raw)["write"] = functools.partial(os.write, os.dup(fd))


def _is_positioned(fd: int, status: os.stat_result) -> bool:
    """Return whether a file needs an offset of its own. Writers share one, to follow each other."""
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        return False
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    return flags & os.O_ACCMODE != os.O_WRONLY


def _identities(*fds: int) -> set[tuple[int, int]]:
    found = set()
    for fd in fds:
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            found.add((status.st_dev, status.st_ino))
    return found


def _fileno(owner: Any) -> int | None:
    try:
        return int(owner.fileno())
    except (OSError, ValueError, AttributeError):  # It is closed, or in memory.
        return None


def _is_socketpair(fd: int) -> bool:
    with contextlib.suppress(OSError), _borrowed(fd) as end:
        return not end.getsockname() and not end.getpeername()
    return False


def _resource_tracker() -> int | None:
    """Return the pipe through which ``multiprocessing`` registers shared memory, if it has one."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    return None if module is None else module._resource_tracker._fd


def _replace(fd: int, new: int) -> None:
    os.dup2(new, fd, inheritable=fd == 0)
    os.close(new)


def _borrowed(fd: int) -> socket.socket:
    """Return a second handle on a socket. A default timeout would make both non-blocking."""
    default = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        return socket.socket(fileno=os.dup(fd))
    finally:
        socket.setdefaulttimeout(default)
