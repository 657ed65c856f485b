"""Fills an entry whose size is known only once it is written. It all runs on one thread."""

import contextlib
import io
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from aioloader._storage.cache import entries, index
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet

logger = logging.getLogger("aioloader")

_GROWTH_BYTES = 4 << 20
_SPARE_BYTES = 4096


def try_to_produce(
    cache: Cache, pins: PinSet, name: str, what: str, produce: Callable[[BinaryIO], None]
) -> bool:
    """Make a pinned entry whole, or return false if a running process is doing so.

    A stopped process keeps its claim, and may go on writing at any time. So the entry
    is then produced under a longer name, with a claim of its own, and renamed.
    """
    partial = name
    while (state := pins.claim(partial)) == "busy":
        if not pins.is_stalled(partial):
            return False
        partial += "-again"
        pins.admit({partial: 0}, "overdraw")
    if partial != name and pins.claim(name) == "whole":
        pins.unclaim(partial)
    elif state == "mine":
        if partial != name:
            logger.warning(
                "Another process began to write %s into the cache in %s, and has been stopped "
                "for over %.0f s. This process writes it instead.",
                *(what, cache.path, index.STALL_SECONDS),
            )
        with pins.open_partial(partial) as fd, _showing_life(fd):
            file = _PartialFile(cache, pins, fd, what)
            # Closing the raw file first keeps the buffer from writing after a failure.
            with contextlib.closing(file):
                buffered = io.BufferedWriter(file)
                produce(buffered)
                if not buffered.closed:
                    buffered.flush()
            pins.commit(partial, fd, file.writer, rename_to=name)
    return True


@contextlib.contextmanager
def _showing_life(fd: int) -> Iterator[None]:
    """Keep touching a partial file, so that a slow producer is not taken for a stopped one."""

    def beat() -> None:
        while not done.wait(index.STALL_SECONDS / 10):
            entries.touch(fd)

    done = threading.Event()
    thread = threading.Thread(target=beat, name="aioloader-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _PartialFile(io.RawIOBase):
    """A file that asks for room in the cache before it grows."""

    def __init__(self, cache: Cache, pins: PinSet, fd: int, what: str) -> None:
        self.writer = entries.EntryWriter(fd)
        self._cache, self._pins, self._fd, self._what = cache, pins, fd, what
        self._room = os.fstat(fd).st_size

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pins.check_open()
        view = memoryview(data).cast("B")
        if entries.stored_size(size := self.writer.size + len(view)) > self._room:
            self._grow(size)
        with entries.disk_errors(self._pins.index.folder):
            self.writer.write(view)
        return len(view)

    def _grow(self, size: int) -> None:
        self._cache._require(size, self._what)
        limit = self._cache.max_bytes
        room = size + min(max(_GROWTH_BYTES, size // 8), limit // 32)
        room = max(size, min(room, limit - _SPARE_BYTES - (entries.stored_size(room) - room)))
        self._pins.resize(self._fd, room)
        self._room = entries.stored_size(room)
