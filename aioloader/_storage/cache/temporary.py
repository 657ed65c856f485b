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

from aioloader._base.caller import running_loop
from aioloader._storage.cache import entries, views
from aioloader._storage.cache.api import FOLDER, Cache
from aioloader._storage.cache.index import forget_index, index_of

DEFAULT_BYTES = 2 << 30

_NAME = re.compile(r"aioloader-(?P<machine>[0-9a-f]{12})-(?P<owner>\d{1,9})-[0-9a-f]{16}")
_living: weakref.WeakValueDictionary[str, "TemporaryCache"] = weakref.WeakValueDictionary()


class TemporaryCache(Cache):
    """A folder that goes when its last user in the process that made this object does.

    A copy in a worker uses the same folder. On another machine, a process has one folder for all
    such copies. A folder's name says who owns it, so the next run can sweep up after a crash.
    """

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.max_bytes = DEFAULT_BYTES
        self._needed = 0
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
                name = f"aioloader-{_machine()}-{self._maker}-{os.urandom(8).hex()}"
                self.path = os.path.join(_temporary_folder(), name)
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
                if owner is None or not _is_alive(owner):
                    self.path = _stand_in(os.getpid())._settle()
                with entries.disk_errors(self.path):
                    _sweep(os.path.dirname(self.path))
                    os.makedirs(self.path, mode=0o700, exist_ok=True)
                    spare = shutil.disk_usage(self.path).free // 2
                self.max_bytes = max(self._needed, min(self.max_bytes, spare))
                self._ready = super()._folder()
            return self._ready

    def _known_folder(self) -> str | None:
        return self._ready

    def _require(self, needed_bytes: int, what: str) -> None:
        """Grow to twice the size needed, to leave room for read-ahead. Nobody chose a limit."""
        self._needed = max(self._needed, 2 * needed_bytes)
        self.max_bytes = max(self.max_bytes, self._needed)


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


@functools.cache
def _machine() -> str:
    """Name the place in which a process id means what it does here."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
    return entries.digest(os.uname().nodename, namespace)[:12]


def _owner_of(path: str) -> int | None:
    match = _NAME.fullmatch(os.path.basename(path))
    return int(match["owner"]) if match and match["machine"] == _machine() else None


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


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
                # A loader that was never closed is still downloading.
                index_of(os.path.join(path, FOLDER)).retire()
            elif not owner or _is_alive(owner):
                continue
            shutil.rmtree(path, ignore_errors=True)


@functools.cache
def _sweep_at_exit(parent: str) -> None:
    atexit.register(_sweep, parent, leaving=True)
