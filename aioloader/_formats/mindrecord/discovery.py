"""Finding the data files of the set that a user names, and checking their headers."""

import dataclasses
import os
import posixpath
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from anyio import to_thread

from aioloader._base.errors import DataError
from aioloader._formats.finding import find_data_files
from aioloader._formats.mindrecord.encryption import decrypted, is_encrypted
from aioloader._formats.mindrecord.header import PREFIX, Shard, header_end, parse_shard
from aioloader._storage.bulk import map_concurrently, map_in_threads
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

_FIRST_READ = 4096


async def find_shards(files: Any, storage: Storage, key: bytes | None) -> list[Shard[File]]:
    """Return the whole set of one literal path, or else exactly the files named."""
    try:
        found = _without_indexes(await find_data_files(storage, files, "mindrecord"))
    except FileNotFoundError as error:
        if str(files).endswith(".mindrecord"):
            error.add_note("A set of several shards is named by its first, as in a.mindrecord0.")
        raise
    shards = await _open_all(found, key)
    if len(shards) == 1 and storage.is_literal(files):
        shards = await _whole_set(shards[0], key)
    elif isinstance(files, str | os.PathLike):
        await to_thread.run_sync(_check_no_leftovers, shards)
    for shard in shards:
        _check_alike(shard, shards[0])
    return shards


def read_shard(file: File, key: bytes | None = None) -> Shard[File]:
    """Read and check one file's header, blocking."""
    first = file.read(0, min(file.size, _FIRST_READ))
    if is_encrypted(first):
        file = decrypted(file, key)
        first = file.read(0, min(file.size, _FIRST_READ))
    end = header_end(file, first)
    return parse_shard(file, first[PREFIX:end] if end <= len(first) else _rest(file, end))


def member_names(shard: Shard[File]) -> list[str]:
    """Return the file names of a shard's set, having checked that it is one of them."""
    # Only base names count, so that a header cannot point outside its folder.
    names = [posixpath.basename(address) for address in shard.header.shard_addresses]
    if not names or len(set(names)) < len(names) or not all(map(_is_file_name, names)):
        raise DataError(f"{shard.file.name} has a damaged header: its list of shards is not valid.")
    if _own_name(shard.file, names) is None:
        position = shard.header.shard_id or 0
        raise DataError(
            f"{shard.file.name} has been renamed: it was written as "
            f"{names[position if 0 <= position < len(names) else 0]!r}. Restore that name, or "
            "give the files as a list, which reads exactly those."
        )
    return names


def check_member(shard: Shard[File], position: int, named: Shard[File]) -> None:
    """Refuse a file that only has the name of the set's member at this position."""
    ours, theirs = named.header, shard.header
    if theirs.shard_addresses != ours.shard_addresses:
        raise DataError(f"{shard.file.name} belongs to another set than {named.file.name}.")
    if len(ours.shard_addresses) > 1 and theirs.shard_id not in (None, position):
        raise DataError(
            f"{shard.file.name} has the name of shard {position} but was written as shard "
            f"{theirs.shard_id}. Restore its name, or give the files as a list."
        )
    _check_alike(shard, named)


def _rest(file: File, end: int) -> bytes:
    return file.read(PREFIX, end - PREFIX)


def _without_indexes(files: Sequence[File]) -> list[File]:
    """Drop the ``.db`` files that a pattern such as ``train.mindrecord*`` also matches."""
    indexes = {f"{file.name}.db" for file in files}
    return [file for file in files if file.name not in indexes]


async def _open_all(files: Sequence[File], key: bytes | None) -> list[Shard[File]]:
    if any(file.remote for file in files):
        return await map_concurrently(lambda file: _fetch_shard(file, key), files)
    return await map_in_threads(lambda file: read_shard(file, key), files)


async def _fetch_shard(file: File, key: bytes | None) -> Shard[File]:
    """Download only a header, and keep later reads of the file to the bytes in use."""
    size = min(file.size, _FIRST_READ)
    first = await file.restricted([(0, size)]).aread(0, size) if size else b""
    if is_encrypted(first):
        return await to_thread.run_sync(read_shard, file, key)
    end = header_end(file, first)
    if end > size:
        first += await file.restricted([(size, end - size)]).aread(size, end - size)
    shard = await to_thread.run_sync(parse_shard, file, first[PREFIX:end])
    used = sorted(map(tuple, np.concatenate([shard.raw, shard.blob]).tolist()))
    return dataclasses.replace(shard, file=file.restricted(used))


async def _whole_set(named: Shard[File], key: bytes | None) -> list[Shard[File]]:
    names = member_names(named)
    own = names.index(_own_name(named.file, names) or "")

    async def sibling(name: str) -> File:
        try:
            return await named.file.sibling(name)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{named.file.name} is one of a set of {len(names)} files, and {name!r} is "
                "missing from its folder. Restore it, or give a list of the files to read."
            ) from None

    shards = await _open_all(await map_concurrently(sibling, names[:own] + names[own + 1 :]), key)
    shards.insert(own, named)
    await map_in_threads(
        lambda place: check_member(shards[place], place, named), range(len(shards))
    )
    return shards


def _check_no_leftovers(shards: Sequence[Shard[File]]) -> None:
    """Refuse a pattern that matches a set, and spare shards of the larger one that it replaced."""
    sets = {(posixpath.dirname(one.file.name), one.header.shard_addresses): one for one in shards}
    claims: dict[tuple[str, str], Shard[File]] = {}
    for (folder, names), shard in sets.items():
        for name in names:
            other = claims.setdefault((folder, name), shard)
            if other is not shard:
                raise DataError(
                    f"{other.file.name} and {shard.file.name} belong to different sets of one "
                    "name. Delete the older set's files, or give the files as a list."
                )


def _own_name(file: File, names: Sequence[str]) -> str | None:
    name = posixpath.basename(file.name)
    return next((form for form in (name, unquote(name)) if form in names), None)


def _is_file_name(name: str) -> bool:
    return name not in ("", ".", "..") and "\0" not in name and len(name.encode()) <= 255


def _check_alike(shard: Shard[File], first: Shard[File]) -> None:
    if shard.fields != first.fields:
        odd = min(set(shard.fields) ^ set(first.fields), key=lambda field: field.name)
        raise DataError(
            f"{shard.file.name} and {first.file.name} have different schemas: they differ in "
            f"field {odd.name!r}. Read them as two datasets."
        )
    if shard.compressed != first.compressed:
        raise DataError(
            f"{shard.file.name} is of version {shard.header.version}, and {first.file.name} of "
            f"{first.header.version}. Read them as two datasets, and join those with +."
        )
