"""The shards that one process has open."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from aioloader._base.processes import fork_safe
from aioloader._formats.source import Source

# An open shard takes a few kilobytes, and its index up to 16 bytes a row.
_MAX_SHARDS = 16_384
_MAX_ROWS = 16_000_000
_MIN_SHARDS = 64
"""This many stay open however large they are, or a shuffle window would reopen its own."""


class OpenShards:
    """Keeps the most recently used sources by shard number, for any thread. A copy is empty."""

    def __init__(self) -> None:
        self._sources: OrderedDict[int, Source] = OrderedDict()
        self._rows = 0
        self._lock = fork_safe(threading.Lock())

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def get(self, number: int) -> Source | None:
        return self.among([number]).get(number)

    def among(self, numbers: Iterable[int]) -> dict[int, Source]:
        """Return those of these shards that are open."""
        with self._lock:
            found = {number: self._sources[number] for number in numbers if number in self._sources}
            for number in found:
                self._sources.move_to_end(number)
        return found

    def add(self, number: int, source: Source) -> None:
        with self._lock:
            if self._sources.setdefault(number, source) is source:
                self._rows += source.layout.rows
            while len(self._sources) > (_MIN_SHARDS if self._rows > _MAX_ROWS else _MAX_SHARDS):
                self._rows -= self._sources.popitem(last=False)[1].layout.rows
