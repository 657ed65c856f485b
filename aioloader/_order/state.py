"""A checkpoint: where a pass stands, and enough about the data to refuse another's.

A ``State`` is the envelope. It is all that a computed order needs. Every other order also saves a
tree of ``CursorState``, with one for each cursor. The fields of both are part of the stored
format, and ``stored_states.py`` reads and writes them.
"""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeAlias

import msgspec

from aioloader._base.errors import StateError
from aioloader._base.layout import Layout
from aioloader._order.modes import Shuffle, resolve
from aioloader._order.permutation import digest
from aioloader._order.samplers import Sampler, is_ours

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
# The limit is far above any cluster. It bounds what a damaged state can make a schedule allocate.
WorldSize: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
DataIdentity: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"^[^-]*(-[^-]*){3}$")]
"""Four digests, with dashes between: the files' names, their sizes, those sorted, and subsets."""

_MODES = frozenset(mode.value for mode in Shuffle if mode is not Shuffle.ADAPTIVE)
_WITHOUT_AN_INDEX = {
    "stream": "a stream",
    "sampler": "a sampler of your own",
    "mix": "a mix",
    "finite mix": "a mix that ends",
    "repeat": "repeated data",
    "take": "the first rows of endless data",
}
STREAM_ORDERS = {
    Shuffle.FALSE: "shuffle=False",
    Shuffle.FILES: "shuffled by file",
    Shuffle.PARTIAL: "shuffled in a buffer",
}
"""How the ``fingerprint`` of a stream of files ends, for each of its orders."""
_EVALUATED = (Shuffle.FALSE, "stream", "take", "finite mix")
_STRATEGIES = ("row", "block")
_ADVICE = "Build the loader as it was when the state was saved, or start without the state."


class _Saved(msgspec.Struct, frozen=True, tag_field="kind", omit_defaults=True):
    """A cursor's state, whose JSON names its class under ``kind``."""


class SourceState(_Saved, frozen=True, tag="source"):
    """A place in the order of one indexed dataset. The fields mean what they do in ``State``."""

    order: str
    rows: Count
    fingerprint: str
    epoch: Count
    position: Count
    window: Positive | None = None
    stored: str | None = None
    identity: DataIdentity | None = None


class SamplerFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What shows whether a user's sampler is still the one that a state was saved with."""

    length: int | None = None
    rank: int | None = None
    world_size: int | None = None
    checksum: int | None = None
    """Of the keys that it has given in this epoch."""


class StreamState(_Saved, frozen=True, tag="stream"):
    """A place in something that can only be iterated: files, or a user's iterable or sampler."""

    epoch: Count
    position: Count = 0
    """How many items of this epoch were read."""
    own: dict[str, Any] | None = None
    """The ``state_dict()`` of the user's object, under ``"state"``. It may hold anything."""
    before: Count | None = None
    """How many items of a generator or a queue the earlier passes had used up."""
    sampler: SamplerFacts | None = None
    order: Shuffle | None = None
    """How files are shuffled."""
    identity: DataIdentity | None = None


class StepState(_Saved, frozen=True):
    """The base of a step's state that holds one state below it. List each in ``CursorState``."""

    inner: "CursorState"


class BlockState(StepState, frozen=True, tag="blocks"):
    """A place among the samples that a lazy filter, a flat map or a measuring step gives."""

    inner: "CursorState"
    """The place before the first input that still has a sample to give."""
    count: Count = 0
    """How many samples this epoch has given."""
    used: Count = 0
    """How many of them came from that input."""


Document: TypeAlias = tuple[str, Count, Count, Count, Count]
"""A source's name and epoch, a sample's key and length, and how many of its tokens are used up."""


class SplitState(_Saved, frozen=True, tag="split"):
    """A place among rows that are cut from joined samples."""

    length: Count
    documents: "CursorState"
    row: Count = 0
    begun: tuple[Document, ...] = ()
    """The samples that still have tokens to give.

    ``documents`` stands after them if they can be read by index, and otherwise before them.
    """
    finished: tuple[Document, ...] = ()
    """The last few samples before those, whose lengths show whether the maps have changed."""


