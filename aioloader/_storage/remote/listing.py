"""Finds the objects that a glob or a folder names, by the same rules as on a local disk."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from aioloader._storage.errors import FolderError, NotFoundError, StorageError
from aioloader._storage.patterns import glob_matches, is_hidden
from aioloader._storage.remote import objects
from aioloader._storage.remote.address import Address
from aioloader._storage.remote.retries import request
from aioloader._storage.remote.stores import ObjectVersion, list_with

_UNREADABLE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")

Listing: TypeAlias = dict[str, tuple[Address, ObjectVersion]]
"""Objects by their paths within a folder, sorted."""


async def match(pattern: Address) -> Listing:
    """Return the objects that a glob matches.

    A folder or an object that exists is taken by its name, even if that holds brackets.
    """
    _check_listable(pattern)
    plain_start = re.split(r"[*?]", pattern.path)[0]
    folder = plain_start.rpartition("/")[0]
    while True:
        rest = pattern.path[len(folder) + bool(folder) :]
        found = await _list(replace(pattern, path=folder), deep="/" in rest or rest == "**")
        if found or "[" not in folder:
            break
        folder = folder.rpartition("/")[0]
    paths = [rest] if rest in found else [path for path in found if glob_matches(rest, path)]
    if not (matches := await _files(replace(pattern, path=folder), found, paths)):
        raise NotFoundError(f"No object matches the pattern {pattern.name}")
    return matches


async def list_folder(folder: Address, wanted: Callable[[str], bool]) -> Listing:
    """Return the wanted objects at any depth, without hidden ones."""
    _check_listable(folder)
    folder = replace(folder, path=folder.path.rstrip("/"))
    if not (found := await _list(folder, deep=True)):
        raise NotFoundError(f"There is no folder at {folder.name}.")
    paths = [path for path in found if not any(map(is_hidden, path.split("/"))) and wanted(path)]
    return await _files(folder, found, paths)


def _check_listable(address: Address) -> None:
    if address.is_web:
        raise ValueError(
            f"HTTP cannot list files, so {address.name} cannot be matched. Name them in a list, "
            "or with a brace range such as {000..127}."
        )


async def _list(folder: Address, *, deep: bool) -> dict[str, ObjectVersion]:
    found = await folder.service.list_folder(folder, deep=deep)
    if found is None:
        found = await request(folder, functools.partial(list_with, deep=deep))
    prefix = f"{folder.path}/" if folder.path else ""
    return {key.removeprefix(prefix): one for key, one in found.items() if key.startswith(prefix)}


async def _files(folder: Address, found: dict[str, ObjectVersion], paths: list[str]) -> Listing:
    """Return the objects at these paths, without the empty ones that only mark a folder."""
    parents = {path.rpartition("/")[0] for path in found}
    files: Listing = {}
    for path in sorted(paths):
        address = replace(folder, path=f"{folder.path}/{path}" if folder.path else path)
        if _UNREADABLE_KEY.search(path):
            if found[path].size:
                raise StorageError(
                    f"Cannot read {address.name}: obstore refuses a key with //, a part that is . "
                    "or .., or a control character. Rename it, or leave it out with a pattern."
                )
        elif found[path].size or not (path in parents or await _is_marker(address)):
            files[path] = address, found[path]
    return files


async def _is_marker(empty: Address) -> bool:
    if empty.path.endswith("_$folder$"):  # As Hadoop writes them.
        return True
    try:
        await objects.describe(empty)
    except (NotFoundError, FolderError):
        return True
    return False
