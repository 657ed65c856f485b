"""Deciding whether a dataset is worth a pool, and whether its first batches must wait for one."""

from aioloader._datasets.node import Node
from aioloader._datasets.routing import Router
from aioloader._datasets.sources import SourceNode

_FEW_ROWS = 4096
"""An epoch of this many gathered rows takes less time than a pool takes to start."""


def pool_pays(node: Node) -> bool:
    """Tell whether workers would build this node's batches sooner than a thread would."""
    few = node.traits.gathers and node.is_sized and node.is_open and len(node) <= _FEW_ROWS
    # Samples that are in this process already cost more to send out than to collate here.
    return node.traits.needs_workers and not few


def only_reads_files(node: Node) -> bool:
    """Tell whether samples come straight from a reader, through no code of the user's."""
    if isinstance(node, Router):
        return all(map(only_reads_files, node.parts))
    return isinstance(node, SourceNode)
