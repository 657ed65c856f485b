"""Keeping a loader's ranks, epoch and state in step with the Lightning trainer that uses it."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aioloader._base.errors import StateError
from aioloader._controls import Controls, Position, users_iterable
from aioloader._engine.ranks import WAYS_TO_SHARE, GivenRanks
from aioloader._gathering import merged_with_other_ranks
from aioloader._lightning import callers
from aioloader._lightning.estimate import (
    ESTIMATE,
    correct_the_estimate,
    epoch_steps,
    has_length,
    optimizer_steps,
)
from aioloader._lightning.fit_loop import (
    FollowedPass,
    all_ranks_are_saving,
    failing,
    for_checkpoint,
    is_in_mid_epoch,
    set_up_again_on_resume,
    unloaded_state,
)

if TYPE_CHECKING:
    from aioloader._loader import DataLoader

BatchesT = TypeVar("BatchesT", bound=Iterator[Any])

_latest: "weakref.WeakKeyDictionary[Any, dict[int, LightningLink]]" = weakref.WeakKeyDictionary()
"""The links of each fit loop's training loaders by position, for reloaded ones to go on from."""

_TO_START_ANEW = (
    "To start the data from its beginning, call loader.load_state_dict(loader.state_dict()) "
    "before Lightning gets the loader."
)


