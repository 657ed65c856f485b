"""One file's index, and the bytes that it is kept as, in a cache or in a sidecar.

Version 2, little-endian: ``AIOIDX``, a 16-bit version, the CRC-32 of all that follows it, the
32-bit length of the header, the header as JSON, each row's length in 32 bits and then, for text,
how many lines further on each row is, in 32 bits. Last comes each link, as three numbers of 64
bits. Version 1 has no links.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._formats.sequential.record_format import RecordFormat

VERSION = 2

_MAGIC = b"AIOIDX"
_HEAD = struct.Struct("<6sHI")
_WORD = np.dtype("<u4")
_LINK = np.dtype(("<i8", 3))
_SMALL_BYTES = 64 << 10


class BadIndex(Exception):
    """Says why a stored index cannot be used."""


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
    if header.stored_bytes != stored_bytes:
        raise BadIndex(
            f"it is out of date: the shard had {header.stored_bytes:,} bytes "
            f"and now has {stored_bytes:,}"
        )
    if header.skipped_links:
        raise BadIndex("it leaves out the shard's links, which an earlier aioloader did not read")
    table_bytes = header.rows * _WORD.itemsize * (1 + record_format.text)
    table_bytes += header.links * _LINK.itemsize
    if header.rows > max_lines(stored_bytes) or _HEAD.size + end + table_bytes != index_bytes:
        raise BadIndex("it is damaged")
    return header, body[end:]
