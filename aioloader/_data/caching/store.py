"""Writing a dataset's blocks into a cache, and reading back only those that are still right."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from aioloader._base.arrays import Bytes, Indices
from aioloader._base.context import note_decryption, noting_decryption
from aioloader._base.errors import StorageFailure
from aioloader._data.blocks import Reading, RowBlocks, Skipped, read_block
from aioloader._data.caching import envelope, inputs, probes
from aioloader._data.caching.block import BlockWriter, SampleBlock
from aioloader._data.caching.draws import RepeatTest
from aioloader._data.caching.envelope import DecryptedBlocks, Head, Record
from aioloader._data.caching.freshness import DOUBTED, MISMATCHED, Doubt, Freshness, Place
from aioloader._data.caching.opened_files import EarlierFiles, Recording
from aioloader._data.caching.origins import contents_of
from aioloader._data.caching.probes import Fields, Keeps, Verdict
from aioloader._data.caching.watching import MapWatch
from aioloader._data.node import Node
from aioloader._data.reading import blame, mark_final
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.decoded import DecodedEntry
from aioloader._storage.errors import StorageError

_MOST_CHECKS = 20

Read = Callable[[], list[Any]]


@dataclass
class Notes:
    """What is learnt while samples are computed. Coroutines begin it, and a worker goes on."""

    recording: Recording | None
    keys: set[bytes] = field(default_factory=set)
    """The keys of the encrypted sets that were read."""
    contents: bytes | None = None

    @contextlib.contextmanager
    def taken(self, *, all_threads: bool = False) -> Iterator[None]:
        """Take notes in this context, or with ``all_threads`` in the whole process."""
        # A private cache, which has no recording, loses nothing by encrypting what it need not.
        noting = noting_decryption(self.keys, all_threads=all_threads or self.recording is None)
        with noting, contextlib.ExitStack() as stack:
            if self.recording is not None:
                stack.enter_context(self.recording.running(all_threads=all_threads))
            yield


class StoreOptions(NamedTuple):
    """How a dataset's samples are cached."""

    shared: bool
    """Whether other runs and ranks use the same entries."""
    has_key: bool
    keeps: Keeps
    varies: bool
    awaited: bool
    """Whether coroutines give the samples, which are then never computed to check them."""
    batched: bool
    """Whether user code sees many samples at once, so that each may depend on the others."""

    def notes(self) -> Notes:
        # A key stands for the maps' code, and so for the modules that they import.
        return Notes(Recording(modules=not self.has_key) if self.shared else None)


