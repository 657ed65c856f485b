"""The file of a manifest: what it holds, finding the shards that it lists, and writing one.

Version 1 is the JSON object of ``Manifest``, compressed with gzip. Version 2 adds ``nulls``
to the summary of a Parquet set.
"""

import gzip
import hashlib
import io
import posixpath
import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.column_rules import Rules
from aioloader._base.errors import DataError, printable
from aioloader._base.layout import Layout
from aioloader._data.files import FileNode, Listing
from aioloader._formats import MANIFEST_SUFFIX
from aioloader._storage.bulk import fingerprint, map_concurrently
from aioloader._storage.errors import ChangedError
from aioloader._storage.protocol import File, Location
from aioloader._storage.storage import Storage

VERSION = 2
MAX_BYTES = 256 << 20
"""The most that a manifest may take, compressed or not. That is about a million shards."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]


class Shard(msgspec.Struct, frozen=True, gc=False):
    """One file of the set."""

    path: str
    """Where it is, relative to the manifest's folder."""
    size: _Count
    version: str
    """Its ``File.version`` where it was indexed. A copy has another."""
    fingerprint: str
    """A hash of some of its bytes, by which a copy is recognised."""
    block_rows: list[_Count]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """All that a loader needs to know of a set before it reads the first sample."""

    version: int
    format: str
    location: str
    """The ``location_digest`` of where it was written, which tells the original from a copy."""
    schema: dict[str, str]
    dtypes: dict[str, str]
    window: Annotated[int, msgspec.Meta(ge=1, lt=1 << 48)]
    block_bytes: _Count
    summary: dict[str, Any] | None = None
    """What a ``SummarizingNode`` has worked out from all the files together."""
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]


class _Versioned(msgspec.Struct):
    version: int


@runtime_checkable
class SummarizingNode(Protocol):
    """A ``FileNode`` whose samples or layout depend on all its files together, as Parquet's do.

    A manifest keeps the summary, and passes it to the constructor of each shard's node as
    ``summary=``.
    """

    def summary(self) -> dict[str, Any]:
        """Return what the files agree on, as JSON whose size does not grow with their number."""

    def rules_in_summary(self) -> Rules:
        """Return the ``column_rules`` of the whole set. The node need not be open."""

    @staticmethod
    def block_sizes(
        summary: Mapping[str, Any], columns: Sequence[str] | None, block_rows: Indices
    ) -> tuple[int, int]:
        """Return the whole set's ``Layout.window`` and ``block_bytes`` with these columns."""


def location_digest(name: str) -> str:
    """Identify a path or a URL without revealing it, since a manifest may be published."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]


def encode(manifest: Manifest) -> bytes:
    text = msgspec.json.encode(manifest)
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take over {MAX_BYTES >> 20} MiB. Write several, for parts of "
            "the set, and join their datasets with +."
        )
    return gzip.compress(text, 6, mtime=0)


def decode(data: bytes, name: str) -> Manifest:
    """Parse and check the bytes of the file with this name, or raise ``DataError``."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            text = file.read(MAX_BYTES + 1)
        check_size(len(text), name)
        version = msgspec.json.decode(text, type=_Versioned).version
        if not 1 <= version <= VERSION:
            raise DataError(
                f"{name} is a manifest of version {version}, and this aioloader reads up to "
                f"version {VERSION}. Upgrade aioloader, or write the manifest again."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        msgspec.DecodeError,
        RecursionError,
    ) as error:
        raise damaged(name, str(error)) from None
    for shard in manifest.shards:
        if not is_below(shard.path):
            raise DataError(f"{name} lists {shard.path!r}, which is not inside its folder.")
    return manifest


def damaged(name: str, reason: str) -> DataError:
    return DataError(
        f"{name} is damaged, or is not a manifest ({reason}). "
        "Write it again with `aioloader index --manifest`."
    )


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise DataError(f"{name} holds over {MAX_BYTES >> 20} MiB, the most that a manifest may.")


def is_below(path: str) -> bool:
    """Return whether a relative path stays inside the folder that it starts from."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


class ShardList:
    """A loaded manifest, which finds each of its shards when it is asked to."""

    def __init__(self, storage: Storage, file: File, manifest: Manifest) -> None:
        self.file, self.manifest = file, manifest
        self._storage = storage
        self._is_original = manifest.location == location_digest(file.name)

    @classmethod
    async def load(cls, storage: Storage, location: Location, format: str | None = None) -> Self:
        """Read the manifest at a path or URL. It must be of this format, if one is given."""
        file, *others = await storage.find(location)
        if others:
            raise ValueError(
                f"{printable(others[0].name)} is a second manifest. Read each by itself, and join "
                "the datasets with +."
            )
        check_size(file.size, file.name)
        data = await file.aread(0, file.size)
        manifest = await to_thread.run_sync(decode, data, file.name)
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
        shard, storage = self.manifest.shards[number], self._storage
        # The first process to check a remote shard leaves its version in the cache for the others.
        tag = f"shard {number}"
        shares = storage.shares_notes and self.file.remote
        version = await storage.recall(self.file, tag) if shares else None
        if version:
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


def relative_paths(name: str, files: Sequence[File]) -> list[str]:
    """Return the files' paths from the folder of a manifest with this name, which they are in."""
    if not name.endswith(MANIFEST_SUFFIX):
        raise ValueError(f"Readers know a manifest by its suffix. Name it {name}{MANIFEST_SUFFIX}.")
    folder = _normal(name).rpartition("/")[0] + "/"
    paths = [_normal(file.name).removeprefix(folder) for file in files]
    for file, path in zip(files, paths, strict=True):
        if not is_below(path):
            raise ValueError(
                f"{file.name} is not inside {folder}. Write the manifest into the shards' folder, "
                "or one above it."
            )
        if path != path.encode(errors="replace").decode():
            raise ValueError(f"The name of {file.name} is not UTF-8. Rename the file.")
    return paths


async def write_manifest(
    storage: Storage, location: str, format: str, node: FileNode, files: Sequence[File]
) -> str:
    """Describe a node that is open with all its columns over ``files``, and return the name."""
    name = await to_thread.run_sync(storage.name_of, location)
    if list(node.names) != [file.name for file in files]:
        raise ValueError("Files came or went while the set was being indexed. Run it again.")
    layout = node.layout()
    rows = zip(
        relative_paths(name, files),
        files,
        await map_concurrently(fingerprint, files),
        _blocks_by_file(layout),
        strict=True,
    )
    summary = node.summary() if isinstance(node, SummarizingNode) else None
    manifest = Manifest(
        version=VERSION,
        format=format,
        location=location_digest(name),
        schema=dict(node.schema),
        dtypes={column: dtype.str for column, dtype in node.dtypes().items()},
        window=layout.window,
        block_bytes=layout.block_bytes,
        summary=summary,
        shards=[
            Shard(path, file.size, file.version, probes, blocks)
            for path, file, probes, blocks in rows
        ],
    )
    await storage.write(location, await to_thread.run_sync(encode, manifest))
    return name


def _normal(name: str) -> str:
    return name if "://" in name else posixpath.normpath(name)


def _blocks_by_file(layout: Layout) -> list[list[int]]:
    """Split a layout's blocks between its files. An empty block may go to either neighbour."""
    ends = edges_of(layout.block_rows)[1:].searchsorted(layout.file_rows.cumsum(), side="right")
    return [blocks.tolist() for blocks in np.split(layout.block_rows, ends[:-1])]
