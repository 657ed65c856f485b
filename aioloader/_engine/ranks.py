"""Telling whether this process is one of several ranks, and refusing a loader that has no share."""

import os
import sys
from dataclasses import dataclass
from typing import Any

WAYS_TO_SHARE = (
    "Pass the data-parallel rank= and world_size= to share the data out. Pass world_size=1 if the "
    "data already keeps to its rank's share, or if every rank should read all of it."
)
_SIZE_VARIABLES = (
    "WORLD_SIZE",  # torchrun, and the launchers that follow it.
    "SLURM_STEP_NUM_TASKS",  # srun. SLURM_NTASKS is also set for a batch script's one process.
    "OMPI_COMM_WORLD_SIZE",  # Open MPI.
    "MV2_COMM_WORLD_SIZE",  # MVAPICH.
    "PMI_SIZE",  # MPICH and Intel MPI.
)
_LONE_RANK_VARIABLES = ("SLURM_PROCID", "PMIX_RANK")
"""A rank above 0 shows that there are several, where a launcher or a container gives no size."""
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",  # It is last, since srun may have started the other launchers.
)


@dataclass(frozen=True)
class GivenRanks:
    """The ``rank`` and ``world_size`` that a loader was given, with ``None`` for one left out."""

    rank: int | None
    world_size: int | None

    @property
    def missing(self) -> str | None:
        """Name the arguments that the loader still needs to know its share, if it needs any."""
        if self.world_size is None:
            return "rank or world_size" if self.rank is None else "world_size"
        return "rank" if self.rank is None and self.world_size != 1 else None

    def check(self) -> None:
        """Raise ``ValueError`` if one is missing in a job of several ranks.

        The job's own ranks are no safe default. Ranks that share one model need the same batches,
        and data that keeps to its rank's share would be split twice.
        """
        if self.missing and (sign := sign_of_several_ranks()):
            raise ValueError(
                f"This process is one of several ranks ({sign}), but the loader was given no "
                f"{self.missing}, so every rank would get the same batches. {WAYS_TO_SHARE}"
            )


def process_group() -> Any:
    """Return the module ``torch.distributed`` if its default group is up, without importing it."""
    group = sys.modules.get("torch.distributed")
    return group if group and group.is_available() and group.is_initialized() else None


def job_rank() -> int:
    """Return this process's rank among all of its job's, which is 0 for a lone one."""
    if (group := process_group()) is not None and group.get_world_size() > 1:
        return int(group.get_rank())
    given = (_number_in(name) for name in _RANK_VARIABLES if name in os.environ)
    return next(given, 0) if sign_of_several_ranks() else 0


def job_size() -> int:
    """Return how many ranks this process's job has, or 1 if its launcher does not say."""
    if (group := process_group()) is not None and group.get_world_size() > 1:
        return int(group.get_world_size())
    sizes = (size for size in map(_number_in, _SIZE_VARIABLES) if size > 1)
    return next(sizes, 1) if sign_of_several_ranks() else 1


def sign_of_several_ranks() -> str | None:
    """Return what shows that this process is one of several ranks, in words, if anything does."""
    if (group := process_group()) is not None and group.get_world_size() > 1:
        return f"torch.distributed has {group.get_world_size()}"
    signs = [name for name in _SIZE_VARIABLES if _number_in(name) > 1]
    if "WORLD_SIZE" in signs and "RANK" not in os.environ and os.environ.get("LOCAL_RANK") == "0":
        # Lightning leaves these in the process that starts its ranks, also after they have ended.
        signs.remove("WORLD_SIZE")
    signs += [name for name in _LONE_RANK_VARIABLES if _number_in(name) > 0]
    return f"{signs[0]} is {_number_in(signs[0])}" if signs else None


def _number_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
