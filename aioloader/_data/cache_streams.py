"""The ``cache`` step over maps on data that has no index.

Such data is still read in every epoch, so its order and its states are those of the uncached data.
What is saved is the maps' work, and an entry is named for the very inputs that they were given.
Streamed files are cached a block of rows at a time, before the shuffle. Other samples may come in
any order, so each is looked up by itself.
"""

import contextlib
import copy
import functools
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import anyio
import msgspec
import numpy as np
from anyio import to_thread
from xxhash import xxh3_64_hexdigest, xxh3_128_digest, xxh3_128_hexdigest

from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner, FailedSample
from aioloader._base.errors import DataError, mark_final
from aioloader._base.waiting import task_group
from aioloader._blocks import Skipped, codec
from aioloader._blocks.entry import secret_from
from aioloader._blocks.rows import samples_in
from aioloader._blocks.store import FIRST_THINNED, KIND, Notes, Place, Read, names_in
from aioloader._collate.tree import copied
from aioloader._data.blocks import TOLERANT, label_of, read_block, run_block, steps_in
from aioloader._data.cache import NOT_STORED, CacheStep, places_of_skipped
from aioloader._data.cache_names import FIRST_SAMPLES, MapsName, identify_maps, log_if_missed
from aioloader._data.cursor import Cursor, Scope
from aioloader._data.file_stream import file_stream_under
from aioloader._data.files import encryption_keys
from aioloader._data.keys import Keys, SampleContext, in_bulk, key_at, pick
from aioloader._data.node import Node, Prefetched
from aioloader._data.reading import blame, read_in_process
from aioloader._data.stream_source import Piece, Row
from aioloader._order import Shuffle
from aioloader._order.state import CursorState
from aioloader._storage.cache.api import Cache

# These three decide where blocks end, so changing them loses the entries that users have stored.
_BLOCK_ROWS = 1024
_AWAITED_BLOCK_ROWS = 64
"""Answers may have been paid for, so a job that is stopped loses only a few."""
_BLOCK_BYTES = 1 << 20

_SLOTS = 1 << 15
_DIGEST_BYTES = 16
_ROUNDS_COUNTED = 3

_Ticket: TypeAlias = tuple[str, int] | None
"""The name and the stamp of a block's entry, or ``None`` if it has none."""


