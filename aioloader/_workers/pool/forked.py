"""The pool under ``start_method="fork"``."""

import threading
from collections.abc import Sequence
from typing import Any

from aioloader._workers.backend import JobResult, Program
from aioloader._workers.pool.launch import ForkLauncher
from aioloader._workers.pool.process_pool import Pool


class ForkedPool:
    """A ``Backend`` that has no process until the consumer's thread calls ``fork``."""

    elsewhere = False

    def __init__(self, size: int, *, timeout: float | None) -> None:
        self.size = size
        self._timeout = timeout
        self._pool: Pool | None = None
        self._closed = False
        self._forking = threading.Lock()

    @property
    def restarts(self) -> int:
        return 0 if self._pool is None else self._pool.restarts

    def warm(self) -> None:
        """Do nothing, since there is nothing to import or to unpickle."""

    def fork(self, program: Program) -> None:
        """Copy the calling thread, with its thread-locals and the handles that are bound to it."""
        with self._forking:
            if self._pool is None and not self._closed:
                self._pool = Pool(self.size, ForkLauncher(program), timeout=self._timeout)

    async def load(self, program: Program) -> None:
        assert self._pool is not None
        self._pool.warm()
        await self._pool.load(program)

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        assert self._pool is not None
        return await self._pool.run(tasks, worker_id=worker_id, retry=retry)

    def close(self) -> None:
        with self._forking:
            self._closed = True
        if self._pool is not None:
            self._pool.close()
