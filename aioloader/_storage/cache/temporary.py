"""The cache that is used when none is given, and that leaves nothing behind."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence

from aioloader._base.waiting import running_loop
from aioloader._storage.cache import entries, owners, views
from aioloader._storage.cache.api import FOLDER, Cache
from aioloader._storage.cache.index import forget_index, index_of

DEFAULT_BYTES = 2 << 30

_LOOKS_PER_SHARE = 8
"""How often a cache looks at the others while it writes an equal share of their budget."""

_NAME = re.compile(r"aioloader-(?P<machine>[0-9a-f]{12})-(?P<owner>\d{1,9})-[0-9a-f]{16}")
_living: weakref.WeakValueDictionary[str, "TemporaryCache"] = weakref.WeakValueDictionary()


class TemporaryCache(Cache):
    """A folder that goes when its last user in the process that made this object does.

    A copy in a worker uses the same folder. On another machine, a process has one folder for all
    such copies. A folder's name says who owns it, so the next run can sweep up after a crash.

    A user's temporary caches on one machine, of any process, share half of the disk's free space.
    """

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.max_bytes = DEFAULT_BYTES
        self._needed = self._budget = self._share = self._until_next_look = 0
        self._maker = os.getpid()
        self._ready: str | None = None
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
                if owner is None or not owners.is_alive(owner):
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
        own_folder, own, others = self._folder(), 0, []
        for folder in _folders_in(os.path.dirname(self.path)):
            used = index_of(folder).peek_at_count()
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
    return os.path.join(parent, f"aioloader-{owners.this_machine()}-{owner}-{os.urandom(8).hex()}")


def _rejoin(path: str, max_bytes: int, needed: int) -> TemporaryCache:
    if (cache := _living.get(path)) is None:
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
    return TemporaryCache()


def _owner_of(path: str) -> int | None:
    match = _NAME.fullmatch(os.path.basename(path))
    return int(match["owner"]) if match and match["machine"] == owners.this_machine() else None


def _remove_off_the_loop(path: str) -> None:
    """Delete a folder, on a thread if a loop is running here: gigabytes are slow to delete."""
    if running_loop() is None:
        _remove(path)
    else:
        threading.Thread(target=_remove, args=(path,), name="aioloader-sweep").start()


def _remove(path: str) -> None:
    if _owner_of(path) == os.getpid():  # A forked process inherits the finalizer.
        forget_index(os.path.join(path, FOLDER))
        views.release(path)
        shutil.rmtree(path, ignore_errors=True)


def _sweep(parent: str, *, leaving: bool = False) -> None:
    """Remove the folders whose owners are dead, or about to be."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            owner, path = _owner_of(name), os.path.join(parent, name)
            if leaving and owner == os.getpid():
                # A loader that was never closed is still downloading, in another process too.
                index_of(os.path.join(path, FOLDER)).retire()
                with contextlib.suppress(OSError):
                    os.rename(path, out_of_reach := _new_path(parent, owner))
                    path = out_of_reach
            elif not owner or owners.is_alive(owner):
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
