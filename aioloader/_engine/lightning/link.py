"""Keeping a loader's epoch and state in step with the fit loop that trains on it."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from aioloader._base.errors import StateError
from aioloader._engine.epochs import EpochTracker
from aioloader._engine.lightning.checkpoints import is_in_mid_epoch, unloaded_state
from aioloader._engine.lightning.estimate import has_length
from aioloader._engine.lightning.progress import FollowedPass
from aioloader._engine.settings import Settings, whole_number
from aioloader._order import Shuffle, State

_latest: "weakref.WeakKeyDictionary[Any, dict[int, TrainerLink]]" = weakref.WeakKeyDictionary()
"""The links of each fit loop's training loaders by position, for reloaded ones to go on from."""

_TO_START_ANEW = (
    "To start the data from its beginning, call loader.load_state_dict(loader.state_dict()) "
    "before Lightning gets the loader."
)


class TrainerLink:
    """What trainers see as a loader's sampler. It also follows the fit loop that uses the loader.

    A loader owns one, and calls it on the consumer's thread.
    """

    def __init__(self, epochs: EpochTracker, settings: Settings) -> None:
        self.batch_size = settings.batch_size
        self.epochs, self._settings = epochs, settings
        self.trainer: weakref.ref[Any] | None = None
        """The trainer whose ranks the loader has taken."""
        self._pass: FollowedPass[State] | None = None
        self._set_aside: tuple[Any, Any] | None = None
        """The dataset and a checkpoint's own state for it, while a reload may yet replace it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerLink, (self.epochs, self._settings)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the loader's own ``set_epoch`` does."""
        from_lightning = sys._getframe(1).f_code.co_name == "_set_sampler_epoch"
        if not (from_lightning and self._pass):
            self.epochs.set_epoch(whole_number("epoch", epoch, 0))

    def state(self) -> State:
        """Return the state after the batches delivered or, under Lightning, trained on."""
        followed = self._pass
        if followed is None or followed.fit_loop is None or not self.epochs.has_pass:
            return self.epochs.state()
        if followed.is_over and not (_is_mix(followed) or self.epochs.state().done):
            return self.epochs.next_state()
        return followed.untrained() or self.epochs.state()

    def follow(
        self, loader: Any, batches: Iterator[Any], fit_loop: Any, index: int
    ) -> Iterator[Any]:
        """Return the iterator of a pass that feeds a fit loop, as its training loader ``index``."""
        self.take_back_unused()
        if (saved := self._state_kept_for(loader.dataset)) is not None:
            epoch = self.epochs.next_start().epoch
            loader.load_state_dict(saved)
            self.epochs.set_epoch(epoch)
        self._set_aside = None
        if self.epochs.is_new:
            self._catch_up(loader, fit_loop, index)
        elif self._pass is None and is_in_mid_epoch(fit_loop):
            self._recount(loader, fit_loop)
        _latest.setdefault(fit_loop, {})[index] = self
        self._pass = FollowedPass(fit_loop)
        if not self._settings.in_order:  # It has no states in mid-epoch.
            return batches
        return self._pass.follow(batches, self.epochs.state)

    def unfollow(self) -> None:
        """Note that the next pass feeds no fit loop."""
        self._pass = None

    def forget(self, fit_loop: Any) -> None:
        """Leave nothing of this loader's pass for the fit loop's next loader to go on from."""
        self.take_back_unused()
        self.unfollow()
        _latest.pop(fit_loop, None)

    def take_back_unused(self) -> None:
        """Go back to before a batch that Lightning took ahead, now that it is dropping that."""
        followed = self._pass
        if followed is None or not self.epochs.has_pass:
            return
        if followed.is_unused or (followed.ahead and _is_mix(followed)):
            self.epochs.load(followed.before[-1])

    def _catch_up(self, loader: Any, fit_loop: Any, index: int) -> None:
        """Start a new loader after the one that it replaces, or after the checkpoint's."""
        reloads = fit_loop.trainer.reload_dataloaders_every_n_epochs
        if (replaced := _latest.get(fit_loop, {}).get(index)) is not None:
            if replaced._state_kept_for(loader.dataset) is not None:
                raise StateError(
                    "A new loader has the stream that Lightning read from before this reload, so "
                    "it cannot resume exactly. In train_dataloader, return the same loader each "
                    "time, or build the stream anew too."
                )
            saved = replaced.state().to_dict()
        else:
            is_needed = not reloads and _outlasts_its_epoch(self.epochs.next_state())
            saved = unloaded_state(loader, fit_loop, is_needed=is_needed)
        if saved is None or "order" not in saved:  # Any checkpoint is of another kind of loader.
            if is_in_mid_epoch(fit_loop):
                raise StateError(
                    "The checkpoint was saved in mid-epoch without this loader's state, so "
                    "samples would be repeated or lost. Resume from an epoch's end. "
                    + _TO_START_ANEW
                )
            self.epochs.set_epoch(fit_loop.epoch_progress.current.processed)
            return
        state = State.from_dict(saved)
        if replaced or reloads:
            goes_on = state.order == self.epochs.next_state().order == "mix"
        else:
            goes_on = _outlasts_its_epoch(state)
        if goes_on:
            try:
                loader.load_state_dict(saved)
            except StateError as error:
                error.add_note(_TO_START_ANEW)
                raise
        elif reloads and not replaced and _outlasts_its_epoch(state):
            self._set_aside = loader.dataset, saved
        self.epochs.set_epoch(state.epoch + bool(state.position or state.done))

    def _state_kept_for(self, dataset: Any) -> Any:
        """Return the checkpoint's state, if a reload has brought the same dataset back.

        After a resume from an epoch's end, Lightning takes a batch and then reloads. Only that
        shows whether the script builds its data anew for each epoch or keeps it.
        """
        if self._set_aside is None or self._pass is None or not self._pass.is_unused:
            return None
        kept, saved = self._set_aside
        return saved if kept is dataset else None

    def _recount(self, loader: Any, fit_loop: Any) -> None:
        """Count the steps that the epoch has taken anew, as if all had this run's global batch.

        Lightning ends an epoch when its count reaches the loader's length. After a resume with
        a larger global batch, that would be before the end of the data.
        """
        combined = fit_loop._combined_loader
        if not has_length(loader) or combined.limits != [len(loader)]:
            return
        state, size = self.epochs.next_state(), self._settings.rows * self._settings.world_size
        if state.done or not state.position or state.fingerprint == "batches":
            return
        taken = state.position // size
        if state.rows is not None and state.order in [mode.value for mode in Shuffle]:
            whole, rest = divmod(state.rows - state.position, size)
            taken = len(loader) - whole - (rest > 0 and not self._settings.drop_last)
        steps = fit_loop.epoch_loop.batch_progress.current
        steps.increment_by(taken - steps.processed)


def _outlasts_its_epoch(state: State) -> bool:
    """Tell whether a state is a mix's, or holds a stream's or a sampler's own."""
    has_own_state = state.order in ("stream", "sampler") and "state" in (state.source or {})
    return has_own_state or state.order == "mix"


def _is_mix(followed: FollowedPass[State]) -> bool:
    return bool(followed.before) and followed.before[-1].order == "mix"
