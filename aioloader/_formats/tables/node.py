"""The node of any format whose rows come in row groups, which are decoded whole into records.

Each format says in a ``Group`` how one of its row groups is decoded. ``RowGroups`` numbers those of
all the files and keeps them in the cache, and ``TableNode`` makes samples and batches of them.
"""

import contextlib
import dataclasses
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices, distinct, edges_of
from aioloader._base.context import current_workers
from aioloader._base.native import run_of
from aioloader._base.waiting import hold_all
from aioloader._data.files import FileNode
from aioloader._data.keys import Keys
from aioloader._formats.decoding import check_expansion
from aioloader._formats.tables.columns import ColumnType, blaming
from aioloader._formats.tables.reader import RowReader
from aioloader._formats.tables.records import VERSION, Buffer, Plan, RecordWriter, records_of
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.protocol import File
from aioloader._storage.scheduler import run_cancellable
from aioloader._storage.storage import Storage

Extent: TypeAlias = tuple[int, int]
"""The start and the length of some bytes of a file."""

_PART_BYTES = 1 << 20
"""So that a part's records stay in the processor's cache while each column is written to them."""
_COLUMN_PART_BYTES = 16 << 10
_MAX_PART_BYTES = 32 << 20
_DOWNLOAD_BYTES = 8 << 20
_DOWNLOADS = 8
_MAX_PINS = 64
"""The most row groups that one hold pins. A pin is a file lock, whose cost grows with the rest."""
_JOB_GROUPS = 32
_JOB_BYTES = 4 << 20
_JOBS = 4
_WORTH_WORKERS_BYTES = 2 << 20
"""A smaller dataset is decoded in less time than a worker takes to import pyarrow."""
_TEMPORARY_CACHE_BYTES = 1 << 30
_MAX_ENTRIES = 4096


