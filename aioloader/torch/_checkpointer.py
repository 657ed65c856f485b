"""Opening each epoch with torch's draws, or from a saved state."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from aioloader.torch._epoch import Epoch
from aioloader.torch._fetcher import Snapshot, Snapshots, after_epoch, snapshot_of
from aioloader.torch._rng_state import RngState, only_global
from aioloader.torch._samplers import load_sampler_state, sampler_state
from aioloader.torch._state import SavedState, copies_of, current_rank, shape_of

Loader = DataLoader[Any]
StartWorkers = Callable[[int], None]
"""Is called with the base seed, at the moment when torch would start its workers."""


class Checkpointer:
    """Opens a loader's passes, and saves the position of the latest one.

    A loaded state stays pending until a pass delivers a batch or ends, because trainers call
    ``iter()`` as a probe. A loader owns one checkpointer, and calls it on the consumer's thread.
    """

    def __init__(self) -> None:
        self._epoch: Epoch | None = None
        self._snapshots: Snapshots | None = None
        self._seed: int | None = None
        self._loaded: SavedState | None = None
        self._globals_restored = False
        """Whether the user had also put the global generators back, by the time of loading."""

    def open(
        self, loader: Loader, start: StartWorkers | None, seed: int | None = None
    ) -> tuple[Epoch, Snapshots]:
        """Begin a pass. ``seed`` is the base seed of workers that are already running."""
        rng, saved = RngState(loader), self._pending()
        snapshots = Snapshots([None] * copies_of(loader))
        if saved is None:
            epoch = self._open_next(loader, rng, start, seed)
            if self._snapshots is not None and (seed is not None or start is None):
                snapshots = self._snapshots.for_next_epoch()
        elif rest := self._resume(loader, rng, saved, start):
            epoch = rest
            if saved.snapshots:
                snapshots = Snapshots(saved.snapshots, saved.next_worker)
        else:
            epoch = self._roll_over(loader, rng, saved, start, seed)
            if saved.snapshots and (saved.position is None or _keeps_its_copies(loader)):
                snapshots = Snapshots(saved.snapshots)
        self._epoch, self._snapshots = epoch, snapshots
        return epoch, snapshots

    def save(self, loader: Loader) -> dict[str, Any]:
        if (pending := self._pending()) is not None:
            return pending.to_dict()
        epoch = self._epoch
        position = None if epoch is None or epoch.done else epoch.save()
        return SavedState(
            current_rank(),
            shape_of(loader),
            self._seed,
            RngState(loader).read(),
            None if position else sampler_state(loader._index_sampler),
            position,
            self._dataset_snapshots(loader, in_epoch=position is not None),
            self._snapshots.next_worker if position and self._snapshots else 0,
        ).to_dict()

    def load(self, loader: Loader, state: Mapping[str, Any]) -> None:
        rng = RngState(loader)
        saved = SavedState.from_dict(state, rng)
        saved.fit(loader)
        self._epoch, self._snapshots, self._loaded = None, None, saved
        self._globals_restored = only_global(rng.read()) == only_global(saved.rng)

    def _pending(self) -> SavedState | None:
        epoch = self._epoch
        if epoch is not None and (epoch.delivered or epoch.done):
            self._loaded = None
        return self._loaded

    def _dataset_snapshots(self, loader: Loader, *, in_epoch: bool) -> list[Snapshot | None]:
        if self._snapshots is None:
            snapshots = [] if loader.num_workers else [snapshot_of(loader.dataset)]
        elif in_epoch:
            snapshots = self._snapshots.current()
        else:
            snapshots = after_epoch(self._snapshots.current()) if _keeps_its_copies(loader) else []
        if error := next((one.error for one in snapshots if one and one.error), None):
            warnings.warn(
                f"The dataset's own state is not saved, because its state_dict() raised {error}",
                stacklevel=4,
            )
            return []
        return snapshots if any(snapshots) else []

    def _open_next(
        self, loader: Loader, rng: RngState, start: StartWorkers | None, seed: int | None
    ) -> Epoch:
        sampler = loader._index_sampler
        if seed is None:
            epoch = Epoch(sampler, rng)
            seed = self._seed = _draw_seed(loader)
            if start is None:
                return epoch
            start(seed)  # With workers, torch throws its first iterator away.
        self._seed = seed
        return Epoch(sampler, rng)

    def _roll_over(
        self,
        loader: Loader,
        rng: RngState,
        saved: SavedState,
        start: StartWorkers | None,
        seed: int | None,
    ) -> Epoch:
        """Open the epoch after the saved one, as the loader that saved it would have."""
        if seed is None and start and loader.persistent_workers and saved.rank == current_rank():
            seed = saved.base_seed
            if seed is not None:
                start(seed)
        theirs = only_global(rng.read())
        borrows = not (self._globals_restored or theirs == only_global(saved.rng))
        if borrows:
            rng.write(only_global(saved.rng))
        epoch = self._open_next(loader, rng, start, seed)
        if saved.sampler_state is not None and not epoch.peek():  # It was put back at its end.
            epoch = Epoch(loader._index_sampler, rng)
        if borrows:
            epoch.peek()
            rng.write(theirs)
        return epoch

    def _resume(
        self, loader: Loader, rng: RngState, saved: SavedState, start: StartWorkers | None
    ) -> Epoch | None:
        """Return the rest of the saved epoch, or ``None`` if the next one is due."""
        # The global generators are the script's, so they are only borrowed.
        theirs = rng.read()
        try:
            epoch = self._rest_of_epoch(loader, rng, saved, start, theirs.get("epoch", 0))
        finally:
            rng.write(only_global(theirs))
        if epoch is None:
            rng.write({"epoch": theirs.get("epoch")})
        return epoch

    def _rest_of_epoch(
        self,
        loader: Loader,
        rng: RngState,
        saved: SavedState,
        start: StartWorkers | None,
        chosen_epoch: int,
    ) -> Epoch | None:
        position, same_rank = saved.position, saved.rank == current_rank()
        if position is None or chosen_epoch > saved.rng.get("epoch", 0):
            rng.write(saved.rng)
            load_sampler_state(loader._index_sampler, saved.sampler_state)
            return None
        # A trainer loads one rank's state on all of them, and their workers' seeds may differ.
        seed = saved.base_seed if same_rank and saved.base_seed is not None else _draw_seed(loader)
        rng.write(position.at_iter)
        epoch = Epoch(loader._index_sampler, rng)
        if not isinstance(loader.dataset, IterableDataset):  # Its snapshots hold its position.
            epoch.skip_to(position, verify=same_rank)
        if not epoch.peek():
            return None
        self._seed = seed
        if start is not None:
            start(seed)
        return epoch


def _keeps_its_copies(loader: Loader) -> bool:
    """Tell whether the next epoch reads the same copies of the dataset as the last one did."""
    return loader.persistent_workers or not loader.num_workers


def _draw_seed(loader: Loader) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
