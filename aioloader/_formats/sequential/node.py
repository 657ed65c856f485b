"""Random access to the rows of scanned files."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Bytes, Indices, distinct, edges_of, grouped
from aioloader._base.errors import DataError
from aioloader._base.layout import BLOCK_BYTES, Layout
from aioloader._base.native import gather_ranges, run_of
from aioloader._base.waiting import hold_all
from aioloader._base.work import maybe_yield
from aioloader._collate.collate import Collator
from aioloader._data.files import FileNode
from aioloader._data.keys import Keys
from aioloader._formats.catalog import Catalog, mismatch
from aioloader._formats.finding import find_data_files
from aioloader._formats.sequential.index import Index, RecordIndexer, write_plain
from aioloader._formats.sequential.record_format import BadRow, RecordFormat, Sample, place
from aioloader._storage.bulk import cut_at
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.protocol import File, Spans

_SMALL_ROW_BYTES = 4096
"""Rows that are smaller than this on average are copied and parsed many at a time."""
_PARSED_TOGETHER = 128
_MOST_MAPPED_BYTES = 256 << 20
"""A decoded file is checked whole when it is mapped, so a larger one is read by the page."""


class SequentialNode(FileNode):
    """Random access to the rows in files of one ``RecordFormat``.

    Its index takes 8 bytes a row, or 16 for text. An encoded file is decoded whole into the
    cache, and its rows are read from there.
    """

    record_format: ClassVar[type[RecordFormat]]
    # Sending text and bytes from a worker costs about as much as parsing them does.
    traits = replace(FileNode.traits, needs_workers=False)

    async def open_files(self) -> Layout:
        files = await find_data_files(self.storage, self.pattern, self.record_format.format)
        catalog = Catalog(RecordIndexer(self.record_format), self.storage)
        indexes = await catalog.indexes(files)
        self._scanned = catalog.scanned
        return await to_thread.run_sync(self._adopt, files, indexes)

    async def write_sidecars(self) -> list[str | DataError]:
        """Write an index beside each sound file. Return its name, or else the file's damage."""
        files = await find_data_files(self.storage, self.pattern, self.record_format.format)
        return await Catalog(RecordIndexer(self.record_format), self.storage).write_sidecars(files)

    async def check_indexes(self) -> None:
        """Scan the open files afresh, and raise ``DataError`` if a stored index says otherwise."""
        catalog = Catalog(RecordIndexer(self.record_format), self.storage)
        for number, file in enumerate(self.files):
            first, end = self.first_rows[number : number + 2] + number
            if number in self._scanned:
                continue
            fresh = await catalog.rescan(file)
            low, high = self._links[0].searchsorted(self.first_rows[number : number + 2])
            same_links = np.array_equal(fresh.links[:, 1:].T, self._links[1:, low:high])
            if not (same_links and np.array_equal(fresh.edges, self._edges[first : end + 1])):
                raise mismatch(file)

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        spans, _ = self._spans_with_links(self.indices(keys))
        if not self._decoded:
            return self._fileset.hold(spans)
        encoded = self._encoded[spans.file]
        holds: list[AbstractAsyncContextManager[object]] = [
            self._decoded[number].hold() for number in _in_order_met(spans.file[encoded])
        ]
        if not encoded.all():
            holds.append(self._fileset.hold(Spans(*(part[~encoded] for part in spans))))
        return hold_all(holds)

    def read_rows(self, indices: Indices) -> list[Sample]:
        if len(indices) == 1 and self._are_plain_and_local:
            return self._parse_each(indices, [self._read_one(int(indices[0]))], {})
        spans, linking = self._spans_with_links(indices)
        are_small = spans.length.sum() < _SMALL_ROW_BYTES * len(spans.length)
        rows = self._read_spans(spans, are_small)
        if linking or not are_small:
            targets: dict[int, list[bytes]] = {}
            for position, target in zip(linking, rows[len(indices) :], strict=True):
                targets.setdefault(position, []).append(target)
            return self._parse_each(indices, rows[: len(indices)], targets)
        samples: list[Sample] = []
        for first in range(0, len(rows), _PARSED_TOGETHER):
            maybe_yield()
            some = slice(first, first + _PARSED_TOGETHER)
            parsed = self.record_format.parse_together(rows[some], self.columns)
            samples += parsed or self._parse_each(indices[some], rows[some], {})
        return samples

    def gather_many(self, keys: Keys, edges: Sequence[int], allocate: Allocate) -> list[Any]:
        """Read several batches' rows in one go. Each is collated alone, since rows may differ."""
        samples, collate = self.read_rows(self.indices(keys)), Collator(allocate, owns_samples=True)
        batches = []
        for start, stop in itertools.pairwise(edges):
            maybe_yield()
            batches.append(collate(samples[start:stop]))
        return batches

    def _parse_each(
        self, indices: Indices, rows: list[bytes], targets: Mapping[int, list[bytes]]
    ) -> list[Sample]:
        """Parse rows singly. ``targets`` has the bytes that their links mean, by position."""
        record_format, columns = self.record_format, self.columns
        samples: list[Sample] = []
        try:
            for position, row in enumerate(rows):
                maybe_yield()
                if position in targets:
                    samples.append(record_format.parse_linked(row, columns, targets[position]))
                else:
                    samples.append(record_format.parse(row, columns))
        except BadRow as reason:
            raise self._bad_row(int(indices[len(samples)]), reason) from None
        return samples

    def locate(self, key: Any) -> str:
        number, row = self.file_and_row(key)
        line = None
        if self.record_format.text:
            line = int(self._lines[self.first_rows[number] + row])
        return place(self.files[number].name, row, line)

    def _adopt(self, files: Sequence[File], indexes: Sequence[Index]) -> Layout:
        """Join the files' indexes into a few arrays, which workers share, and return the layout."""
        headers = [index.header for index in indexes]
        blocks = [_block_edges(index) for index in indexes]
        offsets = [index.edges[rows] for index, rows in zip(indexes, blocks, strict=True)]
        # A scanned file keeps the pieces that the scan has left in the cache.
        self._fileset = self.storage.fileset(
            [
                cut_at(file, edges) if header.fingerprint and not header.encoded else file
                for file, header, edges in zip(files, headers, offsets, strict=True)
            ]
        )
        self.files = self._fileset.files
        first_rows = edges_of([header.rows for header in headers])
        self._edges = np.concatenate([index.edges for index in indexes])
        self._lines = np.concatenate([index.lines for index in indexes])
        # The rows, the starts and the lengths of all links, the rows counting through all files.
        firsts = zip(indexes, first_rows, strict=False)
        links = [index.links + np.array([first, 0, 0]) for index, first in firsts]
        self._links = np.ascontiguousarray(np.concatenate(links).T)
        # The schema is that of the first sample. Others need not have the same columns.
        self.column_types = next((header.schema for header in headers if header.rows), {})
        self._from_sidecar = [bool(header.fingerprint) for header in headers]
        self._encoded = np.array([header.encoded for header in headers])
        self._decoded = {
            number: self._plain_copy(files[number], header.plain_bytes)
            for number, header in enumerate(headers)
            if header.encoded
        }
        is_remote = any(file.remote for file in files)
        self._are_plain_and_local = not (is_remote or self._decoded or self._links.size)
        return self.block_layout(
            np.diff(first_rows),
            np.concatenate([np.diff(rows) for rows in blocks]),
            sum(int(edges[-1] - edges[0]) for edges in offsets),
            decodes=bool(self._decoded),
        )

    def _plain_copy(self, file: File, plain_bytes: int) -> DecodedEntry:
        produce = functools.partial(write_plain, file, self.record_format.text, plain_bytes)
        return self.storage.decoded_entry(file, f"plain {self.record_format.kind}", produce)

    def _spans(self, indices: Indices) -> Spans:
        file = run_of(self.first_rows, indices)
        at = indices + file  # Each file has one edge more than it has rows.
        start = self._edges[at]
        return Spans(file, start, self._edges[at + 1] - start)

    def _spans_with_links(self, indices: Indices) -> tuple[Spans, list[int]]:
        """Return the rows' spans followed by their links', and each link's place in the batch."""
        spans = self._spans(indices)
        if not self._links.size:
            return spans, []
        rows, starts, lengths = self._links
        firsts = rows.searchsorted(indices)
        counts = rows.searchsorted(indices, side="right") - firsts
        linking = np.repeat(np.arange(len(indices)), counts)
        links = firsts[linking] + np.arange(len(linking)) - edges_of(counts)[linking]
        more = spans.file[linking], starts[links], lengths[links]
        return Spans(*map(np.concatenate, zip(spans, more, strict=True))), linking.tolist()

    def _read_one(self, index: int) -> bytes:
        """Read a row as ``dataset[index]`` needs it, with none of the fixed costs of arrays."""
        number = int(self.first_rows.searchsorted(index, "right")) - 1
        start, end = self._edges[index + number : index + number + 2].tolist()
        return self.files[number].read(start, end - start)

    def _read_spans(self, spans: Spans, are_small: bool) -> list[bytes]:
        if not (self._decoded and len(spans.file)):
            return self._read_plain(spans, are_small)
        found: list[bytes] = []
        order = []
        rising = spans.start.argsort()
        for number, places in grouped(np.where(self._encoded[spans.file], spans.file, -1)[rising]):
            order.append(rising[places])
            some = Spans(*(part[order[-1]] for part in spans))
            if number < 0:  # This stands for all the plain files.
                found += self._read_plain(some, are_small)
            else:
                found += self._read_decoded(number, some, are_small)
        return [found[at] for at in np.concatenate(order).argsort().tolist()]

    def _read_plain(self, spans: Spans, are_small: bool) -> list[bytes]:
        if are_small:
            return _cut(self._fileset.join(spans), spans.length)
        return self._fileset.read(spans)

    def _read_decoded(self, number: int, spans: Spans, are_small: bool) -> list[bytes]:
        entry, size = self._decoded[number], self._edges[self.first_rows[number + 1] + number]
        if are_small and size <= _MOST_MAPPED_BYTES and len(spans.start) > 1:
            return _cut(gather_ranges(entry.view(), spans.start, spans.length), spans.length)
        with entry.opened() as plain:
            return plain.read(spans.start.tolist(), spans.length.tolist())

    def _bad_row(self, index: int, reason: BadRow) -> DataError:
        message = f"Cannot read {self.locate(index)}: {reason}."
        number, _ = self.file_and_row(index)
        if self._from_sidecar[number]:
            message += " If the file has changed since it was indexed, run `aioloader index` again."
        return DataError(message)


def _cut(joined: Bytes, lengths: Indices) -> list[bytes]:
    data = joined.tobytes()
    return [data[start:end] for start, end in itertools.pairwise(edges_of(lengths).tolist())]


def _block_edges(index: Index) -> Indices:
    """Return the rows at which blocks start, and the row count.

    Blocks are cut at round offsets, so that they share few of the cache's pages.
    """
    rows = index.header.rows
    if index.header.encoded:
        return np.array([0, rows])
    cuts = index.edges[:-1].searchsorted(np.arange(0, index.header.plain_bytes, BLOCK_BYTES))
    return distinct(np.append(cuts, rows))


def _in_order_met(numbers: Indices) -> list[int]:
    """Return the distinct numbers, unsorted, so that shuffled batches start on different blocks."""
    return list(dict.fromkeys(numbers.tolist()))
