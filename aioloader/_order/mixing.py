"""Which source gives each row of a mix. These are plain functions of a recipe and a state.

Checkpoints depend on every operation here. Floats meet only the four basic operations and
``math.fsum``, which round alike on every machine.
"""

import bisect
import heapq
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from aioloader._base import native
from aioloader._base.arrays import Indices
from aioloader._order.state import CursorState, MixState, Recipe


def rows_given(state: MixState) -> int:
    """Return how many rows the mix has given, on all ranks together."""
    return state.began + state.ranks * sum(state.counts.values())


def weighted(stages: Sequence[tuple[int, Mapping[str, float]]]) -> set[str]:
    """Return the sources that have a weight above 0 in any of these stages."""
    return {name for _, weights in stages for name, weight in weights.items() if weight}


def stages_from(recipe: Recipe, row: int) -> Recipe:
    """Return a recipe without the stages that ended before this row."""
    return replace(recipe, stages=recipe.stages[_stage_at(recipe, row) :])


def next_stage(recipe: Recipe, row: int) -> int | None:
    """Return the row at which the stage after this row's begins, if there is one."""
    later = _stage_at(recipe, row) + 1
    return recipe.stages[later][0] if later < len(recipe.stages) else None


def _stage_at(recipe: Recipe, row: int) -> int:
    return max(0, bisect.bisect_right(recipe.stages, row, key=lambda stage: stage[0]) - 1)


def shares_at(recipe: Recipe, row: int, left: Collection[str]) -> dict[str, float]:
    """Return the fraction of the rows that each source gives at this row, if it gives any.

    Sources that have ``left`` give none. A stage whose sources have all left hands over to the
    next one early, and after the last stage the result is empty.
    """
    for stage in range(_stage_at(recipe, row), len(recipe.stages)):
        _, all_weights = recipe.stages[stage]
        weights = {name: weight for name, weight in all_weights.items() if name not in left}
        most = max(weights.values(), default=0)
        if most:
            total = math.fsum(weight / most for weight in weights.values())
            shares = {name: weights[name] / most / total for name in sorted(weights)}
            return {name: share for name, share in shares.items() if share}
    return {}


def reweighted(state: MixState, shares: Mapping[str, float], rank: int, ranks: int) -> MixState:
    """Return the same place under these shares, with what each source is owed carried over."""
    is_same = state.weights == shares and state.counts.keys() == shares.keys()
    if is_same and (state.rank, state.ranks) == (rank, ranks):
        return state
    owed = {name: rows * state.ranks / ranks for name, rows in _owed_now(state).items()}
    return replace(
        state,
        weights=dict(shares),
        counts=dict.fromkeys(shares, 0),
        began=rows_given(state),
        owed=_without_zeros(owed),
        rank=rank,
        ranks=ranks,
    )


def _owed_now(state: MixState) -> dict[str, float]:
    """Return how many rows each source is behind its share. One that is ahead has less than 0."""
    owed, rows = dict(state.owed), sum(state.counts.values())
    for name, share in state.weights.items():
        owed[name] = owed.get(name, 0.0) + (share * rows - state.counts.get(name, 0))
    return owed


def _without_zeros(owed: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    return tuple((name, rows) for name, rows in sorted(owed.items()) if rows)


def merged_mix(states: Sequence[MixState], sources: dict[str, CursorState]) -> MixState:
    """Return the state from which every rank of a new world size goes on.

    ``states`` has one for each old rank, and ``sources`` has the sources' new places. The result
    counts as one rank's that had mixed the whole job, and a cursor scales it to its own part.
    No source has left in it, since a new rank may be dealt what an old one had not finished.
    """
    owed = [_owed_now(state) for state in states]
    names = {name for one in owed for name in one}
    first = states[0]
    return MixState(
        first.weights,
        dict.fromkeys(first.weights, 0),
        dict(sorted(sources.items())),
        # Each rank has counted a row of its own as one of every rank.
        began=sum(map(rows_given, states)) // len(states),
        owed=_without_zeros({name: math.fsum(one.get(name, 0) for one in owed) for name in names}),
        epoch=min(state.epoch for state in states),
        first_epochs=min(states, key=lambda state: state.epoch).first_epochs,
    )


def pick_sources(state: MixState, rows: int) -> Indices:
    """Return the sources of the next rows, by their places in ``state.weights``.

    Of the sources that are not ahead of their share, each row goes to the one that would fall
    behind it first. That keeps every source within one row of its share.
    """
    shares = list(state.weights.values())
    counts = [state.counts[name] for name in state.weights]
    credits, patience = _credits(state), _patience(state)
    if native.compiled is not None:
        found = np.empty(rows, np.int64)
        floats = np.array([shares, credits, patience], np.float64)
        native.compiled.pick_sources(np.array(counts, np.int64), *floats, found)
        return found

    def ready_at(source: int) -> tuple[float, int]:
        return (counts[source] - credits[source]) / shares[source], source

    def due_at(source: int) -> tuple[float, int]:
        return (counts[source] + patience[source] - credits[source]) / shares[source], source

    picks, total = [], sum(counts)
    waiting = sorted(map(ready_at, range(len(shares))))
    ready: list[tuple[float, int]] = []
    for row in range(total + 1, total + rows + 1):
        while waiting and (waiting[0][0] < row or not ready):
            heapq.heappush(ready, due_at(heapq.heappop(waiting)[1]))
        _, source = heapq.heappop(ready)
        counts[source] += 1
        heapq.heappush(waiting, ready_at(source))
        picks.append(source)
    return np.array(picks, np.int64)


def _credits(state: MixState) -> list[float]:
    """Return what the sources that have a share were owed when they got it, among themselves."""
    owed = dict(state.owed)
    # What they owe to the sources that have no share now waits for the return of those.
    total = math.fsum(owed.get(name, 0) for name in state.weights)
    return [owed.get(name, 0) - share * total for name, share in state.weights.items()]


def _patience(state: MixState) -> list[float]:
    """Return how far each source may fall behind before its row is due, from 0 to 1.

    It differs between ranks that mix their own rows. Otherwise all would pick a rare source at the
    same step, and the job's batches would hold much of it or nothing.
    """
    sources = len(state.weights)
    if state.ranks == 1:
        return [1.0] * sources
    return [((state.rank + 0.5) / state.ranks + at / sources) % 1 for at in range(sources)]
