"""A user's iterable as a node. Every rank reads all of it, and keeps its rows of each step."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._base.work import StepTotal
from aioloader._collate.tree import SCALARS, map_leaves
from aioloader._data.backlog import Backlog, backlog_for
from aioloader._data.cursor import KEY, Cursor, Entries, Run, Scope, new_table
from aioloader._data.display import object_text
from aioloader._data.iterables import InputQueue, IterableReader, source_state
from aioloader._data.node import Node, Prefetched
from aioloader._data.one_shot import one_shot_kind
from aioloader._data.user import NODE, is_indexed, node_of
from aioloader._order import State
from aioloader._order.state import CursorState, StreamState, changed

OLDER_NODE = "aioloader.node before version 4"

_DROPPED = object()
"""Stands in a backlog for a sample that a filter has dropped."""


class StreamNode(Prefetched):
    """The samples of a user's iterable, sync or async, which travel beside their numbers."""

    def __init__(self, iterable: Any) -> None:
        super().__init__()
        self.traits = replace(self.traits, is_indexed=False, reads_users_iterable=True)
        self.iterable = iterable

    def describe(self) -> str:
        return object_text(self.iterable)

    def around(self, step: Callable[[Node], Node]) -> Node:
        if one_shot_kind(self.iterable) is not None:
            raise TypeError(
                f"cache() needs data that can be read again, but {self.describe()} gives each item "
                "only once. Pass an object whose __iter__ starts afresh, or a list."
            )
        return self

    def rows_in_a_pass(self) -> int:
        if not hasattr(self.iterable, "__len__"):
            raise TypeError("This loader reads a stream of unknown length, so it has no len().")
        return len(self.iterable)

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return StreamCursor(scope.shared.feeds[self], scope, saved)

    def worker_part(self) -> Node:
        stand_in = Prefetched()
        stand_in.traits = self.traits
        return stand_in


def tree_of(dataset: Any) -> Node:
    """Return the node of anything that can be loaded, or raise ``TypeError``."""
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(
            "A dataset is needed here, not a path. Pass the path to read_mindrecord, read_tar, "
            "read_jsonl, read_parquet or read_npy."
        )
    if is_indexed(dataset):
        return node_of(dataset)
    node: Node | None = getattr(dataset, "__dict__", {}).get(NODE)
    if node is not None:
        return node
    if not (hasattr(dataset, "__iter__") or hasattr(dataset, "__aiter__")):
        raise TypeError(
            f"Cannot load a {type(dataset).__name__}. A dataset needs __getitem__ and "
            "__len__, or __iter__, or __aiter__."
        )
    return StreamNode(dataset)


def tree_before_version_4(dataset: Any) -> Node | None:
    """Return the tree that a dataset's older states count in, if that is not its own.

    A filter after a ``random_map`` or a coroutine used to run at open. Those states are positions
    in the subset that it kept, so only the same steps over that subset can go on from them.
    """
    node: Node | None = getattr(dataset, "__dict__", {}).get(OLDER_NODE)
    return node


class Feed:
    """What a loader keeps of one user's iterable or sampler, from pass to pass."""

    def __init__(
        self, iterable: Any, copy_item: Callable[[Any], Any] | None, *, is_mapped: bool = True
    ) -> None:
        self.iterable, self.copy_item = iterable, copy_item
        self.is_mapped = is_mapped
        """Whether the dataset may give the items to a function of the user's."""
        self.backlog: Backlog | None = backlog_for(iterable, copy_item)
        """What was read ahead, if the iterable gives each item only once."""
        self.opening_state: dict[str, Any] | None = None
        """The iterable's own state as the latest pass began to read."""


def feeds_of(root: Node) -> dict[Node, Feed]:
    """Return a new ``Feed`` for each of the users' iterables in a tree."""
    streams = [node for node in root.walk() if isinstance(node, StreamNode)]
    is_mapped = root.traits.runs_users_code or bool(root.traits.steps)
    return {node: Feed(node.iterable, copy_sample, is_mapped=is_mapped) for node in streams}


