"""A pool of plain subprocesses and pipes, for platforms where shared memory cannot be used.

Unlike ``ProcessPoolExecutor``, it never runs the user's script again, so that needs no
``__main__`` guard, and it survives a worker's death.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import mmap
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from typing import IO, Any, NamedTuple

from anyio import to_thread

from aioloader._base.processes import child_command
from aioloader._base.work import CELL_BYTES, JobAbandoned, Progress
from aioloader._workers import lifecycle, logs
from aioloader._workers.backend import Failure, JobResult, Program, WorkerLost, perform
from aioloader._workers.interpreter import Interpreter
from aioloader._workers.pickling import program_pickling, task_pickling
from aioloader._workers.pickling.result_pickling import SlotPacker, unpack
from aioloader._workers.platform import child_environment
from aioloader._workers.supervision import Supervisor, WorkerState, describe_exit


class _Log(NamedTuple):
    """What a worker may send ahead of a reply."""

    record: bytes


class _Worker(WorkerState):
    """One worker process, and a thread that talks to it, since pipes can only block."""

    def __init__(self, worker_id: int, size: int, replaces: WorkerState | None = None) -> None:
        fd, self._path = tempfile.mkstemp(prefix="aioloader-progress-")
        with open(fd, "r+b") as cells:
            cells.truncate(CELL_BYTES)
            super().__init__(_progress_in(cells), replaces)
        self.process = subprocess.Popen(
            child_command(__name__, str(worker_id), str(size), self._path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
        )
        self.thread = futures.ThreadPoolExecutor(1, "aioloader-pipe")
        self.jobs: set[int] = set()

    def call(self, image: object, job: int, tasks: bytes) -> JobResult | Failure | None:
        """Return a job's outcome, or ``None`` if it was abandoned. A death is an ``EOFError``."""
        if not self.started:
            if refusal := self._exchange(image):
                failure: Failure = unpack(refusal)
                self.process.kill()
                return failure
            self.started = True
        reply = self._exchange((job, tasks))
        if isinstance(reply, JobResult):
            return reply._replace(results=[unpack(one) for one in reply.results])
        return None if reply is None else unpack(reply)

    def finalize(self) -> futures.Future[Any]:
        self.progress.abandon(sys.maxsize)
        return self.thread.submit(self._exchange, None)

    def stop(self) -> int:
        """End the process and its thread, and return its exit code."""
        self.process.kill()
        self.thread.shutdown()
        with contextlib.suppress(OSError), self.process:
            os.unlink(self._path)
        return self.process.wait()

    def _exchange(self, message: object) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            _send(self.process.stdin, message)
            while isinstance(reply := pickle.load(self.process.stdout), _Log):
                logs.deliver(reply.record)
            return reply
        except (OSError, pickle.UnpicklingError):
            raise EOFError from None


