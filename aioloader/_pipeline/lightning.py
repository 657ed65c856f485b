"""Keeping a loader's epoch and state in step with a Lightning ``Trainer``, without importing it.

Lightning's protocol, ``sampler.set_epoch`` and the two state methods, is not enough for that:

- It does not load the state that it saved at the end of an epoch.
- After some resumes, it skips a number in its count of epochs.
- It takes one batch ahead from a loader with no length, and the first before it sets the epoch.

So a loader finds the fit loop that iterates it on the call stack, and reads that loop's progress.
"""

import logging
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

from aioloader._base.errors import StateError
from aioloader._order import State
from aioloader._pipeline.epochs import EpochTracker
from aioloader._pipeline.iterator import Batches
from aioloader._pipeline.ranks import GivenRanks
from aioloader._pipeline.settings import Settings, whole_number

logger = logging.getLogger("aioloader")

_latest: "weakref.WeakKeyDictionary[Any, dict[int, TrainerLink]]" = weakref.WeakKeyDictionary()
"""The links of each fit loop's training loaders by position, for reloaded ones to go on from."""


class TrainerLink:
    """What trainers see as a loader's sampler. It also follows the fit loop that uses the loader.

    A loader owns one, and calls it on the consumer's thread.
    """

    def __init__(self, epochs: EpochTracker, settings: Settings) -> None:
        self.batch_size = settings.batch_size
        self._epochs, self._settings = epochs, settings
        self._fit_loop: weakref.ref[Any] | None = None
        self._before: deque[State] = deque(maxlen=2)
        """The states before the latest batches of the pass."""
        self._ahead = 0
        """How many delivered batches Lightning holds for later steps."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerLink, (self._epochs, self._settings)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as the loader's own ``set_epoch`` does."""
        from_lightning = sys._getframe(1).f_code.co_name == "_set_sampler_epoch"
        if not (from_lightning and self._fit_loop):
            self._epochs.set_epoch(whole_number("epoch", epoch, 0))

    def state(self) -> State:
        """Return the state after the batches delivered or, under Lightning, trained on."""
        fit_loop = None if self._fit_loop is None else self._fit_loop()
        if fit_loop is None or not self._epochs.has_pass:
            return self._epochs.state()
        if self._is_unused():
            return self._before[0]
        progress = fit_loop.epoch_loop.batch_progress
        in_step = progress.current.ready > progress.current.processed
        # limit_train_batches may end Lightning's epoch before the loader's.
        is_over = progress.is_last_batch or progress.current.ready >= fit_loop.max_batches
        if is_over and not (in_step or self._is_mix() or self._epochs.state().done):
            return self._epochs.next_state()
        untrained = min(self._ahead + in_step, len(self._before))
        return self._before[-untrained] if untrained else self._epochs.state()

    def iterate(self, loader: Any, batches: Batches) -> Batches:
        """Return a new pass's iterator, wrapped if it feeds a Lightning fit loop."""
        fit_loop = _calling_fit_loop()
        loaders = getattr(getattr(fit_loop, "_combined_loader", None), "flattened", ())
        index = next((at for at, one in enumerate(loaders) if one is loader), None)
        if index is None:
            self._fit_loop = None
            return batches
        if self._is_unused() or (self._ahead and self._epochs.has_pass and self._is_mix()):
            self._epochs.load(self._before[-1])  # Lightning has dropped the batch that it held.
        if self._epochs.is_new:
            self._catch_up(loader, fit_loop, index)
        _latest.setdefault(fit_loop, {})[index] = self
        self._fit_loop, self._ahead = weakref.ref(fit_loop), 0
        self._before.clear()
        if not self._settings.in_order:  # It has no states in mid-epoch.
            return batches
        fetcher = weakref.proxy(fit_loop._data_fetcher)
        return cast(Batches, self._remembering_states(batches, fetcher))

    def _is_unused(self) -> bool:
        """Tell whether Lightning has taken this pass's first batch ahead, and no other."""
        return self._ahead == len(self._before) == 1 and self._epochs.has_pass

    def _is_mix(self) -> bool:
        return bool(self._before) and self._before[-1].order == "mix"

    def _remembering_states(self, batches: Iterator[Any], fetcher: Any) -> Iterator[Any]:
        prefetches = hasattr(fetcher, "prefetch_batches") and fetcher.length is None
        before = self._epochs.state()
        for batch in batches:
            self._ahead = int(prefetches)
            self._before.append(before)
            before = self._epochs.state()
            yield batch
        self._ahead = 0

    def _catch_up(self, loader: Any, fit_loop: Any, index: int) -> None:
        """Start a new loader after the one that it replaces, or after the checkpoint's."""
        reloads = fit_loop.trainer.reload_dataloaders_every_n_epochs
        if (replaced := _latest.get(fit_loop, {}).get(index)) is not None:
            state = replaced.state().to_dict()
        else:
            state = _unloaded_state(loader, fit_loop)
        if state is None:
            self._epochs.set_epoch(fit_loop.epoch_progress.current.processed)
            return
        # Only a mix, or a stream or sampler with its own state, carries more than the epoch over.
        has_own_state = bool(State.from_dict(state).source)
        if state["order"] == "mix" or (has_own_state and not (replaced or reloads)):
            try:
                loader.load_state_dict(state)
            except StateError as error:
                logger.warning("This loader's data starts from its beginning. %s", error)
        self._epochs.set_epoch(state["epoch"] + bool(state["position"] or state["done"]))


class TrainerAttributes:
    """The attributes of torch's loader through which trainers choose the epoch."""

    sampler: Any
    """An object whose ``set_epoch`` is the loader's. It yields no indices."""
    batch_sampler: Any
    """The same object, since trainers expect both."""
    _checks_sharding = True
    """Whether to warn of a single share in a job of several ranks."""
    _given_ranks: GivenRanks | None
    """It is ``None`` where the loader needs no share, as under a sampler of the user's."""

    def _check_ranks(self) -> None:
        if self._given_ranks is not None:
            self._given_ranks.check()

    def _link_to_trainers(self, epochs: EpochTracker, settings: Settings) -> None:
        self._link = TrainerLink(epochs, settings)
        for name in ("sampler", "batch_sampler"):
            if not hasattr(type(self), name):  # A subclass keeps its own.
                vars(self).setdefault(name, self._link)


def _calling_fit_loop() -> Any:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(".loops.fit_loop"):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def _unloaded_state(loader: Any, fit_loop: Any) -> Any:
    """Return the loader's state from a checkpoint that Lightning has read and left unused."""
    states = getattr(fit_loop, "_combined_loader_states_to_load", ())
    stateful = [one for one in fit_loop._combined_loader.flattened if hasattr(one, "state_dict")]
    if len(states) != len(stateful):
        return None
    state = next(state for one, state in zip(stateful, states, strict=True) if one is loader)
    return state if {"order", "epoch", "position", "done"} <= state.keys() else None
