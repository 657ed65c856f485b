"""A list of Python objects that all workers share."""

import pickle
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

T = TypeVar("T")


class SharedList(Sequence[T]):
    """A read-only list packed in one buffer that all workers share.

    Reading a plain list writes to its items' reference counts, so each worker comes to own a
    copy. Here every access makes a new object instead.
    """

    def __init__(self, items: Iterable[T]) -> None:
        packed, ends = bytearray(), array("q", [0])
        for item in items:
            if isinstance(item, str) and type(item) is str:
                packed += b"s" + item.encode(errors="surrogatepass")
            else:
                packed += b"p" + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            ends.append(len(packed))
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
        item = self._packed.data[self._edges.item(at) : self._edges.item(at + 1)]
        if item[0] == ord("s"):
            return str(item[1:], errors="surrogatepass")
        return pickle.loads(item[1:])

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items>"
