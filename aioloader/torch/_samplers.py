"""What is known of a loader's sampler: whose code it runs, and when it draws."""

from typing import Any

from torch.utils import data

_DRAW_ONCE = (data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SETTLED = (*_DRAW_ONCE, data.DistributedSampler, data.RandomSampler, list, tuple, range)


def _unbatched(sampler: Any) -> tuple[Any, int]:
    if type(sampler) is data.BatchSampler:
        return sampler.sampler, sampler.batch_size
    return sampler, 1


def is_stock(sampler: Any) -> bool:
    """Tell whether a sampler runs no code of the user's."""
    return type(_unbatched(sampler)[0]) in _SETTLED


def unobservable_draws(sampler: Any) -> int:
    """Return how many indices can be drawn early, after the first, with no effect on anything.

    Any other sampler may share a generator with the training step, or follow its losses.
    """
    inner, size = _unbatched(sampler)
    if type(inner) is data.RandomSampler and inner.generator is not None:
        # It goes back to the generator after each permutation, even the last.
        return 0 if inner.replacement else min(len(inner), len(inner.data_source)) // size
    return len(sampler) if is_stock(sampler) else 0


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
