"""Datasets over files. Making one reads nothing."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from aioloader._data.api import Dataset, dataset_over
from aioloader._data.sources import ReaderCall, SourceNode
from aioloader._data.streams import Stream
from aioloader._formats.lazy import Lazy
from aioloader._formats.registry import FORMATS
from aioloader._storage.cache.api import Cache
from aioloader._storage.protocol import Files
from aioloader._storage.storage import Storage
from aioloader._streams import IterableDataset, StreamDataset

Columns: TypeAlias = Sequence[str] | None
Options: TypeAlias = Mapping[str, Any] | None


def source_arguments(
    files: Files, columns: Columns, cache: Cache | None, options: Options
) -> tuple[Any, Columns, Any]:
    """Check a reader's arguments, and return the three that every source is made from."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}].")
    paths = files if isinstance(files, str | bytes | os.PathLike) else list(files)
    names = map(str, paths if isinstance(paths, list) else [paths])
    relative = not all("://" in name or os.path.isabs(name) for name in names)
    storage = Storage(cache, options, relative=relative)
    return paths, None if columns is None else list(columns), storage


def _dataset(format: str, arguments: tuple[Any, Columns, Any], **options: Any) -> Dataset:
    files, columns, storage = arguments
    source = FORMATS[format].lazy_source(*arguments, **options)
    return dataset_over(
        SourceNode(
            source, ReaderCall(f"read_{format}", files, {"columns": columns}), storage=storage
        )
    )


def _stream(format: str, arguments: tuple[Any, Columns, Any]) -> IterableDataset:
    stream = FORMATS[format].stream
    parser = Lazy(format, f"{stream}.parser", arguments[1])
    call = ReaderCall(f"read_{format}", arguments[0], {"columns": arguments[1], "stream": True})
    return StreamDataset(Stream(files=Lazy(format, stream, *arguments), parser=parser, call=call))


def read_mindrecord(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    key: str | bytes | None = None,
) -> Dataset:
    """Read MindRecord files. One literal path or URL means the whole set that it belongs to.

    ``files`` is a path or URL, a list, a glob, a range such as ``{000..127}``, a folder or a
    manifest. ``key`` opens an AES-GCM encrypted set. Nothing is read until first use.
    """
    arguments = source_arguments(files, columns, cache, storage_options)
    secret = key.encode() if isinstance(key, str) else key
    return _dataset("mindrecord", arguments, key=secret)


def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
    fill: Mapping[str, Any] | None = None,
) -> Dataset:
    """Read Parquet files, a row to a sample. It needs the ``parquet`` extra.

    ``fill`` maps columns to the value of a null. Without it a sample has ``None``, and a column
    with nulls is in every batch an array with NaN if it holds floats, and otherwise a list.
    """
    arguments = source_arguments(files, columns, cache, storage_options)
    if fill is None:
        return _dataset("parquet", arguments)
    from aioloader._formats.parquet.filling import plain_fill

    fill = plain_fill(fill)
    source = FORMATS["parquet"].lazy_source(*arguments, fill=fill)
    call = ReaderCall("read_parquet", arguments[0], {"columns": arguments[1], "fill": fill})
    return dataset_over(SourceNode(source, call, storage=arguments[2]))


def read_npy(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read the rows of ``.npy`` files. A sample is the row itself."""
    if columns is not None:
        from aioloader._formats.npy import NO_COLUMNS

        raise ValueError(NO_COLUMNS)
    arguments = source_arguments(files, columns, cache, storage_options)
    return _dataset("npy", arguments)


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
    return _stream("tar", arguments) if stream else _dataset("tar", arguments)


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
    return _stream("jsonl", arguments) if stream else _dataset("jsonl", arguments)
