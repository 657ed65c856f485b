"""Writing one data file: rows are laid out in pages, and pages go to a sparse partial file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec

from aioloader._formats.mindrecord.encryption import CHUNK_BYTES, Scrambler
from aioloader._formats.mindrecord.header import PREFIX, Header, Page, Placement, Readable

_GROWTH = 32
"""Header bytes set aside for each page, whose numbers gain digits as it fills."""


class PartialFile:
    """A file written and read at any offset. It holds no descriptor between calls.

    A ``secret`` one is scrambled under a key that exists only in this object.
    """

    remote = False

    def __init__(self, path: Path, name: str, *, secret: bool) -> None:
        path.touch(exist_ok=False)
        self.path = path
        self.name = name
        self.size = 0
        self._scrambler = Scrambler() if secret else None

    def write(self, parts: Iterable[tuple[int, bytes | bytearray]]) -> None:
        with self._open() as file:
            for start, data in parts:
                file.seek(start)
                file.write(self._scrambler.apply(start, data) if self._scrambler else data)
                self.size = max(self.size, start + len(data))

    def read(self, start: int, length: int) -> bytes:
        with self._open() as file:
            data = os.pread(file.fileno(), length, start)
        return self._scrambler.apply(start, data) if self._scrambler else data

    def _open(self) -> BinaryIO:
        return self.path.open("r+b")


class PageWriter:
    """Lays rows out in one file. ``add`` only buffers, and ``flush`` writes.

    A row group ends when its blob page or its raw page is full, so no row ever moves.
    """

    def __init__(self, partial: PartialFile, header: Header) -> None:
        self.partial = partial
        self.header = header
        self._pages = list(header.page or [])
        self._pending: dict[int, tuple[int, bytearray]] = {}
        self._room = header.header_size - PREFIX - len(msgspec.json.encode(header)) - 2 * _GROWTH
        self._next_id = max((page.page_id + 1 for page in self._pages), default=0)
        blobs = [page for page in self._pages if page.page_type == "BLOB_DATA"]
        raws = [page for page in self._pages if page.page_type == "RAW_DATA"]
        self._next_group = max((page.page_type_id + 1 for page in blobs), default=0)
        self._raw_pages = len(raws)
        self.rows = blobs[-1].end_row_id if blobs else 0
        self._open = _open_group(raws[-1], blobs[-1]) if raws and blobs else None

    def copy_from(self, file: Readable) -> None:
        """Take over the used bytes of the file that the header came from."""
        regions = [(self.header.page_start(page.page_id), page.page_size) for page in self._pages]
        self.partial.write(
            (at, file.read(at, min(CHUNK_BYTES, start + size - at)))
            for start, size in regions
            for at in range(start, start + size, CHUNK_BYTES)
        )

    def reserve(self, size: int) -> None:
        """Claim bytes of the header, or raise ``ValueError``."""
        if size > self._room:
            raise ValueError(
                f"The header of {self.partial.name} is full at {self.header.header_size} "
                f"bytes, after {self.rows} rows. Use more shards, or a larger header or page size."
            )
        self._room -= size

    def add(self, raw: bytes, blob: bytes) -> None:
        """Add a row whose payloads each fit an empty page. If it raises, nothing has changed."""
        limit = self.header.page_size - PREFIX
        if self._open is None or self._open[0].page_size + len(raw) > limit:
            self._open = self._start_group(None)
        elif self._open[1].page_size + len(blob) > limit:
            self._open = self._start_group(self._open[0])
        raw_page, blob_page = self._open
        self._append(raw_page, raw)
        self._append(blob_page, blob)
        self.rows = blob_page.end_row_id = self.rows + 1

    def flush(self) -> None:
        if self._pending:
            self.partial.write(self._pending.values())
            self._pending = {}

    def finish(self, **changes: object) -> bytes:
        """Write what is left, and the header with these changes. Return the header's JSON."""
        self.flush()
        header = msgspec.structs.replace(self.header, page=self._pages or None, **changes)
        text = msgspec.json.encode(header)
        if PREFIX + len(text) > header.header_size:
            raise ValueError(f"The header of {self.partial.name} needs a larger header size.")
        self.partial.write([(0, len(text).to_bytes(PREFIX, "little") + text)])
        # MindSpore takes any file that ends in this word for an encrypted one.
        if self.partial.read(self.partial.size - 7, 7) == b"ENCRYPT":
            self.partial.write([(self.partial.size, b"\0")])
        return text

    def _start_group(self, raw: Page | None) -> tuple[Page, Page]:
        shard, group, page_id = self.header.shard_id or 0, self._next_group, self._next_id
        new = [Page("BLOB_DATA", page_id, 0, group, self.rows, self.rows, [Placement(0, 0)], shard)]
        if raw is None:
            raw = Page("RAW_DATA", page_id + 1, 0, self._raw_pages, 0, 0, [], shard)
            new.append(raw)
        placement = Placement(group, raw.page_size)
        self.reserve(len(msgspec.json.encode([placement, *new])) + _GROWTH // 2 * len(new))
        raw.row_group_ids = [*(raw.row_group_ids or ()), placement]
        self._pages += new
        self._next_id += len(new)
        self._raw_pages += len(new) - 1
        self._next_group += 1
        return raw, new[0]

    def _append(self, page: Page, payload: bytes) -> None:
        pending = self._pending.get(page.page_id)
        if pending is None:
            start = self.header.page_start(page.page_id) + page.page_size
            pending = self._pending[page.page_id] = start, bytearray()
        buffer, size = pending[1], len(payload)
        buffer += size.to_bytes(PREFIX, "little")
        buffer += payload
        page.page_size += PREFIX + size


def _open_group(raw: Page, blob: Page) -> tuple[Page, Page] | None:
    """Return the last pages of a file if its last group ends both, and so can go on."""
    last = max(raw.row_group_ids or (), key=lambda place: place.offset, default=None)
    return (raw, blob) if last and last.id == blob.page_type_id else None