class _MapsCache(CacheStep):
    """What the two caches below share. ``inner`` is a chain of maps whose inputs are values."""

    async def _open_for(self, first_values: list[Any], source: object) -> None:
        """Name the maps, having run them on some values to see what they load and keep."""
        notes, maps = replace(self.options.notes(), keys=encryption_keys(self)), MapsName()

        def read_first() -> None:
            if first_values:
                keys = np.arange(len(first_values))
                with notes.taken():
                    read_block(self.inner, keys, TOLERANT, prefetched=first_values)

        if self.shared:
            runner = io_context().coroutines or CoroutineRunner()
            if self.key is not None:
                await runner.run_on_thread(read_first)
                maps = MapsName.of(self.inner, self.key, None)
            else:
                code, _ = await runner.run_on_thread(lambda: identify_maps(self.inner, read_first))
                maps = maps if code is None else MapsName.of(self.inner, None, code)
            names = await to_thread.run_sync(lambda: names_in(self.cache._folder()))
            log_if_missed(self.cache, names, maps.digest)
        # Without the salt, a name would let anyone test a guess at an encrypted row.
        salt = secret_from(notes.keys) if notes.keys else b""
        self._way = salt + ascii([self._order_of_maps(), source]).encode()
        """What turns inputs into samples, besides the maps' code or key."""
        await self._open_store(maps, notes, _SLOTS)

    def _order_of_maps(self) -> list[int]:
        steps = filter(None, (node.identity().step for node in self.walk()))
        labels = [label_of(step) for step in steps]
        if self.key is not None:
            # Maps may come and go, but an earlier cache with this key has entries of its own.
            return [labels.count(("key", self.key))]
        distinct = [label_of(step) for step in steps_in(self.inner)]
        return [distinct.index(label) for label in labels if label in distinct]

    def _place(self, ending: str, number: int) -> Place:
        name = f"{self._maps.digest}-{KIND}-{ending}"
        return Place(name, number, int(ending[-8:], 16) % _SLOTS)

    async def _ensure(self, place: Place, inputs: "_Inputs", values: list[Any]) -> int:
        """Have an entry checked, or made if it is absent or stale. Return its stamp, or else 0."""
        notes = replace(self.options.notes(), contents=inputs.digests)
        if not self.options.awaited:
            work = functools.partial(_ensure_entry, place, inputs, notes)
            return (await run_block(self, inputs.keys, TOLERANT, work, values=values)).value
        # The stage would await the coroutines before a worker could see that there is no need.
        stamp = await to_thread.run_sync(self.store.ensure, place, replace(inputs, node=self))
        if stamp:
            return stamp
        work = functools.partial(_ensure_entry, place, replace(inputs, values=[]), notes)
        with notes.taken():  # The work is sent on once the coroutines have added to these.
            block = run_block(self, inputs.keys, TOLERANT, work, values=values, writes_here=True)
            return (await block).value

    def _stored(self, tickets: Sequence[tuple[_Ticket, int]]) -> list[Any]:
        """Return the sample in each entry and row, or a ``Skipped`` for one that must be mapped."""
        entries, rows = zip(*tickets, strict=True) if tickets else ((), ())
        views = {ticket: ticket and self.store.view_checked(*ticket) for ticket in set(entries)}
        blocks = {ticket: block for ticket, block in views.items() if block is not None}
        numbers = dict.fromkeys(views, -1) | {ticket: at for at, ticket in enumerate(blocks)}
        owners = np.fromiter(map(numbers.__getitem__, entries), np.int64)
        places = np.flatnonzero(owners >= 0)
        found = samples_in(list(blocks.values()), owners[places], np.array(rows, np.int64)[places])
        if len(found) == len(tickets):
            return found
        samples: list[Any] = [NOT_STORED] * len(tickets)
        for place, sample in zip(places.tolist(), found, strict=True):
            samples[place] = sample
        return samples

    async def _map_absent(
        self,
        samples: list[Any],
        keys: Keys,
        values: Sequence[Any],
        context: SampleContext,
        runner: CoroutineRunner,
    ) -> list[Any]:
        """Map, in this process, the values whose samples are not stored, and so learn why not."""
        absent = places_of_skipped(samples)
        if absent:
            below = _context_with(context.pick(absent), [values[at] for at in absent])
            read_now = await read_in_process(self.inner, pick(keys, absent), below, runner)
            for at, sample in zip(absent, read_now, strict=True):
                samples[at] = sample
        return samples


def _context_with(context: SampleContext, values: list[Any]) -> SampleContext:
    own = context.as_own_batch()
    own.batch.prefetched = values
    return own


@dataclass(frozen=True)
class _Inputs:
    """The inputs of one block, as the ``BlockSource`` from which the store makes and checks it."""

    keys: Keys
    values: list[Any]
    """A file's rows, which the stream brings again for any check. Otherwise there are none."""
    packed: Sequence[bytes] = ()
    """Else each input as ``codec`` packs it, if it can, of which the probes' are stored."""
    digests: bytes = b""
    node: Any = None
    """The ``_MapsCache``, which is set where the work is done."""
    can_be_checked = True

    @property
    def rows(self) -> int:
        return len(self.keys)

    def read(self) -> list[Any]:
        return self.read_apart(range(self.rows))

    def probe(self, rows: Sequence[int], inputs: bytes = b"") -> list[Any]:
        if inputs:
            return self._mapped(rows, list(map(codec.unpack, msgspec.msgpack.decode(inputs))))
        return self.read_apart(rows)

    def read_apart(self, rows: Sequence[int]) -> list[Any]:
        if self.values:
            return self._mapped(rows, [_own_copy(self.values[row]) for row in rows])
        if self.packed and all(self.packed[row] for row in rows):
            return self._mapped(rows, [codec.unpack(self.packed[row]) for row in rows])
        # What cannot be checked is made again.
        return [Skipped("Its input could not be stored.", repeatable=True)] * len(rows)

    def _mapped(self, rows: Sequence[int], values: list[Any]) -> list[Any]:
        keys = [key_at(self.keys, row) for row in rows]
        return read_block(self.node.inner, keys, TOLERANT, prefetched=values)

    def inputs(self, rows: Sequence[int], block_bytes: int) -> bytes:
        kept = [self.packed[row] for row in rows] if self.packed else []
        return msgspec.msgpack.encode(kept) if kept and all(kept) else b""

    def contents(self) -> bytes:
        return self.digests

    def accept(self, samples: list[Any], read: Read, *, drew: bool) -> None:
        """Accept any, since the user has asked for this cache."""

    def blame(self, error: Exception, row: int | None = None) -> Exception:
        if row is not None and self.values:
            blame(error, self.node.inner, key_at(self.keys, row), self.values[row])
        elif row is not None:
            blame(error, self.node, key_at(self.keys, row))
        return mark_final(error)


