"""An entry of cached samples, version 2: a block, after a record of what it was computed from.

It starts with 8 bytes of magic, a random stamp, the record's size and whether it is encrypted, in 8
bytes each. The record follows in MessagePack, and then the block, at a multiple of 8. If they are
encrypted, each is a nonce and its AES-GCM ciphertext. An entry of version 1 is a block alone.
"""

import hashlib
import os
import secrets
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.errors import DataError
from aioloader._base.libraries import require
from aioloader._data.caching.opened_files import OpenedFile

_MAGIC = b"AIOBLK\0\2"
_HEAD = struct.Struct("<8sQQQ")
_NONCE_BYTES = 12
_MOST_DECRYPTED_BYTES = 256 << 20

Read = Callable[[int, int], Any]
"""Gives the bytes of an entry that have this start and size."""


class Record(msgspec.Struct):
    """What a later run needs to tell whether a block's samples are still right."""

    writer: str
    """The run that computed the block, which need not check it."""
    written: int
    """When, in nanoseconds, or 0 if that run has found the samples of another to be wrong."""
    is_settled: bool
    """False if the maps, or a file that they may have kept, had changed since their run began."""
    contents: bytes
    """The digest that ``origins.contents_of`` gave."""
    files: list[OpenedFile]
    probes: dict[int, dict[str, bytes]]
    """For the rows to compute again, a digest of each field."""
    inputs: bytes = b""
    """What ``inputs.to_keep`` gave for those rows."""


class Head(NamedTuple):
    """The fixed start of an entry."""

    stamp: int
    """Tells this writing of the entry from any other. It is never 0."""
    record_bytes: int
    is_encrypted: bool
    block_at: int

    @classmethod
    def of(cls, read: Read) -> "Head":
        return cls.at_start_of(read(0, _HEAD.size))

    @classmethod
    def at_start_of(cls, content: bytes | memoryview) -> "Head":
        magic, stamp, size, is_encrypted = _HEAD.unpack_from(content)
        if magic != _MAGIC:
            return cls(1, 0, False, 0)
        return cls(stamp, size, bool(is_encrypted), _HEAD.size + size + -size % 8)


def secret_from(keys: Collection[bytes]) -> bytes:
    """Derive the key for the cached rows of encrypted sets. Only who has all their keys can."""
    return hashlib.sha256(b"aioloader cached samples" + repr(sorted(keys)).encode()).digest()


def write(file: BinaryIO, record: Record, block: bytes, secret: bytes | None) -> int:
    """Write an entry, encrypted if there is a ``secret``, and return its stamp."""
    encoded = msgspec.msgpack.encode(record)
    if secret is not None:
        encoded, block = _encrypted(encoded, secret), _encrypted(block, secret)
    stamp = secrets.randbits(63) | 2
    file.write(_HEAD.pack(_MAGIC, stamp, len(encoded), secret is not None))
    file.write(encoded + bytes(-len(encoded) % 8))
    file.write(block)
    return stamp


def record_of(head: Head, read: Read, secret: bytes) -> Record | None:
    """Return an entry's record, or ``None`` for an entry of version 1."""
    if not head.record_bytes:
        return None
    encoded = bytes(read(_HEAD.size, head.record_bytes))
    plain = _decrypted(encoded, secret) if head.is_encrypted else encoded
    return msgspec.msgpack.decode(plain, type=Record)


class DecryptedBlocks:
    """The blocks that one process decrypted last, since a batch reads a little of many."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, Bytes] = OrderedDict()
        self._bytes, self._lock, self._owner = 0, threading.Lock(), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return DecryptedBlocks, ()

    def block_of(self, head: Head, content: Bytes, secret: bytes) -> Bytes:
        """Return the block in an entry's content, which is decrypted in memory if need be."""
        if not head.is_encrypted:
            return content[head.block_at :]
        if self._owner != os.getpid():  # A thread that the fork left behind may hold the lock.
            self._lock, self._owner = threading.Lock(), os.getpid()
        with self._lock:
            if head.stamp not in self._blocks:
                plain = _decrypted(content[head.block_at :].tobytes(), secret)
                self._blocks[head.stamp] = np.frombuffer(plain, np.uint8)
                self._bytes += len(plain)
            self._blocks.move_to_end(head.stamp)
            while self._bytes > _MOST_DECRYPTED_BYTES and len(self._blocks) > 1:
                self._bytes -= len(self._blocks.popitem(last=False)[1])
            return self._blocks[head.stamp]


def _crypto(module: str) -> Any:
    return require(f"cryptography.{module}", extra="crypto", purpose="Caching encrypted data")


def _cipher(secret: bytes) -> Any:
    return _crypto("hazmat.primitives.ciphers.aead").AESGCM(secret)


def _encrypted(plain: bytes, secret: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + bytes(_cipher(secret).encrypt(nonce, plain, None))


def _decrypted(stored: bytes, secret: bytes) -> bytes:
    try:
        return bytes(_cipher(secret).decrypt(stored[:_NONCE_BYTES], stored[_NONCE_BYTES:], None))
    except _crypto("exceptions").InvalidTag:
        raise DataError(
            "Cached samples cannot be decrypted with their set's key. Delete the cache's folder."
        ) from None
