"""A checkpoint: where an epoch stands, and enough about the data to refuse another's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order.identity import identity_difference, is_identity
from aioloader._order.modes import Shuffle, resolve
from aioloader._order.permutation import digest
from aioloader._order.samplers import Sampler, is_ours
from aioloader._order.stored_form import damaged, from_stored, to_stored

_MODES = frozenset(mode.value for mode in Shuffle if mode is not Shuffle.ADAPTIVE)
_OPAQUE = {"stream": "a stream", "sampler": "a sampler of your own", "mix": "a mix"}
STREAM_ORDERS = {
    Shuffle.FALSE: "shuffle=False",
    Shuffle.FILES: "shuffled by file",
    Shuffle.PARTIAL: "shuffled in a buffer",
}
"""How the ``fingerprint`` of a stream of files ends, for each of its orders."""
_STRATEGIES = ("row", "block")
# Far above any cluster. It bounds what a damaged state can make a schedule allocate.
_MOST_RANKS = 1 << 24
_ADVICE = "Build the loader as it was when the state was saved, or start without the state."


@dataclass(frozen=True)
class State:
    """A loader's position, which is the same on every rank."""

    seed: int
    epoch: int
    order: str
    """A resolved shuffle mode, our own sampler with its digest, "stream", "sampler" or "mix"."""
    shard_by: str
    rows: int | None
    fingerprint: str
    """A digest of the files' row counts, a dash, and one of the blocks' and the window."""
    world_size: int
    position: int
    """How many of the epoch's samples, rows or buckets were delivered, on all ranks together."""
    resizes: tuple[tuple[int, int], ...] = ()
    """Under "block", each earlier world size of this epoch and the position where it ended."""
    done: bool = False
    """Whether the epoch's last batch was delivered."""
    source: Any = None
    """The ``state_dict()`` of a stream or a user's sampler, or the cursor of a pack or a mix."""
    window: int | None = None
    """How many blocks ``Shuffle.PARTIAL`` mixes at a time, if not the layout's own number."""
    stored: str | None = None
    """A digest of the stored blocks of an unsorted subset, if it is those that are shuffled."""
    grouping: str | None = None
    """How samples are packed or put into buckets, in the user's own terms."""
    identity: str | None = None
    """Digests of the files and of subsets' indices. States before version 3 have none."""
    fills: bool = False
    """Whether short ranks repeat a sample even when unshuffled, as they did before version 3."""

    @property
    def avoids_repeats(self) -> bool:
        """Whether short ranks take shorter batches, as an evaluation needs, instead of fill."""
        sequential = self.order.startswith("SequentialSampler:")
        return not self.fills and (sequential or self.order in (Shuffle.FALSE, "stream"))

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, which survives JSON unchanged if ``source`` does."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return to_stored({**values, "resizes": [list(pair) for pair in self.resizes]})

    @classmethod
    def from_dict(cls, saved: object) -> Self:
        """Rebuild a state, or raise ``StateError`` if no release's ``to_dict`` made this."""
        stored = from_stored(saved)
        values = {field.name: _read(stored, field.name) for field in fields(cls)}
        values["resizes"] = tuple(map(tuple, values["resizes"]))
        state = cls(**values)
        if state.order not in _OPAQUE:
            state._check_progress()
        return state

    def _check_progress(self) -> None:
        if self.shard_by not in _STRATEGIES:
            raise damaged("shard_by", self.shard_by)
        if self.rows is None:
            raise damaged("rows", self.rows)
        if self.order in _MODES and self.grouping is None and self.position > self.rows:
            raise damaged("position", self.position)
        began = 0
        for world_size, ended in self.resizes:
            if self.shard_by == "row" or ended <= began or (ended - began) % world_size:
                raise damaged("resizes", self.resizes)
            began = ended
        in_step = self.shard_by == "row" or (self.position - began) % self.world_size == 0
        if self.position < began or not (in_step or self.done):
            raise damaged("position", self.position)

    def check(self, expected: "State") -> None:
        """Raise ``StateError`` unless a loader that starts at ``expected`` can go on from here.

        The shuffle mode, its window and ``shard_by`` may differ, because the saved ones win.
        """
        if difference := self._difference(expected):
            raise StateError(f"The state was saved {difference}. {_ADVICE}")

    def _difference(self, other: "State") -> str | None:
        if self.seed != other.seed:
            return f"with seed={self.seed}, but this loader has seed={other.seed}"
        if self.rows != other.rows and None not in (self.rows, other.rows):
            return f"on {self.rows} rows, but this dataset has {other.rows} rows"
        if self.grouping != other.grouping:
            saved, ours = (state.grouping or "plain batches" for state in (self, other))
            return f"with {saved}, but this loader has {ours}"
        if self.order != other.order and not {self.order, other.order} <= _MODES:
            saved, ours = _in_words(self.order), _in_words(other.order)
            ours = "one with other arguments" if saved == ours else ours
            return f"with {saved}, but this loader has {ours}"
        if self.order == "stream":
            # Of two ways to shuffle, the saved one wins.
            if len({state.fingerprint.partition(" shuffled ")[0] for state in (self, other)}) == 1:
                return identity_difference(self.identity, other.identity)
            saved, ours = (state.fingerprint or "an iterable" for state in (self, other))
            return f"on a stream of {saved}, but this loader has one of {ours}"
        files, _, blocks = self.fingerprint.partition("-")
        other_files, _, other_blocks = other.fingerprint.partition("-")
        if files != other_files:
            return "on files with other row counts, or in another order (the fingerprint differs)"
        if blocks != other_blocks and self.order == Shuffle.PARTIAL:
            return "on blocks of other sizes, which Shuffle.PARTIAL uses (the fingerprint differs)"
        if self.order == "sampler" and self.world_size != other.world_size:
            return (
                f"with world_size={self.world_size}, and a sampler of your own cannot go on "
                f"with world_size={other.world_size}"
            )
        return identity_difference(self.identity, other.identity)

    def with_window(self, layout: Layout, window_bytes: int | None) -> Self:
        """Return this start of an epoch with the blocks and the window that its order shuffles."""
        if self.order != Shuffle.PARTIAL:
            return replace(self, window=None, stored=None)
        stored = None
        if layout.scattered is not None and layout.scattered.base.costly:
            layout = layout.scattered.sorted_layout
            stored = digest(layout.block_rows)
        window = layout.window_of(window_bytes)
        return replace(self, window=None if window == layout.window else window, stored=stored)

    def blocks_to_shuffle(self, layout: Layout) -> Layout:
        """Return the layout that this state's order is made from."""
        if self.stored is not None:
            layout = layout.scattered.sorted_layout if layout.scattered else layout
            if digest(layout.block_rows) != self.stored:
                raise StateError(f"The state was saved on a subset of other rows. {_ADVICE}")
        return replace(layout, window=self.window or layout.window)

    def in_modes_of(self, saved: "State", layout: Layout, window_bytes: int | None) -> Self:
        """Return this start of an epoch in a loaded state's modes, but for a window that is set."""
        order = saved.order if saved.order in _MODES else self.order
        start = replace(self, order=order, shard_by=saved.shard_by, fills=saved.fills)
        if window_bytes is not None:
            return start.with_window(layout, window_bytes)
        return replace(start, window=saved.window, stored=saved.stored)

    def at_epoch(self, epoch: int, world_size: int) -> Self:
        """Return the start of an epoch, in the same modes."""
        start = replace(self, position=0, resizes=(), done=False, source=None)
        return replace(start, epoch=epoch, world_size=world_size)

    def resized(self, world_size: int) -> Self:
        """Return the same progress, for this many ranks to go on from."""
        if world_size == self.world_size:
            return self
        resizes = self.resizes
        began = resizes[-1][1] if resizes else 0
        if self.shard_by == "block" and self.position > began and not self.done:
            resizes += ((self.world_size, self.position),)
        return replace(self, world_size=world_size, resizes=resizes)


