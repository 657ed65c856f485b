"""Choosing a loader's backend and its size, from the user's settings and this machine."""

import contextlib
import errno
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import PurePosixPath
from typing import Any, Literal, TypeAlias, get_args

from aioloader._base.context import restore_io_context, update_io_context
from aioloader._base.mapping import memfd_create
from aioloader._storage.cache.decoded import LostEntryError
from aioloader._workers.backend import Backend, Failure, JobResult, Program
from aioloader._workers.executor import ExecutorBackend
from aioloader._workers.processes.arena import Arena
from aioloader._workers.processes.pipes import Pipes, SubprocessLauncher
from aioloader._workers.processes.pool import ProcessPool
from aioloader._workers.threads import ThreadBackend

if sys.platform == "linux":
    from aioloader._workers.processes.forking import ForkLauncher
    from aioloader._workers.processes.spawning import SpawnLauncher

StartMethod: TypeAlias = Literal["fork", "spawn", "thread"]

_MOST_COPYING_THREADS = 4
"""A few threads fill the memory's bandwidth, and more would only queue for the GIL."""


def check_start_method(start_method: object, workers: int | None, executor: object = None) -> None:
    if start_method is None:
        return
    if start_method not in get_args(StartMethod):
        raise ValueError(
            f'start_method must be "fork", "spawn", "thread" or None, not {start_method!r}.'
        )
    # An executor gets what is pickled, so "spawn" says no more than is true of it.
    if executor is not None and start_method != "spawn":
        raise ValueError("start_method is for our own pool. An executor starts its own workers.")
    if start_method == "fork" and workers != 0 and not pool_can_run():
        raise ValueError(
            'start_method="fork" needs the shared-memory pool, which runs only on Linux with '
            "memfd_create. Leave it out, or pass num_workers=0."
        )


def choose_backend(
    workers: int | None,
    executor: Executor | None,
    timeout: float | None,
    *,
    start_method: StartMethod | None = None,
) -> Backend:
    """Return a backend that has not started yet. Call it on the consumer's thread."""
    if executor is not None:
        size = workers or getattr(executor, "_max_workers", None) or default_size()
        return ExecutorBackend(executor, size, timeout=timeout)
    if workers == 0:
        return ThreadBackend(timeout=timeout)
    size = workers or default_size()
    if start_method == "thread":
        return ThreadBackend(size, timeout=timeout)
    if not pool_can_run():
        _warn_of_fallback()
        if start_method is None:
            return ThreadBackend(size, timeout=timeout)
        return ProcessPool(size, SubprocessLauncher(), Pipes(), timeout=timeout)
    launcher = SpawnLauncher() if start_method == "spawn" else ForkLauncher()
    return ProcessPool(size, launcher, Arena(), timeout=timeout)


def copying_threads() -> ThreadBackend:
    """Return the backend for batches that are built mostly with the GIL released."""
    return ThreadBackend(min(default_size(), _MOST_COPYING_THREADS), timeout=None)


class PoolForBlocks:
    """A ``Backend`` that builds batches on threads, and leaves only work on blocks to a pool.

    It is for data whose maps all run before its batches are planned. In a pass for which nothing
    ``is_left`` to compute, no process starts. If a block is asked for all the same, as when a cache
    has lost it, the engine's thread forks the workers then. The threads never run a user's map, so
    the pool also gets a job whose block is lost just before they read it.

    With ``takes_batches``, a pool that has blocks to compute builds that pass's batches too.
    """

    elsewhere = False
    _program: Program

    def __init__(
        self, threads: Backend, is_left: Callable[[], bool], *, takes_batches: bool = False
    ) -> None:
        self._takes_batches = takes_batches
        self._threads, self._is_left = threads, is_left
        self._pool = ProcessPool(default_size(), ForkLauncher(), Arena(), timeout=None)
        self._pool_is_loaded = False
        self.size = self._pool.size

    @property
    def restarts(self) -> int:
        return self._pool.restarts

    @property
    def fork(self) -> Callable[[Program], None] | None:
        return self._pool.fork if self._is_left() else None

    def warm(self) -> None:
        self._threads.warm()

    async def load(self, program: Program) -> None:
        self._program = program
        token = update_io_context(may_compute=False)  # The threads start with this context.
        try:
            await self._threads.load(program)
        finally:
            restore_io_context(token)

    async def run(self, tasks: Sequence[Any], *, worker_id: int | None, retry: bool) -> JobResult:
        if tasks[0].block is None and not (self._takes_batches and self._is_left()):
            job = await self._threads.run(tasks, worker_id=worker_id, retry=retry)
            if not _lost_a_block(job.results):
                return job
        if not self._pool_is_loaded:
            await self._pool.load(self._program)
            self._pool_is_loaded = True
        return await self._pool.run(tasks, worker_id=worker_id, retry=retry)

    def unload(self) -> None:
        self._pool_is_loaded = False
        self._pool.unload()

    def close(self) -> None:
        try:
            self._threads.close()
        finally:
            self._pool.close()


