"""The nodes that read a user's own objects."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array
from aioloader._data.context import SampleContext
from aioloader._data.keys import Keys, as_indices, in_bulk
from aioloader._data.node import Node, Traits


class ArrayNode(Node):
    """The rows of arrays of one length, as tuples."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.arrays = arrays
        self.traits = Traits(gathers=all(one.dtype.kind in "biufc" for one in arrays))

    def __len__(self) -> int:
        return len(self.arrays[0])

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        with in_bulk(keys):
            indices = as_indices(keys, len(self))
        # Indexing by array copies, so a map that works in place cannot change the dataset.
        yield from zip(*(one[indices] for one in self.arrays), strict=True)

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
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

    def dtypes(self) -> dict[int, np.dtype[Any]]:
        return {place: _native(one.dtype) for place, one in enumerate(self.arrays)}


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
