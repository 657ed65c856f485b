"""Telling one job from another, so that a folder never holds the results of two.

A job must look the same on every rank and in every run, though its functions refer to a device,
a session or a counter that does not. So functions count by their names, their own code and their
plain settings, and not by the objects that they use.
"""

import functools
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import anyio
import msgspec
import numpy as np
import xxhash
from anyio import to_thread

from aioloader._base.errors import function_name
from aioloader._blocks import codec
from aioloader._data.files import file_nodes
from aioloader._data.identity import Identities, files_identity
from aioloader._data.node import Node
from aioloader._data.stream_source import Piece, Row, StreamSource
from aioloader._data.user import user_objects
from aioloader._formats.written import Job
from aioloader._storage import bulk
from aioloader._writing.formats import as_numpy
from aioloader._writing.settings import function_in, settings_of

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_ARRAYS = (np.ndarray, np.generic)
_PROBED_FILES = 4
_ROWS_AT_A_TIME = 64
# Data in memory is compared up to these limits, since an array may be a map of a huge file.
_MOST_ROWS = 1 << 18
_MOST_BYTES = 64 << 20


async def data_identity(node: Node, seed: int) -> str:
    """Return a digest of an open tree's input. It runs none of the user's maps."""
    probes = []
    for reader in file_nodes(node):
        count = len(reader.files)
        spread = sorted({count * probe // _PROBED_FILES for probe in range(_PROBED_FILES)})
        files = [reader.files[number] for number in spread if number < count]
        probes += await bulk.map_concurrently(bulk.fingerprint, files)
    for source in stream_sources(node):
        probes.append(await _probe_of_stream(source))
    return await to_thread.run_sync(_digest_of_tree, node, seed, probes)


async def _probe_of_stream(source: StreamSource) -> str:
    """Return a digest of a stream's files: their names and sizes, and the very first row."""
    rows: list[Row] = []

    async def keep_first(piece: Piece) -> None:
        rows.extend(piece.rows[:1])
        reading.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as reading:
        await source.pieces(0, (), keep_first)
    names, sizes, _ = source.listing()
    files = await to_thread.run_sync(files_identity, names, sizes)
    return files + xxhash.xxh3_64_hexdigest(plain_bytes([row[0] for row in rows]))


def _digest_of_tree(root: Node, seed: int, probes: list[str]) -> str:
    draws = root.traits.random_maps or root.traits.is_mixed
    facts: list[Any] = [probes, Identities().of(root), seed if draws else None]
    for node in root.walk():
        own = node.identity()
        if own.step is not None and own.step[0] in ("pack", "take"):
            facts.append(own.step)
        if node.traits.is_mixed:  # A pack has the mix beside its parts, and not among them.
            facts.append(getattr(getattr(node, "documents", node), "recipe", None))
        if node.parts:
            continue
        if node.is_sized:
            facts.append(len(node))
        if (call := getattr(node, "call", None)) is not None:
            facts.append([call.name, sorted(call.arguments.items())])
        if own.version is not None:
            facts.append(own.version)
        elif own.contents is not None:
            facts.append(_digest_of_contents(node))
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def stream_sources(root: Node) -> list[StreamSource]:
    """Return the sources of the nodes in a tree that stream files."""
    leaves = [node for node in root.walk() if node.traits.streams_files and not node.parts]
    return [vars(leaf)["source"] for leaf in leaves]


def _digest_of_contents(leaf: Node) -> str:
    """Digest the rows of data in memory: all of them, or as many as is quick, evenly spread."""
    contents, digest, size = leaf.identity().contents, xxhash.xxh3_128(), 0
    assert contents is not None
    stride = -(-len(leaf) // _ROWS_AT_A_TIME)
    for first in range(min(stride, _MOST_ROWS // _ROWS_AT_A_TIME)):
        data = plain_bytes(contents(np.arange(first, len(leaf), stride)))
        digest.update(data)
        size += len(data)
        if size > _MOST_BYTES:
            break
    return digest.hexdigest()


def plain_bytes(value: Any) -> bytes:
    """Serialise a value as far as it is plain data. Other objects differ from run to run."""
    try:
        return _encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        # It holds a key that is no text, half of an emoji, a huge integer or a cycle.
        if isinstance(value, Mapping):
            return b"".join(map(plain_bytes, value.items()))
        if isinstance(value, list | tuple):
            return b"".join(map(plain_bytes, value))
        return codec.pack(value) if type(value) in (str, int) else b""


def _as_plain(value: Any) -> Any:
    """Return what stands for a value that MessagePack has no form for."""
    value = as_numpy(value)
    if isinstance(value, _ARRAYS):
        kind = value.dtype.kind
        return value.tolist() if kind in "OVT" else (kind, value.shape, value.tobytes())
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, complex):
        return value.real, value.imag
    return os.fsencode(value) if isinstance(value, os.PathLike) else None


# The order of a set differs from process to process, unless it is sorted.
_encode = msgspec.msgpack.Encoder(enc_hook=_as_plain, order="deterministic").encode


def row_bytes_of(node: Node) -> float | None:
    """Return about how large a row of open, indexed data is, if that is known with no map run."""
    layout, own = node.layout(), node.identity()
    if layout.block_bytes:
        return layout.decoded_bytes / max(layout.rows, 1)
    if own.contents is None or own.version is not None or not layout.rows:
        return None
    some = np.arange(0, layout.rows, -(-layout.rows // _ROWS_AT_A_TIME))
    return len(plain_bytes(own.contents(some))) / len(some)


def step_names(node: Node, functions: list[Any]) -> list[str]:
    """Return the names of a tree's maps and of these functions, with no line number in them."""
    names = [*node.traits.steps, *map(function_name, functions)]
    return [name.partition(" ")[0] for name in names]


def code_identity(node: Node, functions: list[Any]) -> list[tuple[str, str]]:
    """Return the name and a digest of each of the user's functions in a tree, and of these."""
    found = [function_in(step) for step in _users_steps(node, functions)]
    return [(function_name(one), _digest_of_code(one.__code__)) for one in found if one is not None]


def settings_identity(node: Node, functions: list[Any], *, switches: bool) -> dict[str, str]:
    """Return a digest of each setting of the same functions, or else of each switch, by name."""
    digests: dict[str, str] = {}
    counts = Counter[str]()
    for step in _users_steps(node, functions):
        name = function_name(step)
        counts[name] += 1
        owner = name if counts[name] == 1 else f"{name} (use {counts[name]})"
        for setting in settings_of(step):
            if setting.is_switch == switches:
                digest = xxhash.xxh3_64_hexdigest(setting.text.encode())
                digests[f"{setting.name} in {owner}"] = digest
    return digests


def _users_steps(node: Node, functions: list[Any]) -> Iterator[Any]:
    steps = [one.identity().step for one in node.walk()]
    readers = [getattr(dataset, "__getitem__", None) for dataset in user_objects(node)]
    return _callables_in([*(step[1] for step in steps if step is not None), *readers, *functions])


def _callables_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _callables_in(item)
    elif callable(value):
        function = function_in(value)
        if function is None or not str(function.__module__).startswith("aioloader."):
            yield value
        if isinstance(value, functools.partial):
            yield from _callables_in([*filter(callable, value.args)])


def _digest_of_code(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant = _digest_of_code(constant)
        elif isinstance(constant, frozenset):  # Its order differs from process to process.
            constant = sorted(map(ascii, constant))
        constants.append(constant)
    return xxhash.xxh3_64_hexdigest(ascii([code.co_code, code.co_names, constants]).encode())


def difference(stored: Job, job: Job) -> str | None:
    """Say how the job in a folder differs from this one, if it is another.

    A function that has failed may be mended, so an unfinished job goes on under new code. That
    does not hold for a lambda, which has no name to be known by. Its switches may change too.
    """
    if stored.format != job.format:
        return f"its format is {stored.format}, not {job.format}"
    if stored.data != job.data:
        return "it was made of other data, or with another seed"
    if stored.steps != job.steps:
        return f"its functions were {stored.steps}, not {job.steps}"
    if stored.python == job.python:
        for name, digest in job.code:
            is_fixed = stored.parts is not None or name == "<lambda>"
            if is_fixed and (name, digest) not in stored.code:
                return f"the code of {name} has changed"
    before = stored.settings | stored.switches
    fixed = job.settings if stored.parts is None else job.settings | job.switches
    for name, digest in fixed.items():
        if before.get(name, digest) != digest:
            return f"the value of {name} has changed"
    return None
