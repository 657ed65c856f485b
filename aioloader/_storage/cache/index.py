"""How the processes that share a cache folder agree on its room, its pins and who fills what.

They agree through record locks on one file, the ledger, which the kernel drops when a process
dies. The first byte guards the making, resizing and eviction of entries. Each entry has two more:
one shared while it is pinned, and one owned while it is being filled.

The file's content is the number of bytes in use, and a checksum of that. It only saves listing the
folder: a crash leaves it too high, machines that do not see each other's locks lose some of each
other's changes, and the next listing puts it right. No entry's content depends on it or on a lock.
"""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import re
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_digest

from aioloader._storage.cache import entries
from aioloader._storage.errors import StorageError

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger("aioloader")

STALL_SECONDS = 5.0
"""How long another process may hold a lock with no sign of life, before it counts as stopped."""

_ABANDONED_SECONDS = 60.0
"""How long a draft is kept with no sign of life, if its writer is not known to be dead."""
_LISTINGS_PER_TURNOVER = 8
"""How often a process lists the folder while it writes as much as the cache holds."""
_MOST_DELETIONS = 5
"""How often the folder is made for one file, while someone is deleting it."""
_PAGE_BYTES = 4096
_DRAFT = re.compile(r".*-draft-(?P<machine>[0-9a-f]{12})-(?P<writer>\d{1,9})-[0-9a-f]{8}")

_listed_folders: set[str] = set()
"""A forked worker inherits this, and so does not list a large folder again in each pass."""


def footprint(size: int) -> int:
    """Return what a file of this size counts for, which is whole pages of the disk."""
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def draft_name(name: str) -> str:
    """Return a new name for a file in which this process writes an entry."""
    return f"{name}-draft-{this_machine()}-{os.getpid()}-{os.urandom(4).hex()}"


