"""Pinning entries in a cache, and the steps by which one is filled.

A user *admits* the entries that it needs, which pins them and sets room aside for the absent ones.
It *claims* an absent one, so that others wait for it and do not repeat the work. It then writes a
*draft*, a file of its own that takes the entry's name once it is whole.

So no file that a reader can open is ever written to or shortened, whatever the locks do. Between
machines they may do nothing, and two writers of one entry then only repeat each other's work.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, Self

from aioloader._storage.cache import entries, index
from aioloader._storage.cache.index import CacheIndex, draft_name, footprint, index_of, known_index

if TYPE_CHECKING:  # The download process writes drafts, and starts sooner without NumPy.
    from aioloader._storage.cache.api import Cache


class Draft:
    """One thread's attempt at an entry, which is dropped on exit unless it was published.

    It takes over the room of the entry's placeholder, and leaves an empty one. Whoever waits for
    the entry watches the modification time of that. Every method blocks.
    """

    def __init__(self, index: CacheIndex, name: str) -> None:
        self._index, self._name, self._own_name = index, name, draft_name(name)
        self._finished = False
        with index.exclusive():
            self._fd = index.create(self._own_name)
            try:
                self._reserved = self._take_placeholder()
                self.room = self._reserved
                """The size of the file, which is what the cache counts for it."""
                os.ftruncate(self._fd, self.room)
            except BaseException:
                os.close(self._fd)
                index.remove(self._own_name)
                raise
        self.writer = entries.EntryWriter(self._fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._close()
        finally:
            if not self._finished:
                self._give_room_back()

    def show_life(self) -> None:
        """Keep others from taking a slow writer for a stopped one. Any thread may call it."""
        entries.touch(self._index.path(self._name))
        entries.touch(self._index.path(self._own_name))

    def resize(self, size: int, limit: int | None = None) -> None:
        """Make the room fit this much content, evicting others to stay within ``limit``.

        If pins leave no room, the cache is overdrawn.
        """
        stored = entries.stored_size(size)
        if stored == self.room:
            return
        with self._index.exclusive():
            # The count no longer includes a draft that someone has deleted.
            is_counted = os.fstat(self._fd).st_nlink > 0
            change = footprint(stored) - footprint(self.room) if is_counted else 0
            if change > 0 and limit is not None:
                self._index.make_room(change, limit)
            # In this order, a crash leaves the count too high and never too low.
            if change > 0:
                self._index.charge(change)
            os.ftruncate(self._fd, stored)
            self.room = stored
            if change < 0:
                self._index.charge(change)

    def publish(self) -> None:
        """Make what was written the entry, unless another writer's is there first.

        If someone has deleted the draft meanwhile, the entry stays a miss.
        """
        index, path = self._index, self._index.path(self._name)
        self.resize(self.writer.size)
        with entries.disk_errors(index.folder):
            self.writer.finish(path)
            self._close()  # A network file system sends the bytes now.
        with index.exclusive():
            if entries.is_whole(path):
                index.remove(self._own_name)
            else:
                index.remove(self._name)  # A rename over a file makes ext4 write to the disk.
                with contextlib.suppress(FileNotFoundError):
                    os.rename(index.path(self._own_name), path)
        self._finished = True

    def _take_placeholder(self) -> int:
        """Replace the placeholder with an empty one, and return the size that it had."""
        path, size = self._index.path(self._name), 0
        if entries.is_whole(path):
            return 0
        with contextlib.suppress(FileNotFoundError):
            size = os.stat(path).st_size
            os.unlink(path)
        self._index.reserve(self._name, 0)
        return size

    def _give_room_back(self) -> None:
        """Put the placeholder back for the next attempt, without hiding why this one failed."""
        with contextlib.suppress(OSError), self._index.exclusive():
            self._index.remove(self._own_name)
            if not os.stat(self._index.path(self._name)).st_size:
                self._index.remove(self._name)
                self._index.reserve(self._name, self._reserved)

    def _close(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            os.close(fd)


def draft_for_parent(path: str) -> Draft:
    """Return a draft of the entry at a path, which this process's parent has claimed."""
    folder, name = os.path.split(path)
    index = index_of(folder)
    index.makes_folder = False  # The parent may be exiting, and removing a temporary cache.
    return Draft(index, name)


class ThreadCancelled(Exception):
    """Stops a thread whose task was cancelled, and so no longer waits for it."""