@dataclass(frozen=True)
class Group(ABC):
    """All that a worker needs to decode one row group."""

    file: File
    plan: Plan
    downloaded: bool = dataclasses.field(default=False, kw_only=True)
    """Whether ``download`` has been awaited."""

    @property
    @abstractmethod
    def where(self) -> str:
        """The row group and its file in words, for an error."""

    @property
    @abstractmethod
    def tag(self) -> str:
        """Text that, with the file's version and the plan, decides what its records hold."""

    @abstractmethod
    def extents(self) -> list[Extent]:
        """Return the parts of the file that are read, in order."""

    @abstractmethod
    def tables(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        """Yield some rows at a time: how many, and the plan's columns as Arrow's arrays.

        It blocks, and raises an error unless there are as many rows as were promised.
        """

    def encode(self) -> Iterator[Buffer]:
        """Yield the bytes of the records, with little in memory at a time. It blocks."""
        writer = RecordWriter(self.plan)
        with blaming(self.where):
            for rows, columns in self.tables():
                pieces = writer.add_segment(rows, columns)
                check_expansion(self.file.name, self.file.size, writer.size)
                yield from pieces
        yield writer.finish()

    def restricted(self) -> tuple[File, list[Extent]]:
        """Return the file, set to download the extents alone, and the extents."""
        extents = self.extents()
        return self.file.restricted(extents), extents

    async def download(self) -> None:
        """Bring a remote file's extents into the cache, with few bytes in memory at a time."""
        file, extents = self.restricted()

        async def fetch(piece: Extent) -> None:
            await file.aread(*piece)

        pieces = _pieces(extents)
        small = sum(length for _, length in extents) <= _DOWNLOADS * _DOWNLOAD_BYTES
        await map_concurrently(fetch, pieces, most=len(pieces) if small else _DOWNLOADS)

    def stored_pieces(self) -> Iterator[bytes]:
        """Yield the bytes of the extents, a few megabytes at a time. It blocks."""
        file, extents = self.restricted()
        return (file.read(start, length) for start, length in _pieces(extents))

    def write(self, output: BinaryIO) -> None:
        """Write the records. It uses this thread alone: pyarrow's pools do not survive a fork."""
        if self.file.remote and not self.downloaded:
            run_cancellable(self.download)
        # The output's own errors are raised here, where they are not blamed on the data.
        for data in self.encode():
            output.write(data)


def _pieces(extents: Sequence[Extent]) -> list[Extent]:
    return [
        (at, min(_DOWNLOAD_BYTES, start + length - at))
        for start, length in extents
        for at in range(start, start + length, _DOWNLOAD_BYTES)
    ]


def merged(extents: Iterable[Extent]) -> list[Extent]:
    """Return extents in order, with those that touch or overlap made one."""
    joined: list[Extent] = []
    for start, length in sorted(extents):
        if joined and start <= sum(joined[-1]):
            first, known = joined.pop()
            start, length = first, max(known, start + length - first)
        joined.append((start, length))
    return joined


class RowGroups(ABC):
    """Numbers the row groups of all files, and has each decoded once, in a worker if it can."""

    def __init__(
        self,
        files: Sequence[File],
        types: Mapping[str, ColumnType],
        rows: Sequence[Indices],
        sizes: Sequence[Indices],
        storage: Storage,
    ) -> None:
        """``rows`` and ``sizes`` have an array for each file, with a number for each row group."""
        self._files, self._types, self._storage = files, types, storage
        self.plan = Plan(types)
        self.is_local = not any(file.remote for file in files)
        self.cache_bytes = storage.cache_bytes
        self.rows = np.concatenate(rows)
        self.sizes = np.concatenate(sizes)
        """An estimate of each row group's bytes once decoded."""
        self.first_rows = edges_of(self.rows)
        self.first_of_file = edges_of([len(of_file) for of_file in rows])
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

    def groups_of(self, indices: Indices) -> Indices:
        """Return the row groups that these rows are in, in ascending order."""
        return _distinct(self.group_of(indices))

    def place_of(self, group: int) -> tuple[int, int]:
        """Return the number of a row group's file, and its own number in that file."""
        which = int(self.first_of_file.searchsorted(group, "right")) - 1
        return which, group - int(self.first_of_file[which])

    @abstractmethod
    def describe(self, group: int) -> Group:
        """Return all that a worker needs to decode a row group."""

    def entry(self, group: int) -> DecodedEntry:
        """Return a row group's entry in the cache, which may not have been filled yet."""
        entry = self._entries.get(group)
        if entry is None:
            if len(self._entries) >= _MAX_ENTRIES:
                self._entries = {}
            entry = self._entries[group] = _entry_of(self._storage, self.describe(group))
        return entry

    def hold(self, indices: Indices) -> AbstractAsyncContextManager[object]:
        """Decode the row groups of these rows on entry, and pin them if they are few."""
        groups = self.group_of(indices)
        present = _distinct(groups)
        if len(present) > _MAX_PINS:
            return self._prepare(present)
        # Shuffled batches start on different row groups, which are so decoded in parallel.
        if len(groups):
            present = np.roll(present, -int(present.searchsorted(groups[0])))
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
        room = (self.cache_bytes or _TEMPORARY_CACHE_BYTES) // 2
        due = groups[cached_at[groups] < max(0, self._cached_bytes - room)]
        if len(due):
            self._cached_bytes += int(self.sizes[due].sum())
            cached_at[due] = self._cached_bytes
            try:
                await map_concurrently(self._decode_absent, self.in_jobs(due.tolist()), most=_JOBS)
            except BaseException:
                cached_at[due] = -1
                raise
        yield

    def in_jobs(self, groups: list[int]) -> list[list[int]]:
        """Divide row groups into runs that are each worth handing to a worker or a thread."""
        mean_bytes = int(self.sizes[groups].sum()) // max(len(groups), 1)
        size = max(1, min(_JOB_GROUPS, _JOB_BYTES // (mean_bytes + 1)))
        return [groups[at : at + size] for at in range(0, len(groups), size)]

    async def _decode_absent(self, groups: list[int]) -> None:
        absent = await to_thread.run_sync(lambda: [n for n in groups if not self.entry(n).exists()])
        if absent:
            await self._decode(absent)

    async def _decode(self, groups: list[int]) -> bool:
        """Fill these entries. Return false if another process is at one of them."""
        described = [self.describe(group) for group in groups]
        # The loader downloads, so that no worker waits for the network.
        await map_concurrently(Group.download, [one for one in described if one.file.remote])
        described = [dataclasses.replace(one, downloaded=True) for one in described]
        job = functools.partial(_fill, self._storage, described)
        workers = current_workers()
        if self._is_small or workers is None or not workers.local:
            return await to_thread.run_sync(job)
        return await workers.call(job)


def _fill(storage: Storage, groups: Sequence[Group]) -> bool:
    filled = [_entry_of(storage, group).try_to_fill() for group in groups]
    return all(filled)


def _entry_of(storage: Storage, group: Group) -> DecodedEntry:
    # With the version in its name, an entry that another release wrote is never misread.
    tag = f"records {VERSION} of {group.tag}, as {group.plan.digest}"
    return storage.decoded_entry(group.file, tag, group.write)


def part_bytes(columns: int) -> int:
    """Return how much to decode at a time. Each column has a fixed cost in each part."""
    return min(max(_PART_BYTES, columns * _COLUMN_PART_BYTES), _MAX_PART_BYTES)


@functools.lru_cache(16)
def digest(names: tuple[object, ...]) -> str:
    """Return a short stand-in for some values, for the ``tag`` of a row group."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()


def _distinct(groups: Indices) -> Indices:
    """Return the distinct numbers in ascending order, without sorting where they lie close."""
    if not len(groups):
        return groups
    low = int(groups.min())
    if int(groups.max()) - low > 8 * len(groups):
        return distinct(groups)
    return np.flatnonzero(np.bincount(groups - low)) + low


Summary = Mapping[str, Any]
"""What all the files of a set agree on, as a manifest keeps it."""


class TableNode(FileNode):
    """Makes samples and batches of row groups. Unpickling it does not load pyarrow."""

    traits = dataclasses.replace(FileNode.traits, needs_workers=False)

    def read_from(
        self, groups: RowGroups, types: Mapping[str, ColumnType], names: Sequence[str]
    ) -> None:
        """Take the columns that have ``types`` from these row groups.

        ``names`` are the columns of a sample in order, with any that ``added_values`` gives.
        """
        self._groups, self._types, self._names = groups, types, names
        self._reader = RowReader(groups)
        self.column_types = {name: kind.description for name, kind in types.items()}
        self.column_dtypes = {
            name: kind.dtype for name, kind in types.items() if kind.dtype is not None
        }

    def added_values(self, indices: Indices) -> dict[str, list[Any]]:
        """Return the values of the columns that the files do not store."""
        return {}

    def added_batch(self, indices: Indices) -> dict[str, Any]:
        """Return the same columns as a batch has them."""
        return {}

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        if not self._types:  # No stored column is read.
            return contextlib.nullcontext()
        return self._reader.hold(self.indices(keys))

    def read_rows(self, indices: Indices) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        columns = self.added_values(indices)
        if self._types:
            columns.update(zip(self._types, self._reader.read(indices).values(), strict=True))
        return records_of(self._names, map(columns.__getitem__, self._names), len(indices))

    def gather(self, keys: Keys, allocate: Allocate) -> dict[str, Any] | None:
        indices = self.indices(keys)
        if not (len(indices) and self._names):
            return None
        columns = self.added_batch(indices)
        if self._types:
            columns |= self._reader.read(indices).batch(self.column_rules, allocate)
        return {name: columns[name] for name in self._names}
