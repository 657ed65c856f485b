"""Naming the entries of ``cache``, so that every run and rank finds the same ones.

A name is a digest of the maps or of the user's key, which all blocks of a dataset share, and then
a digest of the rows that the block comes from. So other files do not bear on a block's name. What
goes into either digest must not change, or the entries that users have stored would be lost.
"""

import copy
import functools
import hashlib
import logging
import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Array, Indices, edges_of
from aioloader._base.context import io_context
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.errors import mark_final
from aioloader._base.fingerprint import fingerprint, identity, keep_identity
from aioloader._base.layout import Layout
from aioloader._base.native import run_of
from aioloader._blocks import Skipped, codec
from aioloader._blocks.entry import BLOCK_MAGIC, SampleBlock, encoded, secret_from
from aioloader._blocks.store import KIND, Notes, names_in
from aioloader._data.blocks import TOLERANT, RowBlocks, label_of, read_block, steps_in, with_skips
from aioloader._data.files import DependsOn, FileNode, labelled_nodes
from aioloader._data.keys import Keys, as_indices, as_list
from aioloader._data.node import Identity, Node
from aioloader._data.reading import blame, read_in_process
from aioloader._storage import bulk
from aioloader._storage.cache import entries
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.decoded import identity_of
from aioloader._storage.protocol import File

T = TypeVar("T")

logger = logging.getLogger("aioloader")

_BLOCK_BYTES = 1 << 20
FIRST_SAMPLES = 4
"""These are computed at open, to load what the maps load and to judge the size of a sample."""
_NAME_OF_VERSION_1 = re.compile(rf"([0-9a-f]{{32}})-{KIND}-\d+(-.*)?")

_running_maps = threading.Lock()


class MapsName:
    """The start of the names of a dataset's entries. With no ``digest``, no other run has it."""

    def __init__(self, digest: str | None = None) -> None:
        self.digest = digest or os.urandom(16).hex()
        self._code: bytes | None = None

    @classmethod
    def of(cls, node: Node, key: str | None, code: bytes | None) -> "MapsName":
        """Name a tree's maps for the user's key, or else for what ``identify_maps`` gave."""
        # A mismatch drops all entries with this digest, and must spare what coroutines gave.
        parts = (key, code, node.traits.is_async)
        name = cls(hashlib.sha256(ascii(parts).encode()).hexdigest()[:32])
        name._code = code
        return name

    def follow(self, node: Node) -> bool:
        """Name the maps as they are now, if that is possible. It blocks."""
        code = None if self._code is None else _present_identity(node, self._code)
        if code is None:
            return False
        self._code, self.digest = code, self.of(node, None, code).digest
        return True


class Naming:
    """The blocks of indexed data, and the names of their entries.

    Without ``origins``, a name ends in the block's number.
    """

    def __init__(self, blocks: RowBlocks, maps: MapsName, origins: "Origins | None" = None) -> None:
        self.blocks, self.maps = blocks, maps
        self.row_bytes: list[int] = []
        """The stored sizes of the samples that were computed at open."""
        self._origins = origins
        self._endings: dict[int, str] = {}
        self._salt = b""

    def __call__(self, block: int) -> str:
        if self._origins is None:
            return f"{self.maps.digest}-{KIND}-{block}"
        if block not in self._endings:
            self._endings[block] = self._origins.name(self.blocks.keys(block), self._salt)
        return f"{self.maps.digest}-{KIND}-r{self._endings[block]}"

    @classmethod
    async def shared(
        cls, node: Node, layout: Layout, cache: Cache, key: str | None, notes: Notes
    ) -> "Naming":
        """Name blocks as every other run would. It adds to ``notes`` what it sees."""
        runner = io_context().coroutines or CoroutineRunner()
        with notes.taken():
            origins = await Origins.of(node, runner, key)
        numbered = await to_thread.run_sync(RowBlocks, layout)
        first_keys = numbered.keys(0)[:FIRST_SAMPLES]

        def read_first() -> list[Any]:
            if node.traits.is_async:  # An answer may have to be paid for.
                return []
            with notes.taken():
                return read_block(node, first_keys, TOLERANT)

        code = None
        if key is None and origins.are_known:
            identify = functools.partial(identify_maps, node, read_first)
            code, samples = await runner.run_on_thread(identify)
        else:
            samples = await runner.run_on_thread(read_first)
            if key is None:
                _warn_of_no_identity("a source with no files has")
        row_bytes = await to_thread.run_sync(_row_bytes, node, first_keys, samples)

        stored_names = await to_thread.run_sync(lambda: names_in(cache._folder()))
        old_digest = None
        if key is not None:
            search = _SearchForVersion1(node, key, numbered, cache)
            old_digest = await search.among(stored_names, samples, runner)
        if old_digest is not None or (key is None and code is None):
            naming = cls(numbered, MapsName(old_digest))
        else:
            blocks = await to_thread.run_sync(RowBlocks, layout, origins.block_rows)
            naming = cls(blocks, MapsName.of(node, key, code), origins)
            # Without the salt, a name would let anyone test a guess at an encrypted row.
            naming._salt = secret_from(notes.keys) if notes.keys else b""
        naming.row_bytes = row_bytes
        log_if_missed(cache, stored_names, naming.maps.digest)
        return naming


