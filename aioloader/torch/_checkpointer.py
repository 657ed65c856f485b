"""Opening each epoch with torch's draws, or from a saved state."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader, IterableDataset

from aioloader._engine.ranks import job_rank, job_size
from aioloader.torch._epoch import Epoch
from aioloader.torch._fetcher import Snapshot, Snapshots, after_epoch, snapshot_of
from aioloader.torch._rng_state import RngState, only_global
from aioloader.torch._samplers import load_sampler_state, sampler_state
from aioloader.torch._state import SavedState, copies_of, keeps_its_copies, shape_of

Loader = DataLoader[Any]
StartWorkers = Callable[[int], None]
"""Is called with the base seed, at the moment when torch would start its workers."""


class Checkpointer:
    """Opens a loader's passes, and saves the position of the latest one.

    A loaded state stays pending until a pass delivers a batch or ends, because trainers call
    ``iter()`` as a probe. A loader owns one checkpointer, and calls it on the consumer's thread.
    """

    def __init__(self) -> None:
        self.forget()

    @property
    def is_new(self) -> bool:
        """Whether no pass has begun, and no state is loaded."""
        return self._epoch is None and self._loaded is None

    def forget(self) -> None:
        """Become as new."""
        self._epoch: Epoch | None = None
        self._snapshots: Snapshots | None = None
        self.seed: int | None = None
        """The base seed of the latest pass."""
        self.reuses = 0
        """How many earlier passes had that seed. The two decide the draws of ``random_map``."""
        self._loaded: SavedState | None = None
        self._globals_restored = False
        """Whether the user had also put the global generators back, by the time of loading."""

    def open(
        self, loader: Loader, start: StartWorkers | None, seed: int | None = None
    ) -> tuple[Epoch, Snapshots]:
        """Begin a pass. ``seed`` is the base seed of workers that are already running."""
        rng, saved = RngState(loader), self.pending()
        snapshots = Snapshots([None] * copies_of(loader))
        if saved is not None:
            self.reuses = saved.reuses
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
            if saved.snapshots and (saved.position is None or keeps_its_copies(loader)):
                snapshots = Snapshots(saved.snapshots)
        self._epoch, self._snapshots = epoch, snapshots
        return epoch, snapshots

    def save(self, loader: Loader, *, ends_epoch: bool = False) -> SavedState:
        """Return the state now or, if the consumer ``ends_epoch`` here, that of its end."""
        if (pending := self.pending()) is not None:
            return pending
        epoch = self._epoch
        position = None if epoch is None or epoch.done or ends_epoch else epoch.save()
        return SavedState(
            job_rank(),
            shape_of(loader),
            self.seed,
            RngState(loader).read(),
            None if position else sampler_state(loader._index_sampler),
            position,
            self._dataset_snapshots(loader, in_epoch=position is not None),
            self._snapshots.next_worker if position and self._snapshots else 0,
            self.reuses,
            job_size(),
        )

    def load(self, loader: Loader, state: Mapping[str, Any], *, ends_epoch: bool = False) -> None:
        """Go on from a stored state or, with ``ends_epoch``, with the epoch after its own."""
        saved = SavedState.from_dict(state, RngState(loader))
        if ends_epoch:
            saved.end_epoch(loader)
        saved.fit(loader)
        self.go_on_from(loader, saved)

    def go_on_from(self, loader: Loader, saved: SavedState) -> None:
        self._epoch, self._snapshots, self._loaded = None, None, saved
        self._globals_restored = only_global(RngState(loader).read()) == only_global(saved.rng)

    def pending(self) -> SavedState | None:
        """Return the loaded state, until a pass has gone on from it."""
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
            snapshots = after_epoch(self._snapshots.current()) if keeps_its_copies(loader) else []
        if not any(snapshots):
            return []
        # The pass goes on adding to its own lists.
        return [one and msgspec.structs.replace(one, replay=one.replay[:]) for one in snapshots]

    def _open_next(
        self, loader: Loader, rng: RngState, start: StartWorkers | None, seed: int | None
    ) -> Epoch:
        sampler = loader._index_sampler
        self.reuses = 0 if seed is None else self.reuses + 1
        if seed is None:
            epoch = Epoch(sampler, rng)
            seed = self.seed = _draw_seed(loader)
            if start is None:
                return epoch
            start(seed)  # With workers, torch throws its first iterator away.
        self.seed = seed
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
        if seed is None and start and loader.persistent_workers and saved.rank == job_rank():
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
        position, same_rank = saved.position, saved.rank == job_rank()
        if position is None or chosen_epoch > saved.rng.get("epoch", 0):
            rng.write(saved.rng)
            load_sampler_state(loader._index_sampler, saved.sampler_state)
            return None
        # A trainer loads one rank's state on all of them, and their workers' seeds may differ.
        seed = saved.base_seed if same_rank and saved.base_seed is not None else _draw_seed(loader)
        rng.write(position.at_iter)
        epoch = Epoch(loader._index_sampler, rng)
        if isinstance(loader.dataset, IterableDataset):  # Its snapshots hold its position.
            epoch.count = epoch.position = position.position
        else:
            epoch.skip_to(position, verify=same_rank)
        if not epoch.peek():
            return None
        self.seed = seed
        if start is not None:
            start(seed)
        return epoch


def _draw_seed(loader: Loader) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
