"""Moving large arrays into their batch as soon as each sample is read.

The array is still in the processor's cache then, and its memory is free for the next sample.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np

from aioloader._base.arrays import Allocate, Array

_LARGE_BYTES = 64 << 10
_WHOLE = object()
"""The field of a sample that is itself an array."""


class EarlyStacks:
    """One batch's stacks. Samples that are unlike the first are left for collation to judge."""

    def __init__(self, allocate: Allocate, rows: int) -> None:
        self._allocate = allocate
        self._rows = rows
        self._stacks: dict[Any, tuple[Array, list[Array]]] | None = None

    def filling(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield the samples, with their large arrays replaced by rows of the stacks."""
        if self._stacks is None:
            first = next(samples)
            self._stacks = {
                field: (self._allocate((self._rows, *value.shape), value.dtype), [])
                for field, value in _fields(first)
                if _is_large(value)
            }
            yield self._moved(first) if self._stacks else first
            del first
        yield from map(self._moved, samples) if self._stacks else samples

    def stack_of(self, values: Sequence[Any]) -> Array | None:
        """Return the stack whose rows are exactly these values."""
        for stack, rows in (self._stacks or {}).values():
            if len(values) == len(rows) == len(stack) and all(map(operator.is_, values, rows)):
                return stack
        return None

    def _moved(self, sample: Any) -> Any:
        fields = dict(_fields(sample))
        for field, (stack, rows) in (self._stacks or {}).items():
            value = fields.get(field)
            if _is_large(value) and (value.shape, value.dtype) == (stack.shape[1:], stack.dtype):
                row = fields[field] = stack[len(rows)]
                row[...] = value
                rows.append(row)
        if type(sample) is dict:
            return fields
        if type(sample) in (tuple, list):
            return type(sample)(fields.values())
        return fields[_WHOLE]


def _fields(sample: Any) -> Iterable[tuple[Any, Any]]:
    if type(sample) is dict:
        return sample.items()
    return enumerate(sample) if type(sample) in (tuple, list) else [(_WHOLE, sample)]


def _is_large(value: Any) -> TypeGuard[Array]:
    return type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES and value.ndim > 0
