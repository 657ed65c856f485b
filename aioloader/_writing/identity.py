"""Telling one job from another, so that a folder never holds the results of two.

A job must look the same on every rank and in every run, though its functions refer to a device,
a session or a counter that does not. So functions count by their names and their own code, and
not by the values that they use, as they do for ``cache``.
"""

import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import anyio
import numpy as np
import xxhash
from anyio import to_thread

from aioloader._base.errors import function_name
from aioloader._blocks import codec
from aioloader._data.files import file_nodes
from aioloader._data.identity import Identities, files_identity
from aioloader._data.node import Node
from aioloader._data.stream_source import Piece, Row, StreamSource
from aioloader._formats.written import Job
from aioloader._storage import bulk

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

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
        return codec.pack(value)
    except TypeError:
        if isinstance(value, dict):
            return b"".join(map(plain_bytes, value.items()))
        if isinstance(value, list | tuple):
            return b"".join(map(plain_bytes, value))
        return os.fsencode(value) if isinstance(value, os.PathLike) else b""


def step_names(node: Node, functions: list[Any]) -> list[str]:
    """Return the names of a tree's maps and of these functions, with no line number in them."""
    names = [*node.traits.steps, *map(function_name, functions)]
    return [name.partition(" ")[0] for name in names]


def code_identity(node: Node, functions: list[Any]) -> list[tuple[str, str]]:
    """Return the name and a digest of each of the user's functions in a tree, and of these."""
    steps = [one.identity().step for one in node.walk()]
    found = _functions_in([*(step[1] for step in steps if step is not None), *functions])
    return [(function_name(one), _digest_of_code(one.__code__)) for one in found]


def _functions_in(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from _functions_in([value.func, *filter(callable, value.args)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _functions_in(item)
    elif callable(value):
        function = inspect.unwrap(value if inspect.isroutine(value) else type(value).__call__)
        if hasattr(function, "__code__") and not str(function.__module__).startswith("aioloader."):
            yield function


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
    does not hold for a lambda, which has no name to be known by.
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
    return None
