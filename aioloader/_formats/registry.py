"""The table of file formats, and the datasets that their readers make.

Each format registers itself in its own module, beside the reader that ``aioloader`` exports.
Folders, manifests and the commands then work from the table.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

from aioloader._data.file_stream import FileStreamNode
from aioloader._data.files import FileNode, ReaderCall
from aioloader._dataset import Dataset, IterableDataset, dataset_over
from aioloader._formats import MANIFEST_SUFFIX
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files
from aioloader._storage.storage import Storage

Columns: TypeAlias = Sequence[str] | None
Options: TypeAlias = Mapping[str, Any] | None

HEAD_BYTES = 512
"""How many of a file's first bytes, decompressed, are enough to recognise its format."""


@dataclass(frozen=True)
class Format:
    """One format: how its files are known, and what reads them."""

    name: str
    """The value of ``--format``, and what follows ``read_`` in the name of its reader."""
    node: Callable[..., FileNode]
    """Its subclass of ``FileNode``, which is called with ``(files, columns, storage)``."""
    suffixes: str = ""
    """A regular expression for what follows the dot in its files' names."""
    recognises: Callable[[bytes], bool] | None = None
    """Tells from ``HEAD_BYTES`` whether a file is of this format.

    Without it nothing is ever taken for this format, and the commands need ``--format``.
    """
    narrows: Callable[[str, Mapping[str, File]], Mapping[str, File]] | None = None
    """Takes a folder and its files by path, and leaves out those that the folder disowns."""
    stream: Any = None
    """Makes its ``StreamSource``, as ``node`` makes a node, if it can be read with no index."""
    index: Literal["sidecar", "database"] | None = None
    """What ``aioloader index`` writes beside each file."""
    has_schema: bool = True
    """Whether the files of one dataset must agree on their columns."""
    has_manifests: bool = True
    """Whether a manifest can list its files. None can if the rows depend on the arguments."""
    takes_key: bool = False
    """Whether its files may be encrypted, so that its node takes a ``key``."""

    def dataset(
        self,
        files: Files,
        columns: Columns,
        cache: CacheLike,
        storage_options: Options,
        *,
        key: bytes | None = None,
        **arguments: Any,
    ) -> Dataset:
        """Return the dataset for a reader's arguments. Nothing is read.

        The other ``arguments`` go to the node. They are printed, and are part of what identifies
        the samples in a cache, which the secret ``key`` is not.
        """
        files, columns, storage = check_arguments(files, columns, cache, storage_options)
        secrets = {"key": key} if self.takes_key else {}
        node = self.new_node(files, columns, storage, **arguments, **secrets)
        node.call = ReaderCall(f"read_{self.name}", files, {"columns": columns, **arguments})
        return cast(Dataset, dataset_over(node))

    def streamed_dataset(
        self,
        files: Files,
        columns: Columns,
        cache: CacheLike,
        storage_options: Options,
        **arguments: Any,
    ) -> IterableDataset:
        """Return the dataset for a reader's arguments under ``stream=True``. Nothing is read."""
        files, columns, storage = check_arguments(files, columns, cache, storage_options)
        call = ReaderCall(
            f"read_{self.name}", files, {"columns": columns, **arguments, "stream": True}
        )
        source = self.stream(files, columns, storage, **arguments)
        return cast(
            IterableDataset, dataset_over(FileStreamNode(source, source.parser(columns), call))
        )

    def new_node(self, files: Any, columns: Columns, storage: Storage, **options: Any) -> FileNode:
        """Return a node, not yet open, over these files or over the set that a manifest lists."""
        manifest = manifest_among(files)
        if manifest is None or not self.has_manifests:
            return self.node(files, columns, storage, **options)
        from aioloader._formats.manifest.node import ManifestNode  # Most programs have none.

        return ManifestNode(manifest, columns, storage, self, options)


FORMATS: dict[str, Format] = {}
"""The formats whose modules have been imported, by name."""


def register(format: Format) -> Format:
    """Add a format to the table, and return it."""
    FORMATS[format.name] = format
    return format


def all_formats() -> list[Format]:
    """Return every format, sorted by name. It imports those that have not been used yet."""
    # The package's exports are the one list of the formats, and asking for a reader imports it.
    package = sys.modules["aioloader"]
    for name in package.__all__:
        if name.startswith("read_"):
            getattr(package, name)
    return [FORMATS[name] for name in sorted(FORMATS)]


def recognisable_formats() -> list[Format]:
    """Return the formats that a file's name or content can be taken for."""
    return [format for format in all_formats() if format.recognises is not None]


def manifest_among(files: Any) -> str | None:
    """Return the path or URL in a ``files`` argument if it is one manifest's, and nothing else."""
    only = files[0] if isinstance(files, list) and len(files) == 1 else files
    if not isinstance(only, str | bytes | os.PathLike):
        return None
    text = os.fsdecode(only)
    is_web = text.lower().startswith(("http://", "https://"))
    path = text.partition("?")[0] if is_web else text
    return text if path.endswith(MANIFEST_SUFFIX) else None


def check_arguments(
    files: Files, columns: Columns, cache: CacheLike, storage_options: Options
) -> tuple[Any, list[str] | None, Storage]:
    """Check the arguments that all readers share, and return the three that make a node."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
    # The lists are copied, since the files are opened later and the caller may change its own.
    paths = files if isinstance(files, str | bytes | os.PathLike) else list(files)
    names = map(str, paths if isinstance(paths, list) else [paths])
    relative = not all("://" in name or os.path.isabs(name) for name in names)
    storage = Storage(cache, storage_options, relative=relative)
    return paths, None if columns is None else list(columns), storage
