"""Each rank's own share of the data: how an epoch is dealt, and dealt again after a resize.

Under ``shard_by="block"`` a rank reads, mixes and packs its own rows, and its state lists the work
that it has left. ``merge_states`` only lists those states. When they are loaded on other ranks,
``redealt`` follows the tree of cursors down, and ``settled`` deals the work at each leaf.

A step that has used a part of its input, as ``pack`` may of a document, hands that on as a
``Lane``: the place from which the old rank would read it again, and how much of it is used.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from aioloader._base.arrays import Indices, edges_of
from aioloader._order.mixing import merged_mix
from aioloader._order.state import (
    BlockState,
    ChainState,
    CursorState,
    Cut,
    GroupState,
    Lane,
    MixState,
    OpenFile,
    RanksState,
    ShareState,
    Span,
    SplitState,
    TakeState,
    Window,
    damaged,
)

_UNEVEN_BYTES = 1.09
"""How far above an equal share of the bytes a rank may be, for the sake of equal rows."""

Cuttable = TypeVar("Cuttable", OpenFile, Window)

Deal = Callable[[int, int, int], tuple[Sequence[Span], Sequence[OpenFile]]]
"""Is given an epoch, a rank and a number of ranks, and returns that rank's work in the epoch."""


def turn_of(rank: int, epoch: int, ranks: int) -> int:
    """Return whose share a rank takes in an epoch of data that goes round.

    No rank must be stuck with a small share. Of a source with fewer rows than ranks only the first
    shares have any, and a stride near the golden section spreads a rank's turns at those evenly.
    """
    stride = max(1, ranks * 382 // 1000)
    while math.gcd(stride, ranks) > 1:
        stride += 1
    return (rank + epoch * stride) % ranks


def even_edges(sizes: Indices, ranks: int) -> Indices:
    """Cut a sequence of files into one run a rank, of bytes as equal as whole files allow.

    There must be a file for each rank, and no run is empty.
    """
    ends = edges_of(sizes + 1).astype(np.float64)  # An empty file costs a little too.
    turns = np.arange(ranks + 1)
    middles = (ends[:-1] + ends[1:]) / 2
    edges = np.searchsorted(middles, ends[-1] / ranks * turns)
    edges = np.maximum.accumulate(edges - turns) + turns
    by_bytes: Indices = np.minimum(edges, len(sizes) - ranks + turns)
    # Files often hold equal numbers of rows, so equal numbers of them are better if bytes allow.
    by_count = turns * len(sizes) // ranks
    allowed = max(np.diff(ends[by_bytes]).max(), _UNEVEN_BYTES * ends[-1] / ranks)
    return by_count if np.diff(ends[by_count]).max() <= allowed else by_bytes


def shared_out(items: Sequence[Cuttable], rank: int, ranks: int) -> list[Cuttable]:
    """Return a rank's equal share of some files or windows. It may have only some rows of two."""
    own = []
    start, stop = rank * len(items), (rank + 1) * len(items)  # An item has a part for each rank.
    for number in range(start // ranks, -(-stop // ranks)):
        first, last = max(start - number * ranks, 0), min(stop - number * ranks, ranks)
        item: Cuttable = items[number]
        if last - first < ranks:
            common = math.gcd(len(items), ranks)
            item = _cut(item, ranks // common, first // common, last // common)
        own.append(item)
    return own


def _cut(item: Any, parts: int, first: int, stop: int) -> Any:
    """Return some of the equal parts of what is left of a file or a window."""
    if isinstance(item, Window):
        return replace(item, cuts=(*item.cuts, (item.taken, parts, first, stop)), taken=0)
    return replace(item, cuts=(*item.cuts, (0, parts, first, stop)))


def selected(rows: Indices, cuts: Sequence[Cut]) -> Indices:
    """Return the places of those row numbers that are left after some cuts."""
    places = np.arange(len(rows))
    for skip, parts, first, stop in cuts:
        turn, part = np.divmod(rows - skip, parts)
        is_kept = (turn >= 0) & (part >= first) & (part < stop)
        rows, places = (turn * (stop - first) + part - first)[is_kept], places[is_kept]
    return places


def begun(data: Any, epoch: int, rank: int, ranks: int, deal: Deal) -> ShareState:
    """Return a rank's state at the start of an epoch."""
    spans, files = deal(epoch, rank, ranks)
    return ShareState(data, epoch, epoch, rank, ranks, tuple(spans), tuple(files))


def has_work(state: ShareState) -> bool:
    """Return whether anything is left of the epoch that a state is in."""
    work: tuple[Window | OpenFile | Span, ...] = (*state.windows, *state.files, *state.spans)
    return any(one.epoch == state.epoch for one in work)


def following(state: ShareState, deal: Deal) -> ShareState:
    """Return the start of the next epoch in which this rank may have work."""
    later: dict[str, Any] = {
        name: tuple(one for one in getattr(state, name) if one.epoch > state.epoch)
        for name in ("spans", "files", "windows")
    }
    epochs = [one.epoch for work in later.values() for one in work]
    if epochs:
        return replace(state, epoch=min(epochs), **later)
    start = begun(state.data, state.dealt + 1, state.rank, state.ranks, deal)
    return replace(start, formed=state.formed)


def settled(
    saved: RanksState, deal: Deal, files_of: Callable[[Span], list[OpenFile]] | None = None
) -> ShareState:
    """Return a new rank's share of all that the old ranks had left of one source.

    The old ranks may be in different epochs. Each still owes its share of the epochs that another
    has begun, so all of those are dealt now. ``files_of`` lists the files in a span.
    """
    states = [state for state in saved.states if isinstance(state, ShareState)]
    if not states or len(states) < len(saved.states) or saved.rank is None:
        raise damaged("source", saved)
    rank, ranks = saved.rank, saved.ranks
    first, last = min(state.epoch for state in states), max(state.dealt for state in states)

    own_spans: list[Span] = []
    own_files: list[OpenFile] = []
    own_windows: list[Window] = []
    for epoch in range(first, last + 1):
        spans = [span for state in states for span in state.spans if span.epoch == epoch]
        files = [file for state in states for file in state.files if file.epoch == epoch]
        windows = [one for state in states for one in state.windows if one.epoch == epoch]
        for state in states:
            if state.dealt < epoch:
                owed_spans, owed_files = deal(epoch, state.rank, state.ranks)
                spans += owed_spans
                files += owed_files

        own_windows += shared_out(windows, rank, ranks)
        if files_of is not None and len(files) + _units_in(spans) < ranks:
            files += [file for span in spans for file in files_of(span)]
            own_files += shared_out(files, rank, ranks)
        else:
            # The first ranks may get an open file more, so the last get a unit more.
            own_files += files[rank::ranks]
            own_spans += _run_of(spans, rank, ranks)
    work = tuple(own_spans), tuple(own_files), tuple(own_windows)
    return ShareState(states[0].data, first, last, rank, ranks, *work, states[0].formed)


def _units_in(spans: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def _run_of(spans: Sequence[Span], rank: int, ranks: int) -> list[Span]:
    """Lay spans end to end, cut that into equal runs, and return one rank's."""
    units, own = _units_in(spans), []
    start, stop = rank * units // ranks, (rank + 1) * units // ranks
    for span in spans:
        length = span.stop - span.start
        first, last = max(start, 0), min(stop, length)
        if first < last:
            own.append(replace(span, start=span.start + first, stop=span.start + last))
        start, stop = start - length, stop - length
    return own


def in_hand(before: CursorState, after: CursorState, used: int, length: int = 0) -> CursorState:
    """Return the place of a step that has used a part of the one entry between two places."""
    if not used:
        return before
    lane = Lane(before, 1, used, length)
    if (
        isinstance(before, ChainState)
        and before.lanes[0].count == 1
        and not before.lanes[0].lengths
    ):
        lane = replace(before.lanes[0], used=used)  # It was itself handed on by an earlier state.
    return chained([lane], after)


def chained(lanes: Sequence[Lane], main: CursorState) -> CursorState:
    """Return the place from which these lanes come first, and then ``main``."""
    if isinstance(main, ChainState):
        lanes, main = [*lanes, *main.lanes], main.main
    return ChainState(tuple(lanes), main) if lanes else main


def data_in(state: CursorState) -> object:
    """Return what a rank's state says of the files and the steps. All ranks must say the same."""
    match state:
        case ShareState():
            return state.data
        case RanksState():
            return data_in(state.states[0])
        case ChainState():
            return data_in(state.main)
        case BlockState() | TakeState():
            return type(state), data_in(state.inner)
        case SplitState() | GroupState():
            return type(state), state.length, data_in(state.documents)
        case MixState():
            return {name: data_in(source) for name, source in state.sources.items()}
    return state


def redealt(states: Sequence[CursorState], rank: int, ranks: int) -> CursorState:
    """Return one new rank's tree of states, given the trees of all the old ranks."""
    lanes = [lane for state in states if isinstance(state, ChainState) for lane in state.lanes]
    mains = [state.main if isinstance(state, ChainState) else state for state in states]
    if len(set(map(type, mains))) > 1:
        raise damaged("source", mains)
    return chained(lanes[rank::ranks], _redealt_alike(mains, rank, ranks))


def _redealt_alike(states: Sequence[Any], rank: int, ranks: int) -> CursorState:
    deal = functools.partial(redealt, rank=rank, ranks=ranks)
    match first := states[0]:
        case ShareState():
            return RanksState(tuple(states), rank, ranks)
        case RanksState():  # A source that the mix lacks has not been dealt since the last resize.
            return replace(first, rank=rank, ranks=ranks)
        case BlockState():
            return BlockState(deal([state.inner for state in states]))
        case TakeState():
            return replace(first, inner=deal([state.inner for state in states]))
        case SplitState():
            documents = deal([state.documents for state in states])
            begun = [document for state in states for document in state.begun]
            row = max(state.row for state in states)
            return SplitState(first.length, documents, row, tuple(begun[rank::ranks]))
        case GroupState():
            documents = deal([_rest_of_group(state) for state in states])
            return GroupState(first.length, documents, max(state.row for state in states))
        case MixState() if all(state.sources.keys() == first.sources.keys() for state in states):
            sources = {name: deal([one.sources[name] for one in states]) for name in first.sources}
            return merged_mix(states, sources)
    raise damaged("source", first)


def _rest_of_group(state: GroupState) -> CursorState:
    """Return the place of the samples that are in none of the rows that were delivered."""
    if not state.taken or state.after is None:
        return state.documents
    lane = Lane(state.documents, state.size, state.taken, lengths=state.lengths)
    return chained([replace(lane, first_row=state.row - state.taken)], state.after)
