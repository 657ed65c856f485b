"""How the processes that share a cache folder agree on its room, its pins and who fills what.

They agree through record locks on one file, which the kernel drops when a process dies. The
first byte guards the making, resizing and eviction of entries. Each entry has two more: one
shared while it is pinned, and one owned while it is being filled. The file's content is the number
of bytes in use, which a crash can only leave too high; listing the folder puts it right.
"""

import contextlib
import hashlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

from aioloader._storage.cache import entries
from aioloader._storage.errors import StorageError

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger("aioloader")

STALL_SECONDS = 5.0
"""How long another process may hold a lock with no sign of life, before it counts as stopped."""

_PAGE_BYTES = 4096


def footprint(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class CacheIndex:
    """This process's part in one folder. Its descriptor is open only while it is in use.

    Record locks belong to a process, so there is one index for each folder, and it counts its
    threads' pins itself. Only ``exclusive`` waits for a lock.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.guard = threading.RLock()
        """For the fields below. It is never held for long, so a loop may take it."""
        self.placed: set[str] = set()
        """The pinned entries that exist, at least as partial files."""
        self.whole: set[str] = set()
        self._pins: dict[str, int] = {}
        self._claims: set[str] = set()
        self._fd = -1
        self._users = 0
        self._turn = threading.Lock()
        self._oldest: deque[tuple[int, str]] = deque()
        self._listed = False
        self._retired = False
        self._lock_is_stuck = False

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep every other thread and process from changing the folder."""
        with self._turn, entries.disk_errors(self.folder):
            if self._retired:
                raise StorageError(f"Python is exiting, and has removed {self.folder}.")
            with self.guard:
                self._users += 1
            try:
                if self._fd < 0:
                    os.makedirs(self.folder, exist_ok=True)
                    self._fd = os.open(self.path("ledger"), os.O_RDWR | os.O_CREAT, 0o666)
                self._lock_folder()
                try:
                    yield
                finally:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, 0)
            finally:
                with self.guard:
                    self._users -= 1
                    self._close_if_idle()

    def retire(self) -> None:
        """Keep this process's threads from making any more files, so that the folder can go."""
        with self._turn:
            self._retired = True

    def pin(self, names: Iterable[str]) -> None:
        """Keep these from eviction. For a name that is not yet pinned, be ``exclusive``."""
        with self.guard:
            for name in names:
                count = self._pins.get(name, 0)
                if not count:
                    self._try_lock(_offset(name), fcntl.LOCK_SH)
                self._pins[name] = count + 1

    def unpin(self, names: Iterable[str]) -> None:
        with self.guard:
            for name in names:
                self._pins[name] -= 1
                if not self._pins[name]:
                    del self._pins[name]
                    self.placed.discard(name)
                    self.whole.discard(name)
                    self._try_lock(_offset(name), fcntl.LOCK_UN)
            self._close_if_idle()

    def claim(self, name: str) -> bool:
        """Become the only one who fills this pinned entry, unless another is."""
        with self.guard:
            if name in self._claims or not self._try_lock(_offset(name) + 1, fcntl.LOCK_EX):
                return False
            self._claims.add(name)
            return True

    def unclaim(self, name: str) -> None:
        with self.guard:
            self._claims.remove(name)
            self._try_lock(_offset(name) + 1, fcntl.LOCK_UN)

    def make_room(self, needed: int, limit: int) -> bool:
        """Evict the least recently used entries until ``needed`` more bytes fit, if they can.

        Like ``charge``, it must be called inside ``exclusive``.
        """
        fresh = not self._listed
        if fresh:
            self._list()
        while not self.has_room(needed, limit):
            if self._oldest:
                self._evict(*self._oldest.popleft())
            elif fresh:
                return False
            else:
                self._list()
                fresh = True
        return True

    def has_room(self, needed: int, limit: int) -> bool:
        return self._used() + needed <= limit

    def charge(self, size: int) -> None:
        self._set_used(max(0, self._used() + size))

    def _lock_folder(self) -> None:
        """Take the folder's lock, or go on without it if a stopped process has it.

        The lock keeps the count of bytes exact and pins safe. No entry's content depends on it.
        """
        deadline, pause = time.monotonic() + STALL_SECONDS, 0.0001
        while not self._try_lock(0, fcntl.LOCK_EX):
            if self._lock_is_stuck:
                return
            if time.monotonic() > deadline:
                self._lock_is_stuck = True
                logger.warning(
                    "A stopped process has locked the cache in %s for %.0f s. This process goes "
                    "on without the lock, so the cache may briefly exceed max_bytes.",
                    *(self.folder, STALL_SECONDS),
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.005)
        self._lock_is_stuck = False

    def _used(self) -> int:
        return int.from_bytes(os.pread(self._fd, 8, 0), "little")

    def _set_used(self, size: int) -> None:
        os.pwrite(self._fd, size.to_bytes(8, "little"), 0)

    def _list(self) -> None:
        used, ages = 0, []
        for name in filter(entries.NAME.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.path(name))
                used += footprint(status.st_size)
                ages.append((status.st_mtime_ns, name))
        self._set_used(used)
        self._oldest, self._listed = deque(sorted(ages)), True

    def _evict(self, listed_time: int, name: str) -> None:
        with self.guard:
            if name in self._pins or not self._try_lock(_offset(name), fcntl.LOCK_EX):
                return
            self._try_lock(_offset(name), fcntl.LOCK_UN)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(self.path(name))
            if status.st_mtime_ns == listed_time:  # Else it has been used since.
                os.unlink(self.path(name))
                self.charge(-footprint(status.st_size))

    def _try_lock(self, offset: int, kind: int) -> bool:
        flags = kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB
        try:
            fcntl.lockf(self._fd, flags, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _close_if_idle(self) -> None:
        if self._fd >= 0 and not self._pins and not self._users:
            fd, self._fd = self._fd, -1
            os.close(fd)


def _offset(name: str) -> int:
    hashed = hashlib.blake2b(name.encode(), digest_size=7).digest()
    return 2 + 2 * int.from_bytes(hashed, "little")


_indexes: dict[tuple[int, str], CacheIndex] = {}


def known_index(folder: str) -> CacheIndex | None:
    """Return the folder's index if finding it takes no I/O."""
    return _indexes.get((os.getpid(), folder))  # A forked process inherits no lock.


def index_of(folder: str) -> CacheIndex:
    if (index := known_index(folder)) is None:
        real = os.path.realpath(folder)
        index = _indexes.setdefault((os.getpid(), real), CacheIndex(real))
        _indexes[os.getpid(), folder] = index
    return index


def forget_index(folder: str) -> None:
    if (index := _indexes.pop((os.getpid(), folder), None)) is not None:
        _indexes.pop((os.getpid(), index.folder), None)
