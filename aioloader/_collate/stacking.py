"""Moving large arrays into their batch as soon as each sample is read.

The array is still in the processor's cache then, and its memory is free for the next sample.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array

_LARGE_BYTES = 64 << 10
_WHOLE = object()
"""The field of a sample that is itself an array."""

_Stacks = dict[Any, tuple[Array, list[Array]]]
"""For each field, its stack and the rows that are filled."""


class EarlyStacks:
    """The arrays of one batch, filled row by row while its samples are read.

    The first sample decides which fields have a stack. A later value of another shape or dtype
    stays where it is, so that collation can convert it or report it.
    """

    def __init__(self, allocate: Allocate, rows: int) -> None:
        self._allocate = allocate
        self._rows = rows
        self._stacks: _Stacks | None = None

    def filling(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Yield ``add(sample)`` for each sample. It is free if the first has no large array."""
        if self._stacks is None:
            yield self.add(next(samples))
        yield from map(self.add, samples) if self._stacks else samples

    def add(self, sample: Any) -> Any:
        """Return the sample, with its large arrays replaced by rows of the stacks."""
        if self._stacks is None:
            arrays = ((field, self.as_array(value)) for field, value in _fields(sample))
            self._stacks = {
                field: (self._stack_like(array), []) for field, array in arrays if _is_large(array)
            }
        return self._moved(sample, self._stacks) if self._stacks else sample

    def as_array(self, value: Any) -> Any:
        """Return the value. A subclass returns an array that views it, if it is a tensor."""
        return value

    def stack_of(self, values: Sequence[Any]) -> Array | None:
        """Return the stack whose rows are exactly these values."""
        for stack, rows in (self._stacks or {}).values():
            if len(values) == len(rows) == len(stack) and all(map(operator.is_, values, rows)):
                return stack
        return None

    def _stack_like(self, first: Array) -> Array:
        return self._allocate((self._rows, *first.shape), first.dtype)

    def _moved(self, sample: Any, stacks: _Stacks) -> Any:
        kind = type(sample)
        fields = sample.copy() if kind is dict else dict(_fields(sample))
        for field, (stack, rows) in stacks.items():
            value, row = self.as_array(fields.get(field)), stack[len(rows)]
            if type(value) is np.ndarray and value.shape == row.shape and value.dtype == row.dtype:
                row[...] = value
                fields[field] = row
                rows.append(row)
        if kind is dict:
            return fields
        return kind(fields.values()) if kind in (tuple, list) else fields[_WHOLE]


def _fields(sample: Any) -> Iterable[tuple[Any, Any]]:
    if type(sample) is dict:
        return sample.items()
    return enumerate(sample) if type(sample) in (tuple, list) else [(_WHOLE, sample)]


def _is_large(value: Any) -> bool:
    numeric = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return numeric and value.nbytes >= _LARGE_BYTES
