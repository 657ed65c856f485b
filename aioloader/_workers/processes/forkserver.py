"""The fork server: one process that holds the program and forks the workers. Linux only.

A replacement worker is ready in a millisecond, with no pause of the caller. The server reaps its
workers and reports how each ended, so the caller needs no SIGCHLD handler.

``ForkServerLauncher`` runs in the caller, and ``ForkServer`` in the server. The server is a fork of
the caller (see ``forking``) or a new interpreter (see ``spawning``).
"""

import abc
import asyncio
import contextlib
import ctypes
import faulthandler
import functools
import gc
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeAlias

from aioloader._base.errors import logged_fallback
from aioloader._base.mapping import libc, memfd_create
from aioloader._base.processes import read_frame
from aioloader._base.work import CpuYielder
from aioloader._workers.backend import Failure, Program
from aioloader._workers.processes.arena import SocketConnection, progress_in
from aioloader._workers.processes.output import LogSetup, flush_output
from aioloader._workers.processes.pool import ProcessPool
from aioloader._workers.processes.worker import Worker

MESSAGE = struct.Struct("<qqq")
"""A verb, a worker's id, and a number: the pool's size, or how the worker ended."""
LOAD, FORK, KILL = 0, 1, 2
"""The caller's verbs. Descriptors come with ``LOAD``, for the program, and with ``FORK``."""
EXITED, DETACHED, DEADLOCKED = 3, 4, 5
"""The server's. ``DETACHED`` lets the thread that forked it go on. ``DEADLOCKED`` has a stack."""

Loaded: TypeAlias = tuple[Program | Failure, LogSetup]

_GRACE_SECONDS = 0.5
_CHECK_MILLISECONDS = 500
"""How often an idle server looks for deadlocks, and whether the caller still lives."""
_MOST_STACK_BYTES = 16 << 10
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_JOB_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
"""A scheduler sends these to every process of a job. Workers may survive them, so this must."""


# In the caller.


def control_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(True)  # The script may have set a default timeout.
    return ends


class ServerHandle:
    """A running fork server, which leads its own process group: Ctrl-C does not reach it."""

    def __init__(self, control: socket.socket, pid: int, poll: Callable[[], int | None]) -> None:
        self.control = control
        self.pid = pid
        self._poll = poll

    def send(self, verb: int, worker_id: int = 0, number: int = 0, *fds: int) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is noticed by reading.
            socket.send_fds(self.control, [MESSAGE.pack(verb, worker_id, number)], fds)

    def stop(self, *, gently: bool = True) -> int:
        """End the fork server, its workers and whatever they started, and return its exit code."""
        with self.control, contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        # It reaps its own workers if it can, since process 1 of a container may not.
        deadline = time.monotonic() + (_GRACE_SECONDS if gently else 0)
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.0005)
        # It is not reaped yet, so its id cannot belong to anything else.
        for kill in (os.killpg, os.kill):  # A server that has just started leads no group yet.
            with contextlib.suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        while (code := self._poll()) is None:
            time.sleep(0.0005)
        return code

    def _has_exited(self) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:
            return True


class ForkServerLauncher(abc.ABC):
    """The part of a ``Launcher`` that has a fork server start and kill the workers."""

    _pool: ProcessPool
    _loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self._server: ServerHandle | None = None

    @abc.abstractmethod
    def _new_server(self) -> ServerHandle:
        """Return a server that has the program. After the first, each replaces one that died."""

    def begin(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._server = self._new_server()
        self._loop.add_reader(self._server.control.fileno(), self._read, self._server)

    def start_worker(self, worker_id: int, size: int, connection: SocketConnection) -> None:
        assert self._server is not None
        with connection.handing_over() as fds:
            self._server.send(FORK, worker_id, size, *fds)

    def kill(self, worker_id: int) -> None:
        if self._server is not None:
            self._server.send(KILL, worker_id)

    def unload(self) -> None:
        if self._server is not None:
            self._stop(self._server)

    def _stop(self, server: ServerHandle) -> int:
        self._server = None
        self._loop.remove_reader(server.control.fileno())
        return server.stop()

    def _read(self, server: ServerHandle) -> None:
        try:
            message = server.control.recv(MESSAGE.size + _MOST_STACK_BYTES)
        except ConnectionError:
            message = b""
        if not message:
            self._pool.on_all_lost(self._stop(server))
            return
        verb, worker_id, code = MESSAGE.unpack_from(message)
        if verb == DEADLOCKED:
            self._pool.on_deadlock(worker_id, message[MESSAGE.size :].decode(errors="replace"))
        elif verb == EXITED:
            self._pool.on_exit(worker_id, code)


# In the server.


def die_with_parent(parent: int) -> None:
    libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's temporaries, only to fault them in for the next."""
    if hasattr(libc(), "mallopt"):  # musl has none.
        libc().mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def fork() -> int:
    """Fork without the warnings of Python and JAX about threads. A deadlock raises an error."""
    # They match this module alone. ``catch_warnings`` would undo other threads' changes.
    if sys.version_info >= (3, 12):
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning, __name__)
    if "jax" in sys.modules:
        warnings.filterwarnings("ignore", ".*JAX is multithreaded", RuntimeWarning, __name__)
    return os.fork()


