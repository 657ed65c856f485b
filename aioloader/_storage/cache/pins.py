"""One user's pins in a cache, and the steps by which it fills an entry."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Literal, Self

from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.index import CacheIndex, footprint, known_ledger, ledger_of


class Abandoned(Exception):
    """Stops a thread whose task was cancelled, and so no longer waits for it."""


class PinSet:
    """Entries that stay in the cache until ``close``.

    ``share``, ``unclaim``, ``close`` and the queries never block, so a cancelled task can always
    let go, even while a thread is still working for it. The other methods touch the disk.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._ledger: CacheIndex | None = None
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
    def ledger(self) -> CacheIndex:
        if self._ledger is None:
            self._ledger = ledger_of(self._cache._folder())
        return self._ledger

    def missing(self) -> set[str]:
        """Return the pinned entries that are not known to be whole."""
        return self._names - self.ledger.whole if self._names else set()

    def share(self, names: Mapping[str, int]) -> bool:
        """Pin all of these if this process has already pinned each, which takes no I/O."""
        folder = self._cache._known_folder()
        if (ledger := known_ledger(folder) if folder else None) is None:
            return False
        self._ledger = ledger
        with self._lock, ledger.guard:
            if not ledger.placed.issuperset(names):
                return False
            self._pin(set(names))
            return True

    def admit(
        self, sizes: Mapping[str, int], short: Literal["none", "some", "overdraw"] = "none"
    ) -> bool:
        """Pin these entries, setting room aside for the absent ones. Return whether all are in.

        ``short`` says what to take when they do not all fit.
        """
        ledger, limit = self.ledger, self._cache.max_bytes
        with ledger.exclusive():
            self._pin(set(sizes))
            absent = {name: size for name, size in sizes.items() if not self._exists(name)}
            costs = {name: footprint(size + entries.OVERHEAD) for name, size in absent.items()}
            needed = sum(costs.values())
            hopeless = needed > limit and short == "none"
            fits = not needed or (not hopeless and ledger.make_room(needed, limit))
            if not fits and short == "none":
                self._unpin(set(sizes))
                return False
            for name, size in absent.items():
                if fits or short == "overdraw" or ledger.has_room(costs[name], limit):
                    self._resize(name, size)
                else:
                    self._unpin({name})
            with self._lock, ledger.guard:
                ledger.placed |= self._names
            return len(self._names) >= len(sizes)

    def claim(self, name: str) -> Literal["whole", "mine", "busy"]:
        """Say whether a pinned entry is there, is now this lease's to fill, or is another's."""
        with entries.disk_errors(self.ledger.folder):
            with self._lock:
                self.check_open()
                if mine := self.ledger.claim(name):
                    self._claims.add(name)
            if self._is_whole(name):
                self.unclaim(name)
                return "whole"
        return "mine" if mine else "busy"

    def has_claim(self, name: str) -> bool:
        return name in self._claims

    def unclaim(self, name: str) -> None:
        with self._lock:
            if name in self._claims:
                self._claims.remove(name)
                self.ledger.unclaim(name)

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Fill a pinned entry."""
        with self.draft(name) as fd, entries.disk_errors(self.ledger.folder):
            entries.write_at(fd, data, 0)
            self.commit(name, fd, len(data))

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[int]:
        self.check_open()
        with entries.disk_errors(self.ledger.folder):
            try:
                fd = os.open(self.ledger.path(name), os.O_WRONLY)
            except FileNotFoundError:  # Someone has emptied the folder.
                self.resize(name, 0)
                fd = os.open(self.ledger.path(name), os.O_WRONLY)
        try:
            yield fd
        finally:
            os.close(fd)

    def resize(self, name: str, size: int) -> None:
        """Change the room set aside for a draft. If pins leave none, the cache is overdrawn."""
        with self.ledger.exclusive():
            self.check_open()
            os.makedirs(self.ledger.folder, exist_ok=True)
            self._resize(name, size, evict=True)

    def commit(self, name: str, fd: int, size: int) -> None:
        """Turn a draft of this size into the entry, and give back the room it did not use."""
        with entries.disk_errors(self.ledger.folder):
            if os.fstat(fd).st_size != size + entries.OVERHEAD:
                self.resize(name, size)
            entries.write_at(fd, entries.trailer(size), size)
        self.filled(name)

    def filled(self, name: str) -> None:
        """Take note that a draft has been made whole."""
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
            raise Abandoned

    def _pin(self, names: set[str]) -> None:
        with self._lock:
            self.check_open()
            self.ledger.pin(names - self._names)
            self._names |= names

    def _unpin(self, names: set[str]) -> None:
        with self._lock:
            if held := names & self._names:
                self._names = self._names - held
                self.ledger.unpin(held)

    def _exists(self, name: str) -> bool:
        if name in self.ledger.placed:
            return True
        if not os.access(self.ledger.path(name), os.F_OK):
            return False
        self._is_whole(name)
        return True

    def _is_whole(self, name: str) -> bool:
        whole = entries.is_whole(self.ledger.path(name))
        self._note(name, whole=whole)
        return whole

    def _note(self, name: str, *, whole: bool) -> None:
        with self._lock:
            if name in self._names:
                (self.ledger.whole.add if whole else self.ledger.whole.discard)(name)

    def _resize(self, name: str, size: int, *, evict: bool = False) -> None:
        fd = os.open(self.ledger.path(name), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            size += entries.OVERHEAD
            change = footprint(size) - footprint(os.fstat(fd).st_size)
            if evict and change > 0:
                self.ledger.make_room(change, self._cache.max_bytes)
            # In this order, a crash leaves the count too high and never too low.
            if change > 0:
                self.ledger.charge(change)
            os.ftruncate(fd, size)
            if change < 0:
                self.ledger.charge(change)
        finally:
            os.close(fd)
