"""Reading a set of any format through its manifest."""

import contextlib
import dataclasses
import itertools
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Allocate, Indices, grouped
from aioloader._base.column_rules import is_uncounted
from aioloader._base.layout import Layout
from aioloader._base.native import run_of
from aioloader._base.processes import fork_safe
from aioloader._base.waiting import task_group
from aioloader._data.files import FileNode, Listing, check_columns
from aioloader._data.keys import Keys
from aioloader._data.node import Identity
from aioloader._data.routing import Route, Router
from aioloader._formats.manifest.stored import ShardList, SummarizingNode, damaged
from aioloader._storage.bulk import map_concurrently
from aioloader._storage.protocol import File, Location
from aioloader._storage.scheduler import Priority, current_scheduler, run_cancellable
from aioloader._storage.storage import Storage

if TYPE_CHECKING:
    from aioloader._formats.registry import Format

_MOST_COUNTED_SHARDS = 256
"""The most shards whose footers are read at open, for the nulls that an old manifest lacks."""

# An open shard takes a few kilobytes, and its index up to 16 bytes a row.
_MOST_OPEN_SHARDS = 16_384
_MOST_OPEN_ROWS = 16_000_000
_FEWEST_OPEN_SHARDS = 64
"""This many stay open however large they are, or a shuffle window would reopen its own."""


