"""Keeping a torch loader's state in step with the Lightning fit loop that trains on it."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from aioloader._base.errors import StateError
from aioloader._data.iterables import is_stateful
from aioloader._lightning import callers
from aioloader._lightning.fit_loop import (
    FollowedPass,
    failing,
    is_in_mid_epoch,
    set_up_again_on_resume,
    unloaded_state,
)
from aioloader.torch._checkpointer import Checkpointer
from aioloader.torch._rng_state import RngState
from aioloader.torch._state import SavedState


class LightningLink:
    """Begins a loader's passes and answers for its state. Without Lightning it adds nothing."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._pass: FollowedPass[SavedState] | None = None

    def iterate(self, loader: DataLoader[Any], begin: Callable[[Any], Iterator[Any]]) -> Any:
        """Return ``begin(loader)``, wrapped if it feeds a fit loop."""
        if (place := callers.training_on(loader)) is None:
            self._pass = None
            return begin(loader)
        fit_loop, checkpointer = place[0], self._checkpointer
        if not callers.is_fetching(fit_loop):  # The state must go on following the fit loop's pass.
            return begin(copy.copy(loader))
        try:
            callers.refuse_old_version()
            set_up_again_on_resume(fit_loop.trainer, self._forget)
            self._position(loader, fit_loop)
            batches = begin(loader)
        except Exception as error:
            return failing(error)
        self._pass = FollowedPass(fit_loop)
        return self._pass.follow(batches, lambda: checkpointer.save(loader))

    def state(self, loader: DataLoader[Any]) -> SavedState:
        """Return the state after the batches delivered or, under Lightning, trained on."""
        followed, checkpointer = self._pass, self._checkpointer
        if followed is None or followed.fit_loop is None or checkpointer.pending() is not None:
            return checkpointer.save(loader)
        if followed.is_over:
            return checkpointer.save(loader, ends_epoch=True)
        return followed.untrained() or checkpointer.save(loader)

    def _forget(self) -> None:
        self._pass = None
        self._checkpointer.forget()

    def _position(self, loader: DataLoader[Any], fit_loop: Any) -> None:
        """Load the state that the coming pass is to start from, where Lightning has not."""
        checkpointer = self._checkpointer
        if checkpointer.is_new:
            self._catch_up(loader, fit_loop)
        elif self._pass and self._pass.is_unused and checkpointer.pending() is None:
            checkpointer.go_on_from(loader, self._pass.before[0])  # Lightning drops that batch.
        saved = checkpointer.pending()
        if saved and saved.position is None and saved.base_seed is not None:
            # Lightning sets the sampler's epoch only after workers have drawn from it.
            RngState(loader).write({"epoch": saved.rng.get("epoch", 0) + 1})

    def _catch_up(self, loader: DataLoader[Any], fit_loop: Any) -> None:
        if is_in_mid_epoch(fit_loop) and not isinstance(loader.dataset, IterableDataset):
            raise StateError(
                "The checkpoint was saved in mid-epoch without this loader's state, so samples "
                "would be repeated or lost. Resume from an epoch's end."
            )
        if fit_loop.trainer.reload_dataloaders_every_n_epochs:
            return  # The next epoch would have had a new loader anyway.
        saved = unloaded_state(loader, fit_loop, is_needed=is_stateful(loader.dataset))
        if saved is not None and "base_seed" in saved:
            self._checkpointer.load(loader, saved, ends_epoch=True)