class CacheIndex:
    """This process's part in one folder. Its descriptor is open only while it is in use.

    Record locks belong to a process, so there is one index for each folder, and it counts its
    threads' pins itself. Only ``exclusive`` waits for a lock, and the methods that change the
    folder or the count must be called inside it.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.makes_folder = True
        """Whether the folder is made when it is absent."""
        self.guard = threading.RLock()
        """For the fields below. It is never held for long, so a loop may take it."""
        self.placed: set[str] = set()
        """The pinned entries that exist, at least as placeholders."""
        self.whole: set[str] = set()
        """The pinned entries that are known to be written."""
        self._pins: dict[str, int] = {}
        """How many of this process's users have pinned each entry."""
        self._claims: set[str] = set()
        self._fd = -1
        self._users = 0
        self._turn = threading.Lock()
        """Keeps this process's other threads out, which its record lock does not."""
        self._oldest: deque[tuple[int, str]] = deque()
        """The times and names that the last listing found, in the order of eviction."""
        self._added_since_listing = 0
        self._read_only = False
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
                if self._fd < 0 or not os.fstat(self._fd).st_nlink:
                    self._open_ledger()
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

    def doubt(self) -> None:
        """Forget which pinned entries exist, so that the next hold of each looks on the disk."""
        with self.guard:
            self.placed.clear()
            self.whole.clear()

    def claim(self, name: str) -> bool:
        """Become the only one who fills this pinned entry, unless another is."""
        self._check_writable()
        with self.guard:
            if name in self._claims or not self._try_lock(_offset(name) + 1, fcntl.LOCK_EX):
                return False
            self._claims.add(name)
            return True

    def unclaim(self, name: str) -> None:
        with self.guard:
            self._claims.remove(name)
            self._try_lock(_offset(name) + 1, fcntl.LOCK_UN)

    def is_claimed(self, name: str) -> bool:
        with self.guard:
            if not self.claim(name):
                return True
            self.unclaim(name)
            return False

    def make_room(self, needed: int, limit: int) -> bool:
        """Evict the least recently used entries until ``needed`` more bytes fit, if they can."""
        is_due = self._added_since_listing > limit // _LISTINGS_PER_TURNOVER
        fresh = is_due or self.folder not in _listed_folders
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
        """Add to the count of bytes in use. A negative size gives room back."""
        self._set_used(max(0, self._used() + size))
        self._added_since_listing += max(size, 0)

    def create(self, name: str) -> int:
        """Return a descriptor of a new, empty file, or raise ``FileExistsError``."""
        return self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def reserve(self, name: str, stored: int) -> None:
        """Make a placeholder of this size, unless a file has its name."""
        try:
            fd = self.create(name)
        except FileExistsError:
            return
        try:
            if stored:
                self.charge(footprint(stored))  # First, so that a crash leaves the count too high.
                os.ftruncate(fd, stored)
        finally:
            os.close(fd)

    def remove(self, name: str) -> None:
        """Delete a file if it is there, and give its room back."""
        with contextlib.suppress(FileNotFoundError):
            size = os.lstat(self.path(name)).st_size
            os.unlink(self.path(name))
            if size:
                self.charge(-footprint(size))

    def peek_at_count(self) -> int | None:
        """Return the bytes in use if they are on record. It takes no turn, and makes no file."""
        # Closing any descriptor of a file drops all of this process's locks on it.
        with self.guard, contextlib.suppress(OSError):
            if self._fd >= 0:
                return _count_in(self._fd)
            with open(self.path("ledger"), "rb", buffering=0) as ledger:
                return _count_in(ledger.fileno())
        return None

    def _open(self, name: str, flags: int) -> int:
        """Open a file, making the folder if it is new or someone has deleted it."""
        for _ in range(_MOST_DELETIONS if self.makes_folder else 0):
            with contextlib.suppress(FileNotFoundError):
                return os.open(self.path(name), flags, 0o666)
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                make_folder(self.folder)
        return os.open(self.path(name), flags, 0o666)

    def _open_ledger(self) -> None:
        """Open the file of locks. If the last one was deleted, move this process's locks to it."""
        try:
            fd, read_only = self._open("ledger", os.O_RDWR | os.O_CREAT), False
        except OSError as error:
            is_refused = error.errno in (errno.EACCES, errno.EROFS)
            if not is_refused or not os.path.exists(self.path("ledger")):
                raise
            fd, read_only = os.open(self.path("ledger"), os.O_RDONLY), True
        with self.guard:
            if self._fd >= 0:
                os.close(self._fd)
            self._fd, self._read_only = fd, read_only
            self.doubt()
            for name in self._pins:
                self._try_lock(_offset(name), fcntl.LOCK_SH)
            for name in self._claims:
                self._try_lock(_offset(name) + 1, fcntl.LOCK_EX)
        if not read_only and not os.fstat(fd).st_size:
            with contextlib.suppress(FileNotFoundError):
                share_like_folder(fd, self.folder)

    def _check_writable(self) -> None:
        if self._read_only:
            raise PermissionError(errno.EACCES, "An entry is missing, and cannot be written")

    def _lock_folder(self) -> None:
        """Take the folder's lock, or go on without it if a stopped process has it.

        The lock keeps the count of bytes exact and pins safe, and does no more.
        """
        deadline, pause = time.monotonic() + STALL_SECONDS, 0.0001
        while not self._try_lock(0, fcntl.LOCK_SH if self._read_only else fcntl.LOCK_EX):
            if self._lock_is_stuck:
                return
            if time.monotonic() > deadline:
                self._lock_is_stuck = True
                logger.warning(
                    "A stopped process has locked the cache in %s for %.0f s. This process goes "
                    "on without the lock, so the cache may briefly exceed max_bytes.",
                    self.folder,
                    STALL_SECONDS,
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.005)
        self._lock_is_stuck = False

    def _used(self) -> int:
        used = _count_in(self._fd)
        return self._list() if used is None else used

    def _set_used(self, size: int) -> None:
        self._check_writable()
        count = size.to_bytes(8, "little")
        os.pwrite(self._fd, count + xxh3_64_digest(count), 0)

    def _list(self) -> int:
        """Count the bytes in use, order the entries by age, and delete abandoned drafts."""
        used, ages, names = 0, [], []
        with contextlib.suppress(FileNotFoundError):
            names = os.listdir(self.folder)
        for name in filter(entries.NAME.fullmatch, names):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(self.path(name))
                draft = _DRAFT.fullmatch(name) if "-draft-" in name else None
                if draft is None:
                    ages.append((status.st_mtime_ns, name))
                elif _is_abandoned(draft, status):
                    os.unlink(self.path(name))
                    continue
                used += footprint(status.st_size)
        self._set_used(used)
        self._oldest, self._added_since_listing = deque(sorted(ages)), 0
        _listed_folders.add(self.folder)
        return used

    def _evict(self, listed_time: int, name: str) -> None:
        """Delete an entry, unless some process has pinned it or has used it since the listing."""
        with self.guard:
            if name in self._pins or not self._try_lock(_offset(name), fcntl.LOCK_EX):
                return
            self._try_lock(_offset(name), fcntl.LOCK_UN)
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(self.path(name)).st_mtime_ns == listed_time:
                self.remove(name)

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


