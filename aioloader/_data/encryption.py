"""Telling which samples come from an encrypted set, and so must not be stored in plain text."""

from aioloader._data.node import Node
from aioloader._data.sources import SourceNode
from aioloader._formats.source import Source


def encryption_key(source: Source) -> bytes | None:
    """Return the key that decrypts an open source's files, or ``None`` if they are plain."""
    key: bytes | None = getattr(source, "encryption_key", None)
    return key


def encryption_keys(node: Node) -> set[bytes]:
    """Return the keys of all the encrypted sets that an open node reads."""
    keys = (encryption_key(one.source) for one in node.walk() if isinstance(one, SourceNode))
    return {key for key in keys if key is not None}
