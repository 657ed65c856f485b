"""Data in memory that all workers share."""

import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from aioloader._base.arrays import Allocate
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.keys import Keys, as_indices, in_bulk

T = TypeVar("T")


class ArrayDataset(Dataset):
    """Rows of arrays of one length. A sample is a tuple with a row of each."""

    _needs_workers = False

    def __init__(self, *arrays: Any) -> None:
        self.arrays = tuple(np.asarray(one) for one in arrays)
        lengths = [one.shape[0] if one.ndim else None for one in self.arrays]
        if len(set(lengths)) != 1 or None in lengths:
            raise ValueError(
                f"ArrayDataset needs one or more arrays of one length, but got lengths {lengths}."
            )
        self._gathers = all(one.dtype.kind in "biufc" for one in self.arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def _read(self, keys: Keys) -> Iterator[Any]:
        with in_bulk(keys):
            indices = as_indices(keys, len(self))
        # Indexing by array copies, so a map that works in place cannot change the dataset.
        yield from zip(*(one[indices] for one in self.arrays), strict=True)

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        indices = as_indices(keys, len(self))
        columns = []
        for one in self.arrays:
            column = allocate((len(indices), *one.shape[1:]), _native(one.dtype))
            if one.flags.c_contiguous:
                np.take(one, indices, axis=0, out=column, mode="clip")
            else:  # np.take would first copy the whole array.
                column[...] = one[indices]
            columns.append(column)
        return tuple(columns)

    def _dtypes(self) -> dict[int, np.dtype[Any]]:
        return {place: _native(one.dtype) for place, one in enumerate(self.arrays)}


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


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
