"""Deciding whether a dataset is worth a pool, and how much its workers depend on the script."""

from collections.abc import Iterable

from aioloader._collate.collate import default_collate
from aioloader._collate.padding import PadCollate
from aioloader._data.adapters import SubclassAdapter, UserDatasetAdapter
from aioloader._data.files import FileNode
from aioloader._data.node import Node
from aioloader._data.routing import Router
from aioloader._data.user import ArrayNode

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
    return isinstance(node, FileNode)


def depends_on_script(node: Node, functions: Iterable[object]) -> bool:
    """Tell whether workers run the user's code or read the user's objects, which may change."""
    ours = (one in (None, default_collate) or type(one) is PadCollate for one in functions)
    return not all(ours) or bool(node.traits.steps) or any(map(_is_users, node.walk()))


def _is_users(node: Node) -> bool:
    if isinstance(node, UserDatasetAdapter | SubclassAdapter | ArrayNode):
        return True
    # A node may hold a function, as one that measures lengths does, or belong to a front door.
    is_foreign = not type(node).__module__.startswith(("aioloader._data.", "aioloader._formats."))
    return is_foreign or callable(getattr(node, "_length_of", None))
