"""The files in a cache, and how they are written, read and checked. The functions block.

An entry of version 2 is its content, an XXH3 checksum of each 8 KiB page of the content, and a
trailer: the checksum of the entry's name, the content's length and the mark ``AIOLOAD2``.
Checksums and the length take 8 bytes each. Every read checks the pages that it touches.
Any other file, as one of version 1 that had no checksums, is deleted and made again.

Until an entry is written, a placeholder has its name: sparse zeros, which set room aside and are a
miss. Nothing is synced to the disk: the checksums find what a power cut has lost.
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Self

from xxhash import xxh3_64_digest

from aioloader._base.errors import StorageFailure
from aioloader._storage.errors import StorageError

logger = logging.getLogger("aioloader")

NAME = re.compile(r"[0-9a-f]{32}-[0-9a-z-]+")
"""Eviction deletes no file with another kind of name."""

_PAGE_BYTES = 8192
_CHECKSUM_BYTES = 8
_TRAILER = struct.Struct("<8sQ8s")
_MARK = b"AIOLOAD2"
_PAGES_AT_ONCE = 4096
"""The checksums of this many pages take one read, which is cheaper than one for each range."""


class DamagedEntry(Exception):
    """An entry's bytes are not those that were written. The message says where."""


def digest(*parts: str) -> str:
    """Return a name that tells these texts apart and reveals none of them."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def stored_size(size: int) -> int:
    """Return the size of the file that holds this much content."""
    return size + -(-size // _PAGE_BYTES) * _CHECKSUM_BYTES + _TRAILER.size


def _checksums(data: bytes | memoryview) -> bytes:
    if len(data) <= _PAGE_BYTES:
        return xxh3_64_digest(data) if data else b""
    view = memoryview(data)
    pages = range(0, len(view), _PAGE_BYTES)
    return b"".join([xxh3_64_digest(view[at : at + _PAGE_BYTES]) for at in pages])


def _name_checksum(path: str) -> bytes:
    return xxh3_64_digest(path.rpartition("/")[2].encode())


class EntryWriter:
    """Writes an entry's content into a file, in order, and then its checksums and trailer."""

    def __init__(self, fd: int) -> None:
        self.size = 0
        self._fd = fd
        self._checksums = bytearray()
        self._last_page = b""

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        _write_at(self._fd, view, self.size)
        self.size += len(view)
        if self._last_page:
            wanted = _PAGE_BYTES - len(self._last_page)
            self._last_page, view = self._last_page + view[:wanted], view[wanted:]
            if len(self._last_page) < _PAGE_BYTES:
                return
            self._checksums += _checksums(self._last_page)
        full = len(view) - len(view) % _PAGE_BYTES
        self._checksums += _checksums(view[:full])
        self._last_page = bytes(view[full:])

    def finish(self, path: str) -> None:
        """End the file as the entry for ``path``. It must have its ``stored_size``."""
        trailer = _TRAILER.pack(_name_checksum(path), self.size, _MARK)
        ending = self._checksums + _checksums(self._last_page) + trailer
        _write_at(self._fd, memoryview(ending), self.size)