class GroupState(_Saved, frozen=True, tag="groups"):
    """A place among rows or buckets of whole samples, which are formed a group at a time."""

    length: Count
    documents: "CursorState"
    """The start of the group."""
    row: Count = 0
    taken: Count = 0
    """How many rows of the group are delivered."""
    lengths: str = ""
    """A digest of the lengths in the group."""
    size: Count = 0
    after: "CursorState | None" = None
    """In a rank's own state, the group's samples and the place after them, for a resize."""


Weight: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]
Owed: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """The arguments of a mix that decide which source gives each row."""

    stages: Annotated[tuple[tuple[Count, dict[str, Weight]], ...], msgspec.Meta(min_length=1)]
    """The row of the whole job at which each stage begins, and its weights."""
    max_epochs: tuple[tuple[str, Positive], ...] = ()


class MixState(_Saved, frozen=True, tag="mix"):
    """A place in a mix."""

    weights: dict[str, float]
    """The share of each source that has one."""
    counts: dict[str, Count]
    """The rows that each source has given since the weights last changed."""
    sources: "dict[str, CursorState]"
    """The places of all sources, those that a mix no longer has included."""
    began: Count = 0
    """The rows of the whole job when the weights last changed."""
    owed: tuple[tuple[str, Owed], ...] = ()
    """How many rows each source was behind its share then."""
    left: tuple[tuple[str, Count], ...] = ()
    """The sources that ``max_epochs`` has stopped, each with the epoch that it may not start."""
    epoch: Count = 0
    first_epochs: tuple[tuple[str, Count], ...] = ()
    """After a finite mix's first epoch, the epoch in which each source began this one."""
    rank: Count = 0
    ranks: WorldSize = 1
    """How many ranks mix rows of their own. ``counts`` and ``owed`` are those of ``rank``."""
    recipe: Recipe | None = None
    """What the cursor went by, if another rank may have to pick the next rows again."""


class TakeState(StepState, frozen=True, tag="take"):
    """A place among the first rows of other data."""

    epoch: Count
    taken: Count = 0


Cut: TypeAlias = tuple[Count, Positive, Count, Count]
"""Picks some rows: skip so many, deal the rest into so many parts, and keep a range of those."""


class Span(msgspec.Struct, frozen=True, omit_defaults=True):
    """Work that is not begun: a run of an epoch's order of files, or of samples."""

    epoch: Count
    start: Count
    stop: Count
    runs: WorldSize = 1
    """For samples, the ranks that the epoch was first dealt to, which its windows follow."""


class OpenFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rest of a streamed file, of which ranks that share it have different ``cuts``."""

    epoch: Count
    file: Count
    mark: tuple[Count, ...] = ()
    cuts: tuple[Cut, ...] = ()


class Window(msgspec.Struct, frozen=True, omit_defaults=True):
    """Rows of streamed files that are permuted together."""

    epoch: Count
    stretches: Annotated[tuple[tuple[OpenFile, Positive], ...], msgspec.Meta(min_length=1)]
    """Where each file's rows start, and how many pieces they are."""
    taken: Count = 0
    cuts: tuple[Cut, ...] = ()


class ShareState(_Saved, frozen=True, tag="share"):
    """The work that one rank has left of one source."""

    data: SourceState | StreamState
    """The order and the identity of the source. Its own epoch and position mean nothing."""
    epoch: Count
    dealt: Count
    """The last epoch whose work is listed here. Later ones are dealt when they come."""
    rank: Count
    ranks: WorldSize
    spans: tuple[Span, ...] = ()
    files: tuple[OpenFile, ...] = ()
    windows: tuple[Window, ...] = ()
    formed: Count = 0
    """How many windows came before, since the first ones are smaller."""


class RanksState(_Saved, frozen=True, tag="ranks"):
    """The states of all the ranks of a job, in order."""

    states: "Annotated[tuple[CursorState, ...], msgspec.Meta(min_length=1)]"
    rank: Count | None = None
    ranks: WorldSize = 1
    """Who is to get a share of them, once that is known."""


class Lane(msgspec.Struct, frozen=True, omit_defaults=True):
    """Entries that a step had in hand, and had partly used, when a rank's own state was saved."""

    state: "CursorState"
    count: Positive
    used: Count
    """The tokens or samples used of the one entry, or else the rows delivered of a group."""
    length: Count = 0
    """The tokens of that one entry, if it was measured."""
    lengths: str = ""
    first_row: Count = 0
    """For a group: a digest of its lengths, and the number of its first row."""
    taken: Count = 0
    """How many of the entries were given again since."""