def _row_bytes(node: Node, keys: Indices, samples: list[Any]) -> list[int]:
    sizes = []
    for key, sample in zip(keys.tolist(), samples, strict=False):
        try:
            if not isinstance(sample, Skipped):
                # What a second copy adds to a block is the sample's size, without the header's.
                sizes.append(len(encoded([sample, sample])) - len(encoded([sample])))
        except Exception as error:
            raise mark_final(blame(error, node, key)) from None
    return sizes


# The maps.


def identify_maps(node: Node, run_maps: Callable[[], T]) -> tuple[bytes | None, T]:
    """Return a digest of a tree's maps, and what ``run_maps`` returns.

    Where nothing can stand for them, it warns and gives ``None``. What the maps do to themselves
    in ``run_maps``, such as loading a tokenizer, is left out of this digest and of later ones.
    """
    steps = steps_in(node)
    with _running_maps:
        # A value with no lasting form, such as a generator, has a new fingerprint each time.
        stable = fingerprint(steps, environment=True) == fingerprint(steps, environment=True)
        code = identity(steps, environment=True)
        result = run_maps()
        keep_identity(steps, code, environment=True)
    if not stable:
        _warn_of_no_identity("these maps have")
    return code if stable else None, result


def _present_identity(node: Node, before: bytes) -> bytes | None:
    """Return the digest of maps that had ``before``, or ``None`` if nothing stands for them now."""
    steps = steps_in(node)
    with _running_maps:
        code = identity(steps, environment=True)
        return code if code == before or code == identity(steps, environment=True) else None


def _warn_of_no_identity(what: str) -> None:
    warnings.warn(
        f"cache() cannot tell when {what} changed, so other runs and ranks will not reuse these "
        'samples. Pass key="any name", and change it whenever they would change.',
        stacklevel=1,
    )


def log_if_missed(cache: Cache, names: Iterable[str], digest: str) -> None:
    """Say so if a folder has cached samples but none of these maps, which may be a surprise."""
    digests = {name.partition("-")[0] for name in names}
    if digests and digest not in digests:
        logger.warning(
            "The cache in %s has other samples, but none for these maps, so they are computed "
            "now. If the samples have not changed, cache(key=...) would keep them.",
            cache.path,
        )


# The rows.


