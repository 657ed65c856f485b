"""The stored form of a torch loader's state, and the checks that one fits a loader."""

import copy
import json
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from torch.utils.data import DataLoader, IterableDataset

from aioloader._base.errors import StateError
from aioloader._engine.ranks import check_same_rank, job_rank, process_group, takes_any_ranks_state
from aioloader._order.stored_states import survives_json
from aioloader.torch._epoch import EpochPosition
from aioloader.torch._fetcher import Snapshot, after_epoch
from aioloader.torch._rng_state import RngState
from aioloader.torch._samplers import SamplerState, length_of

VERSION = 3
"""Version 2 added the states of the dataset and of a sampler's iterator. Version 3 keeps all that
varies in one value, under "place": ``torch.distributed.checkpoint`` loads only the keys that a
fresh state has, and may take each from another rank."""
_IN_ONE_VALUE = ("bookmark", "place", "snapshots", "next_worker", "reuses", "ranks")

_ADVICE = "Build the loader as it was when the state was saved, or start without the state."


class SavedState(msgspec.Struct, forbid_unknown_fields=True):
    """What ``state_dict()`` returns. The stored names of its fields are part of the format."""

    rank: int
    shape: dict[str, Any]
    """What must be the same for a position to mean the same."""
    base_seed: int | None
    rng: dict[str, Any] = msgspec.field(name="inputs")
    """The values of the ``RngState`` when the state was saved."""
    sampler_state: SamplerState | None = msgspec.field(name="bookmark")
    """The sampler's own state, between epochs."""
    position: EpochPosition | None = msgspec.field(name="place")
    """The position in mid-epoch, or ``None`` between epochs."""
    snapshots: list[Snapshot | None] = []
    """One for each worker's copy of a dataset that saves its own state. Otherwise it is empty."""
    next_worker: int = 0
    """The worker whose copy of an ``IterableDataset`` gives the next batch."""
    reuses: int = 0
    """How many earlier passes had the same base seed, as those of persistent workers do."""
    ranks: int | None = None
    """How many ranks the job had. States before version 3 do not say."""

    @property
    def failure(self) -> str | None:
        """What the dataset's ``state_dict()`` raised, if it did."""
        return next((one.error for one in self.snapshots if one and one.error), None)

    def is_one_ranks(self, loader: DataLoader[Any]) -> bool:
        """Tell whether the state may hold only for the rank that saved it."""
        samplers = self.position.sampler_state if self.position else self.sampler_state
        return bool(
            self.snapshots or (samplers and not takes_any_ranks_state(loader._index_sampler))
        )

    def end_epoch(self, loader: DataLoader[Any]) -> None:
        """Leave out the rest of the epoch, as a loop does that breaks and iterates again."""
        if self.position is not None:
            self.sampler_state = self.position.sampler_state
            self.snapshots = after_epoch(self.snapshots) if keeps_its_copies(loader) else []
            self.position, self.next_worker = None, 0

    def to_dict(self) -> dict[str, Any]:
        """Return plain containers, which are JSON if the user's own states are."""
        values = _fields(self)
        values["place"] = self.position and _fields(self.position)
        values["snapshots"] = [one and _fields(one) for one in self.snapshots]
        place = {"rank": self.rank} | {name: values.pop(name) for name in _IN_ONE_VALUE}
        # Nothing looks for keys inside a text or a tuple.
        packed = json.dumps(place) if survives_json(place) else (place,)
        return copy.deepcopy({"version": VERSION, **values, "bookmark": None, "place": packed})

    @classmethod
    def from_dict(cls, state: Any, rng: RngState) -> Self:
        """Rebuild a state, or raise ``StateError`` if ``to_dict`` cannot have made this."""
        if not isinstance(state, Mapping) or not {"version", "base_seed"} <= state.keys():
            raise StateError(
                f"{reprlib.repr(state)} is not this loader's state. "
                "Pass what an aioloader.torch.DataLoader's state_dict() returned."
            )
        values = dict(state)
        version = values.pop("version")
        if version == 2 and "snapshots" not in values:
            raise StateError(
                "The state has version 2, but torch.distributed.checkpoint has left out some of "
                "its keys. Convert the checkpoint with dcp_to_torch_save, and pass the loader's "
                "part of that to load_state_dict."
            )
        if version not in (1, 2, VERSION):
            raise StateError(
                f"The state has version {reprlib.repr(version)}, in a form that this aioloader "
                "does not read. Load it with the aioloader that saved it."
            )
        before = rng.read()
        try:
            saved = msgspec.convert(copy.deepcopy(_unpacked(values, version)), cls)
            at = saved.position
            batches = [at.position, *at.beyond] if at else []
            if min(saved.base_seed or 0, saved.reuses, *batches) < 0:
                raise ValueError("it has a negative number")
            for generators in [saved.rng, *([at.at_iter, at.at_first] if at else [])]:
                rng.write(generators)
        except (msgspec.ValidationError, TypeError, ValueError, RuntimeError, IndexError) as error:
            raise StateError(f"The state is damaged: {error}. Load an earlier one.") from None
        finally:
            rng.write(before)
        return saved

    def fit(self, loader: DataLoader[Any]) -> None:
        """Raise ``StateError`` unless the loader can go on from here with each sample once."""
        if self.failure:
            raise StateError(
                f"The state lacks the dataset's own, since its state_dict() raised {self.failure}. "
                "Load an earlier state, or start without one."
            )
        shape, streams = shape_of(loader), isinstance(loader.dataset, IterableDataset)
        if self.position is not None and self.shape != shape:
            if self.position.position != self.shape.get("batches"):
                raise _mismatch(self.shape, shape)
            self.end_epoch(loader)
        if self.snapshots and len(self.snapshots) != copies_of(loader):
            saved = len(self.snapshots) if len(self.snapshots) > 1 else "0 or 1"
            raise StateError(
                f"The state holds the dataset's own state for each worker of num_workers={saved}, "
                f"but this loader has num_workers={loader.num_workers}. {_ADVICE}"
            )
        if self.is_one_ranks(loader):
            owner = "the dataset" if self.snapshots else "the sampler"
            check_same_rank(owner, self.rank, self.ranks)
        at = self.position
        if streams and not self.snapshots and at is not None and (at.position or at.beyond):
            raise StateError(
                "The state was saved in the middle of an IterableDataset that has no state of its "
                "own, so its samples would come again. Give it or its iterator state_dict() and "
                "load_state_dict(), or use aioloader.DataLoader, which reads up to the position "
                "again. To start the stream anew, start without the state."
            )


