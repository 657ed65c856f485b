"""The cursor over a user's own sampler or batch sampler.

A position counts keys or batches, so it means the same only for a sampler that gives the same
ones. The state therefore records the sampler's length, its ranks and a checksum of its keys.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._base.work import StepTotal
from aioloader._data.cursor import Batch, Entries, Run, Scope, new_table
from aioloader._data.identity import checksum_of
from aioloader._data.iterables import IterableReader, is_stateful
from aioloader._data.keys import Keys, as_list
from aioloader._data.node import Node
from aioloader._data.script_epochs import changing_epochs
from aioloader._data.stream import Feed, StreamCursor
from aioloader._order import State
from aioloader._order.state import CursorState, SamplerFacts, StreamState

_MOST_REMEMBERED = 1 << 32
_LEAST_AS_ARRAY = 16
_ADVICE = "Build the sampler as it was when the state was saved, or start without the state."
_RANK_NAMES = ("rank", "shard_id", "process_index")
_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_shards", "num_processes")


def sampler_feed(sampler: Any, *, batched: bool) -> Feed:
    return Feed(sampler, _copy_keys if batched else None)


class SamplerCursor(StreamCursor):
    """Gives the batches of a sampler that yields keys or, if ``batched``, whole lists of them.

    The sampler may already keep to its rank's share, so its batches are never dealt.
    """

    gives_batches = is_share = True

    def __init__(
        self,
        node: Node,
        layout: Layout | None,
        feed: Feed,
        scope: Scope,
        saved: CursorState | None,
        *,
        batched: bool,
    ) -> None:
        super().__init__(feed, scope, saved)
        self._batched, self._checksum = batched, 0
        self.layout = layout
        self._header = replace(
            scope.header("sampler", "batches" if batched else "keys"),
            rows=None if layout is None else layout.rows,
            identity=scope.shared.identity_of(node),
        )
        # A batch that is gathered runs no map, and so makes no random draw.
        self._draws: _Draws | None = None
        if not node.traits.gathers:
            self._draws = _Draws(None if is_stateful(feed.iterable) else self._header.rows)

    def header(self) -> State:
        return self._header

    async def take(self, count: int, least: int | None = None) -> Run:
        size = self._step_items()
        before, items = await self._take_items(count * size, size)
        state_at = self._states_from(before)
        if self._scope.settings.drop_last:
            del items[len(items) - len(items) % size :]

        batches, checksums = [], []
        for first in range(0, len(items), size):
            position = before.position + first
            keys = items[first] if self._batched else items[first : first + size]
            if len(keys) == 0:
                raise ValueError(f"The batch sampler gave an empty batch at step {position}.")
            draws = self._note(keys, position << 24 if self._batched else position)
            batches.append(Batch(keys, 0, draws, position))
            checksums.append(self._checksum)

        def state_after(taken: int) -> StreamState:
            state = state_at(before.position + min(taken * size, len(items)))
            if not taken:
                return state
            # This holds only the checksum. ``checkpoint`` adds the rest when a state is asked for.
            return msgspec.structs.replace(
                state, sampler=SamplerFacts(checksum=checksums[taken - 1])
            )

        def entries(places: Indices) -> Entries:
            return Entries([batches[at] for at in places.tolist()])

        return Run.of(new_table(len(batches)), state_after, entries)

    def checkpoint(self, start: State, position: int, saved: CursorState | None) -> State:
        assert isinstance(saved, StreamState)
        if saved.sampler is not None and saved is not self._state:
            # A sampler with a state of its own is not replayed, so no checksum could be checked.
            checksum = saved.sampler.checksum if saved.own is None else None
            facts = msgspec.structs.replace(self._facts, checksum=checksum)
            saved = msgspec.structs.replace(saved, sampler=facts)
        return replace(start, position=saved.position, cursor=saved)

    @functools.cached_property
    def _facts(self) -> SamplerFacts:
        """``len`` may be costly, so only a program that saves states pays for it."""
        facts, loaded = _facts_of(self._feed.iterable), self._start.sampler
        if loaded is not None and self._start.own is not None:
            # Once it has loaded a state, a sampler may count only what is left.
            return msgspec.structs.replace(facts, length=loaded.length)
        return facts

    def _note(self, keys: Keys, first_draw: int) -> list[int] | None:
        """Count a batch's keys into the checksum, and return their draws."""
        keys = _as_array(keys)
        self._checksum = checksum_of(keys, self._checksum)
        if self._batched:
            self._checksum = checksum_of([len(keys)], self._checksum)
        return None if self._draws is None else self._draws.of(keys, first_draw)

    def _reader(self) -> IterableReader:
        reader = super()._reader()
        reader.on_replayed = lambda item: self._note(item if self._batched else [item], 0)
        return reader

    def _step_items(self) -> int:
        return 1 if self._batched else self._scope.settings.rows

    def _read_time(self) -> StepTotal:
        return StepTotal()  # The statistics count the reading of samples, and not of keys.

    def _on_positioned(self) -> None:
        """Raise ``StateError`` if the keys drawn again are not those of the loaded state."""
        saved = self._start.sampler
        if saved is None or saved.checksum in (None, self._checksum):
            return
        if saved.rank == _place(self._feed.iterable, _RANK_NAMES, "rank"):
            raise StateError(
                "The sampler does not repeat the keys that it gave before the state was saved, so "
                "samples would be skipped. Build it as it was, make its order follow from "
                "set_epoch, or give it state_dict() and load_state_dict()."
            )


