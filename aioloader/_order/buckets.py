"""``BucketSampler``, whose batches hold samples of like lengths."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._order.fitting import Buckets
from aioloader._order.modes import epoch_key, in_order, shuffled
from aioloader._order.permutation import derive_seed
from aioloader._order.samplers import SAMPLER_EPOCH, Sampler

_PIECE = 8192


class BucketSampler(Sampler[list[int]]):
    """Batches of like lengths for ``batch_sampler=``, with little padding.

    Under our ``DataLoader`` it keeps the data's blocks together, deals whole batches to the ranks,
    and resumes on any number of them. The number of batches varies by epoch, so it has no ``len``.

    Args:
        lengths: Each sample's length, a function of a sample, or the name of a column that holds
            either the sequence or its length. A column of records, or of arrays that grow along
            another axis than their first, is refused.
        max_tokens: The most that a batch's rows times its longest length may be.
        max_samples: The most samples in a batch.
        shuffle: Whether each epoch has a new order.
    """

    def __init__(
        self,
        lengths: Sequence[int] | Array | str | Callable[[Any], int],
        max_tokens: int,
        *,
        max_samples: int | None = None,
        shuffle: bool = True,
    ) -> None:
        for name, value in (("max_tokens", max_tokens), ("max_samples", max_samples)):
            whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not (whole and int(value or 0) > 0) and (value is not None or name == "max_tokens"):
                raise ValueError(f"{name} must be an integer from 1 up, not {value!r}.")
        self._lengths = (
            lengths if isinstance(lengths, str) or callable(lengths) else _array(lengths)
        )
        self._buckets = Buckets(int(max_tokens), max_samples and int(max_samples), bool(shuffle))

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the batches of epoch 0 of seed 0, or of the loader that draws from a wrapper."""
        lengths, buckets, (seed, epoch) = self._lengths, self._buckets, SAMPLER_EPOCH.get()
        if not isinstance(lengths, np.ndarray):
            raise TypeError(
                "A BucketSampler that measures samples works only as the batch_sampler of "
                "aioloader.DataLoader. Elsewhere, give it a sequence of lengths."
            )
        if len(over := np.flatnonzero(lengths > buckets.length)):
            raise ValueError(f"Sample {over[0]}: {too_long(lengths[over[0]], buckets.length)}")
        size = len(lengths)
        order = shuffled(size, size, epoch_key(seed, epoch)) if buckets.shuffle else in_order(size)
        keys, formed, seen = order.at(np.arange(size)), 0, _PIECE
        while len(keys):
            if (count := buckets.group_size(lengths[keys[:seen]])) is None and seen < len(keys):
                seen *= 2
                continue
            group, keys = keys[:count], keys[count or len(keys) :]
            for places in buckets.fit(lengths[group], derive_seed(seed, epoch, formed)):
                formed += 1
                yield group[places].tolist()


def too_long(length: int, max_tokens: int) -> str:
    return (
        f"A sample of length {length} does not fit max_tokens={max_tokens}. Raise that, or cut it."
    )


def _array(lengths: Any) -> Indices:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(
            "lengths must be a sequence of integers from 0 up, a column's name or a function of a "
            f"sample, but it has {array.dtype} values of shape {array.shape}."
        )
    return array.astype(np.int64)
