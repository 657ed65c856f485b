"""Reading a MindRecord set. That needs only the data files, never their ``.db``."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Array, Indices, distinct
from aioloader._base.context import note_decryption
from aioloader._base.errors import DataError, log_fallback, logged_fallback
from aioloader._base.layout import Layout
from aioloader._data.files import DependsOn, FileNode, check_columns, mean_bytes
from aioloader._data.keys import Keys
from aioloader._dataset import Dataset
from aioloader._formats.mindrecord.discovery import find_shards
from aioloader._formats.mindrecord.encryption import (
    DecryptedFile,
    DecryptedFiles,
    check_key,
    is_encrypted,
)
from aioloader._formats.mindrecord.header import Field, Malformed, Shard
from aioloader._formats.mindrecord.offsets import Indexed, Offsets, OnDemand, Regions, Strided
from aioloader._formats.mindrecord.payloads import (
    Blobs,
    ShortRows,
    copied,
    decode_every_row,
    decode_scalars,
)
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import File, Files, FileSet, Spans
from aioloader._storage.storage import Storage

# Numeric scalars are decoded once, at open, if they take this little memory a row and the raw
# rows are short. That replaces the index of the raw rows, and a second read for every sample.
_DECODED_BYTES = 16
_SHORT_RAW_ROW = 256

_READ_AHEAD_ROW = 16 << 10
"""From this mean size of row on, the kernel is asked to read a batch's local rows ahead."""


