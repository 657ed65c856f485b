"""``merge_states``, which joins the states of all ranks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from aioloader._base.errors import StateError
from aioloader._order import State
from aioloader._order.shares import data_in
from aioloader._order.state import CursorState, MixState, RanksState
from aioloader._order.stored_states import from_stored, to_stored

_ADVICE = "Pass the state_dict() of every rank, each taken after the same step."


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join all ranks' states of one step into one, which loads on any number of ranks.

    That is needed where each rank reads a share of its own, as with ``stream=True``. Elsewhere
    the states are equal, and one of them is returned. Any other set raises ``StateError``.
    """
    if isinstance(states, Mapping):
        raise StateError(f"merge_states() takes a list of states, and not one. {_ADVICE}")
    given = list(states)
    loaded = [from_stored(state) for state in given]
    if not loaded:
        raise StateError(f"merge_states() was given no state. {_ADVICE}")
    if any(state.owner is not None for state in loaded):
        raise StateError(
            "These states hold each rank's own state of a stream or sampler of yours, which only "
            "that can share out again. Load each on the rank that saved it."
        )
    if loaded[0].interleaves_files and any(state != loaded[0] for state in loaded):
        raise StateError(
            "These states go on with a job from before version 4, whose streamed files are bound "
            "to its ranks. Load each on the rank that saved it."
        )
    if all(state.rank is None for state in loaded):
        _check_equal(loaded)
        return dict(given[0])
    return to_stored(_merged(loaded))


def _check_equal(states: list[State]) -> None:
    # A rank may learn a step before another that its last batch was the last.
    first, *others = (replace(state, done=False, cursor=None) for state in states)
    running = [state for state in states if not state.done]
    places = [to_stored(state)["source"] for state in running]
    is_plain = all(isinstance(place, str) for place in places)
    if any(other != first for other in others) or (is_plain and len(set(places)) > 1):
        raise StateError(f"The states are of different steps, or of different jobs. {_ADVICE}")
    if len(states) not in (1, first.world_size) and first.world_size > 1:
        raise StateError(f"There are {len(states)} states of {first.world_size} ranks. {_ADVICE}")


def _merged(states: list[State]) -> State:
    states.sort(key=lambda state: -1 if state.rank is None else state.rank)
    first, ranks = states[0], [state.rank for state in states]
    if ranks != list(range(first.world_size)):
        shown = ranks if len(ranks) <= 16 else [*ranks[:16], ...]
        raise StateError(f"The job has {first.world_size} ranks, but these are {shown}. {_ADVICE}")

    def job_of(state: State) -> State:
        return replace(state, rank=None, position=0, done=False, cursor=None)

    # A finite stream may end on one rank while the others go on.
    position = max(state.position for state in states)
    is_one_step = all(state.position == position or state.done for state in states)
    if not is_one_step or any(job_of(state) != job_of(first) for state in states):
        raise StateError(f"The states are of different steps, or of different jobs. {_ADVICE}")

    merged = replace(job_of(first), position=position, done=all(state.done for state in states))
    if merged.done or not position:
        return merged
    cursors = [state.cursor for state in states if state.cursor is not None]
    if len(cursors) < len(states):
        raise StateError(
            "A rank has loaded another's state and has not yet found its own place. Take a batch "
            "on every rank before saving again."
        )
    if not _are_of_one_dataset(cursors, is_endless=merged.is_endless):
        raise StateError(f"The states were saved on different files, steps or weights. {_ADVICE}")
    return replace(merged, cursor=RanksState(tuple(cursors)))


def _are_of_one_dataset(cursors: list[CursorState], *, is_endless: bool) -> bool:
    data = data_in(cursors[0])
    if any(data_in(cursor) != data for cursor in cursors):
        return False
    # The ranks reach a stage of weights at one step, but each has its own time for a source to end.
    weights = [one.weights for one in cursors if isinstance(one, MixState) and not one.left]
    return not is_endless or all(one == weights[0] for one in weights)
