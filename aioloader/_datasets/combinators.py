"""Datasets made of other datasets."""

import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import numpy as np

from aioloader._base.arrays import Allocate, Array, Indices
from aioloader._base.layout import Layout
from aioloader._base.tasks import hold_all
from aioloader._datasets.adapters import as_dataset, unwrap
from aioloader._datasets.awaiting import Awaiter
from aioloader._datasets.dataset import Dataset
from aioloader._datasets.keys import Keys, as_indices, as_list, in_bulk
from aioloader._datasets.scope import Scope, routed


class Subset(Dataset):
    """The samples of ``dataset`` at ``indices``, in that order.

    Ascending indices keep the dataset's blocks, which remote and compressed data need.
    """

    def __init__(self, dataset: Any, indices: Sequence[Any] | Array) -> None:
        self._made_of(as_dataset(dataset))
        self._gathers = self._parts[0]._gathers
        self.indices = indices

    @property
    def dataset(self) -> Any:
        return unwrap(self._parts[0])

    @property
    def indices(self) -> Any:
        return self._keys

    @indices.setter
    def indices(self, indices: Sequence[Any] | Array) -> None:
        try:
            array = np.asarray(indices) if len(indices) else np.empty(0, np.int64)
        except ValueError:  # The keys are tuples of several lengths, say.
            array = np.empty(0, object)
        if array.dtype == bool:
            raise TypeError("Subset takes indices, not a mask. Pass np.flatnonzero(mask).")
        whole = array.ndim == 1 and array.dtype.kind in "iu"
        self._keys: Keys = array.astype(np.int64) if whole else list(indices)
        self._repeats = _earlier_equals(array) if whole and self._random_maps else None

    def __len__(self) -> int:
        return len(self._keys)

    def _inner(self, keys: Keys) -> Keys:
        indices = as_indices(keys, len(self._keys))
        if isinstance(self._keys, list):
            return [self._keys[index] for index in indices.tolist()]
        return self._keys[indices]

    def _layout(self) -> Layout:
        keys, inner = self._keys, self._parts[0]
        if hasattr(type(unwrap(inner)), "__len__") and not isinstance(keys, list) and len(keys):
            ascending = keys[0] >= 0 and keys[-1] < len(inner) and (np.diff(keys) >= 0).all()
            if ascending:
                return inner._layout().keeping(keys)
        return Layout.uniform(len(keys))

    def _hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        return self._parts[0]._hold(self._inner(keys))

    def _read(self, keys: Keys) -> Iterator[Any]:
        with in_bulk(keys):
            samples = self._parts[0]._read(self._inner(keys))
        if self._repeats is not None:
            samples = routed(samples, self._repeats[keys].tolist())
        yield from samples

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        return self._parts[0]._gather(self._inner(keys), allocate)

    def _select(self, columns: Sequence[str]) -> Dataset | None:
        inner = self._parts[0]._select(columns)
        return None if inner is None else Subset(inner, self._keys)

    def _locate(self, key: Any) -> str | None:
        (inner,) = as_list(self._inner([key]))
        return self._parts[0]._locate(inner) or f"sample {inner!r} of the whole dataset"

    async def _supply(self, keys: Keys, scope: Scope, awaiter: Awaiter) -> list[Any]:
        if self._repeats is not None:
            scope = scope.routed(self._repeats[keys].tolist())
        return await self._parts[0]._supply(self._inner(keys), scope, awaiter)


def _earlier_equals(indices: Array) -> Indices | None:
    """Count how often each index came before, or return ``None`` if none repeats."""
    order = np.argsort(indices, kind="stable")
    ordered = indices[order]
    counts = np.empty(len(indices), np.int64)
    counts[order] = np.arange(len(indices)) - np.searchsorted(ordered, ordered)
    return counts if counts.any() else None