def _lost_a_block(results: list[Any]) -> bool:
    errors = [result.error for result in results if type(result) is Failure]
    return any(isinstance(error, LostEntryError) for error in errors)


# Whether this machine can run the pool with shared memory.

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_warned_of_fallback = False


def pool_can_run() -> bool:
    """Return whether this machine has the system calls to fork workers and share memory."""
    return sys.platform == "linux" and _obstacle() is None


def _warn_of_fallback() -> None:
    """Say why Linux cannot run the pool, once in a process. Elsewhere that is no surprise."""
    global _warned_of_fallback
    if sys.platform != "linux" or _warned_of_fallback:
        return
    obstacle = _obstacle()
    if obstacle is not None:
        _warned_of_fallback = True
        warnings.warn(
            f"Workers cannot use shared memory here ({obstacle}), so they are threads, or under "
            'start_method="spawn" send batches through pipes. Both are slower. Shared memory needs '
            "a kernel, a C library (glibc 2.27) and a sandbox that all provide memfd_create.",
            RuntimeWarning,
            stacklevel=2,
        )


def _obstacle() -> str | None:
    """Return what keeps the pool from running on this Linux, if anything does."""
    if not hasattr(os, "fork"):
        return "this Python has no os.fork"
    try:
        os.close(memfd_create("aioloader-probe"))
    except OSError as error:
        # A shortage may pass, and pipes would suffer from it too.
        return None if error.errno in _SHORTAGES else error.strerror
    return None


# How many workers it can keep busy.

_MOST_BY_DEFAULT = 16
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun and Accelerate
    "LOCAL_SIZE",  # DeepSpeed
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray
    "PMI_LOCAL_SIZE",
)
"""Where launchers tell a rank how many ranks run on its machine."""
_SRUN_VARIABLE = "SLURM_STEP_TASKS_PER_NODE"
"""It comes last, since srun may start a launcher. Those without ``STEP`` are set in the script of
sbatch too, which may start just one process."""


def default_size() -> int:
    """Return how many workers this rank's share of the CPUs can keep busy.

    The ranks divide their launcher's CPUs, and not their own: a rank that was pinned to some of
    the launcher's CPUs has its share already.
    """
    mine = whole = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        mine = whole = len(os.sched_getaffinity(0))
        with contextlib.suppress(OSError):  # The launcher may have ended.
            whole = max(mine, len(os.sched_getaffinity(_LAUNCHER)))
    share = min(whole, _QUOTA) // _local_ranks()
    return max(1, int(min(mine, share, _MOST_BY_DEFAULT)))


def _local_ranks() -> int:
    for name in _LOCAL_SIZE_VARIABLES:
        count = os.environ.get(name, "")
        if count.isdecimal() and int(count) > 0:
            return int(count)
    return _tasks_of_srun() if _SRUN_VARIABLE in os.environ else 1


def _tasks_of_srun() -> int:
    """Return this node's entry in a list such as ``8(x2),4``, which stands for 8, 8 and 4."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ[_SRUN_VARIABLE])
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "")
    if node.isdecimal() and int(node) < len(counts):
        counts = [counts[int(node)]]
    return max([1, *counts])


def _launcher() -> int:
    """Return the id of the process that started the ranks.

    It is the nearest ancestor that was not itself started as a rank, as a wrapper script is.
    """
    pid = os.getppid()
    # Only the innermost launcher counts: under srun, torchrun has the CPUs that its ranks share.
    names = [name for name in (*_LOCAL_SIZE_VARIABLES, _SRUN_VARIABLE) if name in os.environ]
    if not names:
        return pid
    while f"\0{names[0]}=" in "\0" + _read(f"/proc/{pid}/environ"):
        # After the command's name, which may hold anything, come the state and the parent's id.
        fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if not fields or fields[1] == "0":
            break
        pid = int(fields[1])
    return pid


def _quota(root: str = "") -> float:
    """Return the CPUs that this process's cgroups allow it, as the files under ``root`` say."""
    least = math.inf
    for paths in _quota_files(root):
        with contextlib.suppress(ValueError):  # No such file, or "max" for no quota.
            quota, period = map(int, " ".join(map(_read, paths)).split())
            if quota > 0:
                least = min(least, math.ceil(quota / period))
    return least


def _quota_files(root: str) -> Iterator[list[str]]:
    """Yield the files that give a quota and its period, for our cgroups and their ancestors.

    A container may see its own cgroup as the top one, whatever path ``/proc`` gives for it.
    """
    v1 = v2 = PurePosixPath("/")
    for line in _read(f"{root}/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            v2 = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            v1 = PurePosixPath(path)
    mount = f"{root}/sys/fs/cgroup"
    for group in (v2, *v2.parents):
        yield [f"{mount}{group / 'cpu.max'}"]
    for group in (v1, *v1.parents):
        yield [f"{mount}/cpu{group / name}" for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]


def _read(path: str) -> str:
    """Return the text of one of the kernel's files, or nothing if it is absent or hidden."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


_QUOTA = _quota()
"""Read at import, since a loader is sized on the caller's loop, which must not block."""
_LAUNCHER = _launcher()
