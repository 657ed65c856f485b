"""Naming each block after the rows that it comes from, so that other files do not bear on it."""

import copy
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from anyio import to_thread

from aioloader._base.arrays import Array, Indices, edges_of
from aioloader._base.coroutines import CoroutineRunner
from aioloader._base.native import run_of
from aioloader._data.blocks import Reading, Skipped, read_block
from aioloader._data.caching import values
from aioloader._data.caching.key import label_of, step_of, steps_in
from aioloader._data.files import FileNode, LabelledNode
from aioloader._data.keys import Keys, as_indices, as_list
from aioloader._data.node import Identity, Node, Transform
from aioloader._data.routing import Router
from aioloader._storage.bulk import fingerprint, map_concurrently
from aioloader._storage.cache.decoded import identity_of
from aioloader._storage.protocol import File

_BLOCK_BYTES = 1 << 20


class Origins:
    """Says where the rows of an open node come from. It holds no node, so any worker can have it.

    A local file counts by its base name, size, time and some of its bytes. Its folder is left out,
    so the same files under another mount point have the same blocks.
    """

    def __init__(self, tree: Node) -> None:
        self._tree = tree

    @classmethod
    async def of(cls, node: Node, runner: CoroutineRunner, key: str | None) -> "Origins":
        steps = {label_of(step): number for number, step in enumerate(steps_in(node))}
        ways: dict[tuple[int, ...], int] = {}
        same_key = steps.get(label_of(("key", key)))

        async def traced(node: Node, above: tuple[int, ...]) -> Node:
            """Copy a tree's routers, and put an ``_Origin`` for each node at its bottom."""
            if isinstance(node, Transform):
                step = step_of(node)
                return await traced(node.inner, (*above, steps[label_of(step)]) if step else above)
            if isinstance(node, Router):
                twin = copy.copy(node)
                twin.parts = tuple([await traced(part, above) for part in node.parts])
                return twin
            # Under a key, maps may come and go. It matters only which parts have the same ones.
            way: object = above if key is None else ways.setdefault(above, len(ways))
            if repeats := sum(number == same_key for number in above):
                way = way, repeats  # An earlier cache with this key has entries of its own.
            if isinstance(node, FileNode) and node.call is not None:
                call = node.call
                return await _of_reader(node, [way, call.name, sorted(call.arguments.items())])
            if key is None and (version := node.identity().version) is not None:
                origin = _Origin([way, version], len(node))
                origin.has_version = True
                return origin
            return await runner.run_on_thread(lambda: _without_files(node, way))

        return cls(await traced(node, ()))

    @property
    def are_files(self) -> bool:
        """Whether all rows come from readers."""
        return all(one.are_files for one in self._tree.walk() if isinstance(one, _Origin))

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
        rounded = 1 << max(mean, 1).bit_length() - 1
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
    for leaf, _, own in leaves(node, keys):
        if isinstance(leaf, FileNode):
            versions = leaf.late_versions(leaf.indices(own))
            if versions is not None:
                hasher.update(repr(versions).encode())
        elif (contents := leaf.identity().contents) is not None:
            hasher.update(_as_bytes(contents(own)))
    return hasher.digest()[:16]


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
        self.has_version = False
        """Whether ``name`` stands for all the data, as the files' digests otherwise do."""

    def describe(self) -> str:
        return "<origin>"

    def identity(self) -> Identity:
        return Identity()

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def are_files(self) -> bool:
        return self.files is not None or self.has_version

    def digest(self, keys: Keys) -> bytes:
        if self.files is None:
            return ascii(as_list(keys)).encode()
        rows = as_indices(keys, len(self))
        files = run_of(self.edges, rows)
        return self.files[files].tobytes() + (rows - self.edges[files]).tobytes()


def leaves(node: Node, keys: Keys) -> Iterator[tuple[Any, Indices, Keys]]:
    """Yield each node at the bottom that has some of these keys, their places, and its own keys."""
    if isinstance(node, Transform):
        yield from leaves(node.inner, keys)
    elif isinstance(node, Router):
        for route in node.route(keys):
            for leaf, places, own in leaves(node.parts[route.part], route.keys):
                yield leaf, route.rows[places], own
    else:
        yield node, np.arange(len(keys)), keys


async def _of_reader(node: FileNode, name: list[Any]) -> _Origin:
    source: Any = node
    if isinstance(node, LabelledNode):
        return await to_thread.run_sync(_of_images, source, name)
    if "read_parquet" in name:  # A column's type depends on all the files together.
        name.append(dict(source.schema))
    files = await to_thread.run_sync(lambda: source.files)
    probes = await map_concurrently(_probe, files)
    return await to_thread.run_sync(_of_files, source, files, probes, name)


async def _probe(file: File) -> str:
    return "" if file.remote else await fingerprint(file)


def _of_files(source: Any, files: Sequence[File], probes: Sequence[str], name: object) -> _Origin:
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
    versions = (source.file(row).version for row in range(len(source.paths)))
    origin.files = _digests([ascii(pair) for pair in zip(source.paths, versions, strict=True)])
    return origin


def _without_files(node: Node, way: object) -> _Origin:
    """Tell such datasets apart by their length and, if that is repeatable, their first sample."""
    rows, first = len(node) if node.is_sized else 0, b""
    if rows and not node.traits.is_async:
        key, reading = np.zeros(1, np.int64), Reading(tolerance="any")
        (one,), (again,) = (read_block(node, key, reading) for _ in range(2))
        if not isinstance(one, Skipped) and _as_bytes(one) == _as_bytes(again):
            first = hashlib.sha256(_as_bytes(one)).digest()
    return _Origin([way, rows, first], rows)


def _digests(texts: Sequence[str]) -> Array:
    digests = (hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16] for text in texts)
    return np.frombuffer(b"".join(digests), "V16")


def _as_bytes(value: Any) -> bytes:
    """Serialise plain data. Other objects have no form that is the same in every run."""
    try:
        return msgspec.msgpack.encode(values.encode(value))
    except TypeError:
        return b""
