"""A dataset's row groups, and getting them decoded into the cache before they are read."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Indices, distinct, edges_of
from aioloader._base.context import current_workers
from aioloader._base.waiting import hold_all
from aioloader._formats.common import map_concurrently, run_of
from aioloader._formats.parquet.decode import RowGroup
from aioloader._formats.parquet.footer import Footer
from aioloader._formats.parquet.schema import ColumnType
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.protocol import File
from aioloader._storage.storage import Storage

_MAX_PINS = 64
"""The most row groups that one hold pins. A pin is a file lock, whose cost grows with the rest."""
_JOB_GROUPS = 32
_JOB_BYTES = 4 << 20
_JOBS = 4
_WORTH_WORKERS_BYTES = 2 << 20
"""A smaller dataset is decoded in less time than a worker takes to import pyarrow."""
_TEMPORARY_CACHE_BYTES = 1 << 30
_MAX_ENTRIES = 4096


class RowGroups:
    """Numbers the row groups of all files, and has each decoded once, in a worker if it can."""

    def __init__(
        self,
        files: Sequence[File],
        footers: Sequence[Footer],
        types: Mapping[str, ColumnType],
        storage: Storage,
        fill: Mapping[str, Any],
    ) -> None:
        self._files, self._footers, self._types, self._storage = files, footers, types, storage
        self._columns = tuple(types)
        self._fill = {name: value for name, value in fill.items() if name in types}
        self.rows = np.concatenate([footer.rows for footer in footers])
        self.sizes = np.concatenate([footer.decoded_bytes(self._columns) for footer in footers])
        """An estimate of each row group's bytes once decoded."""
        self.first_rows = edges_of(self.rows)
        self.first_of_file = edges_of([len(footer.rows) for footer in footers])
        self._is_small = int(self.sizes.sum()) < _WORTH_WORKERS_BYTES
        self._entries: dict[int, DecodedEntry] = {}
        self._cached_bytes = 0
        """The bytes of all the row groups that ``_prepare`` has seen to."""
        self._cached_at: Indices | None = None
        """What ``_cached_bytes`` was when it last saw to each one, or -1."""

    def __getstate__(self) -> dict[str, Any]:
        # Another loader's thread may add to these while they are being pickled.
        return {**vars(self), "_entries": {}, "_cached_at": None}

    def group_of(self, indices: Indices) -> Indices:
        return run_of(self.first_rows, indices)

    def describe(self, group: int) -> RowGroup:
        which = int(self.first_of_file.searchsorted(group, "right")) - 1
        number, footer = group - int(self.first_of_file[which]), self._footers[which]
        fields = footer.schema.fields
        casts = {
            name: kind
            for name, kind in self._types.items()
            if fields[name].type.description != kind.description
            and (fields[name].type.description != "null" or name in self._fill)
        }
        own = footer.of_group(number)
        return RowGroup(self._files[which], number, own, self._columns, casts, self._fill)

    def smallest_columns(self, names: Iterable[str], max_bytes: int) -> list[str]:
        """Return as many of these columns as fit, once decoded, in this many bytes."""
        sizes = {
            name: sum(int(footer.decoded_bytes([name]).sum()) for footer in self._footers)
            for name in sorted(names)
        }
        ordered = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[name] for name in ordered)
        return [name for name, total in zip(ordered, totals, strict=True) if total <= max_bytes]

    def entry(self, group: int) -> DecodedEntry:
        """Return a row group's entry in the cache, which may not have been filled yet."""
        if (entry := self._entries.get(group)) is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries = {}
            entry = self._entries[group] = _entry_of(self._storage, self.describe(group))
        return entry

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        """Decode the row groups of these rows on entry, and pin them if they are few."""
        groups = self.group_of(indices)
        if len(present := _distinct(groups)) > _MAX_PINS:
            return self._prepare(present)
        # Shuffled batches start on different row groups, which are so decoded in parallel.
        present = (
            np.roll(present, -int(present.searchsorted(groups[0]))) if len(groups) else present
        )
        workers = current_workers()
        delegates = workers is not None and workers.local and not self._is_small
        return hold_all(
            [
                self.entry(n).hold(functools.partial(self._decode, [n]) if delegates else None)
                for n in present.tolist()
            ]
        )

    @contextlib.asynccontextmanager
    async def _prepare(self, groups: Indices) -> AsyncIterator[None]:
        """Decode row groups without pinning them. A worker decodes again any that is evicted.

        The cache evicts its oldest entries first. So a row group is taken to be there until
        half a cache of others has followed it.
        """
        if self._cached_at is None:
            self._cached_at = np.full(len(self.rows), -1)
        cached_at = self._cached_at
        room = (self._storage.cache_bytes or _TEMPORARY_CACHE_BYTES) // 2
        due = groups[cached_at[groups] < max(0, self._cached_bytes - room)]
        if len(due):
            self._cached_bytes += int(self.sizes[due].sum())
            cached_at[due] = self._cached_bytes
            try:
                await map_concurrently(self._decode_absent, self._jobs(due), most=_JOBS)
            except BaseException:
                cached_at[due] = -1
                raise
        yield

    def _jobs(self, groups: Indices) -> list[list[int]]:
        size = max(1, min(_JOB_GROUPS, _JOB_BYTES // int(self.sizes[groups].mean() + 1)))
        return [groups[at : at + size].tolist() for at in range(0, len(groups), size)]

    async def _decode_absent(self, groups: list[int]) -> None:
        absent = await to_thread.run_sync(lambda: [n for n in groups if not self.entry(n).exists()])
        if absent:
            await self._decode(absent)

    async def _decode(self, groups: list[int]) -> bool:
        """Fill these entries. Return false if another process is at one of them."""
        described = [self.describe(group) for group in groups]
        # The loader downloads, so that no worker waits for the network.
        await map_concurrently(RowGroup.download, [one for one in described if one.file.remote])
        described = [dataclasses.replace(one, downloaded=True) for one in described]
        job = functools.partial(_fill, self._storage, described)
        workers = current_workers()
        if self._is_small or workers is None or not workers.local:
            return await to_thread.run_sync(job)
        return await workers.call(job)


def _fill(storage: Storage, groups: Sequence[RowGroup]) -> bool:
    filled = [_entry_of(storage, group).try_to_fill() for group in groups]
    return all(filled)


def _entry_of(storage: Storage, group: RowGroup) -> DecodedEntry:
    # Both versions of the records have the name that the first had, so that either is found.
    tag = f"records 1 of row group {group.number}, columns {_digest(group.columns)}"
    if group.casts:
        tag += f", as {_digest(tuple((n, t.description) for n, t in group.casts.items()))}"
    if group.fill:
        tag += f", filled with {_digest((ascii(group.fill),))}"
    if group.has_int96:  # Version 1 may hold timestamps that have wrapped around.
        tag += ", with INT96 in range"
    return storage.decoded_entry(group.file, tag, group.write)


@functools.lru_cache(16)
def _digest(names: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(names).encode()).hexdigest()


def _distinct(groups: Indices) -> Indices:
    """Return the distinct numbers in ascending order, without sorting where they lie close."""
    if not len(groups) or (low := int(groups.min())) < int(groups.max()) - 8 * len(groups):
        return distinct(groups)
    return np.flatnonzero(np.bincount(groups - low)) + low
