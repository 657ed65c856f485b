"""Finding a command's files, telling their format, and opening them."""

import argparse
import contextlib
import os
import posixpath
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

from aioloader._base.errors import DataError
from aioloader._base.waiting import run_blocking
from aioloader._cli.terminal import KEY_VARIABLE
from aioloader._data.files import FileNode
from aioloader._formats import MANIFEST_SUFFIX, SIDECAR_SUFFIX
from aioloader._formats.decoding import as_text, plain_head
from aioloader._formats.finding import find_data_files, has_suffix
from aioloader._formats.images.listing import IMAGE_PATH, checked_classes
from aioloader._formats.images.node import ImageFolderNode
from aioloader._formats.manifest.stored import ShardList
from aioloader._formats.mindrecord.discovery import member_names, read_shard
from aioloader._formats.registry import (
    FORMATS,
    HEAD_BYTES,
    all_formats,
    manifest_among,
    recognisable_formats,
)
from aioloader._storage.cache.api import Cache
from aioloader._storage.patterns import expand_braces, is_literal, is_web
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

READABLE = tuple(format.name for format in all_formats())

_SUFFIXES = {format.name: format.suffixes for format in recognisable_formats()}
_FORMAT_OF_FLAG = {
    "classes": "images",
    "encoding": "csv",
    "delimiter": "csv",
    "decimal": "csv",
    "quotes": "csv",
    "header": "csv",
}
"""The flags that are passed on to one format's node."""
_CACHE_BYTES = 10 << 30
_NEIGHBOURS = 10
_INDEX_SUFFIXES = (".db", ".idx", SIDECAR_SUFFIX, MANIFEST_SUFFIX)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def format_by_name(name: str) -> str | None:
    for format, suffixes in _SUFFIXES.items():
        if has_suffix(name, suffixes):
            return format
    return None


def _format_by_content(file: File) -> str | None:
    head = plain_head(file, HEAD_BYTES)
    for format in recognisable_formats():
        if format.recognises is not None and format.recognises(head):
            return format.name
    # A CSV file that starts with a title or with long rows is not recognised.
    text = as_text(head)
    # Binary data may pass for UTF-16, but then it seldom starts with a line of printable text.
    first_line = text.partition("\n")[0].replace("\t", " ").rstrip("\r")
    is_text = b"\0" not in head or ("\0" not in text and first_line.isprintable())
    return "csv" if is_text and re.search(r"[,;\t|]", text) else None


