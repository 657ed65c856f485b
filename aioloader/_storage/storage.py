"""``Storage``, through which a format finds its files and reaches the cache."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, Protocol, Self, cast

from anyio import to_thread

from aioloader._base.layout import BLOCK_BYTES
from aioloader._base.waiting import task_group
from aioloader._storage import subfolders
from aioloader._storage.cache.api import Cache, TemporaryCache
from aioloader._storage.cache.decoded import DecodedEntry, SizeGuess, entry_name
from aioloader._storage.cache.pins import read_note, write_note
from aioloader._storage.errors import FolderError, NotFoundError, from_os_error
from aioloader._storage.local import file as local
from aioloader._storage.local.file import LocalFile, replacing
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.patterns import (
    as_path,
    as_texts,
    expand_braces,
    has_wildcard,
    is_data_file,
    is_hidden,
    is_literal,
    is_remote,
)
from aioloader._storage.protocol import File, Files, FileSet, Location, MixedSet
from aioloader._storage.remote import listing as remote
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.file import RemoteFile, RemoteSet
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.services import Services
from aioloader._storage.scheduler import current_scheduler

_PATHS_PER_THREAD = 64


class FolderRule(Protocol):
    """Decides which of the files below a folder it stands for. Paths are relative to it."""

    def considers(self, path: str) -> bool:
        """Return whether a file is worth a closer look, which on a disk costs a system call."""

    def choose(self, folder: str, files: Mapping[str, File]) -> list[File]:
        """Return the files to read among those considered, or raise. It may block."""


class Storage:
    """Finds files and keeps what is made of them. Making one does no I/O, and it pickles."""

    def __init__(
        self,
        cache: Cache | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        relative: bool = True,
    ) -> None:
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"cache must be an aioloader.Cache(path, max_bytes), not {cache!r}.")
        if not hasattr(os, "pread"):
            raise NotImplementedError(
                "aioloader's file readers need POSIX calls, which Windows lacks. Run under WSL, "
                "or give the loader a dataset of your own."
            )
        self._lasts = cache is not None
        self._cache = cache or TemporaryCache()
        self._services = Services(Options(options), cache)
        self._guess = SizeGuess()
        self._cwd = _working_folder() if relative else os.curdir
        self._run = ""

    @property
    def cache_bytes(self) -> int | None:
        """The size of the user's cache, or ``None`` for a temporary one, which grows."""
        return self._cache.max_bytes if self._lasts else None

    async def find(
        self, files: Files | Sequence[File], *, in_folder: FolderRule | None = None
    ) -> list[File]:
        """Return the files that these paths, URLs and patterns name, in the order given.

        A folder stands for those of its data files, at any depth, that
        ``in_folder`` chooses. Without ``in_folder``, a folder is an error. If several names are
        wrong, the error is about the first. Files that are already found are returned as they are.
        """
        if isinstance(files, list) and files and hasattr(files[0], "version"):
            return list(files)
        searches = await to_thread.run_sync(self._plan, cast(Files, files))
        found: list[Sequence[File]] = [()] * len(searches)
        errors: dict[int, Exception] = {}
        queue = enumerate(searches)

        async def work() -> None:
            for number, search in queue:
                if errors:
                    return
                try:
                    found[number] = await self._search(search, in_folder)
                except Exception as error:
                    errors[number] = error

        with current_scheduler() as scheduler:
            async with task_group() as group:
                for _ in range(min(scheduler.concurrency, len(searches))):
                    group.start_soon(work)
        if errors:
            raise errors.pop(min(errors))
        return [file for group_of_files in found for file in group_of_files]

    async def list_folder(
        self, folder: Location, wanted: Callable[[str], bool] = lambda _: True
    ) -> dict[str, File]:
        """Return the wanted files under a folder but hidden ones, sorted by relative path."""
        (text,) = as_texts(folder)
        await to_thread.run_sync(self._cache._settle)
        if is_remote(text):
            address = await to_thread.run_sync(self._services.address, text)
            with current_scheduler():
                return self._remote_files(await remote.list_folder(address, wanted))
        path = local.absolute(as_path(text), self._cwd)
        return {**await to_thread.run_sync(local.list_folder, path, wanted)}

    async def subfolders(self, folder: Location, relative: str = "") -> list[str]:
        """Return the sorted names of the folders directly in a folder, but hidden ones.

        With ``relative``, such as ``"../val"``, it is the folder at that path from there.
        """
        (text,) = as_texts(folder)
        if is_remote(text):
            address = await to_thread.run_sync(self._services.address, text)
            with current_scheduler():
                names = await subfolders.in_store(address, relative)
        else:
            names = await to_thread.run_sync(subfolders.on_disk, self.absolute(text), relative)
        return sorted(name for name in names if name and not is_hidden(name))

    def known(self, origin: File, path: str, size: int, version: str | None) -> File:
        """Return the file at a path relative to the folder of ``origin``, with no request.

        A read that reaches anything but ``version``, which is a recorded ``File.version``, raises
        ``DataError``. With ``None`` only the size is compared, and a local file costs one stat.
        """
        assert isinstance(origin, LocalFile | RemoteFile)
        return origin.known_beside(path, size, version)

    def name_of(self, location: str) -> str:
        """Return the ``File.name`` that a file at this path or URL would have. It blocks."""
        if is_remote(location):
            return self._services.address(location).name
        return local.absolute(as_path(location), self._cwd)

    async def write(self, location: str, data: bytes) -> None:
        """Write a file at a path or URL. A reader sees all of it or none."""
        if is_remote(location):
            address = await to_thread.run_sync(self._services.address, location)
            with current_scheduler():
                await objects.upload(address, data)
        else:
            await to_thread.run_sync(_write, self.name_of(location), data)

    def is_literal(self, files: Files) -> bool:
        """Return whether ``find`` takes this for one path or URL, and not for a pattern."""
        return is_literal(files, self._cwd)

    def absolute(self, text: str) -> str:
        """Return a path or pattern as ``find`` takes it. A URL stays as it is."""
        return text if is_remote(text) else local.absolute(as_path(text), self._cwd)

    def fileset(self, files: Sequence[File]) -> FileSet:
        return fileset(files)

    def decoded_entry(
        self, origin: File, tag: str, produce: Callable[[BinaryIO], None]
    ) -> DecodedEntry:
        """Name the bytes that ``produce`` decodes from this version of ``origin``."""
        name, what = entry_name(origin, "decoded", tag), f"the decoded form of {origin.name}"
        delegable = not origin.remote or self._services.options.provider_pickles
        return DecodedEntry(
            self._cache, self._guess, name, what, produce, remote=origin.remote, delegable=delegable
        )

    async def find_beside(self, origin: File, name: str) -> File:
        """Return another file in the same folder, which may well be absent.

        Unlike ``File.sibling``, it takes a server's lasting refusal for ``FileNotFoundError``.
        """
        if not isinstance(origin, RemoteFile):
            return await origin.sibling(name)
        found = await objects.read_optional(origin.address, name, self._remote_file)
        return RemoteFile.found(origin.address.beside(name), found.served, self._cache)

    async def read_small_beside(self, origin: File, name: str) -> bytes | None:
        """Return all of another file in the same folder, or ``None`` if it exceeds a block."""
        if isinstance(origin, RemoteFile):
            return await objects.read_optional(origin.address, name, self._read_small)
        return await _read_if_small(await origin.sibling(name))

    def sharing_notes(self) -> Self:
        """Return a twin whose notes are kept in any cache, for its own copies in the workers."""
        twin = copy.copy(self)
        twin._run = os.urandom(8).hex()
        return twin

    @property
    def shares_notes(self) -> bool:
        return bool(self._run)

    async def recall(self, origin: File, tag: str) -> bytes | None:
        """Return the note kept for this version of ``origin``, if there is one."""
        if not (self._lasts or self._run):
            return None
        name = entry_name(origin, "note", tag + self._run)
        return await to_thread.run_sync(read_note, self._cache, name)

    async def remember(self, origin: File, tag: str, data: bytes) -> None:
        """Keep a note for later runs, if the user gave a cache and it has room."""
        if self._lasts or self._run:
            name = entry_name(origin, "note", tag + self._run)
            await to_thread.run_sync(write_note, self._cache, name, data)

    def check_room(self, needed_bytes: int, what: str) -> None:
        """Raise ``ValueError`` unless the cache can hold this much. A temporary one grows."""
        self._cache._require(int(needed_bytes), what)

    def check_window(self, needed_bytes: int, name: str) -> None:
        """Like ``check_room``, for the shuffle window of the data with this name."""
        self._cache._require_window(needed_bytes, name)

    def _plan(self, files: Files) -> list[Address | list[str]]:
        """Return each remote name by itself, and local ones in runs that are worth a thread."""
        self._cache._settle()  # Before anyone can fork.
        searches: list[Address | list[str]] = []
        for text in as_texts(files):
            last = searches[-1] if searches else None
            if is_remote(text):
                searches += map(self._services.address, expand_braces(text))
            elif isinstance(last, list) and len(last) < _PATHS_PER_THREAD:
                last.append(text)
            else:
                searches.append([text])
        return searches

    async def _search(
        self, search: Address | list[str], in_folder: FolderRule | None
    ) -> Sequence[File]:
        if isinstance(search, list):
            return await to_thread.run_sync(self._search_disk, search, in_folder)
        try:
            return await self._search_server(search)
        except FolderError:
            if in_folder is None or search.is_web:
                raise
        listing = await remote.list_folder(search, _among_data_files(in_folder))
        return await to_thread.run_sync(
            _chosen, in_folder, search.name, self._remote_files(listing)
        )

    def _search_disk(self, texts: list[str], in_folder: FolderRule | None) -> list[File]:
        files: list[File] = []
        for path in (path for text in texts for path in local.find_paths(text, self._cwd)):
            try:
                files.append(LocalFile.at(path))
            except FolderError:
                if in_folder is None:
                    raise
                files += _chosen(
                    in_folder, path, local.list_folder(path, _among_data_files(in_folder))
                )
        return files

    async def _search_server(self, address: Address) -> list[File]:
        if not has_wildcard(address.name.replace("[", "")):
            try:
                return [await RemoteFile.at(address, self._cache)]
            except NotFoundError:
                if not has_wildcard(address.name):  # Brackets are a glob if no name holds them.
                    raise
        return list(self._remote_files(await remote.match(address)).values())

    def _remote_files(self, listing: remote.Listing) -> dict[str, File]:
        return {path: RemoteFile.found(*found, self._cache) for path, found in listing.items()}

    async def _remote_file(self, address: Address) -> RemoteFile:
        return await RemoteFile.at(address, self._cache)

    async def _read_small(self, address: Address) -> bytes | None:
        if self._lasts:  # Only a cache that outlives this run is worth a request for the version.
            return await _read_if_small(await self._remote_file(address))
        with current_scheduler() as scheduler:
            async with scheduler.requests:
                return await objects.download_small(address)


