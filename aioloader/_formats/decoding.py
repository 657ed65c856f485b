"""Undoing compression and wide text encodings, a bounded piece at a time.

A file is known by its first bytes and never by its name, which a download often changes.
"""

import codecs
import contextlib
import functools
import json
import sys
import zlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import anyio

from aioloader._base.errors import DataError
from aioloader._base.libraries import require
from aioloader._base.work import busy_threads
from aioloader._storage.protocol import File

PIECE_BYTES = 1 << 19
"""The size of a decoded piece, which can be split into rows within a few milliseconds."""

SNIFF_BYTES = 10

_NewFrame: TypeAlias = Callable[[], Any]
"""Makes the decompressor of one frame, or in gzip's words one member."""

# Data may expand to this many bytes, plus this many times its stored size.
_FREE_BYTES = 512 << 20
_MAX_RATIO = 500

_FIRST_SLICE_BYTES = 1024
_HEAD_STEP_BYTES = 64 << 10
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def expansion_limit(stored: int) -> int:
    """Return the most bytes that this many stored ones may decode to."""
    return _FREE_BYTES + _MAX_RATIO * stored


def check_expansion(name: str, stored: int, decoded: int) -> None:
    """Refuse a decompression bomb: data that expands further than real data does."""
    limit = expansion_limit(stored)
    if decoded > limit:
        raise DataError(
            f"{name} expands from {stored:,} bytes to more than {limit:,}, which looks like "
            "damage or a decompression bomb. If it is sound, store it in smaller pieces or "
            "without compression."
        )


