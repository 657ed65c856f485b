"""Lists the folders directly inside a folder, empty ones too, without the files below them."""

import os
import posixpath
from dataclasses import replace
from typing import Any

from aioloader._storage.errors import from_os_error
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.retries import request


def on_disk(folder: str, relative: str) -> list[str]:
    """Return the names of the folders at a path relative to this one, blocking."""
    path = os.path.normpath(os.path.join(folder, relative)) if relative else folder
    try:
        with os.scandir(path) as listing:
            return [child.name for child in listing if child.is_dir()]
    except OSError as error:
        raise from_os_error(error, path) from None


async def in_store(folder: Address, relative: str) -> list[str]:
    """Return the names of the folders at a path relative to this one. A bucket has no parent."""
    path = posixpath.normpath(posixpath.join(folder.path, relative))
    if path.partition("/")[0] == "..":
        return []
    folder = replace(folder, path="" if path == "." else path)

    async def send(store: Any, key: str) -> list[str] | None:
        try:
            page = await store.list_with_delimiter_async(key or None)
        except Exception as error:
            if type(error).__name__ != "InvalidPathError":  # obstore exports no base for it.
                raise
            return None
        return [posixpath.basename(prefix.rstrip("/")) for prefix in page["common_prefixes"]]

    if (names := await folder.service.subfolders(folder)) is not None:
        return names
    if (names := await request(folder, send)) is not None:
        return names
    # Where obstore rejects a key, S3's own service can still list every object.
    keys = await folder.service.list_folder(folder, deep=True) or {}
    below = (key.removeprefix(folder.path).lstrip("/") for key in keys)
    return list({key.partition("/")[0] for key in below if "/" in key})