async def publish(origin: File, name: str, data: bytes) -> None:
    """Write a file beside ``origin``. A reader sees all of it or none."""
    if isinstance(origin, RemoteFile):
        with current_scheduler():
            await objects.upload(origin.address.beside(name), data)
    else:
        await to_thread.run_sync(_write, os.path.join(os.path.dirname(origin.name), name), data)


async def _read_if_small(file: File) -> bytes | None:
    return await file.aread(0, file.size) if file.size <= BLOCK_BYTES else None


def _among_data_files(rule: FolderRule) -> Callable[[str], bool]:
    return lambda path: is_data_file(path) and rule.considers(path)


def _chosen(rule: FolderRule, folder: str, files: Mapping[str, File]) -> list[File]:
    if not (chosen := rule.choose(folder, files)):
        raise NotFoundError(f"The folder {folder} holds no data file of this format.")
    return chosen


def _write(path: str, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise from_os_error(error, path) from None


def _working_folder() -> str:
    try:
        # Tools that watch for blocking calls on a loop flag getcwd, which reads no disk.
        return os.fsdecode(os.getcwdb())
    except FileNotFoundError:  # It was deleted, which matters only to a relative path.
        return os.curdir


def fileset(files: Sequence[File]) -> FileSet:
    local = [file for file in files if isinstance(file, LocalFile)]
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if len(local) + len(remote) != len(files):
        raise TypeError("A file set is made of the files that Storage.find returns.")
    if not remote:
        return LocalSet(local)
    return MixedSet(files, LocalSet(local), RemoteSet(remote)) if local else RemoteSet(remote)
