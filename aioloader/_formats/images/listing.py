"""Which files of a folder are images, and which of its folders are classes."""

import contextlib
import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from aioloader._base.errors import printable
from aioloader._formats.finding import MACOS_LITTER, are_sibling_splits, split_in
from aioloader._storage.bulk import map_concurrently, map_in_threads
from aioloader._storage.patterns import is_remote
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

IMAGE_PATH = re.compile(
    r"/.*\.(a?png|avifs?|blp|bmp|dc[mx]|dds|dib|exr|fits|gif|hdr|hei[cf]|ic[bo]|im|j2[ck]|jfif"
    r"|jp[2cefx]|jpe?g|jxl|msp|p[bfgnp]m|pc[dx]|psd|qoi|ras|rgba?|sgi|svg|tga|tiff?|vda|vst|webp"
    r"|x[bp]m)$",
    re.IGNORECASE | re.DOTALL,
)
_ANNOTATION_PATH = re.compile(r"\.(csv|json|md|tsv|txt|xml|xmp|ya?ml)$", re.IGNORECASE)
"""These may lie beside every image, so looking into each would double the time to open."""
_IMAGE_START = re.compile(
    b"|".join(
        [
            rb"\xff\xd8\xff",  # JPEG
            rb"\x89PNG",
            rb"GIF8[79]a",
            rb"RIFF....WEBP",
            rb"BM....\0\0\0\0",
            rb"II[*+]\0|MM\0[*+]",  # TIFF, and most cameras' raw files
            rb"....ftyp(avi[fs]|hei[cxms]|m[is]f1)",
            rb"\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a",  # JPEG 2000 and JPEG XL
            rb"P[1-6f]\s+[#\d]",  # Netpbm
            rb"qoif|8BPS|DDS |icns|\x76\x2f\x31\x01|\x59\xa6\x6a\x95",  # The last two: EXR and Sun
            rb"\0\0\x01\0[^\0]\0",  # ICO
            rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]",  # PCX
            rb"\x01\xda[\0\x01][\x01\x02]",  # SGI
            rb".{128}DICM",
        ]
    ),
    re.DOTALL,
)
_HEAD_BYTES = 132


class NoImagesError(ValueError):
    """A folder has no folder with an image in it."""


class ImageListing(NamedTuple):
    """What a folder of images holds. Paths are relative to it."""

    images: dict[str, File]
    classes: list[str]
    left_out: list[str]
    """The files that are not hidden, and yet are no images in a class."""


async def list_images(
    storage: Storage, root: str, name: str, classes: Sequence[str] | None
) -> ImageListing:
    """List a folder. Unless ``classes`` are given, refuse one whose labels would mislead.

    ``name`` is ``root`` without its secrets, for errors.
    """
    images, others = await _files(storage, root)
    if not images:
        raise NoImagesError(
            f"{printable(name)} holds no images by class, such as cats/1.jpg. "
            "Move images into a folder for each class."
        )
    folders = await _class_folders(storage, root)
    parents = {path.rpartition("/")[0] for path in images}
    filled = {path.partition("/")[0] for path in parents}
    if classes is None:
        classes = sorted({*folders, *filled})
        _check_not_splits(name, classes, images)
        await _check_siblings(storage, root, name, classes)
    unlisted = filled - set(classes)
    if unlisted:
        raise ValueError(
            f"{printable(name)} has images of the class {min(unlisted)!r}, which classes= lacks. "
            "Add it to the list. To leave it out of a dataset, filter by label afterwards."
        )
    # An object store may list a folder as an empty object of its own.
    markers = {*folders, *parents}
    return ImageListing(images, list(classes), [path for path in others if path not in markers])


def checked_classes(classes: Sequence[str]) -> list[str]:
    """Return a user's ``classes`` as a list, if they are distinct names in a definite order."""
    if isinstance(classes, str | bytes | set | frozenset):
        raise TypeError(f'classes must be a list, such as ["cat", "dog"], not {classes!r}.')
    names = list(classes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be the names of folders, as text, not {names!r}.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"classes has {repeated[0]!r} twice. A class has one label.")
    return [str(name) for name in names]