class ConcatDataset(Dataset):
    """Several datasets, one after another. ``a + b`` makes one too."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        parts = [as_dataset(dataset) for dataset in datasets]
        if not parts:
            raise ValueError("ConcatDataset needs at least one dataset.")
        self._made_of(*parts)
        self._gathers = all(part._gathers for part in parts)
        self._starts: Indices | None = None
        self._shared_dtypes: Mapping[Any, np.dtype[Any]] | None = None

    @property
    def datasets(self) -> list[Any]:
        return [unwrap(part) for part in self._parts]

    @property
    def cumulative_sizes(self) -> list[int]:
        return as_list(self._edges()[1:])

    def __add__(self, other: Any) -> Dataset:
        # Nested, a sum of some hundreds would overflow the stack.
        return ConcatDataset([*(self._parts if type(self) is ConcatDataset else [self]), other])

    def __len__(self) -> int:
        self._starts = None  # A part may have grown.
        return int(self._edges()[-1])

    def _edges(self) -> Indices:
        if self._starts is None:
            self._open_blocking()
            self._starts = np.cumsum([0, *map(len, self._parts)], dtype=np.int64)
        return self._starts

    def _split(self, keys: Keys) -> tuple[Indices, dict[int, Indices]]:
        """Return the part that owns each key, and each part's own keys."""
        edges = self._edges()
        indices = as_indices(keys, int(edges[-1]))
        owners = np.searchsorted(edges, indices, side="right") - 1
        inner = indices - edges[owners]
        return owners, {owner: inner[owners == owner] for owner in sorted(set(owners.tolist()))}

    def _layout(self) -> Layout:
        return Layout.joined([part._layout() for part in self._parts])

    def _hold(self, keys: Keys) -> AbstractAsyncContextManager[object]:
        _, shares = self._split(keys)
        return hold_all([self._parts[owner]._hold(inner) for owner, inner in shares.items()])

    def _read(self, keys: Keys) -> Iterator[Any]:
        with in_bulk(keys):
            owners, shares = self._split(keys)
        readers = {owner: self._parts[owner]._read(inner) for owner, inner in shares.items()}
        samples = (next(readers[owner]) for owner in owners.tolist())
        yield from routed(samples, owners.tolist()) if self._random_maps else samples

    def _gather(self, keys: Keys, allocate: Allocate) -> Any | None:
        owners, shares = self._split(keys)
        if any(self._parts[owner]._dtypes() != self._dtypes() for owner in shares):
            return None
        alone = len(shares) == 1
        batches = [
            self._parts[owner]._gather(inner, allocate if alone else np.empty)
            for owner, inner in shares.items()
        ]
        if alone:
            return batches[0]
        return _interleave(batches, [np.flatnonzero(owners == owner) for owner in shares], allocate)

    def _dtypes(self) -> Mapping[Any, np.dtype[Any]]:
        if self._shared_dtypes is None:
            first, *others = (part._dtypes() for part in self._parts)
            self._shared_dtypes = first if all(other == first for other in others) else {}
        return self._shared_dtypes

    def _select(self, columns: Sequence[str]) -> Dataset | None:
        parts = [part._select(columns) for part in self._parts]
        return None if any(part is None for part in parts) else ConcatDataset(parts)

    def _locate(self, key: Any) -> str | None:
        ((owner, inner),) = self._split([key])[1].items()
        index = int(inner[0])
        return self._parts[owner]._locate(index) or f"sample {index} of dataset {owner}"

    async def _supply(self, keys: Keys, scope: Scope, awaiter: Awaiter) -> list[Any]:
        owners, shares = self._split(keys)
        parts: list[tuple[Dataset, Keys, list[int]]] = [
            (self._parts[owner], inner, np.flatnonzero(owners == owner).tolist())
            for owner, inner in shares.items()
        ]
        if self._random_maps:
            scope = scope.routed(owners.tolist())
        return await awaiter.parts(parts, scope, len(keys))


def _interleave(batches: list[Any], positions: list[Indices], allocate: Allocate) -> Any | None:
    """Merge gathered batches into one, or return ``None`` if they are not alike."""
    first, rows = batches[0], sum(map(len, positions))
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, np.ndarray):
        if any((one.shape[1:], one.dtype) != (first.shape[1:], first.dtype) for one in batches):
            return None
        merged = allocate((rows, *first.shape[1:]), first.dtype)
        for batch, places in zip(batches, positions, strict=True):
            merged[places] = batch
        return merged
    if isinstance(first, dict) and all(batch.keys() == first.keys() for batch in batches):
        columns = {
            name: _interleave([batch[name] for batch in batches], positions, allocate)
            for name in first
        }
        return None if any(column is None for column in columns.values()) else columns
    if isinstance(first, list) and all(isinstance(value, str | bytes) for value in first):
        values = list(itertools.chain(*batches))
        return [values[at] for at in np.argsort(np.concatenate(positions)).tolist()]
    return None


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Any = None, *, seed: int = 0
) -> list[Subset]:
    """Split a dataset at random into parts of these lengths, or of these fractions of it.

    The same ``seed`` gives the same parts on every rank. A NumPy or torch ``generator`` may
    stand in for it. Each part keeps the dataset's order, and with it its blocks.
    """
    size = len(dataset)
    counts = _whole_lengths(lengths, size)
    seed = operator.index(seed) if generator is None else _seed_of(generator)
    # Unlike Generator.permutation, the raw stream is the same in every NumPy.
    order = np.argsort(np.random.PCG64(seed % (1 << 64)).random_raw(size), kind="stable")
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Subset(dataset, np.sort(order[start:end])) for start, end in edges]


def _seed_of(generator: Any) -> int:
    if hasattr(generator, "initial_seed"):
        return int(generator.initial_seed())
    if hasattr(generator, "bytes"):
        return int.from_bytes(generator.bytes(8))
    raise TypeError(
        f"generator must be NumPy's or torch's, not {generator!r}. Pass a number as seed=."
    )


def _whole_lengths(lengths: Sequence[float], size: int) -> list[int]:
    if any(length < 0 for length in lengths):
        raise ValueError(f"lengths must not be negative, but they are {list(lengths)}.")
    if sum(lengths) == size and all(length == int(length) for length in lengths):
        return [int(length) for length in lengths]
    if not math.isclose(sum(lengths), 1):
        raise ValueError(
            f"lengths sum to {sum(lengths)}. They must sum to the dataset's {size} samples, "
            "or be fractions that sum to 1."
        )
    counts = [math.floor(size * fraction) for fraction in lengths]
    for turn in range(size - sum(counts)):
        counts[turn % len(counts)] += 1
    if 0 in counts:
        warnings.warn(f"Part {counts.index(0)} of the split is empty.", stacklevel=3)
    return counts
