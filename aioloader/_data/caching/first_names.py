"""Finding the entries that version 1 stored under ``key=``.

Their name is a digest of all the files, the key, the blocks' edges and the first four samples, and
then the block's number. Nothing here may change, or those entries would be lost.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from aioloader._data.blocks import RowBlocks, Skipped
from aioloader._data.caching.block import MAGIC, SampleBlock, encoded
from aioloader._data.caching.key import KIND
from aioloader._data.files import FileNode
from aioloader._data.node import Node
from aioloader._data.routing import SubsetNode
from aioloader._storage.cache import entries
from aioloader._storage.cache.decoded import identity_of
from aioloader._storage.protocol import File

SAMPLES_IN_NAME = 4

_NAME = re.compile(rf"([0-9a-f]{{32}})-{KIND}-\d+(-.*)?")


def digests_among(names: Iterable[str]) -> set[str]:
    """Return the digests of the entries that are named in this way."""
    return {match[1] for match in map(_NAME.fullmatch, names) if match}


def digester(node: Node, key: str, blocks: RowBlocks) -> Callable[[Sequence[Any]], str]:
    """Return a function from a node's first samples to the digest of its entries. It blocks."""
    start = repr((_data(node), "key", key)).encode() + blocks.edges.tobytes()

    def digest_for(samples: Sequence[Any]) -> str:
        stored = [encoded([one]) for one in samples if not isinstance(one, Skipped)]
        return hashlib.sha256(start + b"".join(stored)).hexdigest()[:32]

    return digest_for


def stored_samples(folder: str, digest: str) -> list[Any] | None:
    """Return the samples that went into a digest, if its first block is there. It blocks."""
    content = entries.read_entry(f"{folder}/{digest}-{KIND}-0")
    if content is None or not content[0].startswith(MAGIC):
        return None
    block = SampleBlock.in_memory(np.frombuffer(content[0], np.uint8))
    return block.samples(range(min(block.header.rows, SAMPLES_IN_NAME)))


def _data(node: Node) -> Any:
    parts = [_data(part) for part in node.parts]
    if isinstance(node, FileNode) and node.call is not None:
        files = list(map(_file, node.files))
        return node.call.name, sorted(node.call.arguments.items()), files
    if isinstance(node, SubsetNode):
        keys = repr(node.keys).encode() if isinstance(node.keys, list) else node.keys.tobytes()
        return hashlib.sha256(keys).hexdigest(), parts
    if not parts:
        return len(node) if node.is_sized else None
    return parts[0] if len(parts) == 1 else parts


def _file(file: File) -> list[str]:
    return identity_of(file) if file.remote else [os.path.realpath(file.name), file.version]
