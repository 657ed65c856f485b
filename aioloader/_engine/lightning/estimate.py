"""Making ``Trainer.estimated_stepping_batches`` right for loaders that have no length.

For those, Lightning answers with ``trainer.max_steps``, which is -1 in a run of some epochs, and
a schedule of that length trains nothing. A length would not help. Lightning cuts every epoch to
the first one's, and the number of packed rows or buckets varies. So ``max_steps`` answers that
one caller with the steps that the run will take, and is unchanged for all others.
"""

import math
import sys
from typing import Any, Protocol, runtime_checkable

ESTIMATE = "estimated_stepping_batches"


@runtime_checkable
class Counts(Protocol):
    """One of our loaders."""

    def _steps_in(self, epoch: int) -> float:
        """Return the steps of one of Lightning's epochs, or infinity if they cannot be counted."""


class _MaxSteps(property):
    """Takes the place of ``Trainer.max_steps``."""

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        max_steps = super().__get__(trainer, owner)
        if trainer is None or sys._getframe(1).f_code.co_name != ESTIMATE:
            return max_steps
        return optimizer_steps(trainer) or max_steps


def correct_the_estimate(trainer: Any) -> None:
    """Have ``estimated_stepping_batches`` ask ``optimizer_steps``, from now on."""
    kind = next(one for one in type(trainer).__mro__ if ESTIMATE in vars(one))
    if not isinstance(max_steps := kind.max_steps, _MaxSteps):  # type: ignore[attr-defined]
        kind.max_steps = _MaxSteps(max_steps.fget, max_steps.fset)  # type: ignore[attr-defined]


def optimizer_steps(trainer: Any) -> int | None:
    """Return the optimizer steps of a whole run, or ``None`` if Lightning's estimate is right."""
    combined, max_steps = trainer.fit_loop._combined_loader, trainer.max_steps
    if combined is None or trainer.max_epochs == -1:
        return None
    unsized = [isinstance(one, Counts) and not has_length(one) for one in combined.flattened]
    if not any(unsized):
        return None
    total = 0
    for epoch in range(max(trainer.max_epochs, 1)):
        # Lightning's limit for a loader is its length, cut to limit_train_batches.
        lengths = [
            min(limit, loader._steps_in(epoch)) if counts else limit
            for loader, limit, counts in zip(
                combined.flattened, combined.limits, unsized, strict=True
            )
        ]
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


def has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True