class Origins:
    """Says where the rows of an open node come from. It holds no node, so any worker can have it.

    A local file counts by its base name, size, time and some of its bytes. Its folder is left out,
    so the same files under another mount point have the same blocks.
    """

    def __init__(self, tree: Node, *, are_known: bool) -> None:
        self._tree = tree
        self.are_known = are_known
        """Whether all rows come from files or from data with a version, and so need no key."""

    @classmethod
    async def of(cls, node: Node, runner: CoroutineRunner, key: str | None) -> "Origins":
        steps = {label_of(step): number for number, step in enumerate(steps_in(node))}
        same_key = steps.get(label_of(("key", key)))
        ways: dict[tuple[int, ...], int] = {}
        unknown: list[Node] = []

        async def traced(node: Node, above: tuple[int, ...]) -> Node:
            """Copy a tree's routers, and put an ``_Origin`` for each node at its bottom."""
            own = node.identity()
            if node.only_routes:
                twin = copy.copy(node)
                twin.parts = tuple([await traced(part, above) for part in node.parts])
                return twin
            if node.parts:
                (part,) = node.parts
                if own.step is not None:
                    above = (*above, steps[label_of(own.step)])
                return await traced(part, above)
            # Under a key, maps may come and go. It matters only which parts have the same ones.
            way: object = above if key is None else ways.setdefault(above, len(ways))
            if same_key in above:  # An earlier cache with this key has entries of its own.
                way = way, above.count(same_key)
            if own.files is not None and own.files.call is not None:
                call = own.files.call
                name = [way, call.name, sorted(call.arguments.items())]
                return await _of_reader(own.files, name)
            if key is None and own.version is not None:
                return _Origin([way, own.version], len(node))
            unknown.append(node)
            return await runner.run_on_thread(lambda: _without_files(node, way))

        tree = await traced(node, ())
        return cls(tree, are_known=not unknown)

    def name(self, keys: Indices, salt: bytes) -> str:
        """Return a digest of these rows' files, their places there, and the maps on their way."""
        hasher = hashlib.sha256(salt)
        for origin, places, own in leaves(self._tree, keys):
            hasher.update(origin.name + places.tobytes() + origin.digest(own))
        return hasher.hexdigest()[:24]

    def block_rows(self, keys: Indices, mean: int) -> Indices:
        """Return the rows to put in a block near each key, going by that key's own file.

        The ``mean`` over all files moves when one is added, so it serves only where a file's size
        says little, as when a small column is read from a large file.
        """
        rounded = 1 << (max(mean, 1).bit_length() - 1)  # Down to a power of two.
        sizes = np.full(len(keys), rounded, np.int64)
        for origin, places, own in leaves(self._tree, keys):
            if origin.block_rows is not None:
                by_file = origin.block_rows[run_of(origin.edges, as_indices(own, len(origin)))]
                sizes[places] = np.maximum(by_file, rounded // 8)
        return sizes


def contents_of(node: Node, keys: Indices) -> bytes:
    """Digest what ``Origins.name`` cannot know of these rows without reading. It blocks.

    That is the values of data in memory, and the versions of a manifest's remote shards.
    """
    hasher = hashlib.sha256()
    for leaf, _, own_keys in leaves(node, keys):
        own = leaf.identity()
        if own.files is not None:
            versions = own.files.late_versions(own.files.indices(own_keys))
            if versions is not None:
                hasher.update(repr(versions).encode())
        elif own.contents is not None:
            hasher.update(_as_bytes(own.contents(own_keys)))
    return hasher.digest()[:16]


def leaves(node: Node, keys: Keys) -> Iterator[tuple[Any, Indices, Keys]]:
    """Yield each node at the bottom that has some of these keys, their places, and its own keys."""
    if not node.parts:
        yield node, np.arange(len(keys)), keys
        return
    for route in node.route(keys):
        for leaf, places, own in leaves(node.parts[route.part], route.keys):
            yield leaf, route.rows[places], own


class _Origin(Node):
    """Stands for a node at the bottom of a tree, with the maps that lie above it."""

    def __init__(self, name: object, rows: int) -> None:
        self.name = hashlib.sha256(ascii(name).encode()).digest()
        self.edges: Indices = np.array([0, rows], np.int64)
        """The row at which each file starts, and the total."""
        self.files: Array | None = None
        """A digest of each file."""
        self.block_rows: Indices | None = None
        """How many rows of each file make a block."""

    def describe(self) -> str:
        return "<origin>"

    def identity(self) -> Identity:
        return Identity()

    def __len__(self) -> int:
        return int(self.edges[-1])

    def digest(self, keys: Keys) -> bytes:
        if self.files is None:
            return ascii(as_list(keys)).encode()
        rows = as_indices(keys, len(self))
        files = run_of(self.edges, rows)
        return self.files[files].tobytes() + (rows - self.edges[files]).tobytes()


async def _of_reader(node: FileNode, name: list[Any]) -> _Origin:
    if labelled_nodes(node):
        return await to_thread.run_sync(_of_images, node, name)
    if node.depends_on is DependsOn.OWN_FILE_AND_PATH:
        return await to_thread.run_sync(_of_whole_files, node, name)
    if node.depends_on is DependsOn.OWN_FILE_AND_TYPES:
        name.append(dict(node.schema))
    files = await to_thread.run_sync(lambda: node.files)
    probes = await bulk.map_concurrently(_probe, files)
    return await to_thread.run_sync(_of_files, node, files, probes, name)


async def _probe(file: File) -> str:
    return "" if file.remote else await bulk.fingerprint(file)


def _of_files(
    source: FileNode, files: Sequence[File], probes: Sequence[str], name: object
) -> _Origin:
    identities = [_identity(file, probe) for file, probe in zip(files, probes, strict=True)]
    listed = source.listed_shards()
    if listed is not None:
        identities = list(map(ascii, listed))
    # Files that look alike may still differ between the probes.
    counts = Counter(identities)
    identities = [
        identity + os.path.realpath(file.name) if counts[identity] > 1 else identity
        for identity, file in zip(identities, files, strict=True)
    ]
    if source.depends_on is DependsOn.WHOLE_SET:
        name = [name, [identity_of(file) for file in files], identities]
    rows = source.layout().file_rows
    origin = _Origin(name, 0)
    origin.edges, origin.files = edges_of(rows), _digests(identities)
    origin.block_rows = _BLOCK_BYTES * rows // np.array([max(file.size, 1) for file in files])
    return origin


def _identity(file: File, probe: str) -> str:
    if file.remote:
        return ascii(identity_of(file))
    *folders, base = file.name.split("/")
    # A folder such as year=2024 gives the rows in it a column.
    return ascii([[one for one in folders if "=" in one], base, file.version, probe])


def _of_images(source: Any, name: list[Any]) -> _Origin:
    origin = _Origin([*name, list(source.classes)], 0)
    origin.edges = np.arange(len(source.paths) + 1, dtype=np.int64)
    versions = (file.version for file in source.files)
    origin.files = _digests([ascii(pair) for pair in zip(source.paths, versions, strict=True)])
    return origin


def _of_whole_files(source: FileNode, name: list[Any]) -> _Origin:
    """Know each file by its full path, which its sample holds, and without reading it."""
    origin = _Origin(name, 0)
    origin.edges = np.arange(len(source) + 1, dtype=np.int64)
    origin.files = _digests([ascii(identity_of(file)) for file in source.files])
    return origin


def _without_files(node: Node, way: object) -> _Origin:
    """Tell such datasets apart by their length and, if that is repeatable, their first sample."""
    rows = len(node) if node.is_sized else 0
    first = b""
    if rows and not node.traits.is_async:
        (one,) = read_block(node, np.zeros(1, np.int64), TOLERANT)
        (again,) = read_block(node, np.zeros(1, np.int64), TOLERANT)
        if not isinstance(one, Skipped) and _as_bytes(one) == _as_bytes(again):
            first = hashlib.sha256(_as_bytes(one)).digest()
    return _Origin([way, rows, first], rows)


def _digests(texts: Sequence[str]) -> Array:
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16] for text in texts)
    return np.frombuffer(b"".join(digests), "V16")


