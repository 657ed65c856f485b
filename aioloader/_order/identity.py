"""Telling whether a state's positions still mean the same samples, where row counts cannot.

An identity is made of what opening the data has found anyway, so it costs no request. It holds
nothing of where the files lie, so it survives a move between a bucket and a disk.
"""

from collections.abc import Sequence
from urllib.parse import unquote

import numpy as np

from aioloader._base.arrays import Indices
from aioloader._order.permutation import digest

_PARTS = 4
"""An identity has digests of the files' names, their sizes, those sorted, and subsets' indices."""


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


def is_identity(text: str) -> bool:
    return len(text.split("-")) == _PARTS


def identity_difference(saved: str | None, ours: str | None) -> str | None:
    """Say how the data differs from what a state was saved on, if that can be told."""
    if saved is None or ours is None:
        return None
    names, sizes, sorted_sizes, subsets = saved.split("-")
    our_names, our_sizes, our_sorted_sizes, our_subsets = ours.split("-")
    if sizes != our_sizes and sorted_sizes == our_sorted_sizes:
        return "on these files in another order (sort their names)"
    # A file that keeps its name may have another size, as when a bad row was mended in place.
    if names != our_names and (sizes != our_sizes or sizes.endswith("=")):
        return "on files with other names, or in another order"
    if subsets != our_subsets:
        return "on a Subset, a split or a filter with other indices"
    return None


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