class LightningLink:
    """Begins a loader's passes and answers for its state, in a program that has Lightning.

    A loader owns one, and calls it on the consumer's thread. Lightning calls ``iter(loader)`` for
    three purposes, which only the call stack tells apart:

    - To check the loader, as it sets up a stage. The loader then takes the trainer's ranks. It may
      have been built before the trainer had started any, and so has planned for one rank.
    - To train on it. The link follows that pass, so that a state is from after the batches that
      were trained on, and not from after those that Lightning has only taken.
    - To validate, test or predict, which is a plain pass.

    The link refers to neither the loader nor, strongly, the trainer. So it can outlive a loader
    that Lightning has reloaded, and tell the new one where to go on.
    """

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._trainer: weakref.ref[Any] | None = None
        """The trainer whose ranks the loader has taken."""
        self._pass: FollowedPass[Position] | None = None
        """The latest pass, if it feeds a fit loop."""
        self._set_aside: tuple[Any, Any] | None = None
        """The dataset and a checkpoint's own state for it, while a reload may yet replace it."""
        self._refusal: Exception | None = None
        """Why the fit loop cannot have a pass, which holds until it sets its data up again."""

    # What the loader calls.

    def iterate(self, loader: "DataLoader", begin: Callable[["DataLoader"], BatchesT]) -> BatchesT:
        """Return ``begin(loader)``, which is a plain pass, or wrap that if it feeds a fit loop."""
        trainer = callers.receiving_trainer(loader)
        if trainer is not None:
            self._join(loader, trainer)
        place = callers.training_on(loader)
        if place is None:
            self._pass = None
            return begin(loader)
        callers.refuse_old_version()
        fit_loop, index = place
        if not (callers.is_fetching(fit_loop) or self._controls.is_iterated):
            # A hook is reading the training data, and the fit loop's pass must stay where it is.
            return begin(loader._copy_at(self._position().epoch))
        if self._refusal is not None:
            # Lightning may drop an iterator unread, set an epoch, and ask again. The loader would
            # then no longer be new, and would start afresh where it should have resumed.
            return cast(BatchesT, failing(self._refusal))
        try:
            if not has_length(loader):
                correct_the_estimate(fit_loop.trainer)
            if callers.is_called_from(ESTIMATE):
                optimizer_steps(fit_loop.trainer)  # It is counted best before a pass is reading.
            batches = self._follow(loader, begin(loader), fit_loop, index)
        except Exception as error:
            self._refusal = error
            batches = failing(error)
        return cast(BatchesT, batches)  # Lightning only calls next() on it.

    def state_dict(self) -> dict[str, Any]:
        position = self._position()
        state = self._controls.state_dict(position)
        if self._controls.is_this_ranks_own(position):
            return for_checkpoint(state)
        if position.share is not None and all_ranks_are_saving():
            return merged_with_other_ranks(state)
        return state

    @property
    def has_running_trainer(self) -> bool:
        """Whether the loader has its ranks from a trainer that has not stopped."""
        trainer = None if self._trainer is None else self._trainer()
        return trainer is not None and not trainer.state.stopped

    def ignores_set_epoch(self) -> bool:
        """Return whether the caller is a fit loop, whose epoch comes too late or is wrong.

        It sets the epoch after it has taken the first batch, and skips one after some resumes.
        """
        return self._pass is not None and callers.is_setting_epoch()

    # Joining a trainer.

    def _join(self, loader: "DataLoader", trainer: Any) -> None:
        """Take a trainer's ranks, as it sets up the data of one of its stages."""
        callers.refuse_old_version()
        controls = self._controls
        close = functools.partial(self._drop_pass, loader)
        if controls.given_ranks is not None:
            rank, world_size = _share_under(trainer, controls.given_ranks, loader.dataset)
            controls.take_share(rank, world_size, close)
        if callers.is_evaluating():
            # Ranks meet in a step that logs with sync_dist. In a prediction they never do.
            controls.even_out_steps(close)
        else:
            self._refusal = None
        self._trainer = weakref.ref(trainer)
        if not controls.is_new:
            epochs_ended = trainer.fit_loop.epoch_progress.current.processed
            epoch_steps(controls).first_epoch = max(0, controls.next_epoch - epochs_ended)
        undo = functools.partial(self._undo_set_up, loader, trainer.fit_loop, controls.is_new)
        set_up_again_on_resume(trainer, undo)

    def _undo_set_up(self, loader: "DataLoader", fit_loop: Any, was_new: bool) -> None:
        """Leave nothing of a pass that began before the checkpoint was restored."""
        self._take_back_unused()
        self._drop_pass(loader)
        _latest.pop(fit_loop, None)
        if was_new:
            self._controls.start_anew()

    def _drop_pass(self, loader: "DataLoader") -> None:
        self._pass = self._set_aside = None
        loader.close()

    # Following a fit loop.

    def _follow(
        self, loader: "DataLoader", batches: Iterator[Any], fit_loop: Any, index: int
    ) -> Iterator[Any]:
        """Return the iterator of a pass that feeds a fit loop, as its training loader ``index``.

        The pass begins only at its first batch, so its start can still be moved here.
        """
        controls = self._controls
        self._take_back_unused()
        saved = self._state_kept_for(loader.dataset)
        if saved is not None:
            epoch = controls.next_epoch
            loader.load_state_dict(saved)
            controls.set_epoch(epoch)
        self._set_aside = None
        if controls.is_new:
            self._catch_up(loader, fit_loop, index)
        elif self._pass is None and is_in_mid_epoch(fit_loop):
            self._recount(loader, fit_loop)
        controls.refuse_unequal_steps()
        _latest.setdefault(fit_loop, {})[index] = self
        self._pass = FollowedPass(fit_loop)
        if not controls.in_order:  # It has no positions in mid-epoch to remember.
            return batches
        return self._pass.follow(batches, controls.position)

    def _position(self) -> Position:
        """Return the position after the batches delivered or, under a fit loop, trained on."""
        controls, followed = self._controls, self._pass
        if followed is None or followed.fit_loop is None or not controls.has_pass:
            return controls.position()
        if followed.is_over and not (controls.is_endless or controls.position().done):
            return controls.next_position()  # Lightning has cut the epoch short.
        return followed.untrained() or controls.position()

    def _take_back_unused(self) -> None:
        """Go back to before a batch that Lightning took ahead, now that it is dropping that."""
        controls, followed = self._controls, self._pass
        if followed is None or not controls.has_pass:
            return
        # Of finite data, the next pass is a new epoch anyway, unless this one was never used.
        if followed.is_unused or (followed.ahead and controls.is_endless):
            controls.go_back_to(followed.before[-1])

    # Resuming where Lightning has loaded no state.

    def _catch_up(self, loader: "DataLoader", fit_loop: Any, index: int) -> None:
        """Start a new loader after the one that it replaces, or after the checkpoint's."""
        replaced = _latest.get(fit_loop, {}).get(index)
        if replaced is None:
            self._go_on_after_checkpoint(loader, fit_loop)
            return
        if replaced._state_kept_for(loader.dataset) is not None:
            raise StateError(
                "A new loader has the stream that Lightning read from before this reload, so "
                "it cannot resume exactly. In train_dataloader, return the same loader each "
                "time, or build the stream anew too."
            )
        position = replaced._position()
        if position.is_endless and self._controls.is_endless:
            _load(loader, replaced._controls.state_dict(position))
        self._start_epoch_after(position)

    def _go_on_after_checkpoint(self, loader: "DataLoader", fit_loop: Any) -> None:
        """Use the state from an epoch's end, which Lightning saves but does not load."""
        controls = self._controls
        reloads = fit_loop.trainer.reload_dataloaders_every_n_epochs
        is_needed = not reloads and controls.next_position().outlasts_its_epoch
        saved = unloaded_state(loader, fit_loop, is_needed=is_needed)
        if saved is None or not Position.is_in(saved):
            if is_in_mid_epoch(fit_loop):
                raise StateError(
                    "The checkpoint was saved in mid-epoch without this loader's state, so "
                    "samples would be repeated or lost. Resume from an epoch's end. "
                    + _TO_START_ANEW
                )
            controls.set_epoch(fit_loop.epoch_progress.current.processed)
            return
        position = Position.of(saved)
        if position.outlasts_its_epoch:
            if not reloads or (position.is_endless and controls.is_endless):
                _load(loader, saved)
            else:  # The script may build other data for each epoch, which the state is not of.
                self._set_aside = loader.dataset, saved
        self._start_epoch_after(position)

    def _start_epoch_after(self, position: Position) -> None:
        self._controls.set_epoch(position.epoch + 1 if position.has_begun else position.epoch)

    def _state_kept_for(self, dataset: Any) -> Any:
        """Return the checkpoint's state, if a reload has brought the same dataset back.

        After a resume from an epoch's end, Lightning takes a batch and then reloads. Only that
        shows whether the script builds its data anew for each epoch or keeps it.
        """
        if self._set_aside is None or self._pass is None or not self._pass.is_unused:
            return None
        kept, saved = self._set_aside
        return saved if kept is dataset else None

    def _recount(self, loader: "DataLoader", fit_loop: Any) -> None:
        """Count the steps that the epoch has taken anew, as if all had this run's global batch.

        Lightning ends an epoch when its count reaches the loader's length. After a resume with
        a larger global batch, that would be before the end of the data.
        """
        if not has_length(loader) or fit_loop._combined_loader.limits != [len(loader)]:
            return  # Something other than this loader's length ends the epoch.
        position = self._controls.next_position()
        if position.done or not position.has_begun:
            return
        steps = fit_loop.epoch_loop.batch_progress.current
        steps.increment_by(self._controls.steps_taken(position, len(loader)) - steps.processed)


