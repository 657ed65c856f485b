"""Reading a fit loop's progress, and getting a loader's state into and out of its checkpoints.

Everything here holds for any loader with ``state_dict``, so ``aioloader.torch`` shares it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from aioloader._base.errors import StateError
from aioloader._engine.ranks import for_this_rank, with_other_ranks
from aioloader._lightning.callers import calling_trainer, is_called_from

StateT = TypeVar("StateT")


class FollowedPass(Generic[StateT]):
    """One pass of a loader that feeds a fit loop, with the states before its latest batches.

    Lightning can be two batches past the last one that it has trained on: one that a step is
    working on, and one that it took ahead to see whether the epoch ends. A checkpoint must be
    from before both.

    It is used on the consumer's thread, and does not keep the fit loop alive.
    """

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = weakref.ref(fit_loop)
        self.before: deque[StateT] = deque(maxlen=2)
        """The states before the latest batches of the pass."""
        self.ahead = 0
        """How many delivered batches Lightning holds for later steps."""

    @property
    def fit_loop(self) -> Any:
        """The fit loop, or ``None`` once it is gone."""
        return self._fit_loop()

    @property
    def is_unused(self) -> bool:
        """Whether Lightning has taken this pass's first batch ahead, and no other."""
        return self.ahead == len(self.before) == 1

    @property
    def is_over(self) -> bool:
        """Whether Lightning's epoch has ended, as ``limit_train_batches`` may make it early."""
        progress = self.fit_loop.epoch_loop.batch_progress
        ended = progress.is_last_batch or progress.current.ready >= self.fit_loop.max_batches
        return ended and not (self.is_unused or self._is_in_step)

    def untrained(self) -> StateT | None:
        """Return the state before the first batch that is delivered and not trained on, if any."""
        count = min(self.ahead + int(self._is_in_step), len(self.before))
        return self.before[-count] if count else None

    def follow(self, batches: Iterator[Any], state: Callable[[], StateT]) -> Iterator[Any]:
        """Yield the batches, and remember the state before each."""
        fetcher = self.fit_loop._data_fetcher
        prefetches = hasattr(fetcher, "prefetch_batches") and fetcher.length is None
        del fetcher  # It holds this generator, which must end as soon as Lightning drops it.
        before = state()
        for batch in batches:
            self.ahead = int(prefetches)
            self.before.append(before)
            before = state()
            yield batch
        self.ahead = 0

    @property
    def _is_in_step(self) -> bool:
        """Whether a training step has taken its batch, and has not finished with it."""
        steps = self.fit_loop.epoch_loop.batch_progress.current
        return bool(steps.ready > steps.processed)


def failing(error: Exception) -> Iterator[Any]:
    """Return an iterator that raises an error which arose while a fit loop called ``iter()``.

    If ``iter()`` itself raises, Lightning's teardown fails too, and hides the error.
    """
    raise error
    yield


def all_ranks_are_saving() -> bool:
    """Return whether Lightning is asking every rank for its state, to write the first one's.

    After an exception it may ask one rank alone, which must not wait for the others.
    """
    return is_called_from("_state_dicts") and not getattr(calling_trainer(), "interrupted", True)


def for_checkpoint(own_state: dict[str, Any]) -> dict[str, Any]:
    """Return a state that holds only for this rank, joined with the others' for a checkpoint."""
    return with_other_ranks(own_state) if all_ranks_are_saving() else own_state


def unloaded_state(loader: object, fit_loop: Any, *, is_needed: bool) -> Any:
    """Return the loader's state from a checkpoint that Lightning has read and left unused.

    If the checkpoint has another number of states, this loader's cannot be told. That is an error
    only if it ``is_needed`` for more than the number of the epoch.
    """
    states = fit_loop._combined_loader_states_to_load
    if not states:
        return None
    stateful = [one for one in fit_loop._combined_loader.flattened if hasattr(one, "state_dict")]
    if len(states) != len(stateful):
        if not is_needed:
            return None
        raise StateError(
            f"The checkpoint has the states of {len(states)} training loaders, but this run has "
            f"{len(stateful)}. Build the loaders as they were, or start without their states."
        )
    index = next(index for index, candidate in enumerate(stateful) if candidate is loader)
    return for_this_rank(states[index])


def is_in_mid_epoch(fit_loop: Any) -> bool:
    """Return whether Lightning is about to go on in an epoch that a checkpoint left unfinished."""
    progress = fit_loop.epoch_loop.batch_progress
    return bool(fit_loop.restarting and progress.current.processed and not progress.is_last_batch)


def set_up_again_on_resume(trainer: Any, undo: Callable[[], object]) -> None:
    """If training data is being set up before the fit loop runs, repeat that after a resume.

    ``estimated_stepping_batches`` sets the data up before the checkpoint is restored, and
    Lightning would then never load the loaders' states. ``undo`` is called before the second time.
    """
    if trainer.state.fn != "fit" or is_called_from("run"):
        return
    fit_loop = trainer.fit_loop
    # An attribute of the instance hides the method of its class. Several loaders share it.
    first_run = vars(fit_loop).setdefault("run", _FirstRun(fit_loop))
    first_run.undos.append(undo)


class _FirstRun:
    """Stands in for one fit loop's ``run`` method, until that is called."""

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = fit_loop
        self.undos: list[Callable[[], object]] = []

    def __call__(self) -> None:
        fit_loop = self._fit_loop
        del fit_loop.run
        if fit_loop.trainer.ckpt_path is not None:
            for undo in self.undos:
                undo()
            fit_loop._combined_loader = None  # Without one, the loop sets its data up again.
        self.undos.clear()
        fit_loop.run()