class BlockStore:
    """Makes and checks entries. It is passed the node below, since each worker has its own."""

    def __init__(
        self,
        inner: Node,
        cache: Cache,
        options: StoreOptions,
        blocks: RowBlocks,
        maps: str,
        watch: MapWatch,
        found: Notes,
    ) -> None:
        """``maps`` is their digest, and ``found`` has what was learnt at open."""
        self.options, self._blocks, self._watch = options, blocks, watch
        self.keys = frozenset(found.keys)
        self.secret = envelope.secret_from(self.keys) if options.shared else os.urandom(32)
        self.freshness = Freshness(
            cache,
            len(blocks),
            self.secret,
            shared=options.shared,
            awaited=options.awaited,
            batched=options.batched,
        )
        self.repeat_test = None
        """For the cache that ``pack`` adds, unless each epoch has entries of its own."""
        if options.keeps and not options.varies:
            self.repeat_test = RepeatTest(inner, options.keeps)
        self._earlier, self._decrypted = EarlierFiles(), DecryptedBlocks()
        if found.recording is not None and not options.awaited:
            self._earlier = EarlierFiles.at_open(maps, found.recording)

    def produce(
        self, inner: Node, place: Place, reading: Reading, read: Read, notes: Notes, file: BinaryIO
    ) -> None:
        """Compute a block with ``read``, and write its entry."""
        options, keys, cells = self.options, self._blocks.keys(place.block), self.freshness.cells
        if notes.contents is None:  # First, since a map may change its input in place.
            notes.contents = self.contents(inner, place.block)
        with self._watch.running():
            states = probes.generator_states() if options.keeps else None
            with notes.taken(all_threads=not self._watch.is_home):
                samples = read()
            block = self._encoded(inner, keys, samples)
            probed = self._probes(inner, place, reading, samples, block)
            if (test := self.repeat_test) is not None and not options.awaited:
                if self._watch.may_draw or probes.generator_states() != states:
                    test.of_block(inner, keys, samples, read)
                else:
                    test.of_samples(inner, keys, samples, batched=options.batched)
        files, is_settled = [], options.has_key or not cells[DOUBTED]
        if notes.recording is not None and options.awaited:
            files = notes.recording.inputs()
        elif notes.recording is not None:
            files, unchanged = self._earlier.added_to(notes.recording)
            if not unchanged:
                is_settled, cells[DOUBTED] = False, 1
        written = 0 if cells[MISMATCHED] else time.time_ns()
        record = Record(self.freshness.run, written, is_settled, notes.contents, files, probed)
        if options.shared and probed:
            record.inputs = inputs.to_keep(inner, keys[list(probed)], len(block))
        stamp = envelope.write(file, record, block, self._secret_for(notes))
        self.freshness.trust(place, stamp)

    def _encoded(self, inner: Node, keys: Indices, samples: list[Any]) -> bytes:
        writer = BlockWriter(self.options.keeps)
        for key, sample in zip(keys.tolist(), samples, strict=True):
            try:
                writer.add(sample)
            except Exception as error:
                raise mark_final(blame(error, inner, key)) from None
        return writer.content()

    def _probes(
        self, inner: Node, place: Place, reading: Reading, samples: list[Any], block: bytes
    ) -> dict[int, Fields]:
        """Choose the rows that a check computes again, and digest what it should get."""
        if self.options.awaited or self.options.varies:
            return {}
        stored = SampleBlock.in_memory(np.frombuffer(block, np.uint8))
        rows = probes.rows_to_probe(stored, place.block)
        chosen = [samples[row] for row in rows]
        if self.options.batched and self.options.shared and rows:
            keys = self._blocks.keys(place.block)[rows]
            chosen = read_block(inner, keys, reading._replace(tolerance="any"))
        return {
            row: probes.fields_of(sample, self.options.keeps)
            for row, sample in zip(rows, chosen, strict=True)
            if not isinstance(sample, Skipped)
        }

    def _secret_for(self, notes: Notes) -> bytes | None:
        if self.options.shared and not notes.keys <= self.keys:
            raise mark_final(
                ValueError(
                    "These samples come from an encrypted set that cache() did not know of when it "
                    "opened, so it cannot encrypt them for a later run. Call cache() with no "
                    "folder, or on a dataset that read_mindrecord() returned, with its maps."
                )
            )
        return self.secret if self.keys or notes.keys else None

    def contents(self, inner: Node, block: int) -> bytes:
        return contents_of(inner, self._blocks.keys(block)) if self.options.shared else b""

    def look(self, inner: Node, place: Place) -> bool | Doubt:
        return self.freshness.look(place, functools.partial(self.contents, inner, place.block))

    def keys_of(self, doubt: Doubt) -> Indices:
        return self._blocks.keys(doubt.place.block)[list(doubt.probes)]

    def judge(self, inner: Node, doubt: Doubt, reading: Reading, read: Read) -> Verdict:
        """Compute the doubt's samples again, from the input that was kept or else with ``read``."""
        if doubt.inputs:
            keys = self.keys_of(doubt)
            read = functools.partial(inputs.compute_from, doubt.inputs, inner, keys, reading)
        stored, rows = list(doubt.probes.values()), len(self._blocks.keys(doubt.place.block))
        try:
            with self._watch.running():
                return probes.judge(
                    stored, read, self.options.keeps, block_rows=rows, may_draw=self._watch.may_draw
                )
        except OSError as error:
            return verdict_after(error)

    def may_serve(self, inner: Node, place: Place, reading: Reading, stamp: int) -> bool:
        """Return whether this writing of an entry is trusted. If not, check it for next time."""
        freshness, options = self.freshness, self.options
        if not freshness.has_doubts or options.varies or freshness.trusts(place, stamp):
            return True
        if options.awaited and not inner.traits.is_async:
            return True  # A worker has not the means, and the loader has checked the entry.
        if isinstance(doubt := self.look(inner, place), Doubt):
            read = functools.partial(read_block, inner, self.keys_of(doubt), reading)
            freshness.conclude(doubt, self.judge(inner, doubt, reading, read))
        return False

    def block_in(self, head: Head, content: Bytes) -> Bytes:
        """Return an entry's block, and tell a later cache that reads it what it came from."""
        if head.is_encrypted:
            note_decryption(*self.keys or [self.secret])
        if (recording := Recording.current()) is not None:
            data = content.data
            if record := envelope.record_of(
                head, lambda at, size: data[at : at + size], self.secret
            ):
                recording.inherited |= {file.path: file for file in record.files}
        return self._decrypted.block_of(head, content, self.secret)


def verdict_after(error: OSError) -> Verdict:
    """Keep a cache of use while its source is offline. Any other error of a check is raised."""
    if not isinstance(error, StorageFailure):
        raise error
    return "unreachable"


class BlockEntry(NamedTuple):
    """One entry of a block, which is made if it is absent or stale. Its methods block."""

    stored: DecodedEntry
    place: Place
    store: BlockStore
    inner: Node
    reading: Reading

    def view(self) -> Bytes:
        """Return the block as a read-only array. Call it for each batch, and keep no part of it."""
        for _ in range(_MOST_CHECKS):
            content = self.stored.view()
            head = Head.at_start_of(content.data)
            if self.store.may_serve(self.inner, self.place, self.reading, head.stamp):
                return self.store.block_in(head, content)
        raise StorageError(
            f"Another job keeps putting other samples into the cache entry {self.place.name}. Give "
            "each job a folder or a key of its own."
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator["BlockReader"]:
        """Lend a reader of the block, which reads no more than it is asked for if it can."""
        with self.stored.opened() as reader:

            def read(start: int, size: int) -> bytes:
                return reader.read([start], [size])[0]

            head = Head.of(read)
            if not head.is_encrypted and self.store.may_serve(
                self.inner, self.place, self.reading, head.stamp
            ):
                yield BlockReader(lambda start, size: read(head.block_at + start, size))
                return
        block = self.view().data
        yield BlockReader(lambda start, size: bytes(block[start : start + size]))


class BlockReader(NamedTuple):
    """Reads ranges of one block."""

    read_one: Callable[[int, int], bytes]

    def read(self, starts: list[int], lengths: list[int]) -> list[bytes]:
        return list(map(self.read_one, starts, lengths))
