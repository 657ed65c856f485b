"""Datasets whose samples are whole files, such as recordings or videos."""

import contextlib
import itertools
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar, Self, overload

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.errors import printable
from aioloader._base.layout import Layout
from aioloader._base.work import in_lists, yielding
from aioloader._data.files import DependsOn, FileNode, Listing, check_columns, mean_bytes
from aioloader._data.keys import Keys
from aioloader._data.shared_list import SharedList
from aioloader._dataset import Dataset
from aioloader._formats.finding import MACOS_LITTER, are_sibling_splits, is_auxiliary, split_in
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.local.file import LocalFile, read_small_files
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.patterns import is_web
from aioloader._storage.protocol import File, Files, Spans
from aioloader._storage.storage import Storage


class FileList(Sequence[File]):
    """Files that take no Python object each, so that workers share one list of any length."""

    def __init__(self, files: Sequence[File], storage: Storage) -> None:
        self._storage = storage
        self.names: SharedList[str] = SharedList(map(attrgetter("name"), files))
        self.sizes = _column(files, "size")
        self.remote = np.array([not isinstance(file, LocalFile) for file in files], bool)
        self._modified: Indices | None = None
        if not self.remote.any():
            with contextlib.suppress(OverflowError):  # A file's date may be centuries away.
                self._modified = _column(files, "modified")
                return
        self._versions = SharedList(file.version for file in files)
        self._one_in_folder = {posixpath.dirname(file.name): file for file in yielding(files)}
        # The name of a web URL lacks its query, which may be a signature for that file alone.
        self._on_the_web = {n: file for n, file in enumerate(yielding(files)) if is_web(file.name)}

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> File: ...
    @overload
    def __getitem__(self, index: slice) -> list[File]: ...
    def __getitem__(self, index: int | slice) -> Any:
        """Return a file as it was listed, with no request."""
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        if self._modified is not None:
            return LocalFile(self.names[at], self.sizes.item(at), self._modified.item(at))
        if at in self._on_the_web:
            return self._on_the_web[at]
        folder, name = posixpath.split(self.names[at])
        neighbour = self._one_in_folder[folder]
        return self._storage.known(neighbour, name, int(self.sizes[at]), self._versions[at])

    def take(self, indices: Indices) -> Sequence[File]:
        """Return a batch's files. The indices must be in range, and not negative."""
        if self._modified is None:
            return [self[index] for index in indices.tolist()]
        sizes, modified = self.sizes[indices].tolist(), self._modified[indices].tolist()
        return list(map(LocalFile, self.names._take(indices), sizes, modified))


def _column(files: Sequence[File], name: str) -> Indices:
    parts = [np.fromiter(map(attrgetter(name), some), np.int64) for some in in_lists(files)]
    return np.concatenate([np.empty(0, np.int64), *parts])


