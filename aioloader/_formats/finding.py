"""From the paths, patterns and folders that a user names to the files that hold samples."""

import glob
import logging
import posixpath
import re
from collections.abc import Sequence

from aioloader._base.text import printable
from aioloader._formats.common import map_concurrently
from aioloader._formats.registry import FORMATS, has_suffix
from aioloader._storage.errors import FolderError, NotFoundError
from aioloader._storage.patterns import as_texts
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

SIDECAR_SUFFIX = ".aioidx"
MANIFEST_SUFFIX = ".aiomanifest"

logger = logging.getLogger("aioloader.formats")

_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$|Thumbs\.db|desktop\.ini"
)
"""What Spark, Hadoop, Databricks and Windows leave among a folder's data files."""
_COMPANION = re.compile(r"(readme|licen[cs]e)\b.*|.*\.(md|db|idx|crc)", re.IGNORECASE)
"""Files that are expected beside the data, so leaving them out is not worth a warning."""


async def find_data_files(
    storage: Storage, files: Files | Sequence[File], format: str = "", *, suffixes: str = ""
) -> list[File]:
    """Return the files that hold samples, in order, without indexes and marker files.

    A folder stands for the files below it that have the ``suffixes``, by default the format's.
    If none has them, as in a table that Hive wrote, it stands for all its files.
    """
    suffixes = suffixes or FORMATS[format].suffixes

    async def find_one(text: str) -> list[File]:
        try:
            return await storage.find(text)
        except FolderError:
            return _of_format(await _list_folder(storage, text), suffixes, text)

    try:
        found = await storage.find(files)
    except FolderError:
        found = [
            file for some in await map_concurrently(find_one, as_texts(files)) for file in some
        ]
    if data := [file for file in found if _holds_samples(file)]:
        return data
    name = printable(found[0].name)
    if name.endswith(SIDECAR_SUFFIX):
        raise ValueError(f"{name} is an index. Name the shard that it lies beside.")
    if name.endswith(MANIFEST_SUFFIX):
        raise ValueError(
            f"{name} is a manifest. Give its own path or URL, with no other file, to the reader "
            "of the format that it lists."
        )
    raise ValueError(f"{name} is a marker that holds no data. Name the data files.")


async def _list_folder(storage: Storage, folder: str) -> list[File]:
    files = await storage.find(f"{glob.escape(folder).rstrip('/')}/**/*")
    return [file for file in files if not posixpath.basename(file.name).startswith("_")]


def _holds_samples(file: File) -> bool:
    name = posixpath.basename(file.name)
    return not (name.endswith((SIDECAR_SUFFIX, MANIFEST_SUFFIX)) or _MARKER.fullmatch(name))


def _of_format(files: Sequence[File], suffixes: str, folder: str) -> list[File]:
    """Choose a folder's data files, and log any others that might have been meant."""
    chosen: list[File] = []
    others: list[File] = []
    for file in filter(_holds_samples, files):
        if has_suffix(file.name, suffixes):
            chosen.append(file)
        elif not _COMPANION.fullmatch(posixpath.basename(file.name)):
            others.append(file)
    if not chosen and not others:
        raise NotFoundError(f"The folder {printable(folder.partition('?')[0])} has no data files.")
    if chosen and others:
        logger.warning(
            "%d file(s), starting with %s, are left out of their folder's data because they are "
            "not named like %s. To choose the files yourself, give a pattern.",
            len(others),
            printable(others[0].name),
            printable(posixpath.basename(chosen[0].name)),
        )
    return chosen or others
