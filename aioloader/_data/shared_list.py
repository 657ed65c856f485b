"""A list of Python objects that all workers share."""

import itertools
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.work import in_lists

T = TypeVar("T")

_TEXT = ord("s")
_UNPACKED_TOGETHER = 256


class SharedList(Sequence[T]):
    """A read-only list packed in one buffer that all workers share.

    Reading a plain list writes to its items' reference counts, so each worker comes to own a
    copy. Here every access makes a new object instead.
    """

    def __init__(self, items: Iterable[T]) -> None:
        packed, ends = bytearray(), array("q", [0])
        for some in in_lists(items):
            parts = list(map(_packed, some))
            ends.extend(itertools.accumulate(map(len, parts), initial=ends.pop()))
            packed += b"".join(parts)
        self._packed = np.frombuffer(packed, np.uint8)
        self._edges = np.frombuffer(ends, np.int64)

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        try:
            at = range(len(self))[index]
        except IndexError:
            raise IndexError(f"Index {index} is out of range for {len(self)} items.") from None
        return _unpacked(self._packed.data[self._edges.item(at) : self._edges.item(at + 1)])

    def __iter__(self) -> Iterator[T]:
        for first in range(0, len(self), _UNPACKED_TOGETHER):
            yield from self._take(np.arange(first, min(first + _UNPACKED_TOGETHER, len(self))))

    def _take(self, indices: Indices) -> list[T]:
        """Return several items. The indices must be in range, and not negative."""
        packed = self._packed.data
        starts, ends = self._edges[indices].tolist(), self._edges[indices + 1].tolist()
        return [_unpacked(packed[start:end]) for start, end in zip(starts, ends, strict=True)]

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items>"


def _packed(item: object) -> bytes:
    if type(item) is str:
        return b"s" + item.encode("utf-8", "surrogatepass")
    return b"p" + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)


def _unpacked(item: memoryview) -> Any:
    if item[0] == _TEXT:
        return str(item[1:], "utf-8", "surrogatepass")
    return pickle.loads(item[1:])
