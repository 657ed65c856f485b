"""``Storage``, through which a format finds its files and reaches the cache."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, BinaryIO, Protocol, Self, TypeAlias, cast

from anyio import to_thread

from aioloader._base.layout import BLOCK_BYTES
from aioloader._base.waiting import task_group
from aioloader._base.work import yielding
from aioloader._storage.cache.api import CacheLike, as_cache
from aioloader._storage.cache.decoded import DecodedEntry, SizeGuess, entry_name
from aioloader._storage.cache.pins import read_note, write_note
from aioloader._storage.errors import FolderError, NotFoundError
from aioloader._storage.local import file as local
from aioloader._storage.local.file import LocalFile
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.patterns import (
    as_path,
    as_texts,
    expand_braces,
    is_hidden,
    is_literal,
    is_remote,
)
from aioloader._storage.protocol import File, Files, FileSet, Location, MixedSet
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.file import RemoteFile, RemoteSet
from aioloader._storage.remote.finding import RemoteFinder
from aioloader._storage.remote.options import Options
from aioloader._storage.scheduler import current_scheduler

_PATHS_PER_THREAD = 64

_Search: TypeAlias = Address | list[str]
"""One task's part of a ``find``: a remote name, or enough local ones to be worth a thread."""


class FolderRule(Protocol):
    """Decides which of the files below a folder it stands for. Paths are relative to it."""

    def considers(self, path: str) -> bool:
        """Return whether a file is worth a closer look, which on a disk costs a system call."""

    def choose(self, folder: str, files: Mapping[str, File]) -> list[File]:
        """Return the files to read among those considered, or raise. It may block."""


