"""Keeping the remote rows that a block's check needs, so that a later run need not download them.

One row costs its whole row group or block, so the checks would download all the data again.
"""

import copy
from typing import Any

import msgspec
import numpy as np

from aioloader._base.arrays import Indices
from aioloader._data.blocks import Reading, read_block
from aioloader._data.caching import values
from aioloader._data.caching.origins import leaves
from aioloader._data.files import FileNode
from aioloader._data.keys import as_indices
from aioloader._data.node import Node, Prefetched

_ALWAYS_KEPT_BYTES = 64 << 10


def to_keep(node: Node, keys: Indices, block_bytes: int) -> bytes:
    """Return these rows as the readers give them, or nothing if they are better read again.

    That is so if they are local, or large beside the block that they would be stored with.
    """
    bottom = [one for one in node.walk() if not one.parts]
    if node.traits.is_cached or not all(isinstance(one, FileNode) for one in bottom):
        return b""
    found = list(leaves(node, keys))
    if all(leaf.layout().local_bytes is not None for leaf, _, _ in found):
        return b""
    rows: dict[int, Any] = {}
    for leaf, places, own in found:
        rows.update(zip(places.tolist(), leaf.read_rows(as_indices(own, len(leaf))), strict=True))
    try:
        kept = msgspec.msgpack.encode([values.encode(rows[at]) for at in range(len(keys))])
    except TypeError:
        return b""
    return kept if len(kept) <= max(block_bytes // 2, _ALWAYS_KEPT_BYTES) else b""


def compute_from(kept: bytes, node: Node, keys: Indices, reading: Reading) -> list[Any]:
    """Return what a node's maps make of the rows that were kept. It blocks."""
    rows = [values.decode(one, lambda _: np.empty(0)) for one in msgspec.msgpack.decode(kept)]
    return read_block(without_readers(node), keys, reading, prefetched=rows)


def without_readers(node: Node) -> Node:
    """Return a copy of a tree that is given its rows, and so holds and reads no file."""
    if not node.parts:
        return Prefetched.replacing(node)
    twin = copy.copy(node)
    twin.parts = tuple(map(without_readers, node.parts))
    return twin
