"""Keeping blocks of samples in a cache, and serving only those that are still right.

An entry's name stands for the maps and for the rows that they were given, which catches most
changes. The rest are caught by its record, before a run first uses it: the files that the maps
opened must be unchanged, and a few samples, the *probes*, must come out the same again.
"""

import contextlib
import enum
import functools
import itertools
import logging
import mmap
import operator
import os
import struct
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from aioloader._base import native
from aioloader._base.arrays import Bytes
from aioloader._base.context import io_context, note_decryption, noting_decryption
from aioloader._base.errors import StorageFailure, printable
from aioloader._blocks import Skipped
from aioloader._blocks.entry import (
    DecryptedBlocks,
    Fields,
    Head,
    Keeps,
    ReadRange,
    Record,
    SampleBlock,
    encoded,
    fields_of,
    reader_of,
    secret_from,
    write_entry,
)
from aioloader._blocks.watching import (
    EarlierFiles,
    MapWatch,
    Recording,
    first_changed,
    generator_states,
)
from aioloader._storage.cache import entries, views
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.decoded import DecodedEntry, LostEntryError, SizeGuess
from aioloader._storage.errors import StorageError

T = TypeVar("T")

logger = logging.getLogger("aioloader")

KIND = "samples"
"""What an entry's name has after the digest of its maps."""

Read: TypeAlias = Callable[[], list[Any]]
"""Computes some samples, and returns each or a ``Skipped``."""
Verdict: TypeAlias = Literal["same", "changed", "fails", "unreachable"]
"""What the probes showed. If it is ``unreachable``, the storage would not give their input."""

_FIRST_GUESS_BYTES = 1 << 20
_MOST_CHECKS = 20
_VERSION = struct.Struct("=qq")
"""A file's size and modification time, as the compiled core gives them."""
_BLOCKS_PROBED_PER_PEER = 2
_REPLACEMENTS_IN_A_CONTEST = 2
"""A peer may replace an entry once for a good reason, such as a file that was edited."""
_FEWEST_REPEATS = 3
_MOST_REPEATS = 256
FIRST_THINNED = 64
"""From this block on, small blocks get fewer probes."""
_ROWS_FOR_TWO_PROBES = 32
_ROWS_FOR_ONE_PROBE = 16


class Place(NamedTuple):
    """Says which entry is meant."""

    name: str
    number: int
    """The block's place among the dataset's. Of small blocks, only the first are all probed."""
    slot: int
    """Where the run remembers that it has checked the entry. Two that share one are rechecked."""


class BlockSource(Protocol):
    """The maps and the input of one block, as the store needs them. Its methods block."""

    @property
    def rows(self) -> int: ...

    @property
    def can_be_checked(self) -> bool:
        """False in a worker that lacks the coroutines, whose loader has checked the entry."""

    def read(self) -> list[Any]:
        """Compute all the samples."""

    def probe(self, rows: Sequence[int], inputs: bytes = b"") -> list[Any]:
        """Compute a few samples, from their ``inputs`` if those were kept."""

    def read_apart(self, rows: Sequence[int]) -> list[Any]:
        """Compute a few samples without the others, with a ``Skipped`` for any that fails."""

    def inputs(self, rows: Sequence[int], block_bytes: int) -> bytes:
        """Return the input of these rows to keep with the block, or nothing to read it again."""

    def contents(self) -> bytes:
        """Digest whatever the entry's name leaves out of the input."""

    def accept(self, samples: list[Any], read: Read, *, drew: bool) -> None:
        """Raise if samples that ``read`` has just given may not be kept.

        ``drew`` says that a global random generator has moved meanwhile.
        """

    def blame(self, error: Exception, row: int | None = None) -> Exception:
        """Return an error that no loader skips, with the name of any sample that caused it."""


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
    awaited: bool
    """Whether coroutines give the samples, which are then never computed to check them."""
    batched: bool
    """Whether user code sees many samples at once, so that each may depend on the others."""
    keeps: Keeps = None
    varies: bool = False
    """Whether each epoch has entries of its own, which no later pass need check."""

    def notes(self) -> Notes:
        # A key stands for the maps' code, and so for the modules that they import.
        return Notes(Recording(modules=not self.has_key) if self.shared else None)


