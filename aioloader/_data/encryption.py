"""Telling which samples come from an encrypted set, and so must not be stored in plain text."""

from aioloader._data.files import FileNode
from aioloader._data.node import Node


def encryption_keys(node: Node) -> set[bytes]:
    """Return the keys of all the encrypted sets that an open node reads."""
    keys = (one.encryption_key for one in node.walk() if isinstance(one, FileNode))
    return {key for key in keys if key is not None}