class StreamCursor(Cursor):
    """Gives the items of a user's iterable, which a reader puts into a queue a little ahead.

    It resumes by the iterable's own state, or else by reading the earlier items again.
    """

    is_live = raises_again = True

    def __init__(self, feed: Feed, scope: Scope, saved: CursorState | None) -> None:
        self._feed, self._scope = feed, scope
        if saved is None:
            carried = scope.start.cursor if scope.start else None
            saved = StreamState(scope.epoch)
            if isinstance(carried, StreamState):
                saved = StreamState(scope.epoch, own=carried.own, before=carried.before)
        if not isinstance(saved, StreamState) or saved.order is not None:
            raise changed("The state was not saved on an iterable with these steps", scope.name)
        if feed.backlog is not None:
            if saved.before is None:
                saved = msgspec.structs.replace(saved, before=feed.backlog.used)
            self._planned_to = (saved.before or 0) + saved.position
            """In the backlog, the number of the first item that is in no batch yet."""
            scope.shared.on_planned[scope.name] = self._on_planned
        self._begin(saved)

    def _begin(self, start: StreamState) -> None:
        self._start = self._state = start
        self.epoch, self.ended = start.epoch, False
        self._queue = InputQueue(start.position, timed=self._scope.max_wait is not None)
        self._is_reading = False

    def header(self) -> State:
        return self._scope.header("stream")

    def state(self) -> StreamState:
        state = self._state
        if state.position or state.own or self.ended:
            return state
        own = self._feed.opening_state if self._is_reading else source_state(self._feed.iterable)
        return msgspec.structs.replace(state, own=own)

    def next_epoch(self) -> None:
        last = self._state
        before = None if last.before is None else last.before + last.position
        self._begin(StreamState(last.epoch + 1, own=last.own, before=before))

    def discard(self, keys: Sequence[int]) -> None:
        if self._feed.backlog is not None:
            for key in keys:
                self._feed.backlog.replace((self._start.before or 0) + key, _DROPPED)

    async def take(self, count: int, least: int | None = None) -> Run:
        before, items = await self._take_items(count, least or count)
        table = new_table(len(items), self.epoch, before.position)
        if self._feed.backlog is not None and self._scope.is_judged:
            # An earlier pass has judged these already.
            table = table[np.array([item is not _DROPPED for item in items], bool)]
            items = [item for item in items if item is not _DROPPED]
        state_at = self._states_from(before)

        def state_after(taken: int) -> StreamState:
            return state_at(int(table[taken - 1, KEY]) + 1) if taken else before

        def entries(places: Indices) -> Entries:
            return Entries(table[places, KEY], [items[at] for at in places.tolist()])

        return Run.of(table, state_after, entries)

    async def _take_items(self, count: int, least: int) -> tuple[StreamState, list[Any]]:
        """Return the state before the next items, and those items."""
        if not self._is_reading:
            self._is_reading, self._feed.opening_state = True, None
            self._scope.background.start(self._reader().run)
        items = await self._queue.take(count, least, self._scope.max_wait)
        return self.state(), items

    def _states_from(self, before: StreamState) -> Callable[[int], StreamState]:
        """Move past the items just taken, and return a function from a position to its state."""
        queue, own_states = self._queue, self._queue.taken_source_states()

        def state_at(position: int) -> StreamState:
            if position == before.position:
                return before
            return msgspec.structs.replace(before, position=position, own=own_states.get(position))

        self._state, self.ended = state_at(queue.taken), queue.exhausted
        if self.ended:
            self._state = msgspec.structs.replace(self._state, own=queue.final_source_state)
        return state_at

    def _reader(self) -> IterableReader:
        feed, scope, settings = self._feed, self._scope, self._scope.settings
        # An iterable's state may be costly, so it is saved only where a step can end.
        is_cut_by_steps = scope.is_top and settings.max_wait is None
        reader = IterableReader(
            feed.iterable,
            self._queue,
            settings.seed,
            self._start,
            self._step_items() if is_cut_by_steps else 1,
            feed.backlog,
        )
        if settings.world_size > 1 and not settings.drop_last:
            reader.also_saves_before = settings.world_size
        # A backlog gives copies already, which must stay as they are for a later pass.
        may_change = feed.is_mapped or not settings.only_collates
        if feed.copy_item is not None and (feed.backlog is None or may_change):
            reader.convert = feed.copy_item
        reader.on_positioned = self._on_positioned
        reader.read_time = self._read_time()
        return reader

    def _step_items(self) -> int:
        return self._scope.settings.rows * self._scope.settings.world_size

    def _read_time(self) -> StepTotal:
        return self._scope.shared.read_time

    def _on_positioned(self) -> None:
        self._feed.opening_state = source_state(self._feed.iterable)

    def _on_planned(self, state: StreamState | None) -> Callable[[], None]:
        """Return what lets go of a batch's items. ``None`` stands for the end of the pass."""
        backlog = self._feed.backlog
        assert backlog is not None
        if state is None:
            # What is left made no batch, as under drop_last, and must not start the next pass.
            if self.ended and self._scope.reads_to_the_end:
                backlog.drop_from(self._planned_to)
            return lambda: None
        first, self._planned_to = self._planned_to, (state.before or 0) + state.position
        return functools.partial(backlog.release, first, self._planned_to)


