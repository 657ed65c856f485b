"""Finding the data files behind the paths, patterns and folders that a user names."""

import logging
import posixpath
import re
from collections.abc import Sequence

from aioloader._base.text import printable
from aioloader._formats.registry import FORMATS, MANIFEST_SUFFIX, SIDECAR_SUFFIX, has_suffix
from aioloader._storage.errors import NotFoundError
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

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

    A folder stands for the files below it that have the format's suffixes, or else ``suffixes``.
    If none has them, as in a table that Hive wrote, it stands for all that may hold data.
    """
    if format:
        suffixes = FORMATS[format].suffixes
    others: list[str] = []

    def in_folder(path: str) -> bool:
        if not (chosen := has_suffix(path, suffixes)) and _may_be_data(path):
            others.append(path)
        return chosen

    try:
        found = await storage.find(files, in_folder=in_folder if suffixes else _may_be_data)
    except NotFoundError:
        if not others:
            raise
        found = await storage.find(files, in_folder=_may_be_data)
    else:
        if others:
            logger.warning(
                "%d file(s), such as %s, are left out of the folder's data because of their "
                "suffix. To choose the files yourself, give a pattern.",
                len(others),
                printable(min(others)),
            )
    if data := [file for file in found if not is_auxiliary(file.name)]:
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


def is_auxiliary(path: str) -> bool:
    """Return whether a file is one of our indexes or a marker, which a pattern may also match."""
    name = posixpath.basename(path)
    return name.endswith((SIDECAR_SUFFIX, MANIFEST_SUFFIX)) or bool(_MARKER.fullmatch(name))


def _may_be_data(path: str) -> bool:
    return not (is_auxiliary(path) or _COMPANION.fullmatch(posixpath.basename(path)))