class PipePool:
    """A ``Backend`` that keeps the pool's promises, but copies each batch through a pipe."""

    elsewhere = False
    _image: tuple[Interpreter, bytes]

    def __init__(self, size: int, *, timeout: float | None) -> None:
        self.size = size
        self._supervisor = Supervisor(timeout)
        self._workers: list[_Worker] = []
        self._numbers = itertools.count(1)

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    def warm(self) -> None:
        for worker_id in range(self.size):
            self._workers.append(_Worker(worker_id, self.size))

    async def load(self, program: Program) -> None:
        image = await to_thread.run_sync(program_pickling.dumps, program)
        self._image = Interpreter.current(), image

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._supervisor.error is not None:
            raise self._supervisor.error
        if worker_id is None:
            worker_id = min(range(self.size), key=lambda one: len(self._workers[one].jobs))
        worker, number = self._workers[worker_id], next(self._numbers)
        try:
            outcome = await self._call(worker, number, task_pickling.dumps(tasks))
        except EOFError:
            raise self._on_exit(worker_id, worker, number) from None
        if isinstance(outcome, Failure):
            if not worker.started:
                self._supervisor.give_up(outcome.error)
            raise outcome.error
        if outcome is None:
            raise WorkerLost("dropped the job")
        return outcome._replace(worker_id=worker_id)

    def unload(self) -> None:
        self.close()
        self._supervisor.error = None

    def close(self) -> None:
        living = [one for one in self._workers if one.started and one.process.returncode is None]
        ending, began = {}, time.monotonic()
        with contextlib.suppress(RuntimeError):  # Python is exiting, and runs no more executors.
            ending = {worker: worker.finalize() for worker in living}
        for worker, done in ending.items():
            while not done.done() and worker.may_still_finalize(time.monotonic() - began):
                futures.wait([done], 0.01)
        while self._workers:
            self._workers.pop().stop()

    async def _call(self, worker: _Worker, number: int, tasks: bytes) -> JobResult | Failure | None:
        loop = asyncio.get_running_loop()
        call = loop.run_in_executor(worker.thread, worker.call, self._image, number, tasks)
        worker.jobs.add(number)
        try:
            while not (await asyncio.wait([call], timeout=self._supervisor.check_interval))[0]:
                if self._supervisor.should_kill(worker, lambda job: job not in worker.jobs):
                    worker.process.kill()
            return call.result()
        except asyncio.CancelledError:
            if not call.cancel():
                call.exception()  # Marks it as seen.
            worker.progress.abandon(number)
            raise
        finally:
            worker.jobs.remove(number)

    def _on_exit(self, worker_id: int, worker: _Worker, job: int) -> BaseException:
        """Replace a dead worker, and return what one of its jobs is to raise."""
        cause = describe_exit(worker.stop())
        is_news = self._workers[worker_id] is worker
        if is_news and self._supervisor.should_replace(worker_id, worker, cause):
            self._workers[worker_id] = _Worker(worker_id, self.size, worker)
        return self._supervisor.error or worker.loss_of(job, cause)


def _progress_in(file: IO[bytes]) -> Progress:
    return Progress(memoryview(mmap.mmap(file.fileno(), CELL_BYTES)))


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def main(worker_id: str, size: str, path: str) -> None:
    """Be a worker: take the program, then jobs, until the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(path, "r+b") as cells:
        progress = _progress_in(cells)
    with contextlib.suppress(OSError):  # Windows keeps a mapped file, which the parent removes.
        os.unlink(path)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(os.dup(0), messages), daemon=True).start()
    with open(os.dup(1), "wb") as replies, open(os.devnull) as nothing:
        # Users' code must neither read the jobs nor print into the replies.
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sending = threading.RLock()

        def send(message: object) -> None:
            with sending:  # Any of the user's threads may log.
                _send(replies, message)

        try:
            interpreter, image = messages.get()
            with interpreter.adopting():
                program = program_pickling.loads(image)
            del image
            program.prepare()
            gc.enable()
            lifecycle.begin(int(worker_id), os.getppid())
            interpreter.logs.forward(lambda record: send(_Log(record)))
            program.start(int(worker_id), int(size))
        except Exception as error:
            return send(_packed(error))
        reply = None
        while True:
            sys.stdout.flush()
            send(reply)
            if (job := messages.get()) is None:
                lifecycle.run_finalizers()
            reply = job and _run(program, progress, *job)


def _listen(fd: int, messages: queue.SimpleQueue[Any]) -> None:
    """Pass messages on, and end the process with its parent, even in the middle of a job."""
    try:
        with open(fd, "rb") as pipe:
            while True:
                messages.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _run(program: Program, progress: Progress, job: int, tasks: bytes) -> object:
    try:
        with contextlib.closing(SlotPacker(program.reducers)) as packer:
            return perform(program, job, task_pickling.loads(tasks), packer, progress)
    except JobAbandoned:
        return None
    except Exception as error:
        return _packed(error)


def _packed(error: Exception) -> object:
    return SlotPacker({}).pack(Failure(error))[0]
