"""The files in a cache. An entry is its bytes, then their length and a mark of the format.

It starts as a draft: a sparse file of zeros, which sets room aside. The trailer is written last,
so what a killed process leaves is still a draft, and a miss. Nothing is synced to the disk.
"""

import contextlib
import errno
import hashlib
import os
import re
import struct
import time
from collections.abc import Iterator

from aioloader._base.errors import StorageFailure
from aioloader._storage.errors import StorageError

NAME = re.compile(r"[0-9a-f]{32}-[0-9a-z-]+")
"""Eviction deletes no file with another kind of name."""

_TRAILER = struct.Struct("<Q8s")
_MARK = b"AIOLOAD1"
OVERHEAD = _TRAILER.size


def digest(*parts: str) -> str:
    """Return a name that tells these texts apart and reveals none of them."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def trailer(size: int) -> bytes:
    return _TRAILER.pack(size, _MARK)


def open_entry(path: str) -> tuple[int, int] | None:
    """Return a descriptor to close and the size of the content, or ``None`` for a miss.

    The entry counts as just used. The descriptor stays good if it is evicted, so readers
    need no lock.
    """
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        size = os.lseek(fd, 0, os.SEEK_END) - OVERHEAD
        if size >= 0 and os.pread(fd, OVERHEAD, size) == trailer(size):
            now = time.time_ns()  # The kernel's own stamps are too coarse to order entries.
            with contextlib.suppress(OSError):  # It may be another user's, or read-only.
                os.utime(fd, ns=(now, now))
            return fd, size
    except BaseException:
        os.close(fd)
        raise
    os.close(fd)
    return None


def is_whole(path: str) -> bool:
    if (entry := open_entry(path)) is not None:
        os.close(entry[0])
    return entry is not None


def read_entry(path: str) -> bytes | None:
    if (entry := open_entry(path)) is None:
        return None
    fd, size = entry
    with open(fd, "rb") as file:
        file.seek(0)
        return file.read(size)


def write_at(fd: int, data: bytes | memoryview, position: int) -> None:
    view = memoryview(data)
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