def run_and_exit(function: Callable[[], None]) -> NoReturn:
    """End a forked process without running what its parent registered for its own exit."""
    code = 1
    try:
        function()
        code = 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
    except ConnectionError:
        pass  # The parent has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


class ForkServer:
    """Forks, kills and reaps workers as the pool asks through ``control``.

    ``load`` runs in each new worker, and returns its program. A server that is a fork of the caller
    also has a ``watch`` for deadlocks.
    """

    def __init__(
        self,
        control: socket.socket,
        load: Callable[[], Loaded],
        parent: int,
        watch: "DeadlockWatch | None" = None,
    ) -> None:
        self._watch = watch
        self._control = control
        self._load = load
        self._parent = parent
        self._handlers = {one: signal.signal(one, signal.SIG_IGN) for one in _JOB_SIGNALS}
        self._workers: dict[int, int] = {}
        """The id of each living worker, by its process id."""
        self._wakeup, self._wakeup_writer = socket.socketpair()

    def serve(self) -> None:
        """Fork and reap workers until the parent hangs up or dies."""
        _keep_freed_memory()
        gc.freeze()  # Or each worker's first collection would copy every page.
        # A worker's end sends SIGCHLD, which wakes the poll below through this socket.
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        events.register(self._control, select.POLLIN)
        events.register(self._wakeup, select.POLLIN)
        try:
            while os.getppid() == self._parent:
                for fd, _ in events.poll(_CHECK_MILLISECONDS):
                    if fd == self._wakeup.fileno():
                        self._reap()
                    elif not self._handle_message():
                        return
                self._end_deadlocks()
        finally:
            for pid in self._workers:
                os.kill(pid, signal.SIGKILL)
            for pid in self._workers:
                os.waitpid(pid, 0)
            self._close_sockets()

    def _end_deadlocks(self) -> None:
        if self._watch is None:
            return
        for pid in self._watch.deadlocked(list(self._workers)):
            stack = self._watch.stack_of(pid)
            self._control.send(MESSAGE.pack(DEADLOCKED, self._workers[pid], 0) + stack)
            os.kill(pid, signal.SIGKILL)

    def _close_sockets(self) -> None:
        signal.set_wakeup_fd(-1)
        for end in (self._control, self._wakeup, self._wakeup_writer):
            end.close()

    def _handle_message(self) -> bool:
        """Do what the pool asks, or return ``False`` if it has hung up."""
        message, fds, _, _ = socket.recv_fds(self._control, MESSAGE.size, 3)
        if not message:
            return False
        verb, worker_id, size = MESSAGE.unpack(message)
        if verb == FORK:
            self._fork(worker_id, size, fds)
        elif verb == KILL:
            for pid, one in self._workers.items():
                if one == worker_id:
                    os.kill(pid, signal.SIGKILL)
        return True

    def _fork(self, worker_id: int, size: int, fds: list[int]) -> None:
        server = os.getpid()
        pid = fork()
        if pid == 0:
            run_and_exit(lambda: self._be_worker(server, worker_id, size, fds))
        self._workers[pid] = worker_id
        for fd in fds:
            os.close(fd)

    def _be_worker(self, server: int, worker_id: int, size: int, fds: list[int]) -> None:
        """Turn a new fork of the server into a worker, and serve until the pool hangs up."""
        die_with_parent(server)
        # A worker that is handed a job must not take the CPU from the thread that sent it.
        with logged_fallback("SCHED_BATCH was refused, so a worker keeps its policy.", OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._close_sockets()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for fd in fds:
            os.set_inheritable(fd, False)
        loaded, logs = self._load()
        socket_fd, arena_fd, progress_fd = fds
        channel = socket.socket(fileno=socket_fd)
        channel.setblocking(True)  # The script may have set a default timeout.
        progress = progress_in(progress_fd)
        progress.yielder = CpuYielder()
        worker = Worker(channel.sendall, progress, arena_fd)
        program = worker.start(loaded, logs, worker_id, size, self._parent)
        with channel.makefile("rb") as incoming:
            worker.serve(program, iter(lambda: read_frame(incoming), None))

    def _reap(self) -> None:
        self._wakeup.recv(1024)
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(ConnectionError):
                    self._control.send(MESSAGE.pack(EXITED, self._workers.pop(pid), code))


# Watching for deadlocks, in a server that is a fork of the caller.

PATIENCE_SECONDS = 3.0

# The parts of a futex call's second argument, from linux/futex.h.
_FUTEX_COMMAND_MASK = 127
_FUTEX_WAIT_COMMANDS = (0, 9)
_FUTEX_PRIVATE = 128
_FUTEX_REALTIME = 256

_BYSTANDERS = ("aioloader-heart", "jemalloc_bg_thd")
"""Threads that wake by the clock and never for another's sake, as Linux shortens their names."""
_RUST_RUNTIME = "tokio-"
"""Names the threads that obstore leaves behind a download, which go on minding its connections."""
_SHOW_STACK = signal.SIGRTMAX - 1


class DeadlockWatch:
    """Tells a forked worker that is deadlocked from one that is slow. Make it before they fork.

    A fork has none of the script's other threads, so their locks stay held and their queues are
    never read. A worker that waits for one sleeps on a futex that is private to its process, with
    no timeout. If all of its threads do, nothing can wake it. Slow work never looks like that: it
    runs, sleeps for a set time, or waits for a file, a socket or another process.
    """

    def __init__(self) -> None:
        self._stacks = memfd_create("aioloader-stacks")
        self._asleep: dict[int, tuple[list[str], float]] = {}
        """For each suspect, its threads' counts of context switches, and since when they hold."""
        faulthandler.register(_SHOW_STACK, self._stacks, all_threads=False)

    def deadlocked(self, pids: list[int]) -> list[int]:
        """Return the workers whose threads have all waited, without stirring, for long enough."""
        now = time.monotonic()
        before, self._asleep = self._asleep, {}
        for pid in pids:
            switches = _sleeping_threads(pid)
            if not switches:
                continue
            if pid in before and before[pid][0] == switches:
                self._asleep[pid] = before[pid]
            else:
                self._asleep[pid] = (switches, now)
        return [pid for pid, (_, since) in self._asleep.items() if now - since >= PATIENCE_SECONDS]

    def stack_of(self, pid: int) -> bytes:
        """Return the Python stack of a worker's main thread, with the latest call first."""
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        os.kill(pid, _SHOW_STACK)
        # It is written piece by piece, and has ended once the worker is asleep again.
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            time.sleep(0.01)
            if os.fstat(self._stacks).st_size and _sleeping_threads(pid):
                break
        stack = os.pread(self._stacks, _MOST_STACK_BYTES, 0)
        # Below the worker's own frames are those that the script had when it forked.
        return stack.partition(b'  File "%s' % os.fsencode(Path(__file__).parent))[0].rstrip()


def _sleeping_threads(pid: int) -> list[str] | None:
    """Return how often each thread has been switched, if all wait for each other with no limit."""
    switches = []
    try:
        tasks = Path(f"/proc/{pid}/task").iterdir()
        names = {one: (one / "comm").read_text(errors="replace").strip() for one in tasks}
        runtime = [one for one, name in names.items() if name.startswith(_RUST_RUNTIME)]
        # A thread that awaits the runtime does so in Rust, whose waits lack a flag that glibc's,
        # and so Python's, have.
        flags = _FUTEX_PRIVATE | _FUTEX_REALTIME if runtime else _FUTEX_PRIVATE
        for thread, name in names.items():
            if name in _BYSTANDERS:
                continue
            if thread not in runtime:
                call = _endless_wait_of(thread, flags)
                if call is None or call != _futex_call():
                    return None
            status = (thread / "status").read_text(errors="replace").splitlines()
            if "State:\tS (sleeping)" not in status:
                return None
            switches += [line for line in status if "ctxt_switches" in line]
    except OSError:  # A thread has ended, or a sandbox hides these files.
        return None
    return switches


def _endless_wait_of(thread: Path, flags: int) -> str | None:
    """Return the number of a thread's system call, if it has the arguments of an endless wait."""
    fields = (thread / "syscall").read_text().split()
    if len(fields) < 5:  # It is running, or is in no system call.
        return None
    operation, timeout = int(fields[2], 16), int(fields[4], 16)
    waits = (operation & _FUTEX_COMMAND_MASK) in _FUTEX_WAIT_COMMANDS
    return fields[0] if waits and operation & flags == flags and not timeout else None


@functools.cache
def _futex_call() -> str | None:
    """Return the futex call's number, which differs by processor, from a thread that waits."""
    lock = threading.Lock()
    waiter = threading.Thread(target=lock.acquire, daemon=True)
    call = None
    with lock:
        try:
            waiter.start()
        except RuntimeError:  # No more threads are allowed, which must not end the server.
            return None
        deadline = time.monotonic() + PATIENCE_SECONDS + 2
        while call is None and time.monotonic() < deadline:
            time.sleep(0.001)
            call = _endless_wait_of(Path(f"/proc/self/task/{waiter.native_id}"), _FUTEX_PRIVATE)
    waiter.join()  # The server must have one thread again before it forks.
    return call
