"""What this machine allows: whether the shared-memory pool can run, and with how many workers."""

import contextlib
import errno
import math
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import PurePosixPath

from aioloader._base.mapping import memfd_create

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
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

_warned_of_fallback = False


def pool_can_run() -> bool:
    """Tell whether the process pool's system calls work here."""
    return sys.platform == "linux" and _obstacle() is None


def warn_of_fallback() -> None:
    """Say why Linux cannot run the pool, once in a process. Elsewhere that is no surprise."""
    global _warned_of_fallback
    if sys.platform == "linux" and not _warned_of_fallback and (obstacle := _obstacle()):
        _warned_of_fallback = True
        warnings.warn(
            f"Workers cannot use shared memory here ({obstacle}), so they are threads, or under "
            'start_method="spawn" send batches through pipes. Both are slower. Shared memory needs '
            "Linux 3.17 or later, and a sandbox or seccomp profile that allows memfd_create.",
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


def default_size() -> int:
    """Return how many workers this rank's share of the CPUs can keep busy.

    The ranks divide their launcher's CPUs, and not their own: a rank that was pinned to some of
    the launcher's CPUs has its share already.
    """
    mine = whole = os.cpu_count() or 1
    if affinity := getattr(os, "sched_getaffinity", None):
        mine = whole = len(affinity(0))
        with contextlib.suppress(OSError):  # The launcher may have ended.
            whole = max(mine, len(affinity(_LAUNCHER)))
    share = min(whole, _QUOTA) // _local_ranks()
    return max(1, int(min(mine, share, _MOST_BY_DEFAULT)))


def _local_ranks() -> int:
    for name in _LOCAL_SIZE_VARIABLES:
        if (count := os.environ.get(name, "")).isdecimal() and int(count):
            return int(count)
    return _tasks_of_srun()


def _tasks_of_srun() -> int:
    """Return this node's entry in a list such as ``8(x2),4``, which stands for 8, 8 and 4."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(_SRUN_VARIABLE, ""))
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
    marks = tuple(f"{name}=" for name in names[:1])
    while marks and any(one.startswith(marks) for one in _read(f"/proc/{pid}/environ").split("\0")):
        state_and_parent = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:2]
        if not state_and_parent or not (parent := int(state_and_parent[1])):
            break
        pid = parent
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


def child_environment() -> dict[str, str]:
    """Return the environment of a worker: each gets one core, so math libraries get one thread."""
    pools = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
    return dict.fromkeys(pools, "1") | dict(os.environ)