class PinSet:
    """One user's pins, such as a batch's. Its entries stay in the cache until ``close``.

    ``share``, ``unclaim``, ``close`` and the queries never block, so a cancelled task can always
    let go, even while a thread is still working for it. The other methods touch the disk.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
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

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def index(self) -> CacheIndex:
        if self._index is None:
            self._index = index_of(self.cache._folder())
        return self._index

    def missing(self) -> set[str]:
        """Return the pinned entries that are not known to be whole."""
        return self._names - self.index.whole if self._names else set()

    def share(self, names: Mapping[str, int]) -> bool:
        """Pin all of these if this process has already pinned each, which takes no I/O."""
        folder = self.cache._known_folder()
        known = known_index(folder) if folder else None
        if known is None:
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

        ``short`` says what to do when they do not all fit: pin ``"none"``, pin ``"some"`` that
        do, or ``"overdraw"`` the cache and pin them all.
        """
        with self.index.exclusive():
            self._pin(set(sizes))
            absent = {name: size for name, size in sizes.items() if not self._exists(name)}
            costs = {name: footprint(entries.stored_size(size)) for name, size in absent.items()}
            needed = sum(costs.values())
            limit = self.cache._limit(needed)
            if needed > limit and short == "none":
                fits = False  # Evicting would be in vain.
            else:
                fits = not needed or self.index.make_room(needed, limit)
            if not fits and short == "none":
                self._unpin(set(sizes))
                return False
            for name, size in absent.items():
                if fits or short == "overdraw" or self.index.has_room(costs[name], limit):
                    self.index.reserve(name, entries.stored_size(size))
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
                mine = self.index.claim(name)
                if mine:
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
                touched = os.stat(self.index.path(name)).st_mtime
            except FileNotFoundError:  # An empty placeholder starts the clock.
                with self.index.exclusive():
                    self.index.reserve(name, 0)
                return False
        return abs(time.time() - touched) > index.STALL_SECONDS  # Another clock may be ahead.

    def has_claim(self, name: str) -> bool:
        return name in self._claims

    def unclaim(self, name: str) -> None:
        with self._lock:
            if name in self._claims:
                self._claims.remove(name)
                self.index.unclaim(name)

    def write(self, name: str, data: bytes | memoryview) -> None:
        """Fill a pinned entry."""
        with self.draft(name) as draft, entries.disk_errors(self.index.folder):
            self.resize(draft, len(data))
            draft.writer.write(data)
            draft.publish()
        self.filled(name)

    def draft(self, name: str) -> Draft:
        """Begin to write a pinned entry."""
        self.check_open()
        return Draft(self.index, name)

    def resize(self, draft: Draft, size: int) -> None:
        """Give a draft room for this much content. If pins leave none, the cache is overdrawn."""
        self.check_open()
        draft.resize(size, self.cache._limit(max(size - draft.room, 0)))

    def filled(self, name: str) -> None:
        """Take note that a pinned entry has been written."""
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
            held = names & self._names
            if held:
                self._names = self._names - held
                self.index.unpin(held)

    def _exists(self, name: str) -> bool:
        """Return whether an entry is whole or has room set aside for it."""
        if name in self.index.placed:
            return True
        path = self.index.path(name)
        if not os.access(path, os.F_OK):
            return False
        if self._is_whole(name):
            return True
        try:
            if os.stat(path).st_size or self.index.is_claimed(name):
                return True
        except FileNotFoundError:  # Looking at a damaged entry deletes it.
            return False
        self.index.remove(name)  # A dead writer's draft has taken its room.
        return False

    def _is_whole(self, name: str) -> bool:
        whole = entries.is_whole(self.index.path(name))
        self._note(name, whole=whole)
        return whole

    def _note(self, name: str, *, whole: bool) -> None:
        with self._lock:
            if name not in self._names:  # The index keeps track of pinned entries only.
                return
            if whole:
                self.index.whole.add(name)
            else:
                self.index.whole.discard(name)


def read_note(cache: Cache, name: str) -> bytes | None:
    """Return a small entry that spares this run some work, such as an index, if it is there."""
    parts = entries.read_entry(f"{cache._folder()}/{name}")
    return parts[0] if parts else None


def write_note(cache: Cache, name: str, data: bytes) -> None:
    """Put a note in place of any of that name, if the cache has room."""
    with PinSet(cache) as pins:
        with entries.disk_errors(cache.path), contextlib.suppress(FileNotFoundError):
            os.unlink(pins.index.path(name))
        if pins.admit({name: len(data)}) and pins.claim(name) == "mine":
            pins.write(name, data)
