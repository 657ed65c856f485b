"""One file's index, and the bytes that it is kept as, in a cache or in a sidecar.

Version 1, little-endian: ``AIOIDX``, a 16-bit version, the CRC-32 of all that follows it, the
32-bit length of the facts, the facts as JSON, each row's length in 32 bits and then, for text,
how many lines further on each row is, in 32 bits.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import Annotated, Self

import msgspec
import numpy as np

from aioloader._base.arrays import Indices
from aioloader._base.deferred import to_thread
from aioloader._formats.common import edges_of
from aioloader._formats.sequential.record_format import RecordFormat

VERSION = 1

_MAGIC = b"AIOIDX"
_HEAD = struct.Struct("<6sHI")
_WORD = np.dtype("<u4")
_SMALL_BYTES = 64 << 10


class BadIndex(Exception):
    """Why a stored index cannot be used."""


class Facts(msgspec.Struct, frozen=True):
    kind: str
    rows: Annotated[int, msgspec.Meta(ge=0)]
    stored_bytes: int
    plain_bytes: int
    encoded: bool
    schema: dict[str, str]
    fingerprint: str = ""
    """A hash of some of the stored bytes, which unlike a date or an ETag survives copying."""


@dataclass(frozen=True, eq=False)
class Index:
    facts: Facts
    edges: Indices
    """Where each row starts in the plain bytes, and where the last one ends."""
    lines: Indices
    """Each row's line number. Empty unless the file is text."""

    def to_bytes(self) -> bytes:
        facts = msgspec.json.encode(self.facts)
        words = np.concatenate([np.diff(self.edges), np.diff(self.lines, prepend=0)])
        body = len(facts).to_bytes(4, "little") + facts + words.astype(_WORD).tobytes()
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
        facts, table = _unwrap(data)
        if facts.kind != record_format.kind:
            raise BadIndex(f"it is not an index of {record_format.kind}")
        if facts.stored_bytes != stored_bytes:
            raise BadIndex(
                f"it is out of date: the shard had {facts.stored_bytes:,} bytes "
                f"and now has {stored_bytes:,}"
            )
        if len(table) != facts.rows * _WORD.itemsize * (1 + record_format.text):
            raise BadIndex("it is damaged")
        words = np.frombuffer(table, _WORD).astype(np.int64)
        lengths, steps = words[: facts.rows], words[facts.rows :]
        edges = edges_of(lengths)
        tiles = not facts.rows or edges[-1] == facts.plain_bytes
        sized = facts.encoded or facts.plain_bytes == stored_bytes
        if (
            not (tiles and sized and words.all())
            or lengths.max(initial=0) > record_format.max_row_bytes
        ):
            raise BadIndex("it is damaged")
        return cls(facts, edges, steps.cumsum())


def _unwrap(data: bytes) -> tuple[Facts, memoryview]:
    if len(data) < _HEAD.size or not data.startswith(_MAGIC):
        raise BadIndex("it is not an index")
    _, version, checksum = _HEAD.unpack_from(data)
    if version != VERSION:
        raise BadIndex(f"it has version {version}, and this aioloader reads version {VERSION}")
    body = memoryview(data)[_HEAD.size :]
    if zlib.crc32(body) != checksum:
        raise BadIndex("it is damaged")
    end = 4 + int.from_bytes(body[:4], "little")
    try:
        return msgspec.json.decode(body[4:end], type=Facts), body[end:]
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BadIndex("it is damaged") from None
