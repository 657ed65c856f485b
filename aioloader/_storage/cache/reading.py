"""Reads entries, and removes damaged ones so that they count as misses. Every function blocks."""

import contextlib
import logging
import os
from collections.abc import Sequence

from aioloader._storage.cache import entries
from aioloader._storage.cache.entries import DamagedEntry, Entry

logger = logging.getLogger("aioloader")


def open_entry(path: str, *, use: bool = True) -> Entry | None:
    """Return an entry to close, or ``None`` for a miss."""
    try:
        return entries.open_entry(path, use=use)
    except DamagedEntry as damage:
        discard(path, damage)
        return None


def is_whole(path: str) -> bool:
    if (entry := open_entry(path)) is not None:
        os.close(entry.fd)
    return entry is not None


def read_entry(
    path: str, starts: Sequence[int] = (0,), lengths: Sequence[int] | None = None
) -> list[bytes] | None:
    """Return ranges that are in order of start, by default all the content, or ``None``."""
    try:  # A shuffled batch comes here dozens of times, and a context manager would show.
        if (entry := open_entry(path)) is None:
            return None
        try:
            return entry.read(starts, lengths or [entry.size])
        except DamagedEntry as damage:
            discard(path, damage, entry)
            return None
        finally:
            os.close(entry.fd)
    except OSError as error:
        raise entries.disk_error(error, os.path.dirname(path)) from None


def discard(path: str, damage: DamagedEntry, entry: Entry | None = None) -> None:
    """Delete a damaged entry, unless another reader has replaced the one that is open here.

    The count of bytes in use is left too high, as after a crash, until the folder is next listed.
    """
    with contextlib.suppress(FileNotFoundError):
        if entry is None or os.path.samestat(os.fstat(entry.fd), os.stat(path)):
            os.unlink(path)
            logger.warning(
                "The cache entry %s is damaged: %s. It will be made again from its source.",
                path,
                damage,
            )
