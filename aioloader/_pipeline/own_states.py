"""Keeping the state of a stream or sampler that shards itself on the rank that saved it.

Such a state may list that rank's files or keys. Another rank would go on with those, and lose
its own.
"""

import dataclasses
import sys
from typing import Any

from aioloader._base.errors import StateError
from aioloader._order import State
from aioloader._pipeline.ranks import GivenRanks, job_rank, sign_of_several_ranks


def is_one_ranks(state: State, given: GivenRanks | None, sampler: object) -> bool:
    """Tell whether a state may hold only for this rank. ``sampler`` is the loader's, if any."""
    if state.order not in ("stream", "sampler") or "state" not in (state.source or {}):
        return False
    if given is None:
        return bool(sign_of_several_ranks()) and not takes_any_ranks_state(sampler)
    return bool(sign_of_several_ranks()) and given.rank is None and given.world_size == 1


def takes_any_ranks_state(sampler: object) -> bool:
    """Tell whether a sampler is or batches a ``DistributedSampler``, whose rank fixes its share."""
    torch_data = sys.modules.get("torch.utils.data")
    samplers = sampler, getattr(sampler, "sampler", None)
    return torch_data is not None and any(
        isinstance(one, torch_data.DistributedSampler) for one in samplers
    )


def with_rank(state: State) -> State:
    return dataclasses.replace(state, source={**state.source, "rank": job_rank()})


def without_rank(state: State) -> State:
    """Undo ``with_rank``, or raise ``StateError`` if the rank is not this one."""
    source: Any = state.source
    if state.order not in ("stream", "sampler") or not isinstance(source, dict):
        return state
    if (rank := source.get("rank", job_rank())) != job_rank():
        error = from_other_rank(f"the {state.order}", rank)
        if state.order == "stream":
            error.add_note("If every rank reads all of it, build the loader with rank=0 as well.")
        raise error
    return dataclasses.replace(state, source={k: v for k, v in source.items() if k != "rank"})


def from_other_rank(owner: str, rank: object) -> StateError:
    return StateError(
        f"The state holds {owner}'s own state from rank {rank}, so rank {job_rank()} might go on "
        "with that rank's samples. Save a state on each rank, and load each on its own rank."
    )