class Storage:
    """One reader's way to its files, local or remote, and to the cache of what is made of them.

    Making one does no I/O, and it pickles. Relative paths start from the folder in which it was
    made. Pass ``relative=False`` if there are none, so that its pickle names no such folder.
    """

    def __init__(
        self,
        cache: CacheLike = None,
        options: Mapping[str, Any] | None = None,
        *,
        relative: bool = True,
    ) -> None:
        if not hasattr(os, "pread"):
            raise NotImplementedError(
                "aioloader's file readers need POSIX calls, which Windows lacks. Run under WSL, "
                "or give the loader a dataset of your own."
            )
        self._cache = as_cache(cache)
        if options is not None:  # Bad options are refused now, and not at the first URL.
            self._remote = RemoteFinder(Options(options), self._cache)
        self._size_guess = SizeGuess()
        self._cwd = _working_folder() if relative else os.curdir
        self._run_id = ""
        """Set by ``sharing_notes``, to keep this run's notes apart from those of other runs."""

    @cached_property
    def _remote(self) -> RemoteFinder:
        return RemoteFinder(Options(None), self._cache)

    # Finding files

    async def find(
        self,
        files: Files | Sequence[File],
        *,
        in_folder: FolderRule | None = None,
        lazily: bool = False,
    ) -> list[File]:
        """Return the files that these paths, URLs and patterns name, in the order given.

        A folder stands for those of its data files, at any depth, that ``in_folder`` chooses.
        Without ``in_folder``, a folder is an error. If several names are wrong, the error is about
        the first. Files that are already found are returned as they are.

        With ``lazily``, no request is made about an object that is plainly a file. Its size is -1
        unless a listing gave it, and it must pass through ``confirm`` before it is read.
        """
        if isinstance(files, list) and files and hasattr(files[0], "version"):
            return list(files)
        searches = await to_thread.run_sync(self._searches_for, cast(Files, files))
        found: list[Sequence[File]] = [()] * len(searches)
        errors: dict[int, Exception] = {}
        queue: Iterator[tuple[int, _Search]] = enumerate(searches)
        if lazily:
            queue = iter(await to_thread.run_sync(self._assume_files, searches, found))

        async def work() -> None:
            for number, search in queue:
                if errors:
                    return
                try:
                    found[number] = await self._search(search, in_folder, lazily)
                except Exception as error:
                    errors[number] = error

        with current_scheduler() as scheduler:
            async with task_group() as group:
                for _ in range(min(scheduler.concurrency, len(searches))):
                    group.start_soon(work)
        if errors:
            raise errors.pop(min(errors))
        return [file for files_of_one in found for file in files_of_one]

    async def confirm(self, file: File) -> File | None:
        """Ask what ``find`` lazily left open about a file. ``None`` means a folder's marker."""
        if isinstance(file, RemoteFile):
            with current_scheduler():
                return await self._remote.confirm(file)
        return file

    async def list_folder(
        self, folder: Location, wanted: Callable[[str], bool] = lambda _: True
    ) -> dict[str, File]:
        """Return the wanted files under a folder but hidden ones, sorted by relative path."""
        place = await to_thread.run_sync(self._locate, folder)
        if isinstance(place, str):
            return dict(await to_thread.run_sync(local.list_folder, place, wanted))
        with current_scheduler():
            return dict(await self._remote.list_folder(place, wanted))

    async def subfolders(self, folder: Location, relative: str = "") -> list[str]:
        """Return the sorted names of the folders directly in a folder, but hidden ones.

        With ``relative``, such as ``"../val"``, it is the folder at that path from there.
        """
        place = await to_thread.run_sync(self._locate, folder)
        if isinstance(place, str):
            names = await to_thread.run_sync(local.subfolders, place, relative)
        else:
            with current_scheduler():
                names = await self._remote.subfolders(place, relative)
        return sorted(name for name in names if name and not is_hidden(name))

    def known(self, origin: File, path: str, size: int, version: str | None) -> File:
        """Return the file at a path relative to the folder of ``origin``, with no request.

        A read that reaches anything but ``version``, which is a recorded ``File.version``, raises
        ``DataError``. With ``None`` only the size is compared, and a local file costs one stat.
        """
        assert isinstance(origin, LocalFile | RemoteFile)
        return origin.known_beside(path, size, version)

    async def find_beside(self, origin: File, name: str) -> File:
        """Return another file in the same folder, which may well be absent.

        Unlike ``File.sibling``, it takes a server's lasting refusal for ``FileNotFoundError``.
        """
        if not isinstance(origin, RemoteFile):
            return await origin.sibling(name)
        found = await objects.read_optional(origin.address, name, self._remote_file)
        # Once it is known to be there, its reads deserve all the usual retries.
        return RemoteFile.found(origin.address.beside(name), found.served, self._cache)

    def name_of(self, location: str) -> str:
        """Return the ``File.name`` that a file at this path or URL would have. It blocks."""
        place = self._locate(location)
        return place if isinstance(place, str) else place.name

    def absolute(self, text: str) -> str:
        """Return a path or pattern as ``find`` takes it. A URL stays as it is."""
        return text if is_remote(text) else local.absolute(as_path(text), self._cwd)

    def is_literal(self, files: Files) -> bool:
        """Return whether ``find`` takes this for one path or URL, and not for a pattern."""
        return is_literal(files, self._cwd)

    # Reading and writing

    def fileset(self, files: Sequence[File]) -> FileSet:
        """Return a reader of batches of ranges in these files, which ``find`` has returned."""
        on_disk = [file for file in files if isinstance(file, LocalFile)]
        remote = [file for file in files if isinstance(file, RemoteFile)]
        assert len(on_disk) + len(remote) == len(files)
        if not remote:
            return LocalSet(on_disk)
        if not on_disk:
            return RemoteSet(remote)
        return MixedSet(files, LocalSet(on_disk), RemoteSet(remote))

    async def read_small_beside(self, origin: File, name: str) -> bytes | None:
        """Return all of another file in the same folder, or ``None`` if it exceeds a block."""
        if isinstance(origin, RemoteFile):
            return await objects.read_optional(origin.address, name, self._read_small)
        return await _read_if_small(await origin.sibling(name))

    async def write(self, location: str, data: bytes) -> None:
        """Write a file at a path or URL. A reader sees all of it or none."""
        await _write(await to_thread.run_sync(self._locate, location), data)

    # The cache

    @property
    def cache_bytes(self) -> int | None:
        """The size of the user's cache, or ``None`` for a temporary one, which grows."""
        return self._cache.max_bytes if self._cache._lasts else None

    def check_room(self, needed_bytes: int, what: str) -> None:
        """Raise ``ValueError`` unless the cache can hold this much. A temporary one grows."""
        self._cache._require(int(needed_bytes), what)

    def check_window(self, needed_bytes: int, name: str) -> None:
        """Like ``check_room``, for the shuffle window of the data with this name."""
        self._cache._require_window(needed_bytes, name)

    def decoded_entry(
        self, origin: File, tag: str, produce: Callable[[BinaryIO], None]
    ) -> DecodedEntry:
        """Name the bytes that ``produce`` decodes from this version of ``origin``."""
        return DecodedEntry(
            self._cache,
            self._size_guess,
            entry_name(origin, "decoded", tag),
            f"the decoded form of {origin.name}",
            produce,
            remote=origin.remote,
            # A worker can download only with credentials that it is able to renew.
            delegable=not origin.remote or self._remote.options.provider_pickles,
        )

    async def recall(self, origin: File, tag: str) -> bytes | None:
        """Return the note that was kept for this version of ``origin``, if there is one."""
        if not self._keeps_notes:
            return None
        name = entry_name(origin, "note", tag + self._run_id)
        return await to_thread.run_sync(read_note, self._cache, name)

    async def remember(self, origin: File, tag: str, data: bytes) -> None:
        """Keep a note, such as a file's index, if anyone could read it and the cache has room."""
        if self._keeps_notes:
            name = entry_name(origin, "note", tag + self._run_id)
            await to_thread.run_sync(write_note, self._cache, name, data)

    def sharing_notes(self) -> Self:
        """Return a copy that keeps notes even in a temporary cache, for its copies in workers."""
        twin = copy.copy(self)
        twin._remote = self._remote  # Both must read one commit of a repository.
        twin._run_id = os.urandom(8).hex()
        return twin

    @property
    def shares_notes(self) -> bool:
        return bool(self._run_id)

    @property
    def _keeps_notes(self) -> bool:
        return self._cache._lasts or self.shares_notes

    def _locate(self, location: Location) -> Address | str:
        """Return the address or the absolute path that one name stands for. It blocks."""
        self._cache._settle()  # Before anyone can fork.
        (text,) = as_texts(location, self._cwd)
        return self._remote.address(text) if is_remote(text) else self.absolute(text)

    def _searches_for(self, files: Files) -> list[_Search]:
        self._cache._settle()  # Before anyone can fork.
        searches: list[_Search] = []
        for text in as_texts(files, self._cwd):
            last = searches[-1] if searches else None
            if is_remote(text):
                searches += map(self._remote.address, yielding(expand_braces(text)))
            elif isinstance(last, list) and len(last) < _PATHS_PER_THREAD:
                last.append(text)
            else:
                searches.append([text])
        return searches

    def _assume_files(
        self, searches: list[_Search], found: list[Sequence[File]]
    ) -> list[tuple[int, _Search]]:
        """Put the plain names of objects into ``found`` with no request, and return the rest."""
        left = []
        for number, search in yielding(enumerate(searches)):
            file = None if isinstance(search, list) else self._remote.assume(search, len(searches))
            if file is None:
                left.append((number, search))
            else:
                found[number] = (file,)
        return left

    async def _search(
        self, search: _Search, in_folder: FolderRule | None, lazily: bool
    ) -> Sequence[File]:
        if isinstance(search, list):
            return await to_thread.run_sync(self._search_disk, search, in_folder)
        try:
            return await self._remote.find(search, lazily=lazily)
        except FolderError:
            if in_folder is None or search.is_web:
                raise
        considered = await self._remote.list_folder(search, in_folder.considers, lazily=lazily)
        return await to_thread.run_sync(_chosen_by, in_folder, search.name, considered)

    def _search_disk(self, texts: list[str], in_folder: FolderRule | None) -> list[File]:
        files: list[File] = []
        for text in texts:
            for found in local.find_files(text, self._cwd):
                if isinstance(found, LocalFile):
                    files.append(found)
                elif in_folder is None:
                    files.append(LocalFile.at(found))  # It raises, and says what to do.
                else:
                    considered = local.list_folder(found, in_folder.considers)
                    files += _chosen_by(in_folder, found, considered)
        return files

    async def _remote_file(self, address: Address) -> RemoteFile:
        return await RemoteFile.at(address, self._cache)

    async def _read_small(self, address: Address) -> bytes | None:
        # Only a cache that outlives this run is worth an extra request for the version.
        if self._cache._lasts:
            return await _read_if_small(await self._remote_file(address))
        with current_scheduler() as scheduler:
            async with scheduler.requests:
                return await objects.download_small(address)


async def publish(origin: File, name: str, data: bytes) -> None:
    """Write a file beside ``origin``. A reader sees all of it or none."""
    if isinstance(origin, RemoteFile):
        await _write(origin.address.beside(name), data)
    else:
        await _write(os.path.join(os.path.dirname(origin.name), name), data)


async def _write(place: Address | str, data: bytes) -> None:
    if isinstance(place, str):
        await to_thread.run_sync(local.write_whole, place, data)
    else:
        with current_scheduler():
            await objects.upload(place, data)


async def _read_if_small(file: File) -> bytes | None:
    return await file.aread(0, file.size) if file.size <= BLOCK_BYTES else None


def _chosen_by(rule: FolderRule, folder: str, files: Mapping[str, File]) -> list[File]:
    chosen = rule.choose(folder, files)
    if not chosen:
        raise NotFoundError(f"The folder {folder} holds no data file of this format.")
    return chosen


def _working_folder() -> str:
    try:
        # Tools that watch for blocking calls on a loop flag getcwd, which reads no disk.
        return os.fsdecode(os.getcwdb())
    except FileNotFoundError:  # It was deleted, which matters only to a relative path.
        return os.curdir
