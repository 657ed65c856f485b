"""Fills an entry whose size is known only once it is written. It all runs on one thread."""

import contextlib
import io
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from aioloader._base.processes import publish_thread_name
from aioloader._storage.cache import entries, index
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.drafts import Draft
from aioloader._storage.cache.pins import PinSet

logger = logging.getLogger("aioloader")

_GROWTH_BYTES = 4 << 20
_SPARE_BYTES = 4096


def try_to_produce(
    cache: Cache, pins: PinSet, name: str, what: str, produce: Callable[[BinaryIO], None]
) -> bool:
    """Make a pinned entry whole, or return false if a running process is doing so.

    A stopped process keeps its claim, so its entry is produced without one.
    """
    state = pins.claim(name)
    if state == "whole":
        return True
    if state == "busy":
        if not pins.is_stalled(name):
            return False
        logger.warning(
            "Another process began to write %s into the cache in %s, and has been stopped "
            "for over %.0f s. This process writes it instead.",
            *(what, cache.path, index.STALL_SECONDS),
        )
    with pins.draft(name) as draft:
        file = _GrowingFile(cache, pins, draft, what)
        # Closing the raw file first keeps the buffer from writing after a failure.
        with _showing_life(draft), contextlib.closing(file):
            buffered = io.BufferedWriter(file)
            produce(buffered)
            if not buffered.closed:
                buffered.flush()
        draft.publish()
    pins.filled(name)
    return True


@contextlib.contextmanager
def _showing_life(draft: Draft) -> Iterator[None]:
    def beat() -> None:
        publish_thread_name()  # The watch for deadlocks must not take this thread for work.
        while not done.wait(index.STALL_SECONDS / 10):
            draft.show_life()

    done = threading.Event()
    thread = threading.Thread(target=beat, name="aioloader-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _GrowingFile(io.RawIOBase):
    """A draft as a file, which asks for room in the cache before it grows."""

    def __init__(self, cache: Cache, pins: PinSet, draft: Draft, what: str) -> None:
        self._cache, self._pins, self._draft, self._what = cache, pins, draft, what

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pins.check_open()
        view = memoryview(data).cast("B")
        size = self._draft.writer.size + len(view)
        if entries.stored_size(size) > self._draft.room:
            self._grow(size)
        with entries.disk_errors(self._pins.index.folder):
            self._draft.writer.write(view)
        return len(view)

    def _grow(self, size: int) -> None:
        self._cache._require(size, self._what)
        limit = self._cache.max_bytes
        room = size + min(max(_GROWTH_BYTES, size // 8), limit // 32)
        room = max(size, min(room, limit - _SPARE_BYTES - (entries.stored_size(room) - room)))
        self._pins.resize(self._draft, room)
