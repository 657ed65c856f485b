"""Notes: small entries, such as a file's index, that spare a later run some work."""

import contextlib
import os

from aioloader._storage.cache import entries, reading
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.pins import PinSet


def read_note(cache: Cache, name: str) -> bytes | None:
    parts = reading.read_entry(f"{cache._folder()}/{name}")
    return parts[0] if parts else None


def write_note(cache: Cache, name: str, data: bytes) -> None:
    """Put a note in place of any of that name, if the cache has room."""
    with PinSet(cache) as pins:
        with entries.disk_errors(cache.path), contextlib.suppress(FileNotFoundError):
            os.unlink(pins.index.path(name))
        if pins.admit({name: len(data)}) and pins.claim(name) == "mine":
            pins.write(name, data)