async def _files(storage: Storage, root: str) -> tuple[dict[str, File], list[str]]:
    """Return the images in the classes' folders, and the paths of the other files."""
    others: list[str] = []
    unsure: list[str] = []
    folder = storage.absolute(root)

    def may_be_image(path: str) -> bool:
        if MACOS_LITTER in path and MACOS_LITTER in path.split("/"):
            return False
        if IMAGE_PATH.search(path):
            return True
        could_be = "/" in path and not _ANNOTATION_PATH.search(path)
        # A broken link is an error only if it is named like an image.
        if could_be and (is_remote(root) or os.path.isfile(os.path.join(folder, path))):
            unsure.append(path)
            return True
        others.append(path)
        return False

    images = await storage.list_folder(root, may_be_image)
    unsure = [path for path in unsure if path in images]
    for path, head in zip(unsure, await _heads([images[path] for path in unsure]), strict=True):
        if not _IMAGE_START.match(head):
            del images[path]
            others.append(path)
    return images, others


async def _heads(files: Sequence[File]) -> list[bytes]:
    async def download(file: File) -> bytes:
        length = min(file.size, _HEAD_BYTES)
        return await file.restricted([(0, length)]).aread(0, length) if length else b""

    if not files:
        return []
    if files[0].remote:
        return await map_concurrently(download, files)
    return await map_in_threads(lambda file: file.read(0, min(file.size, _HEAD_BYTES)), files)


async def _class_folders(storage: Storage, root: str, relative: str = "") -> list[str]:
    return [name for name in await storage.subfolders(root, relative) if name != MACOS_LITTER]


def _check_not_splits(root: str, classes: Sequence[str], images: Collection[str]) -> None:
    """Refuse the folder above the splits, whose labels would only tell the splits apart."""
    splits = [name for name in classes if split_in(name)]
    pairs = (pair for pair in itertools.combinations(splits, 2) if are_sibling_splits(*pair))
    found: Sequence[str] = next(pairs, ())
    if not found and classes == splits and all(path.count("/") > 1 for path in images):
        found = splits
    if found:
        raise ValueError(
            f"{printable(root)} holds {' and '.join(map(repr, found))}: splits, and not classes. "
            f"Read one, as in {posixpath.join(root, _training_split(found))!r}. If they "
            "are classes, list them all in classes= (--classes)."
        )


def _training_split(splits: Sequence[str]) -> str:
    return next((name for name in splits if "train" in name.lower()), splits[0])


async def _check_siblings(storage: Storage, root: str, name: str, classes: Sequence[str]) -> None:
    """Refuse a split that lacks a class of another split, since its later labels would shift."""
    own = posixpath.basename(name.rstrip("/"))
    if not split_in(own):
        return
    for sibling in await _folders_if_allowed(storage, root, ".."):
        if not are_sibling_splits(own, sibling):
            continue
        theirs = await _folders_if_allowed(storage, root, f"../{sibling}")
        is_unlabelled = len(theirs) == 1 and len(classes) > 1  # As in test/unknown/1.jpg.
        lacking = set(theirs) - set(classes)
        if lacking and not is_unlabelled:
            raise ValueError(
                f"{printable(name)} lacks the class {min(lacking)!r}, which {sibling!r} beside it "
                "has, so a label would mean another class in each. Pass the same classes= "
                "(--classes) for both, or add an empty folder for each class that a split lacks."
            )


async def _folders_if_allowed(storage: Storage, root: str, relative: str) -> list[str]:
    # A user may be allowed to list only one split, and a path through a link may have no parent.
    with contextlib.suppress(PermissionError, FileNotFoundError):
        return await _class_folders(storage, root, relative)
    return []
