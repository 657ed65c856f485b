"""Noticing an order that makes the cache fetch the same entries again and again."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from aioloader._storage.cache.api import Cache

_BEARABLE_REFETCHES = 16
_MOST_WATCHED_ENTRIES = 100_000
"""This bounds the memory that the count takes. An order that thrashes shows it sooner."""


class Refetches:
    """Counts the entries that were fetched, evicted and fetched again, and warns once."""

    def __init__(self) -> None:
        self._fetched: set[int] = set()
        self._refetches = 0
        self._warned = False

    def count(self, cache: Cache, name: str) -> None:
        if self._warned or len(self._fetched) >= _MOST_WATCHED_ENTRIES:
            return
        if hash(name) not in self._fetched:
            self._fetched.add(hash(name))
            return
        self._refetches += 1
        if self._refetches > max(_BEARABLE_REFETCHES, len(self._fetched) // 2):
            self._warned = True
            warnings.warn(
                f"This order comes back to blocks after the cache in {cache.path} has dropped "
                "them, so they are fetched or computed many times an epoch. Pass a Cache of more "
                f"than {cache.max_bytes:,} bytes, or use Shuffle.PARTIAL with a shuffle_window of "
                "under half of that.",
                stacklevel=1,
            )


_REFETCHES: ContextVar[Refetches | None] = ContextVar("aioloader.refetches", default=None)


@contextlib.contextmanager
def counting_refetches() -> Iterator[None]:
    """Count what the tasks that start inside fetch, all of which should be needed only once."""
    token = _REFETCHES.set(Refetches())
    try:
        yield
    finally:
        _REFETCHES.reset(token)


def count_fetch(cache: Cache, name: str) -> None:
    """Take note that an entry was missing, and has been downloaded or made."""
    if (refetches := _REFETCHES.get()) is not None:
        refetches.count(cache, name)
