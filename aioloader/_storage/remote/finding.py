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

    async def find(self, address: Address) -> list[RemoteFile]:
        """Return the object that an address names, or those that its glob matches."""
        # Brackets are a glob only if no object has them in its name.
        if not has_wildcard(address.name.replace("[", "")):
            try:
                return [await RemoteFile.at(address, self._cache)]
            except NotFoundError:
                if not has_wildcard(address.name):
                    raise
        return await self._match(address)

    async def list_folder(
        self, folder: Address, wanted: Callable[[str], bool]
    ) -> dict[str, RemoteFile]:
        """Return the wanted objects at any depth, sorted by relative path, without hidden ones."""
        _check_listable(folder)
        folder = replace(folder, path=folder.path.rstrip("/"))
        listed = await _list(folder, deep=True)
        if not listed:
            raise NotFoundError(f"There is no folder at {folder.name}.")
        visible = (path for path in listed if not any(map(is_hidden, path.split("/"))))
        return await self._files(folder, listed, list(filter(wanted, visible)))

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

    async def _match(self, pattern: Address) -> list[RemoteFile]:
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
        matches = [glob] if glob in listed else [one for one in listed if glob_matches(glob, one)]
        files = await self._files(folder, listed, matches)
        if not files:
            raise NotFoundError(f"No object matches the pattern {pattern.name}")
        return list(files.values())

    async def _files(
        self, folder: Address, listed: dict[str, ObjectVersion], paths: list[str]
    ) -> dict[str, RemoteFile]:
        """Return the objects at these paths, without the empty ones that only mark a folder."""
        parents = {path.rpartition("/")[0] for path in listed}
        files = {}
        for path in sorted(paths):
            address, version = folder.at(_prefix_of(folder) + path), listed[path]
            is_unreadable = _UNREADABLE_KEY.search(path)
            if not version.size and (is_unreadable or path in parents or await _is_marker(address)):
                continue
            if is_unreadable:
                raise StorageError(
                    f"Cannot read {address.name}: obstore refuses a key with //, a part that is . "
                    "or .., or a control character. Rename it, or leave it out with a pattern."
                )
            files[path] = RemoteFile.found(address, version, self._cache)
        return files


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
    prefix = _prefix_of(folder)
    return {key.removeprefix(prefix): one for key, one in found.items() if key.startswith(prefix)}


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
