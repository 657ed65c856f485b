"""What this machine allows."""

import math
import os
import sys

_MOST_BY_DEFAULT = 16


def pool_can_run() -> bool:
    """Tell whether the process pool's system calls exist here."""
    return sys.platform == "linux" and hasattr(os, "memfd_create") and hasattr(os, "fork")


def default_size() -> int:
    """Return how many workers this rank's share of the CPUs can keep busy."""
    affinity = getattr(os, "sched_getaffinity", None)
    machine = os.cpu_count() or 1
    mine = len(affinity(0)) if affinity else machine
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    # A rank that its launcher has pinned already has its share, so only the whole is divided.
    share = min(machine, _QUOTA) // (int(ranks) if ranks.isdecimal() and int(ranks) else 1)
    return max(1, int(min(mine, share, _MOST_BY_DEFAULT)))


def _quota() -> float:
    """Return the CPUs that this container may use."""

    def read(name: str) -> str:
        with open(f"/sys/fs/cgroup/{name}") as file:
            return file.read()

    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(map(read, names)).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return math.inf


_QUOTA = _quota()
"""Read at import, since a loader is sized on the caller's loop, which must not block."""


def child_environment() -> dict[str, str]:
    """Return the environment of a worker: each gets one core, so math libraries get one thread."""
    pools = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
    # Copies that outgrow a core's own cache then stream past it, which fills a slot twice as fast.
    streaming = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={512 << 10}"}
    return dict.fromkeys(pools, "1") | streaming | dict(os.environ)
