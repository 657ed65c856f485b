"""Where each file's index comes from: the cache, a sidecar or, failing those, a scan."""

import contextlib
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence

from aioloader._base.deferred import to_thread
from aioloader._base.errors import DataError
from aioloader._formats.common import map_concurrently
from aioloader._formats.finding import SIDECAR_SUFFIX
from aioloader._formats.sequential import sidecar
from aioloader._formats.sequential.index import VERSION, BadIndex, Index
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._formats.sequential.scan import progress, scan, threads
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

_FILES_AT_ONCE = 16
"""Each reads ahead, so this bounds a scan's memory."""


class Catalog:
    def __init__(self, record_format: type[RecordFormat], storage: Storage) -> None:
        self._dialect, self._storage = record_format, storage
        self._tag = f"{record_format.kind} index {VERSION}"
        self._refused: list[str] = []

    async def indexes(self, files: Sequence[File]) -> list[Index]:
        """Return each file's index, with one warning at most about those that need a scan."""
        kept = await map_concurrently(self._kept, files)
        missing = [file for file, index in zip(files, kept, strict=True) if index is None]
        self._warn(missing)
        with self._scanner(missing) as scan_one:
            scanned = iter(await map_concurrently(scan_one, missing, most=_FILES_AT_ONCE))
        return [index or next(scanned) for index in kept]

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
            index = await scan(file, self._dialect, limiter, advance)
            await self._storage.remember(file, self._tag, await to_thread.run_sync(index.to_bytes))
            return index

        with progress(sum(file.size for file in files)) as advance:
            yield scan_one

    async def _kept(self, file: File) -> Index | None:
        if data := await self._storage.recall(file, self._tag):
            with contextlib.suppress(BadIndex):
                return await Index.load(data, self._dialect, file.size)
        try:
            return await sidecar.load(self._storage, file, self._dialect)
        except BadIndex as reason:
            self._refused.append(f"{file.name}{SIDECAR_SUFFIX} is ignored, because {reason}.")
            return None

    def _warn(self, missing: Sequence[File]) -> None:
        parts = sorted(self._refused)[:1]
        if len(self._refused) > 1:
            parts.append(f"So are {len(self._refused) - 1} more.")
        if remote := [file for file in missing if file.remote]:
            size = sum(file.size for file in remote) / 1e6
            parts.append(
                f"{len(remote)} remote file(s), starting with {remote[0].name}, have no sidecar "
                f"index, so all their {size:,.1f} MB are downloaded before the first batch. "
                "Run `aioloader index` on them once, or pass stream=True to start at once."
            )
        elif parts:
            parts.append("Run `aioloader index` again to spare the scan.")
        if parts:
            warnings.warn(" ".join(parts), stacklevel=1)
