"""The part of ``DataLoader`` that trainers meet: its sampler, its ranks and its saved state."""

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Mapping
from typing import Any, cast

from aioloader._base.coroutines import CallerLoop
from aioloader._engine.engine import Engine
from aioloader._engine.epoch_pass import EpochPass
from aioloader._engine.epochs import EpochTracker
from aioloader._engine.iterator import Batches
from aioloader._engine.lightning import callers
from aioloader._engine.lightning.checkpoints import (
    for_this_rank,
    set_up_again_on_resume,
    with_other_ranks,
)
from aioloader._engine.lightning.estimate import (
    ESTIMATE,
    correct_the_estimate,
    has_length,
    optimizer_steps,
)
from aioloader._engine.lightning.link import TrainerLink
from aioloader._engine.lightning.progress import failing
from aioloader._engine.lightning.sharing import share_under
from aioloader._engine.own_states import is_one_ranks, with_rank, without_rank
from aioloader._engine.planning.iterated import IteratedPlanner
from aioloader._engine.planning.protocol import Planner
from aioloader._engine.ranks import GivenRanks
from aioloader._engine.settings import Settings
from aioloader._order import State


class TrainerAttributes:
    """The base of ``DataLoader``, with the attributes through which trainers choose the epoch.

    A loader may be built before its trainer has started any rank. So it plans for one rank, and
    plans again when Lightning hands it a share.
    """

    sampler: Any
    """An object whose ``set_epoch`` is the loader's. It yields no indices."""
    batch_sampler: Any
    """The same object, since trainers expect both."""

    _dataset: Any
    _settings: Settings
    _planner_for: "functools.partial[Planner]"
    _planner: Planner
    _epochs: EpochTracker
    _given_ranks: GivenRanks | None
    """It is ``None`` where the loader needs no share, as under a sampler of the user's."""
    _ranks_share_one_model = False
    """Whether a trainer has said that all of the job's ranks take the same batches."""

    def close(self) -> None:
        raise NotImplementedError

    def count_steps(self) -> int:
        raise NotImplementedError

    def _begin(self, caller: CallerLoop) -> tuple[Engine, EpochPass]:
        raise NotImplementedError

    def _link_to_trainers(self, epochs: EpochTracker, settings: Settings) -> None:
        earlier, self._link = vars(self).get("_link"), TrainerLink(epochs, settings)
        self._link.trainer = None if earlier is None else earlier.trainer
        self._counted: dict[int, int] = {}
        """The steps of the epochs that Lightning's estimate has asked for."""
        self._first_epoch = 0
        """The loader's epoch in Lightning's first one."""
        for name in ("sampler", "batch_sampler"):
            is_ours = vars(self).get(name, earlier) is earlier
            if is_ours and not hasattr(type(self), name):  # A subclass keeps its own.
                vars(self)[name] = self._link

    def _for_trainers(self, batches: Batches) -> Batches:
        """Return a new pass's iterator, wrapped if it feeds a Lightning fit loop."""
        if self._epochs is not self._link.epochs:  # This is a copy that only counts steps.
            return batches
        if (trainer := callers.receiving_trainer(self)) is not None:
            self._join(trainer)
        if (place := callers.training_on(self)) is None:
            self._link.unfollow()
            return batches
        callers.refuse_old_version()
        fit_loop, index = place
        if not (callers.is_fetching(fit_loop) or isinstance(self._planner, IteratedPlanner)):
            return self._pass_aside()
        try:
            if not has_length(self):
                correct_the_estimate(fit_loop.trainer)
            if callers.is_called_from(ESTIMATE):
                optimizer_steps(fit_loop.trainer)  # It is counted best before a pass is reading.
            return cast(Batches, self._link.follow(self, batches, fit_loop, index))
        except Exception as error:
            return cast(Batches, failing(error))

    def _pass_aside(self) -> Batches:
        """Return a pass over the current epoch that leaves the fit loop's own where it is."""
        twin = copy.copy(self)
        twin._plan_anew(self._settings)
        twin._epochs.set_epoch(self._link.state().epoch)
        return Batches(twin._begin)

    def _check_ranks(self) -> None:
        """Raise ``ValueError`` if a pass would give several ranks the same batches unasked."""
        given = self._given_ranks
        trainer = None if self._link.trainer is None else self._link.trainer()
        if given is None or (trainer is not None and not trainer.state.stopped):
            return
        given.check()
        self._take_share(given.rank or 0, given.world_size or 1)  # A trainer's is no longer due.

    def _saved_state(self) -> dict[str, Any]:
        state = self._link.state()
        if not self._is_one_ranks(state):
            return state.to_dict()
        return with_other_ranks(with_rank(state).to_dict())

    def _state_to_load(self, saved: Mapping[str, Any]) -> State:
        saved = for_this_rank(saved)
        state = State.from_dict(saved)
        has_ranks = saved["version"] >= 3  # Earlier versions do not say which rank saved them.
        return without_rank(state, needs_one=has_ranks and self._is_one_ranks(state))

    def _is_one_ranks(self, state: State) -> bool:
        arguments = self._planner_for.keywords
        sampler = arguments["batch_sampler" if arguments["sampler"] is None else "sampler"]
        return not self._ranks_share_one_model and is_one_ranks(state, self._given_ranks, sampler)

    def _steps_in(self, epoch: int) -> float:
        """Return the steps of one of Lightning's epochs, or infinity if they cannot be counted."""
        epoch += self._first_epoch
        if self._planner.endless or self._planner.counter() is None:
            return math.inf
        if epoch not in self._counted:
            follows_epochs = any(hasattr(one, "set_epoch") for one in self._planner.user_objects)
            if follows_epochs and self._epochs.has_pass:
                raise ValueError(
                    f"{ESTIMATE} calls count_steps() for each epoch, which would change the "
                    "dataset's epoch while it is being read. Ask for it in configure_optimizers."
                )
            twin = copy.copy(self)
            twin._epochs = EpochTracker(self._planner, self._settings)
            twin._epochs.set_epoch(epoch)
            self._counted[epoch] = twin.count_steps()
        return self._counted[epoch]

    def _join(self, trainer: Any) -> None:
        """Take a trainer's ranks, as it sets up the data of one of its stages."""
        callers.refuse_old_version()
        if self._given_ranks is not None:
            self._take_share(*share_under(trainer, self._given_ranks, self._dataset))
        self._link.trainer = weakref.ref(trainer)
        if not self._epochs.is_new:
            ended = trainer.fit_loop.epoch_progress.current.processed
            self._first_epoch = max(0, self._epochs.next_start().epoch - ended)
        undo = functools.partial(self._undo_set_up, trainer.fit_loop, self._epochs.is_new)
        set_up_again_on_resume(trainer, undo)

    def _undo_set_up(self, fit_loop: Any, was_new: bool) -> None:
        self._link.forget(fit_loop)
        self.close()
        if was_new:
            self._plan_anew(self._settings)

    def _take_share(self, rank: int, world_size: int) -> None:
        """Plan for these ranks, from the epoch or the state at which the next pass would start."""
        if (rank, world_size) == (self._settings.rank, self._settings.world_size):
            return
        is_new, start = self._epochs.is_new, self._epochs.next_start()
        self.close()
        self._plan_anew(dataclasses.replace(self._settings, rank=rank, world_size=world_size))
        if start.state is not None:
            self._epochs.load(start.state)
        elif not is_new:
            self._epochs.set_epoch(start.epoch)

    def _plan_anew(self, settings: Settings) -> None:
        self._settings, self._planner = settings, self._planner_for(settings)
        self._epochs = EpochTracker(self._planner, settings)
        self._link_to_trainers(self._epochs, settings)
