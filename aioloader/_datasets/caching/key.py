"""Naming a cache's entries after everything that their samples depend on."""

import hashlib
import logging
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from aioloader._base.fingerprint import fingerprint, identity, keep_identity
from aioloader._datasets.blocks import BlockOwner
from aioloader._datasets.maps import MapManyNode, MapNode
from aioloader._datasets.node import Node
from aioloader._datasets.routing import SubsetNode
from aioloader._datasets.sources import SourceNode
from aioloader._storage.cache.api import Cache
from aioloader._storage.cache.decoded import identity_of
from aioloader._storage.protocol import File

T = TypeVar("T")

logger = logging.getLogger("aioloader")

KIND = "samples"
"""What an entry's name has after its digest."""

SPOT_CHECKS = 4
"""How many samples are computed at each open, to notice what neither files nor code show."""

_running_maps = threading.Lock()


def identify(node: Node, key: str | None, run_maps: Callable[[], T]) -> tuple[Any | None, T]:
    """Return plain data that stands for a node's samples, and what ``run_maps`` returns.

    Where nothing can stand for them, it warns and gives ``None``. What the maps do to themselves
    in ``run_maps``, such as loading a tokenizer, is left out of this identity and of later ones.
    """
    if (data := _data_identity(node, has_key=key is not None)) is None:
        _warn("a source with no files has")
        return None, run_maps()
    if key is not None:
        return (data, "key", key), run_maps()
    functions = _functions(node)
    with _running_maps:
        stable = fingerprint(functions) == fingerprint(functions)
        code = identity(functions)
        result = run_maps()
        keep_identity(functions, code)
    if not stable:
        _warn("these maps have")
    return (data, "code", code) if stable else None, result


def _data_identity(node: Node, *, has_key: bool) -> Any | None:
    parts = [_data_identity(part, has_key=has_key) for part in node.parts]
    if None in parts:
        return None
    if isinstance(node, SourceNode) and node.call is not None:
        files = list(map(_file_identity, node.source.files))
        return node.call.name, sorted(node.call.arguments.items()), files
    if isinstance(node, SubsetNode):
        keys = repr(node.keys).encode() if isinstance(node.keys, list) else node.keys.tobytes()
        return hashlib.sha256(keys).hexdigest(), parts
    if not parts:
        return len(node) if has_key else None
    return parts[0] if len(parts) == 1 else parts


def _file_identity(file: File) -> list[str]:
    """Identify a file, whichever link or relative path a run reaches it by."""
    return identity_of(file) if file.remote else [os.path.realpath(file.name), file.version]


def _functions(node: Node) -> tuple[Any, ...]:
    """Return the maps in a tree and the keys of its caches, nested as the tree is."""
    own = (type(node).__name__, node.fn) if isinstance(node, MapNode | MapManyNode) else ()
    key = node.key if isinstance(node, BlockOwner) else None
    return (*own, key, *map(_functions, node.parts))


def _warn(what: str) -> None:
    warnings.warn(
        f"cache() cannot tell when {what} changed, so other runs and ranks will not reuse these "
        'samples. Pass key="any name", and change it whenever they would change.',
        stacklevel=1,
    )


def log_if_missed(cache: Cache, digest: str) -> None:
    """Say so if a folder has cached samples but none of these, which may be a surprise."""
    folder = cache._folder()
    names = os.listdir(folder) if os.path.isdir(folder) else []
    digests = {name.partition("-")[0] for name in names if f"-{KIND}-" in name}
    if digests and digest not in digests:
        logger.warning(
            "The cache in %s has other samples, but none for these files and maps, so they are "
            "computed now. If the samples have not changed, cache(key=...) would keep them.",
            cache.path,
        )