class Inputs:
    """The files that a command was given, which mean what they do to the readers.

    Unless ``one_dataset``, a folder may hold files that could not be read together. Under
    ``prefers_images``, a folder with images in it stands for those, whatever else it holds.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        *,
        one_dataset: bool = True,
        prefers_images: bool = False,
    ) -> None:
        self._one_dataset, self._prefers_images = one_dataset, prefers_images
        flags = {name: getattr(arguments, name) for name in _FORMAT_OF_FLAG}
        self._flags = {name: value for name, value in flags.items() if value is not None}
        named: list[str] = arguments.files
        # A pattern that the shell has expanded matches the indexes too.
        self.named = [name for name in named if not name.endswith(_INDEX_SUFFIXES)] or named
        self.columns: list[str] | None = arguments.columns
        self.key = _key()
        self._format: str | None = arguments.format
        self.storage = Storage(_cache(arguments), dict(arguments.storage_option))

    @cached_property
    def manifest(self) -> ShardList | None:
        """The manifest that was named in place of the files, if one was."""
        location = manifest_among(self.named)
        if location is None:
            return None
        shards = run_blocking(ShardList.load, self.storage, location, self._format)
        format = FORMATS.get(shards.manifest.format)
        if format is None or not format.has_manifests:
            raise ValueError(f"{shards.file.name} lists files of a format that cannot be read.")
        return shards

    @cached_property
    def format(self) -> str:
        if self.manifest is not None:
            return self.manifest.manifest.format
        if self._format:
            return self._format
        paths = (name.partition("?")[0] if is_web(name) else name for name in self.named)
        formats = {format_by_name(expand_braces(path)[0]) for path in paths}
        known = sorted(filter(None, formats))
        if len(known) > 1:
            raise ValueError(f"The files are of several formats: {', '.join(known)}. Use one.")
        if known and not os.path.isdir(self.named[0]):
            return known[0]
        files = self.find(self.named)
        # A folder may hold a table of labels, say, beside its shards.
        by_name = Counter(filter(None, (format_by_name(file.name) for file in files)))
        only_labels = by_name.keys() <= {"csv"}
        if (only_labels or self._prefers_images) and self._is_folder_with_images(files):
            return "images"
        if by_name:
            return by_name.most_common(1)[0][0]
        for file in files:
            by_content = _format_by_content(file)
            if by_content is not None:
                return by_content
        if files[0].name.lower().endswith(_WORKBOOK_SUFFIXES):
            raise ValueError(f"{files[0].name} is a workbook. Save it as CSV, and convert that.")
        if self._prefers_images and os.path.isdir(self.named[0]):
            return "images"  # Their names may have no suffix.
        raise ValueError(
            f"Neither the name nor the content of {files[0].name} shows a format that can be "
            "read. If it is of one, pass --format. To take each file whole as a sample, pass "
            "--format files."
        )

    def _is_folder_with_images(self, files: Sequence[File]) -> bool:
        first, *others = self.named
        if others or not is_literal(first) or files[0].name == self.storage.name_of(first):
            return False
        return any(IMAGE_PATH.search(file.name) for file in files)

    @cached_property
    def files(self) -> list[File]:
        """The files that were named, in which a folder stands for those of the format."""
        return self.find(self.named, self.format)

    def find(self, named: Sequence[str], format: str = "") -> list[File]:
        # While the format is still unknown, so is which of a folder's files will be read.
        checks = self._one_dataset and bool(format)
        find = partial(find_data_files, checks_folders=checks)
        files = run_blocking(find, self.storage, list(named), format)
        data = [file for file in files if not file.name.endswith(_INDEX_SUFFIXES)]
        if data:
            return data
        raise ValueError(f"{files[0].name} is an index. Name the data file that it lies beside.")

    def source(self, files: Sequence[File] | None = None) -> FileNode:
        """Return a node, not yet open, over these files or else of all that were named."""
        if self.format == "images":
            return self.image_folder(self.columns)
        named: object = list(files) if files else self._whole
        return FORMATS[self.format].new_node(named, self.columns, self.storage, **self._options())

    def image_folder(self, columns: Sequence[str] | None) -> ImageFolderNode:
        """Return a node, not yet open, over the folder of images that was named."""
        if len(self.named) > 1:
            raise ValueError("Images are read from one folder, which has a folder for each class.")
        root, classes = self.named[0].rstrip("/") or "/", self._options().get("classes")
        given = None if classes is None else checked_classes(classes)
        return ImageFolderNode(root, columns, self.storage, classes=given)

    def _options(self) -> dict[str, Any]:
        """Return the arguments of the format's node, and refuse a flag that it would ignore."""
        for name, value in self._flags.items():
            if _FORMAT_OF_FLAG[name] != self.format:
                flag = f"no-{name}" if value is False else name
                raise ValueError(
                    f"--{flag} is for {_FORMAT_OF_FLAG[name]}, and the input's format is "
                    f"{self.format}."
                )
        return {"key": self.key} if FORMATS[self.format].takes_key else self._flags

    def open(self, files: Sequence[File] | None = None) -> FileNode:
        source = self.source(files)
        run_blocking(source.open)
        return source

    def each_file(self) -> Iterator[File | OSError | DataError]:
        """Yield every file, or the reason that it cannot be read, and go on."""
        if self.manifest is not None:
            for number in range(len(self.manifest)):
                try:
                    yield run_blocking(self.manifest.find, number)
                except (OSError, DataError) as error:
                    yield error
            return
        for text in self.named:
            for name in [text] if is_literal(text) else expand_braces(text):
                if name != text and name.endswith(_INDEX_SUFFIXES):
                    continue
                try:
                    files = self.find([name], self.format)
                except OSError as error:
                    yield error
                else:
                    yield from self._set_of(files[0]) if self.names_a_set else files

    @property
    def names_a_set(self) -> bool:
        """Whether one MindRecord file was named, which stands for its whole set."""
        if self.format != "mindrecord" or self.manifest or len(self.named) > 1:
            return False
        # A missing file is reported by whoever opens the set.
        with contextlib.suppress(OSError):
            if is_literal(self.named[0]) and len(self.files) > 1:
                return False  # It is a folder.
        return is_literal(self.named[0])

    @property
    def _whole(self) -> str | list[str] | list[File]:
        if self.manifest or self.names_a_set:
            return self.named[0]
        # Parquet takes partition columns from what a pattern leaves open, so it needs the text.
        return self.files if FORMATS[self.format].index else self.named

    def _set_of(self, file: File) -> Iterator[File | OSError]:
        for name in self._member_names(file):
            try:
                yield file if name == base_name(file) else run_blocking(file.sibling, name)
            except OSError as error:
                yield error

    def _member_names(self, file: File) -> list[str]:
        """Ask the file's header for its set or, if that is damaged, a numbered neighbour's."""
        try:
            return member_names(read_shard(file, self.key))
        except DataError:
            own = base_name(file)
            stem = own.rstrip(string.digits)
            for number in range(_NEIGHBOURS if stem != own else 0):
                name = stem + str(number).zfill(len(own) - len(stem))
                with contextlib.suppress(DataError, OSError):
                    names = member_names(read_shard(run_blocking(file.sibling, name), self.key))
                    if own in names:
                        return names
            raise


def base_name(file: File) -> str:
    name = posixpath.basename(file.name)
    return unquote(name) if is_web(file.name) else name


def _key() -> bytes | None:
    key = os.fsencode(os.environ.get(KEY_VARIABLE, ""))
    if len(key) not in (0, 16, 24, 32):
        raise ValueError(f"{KEY_VARIABLE} holds {len(key)} bytes, and a key has 16, 24 or 32.")
    return key or None


def _cache(arguments: argparse.Namespace) -> Cache | None:
    if arguments.cache is not None:
        return Cache(arguments.cache, arguments.cache_size or _CACHE_BYTES)
    if arguments.cache_size:
        raise ValueError("--cache-size needs --cache, the folder.")
    return None
