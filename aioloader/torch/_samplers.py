"""What is known of a loader's sampler: whose code it runs, when it draws, and its own state."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from aioloader._data.iterables import is_stateful, source_state
from aioloader.torch._fetcher import load_own_state

SamplerState = dict[str, Any]
"""A sampler's ``state_dict()`` under the key "state", and its iterator's under "iterator"."""

_DRAW_ONCE = (data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_STOCK = (*_DRAW_ONCE, data.DistributedSampler, data.RandomSampler, list, tuple, range)
_PLAIN_BATCHING = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")


class SamplerPass:
    """Iterates a sampler once, from its start or from a state of its own, and can save that."""

    def __init__(self, sampler: Any, start: SamplerState | None = None) -> None:
        load_sampler_state(sampler, start)
        self._owner = _state_owner(sampler)
        wraps = _only_batches(sampler) and not is_stock(sampler)
        self._keys = _ObservedKeys(sampler.sampler if wraps else sampler, start)
        if wraps:  # A BatchSampler hides the iterator of the sampler that it batches.
            sampler = copy.copy(sampler)
            sampler.sampler = self._keys
        self.indices: Iterator[Any] = iter(sampler if wraps else self._keys)

    def state(self) -> SamplerState | None:
        """Return the state after the indices drawn so far, or ``None`` if there is none to save."""
        state = None if self._owner is None else source_state(self._owner)
        if (iterator := self._keys.stateful_iterator) is not None:
            return {**(state or {}), "iterator": source_state(iterator)}
        return state


class _ObservedKeys:
    """Stands in for a sampler, to restore the state of its iterator and keep hold of that."""

    def __init__(self, sampler: Any, start: SamplerState | None) -> None:
        self._sampler, self._start = sampler, start or {}
        self.stateful_iterator: Any = None

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._sampler)
        if is_stateful(iterator):
            load_own_state(iterator, self._start.get("iterator"))
            self.stateful_iterator = iterator
        return iterator


def sampler_state(sampler: Any) -> SamplerState | None:
    """Return the state of a sampler, or of the one that it batches, if it can save its own."""
    return source_state(_state_owner(sampler))


def load_sampler_state(sampler: Any, state: SamplerState | None) -> None:
    load_own_state(_state_owner(sampler), state)


def is_stock(sampler: Any) -> bool:
    """Tell whether a sampler runs no code of the user's."""
    return type(_unbatched(sampler)[0]) in _STOCK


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


def _unbatched(sampler: Any) -> tuple[Any, int]:
    if type(sampler) is data.BatchSampler:
        return sampler.sampler, sampler.batch_size
    return sampler, 1


def _only_batches(sampler: Any) -> bool:
    return isinstance(sampler, data.BatchSampler) and type(sampler).__module__ in _PLAIN_BATCHING


def _state_owner(sampler: Any) -> Any:
    return next(filter(is_stateful, (sampler, getattr(sampler, "sampler", None))), None)
