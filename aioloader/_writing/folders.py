"""The folder that a job writes to, on a disk or in a bucket. Every method blocks."""

import abc
import contextlib
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from aioloader._base.waiting import run_blocking
from aioloader._formats.written import RECORDS
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.api import as_cache
from aioloader._storage.errors import from_os_error
from aioloader._storage.patterns import as_path, as_texts, is_remote, safe_name, split_url
from aioloader._storage.remote.finding import RemoteFinder
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.retries import request
from aioloader._storage.scheduler import current_scheduler

T = TypeVar("T")

DRAFT_SUFFIX = ".draft"
_ONE_REQUEST_BYTES = 32 << 20
"""A larger file is uploaded in pieces, so that it is never in memory as a whole."""


class Folder(abc.ABC):
    """Files by their paths within a folder. A reader sees all of a file or none of it."""

    name: str
    """The path or URL, with no secret in it."""

    @abc.abstractmethod
    def list(self) -> set[str]:
        """Return the names of what is in the folder, and the paths of its records."""

    @abc.abstractmethod
    def read(self, paths: Sequence[str]) -> Sequence[bytes | None]:
        """Return the content of some small files, with ``None`` for each that is absent."""

    @abc.abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Return a stored file, for reading."""

    @abc.abstractmethod
    def draft(self) -> IO[bytes]:
        """Return a new file on a disk, which no reader sees. It is to be published or discarded."""

    @abc.abstractmethod
    def publish(self, draft: IO[bytes], path: str) -> None:
        """Put a draft in its place, in one move."""

    @abc.abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Remove those of these files that exist."""

    def discard(self, draft: IO[bytes]) -> None:
        """Let go of a draft, whether it was published or not."""
        with contextlib.suppress(OSError):  # Closing flushes, which fails again on a full disk.
            draft.close()

    def write(self, path: str, data: bytes) -> None:
        with self.naming_errors():
            draft = self.draft()
            try:
                draft.write(data)
                self.publish(draft, path)
            finally:
                self.discard(draft)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Give the errors of a disk, such as a full one, the name of the folder on it."""
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            raise from_os_error(error, self._disk_folder()) from None

    def _disk_folder(self) -> str:
        return self.name


def folder_at(location: Any, storage_options: Mapping[str, Any] | None) -> Folder:
    """Return the folder at a path or URL. It does no I/O."""
    if not isinstance(location, str | bytes | os.PathLike) or not os.fspath(location):
        raise TypeError(f"folder must be a path or a URL, not {location!r}.")
    (text,) = as_texts(os.fsdecode(location), os.curdir)
    if not is_remote(text):
        return LocalFolder(as_path(text))
    if split_url(text).scheme in ("http", "https", "hf"):
        raise ValueError(
            f"Cannot write to {safe_name(text)}, which is read-only. Give a path, or an s3://, "
            "gs:// or az:// URL."
        )
    return BucketFolder(text, storage_options)


class LocalFolder(Folder):
    """A folder on a disk. Its drafts lie among its records, so that a rename can publish them."""

    def __init__(self, path: str) -> None:
        self.name = os.path.abspath(path)
        self._records = os.path.join(self.name, RECORDS)

    def list(self) -> set[str]:
        if os.path.lexists(self.name) and not os.path.isdir(self.name):
            raise NotADirectoryError(f"{self.name} is a file, and write() needs a folder.")
        names: set[str] = set()
        with contextlib.suppress(FileNotFoundError):
            names.update(os.listdir(self.name))
            names.update(f"{RECORDS}/{name}" for name in os.listdir(self._records))
        return names

    def read(self, paths: Sequence[str]) -> Sequence[bytes | None]:
        return [self._read(path) for path in paths]

    def _read(self, path: str) -> bytes | None:
        try:
            with self.open(path) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def open(self, path: str) -> IO[bytes]:
        return open(os.path.join(self.name, path), "rb")

    def draft(self) -> IO[bytes]:
        os.makedirs(self._records, exist_ok=True)
        return open(os.path.join(self._records, os.urandom(8).hex() + DRAFT_SUFFIX), "x+b")

    def publish(self, draft: IO[bytes], path: str) -> None:
        target = os.path.join(self.name, path)
        draft.flush()
        os.fsync(draft.fileno())  # Otherwise a loss of power could leave the name with no content.
        try:
            os.replace(draft.name, target)
        except FileNotFoundError:
            # Another process has finished the job, and has cleared away what looked left over.
            if not os.path.exists(target):
                raise

    def discard(self, draft: IO[bytes]) -> None:
        super().discard(draft)
        with contextlib.suppress(OSError):
            os.unlink(draft.name)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self.name, path))


class BucketFolder(Folder):
    """A folder in a bucket. Its drafts are temporary files with no name, which a kill removes."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._url = url.rstrip("/")
        self.name = safe_name(self._url).rstrip("/")
        self._finder = RemoteFinder(Options(storage_options), as_cache(None))

    def list(self) -> set[str]:
        async def names(store: Any, key: str) -> set[str]:
            page = await store.list_with_delimiter_async(key or None)
            paths = [*page["common_prefixes"], *(one["path"] for one in page["objects"])]
            return {path.rpartition("/")[2] for path in paths if path != key}

        parts, records = self._for_each(["", RECORDS], names)
        return parts | {f"{RECORDS}/{name}" for name in records}

    def read(self, paths: Sequence[str]) -> Sequence[bytes | None]:
        async def content(store: Any, key: str) -> bytes | None:
            try:
                reply = await store.get_async(key)
            except FileNotFoundError:
                return None
            return bytes(await reply.bytes_async())

        return self._for_each(paths, content)

    def open(self, path: str) -> IO[bytes]:
        copy = self.draft()

        async def download(store: Any, key: str) -> None:
            copy.seek(0)
            async for chunk in await store.get_async(key):
                copy.write(chunk)

        try:
            self._for_each([path], download)
        except BaseException:
            self.discard(copy)
            raise
        return copy

    def draft(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def publish(self, draft: IO[bytes], path: str) -> None:
        is_large = draft.seek(0, os.SEEK_END) > _ONE_REQUEST_BYTES

        async def upload(store: Any, key: str) -> None:
            draft.seek(0)
            if is_large:
                await store.put_async(key, draft, chunk_size=16 << 20, max_concurrency=4)
            else:
                await store.put_async(key, draft.read(), use_multipart=False)

        self._for_each([path], upload)

    def delete(self, paths: Sequence[str]) -> None:
        async def remove(store: Any, key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                await store.delete_async(key)

        self._for_each(paths, remove)

    def _disk_folder(self) -> str:
        return tempfile.gettempdir()

    def _for_each(
        self, paths: Sequence[str], send: Callable[[Any, str], Awaitable[T]]
    ) -> Sequence[T]:
        """Return ``send(store, key)`` for each path, with the retries that readers have."""
        urls = [f"{self._url}/{path}" if path else self._url for path in paths]
        addresses = [self._finder.address(url) for url in urls]

        async def send_all() -> Sequence[T]:
            with current_scheduler():
                return await map_concurrently(lambda one: request(one, send), addresses)

        return run_blocking(send_all) if paths else []
