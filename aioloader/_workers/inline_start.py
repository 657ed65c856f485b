"""Building the first batches on a thread, while the pool's new interpreter is still importing."""

from collections.abc import Callable, Sequence
from typing import Any

from aioloader._workers.backend import JobResult, Program
from aioloader._workers.processes.process_pool import Pool
from aioloader._workers.thread import ThreadBackend


class InlineStartPool:
    """A ``Backend`` that is a thread until its pool is ready, and that pool from then on.

    ``may_run_inline`` picks the tasks that run none of the user's code, and so cannot tell where
    they are built. The others wait for the pool. The thread maps no files, since a file that is
    cut short would then end the caller's process.
    """

    elsewhere = False

    def __init__(self, pool: Pool, may_run_inline: Callable[[Any], bool]) -> None:
        self.size = pool.size
        self._pool = pool
        self._may_run_inline = may_run_inline
        self._thread = ThreadBackend(timeout=None)

    @property
    def restarts(self) -> int:
        return self._pool.restarts

    def warm(self) -> None:
        self._pool.warm()

    async def load(self, program: Program) -> None:
        await self._pool.load(program)  # It pickles the program, which must lie still for that.
        await self._thread.load(program)

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        inline = self._pool.starting and worker_id is None and all(map(self._may_run_inline, tasks))
        backend = self._thread if inline else self._pool
        return await backend.run(tasks, worker_id=worker_id, retry=retry)

    def unload(self) -> None:
        self._pool.unload()

    def close(self) -> None:
        try:
            self._thread.close()
        finally:
            self._pool.close()
