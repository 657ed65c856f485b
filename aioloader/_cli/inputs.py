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
from urllib.parse import unquote

from aioloader._base.errors import DataError
from aioloader._base.waiting import run_blocking
from aioloader._cli.terminal import KEY_VARIABLE
from aioloader._data.files import FileNode
from aioloader._formats import MANIFEST_SUFFIX, SIDECAR_SUFFIX
from aioloader._formats.decoding import as_text, plain_head
from aioloader._formats.finding import find_data_files, has_suffix
from aioloader._formats.images.listing import IMAGE_PATH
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

READABLE = tuple(format.name for format in all_formats() if format.suffixes)
"""The formats that every command reads. A folder of images is not among them."""
CONVERTIBLE = (*READABLE, "csv", "images")

_SUFFIXES = {format.name: format.suffixes for format in recognisable_formats()} | {"csv": "csv|tsv"}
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
    text = as_text(head)
    # Binary data may pass for UTF-16, but then it seldom starts with a line of printable text.
    first_line = text.partition("\n")[0].replace("\t", " ").rstrip("\r")
    is_text = b"\0" not in head or ("\0" not in text and first_line.isprintable())
    return "csv" if is_text and re.search(r"[,;\t|]", text) else None


class Inputs:
    """The files that a command was given, which mean what they do to the readers.

    Unless ``one_dataset``, a folder may hold files that could not be read together.
    """

    def __init__(self, arguments: argparse.Namespace, *, one_dataset: bool = True) -> None:
        self._one_dataset = one_dataset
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
        if by_name:
            return by_name.most_common(1)[0][0]
        for file in files:
            by_content = _format_by_content(file)
            if by_content is not None:
                return by_content
        if files[0].name.lower().endswith(_WORKBOOK_SUFFIXES):
            raise ValueError(f"{files[0].name} is a workbook. Save it as CSV, and convert that.")
        image = next((file.name for file in files if IMAGE_PATH.search(file.name)), None)
        if image is not None:
            raise ValueError(
                f"{image} is an image. Only `aioloader convert FOLDER OUTPUT --format images` "
                "reads images, from a folder that has a folder for each class."
            )
        raise ValueError(
            f"Neither the name nor the content of {files[0].name} shows a format that can be "
            f"read: {', '.join(READABLE)}. If it is of one, pass --format."
        )

    @cached_property
    def files(self) -> list[File]:
        """The files that were named, in which a folder stands for those of the format."""
        return self.find(self.named, self.format)

    def find(self, named: Sequence[str], format: str = "") -> list[File]:
        # While the format is still unknown, so is which of a folder's files will be read.
        checks = self._one_dataset and bool(format)
        find = partial(find_data_files, suffixes=_SUFFIXES.get(format, ""), checks_folders=checks)
        files = run_blocking(find, self.storage, list(named), format if format in FORMATS else "")
        data = [file for file in files if not file.name.endswith(_INDEX_SUFFIXES)]
        if data:
            return data
        raise ValueError(f"{files[0].name} is an index. Name the data file that it lies beside.")

    def source(self, files: Sequence[File] | None = None) -> FileNode:
        """Return a node, not yet open, over these files or else of all that were named."""
        if self.format not in READABLE:
            raise ValueError("CSV cannot be loaded as it is. Run `aioloader convert` on it first.")
        named: object = list(files) if files else self._whole
        format = FORMATS[self.format]
        options = {"key": self.key} if format.takes_key else {}
        return format.new_node(named, self.columns, self.storage, **options)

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