class Doubt(NamedTuple):
    """An entry that can be served if its probes come out the same again."""

    place: Place
    stamp: int
    writer: str
    probes: dict[int, Fields]
    inputs: bytes


class SharedCells:
    """Numbers that threads and forked workers share. A pickled copy goes its own way."""

    def __init__(self, content: bytes) -> None:
        memory = mmap.mmap(-1, len(content))
        memory[:] = content
        self.cells = memoryview(memory).cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCells, (self.cells.tobytes(),)


class _MappedBlock(NamedTuple):
    path: str
    content: "weakref.ref[Bytes]"
    stamp: int
    block: SampleBlock


class _TrustedBlock(NamedTuple):
    """A block that may be served for as long as its file keeps this version."""

    block: SampleBlock
    path: bytes
    version: bytes


class _MappedBlocks:
    """The blocks that this process has parsed, since a shuffled batch reads a little of dozens.

    A map keeps an evicted file's room on the disk. So a block is forgotten as soon as the cache
    lets go of its entry's content.
    """

    def __init__(self) -> None:
        self._blocks: dict[str, _MappedBlock] = {}
        self._trusted: dict[object, dict[int, _TrustedBlock]] = {}
        self._changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _MappedBlocks, ()

    def unchanged(self, numbers: list[int], way: object, changes: int) -> dict[int, SampleBlock]:
        """Return those of these blocks that were trusted, and whose files are as they were then.

        The compiled core looks at all the files in one call, without the GIL.
        """
        if changes != self._changes:
            self._trusted, self._changes = {}, changes
        trusted = self._trusted.get(way, {})
        numbers = [number for number in numbers if number in trusted]
        if not numbers or native.compiled is None:
            return {}
        blocks, paths, versions = zip(*map(trusted.__getitem__, numbers), strict=True)
        now = np.empty((len(numbers), 2), np.int64)
        native.compiled.stat_files(b"".join(paths), now)
        found = zip(numbers, blocks, strict=True)
        if now.tobytes() == b"".join(versions):
            return dict(found)
        return dict(itertools.compress(found, map(operator.eq, map(bytes, now), versions)))

    def trust(self, number: int, way: object, changes: int, name: str, block: SampleBlock) -> None:
        """Note a block for ``unchanged``, if it is mapped and the run has had no more changes."""
        trusted, kept = self._trusted, self._blocks.get(name)
        if kept is None or kept.block is not block or changes != self._changes:
            return
        status = views.checked_status(kept.path)
        if status is not None:
            path = os.fsencode(kept.path) + b"\0"
            version = _VERSION.pack(status.st_size, status.st_mtime_ns)
            trusted.setdefault(way, {})[number] = _TrustedBlock(block, path, version)

    def forget(self, name: str) -> None:
        self._blocks.pop(name, None)
        self._trusted = {}

    def find(self, name: str) -> _MappedBlock | None:
        """Return what was kept of an entry, if that writing of it is still in the cache."""
        kept = self._blocks.get(name)
        if kept is None:
            return None
        try:
            content = views.view_of(kept.path)
        except OSError:
            return None  # The usual way of reading reports it.
        return kept if content is not None and content is kept.content() else None

    def keep(self, name: str, path: str, content: Bytes, head: Head) -> SampleBlock:
        # This is another array over the same map, so that the block does not keep ``content``.
        block = SampleBlock.in_memory(np.asarray(content.base)[head.block_at :])
        forget = functools.partial(_forget, weakref.ref(self), name)
        self._blocks[name] = _MappedBlock(path, weakref.ref(content, forget), head.stamp, block)
        return block


def _forget(owner: "weakref.ref[_MappedBlocks]", name: str, _: object) -> None:
    mapped = owner()
    if mapped is not None:
        mapped.forget(name)


class _Flag(enum.IntEnum):
    """What one thread or worker has found out, and all the others of its run must know."""

    DOUBTED = 0
    """The maps, or a file that they may have kept, have changed since the run began."""
    DROPPED = 1
    """The entries of these maps have been dropped in this pass."""
    MISMATCHED = 2
    """An entry has been found stale in this run."""
    CONTESTED = 3
    """Another job keeps replacing this run's entries, so this run has names of its own."""
    UNREACHABLE = 4
    """The storage has failed to give a check its input in this run."""
    CHANGES = 5
    """Counts the passes, doubts, removals and losses, after which blocks are looked at anew."""


