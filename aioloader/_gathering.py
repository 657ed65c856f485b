"""Making one checkpoint of the states of ranks that each read a share of their own."""

import logging
from collections.abc import Iterable
from typing import Any

from aioloader._base.errors import StateError
from aioloader._controls import Position
from aioloader._engine.ranks import process_group
from aioloader._merging import merge_states

logger = logging.getLogger("aioloader")


def merged_with_other_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state that holds for the whole job. Every process of the job must call this."""
    group = process_group()
    if group is None or Position.of(state).share is None:
        return state
    states: list[Any] = [None] * group.get_world_size()
    group.all_gather_object(states, state)
    return merged_or_else(state, states)


def merged_or_else(state: dict[str, Any], states: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Merge the states of a job's processes, or return ``state`` if they are not of one step.

    A signal may stop the ranks at different steps. Raising then would lose the weights too,
    whereas one rank's state is still right, and the other ranks find their places by replay.
    """
    # The processes that hold the parts of one model have the same rank, and the same state.
    by_rank = {Position.of(one).share: one for one in states}
    try:
        return merge_states(by_rank.values())
    except StateError as error:
        logger.warning(
            "Only one rank's position in the data is used, which needs the same number of ranks "
            "and a replay on the others, since the ranks' states cannot be merged: %s",
            error,
        )
        return state
