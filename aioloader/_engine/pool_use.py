"""Deciding whether a dataset is worth a pool, and how much its workers depend on the script."""

from collections.abc import Iterable

from aioloader._collate.collate import default_collate
from aioloader._collate.padding import PadCollate
from aioloader._data.node import Node

_FEW_ROWS = 4096
"""An epoch of this many gathered rows takes less time than a pool takes to start."""


def pool_pays(node: Node) -> bool:
    """Tell whether workers would build this node's batches sooner than a thread would."""
    few = node.traits.gathers and node.is_sized and node.is_open and len(node) <= _FEW_ROWS
    return (node.traits.needs_workers or node.traits.has_block_work) and not few


def depends_on_script(node: Node, functions: Iterable[object]) -> bool:
    """Tell whether workers run the user's code or read the user's objects, which may change."""
    if node.traits.runs_users_code or not all(map(_is_our_collation, functions)):
        return True
    return any(leaf.identity().contents is not None for leaf in _leaves(node))


def _is_our_collation(function: object) -> bool:
    return function in (None, default_collate) or type(function) is PadCollate


def _leaves(node: Node) -> list[Node]:
    return [one for one in node.walk() if not one.parts]
