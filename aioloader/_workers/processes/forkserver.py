"""The fork server: one process that holds the program and forks the workers.

A replacement worker is ready in a millisecond, with no pause of the caller. The fork server reaps
its workers and reports how each ended, so the caller needs no SIGCHLD handler.

It is a fork of the caller, or a new interpreter. A new interpreter unpickles the program once if
that has only our code. Otherwise each worker does so for itself, since a user's module or model
may start CUDA or threads, which no fork survives.
"""

import contextlib
import ctypes
import functools
import gc
import mmap
import os
import pickle
import select
import signal
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeAlias

from aioloader._base.errors import logged_fallback
from aioloader._base.mapping import Mapping, libc, memfd_create, naming_size_limit
from aioloader._base.processes import leave_terminal
from aioloader._workers import lifecycle
from aioloader._workers.backend import Failure, Program
from aioloader._workers.interpreter import Interpreter
from aioloader._workers.logs import LogSetup
from aioloader._workers.pickling import program_pickling, task_pickling
from aioloader._workers.processes import worker
from aioloader._workers.processes.deadlock import DeadlockWatch
from aioloader._workers.processes.descriptors import Descriptors
from aioloader._workers.processes.output import flush_output

MESSAGE = struct.Struct("<qqq")
"""A verb, a worker's id, and a number: the pool's size, or how the worker ended."""
LOAD, FORK, KILL, EXITED, DETACHED, DEADLOCKED = range(6)
"""``DETACHED`` lets the thread that forked the server go on. A stack follows ``DEADLOCKED``."""

STREAMING_COPIES = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={512 << 10}"}
"""Has glibc copy large arrays into a slot without passing them through the core's own cache."""

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRAILER = struct.Struct("<Q")
_JOB_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
"""A scheduler sends these to every process of a job. Workers may survive them, so this must."""

Loaded: TypeAlias = tuple[Program | Failure, LogSetup]


def write_image(program: Program) -> int:
    """Pickle a program into a memfd, with each large array where it can be mapped."""
    large: list[memoryview] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if small := buffer.raw().nbytes < task_pickling.SHARED_BYTES:
            return small
        large.append(buffer.raw())
        return False

    with (
        naming_size_limit("the dataset's image"),
        open(memfd_create("aioloader-dataset"), "wb") as image,
    ):
        imports = program_pickling.dump(program, image, set_aside)
        spans = []
        for buffer in large:
            image.write(bytes(-image.tell() % 64))
            spans.append((image.tell(), buffer.nbytes))
            image.write(buffer)
        table = image.tell()
        pickle.dump((spans, imports, Interpreter.current()), image)
        image.write(_TRAILER.pack(table))
        return os.dup(image.fileno())


def _open_image(fd: int) -> Callable[[], Loaded]:
    """Return what gives a worker its program."""
    # Mapped privately, the arrays are shared until a worker writes to one.
    memory = Mapping(fd, os.fstat(fd).st_size, shared=False).view()
    (table,) = _TRAILER.unpack(memory[-_TRAILER.size :].data)
    spans, imports, interpreter = pickle.loads(memory[table:].data)
    sys.meta_path.append(program_pickling.KnownFiles(imports.files))

    @functools.cache
    def load() -> Loaded:
        try:
            # Unlike a descriptor, a map has an offset in each process.
            with interpreter.adopting(), mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as image:
                buffers = [memory[at : at + size] for at, size in spans]
                program: Program = program_pickling.load(image, buffers)  # type: ignore[arg-type]
            program.prepare()
        except Exception as error:
            error.add_note("A worker could not load the dataset. num_workers=0 needs no copy.")
            return Failure(error), LogSetup.current()
        finally:
            os.close(fd)
            gc.freeze()
            gc.enable()
        return program, interpreter.logs

    if not imports.has_users_code:
        load()
    return load


def die_with_parent(parent: int) -> None:
    libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's temporaries, only to fault them in for the next."""
    if mallopt := getattr(libc(), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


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


def main(control_fd: str, parent: str) -> None:
    """Run as a fresh interpreter."""
    die_with_parent(int(parent))
    leave_terminal()
    if STREAMING_COPIES.items() <= os.environ.items():
        del os.environ["GLIBC_TUNABLES"]  # glibc has read it, and subprocesses must not.
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    _, fds, _, _ = socket.recv_fds(control, MESSAGE.size, 1)
    if not fds:
        os._exit(0)
    run_and_exit(ForkServer(control, _open_image(fds[0]), int(parent)).serve)


class ForkServer:
    """Forks, kills and reaps workers as the pool asks through ``control``. It has one thread.

    A server that is a fork of the caller has ``inherited`` descriptors, and watches for deadlocks.
    """

    def __init__(
        self,
        control: socket.socket,
        load: Callable[[], Loaded],
        parent: int,
        inherited: Descriptors | None = None,
    ) -> None:
        self._inherited = inherited
        self._watch = None if inherited is None else DeadlockWatch()
        self._control = control
        self._load = load
        self._parent = parent
        self._handlers = {one: signal.signal(one, signal.SIG_IGN) for one in _JOB_SIGNALS}
        self._workers: dict[int, int] = {}
        self._wakeup, self._wakeup_writer = socket.socketpair()

    def serve(self) -> None:
        """Fork and reap workers until the parent hangs up or dies."""
        _keep_freed_memory()
        gc.freeze()  # Or each worker's first collection would copy every page.
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        events = select.poll()
        events.register(self._control, select.POLLIN)
        events.register(self._wakeup, select.POLLIN)
        try:
            while os.getppid() == self._parent:
                for fd, _ in events.poll(500):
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
        message, fds, _, _ = socket.recv_fds(self._control, MESSAGE.size, 3)
        if not message:
            return False
        verb, worker_id, size = MESSAGE.unpack(message)
        if verb == FORK:
            self._fork(worker_id, size, fds)
        elif verb == KILL:
            for pid in [pid for pid, one in self._workers.items() if one == worker_id]:
                os.kill(pid, signal.SIGKILL)
        return True

    def _fork(self, worker_id: int, size: int, fds: list[int]) -> None:
        server = os.getpid()

        def become_worker() -> None:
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
            if self._inherited is not None:
                self._inherited.renew()
            program, logs = self._load()
            lifecycle.begin(worker_id, self._parent)
            worker.serve(program, logs, worker_id, size, fds)

        if self._inherited is None:
            flush_output()
        if (pid := fork()) == 0:
            run_and_exit(become_worker)
        self._workers[pid] = worker_id
        for fd in fds:
            os.close(fd)

    def _reap(self) -> None:
        self._wakeup.recv(1024)
        for pid in list(self._workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(ConnectionError):
                    self._control.send(MESSAGE.pack(EXITED, self._workers.pop(pid), code))
