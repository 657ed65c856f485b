"""The dataset over a folder that has a folder of images for each class."""

import bisect
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices
from aioloader._base.layout import Layout
from aioloader._data.files import LabelledNode, Listing, ReaderCall, mean_bytes
from aioloader._data.shared_list import SharedList
from aioloader._dataset import Dataset, dataset_over
from aioloader._formats.files import FileList, WholeFileNode
from aioloader._formats.images.listing import ImageListing, checked_classes, list_images
from aioloader._formats.registry import Columns, Format, Options, check_arguments, register
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import Location
from aioloader._storage.storage import Storage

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


class ImageFolderNode(WholeFileNode, LabelledNode):
    """Samples that are whole files, in the order of their paths, class by class.

    In the layout, a class with images stands for a file.
    """

    kind = "A folder of images"
    content_column = "image"
    column_types: Mapping[str, str] = {"image": "bytes", "label": "int64", "path": "string"}

    paths: Sequence[str]
    """Each image's path below the root."""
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
        super().__init__(root, columns, storage)
        self._root = root
        self._given_classes = classes
        self.column_dtypes = {"label": np.dtype(np.int64)}

    def listing(self) -> Listing:
        """Return the folder as one entry, since its images have only one order."""
        size = int(self.files.sizes.sum())
        return Listing([self.name.rstrip("/")], [size], bool(self.files.remote[0]))

    async def open_files(self) -> Layout:
        root = os.fsdecode(self._root)
        self.name = await to_thread.run_sync(self.storage.name_of, root)
        listing = await list_images(self.storage, root, self.name, self._given_classes)
        return await to_thread.run_sync(self._index, listing)

    def class_sizes(self) -> dict[str, int]:
        """Return how many images each class has, from label 0."""
        counts = np.bincount(self._labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def other_columns(self, indices: Indices) -> dict[str, list[Any]]:
        return {"label": self._labels[indices].tolist()}

    def _index(self, listing: ImageListing) -> Layout:
        images, self.classes, others = listing
        paths = sorted(images, key=_by_folder)
        self.paths = SharedList(paths)
        self.files = FileList([images[path] for path in paths], self.storage)
        self.left_out = len(others), min(others, key=_by_folder, default="")

        # Counted in the order of the paths, so that the order of the classes changes no shuffle.
        sizes = _class_sizes(paths)
        counts = np.array(list(sizes.values()))
        labels = {name: label for label, name in enumerate(self.classes)}
        self._labels = np.repeat([labels[name] for name in sizes], counts)
        edges = [np.append(np.arange(0, count, _BLOCK_IMAGES), count) for count in counts]
        blocks = np.concatenate([np.diff(one) for one in edges])
        block_bytes = mean_bytes(int(self.files.sizes.sum()), len(blocks))
        return Layout(counts, blocks, block_bytes=block_bytes)


# A manifest would say no more than a listing does.
register(Format("images", ImageFolderNode, has_manifests=False))


def _by_folder(path: str) -> str:
    """Return a sort key that puts ``cat/`` before ``cat-2/``, as sorting the classes does."""
    return path.replace("/", "\0")


def _class_sizes(paths: list[str]) -> dict[str, int]:
    """Count the images in each top folder, given paths that are sorted by folder."""
    sizes, first = {}, 0
    while first < len(paths):
        name = paths[first].partition("/")[0]
        end = bisect.bisect(paths, name, first, key=lambda path: path.partition("/")[0])
        sizes[name] = end - first
        first = end
    return sizes
