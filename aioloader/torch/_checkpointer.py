"""Opening each epoch with torch's draws, or from a saved state."""

import copy
import reprlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from aioloader._base.errors import StateError
from aioloader.torch._epoch import Epoch, EpochPosition, bookmark_of, turn_to
from aioloader.torch._rng_state import RngState, only_global
from aioloader.torch._samplers import length_of

VERSION = 1

Loader = DataLoader[Any]
StartWorkers = Callable[[int], None]
"""Is given the base seed, at the moment when torch would start its workers."""


class Saved(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    rank: int
    shape: dict[str, Any]
    """What must be the same for a position to mean the same."""
    base_seed: int | None
    inputs: dict[str, Any]
    """When the state was saved."""
    bookmark: dict[str, Any] | None
    """Between epochs, the sampler's own ``state_dict()``."""
    place: EpochPosition | None
    """``None`` between epochs."""


class Checkpointer:
    """Follows a loader's latest pass. A loaded state waits in it until a batch is delivered.

    That is because trainers call ``iter()`` as a probe.
    """

    def __init__(self) -> None:
        self._epoch: Epoch | None = None
        self._seed: int | None = None
        self._loaded: Saved | None = None
        self._in_step = False
        """Whether the user had also put the global generators back, by the time of loading."""

    def open(self, loader: Loader, start: StartWorkers | None, seed: int | None = None) -> Epoch:
        """Begin a pass. ``seed`` is that of workers which are already running."""
        inputs, saved = RngState(loader), self._pending()
        if saved is None:
            self._epoch = self._open_next(loader, inputs, start, seed)
            return self._epoch
        # The global generators are the script's, so they are only borrowed.
        theirs = inputs.read()
        try:
            epoch = self._resume(loader, inputs, saved, start, theirs.get("epoch"))
        finally:
            inputs.write(only_global(theirs))
        if epoch is None:
            inputs.write({"epoch": theirs.get("epoch")})
            epoch = self._roll_over(loader, inputs, saved, start, seed)
        self._epoch = epoch
        return epoch

    def save(self, loader: Loader) -> dict[str, Any]:
        saved, epoch = self._pending(), self._epoch
        if saved is None:
            place = None if epoch is None or epoch.done else epoch.place()
            bookmark = None if place else bookmark_of(loader._index_sampler)
            inputs = RngState(loader).read()
            saved = Saved(VERSION, _rank(), _shape(loader), self._seed, inputs, bookmark, place)
        place_fields = saved.place and msgspec.structs.asdict(saved.place)
        return copy.deepcopy({**msgspec.structs.asdict(saved), "place": place_fields})

    def load(self, loader: Loader, state: Mapping[str, Any]) -> None:
        inputs = RngState(loader)
        saved = _parse(state, inputs)
        if saved.place is not None:
            _fit(saved, saved.place, loader)
        self._epoch, self._loaded = None, saved
        self._in_step = only_global(inputs.read()) == only_global(saved.inputs)

    def _pending(self) -> Saved | None:
        if self._epoch is not None and self._epoch.delivered:
            self._loaded = None
        return self._loaded

    def _open_next(
        self, loader: Loader, inputs: RngState, start: StartWorkers | None, seed: int | None
    ) -> Epoch:
        sampler = loader._index_sampler
        if seed is None:
            epoch = Epoch(sampler, inputs)
            seed = self._seed = _draw_seed(loader)
            if start is None:
                return epoch
            start(seed)  # With workers, torch throws its first iterator away.
        self._seed = seed
        return Epoch(sampler, inputs)

    def _roll_over(
        self,
        loader: Loader,
        inputs: RngState,
        saved: Saved,
        start: StartWorkers | None,
        seed: int | None,
    ) -> Epoch:
        """Open the epoch after the saved one, as the loader that saved it would have."""
        if seed is None and start and loader.persistent_workers and saved.rank == _rank():
            seed = saved.base_seed
            if seed is not None:
                start(seed)
        theirs = only_global(inputs.read())
        borrows = not (self._in_step or theirs == only_global(saved.inputs))
        if borrows:
            inputs.write(only_global(saved.inputs))
        epoch = self._open_next(loader, inputs, start, seed)
        if saved.bookmark is not None and not epoch.peek():  # It was told that it is at its end.
            epoch = Epoch(loader._index_sampler, inputs)
        if borrows:
            epoch.peek()
            inputs.write(theirs)
        return epoch

    def _resume(
        self,
        loader: Loader,
        inputs: RngState,
        saved: Saved,
        start: StartWorkers | None,
        chosen_epoch: int | None,
    ) -> Epoch | None:
        """Return the rest of the saved epoch, or ``None`` if the next one is due."""
        place, same_rank = saved.place, saved.rank == _rank()
        if place is None or (chosen_epoch or 0) > saved.inputs.get("epoch", 0):
            inputs.write(saved.inputs)
            turn_to(loader._index_sampler, saved.bookmark)
            return None
        # A trainer loads one rank's state on all of them, and their workers' seeds may differ.
        seed = saved.base_seed if same_rank and saved.base_seed is not None else _draw_seed(loader)
        inputs.write(place.at_iter)
        epoch = Epoch(loader._index_sampler, inputs)
        epoch.skip_to(place, verify=same_rank)
        if not epoch.peek():
            return None
        self._seed = seed
        if start is not None:
            start(seed)
        return epoch


def _draw_seed(loader: Loader) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


def _rank() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else 0


def _shape(loader: Loader) -> dict[str, Any]:
    if isinstance(loader.dataset, IterableDataset):
        return {"sampler": None}
    return {
        "samples": length_of(loader.dataset),
        "batch_size": loader.batch_size,
        "batches": length_of(loader._index_sampler),
        "sampler": type(loader.sampler).__name__,
        "generator": loader.generator is not None,
    }


def _parse(state: Any, inputs: RngState) -> Saved:
    if not isinstance(state, Mapping) or not {"version", "base_seed"} <= state.keys():
        raise StateError(
            f"{reprlib.repr(state)} is not this loader's state. "
            "Pass what an aioloader.torch.DataLoader's state_dict() returned."
        )
    if state["version"] != VERSION:
        raise StateError(
            f"The state has version {reprlib.repr(state['version'])}, and this aioloader reads "
            f"version {VERSION}. Load it with the aioloader that saved it."
        )
    before = inputs.read()
    try:
        saved = msgspec.convert(dict(state), Saved)
        place = saved.place
        if min(saved.base_seed or 0, *([place.position, *place.beyond] if place else [0])) < 0:
            raise ValueError("it has a negative number")
        for values in [saved.inputs, *([place.at_iter, place.at_first] if place else [])]:
            inputs.write(values)
    except (msgspec.ValidationError, TypeError, ValueError, RuntimeError, IndexError) as error:
        raise StateError(f"The state is damaged: {error}. Load an earlier one.") from None
    finally:
        inputs.write(before)
    return saved


def _fit(saved: Saved, place: EpochPosition, loader: Loader) -> None:
    """Refuse a position that means something else here, and drop one that cannot be used."""
    shape = _shape(loader)
    if saved.shape == shape and isinstance(loader.dataset, IterableDataset):
        saved.place = None
        warnings.warn(
            "An IterableDataset cannot resume in mid-epoch, so its epoch starts again.",
            stacklevel=4,
        )
    elif saved.shape != shape and place.position == saved.shape.get("batches"):
        saved.place = None
    elif saved.shape != shape:
        name = next(one for one in [*shape, *saved.shape] if shape.get(one) != saved.shape.get(one))
        raise StateError(
            f"The state was saved in mid-epoch with {name}={saved.shape.get(name)}, but this "
            f"loader has {name}={shape.get(name)}. Build the loader as it was when the state was "
            "saved, or start without the state."
        )