class _Draws:
    """Tells a key's first draw of the epoch (0) from its repeats, for ``random_map``.

    Where that cannot be remembered, or rebuilt on resume, every draw counts as a repeat.
    """

    def __init__(self, rows: int | None) -> None:
        self._seen = np.zeros(rows if rows and rows < _MOST_REMEMBERED else 0, bool)

    def of(self, keys: Keys, position: int) -> list[int]:
        if isinstance(keys, np.ndarray) and self._are_all_new(keys):  # With most samplers they are.
            self._seen[keys] = True
            return [0] * len(keys)
        seen, draws = self._seen.data, []
        for draw, key in enumerate(as_list(keys), position + 1):
            first = isinstance(key, int | np.integer) and 0 <= key < len(seen) and not seen[key]
            if first:
                seen[key] = True
            draws.append(0 if first else draw)
        return draws

    def _are_all_new(self, keys: Indices) -> bool:
        # Viewed as unsigned, a negative index is too large.
        if keys.view(np.uint64).max(initial=0) >= len(self._seen) or self._seen[keys].any():
            return False
        return len(set(keys.tolist())) == len(keys)


def _as_array(keys: Keys) -> Keys:
    """Return a long list of plain indices as an array, and any other keys as they are."""
    if len(keys) >= _LEAST_AS_ARRAY and isinstance(keys, list) and set(map(type, keys)) == {int}:
        with contextlib.suppress(OverflowError):
            return np.array(keys, np.int64)
    return keys


def _copy_keys(batch: Any) -> Keys:
    """Copy a batch of keys, since a sampler may fill the same list again."""
    if isinstance(batch, np.ndarray) and batch.ndim == 1 and batch.dtype.kind in "iu":
        return batch.astype(np.int64)
    return list(batch)


def accept_sampler(sampler: Any, state: State) -> State:
    """Return the state to go on from, or raise if the sampler's length or ranks have changed."""
    saved = state.cursor.sampler if isinstance(state.cursor, StreamState) else None
    if saved is None or state.done or not _change(saved, _facts_of(sampler)):
        return state
    if state.position == saved.length:
        return replace(state, done=True)
    if hasattr(sampler, "set_epoch"):  # Its length may depend on its epoch.
        with changing_epochs([sampler]):
            sampler.set_epoch(state.epoch)
    if error := _change(saved, _facts_of(sampler)):
        raise error
    return state


def _facts_of(sampler: Any) -> SamplerFacts:
    try:
        length = len(sampler)
    except (TypeError, NotImplementedError):
        length = None
    rank = _place(sampler, _RANK_NAMES, "rank")
    return SamplerFacts(length, rank, _place(sampler, _WORLD_SIZE_NAMES, "world_size"))


def _place(sampler: Any, attributes: Sequence[str], name: str) -> int | None:
    """Ask the sampler, the one that it batches, ``torch.distributed`` and then the launcher."""
    for owner in (sampler, getattr(sampler, "sampler", None)):
        for attribute in attributes:
            if type(value := getattr(owner, attribute, None)) is int:
                return value
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return int(getattr(group, f"get_{name}")())
    text = os.environ.get(name.upper(), "")
    return int(text) if text.isdecimal() else None


def _change(saved: SamplerFacts, current: SamplerFacts) -> StateError | None:
    """Return the error to raise if these are the facts of two different samplers."""
    before, now = saved.length, current.length
    same_rank = saved.rank == current.rank
    # One rank's state is loaded on all, and the shares of two ranks may differ by one.
    if before is not None and now is not None and abs(before - now) > (not same_rank):
        return StateError(
            f"The state was saved in mid-epoch with a sampler of length {before}, but this "
            f"loader's has length {now}. {_ADVICE}"
        )
    before, now = saved.world_size, current.world_size
    replay_will_tell = same_rank and saved.checksum is not None
    if not replay_will_tell and before != now and None not in (before, now):
        return StateError(
            f"The state was saved in mid-epoch on {before} ranks, and a sampler of your own "
            f"cannot go on with {now}. {_ADVICE}"
        )
    return None
