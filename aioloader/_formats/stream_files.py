"""The files of a stream, which are listed at open and otherwise left alone until they are read.

A rank reads few of a large corpus's files, so opening makes no request about any single one.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.errors import printable
from aioloader._base.work import yielding
from aioloader._data.files import Listing
from aioloader._data.stream_source import Mark
from aioloader._formats.finding import find_data_files
from aioloader._formats.manifest.stored import ShardList
from aioloader._formats.registry import manifest_among
from aioloader._storage.errors import ChangedError
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage


class StreamFiles:
    """The part of a ``StreamSource`` that is the same in every format."""

    format: ClassVar[str]
    """The format's name in the registry."""
    names: Sequence[str]

    def __init__(self, files: Files, columns: Sequence[str] | None, storage: Storage) -> None:
        self.pattern, self.columns, self.storage = files, columns, storage
        self.shards: ShardList | None = None
        """The manifest, if that is what names the files."""

    async def open(self) -> None:
        manifest = manifest_among(self.pattern)
        if manifest is None:
            files = await find_data_files(self.storage, self.pattern, self.format, lazily=True)
            listing = await to_thread.run_sync(_listing_of, files)
            self._files, self._listing, self.names = files, listing, listing.names
        else:
            shards = await ShardList.load(self.storage, manifest, self.format)
            listing, names = await to_thread.run_sync(lambda: (shards.listing(), shards.names))
            self.shards, self._listing, self.names = shards, listing, names

    def listing(self) -> Listing:
        return self._listing

    def sizes(self) -> Indices:
        return np.array(self._listing.sizes, np.int64)

    async def find(self, number: int, start: Mark = ()) -> File | None:
        """Return a file that is about to be read, or ``None`` if it only marks a folder.

        Every mark begins with its file's size, since in a file that has been edited it would
        point to other rows.
        """
        if self.shards is not None:
            file: File | None = await self.shards.find(number)
        else:
            file = await self.storage.confirm(self._files[number])
        if file is not None and start and start[0] != file.size:
            raise ChangedError(
                f"{printable(file.name)} had {start[0]:,} bytes when a position inside it was "
                f"saved, and now has {file.size:,}. Restore it, or start without the state. To "
                'pass over a bad row, leave it in place and use on_error="skip".'
            )
        return file


def _listing_of(files: Sequence[File]) -> Listing:
    names = [file.name for file in yielding(files)]
    sizes = [file.size for file in yielding(files)]
    return Listing(names, sizes, any(file.remote for file in yielding(files)))
