"""Deciding whether stored blocks may be served, and removing those that may not."""

import contextlib
import logging
import mmap
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aioloader._base.errors import printable
from aioloader._data.caching import envelope, probes
from aioloader._data.caching.block import SampleBlock
from aioloader._data.caching.envelope import Head, Record
from aioloader._data.caching.key import KIND
from aioloader._data.caching.opened_files import first_changed
from aioloader._data.caching.probes import Fields, Verdict
from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache

logger = logging.getLogger("aioloader")

# The first cells of a run's shared memory. A cell for each entry's stamp follows them.
DOUBTED = 0
"""The maps, or a file that they may have kept, have changed since the run began."""
DROPPED = 1
"""The entries of these maps have been dropped in this pass."""
MISMATCHED = 2
"""An entry has been found stale in this run."""
CONTESTED = 3
"""Another job keeps replacing this run's entries with other samples, so it has names of its own."""
UNREACHABLE = 4
"""The storage has failed to give a check its input in this run."""
_FIRST_STAMP = 5

_BLOCKS_PROBED_PER_PEER = 2
_REPLACEMENTS_IN_A_CONTEST = 2
"""A peer may replace an entry once for a good reason, such as a file that was edited."""


class SharedCells:
    """Numbers that threads and forked workers share. A pickled copy goes its own way."""

    def __init__(self, content: bytes) -> None:
        memory = mmap.mmap(-1, len(content))
        memory[:] = content
        self.cells = memoryview(memory).cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCells, (self.cells.tobytes(),)


class Place(NamedTuple):
    """Where one entry of a block is."""

    block: int
    strict: bool
    name: str

    @property
    def cell(self) -> int:
        return _FIRST_STAMP + 2 * self.block + self.strict


class Doubt(NamedTuple):
    """An entry that can be served if some of its samples come out the same again."""

    place: Place
    stamp: int
    writer: str
    probes: dict[int, Fields]
    inputs: bytes


