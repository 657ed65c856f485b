"""Getting a loader's state into a Lightning checkpoint whole, and out of it again."""

from collections.abc import Callable, Mapping
from typing import Any

from aioloader._base.errors import StateError
from aioloader._engine.lightning.callers import calling_trainer, is_called_from
from aioloader._engine.ranks import job_rank, process_group

_VERSION = 1
"""The version of the form in which the states of all ranks are joined."""


def with_other_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state that holds only for this rank, joined with the others' if Lightning saves it.

    Lightning asks every rank for its state, and writes only the first one's. After an exception
    it may ask one rank alone, which must not wait for the others.
    """
    group = process_group()
    if group is None or not is_called_from("_state_dicts") or calling_trainer().interrupted:
        return state
    states: list[Any] = [None] * group.get_world_size()
    group.all_gather_object(states, state)
    return {"joined": _VERSION, "ranks": states}


def for_this_rank(state: Any) -> Any:
    """Return this rank's part of what ``with_other_ranks`` joined, or any other state as it is."""
    if not (isinstance(state, Mapping) and "joined" in state):
        return state
    if state["joined"] != _VERSION or not isinstance(states := state.get("ranks"), list):
        raise StateError(
            "The ranks' states are joined in a form that this aioloader does not read. Load them "
            "with the aioloader that saved them."
        )
    group = process_group()
    if len(states) != (ranks := 1 if group is None else group.get_world_size()):
        raise StateError(
            f"The checkpoint has the data's own state for each of {len(states)} ranks, but this "
            f"job has {ranks}. Resume on {len(states)} ranks, or start without the loader's state."
        )
    return states[0 if group is None else job_rank()]


def unloaded_state(loader: object, fit_loop: Any, *, is_needed: bool) -> Any:
    """Return the loader's state from a checkpoint that Lightning has read and left unused.

    If the checkpoint has another number of states, this loader's cannot be told. That is an error
    only if it ``is_needed`` for more than the number of the epoch.
    """
    states = fit_loop._combined_loader_states_to_load
    stateful = [one for one in fit_loop._combined_loader.flattened if hasattr(one, "state_dict")]
    if not states:
        return None
    if len(states) != len(stateful):
        if not is_needed:
            return None
        raise StateError(
            f"The checkpoint has the states of {len(states)} training loaders, but this run has "
            f"{len(stateful)}. Build the loaders as they were, or start without their states."
        )
    return for_this_rank(states[next(at for at, one in enumerate(stateful) if one is loader)])


def is_in_mid_epoch(fit_loop: Any) -> bool:
    """Tell whether Lightning is about to go on in an epoch that a checkpoint left unfinished."""
    progress = fit_loop.epoch_loop.batch_progress
    return bool(fit_loop.restarting and progress.current.processed and not progress.is_last_batch)


def set_up_again_on_resume(trainer: Any, undo: Callable[[], object]) -> None:
    """Have training data that is set up before the fit loop runs set up again if the run resumes.

    ``estimated_stepping_batches`` sets the data up before the checkpoint is restored, and
    Lightning would then never load the loaders' states. ``undo`` is called before the second time.
    """
    fit_loop = trainer.fit_loop
    if trainer.state.fn == "fit" and not is_called_from("run"):
        vars(fit_loop).setdefault("run", _FirstRun(fit_loop)).undos.append(undo)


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
            fit_loop._combined_loader = None
        self.undos.clear()
        fit_loop.run()