class ChainState(_Saved, frozen=True, tag="chain"):
    """A place from which some lanes are read first."""

    lanes: Annotated[tuple[Lane, ...], msgspec.Meta(min_length=1)]
    main: "CursorState"


CursorState: TypeAlias = (
    SourceState
    | StreamState
    | ShareState
    | BlockState
    | SplitState
    | GroupState
    | MixState
    | TakeState
    | ChainState
    | RanksState
)


def weights_in(state: CursorState | None) -> object:
    """Return what may change on a resume and makes the next entries others: weights and lengths."""
    if isinstance(state, StepState):
        return weights_in(state.inner)
    if isinstance(state, SplitState):
        return state.length, weights_in(state.documents)
    if not isinstance(state, MixState):
        return None
    names = sorted(state.weights.keys() & state.sources)
    return state.weights, [weights_in(state.sources[name]) for name in names]


def leaves_of(
    saved: CursorState | None, name: str = ""
) -> Iterator[tuple[str, SourceState | StreamState | ShareState]]:
    """Yield the states at the bottom of a tree, each with the full name that mixes give it."""
    match saved:
        case SourceState() | StreamState() | ShareState():
            yield name, saved
        case StepState(inner=inner) | ChainState(main=inner):
            yield from leaves_of(inner, name)
        case SplitState(documents=documents) | GroupState(documents=documents):
            yield from leaves_of(documents, name)
        case MixState(sources=sources):
            for own, source in sources.items():
                yield from leaves_of(source, full_name(name, own))


def streams_in(saved: CursorState | None) -> dict[str, StreamState]:
    """Return the states of the streams in a tree, by their full names."""
    return {name: leaf for name, leaf in leaves_of(saved) if isinstance(leaf, StreamState)}


def what_outlasts(saved: CursorState | None) -> StreamState | None:
    """Return what the next epoch needs of a place in finite data: its iterable's own state."""
    stream = streams_in(saved).get("")
    if stream is None or stream.own is None:
        return None
    return StreamState(stream.epoch, own=stream.own)


def full_name(outer: str, inner: str) -> str:
    """Return the name of a source that is in a mix within a mix."""
    return f"{outer}/{inner}" if outer and inner else outer or inner


