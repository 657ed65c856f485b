"""Copying a stream's sample as it is read, because a stream may refill one buffer for the next."""

import sys
from typing import Any

import numpy as np

from aioloader._collate.tree import SCALARS, map_leaves

_REPLY_METHODS = ("set_result", "wait", "put_nowait")
_PLAIN = frozenset({*SCALARS, np.ndarray})


class _IsRequest(Exception):
    """The sample holds a future, an event or a queue, on which its producer awaits a reply."""


def copy_sample(sample: Any) -> Any:
    """Return a sample whose arrays, tensors and containers no longer belong to the stream.

    Other objects are kept as they are. So is all of a request, whose producer may be waiting
    to find the answer in that very object.
    """
    # Most samples are flat, and a generator's are copied twice, so they skip the general walk.
    if type(sample) is dict and _PLAIN.issuperset(map(type, sample.values())):
        return {name: _copy_leaf(value) for name, value in sample.items()}
    if type(sample) is tuple and _PLAIN.issuperset(map(type, sample)):
        return tuple(map(_copy_leaf, sample))
    try:
        return map_leaves(_copy_leaf, sample)
    except _IsRequest:
        return sample


def _copy_leaf(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, np.ndarray):
        refillable = value.flags.writeable and not isinstance(value, np.memmap)
        return value.copy("K") if refillable else value
    if kind in (list, bytearray, np.void):
        return value.copy()
    if kind is memoryview:
        return np.array(value).data
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.clone()
    if any(hasattr(kind, method) for method in _REPLY_METHODS):
        raise _IsRequest
    return value
