"""Finding the data files behind the paths, patterns and folders that a user names."""

from collections.abc import Sequence

from aioloader._base.errors import printable
from aioloader._formats.folders import DataFolders, is_auxiliary
from aioloader._formats.registry import FORMATS, MANIFEST_SUFFIX, SIDECAR_SUFFIX
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage


async def find_data_files(
    storage: Storage,
    files: Files | Sequence[File],
    format: str = "",
    *,
    suffixes: str = "",
    checks_folders: bool = True,
) -> list[File]:
    """Return the files that hold samples, in order, without indexes and marker files.

    A folder stands for the files below it that have the format's suffixes, or else ``suffixes``.
    Under ``checks_folders``, one whose files are not plainly one dataset raises ``ValueError``.
    """
    if format:
        suffixes = FORMATS[format].suffixes
    rule = DataFolders(suffixes, FORMATS.get(format), checks_folders)
    found = await storage.find(files, in_folder=rule)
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
