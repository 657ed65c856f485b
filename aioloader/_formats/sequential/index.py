"""A file's index: making it by a scan, and keeping it in a cache or in a sidecar.

Version 2, little-endian: ``AIOIDX``, a 16-bit version, the CRC-32 of all that follows it, the
32-bit length of the header, the header as JSON, each row's length in 32 bits and then, for text,
how many lines further on each row is, in 32 bits. Last comes each link, as three numbers of 64
bits. Version 1 has no links.
"""

import contextlib
import dataclasses
import posixpath
import struct
import sys
import warnings
import zlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, BinaryIO, Self
from urllib.parse import unquote

import anyio
import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, edges_of
from aioloader._base.bars import progress_bar
from aioloader._base.errors import DataError, logged_fallback, printable
from aioloader._base.layout import BLOCK_BYTES
from aioloader._formats import SIDECAR_SUFFIX
from aioloader._formats.decoding import (
    PIECE_BYTES,
    SNIFF_BYTES,
    Decoder,
    decode,
    is_encoded,
    threads,
)
from aioloader._formats.sequential.record_format import RecordFormat
from aioloader._storage.bulk import fingerprint, map_concurrently
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import current_scheduler, run_cancellable
from aioloader._storage.storage import Storage, publish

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


# Scanning a file, off the loop and a short step at a time.

_PEEK_BYTES = 16 << 10
_READS_PER_STEP = 32
_PIECES_PER_STEP = 8


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Lend a function that advances a bar, which is drawn on a terminal only."""
    if not (total_bytes and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    with progress_bar(total=total_bytes, desc="Indexing", unit="B", unit_scale=True) as bar:
        yield bar.update


async def scan(
    file: File,
    record_format: type[RecordFormat],
    limiter: anyio.CapacityLimiter,
    advance: Callable[[int], object],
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


# Sidecars, which keep an index in a file beside its shard.


async def _load_sidecar(
    storage: Storage, file: File, record_format: type[RecordFormat]
) -> Index | None:
    """Return the file's sidecar index if there is one. Raise ``BadIndex`` if it does not fit.

    A remote shard is compared by size alone, because a look at its bytes would cost each rank
    a download from every shard. Any other change that moves a row is found when it is read.
    """
    try:
        data = await storage.read_small_beside(file, _sidecar_name(file))
        if data is None:
            data = await _read_large_sidecar(file, record_format)
    except (FileNotFoundError, PermissionError):
        # A presigned URL opens one object, and S3 answers 403 for a key that one may not list.
        return None
    except (OSError, DataError) as error:
        raise BadIndex(f"it cannot be read ({str(error).rstrip('.')})") from None
    index = await Index.load(data, record_format, file.size)
    # With no row to read, nothing would show a change later.
    compare = not file.remote or not index.header.rows
    if compare and index.header.fingerprint != await fingerprint(file):
        raise BadIndex("it is out of date: the shard has other content")
    return index


async def _save_sidecar(file: File, index: Index) -> str:
    """Write the file's sidecar, and return its path or URL."""
    header = msgspec.structs.replace(index.header, fingerprint=await fingerprint(file))
    data = await to_thread.run_sync(dataclasses.replace(index, header=header).to_bytes)
    await publish(file, _sidecar_name(file), data)
    return file.name + SIDECAR_SUFFIX


async def _read_large_sidecar(file: File, record_format: type[RecordFormat]) -> bytes:
    """Read a large sidecar, but only once its header has accounted for its size."""
    sidecar = await file.sibling(_sidecar_name(file))
    head = await sidecar.aread(0, min(sidecar.size, BLOCK_BYTES))
    parse_header(head, sidecar.size, record_format, file.size)
    return head + await sidecar.aread(len(head), sidecar.size - len(head))


def _sidecar_name(file: File) -> str:
    name = posixpath.basename(file.name) + SIDECAR_SUFFIX
    return unquote(name) if file.name.startswith(("http://", "https://")) else name