class MindRecordNode(FileNode):
    """The rows of MindRecord files, file by file. One literal path means its whole set.

    Each row is stored in two parts: its scalar fields in a raw page, and its bytes and arrays in
    a blob page. Only the parts that hold a selected column are read.

    Local files are indexed at open, in at most 24 bytes a row. Of remote files only the headers
    are read, and a row group is indexed by the process that first reads from it.
    """

    traits = replace(FileNode.traits, needs_workers=False)
    depends_on = DependsOn.OWN_FILE
    fields: Mapping[str, Field]
    """Every field of the files, selected or not, in ASCII order. Valid once open."""
    index_fields: Sequence[str]
    """The fields that the first file declares as indexed. Valid once open."""

    def __init__(
        self, pattern: Any, columns: Columns, storage: Storage, *, key: bytes | None = None
    ) -> None:
        super().__init__(pattern, columns, storage)
        self._key = check_key(key)

    async def open_files(self) -> Layout:
        shards = await find_shards(self.pattern, self.storage, self._key)
        layout = await to_thread.run_sync(self._describe, shards)
        if not self._is_remote:
            await self._index()
        return layout

    def select(self, columns: Sequence[str]) -> Self:
        twin = super().select(columns)
        twin._choose(columns)
        return twin

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        indices = self.indices(keys)
        if self._is_remote and self._needed:
            groups = distinct(self._groups_of(indices))
            parts = zip(*(regions.spans for regions in self._needed), strict=True)
            columns = (np.concatenate([column[groups] for column in part]) for part in parts)
            return self._fileset.hold(Spans(*columns))
        if self._reads_ahead and self._blob_names:
            return self._fileset.hold(
                self._blob_offsets.payloads(indices, self._groups_of(indices))
            )
        return contextlib.nullcontext()

    def read_rows(self, indices: Indices) -> list[Any]:
        if not len(indices):
            return []
        if self.encryption_key is not None:
            note_decryption(self.encryption_key)
        try:
            return self._samples(indices)
        except Malformed as error:
            if len(indices) == 1:
                raise DataError(f"Cannot read {self.locate(indices[0])}: {error}.") from None
        # Reading the rows one by one finds the damaged row, so that the error can name it.
        return [self.read_rows(row)[0] for row in indices.reshape(-1, 1)]

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any] | None:
        indices = self.indices(keys)
        if not len(indices):
            return None
        if self.encryption_key is not None:
            note_decryption(self.encryption_key)
        try:
            return self._batch(indices, allocate)
        except Malformed:
            self.read_rows(indices)  # Raises the error that names the row.
            log_fallback("Sound rows could not be gathered, so they are read one by one.")
            return None

    def held_block_bytes(self) -> int:
        # Only the parts of a row group that hold a selected column are downloaded.
        total = sum(int(regions.spans.length.sum()) for regions in self._needed)
        return mean_bytes(total, len(self._raw))

    def _describe(self, shards: Sequence[Shard[File]]) -> Layout:
        """Work out the schema and the layout from the headers. Rows can be read after this."""
        first = shards[0]
        self.fields = {field.name: field for field in first.fields}
        self.index_fields = first.index_fields
        self.column_types = {field.name: str(field) for field in first.fields}
        self.column_dtypes = {field.name: field.dtype for field in first.fields if field.numeric}
        self._raw, self._blob = Regions.of(shards)
        files = self.files = self._raw.files
        self._is_remote = any(file.remote for file in files)
        encrypted = any(isinstance(file, DecryptedFile) for file in files)
        self.encryption_key = self._key if encrypted else None
        self._fileset: FileSet = DecryptedFiles(files) if encrypted else self.storage.fileset(files)
        self._blobs = Blobs(self._fileset, [f for f in first.fields if f.in_blob], first.compressed)
        self._decoded: Mapping[str, Array] = {}
        self._group_of_row: Array | None = None
        self._reads_ahead = False
        self._short_rows: tuple[Strided, ShortRows] | None = None
        self._raw_offsets: Offsets = OnDemand(self._raw)
        self._blob_offsets: Offsets = OnDemand(self._blob)
        size = self._blobs.payload_size()
        if size and Strided.fits(self._blob, size):
            self._blob_offsets = strided = Strided(self._blob, size)
            if ShortRows.suits(size):
                self._short_rows = strided, ShortRows(self._blobs, size)
        self._choose(list(self.fields) if self.columns is None else self.columns)

        block_rows = np.diff(self._raw.first_row)
        if not self._is_remote:
            groups = np.arange(len(self._raw), dtype=np.min_scalar_type(len(self._raw)))
            self._group_of_row = groups.repeat(block_rows)
        file_rows = np.array([shard.rows.sum() for shard in shards], np.int64)
        total_bytes = int(self._raw.spans.length.sum() + self._blob.spans.length.sum())
        return self.block_layout(file_rows, block_rows, total_bytes)

    def _choose(self, names: Sequence[str]) -> None:
        """Select these columns, and note which parts of a row they need."""
        check_columns(names, self.fields, self.files[0].name)
        self._selected = [self.fields[name] for name in dict.fromkeys(names)]
        self._scalars = tuple(field for field in self._selected if not field.in_blob)
        self._blob_names = {field.name for field in self._selected if field.in_blob}
        parts = ((self._raw, self._scalars), (self._blob, self._blob_names))
        self._needed = [regions for regions, wanted in parts if wanted]

    async def _index(self) -> None:
        """Find every row of local files, and decode short scalar columns for good."""
        if self._blob_names:
            if isinstance(self._blob_offsets, OnDemand):
                self._blob_offsets = await Indexed.build(self._blob)
            self._reads_ahead = self._blob.mean_row_bytes >= _READ_AHEAD_ROW
        if self._scalars:
            index = await Indexed.build(self._raw)
            if self._worth_decoding():
                # A damaged row fails when it is read, where it can be named or skipped.
                with logged_fallback("A row is damaged, so none is decoded at open.", Malformed):
                    self._decoded = await decode_every_row(self._scalars, index)
                    return
            self._raw_offsets = index

    def _worth_decoding(self) -> bool:
        return (
            all(field.numeric for field in self._scalars)
            and sum(field.dtype.itemsize for field in self._scalars) <= _DECODED_BYTES
            and self._raw.mean_row_bytes <= _SHORT_RAW_ROW
        )

    def _groups_of(self, rows: Indices) -> Indices:
        if self._group_of_row is None:
            return self._raw.first_row[1:].searchsorted(rows, "right")
        return self._group_of_row.take(rows).astype(np.int64)

    def _samples(self, rows: Indices) -> list[Any]:
        groups = self._groups_of(rows)
        columns: dict[str, Any] = {
            name: values if isinstance(values, list) else values.tolist()
            for name, values in self._scalar_columns(rows, groups).items()
        }
        for field, spans in self._blob_spans(rows, groups):
            columns[field.name] = self._blobs.cells(field, spans)
        samples: list[dict[str, Any]] = [{} for _ in range(len(rows))]
        for name, _, _ in self._selected:
            for sample, value in zip(samples, columns[name], strict=True):
                sample[name] = value
        return samples

    def _batch(self, rows: Indices, allocate: Allocate) -> dict[str, Any] | None:
        groups = self._groups_of(rows)
        columns = self._blob_columns(rows, groups, allocate)
        if columns is None:
            return None
        for name, values in self._scalar_columns(rows, groups).items():
            columns[name] = values if isinstance(values, list) else copied(values, allocate)
        return {field.name: columns[field.name] for field in self._selected}

    def _blob_columns(
        self, rows: Indices, groups: Indices, allocate: Allocate
    ) -> dict[str, Any] | None:
        if self._short_rows and self._blob_names:
            offsets, records = self._short_rows
            return records.columns(*offsets.starts(rows, groups), self._blob_names, allocate)
        columns = {}
        for field, spans in self._blob_spans(rows, groups):
            columns[field.name] = self._blobs.column(field, spans, allocate)
            if columns[field.name] is None:
                return None
        return columns

    def _scalar_columns(self, rows: Indices, groups: Indices) -> Mapping[str, Array | list[str]]:
        if all(field.name in self._decoded for field in self._scalars):
            return {field.name: self._decoded[field.name].take(rows) for field in self._scalars}
        payloads = self._fileset.join(self._raw_offsets.payloads(rows, groups))
        return decode_scalars(self._scalars, payloads, len(rows))

    def _blob_spans(self, rows: Indices, groups: Indices) -> Iterator[tuple[Field, Spans]]:
        if self._blob_names:
            payloads = self._blob_offsets.payloads(rows, groups)
            if isinstance(self._blob_offsets, Strided):
                self._blobs.check_lengths(payloads)
            yield from self._blobs.split(payloads, self._blob_names)


def _is_mindrecord(head: bytes) -> bool:
    # A plain file starts with the length of its JSON header, in 64 bits.
    return is_encrypted(head) or head[4:9] == b"\0\0\0\0{"


MINDRECORD = register(
    Format(
        "mindrecord",
        MindRecordNode,
        suffixes=r"mindrecord[\d_*?-]*",
        recognises=_is_mindrecord,
        index="database",
        takes_key=True,
    )
)


def read_mindrecord(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    key: str | bytes | None = None,
) -> Dataset:
    """Read MindRecord files. One literal path or URL means the whole set that it belongs to.

    ``files`` is a path or URL, a list, a glob, a range such as ``{000..127}``, a folder or a
    manifest. ``key`` opens an AES-GCM encrypted set. Nothing is read until first use.
    """
    secret = key.encode() if isinstance(key, str) else key
    return MINDRECORD.dataset(files, columns, cache, storage_options, key=secret)