class Entry:
    """An open entry. It stays readable if it is evicted, so readers need no lock."""

    __slots__ = ("fd", "size")

    def __init__(self, fd: int, size: int) -> None:
        self.fd, self.size = fd, size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.fd)

    def read(self, starts: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        """Return these ranges, which are in order of start, or raise ``DamagedEntry``."""
        # The table of checksums is read once for all the ranges, if they are not far apart.
        first_page, table = starts[0] // _PAGE_BYTES, b""
        pages_apart = starts[-1] // _PAGE_BYTES - first_page
        if len(starts) > 1 and pages_apart < _PAGES_AT_ONCE:
            table = self._stored_checksums(first_page, pages_apart + lengths[-1] // _PAGE_BYTES + 2)
        parts = []
        pages, low, high = b"", 0, 0  # The whole pages that were last read, and where they lie.
        for start, length in zip(starts, lengths, strict=True):
            end = start + length
            if end > high:
                low = start - start % _PAGE_BYTES
                high = min(end + -end % _PAGE_BYTES, self.size)
                pages = _read_at(self.fd, low, high - low)
                found = _checksums(pages)
                if not table.startswith(found, (low // _PAGE_BYTES - first_page) * _CHECKSUM_BYTES):
                    self._compare(found, low)  # The table may only be too short.
            parts.append(pages[start - low : end - low])
        return parts

    def check(self, content: memoryview) -> None:
        """Raise ``DamagedEntry`` unless this is the entry's content."""
        step = _PAGES_AT_ONCE * _PAGE_BYTES
        for start in range(0, self.size, step):
            self._compare(_checksums(content[start : start + step]), start)

    def _compare(self, found: bytes, start: int) -> None:
        if found != self._stored_checksums(start // _PAGE_BYTES, len(found) // _CHECKSUM_BYTES):
            raise DamagedEntry(f"a checksum fails at or after byte {start:,}")

    def _stored_checksums(self, first: int, count: int) -> bytes:
        return os.pread(self.fd, count * _CHECKSUM_BYTES, self.size + first * _CHECKSUM_BYTES)


def open_entry(path: str, *, use: bool = True) -> Entry | None:
    """Return an entry to close, or ``None`` for a miss: no file, a placeholder, or a damaged one.

    A damaged entry is deleted. With ``use``, a whole one counts as just used.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    entry = None
    try:
        entry = _parse(fd, path)
    except DamagedEntry as damage:
        discard(path, damage)
    finally:
        if entry is None:
            os.close(fd)
    if entry is not None and use:
        touch(fd)
    return entry


def _parse(fd: int, path: str) -> Entry | None:
    """Return the entry in a file, or ``None`` for a placeholder, or raise ``DamagedEntry``."""
    stored = os.lseek(fd, 0, os.SEEK_END)
    tail = os.pread(fd, _TRAILER.size, max(stored - _TRAILER.size, 0))
    if len(tail) == _TRAILER.size:
        name, size, mark = _TRAILER.unpack(tail)
        if mark == _MARK and stored == stored_size(size) and name == _name_checksum(path):
            return Entry(fd, size)
    if any(tail[-len(_MARK) :]):  # A placeholder ends in zeros.
        raise DamagedEntry("it is cut short, or does not end with this entry's checksums")
    return None


def touch(file: int | str) -> None:
    """Set a file's modification time, which orders eviction and shows that its writer runs."""
    now = time.time_ns()  # The kernel's own times are too coarse to order entries.
    with contextlib.suppress(OSError):  # It may be another user's, read-only or evicted.
        os.utime(file, ns=(now, now))


def _read_at(fd: int, start: int, length: int) -> bytes:
    data = os.pread(fd, length, start)
    while len(data) < length:  # One call returns 2 GiB at most.
        more = os.pread(fd, length - len(data), start + len(data))
        if not more:
            raise DamagedEntry("it was cut short")
        data += more
    return data


def _write_at(fd: int, view: memoryview, position: int) -> None:
    while view:
        written = os.pwrite(fd, view, position)
        view, position = view[written:], position + written


def disk_error(error: OSError, folder: str) -> OSError:
    """Return an error that blames the cache, and not the data."""
    if isinstance(error, StorageFailure):
        return error
    move = "it with Cache(path, max_bytes)"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        advice = f"is on a full disk. Free some space, lower max_bytes, or move {move}"
    elif error.errno == errno.EMFILE:
        advice = "cannot be opened. Raise `ulimit -n`, or lower the loader's concurrency"
    elif error.errno == errno.EACCES:
        advice = f"is closed to this user. Its owner can share it with `chmod -R`. Or move {move}"
    else:
        advice = f"cannot be used. Move {move}"
    message = f"{error.strerror}: the cache in {folder} {advice}."
    return StorageError(error.errno, message)


@contextlib.contextmanager
def disk_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(error, folder) from None


def is_whole(path: str) -> bool:
    """Return whether an entry is there and written. If so, it counts as just used."""
    entry = open_entry(path)
    if entry is None:
        return False
    os.close(entry.fd)
    return True


def read_entry(
    path: str, starts: Sequence[int] = (0,), lengths: Sequence[int] | None = None
) -> list[bytes] | None:
    """Return ranges that are in order of start, by default all the content, or ``None``."""
    try:  # A shuffled batch comes here dozens of times, and a context manager would show.
        entry = open_entry(path)
        if entry is None:
            return None
        try:
            return entry.read(starts, lengths or [entry.size])
        except DamagedEntry as damage:
            discard(path, damage, entry)
            return None
        finally:
            os.close(entry.fd)
    except OSError as error:
        raise disk_error(error, os.path.dirname(path)) from None


def discard(path: str, damage: DamagedEntry, entry: Entry | None = None) -> None:
    """Delete a damaged entry, unless another reader has replaced the one that is open here.

    The count of bytes in use is left too high, as after a crash, until the folder is next listed.
    """
    with contextlib.suppress(FileNotFoundError):
        if entry is None or os.path.samestat(os.fstat(entry.fd), os.stat(path)):
            os.unlink(path)
            logger.warning(
                "The cache entry %s is damaged: %s. It will be made again from its source.",
                path,
                damage,
            )