_REPLY_METHODS = ("set_result", "wait", "put_nowait")
_IMMUTABLE = SCALARS | {np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"}


class _IsRequest(Exception):
    """The sample holds a future, an event or a queue, on which its producer awaits a reply."""


def copy_sample(sample: Any) -> Any:
    """Return a sample whose arrays, tensors and containers no longer belong to the stream.

    Other objects are kept as they are. So is all of a request, whose producer may be waiting
    to find the answer in that very object.
    """
    kind = type(sample)
    if kind in _IMMUTABLE:
        return sample
    if kind is np.ndarray:
        return _copy_array(sample)
    try:
        # This runs for every sample, so the top of a dict or a tuple skips the general walk.
        if kind is dict:
            twin = sample.copy()
            for name, value in sample.items():
                if type(value) not in _IMMUTABLE:
                    twin[name] = _COPIERS.get(type(value), _copy_tree)(value)
            return twin
        if kind is tuple:
            fields = list(sample)
            for place, value in enumerate(sample):
                if type(value) not in _IMMUTABLE:
                    fields[place] = _COPIERS.get(type(value), _copy_tree)(value)
            return tuple(fields)
        return _COPIERS.get(kind, _copy_tree)(sample)
    except _IsRequest:
        return sample


def _copy_array(array: Array) -> Array:
    """Return a copy, unless neither the array nor any that it is a view of can be written to."""
    owner: Any = array
    while owner is not None:
        if isinstance(owner, np.ndarray) and owner.flags.writeable:
            return array.copy("K")
        owner = getattr(owner, "base", None)
    return array


_COPIERS: dict[type, Callable[[Any], Any]] = {np.ndarray: _copy_array}
"""How to copy the commonest leaves. torch's tensor is added when the first one is met."""


def _copy_tree(value: Any) -> Any:
    return map_leaves(_copy_leaf, value)


def _copy_leaf(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        return value if isinstance(value, np.memmap) else _copy_array(value)
    if kind in (list, bytearray, np.void):
        return value.copy()
    if kind is memoryview:
        return np.array(value).data
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
    if issubclass(kind, tensor):
        _COPIERS[tensor] = tensor.clone
        return value.clone()
    if any(hasattr(kind, method) for method in _REPLY_METHODS):
        raise _IsRequest
    return value
