"""Reading through files to index them, off the loop and a short step at a time."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import BinaryIO

import anyio
import numpy as np
from anyio import to_thread

from aioloader._base.bars import progress_bar
from aioloader._base.errors import DataError
from aioloader._base.work import busy_threads
from aioloader._formats.decoding import PIECE_BYTES, SNIFF_BYTES, Decoder, is_encoded
from aioloader._formats.sequential.index import Index, IndexHeader, longest_row, max_lines
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import run_cancellable

_PEEK_BYTES = 16 << 10
_READS_PER_STEP = 32
_PIECES_PER_STEP = 8


def threads() -> anyio.CapacityLimiter:
    """Allow a few threads: enough to overlap decompression, too few to starve the loop."""
    return anyio.CapacityLimiter(busy_threads(4))


@contextlib.contextmanager
def progress(total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Lend a function that advances a bar, which is drawn on a terminal only."""
    if not (total_bytes and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    with progress_bar(total=total_bytes, desc="Indexing", unit="B", unit_scale=True) as bar:
        yield bar.update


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


async def scan(
    file: File,
    record_format: type[RecordFormat],
    limiter: anyio.CapacityLimiter,
    advance: Callable[[int], object],
) -> Index:
    """Index one file. What is downloaded stays in the cache for the first epoch."""
    finder = record_format(file.name)
    decoder = Decoder(file.name, file.size, text=record_format.text)

    def feed(pieces: Iterator[bytes]) -> bool:
        for count, piece in enumerate(pieces, 1):
            finder.feed(piece)
            if finder.lines_seen > (limit := max_lines(file.size)):
                raise DataError(
                    f"{file.name} expands from {file.size:,} bytes to more than {limit:,} lines, "
                    "which looks like a decompression bomb. If it is sound, store it without "
                    "compression, or pass stream=True."
                )
            if count == _PIECES_PER_STEP:
                return True
        return False

    async def step(pieces: Iterator[bytes]) -> None:
        while await to_thread.run_sync(feed, pieces, limiter=limiter):
            pass

    if file.remote or is_encoded(
        await file.aread(0, min(file.size, SNIFF_BYTES)), text=record_format.text
    ):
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
