"""The launcher whose fork server is a new interpreter, which gets the program as a pickle.

The server unpickles the program once if that has only our code. Otherwise each worker does so for
itself, since a user's module or model may start CUDA or threads, which no fork survives.
"""

import functools
import gc
import importlib
import mmap
import os
import pickle
import socket
import struct
import sys
from collections.abc import Callable

from anyio import to_thread

from aioloader._base.mapping import Mapping, memfd_create
from aioloader._base.processes import child_command, leave_terminal, start_child
from aioloader._workers.backend import Failure, Program
from aioloader._workers.pickling import programs
from aioloader._workers.pickling.tasks import SHARED_BYTES
from aioloader._workers.processes.forkserver import (
    LOAD,
    MESSAGE,
    ForkServer,
    ForkServerLauncher,
    Loaded,
    ServerHandle,
    control_pair,
    die_with_parent,
    run_and_exit,
)
from aioloader._workers.processes.interpreter import Interpreter
from aioloader._workers.processes.output import LogSetup, flush_output
from aioloader._workers.processes.worker import worker_environment

_STREAMING_COPIES = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={512 << 10}"}
"""Has glibc copy large arrays into a slot without passing them through the core's own cache."""
_ALIGNMENT = 64
_TRAILER = struct.Struct("<Q")


class SpawnLauncher(ForkServerLauncher):
    """A ``Launcher`` whose workers share nothing with the caller but what is pickled.

    A ``program`` that is given here is pickled at once, and not when the pool loads it.
    """

    fork = None

    def __init__(self, program: Program | None = None) -> None:
        super().__init__()
        self._image = None if program is None else _write_image(program)
        """The descriptor of the pickled program."""
        self._warm_server: ServerHandle | None = None

    def warm(self) -> None:
        """Start the interpreter, so that it imports while the data is being opened."""
        self._warm_server = start_server()

    async def prepare(self, program: Program) -> None:
        if self._image is not None:
            return
        try:
            self._image = await to_thread.run_sync(_write_image, program)
        except Exception as error:
            error.add_note(
                "The dataset and its functions must be picklable to reach the workers. Open "
                "handles and locks on first use or in worker_init_fn, or pass "
                'start_method="fork" or num_workers=0.'
            )
            raise

    def unload(self) -> None:
        try:
            super().unload()
            if self._warm_server is not None:
                self._warm_server.stop(gently=False)
        finally:
            if self._image is not None:
                os.close(self._image)
            self._image = self._warm_server = None

    def close(self) -> None:
        """Do nothing, since only the engine's thread starts servers."""

    def _new_server(self) -> ServerHandle:
        assert self._image is not None
        server = self._warm_server or start_server()
        server.send(LOAD, 0, 0, self._image)
        self._warm_server = None
        return server


def start_server() -> ServerHandle:
    """Start an interpreter that runs ``main``."""
    ours, theirs = control_pair()
    with theirs:
        command = child_command(__name__, str(theirs.fileno()), str(os.getpid()))
        process = start_child(command, theirs.fileno(), _STREAMING_COPIES | worker_environment())
    return ServerHandle(ours, process.pid, process.poll)


def _write_image(program: Program) -> int:
    """Pickle a program into a memfd, with each large array where it can be mapped.

    The image is the pickle, the large arrays, a table that locates them, and the table's offset.
    """
    large: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SHARED_BYTES:
            return True
        large.append(buffer.raw())
        return False

    with open(memfd_create("aioloader-dataset"), "wb") as image:
        imports = programs.dump(program, image, stays_in_pickle)
        spans = []
        for buffer in large:
            image.write(bytes(-image.tell() % _ALIGNMENT))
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
    sys.meta_path.append(programs.KnownFiles(imports.files))

    @functools.cache
    def load() -> Loaded:
        try:
            # Unlike a descriptor, a map has an offset in each process.
            with interpreter.adopting(), mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as image:
                buffers = [memory[at : at + size] for at, size in spans]
                program: Program = programs.load(image, buffers)  # type: ignore[arg-type]
            program.prepare()
        except Exception as error:
            error.add_note("A worker could not load the dataset. num_workers=0 needs no copy.")
            return Failure(error), LogSetup.current()
        finally:
            os.close(fd)
            gc.freeze()
            gc.enable()
        return program, interpreter.logs

    if imports.has_users_code:
        # Our own part of the program is safe to import here, once for all workers.
        for module in imports.files:
            if module.startswith("aioloader._"):
                importlib.import_module(module)
    else:
        load()
    flush_output()  # Or each worker would repeat what the imports have printed.
    return load


def main(control_fd: str, parent: str) -> None:
    """Be a fork server: wait for the program's image, and then serve."""
    die_with_parent(int(parent))
    leave_terminal()
    if _STREAMING_COPIES.items() <= os.environ.items():
        del os.environ["GLIBC_TUNABLES"]  # glibc has read it, and subprocesses must not.
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    _, fds, _, _ = socket.recv_fds(control, MESSAGE.size, 1)
    if not fds:  # The pool was closed before it had a program.
        os._exit(0)
    run_and_exit(ForkServer(control, _open_image(fds[0]), int(parent)).serve)
