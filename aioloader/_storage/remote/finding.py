"""Finds the objects that a URL, a glob or a folder names, by the same rules as on a local disk.

A listing gives each object's size and version, so a file that it finds costs no request of its own
until its bytes are read.
"""

import functools
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anyio import to_thread

from aioloader._base.work import yielding
from aioloader._storage.cache.api import Cache
from aioloader._storage.errors import FolderError, NotFoundError, StorageError
from aioloader._storage.patterns import glob_matches, has_wildcard, is_hidden
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address, Service
from aioloader._storage.remote.file import RemoteFile
from aioloader._storage.remote.options import Options
from aioloader._storage.remote.refusals import is_rejected_key
from aioloader._storage.remote.retries import request
from aioloader._storage.remote.stores import ObjectVersion, list_with

_UNREADABLE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")
"""obstore refuses a key with a part that is empty, ``.`` or ``..``, or with a control character."""

_UNKNOWN = ObjectVersion(-1, "unknown")
_NAMED_AS_A_FILE = re.compile(r"\.[A-Za-z]\w*$")
_NEVER_A_FOLDER = re.compile(r"\.(jsonl|ndjson|tar|tgz|gz|zstd?|bz2|xz)$")
_MOST_FOLDERS = 16
"""Spark names a folder as it would a file, such as ``a.parquet``. So in a list as short as this, a
name with such a suffix is looked up."""


class RemoteFinder:
    """Turns one dataset's URLs into files, whose blocks will pass through its cache.

    The files of one bucket, repository or server share a ``Service``, and so what any one request
    has learnt, such as a region or a commit.
    """

    def __init__(self, options: Options, cache: Cache) -> None:
        self.options = options
        self._cache = cache
        self._services: dict[tuple[str, str], Service] = {}

    def address(self, url: str) -> Address:
        """Parse a URL. It blocks, since a new service may read the user's credentials."""
        address = Address.parse(url, self.options)
        if address.scheme == "hf":
            from aioloader._storage.remote.hub import split_repository

            address = split_repository(address)
        key = address.scheme, address.host
        if key not in self._services:
            # Of two threads that make one at once, both must go on with the same.
            self._services.setdefault(key, self._new_service(address))
        return replace(address, service=self._services[key])

    def assume(self, address: Address, names: int) -> RemoteFile | None:
        """Return a file of unknown size, if an address among this many is plainly an object's."""
        if has_wildcard(address.name) or address.path.endswith("/"):
            return None
        if not address.is_web:
            is_numerous = names > _MOST_FOLDERS
            if not (_NAMED_AS_A_FILE if is_numerous else _NEVER_A_FOLDER).search(address.path):
                return None
        return RemoteFile.found(address, _UNKNOWN, self._cache)

    async def confirm(self, file: RemoteFile) -> RemoteFile | None:
        """Make the request that was put off for a file. ``None`` means that it marks a folder."""
        if file.size < 0:
            return await RemoteFile.at(file.address, self._cache)
        if not file.size and await _is_marker(file.address):
            return None
        return file

    async def find(self, address: Address, *, lazily: bool = False) -> list[RemoteFile]:
        """Return the object that an address names, or those that its glob matches."""
        # Brackets are a glob only if no object has them in its name.
        if not has_wildcard(address.name.replace("[", "")):
            try:
                return [await RemoteFile.at(address, self._cache)]
            except NotFoundError:
                if not has_wildcard(address.name):
                    raise
        return await self._match(address, lazily)

    async def list_folder(
        self, folder: Address, wanted: Callable[[str], bool], *, lazily: bool = False
    ) -> dict[str, RemoteFile]:
        """Return the wanted objects at any depth, sorted by relative path, without hidden ones."""
        _check_listable(folder)
        folder = replace(folder, path=folder.path.rstrip("/"))
        listed = await _list(folder, deep=True)
        if not listed:
            raise NotFoundError(f"There is no folder at {folder.name}.")

        def is_wanted(path: str) -> bool:
            return not any(map(is_hidden, path.split("/"))) and wanted(path)

        return await self._files(folder, listed, is_wanted, lazily)

    async def subfolders(self, folder: Address, relative: str) -> list[str]:
        """Return the names of the folders at a path from this one, without listing their files."""
        path = posixpath.normpath(posixpath.join(folder.path, relative))
        if path.partition("/")[0] == "..":  # A bucket has no parent.
            return []
        folder = replace(folder, path="" if path == "." else path)
        names = await folder.service.subfolders(folder)
        if names is None:
            names = await request(folder, _subfolders_by_obstore)
        if names is not None:
            return names
        # Where obstore rejects a key, S3's own service can still list every object.
        keys = await folder.service.list_folder(folder, deep=True) or {}
        below = (key.removeprefix(folder.path).lstrip("/") for key in keys)
        return list({key.partition("/")[0] for key in below if "/" in key})

    def _new_service(self, address: Address) -> Service:
        if address.scheme == "hf":
            from aioloader._storage.remote.hub import HubRepository

            lasting_cache = self._cache if self._cache._lasts else None
            return HubRepository(self.options, address.host, lasting_cache)
        if address.scheme in ("s3", "s3a"):
            from aioloader._storage.remote.s3 import S3Bucket

            return S3Bucket(self.options, address.host)
        return address.service

    async def _match(self, pattern: Address, lazily: bool) -> list[RemoteFile]:
        """Return the objects that a glob matches.

        A folder or an object that exists is taken by its name, even if that holds brackets. So
        the listing starts at the deepest folder that could be a name, and moves up while it is
        empty.
        """
        _check_listable(pattern)
        before_wildcards = re.split(r"[*?]", pattern.path)[0]
        path = before_wildcards.rpartition("/")[0]
        while True:
            folder = replace(pattern, path=path)
            glob = pattern.path.removeprefix(_prefix_of(folder))
            listed = await _list(folder, deep="/" in glob or glob == "**")
            if listed or "[" not in path:
                break
            path = path.rpartition("/")[0]
        matches = glob.__eq__ if glob in listed else functools.partial(glob_matches, glob)
        files = await self._files(folder, listed, matches, lazily)
        if not files:
            raise NotFoundError(f"No object matches the pattern {pattern.name}")
        return list(files.values())

    async def _files(
        self,
        folder: Address,
        listed: dict[str, ObjectVersion],
        wanted: Callable[[str], bool],
        lazily: bool,
    ) -> dict[str, RemoteFile]:
        """Return the wanted objects, without the empty ones that only mark a folder."""
        files, empty = await to_thread.run_sync(self._listed_files, folder, listed, wanted)
        for path in empty:
            is_put_off = lazily and _NAMED_AS_A_FILE.search(path)
            if not is_put_off and await _is_marker(files[path].address):
                del files[path]
        return files

    def _listed_files(
        self, folder: Address, listed: dict[str, ObjectVersion], wanted: Callable[[str], bool]
    ) -> tuple[dict[str, RemoteFile], list[str]]:
        """Return the wanted objects that may be files, and the paths of the empty ones."""
        parents = {path.rpartition("/")[0] for path in yielding(listed)}
        prefix, files, empty = _prefix_of(folder), {}, []
        for path in yielding(sorted(filter(wanted, yielding(listed)))):
            address, version = folder.at(prefix + path), listed[path]
            is_unreadable = _UNREADABLE_KEY.search(path)
            if not version.size:
                if is_unreadable or path in parents:
                    continue
                empty.append(path)
            if is_unreadable:
                raise StorageError(
                    f"Cannot read {address.name}: obstore refuses a key with //, a part that is . "
                    "or .., or a control character. Rename it, or leave it out with a pattern."
                )
            files[path] = RemoteFile.found(address, version, self._cache)
        return files, empty


