"""The pool whose fork server is a fork of the caller, so that workers see all that it has set."""

import gc
import os
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import fields

import numpy.random  # noqa: F401  # Or the server of each pass would import it again.
import threadpoolctl  # type: ignore[import-untyped]

from aioloader._base.context import IOContext, update_io_context
from aioloader._base.forked_obstore import revive_obstore
from aioloader._base.processes import leave_terminal
from aioloader._workers.backend import Failure, Program
from aioloader._workers.logs import LogSetup
from aioloader._workers.pickling import inherited
from aioloader._workers.platform import child_environment
from aioloader._workers.processes import forkserver, output
from aioloader._workers.processes.arena import Arena
from aioloader._workers.processes.descriptors import Descriptors
from aioloader._workers.processes.launch import Handle, control_pair
from aioloader._workers.processes.process_pool import Pool

_HANDOVER_MILLISECONDS = 2000


class ForkedPool(Pool):
    """A ``Pool`` that has no process until the consumer's thread calls ``fork``."""

    def __init__(self, size: int, *, timeout: float | None, arena: Arena | None = None) -> None:
        self._forker = ForkLauncher()
        super().__init__(size, self._forker, timeout=timeout, arena=arena)

    def warm(self) -> None:
        """Do nothing, since there is nothing to import or to unpickle."""

    def fork(self, program: Program) -> None:
        """Copy the calling thread, with its thread-locals and the handles that are bound to it."""
        self._forker.fork(program)

    async def load(self, program: Program) -> None:
        await self._forker.prepare(program)
        super().warm()
        await super().load(program)

    def close(self) -> None:
        self._forker.refuse_more()
        super().close()


class ForkLauncher:
    """A ``Launcher`` that forks the caller, so the program need not pickle.

    The consumer's thread calls ``fork``, and the engine's calls the rest.
    """

    forks = True
    _program: Program

    def __init__(self) -> None:
        self._ready: Handle | None = None
        self._refuses = False
        self._lock = threading.RLock()

    def fork(self, program: Program) -> None:
        """Fork the server that ``launch`` will return."""
        with self._lock:
            if not self._refuses:
                self.close()
                self._program, self._ready = program, _fork_server(program)

    def launch(self) -> Handle:
        with self._lock:
            ready, self._ready = self._ready, None
        return ready or _fork_server(self._program)

    async def prepare(self, program: Program) -> None:
        self._program = program

    def load(self, handle: Handle) -> None:
        """Do nothing, since a forked server has the program already."""

    def refuse_more(self) -> None:
        with self._lock:
            self._refuses = True

    def close(self) -> None:
        with self._lock:
            ready, self._ready = self._ready, None
        if ready is not None:
            ready.stop(gently=False)


def _fork_server(program: Program) -> Handle:
    ours, theirs = control_pair()
    parent, collects = os.getpid(), gc.isenabled()

    def serve() -> None:
        # A collection would copy every page, and finalize what is the script's, on its GPU too.
        gc.freeze()
        gc.enable()
        _leave_the_script(ours, theirs, program, parent)

    with theirs:
        output.flush_before_fork(program)
        gc.disable()
        try:
            if (pid := forkserver.fork()) == 0:
                forkserver.run_and_exit(serve)
        except BaseException as error:
            ours.close()
            if isinstance(error, OSError):
                error.add_note('This process cannot fork. Try start_method="spawn".')
            raise
        finally:
            if collects:
                gc.enable()
    handle = Handle(ours, pid, _poller(pid))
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
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.setpgid(0, 0)
    parents_end.close()
    descriptors = Descriptors(control.fileno())
    control.send(forkserver.MESSAGE.pack(forkserver.DETACHED, 0, 0))
    leave_terminal()
    _drop_signal_handlers()
    # The script may itself be read by a loader, whose settings are not this one's.
    update_io_context(**{one.name: one.default for one in fields(IOContext)})
    inherited.note_fork()
    loaded: Program | Failure = program
    try:
        descriptors.detach(program)
        _use_one_thread()
        revive_obstore()
        program.prepare()
    except Exception as error:
        loaded = Failure(error)
    logs = LogSetup.current()
    forkserver.ForkServer(control, lambda: (loaded, logs), parent, descriptors).serve()


def _drop_signal_handlers() -> None:
    """Keep workers from answering a scheduler's signal as the script does, with a checkpoint."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)


def _use_one_thread() -> None:
    """Keep libraries from their thread pools, which a fork lacks. A worker has one core anyway."""
    os.environ.update(child_environment())
    if "tokenizers" in sys.modules:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if (bars := sys.modules.get("tqdm.std")) is not None:
        bars.tqdm.monitor_interval = 0  # Its thread wakes by the clock, and would hide a deadlock.
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):  # Of which libraries the script has mixed.
        threadpoolctl.threadpool_limits(1)


def _poller(pid: int) -> Callable[[], int | None]:
    def poll() -> int | None:
        try:
            ended, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:  # The application reaps all children itself.
            return 0
        return os.waitstatus_to_exitcode(status) if ended else None

    return poll
