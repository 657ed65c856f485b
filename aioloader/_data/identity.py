"""Telling whether a state's positions still mean the same samples, where row counts cannot.

An identity is made of what opening the data has found anyway, so it costs no request. It holds
nothing of where the files lie, so it survives a move between a bucket and a disk.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._data.files import FileNode
from aioloader._data.node import Node
from aioloader._data.routing import SubsetNode
from aioloader._data.user import UserDatasetAdapter, is_our_dataset, node_of, user_objects
from aioloader._order.permutation import digest


class Identities:
    """Gives the identities of open nodes. It keeps that of the files, which may be very many."""

    def __init__(self) -> None:
        self._of_files: dict[tuple[FileNode, ...], str] = {}

    def of(self, node: Node) -> str:
        identities = [one.identity() for one in _nodes_below(node)]
        readers = [one.files for one in identities if one.files is not None]
        sources = tuple(reader for reader in readers if reader.is_open)
        if sources not in self._of_files:
            listings = [source.listing() for source in sources]
            names = [name for listing in listings for name in listing.names]
            sizes = [size for listing in listings for size in listing.sizes]
            self._of_files[sources] = files_identity(names, sizes)
        subsets = [_keys_as_numbers(one.keys) for one in identities if one.keys is not None]
        return identity_of(self._of_files[sources], subsets)


def _nodes_below(node: Node) -> Iterator[Node]:
    """Walk a tree, and on through the subsets and concatenations that are read as a user's own."""
    for one in node.walk():
        yield one
        for target in () if one.parts else user_objects(one):
            for inner in _wrapped_by(target):
                yield from _nodes_below(inner)


def _wrapped_by(target: Any) -> list[Node]:
    """Return nodes for what torch's ``Subset`` or ``ConcatDataset``, or a subclass, stands for."""
    kinds = {(base.__module__.partition(".")[0], base.__name__) for base in type(target).__mro__}
    is_subset = ("torch", "Subset") in kinds or ("aioloader", "Subset") in kinds
    if is_subset and hasattr(target, "indices"):
        return [SubsetNode(_opened(target.dataset), target.indices)]
    if ("torch", "ConcatDataset") in kinds:
        return list(map(_opened, getattr(target, "datasets", ())))
    return []


def _opened(dataset: Any) -> Node:
    if not is_our_dataset(dataset):
        return UserDatasetAdapter(dataset, sized=False, opens=False)
    node = node_of(dataset)
    node.open_blocking()
    return node


def _keys_as_numbers(keys: Any) -> Indices:
    return keys if isinstance(keys, np.ndarray) else np.array([checksum_of(keys, 0)])


def files_identity(names: Sequence[str], sizes: Sequence[int]) -> str:
    """Return the first three parts of an identity, for these files in read order."""
    if not names:
        return "--"
    ordered = np.array(sizes, np.int64)
    ascending = np.sort(ordered)
    # Only where no two sizes are equal do they show the order of files that were renamed.
    by_size = digest(ordered) + ("" if np.diff(ascending).all() else "=")
    return f"{digest(_as_numbers(_short_names(names)))}-{by_size}-{digest(ascending)}"


def identity_of(files: str, subsets: Sequence[Indices]) -> str:
    """Return the identity of a ``files_identity`` and the indices of the subsets over the files."""
    return f"{files}-{digest(*subsets) if subsets else ''}"


def _short_names(names: Sequence[str]) -> list[str]:
    """Return the last parts of each path: as few as tell the files apart."""
    paths = [unquote(name) if name.startswith(("http:", "https:")) else name for name in names]
    distinct, depth = len(set(paths)), 1
    while len(set(short := ["/".join(p.rsplit("/", depth)[-depth:]) for p in paths])) < distinct:
        depth += 1
    return short


def _as_numbers(names: Sequence[str]) -> Indices:
    text = "\0".join(names).encode(errors="surrogatepass")
    return np.frombuffer(text + bytes(-len(text) % 8), "<i8")


def checksum_of(keys: Iterable[Any], before: int) -> int:
    """Extend a checksum by some keys. How the keys are cut into calls makes no difference."""
    if isinstance(keys, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(keys, "<i8").data, before)
    return zlib.crc32(b"".join(map(_encoded, keys)), before)


def _encoded(key: Any) -> bytes:
    if isinstance(key, int | np.integer):
        return (int(key) % (1 << 64)).to_bytes(8, "little")
    if isinstance(key, str | bytes):
        return key.encode(errors="surrogatepass") if isinstance(key, str) else key
    if isinstance(key, tuple | list):
        return b"".join(map(_encoded, key))
    if hasattr(key, "tolist"):
        return _encoded(key.tolist())
    return b"?"  # Any other key may look different in another process.