def _check_listable(address: Address) -> None:
    if address.is_web:
        raise ValueError(
            f"HTTP cannot list files, so {address.name} cannot be matched. Name them in a list, "
            "or with a brace range such as {000..127}."
        )


def _prefix_of(folder: Address) -> str:
    return f"{folder.path}/" if folder.path else ""


async def _list(folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
    """Return the objects in a folder by their paths within it."""
    found = await folder.service.list_folder(folder, deep=deep)
    if found is None:
        found = await request(folder, functools.partial(list_with, deep=deep))
    return await to_thread.run_sync(_within, _prefix_of(folder), found)


def _within(prefix: str, found: dict[str, ObjectVersion]) -> dict[str, ObjectVersion]:
    pairs = yielding(found.items())
    return {key.removeprefix(prefix): one for key, one in pairs if key.startswith(prefix)}


async def _subfolders_by_obstore(store: Any, key: str) -> list[str] | None:
    try:
        page = await store.list_with_delimiter_async(key or None)
    except Exception as error:
        if not is_rejected_key(error):
            raise
        return None
    return [posixpath.basename(prefix.rstrip("/")) for prefix in page["common_prefixes"]]


async def _is_marker(empty: Address) -> bool:
    """Return whether an empty entry of a listing stands for a folder, and not for a file."""
    if empty.path.endswith("_$folder$"):  # As Hadoop writes them.
        return True
    # obstore drops the final slash of a marker's key, so only a request can tell the two apart.
    try:
        await objects.describe(empty)
    except (NotFoundError, FolderError):
        return True
    return False
