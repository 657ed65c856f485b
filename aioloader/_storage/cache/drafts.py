"""Writing an entry: in a file of the writer's own, which takes the entry's name once it is whole.

So no file that a reader can open is ever written to or shortened, whatever the locks do. Between
machines they may do nothing, and two writers of one entry then only repeat each other's work.
"""

import contextlib
import os
from typing import Self

from aioloader._storage.cache import entries, reading
from aioloader._storage.cache.index import CacheIndex, draft_name, footprint, index_of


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
                self._reserved = self.room = self._take_placeholder()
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
            if reading.is_whole(path):
                index.remove(self._own_name)
            else:
                index.remove(self._name)  # A rename over a file makes ext4 write to the disk.
                with contextlib.suppress(FileNotFoundError):
                    os.rename(index.path(self._own_name), path)
        self._finished = True

    def _take_placeholder(self) -> int:
        """Replace the placeholder with an empty one, and return the size that it had."""
        path, size = self._index.path(self._name), 0
        if reading.is_whole(path):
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
