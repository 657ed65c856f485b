"""This process's memory maps of whole entries, each checked against its checksums."""

import contextlib
import itertools
import mmap
import os
import time
from typing import NamedTuple

import numpy as np

from aioloader._base.arrays import Bytes
from aioloader._base.mapping import Mapping
from aioloader._storage.cache import entries
from aioloader._storage.cache.entries import DamagedEntry

_MOST_MAPS = 4096
_PATIENCE = 20
"""An entry is checked again no sooner than this many times as long as its check took."""


class _View(NamedTuple):
    content: Bytes
    status: os.stat_result
    trusted_until: float


# Threads and finalizers share this with no lock, which has corrupted an OrderedDict.
_views: dict[str, _View] = {}


def view_of(path: str) -> Bytes | None:
    """Return an entry's content as a read-only array, or ``None`` for a miss. It blocks.

    The content is checked when it is first mapped, and again after its file's modification time
    has moved, which a write does and each new pin too.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        _views.pop(path, None)
        return None
    view = _views.get(path)
    if view and os.path.samestat(view.status, status) and view.status.st_size == status.st_size:
        if view.status.st_mtime_ns == status.st_mtime_ns or time.monotonic() < view.trusted_until:
            return view.content
    else:
        _release_evicted()
    return _map_and_check(path)


def checked_status(path: str) -> os.stat_result | None:
    """Return the status that a mapped entry's file had when its content was last checked."""
    view = _views.get(path)
    return None if view is None else view.status


def _map_and_check(path: str) -> Bytes | None:
    old = _views.pop(path, None)
    # If a check moved the time, processes would keep making each other check again.
    entry = entries.open_entry(path, use=False)
    if entry is None:
        return None
    with entry:
        status, began = os.fstat(entry.fd), time.thread_time()
        if old and os.path.samestat(old.status, status) and len(old.content) == entry.size:
            content = old.content
        else:
            content = _map(entry.fd, entry.size)
        try:
            entry.check(content.data)
        except DamagedEntry as damage:
            entries.discard(path, damage, entry)
            return None
    rest = _PATIENCE * (time.thread_time() - began)
    _views[path] = _View(content, status, time.monotonic() + rest)
    return content


def _map(fd: int, size: int) -> Bytes:
    if not size:
        return np.frombuffer(b"", np.uint8)
    mapping = Mapping(fd, size, writable=False)
    mapping.advise(mmap.MADV_WILLNEED, 0, size)
    return mapping.view()


def _release_evicted() -> None:
    """Drop any of the oldest few maps whose file is gone, since a map keeps its room on disk."""
    with contextlib.suppress(RuntimeError):  # Another thread may change the dict meanwhile.
        for path in list(itertools.islice(_views, 8)):
            view = _views.pop(path, None)
            if view is not None and len(_views) < _MOST_MAPS and os.path.exists(path):
                _views[path] = view


def release(folder: str) -> None:
    """Drop the maps of a folder's entries."""
    for path in list(_views):
        if path.startswith(folder):
            _views.pop(path, None)
