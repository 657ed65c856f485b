"""The stored form of a torch loader's state, and the checks that one fits a loader."""

import copy
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any, Self

import msgspec
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from aioloader._base.errors import StateError
from aioloader.torch._epoch import EpochPosition
from aioloader.torch._fetcher import Snapshot
from aioloader.torch._rng_state import RngState
from aioloader.torch._samplers import SamplerState, length_of

VERSION = 2
"""Version 2 adds the states of the dataset and of a sampler's iterator. Without them, it is 1."""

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

    def to_dict(self) -> dict[str, Any]:
        """Return plain containers, which are JSON if the user's own states are."""
        values = _fields(self)
        values["place"] = self.position and _fields(self.position)
        values["snapshots"] = [one and _fields(one) for one in self.snapshots]
        sampler_state = self.position.sampler_state if self.position else None
        if self.snapshots or "iterator" in (sampler_state or ()):
            return copy.deepcopy({"version": VERSION, **values})
        del values["snapshots"], values["next_worker"]
        return copy.deepcopy({"version": 1, **values})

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
        if version != 1 and (version != VERSION or "snapshots" not in values):
            raise StateError(
                f"The state has version {reprlib.repr(version)}, in a form that this aioloader "
                "does not read. Load it with the aioloader that saved it."
            )
        before = rng.read()
        try:
            saved = msgspec.convert(copy.deepcopy(values), cls)
            at = saved.position
            if min(saved.base_seed or 0, *([at.position, *at.beyond] if at else [0])) < 0:
                raise ValueError("it has a negative number")
            for generators in [saved.rng, *([at.at_iter, at.at_first] if at else [])]:
                rng.write(generators)
        except (msgspec.ValidationError, TypeError, ValueError, RuntimeError, IndexError) as error:
            raise StateError(f"The state is damaged: {error}. Load an earlier one.") from None
        finally:
            rng.write(before)
        return saved

    def fit(self, loader: DataLoader[Any]) -> None:
        """Refuse a state that means something else here, and drop parts that cannot be used."""
        shape, streams = shape_of(loader), isinstance(loader.dataset, IterableDataset)
        if self.position is not None and self.shape != shape:
            if self.position.position != self.shape.get("batches"):
                raise _mismatch(self.shape, shape)
            self.position = None
        if self.snapshots and len(self.snapshots) != copies_of(loader):
            if self.position is not None and streams:
                saved = {"num_workers": len(self.snapshots)}
                raise _mismatch(saved, {"num_workers": loader.num_workers})
            _warn(
                f"The dataset's own state is not restored: it was saved for {len(self.snapshots)} "
                f"worker(s), and this loader has num_workers={loader.num_workers}."
            )
            self.snapshots = []
        if self.snapshots and self.rank != current_rank():
            _warn(
                f"Rank {current_rank()} is given the dataset's own state from rank {self.rank}. "
                "Unless that state is the same on all ranks, save and load one for each rank."
            )
        if self.position is not None and streams and not self.snapshots:
            self.position = None
            _warn(
                "The state has no position in the IterableDataset, so its epoch starts again. To "
                "resume in mid-epoch, give it or its iterator state_dict() and load_state_dict()."
            )


def current_rank() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else 0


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


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