class BlockStore:
    """Makes and checks the entries of one dataset for one run. Its methods block.

    The run remembers the stamp of each entry that it has written or checked, so an entry that
    another job puts in its place is checked again. Threads and forked workers share that memory,
    and a spawned worker starts from a copy.
    """

    def __init__(
        self,
        cache: Cache,
        options: StoreOptions,
        watch: MapWatch,
        found: Notes,
        *,
        digest: str,
        slots: int,
    ) -> None:
        """``found`` has what was learnt at open, and ``digest`` stands for the maps."""
        self.cache, self.options, self.watch = cache, options, watch
        self._keys = frozenset(found.keys)
        self._secret = secret_from(self._keys) if options.shared else os.urandom(32)
        self._mapped, self._decrypted = _MappedBlocks(), DecryptedBlocks()
        self._guess = SizeGuess()
        self._guess.saw(min(_FIRST_GUESS_BYTES, cache.max_bytes // 64))
        self._earlier = EarlierFiles()
        if found.recording is not None and not options.awaited:
            self._earlier = EarlierFiles.at_open(digest, found.recording)
        self._flags = SharedCells(bytes(8 * len(_Flag)))
        self._stamps = SharedCells(bytes(8 * max(slots, 1)))
        self._run, self._began = os.urandom(8).hex(), time.time_ns()
        self._passed: Counter[str] = Counter()
        """For each other run, how many of its blocks have passed their probes."""
        self._replaced: Counter[str] = Counter()

    # What the run knows.

    @property
    def is_doubted(self) -> bool:
        return self._is(_Flag.DOUBTED)

    @property
    def has_dropped(self) -> bool:
        """Whether a check has dropped the stored blocks in this pass."""
        return self._is(_Flag.DROPPED)

    @property
    def is_contested(self) -> bool:
        return self._is(_Flag.CONTESTED)

    @property
    def checks(self) -> bool:
        """Whether entries need checking at all. A private cache's do only after a change."""
        return (self.options.shared or self.is_doubted) and not self.options.varies

    @property
    def changes(self) -> int:
        """A number that moves whenever what was known of the entries may no longer hold."""
        return self._flags.cells[_Flag.CHANGES]

    def knows(self, count: int) -> bool:
        """Tell whether this run has written or checked so many entries."""
        return int(np.count_nonzero(np.frombuffer(self._stamps.cells, np.uint64))) >= count

    def stamp_of(self, place: Place) -> int:
        """Return the stamp of the entry that this run has last written or checked there, or 0."""
        return self._stamps.cells[place.slot]

    def note_a_change(self) -> None:
        self._flags.cells[_Flag.CHANGES] += 1

    def begin_pass(self) -> None:
        self.note_a_change()
        self._set(_Flag.DROPPED, False)

    def note_new_names(self) -> None:
        """Note that the entries are now named for the maps as they are, so nothing is in doubt."""
        self._set(_Flag.DOUBTED, False)
        self.note_a_change()

    def doubt_all(self) -> None:
        """Have every entry checked again, even those that this run wrote."""
        np.frombuffer(self._stamps.cells, np.uint64)[:] = 0
        self._run, self._began = os.urandom(8).hex(), time.time_ns()
        self._passed.clear()
        self.note_a_change()
        self._set(_Flag.DOUBTED)
        self._set(_Flag.DROPPED, False)

    def _is(self, flag: _Flag) -> bool:
        return bool(self._flags.cells[flag])

    def _set(self, flag: _Flag, value: bool = True) -> None:
        self._flags.cells[flag] = value

    # Reading.

    def entry(
        self,
        place: Place,
        source: BlockSource,
        read: Read | None = None,
        notes: Notes | None = None,
    ) -> DecodedEntry:
        """Return the cache's entry, which is made from ``read()`` or ``source`` if it is absent."""
        produce = functools.partial(self._produce, place, source, read or source.read, notes)
        what = "a block of cached samples"
        return DecodedEntry(self.cache, self._guess, place.name, what, produce)

    def view(self, place: Place, source: BlockSource, read: Read | None = None) -> SampleBlock:
        """Return a block in memory, which is made first if it is absent or stale.

        Call it for each batch, and keep no part of the result: it maps a file that may be evicted.
        """
        kept = self._kept(place, source)
        if kept is not None:
            return kept
        if not io_context().may_compute:
            return self._view_without_maps(place, source)
        entry = self.entry(place, source, read)
        for _ in range(_MOST_CHECKS):
            content = entry.view()
            head = Head.of(reader_of(content))
            if self._may_serve(place, source, head.stamp):
                return self._block_in(place.name, head, content)
        raise StorageError(
            f"Another job keeps putting other samples into the cache entry {place.name}. Give "
            "each job a folder or a key of its own."
        )

    def _view_without_maps(self, place: Place, source: BlockSource) -> SampleBlock:
        """Return a block that needs no computing and no check, or raise ``LostEntryError``."""
        with entries.disk_errors(self.cache.path):
            content = views.view_of(self._path(place.name))
        if content is not None:
            head = Head.of(reader_of(content))
            if self._trusts(place, source, head.stamp):
                return self._block_in(place.name, head, content)
        self.note_a_change()
        raise LostEntryError(f"The cache entry {place.name} was lost before it was read.")

    def views(
        self, numbers: list[int], way: object, view: Callable[[int], tuple[Place, SampleBlock]]
    ) -> list[SampleBlock]:
        """Return the blocks that ``view`` gives, which is asked again only after a change.

        ``way`` stands for all but a block's number that decides which entry that function views.
        """
        changes = self.changes
        # A later cache that reads this one must be told each time what the blocks came from.
        found = {} if Recording.current() else self._mapped.unchanged(numbers, way, changes)
        for number in numbers:
            if number not in found:
                place, found[number] = view(number)
                self._mapped.trust(number, way, changes, place.name, found[number])
        return [found[number] for number in numbers]

    def reading(self, read: Callable[[], T]) -> T:
        """Return what a function makes of ``views``, with a second try if a file was cut short."""
        try:
            return read()
        except OSError as error:
            if isinstance(error, StorageFailure):
                raise
            self.note_a_change()
            return read()

    def is_stored(self, place: Place) -> bool:
        """Tell whether an entry is there. If so, it counts as just used."""
        with entries.disk_errors(self.cache.path):
            return entries.is_whole(self._path(place.name))

    def is_ready(self, place: Place, source: BlockSource) -> bool:
        """Tell whether an entry is there and needs no more checks."""
        if self._kept(place, source) is not None:
            return True
        found = self._read_record(place)
        return found is not None and self._trusts(place, source, found[0])

    def is_sound(self, place: Place, source: BlockSource) -> bool:
        """Tell whether a stored entry may be served with no map run."""
        return not self.checks or self.look(place, source) is True

    @contextlib.contextmanager
    def opened(
        self, place: Place, source: BlockSource, read: Read | None = None
    ) -> Iterator[SampleBlock]:
        """Lend a block, of which no more is read than is asked for, unless it is encrypted."""
        kept = self._kept(place, source)
        if kept is not None:
            yield kept
            return
        with self.entry(place, source, read).opened() as reader:

            def read_range(start: int, size: int) -> bytes:
                return reader.read([start], [size])[0]

            head = Head.of(read_range)
            if not head.is_encrypted and self._may_serve(place, source, head.stamp):
                yield SampleBlock(lambda start, size: read_range(head.block_at + start, size))
                return
        yield self.view(place, source, read)

    def ensure(
        self,
        place: Place,
        source: BlockSource,
        read: Read | None = None,
        notes: Notes | None = None,
    ) -> int:
        """Check an entry, and return its stamp, or 0 if there is none that may be served.

        With ``read``, one that is absent or stale is made first.
        """
        entry = self.entry(place, source, read, notes)
        is_sound = self._check(place, source)
        if not is_sound and read is not None:
            entry.view()
            is_sound = self._check(place, source)  # Another run may have been the one to make it.
        # This also counts as a use, so the entry is not the next to be evicted.
        return self.stamp_of(place) if is_sound and entry.exists() else 0

    def recorded_contents(self, place: Place) -> bytes:
        """Return what an entry's source gave as its ``contents``, or nothing if it is gone."""
        found = self._read_record(place)
        return b"" if found is None else found[1].contents

    def view_checked(self, name: str, stamp: int) -> SampleBlock | None:
        """Like ``view``, for an entry whose stamp ``ensure`` gave, or ``None`` if it is gone."""
        kept = self._mapped.find(name)
        if kept and kept.stamp == stamp and Recording.current() is None:
            return kept.block
        with entries.disk_errors(self.cache.path):
            content = views.view_of(self._path(name))
        if content is None:
            return None
        head = Head.of(reader_of(content))
        return self._block_in(name, head, content) if head.stamp == stamp else None

    def _kept(self, place: Place, source: BlockSource) -> SampleBlock | None:
        """Return a block that this process has in memory, if it may be served as it is."""
        kept = self._mapped.find(place.name)
        # A later cache that reads this one must be told each time what the block came from.
        if kept and self._trusts(place, source, kept.stamp) and Recording.current() is None:
            return kept.block
        return None

    def _trusts(self, place: Place, source: BlockSource, stamp: int) -> bool:
        is_checked = self._stamps.cells[place.slot] == stamp
        return is_checked or not self.checks or not source.can_be_checked

    def _may_serve(self, place: Place, source: BlockSource, stamp: int) -> bool:
        """Return whether this writing of an entry is trusted. If not, check it for next time."""
        if self._trusts(place, source, stamp):
            return True
        self._check(place, source)
        return False

    def _check(self, place: Place, source: BlockSource) -> bool:
        found = self.look(place, source)
        if isinstance(found, Doubt):
            return self.conclude(found, self.judge(found, source))
        return found

    def _block_in(self, name: str, head: Head, content: Bytes) -> SampleBlock:
        """Return an entry's block, and tell a later cache that reads it what it came from."""
        if head.is_encrypted:
            note_decryption(*self._keys or [self._secret])
        recording = Recording.current()
        if recording is not None:
            record = head.record(reader_of(content), self._secret)
            if record is not None:
                recording.inherited |= {file.path: file for file in record.files}
        if head.is_encrypted:
            return SampleBlock.in_memory(self._decrypted.block_of(head, content, self._secret))
        return self._mapped.keep(name, self._path(name), content, head)

    # Writing.

    def _produce(
        self, place: Place, source: BlockSource, read: Read, notes: Notes | None, file: BinaryIO
    ) -> None:
        """Compute a block with ``read``, and write its entry."""
        options = self.options
        notes = notes or options.notes()
        if notes.contents is None:  # First, since a map may change its input in place.
            notes.contents = source.contents() if options.shared else b""
        with self.watch.running():
            # Only the cache that pack adds must not freeze a draw, and the states take a while.
            states = generator_states() if options.keeps else None
            with notes.taken(all_threads=not self.watch.is_home):
                samples = read()
            block = encoded(samples, options.keeps, source.blame)
            probes = self._probes(place, source, samples, block)
            source.accept(samples, read, drew=states is not None and generator_states() != states)
        if options.shared and not notes.keys <= self._keys:
            raise source.blame(
                ValueError(
                    "These samples come from an encrypted set that cache() did not know of when it "
                    "opened, so it cannot encrypt them for a later run. Call cache() with no "
                    "folder, or on a dataset that read_mindrecord() returned, with its maps."
                )
            )
        record = self._record(notes, probes)
        if probes:
            record.inputs = source.inputs(list(probes), len(block))
        secret = self._secret if self._keys or notes.keys else None
        self._stamps.cells[place.slot] = write_entry(file, record, block, secret)

    def _probes(
        self, place: Place, source: BlockSource, samples: list[Any], block: bytes
    ) -> dict[int, Fields]:
        """Choose the rows that a check computes again, and digest what it should get."""
        options = self.options
        if options.awaited or options.varies:
            return {}
        rows = _rows_to_probe(SampleBlock.in_memory(block), place.number)
        chosen = [samples[row] for row in rows]
        if options.batched and options.shared and rows:
            chosen = source.read_apart(rows)  # A check will give the map these few alone.
        return {
            row: fields_of(sample, options.keeps)
            for row, sample in zip(rows, chosen, strict=True)
            if not isinstance(sample, Skipped)
        }

    def _record(self, notes: Notes, probes: dict[int, Fields]) -> Record:
        is_settled = self.options.has_key or not self.is_doubted
        files = []
        if notes.recording is not None and self.options.awaited:
            files = notes.recording.inputs()
        elif notes.recording is not None:
            files, are_unchanged = self._earlier.added_to(notes.recording)
            if not are_unchanged:
                is_settled = False
                self._set(_Flag.DOUBTED)
        written = 0 if self._is(_Flag.MISMATCHED) else time.time_ns()
        return Record(self._run, written, is_settled, notes.contents or b"", files, probes)

    # Checking, in three steps so that a loader can leave the second to a worker.

    def look(self, place: Place, source: BlockSource) -> bool | Doubt:
        """Check all that needs no map, and return whether the entry is there and may be served."""
        found = self._read_record(place)
        if found is None:
            return False
        stamp, record = found
        changed = first_changed(record.files)
        if changed is not None:
            self._drop(place, stamp, f"{printable(os.fsdecode(changed.path))} has changed")
            return False
        if self._stamps.cells[place.slot] != stamp and record.writer != self._run:
            # Runs whose maps have all changed alike must not keep removing each other's blocks.
            is_unsettled = not record.is_settled and not self.is_doubted
            if is_unsettled or (record.contents and record.contents != source.contents()):
                self._remove(place, stamp)
                return False
            has_input = record.inputs or not self._is(_Flag.UNREACHABLE)
            if record.probes and has_input and not self._is_by_a_peer(place, record):
                return Doubt(place, stamp, record.writer, record.probes, record.inputs)
        self._stamps.cells[place.slot] = stamp
        return True

    def judge(self, doubt: Doubt, source: BlockSource, read: Read | None = None) -> Verdict:
        """Compute the probes again, from the input that was kept or else with ``read``."""
        if doubt.inputs or read is None:
            read = functools.partial(source.probe, list(doubt.probes), doubt.inputs)
        stored = list(doubt.probes.values())
        try:
            with self.watch.running():
                return self._compare(stored, read, source.rows)
        except OSError as error:
            return verdict_after(error)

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
        elif not self._is(_Flag.UNREACHABLE):
            self._set(_Flag.UNREACHABLE)
            logger.warning(
                "The input of the samples in the cache in %s cannot be read, so they are served "
                "without computing any again.",
                printable(self.cache.path),
            )
        self._stamps.cells[place.slot] = stamp
        return True

    def _compare(self, stored: Sequence[Fields], read: Read, block_rows: int) -> Verdict:
        """Compare stored samples with those that ``read`` gives now.

        A field that also differs between two fresh readings, as a sampled answer or a timestamp
        does, shows no change. Neither does a sample that fails for a reason that may pass.
        """

        def digests(samples: list[Any]) -> list[Fields | None]:
            keeps = self.options.keeps
            return [None if isinstance(one, Skipped) else fields_of(one, keeps) for one in samples]

        states = generator_states()
        samples = read()
        if any(isinstance(one, Skipped) and one.repeatable for one in samples):
            return "fails"
        # A stored sample may be a rare draw, which takes many readings to see again. Even with no
        # sign of a generator, as when a server draws, they may cost what this block would to redo.
        repeats = min(max(block_rows // len(stored), _FEWEST_REPEATS), _MOST_REPEATS)
        if self.watch.may_draw or generator_states() != states:
            repeats = _MOST_REPEATS
        fresh = digests(samples)
        changed = _differences(stored, fresh)
        for _ in range(repeats):
            if not changed:
                break
            random_fields = {name for _, name in _differences(fresh, digests(read()))}
            changed = {(at, name) for at, name in changed if name not in random_fields}
        return "changed" if changed else "same"

    def _is_by_a_peer(self, place: Place, record: Record) -> bool:
        """Tell whether an entry was just written by a run whose samples have proved the same.

        That is another rank. To probe all its blocks, each rank would have to read all the data.
        """
        agrees = self._passed[record.writer] >= _BLOCKS_PROBED_PER_PEER
        is_new = record.written > self._began and not self._stamps.cells[place.slot]
        return agrees and is_new and not self._is(_Flag.MISMATCHED)

    def _read_record(self, place: Place) -> tuple[int, Record] | None:
        """Return an entry's stamp and record, or ``None`` if it is absent or damaged."""
        path = self._path(place.name)
        with entries.disk_errors(self.cache.path):
            entry = entries.open_entry(path, use=False)
            if entry is None:
                return None

            def read(start: int, size: int) -> bytes:
                return entry.read([start], [size])[0]

            with entry:
                try:
                    head = Head.of(read)
                    record = head.record(read, self._secret)
                    return head.stamp, record or self._record_of_version_1(read, place)
                except entries.DamagedEntry as damage:
                    entries.discard(path, damage, entry)
                    return None

    def _record_of_version_1(self, read: ReadRange, place: Place) -> Record:
        """Make up the record that such an entry lacks, from its own samples."""
        probes = {}
        # A map over many samples may give another result for a few alone.
        if not self.options.awaited and not self.options.batched:
            block = SampleBlock(read)
            for row in _rows_to_probe(block, place.number):
                probes[row] = fields_of(block.samples([row])[0], None)
        return Record(writer="", written=0, is_settled=True, contents=b"", files=[], probes=probes)

    # Removing.

    def _remove(self, place: Place, stamp: int) -> bool:
        """Remove an entry, and return true, unless another process has removed or replaced it."""
        found = self._read_record(place)
        if found is None or found[0] != stamp:
            return False
        was_replaced = self._stamps.cells[place.slot] not in (0, stamp)
        if was_replaced and found[1].writer != self._run:
            self._replaced[place.name] += 1
            is_contest = self._replaced[place.name] >= _REPLACEMENTS_IN_A_CONTEST
            if is_contest and not self.options.awaited:
                self._set(_Flag.CONTESTED)
        self.note_a_change()
        return _unlink(self._path(place.name))

    def _drop(self, place: Place, stamp: int, why: str) -> None:
        """Remove a stale entry, and all those of the same maps, in which the change may not show.

        That is done once a pass. Any later mismatch is with what another job is writing now.
        What coroutines gave may have been paid for, so it goes only block by block.
        """
        self._set(_Flag.MISMATCHED)
        if not self._remove(place, stamp) or self.has_dropped:
            return
        self._set(_Flag.DROPPED)
        if self.options.shared:
            logger.warning(
                "Samples in the cache in %s are out of date, so they are computed again: %s.",
                printable(self.cache.path),
                why,
            )
        if self.options.awaited:
            return
        digest = place.name.partition("-")[0]
        for name in names_in(self.cache._folder()):
            if name.startswith(digest) and entries.is_whole(self._path(name)):
                _unlink(self._path(name))
        self.note_a_change()

    def _path(self, name: str) -> str:
        return f"{self.cache._folder()}/{name}"


def verdict_after(error: OSError) -> Verdict:
    """Keep a cache of use while its source is offline. Any other error of a check is raised."""
    if not isinstance(error, StorageFailure):
        raise error
    return "unreachable"


def _rows_to_probe(block: SampleBlock, number: int) -> list[int]:
    """Return a block's largest sample, in which a change is most likely to show, and its first.

    Small blocks get fewer, or a dataset of large samples would be computed again in every run.
    """
    rows = block.header.rows
    is_late = number >= FIRST_THINNED
    if is_late and number % max(_ROWS_FOR_ONE_PROBE // rows, 1):
        return []
    is_sound = np.ones(rows, bool)
    is_sound[list(block.header.failures)] = False
    backwards = np.flatnonzero(is_sound)[::-1]
    if not len(backwards):
        return []
    # Of samples that are all alike this is the last, which differs from the first.
    largest = int(backwards[block.sizes()[backwards].argmax()])
    if is_late and rows < _ROWS_FOR_TWO_PROBES:
        return [largest]
    return sorted({int(backwards[-1]), largest})


def _differences(
    first: Sequence[Fields | None], second: Sequence[Fields | None]
) -> set[tuple[int, str]]:
    """Return the place and the name of each field that differs, among samples that both have."""
    return {
        (at, name)
        for at, (one, other) in enumerate(zip(first, second, strict=True))
        if one is not None and other is not None
        for name in one.keys() | other.keys()
        if one.get(name) != other.get(name)
    }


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
