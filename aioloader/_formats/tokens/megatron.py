"""The ``.idx`` file that Megatron-LM writes beside a ``.bin`` file of tokens.

All of it is little-endian. After the header come each sequence's length in tokens (``int32``),
each sequence's offset in bytes (``int64``), and the numbers of the sequences at which documents
start, with the count of sequences last (``int64``). A multimodal set adds a byte for each sequence.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.errors import DataError
from aioloader._storage.protocol import File

HEADER = struct.Struct("<9sQBQQ")

MAGIC = b"MMIDIDX\0\0"
_OLD_MAGIC = b"TNTIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
"""The codes on which Megatron's forks agree. The others are floats, or differ from fork to fork."""


class UnknownIndexError(DataError):
    """An index is another tool's, or in a dialect of Megatron's that is not read."""


class IndexHeader(NamedTuple):
    dtype: np.dtype[Any]
    sequences: int
    boundaries: int
    """The entries in the table of documents, which is one more than there are documents."""


@dataclass(frozen=True)
class Index:
    """An index whose header accounts for its size. Only ``documents`` reads all of it."""

    content: File | bytes
    name: str
    header: IndexHeader

    @classmethod
    async def open(cls, content: File | bytes, name: str) -> Self:
        size = _size_of(content)
        header = parse_header(await _read(content, 0, min(size, HEADER.size)), name)
        _check_size(header, size, name)
        return cls(content, name, header)

    async def token_bytes(self) -> int:
        """Return the size that the file of tokens must have: where its last sequence ends."""
        dtype, sequences, _ = self.header
        if not sequences:
            return 0
        lengths_end, offsets_end = HEADER.size + 4 * sequences, HEADER.size + 12 * sequences
        length = int.from_bytes(await _read(self.content, lengths_end - 4, 4), "little")
        offset = int.from_bytes(await _read(self.content, offsets_end - 8, 8), "little")
        return offset + length * dtype.itemsize

    async def documents(self) -> Indices:
        """Return ``document_edges`` of the whole index."""
        data = await _read(self.content, 0, _size_of(self.content))
        return await to_thread.run_sync(document_edges, data, self.name)


def parse_header(data: bytes, name: str) -> IndexHeader:
    """Return the header of the index called ``name``, given at least its first bytes."""
    if data.startswith(_OLD_MAGIC):
        raise UnknownIndexError(
            f"{name} is in Megatron's old 'lazy' or 'cached' format. Write the set again with "
            "--dataset-impl mmap, or pass dtype= and length= to read it without its index."
        )
    if not MAGIC.startswith(data[: len(MAGIC)]):
        raise _unknown(name, "it does not start as a Megatron index does")
    if len(data) < HEADER.size:
        raise _unknown(name, "it ends inside its header")
    _, version, code, sequences, boundaries = HEADER.unpack_from(data)
    if version != 1:
        raise _unknown(name, f"its version is {version}, not 1")
    if code not in DTYPES:
        raise _unknown(name, f"its dtype code is {code}, which is not a known type of integer")
    return IndexHeader(np.dtype(DTYPES[code]), sequences, boundaries)


def document_edges(data: bytes, name: str) -> Indices:
    """Return the token at which each document starts, and the count of tokens last.

    The index gives each sequence's place twice, and the two must agree.
    """
    dtype, sequences, boundaries = header = parse_header(data, name)
    _check_size(header, len(data), name)
    lengths = np.frombuffer(data, "<i4", sequences, HEADER.size)
    offsets = np.frombuffer(data, "<i8", sequences, HEADER.size + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", boundaries, HEADER.size + 12 * sequences)
    negative = lengths < 0
    if negative.any():
        raise _damaged(name, f"sequence {negative.argmax()} has a negative length")
    edges = edges_of(lengths)
    astray = offsets != edges[:-1] * dtype.itemsize
    if astray.any():
        raise _damaged(name, f"sequence {astray.argmax()} does not start where the last one ends")
    if boundaries == 1 and firsts[0] == 0:
        return edges  # The writer never ended a document, so each sequence stands alone.
    if not boundaries or firsts[0] or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise _damaged(name, f"its documents do not cover its {sequences:,} sequences in order")
    return edges.take(firsts)


def _check_size(header: IndexHeader, size: int, name: str) -> None:
    expected = HEADER.size + 12 * header.sequences + 8 * header.boundaries
    if size not in (expected, expected + header.sequences):
        raise _damaged(name, f"its header calls for {expected:,} bytes, but it has {size:,}")


def _size_of(content: File | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.size


async def _read(content: File | bytes, start: int, length: int) -> bytes:
    if isinstance(content, bytes):
        return content[start : start + length]
    return await content.aread(start, length)


def _damaged(name: str, why: str) -> DataError:
    return DataError(
        f"{name} is damaged: {why}. Copy or write it again, or remove it and pass dtype= and "
        "length= to read the tokens without it."
    )


def _unknown(name: str, why: str) -> DataError:
    return UnknownIndexError(
        f"{name} is damaged or of another format: {why}. Copy or write it again, or pass dtype= "
        "and length= to read the tokens without their index."
    )
