"""Many mapped files seen as one array, so that one NumPy call copies a batch's rows."""

import itertools
import mmap
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from aioloader._base.arrays import Bytes, Indices
from aioloader._base.errors import log_fallback
from aioloader._base.mapping import Mapping, Window
from aioloader._storage.local.file import LocalFile

AVAILABLE = sys.platform == "linux" and sys.maxsize > 1 << 32

MAX_MAPS = 16384
"""For the whole process. Linux allows 65,530 by default, and libraries need their share."""

_CHECKS_PER_CALL = 4
_live: WeakSet[Mapping] = WeakSet()


class _View(NamedTuple):
    memory: Bytes
    """From the lowest mapping to the end of the highest. The gaps must never be touched."""
    offsets: Indices
    sizes: Indices
    """Each file's size, or -1 until it is mapped, so that one comparison checks both."""


class MappedFiles:
    """Files mapped on first use. A file cut short can kill the process that reads it so."""

    def __init__(self, files: Sequence[LocalFile]) -> None:
        self._files = files
        self._maps: dict[int, Mapping] = {}
        self._mapped: list[LocalFile] = []
        self._addresses = np.zeros(len(files), np.int64)
        self._view = _View(np.empty(0, np.uint8), self._addresses, np.full(len(files), -1))
        self._checks = itertools.count()
        self._lock = threading.Lock()
        self._failed = False
        # For data that cannot stay in memory, reading around each row wastes the disk's time.
        memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._scattered = sum(file.size for file in files) > memory

    def locate(
        self, file: Indices, start: Indices, length: Indices | int
    ) -> tuple[Bytes, Indices] | None:
        """Return memory and where each range starts in it, or ``None`` if one is not there.

        There must be a range, and no negative length.
        """
        view = self._view
        if not _inside(view, file, start, length):
            view = self._extend(file)
            if not _inside(view, file, start, length):
                return None
        for _ in range(min(_CHECKS_PER_CALL, len(self._mapped))):
            self._mapped[next(self._checks) % len(self._mapped)].verify()
        return view.memory, view.offsets[file] + start

    def _extend(self, wanted: Indices) -> _View:
        with self._lock:
            sizes = self._view.sizes.copy()
            for number in set(wanted[sizes[wanted] < 0].tolist()):
                if self._failed or len(_live) >= MAX_MAPS:
                    break
                if self._map(number):
                    sizes[number] = self._files[number].size
            used = sizes > 0
            if used.any():
                low = int(self._addresses[used].min())
                high = int((self._addresses + sizes)[used].max())
                memory = np.asarray(Window(low, high - low, self._maps, writable=False))
                self._view = _View(memory, self._addresses - low, sizes)
            return self._view

    def _map(self, number: int) -> bool:
        file = self._files[number]
        if not file.size:
            return False
        with file.opened() as fd:
            try:
                mapping = Mapping(fd, file.size, writable=False)
            except OSError:
                log_fallback("A file cannot be mapped, so it is read with system calls.")
                self._failed = True
                return False
        if self._scattered:
            mapping.advise(mmap.MADV_RANDOM, 0, file.size)
        _live.add(mapping)
        self._maps[number] = mapping
        self._addresses[number] = mapping.address
        self._mapped.append(file)
        return True


def _inside(view: _View, file: Indices, start: Indices, length: Indices | int) -> bool:
    last = view.sizes[file] - length
    # One sign bit tells all three: a negative start, too short a file, a start beyond the last.
    signs = start | last | (last - start)
    return bool(signs[signs.argmin()] >= 0)


def slices(memory: Bytes, places: Indices, lengths: Indices) -> list[memoryview]:
    view = memory.data
    return [view[a:b] for a, b in zip(places.tolist(), (places + lengths).tolist(), strict=True)]
