"""Building on any ``concurrent.futures.Executor``: threads, processes or a cluster."""

import contextlib
import os
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any

from aioloader._base.caller import post, settle
from aioloader._base.deferred import anyio, asyncio, to_thread
from aioloader._base.progress import WHOLE_BATCH, Place, Progress
from aioloader._workers import outbound
from aioloader._workers.crew import Death, Program, Reply, perform
from aioloader._workers.inbound import SlotPacker, unpack
from aioloader._workers.platform import default_size
from aioloader._workers.thread import InPlace

_MOST_KEPT = 8

_owned: dict[tuple[str, int], Program] = {}
"""The programs of this process's own loaders, by name and process id."""
_received: OrderedDict[str, Program] = OrderedDict()
_receiving = threading.Lock()

MEMBER: ContextVar[tuple[int, int]] = ContextVar("aioloader.member")
"""This process's id and the number of workers, where the executor is our own."""


class _Tasks:
    """Tasks that are pickled, our way, only if the executor sends them to another process."""

    def __init__(self, tasks: Sequence[Any]) -> None:
        self.tasks = tasks
        self.name = uuid.uuid4().hex  # Dask would take equal arguments for one task.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sent, (outbound.dumps(self.tasks), self.name)


class _Sent:
    def __init__(self, data: bytes, name: str) -> None:
        self.data = data
        self.name = name

    @property
    def tasks(self) -> Any:
        return outbound.loads(self.data)


def _call(name: str, image: bytes | None, job: _Tasks | _Sent) -> tuple[Reply, bool] | None:
    """Return a job's reply and whether it is packed, or ``None`` to ask for the program."""
    if (program := _owned.get((name, os.getpid()))) is not None:
        return perform(program, 1, job.tasks, InPlace(), Progress()), False
    with _receiving:
        if name not in _received:
            if image is None:
                return None
            program = outbound.loads(image)
            program.prepare()
            if member := MEMBER.get(None):
                program.start(*member)
            _received[name] = program
        _received.move_to_end(name)
        program = _received[name]
        if len(_received) > _MOST_KEPT:
            _received.popitem(last=False)
    with contextlib.closing(SlotPacker(program.reducers)) as packer:
        return perform(program, 1, job.tasks, packer, Progress()), True


class ExecutorCrew:
    """A ``Crew`` on an executor. Each of its processes asks for the program when it lacks it."""

    _program: Program

    def __init__(
        self, executor: Executor, size: int | None, *, timeout: float | None, owned: bool = False
    ) -> None:
        self.size = size or getattr(executor, "_max_workers", None) or default_size()
        self.restarts = 0
        self._executor = executor
        self._timeout = timeout
        self._owned = owned
        self._name = uuid.uuid4().hex
        self._image: bytes | None = None
        self._sending = asyncio.Lock()
        self._deliveries = 0

    def warm(self) -> None:
        """The executor starts its own workers."""

    async def load(self, program: Program) -> None:
        self._program = _owned[self._name, os.getpid()] = program

    async def run(self, tasks: Sequence[Any], *, member: int | None, retry: bool) -> Reply:
        answer = None
        while answer is None:
            deliveries = self._deliveries
            answer = await self._submit(None, tasks)
            if answer is None:
                # One at a time, since the worker that asked may just have been sent it.
                async with self._sending:
                    if deliveries == self._deliveries:
                        answer = await self._submit(await self._pickled(), tasks)
                        self._deliveries += 1
        reply: Reply
        reply, packed = answer
        return reply._replace(results=[unpack(one) for one in reply.results]) if packed else reply

    def close(self) -> None:
        _owned.pop((self._name, os.getpid()), None)
        if self._owned:
            self._executor.shutdown(cancel_futures=True)

    async def _pickled(self) -> bytes:
        if self._image is None:
            self._image = await to_thread.run_sync(outbound.dumps, self._program)
        return self._image

    async def _submit(self, image: bytes | None, tasks: Sequence[Any]) -> Any:
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        future: Future[Any] = self._executor.submit(_call, self._name, image, _Tasks(tasks))
        future.add_done_callback(lambda _: post(loop, settle, done))
        try:
            await self._wait(done)
        except BaseException:
            future.cancel()
            raise
        if future.cancelled():
            raise RuntimeError("The executor cancelled a batch. Was it shut down?")
        if isinstance(future.exception(), Death):
            self.restarts += 1
        return future.result()

    async def _wait(self, done: "asyncio.Future[None]") -> None:
        with anyio.move_on_after(self._timeout):
            return await done
        raise Death("is still busy", Place(1, 0, WHOLE_BATCH), timed_out=True)