def start_state(
    layout: Layout,
    *,
    shuffle: Shuffle,
    sampler: Sampler[Any] | None,
    shard_by: str | None,
    seed: int,
    epoch: int,
    world_size: int,
    window_bytes: int | None = None,
    identity: str | None = None,
) -> State:
    """Return the start of an epoch, with every choice that depends on the data made."""
    if shard_by not in (None, *_STRATEGIES):
        raise ValueError(f'shard_by should be "row", "block" or None, but got {shard_by!r}.')
    if sampler is None:
        order = resolve(Shuffle(shuffle), layout).value
    else:
        order = sampler._describe() if is_ours(sampler) else "sampler"
    blocks = layout.block_rows[layout.block_rows > 0]
    fingerprint = f"{digest(layout.file_rows)}-{digest(blocks, [layout.window])}"
    state = State(int(seed), int(epoch), order, "row", layout.rows, fingerprint, world_size, 0)
    state = state.with_window(layout, window_bytes)
    shard_by = shard_by or _default_sharding(state, layout, window_bytes)
    return replace(state, shard_by=shard_by, identity=identity)


def _default_sharding(start: State, layout: Layout, window_bytes: int | None) -> str:
    """Shard by block only where that spares a rank the blocks of the others."""
    if start.order == Shuffle.GLOBAL or not (layout.costly or start.stored):
        return "row"
    # With so few blocks, each rank would get a narrow part of the data, and little would be saved.
    blocks = start.blocks_to_shuffle(layout)
    return "row" if blocks.blocks <= (start.window or blocks.window_of(window_bytes)) else "block"


def stream_order(state: State) -> Shuffle:
    """Return the mode in which a state's stream of files is read."""
    for mode, words in STREAM_ORDERS.items():
        if state.fingerprint.endswith(words):
            return mode
    raise damaged("fingerprint", state.fingerprint)


def _in_words(order: str) -> str:
    if order in _MODES:
        return f"Shuffle.{order.upper()} and no sampler"
    return _OPAQUE.get(order) or f"a {order.partition(':')[0]}"


def _read(saved: Mapping[str, Any], name: str) -> Any:
    if name not in saved:
        raise StateError(f"The state is damaged: it has no {name!r}. Load an earlier one.")
    if not _fits(name, saved[name]):
        raise damaged(name, saved[name])
    return saved[name]


def _fits(name: str, value: object) -> bool:
    match name, value:
        case "seed" | "epoch", _:
            return _is_int(value)
        case "position" | "rows", int(count):
            return _is_int(count) and 0 <= count < 1 << 63
        case "window", int(count):
            return _is_int(count) and 1 <= count < 1 << 63
        case ("window" | "stored" | "grouping", None) | ("stored" | "grouping", str()):
            return True
        case "identity", _:
            return value is None or (isinstance(value, str) and is_identity(value))
        case "source", _:
            return value is None or isinstance(value, dict)
        case "world_size", int(count):
            return _is_int(count) and 1 <= count <= _MOST_RANKS
        case "order", str(order):
            is_sampler = re.fullmatch(r"[A-Za-z]+Sampler:[0-9a-f]+", order) is not None
            return is_sampler or order in _MODES or order in _OPAQUE
        case "resizes", [*pairs]:
            return all(_fits("resize", pair) for pair in pairs)
        case "resize", [world_size, position]:
            return _fits("world_size", world_size) and _fits("position", position)
        case ("shard_by" | "fingerprint", str()) | ("rows", None) | ("done" | "fills", bool()):
            return True
    return False


def _is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)
