"""Finding the files and the subsets of a dataset, which a state knows it by."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._data.api import Dataset, Subset, node_of
from aioloader._data.files import FileNode
from aioloader._data.node import Node
from aioloader._data.routing import SubsetNode
from aioloader._data.user import UserDatasetAdapter, user_objects
from aioloader._engine.planning.sampler_check import checksum_of
from aioloader._order.identity import files_identity, identity_of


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
        subsets = [_as_numbers(one.keys) for one in identities if one.keys is not None]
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
    is_subset = ("torch", "Subset") in kinds or isinstance(target, Subset)
    if is_subset and hasattr(target, "indices"):
        return [SubsetNode(_opened(target.dataset), target.indices)]
    if ("torch", "ConcatDataset") in kinds:
        return list(map(_opened, getattr(target, "datasets", ())))
    return []


def _opened(dataset: Any) -> Node:
    if not isinstance(dataset, Dataset):
        return UserDatasetAdapter(dataset, sized=False, opens=False)
    node = node_of(dataset)
    node.open_blocking()
    return node


def _as_numbers(keys: Any) -> Indices:
    return keys if isinstance(keys, np.ndarray) else np.array([checksum_of(keys, 0)])
