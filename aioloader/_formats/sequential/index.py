"""A file's index: making it by a scan, and the form in which it is stored.

Version 2, little-endian: ``AIOIDX``, a 16-bit version, the CRC-32 of all that follows it, the
32-bit length of the header, the header as JSON, each row's length in 32 bits and then, for text,
how many lines further on each row is, in 32 bits. Last comes each link, as three numbers of 64
bits. Version 1 has no links.
"""

import dataclasses
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, BinaryIO, Self

import anyio
import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.errors import DataError
from aioloader._formats.catalog import Advance, BadIndex, check_size
from aioloader._formats.decoding import (
    PIECE_BYTES,
    SNIFF_BYTES,
    Decoder,
    decode,
    is_encoded,
)
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import run_cancellable

VERSION = 2

_MAGIC = b"AIOIDX"
_HEAD = struct.Struct("<6sHI")
_WORD = np.dtype("<u4")
_LINK = np.dtype(("<i8", 3))
_SMALL_BYTES = 64 << 10


class IndexHeader(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an index says about its file as a whole."""

    kind: str
    rows: Annotated[int, msgspec.Meta(ge=0)]
    stored_bytes: int
    plain_bytes: int
    encoded: bool
    """Whether the stored bytes are compressed, or text in another encoding than UTF-8."""
    schema: dict[str, str]
    fingerprint: str = ""
    """A hash of some of the stored bytes, which unlike a date or an ETag survives copying."""
    links: Annotated[int, msgspec.Meta(ge=0)] = 0
    skipped_links: int = 0
    """How many links an index of version 1 left out of its rows."""


@dataclass(frozen=True, eq=False)
class Index:
    """Where the rows of one file are."""

    header: IndexHeader
    edges: Indices
    """Where each row starts in the plain bytes, and where the last one ends."""
    lines: Indices
    """Each row's line number. Empty unless the file is text."""
    links: Indices
    """For each link, in order: its row, and the start and length of the bytes that it means."""

    @property
    def rows(self) -> int:
        return self.header.rows

    @property
    def fingerprint(self) -> str:
        return self.header.fingerprint

    def with_fingerprint(self, fingerprint: str) -> Self:
        header = msgspec.structs.replace(self.header, fingerprint=fingerprint)
        return dataclasses.replace(self, header=header)

    def to_bytes(self) -> bytes:
        header = msgspec.json.encode(self.header)
        words = np.concatenate([np.diff(self.edges), np.diff(self.lines, prepend=0)])
        body = len(header).to_bytes(4, "little") + header + words.astype(_WORD).tobytes()
        body += self.links.astype(_LINK.base).tobytes()
        return _HEAD.pack(_MAGIC, VERSION, zlib.crc32(body)) + body

    @classmethod
    async def load(cls, data: bytes, record_format: type[RecordFormat], stored_bytes: int) -> Self:
        """Call ``from_bytes``, on a thread if it takes longer than the hop would."""
        if len(data) <= _SMALL_BYTES:
            return cls.from_bytes(data, record_format, stored_bytes)
        return await to_thread.run_sync(cls.from_bytes, data, record_format, stored_bytes)

    @classmethod
    def from_bytes(cls, data: bytes, record_format: type[RecordFormat], stored_bytes: int) -> Self:
        """Load the index of a file of this size, or raise ``BadIndex``."""
        header, table = parse_header(data, len(data), record_format, stored_bytes)
        if zlib.crc32(memoryview(data)[_HEAD.size :]) != _HEAD.unpack_from(data)[2]:
            raise BadIndex("it is damaged")
        links_start = len(table) - header.links * _LINK.itemsize
        words = np.frombuffer(table[:links_start], _WORD).astype(np.int64)
        links = np.frombuffer(table[links_start:], _LINK.base).astype(np.int64).reshape(-1, 3)
        lengths, steps = words[: header.rows], words[header.rows :]
        edges = edges_of(lengths)
        tiles = not header.rows or edges[-1] == header.plain_bytes
        sized = header.encoded or header.plain_bytes == stored_bytes
        sound = tiles and sized and words.all() and _links_fit(links, header)
        if not sound or longest_row(edges, links) > record_format.max_row_bytes:
            raise BadIndex("it is damaged")
        return cls(header, edges, steps.cumsum(), links)


def longest_row(edges: Indices, links: Indices) -> int:
    """Return the most bytes that are read for one row, with those that its links mean."""
    lengths = np.diff(edges)
    np.add.at(lengths, links[:, 0], links[:, 2])
    return int(lengths.max(initial=0))


def _links_fit(links: Indices, header: IndexHeader) -> bool:
    rows, starts, lengths = links.T
    inside = (rows < header.rows) & (starts <= header.plain_bytes - lengths)
    return bool((links >= 0).all() and inside.all() and (np.diff(rows) >= 0).all())


def max_lines(stored_bytes: int) -> int:
    """Return the most lines that are indexed in a file of this size.

    Each line costs time and 16 bytes, so very short ones make a bomb of a small compressed file.
    """
    return 4_000_000 + 4 * stored_bytes


def parse_header(
    data: bytes, index_bytes: int, record_format: type[RecordFormat], stored_bytes: int
) -> tuple[IndexHeader, memoryview]:
    """Split the start of an index into its header and the rest, or raise ``BadIndex``.

    The header must account for all ``index_bytes``, and fit a file of ``stored_bytes``.
    """
    if len(data) < _HEAD.size or not data.startswith(_MAGIC):
        raise BadIndex("it is not an index")
    _, version, _ = _HEAD.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise BadIndex(f"it has version {version}, and this aioloader reads up to {VERSION}")
    body = memoryview(data)[_HEAD.size :]
    end = 4 + int.from_bytes(body[:4], "little")
    try:
        header = msgspec.json.decode(body[4:end], type=IndexHeader)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BadIndex("it is damaged") from None
    if header.kind != record_format.kind:
        raise BadIndex(f"it is not an index of {record_format.kind}")
    check_size(header.stored_bytes, stored_bytes)
    if header.skipped_links:
        raise BadIndex("it leaves out the shard's links, which an earlier aioloader did not read")
    table_bytes = header.rows * _WORD.itemsize * (1 + record_format.text)
    table_bytes += header.links * _LINK.itemsize
    if header.rows > max_lines(stored_bytes) or _HEAD.size + end + table_bytes != index_bytes:
        raise BadIndex("it is damaged")
    return header, body[end:]


# Scanning a file, off the loop and a short step at a time.

_PEEK_BYTES = 16 << 10
_READS_PER_STEP = 32
_PIECES_PER_STEP = 8


async def scan(
    file: File,
    record_format: type[RecordFormat],
    limiter: anyio.CapacityLimiter,
    advance: Advance,
) -> Index:
    """Index one file. What is downloaded stays in the cache for the first epoch."""
    finder = record_format(file.name)
    decoder = Decoder(file.name, file.size, text=record_format.text)
    most_lines = max_lines(file.size)

    def feed(pieces: Iterator[bytes]) -> bool:
        """Take a few pieces, and return whether there may be more."""
        for count, piece in enumerate(pieces, 1):
            finder.feed(piece)
            if finder.lines_seen > most_lines:
                raise DataError(
                    f"{file.name} expands from {file.size:,} bytes to more than {most_lines:,} "
                    "lines, which looks like a decompression bomb. If it is sound, store it "
                    "without compression, or pass stream=True."
                )
            if count == _PIECES_PER_STEP:
                return True
        return False

    async def step(pieces: Iterator[bytes]) -> None:
        while await to_thread.run_sync(feed, pieces, limiter=limiter):
            pass

    reads_all = file.remote
    if not reads_all:
        head = await file.aread(0, min(file.size, SNIFF_BYTES))
        reads_all = is_encoded(head, text=record_format.text)
    if reads_all:
        await decode(file, decoder, step, keep=True, advance=advance)
    else:
        while finder.position < file.size:
            advance(await to_thread.run_sync(_hop, file, finder, limiter=limiter))
    return await to_thread.run_sync(_conclude, file, finder, decoder.encoded, limiter=limiter)


def _hop(file: File, finder: RecordFormat) -> int:
    """Advance through a plain local file, without reading what the format can skip."""
    begin, length = finder.position, _PEEK_BYTES
    for _ in range(_READS_PER_STEP):
        finder.feed(file.read(finder.position, min(length, file.size - finder.position)))
        skipped = finder.skip(file.size - finder.position)
        length = _PEEK_BYTES if skipped > _PEEK_BYTES else PIECE_BYTES
        if finder.position == file.size:
            break
    return finder.position - begin


def _conclude(file: File, finder: RecordFormat, encoded: bool) -> Index:
    finder.finish()
    rows = len(finder.starts)
    finder.starts.append(finder.position)
    edges = np.array(finder.starts, np.int64)
    links = np.array(finder.links(), np.int64).reshape(-1, 3)
    finder.check_length(longest_row(edges, links))
    header = IndexHeader(
        finder.kind,
        rows,
        file.size,
        finder.position,
        encoded,
        finder.schema,
        links=len(links),
    )
    return Index(header, edges, np.array(finder.lines, np.int64), links)


def write_plain(file: File, text: bool, plain_bytes: int, output: BinaryIO) -> None:
    """Write a file's plain bytes, blocking. The index says how many there must be."""
    decoder = Decoder(file.name, file.size, text=text)

    async def step(pieces: Iterator[bytes]) -> None:
        output.writelines(pieces)

    # A loop of its own, so that the download runs ahead in concurrent ranges.
    run_cancellable(lambda: decode(file, decoder, step, keep=False))
    if decoder.size != plain_bytes:
        raise DataError(
            f"{file.name} does not match its index: it holds {decoder.size:,} bytes, "
            f"not {plain_bytes:,}. Run `aioloader index` on it again."
        )


class RecordIndexer:
    """The ``Indexer`` of one ``RecordFormat``."""

    way_to_spare_downloads = (
        "Run `aioloader index` on them once, or pass stream=True to start at once."
    )

    def __init__(self, record_format: type[RecordFormat]) -> None:
        self._format = record_format
        # An index states its own version. Another tag would make users scan all their files again.
        self.tag = f"{record_format.kind} index 1"

    async def scan(self, file: File, limiter: anyio.CapacityLimiter, advance: Advance) -> Index:
        return await scan(file, self._format, limiter, advance)

    async def load(self, data: bytes, file: File) -> Index:
        return await Index.load(data, self._format, file.size)

    def check_head(self, head: bytes, index_bytes: int, file: File) -> None:
        parse_header(head, index_bytes, self._format, file.size)
