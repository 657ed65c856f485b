"""A crew of plain subprocesses and pipes, for platforms where the pool cannot run.

Unlike ``ProcessPoolExecutor``, it never runs the user's script again, so that needs no
``__main__`` guard, and it survives a worker's death.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import logging
import mmap
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent import futures
from typing import IO, Any, NamedTuple

from aioloader._base.children import child_command
from aioloader._base.deferred import asyncio, to_thread
from aioloader._base.errors import WorkerError
from aioloader._base.progress import CELL_BYTES, JobAbandoned, Progress, WorkPosition
from aioloader._workers import lifecycle, logs
from aioloader._workers.backend import Failure, JobResult, Program, StallTimer, WorkerLost, perform
from aioloader._workers.interpreter import Interpreter
from aioloader._workers.pickling import hazards, program_pickling, task_pickling
from aioloader._workers.pickling.result_pickling import SlotPacker, unpack
from aioloader._workers.platform import child_environment

logger = logging.getLogger("aioloader")

_MOST_STARTUP_FAILURES = 5
_ABANDONED_SECONDS = 2.0
"""How long a sample that nobody wants any more may keep its worker."""


class _Log(NamedTuple):
    """What a worker may send ahead of a reply."""

    record: bytes


class _Worker:
    """One life of one member. A thread does the talking, since pipes can only block."""

    def __init__(self, worker_id: int, size: int, startup_failures: int = 0) -> None:
        fd, self._path = tempfile.mkstemp(prefix="aioloader-progress-")
        with open(fd, "r+b") as cells:
            cells.truncate(CELL_BYTES)
            self.progress = _progress_in(cells)
        self.process = subprocess.Popen(
            child_command(__name__, str(worker_id), str(size), self._path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
        )
        self.thread = futures.ThreadPoolExecutor(1, "aioloader-pipe")
        self.watch = StallTimer(self.progress)
        self.startup_failures = startup_failures
        self.started = False
        self.timed_out: WorkPosition | None = None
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

    def bury(self) -> int:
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
        self.restarts = 0
        self._timeout = timeout
        self._workers: list[_Worker] = []
        self._numbers = itertools.count(1)
        self._broken: BaseException | None = None

    def warm(self) -> None:
        for worker_id in range(self.size):
            self._workers.append(_Worker(worker_id, self.size))

    async def load(self, program: Program) -> None:
        image = await to_thread.run_sync(program_pickling.dumps, program)
        self._image = Interpreter.current(), image

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if self._broken is not None:
            raise self._broken
        if worker_id is None:
            worker_id = min(range(self.size), key=lambda one: len(self._workers[one].jobs))
        worker, number = self._workers[worker_id], next(self._numbers)
        try:
            outcome = await self._call(worker, number, task_pickling.dumps(tasks))
        except EOFError:
            raise self._on_exit(worker_id, worker, number) from None
        if isinstance(outcome, Failure):
            if not worker.started:
                self._broken = outcome.error
            raise outcome.error
        if outcome is None:
            raise WorkerLost("dropped the job")
        return outcome._replace(worker_id=worker_id).after_warning()

    def close(self) -> None:
        # A worker that has been buried takes no more calls.
        living = [one for one in self._workers if one.started and one.process.returncode is None]
        ending = {worker.finalize(): worker for worker in living}
        late = futures.wait(ending, lifecycle.SAMPLE_SECONDS).not_done
        idle = [one for one in late if ending[one].progress.place is None]
        futures.wait(idle, lifecycle.FINALIZER_SECONDS - lifecycle.SAMPLE_SECONDS)
        while self._workers:
            self._workers.pop().bury()

    async def _call(self, worker: _Worker, number: int, tasks: bytes) -> JobResult | Failure | None:
        loop = asyncio.get_running_loop()
        call = loop.run_in_executor(worker.thread, worker.call, self._image, number, tasks)
        worker.jobs.add(number)
        try:
            patience = min(self._timeout or _ABANDONED_SECONDS, _ABANDONED_SECONDS)
            while not (await asyncio.wait([call], timeout=patience / 8))[0]:
                self._check(worker)
            return call.result()
        except asyncio.CancelledError:
            if not call.cancel():
                call.exception()  # Marks it as seen.
            worker.progress.abandon(number)
            raise
        finally:
            worker.jobs.remove(number)

    def _check(self, worker: _Worker) -> None:
        place, stalled = worker.progress.place, worker.watch.stalled_for()
        limit = self._timeout if place and place.job in worker.jobs else _ABANDONED_SECONDS
        if limit and stalled >= limit and worker.timed_out is None:
            worker.timed_out = place
            worker.process.kill()

    def _on_exit(self, worker_id: int, worker: _Worker, job: int) -> BaseException:
        """Replace a dead worker, and return what one of its jobs is to raise."""
        cause = f"ended with code {worker.bury()}"
        startup_failures = 0 if worker.started else worker.startup_failures + 1
        if startup_failures >= _MOST_STARTUP_FAILURES:
            self._broken = WorkerError(
                f"Worker {worker_id} {cause} while starting, {startup_failures} times in a row. "
                "Check worker_init_fn and the dataset's imports, or pass num_workers=0."
            )
        if self._broken is not None:
            return self._broken
        if self._workers[worker_id] is worker:
            self._workers[worker_id] = _Worker(worker_id, self.size, startup_failures)
            self.restarts += 1
            logger.warning("Worker %d %s. Starting another.", worker_id, cause)
        place = worker.progress.place
        if place is None or place.job != job or worker.timed_out not in (None, place):
            return WorkerLost(cause)
        return WorkerLost(cause, place, timed_out=worker.timed_out is not None)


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
            hazards.unwatch_changed()  # worker_init_fn has seeded them.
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
