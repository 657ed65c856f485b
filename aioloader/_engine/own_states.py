"""Keeping the state of a stream or sampler that shards itself on the rank that saved it.

Such a state may list that rank's files or keys. Another rank would go on with those, and lose
its own. On another number of ranks the shares are others, so no rank can go on.
"""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from aioloader._base.errors import StateError
from aioloader._engine.ranks import (
    GivenRanks,
    job_rank,
    job_size,
    process_group,
    sign_of_several_ranks,
)
from aioloader._order import State
from aioloader._order.state import streams_in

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
