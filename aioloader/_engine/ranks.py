"""Telling whether this process is one of several ranks, and what follows from that.

A loader that was given no share is refused. The state of a stream or sampler that shards itself
stays on the rank that saved it: it may list that rank's files or keys, so another rank would go on
with those and lose its own. On another number of ranks the shares are others, so none can go on.
"""

import dataclasses
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aioloader._base.errors import StateError
from aioloader._order import State
from aioloader._order.state import streams_in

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


_TORCHS_OWN = ("torch.", "torchdata.")

_JOINED_VERSION = 1
"""The version of the form in which the states of all ranks are joined."""


def holds_own_state(state: State) -> bool:
    """Return whether a state holds the ``state_dict()`` of a user's stream or sampler."""
    return any(stream.own is not None for stream in streams_in(state.cursor).values())


def is_one_ranks(state: State, given: GivenRanks | None, sampler: object) -> bool:
    """Tell whether a state may hold only for this rank. ``sampler`` is the loader's, if any."""
    if not holds_own_state(state):
        return False
    may_shard_itself = given.world_size == 1 if given else not takes_any_ranks_state(sampler)
    return may_shard_itself and sign_of_several_ranks() is not None


def takes_any_ranks_state(sampler: object) -> bool:
    """Tell whether a sampler is or batches a ``DistributedSampler`` that saves only a count.

    Those of torch and torchdata do. A class of the user's may save its rank's keys.
    """
    if (torch_data := sys.modules.get("torch.utils.data")) is None:
        return False
    samplers = sampler, getattr(sampler, "sampler", sampler)
    return isinstance(samplers[1], torch_data.DistributedSampler) and all(
        type(one).__module__.startswith(_TORCHS_OWN) for one in samplers
    )


def with_rank(state: State) -> State:
    return dataclasses.replace(state, owner=(job_rank(), job_size()))


def without_rank(state: State, *, needs_one: bool) -> State:
    """Undo ``with_rank``, or raise ``StateError`` if the state is not this rank's.

    A state with no rank is a lone process's, or all ranks'. ``needs_one`` refuses that too.
    """
    if state.owner is not None or needs_one:
        whose = "the sampler" if state.order == "sampler" else "the stream"
        check_same_rank(whose, *(state.owner or (0, 1)))
    return dataclasses.replace(state, owner=None)


def check_same_rank(owner: str, rank: int, ranks: int | None) -> None:
    """Raise ``StateError`` unless this is that rank of as many ``ranks``, if those are known."""
    if ranks not in (None, job_size()):
        raise StateError(
            f"The state holds {owner}'s own state from a job of {ranks} rank(s), but this job has "
            f"{job_size()}, so samples might be repeated or lost. Resume on {ranks} rank(s), or "
            "start without the state."
        )
    if rank != job_rank():
        raise StateError(
            f"The state holds {owner}'s own state from rank {rank}, so rank {job_rank()} might go "
            "on with that rank's samples. Save a state on each rank, and load each on its own rank."
        )


def with_other_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """Return the states of all ranks, joined into one. Every rank must call this."""
    group = process_group()
    if group is None:
        return state
    states: list[Any] = [None] * group.get_world_size()
    group.all_gather_object(states, state)
    return {"joined": _JOINED_VERSION, "ranks": states}


def for_this_rank(state: Any) -> Any:
    """Return this rank's part of what ``with_other_ranks`` joined, or any other state as it is."""
    if not (isinstance(state, Mapping) and "joined" in state):
        return state
    states = state.get("ranks")
    if state["joined"] != _JOINED_VERSION or not isinstance(states, list):
        raise StateError(
            "The ranks' states are joined in a form that this aioloader does not read. Load them "
            "with the aioloader that saved them."
        )
    group = process_group()
    ranks = 1 if group is None else group.get_world_size()
    if len(states) != ranks:
        raise StateError(
            f"The checkpoint has the data's own state for each of {len(states)} ranks, but this "
            f"job has {ranks}. Resume on {len(states)} ranks, or start without the loader's state."
        )
    return states[0 if group is None else job_rank()]
