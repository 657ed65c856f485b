"""The launcher and the transport for platforms without shared memory: subprocesses and pipes.

They use only calls that macOS and Windows have too. Each batch is copied through a pipe. Unlike
``ProcessPoolExecutor``, they never run the user's script again, so it needs no ``__main__`` guard.
"""

import asyncio
import contextlib
import gc
import mmap
import os
import pickle
import queue
import signal
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO

from anyio import to_thread

from aioloader._base.processes import child_command, frame, read_frame
from aioloader._base.waiting import post
from aioloader._base.work import CELL_BYTES, Progress
from aioloader._workers.backend import Failure, Program
from aioloader._workers.pickling import programs
from aioloader._workers.processes.interpreter import Interpreter
from aioloader._workers.processes.pool import ProcessPool
from aioloader._workers.processes.worker import Worker, worker_environment

_LAST_WORDS_SECONDS = 0.5
"""How long to wait for the end of a dead worker's pipe, which its own children may keep open."""


class PipeConnection:
    """A ``Connection`` over a worker's standard input and output.

    Pipes on Windows can only block, so one thread writes and another reads. The worker's progress
    is in a temporary file that both sides map.
    """

    def __init__(self, receive: Callable[[int, bytes], None], hung_up: Callable[[], None]) -> None:
        self._receive = receive
        self._hung_up = hung_up
        self._loop = asyncio.get_running_loop()
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._incoming: deque[tuple[int, bytes] | None] = deque()
        self._threads: list[threading.Thread] = []
        self._closed = False
        fd, self.progress_path = tempfile.mkstemp(prefix="aioloader-progress-")
        with open(fd, "r+b") as file:
            file.truncate(CELL_BYTES)
            self.progress = _progress_in(file)

    def write_to(self, pipe: IO[bytes]) -> None:
        """Start the thread that sends messages. It closes the pipe."""
        self._threads.append(_start_thread(self._write, pipe))

    def read_from(self, pipe: IO[bytes]) -> threading.Thread:
        """Start and return the thread that receives messages. It closes the pipe."""
        self._threads.append(_start_thread(self._read, pipe))
        return self._threads[-1]

    def send(self, job: int, body: Sequence[bytes]) -> None:
        self._outgoing.put(frame(job, b"".join(body)))

    def poll(self) -> None:
        while self._incoming and not self._closed:
            message = self._incoming.popleft()
            if message is None:
                self._hung_up()
            else:
                self._receive(*message)

    def close(self) -> None:
        self._closed = True
        self._outgoing.put(None)
        while self._threads:
            self._threads.pop().join(_LAST_WORDS_SECONDS)
        with contextlib.suppress(OSError):  # Except on Windows, the worker has removed it.
            os.unlink(self.progress_path)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # The launcher reports the worker's death.
            for message in iter(self._outgoing.get, None):
                pipe.write(message)
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while True:
                message = read_frame(pipe)
                self._incoming.append(message)
                post(self._loop, self.poll)
                if message is None:
                    return


class Pipes:
    """A ``Transport`` with no slots, so results travel inside the replies."""

    connect = PipeConnection

    def take(self, worker_id: int, spare: int) -> None:
        return None

    def close(self) -> None:
        """Do nothing, since the pool closes each connection."""


class SubprocessLauncher:
    """A ``Launcher`` that starts a new interpreter for each worker, and a thread to wait for it."""

    fork = None
    _pool: ProcessPool

    def __init__(self) -> None:
        self._snapshot = b""
        self._running: dict[int, tuple[subprocess.Popen[bytes], threading.Thread]] = {}

    def warm(self) -> None:
        """Do nothing, since a worker starts with its connection."""

    async def prepare(self, program: Program) -> None:
        image = await to_thread.run_sync(programs.dumps, program)
        self._snapshot = pickle.dumps((Interpreter.current(), image))

    def begin(self, pool: ProcessPool) -> None:
        self._pool = pool

    def start_worker(self, worker_id: int, size: int, connection: PipeConnection) -> None:
        process = subprocess.Popen(
            child_command(__name__, str(worker_id), str(size), connection.progress_path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(),
        )
        assert process.stdin is not None
        assert process.stdout is not None
        connection.send(0, [self._snapshot])
        connection.write_to(process.stdin)
        reader = connection.read_from(process.stdout)
        loop = asyncio.get_running_loop()

        def wait() -> None:
            process.wait()
            reader.join(_LAST_WORDS_SECONDS)
            post(loop, report)

        def report() -> None:
            if self._running.get(worker_id) == (process, waiter):  # Or else it was unloaded.
                del self._running[worker_id]
                self._pool.on_exit(worker_id, process.returncode)

        waiter = _start_thread(wait)
        self._running[worker_id] = (process, waiter)

    def kill(self, worker_id: int) -> None:
        if worker_id in self._running:
            process, _ = self._running[worker_id]
            process.kill()

    def unload(self) -> None:
        for worker_id in self._running:
            self.kill(worker_id)
        for _, waiter in self._running.values():
            waiter.join()
        self._running.clear()
        self._snapshot = b""

    def close(self) -> None:
        """Do nothing, since only the engine's thread starts workers."""


def _start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, name="aioloader-pipe", args=arguments, daemon=True)
    thread.start()
    return thread


def _progress_in(file: IO[bytes]) -> Progress:
    return Progress(memoryview(mmap.mmap(file.fileno(), CELL_BYTES)))


def main(worker_id: str, size: str, progress_path: str) -> None:
    """Be a worker: take the program from the first message, and jobs from the rest."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the script to handle.
    with open(progress_path, "r+b") as file:
        progress = _progress_in(file)
    with contextlib.suppress(OSError):  # Windows keeps a mapped file, which the parent removes.
        os.unlink(progress_path)
    messages: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
    _start_thread(_listen, os.dup(0), messages)
    with open(os.dup(1), "wb") as replies, open(os.devnull) as nothing:
        # Users' code must neither read the jobs nor print into the replies.
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

        def write(message: bytes) -> None:
            replies.write(message)
            replies.flush()

        loaded, interpreter = _load(messages.get()[1])
        gc.enable()
        worker = Worker(write, progress)
        program = worker.start(loaded, interpreter.logs, int(worker_id), int(size), os.getppid())
        worker.serve(program, iter(messages.get, None))


def _load(snapshot: bytes) -> tuple[Program | Failure, Interpreter]:
    interpreter, image = pickle.loads(snapshot)
    try:
        with interpreter.adopting():
            program = programs.loads(image)
        program.prepare()
    except Exception as error:
        return Failure(error), interpreter
    return program, interpreter


def _listen(fd: int, messages: queue.SimpleQueue[tuple[int, bytes]]) -> None:
    """Pass messages on, and end the process with its parent, even in the middle of a job."""
    try:
        with open(fd, "rb") as pipe:
            while message := read_frame(pipe):
                messages.put(message)
    finally:
        os._exit(0)