class ManifestNode(FileNode):
    """A set with the same layout and samples as its format's own node over the same files.

    A local set is opened whole, as one node, since a full shuffle needs every shard at once.

    Opening a remote set reads the manifest alone. Each shard becomes a node of its own when it is
    first needed, and a ``Router`` divides each batch between those. The loader's process asks the
    server about a shard, and leaves the answers in the cache for the workers.

    The shards are not this node's ``parts``, because there may be a million of them, and whatever
    walks the tree would open them all.
    """

    def __init__(
        self,
        location: Location,
        columns: Sequence[str] | None,
        storage: Storage,
        format: "Format",
        options: Mapping[str, Any],
    ) -> None:
        """``options`` are the other arguments of the format's node."""
        super().__init__(location, columns, storage)
        self._location = location
        self._format = format
        self._options = options
        self._whole: FileNode | None = None
        """The node over all the files of a local set."""
        self._open_shards = _OpenShards()
        # Making a node also has the format's constructor check the arguments.
        like = self._new_node([])
        self.depends_on = like.depends_on
        self.traits = dataclasses.replace(self.traits, needs_workers=like.traits.needs_workers)

    @property
    def files(self) -> Sequence[File]:  # type: ignore[override]
        if self._whole is not None:
            return self._whole.files
        return [self._shards.unchecked(number) for number in range(len(self._shards))]

    @property
    def names(self) -> Sequence[str]:
        return self._shards.names

    def listing(self) -> Listing:
        return self._shards.listing()

    def listed_shards(self) -> list[tuple[str, int, str]] | None:
        if self._whole is not None:
            return None
        shards = zip(self.names, self._shards.manifest.shards, strict=True)
        return [(name, shard.size, shard.fingerprint) for name, shard in shards]

    def late_versions(self, indices: Indices) -> list[str]:
        if self._whole is not None:
            return []
        numbers = [route.part for route in self._routes(indices)]
        files = run_cancellable(map_concurrently, self._shards.find, numbers)
        return [file.version for file in files]

    async def open_files(self) -> Layout:
        shared_storage = self.storage.sharing_notes()
        self._shards = await ShardList.load(shared_storage, self._location, self._format.name)
        manifest = self._shards.manifest
        self.column_types = manifest.schema
        try:
            self.column_dtypes = {name: np.dtype(text) for name, text in manifest.dtypes.items()}
        except (TypeError, ValueError, SyntaxError):
            raise damaged(self._shards.file.name, "it has an unknown dtype") from None
        self._check_columns()
        if manifest.summary is not None:
            await to_thread.run_sync(self._block_sizes, np.ones(1, np.int64))  # This checks it.
            self._options = {**self._options, "summary": manifest.summary}
        if not self._shards.file.remote:
            whole = self._whole = await self._open_together(range(len(self._shards)))
            self.column_rules, self.encryption_key = whole.column_rules, whole.encryption_key
            return await to_thread.run_sync(whole.layout)
        layout = await to_thread.run_sync(self._remote_layout)
        self.storage = shared_storage
        # No shard is open yet, so the set counts as encrypted if a key was given.
        self.encryption_key = self._options.get("key")
        if manifest.summary is not None:
            await self._find_column_rules(manifest.summary)
        return layout

    def select(self, columns: Sequence[str]) -> Self:
        twin = super().select(columns)
        twin._open_shards = _OpenShards()
        twin._new_node([])  # The format's constructor checks the columns.
        twin._check_columns()
        if self._whole is not None:
            twin._whole = self._whole.select(columns)
        return twin

    def hold(self, keys: Keys) -> contextlib.AbstractAsyncContextManager[object]:
        if self._whole is not None:
            return self._whole.hold(keys)
        return self._hold_remote(self.indices(keys))

    def read_rows(self, indices: Indices) -> list[Any]:
        if self._whole is not None:
            return self._whole.read_rows(indices)
        return self._router_for(indices).read_rows() if len(indices) else []

    def gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        if self._whole is not None:
            return self._whole.gather(keys, allocate)
        return self._router_for(self.indices(keys)).gather(keys, allocate) if len(keys) else None

    def locate(self, key: Any) -> str:
        if self._whole is not None:
            return self._whole.locate(key)
        number, row = self.file_and_row(key)
        shard = self._open_shards.among([number]).get(number)
        if shard is None:
            return f"row {row} of {self._shards.name(number)}"
        return shard.locate(row)

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        number, row = self.file_and_row(key)
        return [{"source": None, "file": self._shards.name(number), "row": row}]

    def _new_node(self, files: list[File]) -> FileNode:
        return self._format.node(files, self.columns, self.storage, **self._options)

    def _check_columns(self) -> None:
        if self.columns is not None and self._format.has_schema:
            check_columns(self.columns, self.column_types, self._shards.file.name)

    def _block_sizes(self, block_rows: Indices) -> tuple[int, int]:
        """Return the layout's ``window`` and ``block_bytes`` for the columns that are read."""
        manifest = self._shards.manifest
        if manifest.summary is None:
            return manifest.window, manifest.block_bytes
        kind = cast(SummarizingNode, self._format.node)
        try:
            return kind.block_sizes(manifest.summary, self.columns, block_rows)
        except (AttributeError, KeyError, TypeError):
            raise damaged(self._shards.file.name, "its summary has the wrong form") from None

    def _remote_layout(self) -> Layout:
        blocks = [shard.block_rows for shard in self._shards.manifest.shards]
        block_rows = np.fromiter(itertools.chain.from_iterable(blocks), np.int64)
        file_rows = np.fromiter(map(sum, blocks), np.int64)
        window, block_bytes = self._block_sizes(block_rows)
        return Layout(
            file_rows,
            block_rows,
            window,
            costly=True,
            block_bytes=block_bytes,
            cache_bytes=self.storage.cache_bytes,
        )

    async def _find_column_rules(self, summary: dict[str, Any]) -> None:
        """Work out how to collate a remote set's nulls, from its summary if that is enough."""

        def rules_in_summary() -> Any:
            return cast(SummarizingNode, self._new_node([])).rules_in_summary()

        self.column_rules = await to_thread.run_sync(rules_in_summary)
        # A manifest of version 1 records no nulls, but a small set's footers can be asked.
        if "nulls" in summary or len(self._shards) > _MOST_COUNTED_SHARDS:
            return
        if any(is_uncounted(self.column_rules.get(name)) for name in self.schema):
            whole = cast(SummarizingNode, await self._open_together(range(len(self._shards))))
            nulls = (await to_thread.run_sync(whole.summary))["nulls"]
            self._options = {**self._options, "summary": {**summary, "nulls": nulls}}
            self.column_rules = await to_thread.run_sync(rules_in_summary)

    async def _open_together(self, numbers: Sequence[int]) -> FileNode:
        """Open these shards as one node, and check that they have the rows that are listed."""
        files = await map_concurrently(self._shards.find, numbers)
        node = self._new_node(files)
        await node.open()
        for number, file, rows in zip(numbers, files, np.diff(node.first_rows), strict=True):
            listed = sum(self._shards.manifest.shards[number].block_rows)
            if rows != listed:
                raise self._shards.changed(file, f"it had {listed:,} rows and now has {rows:,}")
        return node

    async def _open_shard(self, number: int) -> FileNode:
        with current_scheduler() as scheduler:
            async with scheduler.single_flight(f"shard {number} of {id(self)}"):
                shard = self._open_shards.among([number]).get(number)
                if shard is None:
                    shard = await self._open_together([number])
                    self._open_shards.add(number, shard)
        return shard

    async def _opened_shards(self, numbers: Sequence[int]) -> dict[int, FileNode]:
        """Return these shards' nodes, having opened at once all that were not open."""
        shards = self._open_shards.among(numbers)
        missing = [number for number in numbers if number not in shards]
        if missing:
            shards |= zip(missing, await map_concurrently(self._open_shard, missing), strict=True)
        return shards

    def _routes(self, indices: Indices) -> list[Route]:
        """Divide rows among the shards. A route's ``part`` is its shard's number in the set."""
        return [
            Route(number, indices[rows] - self.first_rows[number], rows)
            for number, rows in grouped(run_of(self.first_rows, indices))
        ]

    def _router_for(self, indices: Indices) -> "_BatchRouter":
        """Return the router that reads these rows, blocking while their shards are opened."""
        routes = self._routes(indices)
        numbers = [route.part for route in routes]
        shards = self._open_shards.among(numbers)
        if len(shards) < len(numbers):
            shards = run_cancellable(self._opened_shards, numbers)
        return _BatchRouter(shards, routes)

    @contextlib.asynccontextmanager
    async def _hold_remote(self, indices: Indices) -> AsyncIterator[None]:
        routes = self._routes(indices)
        # Taking a place in the cache's queue first keeps a batch's turn while its shards open.
        with current_scheduler() as scheduler, scheduler.holding(Priority.take()):
            shards = await self._opened_shards([route.part for route in routes])
            async with contextlib.AsyncExitStack() as stack:
                async with task_group() as group:
                    for route in routes:
                        hold = shards[route.part].hold(route.keys)
                        group.start_soon(stack.enter_async_context, hold)
                yield


