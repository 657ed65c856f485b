"""``BucketSampler``, whose batches hold samples of like lengths."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Array, Indices
from aioloader._order.fitting import Buckets, decode_lengths, encode_lengths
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
            another axis than their first, is refused. Lengths may be floats, such as seconds.
        max_tokens: The most that a batch's rows times its longest length may be.
        max_samples: The most samples in a batch.
        shuffle: Whether each epoch has a new order.
    """

    def __init__(
        self,
        lengths: Sequence[float] | Array | str | Callable[[Any], float],
        max_tokens: float,
        *,
        max_samples: int | None = None,
        shuffle: bool = True,
    ) -> None:
        is_number = isinstance(max_tokens, numbers.Real) and not isinstance(max_tokens, bool)
        if not (is_number and 0 < float(max_tokens) < math.inf):
            raise ValueError(f"max_tokens must be a number above 0, not {max_tokens!r}.")
        if max_samples is not None:
            is_whole = isinstance(max_samples, numbers.Integral) and not isinstance(
                max_samples, bool
            )
            if not (is_whole and max_samples > 0):
                raise ValueError(f"max_samples must be an integer from 1 up, not {max_samples!r}.")
            max_samples = int(max_samples)
        self._lengths = (
            lengths if isinstance(lengths, str) or callable(lengths) else _array(lengths)
        )
        self._buckets = Buckets(_plain(max_tokens), max_samples, bool(shuffle))

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the batches of epoch 0 of seed 0, or of the loader that draws from a wrapper."""
        lengths, buckets, (seed, epoch) = self._lengths, self._buckets, SAMPLER_EPOCH.get()
        if not isinstance(lengths, np.ndarray):
            raise TypeError(
                "A BucketSampler that measures samples works only as the batch_sampler of "
                "aioloader.DataLoader. Elsewhere, give it a sequence of lengths."
            )
        for index, reason in too_long(lengths, buckets.max_tokens).items():
            raise ValueError(f"Sample {index}: {reason}")
        size = len(lengths)
        order = shuffled(size, size, epoch_key(seed, epoch)) if buckets.shuffle else in_order(size)
        keys, formed, seen = order.at(np.arange(size)), 0, _PIECE
        while len(keys):
            count = buckets.group_size(lengths[keys[:seen]])
            if count is None and seen < len(keys):
                seen *= 2
                continue
            group, keys = keys[:count], keys[count or len(keys) :]
            places, edges = buckets.fit(lengths[group], derive_seed(seed, epoch, formed))
            formed, indices = formed + len(edges) - 1, group[places].tolist()
            for start, stop in itertools.pairwise(edges.tolist()):
                yield indices[start:stop]


def too_long(encoded: Indices, max_tokens: float) -> dict[int, str]:
    """Return the places of the lengths that fit no batch, each with the message for its sample."""
    lengths = decode_lengths(encoded)
    return {
        at: f"A sample of length {_plain(lengths[at])} does not fit max_tokens={max_tokens}. "
        "Raise that, or cut it."
        for at in np.flatnonzero(lengths > max_tokens).tolist()
    }


def _plain(number: float) -> float:
    """Return a number as an ``int`` if it is whole, so that 10 and 10.0 make the same state."""
    return int(number) if int(number) == number else float(number)


def _array(lengths: Any) -> Indices:
    array = np.asarray(lengths)
    is_numeric = array.dtype.kind in "iuf" or not array.size
    if array.ndim != 1 or not is_numeric:
        raise ValueError(
            "lengths must be a sequence of numbers from 0 up, a column's name or a function of a "
            f"sample, but it has {array.dtype} values of shape {array.shape}."
        )
    array = array.astype(np.float64)
    for index in np.flatnonzero(~np.isfinite(array) | (array < 0)).tolist():
        raise ValueError(
            f"lengths must be numbers from 0 up, but that of sample {index} is {array[index]:g}."
        )
    return encode_lengths(array)