def keeps_its_copies(loader: DataLoader[Any]) -> bool:
    """Tell whether the next epoch reads the same copies of the dataset as the last one did."""
    return loader.persistent_workers or not loader.num_workers


def copies_of(loader: DataLoader[Any]) -> int:
    """Return how many copies of the dataset a loader reads from."""
    return max(1, loader.num_workers)


def shape_of(loader: DataLoader[Any]) -> dict[str, Any]:
    if isinstance(loader.dataset, IterableDataset):
        return {"sampler": None}
    return {
        "samples": length_of(loader.dataset),
        "batch_size": loader.batch_size,
        "batches": length_of(loader._index_sampler),
        "sampler": type(loader.sampler).__name__,
        "generator": loader.generator is not None,
    }


def _fields(struct: msgspec.Struct) -> dict[str, Any]:
    return {one.encode_name: getattr(struct, one.name) for one in msgspec.structs.fields(struct)}


def _mismatch(saved: dict[str, Any], ours: dict[str, Any]) -> StateError:
    name = next(one for one in [*ours, *saved] if ours.get(one) != saved.get(one))
    return StateError(
        f"The state was saved in mid-epoch with {name}={saved.get(name)}, but this loader has "
        f"{name}={ours.get(name)}. {_ADVICE}"
    )


def _unpacked(values: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the stored values of any version under the stored names of ``SavedState``."""
    if version < 3:  # These knew no rank but that of torch.distributed.
        is_unknown = values.get("rank") == 0 and process_group() is None
        return {**values, "rank": job_rank()} if is_unknown else values
    packed: Any = values.get("place")
    (place,) = [json.loads(packed)] if isinstance(packed, str) else packed
    # A state whose values came from several ranks is not wholly this rank's.
    if values.get("rank") != job_rank():
        place = {**place, "rank": values.get("rank")}
    return {**values, **place}