class _BatchRouter(Router):
    """The open shards of one batch, and the rows of the batch that each of them holds."""

    def __init__(self, shards: Mapping[int, FileNode], routes: Sequence[Route]) -> None:
        self._shards = [shards[route.part] for route in routes]
        self._routes = [Route(part, one.keys, one.rows) for part, one in enumerate(routes)]
        # All shards have the same traits, and joining many for each batch would take a while.
        super().__init__(self._shards[:1])
        self.parts = tuple(self._shards)

    def describe(self) -> str:
        return "<the shards of one batch>"

    def identity(self) -> Identity:
        return Identity()

    def route(self, keys: Keys) -> list[Route]:
        return self._routes

    def read_rows(self) -> list[Any]:
        """Return the batch's samples, with one call for each shard."""
        samples: list[Any] = [None] * sum(len(route.rows) for route in self._routes)
        for shard, route in zip(self._shards, self._routes, strict=True):
            own = shard.read_rows(np.asarray(route.keys))
            for row, sample in zip(route.rows.tolist(), own, strict=True):
                samples[row] = sample
        return samples


class _OpenShards:
    """The shards that one process has used most recently, by number. Any thread may use it.

    A pickled copy is empty, so each worker opens the shards that it needs.
    """

    def __init__(self) -> None:
        self._shards: OrderedDict[int, FileNode] = OrderedDict()
        self._rows = 0
        self._lock = fork_safe(threading.Lock())

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def among(self, numbers: Iterable[int]) -> dict[int, FileNode]:
        """Return those of these shards that are open."""
        with self._lock:
            found = {number: self._shards[number] for number in numbers if number in self._shards}
            for number in found:
                self._shards.move_to_end(number)
        return found

    def add(self, number: int, shard: FileNode) -> None:
        with self._lock:
            if number not in self._shards:
                self._shards[number] = shard
                self._rows += len(shard)
            while self._is_overfull():
                _, oldest = self._shards.popitem(last=False)
                self._rows -= len(oldest)

    def _is_overfull(self) -> bool:
        most = _FEWEST_OPEN_SHARDS if self._rows > _MOST_OPEN_ROWS else _MOST_OPEN_SHARDS
        return len(self._shards) > most