def _load(loader: "DataLoader", saved: dict[str, Any]) -> None:
    """Load a state that the user did not ask to load, and so needs a way round if it is refused."""
    try:
        loader.load_state_dict(saved)
    except StateError as error:
        error.add_note(_TO_START_ANEW)
        raise


def _share_under(trainer: Any, given: GivenRanks, dataset: Any) -> tuple[int, int]:
    """Return a loader's rank and world size, or raise ``ValueError`` if it was given others."""
    if given.world_size == 1:
        return 0, 1
    # These are what Lightning gives a DistributedSampler. One model's shards have the same rank.
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    rank, world_size = ranks["rank"], ranks["num_replicas"]
    if given.world_size not in (None, world_size) or given.rank not in (None, rank):
        raise ValueError(
            f"The loader was given rank={given.rank} and world_size={given.world_size}, but the "
            f"trainer's data-parallel ones are rank={rank} and world_size={world_size}. Leave both "
            "out, and the loader takes the trainer's."
        )
    if given.world_size is None and world_size > 1:
        reason = _why_it_may_shard_itself(trainer, dataset)
        if reason is not None:
            raise ValueError(
                f"The trainer has {world_size} data-parallel ranks, and {reason}, so the data may "
                f"already keep to its rank's share. {WAYS_TO_SHARE}"
            )
    return rank, world_size


def _why_it_may_shard_itself(trainer: Any, dataset: Any) -> str | None:
    """Return why Lightning would leave it to the program to share this data out, if it would."""
    if not trainer._accelerator_connector.use_distributed_sampler:
        return "use_distributed_sampler=False"
    iterable = users_iterable(dataset)
    if isinstance(iterable, sys.modules["torch.utils.data"].IterableDataset):
        return f"{type(iterable).__name__} is an IterableDataset of torch's"
    return None
