"""The samplers of ``torch.utils.data``, as functions of the loader's seed and epoch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from typing import Any, Generic, TypeGuard, TypeVar, cast

import numpy as np
import numpy.typing as npt

from aioloader._base.arrays import Indices
from aioloader._order.draws import Floats, even_draws, weighted_draws, weighted_race
from aioloader._order.modes import Order, epoch_key, in_order, shuffled
from aioloader._order.permutation import digest

T_co = TypeVar("T_co", covariant=True)

SAMPLER_EPOCH: ContextVar[tuple[int, int]] = ContextVar("aioloader.sampler_epoch", default=(0, 0))
"""The loader's (seed, epoch) while it draws from a user's sampler, which may wrap one of ours."""

_PIECE = 4096


class Sampler(Generic[T_co]):
    """An optional base for your own sampler, which needs ``__iter__`` or ``__aiter__``."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """Ignore ``data_source``, which samplers written for older torch pass up."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class KeyedSampler(Sampler[int]):
    """A sampler that can be read at any position, so it splits over ranks and resumes at once.

    Its attributes are read anew for each epoch. Iterated alone, it gives epoch 0 of seed 0.
    """

    def _order(self, key: int) -> Order:
        raise NotImplementedError

    def _describe(self) -> str:
        """Name the kind and all that its order depends on, for a checkpoint."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[int]:
        order = self._order(epoch_key(*SAMPLER_EPOCH.get()))
        for start in range(0, order.size, _PIECE):
            stop = min(start + _PIECE, order.size)
            yield from order.at(np.arange(start, stop, dtype=np.int64)).tolist()


def is_ours(sampler: object) -> TypeGuard[KeyedSampler]:
    """Say whether the loader may compute this sampler's order instead of iterating over it."""
    return (
        isinstance(sampler, KeyedSampler)
        and type(sampler).__iter__ is KeyedSampler.__iter__
        and not hasattr(sampler, "__aiter__")
    )


class SequentialSampler(KeyedSampler):
    """Every index of ``data_source``, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def _order(self, key: int) -> Order:
        return in_order(len(self.data_source))

    def _describe(self) -> str:
        return f"SequentialSampler:{digest([len(self.data_source)])}"


class RandomSampler(KeyedSampler):
    """``num_samples`` random indices of ``data_source``; by default, as many as it has.

    Without ``replacement``, every index comes once before any comes again.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: None = None,
    ) -> None:
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = num_samples
        self.generator = generator
        _refuse_generator(generator)
        _check_flag("replacement", replacement, TypeError)
        _check_count("num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __len__(self) -> int:
        return self.num_samples

    def _order(self, key: int) -> Order:
        rows, size = len(self.data_source), int(self.num_samples)
        if size and not rows:
            raise ValueError(f"RandomSampler cannot draw {size} samples from an empty data_source.")
        return (even_draws if self.replacement else shuffled)(rows, size, key)

    def _describe(self) -> str:
        arguments = [len(self.data_source), self.num_samples, self.replacement]
        return f"RandomSampler:{digest(arguments)}"


class SubsetRandomSampler(KeyedSampler):
    """The given integer indices, in a random order."""

    def __init__(self, indices: Sequence[int] | npt.NDArray[Any], generator: None = None) -> None:
        self.indices = indices
        self.generator = generator
        _refuse_generator(generator)
        self._checked_indices()

    def __len__(self) -> int:
        return len(self.indices)

    def _checked_indices(self) -> Indices:
        indices = np.asarray(self.indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise TypeError(
                f"indices should be a 1d sequence of integers, but got {indices.dtype} values of "
                f"shape {indices.shape}. For other keys, write a sampler that yields them."
            )
        return indices.astype(np.int64)

    def _order(self, key: int) -> Order:
        indices = self._checked_indices()
        places = shuffled(len(indices), len(indices), key)
        repeats = not np.diff(np.sort(indices)).all()
        return Order(len(indices), lambda positions: indices[places.at(positions)], repeats)

    def _describe(self) -> str:
        return f"SubsetRandomSampler:{digest(self._checked_indices())}"


class WeightedRandomSampler(KeyedSampler):
    """``num_samples`` indices of ``weights``, each drawn in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | npt.NDArray[Any],
        num_samples: int,
        replacement: bool = True,
        generator: None = None,
    ) -> None:
        _refuse_generator(generator)
        _check_count("num_samples", num_samples)
        _check_flag("replacement", replacement, ValueError)
        self.weights = np.asarray(weights, dtype=np.float64)
        self.num_samples = num_samples
        self.replacement = replacement
        self.generator = generator
        self._checked_weights()

    def __len__(self) -> int:
        return self.num_samples

    def _checked_weights(self) -> Floats:
        weights = np.asarray(self.weights, dtype=np.float64)
        if weights.ndim != 1:
            raise ValueError(
                f"weights should be a 1d sequence but given weights have shape {weights.shape}"
            )
        least, most = weights.min(initial=0), weights.max(initial=0)
        if not 0 <= least <= most < np.inf:  # A NaN fails this too.
            bad = np.flatnonzero(~np.isfinite(weights) | (weights < 0))[0]
            raise ValueError(
                f"weights should be finite and not negative, but weights[{bad}] is {weights[bad]}"
            )
        if not most:
            raise ValueError("weights should hold at least one value above 0")
        if self.replacement:
            return weights
        positive = np.count_nonzero(weights)
        if self.num_samples > positive:
            raise ValueError(
                f"Cannot draw {self.num_samples} samples without replacement from {positive} "
                "weights above 0. Lower num_samples, or pass replacement=True."
            )
        return weights

    def _order(self, key: int) -> Order:
        draw = weighted_draws if self.replacement else weighted_race
        return draw(self._checked_weights(), int(self.num_samples), key)

    def _describe(self) -> str:
        arguments = [self.num_samples, self.replacement]
        return f"WeightedRandomSampler:{digest(self._checked_weights(), arguments)}"


class BatchSampler(Sampler[list[Any]]):
    """Another sampler's keys, in lists of ``batch_size``."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        _check_count("batch_size", batch_size)
        _check_flag("drop_last", drop_last, ValueError)
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        keys = iter(self.sampler)
        while batch := list(itertools.islice(keys, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        full, rest = divmod(len(cast(Sized, self.sampler)), self.batch_size)
        return full + bool(rest and not self.drop_last)


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value <= 0:
        raise ValueError(f"{name} should be a positive integer value, but got {name}={value}")


def _check_flag(name: str, value: object, error: type[Exception]) -> None:
    if not isinstance(value, bool):
        raise error(f"{name} should be a boolean value, but got {name}={value}")


def _refuse_generator(generator: object) -> None:
    if generator is not None:
        raise ValueError(
            "This sampler takes its seed and epoch from the loader, not from a generator. "
            "Leave generator out and pass seed= to the DataLoader."
        )
