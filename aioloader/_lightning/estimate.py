"""Making ``Trainer.estimated_stepping_batches`` right for loaders that have no length.

For those, Lightning answers with ``trainer.max_steps``, which is -1 in a run of some epochs, and
a schedule of that length trains nothing. A length would not help. Lightning cuts every epoch to
the first one's, and the number of packed rows or buckets varies. So ``max_steps`` answers that
one caller with the steps that the run will take, and is unchanged for all others.
"""

import math
import sys
import weakref
from typing import TYPE_CHECKING, Any

from aioloader._controls import Controls

if TYPE_CHECKING:
    from aioloader._loader import DataLoader

ESTIMATE = "estimated_stepping_batches"


class EpochSteps:
    """Counts the steps that one of our loaders takes in each of Lightning's epochs."""

    def __init__(self) -> None:
        self.first_epoch = 0
        """The loader's epoch in Lightning's first one."""
        self._counted: dict[tuple[int, int], int] = {}
        """The steps by the loader's epoch and world size, since counting measures the data."""

    def count(self, loader: "DataLoader", epoch: int) -> float:
        """Return the steps of one of Lightning's epochs, or infinity if they cannot be counted."""
        controls = loader._controls
        if not controls.has_uneven_epochs:
            return math.inf
        epoch += self.first_epoch
        key = epoch, controls.world_size
        if key not in self._counted:
            if controls.data_follows_epochs and controls.has_pass:
                raise ValueError(
                    f"{ESTIMATE} calls count_steps() for each epoch, which would change the "
                    "dataset's epoch while it is being read. Ask for it in configure_optimizers."
                )
            self._counted[key] = loader._copy_at(epoch, only_counts=True).count_steps()
        return self._counted[key]


_epoch_steps: "weakref.WeakKeyDictionary[Controls, EpochSteps]" = weakref.WeakKeyDictionary()


def epoch_steps(controls: Controls) -> EpochSteps:
    """Return the one ``EpochSteps`` of the loader that has these controls."""
    return _epoch_steps.setdefault(controls, EpochSteps())


class _MaxSteps(property):
    """Takes the place of ``Trainer.max_steps``."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        max_steps = super().__get__(trainer, owner)
        if trainer is None or sys._getframe(1).f_code.co_name != ESTIMATE:
            return max_steps
        return optimizer_steps(trainer) or max_steps


def correct_the_estimate(trainer: Any) -> None:
    """Have ``estimated_stepping_batches`` ask ``optimizer_steps``, from now on."""
    trainer_class: Any = next(base for base in type(trainer).__mro__ if ESTIMATE in vars(base))
    original = trainer_class.max_steps
    if not isinstance(original, _MaxSteps):
        trainer_class.max_steps = _MaxSteps(original.fget, original.fset)


def optimizer_steps(trainer: Any) -> int | None:
    """Return the optimizer steps of a whole run, or ``None`` if Lightning's estimate is right."""
    combined, max_steps = trainer.fit_loop._combined_loader, trainer.max_steps
    if combined is None or trainer.max_epochs == -1:
        return None
    needs_count = [_is_ours(loader) and not has_length(loader) for loader in combined.flattened]
    if not any(needs_count):
        return None
    total = 0
    for epoch in range(max(trainer.max_epochs, 1)):
        # Lightning's limit for a loader is its length, cut to limit_train_batches.
        lengths = list(combined.limits)
        for index, loader in enumerate(combined.flattened):
            if needs_count[index]:
                steps = epoch_steps(loader._controls).count(loader, epoch)
                lengths[index] = min(lengths[index], steps)
        batches = min(lengths) if combined._mode == "min_size" else max(lengths)
        if batches == math.inf and max_steps == -1:
            raise ValueError(
                f"{ESTIMATE} cannot be known, since a mix or a stream has no length and "
                "count_steps() cannot count it. Give the trainer max_steps or limit_train_batches."
            )
        if batches == math.inf:
            return None
        total += math.ceil(batches / trainer.accumulate_grad_batches)
        if 0 <= max_steps <= total:
            return None
    return total


def _is_ours(loader: Any) -> bool:
    # A wrapper that forwards attributes to one of ours is a loader of the user's own.
    return isinstance(getattr(loader, "__dict__", {}).get("_controls"), Controls)


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True
