"""The node behind ``dataset[a:b]``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Array
from aioloader._data.keys import Keys
from aioloader._data.node import Node
from aioloader._data.routing import SubsetNode


class SliceNode(SubsetNode):
    """The subset that a slice picks. Its keys are made at first use, so slicing opens nothing."""

    span: slice | None
    """The slice, until other keys are set."""

    def __init__(self, inner: Node, span: slice) -> None:
        span.indices(0)  # It raises for a step of 0 and for bounds that are not integers.
        super().__init__(inner, [])
        del self.keys
        self.span = span

    async def open(self) -> None:
        await super().open()
        await to_thread.run_sync(len, self)  # The workers then share one array of keys.

    def set_keys(self, keys: Sequence[Any] | Array) -> None:
        super().set_keys(keys)
        self.span = None

    def __getattr__(self, name: str) -> Keys:
        # On Python 3.11, a cached_property would hold one lock for all slices while files open.
        if name != "keys" or self.span is None:
            raise AttributeError(f"A SliceNode has no attribute {name!r}.")
        self.keys = np.arange(*self.span.indices(len(self.parts[0])), dtype=np.int64)
        return self.keys
