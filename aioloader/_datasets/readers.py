"""Datasets over files. Making one reads nothing."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeAlias, cast, overload

import numpy as np

from aioloader._base.arrays import Allocate, Indices
from aioloader._base.deferred import preload
from aioloader._base.layout import Layout
from aioloader._base.once import Once
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.keys import Keys, as_indices, in_bulk
from aioloader._datasets.streams import IterableDataset, Stream
from aioloader._formats.later import Later
from aioloader._formats.source import Source
from aioloader._storage.cache import Cache
from aioloader._storage.lanes import current_lane
from aioloader._storage.protocol import Files

preload("aioloader._storage.storage")

Columns: TypeAlias = Sequence[str] | None
Options: TypeAlias = Mapping[str, Any] | None


class SourceDataset(Dataset):
    """The samples of one format's ``Source``."""

    _gathers = True
    _reads_in_bulk = True
    _is_stored = True

    def __init__(self, source: Source | Later, *, is_open: bool = False) -> None:
        self._given = source
        self._opened = Once(is_open)
        self._rows = self._source.layout.rows if is_open else 0

    @property
    def _source(self) -> Source:
        given = self._given
        if isinstance(given, Later):
            given = self._given = cast(Source, given.made)
        return given

    def __len__(self) -> int:
        self._open_blocking()
        return self._rows

    async def open(self) -> None:
        await self._opened.run(self._open_source)

    async def _open_source(self) -> None:
        with current_lane():  # Connections stay open from one step to the next.
            await self._source.open()
        self._rows = self._source.layout.rows

    @property
    def _is_open(self) -> bool:
        return self._opened.done

    def _indices(self, keys: Keys) -> Indices:
        return as_indices(keys, len(self))

    def _layout(self) -> Layout:
        return self._source.layout

    def _hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self._source.hold(self._indices(keys))

    def _read(self, keys: Keys) -> Iterator[Any]:
        with in_bulk(keys):
            samples = self._source.read(self._indices(keys))
        yield from samples

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self._source.gather(self._indices(keys), allocate)

    def _dtypes(self) -> Mapping[str, np.dtype[Any]]:
        return self._source.dtypes

    def _select(self, columns: Sequence[str]) -> Dataset | None:
        return SourceDataset(self._source.select(columns), is_open=True)

    def _locate(self, key: Any) -> str | None:
        return self._source.locate(int(self._indices([key])[0]))


def _arguments(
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
    arguments = _arguments(files, columns, cache, storage_options)
    secret = key.encode() if isinstance(key, str) else key
    return SourceDataset(Later("mindrecord", "MindRecordSource", *arguments, key=secret))


def read_parquet(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read Parquet files, a row to a sample. It needs the ``parquet`` extra."""
    arguments = _arguments(files, columns, cache, storage_options)
    return SourceDataset(Later("parquet", "ParquetSource", *arguments))


def read_npy(
    files: Files,
    *,
    columns: Columns = None,
    cache: Cache | None = None,
    storage_options: Options = None,
) -> Dataset:
    """Read the rows of ``.npy`` files. A sample is the row itself."""
    from aioloader._formats.npy import NpySource

    return SourceDataset(NpySource(*_arguments(files, columns, cache, storage_options)))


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
    arguments = _arguments(files, columns, cache, storage_options)
    if stream:
        parser = Later("tar", "Tar.parser", arguments[1])
        return Stream(Later("tar", "TarStream", *arguments), parser=parser)
    return SourceDataset(Later("tar", "TarSource", *arguments))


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
    arguments = _arguments(files, columns, cache, storage_options)
    if stream:
        parser = Later("jsonl", "Jsonl.parser", arguments[1])
        return Stream(Later("jsonl", "JsonlStream", *arguments), parser=parser)
    return SourceDataset(Later("jsonl", "JsonlSource", *arguments))
