"""Finding the shards that a manifest lists, and noticing those that have changed."""

import warnings
from collections.abc import Sequence
from typing import Self

from anyio import to_thread

from aioloader._base.errors import printable
from aioloader._formats.common import fingerprint
from aioloader._formats.manifest import contents
from aioloader._formats.manifest.contents import Manifest
from aioloader._formats.source import Listing
from aioloader._storage.errors import ChangedError
from aioloader._storage.protocol import File, Location
from aioloader._storage.storage import Storage


class ShardList:
    """A loaded manifest, which finds each of its shards when it is asked to."""

    def __init__(self, storage: Storage, file: File, manifest: Manifest) -> None:
        self.file, self.manifest = file, manifest
        self._storage = storage
        self._is_original = manifest.location == contents.location_digest(file.name)

    @classmethod
    async def load(cls, storage: Storage, location: Location, format: str | None = None) -> Self:
        """Read the manifest at a path or URL. It must be of this format, if one is given."""
        file, *others = await storage.find(location)
        if others:
            raise ValueError(
                f"{printable(others[0].name)} is a second manifest. Read each by itself, and join "
                "the datasets with +."
            )
        contents.check_size(file.size, file.name)
        data = await file.aread(0, file.size)
        manifest = await to_thread.run_sync(contents.decode, data, file.name)
        if format not in (None, manifest.format):
            raise ValueError(
                printable(f"{file.name} lists {manifest.format} files, not {format} files.")
            )
        return cls(storage, file, manifest)

    def __len__(self) -> int:
        return len(self.manifest.shards)

    @property
    def names(self) -> Sequence[str]:
        return [self.name(number) for number in range(len(self))]

    def listing(self) -> Listing:
        shards = self.manifest.shards
        return Listing([one.path for one in shards], [one.size for one in shards], self.file.remote)

    def name(self, number: int) -> str:
        return self._known(number, self.manifest.shards[number].version).name

    def unchecked(self, number: int) -> File:
        """Return a shard with no request. Its version changes when the manifest does."""
        return self._known(number, None)

    async def find(self, number: int) -> File:
        """Return a shard as it is now, or raise if that is not what the manifest describes."""
        shard, storage, tag = self.manifest.shards[number], self._storage, f"shard {number}"
        shares = storage.shares_notes and self.file.remote
        if shares and (version := await storage.recall(self.file, tag)):
            return self._known(number, version.decode())
        file = await self.file.sibling(shard.path)
        if file.size != shard.size:
            raise self.changed(file, f"it had {shard.size:,} bytes and now has {file.size:,}")
        if file.version != shard.version:
            if await fingerprint(file) != shard.fingerprint:
                raise self.changed(file, "it has other content")
            if self._is_original:
                # The text names no shard, so that Python shows it once however many there are.
                warnings.warn(
                    f"Shards have been written again since {printable(self.file.name)} was, "
                    "though their sizes and the bytes that were compared are the same. Run "
                    "`aioloader index --manifest` again.",
                    stacklevel=1,
                )
        if shares:
            await storage.remember(self.file, tag, file.version.encode())
        return file

    def changed(self, file: File, how: str) -> ChangedError:
        return ChangedError(
            f"{file.name} has changed since {self.file.name} was written: {how}. "
            "Run `aioloader index --manifest` again."
        )

    def _known(self, number: int, version: str | None) -> File:
        shard = self.manifest.shards[number]
        return self._storage.known(self.file, shard.path, shard.size, version)