def _own_copy(row: Row) -> Row:
    """Return a row that a map may change in place. Only one that is parsed already needs a copy."""
    return row if isinstance(row[0], bytes) else (copy.deepcopy(row[0]), *row[1:])


def _ensure_entry(place: Place, inputs: _Inputs, notes: Notes, node: _MapsCache, read: Read) -> int:
    return node.store.ensure(place, replace(inputs, node=node), read, notes)


class FileRowsCache(_MapsCache):
    """The samples of maps over streamed files.

    Before the shuffle, a worker checks or makes the entry of each block of rows. A row then goes on
    with two more items: its block's ticket, and its place in the block. If that entry is gone when
    the batch is built, or the sample failed, the row is simply mapped.
    """

    def __init__(self, inner: Node, cache: Cache, key: str | None, *, shared: bool) -> None:
        super().__init__(inner, cache, key, shared=shared, has_block_work=True)
        self._blocks_seen = 0

    async def open(self) -> None:
        await self.inner.open()  # A stream lists its files anew for each pass.
        await super().open()

    async def _open(self) -> None:
        files, rows = file_stream_under(self), []

        async def take_first(piece: Piece) -> None:
            rows.extend(piece.rows)
            reading.cancel()

        if self.shared and not self.options.awaited and len(files.source.names):
            # A damaged file is reported when the stream comes to it.
            with anyio.CancelScope() as reading, contextlib.suppress(DataError):
                await files.source.pieces(0, (), take_first)
        call = files.call
        await self._open_for(rows[:FIRST_SAMPLES], [call.name, sorted(call.arguments.items())])

    def _begin_pass(self) -> None:
        self._blocks_seen = 0

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        return self.inner.cursor(replace(scope, on_rows=self._with_tickets), saved)

    async def _with_tickets(self, rows: list[Row]) -> list[Any]:
        """Return consecutive rows of one file, each with its ticket, once those are known."""
        ticketed: list[Any] = list(rows)

        async def give_tickets(start: int, stop: int, number: int) -> None:
            ticket = await self._ticket_for(rows[start:stop], number)
            ticketed[start:stop] = [(*row, ticket, at) for at, row in enumerate(rows[start:stop])]

        most_rows = _AWAITED_BLOCK_ROWS if self.options.awaited else _BLOCK_ROWS
        start = size = 0
        async with task_group() as group:
            for stop, row in enumerate(rows, 1):
                size += row[1]
                if stop - start == most_rows or size >= _BLOCK_BYTES or stop == len(rows):
                    group.start_soon(give_tickets, start, stop, self._blocks_seen)
                    self._blocks_seen += 1
                    start, size = stop, 0
        return ticketed

    async def _ticket_for(self, rows: list[Row], number: int) -> _Ticket:
        # No sample depends on its file's name. The first row's number tells apart blocks of equal
        # rows, for which a model may be meant to give different answers.
        first = rows[0][3]
        try:
            content = await to_thread.run_sync(codec.pack, [first, *(row[0] for row in rows)])
        except codec.UnstorableError:
            return None
        place = self._place(f"s{xxh3_128_hexdigest(self._way + content)}", number)
        inputs = _Inputs(np.arange(first, first + len(rows)), rows)
        stamp = await self._ensure(place, inputs, list(map(_own_copy, rows)))
        return (place.name, stamp) if stamp else None

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        rows = list(context.values())
        if not self.options.awaited:
            return rows
        samples = await to_thread.run_sync(self._stored, [row[-2:] for row in rows])
        return await self._map_absent(samples, keys, [row[:-2] for row in rows], context, runner)

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        rows = list(context.values())
        if self.options.awaited:
            yield from rows
            return
        with in_bulk(keys):
            samples = self._stored([row[-2:] for row in rows])
        absent = places_of_skipped(samples)
        if not absent:
            yield from samples
            return
        below = _context_with(context.pick(absent), [rows[at][:-2] for at in absent])
        uncached = self.inner.read(pick(keys, absent), below)
        for sample in samples:
            yield next(uncached) if isinstance(sample, Skipped) else sample

    def locate_value(self, key: Any, value: Any) -> str | None:
        # In a worker, what coroutines gave has taken the row's place.
        is_a_row = self.traits.is_async or not self.options.awaited
        return self.inner.locate_value(key, value[:-2]) if is_a_row else None


