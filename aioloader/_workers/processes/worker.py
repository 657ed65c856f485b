"""A worker process of the pool: how it starts, and the loop in which it answers jobs.

Each message has a number. Jobs count from 1, and a reply carries the number of its job. The numbers
below 1 mark the notices that follow.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from aioloader._base.context import update_io_context
from aioloader._base.processes import frame
from aioloader._base.work import PROGRESS, JobAbandoned, Progress
from aioloader._workers.backend import Failure, Program, perform
from aioloader._workers.pickling.results import SlotPacker
from aioloader._workers.pickling.tasks import load_tasks
from aioloader._workers.processes.arena import SlotView
from aioloader._workers.processes.output import LogSetup, flush_output, forward_output

STARTED = 0
"""A worker's first notice. It is empty, or holds the error for which the worker cannot start."""
LOG = -1
"""A log record, for the script's handlers."""
HAS_FINALIZERS = -2
"""The worker has finalizers, and so must not simply be killed when the pool closes."""
FINALIZE = -3
"""From the pool, it asks for the finalizers to be run. From the worker, it says that they were."""
OUTPUT = -4
"""Text that was printed to a stream that only the script's process can write."""

_MATH_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


def worker_environment() -> dict[str, str]:
    """Return the environment of a worker: each gets one core, so math libraries get one thread."""
    return dict.fromkeys(_MATH_THREADS, "1") | dict(os.environ)


class Worker:
    """The one object of a worker process that talks to the pool, through ``write``.

    ``arena`` is the descriptor of the shared memory, if the transport has any.
    """

    def __init__(
        self, write: Callable[[bytes], object], progress: Progress, arena: int | None = None
    ) -> None:
        self._write = write
        self._progress = progress
        self._arena = arena
        self._slots: dict[int, SlotView] = {}
        self._sending = threading.RLock()
        self._has_announced_finalizers = False

    def start(
        self, program: Program | Failure, logs: LogSetup, worker_id: int, size: int, caller: int
    ) -> Program | None:
        """Start the program and tell the pool. Return ``None`` if that has failed."""
        if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = _refuse_breakpoint
        if "multiprocessing.process" in sys.modules:
            _become_child_of(caller, worker_id)
        logs.forward(functools.partial(self._send, LOG))
        forward_output(functools.partial(self._send, OUTPUT))
        try:
            if isinstance(program, Failure):
                raise program.error
            program.start(worker_id, size)
        except Exception as error:
            self._send(STARTED, pickle.dumps(_packed(error)))
            return None
        self._reply(STARTED, b"")
        return program

    def serve(self, program: Program | None, messages: Iterable[tuple[int, bytes]]) -> None:
        """Answer the pool's messages until they end.

        The reply to a job that was abandoned is empty. Any other is a pickled pair: a ``JobResult``
        or a packed error, and the bytes of the slot that were used.
        """
        PROGRESS.set(self._progress)
        for number, body in messages:
            if program is None:
                continue  # The news of an exit could overtake the error that ``start`` has sent.
            if number == FINALIZE:
                if _has_finalizers():
                    sys.modules["multiprocessing.util"]._run_finalizers()
                self._reply(FINALIZE, b"")
                continue
            try:
                self._progress.begin(number, 0)
                reply = self._run(program, number, body)
            except JobAbandoned:
                reply = b""
            except Exception as error:
                reply = pickle.dumps((_packed(error), 0))
            self._progress.rest()
            self._reply(number, reply)

    def _run(self, program: Program, number: int, body: bytes) -> bytes:
        tasks, span, retry = load_tasks(body)
        if self._arena is None:
            packer = SlotPacker(program.reducers)
        else:
            offset, capacity = span
            if offset not in self._slots:
                self._slots[offset] = SlotView(self._arena, offset, capacity)
            slot = self._slots[offset]
            packer = SlotPacker(program.reducers, slot.memory, slot.touch)
            # The first attempt may have died of a mapped file that was cut short.
            update_io_context(mmap_allowed=not retry)
        with contextlib.closing(packer):
            result = perform(program, number, tasks, packer, self._progress)
            return pickle.dumps((result, packer.used))

    def _reply(self, number: int, body: bytes) -> None:
        """Send a message after which the pool may kill this process at any moment."""
        flush_output()
        if not self._has_announced_finalizers and _has_finalizers():
            self._has_announced_finalizers = True
            self._send(HAS_FINALIZERS, b"")
        self._send(number, body)

    def _send(self, number: int, body: bytes) -> None:
        with self._sending:  # Any of the user's threads may log.
            self._write(frame(number, body))


def _packed(error: BaseException) -> object:
    packed, _ = SlotPacker({}).pack(Failure(error))
    return packed


def _has_finalizers() -> bool:
    """Return whether ``multiprocessing`` has any. Among other things, they flush its queues."""
    return bool(getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", None))


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "breakpoint() was called in a worker process, which has no terminal. "
        "Pass num_workers=0 to debug here."
    )


def _become_child_of(parent: int, worker_id: int) -> None:
    """Do what ``multiprocessing`` does in a child, which its queues, locks and proxies rely on."""
    process: Any = sys.modules["multiprocessing.process"]
    process._children = set()
    # A worker dies with its parent, so a sentinel that is never ready tells the truth.
    sentinel, _ = os.pipe()
    process._parent_process = process._ParentProcess(
        process.current_process().name, parent, sentinel
    )
    process.current_process().name = f"DataLoaderWorker-{worker_id}"
    process.BaseProcess._after_fork()
