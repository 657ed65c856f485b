"""Copying a stream's sample as it is read, because a stream may refill one buffer for the next."""

import copy
import dataclasses
import sys
from collections.abc import MutableMapping
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None)})
_REPLY_METHODS = ("set_result", "wait", "put_nowait")
_DEEPEST = 16


class _IsRequest(Exception):
    """The sample holds a future, an event or a queue, on which its producer awaits a reply."""


def copy_sample(sample: Any) -> Any:
    """Return a sample whose arrays, tensors and containers no longer belong to the stream.

    Other objects are kept as they are. So is all of a request, whose producer may be waiting
    to find the answer in that very object.
    """
    try:
        return _copy(sample, _DEEPEST)
    except _IsRequest:
        return sample


def _copy(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE or not depth:
        return value
    if isinstance(value, np.ndarray):
        refillable = value.flags.writeable and not isinstance(value, np.memmap)
        return value.copy("K") if refillable else value
    if kind is list or kind is tuple:
        flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if flat else [_copy(item, depth - 1) for item in value])
    if kind is dict:
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    return _copy_object(value, depth - 1)


def _copy_object(value: Any, depth: int) -> Any:
    if isinstance(value, bytearray | np.void):
        return value.copy()
    if isinstance(value, memoryview):
        return memoryview(np.array(value).data)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.clone()
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_copy(item, depth) for item in value)
    if isinstance(value, MutableMapping) and hasattr(value, "copy"):
        twin = value.copy()
        twin.update({key: _copy(item, depth) for key, item in value.items()})
        return twin
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(twin, field.name, _copy(getattr(value, field.name), depth))
        return twin
    if any(hasattr(type(value), method) for method in _REPLY_METHODS):
        raise _IsRequest
    return value
