"""One user's pins in a cache, and the steps by which it fills an entry."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Literal, Self

from aioloader._storage.cache import entries, index, reading
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.index import CacheIndex, footprint, index_of, known_index


class ThreadCancelled(Exception):
    """Stops a thread whose task was cancelled, and so no longer waits for it."""


class PinSet:
    """Entries that stay in the cache until ``close``.

    ``share``, ``unclaim``, ``close`` and the queries never block, so a cancelled task can always
    let go, even while a thread is still working for it. The other methods touch the disk.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._index: CacheIndex | None = None
        self._names: set[str] = set()
        self._claims: set[str] = set()
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._names)

    @property
    def index(self) -> CacheIndex:
        if self._index is None:
            self._index = index_of(self._cache._folder())
        return self._index

    def missing(self) -> set[str]:
        """Return the pinned entries that are not known to be whole."""
        return self._names - self.index.whole if self._names else set()

    def share(self, names: Mapping[str, int]) -> bool:
        """Pin all of these if this process has already pinned each, which takes no I/O."""
        folder = self._cache._known_folder()
        if (known := known_index(folder) if folder else None) is None:
            return False
        self._index = known
        with self._lock, known.guard:
            if not known.placed.issuperset(names):
                return False
            self._pin(set(names))
            return True

    def admit(
        self, sizes: Mapping[str, int], short: Literal["none", "some", "overdraw"] = "none"
    ) -> bool:
        """Pin these entries, setting room aside for the absent ones. Return whether all are in.

        ``short`` says what to take when they do not all fit.
        """
        limit = self._cache.max_bytes
        with self.index.exclusive():
            self._pin(set(sizes))
            absent = {name: size for name, size in sizes.items() if not self._exists(name)}
            costs = {name: footprint(entries.stored_size(size)) for name, size in absent.items()}
            needed = sum(costs.values())
            hopeless = needed > limit and short == "none"
            fits = not needed or (not hopeless and self.index.make_room(needed, limit))
            if not fits and short == "none":
                self._unpin(set(sizes))
                return False
            for name, size in absent.items():
                if fits or short == "overdraw" or self.index.has_room(costs[name], limit):
                    self._create(name, size)
                else:
                    self._unpin({name})
            with self._lock, self.index.guard:
                self.index.placed |= self._names
            return len(self._names) >= len(sizes)

    def claim(self, name: str) -> Literal["whole", "mine", "busy"]:
        """Say whether a pinned entry is there, is now this set's to fill, or is another's."""
        with entries.disk_errors(self.index.folder):
            with self._lock:
                self.check_open()
                if mine := self.index.claim(name):
                    self._claims.add(name)
            if self._is_whole(name):
                self.unclaim(name)
                return "whole"
            if mine:
                entries.touch(self.index.path(name))
        return "mine" if mine else "busy"

    def is_stalled(self, name: str) -> bool:
        """Return whether the process that has claimed an entry has long stopped writing it."""
        with entries.disk_errors(self.index.folder):
            try:
                return time.time() - os.stat(self.index.path(name)).st_mtime > index.STALL_SECONDS
            except FileNotFoundError:  # An empty partial file starts the clock.
                self._recreate(name)
                return False

    def has_claim(self, name: str) -> bool:
        return name in self._claims

    def unclaim(self, name: str) -> None:
        with self._lock:
            if name in self._claims:
                self._claims.remove(name)
                self.index.unclaim(name)

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Fill a pinned entry."""
        with self.open_partial(name) as fd, entries.disk_errors(self.index.folder):
            self._fit(fd, len(data))
            writer = entries.EntryWriter(fd)
            writer.write(data)
            self.commit(name, fd, writer)

    @contextlib.contextmanager
    def open_partial(self, name: str) -> Iterator[int]:
        """Lend a descriptor of a pinned entry's partial file, for writing."""
        self.check_open()
        with entries.disk_errors(self.index.folder):
            try:
                fd = os.open(self.index.path(name), os.O_WRONLY)
            except FileNotFoundError:  # It was damaged, or someone has emptied the folder.
                self._recreate(name)
                fd = os.open(self.index.path(name), os.O_WRONLY)
        try:
            yield fd
        finally:
            os.close(fd)

    def resize(self, fd: int, size: int) -> None:
        """Change the room of a partial file. If pins leave none, the cache is overdrawn."""
        with self.index.exclusive():
            self.check_open()
            os.makedirs(self.index.folder, exist_ok=True)
            self._resize(fd, size, evict=True)

    def commit(
        self, name: str, fd: int, writer: entries.EntryWriter, *, rename_to: str | None = None
    ) -> None:
        """Make a partial file whole, and give back the room that it did not use."""
        path = self.index.path(rename_to or name)
        with entries.disk_errors(self.index.folder):
            self._fit(fd, writer.size)
            if rename_to not in (None, name):  # First, or its trailer would not fit its name.
                with contextlib.suppress(FileNotFoundError):
                    os.rename(self.index.path(name), path)
            writer.finish(path)
        self.filled(rename_to or name)
        self.unclaim(name)

    def filled(self, name: str) -> None:
        """Take note that a partial file has been made whole."""
        self._note(name, whole=True)
        self.unclaim(name)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for name in list(self._claims):
                self.unclaim(name)
            self._unpin(self._names)

    def check_open(self) -> None:
        if self._closed:
            raise ThreadCancelled

    def _pin(self, names: set[str]) -> None:
        with self._lock:
            self.check_open()
            self.index.pin(names - self._names)
            self._names |= names

    def _unpin(self, names: set[str]) -> None:
        with self._lock:
            if held := names & self._names:
                self._names = self._names - held
                self.index.unpin(held)

    def _exists(self, name: str) -> bool:
        if name in self.index.placed:
            return True
        path = self.index.path(name)
        # Looking at a damaged entry deletes it.
        return os.access(path, os.F_OK) and (self._is_whole(name) or os.access(path, os.F_OK))

    def _is_whole(self, name: str) -> bool:
        whole = reading.is_whole(self.index.path(name))
        self._note(name, whole=whole)
        return whole

    def _note(self, name: str, *, whole: bool) -> None:
        with self._lock:
            if name in self._names:
                (self.index.whole.add if whole else self.index.whole.discard)(name)

    def _fit(self, fd: int, size: int) -> None:
        if os.fstat(fd).st_size != entries.stored_size(size):
            self.resize(fd, size)

    def _recreate(self, name: str) -> None:
        with self.index.exclusive():
            self.check_open()
            os.makedirs(self.index.folder, exist_ok=True)
            if not os.access(self.index.path(name), os.F_OK):
                self._create(name, 0)

    def _create(self, name: str, size: int) -> None:
        fd = os.open(self.index.path(name), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            self._resize(fd, size)
        finally:
            os.close(fd)

    def _resize(self, fd: int, size: int, *, evict: bool = False) -> None:
        status, stored = os.fstat(fd), entries.stored_size(size)
        change = footprint(stored) - footprint(status.st_size) if status.st_nlink else 0
        if evict and change > 0:
            self.index.make_room(change, self._cache.max_bytes)
        # In this order, a crash leaves the count too high and never too low.
        if change > 0:
            self.index.charge(change)
        if stored < status.st_size:  # A partial file must end in zeros, whatever it held before.
            os.pwrite(fd, bytes(stored - size), size)
        os.ftruncate(fd, stored)
        if change < 0:
            self.index.charge(change)