class Freshness:
    """What one run knows of a dataset's entries. Its methods block, but for ``trusts``.

    The run remembers the stamp of each entry that it has written or checked, so an entry that
    another job puts in its place is checked again.
    """

    def __init__(
        self,
        cache: Cache,
        blocks: int,
        secret: bytes,
        *,
        shared: bool,
        awaited: bool,
        batched: bool,
    ) -> None:
        self._cache = cache
        self._secret, self._shared, self._awaited, self._batched = secret, shared, awaited, batched
        self._memory = SharedCells(bytes(8 * (_FIRST_STAMP + 2 * blocks)))
        self.run, self._began = os.urandom(8).hex(), time.time_ns()
        self._passed: Counter[str] = Counter()
        self._replaced: Counter[Place] = Counter()

    @property
    def cells(self) -> memoryview:
        return self._memory.cells

    @property
    def has_doubts(self) -> bool:
        """Whether entries need checking at all. A private cache's do only after a change."""
        return self._shared or bool(self.cells[DOUBTED])

    def trusts(self, place: Place, stamp: int) -> bool:
        return bool(self.cells[place.cell] == stamp)

    def trust(self, place: Place, stamp: int) -> None:
        self.cells[place.cell] = stamp

    def forget(self) -> None:
        """Have every entry checked again, even those that this run wrote."""
        np.frombuffer(self.cells, np.uint64)[_FIRST_STAMP:] = 0
        self.run, self._began = os.urandom(8).hex(), time.time_ns()
        self._passed.clear()

    def look(self, place: Place, contents: Callable[[], bytes]) -> bool | Doubt:
        """Check all that needs no map, and return whether the entry is there and may be served."""
        if (found := self._read(place)) is None:
            return False
        stamp, record = found
        if (file := first_changed(record.files)) is not None:
            self._drop(place, stamp, f"{printable(os.fsdecode(file.path))} has changed")
            return False
        if not self.trusts(place, stamp) and record.writer != self.run:
            # Runs whose maps have all changed alike must not keep removing each other's blocks.
            is_unsettled = not record.is_settled and not self.cells[DOUBTED]
            if is_unsettled or (record.contents and record.contents != contents()):
                self._remove(place, stamp)
                return False
            has_input = record.inputs or not self.cells[UNREACHABLE]
            if record.probes and has_input and not self._is_by_a_peer(place, record):
                return Doubt(place, stamp, record.writer, record.probes, record.inputs)
        self.trust(place, stamp)
        return True

    def _is_by_a_peer(self, place: Place, record: Record) -> bool:
        """Tell whether an entry was just written by a run whose samples have proved the same.

        That is another rank. To probe all its blocks, each rank would have to read all the data.
        """
        agrees = self._passed[record.writer] >= _BLOCKS_PROBED_PER_PEER
        is_new = record.written > self._began and not self.cells[place.cell]
        return agrees and is_new and not self.cells[MISMATCHED]

    def conclude(self, doubt: Doubt, verdict: Verdict) -> bool:
        """Act on what the probes showed, and return whether the entry may be served."""
        place, stamp = doubt.place, doubt.stamp
        if verdict == "fails":
            self._remove(place, stamp)
            return False
        if verdict == "changed":
            self._drop(place, stamp, "a sample came out differently when it was computed again")
            return False
        if verdict == "same":
            self._passed[doubt.writer] += 1
        elif not self.cells[UNREACHABLE]:
            self.cells[UNREACHABLE] = 1
            logger.warning(
                "The input of the samples in the cache in %s cannot be read, so they are served "
                "without computing any again.",
                printable(self._cache.path),
            )
        self.trust(place, stamp)
        return True

    def _read(self, place: Place) -> tuple[int, Record] | None:
        """Return an entry's stamp and record. One of version 1 gets a record made from it."""
        path = f"{self._cache._folder()}/{place.name}"
        with entries.disk_errors(self._cache.path):
            if (entry := entries.open_entry(path, use=False)) is None:
                return None

            def read(start: int, size: int) -> bytes:
                return entry.read([start], [size])[0]

            with entry:
                try:
                    head = Head.of(read)
                    if (record := envelope.record_of(head, read, self._secret)) is None:
                        record = Record("", 0, True, b"", [], self._probes_in(read, place))
                except entries.DamagedEntry as damage:
                    entries.discard(path, damage, entry)
                    return None
        return head.stamp, record

    def _probes_in(self, read: envelope.Read, place: Place) -> dict[int, Fields]:
        # A map over many samples may give another result for a few alone.
        if self._awaited or self._batched:
            return {}
        block = SampleBlock(read)
        rows = probes.rows_to_probe(block, place.block)
        return {row: probes.fields_of(block.samples([row])[0], None) for row in rows}

    def _remove(self, place: Place, stamp: int) -> bool:
        """Remove an entry, and return true, unless another process has removed or replaced it."""
        if (found := self._read(place)) is None or found[0] != stamp:
            return False
        if self.cells[place.cell] not in (0, stamp) and found[1].writer != self.run:
            self._replaced[place] += 1
            if self._replaced[place] >= _REPLACEMENTS_IN_A_CONTEST and not self._awaited:
                self.cells[CONTESTED] = 1
        return _unlink(f"{self._cache._folder()}/{place.name}")

    def _drop(self, place: Place, stamp: int, why: str) -> None:
        """Remove a stale entry, and all those of the same maps, in which it may not show.

        That is done once a pass. Any later mismatch is with what another job is writing now.
        What coroutines gave may have been paid for, so it goes only block by block.
        """
        self.cells[MISMATCHED] = 1
        if not self._remove(place, stamp) or self.cells[DROPPED]:
            return
        self.cells[DROPPED] = 1
        folder, digest = self._cache._folder(), place.name.partition("-")[0]
        if self._shared:
            logger.warning(
                "Samples in the cache in %s are out of date, so they are computed again: %s.",
                printable(self._cache.path),
                why,
            )
        if self._awaited:
            return
        for other in names_in(folder):
            path = f"{folder}/{other}"
            if other.startswith(digest) and entries.is_whole(path):
                _unlink(path)


def names_in(folder: str) -> list[str]:
    """Return the names of the entries in a cache's folder that hold samples. It blocks."""
    with entries.disk_errors(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [name for name in os.listdir(folder) if f"-{KIND}-" in name]
    return []


def _unlink(path: str) -> bool:
    with entries.disk_errors(os.path.dirname(path)), contextlib.suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False