class WholeFileNode(FileNode):
    """Samples that are each one file's bytes and its path. ``open_files`` sets a ``FileList``.

    Remote files are not ``costly``: each is one request in any order, and a shuffle within a
    window would only fill batches from a few folders.
    """

    traits = replace(FileNode.traits, needs_workers=False)
    kind: ClassVar[str]
    """What the data is called in a message."""
    content_column: ClassVar[str]
    files: FileList

    def __init__(self, pattern: Files, columns: Columns, storage: Storage) -> None:
        check_columns(columns or (), self.column_types, self.kind)
        super().__init__(pattern, columns, storage)

    @property
    def names(self) -> Sequence[str]:
        return self.files.names

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, self.column_types, self.kind)
        return super().select(columns)

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        indices = self.indices(keys)
        remote = indices[self.files.remote[indices]]
        if self.content_column not in self.schema or not len(remote):
            return contextlib.nullcontext()
        files = self.files.take(remote)
        return self.storage.fileset(files).hold(_whole(files))

    def read_rows(self, indices: Indices) -> list[Any]:
        columns = self._read_columns(indices)
        return [
            {name: values[row] for name, values in columns.items()} for row in range(len(indices))
        ]

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any]:
        columns: dict[str, Any] = self._read_columns(self.indices(keys))
        for name, dtype in self.dtypes().items():
            values, columns[name] = columns[name], allocate((len(keys),), dtype)
            columns[name][:] = values
        return columns

    def locate(self, key: Any) -> str:
        return self.files.names[int(self.indices([key])[0])]

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        return [{"source": None, "file": self.locate(key), "row": 0}]

    def other_columns(self, indices: Indices) -> dict[str, list[Any]]:
        """Return the columns that a subclass adds to the bytes and the path."""
        return {}

    def _read_columns(self, indices: Indices) -> dict[str, list[Any]]:
        files = self.files.take(indices)
        columns = {"path": [file.name for file in files], **self.other_columns(indices)}
        if self.content_column in self.schema:
            columns[self.content_column] = self._contents(files) if files else []
        return {name: columns[name] for name in self.schema}

    def _contents(self, files: Sequence[File]) -> list[bytes]:
        fileset = self.storage.fileset(files)
        if not isinstance(fileset, LocalSet):
            return fileset.read(_whole(files))
        contents = read_small_files(fileset.files)
        if contents is not None:
            return contents
        # A cold disk gets all the requests at once. In `hold`, this would cost the trainer's time.
        if hasattr(os, "posix_fadvise"):
            fileset.advise(_whole(files))
        # The set would map each small file, only to read it once.
        return [file.read(0, file.size) for file in files]


def _whole(files: Sequence[File]) -> Spans:
    sizes = np.array([file.size for file in files], np.int64)
    return Spans(np.arange(len(files)), np.zeros_like(sizes), sizes)


class _EveryFile:
    """The ``FolderRule`` of ``read_files``. A name may start with ``_``, as a video's id does."""

    def considers(self, path: str) -> bool:
        return not _is_litter(path)

    def choose(self, folder: str, files: Mapping[str, File]) -> list[File]:
        # Only folders count as splits, since a clip may well be called train_whistle.wav.
        tops = {path.partition("/")[0] for path in files if "/" in path}
        for one, other in itertools.combinations(sorted(filter(split_in, tops)), 2):
            if are_sibling_splits(one, other):
                raise ValueError(
                    printable(
                        f"The folder {folder} holds the splits {one!r} and {other!r}, which would "
                        f"be read as one dataset. Name one of them, or all with the pattern "
                        f"{posixpath.join(folder, '**/*')!r}."
                    )
                )
        # An object store may list a folder as an empty object of its own.
        folders = {path.rpartition("/")[0] for path in files} | tops
        return [file for path, file in files.items() if path not in folders]


def _is_litter(path: str) -> bool:
    return is_auxiliary(path) or (MACOS_LITTER in path and MACOS_LITTER in path.split("/"))


class FilesNode(WholeFileNode):
    """Any files, in the order in which they were named. Each is a block of one row."""

    depends_on = DependsOn.OWN_FILE_AND_PATH
    kind = "A set of whole files"
    content_column = "data"
    column_types: Mapping[str, str] = {"data": "bytes", "path": "string"}

    async def open_files(self) -> Layout:
        found = await self.storage.find(self.pattern, in_folder=_EveryFile())
        return await to_thread.run_sync(self._index, found)

    def listing(self) -> Listing:
        return Listing(self.files.names, self.files.sizes.tolist(), bool(self.files.remote.any()))

    def _index(self, found: Sequence[File]) -> Layout:
        # A pattern matches markers such as Thumbs.db too. One that is named by itself is read.
        files = [file for file in yielding(found) if not is_auxiliary(file.name)] or found
        self.files = FileList(files, self.storage)
        ones = np.ones(len(files), np.int64)
        return Layout(ones, ones, block_bytes=mean_bytes(int(self.files.sizes.sum()), len(files)))


# A manifest would say no more than a listing does.
FILES = register(Format("files", FilesNode, has_manifests=False))


def read_files(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> Dataset:
    """Read any files, such as audio or video, each whole as ``{"data": bytes, "path": str}``.

    ``path`` is the full path or URL. A folder stands for all the visible files below it. With
    ``columns=["path"]`` the files are only listed.
    """
    return FILES.dataset(files, columns, cache, storage_options)