_FILES_AT_ONCE = 16
"""Each file's scan reads ahead, so this bounds a scan's memory."""


class Catalog:
    """Gets each file's index from the cache, from a sidecar or, failing those, by a scan.

    It serves one dataset, and warns once of what went wrong on the way.
    """

    def __init__(self, record_format: type[RecordFormat], storage: Storage) -> None:
        self._record_format, self._storage = record_format, storage
        # An index states its own version. Another tag would make users scan all their files again.
        self._tag = f"{record_format.kind} index 1"
        self._refused: list[str] = []
        self.scanned: set[int] = set()
        """The numbers of the files for which ``indexes`` found no stored index."""

    async def indexes(self, files: Sequence[File]) -> list[Index]:
        """Return each file's index, with one warning at most about those that need a scan."""
        stored = await map_concurrently(self._stored, files)
        self.scanned = {number for number, index in enumerate(stored) if index is None}
        missing = [files[number] for number in sorted(self.scanned)]
        self._warn(missing)
        with self._scanner(missing) as scan_one:
            scanned = iter(await map_concurrently(scan_one, missing, most=_FILES_AT_ONCE))
        return [index or next(scanned) for index in stored]

    async def rescan(self, file: File) -> Index:
        """Scan a file whatever index is stored for it."""
        with self._scanner([file]) as scan_one:
            return await scan_one(file)

    async def write_sidecars(self, files: Sequence[File]) -> list[str | DataError]:
        """Scan each file afresh, and return its sidecar's name, or else its damage."""

        async def write(file: File) -> str | DataError:
            try:
                return await _save_sidecar(file, await scan_one(file))
            except DataError as error:
                return error

        with self._scanner(files) as scan_one:
            return await map_concurrently(write, files, most=_FILES_AT_ONCE)

    @contextlib.contextmanager
    def _scanner(self, files: Sequence[File]) -> Iterator[Callable[[File], Awaitable[Index]]]:
        limiter = threads()

        async def scan_one(file: File) -> Index:
            index = await scan(file, self._record_format, limiter, advance)
            await self._remember(file, index)
            return index

        with (
            current_scheduler() as scheduler,
            scheduler.scanning() if files else contextlib.nullcontext(),
            _progress(sum(file.size for file in files)) as advance,
        ):
            yield scan_one

    async def _stored(self, file: File) -> Index | None:
        data = await self._storage.recall(file, self._tag)
        if data:
            with logged_fallback("A cached index is unusable, so it is made again.", BadIndex):
                return await Index.load(data, self._record_format, file.size)
        try:
            index = await _load_sidecar(self._storage, file, self._record_format)
        except BadIndex as reason:
            self._refused.append(f"{file.name}{SIDECAR_SUFFIX} is ignored, because {reason}.")
            return None
        if index is not None and self._storage.shares_notes:
            await self._remember(file, index)
        return index

    async def _remember(self, file: File, index: Index) -> None:
        await self._storage.remember(file, self._tag, await to_thread.run_sync(index.to_bytes))

    def _warn(self, missing: Sequence[File]) -> None:
        parts = sorted(self._refused)[:1]
        if len(self._refused) > 1:
            parts.append(f"So are {len(self._refused) - 1} more.")
        remote = [file for file in missing if file.remote]
        if missing and self._storage.shares_notes:
            # The text names no shard, so that Python shows it once however many there are.
            parts = [
                "Shards that a manifest lists have no sidecar index that fits, so each is "
                "downloaded whole when it is first needed. Copy the sidecars with the shards."
            ]
        elif remote:
            size = sum(file.size for file in remote) / 1e6
            parts.append(
                f"{len(remote)} remote file(s), starting with {remote[0].name}, have no sidecar "
                f"index, so all their {size:,.1f} MB are downloaded before the first batch. "
                "Run `aioloader index` on them once, or pass stream=True to start at once."
            )
        elif parts:
            parts.append("Run `aioloader index` again to spare the scan.")
        if parts:
            warnings.warn(printable(" ".join(parts)), stacklevel=1)