class _Gzip:
    """One gzip member, behind the interface of ``bz2.BZ2Decompressor``."""

    def __init__(self) -> None:
        self._inner = zlib.decompressobj(wbits=31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inner = self._inner
        output = inner.decompress(inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = inner.eof, inner.unused_data
        self.needs_input = len(output) < max_length
        return output


def _gzip() -> _NewFrame:
    return _Gzip


def _zstd() -> _NewFrame:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, extra="zstd", purpose="Reading zstd files", install="backports.zstd")
    # By default it refuses the 2 GiB window of `zstd --long=31`, with which corpora are published.
    options = {zstd.DecompressionParameter.window_log_max: 31}
    return functools.partial(zstd.ZstdDecompressor, options=options)


def _bzip2() -> _NewFrame:
    import bz2

    return bz2.BZ2Decompressor


def _xz() -> _NewFrame:
    import lzma

    return functools.partial(lzma.LZMADecompressor, memlimit=1 << 31)


def _compression(head: bytes) -> Callable[[], _NewFrame] | None:
    if head.startswith(b"\x1f\x8b"):
        return _gzip
    is_skippable_frame = head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5
    if head.startswith(_ZSTD_MAGIC) or is_skippable_frame:
        return _zstd
    if head.startswith(b"\xfd7zXZ\0"):
        return _xz
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return _bzip2
    return None


def _wide_encoding(head: bytes) -> str | None:
    """Return the encoding of text that starts with these bytes, if it is UTF-16 or UTF-32."""
    if not head.strip(b"\0"):  # A run of zeros is damage, which is reported line by line.
        return None
    encoding = json.detect_encoding(head)
    return None if encoding.startswith("utf-8") else encoding


def as_text(head: bytes) -> str:
    """Return a file's first bytes as text, for a look at what it holds. It never fails."""
    return head.decode(_wide_encoding(head[:SNIFF_BYTES]) or "utf-8-sig", "replace")


def is_encoded(head: bytes, *, text: bool) -> bool:
    """Return whether decoding changes a file that begins with these ``SNIFF_BYTES``."""
    return bool(_compression(head) or (text and _wide_encoding(head)))


class _Stage:
    """A step that waits for the first bytes, and then decides whether it has work to do."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.active = False
        self._head: bytes | None = b""

    def feed(self, data: bytes, final: bool) -> Iterator[bytes]:
        if self._head is not None:
            data = self._head = self._head + data
            if len(data) < SNIFF_BYTES and not final:
                return
            self._head = None
            self.active = self.begin(data[:SNIFF_BYTES])
        yield from self.convert(data, final) if self.active else [data]

    def begin(self, head: bytes) -> bool:
        raise NotImplementedError

    def convert(self, data: bytes, final: bool) -> Iterator[bytes]:
        raise NotImplementedError


class _Decompress(_Stage):
    """Decompresses a series of frames, of which a file may have one for each line."""

    _frame: Any = None
    _slice_bytes = _FIRST_SLICE_BYTES
    """A decompressor copies the input that is left at its frame's end, so it is given a small
    slice at first, and larger ones as long as the frame goes on."""

    def begin(self, head: bytes) -> bool:
        compression = _compression(head)
        if compression:
            self._new_frame = compression()
            self._frame = self._new_frame()
        return bool(compression)

    def convert(self, data: bytes, final: bool) -> Iterator[bytes]:
        outputs: list[bytes] = []
        size = 0
        try:
            for output in self._outputs(data):
                if size + len(output) > PIECE_BYTES:
                    yield b"".join(outputs)
                    outputs, size = [], 0
                outputs.append(output)
                size += len(output)
        except DataError:
            yield b"".join(outputs)  # A stream delivers the samples that precede the damage.
            raise
        yield b"".join(outputs)
        if final and self._frame:
            raise DataError(f"{self.name} is cut short: its compressed data has no end.")

    def _outputs(self, data: bytes) -> Iterator[bytes]:
        """Yield all that the decompressors can make of ``data``, a bounded piece at a time."""
        at = 0
        unused = b""  # Input that has been taken from `data`, and that no frame has consumed.
        while unused or at < len(data) or (self._frame and not self._frame.needs_input):
            if not unused and (self._frame is None or self._frame.needs_input):
                unused = data[at : at + self._slice_bytes]
                at += len(unused)
                self._slice_bytes = min(2 * self._slice_bytes, PIECE_BYTES)
            if self._frame is None:
                unused = unused.lstrip(b"\0")  # Padding may follow a frame.
                if not unused:
                    continue
                self._frame = self._new_frame()
            try:
                output = self._frame.decompress(unused, PIECE_BYTES)
            except MemoryError:
                raise
            except Exception as error:  # Each library has its own type.
                raise DataError(f"{self.name} has damaged compressed data: {error}") from None
            unused = b""
            if self._frame.eof:
                unused, self._frame = self._frame.unused_data, None
                self._slice_bytes = _FIRST_SLICE_BYTES
            yield output


class _Transcode(_Stage):
    """Turns text into UTF-8: from ``named``, or else from UTF-16 or UTF-32."""

    def __init__(self, name: str, named: str | None) -> None:
        super().__init__(name)
        self._named = named
        self._line = 1

    def begin(self, head: bytes) -> bool:
        encoding = self._named or _wide_encoding(head)
        if encoding:
            self._encoding, self._decoder = encoding, codecs.getincrementaldecoder(encoding)()
        return bool(encoding)

    def convert(self, data: bytes, final: bool) -> Iterator[bytes]:
        try:
            text = self._decoder.decode(data, final)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            line = self._line + before.count("\n")
            raise DataError(
                f"Cannot read line {line} of {self.name} as {self._encoding}: {error.reason}."
            ) from None
        except UnicodeError as error:
            raise DataError(f"Cannot read {self.name} as {self._encoding}: {error}.") from None
        self._line += text.count("\n")
        yield text.encode()


class Decoder:
    """Turns one file's stored bytes into plain ones: uncompressed, and UTF-8 if they are text."""

    def __init__(
        self, name: str, stored_bytes: int, *, text: bool, encoding: str | None = None
    ) -> None:
        """``encoding`` is that of text which is known to be in another than UTF-8."""
        self._name, self._stored_bytes = name, stored_bytes
        self._decompress = _Decompress(name)
        self._transcode = _Transcode(name, encoding) if text else None
        self.size = 0

    @property
    def encoded(self) -> bool:
        return self._decompress.active or bool(self._transcode and self._transcode.active)

    def feed(self, chunk: bytes | memoryview) -> Iterator[bytes]:
        """Yield what the next stored bytes hold, in pieces of about ``PIECE_BYTES`` at most."""
        for start in range(0, len(chunk), PIECE_BYTES):
            for piece in self._decompress.feed(bytes(chunk[start : start + PIECE_BYTES]), False):
                yield from self._plain(piece, False)

    def finish(self) -> Iterator[bytes]:
        for piece in self._decompress.feed(b"", True):
            yield from self._plain(piece, False)
        yield from self._plain(b"", True)

    def _plain(self, data: bytes, final: bool) -> Iterator[bytes]:
        for piece in self._transcode.feed(data, final) if self._transcode else [data]:
            self.size += len(piece)
            check_expansion(self._name, self._stored_bytes, self.size)
            if piece:
                yield piece


def plain_head(file: File, length: int) -> bytes:
    """Return a file's first bytes, decompressed. It blocks."""
    decoder = Decoder(file.name, file.size, text=False)
    head = b""
    # Some compressions give nothing before a whole block of theirs has been read.
    for start in range(0, file.size, _HEAD_STEP_BYTES):
        for piece in decoder.feed(file.read(start, min(_HEAD_STEP_BYTES, file.size - start))):
            head += piece
            if len(head) >= length:
                return head[:length]
    return head + b"".join(decoder.finish())


def threads() -> anyio.CapacityLimiter:
    """Allow a few threads: enough to overlap decompression, too few to starve the loop."""
    return anyio.CapacityLimiter(busy_threads(4))


async def decode(
    file: File,
    decoder: Decoder,
    step: Callable[[Iterator[bytes]], Awaitable[None]],
    *,
    keep: bool,
    advance: Callable[[int], object] = lambda _: None,
) -> None:
    """Hand ``step`` the file's plain bytes, as iterators that decode as they are read."""
    async with contextlib.aclosing(file.chunks(keep=keep)) as chunks:
        async for chunk in chunks:
            await step(decoder.feed(chunk))
            advance(len(chunk))
    await step(decoder.finish())
