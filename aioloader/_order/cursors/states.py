"""What a checkpoint holds for each kind of cursor. It is part of the state's format."""

from typing import Annotated, Any, TypeAlias

import msgspec

from aioloader._base.errors import StateError

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class _Saved(msgspec.Struct, frozen=True, tag_field="kind", omit_defaults=True):
    """A state whose JSON names its class under ``kind``."""


class SourceState(_Saved, frozen=True, tag="source"):
    """A place in one source's order. The fields mean what they do in ``State``."""

    order: str
    rows: Count
    fingerprint: str
    epoch: Count
    position: Count
    window: Count | None = None
    stored: str | None = None
    identity: str | None = None


Document: TypeAlias = tuple[str, Count, Count, Count, Count]
"""A source's name and epoch, a sample's key and length, and how many of its tokens are used up."""


class SplitState(_Saved, frozen=True, tag="split"):
    """A place among rows that are cut from joined samples."""

    length: Count
    documents: "SourceState | MixState"
    row: Count = 0
    begun: tuple[Document, ...] = ()
    """Samples that ``documents`` has passed, and that still have tokens to give."""
    finished: tuple[Document, ...] = ()
    """The last few samples before those, whose lengths show whether the maps have changed."""


class GroupState(_Saved, frozen=True, tag="groups"):
    """A place among rows or buckets of whole samples, which are formed a group at a time."""

    length: Count
    documents: "SourceState | MixState"
    """The start of the group."""
    row: Count = 0
    taken: Count = 0
    """How many rows of the group are delivered."""
    lengths: str = ""
    """A digest of the lengths in the group."""


class MixState(_Saved, frozen=True, tag="mix"):
    """A place in a mix."""

    weights: dict[str, float]
    """The share of each source that has one."""
    counts: dict[str, Count]
    """The rows that each source has given since the weights last changed."""
    sources: "dict[str, SourceState | SplitState | GroupState | MixState]"
    """The places of all sources, those that a mix no longer has included."""

    @property
    def epoch(self) -> int:
        """Always 0, since a mix is one endless epoch."""
        return 0


CursorState: TypeAlias = SourceState | SplitState | GroupState | MixState
DocumentsState: TypeAlias = SourceState | MixState
"""The state of the samples under a pack or a ``BucketSampler``."""


def to_plain(state: CursorState) -> Any:
    """Return a state as it would come back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(state))


def from_plain(saved: Any) -> CursorState:
    """Return the state that ``to_plain`` was given, or raise ``StateError``."""
    try:
        state: CursorState = msgspec.convert(saved, CursorState)
    except msgspec.ValidationError as error:
        raise StateError(f"The state is damaged: {error}. Load an earlier one.") from None
    return state


def changed(what: str, name: str) -> StateError:
    """Return the error for a state that does not fit the source of this name, if it has one."""
    if not name:
        return StateError(f"{what}. Build the dataset as it was, or start without the state.")
    return StateError(
        f"In the source {name!r}: {what[0].lower()}{what[1:]}. Build it as it was, or give it a "
        "new name to start it from its beginning."
    )