@dataclass(frozen=True)
class State:
    """A loader's position. It is the same on every rank, unless it has a ``rank``."""

    seed: int
    epoch: Count
    order: str
    """A resolved shuffle mode, our own sampler with its digest, or a kind with no index."""
    shard_by: str
    rows: Count | None
    fingerprint: str
    """A digest of the files' row counts, a dash, and one of the blocks' and the window."""
    world_size: WorldSize
    position: Count
    """How many of the epoch's samples, rows or buckets were delivered, on all ranks together."""
    resizes: tuple[tuple[WorldSize, Count], ...] = ()
    """Under "block", each earlier world size of this epoch and the position where it ended."""
    done: bool = False
    """Whether the epoch's last batch was delivered."""
    cursor: CursorState | None = None
    """The place of the topmost cursor. Between epochs it is only ``what_outlasts`` one."""
    window: Positive | None = None
    """How many blocks ``Shuffle.PARTIAL`` mixes at a time, if not the layout's own number."""
    stored: str | None = None
    """A digest of the stored blocks of an unsorted subset, if it is those that are shuffled."""
    grouping: str | None = None
    """What ``position`` counts if not plain samples, in the user's own terms."""
    identity: DataIdentity | None = None
    """States before version 3 have none."""
    fills: bool = False
    """Whether short ranks repeat a sample even when unshuffled, as they did before version 3."""
    filters_at_open: bool = False
    """Whether a filter after a ``random_map`` or a coroutine runs at open, as before version 4."""
    rank: Count | None = None
    """Whose share ``cursor`` is a place in, if each rank has its own."""
    can_replay: bool = True
    """Whether another rank can find its own place by taking as many steps from the start."""
    skip: Count = 0
    """Steps that were skipped from here, if the place after them was not known yet."""
    owner: tuple[int, int | None] | None = None
    """The rank and the number of ranks, if the state holds for that rank alone."""

    @property
    def is_endless(self) -> bool:
        return self.order in ("mix", "repeat")

    @property
    def is_in_mid_epoch(self) -> bool:
        """Whether the cursors go on from ``cursor``, and not from the start of an epoch."""
        return self.is_endless or (self.position > 0 and not self.done)

    @property
    def interleaves_files(self) -> bool:
        """Whether streamed files are read as before version 4: in turns, through a buffer."""
        return self.fingerprint.startswith("files split")

    @property
    def avoids_repeats(self) -> bool:
        """Whether short ranks take shorter batches, as an evaluation needs, instead of fill."""
        sequential = self.order.startswith("SequentialSampler:")
        return not self.fills and (sequential or self.order in _EVALUATED)

    def check_progress(self) -> None:
        """Raise ``StateError`` if the fields contradict each other, which no type can show."""
        if self.order in _WITHOUT_AN_INDEX:
            return
        if self.order not in _MODES and "Sampler:" not in self.order:
            raise damaged("order", self.order)
        if self.shard_by not in _STRATEGIES:
            raise damaged("shard_by", self.shard_by)
        if self.rows is None:
            raise damaged("rows", self.rows)
        if self.order in _MODES and self.grouping is None and self.position > self.rows:
            raise damaged("position", self.position)
        if self.grouping is not None:
            return
        began = 0
        for world_size, ended in self.resizes:
            if self.shard_by == "row" or ended <= began or (ended - began) % world_size:
                raise damaged("resizes", self.resizes)
            began = ended
        in_step = self.shard_by == "row" or (self.position - began) % self.world_size == 0
        if self.position < began or not (in_step or self.done):
            raise damaged("position", self.position)

    def renamed_as(self, expected: "State") -> Self:
        """Return this state under a loader's own names, if they differ in ways that may change.

        Those are the length of rows that are cut from joined samples, and whether a mix ends.
        """
        state = self
        if all(str(one.grouping).endswith("split=True)") for one in (self, expected)):
            state = replace(state, grouping=expected.grouping)
        are_mixes = {self.order, expected.order} == {"mix", "finite mix"}
        if are_mixes and self.is_in_mid_epoch and not self.epoch:
            state = replace(state, order=expected.order)
        return state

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
        """Return this epoch's start, using the checkpoint's shuffle mode and ``shard_by``.

        Its window is used too, unless the user passed ``shuffle_window``.
        """
        order = saved.order if saved.order in _MODES else self.order
        start = replace(self, order=order, shard_by=saved.shard_by, fills=saved.fills)
        if window_bytes is not None:
            return start.with_window(layout, window_bytes)
        return replace(start, window=saved.window, stored=saved.stored)

    def at_epoch(self, epoch: int, world_size: int) -> Self:
        """Return the start of an epoch, in the same modes."""
        start = replace(self, position=0, resizes=(), done=False, cursor=None, can_replay=True)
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
    return _WITHOUT_AN_INDEX.get(order) or f"a {order.partition(':')[0]}"


def identity_difference(saved: str | None, ours: str | None) -> str | None:
    """Say how the data differs from what a state was saved on, if that can be told."""
    if saved is None or ours is None:
        return None
    names, sizes, sorted_sizes, subsets = saved.split("-")
    our_names, our_sizes, our_sorted_sizes, our_subsets = ours.split("-")
    if sizes != our_sizes and sorted_sizes == our_sorted_sizes:
        return "on these files in another order (sort their names)"
    # A file that keeps its name may have another size, as when a bad row was mended in place.
    if names != our_names and (sizes != our_sizes or sizes.endswith("=")):
        return "on files with other names, or in another order"
    if subsets != our_subsets:
        return "on a Subset, a split or a filter with other indices"
    return None


def damaged(name: str, value: object) -> StateError:
    return StateError(
        f"The state is damaged: {name!r} cannot be {reprlib.repr(value)}. Load an earlier one."
    )


def changed(what: str, name: str) -> StateError:
    """Return the error for a state that does not fit the source of this name, if it has one."""
    if not name:
        return StateError(f"{what}. Build the dataset as it was, or start without the state.")
    return StateError(
        f"In the source {name!r}: {what[0].lower()}{what[1:]}. Build it as it was, or give it a "
        "new name to start it from its beginning."
    )
