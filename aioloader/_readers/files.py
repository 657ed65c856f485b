"""Datasets over files. Making one reads nothing."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from aioloader._base.deferred import preload
from aioloader._datasets.api import Dataset, dataset_over
from aioloader._datasets.sources import ReaderCall, SourceNode
from aioloader._datasets.streams import Stream
from aioloader._formats.lazy import Lazy
from aioloader._formats.source import Source
from aioloader._storage.cache.api import Cache
from aioloader._storage.protocol import Files
from aioloader._streams import IterableDataset, StreamDataset

preload("aioloader._storage.storage")

Columns: TypeAlias = Sequence[str] | None
Options: TypeAlias = Mapping[str, Any] | None


def source_arguments(
    files: Files, columns: Columns, cache: Cache | None, options: Options
) -> tuple[Any, Columns, Any]:
    from aioloader._storage.storage import Storage  # A user's own dataset needs none of it.

    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
    paths = files if isinstance(files, str | bytes | os.PathLike) else list(files)
    names = map(str, paths if isinstance(paths, list) else [paths])
    relative = not all("://" in name or os.path.isabs(name) for name in names)
    storage = Storage(cache, options, relative=relative)
    return paths, None if columns is None else list(columns), storage


def _dataset(reader: str, source: Source | Lazy, arguments: tuple[Any, Columns, Any]) -> Dataset:
    files, columns, _ = arguments
    return dataset_over(SourceNode(source, ReaderCall(reader, files, {"columns": columns})))


def read_mindrecord(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    key: str | bytes | None = None,
) -> Dataset:
    """Read MindRecord files. One literal path or URL means the whole set that it belongs to.

    ``files`` is a path or URL, a list, a glob or a range such as ``{000..127}``. ``key`` opens
    an AES-GCM encrypted set. Nothing is read until first use.
    """
    arguments = source_arguments(files, columns, cache, storage_options)
    secret = key.encode() if isinstance(key, str) else key
    return _dataset(
        "read_mindrecord", Lazy("mindrecord", "MindRecordSource", *arguments, key=secret), arguments
    )


def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read Parquet files, a row to a sample. It needs the ``parquet`` extra."""
    arguments = source_arguments(files, columns, cache, storage_options)
    return _dataset("read_parquet", Lazy("parquet", "ParquetSource", *arguments), arguments)


def read_npy(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read the rows of ``.npy`` files. A sample is the row itself."""
    from aioloader._formats.npy import NpySource

    arguments = source_arguments(files, columns, cache, storage_options)
    return _dataset("read_npy", NpySource(*arguments), arguments)


@overload
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: Literal[False] = False,
) -> Dataset: ...
@overload
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: Literal[True],
) -> IterableDataset: ...
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: bool = False,
) -> Dataset | IterableDataset:
    """Read tar shards, grouped into samples as WebDataset does. Members stay ``bytes``.

    With ``stream=True`` no index is built: it starts at once, but has no length.
    """
    arguments = source_arguments(files, columns, cache, storage_options)
    if stream:
        parser = Lazy("tar", "Tar.parser", arguments[1])
        return StreamDataset(Stream(files=Lazy("tar", "TarStream", *arguments), parser=parser))
    return _dataset("read_tar", Lazy("tar", "TarSource", *arguments), arguments)


@overload
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: Literal[False] = False,
) -> Dataset: ...
@overload
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: Literal[True],
) -> IterableDataset: ...
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    stream: bool = False,
) -> Dataset | IterableDataset:
    """Read JSON Lines files, plain, gzip or zstd, a line to a sample.

    With ``stream=True`` no index is built: it starts at once, but has no length.
    """
    arguments = source_arguments(files, columns, cache, storage_options)
    if stream:
        parser = Lazy("jsonl", "Jsonl.parser", arguments[1])
        return StreamDataset(Stream(files=Lazy("jsonl", "JsonlStream", *arguments), parser=parser))
    return _dataset("read_jsonl", Lazy("jsonl", "JsonlSource", *arguments), arguments)
