"""Getting each file's index from the cache, from a sidecar beside the file, or else by a scan."""

import contextlib
import posixpath
import sys
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Generic, Protocol, Self, TypeAlias, TypeVar
from urllib.parse import unquote

import anyio
from anyio import to_thread

from aioloader._base.bars import progress_bar
from aioloader._base.errors import DataError, logged_fallback, printable
from aioloader._base.layout import BLOCK_BYTES
from aioloader._formats import SIDECAR_SUFFIX
from aioloader._formats.decoding import (
    threads,
)
from aioloader._storage.bulk import fingerprint, map_concurrently
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import current_scheduler
from aioloader._storage.storage import Storage, publish

Advance: TypeAlias = Callable[[int], object]
"""Moves the progress bar on by some of a file's stored bytes."""


class BadIndex(Exception):
    """Says why a stored index cannot be used."""


class StoredIndex(Protocol):
    """What the catalog needs of any format's index."""

    @property
    def rows(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """A hash of some of the file's bytes. Only an index from a sidecar has one."""

    def with_fingerprint(self, fingerprint: str) -> Self: ...

    def to_bytes(self) -> bytes: ...


IndexT = TypeVar("IndexT", bound=StoredIndex, covariant=True)


class Indexer(Protocol[IndexT]):
    """Makes and loads the indexes of one format."""

    @property
    def tag(self) -> str:
        """What its indexes are named for in the cache."""

    @property
    def way_to_spare_downloads(self) -> str:
        """The advice for remote files with no sidecar. It is empty if a scan downloads little."""

    async def scan(self, file: File, limiter: anyio.CapacityLimiter, advance: Advance) -> IndexT:
        """Index a file, with any long work on the limiter's threads."""

    async def load(self, data: bytes, file: File) -> IndexT:
        """Parse this file's stored index, or raise ``BadIndex``."""

    def check_head(self, head: bytes, index_bytes: int, file: File) -> None:
        """Raise ``BadIndex`` unless this file's index could start so and be so large."""


class SidecarNode(Protocol):
    """The node of a format whose ``index`` is ``"sidecar"``, as the commands use it."""

    async def write_sidecars(self) -> list[str | DataError]:
        """Write an index beside each sound file. Return its name, or else the file's damage."""

    async def check_indexes(self) -> None:
        """Scan the open files afresh, and raise ``DataError`` if a stored index says otherwise."""


def check_size(indexed_bytes: int, stored_bytes: int) -> None:
    """Raise ``BadIndex`` unless a file has the size that it had when it was indexed."""
    if indexed_bytes != stored_bytes:
        raise BadIndex(
            f"it is out of date: the shard had {indexed_bytes:,} bytes and now has {stored_bytes:,}"
        )


def mismatch(file: File) -> DataError:
    return DataError(f"{file.name} does not match its index. Run `aioloader index` again.")


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Advance]:
    """Lend a function that advances a bar, which is drawn on a terminal only."""
    if not (total_bytes and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    with progress_bar(total=total_bytes, desc="Indexing", unit="B", unit_scale=True) as bar:
        yield bar.update


async def _load_sidecar(storage: Storage, file: File, indexer: Indexer[IndexT]) -> IndexT | None:
    """Return the file's sidecar index if there is one. Raise ``BadIndex`` if it does not fit.

    A remote shard is compared by size alone, because a look at its bytes would cost each rank
    a download from every shard. Any other change that moves a row is found when it is read.
    """
    try:
        data = await storage.read_small_beside(file, _sidecar_name(file))
        if data is None:
            data = await _read_large_sidecar(file, indexer)
    except (FileNotFoundError, PermissionError):
        # A presigned URL opens one object, and S3 answers 403 for a key that one may not list.
        return None
    except (OSError, DataError) as error:
        raise BadIndex(f"it cannot be read ({str(error).rstrip('.')})") from None
    index = await indexer.load(data, file)
    # With no row to read, nothing would show a change later.
    compare = not file.remote or not index.rows
    if compare and index.fingerprint != await fingerprint(file):
        raise BadIndex("it is out of date: the shard has other content")
    return index


async def _save_sidecar(file: File, index: StoredIndex) -> str:
    """Write the file's sidecar, and return its path or URL."""
    data = await to_thread.run_sync(index.with_fingerprint(await fingerprint(file)).to_bytes)
    await publish(file, _sidecar_name(file), data)
    return file.name + SIDECAR_SUFFIX


async def _read_large_sidecar(file: File, indexer: Indexer[IndexT]) -> bytes:
    """Read a large sidecar, but only once its header has accounted for its size."""
    sidecar = await file.sibling(_sidecar_name(file))
    head = await sidecar.aread(0, min(sidecar.size, BLOCK_BYTES))
    indexer.check_head(head, sidecar.size, file)
    return head + await sidecar.aread(len(head), sidecar.size - len(head))


def _sidecar_name(file: File) -> str:
    name = posixpath.basename(file.name) + SIDECAR_SUFFIX
    return unquote(name) if file.name.startswith(("http://", "https://")) else name


_FILES_AT_ONCE = 16
"""Each file's scan reads ahead, so this bounds a scan's memory."""


class Catalog(Generic[IndexT]):
    """Gets each file's index from the cache, from a sidecar or, failing those, by a scan.

    It serves one dataset, and warns once of what went wrong on the way.
    """

    def __init__(self, indexer: Indexer[IndexT], storage: Storage) -> None:
        self._indexer, self._storage = indexer, storage
        self._refused: list[str] = []
        self.scanned: set[int] = set()
        """The numbers of the files for which ``indexes`` found no stored index."""

    async def indexes(self, files: Sequence[File]) -> list[IndexT]:
        """Return each file's index, with one warning at most about those that need a scan."""
        stored = await map_concurrently(self._stored, files)
        self.scanned = {number for number, index in enumerate(stored) if index is None}
        missing = [files[number] for number in sorted(self.scanned)]
        self._warn(missing)
        with self._scanner(missing) as scan_one:
            scanned = iter(await map_concurrently(scan_one, missing, most=_FILES_AT_ONCE))
        return [index or next(scanned) for index in stored]

    async def rescan(self, file: File) -> IndexT:
        """Scan a file whatever index is stored for it."""
        with self._scanner([file]) as scan_one:
            return await scan_one(file)

    async def write_sidecars(self, files: Sequence[File]) -> list[str | DataError]:
        """Scan each file afresh, and return its sidecar's name, or else its damage."""

        async def write(file: File) -> str | DataError:
            try:
                return await _save_sidecar(file, await scan_one(file))
            except DataError as error:
                return error

        with self._scanner(files) as scan_one:
            return await map_concurrently(write, files, most=_FILES_AT_ONCE)

    @contextlib.contextmanager
    def _scanner(self, files: Sequence[File]) -> Iterator[Callable[[File], Awaitable[IndexT]]]:
        limiter = threads()

        async def scan_one(file: File) -> IndexT:
            index = await self._indexer.scan(file, limiter, advance)
            await self._remember(file, index)
            return index

        with (
            current_scheduler() as scheduler,
            scheduler.scanning() if files else contextlib.nullcontext(),
            _progress(sum(file.size for file in files)) as advance,
        ):
            yield scan_one

    async def _stored(self, file: File) -> IndexT | None:
        data = await self._storage.recall(file, self._indexer.tag)
        if data:
            with logged_fallback("A cached index is unusable, so it is made again.", BadIndex):
                return await self._indexer.load(data, file)
        try:
            index = await _load_sidecar(self._storage, file, self._indexer)
        except BadIndex as reason:
            self._refused.append(f"{file.name}{SIDECAR_SUFFIX} is ignored, because {reason}.")
            return None
        if index is not None and self._storage.shares_notes:
            await self._remember(file, index)
        return index

    async def _remember(self, file: File, index: StoredIndex) -> None:
        await self._storage.remember(
            file, self._indexer.tag, await to_thread.run_sync(index.to_bytes)
        )

    def _warn(self, missing: Sequence[File]) -> None:
        parts = sorted(self._refused)[:1]
        if len(self._refused) > 1:
            parts.append(f"So are {len(self._refused) - 1} more.")
        way_out = self._indexer.way_to_spare_downloads
        remote = [file for file in missing if file.remote and way_out]
        if remote and self._storage.shares_notes:
            # The text names no shard, so that Python shows it once however many there are.
            parts = [
                "Shards that a manifest lists have no sidecar index that fits, so each is "
                "downloaded whole when it is first needed. Copy the sidecars with the shards."
            ]
        elif remote:
            size = sum(file.size for file in remote) / 1e6
            parts.append(
                f"{len(remote)} remote file(s), starting with {remote[0].name}, have no sidecar "
                f"index, so all their {size:,.1f} MB are downloaded before the first batch. "
                f"{way_out}"
            )
        elif parts:
            parts.append("Run `aioloader index` again to spare the scan.")
        if parts:
            warnings.warn(printable(" ".join(parts)), stacklevel=1)
