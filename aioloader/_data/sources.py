"""The nodes at the bottom of a tree that hold data themselves: files and arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.layout import SMALL_BYTES, Layout
from aioloader._base.waiting import Once
from aioloader._data.context import SampleContext
from aioloader._data.keys import Keys, as_indices, in_bulk
from aioloader._data.node import Node, Traits
from aioloader._formats.lazy import Lazy
from aioloader._formats.source import Listing, ListingSource, Source
from aioloader._storage.scheduler import current_scheduler

if TYPE_CHECKING:
    from aioloader._storage.storage import Storage

_MOST_DECODED_BYTES = 8 * SMALL_BYTES
"""Files that expand to more than this do not count as small, however well they compress."""


class ReaderCall(NamedTuple):
    """How a user asked for a source."""

    name: str
    files: Any
    arguments: Mapping[str, Any]
    """The other arguments that decide what a sample holds. None of them is a secret."""


class SourceNode(Node):
    """The samples of one format's ``Source``."""

    traits = Traits(is_stored=True, gathers=True, needs_workers=True, reads_in_bulk=True)

    def __init__(
        self,
        source: Source | Lazy,
        call: ReaderCall | None = None,
        *,
        is_open: bool = False,
        storage: "Storage | None" = None,
    ) -> None:
        """``storage`` is the source's own, whose cache its blocks pass through."""
        self.call = call
        self._source, self._storage = source, storage
        self._layout: Layout | None = None
        self._opened = Once(is_open)
        self._rows = self.source.layout.rows if is_open else 0

    @property
    def source(self) -> Source:
        source = self._source
        if isinstance(source, Lazy):
            source = self._source = cast(Source, source.value)
        return source

    async def open(self) -> None:
        await self._opened.run(self._open_source)

    async def _open_source(self) -> None:
        with current_scheduler():  # Connections stay open from one step to the next.
            await self.source.open()
        self._rows = self.source.layout.rows

    @property
    def is_open(self) -> bool:
        return self._opened.done

    def __len__(self) -> int:
        self.open_blocking()
        return self._rows

    def layout(self) -> Layout:
        if self._layout is None:
            own = self.source.layout
            size = _local_bytes(own, self.listing())
            self._layout = replace(own, local_bytes=size, cheap_rows=not own.costly)
        return self._layout

    def listing(self) -> Listing:
        source = self.source
        return source.listing() if isinstance(source, ListingSource) else Listing.of(source.files)

    def make_room_for_window(self, blocks: int) -> None:
        """Refuse a cache that cannot hold a shuffle window, or have a temporary one grow."""
        layout = self.source.layout
        if self._storage is not None and layout.costly:
            # A window that is wider than the format's own is let through, as it is only slower.
            needed = min(blocks, layout.window, layout.blocks) * layout.block_bytes
            self._storage.check_window(needed, self.listing().names[0])

    def make_room_for_all(self) -> None:
        """Have a temporary cache hold all the decoded blocks at once."""
        layout = self.layout()
        if self._storage is not None and layout.costly and layout.cache_bytes is None:
            self._storage.check_room(layout.decoded_bytes, "the decoded files")

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self.source.hold(self._indices(keys))

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        with in_bulk(keys):
            samples = self.source.read(self._indices(keys))
        yield from samples

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self.source.gather(self._indices(keys), allocate)

    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        return self.source.dtypes

    def select(self, columns: Sequence[str]) -> Node | None:
        return SourceNode(self.source.select(columns), is_open=True, storage=self._storage)

    def locate(self, key: Any) -> str | None:
        return self.source.locate(int(self._indices([key])[0]))

    def _indices(self, keys: Keys) -> Indices:
        return as_indices(keys, len(self))


def _local_bytes(layout: Layout, listing: Listing) -> int | None:
    """Return the size that a source's files count as, for ``Layout.local_bytes``."""
    if not layout.costly:
        return sum(listing.sizes)
    if listing.remote:
        return None
    decoded = layout.decoded_bytes
    # A few columns of large files are small data too.
    size = min(sum(listing.sizes), decoded)
    if size <= SMALL_BYTES and decoded <= _MOST_DECODED_BYTES:
        return size
    # A subset of large data is small if its blocks are, and if the cache has room for them.
    return decoded if layout.cache_bytes is None or layout.cache_bytes >= 2 * SMALL_BYTES else None
