"""A set of any format, read through its manifest."""

import contextlib
import copy
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices, edges_of, grouped
from aioloader._base.column_rules import is_uncounted
from aioloader._base.layout import Layout
from aioloader._base.waiting import task_group
from aioloader._formats.common import check_columns, map_concurrently, run_of
from aioloader._formats.manifest.contents import damaged
from aioloader._formats.manifest.open_shards import OpenShards
from aioloader._formats.manifest.shards import ShardList
from aioloader._formats.registry import FORMATS
from aioloader._formats.source import Listing, Source, SummarizingSource
from aioloader._storage.cancellation import run_cancellable
from aioloader._storage.protocol import File, Location
from aioloader._storage.scheduler import Priority, current_scheduler
from aioloader._storage.storage import Storage

_MOST_COUNTED_SHARDS = 256


class ManifestSource:
    """A ``Source`` that has the same layout and samples as its format's own over the same files.

    Opening a remote set reads the manifest alone. Each shard then becomes a source of its own
    when it is first needed. The loader's process asks the server about it, and leaves the
    answers in the cache for the workers.

    A local set is opened whole, as one source, since a full shuffle needs every shard at once.
    """

    layout: Layout

    def __init__(
        self,
        location: Location,
        columns: Sequence[str] | None,
        storage: Storage,
        *,
        format: str,
        **options: Any,
    ) -> None:
        self._location, self._columns, self._storage = location, columns, storage
        self._format, self._options = format, options
        self._whole: Source | None = None
        self._new_source([])  # The format's constructor checks the arguments.

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        dtypes = self._shards.manifest.dtypes
        return {name: np.dtype(dtypes[name]) for name in self.schema if name in dtypes}

    @property
    def column_rules(self) -> Any:
        """How to collate the columns that have nulls, if the format says."""
        return getattr(self._whole or self._new_source([]), "column_rules", {})

    @property
    def schema(self) -> Mapping[str, str]:
        schema = self._shards.manifest.schema
        names = schema if self._columns is None else self._columns
        return {name: schema.get(name, "unknown") for name in names}

    @property
    def files(self) -> Sequence[File]:
        if self._whole is not None:
            return self._whole.files
        return [self._shards.unchecked(number) for number in range(len(self._shards))]

    @property
    def names(self) -> Sequence[str]:
        return self._shards.names

    @property
    def encryption_key(self) -> bytes | None:
        """The key of an encrypted set. Remote shards open late, so any key given counts."""
        if self._whole is None:
            return self._options.get("key")
        key: bytes | None = getattr(self._whole, "encryption_key", None)
        return key

    def listing(self) -> Listing:
        return self._shards.listing()

    @property
    def listed_shards(self) -> list[tuple[str, int, str]]:
        """Each shard's name, size and fingerprint, which do not change when others are added."""
        shards = zip(self.names, self._shards.manifest.shards, strict=True)
        return [(name, shard.size, shard.fingerprint) for name, shard in shards]

    def late_versions(self, indices: Indices) -> list[str]:
        """Return the versions of these rows' shards that ``files`` could not give, blocking."""
        if self._whole is not None:
            return []
        files = run_cancellable(map_concurrently, self._shards.find, list(self._split(indices)))
        return [file.version for file in files]

    async def open(self) -> None:
        shared = self._storage.sharing_notes()
        self._shards = shards = await ShardList.load(shared, self._location, self._format)
        self._check_columns()
        if (summary := shards.manifest.summary) is not None:
            await to_thread.run_sync(self._block_sizes, np.ones(1, np.int64))  # This checks it.
            self._options = {**self._options, "summary": summary}
        if shards.file.remote:
            await to_thread.run_sync(self._lay_out)
            self._storage, self._open_shards = shared, OpenShards()
            if summary is not None and "nulls" not in summary:
                await self._count_nulls(summary)
        else:
            self._whole = await self._open(range(len(shards)))
            self.layout = self._whole.layout

    async def _count_nulls(self, summary: dict[str, Any]) -> None:
        """Ask a small set's footers for the nulls that a manifest of version 1 does not record."""
        if len(self._shards) > _MOST_COUNTED_SHARDS:
            return
        rules = await to_thread.run_sync(lambda: self.column_rules)
        if any(is_uncounted(rules.get(name)) for name in self.schema):
            whole = await self._open(range(len(self._shards)))
            assert isinstance(whole, SummarizingSource)
            nulls = (await to_thread.run_sync(whole.summary))["nulls"]
            self._options["summary"] = {**summary, "nulls": nulls}

    def select(self, columns: Sequence[str]) -> Self:
        twin = copy.copy(self)
        twin._columns, twin._open_shards = tuple(columns), OpenShards()
        twin._new_source([])
        twin._check_columns()
        if self._whole is not None:
            twin._whole = self._whole.select(columns)
        return twin

    def hold(self, indices: Indices) -> contextlib.AbstractAsyncContextManager[object]:
        return self._hold(indices) if self._whole is None else self._whole.hold(indices)

    def read(self, indices: Indices) -> list[Any]:
        if self._whole is not None:
            return self._whole.read(indices)
        samples: list[Any] = [None] * len(indices)
        for source, positions, rows in self._route(indices):
            for position, sample in zip(positions.tolist(), source.read(rows), strict=True):
                samples[position] = sample
        return samples

    def gather(self, indices: Indices, allocate: Allocate) -> Any | None:
        if self._whole is not None:
            return self._whole.gather(indices, allocate)
        routes, batches = self._route(indices), []
        for source, _, rows in routes:
            if (batch := source.gather(rows, allocate if len(routes) == 1 else np.empty)) is None:
                return None
            batches.append(batch)
        if len(batches) < 2:
            return batches[0] if batches else None
        order = np.concatenate([positions for _, positions, _ in routes]).argsort()
        return _merged(batches, order, allocate)

    def locate(self, index: int) -> str:
        if self._whole is not None:
            return self._whole.locate(index)
        number = int(run_of(self._first_rows, np.array([index]))[0])
        row = index - int(self._first_rows[number])
        if (source := self._open_shards.get(number)) is not None:
            return source.locate(row)
        return f"row {row} of {self._shards.name(number)}"

    def _new_source(self, files: list[File]) -> Source:
        kind = FORMATS[self._format].source_class()
        source: Source = kind(files, self._columns, self._storage, **self._options)
        return source

    def _check_columns(self) -> None:
        if self._columns is not None and FORMATS[self._format].has_schema:
            check_columns(self._columns, self._shards.manifest.schema, self._shards.file.name)

    def _block_sizes(self, block_rows: Indices) -> tuple[int, int]:
        """Return the layout's ``window`` and ``block_bytes`` for the columns that are read."""
        manifest = self._shards.manifest
        if manifest.summary is None:
            return manifest.window, manifest.block_bytes
        kind = FORMATS[self._format].source_class()
        try:
            window, block_bytes = kind.block_sizes(manifest.summary, self._columns, block_rows)
        except (AttributeError, KeyError, TypeError):
            raise damaged(self._shards.file.name, "its summary has the wrong form") from None
        return window, block_bytes

    def _lay_out(self) -> None:
        manifest = self._shards.manifest
        blocks = [shard.block_rows for shard in manifest.shards]
        block_rows = np.fromiter(itertools.chain.from_iterable(blocks), np.int64)
        file_rows = np.fromiter(map(sum, blocks), np.int64)
        window, block_bytes = self._block_sizes(block_rows)
        self._first_rows = edges_of(file_rows)
        self.layout = Layout(
            file_rows,
            block_rows,
            window,
            costly=True,
            block_bytes=block_bytes,
            cache_bytes=self._storage.cache_bytes,
        )

    async def _open(self, numbers: Sequence[int]) -> Source:
        """Open these shards as one source, and check that their rows are as listed."""
        files = await map_concurrently(self._shards.find, numbers)
        source = self._new_source(files)
        await source.open()
        for number, file, rows in zip(numbers, files, source.layout.file_rows, strict=True):
            if rows != (listed := sum(self._shards.manifest.shards[number].block_rows)):
                raise self._shards.changed(file, f"it had {listed:,} rows and now has {rows:,}")
        return source

    async def _open_shard(self, number: int) -> Source:
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"shard {number} of {id(self)}"):
                if (source := self._open_shards.get(number)) is None:
                    source = await self._open([number])
                    self._open_shards.add(number, source)
        return source

    def _split(self, indices: Indices) -> dict[int, tuple[Indices, Indices]]:
        """Map each shard's number to its positions in the batch, and its own rows there."""
        return {
            number: (positions, indices[positions] - self._first_rows[number])
            for number, positions in grouped(run_of(self._first_rows, indices))
        }

    async def _sources(self, numbers: Sequence[int]) -> dict[int, Source]:
        """Return these shards' sources, and open at once all that are not yet open."""
        sources = self._open_shards.among(numbers)
        if missing := [number for number in numbers if number not in sources]:
            sources |= zip(missing, await map_concurrently(self._open_shard, missing), strict=True)
        return sources

    def _route(self, indices: Indices) -> list[tuple[Source, Indices, Indices]]:
        split = self._split(indices)
        if len(sources := self._open_shards.among(split)) < len(split):
            sources = run_cancellable(self._sources, list(split))
        return [(sources[number], *places) for number, places in split.items()]

    @contextlib.asynccontextmanager
    async def _hold(self, indices: Indices) -> AsyncIterator[None]:
        split = self._split(indices)
        # Taking a place in the cache's queue first keeps a batch's turn while its shards open.
        with current_scheduler() as scheduler, scheduler.holding(Priority.take()):
            sources = await self._sources(list(split))
            async with contextlib.AsyncExitStack() as stack:
                async with task_group() as group:
                    for number, (_, rows) in split.items():
                        group.start_soon(stack.enter_async_context, sources[number].hold(rows))
                yield


def _merged(batches: Sequence[Any], order: Indices, allocate: Allocate) -> Any | None:
    """Join gathered batches, with their rows in this order, or return ``None`` if they differ."""
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, dict):
        columns = {key: _merged([one[key] for one in batches], order, allocate) for key in first}
        return None if any(column is None for column in columns.values()) else columns
    if isinstance(first, np.ndarray):
        if any((one.shape[1:], one.dtype) != (first.shape[1:], first.dtype) for one in batches):
            return None
        merged = allocate((len(order), *first.shape[1:]), first.dtype)
        return np.concatenate(batches).take(order, axis=0, out=merged, mode="clip")
    values = list(itertools.chain.from_iterable(batches))
    is_text = all(isinstance(value, str | bytes) for value in values)
    return [values[at] for at in order.tolist()] if is_text else None
