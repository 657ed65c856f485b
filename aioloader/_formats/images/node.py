"""The dataset over a folder that has a folder of images for each class."""

import contextlib
import os
import posixpath
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, cast

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.layout import Layout
from aioloader._base.work import yielding
from aioloader._data.files import LabelledNode, Listing, ReaderCall, check_columns, mean_bytes
from aioloader._data.keys import Keys
from aioloader._data.shared_list import SharedList
from aioloader._dataset import Dataset, dataset_over
from aioloader._formats.images.listing import ImageListing, checked_classes, list_images
from aioloader._formats.registry import Columns, Format, Options, check_arguments, register
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.local.fileset import LocalSet
from aioloader._storage.protocol import File, Location, Spans
from aioloader._storage.storage import Storage

_SCHEMA = {"image": "bytes", "label": "int64", "path": "string"}
_BLOCK_IMAGES = 64


def read_image_folder(
    root: Location,
    *,
    classes: Sequence[str] | None = None,
    cache: CacheLike = None,
    storage_options: Options = None,
) -> "ImageFolder":
    """Read a local or remote folder that has a folder of images for each class.

    A sample is ``{"image": bytes, "label": int, "path": str}``: the file undecoded, the position
    of its top folder in ``.classes``, and its full path or URL. Nothing is read until first use.

    Args:
        root: The folder's path or URL.
        classes: The names that the labels stand for, from label 0. By default they are all the
            visible top folders, sorted. A listed class needs no folder, but images need a class.
    """
    if not isinstance(root, str | os.PathLike):
        raise TypeError(f"root must be the path or URL of one folder, not {type(root).__name__}.")
    _, _, storage = check_arguments(root, None, cache, storage_options)
    given = None if classes is None else checked_classes(classes)
    node = ImageFolderNode(root, None, storage, classes=given)
    node.call = ReaderCall("read_image_folder", root, {} if given is None else {"classes": given})
    dataset = cast(ImageFolder, dataset_over(node, ImageFolder))
    dataset._images = node
    return dataset


class ImageFolder(Dataset):
    """What ``read_image_folder`` returns."""

    _images: "ImageFolderNode"

    @property
    def classes(self) -> list[str]:
        """The names that the labels stand for. Like ``len``, it opens the dataset."""
        self._images.open_blocking()
        return list(self._images.classes)


class ImageFolderNode(LabelledNode):
    """Samples that are whole files, in the order of their paths, class by class.

    An image takes no Python object, so the workers share one listing of any length. In the layout
    a class with images stands for a file. Remote images are not ``costly``: each is one request
    in any order, and a shuffle within a window would fill batches with a few classes.
    """

    paths: Sequence[str]
    """Each image's path below the root."""
    sizes: Indices
    left_out: tuple[int, str]
    """How many files are not hidden and yet are no images in a class, and the first of them."""

    def __init__(
        self,
        root: Location,
        columns: Columns,
        storage: Storage,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        check_columns(columns or (), _SCHEMA, "A folder of images")
        super().__init__(root, columns, storage)
        self._root = root
        self._given_classes = classes
        self.column_types = _SCHEMA
        self.column_dtypes = {"label": np.dtype(np.int64)}

    @property
    def files(self) -> Sequence[File]:  # type: ignore[override]
        return [self.file(index) for index in range(len(self.paths))]

    def listing(self) -> Listing:
        """Return the folder as one entry, since its images have only one order."""
        return Listing([self.name.rstrip("/")], [int(self.sizes.sum())], self._remote)

    async def open_files(self) -> Layout:
        root = os.fsdecode(self._root)
        self.name = await to_thread.run_sync(self.storage.name_of, root)
        listing = await list_images(self.storage, root, self.name, self._given_classes)
        return await to_thread.run_sync(self._index, listing)

    def select(self, columns: Sequence[str]) -> Self:
        check_columns(columns, _SCHEMA, "A folder of images")
        return super().select(columns)

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if not (self._remote and "image" in self.schema and len(keys)):
            return contextlib.nullcontext()
        indices = self.indices(keys)
        files = [self.file(index) for index in indices.tolist()]
        return self.storage.fileset(files).hold(self._whole(indices))

    def read_rows(self, indices: Indices) -> list[Any]:
        columns = self._read_columns(indices)
        return [
            {name: values[row] for name, values in columns.items()} for row in range(len(indices))
        ]

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any]:
        indices = self.indices(keys)
        columns: dict[str, Any] = self._read_columns(indices)
        if "label" in columns:
            columns["label"] = allocate((len(indices),), np.dtype(np.int64))
            columns["label"][:] = self._labels[indices]
        return columns

    def locate(self, key: Any) -> str:
        (index,) = self.indices([key]).tolist()
        return self.file(index).name

    def file(self, index: int) -> File:
        """Return an image's file as it was listed, with no request."""
        folder, name = posixpath.split(self.paths[index])
        size, version = int(self.sizes[index]), self._versions[index]
        return self.storage.known(self._one_in_folder[folder], name, size, version)

    def _index(self, listing: ImageListing) -> Layout:
        images, self.classes, others = listing
        paths = sorted(images, key=_by_folder)
        self._remote = images[paths[0]].remote
        self.paths = SharedList(yielding(paths))
        self.sizes = np.array([images[path].size for path in yielding(paths)], np.int64)
        self._versions = SharedList(images[path].version for path in yielding(paths))
        self._one_in_folder = {path.rpartition("/")[0]: images[path] for path in yielding(paths)}
        labels = {name: label for label, name in enumerate(self.classes)}
        self._labels = np.array([labels[path.partition("/")[0]] for path in yielding(paths)])
        self.left_out = len(others), min(others, key=_by_folder, default="")

        # Counted in the order of the paths, so that the order of the classes changes no shuffle.
        firsts = np.flatnonzero(np.diff(self._labels, prepend=-1))
        counts = np.diff(firsts, append=len(paths))
        edges = [np.append(np.arange(0, count, _BLOCK_IMAGES), count) for count in counts]
        blocks = np.concatenate([np.diff(one) for one in edges])
        return Layout(counts, blocks, block_bytes=mean_bytes(int(self.sizes.sum()), len(blocks)))

    def _read_columns(self, indices: Indices) -> dict[str, list[Any]]:
        files = [self.file(index) for index in indices.tolist()]
        columns: dict[str, list[Any]] = {
            "label": self._labels[indices].tolist(),
            "path": [file.name for file in files],
        }
        if "image" in self.schema:
            columns["image"] = self._contents(files, self._whole(indices)) if files else []
        return {name: columns[name] for name in self.schema}

    def _contents(self, files: Sequence[File], spans: Spans) -> list[bytes]:
        fileset = self.storage.fileset(files)
        if not isinstance(fileset, LocalSet):
            return fileset.read(spans)
        # A cold disk gets all the requests at once. In `hold`, this would cost the trainer's time.
        if hasattr(os, "posix_fadvise"):
            fileset.advise(spans)
        # The set would map each small file, only to read it once.
        return [file.read(0, file.size) for file in files]

    def _whole(self, indices: Indices) -> Spans:
        return Spans(np.arange(len(indices)), np.zeros_like(indices), self.sizes[indices])


# The commands must be told that a folder holds images. A manifest cannot list them.
register(Format("images", ImageFolderNode, has_manifests=False))


def _by_folder(path: str) -> str:
    """Return a sort key that puts ``cat/`` before ``cat-2/``, as sorting the classes does."""
    return path.replace("/", "\0")
