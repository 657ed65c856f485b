"""From the files and flags of a command to an open source."""

import argparse
import contextlib
import os
import posixpath
import string
from collections.abc import Iterator, Sequence
from functools import cached_property
from urllib.parse import unquote

from aioloader._base.blocking import run_blocking
from aioloader._base.errors import DataError
from aioloader._cli.detection import READABLE, format_by_content, format_by_name
from aioloader._cli.terminal import KEY_VARIABLE
from aioloader._formats.finding import SIDECAR_SUFFIX
from aioloader._formats.lazy import Lazy
from aioloader._formats.mindrecord.discovery import member_names, read_shard
from aioloader._formats.source import Source
from aioloader._storage.cache.api import Cache
from aioloader._storage.patterns import expand_braces, is_literal, is_web
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

_CACHE_BYTES = 10 << 30
_NEIGHBOURS = 10
_INDEX_SUFFIXES = (".db", SIDECAR_SUFFIX)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_SOURCES = {
    "mindrecord": "MindRecordSource",
    "tar": "TarSource",
    "jsonl": "JsonlSource",
    "parquet": "ParquetSource",
    "npy": "NpySource",
}


class Inputs:
    """What the user named. As in ``read_mindrecord``, one literal name means its whole set."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        named: list[str] = arguments.files
        # A pattern that the shell has expanded matches the indexes too.
        self.named = [name for name in named if not name.endswith(_INDEX_SUFFIXES)] or named
        self.columns: list[str] | None = arguments.columns
        self.key = _key()
        self._format: str | None = arguments.format
        self.storage = Storage(_cache(arguments), dict(arguments.storage_option))

    @cached_property
    def format(self) -> str:
        if self._format:
            return self._format
        paths = (name.partition("?")[0] if is_web(name) else name for name in self.named)
        formats = {format_by_name(expand_braces(path)[0]) for path in paths}
        if len(known := sorted(filter(None, formats))) > 1:
            raise ValueError(f"The files are of several formats: {', '.join(known)}. Use one.")
        if known and not os.path.isdir(self.named[0]):
            return known[0]
        files = self.find(self.named)
        for detect in (lambda file: format_by_name(file.name), format_by_content):
            if found := next(filter(None, map(detect, files)), None):
                return found
        if files[0].name.lower().endswith(_WORKBOOK_SUFFIXES):
            raise ValueError(f"{files[0].name} is a workbook. Save it as CSV, and convert that.")
        raise ValueError(
            f"Neither the name nor the content of {files[0].name} shows a format that can be "
            "read. If it is of one, pass --format."
        )

    def find(self, named: Sequence[str]) -> list[File]:
        files = run_blocking(self.storage.find, list(named))
        if data := [file for file in files if not file.name.endswith(_INDEX_SUFFIXES)]:
            return data
        raise ValueError(f"{files[0].name} is an index. Name the data file that it lies beside.")

    def source(self, files: Sequence[File] | None = None) -> Source:
        """Return a source, not yet open, of these files or else of all that were named."""
        if self.format not in READABLE:
            raise ValueError("CSV cannot be loaded as it is. Run `aioloader convert` on it first.")
        named: object = list(files) if files else self._whole
        extra = {"key": self.key} if self.format == "mindrecord" else {}
        source: Source = Lazy(
            self.format, _SOURCES[self.format], named, self.columns, self.storage, **extra
        ).value
        return source

    def open(self, files: Sequence[File] | None = None) -> Source:
        source = self.source(files)
        run_blocking(source.open)
        return source

    def each_file(self) -> Iterator[File | OSError]:
        """Yield every file, or the reason that it is missing, and go on."""
        for text in self.named:
            for name in [text] if is_literal(text) else expand_braces(text):
                if name != text and name.endswith(_INDEX_SUFFIXES):
                    continue
                try:
                    files = self.find([name])
                except OSError as error:
                    yield error
                else:
                    yield from self._set_of(files[0]) if self.names_a_set else files

    @property
    def names_a_set(self) -> bool:
        return self.format == "mindrecord" and len(self.named) == 1 and is_literal(self.named[0])

    @property
    def _whole(self) -> str | list[File]:
        return self.named[0] if self.names_a_set else self.find(self.named)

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
