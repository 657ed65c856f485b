"""The array types that cross layers, and small operations on them."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]
Indices: TypeAlias = npt.NDArray[np.int64]

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Works like ``np.empty``. In a worker, a large array lands in the slot that the consumer maps."""

_ITEMS_SIZED = 8


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """Return ``range(start, start + length)`` for each pair, joined."""
    ends = lengths.cumsum()
    joined: Indices = (starts + lengths - ends).repeat(lengths)
    joined += np.arange(len(joined))
    return joined


def edges_of(counts: Indices | Sequence[int]) -> Indices:
    """Return where each run of these lengths starts, and where the last one ends."""
    edges = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=edges[1:])
    return edges


def grouped(labels: Indices) -> list[tuple[int, Indices]]:
    """Return each distinct label, in ascending order, with the ascending places that have it."""
    if len(labels) and not np.count_nonzero(labels != labels[0]):
        return [(int(labels[0]), np.arange(len(labels)))]
    order = labels.argsort(kind="stable")
    ordered = labels[order]
    starts = np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1)).tolist()
    spans = itertools.pairwise([*starts, len(labels)])
    return [(int(ordered[start]), order[start:end]) for start, end in spans]


def distinct(values: Indices) -> Indices:
    """Return the values sorted, each once. ``np.unique`` would import ``numpy.ma`` in a worker."""
    ordered = np.sort(values)
    keep = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=keep[1:])
    return ordered.compress(keep)


def rough_size(value: Any, depth: int = 8) -> int:
    """Estimate the bytes of a value. A long list is judged by a few items from all over it."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if type(value) in (int, float, str, bytes):
        return sys.getsizeof(value)
    if not isinstance(value, (list, tuple)) and isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        if not (value and depth):
            return sys.getsizeof(value)
        some, size = value[:: len(value) // _ITEMS_SIZED or 1], 0
        for item in some:
            size += item.nbytes if type(item) is np.ndarray else rough_size(item, depth - 1)
        return size * len(value) // len(some)
    if hasattr(type(value), "getbands"):  # A Pillow image.
        return int(value.width * value.height * len(value.getbands()))
    known = getattr(value, "nbytes", None)  # A tensor, or a class that knows its size.
    if isinstance(known, int):
        return known
    if depth and dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return rough_size(fields, depth - 1)
    if depth and hasattr(value, "__dict__"):
        return sys.getsizeof(value) + rough_size(vars(value), depth - 1)
    return sys.getsizeof(value)


def arrow_dtype(kind: Any) -> np.dtype[Any] | None:
    """Return the dtype of a pyarrow type of number or time, and ``None`` for any other."""
    types = sys.modules["pyarrow"].types
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind):
        letter = "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if kind.bit_width == 32 else "datetime64[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None