def _count_in(ledger: int) -> int | None:
    """Return the bytes in use, or ``None`` if the ledger is new, damaged or unchecked."""
    content = os.pread(ledger, 16, 0)
    count, checksum = content[:8], content[8:]
    return int.from_bytes(count, "little") if checksum == xxh3_64_digest(count) else None


def _is_abandoned(draft: re.Match[str], status: os.stat_result) -> bool:
    if draft["machine"] == this_machine() and not is_alive(int(draft["writer"])):
        return True
    return time.time() - status.st_mtime > _ABANDONED_SECONDS


def _offset(name: str) -> int:
    """Return the ledger's byte whose lock is an entry's pin. The next byte's is its claim."""
    hashed = hashlib.blake2b(name.encode(), digest_size=7).digest()
    return 2 + 2 * int.from_bytes(hashed, "little")


_indexes: dict[tuple[int, str], CacheIndex] = {}


def known_index(folder: str) -> CacheIndex | None:
    """Return the folder's index if finding it takes no I/O."""
    return _indexes.get((os.getpid(), folder))  # A forked process inherits no lock.


def index_of(folder: str) -> CacheIndex:
    """Return this process's one index of a folder, under whichever path that is reached."""
    index = known_index(folder)
    if index is None:
        real = os.path.realpath(folder)
        index = _indexes.setdefault((os.getpid(), real), CacheIndex(real))
        _indexes[os.getpid(), folder] = index
    return index


def doubt_pinned_entries() -> None:
    """Have the next holds look on the disk again, after a pinned entry was found to be lost."""
    for (pid, _), index in _indexes.copy().items():
        if pid == os.getpid():
            index.doubt()


def forget_index(folder: str) -> None:
    index = _indexes.pop((os.getpid(), folder), None)
    if index is not None:
        _indexes.pop((os.getpid(), index.folder), None)
        _listed_folders.discard(index.folder)


def make_folder(folder: str) -> None:
    """Make the folder of entries and, if need be, the cache's own folder that it is in.

    A new cache's own folder is closed to other users, and what is in it follows the umask, so
    one ``chmod`` shares it. A folder that was there already keeps its mode, and if others can
    enter that, the folder of entries is the one to keep them out.
    """
    outer = os.path.dirname(folder)
    os.makedirs(outer, mode=0o700, exist_ok=True)
    outer_mode = os.stat(outer).st_mode
    with contextlib.suppress(FileExistsError):
        if not outer_mode & (stat.S_IXGRP | stat.S_IXOTH):
            os.mkdir(folder)
            return
        os.mkdir(folder, 0o700)
        invited = _invited(outer_mode)
        if invited:
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                os.chmod(folder, 0o700 | invited | (outer_mode & stat.S_ISGID))


def _invited(outer_mode: int) -> int:
    """Return the permissions for those with whom a folder was shared on purpose.

    A group's right to write may be only the work of a umask, so it takes the setgid bit too.
    Without that, the new folder would also belong to its maker's group, which may be another.
    Everyone can write in a folder like ``/tmp``, whose sticky bit says that they are strangers.
    """
    if outer_mode & stat.S_ISVTX:
        return 0
    if outer_mode & stat.S_IWOTH:
        return stat.S_IRWXG | stat.S_IRWXO
    return stat.S_IRWXG if outer_mode & stat.S_IWGRP and outer_mode & stat.S_ISGID else 0


def share_like_folder(fd: int, folder: str) -> None:
    """Let whoever may write in a folder write this file of it too, whatever the umask."""
    writers = os.stat(folder).st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    mode = stat.S_IMODE(os.fstat(fd).st_mode)
    if writers & ~mode:
        with contextlib.suppress(PermissionError):  # It is another user's file.
            readers = writers << 1  # Each read bit is the one above its write bit.
            os.fchmod(fd, mode | writers | readers)


@functools.cache
def this_machine() -> str:
    """Return a name for this host and PID namespace, within which a process id is unambiguous."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
    return entries.digest(os.uname().nodename, namespace)[:12]


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # It is another user's.
        pass
    return True
