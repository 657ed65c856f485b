"""AES-GCM files, read at random and written in pieces, with no plain copy on disk.

GCM is a counter-mode cipher plus a tag. Opening a file checks every tag once. After that any
range decrypts on its own, and storage refuses the file if it changes.
"""

import bisect
import contextlib
import os
import struct
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Bytes, Indices
from aioloader._base.errors import DataError
from aioloader._base.libraries import require
from aioloader._storage.protocol import File, Spans

PIECE_BYTES = 64 << 20

CHUNK_BYTES = 1 << 20

_BLOCK = 16
_MAGIC = bytes.fromhex("d85e3a7f")
_TRAILER = b"\0\0\0\0AES-GCMENCRYPT"
# Size of the rest (big-endian), magic, tag, size of the rest, IV size, IV, ciphertext size.
_PIECE_HEAD = struct.Struct("<4s4s16sII16sI")
_NONCE_BYTES = 12


class _Piece(NamedTuple):
    """One separately encrypted stretch of a file."""

    plain_start: int
    start: int
    size: int
    nonce: bytes
    tag: bytes


class Scrambler:
    """Hides a partial file under a throwaway key. Each byte of it may be written only once."""

    def __init__(self) -> None:
        _ciphers()  # A missing extra shows before any row is written.
        self._key = os.urandom(32)

    def apply(self, offset: int, data: bytes | bytearray) -> bytes:
        """Scramble these bytes, or undo that."""
        return _counter_mode(self._key, 0, offset, data)


def check_key(key: bytes | None) -> bytes | None:
    if key is not None and (not isinstance(key, bytes) or len(key) not in (16, 24, 32)):
        raise ValueError("An AES-GCM key is 16, 24 or 32 bytes.")
    return key


def is_encrypted(first: bytes) -> bool:
    """Tell an encrypted file by its first bytes, since plain data may end like its trailer."""
    return first[4:8] == _MAGIC


def decrypted(file: File, key: bytes | None) -> "DecryptedFile":
    """Check the key and every byte of an encrypted file, blocking, and return its plain view."""
    if key is None:
        raise DataError(
            f"{file.name} is encrypted, and no key was given. Pass key= to read_mindrecord, call "
            "aioloader.mindspore.set_enc_key(key) for MindDataset, or set AIOLOADER_KEY for the "
            "aioloader command."
        )
    pieces = list(_pieces(file))
    for piece in pieces:
        _verify(file, key, piece)
    return DecryptedFile(file, key, pieces)


def write_encrypted(output: BinaryIO, key: bytes, size: int, plain: Iterable[bytes]) -> None:
    """Encrypt ``size`` bytes that come in chunks, none of which may cross a piece's end."""
    ciphers, chunks = _ciphers(), iter(plain)
    for start in range(0, size, PIECE_BYTES):
        length, iv = min(PIECE_BYTES, size - start), os.urandom(16)
        mode = ciphers.modes.GCM(iv[:_NONCE_BYTES])
        cipher = ciphers.Cipher(ciphers.algorithms.AES(key), mode).encryptor()
        head = output.tell()
        end = output.seek(head + _PIECE_HEAD.size) + length
        while output.tell() < end:
            output.write(cipher.update(next(chunks)))
        cipher.finalize()
        rest = (end - head - 4).to_bytes(4, "big")
        output.seek(head)
        output.write(_PIECE_HEAD.pack(rest, _MAGIC, cipher.tag, length + 24, 16, iv, length))
        output.seek(end)
    output.write(_TRAILER)


def _ciphers() -> Any:
    module = "cryptography.hazmat.primitives.ciphers"
    return require(module, extra="crypto", purpose="An encrypted MindRecord set")


def _counter_mode(key: bytes, counter: int, offset: int, data: bytes | bytearray) -> bytes:
    """Encrypt or decrypt bytes at an offset in the stream that starts with this counter."""
    ciphers = _ciphers()
    block, skipped = divmod(offset, _BLOCK)
    mode = ciphers.modes.CTR((counter + block).to_bytes(_BLOCK, "big"))
    cipher = ciphers.Cipher(ciphers.algorithms.AES(key), mode).encryptor()
    cipher.update(bytes(skipped))
    result: bytes = cipher.update(data)
    return result


