"""A worker process of the pool, which reads jobs from a socket and writes batches into slots."""

import contextlib
import functools
import pickle
import socket
import threading
from typing import Any

from aioloader._base.context import update_io_context
from aioloader._base.mapping import Mapping
from aioloader._base.processes import frame, read_frame
from aioloader._base.work import CELL_BYTES, PROGRESS, CpuYielder, JobAbandoned, Progress
from aioloader._workers import lifecycle
from aioloader._workers.backend import Failure, Program, perform
from aioloader._workers.logs import LogSetup
from aioloader._workers.pickling import task_pickling
from aioloader._workers.pickling.result_pickling import SlotPacker
from aioloader._workers.processes.arena import SlotView
from aioloader._workers.processes.output import flush_output, forward_output

STARTED = 0
"""The job number of a worker's first message: nothing, or why it cannot start."""
LOG, HAS_FINALIZERS, FINALIZE, OUTPUT = -1, -2, -3, -4
"""The numbers of messages that are no job. A worker echoes ``FINALIZE`` after its finalizers."""


def progress_in(fd: int) -> Progress:
    return Progress(Mapping(fd, CELL_BYTES).view().data)


def failure_message(error: BaseException) -> bytes:
    return pickle.dumps(SlotPacker({}).pack(Failure(error))[0])


def serve(
    program: Program | Failure, logs: LogSetup, worker: int, workers: int, fds: list[int]
) -> None:
    """Run jobs until the socket closes. ``fds`` are the socket, the arena and the progress."""
    channel, arena, progress = socket.socket(fileno=fds[0]), fds[1], progress_in(fds[2])
    channel.setblocking(True)  # The script may have set a default timeout.
    sending, announced = threading.RLock(), False

    def send(number: int, body: bytes) -> None:
        with sending:  # Any of the user's threads may log.
            channel.sendall(frame(number, body))

    def reply_with(number: int, body: bytes) -> None:
        nonlocal announced
        flush_output()
        if not announced and lifecycle.has_finalizers():
            announced = True
            send(HAS_FINALIZERS, b"")
        send(number, body)

    logs.forward(functools.partial(send, LOG))
    forward_output(functools.partial(send, OUTPUT))
    try:
        if isinstance(program, Failure):
            raise program.error
        program.start(worker, workers)
    except Exception as error:
        send(STARTED, failure_message(error))
        while channel.recv(1 << 16):  # Exiting now could overtake the message.
            pass
        return
    reply_with(STARTED, b"")
    progress.yielder = CpuYielder()
    PROGRESS.set(progress)
    slots: dict[int, SlotView] = {}
    with channel.makefile("rb") as incoming:
        while message := read_frame(incoming):
            job, body = message
            if job == FINALIZE:
                lifecycle.run_finalizers()
                reply_with(FINALIZE, b"")
                continue
            try:
                progress.begin(job, 0)
                reply = _run(program, job, body, arena, slots, progress)
            except JobAbandoned:
                reply = b""
            except Exception as error:
                reply = failure_message(error)
            progress.rest()
            reply_with(job, reply)


def _run(
    program: Program,
    job: int,
    body: bytes,
    arena: int,
    slots: dict[int, SlotView],
    progress: Progress,
) -> bytes:
    tasks: list[Any]
    tasks, offset, capacity, retry = task_pickling.loads(body)
    if offset not in slots:
        slots[offset] = SlotView(arena, offset, capacity)
    # The first attempt may have died of a mapped file that was cut short.
    update_io_context(mmap_allowed=not retry)
    slot = slots[offset]
    with contextlib.closing(SlotPacker(program.reducers, slot.memory, slot.touch)) as packer:
        return pickle.dumps((perform(program, job, tasks, packer, progress), packer.used))