def _as_bytes(value: Any) -> bytes:
    """Serialise plain data. Other objects have no form that is the same in every run."""
    try:
        return codec.pack(value)
    except TypeError:
        return b""


class _SearchForVersion1:
    """Finds the entries that version 1 stored under a key.

    Their name is a digest of all the files, the key, the blocks' edges and the first samples, and
    then the block's number.
    """

    def __init__(self, node: Node, key: str, blocks: RowBlocks, cache: Cache) -> None:
        self._node, self._key, self._blocks, self._cache = node, key, blocks, cache

    async def among(
        self, names: Iterable[str], samples: list[Any], runner: CoroutineRunner
    ) -> str | None:
        """Return this dataset's digest if these names have it. ``samples`` are its first."""
        digests = {match[1] for match in map(_NAME_OF_VERSION_1.fullmatch, names) if match}
        if not digests:
            return None
        node = self._node
        data = await to_thread.run_sync(self._data_of, node)
        start = repr((data, "key", self._key)).encode() + self._blocks.edges.tobytes()

        def digest_for(first: Sequence[Any]) -> str:
            stored = [encoded([one]) for one in first if not isinstance(one, Skipped)]
            return hashlib.sha256(start + b"".join(stored)).hexdigest()[:32]

        if node.traits.is_async:
            # A first block has the samples that went into its name, so no coroutine is paid for.
            lacks_a_first_block = False
            for digest in digests:
                first = await to_thread.run_sync(self._stored_samples, digest)
                if first is None:
                    lacks_a_first_block = True
                elif digest_for(first) == digest:
                    return digest
            if not lacks_a_first_block:
                return None
            keys = self._blocks.keys(0)[:FIRST_SAMPLES]
            values = await read_in_process(node, keys, TOLERANT.context(len(keys)), runner)
            samples = with_skips(values, node, keys, TOLERANT)
        digest = await to_thread.run_sync(digest_for, samples)
        return digest if digest in digests else None

    def _stored_samples(self, digest: str) -> list[Any] | None:
        content = entries.read_entry(f"{self._cache._folder()}/{digest}-{KIND}-0")
        if content is None or not content[0].startswith(BLOCK_MAGIC):
            return None
        block = SampleBlock.in_memory(content[0])
        return block.samples(range(min(block.header.rows, FIRST_SAMPLES)))

    def _data_of(self, node: Node) -> Any:
        own = node.identity()
        parts = [self._data_of(part) for part in node.parts]
        if own.files is not None and own.files.call is not None:
            call = own.files.call
            files = [
                identity_of(file) if file.remote else [os.path.realpath(file.name), file.version]
                for file in own.files.files
            ]
            return call.name, sorted(call.arguments.items()), files
        if own.keys is not None:
            keys = (
                own.keys.tobytes() if isinstance(own.keys, np.ndarray) else repr(own.keys).encode()
            )
            return hashlib.sha256(keys).hexdigest(), parts
        if not parts:
            return len(node) if node.is_sized else None
        return parts[0] if len(parts) == 1 else parts
