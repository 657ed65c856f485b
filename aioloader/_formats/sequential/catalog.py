"""Where each file's index comes from: the cache, a sidecar or, failing those, a scan."""

import contextlib
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence

from anyio import to_thread

from aioloader._base.errors import DataError, logged_fallback, printable
from aioloader._formats.common import map_concurrently
from aioloader._formats.finding import SIDECAR_SUFFIX
from aioloader._formats.sequential import sidecar
from aioloader._formats.sequential.index import BadIndex, Index
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._formats.sequential.scan import progress, scan, threads
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import current_scheduler
from aioloader._storage.storage import Storage

_FILES_AT_ONCE = 16
"""Each file's scan reads ahead, so this bounds a scan's memory."""


class Catalog:
    """Gets the indexes of one dataset's files, and warns once of what went wrong on the way."""

    def __init__(self, record_format: type[RecordFormat], storage: Storage) -> None:
        self._record_format, self._storage = record_format, storage
        # An index states its own version. Another tag would make users scan all their files again.
        self._tag = f"{record_format.kind} index 1"
        self._refused: list[str] = []
        self.scanned: set[int] = set()
        """The numbers of the files for which ``indexes`` found no stored index."""

    async def indexes(self, files: Sequence[File]) -> list[Index]:
        """Return each file's index, with one warning at most about those that need a scan."""
        stored = await map_concurrently(self._stored, files)
        self.scanned = {number for number, index in enumerate(stored) if index is None}
        missing = [files[number] for number in sorted(self.scanned)]
        self._warn(missing)
        with self._scanner(missing) as scan_one:
            scanned = iter(await map_concurrently(scan_one, missing, most=_FILES_AT_ONCE))
        return [index or next(scanned) for index in stored]

    async def rescan(self, file: File) -> Index:
        """Scan a file whatever index is stored for it."""
        with self._scanner([file]) as scan_one:
            return await scan_one(file)

    async def write_sidecars(self, files: Sequence[File]) -> list[str | DataError]:
        """Scan each file afresh, and return its sidecar's name, or else its damage."""

        async def write(file: File) -> str | DataError:
            try:
                return await sidecar.save(file, await scan_one(file))
            except DataError as error:
                return error

        with self._scanner(files) as scan_one:
            return await map_concurrently(write, files, most=_FILES_AT_ONCE)

    @contextlib.contextmanager
    def _scanner(self, files: Sequence[File]) -> Iterator[Callable[[File], Awaitable[Index]]]:
        limiter = threads()

        async def scan_one(file: File) -> Index:
            index = await scan(file, self._record_format, limiter, advance)
            await self._remember(file, index)
            return index

        with (
            current_scheduler() as scheduler,
            scheduler.scanning() if files else contextlib.nullcontext(),
            progress(sum(file.size for file in files)) as advance,
        ):
            yield scan_one

    async def _stored(self, file: File) -> Index | None:
        if data := await self._storage.recall(file, self._tag):
            with logged_fallback("A cached index is unusable, so it is made again.", BadIndex):
                return await Index.load(data, self._record_format, file.size)
        try:
            index = await sidecar.load(self._storage, file, self._record_format)
        except BadIndex as reason:
            self._refused.append(f"{file.name}{SIDECAR_SUFFIX} is ignored, because {reason}.")
            return None
        if index is not None and self._storage.shares_notes:
            await self._remember(file, index)
        return index

    async def _remember(self, file: File, index: Index) -> None:
        await self._storage.remember(file, self._tag, await to_thread.run_sync(index.to_bytes))

    def _warn(self, missing: Sequence[File]) -> None:
        parts = sorted(self._refused)[:1]
        if len(self._refused) > 1:
            parts.append(f"So are {len(self._refused) - 1} more.")
        if missing and self._storage.shares_notes:
            # The text names no shard, so that Python shows it once however many there are.
            parts = [
                "Shards that a manifest lists have no sidecar index that fits, so each is "
                "downloaded whole when it is first needed. Copy the sidecars with the shards."
            ]
        elif remote := [file for file in missing if file.remote]:
            size = sum(file.size for file in remote) / 1e6
            parts.append(
                f"{len(remote)} remote file(s), starting with {remote[0].name}, have no sidecar "
                f"index, so all their {size:,.1f} MB are downloaded before the first batch. "
                "Run `aioloader index` on them once, or pass stream=True to start at once."
            )
        elif parts:
            parts.append("Run `aioloader index` again to spare the scan.")
        if parts:
            warnings.warn(printable(" ".join(parts)), stacklevel=1)