def _pieces(file: File) -> Iterator[_Piece]:
    end = file.size - len(_TRAILER)
    if end < _PIECE_HEAD.size or file.read(end, len(_TRAILER)) != _TRAILER:
        raise DataError(f"{file.name} is encrypted, but is cut short or does not use AES-GCM.")
    start = plain_start = 0
    while start < end:
        head = file.read(start, min(_PIECE_HEAD.size, end - start)).ljust(_PIECE_HEAD.size, b"\0")
        _, magic, tag, _, _, iv, size = _PIECE_HEAD.unpack(head)
        start += _PIECE_HEAD.size
        if magic != _MAGIC or not 0 < size <= end - start:
            raise DataError(f"{file.name} is encrypted, and damaged near byte {start}.")
        yield _Piece(plain_start, start, size, iv[:_NONCE_BYTES], tag)
        start += size
        plain_start += size


def _verify(file: File, key: bytes, piece: _Piece) -> None:
    ciphers = _ciphers()
    from cryptography.exceptions import InvalidTag

    mode = ciphers.modes.GCM(piece.nonce, piece.tag)
    cipher = ciphers.Cipher(ciphers.algorithms.AES(key), mode).decryptor()
    for offset in range(0, piece.size, CHUNK_BYTES):
        cipher.update(file.read(piece.start + offset, min(CHUNK_BYTES, piece.size - offset)))
    try:
        cipher.finalize()
    except InvalidTag:
        raise DataError(
            f"{file.name} cannot be decrypted: the key is wrong, or the file is damaged."
        ) from None


@dataclass(frozen=True)
class DecryptedFile:
    """The plain content of an encrypted file, as a ``File``."""

    stored: File
    key: bytes = field(repr=False)
    pieces: Sequence[_Piece] = field(repr=False)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def size(self) -> int:
        return self.pieces[-1].plain_start + self.pieces[-1].size

    @property
    def version(self) -> str:
        return self.stored.version

    @property
    def remote(self) -> bool:
        return self.stored.remote

    def read(self, start: int, length: int) -> bytes:
        end = start + length
        if not 0 <= start <= end <= self.size:
            raise DataError(f"{self.name} has no bytes {start} to {end}.")
        parts = []
        while start < end:
            after = bisect.bisect(self.pieces, start, key=lambda piece: piece.plain_start)
            piece = self.pieces[after - 1]
            offset = start - piece.plain_start
            parts.append(self._decrypt(piece, offset, min(end - start, piece.size - offset)))
            start += len(parts[-1])
        return b"".join(parts)

    async def aread(self, start: int, length: int) -> bytes:
        return await to_thread.run_sync(self.read, start, length)

    async def chunks(
        self, *, keep: bool = True, start: int = 0, sparing: bool = False
    ) -> AsyncGenerator[bytes, None]:
        for at in range(start, self.size, CHUNK_BYTES):
            yield await self.aread(at, min(CHUNK_BYTES, self.size - at))

    async def sibling(self, name: str) -> File:
        return await self.stored.sibling(name)

    def restricted(self, extents: object) -> Self:
        return self

    def _decrypt(self, piece: _Piece, offset: int, length: int) -> bytes:
        # GCM spends counter 1 on the tag, so the first block of data has counter 2.
        counter = int.from_bytes(piece.nonce, "big") << 32 | 2
        return _counter_mode(
            self.key, counter, offset, self.stored.read(piece.start + offset, length)
        )


@dataclass(frozen=True)
class DecryptedFiles:
    """A ``FileSet`` that reads range by range, since ciphertext cannot be gathered in place."""

    files: Sequence[File]

    def hold(self, spans: Spans) -> AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    def read(self, spans: Spans) -> list[bytes]:
        ranges = zip(*(column.tolist() for column in spans), strict=True)
        return [self.files[file].read(start, length) for file, start, length in ranges]

    def join(self, spans: Spans) -> Bytes:
        return np.frombuffer(bytearray().join(self.read(spans)), np.uint8)

    def gather(self, file: Indices, start: Indices, out: Bytes) -> None:
        out[:] = self.join(Spans(file, start, np.full(len(file), out.shape[1]))).reshape(out.shape)