class SamplesCache(_MapsCache):
    """The samples of maps over any other data with no index, each found by a digest of its input.

    The loader's process reads a batch's inputs from ``source``, and looks them up. Those that are
    new make one entry, which a worker computes. All the samples then travel with the task.

    Equal inputs in one epoch each have their own sample, since a model may be asked the same thing
    several times on purpose.
    """

    def __init__(
        self, maps: Sequence[Node], source: Node, cache: Cache, key: str | None, *, shared: bool
    ) -> None:
        """``maps`` are listed from the last to the first, whose part ``source`` replaces."""
        self._text = maps[0].describe()
        super().__init__(maps[0], cache, key, shared=shared)
        chain: Node = Prefetched()
        for step in reversed(maps):
            twin = copy.copy(step)
            twin.parts = (chain,)
            chain = twin
        self.traits = replace(
            self.traits,
            is_async=True,
            is_prefetched=True,
            is_stored=source.traits.is_stored,
            has_block_work=True,
            awaits_in_bulk=False,
        )
        self.parts = (chain, source)
        self._index = _Index()
        self._stores = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_index": _Index()}

    @property
    def source(self) -> Node:
        return self.parts[1]

    def describe(self) -> str:
        return self._text + super().describe().removeprefix(self.inner.describe())

    async def open(self) -> None:
        await self.source.open()
        await super().open()
        if self.shared:
            await to_thread.run_sync(self._find_new_entries)

    async def _open(self) -> None:
        await self._open_for([], None)

    def _begin_pass(self) -> None:
        self._index.begin_pass()

    def _find_new_entries(self) -> None:
        """Add what other runs and ranks have stored to the index."""
        start = f"{self._maps.digest}-{KIND}-{self._own_ending('')}"
        for name in sorted(names_in(self.cache._folder())):
            if name.startswith(start) and name not in self._index.entries:
                place = self._next_place(name.rpartition("-")[2])
                self._index.add(place, self.store.recorded_contents(place))

    def _own_ending(self, digest: str) -> str:
        return f"m{xxh3_64_hexdigest(self._way)}{digest}"

    def _next_place(self, ending: str) -> Place:
        # These blocks are as small as batches, so only the first has all its probes.
        count = len(self._index.entries)
        return self._place(ending, count and FIRST_THINNED + count)

    def cursor(self, scope: Scope, saved: CursorState | None) -> Cursor:
        # A shuffle cuts other rows in each epoch, which would fill the disk and never be found.
        self._stores = not (self.source.traits.is_packed and scope.shuffle is not Shuffle.FALSE)
        return self.source.cursor(scope, saved)

    def rows_in_a_pass(self) -> int:
        return self.source.rows_in_a_pass()

    def hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self.source.hold(keys)

    def name_of(self, key: Any) -> Any:
        return self.source.name_of(key)

    def locate(self, key: Any) -> str | None:
        return self.source.locate(key)

    def origins(self, key: Any, trace: Any) -> list[dict[str, Any]]:
        return self.source.origins(key, trace)

    def locate_value(self, key: Any, value: Any) -> str | None:
        # In a worker, the sample has taken the place of the source's value.
        return self.source.locate_value(key, value) if self.traits.is_async else None

    def read(self, keys: Keys, context: SampleContext) -> Iterator[Any]:
        return context.values()

    async def prefetch(
        self, keys: Keys, context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        results = await read_in_process(self.source, keys, context, runner)
        good = [at for at, one in enumerate(results) if not isinstance(one, FailedSample)]
        if not good:
            return results
        keys, context, values = pick(keys, good), context.pick(good), [results[at] for at in good]
        if self._stores:
            samples = await self._look_up(keys, values, context, runner)
        else:
            block = run_block(self, keys, TOLERANT, _read_only, values=list(map(copied, values)))
            samples = (await block).value
        samples = await self._map_absent(samples, keys, values, context, runner)
        for at, sample in zip(good, samples, strict=True):
            results[at] = sample
        return results

    async def _look_up(
        self, keys: Keys, values: list[Any], context: SampleContext, runner: CoroutineRunner
    ) -> list[Any]:
        """Return the stored samples of these inputs, having stored those that are new."""
        index = self._index

        def find() -> tuple[list[bytes], list[bytes], list[int], list[tuple[_Ticket, int]]]:
            packed, digests = map(list, zip(*map(_packed_and_digest, values), strict=True))
            turns = [0] * len(keys)
            if not self.source.traits.is_endless:
                rounds = [(context.batch.epoch, salt) for salt in context.salts]
                turns = list(map(index.count_use, rounds, digests))
            return packed, digests, turns, list(map(self._find, digests, turns))

        # A check runs the user's maps, and the index is not safe for two threads.
        packed, digests, turns, tickets = await runner.run_on_thread(find)
        new = [at for at, (ticket, _) in enumerate(tickets) if ticket is None]
        if new:
            joined = b"".join(digests[at] for at in new)
            digest = xxh3_128_hexdigest(self._way + joined + ascii(pick(turns, new)).encode())
            place = self._next_place(self._own_ending(digest))
            kept = [] if self.options.awaited else [packed[at] for at in new]
            # A map may change its input in place, and one that then fails is run a second time.
            given = [copied(values[at]) for at in new]
            stamp = await self._ensure(place, _Inputs(pick(keys, new), [], kept, joined), given)
            if stamp:
                await runner.run_on_thread(lambda: index.add(place, joined, stamp))
                for row, at in enumerate(new):
                    tickets[at] = (place.name, stamp), row
        return await to_thread.run_sync(self._stored, tickets)

    def _find(self, digest: bytes, turn: int) -> tuple[_Ticket, int]:
        """Return the ticket and the row of an input's sample. Each entry is checked once a pass."""
        index = self._index
        while turn < len(index.rows.get(digest, ())):
            name, row = index.rows[digest][turn]
            if name not in index.stamps:
                place, digests = index.entries[name]
                keys = np.arange(len(digests) // _DIGEST_BYTES)
                inputs = _Inputs(keys, [], digests=digests, node=self)
                index.stamps[name] = self.store.ensure(place, inputs)
            if index.stamps[name]:
                return (name, index.stamps[name]), row
            index.remove(name)
        return None, 0


class _Index:
    """Says in which entries and rows the samples of an input are. It is the loader's process's."""

    def __init__(self) -> None:
        self.rows: dict[bytes, list[tuple[str, int]]] = {}
        self.entries: dict[str, tuple[Place, bytes]] = {}
        """By name, each entry's place and the digests of its inputs, end to end."""
        self.stamps: dict[str, int] = {}
        """The entries that this pass has checked."""
        self._uses: dict[object, Counter[bytes]] = {}

    def begin_pass(self) -> None:
        self.stamps, self._uses = {}, {}

    def add(self, place: Place, digests: bytes, stamp: int = 0) -> None:
        if stamp:
            self.stamps[place.name] = stamp
        if place.name not in self.entries:
            self.entries[place.name] = place, digests
            for row, digest in enumerate(_split(digests)):
                self.rows.setdefault(digest, []).append((place.name, row))

    def remove(self, name: str) -> None:
        del self.stamps[name]
        for digest in set(_split(self.entries.pop(name)[1])):
            self.rows[digest] = [one for one in self.rows[digest] if one[0] != name]

    def count_use(self, epoch: object, digest: bytes) -> int:
        """Return how often an input has come before in an epoch, or in a round of a repeat."""
        if epoch not in self._uses:
            self._uses[epoch] = Counter()
            if len(self._uses) > _ROUNDS_COUNTED:
                del self._uses[next(iter(self._uses))]
        self._uses[epoch][digest] += 1
        return self._uses[epoch][digest] - 1


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)]


def _packed_and_digest(value: Any) -> tuple[bytes, bytes]:
    """Return an input's stored form, or nothing if it has none, and a digest of it."""
    with contextlib.suppress(codec.UnstorableError):
        packed = codec.pack(value)
        return packed, xxh3_128_digest(packed)
    try:
        # Equal pickles are equal values. This one is only digested, and never loaded.
        return b"", xxh3_128_digest(pickle.dumps(value, 5))
    except Exception as error:
        message = (
            f"cache() finds a sample by its input, and cannot look into this one: {error}. Give "
            "the maps before cache() plain data, or objects that can be pickled."
        )
        raise mark_final(TypeError(message)) from None


def _read_only(node: Node, read: Read) -> list[Any]:
    return read()
