"""The two kinds of cache: the user's ``Cache``, and the temporary one that stands in for it.

These classes say only where a cache is and how large it may be. ``entries`` has the format of its
files, ``index`` the eviction and the locks, and ``pins`` the steps by which an entry is filled.
The underscored methods are for the rest of the package, and are no part of the public class.
"""

import atexit
import contextlib
import functools
import numbers
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import TypeAlias

from aioloader._base.waiting import running_loop
from aioloader._storage.cache import entries, index, views
from aioloader._storage.errors import NoRoomError

FOLDER = "aioloader-v1"
"""The subfolder that holds the entries, apart from any files of the user's."""

DEFAULT_BYTES = 2 << 30
"""The size of a temporary cache, unless the disk is short or a window needs more."""

_LOOKS_PER_SHARE = 8
"""How often a cache looks at the others while it writes an equal share of their budget."""

_NAME = re.compile(r"aioloader-(?P<machine>[0-9a-f]{12})-(?P<owner>\d{1,9})-[0-9a-f]{16}")
_living: weakref.WeakValueDictionary[str, "TemporaryCache"] = weakref.WeakValueDictionary()


class Cache:
    """Downloaded and decompressed blocks, kept in ``path`` from one run to the next.

    It holds at most ``max_bytes``, and drops the least recently used blocks first. Any number
    of datasets and processes may share it, and any of them may be killed at any moment. It
    deletes no file but its own, and touches no disk until a block is needed. Only its owner can
    read a new cache, until they ``chmod`` its folder.
    """

    _lasts = True
    """Whether a later run can use what this one stores."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"A cache's path must be a folder's path, not {path!r}.")
        whole = isinstance(max_bytes, numbers.Real) and max_bytes % 1 == 0  # 50e9 is welcome.
        if isinstance(max_bytes, bool) or not whole:
            raise TypeError(f"max_bytes must be a whole number of bytes, not {max_bytes!r}.")
        if max_bytes <= 0:
            raise ValueError(f"max_bytes must be positive, not {max_bytes}.")
        if "://" in os.fspath(path):
            raise ValueError("A cache's path must be a local folder, not a URL.")
        path = os.path.expanduser(path)
        self.path = os.path.normpath(path) if os.path.isabs(path) else os.path.abspath(path)
        self.max_bytes = int(max_bytes)

    def __repr__(self) -> str:
        return f"Cache({self.path!r}, max_bytes={self.max_bytes})"

    def _settle(self) -> str:
        """Return the path, which from now on every copy of this object agrees on."""
        return self.path

    def _folder(self) -> str:
        return f"{self.path}/{FOLDER}"

    def _known_folder(self) -> str | None:
        """Return the folder if finding it takes no I/O."""
        return self._folder()

    def _limit(self, adding: int) -> int:
        """Return the most bytes that the cache may hold, as this many are added. It blocks."""
        return self.max_bytes

    def _require_window(self, needed_bytes: int, data: str) -> None:
        advice = "Raise it, or pass Shuffle.PARTIAL with a smaller shuffle_window."
        self._require(needed_bytes, f"the shuffle window of {data}", advice)

    def _require(self, needed_bytes: int, what: str, advice: str = "Raise it.") -> None:
        """Raise ``NoRoomError`` unless the cache can hold ``what``, which takes this many bytes."""
        if needed_bytes > self.max_bytes:
            raise NoRoomError(
                f"{what[:1].upper()}{what[1:]} does not fit the cache in {self.path}: max_bytes "
                f"is {self.max_bytes}, and at least {needed_bytes} bytes are needed. {advice}"
            )


CacheLike: TypeAlias = Cache | str | os.PathLike[str] | None
"""What a user may pass as a cache."""


def as_cache(cache: CacheLike) -> Cache:
    """Return the cache that a user's argument stands for.

    A folder is a cache that evicts nothing, and so is bounded only by its disk. ``None`` is a new
    temporary one.
    """
    if cache is None:
        return TemporaryCache()
    if isinstance(cache, Cache):
        return cache
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(
            f"cache must be a folder or an aioloader.Cache(path, max_bytes), not {cache!r}."
        )
    return Cache(cache, 1 << 62)


class TemporaryCache(Cache):
    """A folder that goes when its last user in the process that made this object does.

    A copy in a worker uses the same folder. On another machine, a process has one folder for all
    such copies. A folder's name says who owns it, so the next run can sweep up after a crash.

    A user's temporary caches on one machine, of any process, share half of the disk's free space.
    """

    _lasts = False

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.max_bytes = DEFAULT_BYTES
        self._needed = 0
        """The size that it keeps however short the disk is, since its loader needs that much."""
        self._budget = 0
        """The bytes that all of the user's temporary caches on this disk may take together."""
        self._share = 0
        """This cache's part of the budget."""
        self._until_next_look = 0
        """How many more bytes may be added before the share is worked out again."""
        self._maker = os.getpid()
        self._ready: str | None = None
        """The folder of entries, once this process has made sure of it."""
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<temporary cache of {self.max_bytes} bytes>"

    def __reduce__(self) -> tuple[object, ...]:
        return _rejoin, (self._settle(), self.max_bytes, self._needed)

    def _settle(self) -> str:
        """Name the folder. A worker may be the one to make it, but its owner removes it."""
        with self._lock:
            if not self.path:
                self.path = _new_path(_temporary_folder(), self._maker)
                self._adopt()
            return self.path

    def _adopt(self) -> None:
        """Be the one object for this folder in this process, and its remover if that owns it."""
        _living[self.path] = self
        if _owner_of(self.path) == os.getpid():
            weakref.finalize(self, _remove_off_the_loop, self.path).atexit = False
            _sweep_at_exit(os.path.dirname(self.path))

    def _folder(self) -> str:
        return self._ready or self._make_folder()

    def _make_folder(self) -> str:
        with self._lock:
            if self._ready is None:
                owner = _owner_of(self._settle())
                if owner is None or not index.is_alive(owner):
                    # Its owner is on another machine or dead, so nobody here would remove it.
                    self.path = _stand_in(os.getpid())._settle()
                with entries.disk_errors(self.path):
                    _sweep(os.path.dirname(self.path))
                    os.makedirs(self.path, mode=0o700, exist_ok=True)
                    taken = sum(map(_bytes_on_disk, _folders_in(os.path.dirname(self.path))))
                    self._budget = (_free_bytes(self.path) + taken) // 2
                self.max_bytes = max(self._needed, min(self.max_bytes, self._budget))
                self._ready = super()._folder()
            return self._ready

    def _known_folder(self) -> str | None:
        return self._ready

    def _limit(self, adding: int) -> int:
        self._until_next_look -= adding
        if self._until_next_look <= 0:
            with entries.disk_errors(self.path):
                self._look_at_the_others()
        return max(self._needed, min(self.max_bytes, self._share))

    def _look_at_the_others(self) -> None:
        """Work out this cache's share from what the machine's temporary caches now hold."""
        own_folder = self._folder()
        own, others = 0, []
        for folder in _folders_in(os.path.dirname(self.path)):
            used = index.index_of(folder).peek_at_count()
            if folder == own_folder:
                own = used or 0
            elif used is not None:
                others.append(used)
        # A cache shrinks to its share only when it is written to, so an idle one may have more.
        free = _free_bytes(self.path)
        self._share = min(fair_share(self._budget, others), own + free // 2)
        equal_share = min(self._budget, free) // (len(others) + 1)
        self._until_next_look = equal_share // _LOOKS_PER_SHARE

    def _require(self, needed_bytes: int, what: str, advice: str = "") -> None:
        """Grow to twice the size needed, to leave room for read-ahead. Nobody chose a limit."""
        self._needed = max(self._needed, 2 * needed_bytes)
        self.max_bytes = max(self.max_bytes, self._needed)


def fair_share(budget: int, others: Sequence[int]) -> int:
    """Return one cache's part of a budget: an equal one, plus what smaller caches leave."""
    sharing = len(others) + 1
    for used in sorted(others):
        if used >= budget // sharing:
            break
        budget, sharing = budget - used, sharing - 1
    return budget // sharing


def _folders_in(parent: str) -> list[str]:
    """Return the folders of entries of this machine's temporary caches."""
    with contextlib.suppress(OSError):
        return [f"{parent}/{name}/{FOLDER}" for name in os.listdir(parent) if _owner_of(name)]
    return []


def _bytes_on_disk(folder: str) -> int:
    total = 0
    with contextlib.suppress(OSError):  # It is not made yet, or is another user's.
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                total += 512 * os.lstat(f"{folder}/{name}").st_blocks
    return total


def _free_bytes(path: str) -> int:
    """Return the free space for a cache, whose own folder someone may have deleted."""
    return shutil.disk_usage(os.path.dirname(path)).free


def _new_path(parent: str, owner: int) -> str:
    return os.path.join(parent, f"aioloader-{index.this_machine()}-{owner}-{os.urandom(8).hex()}")


def _rejoin(path: str, max_bytes: int, needed: int) -> TemporaryCache:
    """Unpickle a temporary cache. Copies in one process are one object, with one finalizer."""
    cache = _living.get(path)
    if cache is None:
        cache = TemporaryCache(path)
        cache.max_bytes, cache._needed = max_bytes, needed
        cache._adopt()
    return cache


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # Nothing is writable, which plain local files never notice.
        return "/tmp"


@functools.cache
def _stand_in(pid: int) -> TemporaryCache:
    """Return the cache in which a process keeps the entries of folders that it cannot use."""
    return TemporaryCache()


def _owner_of(path: str) -> int | None:
    """Return the id of the process that owns a temporary folder, if it is on this machine."""
    match = _NAME.fullmatch(os.path.basename(path))
    return int(match["owner"]) if match and match["machine"] == index.this_machine() else None


def _remove_off_the_loop(path: str) -> None:
    """Delete a folder, on a thread if a loop is running here: gigabytes are slow to delete."""
    if running_loop() is None:
        _remove(path)
    else:
        threading.Thread(target=_remove, args=(path,), name="aioloader-sweep").start()


def _remove(path: str) -> None:
    if _owner_of(path) == os.getpid():  # A forked process inherits the finalizer.
        index.forget_index(os.path.join(path, FOLDER))
        views.release(path)
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: str, *, leaving: bool = False) -> None:
    """Remove the folders whose owners are dead, or about to be."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            owner, path = _owner_of(name), os.path.join(parent, name)
            if leaving and owner == os.getpid():
                # A loader that was never closed is still downloading, in another process too.
                index.index_of(os.path.join(path, FOLDER)).retire()
                with contextlib.suppress(OSError):
                    out_of_reach = _new_path(parent, owner)
                    os.rename(path, out_of_reach)
                    path = out_of_reach
            elif not owner or index.is_alive(owner):
                continue
            shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _sweep_at_exit(parent: str) -> None:
    atexit.register(_sweep, parent, leaving=True)


def _renew_locks() -> None:
    """Free the locks in a forked child, which lacks the threads that may have held them."""
    for cache in _living.values():
        cache._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
